"""The matrices of a compiled model, and the size of its weights under a scheme.

The sizes are those of ``tvm_schedules/layout.py``, which calibration may not import.
"""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from omniquant.architecture import Architecture
from omniquant.checkpoint.layout import get_vocab_matrix_shapes
from omniquant.errors import OmniQuantError
from omniquant.families import GeneralFamily
from omniquant.families.general import create_transformers_config, wrap_config_errors
from omniquant.scheme import LayerFormat, MixedScheme, Scheme, get_format_key

_TILE_ROWS = 16
_DEFAULT_GROUP_SIZE = 128
_FLOAT_BYTES = 2
_FLOAT32_SUFFIXES = (".A_log", ".dt_bias")  # The decay parameters of Qwen3.5.
_INDEX_BYTES = 4
_GROUP_BYTES = 3  # A float16 scale and a one-byte zero-point.


@dataclass(frozen=True)
class FusedMatrix:
    """Modules that must share a format, because a compiled model concatenates their rows."""

    module_names: tuple[str, ...]
    """Full Hugging Face names, such as those of a block's query, key and value projections."""
    out_features: int
    """The number of rows of all modules together."""
    in_features: int
    block_index: int | None = None
    """None for an embedding or the LM head."""

    def get_format(self, scheme: Scheme) -> LayerFormat | None:
        """Returns the format under ``scheme``, or None if the matrix is unquantized.

        Raises:
            OmniQuantError: A module has no valid format, or not that of the others.
        """
        if self.block_index is None:
            return scheme.get_vocab_matrix_format(self.in_features, self.module_names[0])
        names: dict[LayerFormat, str] = {}
        for name in self.module_names:
            names.setdefault(scheme.get_layer_format(name, self.in_features), name)
        if len(names) > 1:
            raise OmniQuantError(
                f"{' and '.join(names.values())} are fused when the model is compiled, but their "
                "formats differ; give them one format."
            )
        return next(iter(names))

    def count_bytes(self, layer_format: LayerFormat | None) -> int:
        """Returns the served size in ``layer_format``, or for None in 16-bit floats."""
        row_bytes = _FLOAT_BYTES * self.in_features
        if layer_format is not None:
            group_count = self.in_features // layer_format.group_size
            row_bytes = self.in_features * layer_format.bits // 8 + _GROUP_BYTES * group_count
        permutation_count = 0
        if layer_format is not None and layer_format.is_permuted:
            permutation_count = len(self.split_by_expert())
        permutation_bytes = permutation_count * self.in_features * _INDEX_BYTES
        return _pad_rows(self.out_features) * row_bytes + permutation_bytes

    def split_by_expert(self) -> list[list[str]]:
        """Returns the module names of each routed expert, or else all names as one list."""
        groups: dict[str, list[str]] = {}
        for name in self.module_names:
            expert_name = name.rpartition(".")[0] if get_format_key(name) != name else ""
            groups.setdefault(expert_name, []).append(name)
        return list(groups.values())


def list_fused_matrices(architecture: Architecture) -> list[FusedMatrix]:
    """Returns the quantizable matrices: the embeddings, an untied LM head, then each block's."""
    vocab_shapes = get_vocab_matrix_shapes(architecture)
    matrices = [FusedMatrix((name,), *shape) for name, shape in vocab_shapes.items()]
    for block_index in range(architecture.num_layers):
        matrices += _iter_block_matrices(architecture, block_index)
    return matrices


def _iter_block_matrices(architecture: Architecture, block_index: int) -> Iterator[FusedMatrix]:
    """Groups the layers by input. The routed experts form their own groups, across all experts."""
    prefix = f"{architecture.get_block_name(block_index)}."
    groups: dict[tuple[str, int], dict[str, int]] = {}
    for site in architecture.get_sites(block_index):
        leaders: dict[bool, str] = {}
        for layer, row_count in zip(site.balance_layers, site.out_features, strict=True):
            key = get_format_key(prefix + layer)
            leader = leaders.setdefault(key != prefix + layer, key)
            groups.setdefault((leader, site.in_features), {})[prefix + layer] = row_count
    for (_, in_features), row_counts in groups.items():
        yield FusedMatrix(tuple(row_counts), sum(row_counts.values()), in_features, block_index)


def build_mixed_scheme(
    formats: Mapping[FusedMatrix, LayerFormat], dtype: Literal["float16", "bfloat16"] = "float16"
) -> MixedScheme:
    """Returns the scheme with ``formats``, whose keys are all of ``list_fused_matrices``."""
    return MixedScheme(
        {name: formats[matrix] for matrix in formats for name in matrix.module_names}, dtype
    )


