"""``omniquant compile``."""

from typing import Annotated

import typer

from omniquant.utils.toolchain import load_tvm_without_torch


def compile(
    model: Annotated[
        str, typer.Argument(help="A checkpoint, or a full-precision model to run in fp16.")
    ],
    output: Annotated[str, typer.Option("--output", "-o", help="The output directory.")],
    target: Annotated[
        str,
        typer.Option(
            help="auto, cpu, cuda, an architecture (sm_80) or a tag (nvidia/nvidia-a100)."
        ),
    ] = "auto",
) -> None:
    """Compile a model library and convert its weights, for use with chat and bench."""
    load_tvm_without_torch()
    from omniquant.runtime.compile import compile

    print(compile(model, output, target=target))
