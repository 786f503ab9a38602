import threading
import time
import tracemalloc

import numpy as np
import polars as pl
import pytest
from helpers import read_runs

from spirula.data import text_files
from spirula.data.records import open_record, read_blocks, read_record
from spirula.data.tables import parquet
from spirula.data.tables import text as text_tables
from spirula.errors import SpirulaError

VALUES = [[1.5, -2.25], [3.0, 0.004], [5.5, 6.0]]


@pytest.fixture(params=[(7, 2**12), (20, 1), (2**16, 1)], ids=["cells", "polars", "whole"])
def read(request, tmp_path, monkeypatch):
    """Read text as a table. Where its stretches end, and what parses them, must not matter."""
    monkeypatch.setattr(text_files, "READ_BYTES", request.param[0])
    monkeypatch.setattr(text_tables, "LONG_STRETCH", request.param[1])

    def read(text, columns=("u", "y"), rows=slice(None)):
        path = tmp_path / "run [1]*.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_record(path, columns, rows).tolist()

    return read


SPELLINGS = {
    "clean": "u,y\n1.5,-2.25\n3,0.004\n5.5,6\n",
    "decimal commas": "u;y\n1,5;-2,25\n3;0,004\n5,5;6\n",
    "quoted decimal commas": 'u,y\n"1,5","-2,25"\n3,"0,004"\n"5,5",6\n',
    "tabs": "u\ty\n1,5\t-2,25\n3\t4E-3\n5,5\t6",
    "aligned": "    u      y\n  1.5  -2.25\n    3  0.004 \n  5.5      6\n",
    "savetxt": "# u y\n1.5 -2.25\n3 0.004\n5.5 6\n",
    "windows": "\ufeffu,y\r\n1.5,-2.25\r\n3,0.004\n5.5,6\r\n",
    "latin-1": b"u,y,\xb0C\n1.5,-2.25,1\n3,0.004,\xe9\n5.5,6,1\n",
    "titles": "Test 4, day 2\nrate,100\nu,volts\n\nu,y\n1.5,-2.25\n3,0.004\n5.5,6\n",
    "long notes": "key: a, b, c\n" * 90 + "u;y\n1,5;-2,25\n3;0,004\n5,5;6\n",
    "blank rows": "u,y\n\n1.5,-2.25\n  \n3,0.004\n5.5,6\n,\n,\n\n",
    "trailing separators": '"u","y",\n1.5,-2.25,\n3,0.004,\n5.5,6,\n\n',
    "trailing in the data only": "u,y\n1.5,-2.25,\n3,0.004,\n5.5,6\n",
    "loose names": " Y , U \n\N{MINUS SIGN}2.25, 1.5\n0.004, 3\n6, 5.5\n",
    "dates": "when,u,y\n1/2/24 10:00,1.5,-2.25\n#N/A,3,0.004\n,5.5,6\n",
    "short rows": "u,y,Ts\n1.5,-2.25,4\n3,0.004\n5.5,6\n",
    "notes": 'u,y,"a\nnote"\n1.5,-2.25,"a, b\n7,8,c"\n3,0.004,5" pipe\n5.5,6,\n',
    "utf-16": "u\ty\r\n1.5\t-2.25\r\n3\t0.004\r\n5.5\t6\r\n".encode("utf-16"),
    "old mac": "u,y\r1.5,-2.25\r3,0.004\r5.5,6\r",
    "units": "t,u,y\nSecond,Volt,Volt\n0,1.5,-2.25\n1,3,0.004\n2,5.5,6\n",
    "German units": "n;u;y\nStück;Grad;Umdrehungen\n0;1,5;-2,25\n1;3;0,004\n2;5,5;6\n",
    "units in cells": "u,y\n1.5 V,-2.25mA\n3 V,0.004mA\n5.5 V,6mA\n",
    "units in aligned names": "Time (s)  u  y\n0 1.5 -2.25\n1 3 0.004\n2 5.5 6\n",
    "settings below": "Source,u,y\nProbe,10,10\nMode,DC,AC\n\n0,1.5,-2.25\n1,3,0.004\n2,5.5,6\n",
    "settings above": "Trigger source,y,\nLevel,0.5,\nTIME,u,y\n0,1.5,-2.25\n1,3,0.004\n2,5.5,6\n",
    "names twice": "Source,y,u\nProbe,1,1\nLabel,,\nTIME,u,y\n0,1.5,-2.25\n1,3,0.004\n2,5.5,6\n",
    "a table of settings": "Points,Interval\n3,0.001\nu,y\n1.5,-2.25\n3,0.004\n5.5,6\n",
    "a date above": "2024-02-01\n2000\nu,y\n1.5,-2.25\n3,0.004\n5.5,6\n",
    "rigol": "X,u,y,Start,\nSequence,Volt,Volt,-6e-3\n0,1.5,-2.25,\n1,3,4e-3,\n2,5.5,6,\n",
    "comments": '#u,y\n1.5,-2.25\n#2,999\n# a 5" pipe, "open\n3,0.004\n5.5,6\n% done\n',
    "a row commented out": "t,u,y\n0,1.5,-2.25\n1,3,0.004\n#2,999,999\n3,5.5,6\n",
    "footers": "t,u,y\n0,1.5,-2.25\n1,3,0.004\n2,5.5,6\n\nTotal,10,3\nAverage,3,1\nEnd of log\n",
    "footers under text": "rig,u,y\na,1.5,-2.25\nmax,3,0.004\na,5.5,6\nMean,3,1\nMin,1,-2\n",
    "a mean with no time": "t,u,y\n0,1.5,-2.25\n1,3,0.004\n2,5.5,6\n,3.3,1.2\n",
    "a numbered setting": "t,u,y\n1st probe,10,10\n0,1.5,-2.25\n1,3,0.004\n2,5.5,6\n",
    "two cells": "when u y\n1.2.24 1:00 1.5 -2.25\n1.2.24 2:00 3 4e-3\n1.2.24 3:00 5.5 6",
    "R's row names": '"u" "y"\n"1" 1.5 -2.25\n"2" 3 0.004\n"3" 5.5 6\n',
    "Fortran's exponents": "u y\n0.15D+01 -0.225D+01\n0.3D+01 0.4D-02\n0.55D+01 0.6D+01\n",
    "full width": "Time (s),u,y\n\uff10\uff0e\uff10,\uff11\uff0e\uff15,-2.25\n1,3,0.004\n2,5.5,6\n",
    "a separator hint": "sep=;\nu;y\n1,5;-2,25\n3;0,004\n5,5;6\n",
    "groups": "In,Out\nu,y\n1.5,-2.25\n3,0.004\n5.5,6\n",
    "an empty column": ",u,y\n,1.5,-2.25\n,3,0.004\n,5.5,6\n",
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_values(read, name):
    assert read(SPELLINGS[name]) == VALUES


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n \n", "is empty"),
        ("u,y\n", "no data rows"),
        ("1,2\n3,4\n", "no header"),
        ("Title\nfirst,second\n1,2\n", "no column 'u'; it has 'first', 'second'"),
        ("u,z\n1,2\n", "no column 'y'; it has 'u', 'z'"),
        ("u,y,y\n1,2,3\n", "'y' is ambiguous"),
        ("u,y\n1,2\n\n3,\n", "gap in 'y' at data row 1"),
        ("u,y\n1,2\n3\n5,6\n", "gap in 'y' at data row 1"),
        ("u,y\n1,2\n,\n5,6\n", "gap in 'u' at data row 1"),
        ("u,y\n1,2\n3,nan\n", "gap in 'y' at data row 1"),
        ("u,y\n1,2\n3,1e999\n", "'1e999' in 'y' at data row 1"),
        ("u,y\n#N/A,2\n3,4\n", r"gap in 'u' at data row 0 \(line 2\)"),
        ("u,y\n1,2\nu,y\n3,4\n", "header again at data row 1"),
        ("u,y\n1,2\n3,4,5\n6,7,8\n", "3 cells at data row 1 .* with 2 above"),
        ("u,y,\n1,2,\n3,4,5,\n", "4 cells at data row 1 .* with 3 above"),
        ("u y z\n1 2 3\n4   6\n7 8 9\n", "2 cells at data row 1 .* with 3 above"),
        ("u\ty\n1,234\t2\n", "'1,234' in 'u' at data row 0 .* its comma is ambiguous"),
        ("u;y\n1,5;2,5\n1.234;2\n", "'1.234' in 'u' at data row 1 .* marks disagree"),
        ('u,y,note\n1,2,"open\n3,4,x\n5,6,x\n', "Line 2 .* broken quote"),
        ('u,y,note\n1,2,"open\n3,4,5" pipe\n5,6,x\n', "broken quote"),
        ("t,u,y\n0,1,2\nTotal,1,2\n1,3,4\n2,5,6\n", "'Total' at data row 1"),
        ("t;u;y\n0;1,234;0.5\n1;987;0.6\n", "'1,234' .* marks disagree"),
        ("u,y\n1 V,2\n3 mV,4\n5 V,6\n", "'3 mV' in 'u'"),
        ("u,y\n1,ERR\n3,4\n5,6\n", "gap in 'y' at data row 0"),
        ("u,y\n1,oops\n3,4\n5,6\n", "'oops' in 'y' at data row 0"),
        ("Trigger source,y\nt,u\n0,1\n1,2\n", "no column 'y'; it has 't', 'u'"),
        (b"u,y\n\0\1\2,\3\0\4\n", "not text"),
    ],
)
def test_refusals_name_the_file_and_the_cause(read, text, message):
    with pytest.raises(SpirulaError, match=message) as caught:
        read(text)
    assert "run [1]*.csv" in str(caught.value)


