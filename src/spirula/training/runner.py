"""The training loop: schedule, validation, the best weights, checkpoints and progress."""

import dataclasses
import json
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import rich.console
import rich.progress
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import broadcast_object_list
from torch import Tensor, nn

from spirula.errors import SpirulaError
from spirula.files import atomic_path
from spirula.models.folder import METRICS, check_unused, save
from spirula.training.checkpoint import CHECKPOINT, Progress, read_checkpoint, write_checkpoint
from spirula.training.options import Precision, Training


class Task(Protocol):
    default_steps: int
    validations: int  # in a run; each also writes a checkpoint
    fingerprint: str  # of the data

    @property
    def model(self) -> nn.Module: ...

    def optimizer(self) -> torch.optim.Optimizer: ...

    def schedule(self, done: float) -> float:
        """The share of the highest learning rate to use when this much of the run is done."""

    def loss(self, random: np.random.Generator, done: float) -> Tensor:
        """Draw a batch and score it."""

    def validate(self) -> dict[str, float]:
        """Figures on held-out data. The weights with the lowest first figure are kept."""


class _Objective(nn.Module):
    """A task's loss as one `forward`, which is what several processes keep in step."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self.forward = task.model, task.loss


def mixed_precision(device: torch.device, precision: Precision) -> torch.autocast:
    if precision == "auto" and device.type == "cpu":
        is_fast = torch.cpu._is_avx512_bf16_supported()
    else:
        is_fast = precision == "bfloat16" or (precision == "auto" and device.type == "cuda")
    return torch.autocast(device.type, torch.bfloat16, enabled=is_fast)


def check_options(options: Training) -> None:
    """Fail before any data is read."""
    options.check()
    if not options.resume:
        can_resume = (options.out / CHECKPOINT).exists()
        check_unused(options.out, "pass --resume" if can_resume else "remove it")


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch for a block, and give the caller its random state back."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def train(task: Task, options: Training) -> None:
    """Leave the best model in `options.out`, beside its figures and a checkpoint."""
    staged = DistributedDataParallelKwargs(find_unused_parameters=True)
    accelerator = Accelerator(device_placement=False, kwargs_handlers=[staged])
    device = _device(options.device, accelerator)
    task.model.to(device).train()
    optimizer = task.optimizer()
    rates = [group["lr"] for group in optimizer.param_groups]
    progress = Progress(_recipe(task, options))
    if options.resume:
        progress = read_checkpoint(options.out, task.model, optimizer, progress.recipe)
    elif accelerator.is_main_process:
        write_checkpoint(options.out, task.model, optimizer, progress)
    objective = accelerator.prepare_model(_Objective(task))

    def fraction() -> float:
        if options.minutes is None:
            return progress.step / (options.steps or task.default_steps)
        return progress.seconds / (60 * options.minutes)

    losses: list[Tensor] = []
    with _bar(options.quiet or not accelerator.is_main_process) as bar, seeded(options.seed):
        line, clock = bar.add_task("", total=1), time.monotonic()
        while (done := fraction()) < 1:
            # Each step's randomness comes from its number, so a resumed run repeats it.
            random = np.random.default_rng([options.seed, progress.step, accelerator.process_index])
            torch.default_generator.manual_seed(int(random.integers(2**62)))
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate * task.schedule(done)
            loss = objective(random, done)
            if device.type == "cpu":  # elsewhere this would stall the host, so it waits
                _check_finite(loss.item(), progress, options.out)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            losses.append(loss.detach())
            if progress.step:  # the first step may compile kernels
                progress.seconds += time.monotonic() - clock
            if accelerator.num_processes > 1:  # all must agree on when to stop
                progress.seconds = broadcast_object_list([progress.seconds])[0]
            progress.step, clock = progress.step + 1, time.monotonic()
            if int(fraction() * task.validations) > int(done * task.validations):
                mean = torch.stack(losses).mean().item()
                _check_finite(mean, progress, options.out)
                losses.clear()
                if accelerator.is_main_process:
                    summary = _validate_and_save(task, optimizer, progress, mean, options.out)
                    bar.update(line, description=summary)
                    if not bar.console.is_terminal and not bar.disable:
                        bar.console.print(f"{min(1, fraction()):4.0%} {summary}", soft_wrap=True)
            bar.update(line, completed=fraction())
    accelerator.wait_for_everyone()


def rise_and_fall(done: float, power: float = 1) -> float:
    """A short warm-up, then a decay to zero."""
    return min(0.02 + 50 * done, math.pow(1 - done, power))


def _validate_and_save(
    task: Task, optimizer: torch.optim.Optimizer, progress: Progress, loss: float, folder: Path
) -> str:
    task.model.eval()
    with torch.no_grad():
        figures = task.validate()
    task.model.train()
    score = next(iter(figures.values()))
    _check_finite(score, progress, folder)
    if score <= progress.best:
        progress.best = score
        save(task.model, folder, overwrite=True)
    progress.history.append(
        {"step": progress.step, "seconds": round(progress.seconds, 2), "loss": loss, **figures}
    )
    with atomic_path(folder / METRICS, overwrite=True) as path:
        path.write_text("".join(json.dumps(row) + "\n" for row in progress.history))
    write_checkpoint(folder, task.model, optimizer, progress)
    shown = ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in figures.items())
    return f"step {progress.step}, {shown}"


def _check_finite(value: float, progress: Progress, folder: Path) -> None:
    if not math.isfinite(value):
        kept = f" The best weights so far are in {folder}." if progress.history else ""
        raise SpirulaError(
            f"The loss became {value} at step {progress.step}.{kept} Start again in another "
            "folder, with a lower learning rate."
        )


def _recipe(task: Task, options: Training) -> dict[str, Any]:
    free = ("data", "out", "device", "resume", "quiet")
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


def _bar(hidden: bool) -> rich.progress.Progress:
    return rich.progress.Progress(
        rich.progress.BarColumn(24),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(elapsed_when_finished=True),
        rich.progress.TextColumn("{task.description}"),
        console=rich.console.Console(stderr=True, highlight=False),
        refresh_per_second=2,
        transient=True,
        disable=hidden,
    )
