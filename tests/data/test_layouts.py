"""Tables in random layouts read back, as records, through a pipe and as sequences."""

import csv
import io
import os
import random

import numpy as np
import pytest
from helpers import LivePipe

from spirula.data import text_files
from spirula.data.pipes import read_lines
from spirula.data.records import read_record
from spirula.data.sequences import read_examples
from spirula.data.tables import regular
from spirula.data.tables import text as text_tables

SEEDS = range(int(os.environ.get("SPIRULA_LAYOUTS", "100")))


class Layout:
    """One way of saving a table."""

    def __init__(self, seed, monkeypatch):
        self.random = random.Random(seed)
        pick = self.pick = self.random.choice
        self.separator, self.mark = pick([",.", ";,", ";.", "\t.", "\t,", " .", "|.", ",,"])
        self.form = pick(["{!r}", "{:.4f}", "{:.6E}", "{:+.2f}", "{:g}"])
        self.minus = pick("---\N{MINUS SIGN}")
        monkeypatch.setattr(text_files, "READ_BYTES", pick([300, 2**16]))
        monkeypatch.setattr(text_tables, "LONG_STRETCH", pick([16, 2**12]))
        monkeypatch.setattr(regular, "MANY_COLUMNS", pick([3, 128]))

    def maybe(self, *rows):
        return list(rows) if self.random.random() < 0.3 else []

    def numbers(self, count):
        """Values, and the cells that spell them."""
        texts = [self.form.format(self.random.gauss(0, 30)) for _ in range(count)]
        cells = [text.replace(".", self.mark).replace("-", self.minus) for text in texts]
        return list(map(float, texts)), cells

    def save(self, rows, width):
        pick, text = self.pick, io.StringIO()
        quoting = pick([csv.QUOTE_MINIMAL] * 3 + [csv.QUOTE_ALL])
        end = pick(["\n", "\r\n", "\r"])
        writer = csv.writer(text, delimiter=self.separator, quoting=quoting, lineterminator=end)
        is_sheet = self.separator != " " and pick([True, False])
        trailing = self.maybe("") if self.separator != " " else []
        for row in rows:
            writer.writerow(
                row + [""] * (width - len(row)) * is_sheet * bool(row) + trailing * bool(row)
            )
        content = text.getvalue()
        if '"' not in content and self.maybe(0):
            content = content.replace(self.separator, pick(["{} ", " {} "]).format(self.separator))
        content = pick([content, content + end, content.removesuffix(end)])
        return content.encode(pick(["utf-8", "utf-8-sig", "utf-16"]))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_record_reads_back(seed, tmp_path, monkeypatch):
    layout = Layout(seed, monkeypatch)
    pick, maybe, width = layout.pick, layout.maybe, layout.pick([2, 3, 7])
    names = [pick(["CH{}", "Größe_{}", "probe {}"]).format(n) for n in range(width)]
    lead, time = pick(
        [
            ("Time", lambda n: str(n / 8).replace(".", layout.mark)),
            ("n", str),
            ("when", lambda n: f"01.02.2024 10:{n // 60:02}:{n % 60:02}"),
        ]
    )
    values, cells = zip(*(layout.numbers(width) for _ in range(pick([4, 30, 300]))), strict=True)
    note = maybe("fine")
    body = [[time(n), *row, *note] for n, row in enumerate(cells)]
    body[2:2] = maybe([]) + maybe(["# checked at 10"])
    settings = [["Probe attenuation", *["10"] * width], ["Record length", "2000"]]
    rows = [
        *maybe(["Rig 4: second run"], []),
        *maybe(["Trigger source", names[1]], *settings),
        [lead, *names, *["Comment"] * len(note)],
        *maybe(["s" if lead == "Time" else "-", *[pick(["V", "[bar]", "Volt"])] * width]),
        *maybe(*settings),
        *body,
        *maybe(["Mean", *cells[0]], ["Max", *cells[1]]),
        *maybe([], ["End of log"]),
    ]
    (path := tmp_path / "a.csv").write_bytes(layout.save(rows, 1 + width + len(note)))
    chosen = layout.random.sample(range(width), pick([1, 2]))
    expected, wanted = np.array(values)[:, chosen], [names[n] for n in chosen]
    np.testing.assert_array_equal(read_record(path, wanted), expected)
    if rows[-1] != ["End of log"]:  # which a pipe takes for a bad line
        blocks = read_lines(io.BytesIO(path.read_bytes()), len(wanted), wanted, needs_header=True)
        np.testing.assert_array_equal(np.concatenate(list(blocks)), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_serial_monitor_reads_back(seed, tmp_path, monkeypatch):
    layout = Layout(seed, monkeypatch)
    layout.mark, layout.minus = ".", "-"
    pick, maybe, width = layout.pick, layout.maybe, layout.pick([1, 2, 5])
    names = [pick(["u{}", "Temp_{}", "Größe {}"]).format(n) for n in range(width)]
    values, cells = zip(*(layout.numbers(width) for _ in range(pick([6, 60]))), strict=True)
    separator, end = pick([",", ", ", " ", "\t"]), pick(["\n", "\r\n"])
    pair = pick(["{}:{}", "{}: {}", "{}={}", "{} = {} V", None])
    if pair:
        lines = [separator.join(map(pair.format, names, row)) for row in cells]
        if width > 1:  # the port may be opened in mid-line
            lines = maybe(lines[0][lines[0].index(cells[0][-2]) :]) + lines
    else:
        names = [name.replace(" ", "") for name in names]
        lines = list(map(separator.join, [names, *cells]))
    lines = maybe("Sensor v2 ready", "") + maybe("rate=100") + lines
    if not pair or maybe(0):  # lines that arrive together share a stamp
        lines = [f"12:00:{n // 7:02}.123 -> {line}" for n, line in enumerate(lines)]
    (path := tmp_path / "a.txt").write_bytes(content := (end.join(lines) + end).encode())
    chosen = layout.random.sample(range(width), pick([1, width]))
    expected, wanted = np.array(values)[:, chosen], [names[n] for n in chosen]
    np.testing.assert_array_equal(read_record(path, wanted), expected)
    for pipe in io.BytesIO(content), LivePipe(content.decode()):
        blocks = read_lines(pipe, len(wanted), wanted, needs_header=True)
        np.testing.assert_array_equal(np.concatenate(list(blocks)), expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_sequences_read_back(seed, tmp_path, monkeypatch):
    layout = Layout(seed, monkeypatch)
    pick, maybe, steps = layout.pick, layout.maybe, layout.pick([3, 12, 80])
    classes = pick([["1", "2"], ["-1", "1"], ["кот", "пес"], ["class A", "class B", "max"]])
    header = pick([None, "t{}", "{}", "4{:02}"])
    identifier = maybe(pick(["sample_id", "Unnamed: 0", "subject"])) if header else []
    is_last, padding = header and maybe(0), pick(["NaN", "NaN" if layout.separator == " " else ""])

    def row(name, label, cells):
        cells = cells + [padding] * (steps - len(cells))
        return [name] * len(identifier) + ([*cells, label] if is_last else [label, *cells])

    expected, rows = [], maybe(["Spectra of the second batch"], [])
    if header:
        rows.append(row("".join(identifier), "Label", list(map(header.format, range(steps)))))
    for n in range(pick([6, 60])):
        values, cells = layout.numbers(steps - pick([0, 0, 1]))
        expected.append((classes[n % len(classes)], values))
        rows.append(row(str(n), expected[-1][0], cells))
    rows += maybe([], ["Average", *row("0", "0", layout.numbers(steps)[1])[1:]])
    (path := tmp_path / "a.csv").write_bytes(layout.save(rows, len(rows[-1])))
    assert [(x.label, x.parts[0].ravel().tolist()) for x in read_examples(path)] == expected
