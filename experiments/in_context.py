"""Few-shot tasks on which SNAIL's own learning counts, each beside its baselines."""

import csv
import itertools
import time
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from torch import nn

from spirula.data.task_tables import draw_task_rows, read_task_rows
from spirula.tasks import FitFewShot, evaluate_fewshot, fit_fewshot
from spirula.training.optimizers import make_optimizer, rise_and_fall

SHOTS, ROWS = 12, 24
SENSORS = "PT08.S1(CO)", "PT08.S2(NMHC)", "PT08.S3(NOx)", "PT08.S4(NO2)", "PT08.S5(O3)"
AIR_INPUTS, AIR_TARGET = (*SENSORS, "T", "RH", "AH"), "NO2(GT)"


def sinusoid(random: np.random.Generator) -> tuple[Any, Any]:
    x = random.uniform(-5, 5, ROWS)
    return x, random.uniform(0.1, 5) * np.sin(x + random.uniform(0, np.pi))


def linear(random: np.random.Generator) -> tuple[Any, Any]:
    x = random.normal(size=(ROWS, 4))
    return x, x @ random.normal(size=4)


def rule(random: np.random.Generator) -> tuple[Any, Any]:
    """The label is the sign of one of 8 features."""
    x = random.normal(size=(ROWS, 8))
    return x, (x[:, random.integers(8)] > 0).astype(int)


def write_classes(path: Path, kind: str, classes: int, seed: int) -> Path:
    """20 examples a class. 8 of 32 features hold it: the same 8 in all, or 8 of its own."""
    random, y = np.random.default_rng(seed), np.arange(classes).repeat(20)
    centres, noise = random.normal(size=(classes, 32))[y], random.normal(size=(len(y), 32))
    if kind == "loud-noise":
        x = np.where(np.arange(32) < 8, centres + 0.2 * noise, 1.5 * noise)
    else:
        is_fixed = random.random((classes, 32)).argsort(1) < 8
        x = np.where(is_fixed[y], centres + 0.05 * noise, noise)
    np.savez(path, x=x, y=y)
    return path


def write_days(table: Path, out: Path, split: str) -> list[Path]:
    """The days with 12 whole rows. The last 81 test, and the 60 before them are for choices."""
    rows = read_task_rows(table, "Date", AIR_INPUTS, [AIR_TARGET], missing=-200)
    whole = rows.has_inputs & rows.has_targets
    days = np.flatnonzero(np.bincount(rows.owners[whole]) >= 12)
    parts = (days[:-81], days[-81:]) if split == "test" else (days[:-141], days[-141:-81])
    paths = [out / "earlier.csv", out / "later.csv"]
    for path, part in zip(paths, parts, strict=True):
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["Date", *AIR_INPUTS, AIR_TARGET])
            for row in np.flatnonzero(whole & np.isin(rows.owners, part)):
                writer.writerow([rows.task_names[rows.owners[row]], *rows.x[row], *rows.y[row]])
    return paths


class Transformer(nn.Module):
    """A step is x, y and a flag. As in SNAIL, each attends to all the examples."""

    def __init__(self, features: int, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Linear(features + 2, width)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", 1e-5, True, True)
            for _ in range(layers)
        )
        self.head = nn.Linear(width, 1)

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        is_example = torch.arange(ROWS) < SHOTS
        known = torch.cat([y, torch.ones_like(y)], 2) * is_example[:, None]
        hidden = self.embed(torch.cat([x, known], 2))
        for layer in self.layers:
            hidden = layer(hidden, ~is_example.expand(ROWS, -1))
        return self.head(hidden[:, SHOTS:])


def transformer_mse(draw: Any, seconds: float, width: int, layers: int) -> tuple[float, int]:
    """Its test error and its steps, after so much CPU time with the fit's optimiser and loss."""

    def tasks(count: int) -> list[torch.Tensor]:
        rows = draw_task_rows(draw, random, count)
        return [torch.from_numpy(v).float().view(count, ROWS, -1) for v in (rows.x, rows.y)]

    def mse(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return (model(x / x_scale, y / y_scale) - y[:, SHOTS:] / y_scale).square().mean()

    torch.manual_seed(0)
    random = np.random.default_rng(1)
    test = tasks(10_000)
    (x_scale, y_scale), model = map(torch.std, test), Transformer(test[0].shape[2], width, layers)
    rate, start = FitFewShot.learning_rate, time.process_time()
    optimizer = make_optimizer(model, "soap", rate, FitFewShot.weight_decay)
    for step in itertools.count():
        if (done := (time.process_time() - start) / seconds) >= 1:
            with torch.no_grad():
                return float(mse(*test) * y_scale**2), step
        for group in optimizer.param_groups:
            group["lr"] = rate * rise_and_fall(done)
        optimizer.zero_grad()
        mse(*tasks(32)).sqrt().backward()
        optimizer.step()
    raise AssertionError


def main(
    task: Literal["air", "sinusoid", "linear", "rule", "loud-noise", "own-features"],
    /,
    out: Path,
    data: Path | None = None,
    split: Literal["validation", "test"] = "test",
    transformers: tuple[tuple[int, int], ...] = ((32, 3),),
    steps: int | None = None,
    seed: int = 0,
) -> None:
    """Args:
    out: a new folder, for the model and the generated data.
    data: for air, the file AirQualityUCI.csv.
    transformers: the width and the layers of each one to compare with, on sinusoids and lines.
    """
    out.mkdir(parents=True)
    options: dict[str, Any] = {"shots": 5}
    if task == "air":
        assert data, "Name the table with --data."
        training, test = write_days(data, out, split)
        options |= {"task": "Date", "target": AIR_TARGET}
    elif task in ("loud-noise", "own-features"):
        training = write_classes(out / "known.npz", task, 200, 0)
        test = write_classes(out / "unseen.npz", task, 100, 1 if split == "test" else 2)
    else:
        training = test = globals()[task]
        options = {"shots": SHOTS}
    start = time.process_time()
    model = fit_fewshot(FitFewShot(training, out=out / "model", steps=steps, seed=seed, **options))
    seconds = time.process_time() - start
    print(f"{task}: {seconds:.0f} s of CPU, trust {float(model.trust):.2f}")
    print(evaluate_fewshot(model, test, shots=options["shots"], episodes=4000), flush=True)
    if task in ("air", "sinusoid", "linear"):
        model.trust.fill_(1)
        rmse = evaluate_fewshot(model, test, episodes=4000)["rmse"]
        print(f"SNAIL without the ridge: RMSE {rmse:.4g}, MSE {rmse**2:.3g}", flush=True)
    for sizes in transformers if task in ("sinusoid", "linear") else ():
        mse, count = transformer_mse(test, seconds, *sizes)
        print(f"Transformer {sizes}: RMSE {mse**0.5:.4g}, MSE {mse:.3g} in {count} steps")


if __name__ == "__main__":
    tyro.cli(main)
