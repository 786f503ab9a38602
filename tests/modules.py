"""Modules as users write them, with no Spirula base class."""

import torch
import torch.nn.functional as F
from helpers import trained
from torch import nn

from spirula import RTF, AttentionBlock, SignalModel, TCBlock
from spirula.layers import Composite


class Of(nn.Module):
    """A `forward` on (batch, time, 4), with named parts."""

    in_channels = 4

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def rtf(width=4, order=3):
    return trained(RTF(width, order, 32))


def weights(*shape):
    return nn.Parameter(torch.randn(shape))


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.cell, self.head = kind(4, 19, **options), nn.Linear(19, 4)

    def forward(self, x):
        assert x.dim() == 3
        if x.shape[-1] != 4 or x.size(1) < 1:
            raise ValueError
        y, _ = self.cell(x if self.cell.batch_first else x.transpose(0, 1))
        return x + self.head(y if self.cell.batch_first else y.transpose(0, 1))


class LearnedStart(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.h, self.c = (
            nn.LSTM(4, 5, batch_first=True),
            weights(1, 1, 5),
            weights(1, 1, 5),
        )

    def forward(self, x):
        return self.lstm(x, (self.h.repeat(1, len(x), 1), self.c.repeat(1, len(x), 1)))[0]


class ChompedTCN(nn.Module):
    """Padded at both ends, and then cut."""

    def __init__(self):
        super().__init__()
        convs = (nn.Conv1d(4, 4, 3, padding=2 * d, dilation=d) for d in (1, 4, 30))
        self.convs = nn.ModuleList(map(nn.utils.parametrizations.weight_norm, convs))
        self.norm, self.act, self.drop = nn.BatchNorm1d(4), nn.PReLU(4), nn.Dropout1d(0.5)
        self.norm.running_mean.normal_()

    def forward(self, x):
        x = x.permute(0, 2, 1)
        for conv in self.convs:
            x = x + self.drop(self.act(self.norm(conv(x)[:, :, : -conv.padding[0]].contiguous())))
        return x.transpose(1, 2)


class PaddedOnce(nn.Module):
    """A WaveNet that pads its input, and crops its residuals. Its biases fill the padding."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(4, 8, 2, dilation=d) for d in (1, 2, 20))

    def forward(self, x):
        x = torch.cat([x.new_zeros(len(x), 4, 23), x.mT], dim=-1)
        for conv in self.convs:
            a, b = torch.split(conv(x), 4, dim=1)
            x = x[:, :, -a.shape[2] :] + a.tanh() * b.sigmoid()
        return x.mT


class OutOfOrder(Composite):
    in_channels = out_channels = 4

    def __init__(self):
        super().__init__()
        self.first, self.second, self.gru = rtf(), rtf(), nn.GRU(4, 4, batch_first=True)
        self.direct = rtf()

    def parts(self):
        return [self.second, self.first]

    def flow(self, x, through):
        return self.direct(self.gru(through(self.second, through(self.first, x).tanh()))[0])


def activations(m, x):
    plain = F.relu, F.relu6, F.elu, F.selu, F.celu, F.silu, F.mish, F.gelu, F.softplus, F.softsign
    more = F.hardtanh, F.hardswish, F.hardsigmoid, F.leaky_relu, F.logsigmoid, F.tanhshrink, F.glu
    results = [f(3 * x) for f in (*plain, *more, torch.tanh, torch.sigmoid, torch.exp, torch.abs)]
    results += [F.gelu(x, approximate="tanh"), F.softplus(x, 2, 1), x.softmax(-1), m.log(x)]
    return torch.cat([*results, torch.log1p(x * x), x.clamp(-0.3, 0.2), F.softmin(x, 2)], -1)


def arithmetic(m, x):
    y = (1 - x) * m.gain + 2 / (1 + x**2) - x / 3 + (x.abs() + 1) ** -0.5 + x @ m.matrix
    y += torch.where(x > 0.2, x, -x).masked_fill(x < -1, 4.0) + (x >= m.gain).float()
    y *= torch.maximum(x, m.gain).lerp(x, 0.3)
    return F.relu(y - y.mean(-1, keepdim=True) + y.std(-1, keepdim=True), inplace=True)


def channels(m, x):
    a, b = m.wide(x).chunk(2, -1)
    c, d = a.split([1, 5], dim=2)
    heads = b.view(*b.shape[:2], 2, 3).softmax(-1).transpose(2, 3).flatten(2)
    mixed = torch.stack([x[..., 0], x[:, :, -1]], -1) * c
    summed = b.unflatten(-1, (3, 2)).sum(-2)
    return torch.cat(
        [heads, d.flip(-1), mixed, x[..., ::2], F.pad(summed, (1, 2)), x[..., [3, 0]]], 2
    )


def norms(m, x):
    batch, time, _ = x.shape
    flat = m.batch(m.linear(x.reshape(-1, 4))).view(batch, time, -1)
    return (
        F.normalize(m.rms(m.layer(flat)), dim=-1)
        + F.layer_norm(flat, [37])
        + m.group(x.flatten(0, 1)).view_as(x).amax(-1, keepdim=True)
    )


FUSED = {
    "used twice": lambda: Of(lambda m, x: m.rtf(m.rtf(x).tanh()) * x, rtf=rtf()),
    "snail blocks": lambda: Of(
        lambda m, x: m.attend(m.tc(x))[..., 4:],
        tc=TCBlock(4, 8, 2),
        attend=AttentionBlock(10, 4, 6, heads=2, window=9),
    ),
    "activations": lambda: Of(activations, log=nn.LogSoftmax(-1)),
    "arithmetic": lambda: Of(arithmetic, gain=weights(4), matrix=weights(4, 4)),
    "channels": lambda: Of(channels, wide=nn.Linear(4, 12)),
    "norms": lambda: Of(
        norms,
        linear=nn.Linear(4, 37),
        batch=nn.BatchNorm1d(37),
        layer=nn.LayerNorm(37),
        rms=nn.RMSNorm(37),
        group=nn.GroupNorm(1, 4),
    ),
    "lstm": lambda: Recurrent(nn.LSTM, batch_first=True, num_layers=2, dropout=0.5),
    "gru, time first": lambda: Recurrent(nn.GRU, bias=False),
    "learned start": LearnedStart,
    "chomped": ChompedTCN,
    "padded once": PaddedOnce,
    "groups": lambda: Of(
        lambda m, x: m.depthwise(m.pad(m.grouped(F.pad(x.mT, (3, 0), value=0.5)))).mT,
        grouped=nn.Conv1d(4, 6, 2, dilation=3, groups=2),
        pad=nn.ConstantPad1d((4, 0), 0),
        depthwise=nn.Conv1d(6, 6, 5, groups=6),
    ),
    "shifts": lambda: Of(lambda m, x: x - F.pad(x, (0, 0, 2, -2)) + 0.1 * x.cumsum(1)),
    "composite": OutOfOrder,
}


class Pedal(nn.Module):
    """A signal, a knob that moves, and knobs that stay put, to two outputs."""

    def __init__(self):
        super().__init__()
        self.enter, self.film, self.rtf = nn.Linear(4, 6), nn.Linear(2, 6), rtf(6)

    def forward(self, x, moving, knobs):
        held = knobs[:, None].expand(-1, x.shape[1], -1)
        y = self.rtf(self.enter(torch.cat([x, moving, held], -1)) * self.film(knobs).unsqueeze(1))
        return y[..., :2], y.square().sum(-1)


def pedal_inputs(batch, time):
    return torch.randn(batch, time, 1), torch.rand(batch, time, 1), torch.rand(batch, 2)


def amplifier():
    """Like the default model of audio, with slow poles among its filters."""
    sizes = {"state_size": 4, "trunc_len": 4096, "ceiling": 9, "activation": "tanh"}
    model = SignalModel(1, 1, sample_rate=48000, **sizes)
    for layer in model.modules():
        if isinstance(layer, RTF):
            layer.start_with_long_memory(4)
            layer.numerator.data += 0.02 * torch.randn_like(layer.numerator)
    model.networks[0][-1].weight.data.normal_(std=0.05)
    return model.eval()
