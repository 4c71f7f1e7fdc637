"""The CUDA and portable attention kernels on the emulator, against NumPy."""

from dataclasses import replace

import numpy as np
import pytest

from tests.emulation import THREAD_ORDERS, EmulatedProgram
from tvm_schedules.cuda.attention import build_decode_attention
from tvm_schedules.layout import ceil_div, to_numpy_dtype
from tvm_schedules.ops.attention import PAGE_TOKENS, AttentionShape
from tvm_schedules.portable.attention import SLIDING_PREFILL_KERNEL, build_attention_kernels
from tvm_schedules.testing.reference import make_poisoned_array
from tvm_schedules.tir.paged_kv_args import GPU_DECODE_KERNEL

# Around the page size, and around the 16 pages that a block processes in one iteration.
SEQUENCE_LENGTHS = (1, 15, 0, 16, 17, 256, 257, 530)
SLIDING_WINDOW_SHAPE = AttentionShape(2, 1, 136, "float16", 1e4, window=70, score_softcap=3.0)
UNIFORM_WINDOW_SHAPE = AttentionShape(2, 1, 32, "float16", 1e4, window=70, is_window_uniform=True)
CUDA_DECODE_SHAPES = {
    "decode_128": AttentionShape(4, 2, 128, "float16", 1e4),
    "decode_80_bfloat16": AttentionShape(3, 1, 80, "bfloat16", 1e4),
    "decode_256": AttentionShape(2, 2, 256, "float16", 1e4),
    "decode_16": AttentionShape(2, 1, 16, "float16", 1e4),
    "decode_136_sliding_window": SLIDING_WINDOW_SHAPE,
    "decode_32_uniform_window": UNIFORM_WINDOW_SHAPE,
}
PORTABLE_SHAPES = {
    GPU_DECODE_KERNEL: replace(SLIDING_WINDOW_SHAPE, head_dim=32, dtype="bfloat16"),
    "batch_prefill_paged_kv": SLIDING_WINDOW_SHAPE,
    "batch_prefill_ragged_kv": replace(SLIDING_WINDOW_SHAPE, query_heads=1, head_dim=32),
    SLIDING_PREFILL_KERNEL: UNIFORM_WINDOW_SHAPE,
}
SHAPES = CUDA_DECODE_SHAPES | PORTABLE_SHAPES


@pytest.fixture(scope="module")
def program():
    return EmulatedProgram(
        {name: build_decode_attention(shape) for name, shape in CUDA_DECODE_SHAPES.items()}
        | {
            name: build_attention_kernels(shape, is_rolling=True)[name]
            for name, shape in PORTABLE_SHAPES.items()
        }
    )


def to_int32(values):
    return np.array(values, np.int32)


