"""``omniquant repack``."""

from pathlib import Path
from typing import Annotated

import typer

import omniquant


def repack(
    model: Annotated[
        str,
        typer.Argument(
            help="A quantized model: a directory, or a hub name with an optional @revision."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A new or empty output directory.")
    ],
) -> None:
    """Convert a GPTQ, AWQ, AutoRound or compressed-tensors model to a checkpoint, exactly."""
    checkpoint = omniquant.repack(model, output)
    typer.echo(f"Wrote {checkpoint.path}: {checkpoint.scheme}")
