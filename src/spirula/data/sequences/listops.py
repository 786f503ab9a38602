"""ListOps (Nangia and Bowman, 2018): nested operations on digits, at Long Range Arena sizes."""

import random
import statistics
from collections.abc import Callable
from pathlib import Path

from spirula.files import atomic_path

OPERATIONS: dict[str, Callable[[list[int]], int]] = {
    "[MIN": min,
    "[MAX": max,
    "[MED": lambda values: int(statistics.median(values)),
    "[SM": lambda values: sum(values) % 10,
}
IDS = {word: index for index, word in enumerate([*"0123456789", *OPERATIONS, "]"])}
FILES = {"train": "basic_train.tsv", "validation": "basic_val.tsv", "test": "basic_test.tsv"}

_DEEPEST, _MOST_ARGUMENTS, _NESTING = 10, 10, 0.25


def write_listops(
    folder: Path,
    counts: tuple[int, int, int] = (96_000, 2_000, 2_000),
    lengths: tuple[int, int] = (500, 2_000),
    seed: int = 0,
) -> None:
    """Generate the ListOps task of the Long Range Arena. No expression appears twice.

    Args:
        folder: Where to write the training, validation and test files.
        counts: The number of expressions in each of the three.
        lengths: The bounds, both exclusive, on the number of tokens in an expression.
        seed: The random seed.
    """
    draw, seen = random.Random(seed), set[int]()
    for name, count in zip(FILES.values(), counts, strict=True):
        with atomic_path(folder / name) as path, path.open("w", encoding="utf-8") as file:
            file.write("Source\tTarget\n")
            goal = len(seen) + count
            while len(seen) < goal:
                words: list[str] = []
                value = _grow(draw, 1, words)
                if (
                    lengths[0] < len(words) < lengths[1]
                    and hash(text := " ".join(words)) not in seen
                ):
                    seen.add(hash(text))
                    file.write(f"{text}\t{value}\n")


def _grow(draw: random.Random, depth: int, words: list[str]) -> int:
    """Append an expression to `words`, and return its value."""
    if depth >= _DEEPEST or draw.random() > _NESTING:
        words.append(str(digit := draw.randrange(10)))
        return digit
    words.append(operation := draw.choice(list(OPERATIONS)))
    values = [_grow(draw, depth + 1, words) for _ in range(draw.randint(2, _MOST_ARGUMENTS))]
    words.append("]")
    return OPERATIONS[operation](values)
