"""The stages of the check. Each has its own process, because a fault corrupts the CUDA context.

python -m scripts.gpu_check.stages BUNDLE_DIRECTORY RESULT_FILE jit|packed STAGE [ARGUMENT ...]
"""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omniquant.benchmark.kernel_check import (
    CandidateResult,
    KernelBenchmark,
    select_fastest_configs,
)
from omniquant.benchmark.timing import load_cuda_runtime
from omniquant.benchmark.worker import BenchmarkJob, run_benchmark
from omniquant.errors import OmniQuantError
from omniquant.runtime.devices import find_device, is_cpu
from omniquant.utils.toolchain import use_cuda_toolkit
from scripts.gpu_check import small_model, timeline
from scripts.gpu_check.manifest import CUBIN_DIRECTORY, BundleManifest, KernelEntry
from scripts.gpu_check.nvcc import compile_cubin
from scripts.gpu_check.schedule import TORCH_STAGES
from tvm_schedules.cuda.config_store import format_shape_key
from tvm_schedules.versions import register_cuda_compiler, tvm_core

Result = dict[str, Any]
"""A stage's entry in gpu_check.json. It has the key "correct" if the stage checks results."""

_TRACED_STEPS = 4


class _StageSkippedError(Exception):
    """This host lacks what the stage needs."""


