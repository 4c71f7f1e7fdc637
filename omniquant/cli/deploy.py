"""``omniquant deploy``."""

from pathlib import Path
from typing import Annotated

import typer

import omniquant
from omniquant.cli import options


def deploy(
    model: Annotated[
        str, typer.Argument(help="A checkpoint, or a model to quantize, as for quantize.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A new or empty output directory.")
    ],
    scheme: Annotated[
        str | None,
        typer.Option(
            "--quantization",
            "-q",
            help="The scheme, for example w3g128; see below.",
            show_default="the checkpoint's, or the most accurate that fits --gpu-memory",
        ),
    ] = None,
    max_size: options.MaxSize = None,
    gpu_memory: options.GpuMemory = None,
    context: Annotated[
        int | None,
        typer.Option(
            help="Maximum length of a conversation, in tokens.",
            show_default="the model's limit; at most 8192 with --gpu-memory or --max-batch",
        ),
    ] = None,
    max_batch: options.MaxBatch = None,
    device: Annotated[
        str, typer.Option(help="Compilation target: auto, cpu, cuda, nvidia/nvidia-a100, ...")
    ] = "auto",
    conv_template: Annotated[
        str | None,
        typer.Option(
            help="Name of an MLC-LLM conversation template.",
            show_default="the one that gives the same token ids as the model's chat template",
        ),
    ] = None,
    data: options.CalibrationData = None,
    samples: options.CalibrationSampleCount = None,
    seq_len: options.CalibrationSequenceLength = None,
    recipe: options.RecipeName = "default",
    assignments: options.SettingAssignments = None,
    seed: options.CalibrationSeed = 0,
    calibration_device: options.Device = "auto",
    max_memory: options.HostMemory = None,
) -> None:
    """Quantize the model if necessary, then convert, configure and compile it for MLC-LLM.

    It prints the memory budget, and the commands that chat with the result and serve it. The
    options from --data on are those of quantize.
    """
    # Imported here so that --help does not load pydantic.
    from omniquant.calibration.config import parse_set_assignments
    from omniquant.utils.resources import reuse_freed_memory

    reuse_freed_memory()
    deployment = omniquant.deploy(
        model,
        output,
        scheme=scheme,
        max_size=max_size,
        gpu_memory=gpu_memory,
        context=context,
        max_batch=max_batch,
        device=device,
        conv_template=conv_template,
        recipe=recipe,
        data=data or "self",
        samples=samples,
        seq_len=seq_len,
        settings=parse_set_assignments(assignments or ()),
        seed=seed,
        calibration_device=calibration_device,
        max_memory=max_memory,
    )
    typer.echo(f"# {deployment.budget.describe()}")
    typer.echo(deployment.chat_command)
    typer.echo(deployment.serve_command)
