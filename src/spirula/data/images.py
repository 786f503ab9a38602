"""One image of any usual kind, as a small square of bytes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from spirula.data.in_memory import to_numbers
from spirula.data.tree import File
from spirula.errors import SpirulaError, check_count
from spirula.files import system_errors

FORMATS = ("PNG", "JPEG", "GIF", "BMP", "PPM", "TIFF", "WEBP")
READ = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".gif", ".bmp", ".tif", ".tiff", ".webp"}
READ |= {".pbm", ".pgm", ".ppm", ".pnm"}
REFUSED = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".psd", ".tga", ".ico", ".exr"}
REFUSED |= {".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw"}
SUFFIXES = READ | REFUSED  # the refused are listed too, so that none goes missing unseen
MAX_PIXELS, MAX_SIZE = 80_000_000, 2048


def prepare_image(image: Image.Image | File, *, size: int, channels: int) -> NDArray[np.uint8]:
    """Turn an image upright, lay it on white, and resize the whole of it to a square.

    Args:
        image: A Pillow image, or an image file.
        size: The side of the square.
        channels: 1 for grey, or 3 for colour.

    Returns:
        A uint8 array of shape (channels, size, size).
    """
    check_shape(size, channels)
    if isinstance(image, Image.Image):
        with _image_errors(getattr(image, "filename", "") or "The image"):
            return _convert(image, size, channels)
    with _open(image) as opened:
        # A JPEG can shrink as it is decoded. The margin leaves the last word to the filter.
        opened.draft(None, (4 * size, 4 * size))
        return _convert(opened, size, channels)


def to_image(example: object, where: str) -> Image.Image:
    """Convert an array of bytes, or of floats from 0 to 1, with its channels first or last."""
    if isinstance(example, Image.Image):
        return example
    pixels = to_numbers(example, where)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and pixels.shape[2] not in (1, 3):
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise SpirulaError(f"The shape of {where} is {pixels.shape}, which is not an image's.")
    white = 255 if pixels.dtype.kind in "iu" else 1
    if not pixels.size or not 0 <= pixels.min() <= pixels.max() <= white:
        raise SpirulaError(f"The pixels of {where} must be bytes, or floats from 0 to 1.")
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    return Image.fromarray((pixels * (255 / white)).round().astype(np.uint8))


def is_grey(file: File) -> bool:
    """Judge by the mode in the header, without decoding."""
    with _open(file) as image:
        return image.mode in ("1", "L", "LA") or image.mode.startswith("I")


def check_shape(size: int, channels: int) -> None:
    check_count("size", size, most=MAX_SIZE)
    if check_count("channels", channels) not in (1, 3):
        raise SpirulaError(f"channels must be 1 or 3, not {channels}.")


def _convert(image: Image.Image, size: int, channels: int) -> NDArray[np.uint8]:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    pixels = np.asarray(image.resize((size, size), Image.Resampling.LANCZOS))
    return np.atleast_3d(pixels).transpose(2, 0, 1).copy()


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale 16-bit grey, which Pillow's own conversion would clip."""
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise SpirulaError("has pixels with no fixed black and white; save it with 8 or 16 bits")
    grey = ((values.astype(np.int32) + 128) // 257).astype(np.uint8)
    grey[values == image.info.get("transparency", -1)] = 255
    return Image.fromarray(grey)


@contextmanager
def _open(file: File) -> Iterator[Image.Image]:
    if file.suffix.lower() in REFUSED:
        raise SpirulaError(f"{file} is in a format that is not read; convert it to PNG or JPEG.")
    with (
        system_errors("read", file),
        file.open("rb") as stream,
        _image_errors(file),
        Image.open(stream, formats=FORMATS) as image,
    ):
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


@contextmanager
def _image_errors(name: object) -> Iterator[None]:
    """Name the image in every fault. Pillow warns only of odd metadata or size."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except SpirulaError as error:
        raise SpirulaError(f"{name} {error}.") from None
    except Image.DecompressionBombError:
        raise SpirulaError(f"{name} is over the limit of {MAX_PIXELS:,} pixels.") from None
    except Exception as error:  # on a damaged file, Pillow raises almost any type
        raise SpirulaError(f"{name} is damaged, is cut short or is not an image.") from error
