"""The command line. Each command's module parses flags, calls one function and prints the result.

The docstring of a command function is its ``--help`` text. Modules that need torch or TVM are
imported inside those functions, so that ``--help`` loads neither.
"""

import gc
import sys
from typing import Annotated

import typer

import omniquant
from omniquant.cli import (
    bench,
    chat,
    compare,
    compile,
    deploy,
    doctor,
    eval,
    plan,
    push,
    quantize,
    repack,
    report,
    tasks,
    tune,
)
from omniquant.cli.options import CALIBRATION_EPILOG
from omniquant.errors import OmniQuantError

app = typer.Typer(
    help="Quantize a model to 2, 3 or 4 bits, then run, evaluate and benchmark it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Without rich formatting, --help takes half the time.
)
for command in (
    plan.plan,
    quantize.quantize,
    repack.repack,
    chat.chat,
    eval.eval,
    tasks.tasks,
    compare.compare,
    report.report,
    bench.bench,
    tune.tune,
    compile.compile,
    deploy.deploy,
    push.push,
    doctor.doctor,
):
    app.command(
        # Without it, the list of commands truncates each summary to one line.
        short_help=(command.__doc__ or "").partition("\n\n")[0],
        epilog=CALIBRATION_EPILOG if command in (quantize.quantize, deploy.deploy) else None,
    )(command)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"omniquant {omniquant.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version and exit.", callback=_print_version, is_eager=True
        ),
    ] = False,
) -> None:
    """Declares the options that precede the command name."""


def main() -> None:
    """Runs the command in ``sys.argv``. An expected error prints one line and exits with 1."""
    # Importing torch or TVM allocates a million objects, which the garbage collector would scan
    # repeatedly at its default threshold.
    gc.set_threshold(100_000)
    try:
        app()
    except (OmniQuantError, OSError) as error:
        sys.exit(f"error: {error}")
