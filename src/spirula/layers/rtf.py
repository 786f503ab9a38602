"""The rational transfer function layer (Parnichkun et al., 2024)."""

import math
from collections.abc import Mapping
from typing import Any, Literal, Self, get_args

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_chance, check_choice, check_count, check_number
from spirula.layers import rtf_import
from spirula.layers.base import Layer, check_state
from spirula.layers.state import State

Init = Literal["zeros", "xavier", "montel"]
Constraint = Literal["stable", "montel", "none"]

_CONSTRAINTS = get_args(Constraint)  # saved weights name theirs by its place here
_LONGEST_PERIOD = 2**26
_HIGHEST_CEILING = 12.0  # a filter's gain spans up to exp(2 * ceiling), which float64 must resolve


class RTF(Layer):
    """One learned filter for each channel: H = h0 + (b1/z + ... + bN/z^N) / (1 + a1/z + ...).

    Args:
        d_model: channels.
        state_size: the filters' order N.
        trunc_len: the period at which the impulse response is folded. Inputs may be longer.
        num_a: distinct denominators, each shared by neighbouring channels. It divides `d_model`.
        dropout: the chance that training drops a tap of the kernel.
        bidirectional: add a second bank, which reads the future. Such a layer cannot stream.
        init: "zeros", or uniform within 1/sqrt(N) ("xavier") or 1/N ("montel").
        constraint: "stable" and "montel" keep every pole inside the circle. "none" is the paper's.
        ceiling: how sharp a "stable" filter may become. A pole at 0.999 needs 3.8.
    """

    in_channels: int
    out_channels: int
    definition: Tensor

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
        check_choice("constraint", constraint, _CONSTRAINTS)
        if constraint != "stable" and ceiling != 6:
            raise SpirulaError('ceiling applies only to constraint="stable".')
        self.dropout, self.bidirectional, self.init = (
            check_chance("dropout", dropout),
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
        # These change what the weights mean but not their shapes, so they are saved with them.
        self.register_buffer("definition", torch.empty(4, dtype=torch.int64))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        order = self.state_size
        bound = {"zeros": 0.0, "xavier": order**-0.5, "montel": 1 / order}[self.init]
        self.denominator.uniform_(-bound, bound)
        self.numerator.uniform_(-bound, bound)
        self.direct.normal_()
        if self.constraint == "stable":
            self.budget.zero_()
        self.definition.copy_(torch.tensor(self._definition()))

    @torch.no_grad()
    def start_with_long_memory(self, every: int = 1) -> None:
        """Make one filter in `every` a leaky sum, over spans from 2 steps to twice `trunc_len`.

        From zeros, a weak signal such as a reward takes very long to draw a pole out that far.
        """
        if self.constraint != "stable":
            raise SpirulaError('Slow poles need constraint="stable".')
        spans = torch.logspace(1, math.log2(2 * self.period), len(self.denominator), base=2)
        spans, is_chosen = spans[torch.randperm(len(spans))], torch.arange(len(spans)) % every == 0
        poles, first = 1 - 1 / spans, torch.eye(1, self.state_size)
        gains = (1 - poles**self.period) * spans.clamp(max=self.period) ** -0.5
        self.denominator[is_chosen], self.budget[is_chosen] = (
            -poles.atanh()[is_chosen, None] * first,
            1.0,
        )
        self.numerator[self._spread(is_chosen)] = (
            self._spread(gains)[self._spread(is_chosen), None] * first
        )

    @classmethod
    def from_reference(
        cls, state_dict: Mapping[str, Tensor], trunc_len: int, bidirectional: bool = False
    ) -> Self:
        """A layer with the outputs of one trained by the authors' code at this `trunc_len`."""
        weights = rtf_import.split_reference(state_dict, bidirectional)
        return cls._unconstrained(*weights, trunc_len, bidirectional)

    @classmethod
    def from_coefficients(cls, b: ArrayLike, a: ArrayLike, trunc_len: int) -> Self:
        """A layer that equals `scipy.signal.lfilter(b[c], a[c], x)` on each channel c.

        Its weights are float64, as rounding would move the poles. It takes inputs of any type.
        """
        return cls._unconstrained(*rtf_import.fold_coefficients(b, a, trunc_len), trunc_len, False)

    @classmethod
    def _unconstrained(cls, a: Tensor, b: Tensor, h0: Tensor, trunc_len: int, both: bool) -> Self:
        channels, num_a = len(b) // (1 + both), len(a) // (1 + both)
        layer = cls(
            channels, b.shape[1], trunc_len, num_a=num_a, bidirectional=both, constraint="none"
        ).to(b.device, b.dtype)
        layer.load_state_dict(
            {"denominator": a, "numerator": b, "direct": h0, "definition": layer.definition}
        )
        return layer

    @property
    def receptive_field(self) -> float:
        return math.inf

    def kernel(self, length: int, dtype: torch.dtype | None = None) -> Tensor:
        """(channels, length): the impulse response. Backward filters follow the forward ones."""
        length = check_count("length", length, 0)
        dtype = ops.working_dtype(dtype or self.numerator.dtype)
        return self._kernel(max(length, 1), dtype)[:, :length]

    def coefficients(self) -> tuple[Tensor, Tensor]:
        """(b, a), each (channels, state_size + 1) in float64, for `scipy.signal.lfilter`."""
        if self.constraint == "stable":
            weights = self._spread(self.denominator), self._spread(self.budget)
            b, a = ops.stable_coefficients(
                *weights, self.numerator, self.direct, self.ceiling, self.period
            )
        else:
            a = self._denominator()
            b, a = self._recurrence(a, self._folded(a, self.state_size + 1))
        return b, F.pad(a, (1, 0), value=1.0)

    def unstable_channels(self) -> Tensor:
        """(channels,): which filters have a pole on or outside the unit circle."""
        if self.constraint != "none":
            return torch.zeros_like(self.direct, dtype=torch.bool)
        return self._spread(~ops.is_stable(self.denominator))

    def check_reach(self, unstable: Tensor, steps: Tensor) -> None:
        """Refuse to run unstable channels for more than one period, where they have no answer."""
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

    def _folded(self, a: Tensor, length: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or ops.wide_dtype(a.device)
        taps = ops.folded_kernel(a, self.numerator, self.direct, self.period, length, dtype)
        # Off the CPU this check would stall training, and the NaN reaches the loss anyway.
        if self.constraint == "none" and (taps.is_cpu or not taps.requires_grad):
            _refuse(
                taps[:, 0].isnan(),
                "have no kernel: a weight is not finite, or a pole lies on the unit circle at one "
                f"of the {self.period} FFT bins.",
            )
        return taps

    def _recurrence(self, a: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
        """The filters whose impulse responses start with the folded kernel."""
        a = ops.widen(self._spread(a))
        return ops.times_denominator(taps[:, : self.state_size + 1], a), a

    def _kernel(self, length: int, dtype: torch.dtype, steps: Tensor | None = None) -> Tensor:
        """`steps` counts how far rows really get from rest, if not `length`."""
        a = self._denominator()
        if length <= self.period:
            return self._folded(a, length, dtype)
        if self.constraint != "none":
            b, a = self._recurrence(a, self._folded(a, self.state_size + 1))
            return ops.impulse_response(b, a, length).to(dtype)
        unstable, taps = self.unstable_channels(), self._folded(a, self.period)
        self.check_reach(
            unstable, unstable.new_tensor(length, dtype=torch.int64) if steps is None else steps
        )
        tail = ops.impulse_response(*without(unstable, *self._recurrence(a, taps)), length)[
            :, self.period :
        ]
        return torch.cat([taps, tail], dim=1).to(dtype)

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        batch, time, channels = x.shape
        steps = None
        if self.constraint == "none" and time > self.period:
            steps = ops.ages(x.new_zeros(batch, dtype=torch.int64), time, lengths, reset)
        taps = self._kernel(max(time, 1), ops.working_dtype(x.dtype), steps)
        if self.training and self.dropout:
            taps = F.dropout(taps, self.dropout)
        return ops.convolve(x, taps.view(-1, channels, taps.shape[1]), lengths, reset)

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
        b, a = self.coefficients()
        if self.constraint != "none":
            y, memory = ops.recur(x, b, a[:, 1:], state[0], lengths, reset)
            return y, (memory,)

        # An unstable recurrence amplifies its own rounding, so those channels convolve instead.
        memory, history, age = state
        unstable, past = self.unstable_channels(), self.period - 1
        steps = ops.ages(age, x.shape[1], lengths, reset)
        self.check_reach(unstable, steps)
        b, a = without(unstable, b, a[:, 1:])
        y, memory = ops.recur(x, b, a, memory, lengths, reset)
        joined = torch.cat([history, ops.widen(x)], dim=1)
        if not ops.has_values(unstable) or unstable.any():
            taps = F.pad(self._folded(self.denominator, self.period), (0, x.shape[1] - 1))
            masks = (
                None if lengths is None else lengths + past,
                None if reset is None else F.pad(reset, (past, 0)),
            )
            convolved = ops.convolve(joined, taps[None], *masks)[:, past:]
            y = torch.where(unstable, convolved.to(x.dtype), y)
        return y, (memory, ops.recent(joined, past, lengths, steps[:, -1]), steps[:, -1])

    def _branch(self, x: Tensor, state: State) -> Tensor:
        # The output is linear in the input: its echo of the past, plus the first tap's share.
        echo = self._chunk(x.new_zeros(x.shape[0], 1, self.d_model), state, None, None)[0]
        return echo + x * self._kernel(1, ops.working_dtype(x.dtype))[:, 0].to(x.dtype)

    def _definition(self) -> list[int]:
        constraint = _CONSTRAINTS.index(self.constraint)
        return [self.period, constraint, round(self.ceiling * 1e9), int(self.bidirectional)]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state_dict.get(prefix + "definition")
        if saved is not None and (found := saved.tolist()) != self._definition():
            period, constraint, ceiling, both = found
            raise SpirulaError(
                f"These weights belong to an RTF with trunc_len={period}, ceiling={ceiling / 1e9}, "
                f"constraint={_CONSTRAINTS[int(constraint)]!r} and bidirectional={bool(both)}. "
                f"In RTF({self.extra_repr()}, ceiling={self.ceiling}) they would be other filters."
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)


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
