"""What a model is and what it has learned, in figures. `pictures.py` draws them."""

import copy
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.layers import RTF, AttentionBlock, Layer, Sequential
from spirula.models import Classifier, SignalModel
from spirula.models.folder import METRICS, Location, open_as
from spirula.tasks import pictures
from spirula.tasks.jobs import job_of

_LONGEST_PROBE, _LONGEST_WITH_ATTENTION = 1 << 16, 256
_MOST_ROOTS, _HIGHEST_ORDER = 4096, 256  # finding roots costs the cube of the order


def inspect_model(
    model: nn.Module | Location,
    out: Location | None = None,
    *,
    data: Location | None = None,
    overwrite: bool = False,
    **selection: Any,
) -> dict[str, Any]:
    """Return a model's size, memory and stability, and draw it in the picture `out`, if given.

    With `data`, the picture shows the model at work on it. For a signal model, `selection` takes
    `input`, `target` and `rows`; for a few-shot model, `split`.
    """
    if (given := [name for name, value in selection.items() if value]) and data is None:
        raise SpirulaError(f"{min(given)} needs data to apply to.")
    found = open_as(nn.Module, model)
    job = job_of(found)
    layer = _as_layer(found.get_submodule(job.layer if job else ""))
    if out is None:
        return _examine(found, layer)[0]
    with pictures.claim(Path(out), overwrite, [Path(data)] if data else []) as picture:
        if job and job.inspect:
            scene = job.load(job.inspect)(found, data, **selection)
        elif data is None:
            scene = pictures.Scene()
        else:
            raise SpirulaError(f"A {type(found).__name__} cannot be shown on data.")
        facts, panels = _examine(found, layer)
        if not isinstance(model, nn.Module) and (metrics := Path(model) / METRICS).is_file():
            panels.append(pictures.training_curve(_history(metrics)))
        panels += [pictures.attention(*pair) for pair in _attention_maps(layer, scene.tokens)]
        if not panels and (response := _response_at_rest(layer, [])) is not None:
            panels.append(pictures.impulse_response(response[:, :8]))
        pictures.draw(picture, panels, scene.panels)
    return facts


def _as_layer(module: nn.Module) -> Layer:
    """A copy on the CPU, which is free to probe."""
    layer = Sequential(*module) if type(module) is nn.Sequential else module
    if not isinstance(layer, Layer):
        raise SpirulaError(f"This needs a Spirula layer or model, not a {type(layer).__name__}.")
    return copy.deepcopy(layer).cpu().eval().requires_grad_(False)


def _examine(model: nn.Module, layer: Layer) -> tuple[dict[str, Any], list[pictures.Panel]]:
    """The model's figures, and panels of its filters."""
    filters = [module for module in layer.modules() if isinstance(module, RTF)]
    poles, zeros = _roots(filters)
    response = _response_at_rest(layer, filters)
    facts = {
        "type": type(model).__name__,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "receptive_field": None if math.isinf(layer.receptive_field) else layer.receptive_field,
        "memory_length": None if response is None else _memory_length(response),
        "filters": sum(len(rtf.direct) for rtf in filters),
        "unstable_filters": sum(int(rtf.unstable_channels().sum()) for rtf in filters),
        "largest_pole": float(np.abs(poles).max()) if len(poles) else None,
    }
    panels = []
    if len(poles):
        panels.append(pictures.poles_and_zeros(poles[:_MOST_ROOTS], zeros[:_MOST_ROOTS]))
    if filters and response is not None:
        shown = response[: max(16, _memory_length(response) * 3 // 2), :8]
        rate = getattr(layer, "sample_rate", None)
        panels += [
            pictures.frequency_response(response[:, :8], rate),
            pictures.impulse_response(shown),
        ]
    elif filters:
        taps = filters[0].kernel(min(filters[0].period, 8 * filters[0].state_size))[:8].T.numpy()
        panels.append(pictures.impulse_response(taps, "Filters of the first layer"))
    return facts, panels


def _history(path: Path) -> list[dict[str, float]]:
    try:
        first, *rest = map(json.loads, path.read_bytes().splitlines())
    except ValueError as error:
        raise SpirulaError(f"{path} is damaged. Remove it to inspect the model.") from error
    return [first, *rest]


def _roots(filters: list[RTF]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Every pole, and the zeros of as many filters as a picture can hold."""
    if not filters or max(rtf.state_size for rtf in filters) > _HIGHEST_ORDER:
        return np.empty(0), np.empty(0)
    tops, bottoms = zip(*(rtf.coefficients() for rtf in filters), strict=True)
    poles = [np.roots(a) for rows in bottoms for a in np.unique(rows.numpy(), axis=0)]
    numerators = [b for rows in tops for b in rows.numpy()][
        : 1 + _MOST_ROOTS // filters[0].state_size
    ]
    return np.concatenate(poles), np.concatenate([np.roots(b) for b in numerators])


def _response_at_rest(layer: Layer, filters: list[RTF]) -> NDArray[Any] | None:
    """(lags, inputs): how the sum of the outputs moves with a small input that many steps ago."""
    if layer.in_channels is None or isinstance(layer, Classifier):  # a mean never forgets
        return None
    longest = min(
        _LONGEST_PROBE,
        layer.receptive_field,
        *(rtf.period for rtf in filters if rtf.unstable_channels().any()),
    )
    if any(isinstance(m, AttentionBlock) and m.window is None for m in layer.modules()):
        if not filters:
            return None
        longest = min(longest, _LONGEST_WITH_ATTENTION)
    rest = (
        layer.input_scaling.mean
        if isinstance(layer, SignalModel)
        else torch.zeros(layer.in_channels)
    )
    dtype, length = next(layer.parameters()).dtype, 1024
    while True:
        x = rest.to(dtype).repeat(1, int(min(length, longest)), 1).requires_grad_()
        response = torch.autograd.grad(layer(x)[0, -1].sum(), x)[0][0].flip(0).double().numpy()
        if length >= longest or _memory_length(response) < length / 2:
            return response
        length *= 4


def _memory_length(response: NDArray[Any]) -> int:
    """The lags that hold all but a millionth of the response's energy."""
    remaining = np.square(response).sum(1)[::-1].cumsum()
    return int((remaining > 1e-6 * remaining[-1]).sum())


@torch.no_grad()
def _attention_maps(layer: Layer, x: Tensor | None) -> list[tuple[str, NDArray[Any]]]:
    """The weights of each attention block on x, or on noise."""
    blocks = [module for module in layer.modules() if isinstance(module, AttentionBlock)]
    if not blocks or layer.in_channels is None:
        return []
    source = "an episode" if x is not None else "noise"
    if x is None:
        x = torch.randn(1, 48, layer.in_channels, generator=torch.Generator().manual_seed(0))
    maps: list[Tensor] = []
    for block in blocks:
        block.register_forward_pre_hook(lambda block, inputs: maps.append(block.weights(inputs[0])))
    layer(x.to(next(layer.parameters()).dtype))
    return [
        (f"Attention {n}, on {source}", m[0].mean(0).float().numpy()) for n, m in enumerate(maps, 1)
    ]
