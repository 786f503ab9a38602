"""What keeps an RTF's weights meaning the same filters when they are saved, averaged or cast."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from spirula import ops
from spirula.errors import SpirulaError

_CONSTRAINTS = ("stable", "montel", "none")  # saved weights name theirs by its place here
_DRIFT = 1e-4  # a long moving average in float32 stays this near to a constant


class Definition(NamedTuple):
    """The arguments that change what the weights mean but not their shapes."""

    period: int
    constraint: str
    ceiling: float
    bidirectional: bool

    def as_tensor(self) -> Tensor:
        """In float64, which keeps these values through any average of state dicts."""
        place = _CONSTRAINTS.index(self.constraint)
        values = self.period, place, round(self.ceiling * 1e9), int(self.bidirectional)
        return torch.tensor(values, dtype=torch.float64, device="cpu")

    def check(self, saved: Tensor, layer: str) -> None:
        """Refuse another definition, but allow for the rounding of averages and casts."""
        if not isinstance(saved, Tensor) or saved.shape != (4,):
            raise SpirulaError(f"These weights have no valid definition for {layer}.")
        if saved.is_meta:
            return
        is_narrow = saved.is_floating_point() and saved.dtype != torch.float64
        rounding = max(_DRIFT, 2 * torch.finfo(saved.dtype).eps) if is_narrow else 0.0
        own = self.as_tensor().to(saved.dtype if is_narrow else torch.float64).tolist()
        # Periods are even, so one that a cast to whole numbers has cut by 1 is still this one.
        margins = (rounding, 1.0), (0.0, 0.1), (max(rounding, _DRIFT), 0.0), (0.0, 0.1)
        found = saved.tolist()
        if all(
            math.isclose(theirs, ours, rel_tol=share, abs_tol=margin)
            for theirs, ours, (share, margin) in zip(found, own, margins, strict=True)
        ):
            return
        period, place, ceiling, both = found
        constraint = dict(enumerate(_CONSTRAINTS)).get(round(place, 1), "mixed")
        raise SpirulaError(
            f"These weights belong to an RTF with trunc_len={period:.0f}, "
            f"ceiling={ceiling / 1e9:g}, constraint={constraint!r} and bidirectional={both > 0.5}. "
            f"In {layer} they would be other filters."
        )


def narrowest_type(
    weights: Mapping[str, Tensor], asked: Tensor, is_safe: Callable[[], bool]
) -> torch.dtype:
    """The type of `asked`, or the next wider one that leaves the filters as they are.

    Rounding must change no weight, or else the filters must be safe in float32 (`is_safe`). Half
    types have too few digits for any pole that they do not hold exactly.
    """
    widest = max((x.dtype for x in weights.values()), key=lambda dtype: dtype.itemsize)
    if asked.dtype in (widest, torch.float64) or not asked.is_floating_point():
        return asked.dtype
    if asked.is_meta or not all(map(ops.has_values, weights.values())):
        return asked.dtype
    for dtype in (asked.dtype, torch.float32):
        rounded = {name for name, x in weights.items() if not x.to(dtype).to(x.dtype).equal(x)}
        keeps_poles = dtype == torch.float32 or not rounded & {"denominator", "budget"}
        if not rounded or (keeps_poles and is_safe()):
            return dtype
    if ops.wide_dtype(asked.device) != torch.float64 and widest == torch.float64:
        raise SpirulaError(
            f"This RTF's filters need float64, which {asked.device.type} lacks. Run it on the CPU."
        )
    return widest
