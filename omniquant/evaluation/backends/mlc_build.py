"""Converts and compiles models with MLC-LLM's commands, and caches the artifacts on disk."""

import importlib.util
import json
import tempfile
from pathlib import Path
from typing import Any

import tvm

from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.compiler.cache import compute_source_digest, get_or_create_cache_entry
from omniquant.compiler.mlc_artifacts import CHAT_CONFIG_FILE, PLUGIN_PACKAGE, read_mlc_config
from omniquant.deployment.deploy import run_mlc
from omniquant.errors import OmniQuantError
from omniquant.models.adapter import has_adapter
from omniquant.models.checksum import compute_model_checksum
from omniquant.models.hub import read_config
from omniquant.models.meta_model import check_source_model
from omniquant.runtime.devices import get_device_target, is_cpu
from omniquant.scheme import MLC_PREFIX
from omniquant.utils.progress import logger

_LIBRARY_FILE = "model.so"
# With this lower bound, all shorter sequence lengths share one cached library.
_MIN_PREFILL_CHUNK_SIZE = 2048


def convert_mlc_weights(model_directory: Path, quantization: str | None) -> Path:
    """Runs ``gen_config`` and ``convert_weight``, and returns the cached output directory.

    Args:
        model_directory: A checkpoint or a full-precision model.
        quantization: An upstream MLC-LLM scheme for a full-precision model; None for a checkpoint.
    """
    if quantization is None:
        checkpoint = Checkpoint.open(model_directory)
        scheme, fingerprint = checkpoint.scheme.mlc_name, checkpoint.fingerprint
    else:
        if has_adapter(model_directory):
            raise OmniQuantError(
                f"MLC-LLM's {quantization} would ignore the model's adapter; merge it with PEFT's "
                "merge_and_unload, and pass the merged model."
            )
        check_source_model(model_directory)  # MLC-LLM ignores the tensors that it does not know.
        scheme, fingerprint = quantization, compute_model_checksum(model_directory)

    def write_entry(output_directory: Path) -> None:
        logger.info(f"Converting to {scheme} with MLC-LLM; the result is cached.")
        with tempfile.TemporaryDirectory() as temporary_directory:
            source_directory = model_directory
            if not is_checkpoint(model_directory):
                source_directory = Path(temporary_directory)
                _link_with_legacy_rope_config(model_directory, source_directory)
            argv = (source_directory, "--quantization", scheme, "--output", output_directory)
            run_mlc("gen_config", *argv, "--conv-template", "LM")
            run_mlc("convert_weight", *argv, "--device", "cpu")

    cache_key = f"{fingerprint} {scheme} {_get_toolchain_key(scheme)}"
    return get_or_create_cache_entry("mlc-weights", cache_key, write_entry)


def compile_mlc_library(weight_directory: Path, device: Any, max_seq_len: int) -> Path:
    """Runs ``mlc_llm compile``, and returns the path of the cached library.

    Args:
        weight_directory: The converted model.
        device: The TVM device to compile for.
        max_seq_len: The number of tokens that the library must accept in one call.
    """
    config = read_mlc_config(weight_directory)
    scheme = config.quantization
    context_length = max(config.max_context_length, max_seq_len)
    prefill_chunk_size = min(max(max_seq_len, _MIN_PREFILL_CHUNK_SIZE), context_length)
    overrides = f"prefill_chunk_size={prefill_chunk_size};max_batch_size=1;tensor_parallel_shards=1"
    if context_length > config.max_context_length:  # The default is LongRoPE's short length.
        overrides += f";context_window_size={context_length}"

    def write_entry(output_directory: Path) -> None:
        logger.info(f"Compiling {scheme} with MLC-LLM; the result is cached.")
        device_name = "cpu" if is_cpu(device) else f"cuda:{device.index}"
        library_path = output_directory / _LIBRARY_FILE
        options = ("--device", device_name, "--overrides", overrides, "--output", library_path)
        run_mlc("compile", weight_directory / CHAT_CONFIG_FILE, *options)

    model_key = json.dumps([config.model_type, config.model_parameters], sort_keys=True)
    toolchain_key = _get_toolchain_key(scheme)
    cache_key = f"{model_key} {scheme} {overrides} {get_device_target(device)} {toolchain_key}"
    return get_or_create_cache_entry("mlc-libraries", cache_key, write_entry) / _LIBRARY_FILE


def _link_with_legacy_rope_config(model_directory: Path, output_directory: Path) -> None:
    """Symlinks the model's files, and writes a config.json with transformers 4's RoPE keys.

    MLC-LLM reads only those keys, and silently uses default values if they are missing.
    """
    config = read_config(model_directory)
    architecture = Architecture.from_config(config)
    config |= {"rope_theta": architecture.rope_theta, "rope_scaling": architecture.rope_scaling}
    (output_directory / "config.json").write_text(json.dumps(config))
    for path in model_directory.iterdir():
        if path.name != "config.json":
            (output_directory / path.name).symlink_to(path.resolve())


def _get_toolchain_key(scheme: str) -> str:
    """Returns a cache key that changes when MLC-LLM or TVM is reinstalled.

    For an ``omniquant_*`` scheme, it also changes with this project's source code.
    """
    mlc_directory = _find_package_directory("mlc_llm")
    install_time = (mlc_directory / "__init__.py").stat().st_mtime_ns
    digest = (
        compute_source_digest(_find_package_directory(PLUGIN_PACKAGE))
        if scheme.startswith(MLC_PREFIX)
        else ""
    )
    return f"{mlc_directory} {install_time} {tvm.__version__} {digest}"


def _find_package_directory(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    assert spec is not None
    return Path(str(spec.origin)).parent
