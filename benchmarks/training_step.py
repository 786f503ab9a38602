"""A whole training step of the classifier and the language model, against plain torch models.

The baselines have the same sizes and optimiser, with the authors' RTF layer or an S4D layer.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from common import print_machine, print_row, print_target, published, run_benchmark, side_by_side
from torch import Tensor, nn

from spirula import Classifier, LanguageModel

ORDER, BLOCKS, TOKENS = 64, 2, 16_384
Filters = Callable[[int, bool], nn.Module]


class S4D(nn.Module):
    """A diagonal state space of ORDER / 2 conjugate pairs (Gu et al., 2022)."""

    def __init__(self, width: int, bidirectional: bool) -> None:
        super().__init__()
        modes = ORDER // 2
        self.log_step = nn.Parameter(torch.empty(width, 1).uniform_(math.log(1e-3), math.log(0.1)))
        self.log_decay = nn.Parameter(torch.full((width, modes), math.log(0.5)))
        self.frequency = nn.Parameter(math.pi * torch.arange(modes).repeat(width, 1))
        self.weight = nn.Parameter(torch.randn(1 + bidirectional, width, modes, 2))
        self.skip = nn.Parameter(torch.randn(width))

    def forward(self, x: Tensor) -> Tensor:
        time, poles = x.shape[1], torch.complex(-self.log_decay.exp(), self.frequency)
        steps = poles * self.log_step.exp()
        gains = torch.view_as_complex(self.weight) * (steps.exp() - 1) / poles
        powers = (steps[..., None] * torch.arange(time)).exp()
        taps = 2 * torch.einsum("dcn,cnt->dct", gains, powers).real
        taps = taps[0] if len(taps) == 1 else torch.cat([taps[0], taps[1].flip(1)], dim=1)
        spectrum = torch.fft.rfft(x.mT, 2 * time) * torch.fft.rfft(taps, 2 * time)
        return torch.fft.irfft(spectrum)[..., :time].mT + x * self.skip


class PlainClassifier(nn.Module):
    def __init__(self, width: int, filters: Filters) -> None:
        super().__init__()
        self.embed, self.head = nn.Linear(1, width), nn.Linear(width, 10)
        self.norms = nn.ModuleList(nn.BatchNorm1d(width) for _ in range(BLOCKS + 1))
        self.blocks = nn.ModuleList(
            nn.Sequential(filters(width, True), nn.GELU(), nn.Linear(width, 2 * width), nn.GLU())
            for _ in range(BLOCKS)
        )

    def logits(self, x: Tensor) -> Tensor:
        x = self.embed(x)
        for norm, block in zip(self.norms, self.blocks, strict=False):
            x = x + block(norm(x.flatten(0, 1)).view_as(x))
        return self.head(self.norms[-1](x.flatten(0, 1)).view_as(x).mean(1))


class PlainHyena(nn.Module):
    def __init__(self, width: int, filters: Filters) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.short = nn.Conv1d(3 * width, 3 * width, 3, padding=2, groups=3 * width)
        self.filters, self.mix = filters(width, False), nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x0, x1, v = self.short(self.project(x).mT)[..., :-2].mT.chunk(3, dim=2)
        x = x + self.mix(x0 * self.filters(v * x1))
        return x + self.feed_forward(x)


class PlainLanguageModel(nn.Module):
    def __init__(self, width: int, filters: Filters) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        nn.init.normal_(self.embed.weight, std=0.02)
        blocks = (PlainHyena(width, filters) for _ in range(BLOCKS))
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))

    def forward(self, ids: Tensor) -> Tensor:
        return F.linear(self.blocks(self.embed(ids)), self.embed.weight)


def whole_step(model: nn.Module, x: Tensor, y: Tensor, half: bool = False) -> Callable[[], None]:
    optimizer, logits = (
        torch.optim.AdamW(model.parameters(), 1e-4, fused=True),
        getattr(model, "logits", model),
    )

    def call() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            output = logits(x)
        F.cross_entropy(output.float().flatten(0, -2), y.flatten()).backward()
        optimizer.step()

    return call


def draw_shapes(seed: int, count: int) -> list[tuple[int, int]]:
    """(width, length), each uniform in its logarithm."""
    draws = np.random.default_rng(seed).uniform(
        np.log([64, 1024]), np.log([512, TOKENS]), (count, 2)
    )
    return sorted((round(width), round(length)) for width, length in np.exp(draws))


def main(reference: Path, seed: int = 1, shapes: int = 6) -> None:
    """Args:
    reference: a folder whose published_code.py loads the authors' code.
    seed, shapes: which shapes are drawn, and how many. The kernels were tuned on none of them.
    """
    print_machine()
    authors, leads = published(reference).rtf, []
    print_row(
        ["model", "width", "length", "Spirula, ms", "reference RTF", "S4D", "in bfloat16, ms"], True
    )
    for kind in ("classifier", "language"):
        for width, length in draw_shapes(seed, shapes):
            batch, sizes = TOKENS // length, {"width": width, "blocks": BLOCKS, "state_size": ORDER}
            if kind == "classifier":
                make = partial(Classifier, 1, "0123456789", trunc_len=length, **sizes)
                plain, x, y = (
                    PlainClassifier,
                    torch.randn(batch, length, 1),
                    torch.randint(10, (batch,)),
                )
            else:
                make = partial(LanguageModel, context=length, **sizes)
                plain, (x, y) = PlainLanguageModel, torch.randint(256, (2, batch, length))

            def rtf(width: int, both: bool, length: int = length) -> nn.Module:
                return authors.RTF(width, ORDER, length, bidirectional=both)

            models = {"ours": make(), "rtf": plain(width, rtf), "s4d": plain(width, S4D)}
            calls = {name: whole_step(model, x, y) for name, model in models.items()}
            times = side_by_side({**calls, "half": whole_step(make(), x, y, half=True)}, 0.05)
            leads.append([times[name] / times["ours"] for name in ("rtf", "s4d")])
            ours, half = (f"{times[name] * 1e3:.0f}" for name in ("ours", "half"))
            print_row([kind, width, length, ours, *(f"{lead:.1f}x" for lead in leads[-1]), half])
    print()
    print_target("Least lead over the reference RTF", min(lead for lead, _ in leads), least=2)
    print_target("Least lead over S4D", min(lead for _, lead in leads), least=3)


if __name__ == "__main__":
    run_benchmark(lambda: tyro.cli(main))
