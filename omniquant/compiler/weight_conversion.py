"""Converts a model's tensors to the kernels' layout. Quantized weights are not rounded again."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from omniquant.architecture import Architecture
from omniquant.checkpoint import QuantizedMatrix
from omniquant.errors import OmniQuantError
from omniquant.models.weights import ModelWeights
from tvm_schedules.layout import (
    TILE_ROWS,
    MatrixFormat,
    pack_floats,
    pack_quantized,
    to_numpy_dtype,
)

# Layers that compiled models concatenate along the output axis. c_attn is MLC-LLM's name in Qwen.
_FUSED_LAYERS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "c_attn": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}


class WeightSource(Protocol):
    """A ``Checkpoint`` or a full-precision model, indexed by Hugging Face's names."""

    @property
    def architecture(self) -> Architecture:
        """The model's sizes and family."""

    def matrix(self, module_name: str) -> QuantizedMatrix:
        """Returns the quantized weight of a linear layer or an embedding."""

    def tensor(self, parameter_name: str) -> np.ndarray:
        """Returns an unquantized parameter."""


class FullPrecisionWeights:
    """The ``WeightSource`` of the unquantized Hugging Face model in ``directory``."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._weights = directory, ModelWeights(directory)
        self.architecture = self._weights.architecture

    def matrix(self, module_name: str) -> QuantizedMatrix:
        """Raises OmniQuantError, because no module is quantized."""
        raise OmniQuantError(
            f"{self._directory} holds no quantized matrix {module_name}; "
            "pass the output of `omniquant quantize`."
        )

    def tensor(self, parameter_name: str) -> np.ndarray:
        """Reads a parameter from the weight files, with any PEFT adapter merged."""
        return self._weights.read_tensor(parameter_name)


def get_source_modules(architecture: Architecture, module_name: str) -> list[str]:
    """Returns the Hugging Face modules whose rows, in order, form the compiled ``module_name``."""
    family, (parent, dot, leaf) = architecture.family, module_name.rpartition(".")
    if (names := family.experts) and ".mlp." in module_name:
        moe_name = f"{module_name.partition('.mlp.')[0]}.{names.moe_layer}"
        if leaf == "gate":
            return [f"{moe_name}.gate"]
        layers = (names.down,) if leaf == "down_proj" else (names.gate, names.up)
        experts = range(architecture.num_experts)
        return [f"{moe_name}.experts.{index}.{layer}" for index in experts for layer in layers]
    segments = (leaf,) if family.has_concatenated_projections else _FUSED_LAYERS.get(leaf, (leaf,))
    return [parent + dot + segment for segment in segments]


def convert_fp_parameter(source: WeightSource, parameter_name: str, dtype: str) -> np.ndarray:
    """Returns the compiled model's unquantized parameter ``parameter_name`` in ``dtype``.

    Fused layers are concatenated, and norm weights include the family's offset (1 in Gemma).
    """
    architecture, (module_name, _, leaf) = source.architecture, parameter_name.rpartition(".")
    names = get_source_modules(architecture, module_name)
    values = np.concatenate([source.tensor(f"{name}.{leaf}") for name in names])
    if leaf == "weight" and values.ndim == 1:
        values = values.astype(np.float32) + architecture.family.norm_offset
    return values.astype(to_numpy_dtype(dtype))


def convert_matrix(
    source: WeightSource, module_name: str, matrix_format: MatrixFormat, dtype: str
) -> dict[str, np.ndarray]:
    """Returns the packed weight of ``module_name``, with the keys of ``matrix_format.arrays``.

    ``dtype`` applies to an unquantized matrix.

    Raises:
        OmniQuantError: The weight in ``source`` does not match ``matrix_format``.
    """
    if matrix_format.is_quantized:
        names = get_source_modules(source.architecture, module_name)
        arrays = pack_matrices(module_name, map(source.matrix, names), matrix_format)
    else:
        arrays = pack_floats(convert_fp_parameter(source, f"{module_name}.weight", dtype))
    check_packed_shapes(module_name, arrays, matrix_format)
    return arrays


def check_packed_shapes(
    module_name: str, arrays: Mapping[str, np.ndarray], matrix_format: MatrixFormat
) -> None:
    """Raises OmniQuantError unless the packed ``arrays`` have the shapes of ``matrix_format``."""
    expected_shapes = {name: shape for name, (shape, _) in matrix_format.arrays.items()}
    if {name: array.shape for name, array in arrays.items()} != expected_shapes:
        raise OmniQuantError(
            f"{module_name} is not of the shape that config.json and the scheme give; "
            "check that config.json belongs to these weights."
        )


def pack_matrices(
    module_name: str, matrices: Iterable[QuantizedMatrix], matrix_format: MatrixFormat
) -> dict[str, np.ndarray]:
    """Returns the packed arrays of ``matrices``, concatenated along the rows.

    They are packed whenever they end on a tile boundary, because unpacked experts take gigabytes.

    Raises:
        OmniQuantError: Rows that share a permutation in ``matrix_format`` differ in column order.
    """
    packed: list[dict[str, np.ndarray]] = []
    pending: list[QuantizedMatrix] = []
    permutations: dict[int, np.ndarray] = {}
    row_count = 0
    for matrix in matrices:
        if (order := matrix.permutation) is not None:
            index = row_count * matrix_format.permutation_count // matrix_format.rows
            if not np.array_equal(permutations.setdefault(index, order), order):
                raise OmniQuantError(
                    f"{module_name} concatenates layers that differ in g_idx (desc_act); run "
                    "`omniquant quantize` on the full-precision model."
                )
        pending.append(matrix)
        row_count += len(matrix.codes)
        if row_count % TILE_ROWS == 0:
            packed.append(_pack_concatenated(pending))
            pending = []
    if pending:
        packed.append(_pack_concatenated(pending))
    result = {name: np.concatenate([arrays[name] for arrays in packed]) for name in packed[0]}
    if permutations:
        result["permutation"] = np.stack(list(permutations.values()))
    return result


def _pack_concatenated(matrices: Sequence[QuantizedMatrix]) -> dict[str, np.ndarray]:
    return pack_quantized(
        np.concatenate([matrix.codes for matrix in matrices]),
        np.concatenate([matrix.scales for matrix in matrices]),
        np.concatenate([matrix.zeros for matrix in matrices]),
        matrices[0].bits,
    )
