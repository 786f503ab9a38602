"""Classifiers of sequences: the RTF paper's stack of blocks, and a wide bank of fixed filters."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_count
from spirula.layers import RTF, Composite, Layer, Norm, RunningMean, Through, call_linear, is_plain
from spirula.layers.bank import FilterBank
from spirula.layers.base import check_input, checked_lengths
from spirula.layers.norm import NormKind
from spirula.layers.rtf import Constraint, Init
from spirula.models.block import MOST_BLOCKS, Block
from spirula.models.inputs import Scaling, Tokens


class Classifier(Composite):
    """The RTF paper's classifier: residual blocks, a mean over time, and a linear head.

    `logits` labels whole sequences. Called as a layer, on (batch, time, frame * inputs), a causal
    model gives the logits of the sequence so far, of shape (batch, time, labels).

    Args:
        inputs: The number of channels or, with `tokens`, of token ids.
        labels: The names of the classes.
        tokens: Whether the input is token ids, of shape (batch, time).
        frame: The number of samples that the model reads side by side, as one step.
        width: The number of channels in each block.
        blocks: The number of residual blocks.
        state_size: The order of each filter.
        trunc_len: The period at which each impulse response is folded, as in `RTF`.
        num_a: The number of distinct denominators in a layer. By default each channel has its own.
        bidirectional: Whether the filters also read the future. Without it the model streams.
        norm: The blocks' normalisation, "batch" or "layer".
        prenorm: Whether that comes before the filters. Otherwise it follows the residual sum.
        dropout: The dropout probability.
        init: How the filters start, as in `RTF`.
        constraint: How the filters are kept stable, as in `RTF`.
        pairs: Whether the model labels two sequences together, which are neighbouring rows.
        sample_rate: The rate in hertz of the audio that the model was fitted on, if any.
        preset: The name of the benchmark that it was fitted on, if any.

    Example:
        >>> import torch
        >>> from spirula import Classifier
        >>> model = Classifier(3, ["walk", "run"], width=8, blocks=1).eval()
        >>> model.logits(torch.randn(5, 100, 3)).shape
        torch.Size([5, 2])
    """

    out_channels: int

    def __init__(
        self,
        inputs: int,
        labels: Sequence[str],
        *,
        tokens: bool = False,
        frame: int = 1,
        width: int = 64,
        blocks: int = 4,
        state_size: int = 16,
        trunc_len: int = 1024,
        num_a: int | None = None,
        bidirectional: bool = True,
        norm: NormKind = "batch",
        prenorm: bool = True,
        dropout: float = 0.0,
        init: Init = "zeros",
        constraint: Constraint = "stable",
        pairs: bool = False,
        sample_rate: int | None = None,
        preset: str | None = None,
    ) -> None:
        super().__init__()
        self._set_ends(inputs, labels, tokens, frame)
        self.width, self.blocks = (
            check_count("width", width),
            check_count("blocks", blocks, most=MOST_BLOCKS),
        )
        self.state_size, self.trunc_len, self.num_a = state_size, trunc_len, num_a
        self.bidirectional, self.init, self.constraint = bidirectional, init, constraint
        self.norm, self.prenorm, self.dropout, self.pairs = norm, prenorm, dropout, pairs
        self.sample_rate, self.preset = sample_rate, preset
        has_bias = not (prenorm and norm == "batch")  # those would take it away again
        self.embed = Tokens(inputs, width) if tokens else nn.Linear(inputs * frame, width, has_bias)
        self.stack = nn.ModuleList(self._make_block() for _ in range(blocks))
        self.last_norm = Norm(width, norm) if prenorm else None
        self.compare = nn.Sequential(nn.Linear(4 * width, width), nn.GELU()) if pairs else None
        self.head, self.pool = nn.Linear(width, self.out_channels), RunningMean(self.out_channels)

    def _set_ends(self, inputs: int, labels: Sequence[str], tokens: bool, frame: int) -> None:
        self.inputs, self.labels, self.tokens = check_count("inputs", inputs), list(labels), tokens
        self.frame = check_count("frame", frame)
        if tokens and frame > 1:
            raise SpirulaError("Tokens are read one at a time, so frame must be 1.")
        self.in_channels = None if tokens else inputs * frame
        self.out_channels = check_count("The number of labels", len(self.labels), 2)
        self.scaling = None if tokens else Scaling(inputs * frame)

    def _make_block(self) -> Block:
        rtf = RTF(
            *(self.width, self.state_size, self.trunc_len),
            num_a=self.num_a,
            bidirectional=self.bidirectional,
            init=self.init,
            constraint=self.constraint,
        )
        return Block(rtf, norm=self.norm, prenorm=self.prenorm, dropout=self.dropout)

    def logits(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Label whole sequences. The softmax of the result gives each label's probability.

        Args:
            x: Samples of shape (batch, time, inputs), or token ids of shape (batch, time).
            lengths: The number of real steps in each row, of shape (batch,), if they differ.

        Returns:
            Logits of shape (batch, labels), in the order of `labels`.
        """
        x, lengths = self._steps(x, lengths)

        def through(part: Layer, x: Tensor) -> Tensor:
            if isinstance(part, Block) and is_plain(part, Block):
                y = Block.run_fused([part], x, lengths)
                # Padding stays finite, so it need not be cleared.
                return part.flow(x, through) if y is None else y
            return part(x) if lengths is None else part(x, lengths)  # type: ignore[no-any-return]

        features = Block.run_fused([self.embed, *self.stack], x, lengths)
        features = self._features(x, through) if features is None else features
        features = through(self.last_norm, features) if self.last_norm else features
        count = max(1, x.shape[1]) if lengths is None else lengths[:, None].clamp(min=1)
        pooled = features.sum(1) / count  # the last norm has cleared the padding
        if self.compare is not None:
            if len(x) % 2:
                raise SpirulaError(f"This model reads rows in pairs, and got {len(x)}.")
            a, b = pooled[0::2], pooled[1::2]
            pooled = self.compare(torch.cat([a, b, a - b, a * b], dim=1))
        return call_linear(self.head, pooled)

    def parts(self) -> list[Layer]:
        used = *self.stack, self.last_norm, self.pool
        return [part for part in used if isinstance(part, Layer)]

    def check_streamable(self) -> None:
        if self.bidirectional:
            raise SpirulaError(
                "A bidirectional classifier reads the future, so it cannot stream. "
                "Fit it with --causal (bidirectional=False)."
            )
        self._check_single()
        super().check_streamable()

    def flow(self, x: Tensor, through: Through) -> Tensor:
        self._check_single()
        features = self._features(self._scaled(x), through)
        features = through(self.last_norm, features) if self.last_norm else features
        y = through(self.pool, call_linear(self.head, features))
        return y if self.tokens else ops.cast(y, x.dtype)

    def _steps(self, x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Whole sequences as the model reads them: checked, in frames, and scaled."""
        check_input(x, ("batch", "time"), None if self.tokens else self.inputs)
        lengths = checked_lengths(lengths, x)
        if self.frame > 1:
            x, lengths = _in_frames(x, lengths, self.frame)
        return self._scaled(ops.clear_padding(x, lengths)), lengths

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.scaling is None else self.scaling(x).to(self._dtype())

    def _dtype(self) -> torch.dtype:
        return next(self.embed.parameters()).dtype

    def _features(self, x: Tensor, through: Through) -> Tensor:
        x = ops.cast(
            self.embed(x), self._dtype()
        )  # under autocast too, the sum keeps its precision
        for block in self.stack:
            x = through(block, x) if isinstance(block, Layer) else block(x)
        return x

    def _check_single(self) -> None:
        if self.pairs:
            raise SpirulaError("A classifier of pairs has no running answer. Call logits().")


class BankClassifier(Classifier):
    """A `Classifier` whose filters are a wide, fixed `FilterBank` in the place of trained blocks.

    Only its linear head is fitted, in closed form, so it learns from few examples in seconds. A
    new one has no filters yet: `spirula.tasks.fit_classifier` draws them to suit the data.

    Args:
        inputs: The number of channels.
        labels: The names of the classes.
        frame: The number of samples that the model reads side by side, as one step.
        width: The number of channels in the bank, which is a multiple of 32.
        bidirectional: Whether half of the bank reads the sequence in reverse. Without it the model
            streams.
        sample_rate: The rate in hertz of the audio that the model was fitted on, if any.

    Example:
        >>> import numpy as np
        >>> from spirula.tasks import fit_classifier
        >>> tones = np.sin(np.arange(50) * np.array([[0.2], [1.0]] * 5) + np.arange(10)[:, None])
        >>> type(fit_classifier(tones, ["slow", "fast"] * 5, quiet=True)).__name__
        'BankClassifier'
    """

    embed: nn.Linear

    def __init__(
        self,
        inputs: int,
        labels: Sequence[str],
        *,
        frame: int = 1,
        width: int = 128,
        bidirectional: bool = True,
        sample_rate: int | None = None,
    ) -> None:
        Composite.__init__(self)  # it has none of the blocks
        self._set_ends(inputs, labels, False, frame)
        self.width, self.bidirectional, self.sample_rate = width, bidirectional, sample_rate
        self.pairs, self.preset = False, None
        self.embed = nn.Linear(inputs * frame, check_count("width", width)).requires_grad_(False)
        self.bank = FilterBank(width, self.out_channels, bidirectional=bidirectional)

    def features(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Describe whole sequences by the features that the head reads.

        Args:
            x: Samples of shape (batch, time, inputs).
            lengths: The number of real steps in each row, of shape (batch,), if they differ.

        Returns:
            Features of shape (batch, 120 * width), or (batch, 24 * width) for a causal model.
        """
        x, lengths = self._steps(x, lengths)
        return self.bank.features(self.embed(x), lengths)

    def logits(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        x, lengths = self._steps(x, lengths)
        return self.bank.label(self.embed(x), lengths)

    def parts(self) -> list[Layer]:
        return [self.bank]

    def flow(self, x: Tensor, through: Through) -> Tensor:
        return ops.cast(through(self.bank, self.embed(self._scaled(x))), x.dtype)


def _in_frames(x: Tensor, lengths: Tensor | None, frame: int) -> tuple[Tensor, Tensor | None]:
    """The last sample is held to fill the last frame."""
    (batch, time, channels), steps = x.shape, -(-x.shape[1] // frame)
    if lengths is not None or time % frame:
        ends = x.new_full((batch,), time, dtype=torch.int64) if lengths is None else lengths
        places = (
            torch.arange(steps * frame, device=x.device).minimum(ends[:, None] - 1).clamp(min=0)
        )
        x = x.gather(1, places[..., None].expand(-1, -1, channels))
    return x.reshape(batch, steps, frame * channels), None if lengths is None else -(
        -lengths // frame
    )
