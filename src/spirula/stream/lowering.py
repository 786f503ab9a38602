"""A model as a chain of stages: graphs, and between them any modules that have no graph."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.layers import (
    RTF,
    AttentionBlock,
    CausalConv1d,
    DenseBlock,
    Norm,
    RunningMean,
    Sequential,
    ShortConv,
    TCBlock,
)
from spirula.models import (
    SNAIL,
    Block,
    Classifier,
    FeedForward,
    HyenaBlock,
    LanguageModel,
    SignalModel,
)
from spirula.models.block import Residual
from spirula.models.inputs import Scaling, Tokens
from spirula.models.snail import FilterBlock
from spirula.ops import working_dtype
from spirula.ops.graph import Graph, Node, Op
from spirula.ops.reference.norms import EPSILON

_ACTIVATIONS: dict[type, Op] = {
    nn.Sigmoid: Op.SIGMOID,
    nn.Tanh: Op.TANH,
    nn.ReLU: Op.RELU,
    nn.GELU: Op.GELU,
}
_SAME_WIDTH = (*_ACTIVATIONS, nn.SiLU, nn.Identity, nn.Dropout)
_OWN_WIDTH = (
    *(nn.Linear, nn.LayerNorm, nn.RMSNorm, Scaling, Norm, RunningMean),
    *(ShortConv, CausalConv1d, DenseBlock, AttentionBlock),
)
_COMPOSITES = (Block, HyenaBlock, FeedForward, FilterBlock, SignalModel)


def lower(model: nn.Module, highest_order: float = math.inf) -> list[Graph | nn.Module]:
    """Filters that are unstable, or above `highest_order`, are left as modules."""
    stages: list[Graph | nn.Module] = []
    graph: Graph | None = None
    modules = list(_chain(model))
    for index, module in enumerate(modules):
        before = stages[-1].nodes[-1].width if stages and isinstance(stages[-1], Graph) else None
        width = _input_width(module) or before or _next_width(modules[index:])
        is_ready = width is not None and _has_graph(module, highest_order)
        scaling = module if isinstance(module, Scaling) else getattr(module, "input_scaling", None)
        if graph and (not is_ready or scaling is not None):
            _close(graph)
            graph = None
        if width is None or not is_ready:
            stages.append(module)
            continue
        if graph is None:
            graph = _open(width, scaling)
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


def whole_graphs(model: nn.Module) -> tuple[Tensor | None, list[Graph], list[nn.Module]]:
    """The table of a first embedding, the graphs after it, and any modules that have no graph."""
    stages, table = lower(model), None
    first = stages[0] if stages else None
    if (
        isinstance(first, nn.Embedding)
        and _is_plain(first, nn.Embedding, Tokens)
        and not first.max_norm
    ):
        stages, table = stages[1:], first.weight.detach()
    graphs = [stage for stage in stages if isinstance(stage, Graph)]
    return table, graphs, [stage for stage in stages if isinstance(stage, nn.Module)]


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
    elif isinstance(module, Classifier) and _is_plain(module, Classifier):
        ends = module.last_norm, module.head, module.pool
        yield from filter(None, (module.scaling, module.embed, *module.stack, *ends))
    elif isinstance(module, LanguageModel) and _is_plain(module, LanguageModel):
        head = nn.Linear(module.width, module.vocabulary, bias=False, device="meta")
        head.weight = module.embed.weight
        yield from (module.embed, *module.stack, module.last_norm, head)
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
    if isinstance(module, _COMPOSITES):
        inner = (leaf for part in module.parts() for leaf in _chain(part))
        return _is_plain(module, *_COMPOSITES) and all(
            _has_graph(leaf, highest_order) for leaf in inner
        )
    return (
        _is_plain(module, nn.GLU, *_SAME_WIDTH, *_OWN_WIDTH)
        and getattr(module, "approximate", "none") == "none"
    )


def _emit(graph: Graph, module: nn.Module, x: Node) -> Node:
    """Add the module's nodes, and return the last, which is its output."""
    match module:
        case nn.Identity() | nn.Dropout() | Scaling():  # scaling is done as the graph opens
            return x
        case nn.Linear():
            return graph.linear(x, module.weight, module.bias)
        case nn.SiLU():
            return graph.gate(x, x)
        case nn.GLU():
            return graph.gate(*graph.split(x))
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
        case Norm(kind="batch"):
            return graph.add(Op.SCALE, x, constants=module.frozen())
        case Norm():
            constants = module.weight, module.bias, torch.tensor([EPSILON], dtype=torch.float64)
            return graph.add(Op.NORM, x, constants=constants, sizes=(True,))
        case RunningMean():
            return graph.add(Op.MEAN, x)
        case ShortConv():
            b = F.pad(module.weight.T, (0, int(module.kernel_size == 1)))
            y = graph.add(Op.FILTER, x, constants=(b, torch.zeros_like(b)))
            return graph.add(Op.SCALE, y, constants=(torch.ones(x.width), module.bias))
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
            past, present = graph.split(graph.linear(x, module.weight, bias))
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
        case Residual():
            return _emit_residual(graph, module, x)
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


def _emit_residual(graph: Graph, block: Residual, x: Node) -> Node:
    norm = block.normalize
    y = _emit(graph, norm, x) if norm and block.prenorm else x
    if isinstance(block, HyenaBlock):
        x0, x1, v = graph.split(_emit(graph, block.short, _emit(graph, block.project, y)), 3)
        y = graph.add(Op.MULTIPLY, x0, _emit(graph, block.rtf, graph.add(Op.MULTIPLY, v, x1)))
    else:
        y = _emit(graph, block.get_submodule("rtf" if isinstance(block, Block) else "project"), y)
    y = _emit(graph, block.mix, graph.add(Op.GELU, y) if block.gelu else y)
    y = graph.add(Op.ADD, x, y if y.width == x.width else graph.gate(*graph.split(y)))
    return _emit(graph, norm, y) if norm and not block.prenorm else y


def _append_gated(graph: Graph, x: Node, pre: Node) -> Node:
    value, opening = graph.split(pre)
    return graph.concat(x, graph.gate(graph.add(Op.TANH, value), opening))
