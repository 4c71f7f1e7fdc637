"""Patches ``mlc_llm convert_weight``, whose loader reads whole files and quantizes with RTN."""

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from tvm.contrib import tvmjs
from tvm.relax.frontend import nn

from mlc_plugin.calibrate import calibrate_model
from mlc_plugin.general.model import build_general_model
from mlc_plugin.general.weights import MappedWeights
from mlc_plugin.model import build_model, make_model_entry
from mlc_plugin.patches.wrap import wrap_function
from mlc_plugin.validation import check_source_model, get_model_directory, read_source_scheme
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.checkpoint.auxiliary_files import (
    TOKENIZER_PATTERNS,
    list_auxiliary_files,
    match_files,
)
from omniquant.checkpoint.layout import MANIFEST_FILE
from omniquant.compiler.mlc_artifacts import (
    ARCHITECTURE_KEY,
    CHAT_CONFIG_FILE,
    FINGERPRINT_KEY,
    LAYOUT_KEY,
    SCHEME_KEY,
    SOURCE_MANIFEST_FILE,
    WEIGHT_INDEX_FILE,
    WEIGHT_SHARD_PATTERN,
    dump_scheme_fields,
)
from omniquant.compiler.support import get_mlc_model_type
from omniquant.compiler.weight_conversion import convert_fp_parameter, convert_matrix
from omniquant.errors import OmniQuantError
from omniquant.models.hub import read_json_object
from omniquant.utils.progress import track_progress
from omniquant.utils.shareable import write_shareable_file
from tvm_schedules.layout import LAYOUT_VERSION, count_array_bytes
from tvm_schedules.relax.layers import find_packed_parameters

_GENERATION_CONFIG_FILE = "generation_config.json"
_CHAT_TEMPLATE_FILE = "chat_template.jinja"


class _NamedWeights:
    """Converts the weights of a model whose modules have the checkpoint's names."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.convert_matrix = partial(convert_matrix, checkpoint)
        self.convert_fp_parameter = partial(convert_fp_parameter, checkpoint)


_WeightConverter = _NamedWeights | MappedWeights


def extend(module: ModuleType) -> None:
    """Wraps ``mlc_llm.interface.convert_weight.convert_weight``."""
    wrap_function(module, "convert_weight", _convert_weight)


def _convert_weight(original: Callable[..., None], **arguments: Any) -> None:
    quantization, lora_adapter = arguments["quantization"].name, arguments.get("lora_adapter")
    architecture = check_source_model(Path(arguments["config"]), quantization)
    if architecture is None:
        return original(**arguments)
    model_entry = make_model_entry(architecture, arguments["model"].name)
    source, output = get_model_directory(Path(arguments["source"])), Path(arguments["output"])
    if check_source_model(source, quantization) != architecture:
        raise OmniQuantError(f"{source} is not the model of {arguments['config']}; omit --source.")
    if "MLC_INTERNAL_PRESHARD_NUM" in os.environ:
        raise OmniQuantError(
            f"{quantization} weights are sharded at load time; unset MLC_INTERNAL_PRESHARD_NUM."
        )
    if not is_checkpoint(source):
        _check_config_not_outdated(output, lora_adapter)
        scheme = read_source_scheme(source, quantization)
        checkpoint = calibrate_model(source, scheme, output, lora_adapter, arguments["device"])
    elif lora_adapter is None:
        checkpoint = Checkpoint.open(source)
    else:
        raise OmniQuantError(
            f"{source} is already quantized; pass --lora-adapter with the full-precision model."
        )
    config = model_entry.config.from_dict(checkpoint.config)
    converter: _WeightConverter
    if get_mlc_model_type(architecture):
        model, factory = build_general_model(checkpoint.architecture, config, checkpoint.scheme)
        converter = MappedWeights(checkpoint, model, factory)
    else:
        model, converter = build_model(config, checkpoint.scheme), _NamedWeights(checkpoint)
    _write_weights(checkpoint, model, converter, output)
    _copy_provenance_files(checkpoint.path, output)


def _check_config_not_outdated(output_directory: Path, lora_adapter: Path | None) -> None:
    config_path = output_directory / CHAT_CONFIG_FILE
    if (
        lora_adapter
        and config_path.exists()
        and match_files(Path(lora_adapter), TOKENIZER_PATTERNS)
    ):
        raise OmniQuantError(
            f"{config_path} was written without the tokenizer files of {lora_adapter}; remove it, "
            "and run `mlc_llm gen_config` after this command."
        )


def _copy_provenance_files(source_directory: Path, output_directory: Path) -> None:
    """Copies what MLC-LLM does not read, but a model card and the model's license require."""
    write_shareable_file(
        output_directory / SOURCE_MANIFEST_FILE, read_json_object(source_directory / MANIFEST_FILE)
    )
    if output_directory.samefile(source_directory):
        return
    tokenizer_files = match_files(source_directory, TOKENIZER_PATTERNS)  # gen_config writes these.
    for name in list_auxiliary_files(source_directory):
        if name == _GENERATION_CONFIG_FILE:
            write_shareable_file(output_directory / name, read_json_object(source_directory / name))
        elif name == _CHAT_TEMPLATE_FILE or name not in tokenizer_files:
            shutil.copyfile(source_directory / name, output_directory / name)


def _write_weights(
    checkpoint: Checkpoint, model: nn.Module, converter: _WeightConverter, output_directory: Path
) -> None:
    checkpoint.verify()
    # The index is written last, so deleting the old one keeps an interrupted run from loading.
    for path in (
        output_directory / WEIGHT_INDEX_FILE,
        *output_directory.glob(WEIGHT_SHARD_PATTERN),
    ):
        path.unlink(missing_ok=True)
    parameter_bytes = [
        count_array_bytes(param.shape, str(param.dtype)) for param in model.parameters()
    ]
    metadata = {
        "ParamSize": len(parameter_bytes),
        "ParamBytes": sum(parameter_bytes),
        SCHEME_KEY: checkpoint.scheme.mlc_name,
        FINGERPRINT_KEY: checkpoint.fingerprint,
        LAYOUT_KEY: LAYOUT_VERSION,
        ARCHITECTURE_KEY: dataclasses.asdict(checkpoint.architecture),
        **dump_scheme_fields(checkpoint.scheme),
    }
    # The encoding is raw whatever --encode-format is: the alternative rounds float32 to bfloat16.
    tvmjs.dump_tensor_cache(
        _convert_parameters(model, converter, checkpoint.scheme.dtype),
        str(output_directory),
        "raw",
        metadata,
        show_progress=False,
    )


def _convert_parameters(
    model: nn.Module, converter: _WeightConverter, dtype: str
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each parameter's name and value, with one layer in memory at a time."""
    tiled_parameters = find_packed_parameters(model)
    layer_arrays: dict[str, np.ndarray] = {}
    for name, parameter in track_progress(list(model.named_parameters()), "Converting"):
        if name in tiled_parameters:
            matrix_format, array_name = tiled_parameters[name]
            if not layer_arrays:
                layer_name = name.rpartition(".")[0]
                layer_arrays = converter.convert_matrix(layer_name, matrix_format, dtype)
            yield name, layer_arrays.pop(array_name)
        else:
            yield name, converter.convert_fp_parameter(name, str(parameter.dtype))
