"""Models whose stream states, as 0.2.0 saved them, are kept in `released/`.

This file wrote them, run with that release: `python released_states.py FOLDER SUFFIX`, once for
each vector width. The weights follow from a formula, so that they are the same in every release.
"""

import sys

import torch
from torch import nn

import spirula
from spirula import RTF, SNAIL, CausalConv1d, DenseBlock, Sequential, Stream
from spirula.layers import Composite, Layer, RunningMean, ShortConv

READ = 75  # steps, after which row 1 has been reset once


class Doubled(Composite):
    in_channels = out_channels = 3

    def __init__(self):
        super().__init__()
        self.inner = DenseBlock(3, 3, 3)

    def parts(self):
        return [self.inner]

    def flow(self, x, through):
        return 2 * through(self.inner, x)[..., 3:]


class Subclass(CausalConv1d):
    pass


class Difference(Layer):
    receptive_field = 2

    def __init__(self, channels=3):
        super().__init__()
        self.in_channels = self.out_channels = channels

    def _forward(self, x, lengths, reset):
        return self._chunk(x, self._init_state(len(x)), lengths, reset)[0]

    def _init_state(self, batch_size):
        return (torch.zeros(batch_size, 1, self.in_channels),)

    def _chunk(self, x, state, lengths, reset):
        joined = torch.cat([state[0], x], dim=1)
        return joined.diff(dim=1), (joined[:, -1:],)


def _unstable():
    layer = RTF(3, 2, 130, constraint="none")
    layer.denominator.data[1, 0] = -2
    return layer


MODELS = {
    "filters": lambda: Sequential(
        nn.Linear(3, 9),
        RTF(9, 1, 8),
        RTF(9, 2, 8),
        nn.Tanh(),
        RTF(9, 5, 16),
        ShortConv(9),
        ShortConv(9, 1),
        ShortConv(9, 5),
        RunningMean(9),
    ),
    "snail": lambda: Sequential(
        SNAIL(3, 3, 8, "tc(2) attention(2, 4, 2)", window=5),
        SNAIL(3, 3, 4, "attention(2, 2)"),
        CausalConv1d(3, 2, 4, kernel_size=3),
    ),
    "mixed": lambda: Sequential(
        _unstable(),
        nn.Softplus(),
        Doubled(),
        Subclass(3, 3, 2, kernel_size=3),
        Difference(),
        nn.Tanh(),
        RTF(3, 130, 256),
    ),
}


def waves(*shape, start=0):
    """Exact in any arithmetic, as a state is matched to its weights by their hash."""
    numbers = torch.arange(start, start + torch.Size(shape).numel())
    return ((numbers * numbers * 37 % 127 - 63) / 64).view(shape)


def make(name):
    model = MODELS[name]().eval().requires_grad_(False)
    for i, (key, weight) in enumerate(model.named_parameters()):
        if not (name == "mixed" and key == "0.denominator"):
            weight.copy_(waves(*weight.shape, start=i) / 4)
    return model


def read_start(model):
    stream, x = Stream(model, 2), waves(2, READ, 3)
    stream.chunk(x[:, :4])
    stream.reset([1])
    stream.chunk(x[:, 4:])
    return stream


if __name__ == "__main__":
    for name in MODELS:
        read_start(make(name)).save_state(f"{sys.argv[1]}/{name}-{sys.argv[2]}.safetensors")
    signal = spirula.load(f"{sys.argv[1]}/../../models/released/v1/signal")
    stream = Stream(signal)
    stream.chunk(waves(1, READ, signal.in_channels))
    stream.save_state(f"{sys.argv[1]}/signal-{sys.argv[2]}.safetensors")
    print(stream.chunk(waves(1, 8, signal.in_channels)).flatten().tolist())
