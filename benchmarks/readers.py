"""Reading and writing files, against NumPy's and soundfile's own readers and bare Polars."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars
import soundfile
from common import print_machine, print_row, print_target, run_benchmark, side_by_side

from spirula.data.records import read_record
from spirula.data.sequences import read_examples
from spirula.data.writers import write_blocks

Call = Callable[[], object]
SMALL, LARGE = 2000, 500_000
LEAST_LEAD = 1.5  # over loadtxt, on the large tables


class Case(NamedTuple):
    name: str
    ours: Call
    other: str
    theirs: Call
    polars: Call | None = None  # when told the layout, and checking nothing


def record_cases(folder: Path, rows: int) -> Iterator[Case]:
    values = np.random.default_rng(0).normal(size=(rows, 2)).astype(np.float32) / 8
    timed = np.column_stack([np.arange(rows, dtype=np.float32) / 1024, values])

    def table(name: str, separator: str, number: str) -> Case:
        np.savetxt(path := folder / name, timed, number, separator, header=separator.join("tuy"))
        path.write_text(path.read_text().removeprefix("# "))
        return Case(
            f"read {path.suffix}, {rows:,} rows",
            partial(read_record, path, ["u", "y"]),
            "loadtxt",
            partial(np.loadtxt, path, delimiter=separator, skiprows=1, usecols=(1, 2)),
            lambda: polars.read_csv(path, separator=separator, columns=["u", "y"]).to_numpy(),
        )

    yield table("record.csv", ",", "%.9g")
    yield table("record.txt", " ", "%.18e")
    yield Case(
        f"write .csv, {rows:,} rows",
        partial(write_blocks, folder / "out.csv", ["t", "u", "y"], [timed], overwrite=True),
        "savetxt",
        partial(np.savetxt, folder / "plain.csv", timed, "%.9g", ","),
        lambda: polars.DataFrame(timed).write_csv(folder / "plain.csv"),
    )
    np.savez(npz := folder / "record.npz", u=values)
    yield Case(
        f"read .npz, {rows:,} rows",
        partial(read_record, npz, ["u"]),
        "load",
        lambda: np.load(npz)["u"].astype(float),
    )
    soundfile.write(wav := folder / "record.wav", values, 8000)
    yield Case(
        f"read .wav, {rows:,} rows",
        partial(read_record, wav, None),
        "soundfile",
        partial(soundfile.read, wav),
    )


def sequence_case(folder: Path, count: int, steps: int) -> Case:
    values = np.random.default_rng(0).normal(size=(count, steps)) / 8
    table = np.column_stack([np.arange(count) % 4, values])
    np.savetxt(path := folder / "sequences.tsv", table, "%.7g", "\t")
    return Case(
        f"read {count:,} sequences of {steps:,}",
        lambda: list(read_examples(path)),
        "loadtxt",
        partial(np.loadtxt, path),
        lambda: polars.read_csv(path, separator="\t", has_header=False).to_numpy(),
    )


def cases(folder: Path) -> Iterator[tuple[Case, bool]]:
    """Each case, and whether it is large."""
    for rows in (SMALL, LARGE):
        yield from ((case, rows == LARGE) for case in record_cases(folder, rows))
    for count, steps in ((20, 300), (25_000, 60), (5000, 300), (300, 5000)):
        yield sequence_case(folder, count, steps), count * steps > LARGE


def main() -> None:
    """Only the cases whose names have one of the arguments, if any are given."""
    print_machine()
    print_row(["path", "Spirula, ms", "alternative", "its ms", "lead", "Polars, ms"], header=True)
    leads = []
    with tempfile.TemporaryDirectory() as folder:
        for case, is_large in cases(Path(folder)):
            if sys.argv[1:] and not any(word in case.name for word in sys.argv[1:]):
                continue
            calls = [case.ours, case.theirs, *filter(None, [case.polars])]
            times = list(side_by_side({str(n): x for n, x in enumerate(calls)}, 0.08).values())
            ours, theirs, *bare = (f"{time * 1e3:,.2f}" for time in times)
            lead = times[1] / times[0]
            print_row([case.name, ours, case.other, theirs, f"{lead:.1f}x", "".join(bare)])
            leads += [lead] * (is_large and case.other == "loadtxt")
    print_target("\nLeast lead over loadtxt", min(leads, default=np.nan), least=LEAST_LEAD)


if __name__ == "__main__":
    run_benchmark(main)
