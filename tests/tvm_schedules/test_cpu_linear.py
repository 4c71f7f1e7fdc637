"""The CPU linear kernel on x86, or on the host's instruction set."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.layout import INTEGER_BITS, MatrixFormat, pack_floats, pack_quantized
from tvm_schedules.ops.linear import LinearOp
from tvm_schedules.testing.cases import OPS, build_main_function, get_op_id, make_poisoned_outputs
from tvm_schedules.testing.reference import get_tolerance, make_random_matrix, make_random_test_case
from tvm_schedules.versions import Target, codegen, tirx, tvm_core

HOST = Target.from_device("cpu")


@cache
def compile_kernel(kernel):
    return tirx.build(build_main_function(kernel), kernel.target)


def run_kernel(kernel, *inputs):
    (output,) = map(tvm_core.runtime.tensor, make_poisoned_outputs(kernel, len(inputs[0])))
    compile_kernel(kernel)["main"](*map(tvm_core.runtime.tensor, inputs), output)
    return output.numpy()


def assert_matches_numpy(kernel, token_counts):
    for token_count in token_counts:
        case = make_random_test_case(kernel.op, token_count)
        assert case.compute_relative_error(run_kernel(kernel, *case.inputs)) < get_tolerance(
            kernel.op
        ), token_count


def get_cpu_features(target):
    return set(codegen.llvm_get_cpu_features(target))


@pytest.mark.parametrize("op", OPS, ids=get_op_id)
def test_linear_matches_numpy(op):
    assert_matches_numpy(LinearKernel(op, HOST), [1, 2, 7, 8, 9, 64, 65, 137])
    assert_matches_numpy(LinearKernel(op, HOST, one_token=True), [1])


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("cascadelake", "vpdpbusd"),
        ("alderlake", "vpdpbusd"),
        ("haswell", "vpmaddubsw"),
        ("x86-64", "pmaddwd"),
    ],
)
@pytest.mark.parametrize("bits", [6, 8])
def test_linear_uses_dot_product_of_x86_instruction_set(cpu, instruction, bits):
    target = Target({"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": cpu})
    kernel = LinearKernel(replace(OPS[4], matrix=replace(OPS[4].matrix, bits=bits)), target)
    assert instruction in compile_kernel(kernel).inspect_source("asm")
    if not get_cpu_features(target) & {"avx2", "avxvnni", "avx512vnni"} <= get_cpu_features(HOST):
        pytest.skip(f"this CPU cannot run code for {cpu}")
    assert_matches_numpy(kernel, [1, 5])


@pytest.mark.parametrize("bits", INTEGER_BITS)
def test_dot_product_does_not_saturate_at_maximum_values(bits):
    op = LinearOp(MatrixFormat(16, 128, bits, 128), output_dtype="float32")
    max_value = 2**bits - 1
    qweight = np.full((16, 128), max_value, np.uint8)
    scales, zeros = np.ones((16, 1), np.float16), np.zeros((16, 1), np.uint8)
    # As a signed 8-bit weight, 0 has the largest magnitude.
    qweight[8:], zeros[8:] = 0, max_value
    expected = np.repeat([1, -1], 8) * max_value * 128
    packed = pack_quantized(qweight, scales, zeros, bits)
    has_avx2 = "avx2" in get_cpu_features(HOST)
    target = Target({"kind": "llvm", "mcpu": "haswell"}) if has_avx2 else HOST
    kernel = LinearKernel(op, target, one_token=True)
    for sign in (1, -1):
        output = run_kernel(kernel, np.full((1, 128), sign, np.float16), *packed.values())
        np.testing.assert_allclose(output[0], sign * expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("activation", "compute_expected"),
    [
        ("gelu", torch.nn.functional.gelu),
        ("relu", torch.relu),
        ("relu_squared", lambda x: torch.relu(x) ** 2),
    ],
)
def test_activation_matches_pytorch_on_every_float16(activation, compute_expected):
    matrix = MatrixFormat.make_float_format(17, 32)
    op = LinearOp(matrix, output_dtype="float32", activation=activation)
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = np.zeros((2**16, 32), np.float16)
    x[:, 0] = np.where(np.isinf(values), np.nan, values)
    packed = pack_floats(np.ones((17, 32), np.float16))
    actual = run_kernel(LinearKernel(op, HOST), x, *packed.values())
    expected = compute_expected(torch.from_numpy(x[:, :1]).double()).expand(-1, 17)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.fixture(scope="module")
def outlier_case():
    """Ten tokens with one outlier each, and one token of zeros."""
    op = LinearOp(MatrixFormat(64, 1024, 3, 64), output_dtype="float32")
    rng = np.random.default_rng(0)
    packed, weight = make_random_matrix(op.matrix, op.dtype, rng)
    x = rng.normal(size=(11, 1024))
    x[np.arange(10), rng.integers(1024, size=10)] = 500
    x[10] = 0
    return LinearKernel(op, HOST), x.astype(np.float16), list(packed.values()), weight


def test_linear_corrects_rounding_of_k_blocks_with_outliers(outlier_case):
    kernel, x, packed, weight = outlier_case
    # Without the correction, the other 31 columns have a scale of 4 and the error is about 0.5.
    assert np.abs(run_kernel(kernel, x, *packed) - x.astype(np.float64) @ weight.T).max() < 0.03


def test_linear_corrects_rounding_of_all_k_blocks_before_router():
    op = LinearOp(MatrixFormat(64, 256, 3, 64), output_dtype="float32", feeds_router=True)
    rng = np.random.default_rng(0)
    packed, weight = make_random_matrix(op.matrix, op.dtype, rng)
    x = rng.normal(size=(5, 256)).astype(np.float16)
    output = run_kernel(LinearKernel(op, HOST), x, *packed.values())
    # Without the correction, the error is about 0.02.
    assert np.abs(output - x.astype(np.float64) @ weight.T).max() < 2e-4


def test_linear_output_is_bitwise_independent_of_batch(outlier_case):
    kernel, x, packed, _ = outlier_case
    unbatched = np.concatenate([run_kernel(kernel, row[None], *packed) for row in x])
    np.testing.assert_array_equal(run_kernel(kernel, x, *packed), unbatched)
