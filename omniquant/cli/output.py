"""Prints result tables to standard output."""

import io
import sys
from collections.abc import Sequence

from omniquant.evaluation.formatting import format_metric, format_stderr_note


def format_cell(value: float | None, stderr: float | None, format_spec: str) -> str:
    """Like ``format_metric``, but in ASCII, which every encoding of standard output supports."""
    return format_metric(value, stderr, format_spec, "+/-")


def print_stderr_note(sample_count: int, unit: str = "samples") -> None:
    """Explains the missing standard errors if ``sample_count`` is too low to estimate them."""
    if note := format_stderr_note(sample_count, unit):
        print(note)


def print_table(
    rows: Sequence[Sequence[object]], header: Sequence[str] = (), right_align_values: bool = False
) -> None:
    """Prints one line per row, with aligned columns and no borders or colors.

    The output does not depend on the terminal width: cells are never wrapped or truncated.

    Args:
        rows: The cells. Each is converted with ``str`` and is never parsed as markup.
        header: The column titles. If it is empty, there is no header line.
        right_align_values: Whether to right-align every column except the first.
    """
    # Imported here so that --help does not load rich.
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, show_header=False)
    for row in [header, *rows] if header else rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    if right_align_values:
        for column in table.columns[1:]:
            column.justify = "right"
    buffer = io.StringIO()
    # With TERM=dumb, rich ignores `width` on what it takes for a terminal (FORCE_COLOR).
    Console(file=buffer, width=sys.maxsize, force_terminal=False, force_jupyter=False).print(table)
    for line in buffer.getvalue().splitlines():
        print(line.rstrip())
