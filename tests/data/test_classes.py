"""Classes and queries from folders, zips and vectors, and the table of predictions."""

from io import BytesIO
from zipfile import ZipFile

import numpy as np
import pytest
from PIL import Image

from spirula import SpirulaError
from spirula.data import classes, tree
from spirula.data.classes import read_classes, read_queries
from spirula.data.labels import write_predictions

pytestmark = pytest.mark.filterwarnings("error")


def png(pixels):
    buffer = BytesIO()
    Image.fromarray(np.atleast_2d(np.uint8(pixels))).save(buffer, "PNG")
    return buffer.getvalue()


def store(path, files):
    """Write {name: bytes, or a grey level} as a zip or a folder, by the suffix."""
    files = {name: png(data) if isinstance(data, int) else data for name, data in files.items()}
    if path.suffix == ".zip":
        path.parent.mkdir(parents=True, exist_ok=True)
        with ZipFile(path, "w") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    else:
        for name, data in files.items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
    return path


def summary(path, **options):
    found = read_classes(path, size=1, **options)
    return found.names, found.counts.tolist(), found.examples.ravel().tolist()


def listing(folder, text):
    (folder / "split.txt").write_bytes(text.encode())
    return folder / "split.txt"


PETS = {"dog/2.PNG": 4, "dog/1.png": 3, "cat/big/1.png": 2, "cat/1.png": 1}
STRAYS = [".DS_Store", "dog/Thumbs.db", "dog/._1.png", "__MACOSX/a/1.png", ".git/1.png", "a/b.txt"]


@pytest.mark.parametrize("name", ["data", "data.zip"])
@pytest.mark.parametrize("wrapper", ["", "pets/", "all/pets/"])
def test_folders_and_zips_agree(tmp_path, name, wrapper):
    files = {wrapper + name: level for name, level in PETS.items()} | dict.fromkeys(STRAYS, b"x")
    found = summary(store(tmp_path / name, files))
    assert found == (["cat", "cat/big", "dog"], [1, 1, 2], [1, 2, 3, 4])


def test_zips_in_a_folder_count_as_unpacked(tmp_path):
    store(tmp_path, {"a/1.png": 1})
    store(tmp_path / "one.zip", {"a/1.png": 1, "a\\2.png": 2})
    store(tmp_path / "b" / "two.zip", {"./e\u0301/1.png": 3})
    assert summary(tmp_path) == (["a", "b/\u00e9"], [2, 1], [1, 2, 3])
    store(tmp_path, {"a/2.png": 9})
    with pytest.raises(SpirulaError, match=r"one\.zip differ but have one path"):
        summary(tmp_path)


def test_links_are_followed_but_not_in_circles(tmp_path):
    data = store(tmp_path / "data", {"a/1.png": 1})
    (data / "b").symlink_to(store(tmp_path / "elsewhere", {"1.png": 2}))
    (data / "a" / "up").symlink_to(data)
    assert summary(data) == (["a", "b"], [1, 1], [1, 2])


def test_one_colour_image_makes_three_channels(tmp_path):
    store(tmp_path, {"a/1.png": 7, "a/2.png": png([[[255, 0, 0]]])})
    assert summary(tmp_path) == (["a"], [2], [7, 7, 7, 255, 0, 0])
    assert summary(tmp_path, channels=1)[2] == [7, 76]


def test_split_list_turns_and_decodes_only_its_classes(tmp_path):
    store(tmp_path, {"top/x/a/1.png": png([[1, 2], [3, 4]]), "top/b/1.png": 5, "top/xa/1.png": b""})
    split = listing(tmp_path, "\ufeffa/rot270\r\n\r\ntop\\x\\a\\rot090\r\n b/ \r\nb\r\na/rot180")
    found = read_classes(tmp_path, size=2, split=split)
    assert found.names == ["b", "x/a/rot090", "x/a/rot180", "x/a/rot270"]
    expected = [[5, 5, 5, 5], [2, 4, 1, 3], [4, 3, 2, 1], [3, 1, 4, 2]]
    assert found.examples.reshape(4, 4).tolist() == expected
    found = read_classes(tmp_path, size=2, split=split, turns=False)
    assert (found.names, found.examples[1, 0].tolist()) == (["b", "x/a"], [[1, 2], [3, 4]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x/cat\n\nat\n", "'at' on line 3 of .* matches no class"),
        ("cat/rot090", "'cat/rot090' on line 1 of .* matches 2 classes"),
        ("\n", "lists no classes"),
    ],
)
def test_bad_split_lists(tmp_path, text, message):
    store(tmp_path, {"x/cat/1.png": 1, "y/cat/1.png": 2})
    with pytest.raises(SpirulaError, match=message):
        summary(tmp_path, split=listing(tmp_path, text))


@pytest.mark.parametrize("name", ["data", "data.zip"])
@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, {}, "does not exist|holds no images"),
        ({"a/notes.txt": b"x"}, {}, "holds no images"),
        ({"1.png": 1}, {}, r"1\.png.* is in no class folder"),
        ({"top/1.png": 1, "top/a/2.png": 1}, {}, r"1\.png.* is in no class folder"),
        ({"a/1.png": 1, "a/2.HEIC": b"x"}, {}, r"2\.HEIC.* is in a format that is not read"),
        ({"a/1.png": b"x"}, {}, r"1\.png.* is damaged"),
        ({"a/1.png": b"x"}, {"fewest": 2}, "'a' in .* has 1 example, but needs at least 2"),
        ({"a/1.png": b"x"}, {"size": 2**16}, "at most 2,048"),
        (
            {f"a/{n}.png": b"x" for n in range(512)},
            {"size": 2048, "channels": 3},
            r"6\.0 GiB .* 4 GiB",
        ),
        ({"more.zip": b"x"}, {}, r"more\.zip is damaged|holds another zip, more\.zip"),
    ],
)
def test_bad_data(tmp_path, name, files, options, message):
    with pytest.raises(SpirulaError, match=message):
        read_classes(store(tmp_path / name, files), **{"size": 1} | options)


