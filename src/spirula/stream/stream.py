"""The fast path for inference."""

import copy
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.numpy
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_count
from spirula.files import atomic_path
from spirula.layers import RTF, Layer, Sequential
from spirula.layers.base import check_input
from spirula.models import FewShotModel, Policy
from spirula.models.folder import Location
from spirula.ops.cpu.program import Program
from spirula.stream.runners import first_weight, make_runner

Signal = TypeVar("Signal", Tensor, NDArray[Any])
Rows = Sequence[int] | Tensor | NDArray[Any]


class Stream:
    """A frozen copy of a model, in evaluation mode, that keeps its own state between calls.

    Its outputs are those of `model(x)` on everything it has read since the last reset. It takes
    tensors or NumPy arrays, computes in the model's precision, and answers in the input's type.
    One stream is for one thread at a time; different streams share nothing.
    """

    def __init__(self, model: nn.Module, batch_size: int = 1) -> None:
        self._model = freeze(model)
        self.batch_size = check_count("batch_size", batch_size)
        self._runner = make_runner(self._model, self.batch_size)
        self._device = first_weight(self._model).device
        self._program = self._runner if isinstance(self._runner, Program) else None
        # Checked before any layer moves, so that a refused call changes nothing.
        self._limited = [
            (layer, unstable)
            for layer in self._model.modules()
            if isinstance(layer, RTF) and (unstable := layer.unstable_channels()).any()
        ]
        self._ages = np.zeros(batch_size, np.int64)

    def step(self, x: Signal) -> Signal:
        """Read one step, (batch, channels)."""
        y: Signal | None = self._program.quick_step(x) if self._program else None
        if y is not None:
            return y
        if isinstance(x, np.ndarray):
            return self.step(_as_tensor(x)).cpu().numpy()
        check_input(x, ("batch",), self._model.in_channels)
        return self.chunk(x[:, None])[:, 0]

    def chunk(self, x: Signal) -> Signal:
        """Read any number of steps, (batch, time, channels)."""
        if isinstance(x, np.ndarray):
            return self.chunk(_as_tensor(x)).cpu().numpy()
        check_input(x, ("batch", "time"), self._model.in_channels)
        if x.shape[0] != self.batch_size:
            raise SpirulaError(f"Expected {self.batch_size} rows, not {tuple(x.shape)}.")
        if self._program and not x.is_floating_point():
            raise SpirulaError(f"The input must be a real floating-point tensor, not {x.dtype}.")
        if self._program:
            return ops.cast(self._runner(ops.working(x if x.is_cpu else x.cpu())), x.dtype)
        if self._limited:
            self._age(x.shape[1])
        y = self._runner(x.detach().to(self._device))
        return ops.cast(y, x.dtype) if x.is_floating_point() else y

    def reset(self, rows: Rows | None = None) -> None:
        """Put some rows, given by index or by a boolean mask, at rest. By default, all of them."""
        chosen = np.full(self.batch_size, rows is None)
        if rows is not None:
            chosen[self._indices(rows)] = True
        self._runner.reset(chosen)
        self._ages[chosen] = 0

    def select(self, rows: Rows) -> None:
        """Go on with these rows, in this order. A row that is named twice is forked."""
        if not len(indices := self._indices(rows)):
            raise SpirulaError("A stream needs at least one row.")
        self._set_state([part[indices] for part in self._state()])

    def save_state(self, path: Location, *, overwrite: bool = False) -> None:
        """Write what the stream remembers to a safetensors file."""
        parts = {str(index): np.ascontiguousarray(part) for index, part in enumerate(self._state())}
        with atomic_path(Path(path), overwrite) as temporary:
            temporary.write_bytes(safetensors.numpy.save(parts, {"model": self._fingerprint()}))

    def load_state(self, path: Location) -> None:
        """Go on from a state saved by a stream of the same model, with its batch size."""
        before = self._state()
        try:
            with safetensors.safe_open(path, "np") as file:
                if (file.metadata() or {}).get("model") != self._fingerprint():
                    raise SpirulaError(f"{path} is not a state of this model.")
                state = [file.get_tensor(str(index)) for index in range(len(before))]
        except safetensors.SafetensorError as error:
            raise SpirulaError(f"{path} is damaged: {error}") from error
        try:
            self._set_state(state)
        except SpirulaError:
            self._set_state(before)
            raise

    def _state(self) -> list[NDArray[Any]]:
        return [self._ages, *self._runner.state]

    def _set_state(self, state: list[NDArray[Any]]) -> None:
        self._runner.set_state(state[1:])
        self._ages, self.batch_size = state[0].copy(), len(state[0])

    def _fingerprint(self) -> str:
        digest = hashlib.sha256(repr(self._model).encode())
        for value in self._model.state_dict().values():
            digest.update(value.cpu().double().numpy().tobytes())
        return digest.hexdigest()

    def _indices(self, rows: Rows) -> NDArray[np.int64]:
        index = np.atleast_1d(rows.cpu().numpy() if isinstance(rows, Tensor) else rows)
        try:
            return np.arange(self.batch_size)[index if index.size else []].ravel()
        except IndexError as error:
            raise SpirulaError(f"rows must pick among {self.batch_size} rows: {error}") from None

    def _age(self, steps: int) -> None:
        oldest = int(self._ages.max()) + steps
        for layer, unstable in self._limited:
            if oldest > layer.period:
                layer.check_reach(unstable, torch.tensor(oldest))
        self._ages += steps


def layer_of(model: nn.Module) -> Layer:
    """The model itself or, of a few-shot model or a policy, the SNAIL that reads `model.tokens`."""
    model = model.snail if isinstance(model, FewShotModel) else model
    model = model.actor if isinstance(model, Policy) else model
    model = Sequential(*model) if type(model) is nn.Sequential else model
    if not isinstance(model, Layer):
        raise SpirulaError(
            f"This needs a Spirula layer or model, not a {type(model).__name__}. "
            "Put ordinary modules in a spirula.Sequential."
        )
    return model


def freeze(model: nn.Module) -> Layer:
    """A copy that can stream."""
    frozen = copy.deepcopy(layer_of(model)).eval().requires_grad_(False)
    frozen.check_streamable()
    for layer in frozen.modules():
        is_hooked = layer._forward_hooks or layer._forward_pre_hooks
        if isinstance(layer, Layer) and (is_hooked or type(layer).forward is not Layer.forward):
            raise SpirulaError(
                f"Cannot stream a {type(layer).__name__} with a hook or its own forward, which "
                "chunks and steps would skip. Write it as a Composite."
            )
    return frozen


def _as_tensor(x: NDArray[Any]) -> Tensor:
    if x.dtype.kind not in "fiu":
        raise SpirulaError(f"The input must hold real numbers, not {x.dtype}.")
    # Torch takes no read-only memory, reversed axis or foreign byte order.
    is_plain = x.flags.writeable and x.dtype.isnative and min(x.strides, default=0) >= 0
    return torch.from_numpy(x if is_plain else x.astype(x.dtype.newbyteorder("="), order="C"))
