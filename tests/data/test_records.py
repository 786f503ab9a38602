import numpy as np
import pytest

from spirula.data import records
from spirula.data.records import parse_rows, read_blocks, read_record, sample_rate
from spirula.data.writers import write_blocks
from spirula.errors import SpirulaError


def test_parse_rows():
    assert parse_rows("2:10") == slice(2, 10)
    assert parse_rows(" 2: ") == slice(2, None)
    assert parse_rows(":10") == slice(None, 10)


@pytest.mark.parametrize("text", ["", "5", "-5:", "1:2:3", "a:b", "1.5:3", "4:4", "5:2", ":0"])
def test_refused_rows(text):
    with pytest.raises(SpirulaError, match="Rows"):
        parse_rows(text)


@pytest.mark.parametrize("rows", [slice(-1, None), slice(0, 4, 2), slice(1, 1)])
def test_refused_slices(tmp_path, rows):
    (path := tmp_path / "a.csv").write_text("u\n1\n2\n3\n4\n")
    with pytest.raises(SpirulaError, match=r"[Rr]ow"):
        read_record(path, ["u"], rows)


def test_refused_paths(tmp_path):
    (tmp_path / "empty.wav").touch()
    (tmp_path / "book.ods").write_text("u\n1\n")
    for name, message in [
        ("absent.csv", "does not exist"),
        ("empty.wav", "is empty"),
        ("book.ods", "must end in"),
        (".", "is a folder"),
    ]:
        with pytest.raises(SpirulaError, match=message):
            read_blocks(tmp_path / name, ["u"])


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("many", [1, 10**6], ids=["polars", "python"])
def test_tables_round_trip_in_even_blocks(tmp_path, monkeypatch, name, dtype, many):
    monkeypatch.setattr("spirula.data.writers._MANY_CELLS", many)
    random = np.random.default_rng(0)
    values = (random.normal(size=(5000, 2)) * 10.0 ** random.integers(-30, 30, 2)).astype(dtype)
    path, names = tmp_path / name, ['speed, "raw"', "µm; x"]
    assert write_blocks(path, names, np.array_split(values, 7)) == 5000
    blocks = list(read_blocks(path, names, slice(100, 4700), block_rows=1500))
    assert [len(block) for block in blocks] == [1500, 1500, 1500, 100]
    np.testing.assert_array_equal(np.concatenate(blocks).astype(dtype), values[100:4700])
    assert sample_rate(path) is None


def test_a_formula_stays_text(tmp_path):
    path = tmp_path / "a.csv"
    write_blocks(path, ["=1+1", "y"], [np.array([[-1, 0.5]], np.float32)])
    assert path.read_text() == "'=1+1,y\n-1,0.5\n"
    assert read_record(path, ["=1+1"]).tolist() == [[-1]]


@pytest.mark.parametrize(
    ("name", "message"), [("a.mp3", "must end in"), ("a.wav", "sample rate"), ("a.csv", "exists")]
)
def test_a_refused_write_consumes_nothing(tmp_path, name, message):
    (tmp_path / "a.csv").touch()
    blocks = iter([np.ones((1, 1))])
    with pytest.raises(SpirulaError, match=message):
        write_blocks(tmp_path / name, ["y"], blocks)
    assert len(list(blocks)) == 1


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "a.csv").write_text("old")
    with pytest.raises(SpirulaError, match="shape"):
        write_blocks(path, ["y"], [np.ones((2, 1)), np.ones((2, 3))], overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("name", "columns"), [("a.csv", ["y"]), ("a.wav", None)])
@pytest.mark.parametrize("length", [150, 1000])
def test_a_large_record_can_be_read_in_parts(tmp_path, monkeypatch, name, columns, length):
    monkeypatch.setattr(records, "MAX_BYTES", 1000)
    path = tmp_path / name
    write_blocks(path, ["y"], [np.ones((length, 1))], sample_rate=8000)
    with pytest.raises(SpirulaError, match="too large"):
        read_record(path, columns)
    assert read_record(path, columns, slice(10, 110)).sum() == 100
    assert sum(map(len, read_blocks(path, columns))) == length
