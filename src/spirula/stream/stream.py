"""`Stream`, the fast way to run a trained model on live data."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from spirula import ops
from spirula.compiler import passes
from spirula.compiler.builder import graph_type
from spirula.compiler.check import ROWS, check
from spirula.compiler.graph import Graph, State, numpy_type, rest_state
from spirula.compiler.targets import Runner
from spirula.compiler.targets.cpu import Program
from spirula.compiler.targets.staged import make_runner
from spirula.compiler.tracing import Port, Trace, retrace, trace
from spirula.errors import SpirulaError, check_count
from spirula.layers.base import device_of
from spirula.layers.wrappers import unwrap
from spirula.models import FewShotModel, Policy
from spirula.models.folder import Location
from spirula.models.in_context import InContextModel
from spirula.stream import states
from spirula.stream.shortcut import Shortcut

Signal = Tensor | NDArray[Any]
Rows = Sequence[int] | Signal

_FEWEST_NARROW_TERMS = 1024  # a smaller bank of filters is about as fast in float64


class Stream:
    """A compiled copy of a model for inference, which keeps its state between calls.

    Its outputs are those of `model(x)`, in evaluation mode, on everything that it has read since
    the last reset. It takes tensors or NumPy arrays, computes in the model's precision, and
    returns the type that it was given. Later changes to the model do not affect it until `update`.
    Threads that share a stream take turns, and different streams share nothing.

    Args:
        model: Any module whose `forward` is causal, on inputs of shape (batch, time, ...).
        batch_size: The number of independent sequences, or rows.
        example: An input of `forward`, or a tuple of them. It may be left out if there is one
            input, and the model's first layer gives its width. An input without a time axis, such
            as (batch, knobs), is constant during a call and may change between calls.

    Raises:
        SpirulaError: If the model is not causal. The message names the operation and its line.

    Example:
        >>> import torch
        >>> from spirula import RTF, Stream
        >>> model, x = RTF(4, 8, 256, init="xavier"), torch.randn(1, 101, 4)
        >>> stream = Stream(model)
        >>> stream.chunk(x[:, :100]).shape
        torch.Size([1, 100, 4])
        >>> torch.allclose(stream.step(x[:, 100]), model(x)[:, 100], atol=1e-4)
        True
    """

    _trace: Trace
    _graph: Graph
    _runner: Runner
    _device: torch.device

    def __init__(self, model: nn.Module, batch_size: int = 1, example: Any = None) -> None:
        self.batch_size, self._lock = check_count("batch_size", batch_size), threading.Lock()
        model = sequence_model(model)
        self._build(model, trace(model, example))
        self._identity = states.Identity(model, repr(model))

    def step(self, x: Signal, *others: Signal) -> Any:
        """Advance by one step.

        Args:
            x: The next input, of shape (batch_size, channels), or (batch_size,) for token ids.
            others: One step of each further input of `forward`, with the same kind of shape.

        Returns:
            One step of each output of `forward`, each of shape (batch_size, channels).
        """
        with self._lock:
            y = None if others else self._shortcut.step(x)
            return self._advance((x, *others), False) if y is None else y

    def chunk(self, x: Signal, *others: Signal) -> Any:
        """Advance by any number of steps.

        Args:
            x: The next inputs, of shape (batch_size, time, channels), or (batch_size, time) for
                token ids.
            others: The further inputs of `forward`, in the shapes that it takes.

        Returns:
            The outputs of `forward` for these steps, each of shape (batch_size, time, channels).
        """
        with self._lock:
            y = None if others else self._shortcut.chunk(x)
            return self._advance((x, *others), True) if y is None else y

    def reset(self, rows: Rows | None = None) -> None:
        """Make rows forget their past.

        Args:
            rows: Their indices, or a boolean mask of shape (batch_size,). The default is all rows.
        """
        with self._lock:
            chosen = np.full(self.batch_size, rows is None)
            if rows is not None:
                chosen[self._indices(rows)] = True
            self._runner.reset(chosen)

    def select(self, rows: Rows) -> None:
        """Reorder, drop or copy rows. The batch size becomes the number of rows selected.

        Args:
            rows: The indices of the rows to continue with, of shape (new batch size,). An index
                that appears twice gives two independent rows.
        """
        with self._lock:
            if not len(indices := self._indices(rows)):
                raise SpirulaError("A stream needs at least one row.")
            state = self._runner.get_state()
            self._set_state({name: x[indices] for name, x in state.items()}, len(indices))

    def update(self, model: nn.Module) -> None:
        """Copy a model's current weights into the stream, and keep the state.

        Args:
            model: A model with the same structure as the one that the stream was made from.
        """
        model = sequence_model(model)
        new = retrace(model, self._trace)
        with self._lock:
            graph = passes.narrow_safe_filters(new.graph, _FEWEST_NARROW_TERMS)
            if graph.structure == self._graph.structure:
                self._runner.update(graph)
                self._graph, self._trace = graph, new
            elif _shapes(graph) == _shapes(self._graph):
                state = self._runner.get_state()
                self._build(model, new)
                self._set_state(state, self.batch_size)
            else:
                raise SpirulaError(
                    "This model has another state than the stream's. Make a new Stream."
                )
            self._identity = states.Identity(model, self._identity.description)

    def save_state(self, path: Location, *, overwrite: bool = False) -> None:
        """Write the state of all rows to a file.

        Args:
            path: The safetensors file to write.
            overwrite: Whether to replace the file if it exists.
        """
        with self._lock:
            state, batch_size = self._take_state(), self.batch_size
        states.save(path, state, batch_size, self._identity, overwrite)

    def load_state(self, path: Location) -> None:
        """Continue from a saved state, and take its batch size.

        Args:
            path: A file from `save_state`, of a stream with the same weights on any device.
        """
        with self._lock:
            self._set_state(
                *states.load(path, self._trace, self._identity, self._device.type == "cpu")
            )

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            kept = "batch_size", "_trace", "_graph", "_device", "_identity"
            return {name: getattr(self, name) for name in kept} | {"state": self._take_state()}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        state = fields.pop("state")
        vars(self).update(fields, _lock=threading.Lock())
        self._runner = make_runner(self._graph, self.batch_size, self._device)
        self._set_state(state, self.batch_size)

    def _build(self, model: nn.Module, new: Trace) -> None:
        graph = passes.narrow_safe_filters(new.graph, _FEWEST_NARROW_TERMS)
        device = device_of(model)
        runner = make_runner(graph, ROWS, device)
        rest = {name: x[:1] for name, x in runner.get_state().items()}
        check(model, new, runner)
        self._trace, self._graph, self._device, self._runner = new, graph, device, runner
        rest_state(graph, self.batch_size)  # it refuses one that is too large
        rows = {
            name: np.broadcast_to(x, (self.batch_size, *x.shape[1:])) for name, x in rest.items()
        }
        self._set_state(rows, self.batch_size)

    def _take_state(self) -> State:
        """Return the state, and restart from it so that a copy stays equal to the last bit."""
        self._set_state(state := self._runner.get_state(), self.batch_size)
        return state

    def _set_state(self, state: State, batch_size: int) -> None:
        layout = self._graph.layout
        typed = {
            name: x.astype(numpy_type(layout[name].dtype), copy=False) for name, x in state.items()
        }
        self._runner.set_state(typed, batch_size)
        self.batch_size, self._shortcut = (
            batch_size,
            Shortcut(self._runner, self._trace, batch_size),
        )

    def _advance(self, given: Sequence[Any], is_chunk: bool) -> Any:
        ports = self._trace.inputs
        if len(given) != len(ports):
            raise SpirulaError(f"This model takes {len(ports)} inputs, not {len(given)}.")
        inputs = [_as_tensor(x) for x in given]
        timed = next(x for x, port in zip(inputs, ports, strict=True) if not port.is_held)
        time = timed.shape[1] if is_chunk and timed.dim() > 1 else 1
        for x, port in zip(inputs, ports, strict=True):
            _check_input(x, port, (self.batch_size, time)[: 1 + (is_chunk and not port.is_held)])
        dtype = next((x.dtype for x in inputs if x.is_floating_point()), None)
        inputs = [x if x.device == self._device else x.to(self._device) for x in inputs]
        flat = [port.flatten(x, time) for x, port in zip(inputs, ports, strict=True)]
        outputs, results = iter(self._run(flat, dtype)), []
        for answer in self._trace.outputs:
            y: Any = None
            if answer is not None:
                y = next(outputs).reshape((self.batch_size, time)[: 1 + is_chunk] + answer.shape)
                y = ops.cast(y, dtype if dtype and answer.dtype.is_floating_point else answer.dtype)
                y = y if y.device == timed.device else y.to(timed.device)
            results.append(
                y.cpu().numpy() if y is not None and isinstance(given[0], np.ndarray) else y
            )
        template = self._trace.template
        return results[0] if template == 0 else pytree.tree_map(results.__getitem__, template)

    def _run(self, inputs: list[Tensor], dtype: torch.dtype | None) -> list[Tensor]:
        if not inputs[0].shape[1]:
            return [inputs[0].new_empty(self.batch_size, 0, y.width) for y in self._graph.outputs]
        if isinstance(self._runner, Program):
            answer = next(port for port in self._trace.outputs if port is not None)
            return self._runner(inputs, ops.working_dtype(dtype or answer.dtype))
        return self._runner(inputs)

    def _indices(self, rows: Rows) -> NDArray[np.int64]:
        index = np.atleast_1d(rows.cpu().numpy() if isinstance(rows, Tensor) else rows)
        try:
            return np.arange(self.batch_size)[index if index.size else []].ravel()
        except IndexError as error:
            raise SpirulaError(f"rows must pick among {self.batch_size} rows: {error}") from None


def sequence_model(model: nn.Module) -> nn.Module:
    """Return the part that streams. For a few-shot model or a policy, that is its SNAIL."""
    if not isinstance(model, nn.Module):
        raise SpirulaError(f"This needs a torch module, not a {type(model).__name__}.")
    model = unwrap(model)
    if isinstance(model, InContextModel):
        model.snail.check_streamable()
    model = model.snail if isinstance(model, FewShotModel) else model
    return model.actor if isinstance(model, Policy) else model


def _shapes(graph: Graph) -> dict[str, Any]:
    return {name: memory.shape for name, memory in graph.layout.items()}


def _check_input(x: Tensor, port: Port, sizes: tuple[int, ...]) -> None:
    if x.dim() != len(sizes) + len(port.shape) or x.shape[len(sizes) :] != port.shape:
        expected = ", ".join(("batch", "time")[: len(sizes)] + tuple(map(str, port.shape)))
        raise SpirulaError(f"Expected an input of shape ({expected}), not {tuple(x.shape)}.")
    if x.shape[: len(sizes)] != sizes:
        steps = f" of {sizes[1]} steps" if sizes[1:] and len(x) == sizes[0] else ""
        raise SpirulaError(f"Expected {sizes[0]} rows{steps}, not {tuple(x.shape)}.")
    if port.dtype.is_floating_point and not x.is_floating_point():
        raise SpirulaError(f"The input must be a real floating-point tensor, not {x.dtype}.")
    if graph_type(port.dtype) == torch.int64 != graph_type(x.dtype):
        raise SpirulaError(f"This model reads whole token ids, not {x.dtype}.")


def _as_tensor(x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x.detach()
    if not isinstance(x, np.ndarray):
        raise SpirulaError(f"The input must be a tensor or an array, not {type(x).__name__}.")
    if x.dtype.kind not in "fiub":
        raise SpirulaError(f"The input must hold real numbers, not {x.dtype}.")
    # Torch takes no read-only memory, reversed axis or foreign byte order.
    is_plain = x.flags.writeable and x.dtype.isnative and min(x.strides, default=0) >= 0
    return torch.from_numpy(x if is_plain else x.astype(x.dtype.newbyteorder("="), order="C"))
