"""Tables and sections of text in a form that suits any output, and their printing in a terminal."""

import contextlib
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from redline.lab.io.redaction import printable

_WIDEST_PADDING = 40
_WIDEST_TEXT = 110


class Table(NamedTuple):
    """Cells that are already formatted. A header of empty strings is not shown."""

    header: list[str]
    rows: list[list[str]]
    numeric: frozenset[int] = frozenset()  # indices of the columns that align to the right


class Section(NamedTuple):
    """A title with its tables and paragraphs. A terminal keeps a paragraph's leading spaces."""

    title: str
    blocks: Sequence[Table | str]


def counted(count: int, noun: str) -> str:
    """Returns "1 run" or "2,000 runs"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def figure(value: float | None) -> str:
    """Formats a measurement with at least three significant digits, or None as "-"."""
    if value is None:
        return "-"
    if 0 < value < 1:
        return f"{value:.3g}"
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"


def value_text(value: Any, longest: int = 120, missing: str = "-") -> str:
    """Formats a setting's value: text as it is, and anything else as JSON."""
    text = value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)
    text = missing if value is None else text
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def table_lines(table: Table) -> list[str]:
    """Returns aligned lines.

    They are never cut to the terminal's width, which could drop digits.
    """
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
    """Prints the sections that have content.

    Paragraphs are wrapped only in a terminal. A command, which starts with "$ ", is never wrapped.
    """
    width = min(shutil.get_terminal_size().columns, _WIDEST_TEXT) if sys.stdout.isatty() else 0
    texts = []
    for title, blocks in sections:
        lines = [f"  {line}" for block in blocks for line in _block_lines(block, width)]
        if lines:
            texts.append("\n".join([printable(title), *lines]))
    print_text("\n\n".join(texts))


def print_json(document: dict[str, Any]) -> None:
    print_text(json.dumps(document, indent=2))


def print_result(as_json: bool, document: dict[str, Any], sections: Iterable[Section]) -> None:
    if as_json:
        print_json(document)
    else:
        print_sections(sections)


def print_note(message: str) -> None:
    """Prints one line on standard error, with its control codes escaped."""
    print(printable(message), file=sys.stderr, flush=True)


def encodable(text: str) -> str:
    """Escapes any character that standard output's locale cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def print_text(text: str) -> None:
    with _ignoring_closed_pipe():
        print(encodable(text))


def print_utf8(data: bytes) -> None:
    """Prints a document's bytes unchanged in any locale, and adds no newline."""
    with _ignoring_closed_pipe():
        sys.stdout.flush()
        sys.stdout.buffer.write(data)


@contextlib.contextmanager
def _ignoring_closed_pipe() -> Iterator[None]:
    """Ignores a closed pipe on standard output, as when `head` has read enough."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:  # redirect to /dev/null, or the flush at exit would fail too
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
