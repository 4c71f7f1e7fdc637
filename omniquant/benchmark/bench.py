"""``omniquant bench``: the memory use and speed of a model on the built-in runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omniquant.architecture import Architecture
from omniquant.benchmark.model_presets import get_preset
from omniquant.benchmark.worker import BenchmarkJob, Measurement
from omniquant.compiler.weight_formats import get_scheme_name, parse_scheme
from omniquant.errors import OmniQuantError
from omniquant.runtime.decoder import Decoder
from omniquant.runtime.devices import find_device, get_device_target
from omniquant.runtime.loading import Model, check_context_length, get_or_build_library
from omniquant.scheme import Scheme
from omniquant.utils.progress import logger
from omniquant.utils.resources import get_free_bytes
from omniquant.utils.subprocess_rpc import SubprocessError, call_in_subprocess

DEFAULT_SCHEMES = ("w4g128", "w3g128", "w2g128")


def bench(
    model: str | Path | None = None,
    *,
    shape: str | None = None,
    schemes: Sequence[str] = (),
    tokens: int = 128,
    prompt_tokens: int = 128,
    repeats: int = 3,
    device: str = "auto",
) -> list[Measurement]:
    """Measures memory and speed, and returns a ``Measurement`` for each scheme.

    Args:
        model: A checkpoint, a full-precision model, or the output of ``omniquant compile``.
        shape: Instead of ``model``, a preset architecture such as "llama-7b".
        schemes: Scheme names or "fp16"; all but the model's own get random weights. The default
            is the model's scheme, or ``DEFAULT_SCHEMES`` for a ``shape``.
        tokens: The number of tokens to generate.
        prompt_tokens: The length of the prompt.
        repeats: The number of runs, whose median is reported.
        device: "auto", "cpu", "cuda" or "cuda:N".

    Raises:
        OmniQuantError: An argument is invalid, or a scheme does not fit the device's memory.
    """
    check_workload(tokens, prompt_tokens, repeats)
    context_length, source = prompt_tokens + tokens, None
    if model is not None and shape is None:
        source = Model.open(model)
        architecture, tvm_device = source.architecture, source.select_device(device)
    elif shape is not None and model is None:
        architecture, tvm_device = get_preset(shape, context_length), find_device(device)
    else:
        raise OmniQuantError("Pass either a model or a --shape, such as tinyllama-1.1b.")
    check_context_length(architecture, context_length)
    parsed_schemes = resolve_schemes(schemes, source)
    for scheme in parsed_schemes:
        _check_free_memory(architecture, scheme, tvm_device, context_length)

    measurements, target = [], get_device_target(tvm_device)
    for scheme in parsed_schemes:
        if source and scheme == source.scheme:
            library = source.get_library(target)
            weights_directory = source.get_weights_directory(library)
        else:
            library, weights_directory = get_or_build_library(architecture, scheme, target), None
        origin = "its own" if weights_directory else "random"
        logger.info(f"Timing {library.scheme} with {origin} weights.")
        job = BenchmarkJob(
            library_directory=library.directory,
            weights_directory=weights_directory,
            device=tvm_device.type if device.lower() == "auto" else device,
            tokens=tokens,
            prompt_tokens=prompt_tokens,
            repeats=repeats,
        )
        measurements.append(_run_in_subprocess(job))
    return measurements


def resolve_schemes(names: Sequence[str], source: Model | None) -> list[Scheme | None]:
    """Parses the ``schemes`` of ``bench`` and ``tune``. A mixed one has the formats of ``source``.

    Raises:
        OmniQuantError: A name is invalid, or is a mixed scheme that ``source`` does not have.
    """
    schemes = []
    for name in names or ([source.scheme_name] if source else DEFAULT_SCHEMES):
        scheme = parse_scheme(name)
        if scheme and scheme.needs_formats:
            if not source or source.scheme_name != scheme.name:
                raise OmniQuantError(
                    f"The formats of {scheme} belong to a checkpoint; pass the output of "
                    f"`omniquant quantize MODEL -q {scheme} --max-size SIZE -o DIR`."
                )
            scheme = source.scheme
        schemes.append(scheme)
    return schemes


def check_workload(tokens: int, prompt_tokens: int, repeats: int) -> None:
    """Raises OmniQuantError unless each of these arguments of ``bench`` is positive."""
    values = {"--tokens": tokens, "--prompt-tokens": prompt_tokens, "--repeats": repeats}
    for flag, value in values.items():
        if value < 1:
            raise OmniQuantError(f"{flag} must be at least 1; got {value}.")


def estimate_memory_bytes(
    architecture: Architecture, scheme: Scheme | None, context_length: int
) -> int:
    """Returns the size of the weights plus a 16-bit KV cache of ``context_length`` tokens."""
    key_elements = architecture.num_layers * architecture.num_kv_heads * architecture.head_dim
    kv_cache_bytes = 2 * 2 * key_elements * context_length
    return Decoder(architecture, scheme).weight_bytes + kv_cache_bytes


def _run_in_subprocess(job: BenchmarkJob) -> Measurement:
    """A new process keeps the allocations of earlier schemes out of ``running_bytes``."""
    try:
        result = call_in_subprocess("omniquant.benchmark", "run_job", job.model_dump_json())
    except SubprocessError as error:
        raise OmniQuantError(f"The benchmark stopped: {error}") from None
    return Measurement.model_validate(result)


def _check_free_memory(
    architecture: Architecture, scheme: Scheme | None, device: Any, context_length: int
) -> None:
    required_bytes = estimate_memory_bytes(architecture, scheme, context_length)
    free_bytes = get_free_bytes(device)
    if required_bytes > free_bytes:
        raise OmniQuantError(
            f"{get_scheme_name(scheme)} needs {required_bytes / 2**30:.1f} GiB and the device has "
            f"{free_bytes / 2**30:.1f} GiB free; choose fewer bits or a smaller shape."
        )
