"""Fitting a `SignalModel` to a record."""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from spirula.data import records
from spirula.data.records.pairs import Pair
from spirula.errors import SpirulaError
from spirula.models import SignalModel
from spirula.models.folder import open_as
from spirula.stream import Stream
from spirula.tasks.signal.options import FitSignal
from spirula.tasks.signal.use import SETTLING
from spirula.tasks.stacks import check_step_size
from spirula.training import processes
from spirula.training.optimizers import rise_and_fall
from spirula.training.runner import Metric, Step, fitting, seeded, train
from spirula.training.soap import SOAP

_FEWEST_ROWS = 128
_STEPS, _STEPS_A_MINUTE = 16_000, 8_000
_MOST_EPOCHS, _MOST_MEMBERS = 4_000, 8
_ROWS_FOR_EACH_ORDER = 400


def fit_signal(options: FitSignal) -> SignalModel:
    """Train a model, and return the best weights, which are also saved in `options.out`."""
    with fitting(options):
        rows = records.parse_rows(options.rows)
        pair = Pair(Path(options.data), options.input, options.target, rows)
        x, y = map(torch.from_numpy, pair.read())
        with seeded(options.seed):
            task = _SignalTask(x, y, pair, options)
        train(task, options)
        return open_as(SignalModel, options.out)


class _SignalTask:
    metric = Metric("validation_relative_rmse", better="lower")

    def __init__(self, x: Tensor, y: Tensor, pair: Pair, options: FitSignal) -> None:
        state_size = options.state_size or min(16, max(2, len(x) // _ROWS_FOR_EACH_ORDER))
        fewest = max(_FEWEST_ROWS, 8 * state_size)
        if len(x) < fewest:
            raise SpirulaError(f"{options.data} gives {len(x)} rows, and a fit needs {fewest}.")
        self.x, self.y, self.options = x, y, options
        self.split = len(x) - math.ceil(len(x) * options.validation)
        self.window = min(options.window, self.split // 2)
        self.settling = int(self.window * SETTLING)
        rows_a_step = options.batch_size * (self.window - self.settling)
        # One network overfits past this many steps. An average of several goes on improving.
        enough = min(_STEPS, _MOST_EPOCHS * self.split // rows_a_step + 1)
        self.default_steps = min(_STEPS, _MOST_MEMBERS * enough)
        budget = (options.minutes or 0) * _STEPS_A_MINUTE or options.steps or self.default_steps
        members = options.members or max(1, min(_MOST_MEMBERS, int(budget // enough)))
        self.validations = members * -(-32 // members)
        self.fingerprint = f"{zlib.crc32(y.numpy().data, zlib.crc32(x.numpy().data)):08x}"
        layers = options.width * options.blocks
        check_step_size(
            members * layers * 2 * (options.width + state_size),
            4 * layers * (options.batch_size + 4) * options.window,
            options.device,
        )
        model = SignalModel(
            x.shape[1],
            y.shape[1],
            width=options.width,
            blocks=options.blocks,
            state_size=state_size,
            trunc_len=options.window,
            ceiling=options.ceiling,
            members=members,
            inputs=pair.inputs,
            targets=pair.targets,
            sample_rate=pair.sample_rate,
        )
        model.input_scaling.fit(x[: self.split])
        model.target_scaling.fit(y[: self.split])
        self.model = model
        self.scaled = (
            model.input_scaling(x).float().numpy(),
            model.target_scaling(y).float().numpy(),
        )

    def optimizer(self) -> torch.optim.Optimizer:
        groups = [{"params": network.parameters()} for network in self.model.parts()]
        return SOAP(groups, self.options.learning_rate)

    def schedule(self, done: float) -> float:
        return rise_and_fall(done * self.model.members % 1, power=2)

    def losses(self, step: Step) -> Iterator[Tensor]:
        """Members train in turn, and the model averages those that have begun."""
        shares, member = self.model.shares, int(step.done * self.model.members)
        shares.zero_()[: member + 1] = 1 / (member + 1)
        starts = step.random.integers(
            self.split - self.window + 1, size=(self.options.batch_size, 1)
        )
        rows = processes.own_batch(starts) + np.arange(self.window)
        x, y = (
            torch.from_numpy(part[rows]).to(shares.device, non_blocking=True)
            for part in self.scaled
        )
        error: Tensor = (self.model.networks[member](x) - y)[:, self.settling :]
        yield processes.mean(error.square()).add(1e-24).sqrt()  # the root's slope is infinite at 0

    def validate(self) -> dict[str, float]:
        spread = self.model.target_scaling.spread
        lead = min(self.split, 4 * self.window)
        stream, blocks = Stream(self.model), self.x[None, self.split - lead :].split(1 << 14, 1)
        predicted = torch.cat([stream.chunk(block.to(spread.device))[0].cpu() for block in blocks])
        squares = (predicted[lead:] - self.y[self.split :]).square().mean(0)
        return {
            "validation_relative_rmse": (squares / spread.cpu() ** 2).mean().sqrt().item(),
            "validation_rmse": squares.mean().sqrt().item(),
        }
