"""Parses other quantizers' configs into a ``SourceFormat``, and rejects what it cannot express."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from omniquant.checkpoint.reader import REPACKABLE_METHODS, get_quantization_method
from omniquant.errors import OmniQuantError
from omniquant.models.hub import QUANTIZER_CONFIG_FILES, read_stored_config
from omniquant.repacking.formats import (
    SourceFormat,
    ZeroPointEncoding,
    make_repack_error,
    read_awq_matrix,
    read_compressed_tensors_matrix,
    read_gptq_matrix,
)
from omniquant.utils.config_files import read_json_object

Config = Mapping[str, Any]

# Fields that add an operation at run time, such as a Hadamard rotation of the activations.
_RUNTIME_FIELD = re.compile(
    r"(?:rotation|hadamard|spinquant|transform)(?:_config)?|adapter|kv_cache_scheme"
    r"|static_(?:kv|attention)_dtype"
)
_GPTQ_BITS = (2, 3, 4, 8)
_GPTQMODEL_BEFORE_7 = re.compile(r"gptqmodel:[0-6]\.", re.IGNORECASE)
_AUTOROUND_PACKING_FORMATS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}


def read_quantization_config(model_directory: Path) -> dict[str, Any]:
    """Returns ``quantization_config``, completed from a file such as ``quantize_config.json``.

    The result is empty for a model that is not quantized.
    """
    config = read_stored_config(model_directory)
    embedded = config.get("quantization_config") or config.get("compression_config")
    sections = [
        read_json_object(model_directory / name)
        for name in QUANTIZER_CONFIG_FILES
        if (model_directory / name).is_file()
    ]
    sections += [embedded] if isinstance(embedded, dict) else []
    merged = {key: value for part in sections for key, value in part.items() if value is not None}
    labels = {str(part["checkpoint_format"]) for part in sections if part.get("checkpoint_format")}
    if len(labels) > 1 and not merged.get("sym"):
        raise OmniQuantError(
            f"The config files in {model_directory} give checkpoint_format as "
            f"{' and '.join(sorted(labels))}; correct the wrong one."
        )
    if merged:  # The separate files of AutoGPTQ and AutoAWQ name no method.
        merged.setdefault("quant_method", "awq" if "w_bit" in merged else "gptq")
    return merged


def parse_source_format(quantization_config: Config) -> SourceFormat:
    """Returns the format that ``quantization_config`` describes, or raises ``OmniQuantError``."""
    method = get_quantization_method(quantization_config)
    if method not in REPACKABLE_METHODS:
        raise make_repack_error(f"quant_method {method!r}, only {', '.join(REPACKABLE_METHODS)}")
    try:
        _check_runtime_fields(quantization_config)
        if method == "compressed-tensors":
            return _parse_compressed_tensors_format(quantization_config)
        if method == "awq":
            return _parse_awq_format(quantization_config)
        if method == "auto-round":
            return _parse_autoround_format(quantization_config)
        label = quantization_config.get("checkpoint_format") or quantization_config.get("format")
        return _parse_gptq_format(quantization_config, str(label or "gptq").lower())
    except (KeyError, TypeError, AttributeError) as error:
        raise OmniQuantError(
            f"The quantization_config in config.json is invalid ({error}); restore the file."
        ) from None


def _check_runtime_fields(config: Config) -> None:
    layer_overrides = [*(config.get("extra_config") or {}).values()]
    for section in (config, config.get("meta") or {}, *layer_overrides):
        for field, value in section.items():
            if value and _RUNTIME_FIELD.fullmatch(field):
                raise make_repack_error(f"a checkpoint with the field {field}")
        if (section.get("act_bits") or 16) < 16:
            raise make_repack_error("quantized activations (act_bits)")
        if not (data_type := section.get("data_type") or "int").startswith("int"):
            raise make_repack_error(f"weights of data_type {data_type!r}")


def _parse_group_size(group_size: int) -> int | None:
    return group_size if group_size > 0 else None


def _parse_gptq_format(config: Config, label: str) -> SourceFormat:
    if label not in ("gptq", "gptq_v2"):
        raise make_repack_error(f"GPTQ's {label} format")
    if config["bits"] not in _GPTQ_BITS:
        raise make_repack_error(f"{config['bits']}-bit weights in GPTQ's layout")
    encoding = ZeroPointEncoding.PLAIN
    if label == "gptq":
        producers = str((config.get("meta") or {}).get("quantizer"))
        has_word_offsets = config["bits"] == 3 and _GPTQMODEL_BEFORE_7.search(producers)
        encoding = (
            ZeroPointEncoding.WORD_OFFSETS if has_word_offsets else ZeroPointEncoding.MINUS_ONE
        )
    # `dynamic` and `extra_config` can make single layers asymmetric.
    layer_overrides = (config.get("dynamic") or {}) | (config.get("extra_config") or {})
    is_symmetric = config.get("sym") is True and all(
        (override or {}).get("sym", True) for override in layer_overrides.values()
    )
    read_matrix = partial(read_gptq_matrix, encoding=encoding, is_symmetric=is_symmetric)
    group_size = _parse_group_size(config.get("group_size", 128))
    return SourceFormat(label, config["bits"], group_size, read_matrix)


def _parse_awq_format(config: Config) -> SourceFormat:
    for field in ("version", "format", "checkpoint_format"):
        if (layout := str(config.get(field) or "gemm").lower()) != "gemm":
            raise make_repack_error(f"AWQ's {layout} layout, only gemm")
    if str(config.get("backend")).lower() == "llm-awq":
        raise make_repack_error("AWQ's llm-awq layout, only gemm")
    if (bits := config.get("bits") or config["w_bit"]) != 4:
        raise make_repack_error(f"{bits}-bit weights in AWQ's layout")
    group_size = _parse_group_size(config.get("group_size", config.get("q_group_size", 128)))
    return SourceFormat("awq", bits, group_size, read_awq_matrix)


def _parse_autoround_format(config: Config) -> SourceFormat:
    # Symmetric zero-points are known, so only an asymmetric model needs the field.
    packing_format = config.get("packing_format", "auto_round" if config.get("sym") else None)
    if (label := _AUTOROUND_PACKING_FORMATS.get(packing_format)) is None:
        raise make_repack_error(f"AutoRound's packing_format {packing_format!r}")
    if label == "awq":
        return _parse_awq_format({field: config[field] for field in ("bits", "group_size")})
    return _parse_gptq_format(config, label)


def _parse_compressed_tensors_format(config: Config) -> SourceFormat:
    if config["format"] != "pack-quantized":
        raise make_repack_error(f"the {config['format']} format of compressed-tensors")
    groups = list(config["config_groups"].values())
    if any(group.get("input_activations") or group.get("output_activations") for group in groups):
        raise make_repack_error("quantized activations")
    keys = ("type", "strategy", "num_bits", "group_size")
    weight_formats = {tuple(group["weights"].get(key) for key in keys) for group in groups}
    if len(weight_formats) != 1:
        raise make_repack_error("layers with different bit widths or group sizes")
    ((weight_type, strategy, bits, group_size),) = weight_formats
    if weight_type != "int" or strategy not in ("group", "channel"):
        raise make_repack_error(f"{weight_type} weights with one scale per {strategy}")
    is_asymmetric = not any(group["weights"].get("symmetric", True) for group in groups)
    read_matrix = partial(read_compressed_tensors_matrix, is_asymmetric=is_asymmetric)
    group_size = group_size if strategy == "group" else None
    return SourceFormat("compressed-tensors", bits, group_size, read_matrix, "weight_g_idx")
