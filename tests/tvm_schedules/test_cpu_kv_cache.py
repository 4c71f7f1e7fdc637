"""The CPU attention kernels inside TVM's paged KV cache, against NumPy."""

import numpy as np
import pytest
import tvm_ffi
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache

from tvm_schedules.cpu.kv_cache import replace_kv_cache_kernels
from tvm_schedules.ops.attention import AttentionShape
from tvm_schedules.relax.layers import create_paged_kv_cache
from tvm_schedules.versions import tirx, tvm_core

SHAPE = AttentionShape(14, 2, 64, "float16", rope_theta=500.0)
HEAD_COUNT = SHAPE.query_heads + 2 * SHAPE.kv_heads


class AttentionLayer(nn.Module):
    def create_cache(self, sliding: tirx.Var):
        context_length, chunk_size, batch_size = (tirx.const(x, "int64") for x in (2048, 1024, 4))
        return create_paged_kv_cache(SHAPE, 1, context_length, chunk_size, batch_size, sliding)

    def attend(self, qkv: nn.Tensor, cache: PagedKVCache):
        return cache.attention_with_fused_qkv(0, qkv, SHAPE.query_heads, SHAPE.head_dim**-0.5)


@pytest.fixture(scope="module")
def vm():
    target, no_effects = tvm_core.target.Target.from_device("cpu"), {"$": {"effect_mode": "none"}}
    qkv = nn.spec.Tensor([1, "tokens", HEAD_COUNT, SHAPE.head_dim], SHAPE.dtype)
    spec = {
        "create_cache": {"sliding": int} | no_effects,
        "attend": {"qkv": qkv, "cache": nn.spec.Object(object_type=PagedKVCache)} | no_effects,
    }
    with target:
        module, _ = AttentionLayer().export_tvm(spec)
    executable = relax.build(replace_kv_cache_kernels(module, SHAPE), target)
    return relax.VirtualMachine(executable, tvm_core.cpu())


def get_builtin(name):
    return tvm_ffi.get_global_func(f"vm.builtin.{name}")


def compute_expected_attention(history, query_count):
    half_dim = SHAPE.head_dim // 2
    frequencies = SHAPE.rope_theta ** (-np.arange(half_dim) / half_dim)
    angles = np.arange(len(history))[:, None, None] * frequencies

    def apply_rope(x):
        rotated = (x[..., :half_dim] + 1j * x[..., half_dim:]) * np.exp(1j * angles)
        return np.concatenate([rotated.real, rotated.imag], -1)

    split_indices = [SHAPE.query_heads, HEAD_COUNT - SHAPE.kv_heads]
    q, k, v = np.split(history.astype(np.float64), split_indices, 1)
    q = apply_rope(q)[-query_count:]
    k, v = apply_rope(k).repeat(SHAPE.gqa_group_size, 1), v.repeat(SHAPE.gqa_group_size, 1)
    scores = q.transpose(1, 0, 2) @ k.transpose(1, 2, 0) / SHAPE.head_dim**0.5
    scores[:, ~np.tri(query_count, len(k), len(k) - query_count, dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v.transpose(1, 0, 2)).transpose(1, 0, 2)


def assert_steps_match_numpy(vm, cache, steps, evict=lambda history: history):
    """Each step maps sequence ids to token counts. ``evict`` models the sliding window."""
    rng = np.random.default_rng(0)
    histories = {}
    for step in steps:
        inputs = [
            rng.normal(0, 1.5, (n, HEAD_COUNT, SHAPE.head_dim)).astype("f2") for n in step.values()
        ]
        sequence_ids, token_counts = tvm_ffi.Shape(list(step)), tvm_ffi.Shape(step.values())
        get_builtin("kv_state_begin_forward")(cache, sequence_ids, token_counts)
        batch = tvm_core.runtime.tensor(np.concatenate(inputs)[None])
        output = vm["attend"](batch, cache).numpy()[0]
        get_builtin("kv_state_end_forward")(cache)
        expected = []
        for sequence, qkv in zip(step, inputs, strict=True):
            history = np.concatenate([histories.get(sequence, qkv[:0]), qkv])
            expected.append(compute_expected_attention(history, len(qkv)))
            histories[sequence] = evict(history)
        assert np.abs(output - np.concatenate(expected)).max() < 0.01, step


def test_kv_cache_matches_numpy_for_batched_prefill_and_decode(vm):
    cache = vm["create_cache"](tvm_ffi.Shape([0]))
    for sequence in range(3):
        get_builtin("kv_state_add_sequence")(cache, sequence)
    steps = [{0: 1}, {0: 15, 1: 255}, {0: 1, 1: 1}, {1: 1}, {2: 17, 0: 3, 1: 300}, {1: 1, 2: 1}]
    assert_steps_match_numpy(vm, cache, steps)


def test_kv_cache_matches_numpy_with_sliding_window_and_sink(vm):
    window_size, sink_size = 40, 4
    cache = vm["create_cache"](tvm_ffi.Shape([1]))
    get_builtin("kv_state_add_sequence")(cache, 0)
    get_builtin("attention_kv_cache_enable_sliding_window_for_seq")(
        cache, 0, window_size, sink_size
    )

    def evict(history):
        if len(history) <= window_size:
            return history
        return np.concatenate([history[:sink_size], history[sink_size - window_size :]])

    assert_steps_match_numpy(
        vm, cache, [{0: 30}, {0: 1}, {0: 25}, {0: 1}, {0: 1}, {0: 33}, {0: 1}], evict
    )
