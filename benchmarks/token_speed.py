"""A token of the default language model, beside a Transformer of its size with a key-value cache.

Tokens are timed over the second half of the context, where both models were trained. The
Transformer is compiled in two ways: by `torch.compile`, which needs a C++ compiler, and by
`Stream`. Neither form spends time on its positions, which favours it.
"""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from common import print_machine, print_row, run_benchmark
from torch import Tensor, nn

from spirula import AttentionBlock, LanguageModel, Stream

WIDTH, BLOCKS, HEADS, CONTEXT = 128, 4, 4, 256


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.normalize, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.attention = AttentionBlock(WIDTH, WIDTH, WIDTH, heads=HEADS, window=CONTEXT)
        up, down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.LayerNorm(WIDTH), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mix(self.attention(self.normalize(x))[..., WIDTH:])
        return x + self.feed_forward(x)

    def step(self, x: Tensor, cache: Tensor, position: Tensor) -> Tensor:
        """x is (1, width), and `cache` is (2, heads, context, width / heads)."""
        qkv = self.attention.project(self.normalize(x)).view(3, HEADS, 1, -1)
        cache.index_copy_(2, position, qkv[1:])
        scores = (qkv[0] * cache[0]).sum(2) * (WIDTH // HEADS) ** -0.5
        weights = F.softmax(scores.where(torch.arange(CONTEXT) <= position, -torch.inf), 1)
        x = x + self.mix((weights[..., None] * cache[1]).sum(1).view(1, WIDTH))
        return x + self.feed_forward(x)


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    print_machine()
    embed, blocks = nn.Embedding(256, WIDTH), [Block() for _ in range(BLOCKS)]
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256, bias=False))
    transformer = nn.Sequential(embed, *blocks, head).eval()
    ids, positions = torch.randint(256, (CONTEXT, 1)), torch.arange(CONTEXT)[:, None]
    caches = [torch.zeros(2, HEADS, CONTEXT, WIDTH // HEADS) for _ in blocks]

    @torch.compile(options={"cpp_wrapper": True}, fullgraph=True, dynamic=False)
    def compiled(token: Tensor, position: Tensor) -> Tensor:
        x = embed(token)
        for block, cache in zip(blocks, caches, strict=True):
            x = block.step(x, cache, position)
        return head(x)

    hyena = LanguageModel(width=WIDTH, blocks=BLOCKS, context=CONTEXT).eval()
    ours, theirs = Stream(hyena), Stream(transformer, example=ids.T)
    steps: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "Hyena-RTF, by `Stream`": lambda token, _: ours.step(token),
        "Transformer, by `Stream`": lambda token, _: theirs.step(token),
        "Transformer, by `torch.compile`": compiled,
    }
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(8):
        ours.reset()
        theirs.reset()
        for name, step in steps.items():
            for token, position in zip(ids, positions, strict=True):
                start = time.perf_counter()
                logits = step(token, position)
                times[name] += [time.perf_counter() - start] * bool(position >= CONTEXT // 2)
            expected = (hyena if "Hyena" in name else transformer)(ids.T)[:, -1]
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=1e-3)
    print_row(["model", "µs a token", "over Hyena-RTF's"], header=True)
    medians = [statistics.median(taken) for taken in times.values()]
    for name, seconds in zip(steps, medians, strict=True):
        print_row([name, f"{seconds * 1e6:.0f}", f"{seconds / medians[0]:.1f}x"])


if __name__ == "__main__":
    run_benchmark(main)
