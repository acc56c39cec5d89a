"""Finds an image's file, or its URL, in any of the ways that clients write one."""

import binascii
import hashlib
import io
import re
from base64 import b64decode
from collections.abc import Mapping
from typing import Any, NamedTuple

from PIL import Image

MAX_FILE_BYTES = 20 << 20

_DATA_URL = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_WEB_URL = re.compile(r"https?://", re.IGNORECASE)
_BASE64_STARTS = "iVBOR", "/9j/", "UklGR", "R0lGOD"  # of PNG, JPEG, WebP and GIF
_MAX_URL_LENGTH = 8192
_BASE64_PIECE = 1 << 20  # characters; decoding holds the interpreter's lock, and streams need it
_DATA_KEYS = "data", "base64", "file_data"
_HOLDER_KEYS = "image_url", "url", "source", "file", "image", "image_pil"


class BadImage(Exception):
    """Its message can follow "because"."""


class Url(NamedTuple):
    text: str


class ImageFile(NamedTuple):
    """Base64 stays as it came until the image must be decoded, which a known one need not be."""

    content: bytes | str
    digest: bytes

    @classmethod
    def of(cls, content: bytes | str) -> "ImageFile":
        is_text = isinstance(content, str)
        size = len(content) * 0.75 - 2 if is_text else len(content)  # Base64 pads up to two bytes
        if size > MAX_FILE_BYTES:
            raise too_many_bytes()
        data = content.encode("ascii", "replace") if isinstance(content, str) else content
        return cls(content, hashlib.sha256(data).digest() + bytes([is_text]))

    def read(self) -> bytes:
        if isinstance(self.content, bytes):
            return self.content
        pieces, rest = [], ""
        try:
            for first in range(0, len(self.content), _BASE64_PIECE):
                text = rest + "".join(self.content[first : first + _BASE64_PIECE].split())
                whole = len(text) - len(text) % 4
                pieces.append(b64decode(text[:whole], "-_"))
                rest = text[whole:]
            return b"".join([*pieces, b64decode(rest + "==", "-_")])
        except (binascii.Error, ValueError):
            raise BadImage("its data is not valid Base64") from None


Source = ImageFile | Url | BadImage


def too_many_bytes() -> BadImage:
    return BadImage(f"its file is over the limit of {MAX_FILE_BYTES >> 20} MiB")


def source_in(value: Any) -> Source:
    """Takes a message's part, or an entry of `image_data`."""
    try:
        return _source(value, depth=0)
    except BadImage as error:
        return error.with_traceback(None)


def as_png(image: Image.Image) -> bytes:
    """For an image that a Python caller has decoded already. It keeps its EXIF rotation."""
    file = io.BytesIO()
    if image.mode not in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.save(file, "PNG", compress_level=1, exif=image.getexif())
    return file.getvalue()


def _source(value: Any, depth: int) -> ImageFile | Url:
    if isinstance(value, Image.Image):
        value = as_png(value)
    if isinstance(value, bytes | bytearray | memoryview):
        return ImageFile.of(bytes(value))
    if isinstance(value, str):
        return _from_text(value, is_data=False)
    if isinstance(value, Mapping) and depth < 3:
        for data in filter(None, map(value.get, _DATA_KEYS)):
            if isinstance(data, str):
                return _from_text(data, is_data=True)
        for holder in filter(None, map(value.get, _HOLDER_KEYS)):
            return _source(holder, depth + 1)
        if value.get("file_id"):
            raise BadImage("it names an uploaded file, and this server stores none")
    raise BadImage("it has neither data nor a URL")


def _from_text(text: str, is_data: bool) -> ImageFile | Url:
    if url := _DATA_URL.match(text):
        return ImageFile.of(text[url.end() :])
    if _WEB_URL.match(text):
        if len(text) > _MAX_URL_LENGTH:
            raise BadImage(f"its URL has over {_MAX_URL_LENGTH} characters")
        return Url(text)
    if is_data or text.startswith(_BASE64_STARTS):
        return ImageFile.of(text)
    raise BadImage("it is neither Base64 nor an http or https URL, and no local file is ever read")
