"""Validates the input model of ``convert_weight`` and ``gen_config``."""

from pathlib import Path

from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.checkpoint.layout import CONFIG_FILE
from omniquant.compiler.mlc_artifacts import parse_omniquant_scheme, read_json_or_empty
from omniquant.compiler.support import check_deployable
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme


def get_model_directory(path: Path) -> Path:
    """Returns the directory for a model argument, which is a directory or a file in it."""
    return path.parent if path.is_file() else path


def read_source_scheme(directory: Path, quantization: str) -> Scheme:
    """Returns the scheme ``quantization`` for a model that ``check_source_model`` accepts.

    Raises:
        OmniQuantError: The scheme is mixed, and ``directory`` is not a checkpoint with its formats.
    """
    scheme = (
        Checkpoint.open(directory).scheme
        if is_checkpoint(directory)
        else Scheme.parse(quantization)
    )
    if scheme.needs_formats:
        raise OmniQuantError(
            f"{directory} is a full-precision model, and {quantization} needs a checkpoint; first "
            f"run `omniquant quantize {directory} -q {scheme} --max-size SIZE -o DIR`."
        )
    return scheme


def check_source_model(path: Path, quantization: str) -> Architecture | None:
    """Checks, without reading weights, that the model at ``path`` suits ``quantization``.

    Returns:
        The model's architecture, or None if ``quantization`` is built into MLC-LLM. A built-in
        scheme is rejected only if the model is one of our checkpoints.
    """
    directory, scheme = get_model_directory(path), parse_omniquant_scheme(quantization)
    config_path = path if path.is_file() else directory / CONFIG_FILE
    config = read_json_or_empty(config_path)
    if is_checkpoint(directory) or (scheme and config.get("quantization_config")):
        checkpoint = Checkpoint.open(directory)
        check_deployable(checkpoint.architecture, checkpoint.scheme, for_mlc_llm=True)
        if checkpoint.scheme.mlc_name != quantization:
            raise OmniQuantError(
                f"{directory} is a {checkpoint.scheme} checkpoint, not {quantization}; pass "
                f"--quantization {checkpoint.scheme.mlc_name}, or use the full-precision model."
            )
    if scheme is None:
        return None
    if not config:
        raise OmniQuantError(
            f"{config_path} is missing or damaged; pass a checkpoint or a full-precision model."
        )
    architecture = Architecture.from_config(config)
    check_deployable(architecture, scheme, for_mlc_llm=True)
    return architecture
