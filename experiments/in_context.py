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
from spirula.models.plain_fits import ridge_regression
from spirula.tasks import FitFewShot, evaluate_fewshot, fit_fewshot
from spirula.tasks.few_shot.tables import read_pool
from spirula.training.optimizers import make_optimizer, rise_and_fall

Transformers = tuple[tuple[int, int, float], ...]

SHOTS, ROWS, EPISODES = 12, 24, 4000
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


def draw_tasks(draw: Any, random: np.random.Generator, count: int) -> list[torch.Tensor]:
    """Inputs and targets, each (count, ROWS, channels). The first SHOTS rows are the examples."""
    rows = draw_task_rows(draw, random, count)
    return [torch.from_numpy(v).float().view(count, ROWS, -1) for v in (rows.x, rows.y)]


def fit_transformer(draw: Any, seconds: float, width: int, layers: int, rate: float) -> Any:
    """Its predictions as a function, after so much CPU time with the fit's optimiser and loss."""
    torch.manual_seed(0)
    random = np.random.default_rng(1)
    sample = draw_tasks(draw, random, 1000)
    (x_scale, y_scale), model = (
        map(torch.std, sample),
        Transformer(sample[0].shape[2], width, layers),
    )
    optimizer, start = (
        make_optimizer(model, "soap", rate, FitFewShot.weight_decay),
        time.process_time(),
    )
    while (done := (time.process_time() - start) / seconds) < 1:
        for group in optimizer.param_groups:
            group["lr"] = rate * rise_and_fall(done)
        x, y = draw_tasks(draw, random, 32)
        optimizer.zero_grad()
        errors = model(x / x_scale, y / y_scale) - y[:, SHOTS:] / y_scale
        errors.square().mean().sqrt().backward()
        optimizer.step()
    return lambda x, y: model(x / x_scale, y / y_scale) * y_scale


def compare_with_transformers(
    model: Any, draw: Any, seconds: float, settings: Transformers
) -> None:
    """Score everything on the same 10,000 new tasks."""
    test = draw_tasks(draw, np.random.default_rng(2), 10_000)

    @torch.no_grad()
    def show(name: str, predict: Any) -> None:
        batches = zip(*(part.split(200) for part in test), strict=True)
        errors = torch.cat([(predict(x, y) - y[:, SHOTS:]).square().mean(1) for x, y in batches])
        print(f"{name}: MSE {errors.mean():.2g}, median task {errors.median():.2g}", flush=True)

    def predict(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        vectors = model.embed(x.flatten(0, 1)).view_as(x)
        return model.predict(vectors[:, :SHOTS], y[:, :SHOTS], vectors[:, SHOTS:])[..., :1]

    show("The model", predict)
    model.trust.fill_(1)
    show("Its SNAIL alone", predict)
    model.restart()
    show("Untrained", predict)
    for setting in settings:
        show(f"Transformer {setting}", fit_transformer(draw, seconds, *setting))


def best_ridge(model: Any, table: Path) -> float:
    """The RMSE of the ridge whose penalties do best on the scored days, as no user could know."""
    random, errors = np.random.default_rng(0), []
    pool = read_pool(model, table, model.shots)
    x, y, queries, answers = pool.gather(
        pool.draw(random, EPISODES, model.shots, 8), torch.device("cpu")
    )
    for penalties in itertools.product(np.logspace(-1, 2, 10), (1e-6, 0.1, 0.3, 1, 3)):
        found = ridge_regression(x, model.residuals(x, y), queries, torch.tensor(penalties))
        errors.append(float((model.restore(queries, found) - answers).square().mean().sqrt()))
    return min(errors)


def main(
    task: Literal["air", "sinusoid", "linear", "rule", "loud-noise", "own-features"],
    /,
    out: Path,
    data: Path | None = None,
    split: Literal["validation", "test"] = "test",
    transformers: Transformers = ((32, 3, 0.008), (32, 3, 0.016), (32, 2, 0.008), (16, 4, 0.016)),
    stack: str | None = None,
    steps: int | None = None,
    seed: int = 0,
) -> None:
    """Args:
    out: a new folder, for the model and the generated data.
    data: for air, the file AirQualityUCI.csv.
    transformers: the width, layers and learning rate of each one to train on sinusoids and lines.
    """
    out.mkdir(parents=True)
    options: dict[str, Any] = {"shots": 5, "stack": stack, "steps": steps, "seed": seed}
    if task == "air":
        assert data, "Name the table with --data."
        training, test = write_days(data, out, split)
        options |= {"task": "Date", "target": AIR_TARGET}
    elif task in ("loud-noise", "own-features"):
        training = write_classes(out / "known.npz", task, 200, 0)
        test = write_classes(out / "unseen.npz", task, 100, 1 if split == "test" else 2)
    else:
        training = test = globals()[task]
        options["shots"] = SHOTS
    start = time.process_time()
    model = fit_fewshot(training, out=out / "model", **options)
    seconds = time.process_time() - start
    print(f"{task}: {seconds:.0f} s of CPU, trust {float(model.trust):.2f}")
    print(evaluate_fewshot(model, test, shots=options["shots"], episodes=EPISODES), flush=True)
    if task in ("sinusoid", "linear"):
        compare_with_transformers(model, test, seconds, transformers)
    elif task == "air":
        print(f"The ridge with penalties tuned on the scored days: {best_ridge(model, test):.4g}")
        model.trust.fill_(1)
        print(f"SNAIL alone: {evaluate_fewshot(model, test, episodes=EPISODES)['rmse']:.4g}")


if __name__ == "__main__":
    tyro.cli(main)
