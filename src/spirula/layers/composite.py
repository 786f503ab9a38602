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
    """A layer made of others. Its `flow` is written once, and serves every way of running it."""

    @abstractmethod
    def parts(self) -> list[Layer]:
        """The layers that `flow` goes through, once for each use."""

    @abstractmethod
    def flow(self, x: Tensor, through: Through) -> Tensor:
        """The output for x. Parts are applied by `through`; all else acts on each step alone."""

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
        """The flow. `apply` is also given each part's place in `parts`, which may be any order."""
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
        """Whether a module, apart from its children, is known not to act on each step alone."""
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
    """The modules below this one that are outside its parts, each with its child's name."""
    for name, child in module._modules.items():
        if child is not None and id(child) not in parts:
            yield name, child
            for _, inner in _others(child, parts):
                yield name, inner
