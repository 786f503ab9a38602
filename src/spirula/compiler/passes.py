"""Rewrites of a graph that keep its outputs and its state."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from spirula import ops
from spirula.compiler.builder import Builder
from spirula.compiler.graph import (
    Cast,
    Constant,
    Convolution,
    Feedback,
    Filter,
    Graph,
    Input,
    Map,
    Node,
    state_names,
)


def without_dead_nodes(graph: Graph) -> Graph:
    needed = {*graph.inputs, *graph.outputs}
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.inputs)
    nodes = [node for node in graph.nodes if node in needed]
    return Graph(nodes, graph.inputs, graph.outputs, state_names(nodes))


def rewrite(graph: Graph, rule: Callable[[Node], Node]) -> Graph:
    """Put `rule(node)` in each node's place."""
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        changed = rule(node)
        inputs = tuple(new[source] for source in changed.inputs)
        new[node] = changed if inputs == changed.inputs else replace(changed, inputs=inputs)
    sources, outputs = ([new[node] for node in ends] for ends in (graph.inputs, graph.outputs))
    names = {new[node]: name for node, name in graph.names.items()}
    return Graph(list(new.values()), sources, outputs, names)


def _replaced(graph: Graph, new: Mapping[Node, Node]) -> Graph:
    return rewrite(graph, lambda node: new.get(node, node))


def before_widening(output: Node) -> Node:
    """An output is float64 only so that it is rounded once, which its runner may do itself."""
    is_cast = isinstance(output, Cast) and output.inputs[0].dtype.is_floating_point
    return output.inputs[0] if is_cast and output.dtype == torch.float64 else output


def without_widening(graph: Graph) -> Graph:
    outputs = [before_widening(node) for node in graph.outputs]
    return replace(without_dead_nodes(replace(graph, outputs=outputs)), names=graph.names)


def narrow_safe_filters(graph: Graph, fewest_terms: int = 0) -> Graph:
    """Run in float32 those filters of a float32 signal that are well enough conditioned for it.

    A bank with fewer terms is left as it is, for where the test would cost more than it gains.
    """

    def narrow(node: Node) -> Node:
        if isinstance(node, Filter) and node.dtype == torch.float32 and node.a.size >= fewest_terms:
            b, a = torch.from_numpy(node.b), torch.from_numpy(node.a)
            if ops.state_fits_float32(b, a, node.SPAN):
                return replace(node, precision=torch.float32)
        return node

    return rewrite(graph, narrow)


def in_float32(graph: Graph) -> Graph:
    """The same graph for inputs and outputs in float32, with no wider number but filters' own."""
    build, new, names = Builder(), dict[Node, Node](), dict[Node, str]()
    for node in graph.nodes:
        inputs, build.origin = tuple(new[x] for x in node.inputs), node.origin
        changes: dict[str, Any] = {"inputs": inputs}
        if node.dtype == torch.float64:
            weights = {name: x for name, x in vars(node).items() if isinstance(x, np.ndarray)}
            if not isinstance(node, Filter | Feedback | Convolution):
                changes |= {name: x.astype(np.float32) for name, x in weights.items()}
            changes["dtype"] = torch.float32
        if isinstance(node, Cast) and inputs[0].dtype == changes.get("dtype", node.dtype):
            new[node] = inputs[0]
            continue
        build.nodes.append(y := replace(node, **changes))
        if node in graph.names:
            names[y] = graph.names[node]
        new[node] = y
        # A small signal survives on a large offset if that is taken away in two parts.
        match node, inputs:
            case Map(function="add" | "sub", inputs=(_, Constant(value=exact))), (
                _,
                Constant(value=rounded),
            ):
                if np.isfinite(exact).all() and (rest := exact - rounded).any():
                    new[node] = build.map(node.function, y, build.constant(rest, torch.float32))
    return Graph(
        build.nodes, [new[x] for x in graph.inputs], [new[x] for x in graph.outputs], names
    )


class Stage(NamedTuple):
    place: Any
    inputs: list[Node]  # of the whole graph
    outputs: list[Node]
    graph: Graph  # that computes them


def split(graph: Graph, place_of: Callable[[Node], Any]) -> list[Stage]:
    """Each run of nodes with the same place, as a graph of its own."""
    stages = []
    for place, group in itertools.groupby([node for node in graph.nodes if node.inputs], place_of):
        nodes = list(group)
        inside = set(nodes)
        read = dict.fromkeys(x for node in nodes for x in node.inputs if x not in inside)
        wanted = {*graph.outputs, *(x for n in graph.nodes if n not in inside for x in n.inputs)}
        inputs = {
            x: Input(width=x.width, dtype=x.dtype) for x in read if not isinstance(x, Constant)
        }
        outputs = [node for node in nodes if node in wanted]
        names = {node: name for node, name in graph.names.items() if node in inside}
        part = _replaced(Graph([*read, *nodes], list(inputs), outputs, names), inputs)
        stages.append(Stage(place, list(inputs), outputs, part))
    return stages
