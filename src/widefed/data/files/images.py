"""Folders of images: class/image, or client/class/image."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from widefed.data.files.array_set import ArraySet, visible
from widefed.data.reading import reading_as
from widefed.data.tensors import require_room
from widefed.errors import InputError

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
HIGH_DEPTH_MODES = {"I", "I;16", "I;16B", "F"}
GREY_MODES = {"1", "L", "LA", *HIGH_DEPTH_MODES}
# Images that are larger, or that differ in size, are resized to this square by default.
DEFAULT_SIDE = 64
MAX_DEPTH = 4


class PixelFormat(NamedTuple):
    channels: int
    height: int
    width: int
    high_depth: bool  # Whether pixels keep their own values, rather than becoming bytes.


def image_files(folder: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    for entry in visible(folder):
        if entry.is_dir() and depth:
            yield from image_files(entry, depth - 1)
        elif entry.suffix.lower() in SUFFIXES:
            yield entry


def read_image_tree(folder: Path, pixel_format: PixelFormat) -> ArraySet:
    files = list(image_files(folder))
    parts = [file.relative_to(folder).parts for file in files]
    for file, each in zip(files, parts, strict=True):
        if len(each) != len(parts[0]) or len(each) not in (2, 3):
            other = f", as is {files[0]}" if len(parts[0]) in (2, 3) else ""
            raise InputError(f"{file} should be in {folder} as class/image or as client/class/image{other}.")
    clients = np.array([each[0] for each in parts]) if len(parts[0]) == 3 else None
    return ArraySet(folder, read_images(files, pixel_format), np.array([each[-2] for each in parts]), clients)


def common_format(files: list[Path], side: int | None) -> PixelFormat:
    """Only the files' headers are read."""
    sizes, modes = set(), set()
    for file in files:
        with _opened(file) as image:
            sizes.add(image.size)
            modes.add(image.mode)
    width, height = sizes.pop()
    if side or sizes or max(width, height) > DEFAULT_SIDE:
        width = height = side or DEFAULT_SIDE
    return PixelFormat(1 if modes <= GREY_MODES else 3, height, width, modes <= HIGH_DEPTH_MODES)


def read_images(files: list[Path], pixel_format: PixelFormat) -> NDArray[Any]:
    channels, height, width, high_depth = pixel_format
    needed = (12 if high_depth else 2) * len(files) * channels * height * width
    require_room(needed, f"holding {len(files):,} images of {width}×{height}", "Lower image_size.")
    mode = "F" if high_depth else "L" if channels == 1 else "RGB"
    pixels = np.empty((len(files), channels, height, width), np.float32 if high_depth else np.uint8)
    for row, file in zip(pixels, files, strict=True):
        with _opened(file) as image:
            upright = ImageOps.exif_transpose(image)
            converted = (upright if high_depth else _eight_bits(upright)).convert(mode)
            resized = np.asarray(converted.resize((width, height), Image.Resampling.BILINEAR))
            row[:] = resized.reshape(height, width, channels).transpose(2, 0, 1)
    return pixels


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would turn most of a 16-bit image white, and show what transparency hides."""
    if image.mode == "F":
        raise ValueError("its pixels are real numbers, and those of other images are not")
    if image.mode.startswith("I"):
        return Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    errors = SyntaxError, Image.DecompressionBombError
    with reading_as("an image", file, *errors), Image.open(file, formats=FORMATS) as image:
        yield image
