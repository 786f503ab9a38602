"""Filters for which the recurrence alone will not do: unstable ones, and those of high order."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spirula import ops
from spirula.compiler.graph import Array, Convolution, Filter, Graph, Input, Node, State, rest_state
from spirula.compiler.targets.cpu import Program
from spirula.errors import SpirulaError

_LONGEST_BLOCK = 16384


def alone(node: Node, name: str) -> Graph:
    x = Input(width=node.inputs[0].width, dtype=node.inputs[0].dtype)
    y = replace(node, inputs=(x,))
    return Graph([x, y], [x], [y], {y: name})


class FftFilter:
    """A `Runner` for a graph of one filter, which takes long blocks by FFT."""

    _history: Array

    def __init__(self, graph: Graph, batch_size: int) -> None:
        (self._name,) = graph.layout
        self.update(graph)
        self.set_state(rest_state(graph, batch_size), batch_size)

    def update(self, graph: Graph) -> None:
        node = graph.nodes[-1]
        assert isinstance(node, Filter)
        self._node, self._responses = node, list[Tensor]()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        past, outputs = torch.from_numpy(self._history).to(self._impulse_responses()[0].dtype), []
        for block in inputs[0].to(past.dtype).split(_LONGEST_BLOCK, dim=1):
            y, past = self._by_fft(block, past)
            outputs.append(y)
        self._history = past.double().numpy()
        return [(y if len(outputs) == 1 else torch.cat(outputs, dim=1)).to(self._node.dtype)]

    def reset(self, rows: Array) -> None:
        self._history[rows] = 0

    def get_state(self) -> State:
        return {self._name: self._history.copy()}

    def set_state(self, state: State, batch_size: int) -> None:
        self._history = state[self._name].copy()

    def _by_fft(self, x: Tensor, past: Tensor) -> tuple[Tensor, Tensor]:
        """A times the past w is an input that, from rest, brings the filter to its state."""
        order, (monic, response, inverse) = self._node.order, self._impulse_responses()
        joined = torch.cat([ops.convolve(past, monic[None, :, :order]), x], dim=1)
        y = ops.convolve(joined, response[None, :, : joined.shape[1]])[:, order:]
        recent = joined[:, -inverse.shape[1] :]  # earlier inputs have died out of w
        return y, ops.convolve(recent, inverse[None, :, : recent.shape[1]])[:, -order:]

    def _impulse_responses(self) -> list[Tensor]:
        if not self._responses:
            node, b, a = self._node, torch.from_numpy(self._node.b), torch.from_numpy(self._node.a)
            one, length = F.pad(a.new_ones(len(a), 1), (0, node.order)), node.order + _LONGEST_BLOCK
            response, inverse = (ops.impulse_response(top, a, length) for top in (b, one))
            is_narrow = node.precision == torch.float32 and ops.state_fits_float32(b, a)
            dtype = torch.float32 if is_narrow else torch.float64
            tail = inverse.abs().flip(1).cumsum(1).amax(0)
            reach = int((tail > torch.finfo(dtype).eps).sum()) + node.order
            parts = F.pad(a, (1, 0), value=1.0), response, inverse[:, :reach]
            self._responses = [part.to(dtype).contiguous() for part in parts]
        return self._responses


class OnlineConvolution:
    """A `Runner` for a graph of one `Convolution`. A step costs O(log² taps) on average.

    The first taps are applied directly. Taps [u, 8u) are not needed until u steps after an input,
    so they are applied to u inputs at a time, by FFT.
    """

    _clock: int

    def __init__(self, graph: Graph, batch_size: int) -> None:
        (self._name,) = graph.names.values()
        self._head = Program(self._take(graph), batch_size)
        self.set_state(rest_state(graph, batch_size), batch_size)

    def update(self, graph: Graph) -> None:
        self._head.update(self._take(graph))

    def _take(self, graph: Graph) -> Graph:
        node = graph.nodes[-1]
        assert isinstance(node, Convolution)
        self._node, taps, head = node, torch.from_numpy(node.taps), node.taps[:, : node.HEAD]
        self._levels = [
            (u, F.pad(taps[None, :, u : node.GROWTH * u], (0, u - 1))) for u in node.blocks
        ]
        x = Input(width=node.width, dtype=torch.float64)
        return alone(
            Filter(inputs=(x,), width=x.width, dtype=x.dtype, b=head, a=0 * head[:, 1:]), self._name
        )

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        signal, head = inputs[0].cpu(), self._node.HEAD
        x, y, done = signal.numpy(), self._head([signal])[0].numpy(), 0
        self.ages += x.shape[1]
        while done < x.shape[1]:
            count = min(x.shape[1] - done, head - self._clock % head)
            at, due = self._clock % self._inputs.shape[1], slice(self._clock, self._clock + count)
            self._inputs[:, at : at + count] = x[:, done : done + count]
            y[:, done : done + count] += self._pending[:, due]
            self._pending[:, due] = 0
            done, self._clock = done + count, (self._clock + count) % self._pending.shape[1]
            for block, piece in self._levels:
                if self._clock % block == 0:
                    self._look_ahead(self._inputs[:, at + count - block : at + count], piece)
        return [torch.from_numpy(y).to(inputs[0].device, self._node.dtype)]

    def check_reach(self, time: int) -> None:
        if self.ages.max() + time > (period := self._node.taps.shape[1]):
            raise SpirulaError(
                f"RTF channels {list(self._node.channels[:16])} are unstable, so they cannot run "
                f"more than trunc_len = {period} steps from rest. Reset sooner, or train with "
                'constraint="stable".'
            )

    def _look_ahead(self, inputs: Array, piece: Tensor) -> None:
        padded = F.pad(torch.from_numpy(inputs), (0, 0, 0, piece.shape[2] - inputs.shape[1]))
        echo = ops.convolve(padded, piece).numpy()
        straight = min(echo.shape[1], self._pending.shape[1] - self._clock)
        self._pending[:, self._clock : self._clock + straight] += echo[:, :straight]
        self._pending[:, : echo.shape[1] - straight] += echo[:, straight:]

    def reset(self, rows: Array) -> None:
        self._head.reset(rows)
        self._inputs[rows] = self._pending[rows] = self.ages[rows] = 0

    def get_state(self) -> State:
        clock = np.full(len(self.ages), self._clock)
        own = {"inputs": self._inputs, "pending": self._pending, "clock": clock, "age": self.ages}
        return self._head.get_state() | {f"{self._name}.{key}": x.copy() for key, x in own.items()}

    def set_state(self, state: State, batch_size: int) -> None:
        self._head.set_state(state, batch_size)
        keys = "inputs", "pending", "clock", "age"
        self._inputs, self._pending, clock, self.ages = (
            state[f"{self._name}.{k}"].copy() for k in keys
        )
        self._clock = int(clock[0]) % self._pending.shape[1]
