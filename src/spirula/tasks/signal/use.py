"""Using a signal model on files and pipes: scoring it in free run, and streaming it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
import torch
from torch import Tensor, nn

from spirula.data import pipes, records, writers
from spirula.data.records.pairs import Pair
from spirula.data.selection import Block
from spirula.errors import SpirulaError, check_choice, check_count
from spirula.files import PIPE
from spirula.models import SignalModel
from spirula.models.folder import Location, open_as
from spirula.stream import Stream
from spirula.tasks.signal.warmup import infer_start

if TYPE_CHECKING:
    from spirula.tasks.pictures import Scene

_BLOCK_ROWS, _SHOWN_ROWS = 1 << 14, 500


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
    count, errors = 0, torch.zeros(model.out_channels, dtype=torch.float64)
    for measured, predicted in _free_run(model, data, input, target, rows, warmup):
        errors += (predicted - measured).square().sum(0)
        count += len(measured)
    if not count:
        raise SpirulaError(f"{data} has no rows to score after the first {warmup}, the warm-up.")
    by_target = dict(zip(_output_names(model), (errors / count).sqrt().tolist(), strict=True))
    return {"rmse": (errors.mean() / count).sqrt().item(), "rows": count, "by_target": by_target}


def show_predictions(
    model: SignalModel,
    data: Location | None,
    *,
    input: Sequence[str] = (),
    target: Sequence[str] = (),
    rows: str = ":",
) -> "Scene":
    """For `inspect`: the first target's first measured and predicted values after the warm-up."""
    from spirula.tasks import pictures  # the other commands need not wait for matplotlib

    if data is None:
        return pictures.Scene()
    [first] = _free_run(model, data, input, target, rows, 50, most_blocks=1)
    measured, predicted = (values[:_SHOWN_ROWS, 0].numpy() for values in first)
    return pictures.Scene(pictures.prediction(_output_names(model)[0], measured, predicted))


def _free_run(
    model: SignalModel,
    data: Location,
    input: Sequence[str],
    target: Sequence[str],
    rows: str,
    warmup: int,
    most_blocks: int | None = None,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Blocks of measured and predicted outputs, after the warm-up."""
    chosen = input or model.inputs, target or model.targets, records.parse_rows(rows)
    pair, stream = Pair(Path(data), *chosen), Stream(model)
    _check_rate(model, pair.path)
    blocks = pair.blocks(max(_BLOCK_ROWS, warmup), most_blocks)
    offset = np.zeros(model.out_channels)
    for x, y in (map(torch.from_numpy, both) for both in blocks):
        _check_width(x, model.in_channels, "input", pair.path)
        _check_width(y, model.out_channels, "target", pair.target_path)
        if warmup:
            past, offset = infer_start(model, x[:warmup].numpy(), y[:warmup].numpy())
            if len(past):
                stream.chunk(past[None])
        predicted = _checked(stream.chunk(x.numpy()[None])[0] + offset, pair.path)
        yield y[warmup:], torch.from_numpy(predicted[warmup:])
        warmup = 0


def run_signal(
    model: nn.Module | Location,
    data: Location,
    out: Location,
    *,
    input: Sequence[str] = (),
    rows: str = ":",
    raw: pipes.Raw | None = None,
    overwrite: bool = False,
) -> int:
    """Stream inputs through the model, from rest, into `out`. Returns the rows written.

    "-" is standard input or output, which carries rows of text, or samples in the format `raw`.
    """
    model, data, out = open_as(SignalModel, model), Path(data), Path(out)
    stream, channels = Stream(model), model.in_channels
    columns = [input] if isinstance(input, str) else input or model.inputs
    is_pipe = data == PIPE or data.is_fifo()
    check_choice("raw", raw or "f32le", get_args(pipes.Raw))
    if raw and not is_pipe and out != PIPE:
        raise SpirulaError("raw is the format of a pipe, and neither side is one.")
    if not is_pipe:
        _check_rate(model, data)
        blocks = records.read_blocks(data, columns or None, records.parse_rows(rows))
    elif rows != ":" or (raw and input):
        raise SpirulaError(
            "A pipe is read whole: rows, and the columns of raw samples, cannot be chosen."
        )
    else:
        blocks = pipes.read_pipe(data, channels, raw, columns, needs_header=bool(input))

    def answers() -> Iterator[Block]:
        for x in blocks:
            _check_width(x, channels, "input", data)
            y = stream.chunk(x[None])[0]
            yield pipes.finite_start(y)  # a pipe's rows before an overflow cannot be had again
            _checked(y, data)

    if out == PIPE:
        return writers.write_pipe(pipes.standard("stdout"), answers(), raw)
    names = _output_names(model)
    rate = (None if is_pipe else records.sample_rate(data)) or model.sample_rate
    return writers.write_blocks(
        out, names, answers(), sample_rate=rate, overwrite=overwrite, source=data
    )


def _output_names(model: SignalModel) -> list[str]:
    if len(model.targets) == model.out_channels:
        return model.targets
    stem = model.targets[0] if len(model.targets) == 1 else "output"
    return [f"{stem}_{index}" for index in range(model.out_channels)]


def _checked(y: Block, path: Path) -> Block:
    if not np.isfinite(y).all():
        raise SpirulaError(f"The model overflows: an input in {path} is far beyond its range.")
    return y


def _check_width(block: Tensor | Block, channels: int, role: str, path: Path) -> None:
    if block.shape[1] != channels:
        raise SpirulaError(
            f"The model has {channels} {role} channels, but the {role} in {path} has "
            f"{block.shape[1]}."
        )


def _check_rate(model: SignalModel, path: Path) -> None:
    rate = records.sample_rate(path)
    if rate and model.sample_rate and rate != model.sample_rate:
        raise SpirulaError(
            f"{path} is at {rate} Hz, but the model was fitted at {model.sample_rate} Hz."
        )
