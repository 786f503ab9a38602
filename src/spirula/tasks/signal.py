"""System identification: fit a `SignalModel` to a record, score it in free run, and stream it."""

import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from spirula.data import records
from spirula.data.pairs import Pair
from spirula.errors import SpirulaError, check_count
from spirula.models import SignalModel
from spirula.models.folder import Location, open_as
from spirula.stream import Stream
from spirula.tasks.options import FitSignal
from spirula.training.runner import check_options, rise_and_fall, seeded, train
from spirula.training.soap import SOAP

_FEWEST_ROWS = 128
_SETTLING = 3 / 8  # of a window goes unscored, since the model starts it at rest
_STEPS, _STEPS_A_MINUTE = 16_000, 8_000
_MOST_EPOCHS, _MOST_MEMBERS = 4_000, 8
_ROWS_FOR_EACH_ORDER = 400


def fit_signal(options: FitSignal) -> SignalModel:
    """Train a model, and return the best weights, which are also saved in `options.out`."""
    check_options(options)
    pair = Pair(Path(options.data), options.input, options.target, records.parse_rows(options.rows))
    x, y = map(torch.from_numpy, pair.read())
    with seeded(options.seed):
        task = _SignalTask(x, y, pair, options)
    train(task, options)
    return open_as(SignalModel, options.out)


class _SignalTask:
    def __init__(self, x: Tensor, y: Tensor, pair: Pair, options: FitSignal) -> None:
        state_size = options.state_size or min(16, max(2, len(x) // _ROWS_FOR_EACH_ORDER))
        fewest = max(_FEWEST_ROWS, 8 * state_size)
        if len(x) < fewest:
            raise SpirulaError(f"{options.data} gives {len(x)} rows, and a fit needs {fewest}.")
        self.x, self.y, self.options = x, y, options
        self.split = len(x) - math.ceil(len(x) * options.validation)
        self.window = min(options.window, self.split // 2)
        self.settling = int(self.window * _SETTLING)
        rows_a_step = options.batch_size * (self.window - self.settling)
        # One network overfits past this many steps. An average of several goes on improving.
        enough = min(_STEPS, _MOST_EPOCHS * self.split // rows_a_step + 1)
        self.default_steps = min(_STEPS, _MOST_MEMBERS * enough)
        budget = (options.minutes or 0) * _STEPS_A_MINUTE or options.steps or self.default_steps
        members = options.members or max(1, min(_MOST_MEMBERS, int(budget // enough)))
        self.validations = members * -(-32 // members)
        self.fingerprint = f"{zlib.crc32(y.numpy().data, zlib.crc32(x.numpy().data)):08x}"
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

    def loss(self, random: np.random.Generator, done: float) -> Tensor:
        """Members train in turn, and the model averages those that have begun."""
        shares, member = self.model.shares, int(done * self.model.members)
        shares.zero_()[: member + 1] = 1 / (member + 1)
        starts = random.integers(self.split - self.window + 1, size=(self.options.batch_size, 1))
        rows = starts + np.arange(self.window)
        x, y = (torch.from_numpy(part[rows]).to(shares.device) for part in self.scaled)
        error: Tensor = (self.model.networks[member](x) - y)[:, self.settling :]
        return error.square().mean().add(1e-24).sqrt()  # the root's slope is infinite at 0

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


def evaluate_signal(
    model: nn.Module | Location,
    data: Location,
    *,
    input: Sequence[str] = (),
    target: Sequence[str] = (),
    rows: str = ":",
    warmup: int = 50,
) -> dict[str, Any]:
    """Simulate in free run, and return the RMSE in the data's units.

    The first `warmup` outputs set the initial state and are not scored. No later one is read by
    the model. `input` and `target` default to the columns that the model was fitted on.
    """
    model, warmup = open_as(SignalModel, model), check_count("warmup", warmup, 0)
    pair = Pair(
        Path(data), input or model.inputs, target or model.targets, records.parse_rows(rows)
    )
    _check_rate(model, pair.path)
    stream, skip, count = Stream(model), warmup, 0
    errors = torch.zeros(model.out_channels, dtype=torch.float64)
    for x, y in (map(torch.from_numpy, both) for both in pair.blocks(max(1 << 14, warmup))):
        _check_width(x, model.in_channels, "input", pair.path)
        _check_width(y, model.out_channels, "target", pair.path)
        if skip:
            stream.chunk(infer_past(model, x[:skip], y[:skip])[None])
        errors += (stream.chunk(x[None])[0] - y)[skip:].square().sum(0)
        skip, count = 0, count + len(y[skip:])
    if not count:
        raise SpirulaError(f"{data} has no rows to score after the first {warmup}, the warm-up.")
    by_target = dict(zip(_output_names(model), (errors / count).sqrt().tolist(), strict=True))
    return {"rmse": (errors.mean() / count).sqrt().item(), "rows": count, "by_target": by_target}


def infer_past(model: SignalModel, x: Tensor, y: Tensor) -> Tensor:
    """The likeliest unseen inputs (time, channels) before x, given the outputs y that followed.

    Searching over inputs, not over states, keeps the model among the states it was trained in.
    """
    scaling, length = model.input_scaling, int(model.trunc_len * _SETTLING)
    noise = x.new_zeros(1 + length, x.shape[1], requires_grad=True)
    search = torch.optim.LBFGS(
        [noise], max_iter=100, history_size=30, line_search_fn="strong_wolfe"
    )

    def past() -> Tensor:
        return scaling.undo(noise[0] + noise[1:])  # a level, and white noise about it

    def surprise() -> Tensor:
        error = (model(torch.cat([past(), x])[None])[0, length:] - y) / model.target_scaling.spread
        value: Tensor = len(y) * (error.square().mean(0) + 1e-12).log().sum() + noise.square().sum()
        (noise.grad,) = torch.autograd.grad(value, noise)
        return value.detach()

    search.step(surprise)
    return past().detach()


def run_signal(
    model: nn.Module | Location,
    data: Location,
    out: Location,
    *,
    input: Sequence[str] = (),
    rows: str = ":",
    overwrite: bool = False,
) -> int:
    """Stream a file's inputs through the model, from rest, into `out`. Returns the rows written."""
    model, data = open_as(SignalModel, model), Path(data)
    _check_rate(model, data)
    blocks = records.read_blocks(data, input or model.inputs or None, records.parse_rows(rows))

    def outputs(model: SignalModel) -> Iterator[Any]:
        stream = Stream(model)
        for x in map(torch.from_numpy, blocks):
            _check_width(x, model.in_channels, "input", data)
            yield stream.chunk(x[None])[0].numpy()

    names, rate = _output_names(model), records.sample_rate(data)
    return records.write_blocks(
        Path(out), names, outputs(model), sample_rate=rate, overwrite=overwrite
    )


def _output_names(model: SignalModel) -> list[str]:
    if len(model.targets) == model.out_channels:
        return model.targets
    stem = model.targets[0] if len(model.targets) == 1 else "output"
    return [f"{stem}_{index}" for index in range(model.out_channels)]


def _check_width(block: Tensor, channels: int, role: str, path: Path) -> None:
    if block.shape[1] != channels:
        raise SpirulaError(
            f"The model has {channels} {role} channels, but {path} gives {block.shape[1]}."
        )


def _check_rate(model: SignalModel, path: Path) -> None:
    rate = records.sample_rate(path)
    if rate and model.sample_rate and rate != model.sample_rate:
        raise SpirulaError(
            f"{path} is at {rate} Hz, but the model was fitted at {model.sample_rate} Hz."
        )
