"""The rational transfer function layer (Parnichkun et al., 2024)."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self, get_args

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_choice, check_count, check_number, check_probability
from spirula.layers import rtf_import, rtf_storage
from spirula.layers.base import Layer, check_state
from spirula.layers.state import State

Init = Literal["zeros", "xavier", "montel"]
Constraint = Literal["stable", "montel", "none"]

_LONGEST_PERIOD = 2**26
_HIGHEST_CEILING = 12.0  # a filter's gain spans up to exp(2 * ceiling), which float64 must resolve


class RTF(Layer):
    """A bank of learned IIR filters, one for each channel (Parnichkun et al., 2024).

    It keeps the shape (batch, time, d_model). Each filter is a rational transfer function of
    order N, `H(z) = h0 + (b1/z + ... + bN/z^N) / (1 + a1/z + ... + aN/z^N)`. The layer is linear
    and does not mix channels, so it usually stands between linear layers and an activation.

    Args:
        d_model: The number of channels.
        state_size: The order N of each filter.
        trunc_len: The number of frequencies at which H is sampled, usually the length of the
            training sequences. It must exceed `state_size`. Inputs may be longer.
        num_a: The number of distinct denominators, each shared by neighbouring channels. It must
            divide `d_model`. By default every channel has its own.
        dropout: The probability that training drops a tap of the impulse response.
        bidirectional: Whether to add filters that read the future. Such a layer cannot stream.
        init: How the coefficients start: as "zeros", or uniform within 1/sqrt(N) ("xavier") or
            within 1/N ("montel").
        constraint: "stable" keeps every pole inside the unit circle. "montel" does so by a cruder
            bound. "none" leaves the poles free, as the paper does.
        ceiling: A limit, of up to 12, on how sharp a "stable" filter may become. A pole at 0.999
            needs 3.8, and a resonance of 100 Hz at a sample rate of 48 kHz needs 7.4.

    Example:
        >>> import torch
        >>> from spirula import RTF
        >>> layer = RTF(d_model=16, state_size=8, trunc_len=256)
        >>> layer(torch.randn(2, 1000, 16)).shape
        torch.Size([2, 1000, 16])
    """

    in_channels: int
    out_channels: int

    def __init__(
        self,
        d_model: int,
        state_size: int,
        trunc_len: int,
        *,
        num_a: int | None = None,
        dropout: float = 0.0,
        bidirectional: bool = False,
        init: Init = "zeros",
        constraint: Constraint = "stable",
        ceiling: float = 6.0,
    ) -> None:
        super().__init__()
        self.d_model = self.in_channels = self.out_channels = check_count("d_model", d_model)
        self.state_size = check_count("state_size", state_size)
        self.trunc_len = check_count(
            "trunc_len", trunc_len, self.state_size + 1, most=_LONGEST_PERIOD
        )
        self.num_a = self.d_model if num_a is None else check_count("num_a", num_a)
        if d_model % self.num_a:
            raise SpirulaError(f"num_a must divide d_model, but {num_a} does not divide {d_model}.")
        if not isinstance(bidirectional, bool):
            raise SpirulaError(f"bidirectional must be True or False, not {bidirectional!r}.")
        check_choice("init", init, get_args(Init))
        check_choice("constraint", constraint, get_args(Constraint))
        if constraint != "stable" and ceiling != 6:
            raise SpirulaError('ceiling applies only to constraint="stable".')
        self.dropout, self.bidirectional, self.init = (
            check_probability("dropout", dropout),
            bidirectional,
            init,
        )
        self.constraint = constraint
        self.ceiling = check_number("ceiling", ceiling, 0, _HIGHEST_CEILING)
        self.period = self.trunc_len + self.trunc_len % 2

        banks = 1 + bidirectional  # forward filters come first
        self.denominator = nn.Parameter(torch.empty(banks * self.num_a, self.state_size))
        self.numerator = nn.Parameter(torch.empty(banks * self.d_model, self.state_size))
        self.direct = nn.Parameter(torch.empty(banks * self.d_model))
        if constraint == "stable":
            self.budget = nn.Parameter(torch.empty(banks * self.num_a))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initialise the weights again, as `init` says."""
        order = self.state_size
        bound = {"zeros": 0.0, "xavier": order**-0.5, "montel": 1 / order}[self.init]
        self.denominator.uniform_(-bound, bound)
        self.numerator.uniform_(-bound, bound)
        self.direct.normal_()
        if self.constraint == "stable":
            self.budget.zero_()

    @torch.no_grad()
    def start_with_long_memory(self, every: int = 1) -> None:
        """Initialise filters as leaky integrators, with memories from 2 steps to twice `trunc_len`.

        Use this when the training signal is weak, as a reward is. From zeros, such a signal takes
        very long to move a pole close to the unit circle.

        Args:
            every: Initialise one denominator in this many, and leave the others as they are.
        """
        check_count("every", every)
        if self.constraint != "stable":
            raise SpirulaError('Slow poles need constraint="stable".')
        # The draws come from the CPU, so that a seed gives the same start on any device.
        count = len(self.denominator)
        spans = torch.logspace(1, math.log2(2 * self.period), count, base=2, device="cpu")
        spans = spans[torch.randperm(count, device="cpu")].double()
        poles, is_chosen = 1 - 1 / spans, torch.arange(count, device="cpu") % every == 0
        gains = (1 - poles**self.period) * spans.clamp(max=self.period) ** -0.5
        for weight, rows, first in (
            (self.denominator, is_chosen, -poles.atanh()),
            (self.numerator, self._spread(is_chosen), self._spread(gains)),
        ):
            start = F.pad(first[:, None], (0, self.state_size - 1)).to(weight.dtype)
            weight.copy_(start.to(weight.device).where(rows[:, None].to(weight.device), weight))
        self.budget.masked_fill_(is_chosen.to(self.budget.device), 1.0)

    @classmethod
    def from_reference(
        cls, state_dict: Mapping[str, Tensor], trunc_len: int, bidirectional: bool = False
    ) -> Self:
        """Build a layer from weights that were trained by the RTF authors' code.

        Args:
            state_dict: The authors' layer's `state_dict()`, from which all shapes are read.
            trunc_len: The value that it was trained with, which their code does not save.
            bidirectional: Whether it was bidirectional, which is not saved either.

        Returns:
            An unconstrained layer with the same outputs.
        """
        weights = rtf_import.split_reference(state_dict, bidirectional)
        return cls._unconstrained(*weights, trunc_len, bidirectional)

    @classmethod
    def from_coefficients(cls, b: ArrayLike, a: ArrayLike, trunc_len: int) -> Self:
        """Build a layer that computes `scipy.signal.lfilter(b[c], a[c], x)` on each channel c.

        Args:
            b: The numerators, of shape (channels, taps), or (taps,) for one channel.
            a: The denominators with their leading coefficient, of either shape too.
            trunc_len: As in the constructor. It must exceed the order of the filters.

        Returns:
            An unconstrained layer. Its weights are float64, because rounding would move the poles,
            but it takes inputs of any floating-point type.

        Example:
            >>> import torch
            >>> from spirula import RTF
            >>> layer = RTF.from_coefficients([1.0], [1.0, -0.5], trunc_len=64)
            >>> layer(torch.ones(1, 3, 1)).flatten().tolist()
            [1.0, 1.5, 1.75]
        """
        return cls._unconstrained(*rtf_import.fold_coefficients(b, a, trunc_len), trunc_len, False)

    @classmethod
    def _unconstrained(cls, a: Tensor, b: Tensor, h0: Tensor, trunc_len: int, both: bool) -> Self:
        channels, num_a = len(b) // (1 + both), len(a) // (1 + both)
        layer = cls(
            channels, b.shape[1], trunc_len, num_a=num_a, bidirectional=both, constraint="none"
        ).to(b.device, b.dtype)
        layer.load_state_dict({"denominator": a, "numerator": b, "direct": h0})
        return layer

    @property
    def receptive_field(self) -> float:
        return math.inf

    def kernel(self, length: int, dtype: torch.dtype | None = None) -> Tensor:
        """Compute the impulse responses.

        Args:
            length: The number of taps.
            dtype: The type of the result, float32 or wider. By default it follows the weights.

        Returns:
            A tensor of shape (d_model, length). A bidirectional layer has twice as many rows, with
            the forward filters first.
        """
        length = check_count("length", length, 0)
        dtype = ops.working_dtype(dtype or self.numerator.dtype)
        self._check_device()
        return self._kernel(max(length, 1), dtype)[:, :length]

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """Compute the filters' coefficients, as `scipy.signal.lfilter` takes them.

        Returns:
            The numerators and the denominators, in float64. Each is (d_model, state_size + 1), or
            has twice as many rows in a bidirectional layer.
        """
        self._check_device()
        b, a = self._filters()
        return b, F.pad(a, (1, 0), value=1.0)

    def unstable_channels(self) -> Tensor:
        """Find the filters with a pole on or outside the unit circle.

        Returns:
            A boolean mask of shape (d_model,), or twice as long in a bidirectional layer. It is
            all false unless `constraint` is "none".
        """
        if self.constraint != "none":
            return torch.zeros_like(self.direct, dtype=torch.bool)
        return self._spread(~ops.is_stable(self.denominator))

    def check_reach(self, unstable: Tensor, steps: Tensor) -> None:
        """Refuse to run unstable channels past `trunc_len` steps, where they are undefined.

        :meta private:
        """
        beyond = unstable & (steps > self.period).any()
        _refuse(
            beyond,
            f"are unstable, so they cannot run more than trunc_len = {self.period} steps from "
            'rest. Reset sooner, or train with constraint="stable".',
        )

    def check_streamable(self) -> None:
        if self.bidirectional:
            raise SpirulaError("A bidirectional RTF reads the future, so it cannot stream.")
        if self.training and self.dropout:
            raise SpirulaError("Kernel dropout has no recurrent form. Call eval() to stream.")

    def extra_repr(self) -> str:
        return (
            f"{self.d_model}, {self.state_size}, {self.trunc_len}, num_a={self.num_a}, "
            f"bidirectional={self.bidirectional}, constraint={self.constraint!r}"
        )

    def _denominator(self) -> Tensor:
        if self.constraint == "stable":
            return ops.stable_denominator(self.denominator, self.budget, self.ceiling)
        if self.constraint == "montel":
            return ops.montel_denominator(self.denominator)
        return self.denominator

    def _spread(self, shared: Tensor) -> Tensor:
        sharing = self.d_model // self.num_a
        return shared if sharing == 1 else shared.repeat_interleave(sharing, dim=0)

    def _can_recur(self, *inputs: Tensor | None) -> bool:
        """Whether the CPU's kernels for stable filters of low order apply."""
        if not ops.can_square(self.numerator, *inputs):
            return False
        return self.constraint != "none" or (
            ops.has_values(self.denominator) and not self.unstable_channels().any()
        )

    def _stable_weights(self) -> tuple[Tensor, Tensor, Tensor, Tensor, float, int]:
        poles = self._spread(self.denominator), self._spread(self.budget)
        return *poles, self.numerator, self.direct, self.ceiling, self.period

    def _filters(self) -> tuple[Tensor, Tensor]:
        """B, and A without its leading 1, whose impulse responses start with the folded kernel."""
        if self.constraint == "stable":
            return ops.stable_coefficients(*self._stable_weights())
        a = ops.widen(self._spread(self._denominator()))
        b = ops.folded_numerator(a, self.numerator, self.direct, self.period, self._can_recur())
        return self._checked(b), a

    def _folded(self, length: int, dtype: torch.dtype) -> Tensor:
        weights = self._denominator(), self.numerator, self.direct
        return self._checked(ops.folded_kernel(*weights, self.period, length, dtype))

    def _checked(self, rows: Tensor) -> Tensor:
        # Off the CPU this check would stall training, and the NaN reaches the loss anyway.
        if self.constraint == "none" and (rows.is_cpu or not rows.requires_grad):
            _refuse(
                rows[:, 0].isnan(),
                "have no kernel: a weight is not finite, or a pole lies on the unit circle at one "
                f"of the {self.period} FFT bins.",
            )
        return rows

    def _check_device(self, x: Tensor | None = None) -> None:
        """On a device without float64, refuse the filters that float32 would get wrong."""
        device = (self.direct if x is None else x).device
        if ops.wide_dtype(device) == torch.float64 or not ops.has_values(self.direct):
            return
        b, a = self._with(self.state_dict())._filters()
        advice = f"need float64, which {device.type} lacks. Run this model on the CPU."
        _refuse(~ops.is_well_conditioned(a), f"have slow poles. They {advice}")
        if x is not None and x.numel() and ops.has_values(x):
            is_offset = (x.mean(1).abs() > 100 * x.std(1, correction=0)).any(0).cpu()
            cancels = ~ops.safe_in_float32(b, a) & is_offset.repeat(1 + self.bidirectional)
            _refuse(cancels, f"remove a large offset. They {advice}")

    def _kernel(self, length: int, dtype: torch.dtype, steps: Tensor | None = None) -> Tensor:
        """`steps` counts how far rows really get from rest, if not `length`."""
        # Imported filters may be sharper than any stable one, and then the bins lose digits.
        is_imported = self.constraint == "none" and self.denominator.dtype == torch.float64
        if length <= self.period and not (is_imported and self._can_recur()):
            return self._folded(length, dtype)
        if self.constraint != "none" or self._can_recur():
            return ops.impulse_response(*self._filters(), length).to(dtype)
        unstable = self.unstable_channels()
        self.check_reach(
            unstable, unstable.new_tensor(length, dtype=torch.int64) if steps is None else steps
        )
        tail = ops.impulse_response(*without(unstable, *self._filters()), length)[:, self.period :]
        return torch.cat([self._folded(self.period, tail.dtype), tail], dim=1).to(dtype)

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        """By the recurrence where that is faster, or else by FFT in float32 if that is exact."""
        self._check_device(x)
        drops = self.training and self.dropout > 0
        can_recur = not drops and self._can_recur(x, lengths, reset)
        sizes = x.shape, self.state_size, 1 + self.bidirectional, self.period
        if can_recur and ops.recurrence_is_faster(*sizes):
            return self._recur(x, lengths, reset)
        if (y := self._convolve_in_float32(x, lengths, reset)) is not None:
            return y
        if can_recur and x.dtype != torch.float64 and ops.has_values(x):
            return self._recur(x, lengths, reset)
        taps = self._taps(x, lengths, reset, ops.taps_dtype(x))
        return ops.convolve(x, taps.unflatten(0, (-1, self.d_model)), lengths, reset)

    def _convolve_in_float32(
        self, x: Tensor, lengths: Tensor | None, reset: Tensor | None
    ) -> Tensor | None:
        drops = self.training and self.dropout > 0
        if self.constraint == "stable" and not drops and x.shape[1] <= self.period:
            weights = self.denominator, self.budget, self.numerator, self.direct
            if ops.may_convolve_in_float32(x, lengths, reset, *weights):
                rest = self.ceiling, self.period, lengths, reset
                return ops.stable_convolve_unless_blurred(x, *weights, *rest)
        elif ops.may_convolve_in_float32(x, lengths, reset, *self.parameters()):
            taps = self._taps(x, lengths, reset, torch.float32)
            return ops.convolve_unless_blurred(x, taps, lengths, reset)
        return None

    def _taps(
        self, x: Tensor, lengths: Tensor | None, reset: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        (batch, time, _), steps = x.shape, None
        if self.constraint == "none" and time > self.period:
            steps = ops.ages(x.new_zeros(batch, dtype=torch.int64), time, lengths, reset)
        taps = self._kernel(max(time, 1), dtype, steps)
        return F.dropout(taps, self.dropout) if self.training and self.dropout else taps

    def _recur(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        if self.constraint == "stable":
            return ops.stable_filter(x, *self._stable_weights(), lengths, reset)
        return ops.filter_from_rest(x, *self._filters(), lengths, reset)

    def _state_shapes(self, batch_size: int) -> list[tuple[int, ...]]:
        """The filters' state. Without a constraint, also the latest inputs and their count."""
        shapes: list[tuple[int, ...]] = [(batch_size, self.state_size, self.d_model)]
        if self.constraint == "none":
            shapes += [(batch_size, self.period - 1, self.d_model), (batch_size,)]
        return shapes

    def _init_state(self, batch_size: int) -> State:
        device, wide = self.direct.device, ops.wide_dtype(self.direct.device)
        return tuple(
            torch.zeros(shape, device=device, dtype=wide if len(shape) == 3 else torch.int64)
            for shape in self._state_shapes(batch_size)
        )

    def _chunk(
        self, x: Tensor, state: State, lengths: Tensor | None, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        check_state(state, *self._state_shapes(x.shape[0]))
        self._check_device(x)
        b, a = self._filters()
        if self.constraint != "none":
            y, memory = ops.recur(x, b, a, state[0], lengths, reset)
            return y, (memory,)

        # An unstable recurrence amplifies its own rounding, so those channels convolve instead.
        memory, history, age = state
        unstable, past = self.unstable_channels(), self.period - 1
        steps = ops.ages(age, x.shape[1], lengths, reset)
        self.check_reach(unstable, steps)
        b, a = without(unstable, b, a)
        y, memory = ops.recur(x, b, a, memory, lengths, reset)
        inputs = torch.cat([history, ops.widen(x)], dim=1)
        if not ops.has_values(unstable) or unstable.any():
            taps = F.pad(self._folded(self.period, b.dtype), (0, x.shape[1] - 1))
            masks = (
                None if lengths is None else lengths + past,
                None if reset is None else F.pad(reset, (past, 0)),
            )
            convolved = ops.convolve(inputs, taps[None], *masks)[:, past:]
            y = torch.where(unstable, convolved.to(x.dtype), y)
        return y, (memory, ops.recent(inputs, past, lengths, steps[:, -1]), steps[:, -1])

    def _branch(self, x: Tensor, state: State) -> Tensor:
        # The output is linear in the input: its echo of the past, plus the first tap's share.
        echo = self._chunk(x.new_zeros(x.shape[0], 1, self.d_model), state, None, None)[0]
        return echo + x * self._filters()[0][:, 0].to(x.dtype)

    def _with(self, weights: Mapping[str, Tensor]) -> Self:
        """A layer like this one, on the CPU, with other weights."""
        layer = copy.copy(self)
        layer._parameters = {
            name: nn.Parameter(weights[name].detach().cpu(), requires_grad=False)
            for name in self._parameters
        }
        return layer

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast leaves the weights as wide as their poles need."""
        asked = fn(self.direct.detach().new_empty(0))
        dtype = self._narrowest(dict(self.named_parameters(recurse=False)), asked)
        change = fn if dtype == asked.dtype else lambda weight: weight.to(dtype).to(asked.device)
        super()._apply(change, recurse)  # type: ignore[no-untyped-call]
        return self

    def _narrowest(self, weights: Mapping[str, Tensor], asked: Tensor) -> torch.dtype:
        def is_safe() -> bool:
            layer = self._with(weights)
            if layer.unstable_channels().any():
                return False
            return bool(ops.safe_in_float32(*layer._filters()).all())

        return rtf_storage.narrowest_type(weights, asked, is_safe)

    def _definition(self) -> rtf_storage.Definition:
        return rtf_storage.Definition(
            self.period, self.constraint, self.ceiling, self.bidirectional
        )

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # It is no buffer, as averaging those in place would wear it away.
        destination[prefix + "definition"] = self._definition().as_tensor()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        state_dict = dict(state_dict)
        if (saved := state_dict.pop(prefix + "definition", None)) is not None:
            self._definition().check(saved, f"RTF({self.extra_repr()}, ceiling={self.ceiling})")
        own = dict(self.named_parameters(recurse=False))
        given = {name: state_dict.get(prefix + name) for name in own}
        fitting = {
            name: x
            for name, x in given.items()
            if isinstance(x, Tensor) and x.shape == own[name].shape
        }
        if len(fitting) == len(own) and not local_metadata.get("assign_to_params_buffers"):
            dtype = self._narrowest(fitting, self.direct)
            if dtype != self.direct.dtype:
                super()._apply(lambda weight: weight.to(dtype))  # type: ignore[no-untyped-call]
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


def without(channels: Tensor, b: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
    """The filters, with the marked channels silenced."""
    return b.masked_fill(channels[:, None], 0), a.masked_fill(channels[:, None], 0)


def _refuse(channels: Tensor, problem: str) -> None:
    if torch.compiler.is_compiling():
        torch._assert_async(~channels.any(), f"Some RTF channels {problem}")
    elif ops.has_values(channels) and channels.any():
        found = channels.nonzero()[:, 0].tolist()
        more = f" and {len(found) - 16} more" if len(found) > 16 else ""
        raise SpirulaError(f"RTF channels {found[:16]}{more} {problem}")