@pytest.mark.parametrize(
    ("offset", "message"),
    [(8, "is encrypted"), (10, "unusual way"), (16, "zip is damaged"), (0, "is not a zip")],
)
def test_bad_zips(tmp_path, offset, message):
    path = store(tmp_path / "data.zip", {"a/1.png": 1})
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\1\2") + offset] ^= 1  # in the member's directory entry
    path.write_bytes(data)
    with pytest.raises(SpirulaError, match=message):
        summary(path)


def test_size_limits(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "MAX_MEMBER_BYTES", 2**20)
    with pytest.raises(SpirulaError, match=r"1\.png in .* past the limit of 1 MiB"):
        summary(store(tmp_path / "data.zip", {"a/1.png": bytes(2**20 + 1)}))
    monkeypatch.setattr(classes, "MAX_BYTES", 1000)
    np.savez_compressed(tmp_path / "data.npz", x=np.zeros((2, 500)), y=[0, 1])
    with pytest.raises(SpirulaError, match="over the limit"):
        summary(tmp_path / "data.npz")


@pytest.mark.parametrize("labels", [[7, 10, 7], ["7", "10", "7"], [b"7", b"10", b"7"]])
def test_vectors(tmp_path, labels):
    path = tmp_path / "data.npz"
    np.savez(path, x=np.arange(6).reshape(3, 2), y=labels)
    assert summary(path) == (["10", "7"], [1, 2], [2, 3, 0, 1, 4, 5])
    assert summary(path, split=listing(tmp_path, "7"), fewest=2) == (["7"], [2], [0, 1, 4, 5])
    batches = list(read_queries(path, size=1, channels=1, batch=2))
    assert [names for names, _ in batches] == [["0", "1"], ["2"]]
    assert (batches[1][1].tolist(), batches[1][1].dtype) == ([[4, 5]], np.float32)
    with pytest.raises(SpirulaError, match="cannot turn"):
        summary(path, split=listing(tmp_path, "7/rot090"))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [[1.0]]}, "has no array 'y'"),
        ({"x": [1.0], "y": [0]}, r"not float64 of shape \(1,\)"),
        ({"x": [[1.0]], "y": [0, 1]}, r"'y' in .* of shape \(1,\)"),
        ({"x": [[1.0]], "y": [0.5]}, "must be integers or strings"),
        ({"x": [[1.0], [np.nan]], "y": [0, 1]}, "Row 1 of 'x' .* not finite"),
        ({"x": [[1e300]], "y": [0]}, "Row 0 of 'x' .* not finite"),
        ({"x": [[1.0]], "y": np.array(["a"], dtype=object)}, "Python objects"),
    ],
)
def test_bad_vectors(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(SpirulaError, match=message):
        summary(tmp_path / "data.npz")


@pytest.mark.parametrize("name", ["data", "data.zip"])
def test_queries_are_read_a_batch_at_a_time(tmp_path, name):
    path = store(tmp_path / name, {"c.png": b"x", "b.png": 2, "a/deep/1.png": 1})
    batches = read_queries(path, size=1, channels=1, batch=2)
    names, images = next(batches)
    assert (names, images.tolist()) == (["a/deep/1.png", "b.png"], [[[[1]]], [[[2]]]])
    with pytest.raises(SpirulaError, match=r"c\.png.* is damaged"):
        next(batches)


def test_one_query(tmp_path):
    [(names, images)] = read_queries(store(tmp_path, {"a.png": 9}) / "a.png", size=2, channels=3)
    assert (names, images.shape, images.mean()) == (["a.png"], (1, 3, 2, 2), 9)


@pytest.mark.parametrize(("name", "separator"), [("out.csv", ","), ("out.TSV", "\t")])
def test_predictions(tmp_path, name, separator):
    batches = [(["a.png"], np.float32([[0.9, 0.1]])), (["@b"], np.float32([[0.25, 0.75]]))]
    assert write_predictions(tmp_path / name, ["cat", "=1+1"], batches) == 2
    expected = "query,label,cat,'=1+1\na.png,cat,0.9,0.1\n'@b,'=1+1,0.25,0.75\n"
    assert (tmp_path / name).read_text() == expected.replace(",", separator)


def test_failed_predictions_leave_what_was_there(tmp_path):
    path = store(tmp_path, {"out.csv": b"old"}) / "out.csv"
    batches = iter([(["a"], np.array([[np.nan]])), (["b"], np.ones((1, 2)))])
    with pytest.raises(SpirulaError, match=r"must end in \.csv or \.tsv"):
        write_predictions(tmp_path / "out.wav", ["cat"], batches)
    with pytest.raises(SpirulaError, match="already exists"):
        write_predictions(path, ["cat"], batches)
    for message in ("query a are not finite", r"not \(1, 2\)"):
        with pytest.raises(SpirulaError, match=message):
            write_predictions(path, ["cat"], batches, overwrite=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
