"""The command-line entry point that the scripts share."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import typer

from omniquant.errors import OmniQuantError


def run_command(
    function: Callable[..., None], argv: Sequence[str] | None = None, **context_settings: Any
) -> None:
    """Calls ``function`` with the options in ``argv`` (by default ``sys.argv``), and exits.

    A user error is printed as one line. ``context_settings`` are passed to typer.
    """
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command(context_settings={"help_option_names": ["-h", "--help"], **context_settings})(
        function
    )
    try:
        app(argv)
    except (OmniQuantError, OSError) as error:
        sys.exit(f"error: {error}")
