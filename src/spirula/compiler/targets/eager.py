"""A graph in torch, on any device. Its state is updated in place, so CUDA can replay a step."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spirula import ops
from spirula.compiler import graph as nodes
from spirula.compiler.graph import Array, Graph, Node, State, check_ids, id_limits, rest_state
from spirula.compiler.targets import fused
from spirula.layers import map_state
from spirula.layers.state import leaves
from spirula.ops.dispatch import Route, choose

_FIRST_CAPACITY = 64  # steps, for attention without a window
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "where": lambda test, a, b: torch.where(test != 0, a, b),
    "less": lambda a, b: (a < b).to(a.dtype),
    "less_equal": lambda a, b: (a <= b).to(a.dtype),
    "softplus": F.softplus,
    "gelu": F.gelu,
}


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: list[Tensor]


class Eager:
    """A `Runner` for any node but a `Convolution`."""

    _recorded: _Recording | None

    def __init__(self, graph: Graph, batch_size: int, device: torch.device) -> None:
        self._device, self._limits = device, id_limits(graph)
        self._is_replayable = not any(
            isinstance(n, nodes.Stepwise | nodes.Chunked) for n in graph.nodes
        )
        self._graph = graph
        with torch.inference_mode(False):
            self._weights = {
                node: {
                    field.name: self._place(value)
                    for field in fields(node)
                    if isinstance(value := getattr(node, field.name), np.ndarray)
                }
                for node in graph.nodes
            }
        self._layers = {
            name: node.layer
            for node, name in graph.names.items()
            if isinstance(node, nodes.Chunked)
        }
        state = rest_state(graph, batch_size)
        for name, layer in self._layers.items():
            parts = enumerate(leaves(layer.init_state(batch_size)))
            state |= {f"{name}.{i}": part.numpy(force=True) for i, part in parts}
        self.set_state(state, batch_size)

    def update(self, graph: Graph) -> None:
        """The weights change in place, so that a recorded step goes on with the new ones."""
        for old, new in zip(self._graph.nodes, graph.nodes, strict=True):
            for name, weight in self._weights[old].items():
                weight.copy_(torch.from_numpy(np.array(getattr(new, name))))
        weights = [self._weights[node] for node in self._graph.nodes]
        self._graph, self._weights = graph, dict(zip(graph.nodes, weights, strict=True))

    def _place(self, values: Array) -> Tensor:
        tensor = torch.from_numpy(np.array(values, order="C"))
        return tensor.to(self._type(tensor.dtype)).to(self._device)

    def _type(self, dtype: torch.dtype) -> torch.dtype:
        return ops.wide_dtype(self._device) if dtype == torch.float64 else dtype

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        check_ids(inputs, self._limits)
        x = inputs[0]
        self._make_room(x.shape[1])
        self._steps += x.shape[1]
        if x.shape[1] > 1 or choose("step", [x], True) is not Route.TRITON:
            return self._run(inputs, fuses=False)
        return self._replay(inputs) if x.is_cuda and self._is_replayable else self._run(inputs)

    def _replay(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        types = [x.dtype for x in inputs]
        if self._recorded is None or [x.dtype for x in self._recorded.inputs] != types:
            outputs, graph = self._run(inputs), torch.cuda.CUDAGraph()  # this also warms up
            with torch.inference_mode(False), torch.cuda.device(self._device):
                sources, queue = [x.clone() for x in inputs], torch.cuda.Stream()
                with torch.cuda.graph(graph, stream=queue, capture_error_mode="thread_local"):
                    targets = self._run(sources)  # recording runs nothing
            self._recorded = _Recording(graph, sources, targets)
            return outputs
        for source, x in zip(self._recorded.inputs, inputs, strict=True):
            source.copy_(x)
        self._recorded.graph.replay()
        return [y.clone() for y in self._recorded.outputs]

    def _run(self, inputs: Sequence[Tensor], fuses: bool = True) -> list[Tensor]:
        graph, first = self._graph, inputs[0]
        values = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            if isinstance(node, nodes.Constant):
                values[node] = self._weights[node]["value"].expand(*first.shape[:2], -1)
        groups = [[node] for node in graph.nodes if node.inputs]
        if fuses:
            groups = fused.groups(graph.nodes, len(first))
            wanted = {x for group in groups for n in group for x in n.inputs if x not in group}
            wanted.update(graph.outputs)
        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            for group in groups:
                if fuses and fused.can_fuse(group[0], len(first)):
                    values |= fused.run_group(group, values, wanted, self._tensors_of, first)
                    continue
                (node,) = group
                # An input stays as it came, so that a cast of it rounds once.
                given = [
                    values[x]
                    if isinstance(node, nodes.Cast)
                    else ops.cast(values[x], self._type(x.dtype))
                    for x in node.inputs
                ]
                values[node] = self._apply(node, *given)
        return [values[node] for node in graph.outputs]

    def _tensors_of(self, node: Node) -> dict[str, Tensor]:
        return self._weights[node] | (self._state[self._graph.names[node]] if node.state else {})

    def _apply(self, node: Node, x: Tensor, *others: Tensor) -> Tensor:
        weights = self._weights[node]
        match node:
            case nodes.Cast():
                return ops.cast(x, self._type(node.dtype))
            case nodes.Select(channels=range(start=start)):
                return x.narrow(2, start, node.width)
            case nodes.Select():
                return x[..., list(node.channels)]
            case nodes.Concat():
                return torch.cat([x, *others], dim=2)
            case nodes.Map():
                return (_FUNCTIONS.get(node.function) or getattr(torch, node.function))(x, *others)
            case nodes.Reduce():
                return (x.sum if node.function == "sum" else x.amax)(2, keepdim=True)
            case nodes.Normalize():
                return (F.layer_norm if node.centred else F.rms_norm)(
                    x, [node.width], eps=node.epsilon
                )
            case nodes.Linear():
                return F.linear(x, weights["weight"], weights["bias"])
            case nodes.Embedding():
                return F.embedding(x[..., 0], weights["table"])
            case nodes.Stepwise():
                y = node.function(*(value.flatten(0, 1) for value in (x, *others)))
                return y.reshape(*x.shape[:2], node.width)
        return self._advance(
            node, x, weights, self._state[self._graph.names.get(node, "")] if node.state else {}
        )

    def _advance(
        self, node: Node, x: Tensor, weights: dict[str, Tensor], state: dict[str, Tensor]
    ) -> Tensor:
        match node:
            case nodes.Delay():
                return _after(state["history"], x)[:, : x.shape[1]]
            case nodes.Mean():
                sums = state["total"] + x.cumsum(1, dtype=state["total"].dtype)
                state["total"].copy_(sums[:, -1:])
                return ops.cast(sums / _counted(state["count"], x)[..., None], x.dtype)
            case nodes.Filter():
                y, after = ops.recur(x, weights["b"], weights["a"], state["history"])
                state["history"].copy_(after)
                return y
            case nodes.Feedback():
                y, after = ops.feed_back(
                    x, weights["a"], weights["c"], weights["curve"], state["echo"]
                )
                state["echo"].copy_(after)
                return y
            case nodes.Attention(key_size=keys):
                length = state["history"].shape[1]
                qkv = F.pad(_after(state["history"], x[..., keys:]), (keys, 0))
                qkv[:, length:, :keys] = x[..., :keys]
                seen = _counted(state["count"], x).clamp(max=node.window or 2**62)
                state["count"].clamp_(max=length)
                ends = torch.arange(length + 1, qkv.shape[1] + 1, device=x.device)
                return ops.attend(qkv, ends - seen, node.heads, keys)
            case nodes.Recurrent():
                return _recur(node, x, weights, state["hidden"])
        assert isinstance(node, nodes.Chunked)
        parts, dtype = iter(state.values()), next(node.layer.parameters(), x).dtype
        y, after_chunk = node.layer.chunk(
            x.to(dtype), map_state(lambda _: next(parts), node.layer.init_state(1))
        )
        state.update(zip(list(state), leaves(after_chunk), strict=True))
        return ops.cast(y, node.dtype)

    def _make_room(self, time: int) -> None:
        for node, name in self._graph.names.items():
            if isinstance(node, nodes.Attention) and not node.window:
                history, needed = self._state[name]["history"], int(self._steps.max()) + time
                if history.shape[1] < needed:
                    more = max(history.shape[1], needed, _FIRST_CAPACITY)
                    self._state[name]["history"], self._recorded = (
                        F.pad(history, (0, 0, more, 0)),
                        None,
                    )

    def reset(self, rows: Array) -> None:
        self._steps[rows], chosen = 0, torch.from_numpy(rows).to(self._device)
        for part in (part for state in self._state.values() for part in state.values()):
            mask = chosen.view(-1, *[1] * (part.dim() - 1))
            with torch.inference_mode():  # the state may have been made in that mode
                part.masked_fill_(mask, 0)

    def get_state(self) -> State:
        state: State = {}
        for node, name in self._graph.names.items():
            own = {
                key: x.to("cpu", node.state[key].dtype, copy=True).numpy()
                for key, x in self._state[name].items()
            }
            if isinstance(node, nodes.Attention) and not node.window:
                own["history"] = own["history"][:, own["history"].shape[1] - own["count"].max() :]
            state |= {f"{name}.{key}": values for key, values in own.items()}
        return state

    def set_state(self, state: State, batch_size: int) -> None:
        graph, self._steps, self._recorded = self._graph, np.zeros(batch_size, np.int64), None
        with torch.inference_mode(False):
            self._state = {
                name: {key: self._place(x) for key, x in graph.part_of(state, node).items()}
                for node, name in graph.names.items()
            }
        for node in graph.names:
            if isinstance(node, nodes.Attention):
                self._steps = np.maximum(self._steps, graph.part_of(state, node)["count"])


def _after(history: Tensor, x: Tensor) -> Tensor:
    """The history and then x. The history becomes the end of that."""
    joined = torch.cat([history, x], dim=1)
    history.copy_(joined[:, x.shape[1] :])
    return joined


def _counted(count: Tensor, x: Tensor) -> Tensor:
    """(batch, time): the count after each of x's steps, to the last of which it is raised."""
    counts = count[:, None] + torch.arange(1, x.shape[1] + 1, device=x.device)
    count.add_(x.shape[1])
    return counts


def _recur(node: nodes.Recurrent, x: Tensor, weights: dict[str, Tensor], hidden: Tensor) -> Tensor:
    state, outputs = list((hidden + weights["start"]).unbind(1)), []
    for given in x.unbind(1):
        own = F.linear(state[0], weights["weight"], weights["bias"])
        if node.cell == "lstm":
            enter, forget, new, leave = (given + own).chunk(4, dim=1)
            cells = forget.sigmoid() * state[1] + enter.sigmoid() * new.tanh()
            state = [leave.sigmoid() * cells.tanh(), cells]
        else:
            reset, keep = (given + own)[:, : 2 * node.width].sigmoid().chunk(2, dim=1)
            new = (given[:, -node.width :] + reset * own[:, -node.width :]).tanh()
            state = [new.lerp(state[0], keep)]
        outputs.append(state[0])
    hidden.copy_(torch.stack(state, dim=1) - weights["start"])
    return torch.stack(outputs, dim=1)
