"""The kernels of recurrent layers, on the CPU and on the emulated GPU."""

import functools

import ml_dtypes
import numpy as np
import pytest

from tests.emulation import THREAD_ORDERS, EmulatedProgram
from tvm_schedules.portable.causal_conv import GatedConvolution
from tvm_schedules.portable.gated_delta import GatedDeltaRule
from tvm_schedules.testing.cases import A100
from tvm_schedules.versions import Target, tirx, tvm_core

# The tokens that each call appends to three sequences. Some chunks are shorter than the history.
CALL_LENGTHS = ((1, 19, 2), (1, 1, 1), (9, 2, 1))
TOKEN_COUNTS = np.sum(CALL_LENGTHS, axis=0)
DTYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3}


def build_runners(op, device):
    """Returns functions that run the kernel of ``op`` on NumPy arrays, in place."""
    if device == "gpu":
        program = EmulatedProgram(op.build_function(A100))
        return [functools.partial(program.run, order=order) for order in THREAD_ORDERS]
    host = Target.from_device("cpu")
    kernel = tirx.build(op.build_function(host).with_attr("global_symbol", "main"), host)

    def run(*arrays):
        tensors = list(map(tvm_core.runtime.tensor, arrays))
        kernel(*tensors)
        for array, tensor in zip(arrays[-2:], tensors[-2:], strict=True):
            array[...] = tensor.numpy().view(array.dtype)

    return [run]


def run_calls(run, op, sequences, weights, output_size):
    """Returns each sequence's outputs. A sequence is a list of inputs [tokens, features]."""
    state = np.zeros((len(sequences), op.state_size), np.float32)
    outputs, ends = [], np.cumsum(CALL_LENGTHS, axis=0)
    for lengths, call_ends in zip(CALL_LENGTHS, ends, strict=True):
        chunks = [
            [values[end - length : end] for values in inputs]
            for inputs, length, end in zip(sequences, lengths, call_ends, strict=True)
        ]
        token_dims = (len(lengths), 1) if max(lengths) == 1 else (1, sum(lengths))
        inputs = [np.concatenate(c).reshape(*token_dims, -1) for c in zip(*chunks, strict=True)]
        last_indices = np.cumsum(lengths, dtype=np.int32) - 1
        output = np.full((*token_dims, output_size), np.nan, DTYPES[op.dtype])
        new_state = np.full_like(state, np.nan)
        run(*inputs, *weights, last_indices, state, output, new_state)
        outputs.append(np.split(output.reshape(-1, output_size), last_indices[:-1] + 1))
        state = new_state
    assert np.isfinite(state).all()
    return [np.concatenate(chunks).astype(np.float64) for chunks in zip(*outputs, strict=True)]


def convolve(x, weight):
    columns = zip(x.T, weight[:, 0], strict=True)
    return np.stack([np.convolve(column, taps[::-1])[: len(x)] for column, taps in columns], axis=1)


def silu(x):
    return x / (1 + np.exp(-x))


def compute_gated_delta_reference(op, *arrays):
    projection, gate_logits, conv_weight, norm_weight, a_log, dt_bias = (
        array.astype(np.float64) for array in arrays
    )
    qkv, z = np.split(projection, [op.channel_count], axis=1)
    key_size, token_count = op.key_heads * op.key_dim, len(projection)
    *query_key, values = np.split(silu(convolve(qkv, conv_weight)), [key_size, 2 * key_size], 1)
    heads = (x.reshape(token_count, op.key_heads, -1) for x in query_key)
    queries, keys = (
        (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)).repeat(
            op.value_heads // op.key_heads, axis=1
        )
        for x in heads
    )
    b, a = np.split(gate_logits, 2, axis=1)
    betas, decays = 1 / (1 + np.exp(-b)), np.exp(-np.exp(a_log) * np.logaddexp(0, a + dt_bias))
    matrices, outputs = np.zeros((op.value_heads, op.key_dim, op.value_dim)), []
    for query, key, value, beta, decay in zip(queries, keys, values, betas, decays, strict=True):
        matrices *= decay[:, None, None]
        error = value.reshape(op.value_heads, -1) - np.einsum("hk,hkv->hv", key, matrices)
        matrices += np.einsum("h,hk,hv->hkv", beta, key, error)
        outputs.append(np.einsum("hk,hkv->hv", query, matrices) / np.sqrt(op.key_dim))
    output = np.stack(outputs)
    output = output / np.sqrt((output * output).mean(-1, keepdims=True) + op.eps) * norm_weight
    return output.reshape(token_count, -1) * silu(z)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("channel_count", "kernel_size", "dtype"), [(96, 7, "float16"), (24, 2, "bfloat16")]
)
def test_gated_convolution_matches_numpy_over_several_calls(
    device, channel_count, kernel_size, dtype
):
    op, rng = GatedConvolution(channel_count, kernel_size, dtype), np.random.default_rng(0)
    weight = rng.normal(size=(channel_count, 1, kernel_size)).astype(DTYPES[dtype])
    sequences = [
        [rng.normal(size=(count, 3 * channel_count)).astype(DTYPES[dtype])]
        for count in TOKEN_COUNTS
    ]
    for run in build_runners(op, device):
        outputs = run_calls(run, op, sequences, [weight], channel_count)
        for (projection,), output in zip(sequences, outputs, strict=True):
            b, c, x = np.split(projection.astype(np.float64), 3, axis=1)
            expected = c * convolve(b * x, weight.astype(np.float64))
            np.testing.assert_allclose(output, expected, rtol=TOLERANCES[dtype], atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize(
    "op",
    [
        GatedDeltaRule(1, 2, 128, 128, 4, 1e-6, "float16"),
        GatedDeltaRule(2, 6, 24, 40, 3, 1e-3, "bfloat16"),
    ],
    ids=["qwen3.5-heads", "unequal-heads"],
)
def test_gated_delta_rule_matches_numpy_over_several_calls(device, op):
    rng, dtype = np.random.default_rng(0), DTYPES[op.dtype]
    weights = [
        rng.normal(size=(op.channel_count, 1, op.kernel_size)).astype(dtype),
        rng.normal(size=op.value_dim).astype(dtype),
        *rng.normal(-1, 1, (2, op.value_heads)).astype(np.float32),
    ]
    sequences = [
        [
            rng.normal(size=(count, op.channel_count + op.value_size)).astype(dtype),
            rng.normal(size=(count, 2 * op.value_heads)).astype(np.float32),
        ]
        for count in TOKEN_COUNTS
    ]
    # Gates that overflow a naive exponential, and a first token whose q, k and v are all zero.
    sequences[1][1][5], sequences[1][1][7], sequences[2][0][0] = 200, -200, 0
    for run in build_runners(op, device):
        outputs = run_calls(run, op, sequences, weights, op.value_size)
        for inputs, output in zip(sequences, outputs, strict=True):
            expected = compute_gated_delta_reference(op, *inputs, *weights)
            np.testing.assert_allclose(output, expected, rtol=TOLERANCES[op.dtype], atol=2e-4)
