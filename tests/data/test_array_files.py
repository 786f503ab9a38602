import numpy as np
import pytest
from scipy.io import savemat

from spirula.data import records
from spirula.data.records import read_blocks, read_record
from spirula.errors import SpirulaError

SERIES = np.random.default_rng(0).normal(size=(10, 3))


@pytest.fixture(params=[".mat", ".npz"])
def save(request, tmp_path):
    def save(**arrays):
        path = tmp_path / f"record{request.param}"
        if request.param == ".mat":
            savemat(path, arrays)
        else:
            np.savez(path, **arrays)
        return path

    return save


def test_time_is_the_longer_axis(save):
    path = save(u=SERIES[:, 0], tall=SERIES[:, 1:], wide=SERIES.T, fs=100.0, note="text")
    np.testing.assert_array_equal(read_record(path, ["U", "tall"]), SERIES)
    np.testing.assert_array_equal(read_record(path, ["wide"], slice(2, 5)), SERIES[2:5])


def test_integers_become_floats(save):
    values = read_record(save(u=np.array([1, -2], np.int16)), ["u"])
    assert values.dtype == np.float64
    assert values.tolist() == [[1], [-2]]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.ones(4), "'u' has 3 rows, 'y' has 4 rows"),
        (np.ones(3) * 1j, "complex"),
        (np.array(["a", "b", "c"]), "not a plain array"),
        (np.array([{}, 1, 2], dtype=object), "not a plain array|Python objects"),
        (np.float64(4), "single number"),
        (np.ones(0), "is empty"),
        (np.ones((3, 3)), "time axis is unclear"),
        (np.ones((3, 2, 2)), "time axis is unclear"),
        (np.array([1, 2, np.nan]), "nan in 'y' at data row 2"),
    ],
)
def test_refused_arrays(save, y, message):
    with pytest.raises(SpirulaError, match=message):
        read_record(save(u=np.ones(3), y=y), ["u", "y"], slice(1, None))


def test_choices_are_checked(save):
    path = save(u=np.array([np.inf, 1, 2]), fs=8)
    assert read_record(path, ["u"], slice(1, 3)).tolist() == [[1], [2]]
    with pytest.raises(SpirulaError, match="no column 'y'; it has 'u', 'fs'"):
        read_record(path, ["y"])
    with pytest.raises(SpirulaError, match="which has 3 rows"):
        read_record(path, ["u"], slice(1, 4))


def test_damaged_files(save):
    path = save(u=SERIES)
    for content in (path.read_bytes()[:-40], b"u,y\n1,2\n" * 40):
        path.write_bytes(content)
        with pytest.raises(SpirulaError, match="damaged"):
            read_record(path, ["u"])


def test_the_size_limit_counts_only_chosen_arrays(save, monkeypatch):
    monkeypatch.setattr(records, "MAX_BYTES", 1000)
    path = save(small=np.ones(5), large=np.ones(500))
    assert read_record(path, ["small"]).sum() == 5
    with pytest.raises(SpirulaError, match="too large"):
        next(read_blocks(path, ["large"]))


def test_matlab_7_3_says_how_to_save_again(tmp_path):
    path = tmp_path / "new.mat"
    path.write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM" + bytes(400))
    with pytest.raises(SpirulaError, match="'-v7'"):
        read_record(path, ["u"])


@pytest.mark.parametrize("order", ["C", "F"])
def test_long_arrays_in_blocks(save, order):
    values = np.asarray(np.arange(450_000.0).reshape(-1, 3), order=order)
    path = save(tall=values, wide=values.T, row=values[None, :, 0])
    expected = np.concatenate([values, values, values[:, :1]], axis=1)[70_000:140_001]
    assert (read_record(path, ["tall", "wide", "row"], slice(70_000, 140_001)) == expected).all()
