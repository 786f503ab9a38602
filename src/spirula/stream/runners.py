"""Each stage's live form: frozen weights and a state, behind one call."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from spirula import ops
from spirula.layers import RTF, Composite, Layer, map_state, reset_rows
from spirula.layers.state import leaves
from spirula.models import SignalModel
from spirula.ops.cpu.jit import Array
from spirula.ops.cpu.program import Program
from spirula.ops.graph import Graph
from spirula.ops.portable.program import DeviceProgram
from spirula.stream.filters import HIGHEST_ORDER, LongFilters
from spirula.stream.lowering import lower, whole_graphs


class Runner(Protocol):
    def __call__(self, x: Tensor) -> Tensor:
        """Advance by x (batch, time, channels)."""

    def reset(self, rows: Array) -> None:
        """Put at rest the rows marked in a boolean (batch,)."""

    @property
    def state(self) -> list[Array]:
        """Arrays with the batch first."""

    def set_state(self, state: list[Array]) -> None: ...


def first_weight(model: nn.Module) -> Tensor:
    """It tells the model's type and device."""
    return next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0))


def make_runner(model: Layer, batch_size: int) -> Runner:
    weight = first_weight(model)
    if not weight.is_cpu:
        table, graphs, others = whole_graphs(model)
        if others or not graphs:
            return _Chunks(model, batch_size)
        return DeviceProgram(table, graphs, batch_size, weight.dtype, weight.device)
    dtype, runners = ops.working_dtype(weight.dtype), list[Any]()
    for stage in lower(model, HIGHEST_ORDER):
        if isinstance(stage, Graph):
            runners.append(Program(stage, batch_size, dtype))
        elif type(stage) is RTF:
            runners.append(LongFilters(stage, batch_size))
        elif isinstance(stage, Composite):
            runners.append(
                _Flow(
                    partial(_own_flow, stage), [make_runner(p, batch_size) for p in stage.parts()]
                )
            )
        else:
            runners.append(_Chunks(stage, batch_size) if isinstance(stage, Layer) else stage)
    if len(runners) == 1 and isinstance(runners[0], Program):
        return runners[0]
    return _Flow(
        partial(_chain_flow, runners), [one for one in runners if not isinstance(one, nn.Module)]
    )


def _own_flow(layer: Composite, x: Tensor, through: Callable[[Any, Tensor], Tensor]) -> Tensor:
    return layer.flow(_fitted(x, layer), through)


def _chain_flow(stages: list[Any], x: Tensor, through: Callable[[Any, Tensor], Tensor]) -> Tensor:
    for stage in stages:
        x = stage(_fitted(x, stage)) if isinstance(stage, nn.Module) else through(stage, x)
    return x


def _fitted(x: Tensor, module: nn.Module) -> Tensor:
    """Torch's modules take only their own weights' type. A signal model scales its input first."""
    if not x.is_floating_point() or isinstance(module, SignalModel):
        return x
    return ops.cast(x, next(module.parameters(), x).dtype)


class _Flow:
    """Stateful parts, and the torch code between them."""

    def __init__(self, flow: Callable[..., Tensor], parts: Sequence[Runner]) -> None:
        self._flow, self._parts = flow, parts

    def __call__(self, x: Tensor) -> Tensor:
        parts = iter(self._parts)

        def through(_: object, x: Tensor) -> Tensor:
            if not x.is_floating_point():
                return next(parts)(x)
            return ops.cast(next(parts)(ops.working(x)), x.dtype)

        with torch.no_grad():
            return self._flow(x, through)

    def reset(self, rows: Array) -> None:
        for part in self._parts:
            part.reset(rows)

    @property
    def state(self) -> list[Array]:
        return [array for part in self._parts for array in part.state]

    def set_state(self, state: list[Array]) -> None:
        arrays = iter(state)
        for part in self._parts:
            part.set_state([next(arrays) for _ in part.state])


class _Chunks:
    """Any layer on any device, through its own `chunk`."""

    def __init__(self, layer: Layer, batch_size: int) -> None:
        self._layer, self._state = layer, layer.init_state(batch_size)

    def __call__(self, x: Tensor) -> Tensor:
        y, self._state = self._layer.chunk(_fitted(x, self._layer), self._state)
        return y

    def reset(self, rows: Array) -> None:
        self._state = reset_rows(self._state, torch.from_numpy(rows))

    @property
    def state(self) -> list[Array]:
        return [part.cpu().numpy() for part in leaves(self._state)]

    def set_state(self, state: list[Array]) -> None:
        arrays = iter(state)
        self._state = map_state(lambda old: torch.tensor(next(arrays)).to(old), self._state)
