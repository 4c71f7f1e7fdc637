"""The packed weight layout, and the embedding lookup that reads it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import te

from tvm_schedules.layout import (
    INTEGER_BITS,
    LAYOUT_VERSION,
    MatrixFormat,
    pack_floats,
    pack_quantized,
)
from tvm_schedules.portable.embedding import lookup_embedding
from tvm_schedules.versions import create_prim_func, tirx, tvm_core

deterministic = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def make_quantized_matrix(rows, columns, bits, group_size, seed):
    rng = np.random.default_rng(seed)
    groups_shape = (rows, columns // group_size)
    return (
        rng.integers(2**bits, size=(rows, columns), dtype=np.uint8),
        rng.uniform(0.01, 1, groups_shape).astype(np.float16),
        rng.integers(2**bits, size=groups_shape, dtype=np.uint8),
    )


def read_qweight(words, bits, row, column):
    """Reads one quantized weight bit by bit, as the docstring of layout.py specifies."""
    row_words = [int(word) for word in words[row // 16, column // 32, :, row % 16]]
    column_group, byte = column % 32 // 4, (0, 2, 1, 3)[column % 4]
    word, field = divmod(column_group, 8 // bits)
    value = 0
    for bit in range(bits):
        source, position = word, field * bits + bit
        if bits in (3, 6):
            source = word // 4 * 3 + word % 4
            if word % 4 == 3:
                source, position = word // 4 * 3 + position // 2, 6 + position % 2
        value |= (row_words[source] >> 8 * byte + position & 1) << bit
    return value


@deterministic
@given(st.sampled_from(INTEGER_BITS), st.integers(1, 20), st.integers(1, 3), st.integers(0, 99))
def test_pack_quantized_matches_documented_layout(bits, rows, k_block_count, seed):
    matrix = MatrixFormat(rows, 32 * k_block_count, bits, 32)
    qweight, scales, zeros = make_quantized_matrix(rows, matrix.columns, bits, 32, seed)
    packed = pack_quantized(qweight, scales, zeros, bits)
    assert {name: (a.shape, str(a.dtype)) for name, a in packed.items()} == matrix.arrays
    assert packed["words"].nbytes * 8 == matrix.tile_count * 16 * matrix.columns * bits
    for row, column in np.ndindex(qweight.shape):
        assert read_qweight(packed["words"], bits, row, column) == qweight[row, column]


@deterministic
@given(st.sampled_from(INTEGER_BITS), st.sampled_from([32, 64, 128]), st.integers(1, 3), st.data())
def test_pack_quantized_commutes_with_concatenation(bits, group_size, split_quarter, data):
    seed = data.draw(st.integers(0, 99))
    unpacked = make_quantized_matrix(64, 4 * group_size, bits, group_size, seed)
    expected = pack_quantized(*unpacked, bits)
    for axis in (0, 1):
        splits = [np.split(x, [x.shape[axis] * split_quarter // 4], axis) for x in unpacked]
        packed_slices = [pack_quantized(*arrays, bits) for arrays in zip(*splits, strict=True)]
        for name, array in expected.items():
            actual = np.concatenate([packed[name] for packed in packed_slices], axis)
            np.testing.assert_array_equal(actual, array)


def test_layout_version_matches_packed_bytes():
    qweight = (np.arange(32, dtype=np.uint8) * 5 // 3 % 8)[None]
    packed = pack_quantized(qweight, np.ones((1, 1), np.float16), np.zeros((1, 1), np.uint8), 3)
    assert (LAYOUT_VERSION, packed["words"][0, 0, :, 0].tolist()) == (
        1,
        [0x5D41D330, 0xCA2F3825, 0x771C66CA],
    )


def test_layout_rejects_invalid_values_dtypes_and_group_sizes():
    qweight, scales, zeros = make_quantized_matrix(1, 32, 4, 32, 0)
    with pytest.raises(ValueError, match="does not fit 3 bits"):
        pack_quantized(qweight, scales, zeros, 3)
    with pytest.raises(TypeError, match="float32"):
        pack_quantized(qweight, scales.astype(np.float32), zeros, 4)
    with pytest.raises(ValueError, match="divides the 96 columns"):
        MatrixFormat(16, 96, 4, 64)


@pytest.mark.parametrize("bits", [*INTEGER_BITS, 16])
def test_embedding_returns_exact_rows(bits):
    if bits == 16:
        matrix = MatrixFormat.make_float_format(37, 64)
        expected = np.random.default_rng(0).normal(size=(37, 64)).astype(np.float16)
        expected[0, :4] = 0, 6e-8, -3e-5, 65504
        packed = pack_floats(expected)
    else:
        matrix = MatrixFormat(37, 64, bits, 32)
        qweight, scales, zeros = make_quantized_matrix(37, 64, bits, 32, 0)
        centered = qweight.astype(np.float32) - zeros.repeat(32, 1)
        expected = (centered * scales.repeat(32, 1)).astype(np.float16)
        packed = pack_quantized(qweight, scales, zeros, bits)
    token_ids = np.arange(37, dtype=np.int32)[::-1].copy()
    arrays = [token_ids, *packed.values()]
    inputs = [te.placeholder(array.shape, str(array.dtype)) for array in arrays]
    lookup = create_prim_func([*inputs, lookup_embedding(matrix, "float16", *inputs)])
    output = tvm_core.runtime.empty((37, 64), "float16")
    tirx.build(lookup, "llvm")(*map(tvm_core.runtime.tensor, arrays), output)
    np.testing.assert_array_equal(output.numpy(), expected[token_ids])