def test_cells_are_not_names(read):
    with pytest.raises(SpirulaError, match="no column '1'; it has 't', 'u', 'y'"):
        read("t,u,y\n0,0.5,1\n1,1.5,2\n2,2.5,3\n", ["1", "2"])
    assert read("x-axis,1,2\nsecond,Volt,Volt\n0,5,1\n1,6,2\n", ["2"]) == [[1], [2]]
    assert read("0,1,2\n0.5,1.5,3\n1.5,1,4\n", ["2"]) == [[3], [4]]


@pytest.mark.parametrize(("setting", "lead"), [("Gain", "rig"), ("", "1")])
def test_an_empty_line_sets_settings_apart(read, setting, lead):
    assert read(f"n,u,y\n{setting},10,10\n\n" + f"{lead},1,2\n" * 12) == [[1, 2]] * 12


@pytest.mark.parametrize("name", ["%RH", "#samples", "error", "max", "V"])
def test_names_that_look_like_something_else(read, name):
    assert read(f"{name}\n1.5\n2\n", [name]) == [[1.5], [2]]


@pytest.mark.parametrize("marks", [["start", *"0" * 19], [f"{n:x}" for n in range(10, 200)]])
def test_a_marker_may_be_a_word_or_a_number(read, marks):
    assert read("marker,u,y\n" + "".join(f"{x},1,2\n" for x in marks)) == [[1, 2]] * len(marks)


