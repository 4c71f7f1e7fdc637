"""Writes a checkpoint shard by shard, so that a finished block need not stay in memory."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.numpy import save

from omniquant.architecture import Architecture
from omniquant.checkpoint.auxiliary_files import copy_auxiliary_files
from omniquant.checkpoint.layout import (
    CONFIG_FILE,
    EMBEDDING_QPARAMS_FILE,
    INDEX_FILE,
    MANIFEST_FILE,
    get_shard_file_name,
    get_vocab_formats,
    get_vocab_matrix_shapes,
)
from omniquant.checkpoint.manifest import (
    BlockRecord,
    DistillationRecord,
    FileRecord,
    Manifest,
    Provenance,
    compute_file_record,
)
from omniquant.checkpoint.matrix import QuantizedMatrix
from omniquant.checkpoint.quantization_config import build_quantization_config
from omniquant.checkpoint.shards import ShardReader
from omniquant.errors import OmniQuantError
from omniquant.scheme import MixedScheme, Scheme
from omniquant.utils.shareable import write_shareable_file

_FLOAT16_INFO = np.finfo(np.float16)

# These refer to files or code of the source model, or to kernels that transformers would download.
_DROPPED_CONFIG_FIELDS = re.compile(
    r"auto_map|_?name_or_path|transformers_weights|compression_config"
    r"|_?(?:attn|experts)_implementation(?:_internal)?"
)


class CheckpointWriter:
    """Writes a checkpoint into an existing ``directory``. ``config`` is the source model's."""

    def __init__(self, directory: Path, config: Mapping[str, Any], scheme: Scheme) -> None:
        self.directory = directory
        self._config = config
        self._scheme = scheme
        self._architecture = Architecture.from_config(config)

    def write_shard(
        self,
        shard_name: str,
        matrices: Mapping[str, QuantizedMatrix],
        fp_tensors: Mapping[str, np.ndarray],
    ) -> dict[str, FileRecord]:
        """Writes one shard, and returns the size and checksum of each written file by its name.

        Args:
            shard_name: The name from which the file name is derived.
            matrices: The quantized weights, by module name.
            fp_tensors: The unquantized parameters, by parameter name.

        Raises:
            OmniQuantError: A value is out of range, or could not be stored without rounding.
        """
        tensors = {
            name: _cast_losslessly(self._scheme.dtype, name, values)
            for name, values in fp_tensors.items()
        }
        vocab_matrices, qparams = get_vocab_matrix_shapes(self._architecture), {}
        for name, matrix in matrices.items():
            _check_matrix(name, matrix)
            if name in self._architecture.embedding_shapes:
                # transformers cannot load a packed embedding. The dequantized values are exact in
                # float16 but not in bfloat16.
                tensors[f"{name}.weight"] = np.concatenate(
                    [
                        _cast_losslessly("float16", name, chunk.dequantize())
                        for chunk in matrix.iter_row_chunks()
                    ]
                )
                qparams[f"{name}.weight_scale"] = matrix.scales
                qparams[f"{name}.weight_zero_point"] = matrix.zeros
            else:
                packed = _pack_matrix(matrix)
                if self._scheme.symmetric and name not in vocab_matrices:
                    if (matrix.zeros != 1 << (matrix.bits - 1)).any():
                        raise OmniQuantError(
                            f"{name} has zero-points other than {1 << (matrix.bits - 1)}, "
                            f"which the symmetric scheme {self._scheme} cannot store."
                        )
                    del packed["weight_zero_point"]
                tensors |= _add_module_prefix(name, packed)
        files = self._write_tensors(EMBEDDING_QPARAMS_FILE, qparams) if qparams else {}
        return files | self._write_tensors(get_shard_file_name(shard_name), tensors)

    def write_metadata(
        self,
        source_directory: Path,
        files: Mapping[str, FileRecord],
        provenance: Provenance,
        blocks: Sequence[BlockRecord],
        peak_activation: float | None,
        distillation: DistillationRecord | None = None,
    ) -> None:
        """Writes the tokenizer files, the index, the config and, last, the manifest.

        Args:
            source_directory: The model whose tokenizer, templates and licenses are copied.
            files: The merged results of ``write_shard``, from this run or an interrupted one.
            provenance: The model, recipe and data that produced the weights.
            blocks: The calibration record of each block.
            peak_activation: The largest absolute activation; None if it was not measured.
            distillation: The result of distillation, if it ran.
        """
        copy_auxiliary_files(source_directory, self.directory)
        indexed_files = [name for name in files if name != EMBEDDING_QPARAMS_FILE]
        index = {
            "metadata": {
                "total_size": sum(
                    _get_tensor_data_size(self.directory / name) for name in indexed_files
                )
            },
            "weight_map": ShardReader(self.directory, indexed_files).weight_map,
        }
        self._write_json(INDEX_FILE, index)
        self._write_json(CONFIG_FILE, self._build_config())
        vocab_formats = get_vocab_formats(self._architecture, self._scheme)
        vocab_format = vocab_formats.get(self._architecture.family.embedding)
        manifest = Manifest(
            **dict(provenance),
            format_version=2 if isinstance(self._scheme, MixedScheme) else 1,
            producer=f"omniquant-mlc {version('omniquant-mlc')}",
            scheme=self._scheme.name,
            table_bits=vocab_format.bits if vocab_format else None,
            layer_formats=self._scheme.dump_layer_formats(),
            blocks=list(blocks),
            distillation=distillation,
            peak_activation=peak_activation,
            files={**files, INDEX_FILE: compute_file_record(self.directory / INDEX_FILE)},
        )
        self._write_json(MANIFEST_FILE, manifest.model_dump(mode="json"))

    def _build_config(self) -> dict[str, Any]:
        config = {
            key: value
            for key, value in self._config.items()
            if not _DROPPED_CONFIG_FIELDS.fullmatch(key)
        }
        # transformers 4 reads ``torch_dtype``; transformers 5 reads ``dtype``.
        config["dtype"] = config["torch_dtype"] = self._scheme.dtype
        config["quantization_config"] = build_quantization_config(self._architecture, self._scheme)
        return config

    def _write_tensors(
        self, file_name: str, tensors: Mapping[str, np.ndarray]
    ) -> dict[str, FileRecord]:
        contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        # Not ``save_file``, so that a full disk raises OSError instead of SafetensorError.
        (self.directory / file_name).write_bytes(save(contiguous, metadata={"format": "pt"}))
        return {file_name: compute_file_record(self.directory / file_name)}

    def _write_json(self, file_name: str, content: Mapping[str, Any]) -> None:
        write_shareable_file(self.directory / file_name, content)


