"""The training loop: schedule, validation, the best weights, checkpoints and progress."""

import dataclasses
import itertools
import json
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.files import claim_folder, remove_unfinished
from spirula.models.folder import load, save, snapshot
from spirula.training import processes
from spirula.training.checkpoint import (
    CHECKPOINT,
    Progress,
    has_checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from spirula.training.devices import choose_device
from spirula.training.options import Training
from spirula.training.report import Report, check_trackers

# Torch has one random generator and one pool of threads, so fits in several threads take turns.
_TURN = threading.RLock()


class Step(NamedTuple):
    number: int
    done: float  # the fraction of the run that is done before this step
    random: np.random.Generator  # the same in every process, and in a resumed run


class Metric(NamedTuple):
    """The metric of `Task.validate` that selects the best weights."""

    name: str
    better: Literal["lower", "higher"]

    def cost(self, figures: dict[str, float]) -> float:
        """The metric, signed so that lower is better. Without any metrics, all weights tie."""
        return {"lower": 1, "higher": -1}[self.better] * figures[self.name] if figures else 0.0


class Task(Protocol):
    metric: Metric
    default_steps: int
    validations: int  # how many there are in a run; each also writes a checkpoint
    fingerprint: str  # a checksum of the data

    @property
    def model(self) -> nn.Module: ...

    def optimizer(self) -> torch.optim.Optimizer: ...

    def schedule(self, done: float) -> float:
        """The fraction of the peak learning rate to use when this much of the run is done."""

    def losses(self, step: Step) -> Iterator[Tensor]:
        """Yield losses, averaged by `processes.mean`. The weights are updated after each."""

    def validate(self) -> dict[str, float]:
        """Compute `metric` and any others on held-out data. With none, the last weights stay."""


@contextmanager
def fitting(options: Training) -> Iterator[None]:
    """The whole of a fit goes in this block, which first checks the options and claims the folder.

    So a fit that cannot start fails before any data is read.
    """
    options.check()
    check_trackers(options.track)
    processes.join(choose_device(options.device))
    with ExitStack() as stack:
        refusal = None
        if options.out and processes.index() == 0:
            remedy = "pass --resume" if (options.out / CHECKPOINT).exists() else "remove it"
            try:
                stack.enter_context(claim_folder(options.out, None if options.resume else remedy))
            except SpirulaError as error:
                refusal = error
        if refusal := processes.agree(refusal):
            raise refusal
        with _TURN, torch.inference_mode(False), torch.enable_grad():
            yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for a block, and give the caller its random state back."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with _TURN, torch.random.fork_rng(devices=gpus):
        (torch.manual_seed if gpus else torch.default_generator.manual_seed)(seed)
        yield


def train(task: Task, options: Training) -> nn.Module:
    """Train `task.model`, and return a copy with the best weights, on the CPU in evaluation mode.

    With `options.out`, that copy is saved there, beside the metrics and a checkpoint. Without it,
    nothing is written. Call it within `fitting`.
    """
    run = _Run(task, options)
    try:
        with Report(options, run.progress.recipe) as report, seeded(options.seed):
            run.finish(report)
    except Exception:
        if options.out and not run.progress.history:  # leave the folder free for a new try
            (options.out / CHECKPOINT).unlink(missing_ok=True)
        raise
    processes.agree(None)  # the others wait for the first process to finish saving
    return load(options.out, external=run.external) if options.out else run.best


class _Run:
    """A task on its device, at the start or where its checkpoint left it."""

    def __init__(self, task: Task, options: Training) -> None:
        self.task, self.options = task, options
        self.device = choose_device(options.device)
        self.model = task.model.to(self.device).train()
        self.best = self.model  # without a folder, a copy of it replaces this at each improvement
        self.external = getattr(self.model, "embedding", self.model)  # code that is not saved
        self.weights, self.optimizer = list(self.model.parameters()), task.optimizer()
        self.rates = [group["lr"] for group in self.optimizer.param_groups]
        self.progress = Progress(_recipe(task, options))
        if options.out and options.resume and has_checkpoint(options.out):
            defaults = {field.name: field.default for field in dataclasses.fields(options)}
            self.progress = read_checkpoint(
                options.out, self.model, self.optimizer, self.progress.recipe, _as_json(defaults)
            )
        self.shared = processes.sharing_gradients(self.model)
        if options.out and processes.index() == 0:
            remove_unfinished(options.out)
            write_checkpoint(options.out, self.model, self.optimizer, self.progress)

    def fraction(self) -> float:
        """The fraction of the run that is done."""
        if self.options.minutes is None:
            return self.progress.step / (self.options.steps or self.task.default_steps)
        return self.progress.seconds / (60 * self.options.minutes)

    def finish(self, report: Report) -> None:
        task, progress, losses = self.task, self.progress, list[Tensor]()
        randomness, clock = _randomness(self.options.seed, progress.step), time.monotonic()
        # Seeding every kind of device takes time, so a run on the CPU seeds only that.
        is_cpu = self.device.type == "cpu"
        seed_torch = torch.default_generator.manual_seed if is_cpu else torch.manual_seed
        while (done := self.fraction()) < 1:
            share = task.schedule(done)
            for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
                group["lr"] = rate * share
            random, torch_seed = next(randomness)
            seed_torch(torch_seed)
            losses += map(self.update, self.shared(task.losses(Step(progress.step, done, random))))
            if progress.step:  # the first step may compile kernels
                progress.seconds += time.monotonic() - clock
            if self.options.minutes:  # all processes must stop at the same step
                progress.seconds = processes.agree(progress.seconds)
            progress.step, clock = progress.step + 1, time.monotonic()
            if int(self.fraction() * task.validations) > int(done * task.validations):
                self.validate(torch.stack(losses).mean().item(), report)
                losses.clear()
            report.advance(self.fraction())

    def update(self, loss: Tensor) -> Tensor:
        if loss.is_cpu:  # elsewhere this would stall the host, so it waits for the validation
            self.check_finite(loss.item())
        for weight in self.weights:
            weight.grad = None
        loss.backward()
        try:
            self.optimizer.step()
        except RuntimeError:  # SOAP cannot decompose a gradient that is not finite
            self.check_finite(sum(w.grad.sum().item() for w in self.weights if w.grad is not None))
            raise
        return loss.detach()

    @torch.no_grad()
    def validate(self, loss: float, report: Report) -> None:
        """Validate, keep the weights if they are the best so far, and write a checkpoint."""
        progress, metric = self.progress, self.task.metric
        is_sound = torch.stack([weight.sum() for weight in self.weights]).isfinite().all()
        self.check_finite(loss if is_sound else math.nan)
        self.model.eval()
        figures = self.task.validate()
        self.model.train()
        self.check_finite(cost := metric.cost(figures))
        is_best, progress.best = cost <= progress.best, min(cost, progress.best)
        row = {"step": progress.step, "seconds": round(progress.seconds, 2), "loss": loss}
        first = {metric.name: figures[metric.name]} if figures else {}  # `inspect` plots it
        progress.history.append({**row, **first, **figures})
        out = self.options.out
        if is_best and not out:
            self.best = snapshot(self.model, self.external)
        if processes.index() == 0:
            if is_best and out:
                save(self.model, out, overwrite=True)
            report.record(progress.history, self.fraction())
            if out:
                write_checkpoint(out, self.model, self.optimizer, progress)

    def check_finite(self, value: float) -> None:
        if not math.isfinite(value):
            is_kept = self.options.out and self.progress.history
            kept = f" The best weights so far are in {self.options.out}." if is_kept else ""
            raise SpirulaError(
                f"The loss became {value} at step {self.progress.step}."
                f"{kept} Start again with a lower learning rate."
            )


def _randomness(seed: int, first: int) -> Iterator[tuple[np.random.Generator, int]]:
    """For each step from `first` on, a generator seeded by its number, and a seed for torch.

    Torch's seed differs by process, for dropout. They are made in batches, because the code that
    makes them is several times slower once a training step has pushed it out of the cache.
    """
    for start in itertools.count(first, 64):
        batch = [np.random.default_rng([seed, number]) for number in range(start, start + 64)]
        yield from [(random, int(random.integers(2**62)) + processes.index()) for random in batch]


def _recipe(task: Task, options: Training) -> dict[str, Any]:
    free = ("data", "out", "device", "resume", "quiet", "track")
    settings = {
        name: value if _is_setting(value) else "data in memory"
        for name, value in vars(options).items()
        if name not in free
    }
    choices = getattr(task, "choices", {})  # what a task made of the data, to be read on resuming
    return _as_json({**settings, "data's checksum": task.fingerprint, **choices})


def _is_setting(value: object) -> bool:
    """Whether an option holds a plain setting, and not data such as the targets."""
    items = value if isinstance(value, list | tuple) else [value]
    plain = int, float, np.generic, os.PathLike, type(None)
    return len(items) < 4096 and all(
        len(item) < 4096 if isinstance(item, str) else isinstance(item, plain) for item in items
    )


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as they are after being written and read again."""
    return dict(json.loads(json.dumps(settings, default=str)))
