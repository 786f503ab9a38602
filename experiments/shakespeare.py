"""Hyena-RTF against a Transformer of its size on Tiny Shakespeare, given equal time.

Both get the same batches, optimiser and schedule, and share Spirula's kernels for norms, products
and feed-forward blocks. The Transformer has rotary positions and torch's fused attention.
"""

import json
import statistics
import time
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

from spirula import LanguageModel, Stream, ops
from spirula.layers import Norm
from spirula.models import FeedForward
from spirula.tasks import FitText, fit_text
from spirula.tasks.text.fit import TextTask, read_text
from spirula.training.runner import fitting, seeded, train

HEADS, LONGEST = 4, 8192


class Attention(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.normalize, self.dropout = Norm(width), dropout
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.cache: Tensor | None = None

    def forward(self, x: Tensor, turns: Tensor, start: int) -> Tensor:
        qkv = ops.linear(self.normalize(x), self.project.weight, self.project.bias)
        q, k, v = qkv.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        q, k = (
            torch.view_as_real(torch.view_as_complex(part.unflatten(3, (-1, 2))) * turns).flatten(3)
            for part in (q, k)
        )
        if self.cache is not None:
            end = start + x.shape[1]
            self.cache[0, :, :, start:end], self.cache[1, :, :, start:end] = k, v
            k, v = self.cache[:, :, :, :end]
        read = F.scaled_dot_product_attention(q, k, v, is_causal=not start).transpose(1, 2)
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
        angles = torch.arange(LONGEST)[:, None] * 1e4 ** -torch.linspace(0, 1, width // HEADS // 2)
        self.turns = torch.polar(torch.ones_like(angles), angles)

    def forward(self, ids: Tensor, start: int = 0) -> Tensor:
        x, turns = self.embed(ids), self.turns[start : start + ids.shape[1]]
        for attention, feed_forward in zip(self.attention, self.feed_forward, strict=True):
            x = feed_forward(attention(x, turns, start))
        return ops.linear(self.last_norm(x), self.embed.weight)

    def step(self, token: Tensor, position: int) -> Tensor:
        """One token in bare torch calls, which at this size beat the training kernels."""

        def normed(block: nn.Module, x: Tensor) -> Tensor:
            x = F.layer_norm(x, x.shape, block.normalize.weight, block.normalize.bias)
            return torch.addmv(block.project.bias, block.project.weight, x)

        x, turn = self.embed.weight[token], self.turns[position]
        for attention, feed_forward in zip(self.attention, self.feed_forward, strict=True):
            qkv, cache = normed(attention, x).view(3, 1, HEADS, 1, -1), attention.cache
            torch.view_as_complex(qkv[:2].unflatten(4, (-1, 2))).mul_(turn)
            cache[:, :, :, position : position + 1] = qkv[1:]
            read = F.scaled_dot_product_attention(qkv[0], *cache[:, :, :, : position + 1])
            x = x + torch.addmv(attention.mix.bias, attention.mix.weight, read.flatten())
            hidden = F.gelu(normed(feed_forward, x))
            x = x + torch.addmv(feed_forward.mix.bias, feed_forward.mix.weight, hidden)
        norm = self.last_norm
        return self.embed.weight @ F.layer_norm(x, x.shape, norm.weight, norm.bias)


@torch.inference_mode()
def token_seconds(ours: LanguageModel, theirs: Transformer, position: int = 4096) -> list[float]:
    """The median time of a token after `position` others. The two take turns."""
    ids, stream = torch.randint(256, (1, position + 300)), Stream(ours)
    expected = theirs(ids)[0, -1]
    for attention in theirs.attention:
        attention.cache = torch.zeros(2, 1, HEADS, LONGEST, theirs.width // HEADS)
    stream.chunk(ids[:, :position])
    theirs(ids[:, :position])
    calls = (lambda t: stream.step(ids[:, t])), (lambda t: theirs.step(ids[0, t], t))
    times: list[list[float]] = [[], []]
    for first in range(position, ids.shape[1], 100):
        for call, taken in zip(calls, times, strict=True):
            for t in range(first, first + 100):
                start = time.perf_counter()
                logits = call(t)
                taken.append(time.perf_counter() - start)
    assert torch.allclose(logits, expected, atol=1e-3), "the cache must give the same logits"
    return [statistics.median(taken) for taken in times]


@dataclass
class Options(FitText):
    transformer: bool = False
    """Train the baseline in place of Hyena-RTF."""
    speed: bool = False
    """Only time a token at position 4,096."""


def main(options: Options) -> None:
    options = options.with_preset()
    with seeded(options.seed):
        baseline = Transformer(options.width, options.blocks, options.context, options.dropout)
    if options.speed:
        ours, theirs = token_seconds(LanguageModel(), baseline.eval())
        print(json.dumps({"microseconds": [ours * 1e6, theirs * 1e6], "ratio": theirs / ours}))
        return
    if options.transformer:
        with fitting(options):
            task = TextTask(baseline, *read_text(options)[:2], options)
            train(task, options, keep=lambda *_: None)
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
