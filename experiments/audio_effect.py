"""Learn a simulated distortion pedal from a WAV pair of speech, beside an LSTM trained for as long.

The speech is the Free Spoken Digit Dataset (Jakobovski and contributors, CC BY-SA 4.0).
"""

import time
import zipfile
from pathlib import Path
from typing import Literal

import numpy as np
import scipy.signal
import soundfile
import torch
import tyro
from torch import Tensor, nn

from spirula.tasks import FitSignal, fit_signal, run_signal
from spirula.training.optimizers import rise_and_fall
from spirula.training.soap import SOAP

RATE, SECONDS, TEST_SPEAKER = 8000, 120, "theo"


def speech(archive: Path, is_test: bool) -> np.ndarray:
    """Digits in random order and at random levels, by the test speaker or by all the others."""
    random, clips = np.random.default_rng(0), []
    with zipfile.ZipFile(archive) as files:
        names = [
            n for n in files.namelist() if n.endswith(".wav") and (TEST_SPEAKER in n) == is_test
        ]
        for name in random.permutation(sorted(names))[: 4 * SECONDS]:
            clip = soundfile.read(files.open(name))[0]
            clips.append(clip / np.abs(clip).max() * random.uniform(0.2, 0.9))
    return np.concatenate(clips)[: SECONDS * RATE]


def pedal(x: np.ndarray) -> np.ndarray:
    """A bass cut, two unequal clipping stages with filters between, and a tone control."""

    def passed(x: np.ndarray, kind: str, hertz: float, order: int = 1) -> np.ndarray:
        return scipy.signal.lfilter(*scipy.signal.butter(order, hertz, kind, fs=RATE), x)

    x = np.tanh(10 * passed(x, "highpass", 300) + 0.3) - np.tanh(0.3)
    x = np.tanh(2 * passed(passed(x, "highpass", 40), "lowpass", 2500))
    x = x + scipy.signal.lfilter(*scipy.signal.iirpeak(800, 3, RATE), x)
    return 0.3 * passed(x, "lowpass", 2000, order=2)


class LSTM(nn.Module):
    """The usual model of a pedal (Wright et al., 2019): one layer, and a path around it."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, width, batch_first=True), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.head(self.lstm(x)[0])


def fit_lstm(x: Tensor, y: Tensor, minutes: float, width: int, rate: float, soap: bool) -> LSTM:
    """With the windows, loss and schedule that `fit signal` uses."""
    model, options = LSTM(width), FitSignal(Path(), out=Path())
    optimizer = (
        SOAP([{"params": model.parameters()}], rate)
        if soap
        else torch.optim.Adam(model.parameters())
    )
    start, settling = time.monotonic(), options.window * 3 // 8
    while (done := (time.monotonic() - start) / (60 * minutes)) < 1:
        for group in optimizer.param_groups:
            group["lr"] = rate * rise_and_fall(done, power=2)
        rows = torch.randint(len(x) - options.window, (options.batch_size, 1)) + torch.arange(
            options.window
        )
        optimizer.zero_grad()
        (model(x[rows]) - y[rows])[:, settling:].square().mean().sqrt().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    return model


def error_to_signal(predicted: np.ndarray, target: np.ndarray) -> float:
    return float(np.sum((predicted - target) ** 2) / np.sum(target**2))


def main(
    archive: Path,
    /,
    out: Path,
    minutes: float = 2,
    only: Literal["rtf", "lstm"] | None = None,
    width: int = 40,
    rate: float = 0.01,
    soap: bool = True,
) -> None:
    """Args:
    archive: a zip of the data set's WAV files.
    out: a new folder for the audio and the model.
    width: the LSTM's. So are the learning rate and the choice of SOAP over Adam.
    """
    out.mkdir(parents=True)
    dry = {name: speech(archive, name == "test") for name in ("train", "test")}
    wet = {name: pedal(x) for name, x in dry.items()}
    for name in dry:
        soundfile.write(out / f"{name}-dry.wav", dry[name], RATE, "FLOAT")
        soundfile.write(out / f"{name}-wet.wav", wet[name], RATE, "FLOAT")
    split, predictions = len(dry["train"]) * 9 // 10, {}
    if only != "lstm":
        target = (str(out / "train-wet.wav"),)
        model = fit_signal(
            FitSignal(out / "train-dry.wav", target=target, out=out / "model", minutes=minutes)
        )
        for name in dry:
            run_signal(model, out / f"{name}-dry.wav", out / f"{name}-predicted.wav")
        predictions["Spirula"] = {n: soundfile.read(out / f"{n}-predicted.wav")[0] for n in dry}
    if only != "rtf":
        torch.manual_seed(0)
        inputs = {n: torch.tensor(x / dry["train"].std()).float()[:, None] for n, x in dry.items()}
        targets = torch.tensor(wet["train"] / wet["train"].std()).float()[:, None]
        lstm = fit_lstm(inputs["train"][:split], targets[:split], minutes, width, rate, soap)
        with torch.no_grad():
            predictions["LSTM"] = {
                n: lstm(x[None]).flatten().numpy() * wet["train"].std() for n, x in inputs.items()
            }
    for name, y in predictions.items():
        validation = error_to_signal(y["train"][split:], wet["train"][split:])
        test = error_to_signal(y["test"], wet["test"])
        print(f"{name}: {validation:.2e} in validation, {test:.2e} on another speaker")


if __name__ == "__main__":
    tyro.cli(main)
