"""``omniquant tune``: searches for the fastest CUDA kernel configs on this host's GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from omniquant.benchmark.bench import resolve_schemes
from omniquant.benchmark.kernel_check import (
    VARIANT_TOKEN_COUNTS,
    CandidateResult,
    KernelBenchmark,
    get_checked_token_counts,
    select_fastest_configs,
)
from omniquant.benchmark.kernels import compile_kernel, get_output_specs, list_decoder_ops
from omniquant.benchmark.model_presets import get_preset
from omniquant.benchmark.tuning_database import save_gpu_entry
from omniquant.errors import OmniQuantError
from omniquant.runtime.devices import find_device, get_device_target
from omniquant.runtime.loading import Model
from omniquant.utils.progress import logger, track_progress
from tvm_schedules.cuda import config as cuda_config
from tvm_schedules.cuda import config_store
from tvm_schedules.cuda import linear as cuda_linear
from tvm_schedules.cuda.gpu import Gpu, get_sm_version
from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.ops.linear import LinearOp


@dataclass(frozen=True)
class TunedMatrix:
    """The best kernel config for one matrix shape. The field names are keys of ``--json``."""

    shape: str
    tuning: cuda_config.KernelConfig
    tokens: tuple[int, ...]
    default_seconds: list[float]
    """The default config's time at each token count in ``tokens``."""
    tuned_seconds: list[float]
    """The same for ``tuning``."""


def tune(
    model: str | Path | None = None,
    *,
    shape: str | None = None,
    schemes: Sequence[str] = (),
    candidates: int = 8,
    prompt_tokens: int = VARIANT_TOKEN_COUNTS[-1],
    device: str = "cuda",
) -> list[TunedMatrix]:
    """Tunes the CUDA kernel of each matrix shape, and returns the best configs.

    They are saved in the user's tuning database, which the built-in runtime and MLC-LLM read at
    their next compilation.

    Args:
        model: A checkpoint or a full-precision model.
        shape: Instead of ``model``, a preset architecture such as "llama-7b".
        schemes: Scheme names, with the same default as in ``bench``.
        candidates: The maximum number of configs to try for each matrix.
        prompt_tokens: The token count at which the prefill kernel is timed.
        device: "cuda" or "cuda:N".

    Raises:
        OmniQuantError: An argument is invalid, the GPU is unsupported, or a default kernel
            computes a wrong result.
    """
    if candidates < 1:
        raise OmniQuantError(f"--candidates must be at least 1; got {candidates}.")
    if prompt_tokens <= cuda_config.MAX_BATCH_TOKENS:
        raise OmniQuantError(
            f"--prompt-tokens must be at least {cuda_config.MAX_BATCH_TOKENS + 1}; "
            f"got {prompt_tokens}."
        )
    source = None
    if model is not None and shape is None:
        source = Model.open(model)
        architecture = source.architecture
    elif shape is not None and model is None:
        architecture = get_preset(shape, prompt_tokens)
    else:
        raise OmniQuantError("Pass either a model or a --shape, such as llama-7b.")
    ops = {
        config_store.format_shape_key(op): op
        for scheme in resolve_schemes(schemes, source)
        for op in list_decoder_ops(architecture, scheme)
    }
    gpu = _find_gpu(device)
    # Records the multiprocessor count, and detects an unusable cache before the search starts.
    _save_configs(gpu, {})

    tuned_matrices, token_counts = [], (*VARIANT_TOKEN_COUNTS[:-1], prompt_tokens)
    for key, op in ops.items():
        results = _measure_candidates(op, gpu, architecture.num_layers, token_counts, candidates)
        best = select_fastest_configs(results)
        assert best.tuning is not None
        _save_configs(gpu, {key: best.tuning})
        tuned_matrices.append(
            TunedMatrix(key, best.tuning, token_counts, results[0].seconds, best.seconds)
        )
    logger.info(f"Saved to {config_store.get_user_database_path()}.")
    return tuned_matrices


def _find_gpu(device_name: str) -> Any:
    if device_name.lower() != "cuda" or find_device("auto").type == "cuda":
        device = find_device(device_name)
        if cuda_linear.is_target_supported(get_device_target(device)):
            return device
    raise OmniQuantError(
        "Only NVIDIA GPUs of compute capability 8.0 or higher can be tuned, and --device "
        f"{device_name} is not one; select such a GPU, or use the default kernels."
    )


def _save_configs(gpu: Any, configs: dict[str, cuda_config.KernelConfig]) -> None:
    entry = config_store.GpuEntry(str(gpu.device_name), int(gpu.multi_processor_count), configs)
    save_gpu_entry(
        get_sm_version(get_device_target(gpu)),
        entry,
        config_store.get_user_database_path(),
    )


def _measure_candidates(
    op: LinearOp, gpu: Any, layer_count: int, token_counts: Sequence[int], max_candidates: int
) -> list[CandidateResult]:
    """Compiles, checks and times each candidate config. The first one is the default."""
    target, key = get_device_target(gpu), config_store.format_shape_key(op)
    configs = cuda_config.generate_candidate_configs(op, Gpu.from_device(gpu))[:max_candidates]
    output_specs = get_output_specs(op, target, get_checked_token_counts(token_counts))
    benchmark = KernelBenchmark(op, output_specs, gpu, layer_count)
    results = []
    for config in track_progress(configs, key, len(configs)):
        module = compile_kernel(LinearKernel(op, target, config=config))
        results.append(benchmark.measure_candidate(module["main"], config, token_counts))
        if not results[0].correct:
            raise OmniQuantError(
                f"The default kernel for {key} has a relative error of {results[0].error:.2g} on "
                "this GPU; do not use it, and please report the GPU and its driver version."
            )
        if not results[-1].correct:
            logger.warning(f"Dropped {config}, whose relative error is {results[-1].error:.2g}.")
    return results
