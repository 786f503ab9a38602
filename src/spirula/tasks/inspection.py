"""Measuring a model and its filters. `pictures.py` draws the plots."""

import copy
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.signal
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from spirula.data.records.sources import as_list
from spirula.errors import SpirulaError
from spirula.layers import RTF, AttentionBlock, Layer, Sequential
from spirula.layers.fixed import FixedFilter, RunningSum
from spirula.models import Classifier, SignalModel
from spirula.models.folder import METRICS, Location, open_as
from spirula.tasks import pictures
from spirula.tasks.jobs import job_of
from spirula.tasks.signal.reading import input_names, output_names

_LONGEST_PROBE, _LONGEST_WITH_ATTENTION = 1 << 16, 256
_MOST_ROOTS, _HIGHEST_ORDER = 4096, 256  # finding roots costs the cube of the order
_MOST_PATHS = 9
_PROBE_ROWS, _NOISE_POLES = 1 << 16, (0.0, 0.5, 0.8, 0.95, 0.99, 0.998)


class _Path(NamedTuple):
    """The impulse response from one input to one output."""

    name: str
    output: int
    taps: NDArray[Any]


def inspect_model(
    model: nn.Module | Location,
    out: Location | None = None,
    *,
    data: Any = None,
    overwrite: bool = False,
    **selection: Any,
) -> dict[str, Any]:
    """Measure a model's size, memory and stability, and plot what it has learned.

    Args:
        model: A Spirula layer or model, or its folder.
        out: A .png, .svg or .pdf file for the plot. Without it, nothing is drawn.
        data: Data on which to plot a signal model's predictions or a few-shot model's attention.
        overwrite: Whether to replace `out` if it exists.
        selection: The options of `evaluate_signal` for a signal model, or `split` for a few-shot
            model.

    Returns:
        The model's "type", its number of "parameters", its "receptive_field" (None if unbounded),
        the "memory_length" of its linear response, its numbers of "filters" and
        "unstable_filters", and the magnitude of its "largest_pole". A signal model adds its
        "sample_rate", "time_step", "delay", "dead_time" and "integrators".
    """
    if data is None and (given := [name for name, value in selection.items() if as_list(value)]):
        raise SpirulaError(f"{min(given)} needs data to apply to.")
    found = open_as(nn.Module, model)
    job = job_of(found)
    layer = _as_layer(found.get_submodule(job.layer if job else ""))
    if out is None:
        return _examine(found, layer)[0]
    sources = [Path(data)] if isinstance(data, str | os.PathLike) else []
    with pictures.claim(Path(out), overwrite, sources) as picture:
        if job and job.inspect:
            scene = job.load(job.inspect)(found, data, **selection)
        elif data is None:
            scene = pictures.Scene()
        else:
            raise SpirulaError(f"A {type(found).__name__} cannot be shown on data.")
        facts, panels = _examine(found, layer)
        if not isinstance(model, nn.Module) and (metrics := Path(model) / METRICS).is_file():
            history = _history(metrics)  # a fit in closed form has one row, and no curve
            panels += [pictures.training_curve(history)] if len(history) > 1 else []
        panels += [pictures.attention(*pair) for pair in _attention_maps(layer, scene.tokens)]
        if not panels and (response := _linear_response(layer, [])) is not None:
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
    """The model's figures, and panels of its filters. `layer` is a copy, which this may change."""
    sums, step = None, None
    weights = sum(weight.numel() for weight in model.parameters())
    if isinstance(layer, SignalModel):
        # Its baseline is never run, and a running sum's response would never end.
        sums, layer.integrator, layer.baseline = layer.integrator, None, None
        step = 1 / layer.sample_rate if layer.sample_rate else layer.time_step
        weights = sum(weight.numel() for weight in layer.parameters())
    filters = [module for module in layer.modules() if isinstance(module, RTF)]
    fixed = [module for module in layer.modules() if isinstance(module, FixedFilter)]
    poles, zeros = _roots([*fixed, *filters])
    response = _linear_response(layer, filters)
    facts = {
        "type": type(model).__name__,
        "parameters": weights,
        "receptive_field": None if math.isinf(layer.receptive_field) else layer.receptive_field,
        "memory_length": None if response is None else _memory_length(response),
        "filters": sum(len(rtf.direct) for rtf in filters) + sum(x.channels for x in fixed),
        "unstable_filters": sum(int(rtf.unstable_channels().sum()) for rtf in filters),
        "largest_pole": float(np.abs(poles).max()) if len(poles) else None,
        **(_signal_facts(layer) if isinstance(layer, SignalModel) else {}),
    }
    panels = []
    if len(poles):
        panels.append(pictures.poles_and_zeros(poles[:_MOST_ROOTS], zeros[:_MOST_ROOTS]))
    if (filters or fixed) and response is not None:
        lines = _paths(layer, filters, response)
        panels += _response_panels(lines, sums, step, _memory_length(response))
    elif filters:
        taps = filters[0].kernel(min(filters[0].period, 8 * filters[0].state_size))[:8].T.numpy()
        panels.append(pictures.impulse_response(taps, "Filters of the first layer"))
    return facts, panels


def _signal_facts(model: SignalModel) -> dict[str, Any]:
    return {
        "sample_rate": model.sample_rate,
        "time_step": model.time_step,
        "delay": model.delay or None,
        "dead_time": model.dead_time or None,
        "integrators": [output_names(model)[place] for place in model.integrators] or None,
    }


