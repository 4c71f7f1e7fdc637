"""The emulator against a schedule from TVM, which was written independently of it."""

import numpy as np
import pytest

from tests.emulation import THREAD_ORDERS, EmulatedProgram, Launch
from tests.emulation.upstream_mma import build_upstream_matmul

SIZE = 64


def compute_max_error(program, order, b_transposed=False):
    a, b = np.random.default_rng(0).standard_normal((2, SIZE, SIZE)).astype("float16")
    c = np.full((SIZE, SIZE), np.nan, "float32")
    launches = program.run(a, b, c, order=order)
    assert launches == [Launch("main_kernel", (2, 2, 1), (32, 4, 1), 5120)]
    expected = a.astype("float64") @ (b.T if b_transposed else b).astype("float64")
    return np.nan_to_num(np.abs(c - expected), nan=np.inf).max()


@pytest.mark.parametrize(("b_transposed", "scope"), [(False, "shared"), (True, "shared.dyn")])
def test_upstream_schedule_matches_numpy(b_transposed, scope):
    program = EmulatedProgram(build_upstream_matmul(SIZE, b_transposed, scope))
    for order in THREAD_ORDERS:
        assert compute_max_error(program, order, b_transposed) < 1e-5


@pytest.mark.parametrize("barrier_index", [0, 1], ids=["before_overwriting", "before_reading"])
def test_emulator_exposes_missing_barrier(barrier_index):
    def remove_barrier(source):
        segments = source.split("__syncthreads();")
        segments[barrier_index : barrier_index + 2] = [
            segments[barrier_index] + segments[barrier_index + 1]
        ]
        return "__syncthreads();".join(segments)

    program = EmulatedProgram(
        build_upstream_matmul(SIZE, False, "shared"), edit_source=remove_barrier
    )
    for order in THREAD_ORDERS:
        assert compute_max_error(program, order) > 1