def test_a_first_row_with_a_spoilt_time_is_no_setting(read):
    with pytest.raises(SpirulaError, match=r"'about 0\.0' at data row 0"):
        read("t,u,y\nabout 0.0,1,2\n0.1,1,2\n0.2,1,2\n0.3,1,2\n")


def test_switches_are_numbers(read):
    assert read("u,y\nTRUE,1.5\nFalse,2\n") == [[1, 1.5], [0, 2]]


def test_columns_without_a_header_have_positions(read):
    assert read("1.5 2\n3 4\n", ["column_2"]) == [[2], [4]]


@pytest.mark.parametrize(
    "text",
    [
        'u,y\n"1,234.5",1\n"2,000",2\n',
        "u;y\n1.234,5;1\n2.000;2\n",
        "u;y\n1\xa0234,5;1\n2\xa0000;2\n",
    ],
)
def test_thousands_that_the_table_proves(read, text):
    assert read(text) == [[1234.5, 1], [2000, 2]]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Größe", "cp1252"), ("T [°C]", "cp1252"), ("Ток", "utf-16")],
)
def test_names_in_windows_encodings(tmp_path, name, encoding):
    (path := tmp_path / "a.csv").write_text(f"{name};y\n" + "0,125;2\n" * 2000, encoding)
    assert read_record(path, [name]).sum() == 250


