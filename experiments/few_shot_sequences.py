"""New words and gestures from one or five examples, beside nearest neighbours under DTW."""

import time
import zipfile
from pathlib import Path
from typing import Literal

import numpy as np
import scipy.fft
import torch
import tyro

from spirula.data.sequences import read_examples
from spirula.models.sequence_embedding import _log_mel
from spirula.tasks import FitFewShot, evaluate_fewshot, fit_fewshot
from spirula.tasks.few_shot.episodes import draw_episodes

EPISODES = 4000


def write_words(archive: Path, out: Path, split: str) -> list[Path]:
    """Of UCR's FiftyWords, every third class tests. For choices, a third of the others does."""
    with zipfile.ZipFile(archive) as files:
        texts = [files.read(f"report/FiftyWords_{part}.tsv").decode() for part in ("TRAIN", "TEST")]
    parts: list[list[str]] = [[], []]
    for line in "\n".join(texts).split("\n"):
        label = int(float(line.split()[0])) if line.strip() else None
        if label is not None and (split == "test" or label % 3):
            parts[label % 3 == 0 if split == "test" else label % 9 in (1, 5)].append(line)
    paths = [out / "known.tsv", out / "unseen.tsv"]
    for path, lines in zip(paths, parts, strict=True):
        path.write_text("\n".join(lines) + "\n")
    return paths


def write_digits(folder: Path, out: Path, split: str) -> list[Path]:
    """Digits 0 to 4 train and validate. The others test, by the test or the training recordings."""
    last = "test" if split == "test" else "train"
    parts = {"known": ("train", "01234"), "unseen": (last, "56789"), "held": ("test", "01234")}
    for name, (archive, digits) in parts.items():
        with zipfile.ZipFile(folder / f"{archive}.zip") as files:
            chosen = [x for x in files.namelist() if Path(x).parent.name in set(digits)]
            files.extractall(
                out / name, chosen[:: 9 if name == "unseen" and last == "train" else 1]
            )
    return [out / name for name in parts]


def dtw(sequences: list[torch.Tensor], window: float, squared: bool) -> np.ndarray:
    """All pairs' distances for the mean step, within a band of this share of the length."""
    lengths = torch.tensor([len(x) for x in sequences])
    padded = torch.nn.utils.rnn.pad_sequence(sequences)  # (time, count, channels)
    size, count = padded.shape[:2]
    reach, found = round(window * size), torch.zeros(count, count)
    above = torch.full((size + 1, count, count), torch.inf)
    above[0] = 0
    for i in range(size):
        first, last = max(0, i - reach), min(size, i + reach + 1)
        costs = torch.cdist(padded[i][None], padded[first:last]) ** (1 + squared)
        row = torch.full_like(above, torch.inf)
        for j, cost in enumerate(costs, first):
            row[j + 1] = cost + above[j].minimum(above[j + 1]).minimum(row[j])
        ends, above = lengths == i + 1, row
        found[ends] = row[lengths, :, torch.arange(count)].T[ends]
    return (found / (lengths + lengths[:, None])).numpy()


def score_dtw(path: Path, ways: int) -> dict[int, float]:
    """For 1 and 5 shots, the best of several forms of DTW, on the episodes that `eval` draws."""
    examples = sorted(read_examples(path), key=lambda example: str(example.label))
    counts = np.unique([str(example.label) for example in examples], return_counts=True)[1]
    series = [torch.tensor(example.parts[0]).float() for example in examples]
    if rate := examples[0].sample_rate:
        spectra = [_log_mel(x[:, 0], rate, rate / 2).numpy() for x in series]
        cepstra = [torch.tensor(scipy.fft.dct(x, norm="ortho")[:, :13]) for x in spectra]
        centred = [x - x.mean(0) for x in cepstra]
        forms = cepstra, [x[:, 1:] for x in cepstra], centred, [x / x.std(0) for x in centred]
        tables = [dtw(form, 1, False) for form in forms]
    else:
        tables = [dtw(series, window, True) for window in (0.03, 0.06, 0.12, 0.2)]
    scores = {}
    for shots in (1, 5):
        drawn = draw_episodes(np.random.default_rng(0), counts, EPISODES, ways, shots, 1)
        nearest = [t[drawn.queries[:, :, None], drawn.support[:, None]].argmin(2) for t in tables]
        right = [np.take_along_axis(drawn.labels, found, 1) == drawn.answers for found in nearest]
        scores[shots] = float(np.mean(right, (1, 2)).max())
    return scores


def main(
    task: Literal["words", "digits"],
    data: Path,
    /,
    out: Path,
    split: Literal["validation", "test"] = "test",
    seed: int = 0,
) -> None:
    """Args:
    data: for words, a zip with report/FiftyWords_{TRAIN,TEST}.tsv. For digits, a folder with the
        Free Spoken Digit Dataset's train.zip and test.zip, which have a folder for each digit.
    out: a new folder, for the model and the split data.
    """
    out.mkdir(parents=True)
    known, unseen, *held = (write_words if task == "words" else write_digits)(data, out, split)
    start = time.process_time()
    options = FitFewShot(known, out=out / "model", validation=next(iter(held), None), seed=seed)
    model = fit_fewshot(options)
    print(f"{task}: {time.process_time() - start:.0f} s of CPU")
    for shots, baseline in score_dtw(unseen, model.ways).items():
        print(
            evaluate_fewshot(model, unseen, shots=shots, episodes=EPISODES), f"DTW {baseline:.4f}"
        )


if __name__ == "__main__":
    tyro.cli(main)
