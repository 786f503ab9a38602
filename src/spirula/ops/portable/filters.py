"""The step-up and the recurrence, in far fewer launches than one for each step."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.ops.reference import filters as reference
from spirula.ops.reference.masks import clear_padding, recent

_BLOCK = 64


def stable_denominator(raw: Tensor, logits: Tensor, ceiling: float) -> Tensor:
    return reference.denominator_by(_step_up_as_a_tree, raw, logits, ceiling)


def _step_up_as_a_tree(reflections: Tensor) -> Tensor:
    """Each step is the matrix [[1, k/z], [k, 1/z]] of polynomials. Neighbours multiply in pairs."""
    order = reflections.shape[1]
    k = F.pad(reflections, (0, (1 << (order - 1).bit_length()) - order))
    zero, one = torch.zeros_like(k), torch.ones_like(k)
    steps = torch.stack([one, zero, zero, k, k, zero, zero, one], dim=2).unflatten(2, (2, 2, 2))
    while steps.shape[1] > 1:
        terms = 2 * steps.shape[4] - 1
        early, late = torch.fft.rfft(steps, terms).unflatten(1, (-1, 2)).unbind(2)
        steps = torch.fft.irfft((late[:, :, :, :, None] * early[:, :, None]).sum(3), terms)
    a: Tensor = steps[:, 0, 0, :, 1 : order + 1].sum(1)
    return a


def recur(
    x: Tensor, b: Tensor, a: Tensor, state: Tensor, lengths: Tensor | None, reset: Tensor | None
) -> tuple[Tensor, Tensor]:
    """A block of steps is a triangular system, whose solution does the recurrence's own sums."""
    (_, time, _), order = x.shape, a.shape[1]
    if reset is not None or time < 4:
        return reference.recur(x, b, a, state, lengths, reset)
    size = min(time, _BLOCK)
    forward, feedback = (
        F.pad(terms.flip(1), (size - 1, size - 1)).unfold(1, order + size, 1).flip(1)
        for terms in (b, F.pad(a, (1, 0), value=1.0))
    )
    # A product would carry a NaN into the past, so it goes around.
    lines = clear_padding(x, lengths).to(state.dtype).permute(2, 1, 0)
    spoiled = (lines.detach() * 0).cumsum(1)
    past, outputs, everything = state.permute(2, 1, 0), [], [state.permute(2, 1, 0)]
    for block in lines.nan_to_num(0, 0, 0).split(size, dim=1):
        count = block.shape[1]
        known, triangle = feedback[:, :count, : order + count].split([order, count], dim=2)
        everything.append(
            torch.linalg.solve_triangular(triangle, block - known @ past, upper=False)
        )
        window = torch.cat([past, everything[-1]], dim=1)
        outputs.append(forward[:, :count, : order + count] @ window)
        past = window[:, count:]
    y, w = (
        (torch.cat(outputs, dim=1) + spoiled),
        torch.cat(everything, dim=1) + F.pad(spoiled, (0, 0, order, 0)),
    )
    return clear_padding(y.permute(2, 1, 0).to(x.dtype), lengths), recent(
        w.permute(2, 1, 0), order, lengths
    )
