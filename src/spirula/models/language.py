"""Hyena-RTF: gated RTF filters in place of attention, with tied embeddings."""

from torch import Tensor, nn

from spirula import ops
from spirula.errors import check_count
from spirula.layers import RTF, Composite, Layer, Norm, Through
from spirula.layers.rtf import Constraint
from spirula.models.block import MOST_BLOCKS, FeedForward, HyenaBlock
from spirula.models.inputs import Tokens

_SPREAD = 0.02


class LanguageModel(Composite):
    """Hyena-RTF, a language model with gated RTF filters in the place of attention.

    It maps token ids of shape (batch, time) to the logits of each next token, of shape
    (batch, time, vocabulary). `spirula.tasks.fit_text` trains one.

    Args:
        vocabulary: The number of different tokens.
        width: The number of channels.
        blocks: The number of pairs of a `HyenaBlock` and a `FeedForward` block.
        state_size: The order of the filters.
        context: The length that it trains on, and its filters' `trunc_len`. Inputs may be longer.
        dropout: The dropout probability in each block.
        constraint: How the filters are kept stable, as in `RTF`.
        tokenizer: What the ids stand for: "bytes", "ids" of your own, or a tokenizer.json's text.

    Example:
        >>> import torch
        >>> from spirula import LanguageModel
        >>> LanguageModel(width=16, blocks=1)(torch.tensor([list(b"to be")])).shape
        torch.Size([1, 5, 256])
    """

    out_channels: int

    def __init__(
        self,
        vocabulary: int = 256,
        *,
        width: int = 128,
        blocks: int = 4,
        state_size: int = 16,
        context: int = 256,
        dropout: float = 0.0,
        constraint: Constraint = "stable",
        tokenizer: str = "bytes",
    ) -> None:
        super().__init__()
        self.vocabulary = self.out_channels = check_count("vocabulary", vocabulary, 2)
        self.in_channels, self.tokenizer = None, tokenizer
        self.width, self.blocks = (
            check_count("width", width),
            check_count("blocks", blocks, most=MOST_BLOCKS),
        )
        self.state_size, self.context = state_size, context
        self.dropout, self.constraint = dropout, constraint
        self.embed, self.stack = Tokens(vocabulary, width), nn.ModuleList()
        for _ in range(blocks):
            rtf = RTF(width, state_size, context, constraint=constraint)
            self.stack += [HyenaBlock(rtf, dropout=dropout), FeedForward(width, dropout=dropout)]
        self.last_norm = Norm(width)
        nn.init.normal_(self.embed.weight, std=_SPREAD)
        for block in self.stack:
            assert isinstance(block, HyenaBlock | FeedForward)
            nn.init.normal_(block.mix.weight, std=_SPREAD * (2 * blocks) ** -0.5)
            nn.init.zeros_(block.mix.bias)

    def parts(self) -> list[Layer]:
        return [*(block for block in self.stack if isinstance(block, Layer)), self.last_norm]

    def flow(self, x: Tensor, through: Through) -> Tensor:
        x = self.embed(x)
        for block in self.stack:
            x = through(block, x) if isinstance(block, Layer) else block(x)
        return ops.linear(through(self.last_norm, x), self.embed.weight)