class StageRunner:
    """Runs the stages of the bundle in ``directory``.

    With ``jit``, TVM compiles the embedded CUDA source instead of using the packed cubins.
    """

    def __init__(self, directory: Path, jit: bool) -> None:
        self._directory, self._manifest = directory, BundleManifest.read(directory)
        on_cpu = self._manifest.target == "cpu"
        if not on_cpu:
            load_cuda_runtime()
        self._device = find_device("cpu" if on_cpu else "cuda")
        if not on_cpu and not jit:
            register_cuda_compiler(self._get_cubin, "cubin")

    @property
    def _compute_capability(self) -> int:
        return int(self._device.compute_version.replace(".", ""))

    def _get_cubin(self, source: str) -> bytes:
        """If the bundle was packed for another GPU architecture, this runs the host's nvcc."""
        cubin_directory = self._directory / CUBIN_DIRECTORY
        return compile_cubin(source, f"sm_{self._compute_capability}", cubin_directory).read_bytes()

    def _measure_candidates(
        self, kernel: KernelEntry, token_counts: Sequence[int]
    ) -> list[CandidateResult]:
        benchmark = KernelBenchmark(
            kernel.op, kernel.output_specs, self._device, self._manifest.layer_count
        )
        results = []
        for candidate in kernel.candidates:
            with use_cuda_toolkit():
                module = tvm_core.runtime.load_module(str(self._directory / candidate.library))
            results.append(
                benchmark.measure_candidate(module["main"], candidate.config, token_counts)
            )
        return results

    def describe_device(self) -> Result:
        """Returns the device's name and, for a GPU, its architecture and multiprocessor count."""
        if is_cpu(self._device):
            return {"name": "CPU"}
        return {
            "name": str(self._device.device_name),
            "architecture": self._compute_capability,
            "multiprocessors": int(self._device.multi_processor_count),
        }

    def check_edge_cases(self) -> Result:
        """Compares every edge-case kernel with NumPy."""
        results = {
            kernel.name: self._measure_candidates(kernel, ())[0]
            for kernel in self._manifest.edge_case_kernels
        }
        return {
            "errors": {name: result.error for name, result in results.items()},
            "correct": all(result.correct for result in results.values()),
        }

    def check_small_model(self) -> Result:
        """Compares the small model's logits with PyTorch's."""
        directory = self._directory / self._manifest.small_model_directory
        return small_model.compare_with_reference(small_model.open_engine(directory, self._device))

    def _run_benchmark(
        self, library_directory: Path, prompt_tokens: int, generated_tokens: int, repeats: int
    ) -> Result:
        job = BenchmarkJob(
            library_directory=self._directory / library_directory,
            weights_directory=None,
            device=self._device.type,
            tokens=generated_tokens,
            prompt_tokens=prompt_tokens,
            repeats=repeats,
        )
        return run_benchmark(job).model_dump() | {"prompt_tokens": prompt_tokens}

    def _find_torch_device(self) -> str:
        import torch  # Most stages run without torch.

        if not is_cpu(self._device) and not torch.cuda.is_available():
            raise _StageSkippedError("torch finds no GPU")
        return str(self._device.type)

    def time_model(self, scheme: str) -> Result:
        """Returns the ``Measurement`` of the whole model in ``scheme``, with random weights."""
        manifest = self._manifest
        directory = manifest.schemes[scheme].library_directory
        return self._run_benchmark(directory, manifest.prompt_tokens, manifest.generated_tokens, 3)

    def time_long_context(self, length: str, scheme: str) -> Result:
        """Returns the ``Measurement`` in ``scheme`` after a prompt of ``length`` tokens."""
        directory = self._manifest.schemes[scheme].library_directory
        return self._run_benchmark(directory, int(length), self._manifest.generated_tokens, 1)

    def time_second_shape(self, shape: str, scheme: str) -> Result:
        """Returns the ``Measurement`` in ``scheme`` of ``shape``, the manifest's second shape."""
        manifest = self._manifest
        directory = manifest.schemes[scheme].second_library_directory
        assert directory is not None
        result = self._run_benchmark(
            directory, manifest.prompt_tokens, manifest.generated_tokens, 3
        )
        return result | {"shape": shape}

    def trace_decode_step(self, scheme: str) -> Result:
        """Returns the "trace" of one decode step in ``scheme``, and its summary as "kernels"."""
        if self._find_torch_device() == "cpu":
            raise _StageSkippedError("the timeline needs a GPU")
        manifest = self._manifest
        directory = manifest.schemes[scheme].library_directory
        # The mean context length of the decode stage.
        prompt_tokens = manifest.prompt_tokens + manifest.generated_tokens // 2
        step = timeline.select_last_step(
            timeline.record_trace(
                lambda: self._run_benchmark(directory, prompt_tokens, _TRACED_STEPS, 1)
            )
        )
        return {"kernels": timeline.summarize_step(step), "trace": step}

    def time_calibration(self) -> Result:
        """Calibrates two blocks, and extrapolates the duration to the whole model."""
        device = self._find_torch_device()
        from scripts.gpu_check.calibration import time_calibration

        assert self._manifest.calibration is not None
        return time_calibration(self._manifest.calibration, device)

    def time_matrices(self, scheme: str) -> Result:
        """Checks and times every candidate kernel of each matrix in ``scheme``."""
        matrices, all_correct = {}, True
        for kernel in self._manifest.schemes[scheme].matrices:
            results = self._measure_candidates(kernel, self._manifest.timed_token_counts)
            all_correct &= all(result.correct for result in results)
            matrices[kernel.name] = {
                "shape": format_shape_key(kernel.op),
                "candidates": list(map(asdict, results)),
                "best": asdict(select_fastest_configs(results)) if results[0].correct else None,
            }
        return {"matrices": matrices, "correct": all_correct}

    def time_baseline(self, name: str) -> Result:
        """Times the third-party kernel ``name`` on matrices of the model's shapes."""
        device = self._find_torch_device()
        from scripts.gpu_check.baselines import time_baseline

        manifest = self._manifest
        kernels = next(iter(manifest.schemes.values())).matrices
        shapes = {
            kernel.name: (kernel.op.matrix.rows, kernel.op.matrix.columns) for kernel in kernels
        }
        seconds = time_baseline(
            name, shapes, manifest.timed_token_counts, device, manifest.layer_count
        )
        return {"seconds": seconds}


# The stage names are keys of gpu_check.json.
_STAGES: dict[str, Callable[..., Result]] = {
    "card": StageRunner.describe_device,
    "edges": StageRunner.check_edge_cases,
    "model": StageRunner.check_small_model,
    "decode": StageRunner.time_model,
    "context": StageRunner.time_long_context,
    "shape": StageRunner.time_second_shape,
    "timeline": StageRunner.trace_decode_step,
    "calibration": StageRunner.time_calibration,
    "matrices": StageRunner.time_matrices,
    "peer": StageRunner.time_baseline,
}


def main(bundle_directory: str, result_file: str, mode: str, stage: str, *arguments: str) -> None:
    """Runs ``stage`` with ``arguments``, and writes its result to ``result_file`` as JSON."""
    runner = StageRunner(Path(bundle_directory), mode == "jit")
    try:
        result = _STAGES[stage](runner, *arguments)
    except _StageSkippedError as error:
        result = {"skipped": str(error)}
    except ModuleNotFoundError as error:
        if stage not in TORCH_STAGES or str(error.name).startswith(("omniquant", "scripts")):
            raise
        result = {"skipped": f"{error.name or error} is not installed"}
    Path(result_file).write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except OmniQuantError as error:
        sys.exit(str(error))
