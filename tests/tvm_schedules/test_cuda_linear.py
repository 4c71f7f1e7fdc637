"""The linear kernels for CUDA targets on the emulator, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from tests.emulation import THREAD_ORDERS, EmulatedProgram
from tvm_schedules.cuda.config import GemvConfig, SplitKConfig, derive_default_config
from tvm_schedules.cuda.gpu import Gpu
from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.layout import MatrixFormat
from tvm_schedules.ops.linear import LinearOp
from tvm_schedules.testing.cases import (
    A100,
    OPS,
    TOKEN_COUNTS,
    build_main_function,
    get_op_id,
    make_poisoned_outputs,
)
from tvm_schedules.testing.reference import get_tolerance, make_random_test_case
from tvm_schedules.versions import Target

H100 = Target({"kind": "cuda", "arch": "sm_90"}, host="llvm")
# Few blocks give each several tiles, unevenly, and few warps give each several slabs, unevenly.
ONE_TOKEN_CASES = {
    "gated": (
        LinearOp(MatrixFormat(224, 1280, 3, 128), norm_eps=1e-5, gate="silu"),
        GemvConfig(blocks=3, warps=2, stages=3, registers=128),
    ),
    "one_iteration": (
        LinearOp(MatrixFormat(75, 1024, 4, 64), residual=True),
        GemvConfig(blocks=2, warps=4, stages=2, registers=64),
    ),
    "wide_groups": (
        LinearOp(MatrixFormat(32, 1536, 2, 512)),
        GemvConfig(blocks=2, warps=4, stages=4, registers=64),
    ),
    "unaligned_groups": (
        LinearOp(MatrixFormat(48, 864, 6, 96), "bfloat16", "float32", residual=True),
        GemvConfig(blocks=1, warps=3, stages=2, registers=128),
    ),
    "more_tiles_than_lanes": (
        LinearOp(MatrixFormat(576, 2304, 2, 32), gate="silu"),
        GemvConfig(blocks=1, warps=9, stages=2, registers=128),
    ),
    "integer_8_bits": (
        LinearOp(MatrixFormat(96, 1056, 8, 32), norm_eps=1e-5, bias=True, gate="silu"),
        GemvConfig(blocks=2, warps=2, stages=2, registers=128),
    ),
    "permuted_layer_norm": (
        LinearOp(
            MatrixFormat(40, 736, 4, 32, permutation_count=1),
            norm_eps=1e-5,
            layer_norm=True,
            activation="relu",
        ),
        GemvConfig(blocks=2, warps=2, stages=2, registers=64),
    ),
    "float_layer_norm": (
        replace(OPS[5], layer_norm=True, activation="relu_squared"),
        SplitKConfig(1, 2, 1),
    ),
    "float_3_bits": (OPS[0], SplitKConfig(1, 8, 2)),
    "float_4_bits": (OPS[6], SplitKConfig(2, 2, 1)),
    "float_2_bits": (OPS[2], SplitKConfig(2, 2, 1)),
    "float_6_bits": (OPS[9], SplitKConfig(1, 1, 1)),
    "float_8_bits": (OPS[12], SplitKConfig(1, 2, 1)),
}


def assert_linear_matches_numpy(kernel, token_counts):
    """Runs ``kernel`` in both thread orders, and returns its launches by token count."""
    program = EmulatedProgram(build_main_function(kernel))
    launches = {}
    for token_count in token_counts:
        test_case = make_random_test_case(kernel.op, token_count)
        for order in THREAD_ORDERS:
            outputs = make_poisoned_outputs(kernel, token_count)
            launches[token_count] = program.run(*test_case.inputs, *outputs, order=order)
            assert test_case.compute_relative_error(outputs[0]) < get_tolerance(kernel.op), (
                token_count,
                order,
            )
    return launches


@pytest.mark.parametrize("op", OPS, ids=get_op_id)
def test_all_kernel_variants_match_numpy(op):
    launches = assert_linear_matches_numpy(LinearKernel(op, A100), TOKEN_COUNTS)
    expected_counts = [1, 2, 2, 2] if op.layer_norm or op.matrix.is_permuted else [1, 1, 1, 2]
    assert [len(launches[token_count]) for token_count in (1, 2, 9, 17)] == expected_counts
    assert len({launches[token_count][-1].kernel for token_count in (1, 8, 9, 64, 65)}) == 5


def make_h100_kernel(op, one_token_config):
    config = replace(derive_default_config(op, Gpu(90, 132)), one_token=one_token_config)
    assert config.is_valid_for(op)
    return LinearKernel(op, H100, one_token=True, config=config)


@pytest.fixture(scope="module")
def one_token_programs():
    """Returns each kernel of ``ONE_TOKEN_CASES``, and one program with all of them."""
    kernels = {name: make_h100_kernel(*case) for name, case in ONE_TOKEN_CASES.items()}
    functions = {name: kernel.build_function() for name, kernel in kernels.items()}
    return kernels, EmulatedProgram(functions, gpu="sm_90")


@pytest.mark.parametrize("name", ONE_TOKEN_CASES)
@pytest.mark.parametrize("outlier", [None, "weighted", "unweighted"])
def test_one_token_kernel_matches_numpy(one_token_programs, name, outlier):
    kernels, program = one_token_programs
    kernel = kernels[name]
    test_case = make_random_test_case(kernel.op, 1, outlier=outlier)
    inputs = dict(zip(kernel.op.get_input_signature([1]), test_case.inputs, strict=True))
    late_arrays = [inputs[key] for key in ("x", "residual") if key in inputs]
    # Where the neighbours' error is not hidden, a gated output has that of both its factors.
    tolerance = get_tolerance(kernel.op) * (
        kernel.op.projection_count if outlier == "unweighted" else 1
    )
    for order in THREAD_ORDERS:
        (output,) = make_poisoned_outputs(kernel, 1)
        program.run(*test_case.inputs, output, order=order, function=name, late_arrays=late_arrays)
        assert test_case.compute_relative_error(output) < tolerance


@pytest.mark.parametrize(("value", "is_expected"), [(np.nan, np.isnan), (0, np.logical_not)])
def test_gemv_keeps_nan_and_zero_inputs(one_token_programs, value, is_expected):
    kernels, program = one_token_programs
    x, *weights = make_random_test_case(kernels["wide_groups"].op, 1).inputs
    x[:] = 0
    x[0, 301] = value
    output = np.ones((1, kernels["wide_groups"].op.out_features), np.float16)
    program.run(x, *weights, output, function="wide_groups")
    assert is_expected(output).all()


def test_batch_kernel_normalizes_inputs_whose_product_with_the_norm_weight_overflows():
    op = LinearOp(MatrixFormat(32, 384, 4, 128), norm_eps=1e-5)
    kernel, test_case = LinearKernel(op, H100), make_random_test_case(op, 3)
    x, *matrix, norm_weight = test_case.inputs
    # Powers of two scale the expected output exactly, apart from the epsilon.
    x, norm_weight = x * np.float16(128), norm_weight * np.float16(64)
    assert np.isfinite(x).all()
    assert np.abs(x.astype(float) * norm_weight).max() > 65504
    outputs = make_poisoned_outputs(kernel, 3)
    program = EmulatedProgram(build_main_function(kernel), gpu="sm_90")
    (launch,) = program.run(x, *matrix, norm_weight, *outputs, late_arrays=[x])
    assert launch.is_dependent
    assert test_case.compute_relative_error(outputs[0] / 64) < get_tolerance(op)


def test_one_token_kernel_needs_no_workspace():
    kernel = LinearKernel(OPS[0], A100, one_token=True)
    assert list(kernel.get_output_signature([1])) == ["output"]
    assert_linear_matches_numpy(kernel, [1])


@pytest.mark.parametrize(
    "op", [OPS[2], OPS[5], OPS[6], OPS[7], OPS[10], OPS[11], *OPS[13:]], ids=get_op_id
)
def test_portable_kernel_matches_numpy(op):
    turing = Target({"kind": "cuda", "arch": "sm_75"})
    assert_linear_matches_numpy(LinearKernel(op, turing), [1, 3])