@pytest.mark.parametrize("suffix", [".lvm", ".dat", ".LOG"])
def test_loggers_have_suffixes_of_their_own(tmp_path, suffix, caplog):
    head = "LabVIEW Measurement\t\nChannels\t2\t\n***End_of_Header***\t\nX_Value\tu\ty\tComment\n"
    rows = "".join(f"{n / 1000}\t{n}\t1\n" for n in range(2000))
    (path := tmp_path / f"rig{suffix}").write_text(head + rows)
    with caplog.at_level("INFO", "spirula"):
        assert [run.shape for run in read_runs(path, "u", "y")] == [(2000, 2)]
    assert caplog.messages == [f"Read {path}: 2,000 rows of u and y from line 5, 1 ms apart."]


def test_gaps_can_be_read_as_nan(tmp_path):
    (path := tmp_path / "a.csv").write_text("u,y\n1,\n#N/A,2\n,\n3,nan\n,\n")
    with open_record(path, ["u", "y"], gaps=True) as record:
        values = np.concatenate(list(record))
    np.testing.assert_array_equal(np.nan_to_num(values), [[1, 0], [0, 2], [0, 0], [3, 0]])
    assert np.isnan(values).sum() == 5


def test_parquet(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_STRETCH_CELLS", 4)
    when = np.datetime64("2024-02-01", "ms") + 20 * np.arange(3)
    columns = {"when": when, "u": [1.5, 3, 5.5], "Y": [-2.25, 0.004, 6], "z": [1, None, 2]}
    pl.DataFrame(columns).write_parquet(path := tmp_path / "run [1]*.parquet")
    runs = read_runs(path, "u", "y")
    assert runs[0].tolist() == VALUES
    assert runs.reader.form.step == pytest.approx(0.02, rel=1e-4)
    for name, message in [("z", "gap in 'z' at data row 1"), ("when", "not numbers")]:
        with pytest.raises(SpirulaError, match=message):
            read_record(path, [name])
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(SpirulaError, match="damaged"):
        read_record(path, ["u"])


def test_one_column(read):
    assert read("in volts\n1,5\n2\n\n\n", ["in volts"]) == [[1.5], [2]]
    assert read("u\n1\n\n3\n", ["u"], slice(2, 3)) == [[3]]
    with pytest.raises(SpirulaError, match="gap in 'u' at data row 1"):
        read("u\n1\n\n3\n", ["u"])


def test_a_decimal_comma_may_first_come_late(read):
    assert read("u;y\n" + "0;0\n" * 300 + "0,5;1\n")[-2:] == [[0, 0], [0.5, 1]]


def test_exact_names_win_and_may_repeat(read):
    assert read("u,U\n1,2\n", ["U", "u", "U"]) == [[2, 1, 2]]


def test_a_label_is_not_a_header(read):
    assert read("u,kind\n1,u\n2,u\n", ["u"]) == [[1], [2]]


def test_only_chosen_cells_are_checked(read):
    text = 'u,y\nV,V\n1,\n\n2,x\n,\n4,5,6\n"7'
    assert read(text, ["u"], slice(0, 2)) == [[1], [2]]


@pytest.mark.parametrize("rows", [slice(0, 4), slice(3, None)])
def test_rows_past_the_end(read, rows):
    with pytest.raises(SpirulaError, match="which has 3 rows"):
        read(SPELLINGS["blank rows"], rows=rows)


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "READ_BYTES", 2**16)
    path = tmp_path / "long.csv"
    path.write_text("u,y\n" + "0.125,0.25\n" * 300_000)
    read_record(path, ["u"], slice(1))  # imports are not counted
    tracemalloc.start()
    total = sum(block.sum(axis=0) for block in read_blocks(path, ["u", "y"], block_rows=1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(total, [37_500, 75_000])
    assert peak < 2_000_000  # the values alone take 4.8 MB


def test_closing_an_abandoned_reader_waits_for_no_thread():
    from spirula.data.tables import text

    finish, finished = threading.Event(), []

    def parse(piece):
        if piece == "slow":
            finished.append(finish.wait(10))

    pieces = text._ahead(parse, iter(["first", "second", "slow"]))
    assert [next(pieces)[0], next(pieces)[0]] == ["first", "second"]
    time.sleep(0.01)  # so that it has started
    pieces.close()
    assert not finished
    finish.set()
