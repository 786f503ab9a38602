"""Every usual kind of image becomes the right pixels."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from spirula import SpirulaError
from spirula.data.images import is_grey, prepare_image

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    ("name", "mode", "colour", "options", "expected", "grey"),
    [
        ("a.png", "1", 1, {}, (255, 255, 255), True),
        ("a.PNG", "L", 90, {}, (90, 90, 90), True),
        ("a.png", "L", 90, {"transparency": 90}, (255, 255, 255), True),
        ("a.png", "LA", (0, 51), {}, (204, 204, 204), True),
        ("a.png", "I;16", 100 * 257, {}, (100, 100, 100), True),
        ("a.png", "I;16", 300, {"transparency": 300}, (255, 255, 255), True),
        ("a.pgm", "I;16", 100 * 257, {}, (100, 100, 100), True),
        ("a.png", "P", (200, 10, 60), {}, (200, 10, 60), False),
        ("a.png", "P", (200, 10, 60), {"transparency": 0}, (255, 255, 255), False),
        ("a.png", "RGBA", (255, 0, 0, 102), {}, (255, 153, 153), False),
        ("a.JPeG", "RGB", (200, 10, 60), {}, (200, 10, 60), False),
        ("a.jpg", "CMYK", (255, 0, 0, 0), {}, (0, 255, 255), False),
        ("a.gif", "RGB", (200, 10, 60), {}, (200, 10, 60), False),
        ("a.bmp", "RGB", (200, 10, 60), {}, (200, 10, 60), False),
        ("a.tif", "RGB", (200, 10, 60), {}, (200, 10, 60), False),
        ("a.webp", "RGB", (200, 10, 60), {"lossless": True}, (200, 10, 60), False),
    ],
)
def test_modes_and_formats(tmp_path, name, mode, colour, options, expected, grey):
    path = tmp_path / name
    Image.new(mode, (70, 45), colour).save(path, **options)
    pixels = prepare_image(path, size=4, channels=3)
    assert (pixels.shape, pixels.dtype) == ((3, 4, 4), np.uint8)
    assert np.abs(pixels.T - np.array(expected)).max() <= 2
    luma = np.dot(expected, [0.299, 0.587, 0.114])
    assert np.abs(prepare_image(path, size=4, channels=1) - luma).max() <= 2
    assert is_grey(path) == grey


@pytest.mark.parametrize("mode", ["1", "P"])
def test_fine_stripes_become_grey(mode):
    stripes = Image.fromarray(np.tile(np.uint8([0, 255]), (64, 32))).convert(mode)
    assert np.abs(prepare_image(stripes, size=4, channels=1) - 127.5).max() < 5


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_exif_rotation(tmp_path, name):
    image = Image.new("L", (400, 200))
    image.paste(255, (0, 0, 200, 100))  # top left as stored, and so top right as shown
    exif = Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / name, exif=exif)
    pixels = prepare_image(tmp_path / name, size=8, channels=1)
    assert (pixels[0, ::7, ::7] > 127).tolist() == [[False, True], [False, False]]
    with (tmp_path / name).open("rb") as file, Image.open(file) as opened:
        assert np.abs(prepare_image(opened, size=8, channels=1).astype(int) - pixels).max() <= 2
        assert max(opened.size) == 400


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
@pytest.mark.parametrize("kept", [0, 30, 1000])
def test_truncated(tmp_path, name, kept):
    path = tmp_path / name
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(SpirulaError, match=f"{name} is damaged, is cut short"):
        prepare_image(path, size=4, channels=1)


@pytest.mark.parametrize("side", [9000, 10_000, 50_000])  # Pillow is silent, warns and raises
def test_oversized_is_refused_from_the_header(tmp_path, side):
    path = tmp_path / "a.png"
    Image.new("L", (1, 1)).save(path)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.raises(SpirulaError, match=r"a\.png is over the limit of 80,000,000 pixels"):
        prepare_image(path, size=4, channels=1)


def test_refusals(tmp_path):
    Image.new("F", (2, 2), 0.5).save(tmp_path / "a.tif")
    with pytest.raises(SpirulaError, match=r"a\.tif has pixels with no fixed black and white"):
        prepare_image(tmp_path / "a.tif", size=4, channels=1)
    with pytest.raises(SpirulaError, match=r"Cannot read .*absent\.png"):
        prepare_image(tmp_path / "absent.png", size=4, channels=1)
    with pytest.raises(SpirulaError, match="channels must be 1 or 3, not 2"):
        prepare_image(Image.new("L", (2, 2)), size=4, channels=2)
