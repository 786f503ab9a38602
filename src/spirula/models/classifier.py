"""The RTF paper's classifier: residual blocks, a mean over time, and a linear head."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from spirula import ops
from spirula.errors import SpirulaError, check_count
from spirula.layers import RTF, Composite, Layer, Norm, RunningMean, Through, call_linear, is_plain
from spirula.layers.base import check_input, checked_lengths
from spirula.layers.norm import NormKind
from spirula.layers.rtf import Constraint, Init
from spirula.models.block import MOST_BLOCKS, Block
from spirula.models.inputs import Scaling, Tokens


class Classifier(Composite):
    """`logits` labels whole sequences. As a layer, it gives the logits of the sequence so far.

    Args:
        inputs: channels or, with `tokens`, how many token ids there are.
        labels: the classes' names.
        frame: samples that make one step. As a layer, the model reads them side by side.
        bidirectional: without it the model is causal, and streams.
        pairs: the model labels two sequences together, which are neighbouring rows.
        sample_rate, preset: what the model was fitted on, so that other data is read alike.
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
        self.inputs, self.labels, self.tokens = check_count("inputs", inputs), list(labels), tokens
        self.frame = check_count("frame", frame)
        if tokens and frame > 1:
            raise SpirulaError("Tokens are read one at a time, so frame must be 1.")
        self.in_channels = None if tokens else inputs * frame
        self.out_channels = check_count("The number of labels", len(self.labels), 2)
        self.width, self.blocks = (
            check_count("width", width),
            check_count("blocks", blocks, most=MOST_BLOCKS),
        )
        self.state_size, self.trunc_len, self.num_a = state_size, trunc_len, num_a
        self.bidirectional, self.init, self.constraint = bidirectional, init, constraint
        self.norm, self.prenorm, self.dropout, self.pairs = norm, prenorm, dropout, pairs
        self.sample_rate, self.preset = sample_rate, preset
        self.scaling = None if tokens else Scaling(inputs * frame)
        has_bias = not (prenorm and norm == "batch")  # those would take it away again
        self.embed = Tokens(inputs, width) if tokens else nn.Linear(inputs * frame, width, has_bias)
        self.stack = nn.ModuleList(self._make_block() for _ in range(blocks))
        self.last_norm = Norm(width, norm) if prenorm else None
        self.compare = nn.Sequential(nn.Linear(4 * width, width), nn.GELU()) if pairs else None
        self.head, self.pool = nn.Linear(width, self.out_channels), RunningMean(self.out_channels)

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
        """(batch, labels), for whole sequences (batch, time, channels) or ids (batch, time)."""
        check_input(x, ("batch", "time"), None if self.tokens else self.inputs)
        lengths = checked_lengths(lengths, x)
        if self.frame > 1:
            x, lengths = _in_frames(x, lengths, self.frame)

        def through(part: Layer, x: Tensor) -> Tensor:
            if isinstance(part, Block) and is_plain(part, Block):
                y = Block.run_fused([part], x, lengths)
                # Padding stays finite, so it need not be cleared.
                return part.flow(x, through) if y is None else y
            return part(x) if lengths is None else part(x, lengths)  # type: ignore[no-any-return]

        x = self._scaled(ops.clear_padding(x, lengths))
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

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.scaling is None else self.scaling(x).to(self._dtype())

    def _dtype(self) -> torch.dtype:
        return next(self.head.parameters()).dtype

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
