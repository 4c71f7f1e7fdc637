"""Times kernels that may take less time than their launch. Needs only TVM's runtime."""

import ctypes
import importlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tvm_ffi

from omniquant.errors import OmniQuantError
from omniquant.runtime.devices import is_cpu
from tvm_schedules.versions import tvm_core

Callback = Callable[[], Any]

# Well above any GPU's L2 cache, so that every matrix is read from DRAM, as in a real model.
_WORKING_SET_BYTES = 256 * 2**20
_SAMPLE_SECONDS = 0.02
_SAMPLE_COUNT = 3
_CUDA_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1


def count_weight_copies(matrix_bytes: int, layer_count: int) -> int:
    """Returns how many copies of a matrix a benchmark must cycle through to miss the L2 cache.

    ``layer_count`` limits the result, because a tiny model also stays in the cache in real use.
    """
    return min(_WORKING_SET_BYTES // matrix_bytes + 2, 2 * layer_count)


def measure_median_seconds(launch: Callback, synchronize: Callback) -> float:
    """Returns the median time of ``launch`` after a warm-up. ``synchronize`` waits for its work."""

    def measure_mean_seconds(call_count: int) -> float:
        start_time = time.perf_counter()
        for _ in range(call_count):
            launch()
        synchronize()
        return (time.perf_counter() - start_time) / call_count

    measure_mean_seconds(1)
    call_count = int(_SAMPLE_SECONDS / measure_mean_seconds(1)) + 1
    return statistics.median(measure_mean_seconds(call_count) for _ in range(_SAMPLE_COUNT))


def time_kernel_calls(calls: Sequence[Callback], device: Any) -> float:
    """Returns the mean seconds per call of ``calls`` on the TVM ``device``.

    On a GPU, the calls are replayed from a CUDA graph to exclude Python's overhead.
    """

    def call_all() -> None:
        for call in calls:
            call()

    if is_cpu(device):
        return measure_median_seconds(call_all, device.sync) / len(calls)
    calls[0]()  # Loads the kernels, which is not allowed during a capture.
    device.sync()
    with _capture_cuda_graph(call_all, device) as (replay, synchronize):
        return measure_median_seconds(replay, synchronize) / len(calls)


@contextmanager
def _capture_cuda_graph(launch: Callback, device: Any) -> Iterator[tuple[Callback, Callback]]:
    """Captures ``launch``, and yields the functions that replay the graph and wait for it.

    TVM captures only whole Relax programs, so this calls the CUDA runtime directly.
    """
    runtime = load_cuda_runtime()

    def call_cuda(function: str, *arguments: Any) -> None:
        if status := getattr(runtime, function)(*arguments):
            raise OmniQuantError(f"{function} failed with CUDA error {status}; check the driver.")

    stream, graph, executable = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
    call_cuda("cudaStreamCreate", ctypes.byref(stream))
    with tvm_ffi.use_raw_stream(device, stream.value):
        call_cuda("cudaStreamBeginCapture", stream, _CUDA_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            launch()
        finally:
            call_cuda("cudaStreamEndCapture", stream, ctypes.byref(graph))
    call_cuda("cudaGraphInstantiate", ctypes.byref(executable), graph, ctypes.c_uint64(0))
    yield (
        lambda: call_cuda("cudaGraphLaunch", executable, stream),
        lambda: call_cuda("cudaStreamSynchronize", stream),
    )
    call_cuda("cudaGraphExecDestroy", executable)
    call_cuda("cudaGraphDestroy", graph)
    call_cuda("cudaStreamDestroy", stream)


def load_cuda_runtime() -> ctypes.CDLL:
    """Loads TVM's CUDA backend, and returns a handle that also resolves libcudart's functions.

    A TVM without its compiler does not load the backend by itself, and then finds no GPU.
    """
    runtime = importlib.import_module(f"{tvm_core.__name__}.base")._LOADED_LIBS["tvm_runtime"]
    library = Path(runtime._name).with_name("libtvm_runtime_cuda.so")
    try:
        return ctypes.CDLL(str(library)) if library.is_file() else runtime
    except OSError as error:
        raise OmniQuantError(f"TVM cannot use CUDA here ({error}); check the driver.") from None
