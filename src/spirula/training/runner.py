"""The training loop: schedule, validation, the best weights, checkpoints and progress."""

import dataclasses
import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.files import is_unfinished
from spirula.models.folder import check_unused, save
from spirula.training import processes
from spirula.training.checkpoint import (
    CHECKPOINT,
    Progress,
    has_checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from spirula.training.options import Precision, Training
from spirula.training.report import Report, check_trackers

Saver = Callable[[nn.Module, Path], None]
_replace_model = partial(save, overwrite=True)


class Step(NamedTuple):
    number: int
    done: float  # the share of the run before it
    random: np.random.Generator  # the same in every process, and in a resumed run


class Task(Protocol):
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
        """Figures on held-out data. With none, the last weights stay.

        Otherwise, those with the lowest first figure do, or the highest if it is a return.
        """


def mixed_precision(device: torch.device, precision: Precision) -> torch.autocast:
    if precision == "auto" and device.type == "cpu":
        is_fast = torch.cpu._is_avx512_bf16_supported()
    else:
        is_fast = precision == "bfloat16" or (precision == "auto" and device.type == "cuda")
    return torch.autocast(device.type, torch.bfloat16, enabled=is_fast)


def check_options(options: Training) -> None:
    """Fail before any data is read."""
    options.check()
    check_trackers(options.track)
    if not options.resume:
        can_resume = (options.out / CHECKPOINT).exists()
        check_unused(options.out, "pass --resume" if can_resume else "remove it")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for a block, and give the caller its random state back."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def train(task: Task, options: Training, keep: Saver = _replace_model) -> None:
    """Leave the best model in `options.out`, beside its figures and a checkpoint."""
    accelerator = Accelerator(
        device_placement=False,
        cpu=not torch.accelerator.is_available(),  # or processes on CPUs would not find each other
        log_with=list(options.track) or None,
        project_dir=options.out,
    )
    device, model = _device(options.device, accelerator), task.model
    model.to(device).train()
    optimizer, progress = task.optimizer(), Progress(_recipe(task, options))
    rates = [group["lr"] for group in optimizer.param_groups]
    if options.resume and has_checkpoint(options.out):
        progress = read_checkpoint(options.out, model, optimizer, progress.recipe)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        for leftover in filter(is_unfinished, options.out.glob(".*")):
            leftover.unlink()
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
        processes.synchronize(model)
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
        name, figure = next(iter(figures.items()), ("", 0.0))
        check_finite(score := -figure if name.endswith("return") else figure)
        row = {"step": progress.step, "seconds": round(progress.seconds, 2), "loss": loss}
        is_best, progress.best = score <= progress.best, min(score, progress.best)
        progress.history.append({**row, **figures})
        if accelerator.is_main_process:
            if is_best:
                keep(model, options.out)
            report.record(progress.history, fraction())
            write_checkpoint(options.out, model, optimizer, progress)

    losses: list[Tensor] = []
    with Report(accelerator, options, progress.recipe) as report, seeded(options.seed):
        clock = time.monotonic()
        while (done := fraction()) < 1:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * task.schedule(done)
            losses += map(
                update, task.losses(_begin_step(options.seed, progress.step, done, device))
            )
            if progress.step:  # the first step may compile kernels
                progress.seconds += time.monotonic() - clock
            if options.minutes and accelerator.num_processes > 1:  # all must agree on when to stop
                progress.seconds = broadcast_object_list([progress.seconds])[0]
            progress.step, clock = progress.step + 1, time.monotonic()
            if int(fraction() * task.validations) > int(done * task.validations):
                review(torch.stack(losses).mean().item())
                losses.clear()
            report.advance(fraction())
    accelerator.wait_for_everyone()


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
    settings = {k: v for k, v in dataclasses.asdict(options).items() if k not in free}
    settings = json.loads(json.dumps(settings, default=str))
    return {**settings, "data's checksum": task.fingerprint}


def _device(name: str, accelerator: Accelerator) -> torch.device:
    try:
        device = torch.device(accelerator.device if name == "auto" else name)
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise SpirulaError(f"There is no device {name!r} here. Try cpu or auto.") from error
    return device
