"""The paths that no other benchmark takes, each against the best plain alternative."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import scipy.signal
import torch
import torch.nn.functional as F
from common import (
    print_machine,
    print_row,
    print_target,
    run_benchmark,
    side_by_side,
    training_step,
)
from torch import Tensor, nn

from spirula import (
    RTF,
    AttentionBlock,
    Classifier,
    LanguageModel,
    SignalModel,
    Stream,
    backend,
    load,
    save,
)
from spirula.tasks.plain_fft import PlainFFT

Call = Callable[[], object]
Case = tuple[str, Call, str, Call]
SMALL, LARGE = (3, 300, 20), (12, 3000, 96)


class Through(nn.Module):
    """A layer, called in a way of its own."""

    def __init__(self, layer: nn.Module, call: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.layer, x)


def layer_cases(batch: int, time: int, channels: int) -> Iterator[Case]:
    x, lengths = torch.randn(batch, time, channels), torch.randint(time // 4, time, (batch,))
    real, reset = (
        (torch.arange(time) < lengths[:, None])[..., None],
        torch.rand(batch, time) < 3 / time,
    )

    def case(name, x, ours, plain, dtype=torch.float32) -> Case:
        sizes = x.shape[2], 12, x.shape[1]
        layers = Through(RTF(*sizes, init="xavier"), ours), Through(PlainFFT(*sizes), plain)
        steps = [training_step(layer.to(dtype), x) for layer in layers]
        return f"{name} {tuple(x.shape)}", steps[0], "torch.fft", steps[1]

    def whole(layer: nn.Module, x: Tensor) -> Tensor:
        return layer(x)

    def segments(layer: nn.Module, x: Tensor) -> Tensor:
        starts = reset.index_fill(1, torch.tensor(0), True).flatten().nonzero()[:, 0]
        pieces = x.flatten(0, 1).tensor_split(starts[1:])
        y = layer(nn.utils.rnn.pad_sequence(pieces, batch_first=True))
        return torch.cat([row[: len(piece)] for row, piece in zip(y, pieces, strict=True)])

    yield case("lengths", x, lambda f, x: f(x, lengths), lambda f, x: f(x * real) * real)
    yield case("reset", x, lambda f, x: f(x, reset=reset), segments)
    yield case("chunk with gradients", x, lambda f, x: f.chunk(x, f.init_state(batch))[0], whole)
    yield case("float64", x.double(), whole, whole, torch.float64)
    yield case("bfloat16", x.bfloat16(), whole, lambda f, x: f(x.float()).bfloat16())
    yield case("non-contiguous", x.mT.contiguous().mT, whole, whole)
    yield case("one channel", x.view(batch, -1, 1), whole, whole)
    yield case("batch 1", x[:1], whole, whole)

    def attention(block: nn.Module, x: Tensor) -> Tensor:
        q, k, v = block.project(x * real)[:, None].chunk(3, dim=3)
        return (
            torch.cat([x, F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]], 2) * real
        )

    block = AttentionBlock(channels, 24, 24)
    steps = [training_step(Through(block, f), x) for f in (lambda f, x: f(x, lengths), attention)]
    yield f"attention with lengths {tuple(x.shape)}", steps[0], "fused attention", steps[1]

    signal, ids = SignalModel(channels, 1, trunc_len=time).eval(), (x[..., 0] > 0).long()
    classifier = Classifier(channels, "abc", trunc_len=time).eval()
    for name, predict in {
        "predict a class": partial(classifier.logits, x, lengths),
        "predict a signal": partial(signal, x),
        "score text": partial(LanguageModel(width=channels).eval(), ids[:, :256]),
    }.items():
        ours = torch.no_grad()(predict)
        yield f"{name} {tuple(x.shape)}", ours, "plain torch", backend("torch")(ours)


def stream_cases(order: int, steps: int) -> Iterator[Case]:
    layer, x = (
        RTF(24, order, 4096, init="montel", constraint="none"),
        np.random.default_rng(0).normal(size=(1, steps, 24)),
    )
    stream, (b, a) = Stream(layer), (part.numpy(force=True) for part in layer.coefficients())

    def lfilter() -> None:
        for channel in range(24):
            scipy.signal.lfilter(b[channel], a[channel], x[0, :, channel], zi=np.zeros(order))

    yield (
        f"unconstrained stream, N = {order}, {steps} steps",
        partial(stream.chunk, x),
        "lfilter",
        lfilter,
    )


def model_cases(folder: Path) -> Iterator[Case]:
    save(model := SignalModel(1, 1).eval(), folder / "model")
    torch.save(model.state_dict(), folder / "model.pt")

    def plain_load() -> None:
        SignalModel(1, 1).load_state_dict(torch.load(folder / "model.pt"))

    yield "load a model", partial(load, folder / "model"), "torch.load", plain_load


def cases(folder: Path) -> Iterator[Case]:
    for shape in (SMALL, LARGE):
        yield from layer_cases(*shape)
    for sizes in ((6, 1), (6, 5000), (200, 1), (200, 5000)):
        yield from stream_cases(*sizes)
    yield from model_cases(folder)


def main(words: list[str]) -> None:
    """Only the paths whose names have one of `words`, if any are given."""
    print_machine()
    print_row(["path", "Spirula, ms", "alternative", "its ms", "lead"], header=True)
    leads = []
    with tempfile.TemporaryDirectory() as folder:
        for name, ours, other, theirs in cases(Path(folder)):
            if not words or any(word in name for word in words):
                a, b = side_by_side({"ours": ours, "theirs": theirs}, 0.05).values()
                print_row([name, f"{a * 1e3:,.3f}", other, f"{b * 1e3:,.3f}", f"{b / a:.1f}x"])
                leads.append(b / a)
    print_target("\nLeast lead", min(leads, default=np.nan), least=1)


if __name__ == "__main__":
    run_benchmark(lambda: main(sys.argv[1:]))
