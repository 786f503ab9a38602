"""A classifier that suits its data."""

import dataclasses
import re
from typing import Any

import numpy as np
import scipy.fft
import torch
from numpy.typing import NDArray

from spirula.data.sequences import Example
from spirula.layers import RTF
from spirula.models import Classifier
from spirula.tasks.classify.options import FitClassify
from spirula.tasks.stacks import check_step_size

MANY = 1000  # examples
_FRAMES_A_SECOND, _FEWEST_FRAMES = 500, 256
_SAMPLES_FOR_SCALING = 1 << 22
_AS_GIVEN = "width", "blocks", "num_a", "norm", "prenorm", "dropout", "constraint", "preset"


def is_small_set(training: list[Example]) -> bool:
    return len(training) < MANY and not training[0].sample_rate


def with_defaults(options: FitClassify, training: list[Example], lengths: NDArray[np.int64]) -> Any:
    """Fill in what is still unset. Few examples need a small model and wide crops."""
    length, rate, is_small = (
        int(np.median(lengths)),
        training[0].sample_rate,
        is_small_set(training),
    )
    frame = max(
        1, rate // _FRAMES_A_SECOND if rate else 1 << (length // _FEWEST_FRAMES).bit_length() >> 1
    )
    frame = options.frame or (1 if options.causal else frame)  # a stream takes single samples
    suited = {
        "frame": frame,
        "width": 32 if is_small else 64,
        "state_size": 4 if is_small else int(np.clip(length // frame // 8, 4, 32)),
        "init": "zeros" if is_small else "xavier",
        "crop": 0.3 if rate else 0.6 * is_small,
        "gain": 12.0 if rate else 0.0,
        "batch_size": 16 if len(lengths) < 5 * MANY else 32,
    }
    unset: dict[str, Any] = {
        name: value for name, value in suited.items() if getattr(options, name) is None
    }
    return dataclasses.replace(options, **unset)


def build(
    training: list[Example], lengths: NDArray[np.int64], batch_size: int, options: Any
) -> Classifier:
    first, rate = training[0].parts[0], training[0].sample_rate
    frame, order = options.frame, options.state_size
    steps = -(-lengths // frame)
    period = 2 * scipy.fft.next_fast_len(max(order, int(np.quantile(steps, 0.9))) // 2 + 1, True)
    layers = options.width * options.blocks
    values = layers * (6 * batch_size * len(training[0].parts) * steps.max() + 8 * period)
    check_step_size(layers * (2 * options.width + 4 * order), values, options.device)
    model = Classifier(
        256 if first.ndim == 1 else first.shape[1],
        labels_of(training),
        tokens=first.ndim == 1,
        frame=frame,
        state_size=order,
        trunc_len=period,
        bidirectional=not options.causal,
        init="zeros" if options.init == "long" else options.init,
        pairs=len(training[0].parts) == 2,
        sample_rate=rate,
        **{name: getattr(options, name) for name in _AS_GIVEN},
    )
    for layer in model.modules():
        if isinstance(layer, RTF) and options.init == "long":
            layer.start_with_long_memory(every=4)
    fit_scaling(model, training)
    return model


def fit_scaling(model: Classifier, training: list[Example]) -> None:
    """Give each input zero mean and unit spread, over the training data or a sample of it."""
    if model.scaling is None:
        return
    frame, steps = model.frame, sum(len(example.parts[0]) for example in training)
    some = training[:: 1 + steps * model.inputs // _SAMPLES_FOR_SCALING]
    alike = [e.parts[0] for e in some if e.parts[0].shape[1] == model.inputs]
    frames = [
        np.pad(x, ((0, -len(x) % frame), (0, 0)), "edge").reshape(-1, model.inputs * frame)
        for x in alike
    ]
    model.scaling.fit(torch.from_numpy(np.concatenate(frames, dtype=np.float64)))


def labels_of(training: list[Example]) -> list[str]:
    return sorted({str(example.label) for example in training}, key=_naturally)


def _naturally(label: str) -> tuple[list[Any], str]:
    """2 before 10."""
    pieces = re.split(r"([0-9]{1,18})", label)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], label
