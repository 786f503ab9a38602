"""Hyena-RTF against a Transformer of its size on Tiny Shakespeare, given equal time.

Both get the same batches, optimiser and schedule, and share Spirula's kernels for norms, products
and feed-forward blocks. The Transformer has rotary positions and torch's fused attention.
"""

import json
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

from spirula import ops
from spirula.layers import Norm
from spirula.models import FeedForward
from spirula.tasks import FitText, fit_text
from spirula.tasks.text.fit import TextTask, read_text
from spirula.training.runner import fitting, seeded, train

HEADS = 4


class Attention(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.normalize, self.dropout = Norm(width), dropout
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        qkv = ops.linear(self.normalize(x), self.project.weight, self.project.bias)
        q, k, v = qkv.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = (
            torch.view_as_real(torch.view_as_complex(part) * turns).flatten(3).to(v.dtype)
            for part in (q.float().unflatten(3, (-1, 2)), k.float().unflatten(3, (-1, 2)))
        )
        read = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        kept = ops.dropout_mask(x, self.dropout) if self.training and self.dropout else None
        return ops.mix(x, read.flatten(2), self.mix.weight, self.mix.bias, None, kept, gelu=False)


class Transformer(nn.Module):
    def __init__(self, width: int, blocks: int, context: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.width, self.context, self.vocabulary = width, context, 256
        self.embed, self.last_norm = nn.Embedding(256, width), Norm(width)
        self.attention = nn.ModuleList(Attention(width, dropout) for _ in range(blocks))
        self.feed_forward = nn.ModuleList(
            FeedForward(width, dropout=dropout) for _ in range(blocks)
        )
        nn.init.normal_(self.embed.weight, std=0.02)
        for block in (*self.attention, *self.feed_forward):
            nn.init.normal_(block.mix.weight, std=0.02 * (2 * blocks) ** -0.5)
            nn.init.zeros_(block.mix.bias)
        angles = torch.arange(context)[:, None] * 1e4 ** -torch.linspace(0, 1, width // HEADS // 2)
        self.turns = nn.Buffer(torch.polar(torch.ones_like(angles), angles), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        x, turns = self.embed(ids), self.turns[: ids.shape[1]]
        for attention, feed_forward in zip(self.attention, self.feed_forward, strict=True):
            x = feed_forward(attention(x, turns))
        return ops.linear(self.last_norm(x), self.embed.weight)


@dataclass
class Options(FitText):
    transformer: bool = False
    """Train the baseline in place of Hyena-RTF."""


def main(options: Options) -> None:
    options = options.with_preset()
    with seeded(options.seed):
        baseline = Transformer(options.width, options.blocks, options.context, options.dropout)
    if options.transformer:
        with fitting(options):
            task = TextTask(baseline, *read_text(options)[:2], options)
            train(task, options)
    model = baseline if options.transformer else fit_text(options)
    history = list(map(json.loads, (options.out / "metrics.jsonl").read_text().splitlines()))
    figures = {
        "validation_loss": min(row["validation_loss"] for row in history),
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "steps": history[-1]["step"],
        "seconds": history[-1]["seconds"],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(tyro.cli(Options))