def _get_tensor_data_size(path: Path) -> int:
    """Returns the size in bytes of a safetensors file, less its 8-byte length and its header."""
    with path.open("rb") as file:
        return path.stat().st_size - 8 - int.from_bytes(file.read(8), "little")


def _add_module_prefix(
    module_name: str, tensors: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    return {f"{module_name}.{name}": tensor for name, tensor in tensors.items()}


def _pack_matrix(matrix: QuantizedMatrix) -> dict[str, np.ndarray]:
    def pack_values(unsigned: np.ndarray, axis: Literal[0, 1]) -> np.ndarray:
        signed = torch.from_numpy((unsigned - np.uint8(1 << (matrix.bits - 1))).astype(np.int8))
        return pack_to_int32(signed, matrix.bits, packed_dim=axis).numpy()

    chunks = (matrix.restore_column_order(chunk.codes) for chunk in matrix.iter_row_chunks())
    tensors = {
        "weight_packed": np.concatenate([pack_values(chunk, axis=1) for chunk in chunks]),
        "weight_scale": matrix.scales,
        "weight_zero_point": pack_values(matrix.zeros, axis=0),
        "weight_shape": np.array(matrix.codes.shape, np.int64),
    }
    if matrix.permutation is not None:
        group_indices = np.arange(len(matrix.permutation), dtype=np.int32) // matrix.group_size
        tensors["weight_g_idx"] = matrix.restore_column_order(group_indices)
    return tensors


def _check_matrix(name: str, matrix: QuantizedMatrix) -> None:
    max_value = (1 << matrix.bits) - 1
    if max(matrix.codes.max(), matrix.zeros.max()) > max_value:
        raise OmniQuantError(f"{name} has quantized weights or zero-points above {max_value}.")
    scales = matrix.scales.astype(np.float32)
    # The condition is negated so that NaN is rejected too.
    if not (
        matrix.scales.dtype == np.float16
        and scales.min() > 0
        and scales.max() * max_value <= _FLOAT16_INFO.max
    ):
        raise OmniQuantError(
            f"{name} has scales that are not positive float16 values, or that overflow "
            "float16 when dequantized."
        )


def _cast_losslessly(dtype: str, name: str, values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        stored = values.astype(dtype, copy=False)
    if not (np.isfinite(stored).all() and np.array_equal(stored, values)):
        raise OmniQuantError(f"{name} has values that are not finite or not exact in {dtype}.")
    return stored
