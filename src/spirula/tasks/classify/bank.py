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
from spirula.ops.reference.bank import KERNELS, STATISTICS
from spirula.tasks.classify import ridge
from spirula.tasks.classify.filters import Kinds, draw_filters
from spirula.tasks.classify.options import FitClassify
from spirula.tasks.classify.sizing import fit_scaling, labels_of
from spirula.tasks.classify.use import check_example, predict, score
from spirula.training import processes
from spirula.training.report import Report
from spirula.training.runner import seeded

_WIDTH = 128  # channels, for one input
_MOST_WEIGHED = 600  # examples that the relevances are learned from
_POOLING_SHARE = 0.6  # of the progress bar


@torch.no_grad()
def fit_bank(
    training: list[Example], held_out: list[Example], options: FitClassify
) -> BankClassifier:
    """Fit on the CPU. The model is also saved in any `options.out`."""
    start = time.monotonic()
    with seeded(options.seed), torch.device("cpu"):
        model = _build(training, options)
    for example in training + held_out:
        check_example(model, example, training[0].where)
    fit_scaling(model, training)
    random = np.random.default_rng(options.seed)
    kinds = draw_filters(model, [example.parts[0] for example in training], random)
    places = {label: place for place, label in enumerate(model.labels)}
    answers = torch.tensor([places[str(example.label)] for example in training])
    with Report(options, {"method": "bank", "width": model.width, "seed": options.seed}) as report:
        features, done = torch.empty(len(training), model.bank.head.in_features), 0
        for group, rows in predict(model, training, model.features):
            features[done : (done := done + len(group))] = rows
            report.advance(_POOLING_SHARE * done / len(training))
        logits = _fit_head(model, features, answers, kinds, random)
        figures = {
            "loss": F.cross_entropy(logits, answers).item(),
            "leave_one_out_error": (logits.argmax(1) != answers).double().mean().item(),
        }
        if held_out:
            confusion, loss = score(model, held_out)
            figures["validation_error"] = 1 - int(confusion.trace()) / len(held_out)
            figures["validation_loss"] = loss / len(held_out)
        if processes.index() == 0:
            if options.out:
                _save(model, options.out)
            report.record(
                [{"step": 1, "seconds": round(time.monotonic() - start, 2), **figures}], 1
            )
    processes.agree(None)  # the others wait for the first process to finish saving
    return model


def _build(training: list[Example], options: FitClassify) -> BankClassifier:
    if training[0].parts[0].ndim == 1 or len(training[0].parts) > 1:
        raise SpirulaError("A bank reads single sequences of numbers, and not tokens or pairs.")
    inputs, labels, count = training[0].parts[0].shape[1], labels_of(training), len(training)
    width = options.width or _WIDTH * min(4, inputs.bit_length())
    values = 5 * STATISTICS * width * (count + 3 * _MOST_WEIGHED + 2 * len(labels)) + 8 * count**2
    check_memory(
        f"A bank of width {width} for {count} examples", 4 * values, "use the method stack"
    )
    return BankClassifier(
        inputs,
        labels,
        frame=options.frame or 1,
        width=width,
        bidirectional=not options.causal,
        sample_rate=training[0].sample_rate,
    ).eval()


def _fit_head(
    model: BankClassifier, features: Tensor, answers: Tensor, kinds: Kinds,
    random: np.random.Generator,
) -> Tensor:  # fmt: skip
    """Returns each example's logits when it is left out. It overwrites the features."""
    axes = 1 + model.bank.intervals, STATISTICS, model.width
    interval, statistic, channel = torch.from_numpy(np.indices(axes).reshape(3, -1))
    view, band, source = (torch.from_numpy(kind)[channel] for kind in kinds)
    is_margin = statistic >= STATISTICS - KERNELS
    family = 2 * view + is_margin
    mean, factor = ridge.standardise(features, 2 * family + (interval > 0))
    # At the start, all the intervals together weigh as much as the whole sequence.
    start = torch.where(interval > 0, 1 / max(1, axes[0] - 1), 1) * torch.where(is_margin, 1.7, 1)
    groupings = [groups for groups in (family, band, interval, source) if groups.any()]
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
