"""Builds the ``quantization_config`` of ``config.json``, which third-party loaders read.

compressed-tensors imports torch, so only the writer may import this module.
"""

import re
from collections import defaultdict
from typing import Any

from compressed_tensors.config import CompressionFormat
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    QuantizationStatus,
)

from omniquant.architecture import Architecture
from omniquant.checkpoint.layout import get_block_layer_formats, get_vocab_formats
from omniquant.scheme import LayerFormat, Scheme, get_format_key

_FORMAT = CompressionFormat.pack_quantized.value

# A full dump would add the defaults of the installed compressed-tensors. Older releases reject
# fields that they do not know, and the checkpoint's fingerprint would depend on the release.
_STORED_WEIGHT_FIELDS = {"type", "num_bits", "symmetric", "strategy", "group_size"}
_STORED_FIELDS = {
    "quant_method": True,
    "format": True,
    "quantization_status": True,
    "config_groups": {
        "__all__": {"targets": True, "format": True, "weights": _STORED_WEIGHT_FIELDS}
    },
    "ignore": True,
}

_GroupKey = tuple[LayerFormat, bool]
"""A format, and whether its group is a whole row, for which loaders have other kernels."""


def build_quantization_config(architecture: Architecture, scheme: Scheme) -> dict[str, Any]:
    """Returns the compressed-tensors config as JSON data, with one group per layer format."""
    block_targets = _get_block_targets(architecture, scheme)
    groups = [
        _build_config_group(targets, layer_format, is_per_channel)
        for (layer_format, is_per_channel), targets in block_targets.items()
    ]
    head_name = architecture.family.lm_head
    head_format = get_vocab_formats(architecture, scheme).get(head_name)
    if head_format is not None:
        groups.append(_build_config_group([f"re:.*{head_name}$"], head_format, per_channel=False))
    config = QuantizationConfig(
        format=_FORMAT,
        quantization_status=QuantizationStatus.COMPRESSED,
        config_groups={f"group_{index}": group for index, group in enumerate(groups)},
        ignore=[head_name] if head_format is None else [],
    )
    fields = config.model_dump(mode="json", include=_STORED_FIELDS)
    # Releases of compressed-tensors that no longer read weight_g_idx reject this value, instead of
    # loading wrong weights. It therefore cannot pass through their classes.
    for (layer_format, _), group in zip(
        block_targets, fields["config_groups"].values(), strict=False
    ):
        if layer_format.is_permuted:
            group["weights"]["actorder"] = "group"
    return fields


def _get_block_targets(architecture: Architecture, scheme: Scheme) -> dict[_GroupKey, list[str]]:
    """Returns the patterns of each group. Exactly one matches each quantized layer of a block."""
    block_indices: dict[tuple[str, _GroupKey], dict[int, None]] = defaultdict(dict)
    for index in range(architecture.num_layers):
        shapes = architecture.get_layer_shapes(index)
        for name, layer_format in get_block_layer_formats(architecture, scheme, index).items():
            # A scheme that names a group size has groups even where a row is one of them.
            is_per_channel = (
                scheme.group_size is None and layer_format.group_size == shapes[name][1]
            )
            block_indices[get_format_key(name), (layer_format, is_per_channel)][index] = None
    container_name = architecture.family.blocks.rpartition(".")[2]
    targets: dict[_GroupKey, list[str]] = defaultdict(list)
    for (key, group_key), indices in block_indices.items():
        pattern = re.escape(key).replace(r"\*", r"\d+")
        if len(indices) < architecture.num_layers:
            pattern = rf"{container_name}\.({'|'.join(map(str, indices))})\.{pattern}"
        targets[group_key].append(rf"re:.*\.{pattern}$")
    return targets


def _build_config_group(
    targets: list[str], layer_format: LayerFormat, per_channel: bool
) -> QuantizationScheme:
    weights = QuantizationArgs(
        type="int",
        num_bits=layer_format.bits,
        symmetric=layer_format.symmetric,
        strategy="channel" if per_channel else "group",
        group_size=None if per_channel else layer_format.group_size,
    )
    return QuantizationScheme(targets=targets, weights=weights, format=_FORMAT)
