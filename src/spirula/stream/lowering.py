"""A model as a chain of stages: graphs, and between them any modules that have no graph."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.layers import RTF, AttentionBlock, CausalConv1d, DenseBlock, Sequential, TCBlock
from spirula.models import SNAIL, Block, SignalModel
from spirula.models.signal import Scaling
from spirula.models.snail import FilterBlock
from spirula.ops import working_dtype
from spirula.ops.graph import Graph, Node, Op

_ACTIVATIONS: dict[type, Op] = {
    nn.Sigmoid: Op.SIGMOID,
    nn.Tanh: Op.TANH,
    nn.ReLU: Op.RELU,
    nn.GELU: Op.GELU,
}
_SAME_WIDTH = (*_ACTIVATIONS, nn.SiLU, nn.Identity, nn.Dropout)
_OWN_WIDTH = (nn.Linear, nn.LayerNorm, nn.RMSNorm, CausalConv1d, DenseBlock, AttentionBlock)


def lower(model: nn.Module, highest_order: float = math.inf) -> list[Graph | nn.Module]:
    """Filters that are unstable, or above `highest_order`, are left as modules."""
    stages: list[Graph | nn.Module] = []
    graph: Graph | None = None
    modules = list(_chain(model))
    for index, module in enumerate(modules):
        before = stages[-1].nodes[-1].width if stages and isinstance(stages[-1], Graph) else None
        width = _input_width(module) or before or _next_width(modules[index:])
        is_ready = width is not None and _has_graph(module, highest_order)
        if graph and (not is_ready or type(module) is SignalModel):
            _close(graph)
            graph = None
        if width is None or not is_ready:
            stages.append(module)
            continue
        if graph is None:
            graph = _open(width, getattr(module, "input_scaling", None))
            stages.append(graph)
        if graph.nodes[-1].width != width:
            raise SpirulaError(
                f"{module} takes {width} channels, but gets {graph.nodes[-1].width}."
            )
        _emit(graph, module, graph.nodes[-1])
        if isinstance(module, SignalModel):
            _close(graph, module.target_scaling)
            graph = None
    if graph:
        _close(graph)
    return stages


def filter_graph(b: Tensor, a: Tensor) -> Graph:
    graph = _open(len(b), None)
    graph.add(Op.FILTER, graph.nodes[0], constants=(b, a))
    _close(graph)
    return graph


def _open(width: int, scaling: Scaling | None) -> Graph:
    graph, scaling = Graph(), scaling or Scaling(width)
    graph.add(Op.INPUT, width=width, constants=(1 / scaling.spread.double(), scaling.mean))
    return graph


def _close(graph: Graph, scaling: Scaling | None = None) -> None:
    scaling = scaling or Scaling(graph.nodes[-1].width)
    graph.add(Op.OUTPUT, graph.nodes[-1], constants=(scaling.spread, scaling.mean))


def _is_plain(module: nn.Module, *kinds: type) -> bool:
    """A subclass or a hook could compute anything."""
    return type(module) in kinds and not (module._forward_hooks or module._forward_pre_hooks)


def _chain(module: nn.Module) -> Iterator[nn.Module]:
    if _is_plain(module, Sequential, nn.Sequential):
        for inner in module._modules.values():
            yield from _chain(inner) if inner is not None else ()
    elif isinstance(module, SNAIL | TCBlock) and _is_plain(module, SNAIL, TCBlock):
        for part in module.parts():
            yield from _chain(part)
    else:
        yield module


def _input_width(module: nn.Module) -> int | None:
    if isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return module.normalized_shape[0]
    return getattr(module, "in_features", None) or getattr(module, "in_channels", None)


def _next_width(modules: list[nn.Module]) -> int | None:
    """The input width of the first module that is not one of those which keep any width."""
    others = (module for module in modules if type(module) not in _SAME_WIDTH)
    return next(map(_input_width, others), None)


def _has_graph(module: nn.Module, highest_order: float) -> bool:
    if isinstance(module, RTF):
        is_short = module.state_size <= highest_order
        return _is_plain(module, RTF) and is_short and not module.unstable_channels().any()
    if isinstance(module, Block | FilterBlock | SignalModel):
        inner = (leaf for part in module.parts() for leaf in _chain(part))
        return _is_plain(module, Block, FilterBlock, SignalModel) and all(
            _has_graph(leaf, highest_order) for leaf in inner
        )
    return (
        _is_plain(module, nn.GLU, *_SAME_WIDTH, *_OWN_WIDTH)
        and getattr(module, "approximate", "none") == "none"
    )


def _emit(graph: Graph, module: nn.Module, x: Node) -> Node:
    """Add the module's nodes, and return the last, which is its output."""
    match module:
        case nn.Identity() | nn.Dropout():
            return x
        case nn.Linear():
            return graph.linear(x, module.weight, module.bias)
        case nn.SiLU():
            return graph.gate(x, x)
        case nn.GLU():
            return graph.gate(*graph.halves(x))
        case nn.LayerNorm() | nn.RMSNorm():
            weight = torch.ones(x.width) if module.weight is None else module.weight
            bias = getattr(module, "bias", None)
            epsilon = (
                torch.finfo(working_dtype(weight.dtype)).eps if module.eps is None else module.eps
            )
            constants = (
                weight,
                0 * weight if bias is None else bias,
                torch.tensor([epsilon], dtype=torch.float64),
            )
            return graph.add(
                Op.NORM, x, constants=constants, sizes=(isinstance(module, nn.LayerNorm),)
            )
        case RTF():
            return graph.add(Op.FILTER, x, constants=module.coefficients())
        case CausalConv1d():
            taps = newest = x
            for _ in range(module.kernel_size - 1):
                newest = graph.add(Op.DELAY, newest, sizes=(module.dilation,))
                taps = graph.concat(taps, newest)
            return graph.linear(taps, module.weight.flip(2).mT.flatten(1), module.bias)
        case DenseBlock():
            bias = torch.cat([0 * module.bias, module.bias])
            past, present = graph.halves(graph.linear(x, module.weight, bias))
            late = graph.add(Op.DELAY, past, sizes=(module.dilation,))
            return _append_gated(graph, x, graph.add(Op.ADD, present, late))
        case FilterBlock():
            return _append_gated(
                graph, x, _emit(graph, module.rtf, _emit(graph, module.project, x))
            )
        case AttentionBlock():
            qkv, sizes = (
                _emit(graph, module.project, x),
                (module.heads, module.k_size, module.window or 0),
            )
            return graph.concat(x, graph.add(Op.ATTEND, qkv, width=module.v_size, sizes=sizes))
        case Block():
            filtered = _emit(graph, module.rtf, x)
            both = _emit(
                graph, module.mix, graph.add(Op.GELU, filtered) if module.gelu else filtered
            )
            return graph.add(Op.ADD, x, graph.gate(*graph.halves(both)))
        case SignalModel():
            total = None
            for share, network in zip(module.shares, module.parts(), strict=True):
                *hidden, last = _chain(network)
                y = x
                for inner in hidden:
                    y = _emit(graph, inner, y)
                assert isinstance(last, nn.Linear)
                y = graph.linear(y, share * last.weight, share * last.bias)
                total = y if total is None else graph.add(Op.ADD, total, y)
            return graph.nodes[-1]
    return graph.add(_ACTIVATIONS[type(module)], x)


def _append_gated(graph: Graph, x: Node, pre: Node) -> Node:
    value, opening = graph.halves(pre)
    return graph.concat(x, graph.gate(graph.add(Op.TANH, value), opening))
