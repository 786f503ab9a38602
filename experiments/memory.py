"""The RTF paper's synthetic memory tasks, Copying and Delay, with its models and batch sizes."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from tyro.conf import Positional

from spirula import RTF, Sequential, Stream
from spirula.layers import Norm
from spirula.layers.base import device_of
from spirula.layers.rtf import Constraint
from spirula.models import Block
from spirula.training import processes
from spirula.training.optimizers import make_optimizer, rise_and_fall
from spirula.training.options import Training
from spirula.training.runner import Metric, Step, fitting, seeded, train

VALIDATION, TEST = 2**40, 2**40 + 1  # seeds that no training step has


@dataclass
class Options(Training):
    task: Positional[Literal["copying", "delay"]]
    state_size: int = 1024
    constraint: Constraint = "stable"
    learning_rate: float | None = None
    filter_learning_rate: float | None = None


class Copying:
    """Read 1,024 tokens, then write them out again during 1,024 markers."""

    default_steps, batch_size, rates = 400, 8, (1e-2, 3e-3)
    metric = Metric("cross_entropy", better="lower")

    def make_model(self, order: int, constraint: Constraint) -> nn.Module:
        filters = (RTF(64, order, 2048, num_a=1, constraint=constraint) for _ in range(4))
        blocks = (Block(rtf, norm="layer") for rtf in filters)
        return Sequential(nn.Embedding(64, 64), *blocks, Norm(64), nn.Linear(64, 64))

    def draw(self, random: np.random.Generator, count: int) -> tuple[Tensor, Tensor]:
        tokens = torch.from_numpy(random.integers(1, 63, (count, 1024)))
        return F.pad(tokens, (0, 1024), value=63), tokens

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        logits = output[:, 1024:].flatten(0, 1)
        return processes.mean(F.cross_entropy(logits, target.flatten(), reduction="none"))

    def figures(self, output: Tensor, target: Tensor) -> dict[str, float]:
        accuracy = (output[:, 1024:].argmax(2) == target).double().mean().item()
        return {"cross_entropy": self.loss(output, target).item(), "accuracy": accuracy}


class Delay:
    """Give back band-limited noise 1,000 steps late."""

    default_steps, batch_size, rates = 5120, 64, (3e-3, 1e-3)
    metric = Metric("rmse", better="lower")

    def make_model(self, order: int, constraint: Constraint) -> nn.Module:
        rtf = RTF(4, order, 4000, num_a=1, constraint=constraint)
        return Sequential(nn.Linear(1, 4), rtf, nn.Linear(4, 1))

    def draw(self, random: np.random.Generator, count: int) -> tuple[Tensor, Tensor]:
        bins = torch.from_numpy(random.standard_normal((count, 1000, 2), np.float32))
        x = torch.fft.irfft(F.pad(torch.view_as_complex(bins), (1, 1000)), 4000)
        x = x * 0.5 / x.square().mean(1, keepdim=True).sqrt()
        x = x - x[:, :1]
        return x[..., None], F.pad(x, (1000, -1000))[..., None]

    def loss(self, output: Tensor, target: Tensor) -> Tensor:
        return processes.mean((output - target).square()).sqrt()

    def figures(self, output: Tensor, target: Tensor) -> dict[str, float]:
        return {"rmse": self.loss(output, target).item()}


class Task:
    validations, fingerprint = 10, "generated"

    def __init__(self, problem: Copying | Delay, options: Options) -> None:
        self.problem, self.options, self.default_steps = problem, options, problem.default_steps
        self.metric = problem.metric
        self.model = problem.make_model(options.state_size, options.constraint)

    def optimizer(self) -> torch.optim.Optimizer:
        rate = self.options.learning_rate or self.problem.rates[0]
        filter_rate = self.options.filter_learning_rate or self.problem.rates[1]
        return make_optimizer(self.model, "adamw", rate, filter_rate=filter_rate)

    def schedule(self, done: float) -> float:
        return rise_and_fall(done, power=2)

    def draw(self, random: np.random.Generator, count: int) -> list[Tensor]:
        return [part.to(device_of(self.model)) for part in self.problem.draw(random, count)]

    def losses(self, step: Step) -> Iterator[Tensor]:
        x, y = map(processes.own_batch, self.draw(step.random, self.problem.batch_size))
        yield self.problem.loss(self.model(x), y)

    def validate(self) -> dict[str, float]:
        x, y = self.draw(np.random.default_rng(VALIDATION), 2 * self.problem.batch_size)
        return self.problem.figures(self.model(x), y)


@torch.no_grad()
def test(problem: Copying | Delay, model: nn.Module) -> dict[str, float]:
    x, y = problem.draw(np.random.default_rng(TEST), 16 * problem.batch_size)
    output = torch.cat([model(part) for part in x.split(problem.batch_size)])
    gap = (Stream(model, 2).chunk(x[:2]) - output[:2]).norm() / output[:2].norm()
    unstable = sum(int(m.unstable_channels().sum()) for m in model.modules() if isinstance(m, RTF))
    return {**problem.figures(output, y), "stream_gap": gap.item(), "unstable_filters": unstable}


def main(options: Options) -> None:
    problem, start = Copying() if options.task == "copying" else Delay(), time.monotonic()
    with fitting(options):
        with seeded(options.seed):
            task = Task(problem, options)
        model = train(task, options)
    seconds = round(time.monotonic() - start)
    print(json.dumps({**test(problem, model), "seconds": seconds}))


if __name__ == "__main__":
    main(tyro.cli(Options))
