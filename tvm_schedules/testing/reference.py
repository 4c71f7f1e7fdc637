"""Random inputs for the linear kernels, and their expected outputs in NumPy float64.

The expected outputs use the unpacked weights, so they share no code with the layout or the kernels.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tvm_schedules.layout import (
    K_BLOCK_SIZE,
    MatrixFormat,
    pack_floats,
    pack_quantized,
    to_numpy_dtype,
)
from tvm_schedules.ops.linear import Activation, LinearOp

_ACTIVATION_FUNCTIONS: dict[Activation, Callable[[np.ndarray], np.ndarray]] = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2))),
    "relu": lambda x: np.maximum(x, 0),
    "relu_squared": lambda x: np.maximum(x, 0) ** 2,
}


@dataclass(frozen=True)
class LinearTestCase:
    """The inputs of a linear kernel, in call order, and its output [tokens, out_features]."""

    inputs: list[np.ndarray]
    expected: np.ndarray

    def compute_relative_error(self, output: np.ndarray) -> float:
        """Returns ``max|output - expected| / max|expected|``; infinity if ``output`` has a NaN."""
        max_error = np.abs(output.astype(np.float64) - self.expected).max()
        return float(np.nan_to_num(max_error / np.abs(self.expected).max(), nan=np.inf))


def get_tolerance(op: LinearOp) -> float:
    """Returns the largest acceptable relative error: a few roundings in the activations' dtype."""
    return 2e-2 if op.dtype == "bfloat16" else 2e-3


def make_poisoned_array(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Returns an array with all bits set: NaN in every float dtype, to detect missing stores."""
    array = np.empty(shape, to_numpy_dtype(dtype))
    array.view(np.uint8).fill(0xFF)
    return array


def make_random_matrix(
    matrix: MatrixFormat, dtype: str, rng: np.random.Generator, zero_columns: Sequence[int] = ()
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Returns random packed arrays, and their weights as float64 [rows, columns].

    The weights are scaled so that inputs of magnitude 1 give outputs of about magnitude 1. Those
    of a quantized matrix are zero in ``zero_columns``. Both refer to the stored order of columns.
    """
    shape, magnitude = (matrix.rows, matrix.columns), matrix.columns**-0.5
    if not matrix.is_quantized:
        weight = (rng.standard_normal(shape) * magnitude).astype(to_numpy_dtype(dtype))
        return pack_floats(weight), weight.astype(np.float64)
    level_count = 2**matrix.bits
    qweight = rng.integers(level_count, size=shape, dtype=np.uint8)
    zeros = rng.integers(level_count, size=(matrix.rows, matrix.group_count), dtype=np.uint8)
    for column in zero_columns:
        qweight[:, column] = zeros[:, column // matrix.group_size]
    scales = (rng.uniform(1, 4, zeros.shape) * magnitude / level_count).astype(np.float16)
    centered = qweight.reshape(*zeros.shape, -1).astype(np.float64) - zeros[..., None]
    weight = (centered * scales[..., None]).reshape(shape)
    packed = pack_quantized(qweight, scales, zeros, matrix.bits)
    if matrix.is_permuted:
        permutations = [rng.permutation(matrix.columns) for _ in range(matrix.permutation_count)]
        packed["permutation"] = np.array(permutations, np.int32)
    return packed, weight


def make_random_test_case(
    op: LinearOp,
    token_count: int,
    seed: int = 0,
    outlier: Literal["weighted", "unweighted"] | None = None,
) -> LinearTestCase:
    """Returns random inputs of ``token_count`` rows for ``op``, and the expected output.

    ``op`` must have neither experts nor a softcap. With ``outlier``, the inputs are normally
    distributed, and one column is 1,000 times larger. If it is "unweighted", its weights are zero,
    so that it cannot hide the error of its neighbours. A LayerNorm's output is not exact in int8,
    so on a CPU, only an op with ``feeds_router`` then meets the tolerance.
    """
    rng = np.random.default_rng(seed)
    outlier_columns = [op.matrix.columns - 3]
    packed, weight = make_random_matrix(
        op.matrix, op.dtype, rng, outlier_columns if outlier == "unweighted" else ()
    )
    inputs = {
        name: packed[name]
        if name in packed
        else rng.normal(size=shape).astype(to_numpy_dtype(dtype))
        for name, (shape, dtype) in op.get_input_signature([token_count]).items()
    }
    x = _make_int8_exact_activations(token_count, op.matrix, rng)
    if outlier:
        x = rng.normal(size=x.shape) / 4
        x[:, outlier_columns] = 1000 / 4
    if op.matrix.is_permuted:
        x = x[:, np.argsort(packed["permutation"][0])]
    if op.norm_eps is not None:
        norm_weight = rng.choice([-2, -1, -0.5, 0.5, 1, 2], op.matrix.columns)
        inputs["norm_weight"] = norm_weight.astype(to_numpy_dtype(op.dtype))
        # An RMS far from 1, and different for each token, detects a missing norm.
        x = x / norm_weight * 2.0 ** rng.integers(2, 6, (token_count, 1))
    if op.layer_norm:
        x = x + x.std(-1, keepdims=True) * rng.choice([-2, -1, 1, 2], (token_count, 1))
    inputs["x"] = x.astype(to_numpy_dtype(op.dtype))
    return LinearTestCase(list(inputs.values()), _compute_expected_output(op, inputs, weight))


def _make_int8_exact_activations(
    token_count: int, matrix: MatrixFormat, rng: np.random.Generator
) -> np.ndarray:
    """Returns values that the CPU kernels quantize exactly, so rounding cannot hide a bug."""
    k_blocks = rng.integers(-127, 128, (token_count, matrix.k_block_count, K_BLOCK_SIZE))
    k_blocks[..., 0] = 127
    scales = 2.0 ** rng.integers(-8, -4, (token_count, matrix.k_block_count, 1))
    return (rng.permuted(k_blocks, axis=-1) * scales).reshape(token_count, matrix.columns)


def _compute_expected_output(
    op: LinearOp, inputs: dict[str, np.ndarray], weight: np.ndarray
) -> np.ndarray:
    inputs = {name: array.astype(np.float64) for name, array in inputs.items()}
    x = inputs["x"]
    if op.layer_norm:
        x = x - x.mean(-1, keepdims=True)
    if op.norm_eps is not None:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + op.norm_eps) * inputs["norm_weight"]
        x = x + inputs.get("norm_bias", 0)
    if op.matrix.is_permuted:
        x = x[:, inputs["permutation"][0].astype(int)]
    y = x @ weight.T + inputs.get("bias", 0)
    if op.gate:
        gate, up = np.split(y, 2, axis=-1)
        y = _ACTIVATION_FUNCTIONS[op.gate](gate) * up
    elif op.activation:
        y = _ACTIVATION_FUNCTIONS[op.activation](y)
    return y + inputs.get("residual", 0)
