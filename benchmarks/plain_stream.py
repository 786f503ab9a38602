"""A yardstick: streaming as one would write it in plain float32 torch, with cached coefficients."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula import RTF, AttentionBlock, DenseBlock, Layer, SignalModel
from spirula.models import Block

Stage = Callable[[Tensor], Tensor]


class PlainStream:
    """One row, in blocks of one size, of an unscaled signal model or a SNAIL with a window."""

    def __init__(self, model: nn.Module, block: int) -> None:
        assert not isinstance(model, SignalModel) or model.members == 1
        self.stages = list(_stages(model, block))

    def __call__(self, x: Tensor) -> Tensor:
        x = x[0]
        for stage in self.stages:
            x = stage(x)
        return x[None]


def _stages(module: nn.Module, block: int) -> list[Stage]:
    if isinstance(module, nn.Linear):
        bias = torch.zeros(module.out_features) if module.bias is None else module.bias
        return [lambda x, w=module.weight.T: torch.addmm(bias, x, w)]
    if isinstance(module, Block):
        filtered, (mix,) = _filter(module.rtf, block), _stages(module.mix, block)
        rest = F.glu(module.mix.bias)
        return [lambda x: x + F.glu(mix(filtered(x))) - rest]
    if isinstance(module, DenseBlock):
        return [_dense(module)]
    if isinstance(module, AttentionBlock):
        return [_attention(module, block)]
    inner = (
        module if hasattr(module, "__iter__") or not isinstance(module, Layer) else module.parts()
    )
    return [stage for part in inner for stage in _stages(part, block)]


def _filter(layer: RTF, block: int) -> Stage:
    """Transposed direct form II for a step. For a block, an FFT and the state's decay."""
    (b, a), order = (part.float() for part in layer.coefficients()), layer.state_size
    if block == 1:
        state = torch.zeros(order + 1, layer.d_model)
        first, b, a = b[:, 0].clone(), b.T[1:].contiguous(), a.T[1:].contiguous()
        head, body, tail = state[:1], state[:-1], state[1:]

        def step(x: Tensor) -> Tensor:
            y = torch.addcmul(head, first, x)
            body.copy_(torch.addcmul(tail, b, x).addcmul_(a, y, value=-1))
            return y

        return step

    size, memory = 2 * block, [torch.zeros(layer.d_model, order)]
    inverse = RTF.from_coefficients(torch.ones(len(a), 1), a, layer.trunc_len).kernel(block).float()
    response, inverse, b, a = (
        torch.fft.rfft(x, size) for x in (layer.kernel(block), inverse, b, a)
    )

    def advance(x: Tensor) -> Tensor:
        spectrum = torch.fft.rfft(x.T, size)
        y = torch.fft.irfft(spectrum * response + torch.fft.rfft(memory[0], size) * inverse)[
            :, :block
        ]
        memory[0] = torch.fft.irfft(spectrum * b - torch.fft.rfft(y, size) * a)[
            :, block : block + order
        ]
        return y.T

    return advance


def _dense(layer: DenseBlock) -> Stage:
    weight, history = layer.weight.T, [torch.zeros(layer.dilation, 2 * layer.filters)]
    bias = F.pad(layer.bias, (2 * layer.filters, 0))

    def advance(x: Tensor) -> Tensor:
        past, present = torch.addmm(bias, x, weight).chunk(2, 1)
        late, history[0] = torch.cat([history[0], past]).split([len(x), layer.dilation])
        value, gate = (present + late).chunk(2, 1)
        return torch.cat([x, value.tanh() * gate.sigmoid()], 1)

    return advance


def _attention(layer: AttentionBlock, block: int) -> Stage:
    (project,), keys, window = _stages(layer.project, block), layer.k_size, layer.window
    history = [torch.zeros(0, keys + layer.v_size)]
    lag = torch.arange(block)[:, None] + window - 1 - torch.arange(window - 1 + block)
    mask = torch.zeros(lag.shape).masked_fill((lag < 0) | (lag >= window), -torch.inf)

    def advance(x: Tensor) -> Tensor:
        qkv = project(x)
        kv = torch.cat([history[0], qkv[:, keys:]])
        history[0] = kv[1 - window :]
        scores = torch.addmm(mask[:, -len(kv) :], qkv[:, :keys], kv[:, :keys].T, alpha=keys**-0.5)
        return torch.cat([x, scores.softmax(1) @ kv[:, keys:]], 1)

    return advance