def make_random_cache(shape, lengths):
    """Returns each sequence's [tokens, 2, kv_heads, head_dim], and the page table arguments."""
    rng, dtype = np.random.default_rng(0), to_numpy_dtype(shape.dtype)
    sequences = [
        rng.normal(size=(length, 2, shape.kv_heads, shape.head_dim)).astype(dtype)
        for length in lengths
    ]
    indptr = to_int32(np.cumsum([0, *(ceil_div(length, PAGE_TOKENS) for length in lengths)]))
    page_ids = to_int32(rng.permutation(indptr[-1] + 3)[3:])
    pages = make_poisoned_array(
        (indptr[-1] + 3, 2, shape.kv_heads, PAGE_TOKENS, shape.head_dim), shape.dtype
    )
    for first_page, sequence in zip(indptr[:-1], sequences, strict=True):
        for position, kv in enumerate(sequence):
            pages[page_ids[first_page + position // PAGE_TOKENS], :, :, position % PAGE_TOKENS] = kv
    last_page_lengths = to_int32([length and (length - 1) % PAGE_TOKENS + 1 for length in lengths])
    return sequences, (pages, indptr, page_ids, last_page_lengths)


def apply_rope(heads, positions):
    """Rotates ``heads`` [tokens, heads, head_dim] with the base 1e4."""
    first, second = np.split(heads, 2, axis=-1)
    angles = positions[:, None, None] * 1e4 ** (-np.arange(first.shape[-1]) / first.shape[-1])
    rotated = (first + 1j * second) * np.exp(1j * angles)
    return np.concatenate([rotated.real, rotated.imag], axis=-1)


def assert_attention_matches_numpy(
    program, name, visible_kv, arguments, *flags, is_local=True, query_positions=None
):
    """Runs the kernel ``name`` in both thread orders.

    ``visible_kv`` has the keys and values that each query attends to. ``arguments`` are the
    kernel's arguments between q and the output, and ``flags`` those that follow the LSE. With
    ``query_positions``, the kernel applies RoPE, and ``visible_kv`` has rotated keys.
    """
    shape = SHAPES[name]
    size, scale = (len(visible_kv), shape.query_heads, shape.head_dim), shape.head_dim**-0.5
    q = (3 * np.random.default_rng(1).normal(size=size)).astype(to_numpy_dtype(shape.dtype))
    expected, expected_lse = np.zeros(q.shape), np.zeros(q.shape[:2])
    has_keys = np.array([len(kv) > 0 for kv in visible_kv])
    for token in np.flatnonzero(has_keys):
        keys, values = (
            visible_kv[token].astype(float).repeat(shape.gqa_group_size, axis=2).swapaxes(0, 1)
        )
        query = q[token].astype(float)
        if query_positions is not None:
            query = apply_rope(query[None], query_positions[token : token + 1])[0]
        scores = np.einsum("hd,thd->ht", query, keys) * scale
        softcap = shape.score_softcap
        weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
        expected[token] = np.einsum("ht,thd->hd", weights, values) / weights.sum(1)[:, None]
        expected_lse[token] = np.log2(weights.sum(1))

    scalars = (
        *flags,
        int(query_positions is not None),
        1.0,
        1e4,
        shape.encode_score_scale(scale, is_local),
    )
    max_error = 2e-2 if shape.dtype == "bfloat16" else 2e-3
    for order in THREAD_ORDERS:
        output, lse = (
            make_poisoned_array(q.shape, shape.dtype),
            make_poisoned_array(q.shape[:2], "float32"),
        )
        launches = program.run(q, *arguments, output, lse, *scalars, order=order, function=name)
        assert len(launches) == 1
        assert np.abs(output.astype(float) - expected).max() < max_error
        assert np.abs(lse - expected_lse)[has_keys].max() < 1e-4
        assert (lse[~has_keys] < -1e4).all()


def assert_decode_matches_numpy(program, name, is_local=True):
    shape = SHAPES[name]
    sequences, page_table = make_random_cache(shape, SEQUENCE_LENGTHS)
    visible_kv = [kv[-shape.window :] if shape.window and is_local else kv for kv in sequences]
    # The positions start above zero, as they do after a shared prefix.
    key_positions = to_int32([5] * len(SEQUENCE_LENGTHS))
    arguments = (*page_table, key_positions, key_positions + to_int32(SEQUENCE_LENGTHS) - 1)
    assert_attention_matches_numpy(program, name, visible_kv, arguments, is_local=is_local)


@pytest.mark.parametrize("name", CUDA_DECODE_SHAPES)
def test_cuda_decode_matches_numpy(program, name):
    assert_decode_matches_numpy(program, name)


def test_portable_decode_ignores_window_in_global_layer(program):
    assert_decode_matches_numpy(program, GPU_DECODE_KERNEL, is_local=False)


def test_portable_paged_prefill_slides_window_for_each_token(program):
    name = "batch_prefill_paged_kv"
    sequences, page_table = make_random_cache(SHAPES[name], (100, 9))
    positions = [[100, 101, 168, 169, 170], [9, 70]]
    visible_kv = [
        kv[max(0, position - SHAPES[name].window + 1) :]
        for kv, sequence_positions in zip(sequences, positions, strict=True)
        for position in sequence_positions
    ]
    arguments = (to_int32([0, 5, 7]), *page_table, to_int32([0, 0]), to_int32(np.hstack(positions)))
    assert_attention_matches_numpy(program, name, visible_kv, arguments, 0)


def test_portable_rolling_prefill_applies_rope_and_slides_window_for_each_token(program):
    name, evicted_count, cached_count = SLIDING_PREFILL_KERNEL, 7, 69
    (kv,), (*page_table, lengths) = make_random_cache(SHAPES[name], [evicted_count + cached_count])
    kv = kv[evicted_count:].astype(float)
    kv[:, 0] = apply_rope(kv[:, 0], np.arange(cached_count))
    positions = to_int32([69, 70, 100, 137])
    visible_kv = [kv[position - SHAPES[name].window + 1 :] for position in positions]
    lengths = to_int32([lengths, [evicted_count], [0]])
    arguments = (to_int32([0, 4]), *page_table, lengths, to_int32([0]), positions)
    assert_attention_matches_numpy(
        program, name, visible_kv, arguments, 0, query_positions=positions
    )


@pytest.mark.parametrize(
    ("shape", "chunk_size", "is_replaced"),
    [
        (UNIFORM_WINDOW_SHAPE, 70, False),
        (UNIFORM_WINDOW_SHAPE, 71, True),
        (replace(UNIFORM_WINDOW_SHAPE, is_window_uniform=False), 70, True),
        (replace(UNIFORM_WINDOW_SHAPE, score_softcap=3.0), 70, True),
    ],
)
def test_ragged_prefill_is_replaced_unless_a_chunk_fits_a_uniform_window(
    shape, chunk_size, is_replaced
):
    assert ("batch_prefill_ragged_kv" in build_attention_kernels(shape, chunk_size)) == is_replaced


def test_portable_ragged_prefill_applies_causal_mask_and_window(program):
    name = "batch_prefill_ragged_kv"
    window = SHAPES[name].window
    sequences, _ = make_random_cache(SHAPES[name], (2, 75))
    visible_kv = [kv[:end][-window:] for kv in sequences for end in range(1, len(kv) + 1)]
    k, v = map(np.ascontiguousarray, np.concatenate(sequences).swapaxes(0, 1))
    indptr, positions = to_int32([0, 2, 77]), to_int32([0, 1, *range(40, 115)])
    arguments = (indptr, k, v, indptr, positions, to_int32([0, 40]))
    assert_attention_matches_numpy(program, name, visible_kv, arguments, 1)
