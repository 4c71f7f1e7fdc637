"""Writes and loads ``weights.bin``, the concatenation of a library's parameters in their order."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import tvm_ffi

from omniquant.checkpoint.layout import CONFIG_FILE
from omniquant.compiler.weight_conversion import (
    FullPrecisionWeights,
    WeightSource,
    convert_fp_parameter,
    convert_matrix,
)
from omniquant.errors import OmniQuantError
from omniquant.runtime.devices import is_cpu
from omniquant.runtime.library import Library, is_compiled
from omniquant.utils.progress import track_progress
from tvm_schedules.layout import to_numpy_dtype
from tvm_schedules.versions import tvm_core

WEIGHTS_FILE = "weights.bin"
_TENSOR_ALIGNMENT = 64


def write_converted_weights(directory: Path, library: Library, source: WeightSource) -> None:
    """Converts the weights of ``source`` for ``library``, and writes them into ``directory``."""
    arrays = _convert_weights(source, library)
    with (directory / WEIGHTS_FILE).open("wb") as file:
        for array in track_progress(arrays, "Converting weights", len(library.parameters)):
            file.write(array.view(np.uint8).data)


def load_weights(library: Library, directory: Path) -> Iterator[np.ndarray]:
    """Yields an array for each of ``library.parameters``, which may be read-only.

    ``directory`` holds either converted weights or a full-precision Hugging Face model.
    """
    if (directory / CONFIG_FILE).is_file() and not is_compiled(directory):
        return _convert_weights(FullPrecisionWeights(directory), library)
    return _read_converted_weights(directory, library)


def _read_converted_weights(directory: Path, library: Library) -> Iterator[np.ndarray]:
    path = directory / WEIGHTS_FILE
    if not path.is_file() or path.stat().st_size != library.weight_bytes:
        raise OmniQuantError(f"{path} is missing or truncated; delete {directory} and rebuild it.")
    # Mapping the file saves one copy of the weights, which pays for verifying their checksum.
    with path.open("rb") as file:
        content, offset = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 0
    for parameter in library.parameters:
        yield np.ndarray(parameter.shape, to_numpy_dtype(parameter.dtype), content, offset)
        # The caller has copied the array. Unmapping its pages keeps them out of the resident size.
        page_offset = offset - offset % mmap.PAGESIZE
        offset += parameter.nbytes
        content.madvise(mmap.MADV_DONTNEED, page_offset, offset - page_offset)


def _convert_weights(source: WeightSource, library: Library) -> Iterator[np.ndarray]:
    """Yields an array for each of ``library.parameters``, with one layer in memory at a time."""
    pending_arrays: dict[str, np.ndarray] = {}
    for parameter in library.parameters:
        if parameter.matrix is None or parameter.array is None:
            yield convert_fp_parameter(source, parameter.name, parameter.dtype)
            continue
        if not pending_arrays:
            module_name = parameter.name.rpartition(".")[0]
            pending_arrays = convert_matrix(source, module_name, parameter.matrix, library.dtype)
        yield pending_arrays.pop(parameter.array)


def copy_weights_to_device(
    library: Library, weights: Iterable[np.ndarray], device: Any
) -> list[Any]:
    """Returns ``weights`` as TVM tensors on ``device``; on the CPU, backed by huge pages."""
    if not is_cpu(device) or not hasattr(mmap, "MADV_HUGEPAGE"):
        return [tvm_core.runtime.tensor(array, device) for array in weights]

    # Each decode step reads every weight, which with small pages misses the TLB every 4 KiB.
    size_bytes = library.weight_bytes + _TENSOR_ALIGNMENT * len(library.parameters)
    buffer = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # Linux may be built without transparent huge pages.
        buffer.madvise(mmap.MADV_HUGEPAGE)
    tensors, offset = [], 0
    for array in weights:
        if array.dtype.name == "bfloat16":  # NumPy cannot export it through DLPack.
            tensors.append(tvm_core.runtime.tensor(array, device))
            continue
        view = np.ndarray(array.shape, array.dtype, buffer, offset)
        view[...] = array
        tensors.append(tvm_ffi.from_dlpack(view))
        offset += array.nbytes + -array.nbytes % _TENSOR_ALIGNMENT
    return tensors