def check_scheme(architecture: Architecture, scheme: Scheme) -> None:
    """Raises OmniQuantError unless ``scheme`` has a valid format for each matrix, and no other.

    A mixed scheme without formats passes if formats can be selected for ``architecture``.
    """
    matrices = list_fused_matrices(architecture)
    if scheme.needs_formats:
        for matrix in matrices:
            scheme.check_in_features(matrix.module_names[0], matrix.in_features)
        return
    matrices = [matrix for matrix in matrices if matrix.get_format(scheme)]
    if isinstance(scheme, MixedScheme):
        keys = {get_format_key(name) for matrix in matrices for name in matrix.module_names}
        if unknown_keys := scheme.layer_formats.keys() - keys:
            raise OmniQuantError(
                f"Scheme {scheme} has a format for {min(unknown_keys)}, which is not a quantized "
                f"layer of this {architecture.model_type} model; remove that format."
            )


def count_weight_bytes(architecture: Architecture, scheme: Scheme) -> int:
    """Returns the size of the compiled model's parameters: the ``weight_bytes`` of ``bench``."""
    matrices = list_fused_matrices(architecture)
    matrix_bytes = sum(matrix.count_bytes(matrix.get_format(scheme)) for matrix in matrices)
    return matrix_bytes + count_float_bytes(architecture)


def count_uniform_bytes(architecture: Architecture, scheme: Scheme, bits: int) -> int:
    """Returns the size under the mixed ``scheme`` if all its matrices had ``bits`` bits.

    The group size is the largest divisor of 128 that divides a matrix's ``in_features``.
    """
    size_bytes = count_float_bytes(architecture)
    for matrix in list_fused_matrices(architecture):
        is_float = scheme.fp_vocab_matrices and matrix.block_index is None
        layer_format = LayerFormat(bits, math.gcd(_DEFAULT_GROUP_SIZE, matrix.in_features))
        size_bytes += matrix.count_bytes(None if is_float else layer_format)
    return size_bytes


def count_float_bytes(architecture: Architecture) -> int:
    """Returns the served size of the parameters that no scheme quantizes, such as the norms."""
    if isinstance(architecture.family, GeneralFamily):
        return _FLOAT_BYTES * _count_general_floats(architecture)
    hidden_size, expert_count = architecture.hidden_size, architecture.num_experts
    block_count = (4 if architecture.norms == "around" else 2) * hidden_size
    head_count = architecture.num_heads + architecture.num_kv_heads
    qk_norm_size = (2 if architecture.qk_norm_per_head else head_count) * architecture.head_dim
    block_count += qk_norm_size * architecture.qk_norm
    block_count += _pad_rows(expert_count) * hidden_size  # The router.
    has_mlp_bias = architecture.mlp_bias and not expert_count
    has_bias = {"qkv": architecture.qkv_bias, "out": architecture.output_bias}
    for site in architecture.get_sites(0):
        block_count += sum(site.out_features) * has_bias.get(site.kind, has_mlp_bias)
    float_count = architecture.num_layers * block_count + hidden_size
    if architecture.family.position_embedding:
        float_count += architecture.max_positions * hidden_size
    return _FLOAT_BYTES * float_count


def _count_general_floats(architecture: Architecture) -> int:
    """Returns the 16-bit values of the tensors in transformers' model that stay unquantized."""
    shapes = _read_tensor_shapes(json.dumps(architecture.source_config))
    float_count = sum(
        math.prod(shape) * (2 if name.endswith(_FLOAT32_SUFFIXES) else 1)
        for name, shape in shapes.items()
    )
    for matrix in list_fused_matrices(architecture):
        float_count -= matrix.out_features * matrix.in_features
    # Unquantized linear layers are tiled too.
    for index in range(architecture.num_layers):
        prefix = architecture.get_block_name(index)
        for site in architecture.get_sites(index):
            row_count = sum(shapes[f"{prefix}.{name}.weight"][0] for name in site.float_layers)
            row_count += architecture.num_experts if site.router or site.experts_module else 0
            float_count += (_pad_rows(row_count) - row_count) * site.in_features
        if architecture.kv_latent_dim:  # Decoding reads a dequantized copy of this matrix.
            float_count += math.prod(shapes[f"{prefix}.self_attn.kv_b_proj.weight"])
    return float_count


@lru_cache(maxsize=16)
def _read_tensor_shapes(config_json: str) -> dict[str, tuple[int, ...]]:
    import torch
    from transformers import AutoModelForCausalLM

    config = create_transformers_config(json.loads(config_json))
    with wrap_config_errors(), torch.random.fork_rng(devices=[]), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    # Tied parameters are one object.
    items = {id(item[1]): item for item in model.state_dict(keep_vars=True).items()}
    return {name: tuple(tensor.shape) for name, tensor in items.values()}


def _pad_rows(row_count: int) -> int:
    return row_count + -row_count % _TILE_ROWS
