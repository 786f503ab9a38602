"""Whatever is written reads back, and any other text is read or refused with a message."""

import io
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spirula import SpirulaError
from spirula.data.pipes import read_lines, read_raw
from spirula.data.records import parse_rows, read_record
from spirula.models.snail import parse_stack

NUMBERS = st.floats(allow_nan=False, allow_infinity=False)
TABLES = st.lists(st.tuples(NUMBERS, NUMBERS), min_size=1, max_size=8)
NOISE = st.text('uy01.,;\t\r\n "#e-', max_size=30)
SIZES = st.integers(1, 999)


class Trickle(io.BytesIO):
    """A pipe on which a few bytes arrive at a time."""

    def read1(self, _):
        return super().read1(5)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "any.csv"


@given(
    TABLES,
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", "."), (" ", "."), ("|", ".")]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["", "\ufeff", "Second run\n"]),
)
def test_a_table_reads_back(path, rows, marks, end, start):
    lines = [("U", "y"), *([repr(value).replace(".", marks[1]) for value in row] for row in rows)]
    path.write_bytes((start + "".join(marks[0].join(line) + end for line in lines)).encode())
    assert list(map(tuple, read_record(path, ["u", "y"]).tolist())) == rows


@given(TABLES, st.sampled_from(",;\t "), st.sampled_from(["\n", "\r\n"]))
def test_a_pipe_reads_back(rows, separator, end):
    text = "".join(separator.join(map(str, row)) + end for row in [("u", "y"), *rows])
    by_lines = read_lines(Trickle(text.encode()), 2, ["y", "u"], needs_header=False)
    assert np.concatenate(list(by_lines))[:, ::-1].tolist() == list(map(list, rows))
    samples = np.arange(2 * len(rows), dtype="<f4")
    by_bytes = read_raw(Trickle(samples.tobytes()), 2, "f32le")
    assert np.concatenate(list(by_bytes)).ravel().tolist() == samples.tolist()


@given(NOISE, st.sampled_from(["", "u,y\n"]))
def test_any_table_is_finite_or_refused(path, text, header):
    path.write_bytes((header + text).encode())
    with suppress(SpirulaError):
        assert np.isfinite(read_record(path, ["u"])).all()
    with suppress(SpirulaError):
        blocks = read_lines(Trickle(path.read_bytes()), 1, ["u"], needs_header=False)
        assert all(np.isfinite(block).all() for block in blocks)


@given(
    st.lists(
        st.tuples(st.sampled_from(["tc", "linear", "mlp"]), st.lists(SIZES, min_size=1, max_size=1))
        | st.tuples(st.just("attention"), st.lists(SIZES, min_size=2, max_size=3))
    ),
    st.sampled_from([" ", ", ", "", "\n"]),
)
def test_a_stack_reads_back(blocks, gap):
    text = gap.join(f"{kind.title()}({', '.join(map(str, sizes))})" for kind, sizes in blocks)
    assert parse_stack(text) == blocks


@given(st.text("tc(),019 :-", max_size=12))
def test_any_stack_or_range_is_sound_or_refused(text):
    with suppress(SpirulaError):
        assert all(kind == "tc" and sizes[0] > 0 for kind, sizes in parse_stack(text))
    with suppress(SpirulaError):
        rows = parse_rows(text)
        assert 0 <= (rows.start or 0) < (rows.stop or 10**20)
