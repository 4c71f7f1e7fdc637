"""``omniquant quantize``."""

from pathlib import Path
from typing import Annotated

import typer

import omniquant
from omniquant.cli import options
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from omniquant.utils.torchrun import get_rank_and_world_size


def quantize(
    model: Annotated[
        str,
        typer.Argument(
            help="A full-precision model or a PEFT adapter: a directory, or a Hub name with an "
            "optional @revision."
        ),
    ],
    scheme: Annotated[
        str,
        typer.Option("--quantization", "-q", help="The scheme, for example w3g128; see below."),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A new or empty output directory.")
    ],
    max_size: options.MaxSize = None,
    data: options.CalibrationData = None,
    samples: options.CalibrationSampleCount = None,
    seq_len: options.CalibrationSequenceLength = None,
    recipe: options.RecipeName = "default",
    assignments: options.SettingAssignments = None,
    seed: options.CalibrationSeed = 0,
    device: options.Device = "auto",
    max_memory: options.HostMemory = None,
) -> None:
    """Quantize a full-precision model with calibration and write a checkpoint.

    Rerun the same command to resume after an interruption.
    """
    # Imported here so that --help loads neither pydantic nor torch.
    from omniquant.calibration.config import parse_set_assignments
    from omniquant.utils.resources import reuse_freed_memory

    reuse_freed_memory()
    _warn_if_not_deployable(model, scheme)
    checkpoint = omniquant.quantize(
        model,
        scheme,
        output,
        max_size=max_size,
        data=data or "self",
        samples=samples,
        seq_len=seq_len,
        recipe=recipe,
        settings=parse_set_assignments(assignments or ()),
        seed=seed,
        device=device,
        max_memory=max_memory,
    )
    rank, _ = get_rank_and_world_size()
    if rank > 0:
        return
    label = ", simulated only" if checkpoint.scheme.simulated else ""
    typer.echo(f"Wrote {checkpoint.path}: {checkpoint.scheme}, {checkpoint.describe_size()}{label}")


def _warn_if_not_deployable(model: str, scheme_name: str) -> None:
    """Reports before calibration a limit that neither the scheme nor the family makes evident."""
    from omniquant.architecture import Architecture
    from omniquant.compiler.support import check_deployable, get_mlc_model_type
    from omniquant.models.hub import read_config
    from omniquant.utils.progress import logger

    scheme, architecture = Scheme.parse(scheme_name), Architecture.from_config(read_config(model))
    is_mlc_only = get_mlc_model_type(architecture) is not None
    if (architecture.family.is_deployable or is_mlc_only) and not scheme.simulated:
        try:
            check_deployable(architecture, for_mlc_llm=is_mlc_only)
        except OmniQuantError as error:
            logger.warning(f"The checkpoint will run only in PyTorch. {error}")
