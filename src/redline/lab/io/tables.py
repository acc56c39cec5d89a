"""Tables and sections of text, before they go to a terminal, a page or Markdown."""

import contextlib
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from redline.lab.io.redaction import printable

__all__ = [
    "Section",
    "Table",
    "counted",
    "figure",
    "print_json",
    "print_note",
    "print_sections",
    "print_text",
    "print_utf8",
    "table_lines",
]

_WIDEST_PADDING = 40
_WIDEST_TEXT = 110


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    numeric: frozenset[int] = frozenset()  # the columns to align to the right


class Section(NamedTuple):
    """A block is a table or a paragraph. In a terminal, a paragraph keeps its leading spaces."""

    title: str
    blocks: Sequence[Table | str]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    if 0 < value < 1:
        return f"{value:.3g}"
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"


def table_lines(table: Table) -> list[str]:
    """Never cut to the terminal's width: a figure with a digit missing would mislead."""
    cells: Sequence[list[str]] = [list(map(printable, row)) for row in (table.header, *table.rows)]
    widths = [min(max(map(len, column)), _WIDEST_PADDING) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if column in table.numeric else cell.ljust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    ]


def print_sections(sections: Iterable[Section]) -> None:
    """Leaves out the empty ones. Paragraphs are wrapped only for a terminal, and commands never."""
    width = min(shutil.get_terminal_size().columns, _WIDEST_TEXT) if sys.stdout.isatty() else 0
    texts = []
    for title, blocks in sections:
        lines = [f"  {line}" for block in blocks for line in _block_lines(block, width)]
        if lines:
            texts.append("\n".join([printable(title), *lines]))
    print_text("\n\n".join(texts))


def print_json(document: dict[str, Any]) -> None:
    print_text(json.dumps(document, indent=2))


def print_note(message: str) -> None:
    """Prints one line on standard error, with its control codes escaped."""
    print(printable(message), file=sys.stderr, flush=True)


def print_text(text: str) -> None:
    """Spells out what the locale cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    with _reader_may_leave():
        print(text.encode(encoding, "backslashreplace").decode(encoding))


def print_utf8(data: bytes) -> None:
    """For a document, which is the same in any locale. Adds no newline."""
    with _reader_may_leave():
        sys.stdout.flush()
        sys.stdout.buffer.write(data)


@contextlib.contextmanager
def _reader_may_leave() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # such as `head` has read enough; the flush at exit must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _block_lines(block: Table | str, width: int) -> list[str]:
    if isinstance(block, Table):
        return table_lines(block)[not any(block.header) :] if block.rows else []
    if width < _WIDEST_PADDING or block.startswith("$ "):
        return [printable(block)] if block else []
    indent = " " * (len(block) - len(block.lstrip()) + 2)
    return textwrap.wrap(
        printable(block),
        width - 2,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