def _paths(layer: Layer, filters: list[RTF], total: NDArray[Any]) -> list[_Path]:
    """A few impulse responses: of a signal model's outputs one by one, and else of their sum."""
    if not isinstance(layer, SignalModel):
        return [_Path(f"input {n}", 0, taps) for n, taps in enumerate(total.T[:_MOST_PATHS])]
    paths = []
    for output, target in enumerate(output_names(layer)[: -(-_MOST_PATHS // layer.in_channels)]):
        own = total if layer.out_channels == 1 else _linear_response(layer, filters, output)
        assert own is not None
        named = zip(input_names(layer), own.T, strict=True)
        paths += [_Path(f"{name} to {target}", output, taps) for name, taps in named]
    return paths[:_MOST_PATHS]


def _response_panels(
    paths: list[_Path], sums: FixedFilter | None, step: float | None, memory: int
) -> list[pictures.Panel]:
    """A Bode plot, from well below the slowest dynamics, and the impulse responses."""
    shown, size = max(16, memory * 3 // 2), 1 << max(10, (16 * memory).bit_length())
    frequencies, spectra, impulses = np.fft.rfftfreq(size)[1:], {}, []
    for name, output, taps in paths:
        b, a = (x[output].numpy() for x in sums.coefficients()) if sums else ([1.0], [1.0])
        ratio = np.fft.rfft(b, size)[1:] / np.fft.rfft(a, size)[1:]
        spectra[name] = np.fft.rfft(taps, size)[1:] * ratio
        impulses.append(scipy.signal.lfilter(b, a, np.pad(taps, (0, shown))[:shown]))
    # Decades in which nothing happens yet would crowd out the rest.
    has_moved = np.any([np.abs(x - x[0]) > 0.1 * np.abs(x[0]) for x in spectra.values()], axis=0)
    first = int(has_moved.argmax()) // 3
    return [
        *pictures.bode(frequencies[first:], {k: x[first:] for k, x in spectra.items()}, step),
        pictures.impulse_response(np.stack(impulses, axis=1), step=step),
    ]


def _history(path: Path) -> list[dict[str, float]]:
    try:
        first, *rest = map(json.loads, path.read_bytes().splitlines())
    except ValueError as error:
        raise SpirulaError(f"{path} is damaged. Remove it to inspect the model.") from error
    return [first, *rest]


def _roots(filters: list[RTF | FixedFilter]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Every pole, and the zeros of as many filters as a picture can hold."""
    orders = [x.state_size if isinstance(x, RTF) else x.order for x in filters]
    if not filters or max(orders) > _HIGHEST_ORDER:
        return np.empty(0), np.empty(0)
    tops, bottoms = zip(*(x.coefficients() for x in filters), strict=True)
    poles = [np.roots(a) for rows in bottoms for a in np.unique(rows.numpy(), axis=0)]
    numerators = [b for rows in tops for b in rows.numpy()][: 1 + _MOST_ROOTS // orders[-1]]
    return np.concatenate(poles), np.concatenate([np.roots(b) for b in numerators])


def _linear_response(
    layer: Layer, filters: list[RTF], output: int | None = None
) -> NDArray[Any] | None:
    """(lags, inputs): how an output, or their sum, moves with a small change that many steps ago.

    For a signal model, this is averaged over random inputs at the level of its training data, which
    gives its best linear approximation. Exactly at rest, where it was never trained, it may differ.
    """
    if layer.in_channels is None or isinstance(layer, Classifier):  # a mean never forgets
        return None
    if any(isinstance(module, RunningSum) for module in layer.modules()):  # nor does a sum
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
    dtype = next(layer.parameters()).dtype
    length = 1024 + 2 * max(getattr(layer, "dead_time", ()), default=0)
    while True:
        x = torch.zeros(1, int(min(length, longest)), layer.in_channels, dtype=dtype)
        if isinstance(layer, SignalModel):
            x = _typical_inputs(layer, x.shape[1])
        with torch.enable_grad():
            y = layer(x.requires_grad_())[:, -1, slice(None) if output is None else output].sum()
        response = torch.autograd.grad(y, x)[0].mean(0).flip(0).double().numpy()
        if length >= longest or _memory_length(response) < length / 2:
            return response
        length *= 4


def _typical_inputs(model: SignalModel, length: int) -> Tensor:
    """(runs, length, inputs): noise with the mean and the spread of the training inputs.

    The model does not store their spectrum, so the noise is low-passed until the outputs have about
    their own spread too.
    """
    runs = 1 if model.is_linear else int(np.clip(_PROBE_ROWS // length, 4, 32))
    white = np.random.default_rng(0).normal(size=(runs, length, model.in_channels))

    def coloured(pole: float) -> Tensor:
        noise = scipy.signal.lfilter([math.sqrt(1 - pole**2)], [1, -pole], white, axis=1)
        return model.input_scaling.undo(torch.from_numpy(noise))

    def mismatch(x: Tensor) -> float:
        level = model.target_scaling(model(x[:4])[:, length // 2 :]).std(correction=0)
        return abs(math.log(float(level) + 1e-30))

    return min(map(coloured, _NOISE_POLES), key=mismatch)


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
