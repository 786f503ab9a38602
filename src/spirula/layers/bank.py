"""A wide bank of fixed rational filters, pooled over time, under a linear head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_count
from spirula.layers.base import Layer
from spirula.layers.composite import Composite, Through
from spirula.layers.fixed import FixedFilter
from spirula.layers.mean import RunningMean
from spirula.layers.plain import call_linear
from spirula.ops.reference import bank
from spirula.ops.reference.bank import INTERVALS, KERNELS, STATISTICS, TAPS

CHANNEL_MULTIPLE = 32  # each direction fills whole vectors


class FilterBank(Composite):
    """Describes a sequence by how often, and how strongly, fixed patterns occur in it.

    Each channel is a stack of rational filters: a band-pass, a nonlinear curve, a low-pass, and
    seven all-pass delays. Eight kernels weigh the eight taps of that line. The features are how
    often triples of responses are on given sides of their thresholds, and by how much each
    response beats the other seven.

    The output at each step is the head's answer for the sequence so far or, if the bank is
    bidirectional, for the whole sequence.

    Args:
        channels: The number of channels, which is a multiple of 32.
        outputs: The number of outputs of the head.
        bidirectional: Whether half of the channels read the sequence in reverse. The features are
            then also pooled over each quarter of the sequence. Such a bank cannot stream.
    """

    in_channels: int
    out_channels: int

    def __init__(self, channels: int, outputs: int, *, bidirectional: bool = True) -> None:
        super().__init__()
        self.channels = self.in_channels = check_count("channels", channels)
        self.outputs = self.out_channels = check_count("outputs", outputs)
        if channels % CHANNEL_MULTIPLE:
            raise SpirulaError(
                f"A filter bank's width must be a multiple of {CHANNEL_MULTIPLE}, not {channels}."
            )
        self.bidirectional = bidirectional
        self.intervals, self.backward = (INTERVALS, channels // 2) if bidirectional else (0, 0)
        self.band_pass, self.low_pass, self.all_pass = (FixedFilter(channels, n) for n in (2, 1, 1))
        self.curve = _frozen(4, channels)
        self.kernels = _frozen(KERNELS, TAPS, channels)
        self.ramps = _frozen(KERNELS, 2, channels)
        self.head = nn.Linear((1 + self.intervals) * STATISTICS * channels, outputs)
        if bidirectional:
            return
        # A stream finds its first input as the running sum of the input times an impulse.
        self.difference, self.hold = FixedFilter(1, 1), FixedFilter(channels, 1)
        self.difference.b[:, 0], self.difference.b[:, 1] = 1, -1
        self.hold.b[:, 0], self.hold.a[:, 0] = 1, -1
        self.mean = RunningMean(STATISTICS * channels)

    @property
    def sections(self) -> list[FixedFilter]:
        """The three kinds of filter, in their order of use."""
        return [self.band_pass, self.low_pass, self.all_pass]

    def weights(self) -> ops.BankWeights:
        """Return all the weights below the head, as `ops.pooled_bank` takes them."""
        terms = (
            [F.pad(x, (0, 2 - part.order)) for x in (part.b, part.a)] for part in self.sections
        )
        sections = torch.stack([torch.cat(own, dim=1).T for own in terms])
        return ops.BankWeights(sections, self.curve, self.kernels, self.ramps)

    def features(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return the head's input for whole sequences (batch, time, channels), a row for each."""
        return ops.pooled_bank(x, self.weights(), lengths, self.intervals, self.backward).flatten(1)

    def label(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Return the head's output (batch, outputs) for whole sequences (batch, time, channels)."""
        features = self.features(x, lengths)
        weight, bias = (ops.cast(w, features.dtype) for w in (self.head.weight, self.head.bias))
        if not (features.is_cpu and len(features)):
            return ops.cast(F.linear(features, weight, bias), x.dtype)
        # One product would round so long a sum differently for each size of batch.
        return ops.cast(torch.stack([bias.addmv(weight, row) for row in features]), x.dtype)

    def check_streamable(self) -> None:
        if self.bidirectional:
            raise SpirulaError("A bidirectional filter bank reads the future, so it cannot stream.")

    def parts(self) -> list[Layer]:
        line: list[Layer] = [self.band_pass, self.low_pass, *[self.all_pass] * (TAPS - 1)]
        return line if self.bidirectional else [self.difference, self.hold, *line, self.mean]

    def flow(self, x: Tensor, through: Through) -> Tensor:
        first = through(self.hold, x * through(self.difference, 0 * x[..., :1] + 1))
        line = bank.taps(x, first, self.curve, lambda i, x: through(self.sections[i], x))
        values = torch.cat([*bank.statistics(line, self.kernels, self.ramps)], dim=-1)
        return call_linear(self.head, bank.feature(through(self.mean, values)))

    def _forward(self, x: Tensor, lengths: Tensor | None, reset: Tensor | None) -> Tensor:
        if not self.bidirectional:
            return super()._forward(x, lengths, reset)
        if reset is not None:
            raise SpirulaError("A bidirectional filter bank pools whole rows, and takes no reset.")
        return ops.clear_padding(self.label(x, lengths)[:, None].repeat(1, x.shape[1], 1), lengths)


def _frozen(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape), requires_grad=False)
