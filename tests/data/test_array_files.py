import struct

import h5py
import numpy as np
import pytest
from helpers import read_runs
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
        (np.ones((3, 2, 9)), r"is \(runs, time, channels\)"),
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


def test_matlab_7_3(tmp_path):
    path = tmp_path / "new.mat"
    with h5py.File(path, "w", userblock_size=512) as file:
        file.create_group("rig").attrs["MATLAB_class"] = np.bytes_("struct")
        for name, values in [("u", SERIES[:, :1]), ("rig/y", SERIES[:, 1:])]:
            file.create_dataset(name, data=values.T).attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    np.testing.assert_array_equal(read_record(path, ["u", "rig.y"]), SERIES)


def test_a_struct_has_fields(tmp_path):
    savemat(path := tmp_path / "a.mat", {"rig": {"u": SERIES[:, 0], "out": {"y": SERIES[:, 1:]}}})
    np.testing.assert_array_equal(read_record(path, ["rig.u", "Rig.out.y_1"]), SERIES[:, ::2])
    with pytest.raises(SpirulaError, match=r"no column 'u'; it has 'rig\.u', 'rig\.out\.y'"):
        read_record(path, ["u"])


@pytest.mark.parametrize("kind", [b"datetime", b"string", b"table"])
def test_an_object_beside_the_arrays_does_no_harm(tmp_path, kind):
    def element(code, content):
        return struct.pack("<II", code, len(content)) + content + bytes(-len(content) % 8)

    def matrix(matlab_class, *parts):
        return element(14, element(6, struct.pack("<II", matlab_class, 0)) + b"".join(parts))

    handle = matrix(13, element(5, struct.pack("<ii", 1, 1)), element(1, b""), element(6, bytes(4)))
    opaque = matrix(17, *(element(1, word) for word in (b"recorded", b"MCOS", kind)), handle)
    savemat(path := tmp_path / "a.mat", {"u": SERIES})
    path.write_bytes(path.read_bytes()[:128] + opaque + path.read_bytes()[128:])
    for name in ("u", "U"):
        np.testing.assert_array_equal(read_record(path, [name]), SERIES)


def test_one_channel_has_a_name(save):
    path = save(data=SERIES, wide=SERIES.T, data_2=-SERIES[:, 2])
    expected = SERIES * [1, 1, -1]
    np.testing.assert_array_equal(read_record(path, ["data_0", "wide_1", "data_2"]), expected)
    with pytest.raises(SpirulaError, match="channels data_0 to data_2"):
        read_record(path, ["data_3"])
    with pytest.raises(SpirulaError, match="'data_1' is both"):
        read_runs(path, "data", "data_1")


@pytest.mark.parametrize("shape", [(20, 30, 2), (3, 40_000, 2)])
def test_three_axes_are_runs_time_and_channels(save, shape):
    u, y = np.random.default_rng(0).normal(size=(2, *shape))
    runs = read_runs(
        save(u=u, y=y[:, :, 0], t=np.arange(shape[1]) / 8), "u", "y", rows=slice(2, 27)
    )
    np.testing.assert_array_equal(runs, np.concatenate([u, y[:, :, :1]], axis=2)[:, 2:27])
    assert runs.reader.form.step == 1 / 8


def test_rows_that_could_be_runs_or_channels_are_not_guessed(save):
    u, y = np.random.default_rng(0).normal(size=(2, 8, 50))
    with pytest.raises(SpirulaError, match="--stacked runs or --stacked channels"):
        read_runs(path := save(u=u, y=y), "u", "y")
    np.testing.assert_array_equal(read_runs(path, "u", "y", stacked="channels"), [np.r_[u, y].T])
    for path in (save(u=u, y=y), save(u=u.T, y=y.T)):
        np.testing.assert_array_equal(read_runs(path, "u", "y", stacked="runs"), np.dstack([u, y]))


def test_what_cannot_be_runs_is_channels(save):
    path = save(u=SERIES.T, y=SERIES[:, 0], one_run=SERIES[None])
    assert [run.shape for run in read_runs(path, ["u", "one_run"], "y")] == [(10, 7)]


def test_a_time_vector_or_a_rate_is_followed(save):
    path = save(t=np.arange(10) % 6, u=SERIES, y=SERIES[:, 0])
    assert [len(run) for run in read_runs(path, "u", "y")] == [6, 4]
    assert read_runs(save(fs=200, u=SERIES, y=SERIES[:, 0]), "u", "y").reader.form.step == 0.005


@pytest.mark.parametrize("order", ["C", "F"])
def test_long_arrays_in_blocks(save, order):
    values = np.asarray(np.arange(450_000.0).reshape(-1, 3), order=order)
    path = save(tall=values, wide=values.T, row=values[None, :, 0])
    expected = np.concatenate([values, values, values[:, :1]], axis=1)[70_000:140_001]
    assert (read_record(path, ["tall", "wide", "row"], slice(70_000, 140_001)) == expected).all()
