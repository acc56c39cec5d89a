"""Tile tables: the fastest tiles on one type of GPU. Some ship, and `redline tune` writes more."""

import json
import logging
import os
import re
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from redline.kernels.cuda.runtime import Card
from redline.kernels.ops.gemm.packing import PIECE_BYTES
from redline.kernels.ops.gemm.tiles import GemmShape, Tile
from redline.spec.errors import SettingError
from redline.spec.files import decode_text, write_atomically

FORMAT_VERSION = 2
SHIPPED = Path(__file__).with_name("tables")
_MAX_BYTES = 2**24
_log = logging.getLogger(__name__)


class _Header(msgspec.Struct):
    format_version: int


class _Table(_Header):
    card: str
    tiles: list[tuple[GemmShape, Tile]]


def file_name(card: Card) -> str:
    return re.sub(r"[^a-z0-9]+", "-", card.name.lower()).strip("-") + ".json"


def user_table(card: Card) -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    return data / "redline" / "tiles" / file_name(card)


def load_tiles(card: Card) -> dict[GemmShape, Tile]:
    """The shipped tiles, overridden by the user's. A bad table costs only speed, so it warns."""
    tiles: dict[GemmShape, Tile] = {}
    for path in SHIPPED / file_name(card), user_table(card):
        try:
            stored = read_table(path)
        except SettingError as error:
            _log.warning("%s; not using it", error)
            continue
        usable = {
            gemm: tile
            for gemm, tile in stored.items()
            if gemm.format in PIECE_BYTES and tile.fits(gemm, card)
        }
        if len(usable) < len(stored):
            _log.warning("%s: %d tiles cannot run on this card", path, len(stored) - len(usable))
        tiles |= usable
    return tiles


def read_table(path: Path, card: Card | None = None) -> dict[GemmShape, Tile]:
    """A missing or empty file gives no tiles. With `card`, another card's table is refused."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise SettingError(f"{path} is not a file")
        if status.st_size > _MAX_BYTES:
            raise SettingError(f"{path} is over {_MAX_BYTES >> 20} MiB, so it is no tuning table")
        data = path.read_bytes()
        if not data:
            return {}
        text = decode_text(data)
        version = msgspec.json.decode(text, type=_Header).format_version
        if version != FORMAT_VERSION:
            raise SettingError(
                f"{path} has format version {version}; this release reads only {FORMAT_VERSION}"
            )
        table = msgspec.json.decode(text, type=_Table)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, UnicodeError, RecursionError, msgspec.DecodeError) as error:
        raise SettingError(f"{path} is not a readable tuning table: {error}") from error
    if card is not None and table.card != card.name:
        raise SettingError(f"{path} is the table of {table.card!r}, not of {card.name!r}")
    return dict(table.tiles)


def check_updatable(path: Path, card: Card) -> None:
    """Raises if `update_table` could not read or create the file. It changes no file."""
    read_table(path, card)
    with _writing(path) as folder:
        tempfile.TemporaryFile(dir=folder).close()


def update_table(path: Path, card: Card, tiles: Mapping[GemmShape, Tile]) -> None:
    """Adds `tiles` to those in the file, and replaces the file atomically."""
    rows = (json.dumps(entry) for entry in sorted((read_table(path, card) | dict(tiles)).items()))
    header = {
        "format_version": FORMAT_VERSION,
        "card": card.name,
        "columns": [GemmShape._fields, Tile._fields],
    }
    text = json.dumps(header)[:-1] + ', "tiles": [\n' + ",\n".join(rows) + "\n]}\n"
    with _writing(path):
        write_atomically(path, text.encode())


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    """Makes and yields the folder that `path` is really in. An OSError becomes a SettingError."""
    try:
        folder = path.resolve().parent
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        raise SettingError(f"could not write {path}: {error.strerror}") from error
