"""Calibrates a full-precision model that is passed to ``convert_weight``, instead of using RTN."""

from pathlib import Path
from typing import Any

from mlc_llm.support.auto_device import device2str

from mlc_plugin.artifact_checks import format_convert_command
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.compiler.mlc_artifacts import CHECKPOINT_SUBDIRECTORY
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from omniquant.utils.progress import logger

_RECIPE = "default"


def calibrate_model(
    model_directory: Path,
    scheme: Scheme,
    output_directory: Path,
    lora_adapter: Path | None,
    device: Any,
) -> Checkpoint:
    """Calibrates a model with the default recipe, and returns the new checkpoint.

    Args:
        model_directory: The full-precision model.
        scheme: The quantization scheme.
        output_directory: The checkpoint is written to a subdirectory of it.
        lora_adapter: An adapter to merge into the model first, or None.
        device: The calibration device, as a name or a TVM device.
    """
    # These modules import torch, which nothing else in the plugin needs.
    from omniquant.calibration.config import build_calibration_config
    from omniquant.calibration.planning.time_estimate import estimate_calibration_duration
    from omniquant.calibration.quantize import quantize
    from omniquant.models.hub import resolve_model
    from omniquant.models.loading import resolve_torch_device
    from omniquant.models.overlay import overlay_adapter

    checkpoint_directory = output_directory / CHECKPOINT_SUBDIRECTORY
    if is_checkpoint(checkpoint_directory):
        quantization = Checkpoint.open(checkpoint_directory).scheme.mlc_name
        command = format_convert_command(quantization, output_directory, checkpoint_directory)
        raise OmniQuantError(
            f"{checkpoint_directory} contains an earlier calibration; remove it, or convert it "
            f"with {command}."
        )
    source = resolve_model(model_directory)
    if lora_adapter is not None:
        source = overlay_adapter(source, Path(lora_adapter))
    device = (device if isinstance(device, str) else device2str(device)).replace("cpu:0", "cpu")
    request = build_calibration_config(source, scheme, _RECIPE, None, None, seed=0)
    duration = estimate_calibration_duration(
        request.architecture, request.recipe, True, resolve_torch_device(device)
    )
    logger.info(
        f"{model_directory} is a full-precision model, so it is first calibrated to {scheme}, "
        f"which takes roughly {duration}. The checkpoint is written to {checkpoint_directory}. "
        "`omniquant quantize` offers other recipes and data."
    )
    model = model_directory if lora_adapter is None else source
    return quantize(model, scheme, checkpoint_directory, recipe=_RECIPE, device=device)
