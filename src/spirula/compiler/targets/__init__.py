"""One module for each way to run a graph: `cpu`, `eager` torch, `onnx` and `c`."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from spirula.compiler.graph import Array, Graph, State


class Runner(Protocol):
    """A graph with a state. It is built at rest, for a number of rows."""

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Advance by inputs of (batch, time, width), with at least one step."""

    def reset(self, rows: Array) -> None:
        """Put at rest the rows marked in a boolean (batch,)."""

    def get_state(self) -> State:
        """A copy, in the graph's layout."""

    def set_state(self, state: State, batch_size: int) -> None: ...

    def update(self, graph: Graph) -> None:
        """Take the weights of a graph with the same structure."""
