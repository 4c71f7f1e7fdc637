"""Measures one compiled library in the current process. Needs only TVM's runtime."""

import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from omniquant.runtime.devices import find_device, is_cpu
from omniquant.runtime.engine import Engine
from omniquant.runtime.library import Library, Parameter
from omniquant.runtime.weights import load_weights
from omniquant.utils.resources import get_free_bytes, get_resident_bytes
from tvm_schedules.layout import BYTE_BROADCAST, to_numpy_dtype

_WARM_UP_STEPS = 3
# The number of random 32-bit words, which are repeated to fill a matrix.
_PATTERN_LENGTH = 2**20 - 3


class BenchmarkJob(BaseModel):
    """A library to measure, with the workload arguments of ``bench``."""

    library_directory: Path
    weights_directory: Path | None
    """None selects random weights."""
    device: str
    tokens: int
    prompt_tokens: int
    repeats: int


class Measurement(BaseModel):
    """The memory use and speed of one scheme. The field names are keys of ``bench --json``."""

    scheme: str
    device: str
    weight_bytes: int
    running_bytes: int
    """The growth of used GPU memory, or of the resident set, from loading and running the model."""
    decode_tok_s: float
    prefill_tok_s: float
    first_token_s: float


def _get_used_bytes(device: Any) -> int:
    """The result has an arbitrary offset, so only differences are meaningful."""
    return get_resident_bytes() if is_cpu(device) else -get_free_bytes(device)


def _generate_random_weights(library: Library) -> Iterator[np.ndarray]:
    """Yields separately allocated parameters, scaled so that the activations stay finite."""
    rng = np.random.default_rng(0)
    random_bits = rng.integers(2**32, size=_PATTERN_LENGTH, dtype=np.uint32)
    normal = rng.standard_normal(2 * _PATTERN_LENGTH, np.float32)
    fp_weights = (normal * library.architecture.hidden_size**-0.5).astype(
        to_numpy_dtype(library.dtype)
    )

    def make_pattern(parameter: Parameter) -> Any:
        matrix = parameter.matrix
        if matrix is None:
            return [0.0 if parameter.name.endswith("bias") else 1.0]
        if parameter.array == "words":
            return random_bits if matrix.is_quantized else fp_weights.view(np.uint32)
        if parameter.array == "scales":
            return np.full(_PATTERN_LENGTH, matrix.columns**-0.5 / 2**matrix.bits)
        # Each zero-point is one of the two middle integers, so that the weights' mean is zero.
        return (random_bits & BYTE_BROADCAST) + (2 ** (matrix.bits - 1) - 1) * BYTE_BROADCAST

    for parameter in library.parameters:
        pattern = np.asarray(make_pattern(parameter), to_numpy_dtype(parameter.dtype))
        yield np.resize(pattern, parameter.shape)


def run_benchmark(job: BenchmarkJob) -> Measurement:
    """Returns the median of ``job.repeats`` runs of prefill and greedy decoding, after a warm-up.

    Raises:
        OmniQuantError: The logits are not finite.
    """
    device, library = find_device(job.device), Library.open(job.library_directory)
    initial_used_bytes = _get_used_bytes(device)
    if job.weights_directory is None:
        weights = _generate_random_weights(library)
    else:
        weights = load_weights(library, job.weights_directory)
    engine = Engine(library, weights, device, job.prompt_tokens + job.tokens)
    vocab_size = library.architecture.vocab_size
    prompt_ids = np.random.default_rng(0).integers(vocab_size, size=job.prompt_tokens).tolist()

    def time_generation(step_count: int) -> tuple[float, float]:
        engine.reset()
        start_time = time.perf_counter()
        token_id = engine.compute_greedy_token(prompt_ids)
        prefill_end_time = time.perf_counter()
        for _ in range(step_count):
            token_id = engine.compute_greedy_token([token_id])
        end_time = time.perf_counter()
        return prefill_end_time - start_time, end_time - prefill_end_time

    time_generation(min(_WARM_UP_STEPS, job.tokens))
    runs = [time_generation(job.tokens) for _ in range(job.repeats)]
    prefill_seconds, decode_seconds = map(statistics.median, zip(*runs, strict=True))
    return Measurement(
        scheme=library.scheme,
        device="cpu" if is_cpu(device) else str(device.device_name),
        weight_bytes=library.weight_bytes,
        running_bytes=_get_used_bytes(device) - initial_used_bytes,
        decode_tok_s=job.tokens / decode_seconds,
        prefill_tok_s=job.prompt_tokens / prefill_seconds,
        first_token_s=prefill_seconds,
    )
