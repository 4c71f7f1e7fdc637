"""Checks compiled linear kernels against NumPy and times them. Needs only TVM's runtime."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from omniquant.benchmark.timing import count_weight_copies, time_kernel_calls
from tvm_schedules.cuda.config import BATCH_TOKENS, KernelConfig
from tvm_schedules.ops.linear import LinearOp
from tvm_schedules.testing.reference import (
    LinearTestCase,
    get_tolerance,
    make_poisoned_array,
    make_random_test_case,
)
from tvm_schedules.versions import tvm_core

OutputSpecs = Mapping[int, Sequence[tuple[tuple[int, ...], str]]]
"""For each token count to check, the shape and dtype of a kernel's output and scratch arrays."""

VARIANT_TOKEN_COUNTS = (1, 16, 2048)
"""The token counts at which the decode, small-batch and prefill variants are timed."""
# A candidate replaces the default only below this fraction of its time. Less may be noise.
_MAX_TIME_RATIO = 0.98


@dataclass(frozen=True)
class CandidateResult:
    """The accuracy and speed of one kernel config. The field names are keys of gpu_check.json."""

    tuning: KernelConfig | None
    error: float
    """The maximum over all token counts, relative to the largest expected magnitude."""
    tolerance: float
    seconds: list[float]
    """The time at each timed token count. Empty for an incorrect kernel."""

    @property
    def correct(self) -> bool:
        """Whether ``error`` is below ``tolerance``."""
        return self.error < self.tolerance


def get_checked_token_counts(timed_token_counts: Sequence[int]) -> list[int]:
    """Returns ``timed_token_counts`` plus enough others to run every kernel of a config."""
    return sorted({1, *BATCH_TOKENS, *timed_token_counts})


class KernelBenchmark:
    """One random test case on a device, shared by all candidate kernels for an operation.

    Args:
        op: The linear operation.
        output_specs: The token counts to check, with the arrays that the kernels write.
        device: The TVM device.
        layer_count: The model's block count, which limits the number of weight copies.
    """

    def __init__(
        self, op: LinearOp, output_specs: OutputSpecs, device: Any, layer_count: int
    ) -> None:
        self._op, self._output_specs = op, output_specs
        self._device, self._layer_count = device, layer_count
        test_case = make_random_test_case(op, max(output_specs))
        self._inputs = dict(zip(op.get_input_signature([1]), test_case.inputs, strict=True))
        self._expected = test_case.expected
        self._weights = self._copy_weights_to_device()

    def measure_candidate(
        self,
        kernel: Callable[..., None],
        config: KernelConfig | None,
        timed_token_counts: Sequence[int],
    ) -> CandidateResult:
        """Checks ``kernel``, which was compiled with ``config``, and times it if it is correct."""
        error = max(self._measure_error(kernel, count) for count in self._output_specs)
        max_error = get_tolerance(self._op)
        seconds = [
            self._measure_seconds(kernel, count)
            for count in timed_token_counts
            if error < max_error
        ]
        return CandidateResult(config, error, max_error, seconds)

    def _copy_to_device(self, array: np.ndarray) -> Any:
        return tvm_core.runtime.tensor(array, self._device)

    def _copy_weights_to_device(self) -> dict[str, Any]:
        return {name: self._copy_to_device(self._inputs[name]) for name in self._op.matrix.arrays}

    @cached_property
    def _weight_copies(self) -> list[dict[str, Any]]:
        copy_count = count_weight_copies(self._op.matrix.nbytes, self._layer_count)
        return [self._copy_weights_to_device() for _ in range(copy_count)]

    def _make_arguments(self, token_count: int) -> dict[str, Any]:
        inputs = {
            name: self._weights[name]
            if name in self._weights
            else self._copy_to_device(self._inputs[name][: shape[0]])
            for name, (shape, _) in self._op.get_input_signature([token_count]).items()
        }
        outputs = (
            self._copy_to_device(make_poisoned_array(*spec))
            for spec in self._output_specs[token_count]
        )
        return inputs | {f"output{index}": array for index, array in enumerate(outputs)}

    def _measure_error(self, kernel: Callable[..., None], token_count: int) -> float:
        arguments = self._make_arguments(token_count)
        kernel(*arguments.values())
        return LinearTestCase([], self._expected[:token_count]).compute_relative_error(
            arguments["output0"].numpy()
        )

    def _measure_seconds(self, kernel: Callable[..., None], token_count: int) -> float:
        arguments = self._make_arguments(token_count)
        calls = [partial(kernel, *(arguments | copy).values()) for copy in self._weight_copies]
        return time_kernel_calls(calls, self._device)


def select_fastest_configs(results: Sequence[CandidateResult]) -> CandidateResult:
    """Combines the fastest correct config of each kernel variant into one result.

    The first correct result is the default, which another must beat by more than the noise.
    """
    correct_results = [result for result in results if result.correct]
    default = correct_results[0]

    def select_best(variant: int) -> CandidateResult:
        best = min(correct_results, key=lambda result: result.seconds[variant])
        is_faster = best.seconds[variant] < _MAX_TIME_RATIO * default.seconds[variant]
        return best if is_faster else default

    selected = [select_best(variant) for variant in range(len(VARIANT_TOKEN_COUNTS))]
    decode, batch, prefill = (result.tuning for result in selected)
    config = None
    if decode and batch and prefill:
        config = KernelConfig(decode.one_token, batch.batch, prefill.prefill)
    return CandidateResult(
        config,
        max(result.error for result in selected),
        default.tolerance,
        [result.seconds[variant] for variant, result in enumerate(selected)],
    )
