"""Graphs on any device, with their state updated in place, so that CUDA can replay a whole step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from spirula.errors import SpirulaError
from spirula.ops.dispatch import Route, choose
from spirula.ops.filters import recur
from spirula.ops.graph import Graph, Node, Op
from spirula.ops.precision import cast, wide_dtype, working_dtype
from spirula.ops.snail import attend

_FIRST_CAPACITY = 64  # steps, for attention without a window
_PLAIN: dict[Op, Callable[..., Tensor]] = {
    Op.ADD: torch.add,
    Op.MULTIPLY: torch.mul,
    Op.SIGMOID: torch.sigmoid,
    Op.TANH: torch.tanh,
    Op.RELU: torch.relu,
    Op.GELU: F.gelu,
    Op.LINEAR: F.linear,
    Op.SCALE: lambda x, scale, shift: torch.addcmul(shift, x, scale),
    Op.CONCAT: lambda *parts: torch.cat(parts, dim=2),
}


class DeviceProgram:
    """The graphs in turn, after an embedding `table` if there is one."""

    _recorded: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None  # with its input and output

    def __init__(
        self, table: Tensor | None, graphs: Sequence[Graph], batch_size: int, dtype: torch.dtype,
        device: torch.device,
    ) -> None:  # fmt: skip
        self._table, self._dtype, self._device = table, working_dtype(dtype), device
        self._nodes = [node for graph in graphs for node in graph.nodes]
        self._constants = {node: self._place(node) for node in self._nodes}
        self._stateful = [node for node in self._nodes if node.op >= Op.DELAY]
        self.set_state(
            [np.zeros(batch_size, np.int64), *(self._rest(n, batch_size) for n in self._stateful)]
        )

    def __call__(self, x: Tensor) -> Tensor:
        if (self._table is None) != x.is_floating_point():
            wanted = "real floating-point values" if self._table is None else "whole token ids"
            raise SpirulaError(f"This model reads {wanted}, not {x.dtype}.")
        if not x.shape[1]:
            return x.new_empty((*x.shape[:2], self._nodes[-1].width), dtype=self._dtype)
        self._make_room(x.shape[1])
        self._steps += x.shape[1]
        if x.shape[1] == 1 and x.is_cuda and choose("replay", [x], True) is Route.TRITON:
            return self._replay(x)
        return self._run(x)

    def _replay(self, x: Tensor) -> Tensor:
        if self._recorded is None or self._recorded[1].dtype != x.dtype:
            y, source, graph = self._run(x), x.clone(), torch.cuda.CUDAGraph()  # this also warms up
            with (
                torch.cuda.device(x.device),
                torch.cuda.graph(graph, stream=torch.cuda.Stream(x.device)),
            ):
                self._recorded = graph, source, self._run(source)  # recording runs nothing
            return y
        graph, source, y = self._recorded
        source.copy_(x)
        graph.replay()
        return y.clone()

    def _run(self, x: Tensor) -> Tensor:
        values: dict[Node, Tensor] = {}
        y = x if self._table is None else F.embedding(x.long(), self._table)
        with torch.no_grad():
            for node in self._nodes:
                y = values[node] = self._apply(node, *([values[n] for n in node.inputs] or [y]))
            self._ages += x.shape[1]
        return y if self._table is None else cast(y, self._dtype)

    def _apply(self, node: Node, x: Tensor, *others: Tensor) -> Tensor:
        constants, memory = self._constants[node], self._memory.get(node, x)
        match node.op:
            case Op.INPUT:
                return cast((x - constants[1]) * constants[0] if constants else x, self._dtype)
            case Op.OUTPUT:
                return x * constants[0] + constants[1] if constants else x
            case Op.SLICE:
                return x.narrow(2, node.sizes[0], node.width)
            case Op.NORM:
                weight, bias, epsilon = *constants[:2], float(node.constants[2][0])
                if node.sizes[0]:
                    return F.layer_norm(x, weight.shape, weight, bias, epsilon)
                return F.rms_norm(x, weight.shape, weight, epsilon) + bias
            case Op.DELAY:
                return _after(memory, x)[:, : x.shape[1]]
            case Op.MEAN:
                sums = memory + x.cumsum(1, dtype=memory.dtype)
                memory.copy_(sums[:, -1:])
                return cast(sums / self._counts(x)[..., None], x.dtype)
            case Op.FILTER:
                y, after = recur(x, constants[0], constants[1], memory)
                memory.copy_(after)
                return y
            case Op.ATTEND:
                heads, keys, window = node.sizes
                qkv = F.pad(_after(memory, x[..., keys:]), (keys, 0))
                qkv[:, memory.shape[1] :, :keys] = x[..., :keys]
                ends = torch.arange(memory.shape[1] + 1, qkv.shape[1] + 1, device=x.device)
                return attend(qkv, ends - self._counts(x).clamp(max=window or 2**62), heads, keys)
        return _PLAIN[node.op](x, *others, *constants)

    def _counts(self, x: Tensor) -> Tensor:
        """(batch, time): the steps read since rest, after each of x's."""
        return self._ages[:, None] + torch.arange(1, x.shape[1] + 1, device=x.device)

    def _place(self, node: Node) -> list[Tensor]:
        constants = list(node.constants)
        if node.op <= Op.OUTPUT and (constants[0] == 1).all() and not constants[1].any():
            return []
        if node.op == Op.FILTER:
            constants[1] = constants[1][:, 1:]
        is_wide = node.op in (Op.INPUT, Op.OUTPUT, Op.FILTER)
        dtype = wide_dtype(self._device) if is_wide else self._dtype
        return [
            torch.from_numpy(part).to(dtype).to(self._device).contiguous() for part in constants
        ]

    def _rest(self, node: Node, batch: int) -> NDArray[Any]:
        length, width, dtype = 1, node.width, wide_dtype(self._device)
        if node.op == Op.FILTER:
            length = node.constants[0].shape[1] - 1
        elif node.op == Op.DELAY:
            length, dtype = node.sizes[0], self._dtype
        elif node.op == Op.ATTEND:
            length = node.sizes[2] - 1 if node.sizes[2] else _FIRST_CAPACITY
            width, dtype = node.sizes[1] + node.width, self._dtype
        return np.zeros((batch, length, width), f"f{dtype.itemsize}")

    def _make_room(self, time: int) -> None:
        needed = int(self._steps.max()) + time
        for node, memory in self._memory.items():
            if node.is_unbounded and memory.shape[1] < needed:
                self._memory[node] = F.pad(memory, (0, 0, max(memory.shape[1], needed), 0))
                self._recorded = None

    def reset(self, rows: NDArray[Any]) -> None:
        self._steps[rows], chosen = 0, torch.from_numpy(rows).to(self._device)
        for part in (self._ages, *self._memory.values()):
            part.masked_fill_(chosen.view(-1, *[1] * (part.dim() - 1)), 0)

    @property
    def state(self) -> list[NDArray[Any]]:
        return [
            self._steps.copy(),
            *(part.numpy(force=True).copy() for part in self._memory.values()),
        ]

    def set_state(self, state: list[NDArray[Any]]) -> None:
        steps, *parts = state
        for node, part in zip(self._stateful, parts, strict=True):
            rest = self._rest(node, 0)
            length = max(part.shape[1], steps.max()) if node.is_unbounded else rest.shape[1]
            if (part.shape, part.dtype) != ((len(steps), length, rest.shape[2]), rest.dtype):
                raise SpirulaError("This state is not of this model, or of this kind of device.")
        placed = [torch.tensor(part, device=self._device) for part in state]
        self._steps, self._ages = steps.copy(), placed[0]
        self._memory = dict(zip(self._stateful, placed[1:], strict=True))
        self._recorded = None


def _after(memory: Tensor, x: Tensor) -> Tensor:
    """The memory and then x. The memory becomes the end of that."""
    joined = torch.cat([memory, x], dim=1)
    memory.copy_(joined[:, x.shape[1] :])
    return joined
