"""A trace can be fooled, so each stream and export is compared with `forward` before it is used."""

import copy
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from spirula import ops
from spirula.compiler.graph import Attention, Convolution, Delay, Filter, id_limits
from spirula.compiler.tracing import Trace, TraceError
from spirula.compiler.tracing.examples import run_forward
from spirula.layers.base import device_of
from spirula.layers.wrappers import stand_in

Advance = Callable[[Sequence[Tensor]], Sequence[Tensor]]

ROWS = 2
_SPLIT = 1, 1, 5, 30, 1, 11  # and then the rest
_LONGEST = 1024


def check_last_step(model: nn.Module, trace: Trace, run: Advance, time: int) -> None:
    """Refuse unless `run`, on `ROWS` whole sequences of this length, ends as the model does."""
    inputs = _draw(model, replace(trace, time=time))
    found = run([port.flatten(x, time) for x, port in zip(inputs, trace.inputs, strict=True)])
    expected = _forward(model, trace, inputs)
    ends = ([y[:, -1] for y in ys] for ys in (found, expected))
    if (error := _error(*ends)) > 1e-4 and error > 10 * _rounding(model, trace, inputs, expected):
        raise TraceError(f"its loops differ from forward by {error:.1g} of its output")


def check(model: nn.Module, trace: Trace, advance: Advance, block: int | None = None) -> None:
    """Refuse unless `advance`, from rest on `ROWS` rows, gives the model's outputs on new inputs.

    It is fed uneven pieces, or those of `block` steps.
    """
    inputs = _draw(model, trace)
    time = next(
        x.shape[1] for x, port in zip(inputs, trace.inputs, strict=True) if not port.is_held
    )
    whole = [port.flatten(x, time) for x, port in zip(inputs, trace.inputs, strict=True)]
    if block:  # the last block is filled up with copies of the last step
        places = torch.arange(-(-time // block) * block).clamp(max=time - 1)
        whole, cuts = [x[:, places] for x in whole], [*range(0, len(places) + 1, block)]
    else:
        cuts = [0, *(cut for cut in itertools.accumulate(_SPLIT) if cut < time), time]
    pieces = [advance([x[:, a:b] for x in whole]) for a, b in itertools.pairwise(cuts)]
    found = [torch.cat(parts, dim=1)[:, :time] for parts in zip(*pieces, strict=True)]
    expected = _forward(model, trace, inputs)
    dtypes = {y.dtype for y in found + expected} | {node.dtype for node in trace.graph.nodes}
    # Any two ways to run clustered poles differ by far more than a rounding.
    filters = (torch.from_numpy(n.a) for n in trace.graph.nodes if isinstance(n, Filter))
    is_exact = dtypes == {torch.float64} and all(ops.is_well_conditioned(a).all() for a in filters)
    law, error = 1e-9 if is_exact else 1e-4, _error(found, expected)
    if error > law and error > 10 * _rounding(model, trace, inputs, expected):
        raise TraceError(
            f"run in pieces, it differs from forward by {error:.1g} of its output. Its forward may "
            "change its own attributes, change a tensor through a view, draw random numbers, or "
            "compute outside torch"
        )


def _draw(model: nn.Module, trace: Trace) -> list[Tensor]:
    """Long enough for every delay and window to fill, within reason."""
    nodes, noise = trace.graph.nodes, torch.Generator().manual_seed(1)
    reach = (
        n.steps if isinstance(n, Delay) else n.window or 0
        for n in nodes
        if isinstance(n, Delay | Attention)
    )
    time = max(min(sum(_SPLIT) + 20 + max(reach, default=0), _LONGEST), trace.time)
    time = min([time, *(n.taps.shape[1] for n in nodes if isinstance(n, Convolution))])
    time = min([time, *(limit - 1 for limit in trace.refused_lengths if limit > trace.time)])
    limits = sorted(id_limits(trace.graph), key=lambda limit: -limit[2])
    ids = {place: count for place, _, count in limits}
    drawn = (port.draw(ROWS, time, noise, ids.get(i, 1)) for i, port in enumerate(trace.inputs))
    return [x.to(device_of(model)) for x in drawn]


def _forward(model: nn.Module, trace: Trace, inputs: Sequence[Tensor]) -> list[Tensor]:
    batches = [inputs] if trace.rows > 1 else list(zip(*(x.split(1) for x in inputs), strict=True))
    results = [pytree.tree_leaves(run_forward(stand_in(model), batch)) for batch in batches]
    by_output = zip(trace.outputs, *results, strict=True)
    return [
        torch.cat(parts).reshape(ROWS, parts[0].shape[1], -1) for port, *parts in by_output if port
    ]


def _error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The law's measure, for the worst output. Values that are not finite must be so in both."""
    errors = []
    for one, other in zip(found, expected, strict=True):
        y, right = one.cpu().to(torch.complex128), other.cpu().to(torch.complex128)
        if y.shape != right.shape or not torch.equal(y.isfinite(), is_finite := right.isfinite()):
            return torch.inf
        errors.append(float((y - right)[is_finite].norm() / (right[is_finite].norm() + 1e-30)))
    return max(errors)


def _rounding(
    model: nn.Module, trace: Trace, inputs: Sequence[Tensor], expected: Sequence[Tensor]
) -> float:
    """How far `forward` itself is from exact, as a half type or an ill-conditioned model is."""
    wide = copy.deepcopy(stand_in(model)).cpu().double()
    given = [x.cpu().double() * (1 + 1e-15) if x.is_floating_point() else x.cpu() for x in inputs]
    try:
        return min(_error(expected, _forward(wide, trace, given)), 0.02)
    except RuntimeError:  # its code fixes a type
        return 0.0
