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
from spirula.layers import RTF, AttentionBlock, Layer
from spirula.models import Classifier, FewShotModel, SignalModel
from spirula.models.folder import METRICS, Location, open_as
from spirula.stream.stream import layer_of
from spirula.tasks import pictures
from spirula.tasks.few_shot.episodes import pick_examples
from spirula.tasks.few_shot.use import embed_all, read_for
from spirula.tasks.signal.use import first_predictions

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
    if selection and data is None:
        raise SpirulaError(f"{min(selection)} needs data to apply to.")
    found = open_as(nn.Module, model)
    layer = copy.deepcopy(layer_of(found))
    layer = layer.cpu().eval().requires_grad_(False)
    filters = [module for module in layer.modules() if isinstance(module, RTF)]
    poles, zeros = _roots(filters)
    response = _response_at_rest(layer, filters)
    facts = {
        "type": type(found).__name__,
        "parameters": sum(weight.numel() for weight in found.parameters()),
        "receptive_field": None if math.isinf(layer.receptive_field) else layer.receptive_field,
        "memory_length": None if response is None else _memory_length(response),
        "filters": sum(len(rtf.direct) for rtf in filters),
        "unstable_filters": sum(int(rtf.unstable_channels().sum()) for rtf in filters),
        "largest_pole": float(np.abs(poles).max()) if len(poles) else None,
    }
    if out is None:
        return facts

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
    if not isinstance(model, nn.Module) and (metrics := Path(model) / METRICS).is_file():
        panels.append(pictures.training_curve(_history(metrics)))
    if data is not None and not isinstance(found, SignalModel | FewShotModel):
        raise SpirulaError(
            f"Only a signal or few-shot model can be shown on data, not a {facts['type']}."
        )
    tokens = _episode(found, data, **selection) if isinstance(found, FewShotModel) else None
    panels += [pictures.attention(*pair) for pair in _attention_maps(layer, tokens)]
    wide = []
    if data is not None and isinstance(found, SignalModel):
        wide = pictures.prediction(*first_predictions(found, data, **selection))
    if not panels and response is not None:
        panels.append(pictures.impulse_response(response[:, :8]))
    pictures.save(Path(out), panels, wide, overwrite)
    return facts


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
def _episode(model: FewShotModel, data: Location | None, split: Location | None = None) -> Tensor:
    """SNAIL's input for a two-shot episode in class order, with a query of each class after it."""
    if data is None:
        centres = torch.randn(
            model.ways, 1, model.features, generator=(random := torch.Generator().manual_seed(0))
        )
        vectors = (
            centres + torch.randn(model.ways, 3, model.features, generator=random) / 2
        ) / 1.25**0.5
    else:
        classes = read_for(model, data, split, 3)
        chosen = np.random.default_rng(0).permutation(len(classes.names))[: model.ways]
        picks = pick_examples(np.random.default_rng(0), classes.counts, chosen, 3)
        vectors = embed_all(model, classes.examples[picks.ravel()]).cpu().unflatten(0, picks.shape)
    labels = torch.arange(len(vectors)).repeat_interleave(2)
    return torch.cat(
        [model.tokens(vectors[:, :2].flatten(0, 1), labels), model.tokens(vectors[:, 2])]
    )[None]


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
