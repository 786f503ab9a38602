"""Layers made of others, whose state is their parts' states."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from typing import TypeAlias

from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError
from spirula.layers.base import Layer
from spirula.layers.state import State

Through: TypeAlias = Callable[[Layer, Tensor], Tensor]


class Composite(Layer):
    """A base class for layers that are made of other layers.

    A subclass lists its sequence layers in `parts`, and writes its computation once, in `flow`.
    It then has `forward`, `chunk` and `step`, with `lengths` and `reset`.

    Example:
        >>> import torch
        >>> from spirula import RTF
        >>> from spirula.layers import Composite
        >>> class Gated(Composite):
        ...     def __init__(self, width):
        ...         super().__init__()
        ...         self.in_channels = self.out_channels = width
        ...         self.rtf = RTF(width, 8, 256)
        ...     def parts(self):
        ...         return [self.rtf]
        ...     def flow(self, x, through):
        ...         return x * through(self.rtf, x).sigmoid()
        >>> layer = Gated(4)
        >>> y, state = layer.step(torch.randn(2, 4), layer.init_state(2))
        >>> y.shape
        torch.Size([2, 4])
    """

    @abstractmethod
    def parts(self) -> list[Layer]:
        """List the sequence layers that `flow` applies.

        Returns:
            The layers, in any order. One that is applied twice is listed twice.
        """

    @abstractmethod
    def flow(self, x: Tensor, through: Through) -> Tensor:
        """Compute the output. Every operation outside `through` must treat each step separately.

        Args:
            x: The input, of shape (batch, time, in_channels).
            through: A function, `through(part, x)`, that applies one of `parts` with its state.

        Returns:
            The output, of shape (batch, time, out_channels).
        """

    @property
    def receptive_field(self) -> float:
        self._check_stepwise("work out its receptive field")
        return 1 + sum(part.receptive_field - 1 for part in self.parts())

    def check_streamable(self) -> None:
        self._check_stepwise("run in chunks")
        for part in self.parts():
            part.check_streamable()

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        if lengths is None and reset is None:
            return self.flow(x, lambda part, x: part(x))
        self._check_stepwise("honour lengths or reset")
        return self._run(x, lengths, lambda part, x, _: part(x, lengths, reset))

    def _init_state(self, batch_size: int) -> State:
        return tuple(part._init_state(batch_size) for part in self.parts())

    def _chunk(
        self, x: Tensor, state: State, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        states = self._checked(state)

        def apply(part: Layer, x: Tensor, place: int) -> Tensor:
            y, states[place] = part.chunk(x, states[place], lengths, reset)
            return y

        y = self._run(x, lengths, apply)
        return y, tuple(states)

    def _branch(self, x: Tensor, state: State) -> Tensor:
        states = self._checked(state)
        return self._run(x, None, lambda part, x, place: part.branch(x, states[place]))

    def _run(
        self, x: Tensor, lengths: Tensor | None, apply: Callable[[Layer, Tensor, int], Tensor]
    ) -> Tensor:
        """Run `flow`. `apply` also gets the index of each part in `parts`."""
        waiting: list[Layer | None] = [*self.parts()]

        def through(part: Layer, x: Tensor) -> Tensor:
            for place, listed in enumerate(waiting):
                if listed is part:
                    waiting[place] = None
                    return apply(part, x, place)
            raise SpirulaError(
                f"{type(self).__name__}.parts() must list its {type(part).__name__} once for each "
                "time that flow goes through it."
            )

        # NaN in the padding would reach the gradients of weights that act on each step.
        y = self.flow(ops.clear_padding(x, lengths), through)
        for part in waiting:
            if part is not None:
                raise SpirulaError(
                    f"{type(self).__name__}.flow does not apply its {type(part).__name__} with "
                    "through(), so that part cannot keep a state or honour lengths and reset."
                )
        return ops.clear_padding(y, lengths)

    def _checked(self, state: object) -> list[State]:
        if not isinstance(state, tuple) or len(state) != len(self.parts()):
            raise SpirulaError(f"This is not a state of this {type(self).__name__}.")
        return list(state)

    def _mixes_time(self, module: nn.Module) -> bool:
        """Whether the module itself, ignoring its children, is known to mix time steps."""
        if isinstance(module, Layer):
            return not isinstance(module, Composite) and module.receptive_field > 1
        if isinstance(module, nn.Conv1d):
            return module.kernel_size[0] > 1
        return isinstance(module, nn.RNNBase)

    def _check_stepwise(self, purpose: str) -> None:
        for name, module in _others(self, {id(part) for part in self.parts()}):
            if self._mixes_time(module):
                raise SpirulaError(
                    f"{type(self).__name__} cannot {purpose}: the {type(module).__name__} in "
                    f"module {name} mixes time steps, and is not one of the layers that it goes "
                    "through. Stream does not have this limit."
                )


def _others(module: nn.Module, parts: set[int]) -> Iterator[tuple[str, nn.Module]]:
    """Yield each submodule outside the parts, with the name of the child that holds it."""
    for name, child in module._modules.items():
        if child is not None and id(child) not in parts:
            yield name, child
            for _, inner in _others(child, parts):
                yield name, inner
