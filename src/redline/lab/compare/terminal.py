"""Prints a comparison in a terminal, with each verdict in its colour."""

from rich.console import Console
from rich.text import Text

from redline.lab.compare import wording
from redline.lab.compare.comparison import Comparison
from redline.lab.compare.differences import ONE_SIDED
from redline.lab.io.redaction import printable
from redline.lab.io.tables import print_text, table_lines

_STYLES = {"better": "green", "worse": "red", "same": "", "inconclusive": "yellow"}
_MOST_ONE_SIDED = 8  # more are only counted, since two engines differ in hundreds


def print_comparison(comparison: Comparison) -> None:
    console = Console(highlight=False)

    def show(text: str = "", style: str = "") -> None:
        # The text is captured, since on a closed pipe rich exits with 1, which means "worse".
        with console.capture() as line:
            console.print(Text(printable(text), style), soft_wrap=True, end="")
        print_text(line.get())

    for side in comparison.differences:
        show(wording.conclusion(comparison, side), f"bold {_STYLES[comparison.verdict_of(side)]}")
    show()
    for side, series in comparison.sides.items():
        version = series.runs[-1].server_version
        show(f"{side}: {series.label}" + (f" (version {version})" if version else ""), "bold")
    for side, differences in comparison.differences.items():
        every = wording.rows_table(side, comparison.rows_of(side))
        header, *lines = table_lines(every)
        remaining = iter(lines)
        for title, rows in wording.row_groups(comparison, side):
            show()
            show(title, "bold")
            show(header, "dim")
            for row in rows:
                show(next(remaining), _STYLES[row.verdict])
        show()
        listed = [one for one in differences if one.note != ONE_SIDED]
        if (one_sided := len(differences) - len(listed)) <= _MOST_ONE_SIDED:
            listed, one_sided = differences, 0
        if listed:
            header, *lines = table_lines(wording.differences_table(side, listed))
            show(header, "dim")
            for one, line in zip(listed, lines, strict=True):
                show(line, "" if one.matters else "dim")
        if one_sided:
            show(f"{one_sided} more settings exist on one side only; --json lists them.", "dim")
        if not differences:
            show(f"No setting, version or workload is known to differ between A and {side}.")
    for warning in comparison.warnings:
        show()
        show(f"warning [{warning.code}]: {warning.message}", "yellow")
        if warning.command:
            show(f"  try: {warning.command}")
    show()
    show(wording.method(comparison), "dim")
