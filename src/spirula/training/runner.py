"""The training loop: schedule, validation, the best weights, checkpoints and progress."""

import dataclasses
import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.files import claim_folder, remove_unfinished
from spirula.models.folder import save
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

Saver = Callable[[nn.Module, Path], None]
_replace_model = partial(save, overwrite=True)


class Step(NamedTuple):
    number: int
    done: float  # the share of the run before it
    random: np.random.Generator  # the same in every process, and in a resumed run


class Metric(NamedTuple):
    """The figure of `Task.validate` that picks the best weights."""

    name: str
    better: Literal["lower", "higher"]

    def cost(self, figures: dict[str, float]) -> float:
        """The figure, signed so that lower is better. Without figures, all weights tie."""
        return {"lower": 1, "higher": -1}[self.better] * figures[self.name] if figures else 0.0


class Task(Protocol):
    metric: Metric
    default_steps: int
    validations: int  # in a run; each also writes a checkpoint
    fingerprint: str  # of the data

    @property
    def model(self) -> nn.Module: ...

    def optimizer(self) -> torch.optim.Optimizer: ...

    def schedule(self, done: float) -> float:
        """The share of the highest learning rate to use when this much of the run is done."""

    def losses(self, step: Step) -> Iterator[Tensor]:
        """Draw data and score it, with `processes.mean`. The weights move after each loss."""

    def validate(self) -> dict[str, float]:
        """Figures on held-out data, the metric among them. With none, the last weights stay."""


@contextmanager
def fitting(options: Training) -> Iterator[None]:
    """The whole of a fit goes in this block, which first checks the options and claims the folder.

    So a fit that cannot start fails before any data is read.
    """
    options.check()
    check_trackers(options.track)
    processes.join(choose_device(options.device))
    remedy = "pass --resume" if (options.out / CHECKPOINT).exists() else "remove it"
    with ExitStack() as stack:
        refusal = None
        if processes.index() == 0:
            try:
                stack.enter_context(claim_folder(options.out, None if options.resume else remedy))
            except SpirulaError as error:
                refusal = error
        if refusal := processes.agree(refusal):
            raise refusal
        yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for a block, and give the caller its random state back."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def train(task: Task, options: Training, keep: Saver = _replace_model) -> None:
    """Leave the best model in `options.out`, beside its figures and a checkpoint.

    Call it within `fitting`.
    """
    device, model, is_first = choose_device(options.device), task.model, processes.index() == 0
    model.to(device).train()
    optimizer, progress = task.optimizer(), Progress(_recipe(task, options))
    rates = [group["lr"] for group in optimizer.param_groups]
    if options.resume and has_checkpoint(options.out):
        defaults = _as_json({field.name: field.default for field in dataclasses.fields(options)})
        progress = read_checkpoint(options.out, model, optimizer, progress.recipe, defaults)
    shared = processes.sharing_gradients(model)
    if is_first:
        remove_unfinished(options.out)
        write_checkpoint(options.out, model, optimizer, progress)

    def fraction() -> float:
        if options.minutes is None:
            return progress.step / (options.steps or task.default_steps)
        return progress.seconds / (60 * options.minutes)

    def check_finite(value: float) -> None:
        if not math.isfinite(value):
            kept = f" The best weights so far are in {options.out}." if progress.history else ""
            raise SpirulaError(
                f"The loss became {value} at step {progress.step}.{kept} Start again in another "
                "folder, with a lower learning rate."
            )

    def update(loss: Tensor) -> Tensor:
        if device.type == "cpu":  # elsewhere this would stall the host, so it waits
            check_finite(loss.item())
        optimizer.zero_grad()
        loss.backward()
        try:
            optimizer.step()
        except RuntimeError:  # SOAP cannot decompose a gradient that is not finite
            check_finite(sum(w.grad.sum().item() for w in model.parameters() if w.grad is not None))
            raise
        return loss.detach()

    def review(loss: float) -> None:
        is_sound = all(weight.isfinite().all() for weight in model.parameters())
        check_finite(loss if is_sound else math.nan)
        model.eval()
        with torch.no_grad():
            figures = task.validate()
        model.train()
        check_finite(score := task.metric.cost(figures))
        row = {"step": progress.step, "seconds": round(progress.seconds, 2), "loss": loss}
        metric = {task.metric.name: figures[task.metric.name]} if figures else {}  # it comes first
        is_best, progress.best = score <= progress.best, min(score, progress.best)
        progress.history.append({**row, **metric, **figures})
        if is_first:
            if is_best:
                keep(model, options.out)
            report.record(progress.history, fraction())
            write_checkpoint(options.out, model, optimizer, progress)

    losses: list[Tensor] = []
    with Report(options, progress.recipe) as report, seeded(options.seed):
        clock = time.monotonic()
        while (done := fraction()) < 1:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * task.schedule(done)
            step = _begin_step(options.seed, progress.step, done, device)
            losses += map(update, shared(task.losses(step)))
            if progress.step:  # the first step may compile kernels
                progress.seconds += time.monotonic() - clock
            if options.minutes:  # all must agree on when to stop
                progress.seconds = processes.agree(progress.seconds)
            progress.step, clock = progress.step + 1, time.monotonic()
            if int(fraction() * task.validations) > int(done * task.validations):
                review(torch.stack(losses).mean().item())
                losses.clear()
            report.advance(fraction())
    processes.agree(None)  # the others wait for the first to finish saving


def _begin_step(seed: int, number: int, done: float, device: torch.device) -> Step:
    """A step's randomness comes from its number. Torch's differs by process, for dropout."""
    random = np.random.default_rng([seed, number])
    drawn = int(random.integers(2**62)) + processes.index()
    torch.default_generator.manual_seed(drawn)
    if device.type != "cpu":
        torch.manual_seed(drawn)  # this visits every kind of device, which takes time
    return Step(number, done, random)


def _recipe(task: Task, options: Training) -> dict[str, Any]:
    free = ("data", "out", "device", "resume", "quiet", "track")
    settings = {name: value for name, value in vars(options).items() if name not in free}
    return _as_json({**settings, "data's checksum": task.fingerprint})


def _as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as they are after being written and read again."""
    return dict(json.loads(json.dumps(settings, default=str)))
