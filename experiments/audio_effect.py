"""Learn a real guitar amplifier, with `fit signal` or with a rival network.

The recording is of a Marshall JVM410H, by Miklanek, Wright, Välimäki and Schimmel (2023). A rival
gets the rows, the loss and the schedule that `fit signal` uses, and keeps its best weights on the
same validation rows. Give it the seconds that `fit signal` took, on an otherwise idle machine.
"""

import copy
import json
import runpy
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import soundfile
import torch
import tyro
from torch import Tensor, nn

from spirula.tasks import FitSignal, fit_signal
from spirula.tasks.signal.runs import Run, Runs
from spirula.tasks.signal.windows import audio_loss, emphasised
from spirula.training.optimizers import rise_and_fall
from spirula.training.soap import SOAP

Rival = Literal["a2-full", "a2-lite", "lstm"]
NAM_LEVEL = 10 ** (-18 / 20)  # the RMS to which NAM's trainer brings a target
VALIDATIONS = 4


class LSTM(nn.Module):
    """The usual model of an amplifier (Wright et al., 2019): one layer, and a path around it."""

    lead, window, batch_size = 512, 512, 16

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, width, batch_first=True), nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        """The outputs after the lead, which only sets the state."""
        with torch.no_grad():
            state = self.lstm(x[:, : self.lead])[1]
        return x[:, self.lead :] + self.head(self.lstm(x[:, self.lead :], state)[0])


class WaveNet(nn.Module):
    """One of Neural Amp Modeler's default networks, with its trainer's window."""

    window, batch_size = 8192, 1

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.lead = network, network.receptive_field - 1

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x[..., 0], pad_start=False)[..., None] / NAM_LEVEL


def read(folder: Path) -> list[Run]:
    names = sorted(path.name for path in (folder / "dry").iterdir())
    return [
        tuple(soundfile.read(folder / side / name, always_2d=True)[0] for side in ("dry", "wet"))
        for name in names
    ]


def fit_rival(model: nn.Module, runs: Runs, seconds: float, soap: bool, rate: float) -> dict:
    """Train it in place, and return its steps and its best error-to-signal ratio in validation."""
    x = [torch.tensor(np.pad(u, [(model.lead, 0), (0, 0)])).float() for u in runs.x]
    y = [torch.tensor(runs.training_targets(place)).float() for place in range(len(x))]
    weights, best, steps = list(model.parameters()), (np.inf, {}), 0
    optimizer = SOAP([{"params": weights}], rate) if soap else torch.optim.Adam(weights, fused=True)

    @torch.no_grad()
    def validate() -> float:
        predicted = [model(x[i][None, r.start : r.stop + model.lead])[0] for i, r in runs.held]
        measured = np.concatenate([runs.y[i][rows] for i, rows in runs.held])
        return error_to_signal(torch.cat(predicted).numpy(), measured)

    spent = 0.0  # without the validations, though `fit signal` pays for its own
    for stop in np.linspace(0, seconds, VALIDATIONS + 1)[1:]:
        start = time.monotonic() - spent
        while (spent := time.monotonic() - start) < stop:
            for group in optimizer.param_groups:
                group["lr"] = rate * rise_and_fall(spent / seconds)
            places = torch.randint(len(x), (model.batch_size,)).tolist()
            firsts = [(i, int(torch.randint(len(y[i]) - model.window, ()))) for i in places]
            inputs = torch.stack([x[i][t : t + model.lead + model.window] for i, t in firsts])
            targets = torch.stack([y[i][t : t + model.window] for i, t in firsts])
            if targets.isnan().all():
                continue
            optimizer.zero_grad()
            audio_loss((model(inputs) - targets).where(targets.isfinite(), 0)).backward()
            nn.utils.clip_grad_norm_(weights, 1)
            optimizer.step()
            steps += 1
        if (error := validate()) < best[0]:
            best = error, copy.deepcopy(model.state_dict())
    model.load_state_dict(best[1])
    return {"steps": steps, "validation_esr": best[0]}


def error_to_signal(predicted: np.ndarray, target: np.ndarray) -> float:
    return float(np.sum((predicted - target) ** 2) / np.sum(target**2))


@torch.no_grad()
def score(predict: Callable[[Tensor], Tensor], runs: list[Run]) -> dict[str, float]:
    predicted = torch.cat([predict(torch.tensor(u[None]).float()) for u, _ in runs], dim=1)
    measured = torch.tensor(np.concatenate([y for _, y in runs])[None])
    return {
        "esr": error_to_signal(predicted.numpy(), measured.numpy()),
        "emphasised_esr": error_to_signal(*(emphasised(y).numpy() for y in (predicted, measured))),
    }


def main(
    data: Path,
    /,
    out: Path,
    seed: int = 0,
    blocks: int | None = None,
    state_size: int | None = None,
    rival: Rival | None = None,
    seconds: float = 60,
    soap: bool = True,
    rate: float = 0.004,
    nam: Path | None = None,
    test: bool = True,
) -> None:
    """Args:
    data: a folder with train/ and test/, each of which has dry/ and wet/ clips.
    out: a new folder for the model.
    blocks: as in `fit signal`. So is the state size.
    rival: train this instead, for so many seconds, with SOAP or Adam at this learning rate.
    nam: a Python file whose a2(full) builds Neural Amp Modeler's networks.
    test: score the test clips. Leave it off while choosing settings.
    """
    train, start = data / "train", time.monotonic()
    if rival is None:
        sizes = {"blocks": blocks, "state_size": state_size}
        options = FitSignal(train / "dry", target=train / "wet", out=out, seed=seed, **sizes)
        predict = model = fit_signal(options)
        weights, figures = model.networks.parameters(), {"seconds": time.monotonic() - start}
    else:
        out.mkdir(parents=True)
        torch.manual_seed(seed)
        is_full, runs = rival == "a2-full", Runs(read(train), 0.1, is_audio=True)
        model = LSTM() if rival == "lstm" else WaveNet(runpy.run_path(nam)["a2"](is_full))
        figures = {"seconds": seconds, **fit_rival(model, runs, seconds, soap, rate)}
        torch.save(model.state_dict(), out / "weights.pt")
        weights = model.parameters()

        def predict(x: Tensor) -> Tensor:
            scaled = nn.functional.pad(x / runs.input_spread.item(), (0, 0, model.lead, 0))
            return model(scaled) * runs.target_spread.item()

    figures["parameters"] = sum(weight.numel() for weight in weights)
    print(json.dumps(figures | (score(predict, read(data / "test")) if test else {})))


if __name__ == "__main__":
    tyro.cli(main)
