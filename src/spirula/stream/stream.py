"""The fast path for inference."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from spirula.errors import SpirulaError, check_count
from spirula.layers import RTF, Layer
from spirula.layers.base import check_input
from spirula.stream.runners import make_runner


class Stream:
    """A frozen copy of a model, in evaluation mode, that keeps its own state between calls.

    Its outputs are those of `model(x)` on everything it has read since the last reset.
    """

    def __init__(self, model: nn.Module, batch_size: int = 1) -> None:
        if not isinstance(model, Layer):
            raise SpirulaError(
                f"Stream takes a Spirula layer or model, not a {type(model).__name__}. "
                "Put ordinary modules in a spirula.Sequential."
            )
        frozen = copy.deepcopy(model).eval().requires_grad_(False)
        frozen.check_streamable()
        self.batch_size, self._channels = check_count("batch_size", batch_size), frozen.in_channels
        self._step_shape = torch.Size([batch_size, self._channels or 0])
        self._runner = make_runner(frozen, self.batch_size)
        # Checked before any layer moves, so that a refused call changes nothing.
        self._limited = [
            (layer, unstable)
            for layer in frozen.modules()
            if isinstance(layer, RTF) and (unstable := layer.unstable_channels()).any()
        ]
        self._ages = np.zeros(batch_size, np.int64)

    def step(self, x: Tensor) -> Tensor:
        """Read one step, (batch, channels)."""
        if not (type(x) is Tensor and x.shape == self._step_shape and x.is_floating_point()):
            self._check(x, ("batch",))
        if self._limited:
            self._age(1)
        return self._runner(x.detach() if x.requires_grad else x)

    def chunk(self, x: Tensor) -> Tensor:
        """Read any number of steps, (batch, time, channels)."""
        self._check(x, ("batch", "time"))
        if self._limited:
            self._age(x.shape[1])
        return self._runner(x.detach())

    def reset(self, rows: Sequence[int] | Tensor | None = None) -> None:
        """Put some rows, given by index or by a boolean mask, at rest. By default, all of them."""
        chosen = np.full(self.batch_size, rows is None)
        if rows is not None and (index := torch.as_tensor(rows).cpu().numpy()).size:
            try:
                chosen[index] = True
            except IndexError as error:
                raise SpirulaError(
                    f"rows must pick among {self.batch_size} rows: {error}"
                ) from None
        self._runner.reset(chosen)
        self._ages[chosen] = 0

    def _check(self, x: Tensor, axes: tuple[str, ...]) -> None:
        check_input(x, axes, self._channels)
        if len(x) != self.batch_size:
            raise SpirulaError(
                f"This stream has {self.batch_size} rows, but the input has {len(x)}."
            )

    def _age(self, steps: int) -> None:
        oldest = int(self._ages.max()) + steps
        for layer, unstable in self._limited:
            if oldest > layer.period:
                layer.check_reach(unstable, torch.tensor(oldest))
        self._ages += steps
