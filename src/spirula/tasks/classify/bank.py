"""Fitting a `BankClassifier`: draw its filters, pool their responses, and solve for its head."""

import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spirula.data.memory import check_memory
from spirula.data.sequences import Example
from spirula.errors import SpirulaError
from spirula.models import BankClassifier
from spirula.models.folder import CONFIG, load, save
from spirula.ops.reference.bank import INTERVALS, KERNELS, STATISTICS
from spirula.tasks.classify import ridge
from spirula.tasks.classify.filters import Kinds, draw_filters
from spirula.tasks.classify.options import FitClassify
from spirula.tasks.classify.sizing import fit_scaling, labels_of
from spirula.tasks.classify.use import check_example, predict, score
from spirula.training import processes
from spirula.training.report import Report
from spirula.training.runner import seeded

_WIDTH = 128  # channels, for one input
_LONG, _LONGEST_FRAME = 1024, 16  # samples
_MOST_WEIGHED = 600  # examples that the relevances are learned from
_INTERVAL_VARIANCE = 0.15  # of a weight on one interval, at first; on the whole sequence it is 1
_POOLING_SHARE = 0.6  # of the progress bar


@torch.no_grad()
def fit_bank(
    training: list[Example], held_out: list[Example], options: FitClassify
) -> BankClassifier:
    """Fit on the CPU. The model is also saved in any `options.out`."""
    start, frames = time.monotonic(), _frames_to_try(training, options)
    with Report(options, {"method": "bank", "seed": options.seed}) as report:
        fits = []
        for place, frame in enumerate(frames):
            model = _build(training, frame, options)
            for example in training + held_out:
                check_example(model, example, training[0].where)
            shares = place / len(frames), _POOLING_SHARE / len(frames)
            fits.append((model, _fit(model, training, options.seed, report, *shares)))
        model, figures = min(fits, key=lambda fit: fit[1]["loss"])
        if held_out:
            confusion, loss = score(model, held_out)
            figures["validation_error"] = 1 - int(confusion.trace()) / len(held_out)
            figures["validation_loss"] = loss / len(held_out)
        if processes.index() == 0:
            if options.out:
                _save(model, options.out)
            seconds = round(time.monotonic() - start, 2)
            report.record([{"step": 1, "seconds": seconds, **figures}], 1)
    processes.agree(None)  # the others wait for the first process to finish saving
    return model


def _frames_to_try(training: list[Example], options: FitClassify) -> list[int]:
    """Long sequences are read two samples a step, which halves their time.

    Some loggers interleave several quantities in one column, so that samples differ far less at
    some lag than from their neighbours. A frame of that lag sorts them out, and is tried too.
    """
    if options.frame or options.causal:  # a stream takes single samples
        return [options.frame or 1]
    some = [example.parts[0] for example in training[:: 1 + len(training) // 64]]
    usual = 2 if np.median([len(x) for x in some]) >= _LONG else 1
    starts = [x[:_LONG].astype(np.float64) for x in some if len(x) >= 8 * _LONGEST_FRAME]
    lags = np.arange(1, _LONGEST_FRAME + 1)
    gaps = np.array([sum(np.abs(x[lag:] - x[:-lag]).mean() for x in starts) for lag in lags])
    return sorted({usual, *lags[gaps < gaps[0] / 4][:1].tolist()})


def _build(training: list[Example], frame: int, options: FitClassify) -> BankClassifier:
    if training[0].parts[0].ndim == 1 or len(training[0].parts) > 1:
        raise SpirulaError("A bank reads single sequences of numbers, and not tokens or pairs.")
    inputs, labels, count = training[0].parts[0].shape[1], labels_of(training), len(training)
    width = options.width or _WIDTH * min(4, inputs.bit_length())
    features, rows = (1 + INTERVALS) * STATISTICS * width, count + 3 * _MOST_WEIGHED + len(labels)
    subject = f"A bank of width {width} for {count} examples"
    check_memory(subject, 4 * features * rows + 32 * count**2, "pass --method stack")
    with seeded(options.seed), torch.device("cpu"):
        return BankClassifier(
            inputs,
            labels,
            frame=frame,
            width=width,
            bidirectional=not options.causal,
            sample_rate=training[0].sample_rate,
        ).eval()


def _fit(
    model: BankClassifier, training: list[Example], seed: int, report: Report,
    progress: float, share: float,
) -> dict[str, float]:  # fmt: skip
    """Returns the leave-one-out figures. The report advances from `progress` by `share`."""
    fit_scaling(model, training)
    random = np.random.default_rng(seed)
    kinds = draw_filters(model, [example.parts[0] for example in training], random)
    features, done = torch.empty(len(training), model.bank.head.in_features), 0
    for group, rows in predict(model, training, model.features):
        features[done : (done := done + len(group))] = rows
        report.advance(progress + share * done / len(training))
    places = {label: place for place, label in enumerate(model.labels)}
    answers = torch.tensor([places[str(example.label)] for example in training])
    logits = _fit_head(model, features, answers, kinds, random)
    return {
        "loss": F.cross_entropy(logits, answers).item(),
        "leave_one_out_error": (logits.argmax(1) != answers).double().mean().item(),
    }


def _fit_head(
    model: BankClassifier, features: Tensor, answers: Tensor, kinds: Kinds,
    random: np.random.Generator,
) -> Tensor:  # fmt: skip
    """Returns each example's logits when it is left out. It overwrites the features."""
    axes = 1 + model.bank.intervals, STATISTICS, model.width
    interval, statistic, channel = torch.from_numpy(np.indices(axes).reshape(3, -1))
    view, scale, source = (torch.from_numpy(kind)[channel] for kind in kinds)
    is_margin = statistic >= STATISTICS - KERNELS
    family = 2 * view + is_margin
    mean, factor = ridge.standardise(features, 2 * family + (interval > 0))
    start = torch.where(interval > 0, _INTERVAL_VARIANCE, 1.0)
    reach = 2 * scale + (interval > 0)
    groupings = [groups for groups in (family, reach, interval, source) if groups.any()]
    targets = F.one_hot(answers, len(model.labels)).float()
    some = random.permutation(len(features))[:_MOST_WEIGHED]
    emphasis = ridge.relevances(features[some], targets[some], groupings, start).sqrt()
    head = ridge.ridge(features.mul_(emphasis), targets)
    weight = head.weight * (factor * emphasis)
    model.bank.head.weight.copy_(weight)
    model.bank.head.bias.copy_(head.bias - weight.double() @ mean.double())
    return head.held_out


def _save(model: BankClassifier, out: Path) -> None:
    """A bank has no checkpoint. To resume its fit is to repeat it, which must replace nothing."""
    if not (out / CONFIG).exists():
        save(model, out, overwrite=True)
        return
    saved, own = load(out), model.state_dict()
    is_alike = getattr(saved, "labels", None) == model.labels and all(
        name in own and x.shape == own[name].shape and (x - own[name]).norm() <= 0.01 * x.norm()
        for name, x in saved.state_dict().items()
    )
    if not is_alike:
        raise SpirulaError(f"Cannot resume {out}: its model is of other data or settings.")
