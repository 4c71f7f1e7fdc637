"""Checks that a chat config, converted weights and a model library belong together."""

from pathlib import Path
from typing import Any

from omniquant.checkpoint import is_checkpoint
from omniquant.compiler.mlc_artifacts import (
    AUTO_TEMPLATE,
    CHAT_CONFIG_FILE,
    LAYOUT_KEY,
    SCHEME_KEY,
    TARGET_KEY,
    parse_omniquant_scheme,
    parse_stored_architecture,
    parse_weight_scheme,
    read_architecture,
    read_json_or_empty,
    read_library_metadata,
    read_weight_metadata,
    read_weight_records,
)
from omniquant.errors import OmniQuantError
from tvm_schedules.layout import LAYOUT_VERSION


def format_convert_command(
    quantization: str, output_directory: Path, checkpoint: Path | str = "CHECKPOINT"
) -> str:
    """Returns a ``convert_weight`` command line in backticks, for the hint of an error."""
    return (
        f"`mlc_llm convert_weight {checkpoint} --quantization {quantization} -o {output_directory}`"
    )


def format_config_command(quantization: str, output_directory: Path | str) -> str:
    """Returns a ``gen_config`` command line in backticks, for the hint of an error."""
    template = AUTO_TEMPLATE if parse_omniquant_scheme(quantization) else "TEMPLATE"
    return (
        f"`mlc_llm gen_config CHECKPOINT --quantization {quantization} "
        f"--conv-template {template} -o {output_directory}`"
    )


def check_artifacts(
    directory: Path, library: str | None = None, target_kind: str | None = None
) -> bool:
    """Checks all that an engine loads, and returns whether it uses an ``omniquant_*`` scheme.

    Args:
        directory: The output directory of ``convert_weight`` and ``gen_config``.
        library: The path of the model library, or None if it is yet to be compiled.
        target_kind: The kind of target that the engine's device needs, such as ``llvm``.

    Raises:
        OmniQuantError: A file is missing, damaged or stale. Never raised if all files are for
            MLC-LLM's built-in schemes.
    """
    is_omniquant = check_chat_config(directory)
    config = read_json_or_empty(directory / CHAT_CONFIG_FILE)
    if is_omniquant:
        _check_weights_and_tokenizer(directory, config)
    if library is not None:
        _check_library(Path(library), directory, config.get(SCHEME_KEY), target_kind)
    return is_omniquant


def check_chat_config(directory: Path) -> bool:
    """Checks the chat config against the weights, if any: compiling needs none.

    Returns:
        Whether the config is for an ``omniquant_*`` scheme.
    """
    config = read_json_or_empty(directory / CHAT_CONFIG_FILE)
    weight_metadata = read_weight_metadata(directory)
    config_scheme, weight_scheme = config.get(SCHEME_KEY), weight_metadata.get(SCHEME_KEY, "")
    if not config and is_checkpoint(directory):
        raise OmniQuantError(
            f"{directory} is a checkpoint; run `mlc_llm convert_weight` and `mlc_llm gen_config` "
            "on it, and pass their output directory."
        )
    if parse_omniquant_scheme(weight_scheme):
        hint = f"run {format_config_command(weight_scheme, directory)}"
        if not config:
            raise OmniQuantError(f"{directory / CHAT_CONFIG_FILE} is missing or damaged; {hint}.")
        if config_scheme != weight_scheme:
            raise OmniQuantError(
                f"{directory} contains {weight_scheme} weights and a {config_scheme} config; "
                f"{hint}."
            )
        scheme = parse_omniquant_scheme(config_scheme, config.get("model_config"))
        if (scheme, read_architecture(directory)) != (
            parse_weight_scheme(weight_metadata),
            parse_stored_architecture(weight_metadata),
        ):
            raise OmniQuantError(
                f"The weights and the config in {directory} are of different models or releases; "
                f"run {format_convert_command(weight_scheme, directory)}, then {hint}."
            )
    return parse_omniquant_scheme(config_scheme) is not None


def _check_weights_and_tokenizer(directory: Path, config: dict[str, Any]) -> None:
    scheme = config[SCHEME_KEY]
    hint = f"run {format_convert_command(scheme, directory)}"
    read_weight_records(directory, hint)  # Checks the index and the size of each shard file.
    weight_metadata = read_weight_metadata(directory)
    if weight_metadata.get(SCHEME_KEY) != scheme:
        raise OmniQuantError(f"The config in {directory} is {scheme}, but not the weights; {hint}.")
    _check_layout_version(directory, weight_metadata, hint)
    for name in config.get("tokenizer_files", []):
        if not (directory / name).is_file():
            raise OmniQuantError(
                f"{directory / name} is missing; run {format_config_command(scheme, directory)}."
            )


def _check_library(
    library: Path, directory: Path, config_scheme: str | None, target_kind: str | None
) -> None:
    metadata = read_library_metadata(library)
    library_scheme = metadata.get(SCHEME_KEY)
    if not parse_omniquant_scheme(config_scheme) and not parse_omniquant_scheme(library_scheme):
        return
    hint = f"run `mlc_llm compile {directory} -o {library}`, or omit --model-lib"
    if not metadata:
        raise OmniQuantError(f"{library} is missing or is not a model library; {hint}.")
    if library_scheme != config_scheme:
        raise OmniQuantError(
            f"{library} is for {library_scheme}, but {directory} is {config_scheme}; {hint}."
        )
    _check_layout_version(library, metadata, hint)
    if target_kind not in (None, metadata[TARGET_KEY]):
        raise OmniQuantError(
            f"{library} is for {metadata[TARGET_KEY]}, but the device needs {target_kind}; {hint}."
        )
    actual_shapes = {
        name: record["shape"] for name, record in read_weight_records(directory).items()
    }
    # A sharded parameter is stored with the input shape of its shard function.
    expected_shapes = {
        param["name"]: param["preprocs"][0]["in_shape"] if param["preprocs"] else param["shape"]
        for param in metadata["params"]
    }
    if actual_shapes != expected_shapes:
        # The shapes of a matrix's arrays also determine its bit width and its group size.
        raise OmniQuantError(
            f"{library} is for a model of another shape or format than {directory}; {hint}."
        )


def _check_layout_version(artifact: Path, metadata: dict[str, Any], hint: str) -> None:
    if metadata.get(LAYOUT_KEY) != LAYOUT_VERSION:
        raise OmniQuantError(
            f"{artifact} has weight layout version {metadata.get(LAYOUT_KEY)}, but this release "
            f"reads version {LAYOUT_VERSION}; {hint}."
        )
