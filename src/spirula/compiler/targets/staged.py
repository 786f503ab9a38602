"""Picks the runner for each node, and joins them where a graph needs several."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from spirula.compiler import passes
from spirula.compiler.graph import Array, Convolution, Filter, Graph, Node, State
from spirula.compiler.loops.plan import has_loops
from spirula.compiler.targets import Runner
from spirula.compiler.targets.cpu import Program
from spirula.compiler.targets.eager import Eager
from spirula.compiler.targets.long_filters import HIGHEST_ORDER, LongFilter, OnlineConvolution

Place = Literal["loops", "torch"] | Node  # a node is a stage of its own


def make_runner(graph: Graph, batch_size: int, device: torch.device) -> Runner:
    places = {_place(node, device) for node in graph.nodes if node.inputs}
    if len(places) > 1 or any(isinstance(place, Node) for place in places):
        return Staged(graph, batch_size, device)
    is_compiled = places <= {"loops"} and device.type == "cpu"
    return Program(graph, batch_size) if is_compiled else Eager(graph, batch_size, device)


def _place(node: Node, device: torch.device) -> Place:
    if isinstance(node, Convolution):
        return node
    if device.type != "cpu" or not has_loops(node):
        return "torch"
    return node if isinstance(node, Filter) and node.order > HIGHEST_ORDER else "loops"


class Staged:
    """A `Runner` whose stages hand each other tensors."""

    def __init__(self, graph: Graph, batch_size: int, device: torch.device) -> None:
        self._graph, self._device = graph, device
        self._stages: list[tuple[list[Node], list[Node], Runner]] = []
        for place, inputs, outputs, part in passes.split(graph, lambda node: _place(node, device)):
            runner: Runner
            if isinstance(place, Node):
                runner = (LongFilter if isinstance(place, Filter) else OnlineConvolution)(
                    part, batch_size
                )
            else:
                runner = (
                    Program(part, batch_size)
                    if place == "loops"
                    else Eager(part, batch_size, device)
                )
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
        stages = passes.split(graph, lambda node: _place(node, self._device))
        for runner, stage in zip(self._runners, stages, strict=True):
            runner.update(stage.graph)
