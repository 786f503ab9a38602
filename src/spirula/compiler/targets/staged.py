"""Picks the runner for each node, and joins them where a graph needs several."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from spirula.compiler import passes
from spirula.compiler.graph import Array, Cast, Convolution, Filter, Graph, Node, State
from spirula.compiler.loops.plan import has_loops
from spirula.compiler.targets import Runner
from spirula.compiler.targets.cpu import Program
from spirula.compiler.targets.eager import Eager
from spirula.compiler.targets.long_filters import FftFilter, OnlineConvolution

Place = Literal["loops", "torch"] | Node  # a node is a stage of its own

_HIGHEST_ORDER = 128  # above this, an FFT filters a long block faster than the recurrence


def make_runner(graph: Graph, batch_size: int, device: torch.device) -> Runner:
    places = {_place(node, device) for node in graph.nodes if node.inputs}
    if len(places) > 1 or any(isinstance(place, Node) for place in places):
        return Staged(graph, batch_size, partial(_place, device=device), device)
    if "torch" in places or device.type != "cpu":
        return Eager(graph, batch_size, device)
    return (Prefilling if any(map(_is_long, graph.nodes)) else Program)(graph, batch_size)


def _place(node: Node, device: torch.device) -> Place:
    if isinstance(node, Convolution):
        return node
    return "loops" if device.type == "cpu" and has_loops(node) else "torch"


def _is_long(node: Node) -> bool:
    return isinstance(node, Filter) and node.order > _HIGHEST_ORDER


def _place_in_prefill(node: Node) -> Place:
    """In torch, a cast to the type that an input came in copies nothing."""
    return node if _is_long(node) else "torch" if isinstance(node, Cast) else "loops"


class Prefilling(Program):
    """A program with filters of a high order. For a long block, it lends its state to FFTs."""

    longest_block = 1023

    def __init__(self, graph: Graph, batch_size: int) -> None:
        super().__init__(graph, batch_size)
        self._stages = Staged(graph, 1, _place_in_prefill, torch.device("cpu"))

    def __call__(self, inputs: Sequence[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
        if inputs[0].shape[1] <= self.longest_block:
            return super().__call__(inputs, dtype)
        self._stages.set_state(self.get_state(), len(inputs[0]))
        outputs = self._stages(inputs)
        self.set_state(self._stages.get_state(), len(inputs[0]))
        return outputs

    def update(self, graph: Graph) -> None:
        super().update(graph)
        self._stages.update(graph)


class Staged:
    """A `Runner` whose stages hand each other tensors."""

    def __init__(
        self, graph: Graph, batch_size: int, place_of: Callable[[Node], Place], device: torch.device
    ) -> None:
        self._graph, self._place_of = passes.without_widening(graph), place_of
        self._stages: list[tuple[list[Node], list[Node], Runner]] = []
        for place, inputs, outputs, part in passes.split(self._graph, place_of):
            runner: Runner
            if isinstance(place, Node):
                runner = (FftFilter if isinstance(place, Filter) else OnlineConvolution)(
                    part, batch_size
                )
            elif place == "loops":
                runner = Program(part, batch_size)
            else:
                runner = Eager(part, batch_size, device)
            self._stages.append((inputs, outputs, runner))
        self._runners = [runner for *_, runner in self._stages]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for runner in self._runners:  # before any stage moves, so that a refusal changes nothing
            if isinstance(runner, OnlineConvolution):
                runner.check_reach(inputs[0].shape[1])
        values = dict(zip(self._graph.inputs, inputs, strict=True))
        for sources, targets, runner in self._stages:
            values.update(zip(targets, runner([values[x] for x in sources]), strict=True))
        return [values[node] for node in self._graph.outputs]

    def reset(self, rows: Array) -> None:
        for runner in self._runners:
            runner.reset(rows)

    def get_state(self) -> State:
        return {name: x for runner in self._runners for name, x in runner.get_state().items()}

    def set_state(self, state: State, batch_size: int) -> None:
        for runner in self._runners:
            runner.set_state(state, batch_size)

    def update(self, graph: Graph) -> None:
        stages = passes.split(passes.without_widening(graph), self._place_of)
        for runner, stage in zip(self._runners, stages, strict=True):
            runner.update(stage.graph)
