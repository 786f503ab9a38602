import tracemalloc

import numpy as np
import pytest

from spirula.data import table
from spirula.data.records import read_blocks, read_record
from spirula.errors import SpirulaError

VALUES = [[1.5, -2.25], [3.0, 0.004], [5.5, 6.0]]


@pytest.fixture(params=[1, 20, 2**16], ids=lambda size: f"stretch{size}")
def read(request, tmp_path, monkeypatch):
    """Read text as a table. Where its stretches of lines happen to end must not matter."""
    monkeypatch.setattr(table, "STRETCH_CHARACTERS", request.param)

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
        ("u,y\n1,2\n3,nan\n", "'nan' in 'y' at data row 1"),
        ("u,y\n1,2\n3,1e999\n", "'1e999' in 'y' at data row 1"),
        ("u,y\n#N/A,2\n3,4\n", "'#N/A' in 'u' at data row 0"),
        ("u,y\n1,2\nu,y\n3,4\n", "'u' in 'u' at data row 1"),
        ("u,y\n1,2\n3,4,5\n6,7,8\n", "3 cells at data row 1 but 2"),
        ("u,y,\n1,2,\n3,4,5,\n", "4 cells at data row 1 but 3"),
        ("u y z\n1 2 3\n4   6\n7 8 9\n", "2 cells at data row 1 but 3"),
        ("u\ty\n1,234\t2\n", "'1,234' in 'u' at data row 0; its mark is ambiguous"),
        ("u;y\n1,5;2,5\n1.234;2\n", "'1.234' in 'u' at data row 1; its mark is ambiguous"),
        ('u,y,note\n1,2,"open\n3,4,x\n5,6,x\n', "broken quote at data row 0"),
        ('u,y,note\n1,2,"open\n3,4,5" pipe\n5,6,x\n', "broken quote"),
        ("t,u,y\n0,1,2\n1,3,4\nTotal,4,6\n", "totals; .* --rows :2"),
        ("u,y\n1,2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_refusals_name_the_file_and_the_cause(read, text, message):
    with pytest.raises(SpirulaError, match=message) as caught:
        read(text)
    assert "run [1]*.csv" in str(caught.value)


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
    assert read(text, ["u"], slice(1, 3)) == [[1], [2]]


@pytest.mark.parametrize("rows", [slice(0, 4), slice(3, None)])
def test_rows_past_the_end(read, rows):
    with pytest.raises(SpirulaError, match="which has 3 rows"):
        read(SPELLINGS["blank rows"], rows=rows)


def test_memory_does_not_grow_with_the_file(tmp_path):
    path = tmp_path / "long.csv"
    path.write_text("u,y\n" + "0.125,0.25\n" * 300_000)
    read_record(path, ["u"], slice(1))  # imports are not counted
    tracemalloc.start()
    total = sum(block.sum(axis=0) for block in read_blocks(path, ["u", "y"], block_rows=1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(total, [37_500, 75_000])
    assert peak < 2_000_000  # the values alone take 4.8 MB
