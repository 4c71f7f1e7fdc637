"""Reads tensors and quantized matrices from the shards of a complete or partial checkpoint."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from omniquant.checkpoint.matrix import (
    QuantizedMatrix,
    sort_columns_by_group,
    unpack_rows,
    unpack_zero_points,
)
from omniquant.checkpoint.safetensors_reader import SafetensorsReader
from omniquant.errors import OmniQuantError

CORRUPTION_HINT = "copy or quantize the model again"
_QUANTIZED_SUFFIX_PATTERN = re.compile(r"(?<=\.weight)_(?:packed|scale|zero_point|shape|g_idx)$")


class ShardReader(SafetensorsReader):
    """Reads the shards ``file_names`` in ``directory``. It does not need a manifest."""

    def __init__(self, directory: Path, file_names: Iterable[str]) -> None:
        super().__init__(directory, file_names, CORRUPTION_HINT)

    def list_parameter_names(self) -> list[str]:
        """Returns the model's parameter names: ``X.weight`` for the tensors of a matrix ``X``."""
        return list(
            dict.fromkeys(_QUANTIZED_SUFFIX_PATTERN.sub("", key) for key in self.weight_map)
        )

    def read_matrix(self, module_name: str, bits: int | None) -> QuantizedMatrix:
        """Returns the ``bits``-bit weight of ``module_name``.

        Raises:
            OmniQuantError: The module is missing or unquantized, or ``bits`` is None.
        """
        if bits is None or f"{module_name}.weight_scale" not in self:
            raise OmniQuantError(f"{self.directory} contains no quantized matrix {module_name}.")
        scales = self.read_tensor(f"{module_name}.weight_scale")
        zero_point_name = f"{module_name}.weight_zero_point"
        if f"{module_name}.weight" in self:  # The embedding, which is stored dequantized.
            zero_points = self.read_tensor(zero_point_name)
            qweight = _recover_qweight(
                self.read_tensor(f"{module_name}.weight"), scales, zero_points
            )
        else:
            _, in_features = self.read_tensor(f"{module_name}.weight_shape")
            qweight = unpack_rows(
                self.read_tensor(f"{module_name}.weight_packed"), bits, in_features
            )
            packed_zero_points = (
                self.read_tensor(zero_point_name) if zero_point_name in self else None
            )
            zero_points = unpack_zero_points(packed_zero_points, bits, scales.shape)
        permutation = None
        if (group_indices_name := f"{module_name}.weight_g_idx") in self:
            permutation = sort_columns_by_group(self.read_tensor(group_indices_name))
            qweight = qweight.take(permutation, axis=1)
        return QuantizedMatrix(qweight, scales, zero_points, bits, permutation)

    def read_dequantized(self, parameter_name: str, bits: int | None) -> np.ndarray:
        """Returns a parameter as float32. If it is packed, it is dequantized from ``bits`` bits."""
        if parameter_name in self:
            return self.read_tensor(parameter_name).astype(np.float32)
        return self.read_matrix(parameter_name.removesuffix(".weight"), bits).dequantize()


def _recover_qweight(weight: np.ndarray, scales: np.ndarray, zero_points: np.ndarray) -> np.ndarray:
    # Each weight is an integer multiple of its scale, so the division is exact.
    qweight = weight.reshape(*scales.shape, -1).astype(np.float32)
    qweight /= scales[..., None].astype(np.float32)
    qweight += zero_points[..., None]
    return qweight.astype(np.uint8).reshape(weight.shape)
