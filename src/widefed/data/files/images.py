"""Folders of images: class/image, or client/class/image."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from widefed import memory
from widefed.data.files.bundle import Bundle, visible
from widefed.errors import InputError, one_line

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
DEEP_MODES = {"I", "I;16", "I;16B", "F"}
GREY_MODES = {"1", "L", "LA", *DEEP_MODES}
# Images that are larger, or that differ in size, are resized to this square by default.
USUAL_SIDE = 64
DEEPEST = 4


class Form(NamedTuple):
    channels: int
    height: int
    width: int
    deep: bool  # Whether pixels keep their own values, rather than becoming bytes.


def image_files(folder: Path, depth: int = DEEPEST) -> Iterator[Path]:
    for entry in visible(folder):
        if entry.is_dir() and depth:
            yield from image_files(entry, depth - 1)
        elif entry.suffix.lower() in SUFFIXES:
            yield entry


def read_image_tree(folder: Path, form: Form) -> Bundle:
    files = list(image_files(folder))
    parts = [file.relative_to(folder).parts for file in files]
    for file, each in zip(files, parts, strict=True):
        if len(each) != len(parts[0]) or len(each) not in (2, 3):
            other = f", as does {files[0]}" if len(parts[0]) in (2, 3) else ""
            raise InputError(f"{file} should lie in {folder} as class/image or as client/class/image{other}.")
    clients = np.array([each[0] for each in parts]) if len(parts[0]) == 3 else None
    return Bundle(folder, read_images(files, form), np.array([each[-2] for each in parts]), clients)


def common_form(files: list[Path], side: int | None) -> Form:
    """Only the files' headers are read."""
    sizes, modes = set(), set()
    for file in files:
        with _opened(file) as image:
            sizes.add(image.size)
            modes.add(image.mode)
    width, height = sizes.pop()
    if side or sizes or max(width, height) > USUAL_SIDE:
        width = height = side or USUAL_SIDE
    return Form(1 if modes <= GREY_MODES else 3, height, width, modes <= DEEP_MODES)


def read_images(files: list[Path], form: Form) -> NDArray[Any]:
    channels, height, width, deep = form
    purpose = f"holding {len(files):,} images of {width}×{height}"
    memory.require(
        (12 if deep else 2) * len(files) * channels * height * width,
        torch.device("cpu"),
        purpose,
        "Lower image_size.",
    )
    pixels = np.empty((len(files), channels, height, width), np.float32 if deep else np.uint8)
    for row, file in zip(pixels, files, strict=True):
        with _opened(file) as image:
            upright = ImageOps.exif_transpose(image)
            plain = (
                upright.convert("F")
                if deep
                else _eight_bits(upright).convert("L" if channels == 1 else "RGB")
            )
            resized = np.asarray(plain.resize((width, height), Image.Resampling.BILINEAR))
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
    try:
        with Image.open(file, formats=FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {file} as an image ({one_line(error)}).") from None
