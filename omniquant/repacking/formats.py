"""Reads the quantized matrices of GPTQ, AWQ, AutoRound and compressed-tensors checkpoints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Self

import numpy as np

from omniquant.checkpoint.matrix import unpack_rows, unpack_zero_points
from omniquant.checkpoint.safetensors_reader import SafetensorsReader
from omniquant.errors import OmniQuantError
from omniquant.models.hub import list_weight_files
from omniquant.scheme import DEPLOYABLE_BITS

# GPTQModel before 7.0 subtracts these from each three words of 3-bit zero-points. They are not the
# packed form of all ones.
_WORD_OFFSETS = np.array([0x24924924, 0x92492492, 0x49249249], np.uint32)
# For each of eight consecutive output channels, its position in a word of AWQ's GEMM layout.
_AWQ_POSITIONS = [0, 4, 1, 5, 2, 6, 3, 7]


class ZeroPointEncoding(Enum):
    """How a GPTQ file stores its zero-points."""

    PLAIN = auto()
    """The format ``gptq_v2``."""
    MINUS_ONE = auto()
    """The format ``gptq``: each value is stored less one."""
    WORD_OFFSETS = auto()
    """The format ``gptq`` at 3 bits, as GPTQModel before 7.0 writes it."""


def make_repack_error(feature: str) -> OmniQuantError:
    """Returns the error for a source model with the unsupported ``feature``, a noun phrase."""
    return OmniQuantError(
        f"Cannot repack {feature}; run `omniquant quantize` on the full-precision model instead."
    )


class SourceTensors(SafetensorsReader):
    """The source model's tensors. Tracks the unread ones, so that none is dropped silently.

    ``renamed_modules`` is that of the model's family. The tensors get the names of its keys.
    """

    def __init__(self, model_directory: Path, renamed_modules: Mapping[str, str]) -> None:
        super().__init__(model_directory, list_weight_files(model_directory))
        for module, stored_module in renamed_modules.items():
            for name in list(self.weight_map):
                if (alias := name.replace(f"{stored_module}.", f"{module}.")) not in self:
                    self.weight_map[alias] = self.weight_map.pop(name)
                    self._stored_names[alias] = self._stored_names.pop(name)
        self.unread_names = set(self.weight_map)
        self._headers = self.read_headers()

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self:
            raise make_repack_error(f"a checkpoint without {name}")
        if (dtype := self._headers[name].dtype).startswith(("F4", "F6", "F8")):
            raise make_repack_error(f"{name}, which is stored as {dtype}")
        self.unread_names.discard(name)
        return self.read_tensor(name)

    def read_packed(self, name: str, expected_shape: tuple[int, int]) -> np.ndarray:
        """Returns the tensor ``name``, which must be int32 of ``expected_shape``."""
        packed = self[name]
        if packed.dtype != np.int32 or packed.shape != expected_shape:
            raise make_repack_error(
                f"{name}, whose bit width or packing differs from quantization_config "
                f"(expected int32 {expected_shape}, got {packed.dtype} {packed.shape})"
            )
        return packed


@dataclass(frozen=True)
class SourceMatrix:
    """An unpacked matrix of the source model. Its groups need not be contiguous."""

    qweight: np.ndarray
    """uint8 [out_features, in_features]."""
    scales: np.ndarray
    """[out_features, num_groups]."""
    zero_points: np.ndarray
    """uint8 [out_features, num_groups]."""
    group_indices: np.ndarray
    """[in_features]: the group of each column (``g_idx``)."""


@dataclass(frozen=True)
class SourceFormat:
    """The quantization format of the source model."""

    name: str
    bits: int
    group_size: int | None
    """None means one scale per output channel."""
    read_matrix: Callable[[Self, SourceTensors, str, tuple[int, int]], SourceMatrix]
    """Takes this format, the tensors, a module name and (out_features, in_features)."""
    group_indices_name: str = "g_idx"
    """The name, within a module, of the tensor with each column's group."""

    def __post_init__(self) -> None:
        if self.bits not in DEPLOYABLE_BITS:
            raise make_repack_error(f"{self.bits}-bit weights, which no kernel supports")

    def count_words(self, value_count: int) -> int:
        """Returns the number of 32-bit words that store ``value_count`` packed values."""
        return -(-value_count * self.bits // 32)

    def read_group_indices(
        self, tensors: SourceTensors, module_name: str, in_features: int
    ) -> np.ndarray:
        """Returns the group of each column, [in_features]. By default, groups are contiguous."""
        if (name := f"{module_name}.{self.group_indices_name}") not in tensors:
            return np.arange(in_features) // (self.group_size or in_features)
        indices = tensors[name]
        if indices.shape != (in_features,) or indices.dtype.kind != "i" or indices.min() < 0:
            raise make_repack_error(f"{name}, which is not {in_features} nonnegative integers")
        return indices


def read_gptq_matrix(
    source_format: SourceFormat,
    tensors: SourceTensors,
    module_name: str,
    shape: tuple[int, int],
    *,
    encoding: ZeroPointEncoding,
    is_symmetric: bool,
) -> SourceMatrix:
    """Reads a GPTQ layer, whose config declares ``encoding`` and ``is_symmetric``.

    GPTQ stores transposed tensors. It packs weights along inputs, and zero-points along outputs.
    """
    (out_features, in_features), bits = shape, source_format.bits
    packed_weight = tensors.read_packed(
        f"{module_name}.qweight", (source_format.count_words(in_features), out_features)
    )
    scales = tensors[f"{module_name}.scales"].T
    packed_zero_points = tensors.read_packed(
        f"{module_name}.qzeros", (scales.shape[1], source_format.count_words(out_features))
    )
    if is_symmetric:
        # Files are sometimes mislabelled, but the true values are known.
        zero_points = unpack_zero_points(None, bits, scales.shape)
        decodings = (
            _decode_zero_points(packed_zero_points, bits, out_features, candidate)
            for candidate in ZeroPointEncoding
        )
        if not any(np.array_equal(decoded, zero_points) for decoded in decodings):
            raise make_repack_error(f"{module_name}, whose zero-points contradict sym: true")
    else:
        zero_points = _decode_zero_points(packed_zero_points, bits, out_features, encoding)
    # Implementations differ in whether a stored -1 changes the adjacent values in its word.
    if zero_points.max() == 2**bits:
        raise OmniQuantError(
            f"{module_name} has zero-points of 0, which are ambiguous in version 1 of the GPTQ "
            "format; save the model in the gptq_v2 format."
        )
    group_indices = source_format.read_group_indices(tensors, module_name, in_features)
    qweight = unpack_rows(packed_weight.T, bits, in_features)
    return SourceMatrix(qweight, scales, zero_points.astype(np.uint8), group_indices)


def _decode_zero_points(
    packed: np.ndarray, bits: int, out_features: int, encoding: ZeroPointEncoding
) -> np.ndarray:
    """Unpacks int32 [num_groups, word_count] to uint16 [out_features, num_groups]."""
    if encoding is ZeroPointEncoding.WORD_OFFSETS and bits == 3:
        packed = (packed.view(np.uint32) + np.resize(_WORD_OFFSETS, packed.shape[1])).view(np.int32)
    zero_points = unpack_rows(packed, bits, out_features).T.astype(np.uint16)
    return zero_points + 1 if encoding is ZeroPointEncoding.MINUS_ONE else zero_points


def read_awq_matrix(
    source_format: SourceFormat, tensors: SourceTensors, module_name: str, shape: tuple[int, int]
) -> SourceMatrix:
    """Reads a layer in AWQ's GEMM layout: transposed, packed along outputs, and interleaved."""
    out_features, in_features = shape
    scales = tensors[f"{module_name}.scales"].T

    def read_values(suffix: str, row_count: int) -> np.ndarray:
        word_count = source_format.count_words(out_features)
        packed = tensors.read_packed(f"{module_name}.{suffix}", (row_count, word_count))
        words = unpack_rows(packed, source_format.bits, 8 * word_count).reshape(row_count, -1, 8)
        return words[..., _AWQ_POSITIONS].reshape(row_count, -1)[:, :out_features].T

    return SourceMatrix(
        np.ascontiguousarray(read_values("qweight", in_features)),
        scales,
        read_values("qzeros", scales.shape[1]),
        source_format.read_group_indices(tensors, module_name, in_features),
    )


def read_compressed_tensors_matrix(
    source_format: SourceFormat,
    tensors: SourceTensors,
    module_name: str,
    shape: tuple[int, int],
    *,
    is_asymmetric: bool,
) -> SourceMatrix:
    """Reads a ``pack-quantized`` layer. If ``is_asymmetric``, it must have zero-points."""
    (out_features, in_features), bits = shape, source_format.bits
    packed_weight = tensors.read_packed(
        f"{module_name}.weight_packed", (out_features, source_format.count_words(in_features))
    )
    tensors.unread_names.discard(f"{module_name}.weight_shape")
    scales = tensors[f"{module_name}.weight_scale"]
    zero_point_name = f"{module_name}.weight_zero_point"
    if zero_point_name not in tensors and not is_asymmetric:
        zero_points = unpack_zero_points(None, bits, scales.shape)
    elif tensors[zero_point_name].dtype == np.int8:  # Early releases: unpacked and signed.
        zero_points = (tensors[zero_point_name] + np.int16(1 << (bits - 1))).astype(np.uint8)
    else:
        packed_shape = (source_format.count_words(out_features), scales.shape[1])
        packed_zero_points = tensors.read_packed(zero_point_name, packed_shape)
        zero_points = unpack_zero_points(packed_zero_points, bits, scales.shape)
    group_indices = source_format.read_group_indices(tensors, module_name, in_features)
    qweight = unpack_rows(packed_weight, bits, in_features)
    return SourceMatrix(qweight, scales, zero_points, group_indices)
