"""Checks an image's header, and turns its file into the pixels that the vision tower takes."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from redline.engine.frontend.images.sources import BadImage
from redline.spec.vision import MAX_ASPECT, MAX_PIXELS, VisionSpec

_FORMATS = "PNG", "JPEG", "WEBP", "GIF"  # Pillow tries no other decoder
# Each scan of a progressive JPEG visits the whole image, and takes only a few bytes of the file.
_MAX_SCANS, _JPEG_START, _SCAN_MARKER = 500, b"\xff\xd8", b"\xff\xda"
_MAX_CHUNKS, _PNG_START = 2**16, b"\x89PNG\r\n\x1a\n"


class Decoded(NamedTuple):
    rows: int  # of tokens
    columns: int
    pixels: bytes  # RGB, row by row


def count_tokens(data: bytes, spec: VisionSpec) -> int:
    """Reads only the header. EXIF rotation may swap rows and columns, but not their product."""
    with _opened(data) as image:
        rows, columns = spec.grid_of(image.height, image.width)
    return rows * columns


def decode(data: bytes, spec: VisionSpec) -> Decoded:
    """An animation gives its first frame."""
    with _opened(data) as file:
        file.load()
        with suppress(SyntaxError, ValueError, TypeError, KeyError, OSError, struct.error):
            ImageOps.exif_transpose(file, in_place=True)  # broken EXIF data only means no rotation
        rows, columns = spec.grid_of(file.height, file.width)
        size = columns * spec.token_side, rows * spec.token_side
        scaled = _as_rgb(file).resize(size, Image.Resampling.BICUBIC)
    return Decoded(rows, columns, scaled.tobytes())


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Raises BadImage for whatever goes wrong in its block too."""
    try:
        if data.startswith(_PNG_START):
            _check_png(data)
        if data.startswith(_JPEG_START) and data.count(_SCAN_MARKER) > _MAX_SCANS:
            raise BadImage(f"it is a JPEG of over {_MAX_SCANS} scans")
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            _check_size(*image.size)
            yield image
    except BadImage:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadImage(f"it has over {MAX_PIXELS:,} pixels, which is the limit") from None
    except UnidentifiedImageError:
        raise BadImage("it is not a PNG, JPEG, WebP or GIF file") from None
    except Exception as error:  # a decoder can fail in any way
        raise BadImage(
            f"it cannot be decoded: {str(error)[:100] or type(error).__name__}"
        ) from None


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"it is {width} x {height}, and the limit is {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise BadImage(f"it is {width} x {height}, and a side may be {MAX_ASPECT} times the other")


def _check_png(data: bytes) -> None:
    """Pillow fills an animation's canvas as it opens the file, before anyone can check its size."""
    at = len(_PNG_START)
    for _ in range(_MAX_CHUNKS):
        if len(data) < at + 16:
            return
        length, kind, width, height = struct.unpack_from(">I4sII", data, at)
        if kind == b"IEND":
            return
        if kind == b"IHDR":
            _check_size(width, height)
        at += 12 + length
    raise BadImage(f"it is a PNG of over {_MAX_CHUNKS} chunks")


def _as_rgb(image: Image.Image) -> Image.Image:
    """What is transparent becomes white, as a page would show it.

    Dropping the alpha channel would turn black lines on a transparent ground into a black square.
    """
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, and not scale it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    front = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(front, mask=front)
    return page
