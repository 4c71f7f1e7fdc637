"""The export, prepare and fused attention kernels of a decode step, against NumPy."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from tests.emulation import THREAD_ORDERS, EmulatedProgram
from tests.emulation.errors import EmulationError
from tests.tvm_schedules.sass import compile_and_disassemble, generate_source, make_cuda_target
from tests.tvm_schedules.test_cuda_attention import make_random_cache, to_int32
from tvm_schedules.cuda.attention import build_decode_commands
from tvm_schedules.cuda.decode_step import (
    DecodeStep,
    build_prepare_kernel,
    launch_export,
)
from tvm_schedules.cuda.dependent_launch import DependentLaunch
from tvm_schedules.cuda.fused_attention import get_shared_bytes, launch_fused_attention
from tvm_schedules.cuda.gpu import Gpu
from tvm_schedules.layout import to_numpy_dtype
from tvm_schedules.ops.attention import PAGE_TOKENS, AttentionShape, QueryScale
from tvm_schedules.testing.reference import make_poisoned_array
from tvm_schedules.tir import paged_kv_args
from tvm_schedules.tir.builder import (
    Array,
    build_prim_func,
    declare_parameter,
    declare_scalar_parameter,
    emit_kernel_body,
    make_size_variable,
)
from tvm_schedules.versions import tirx

MAX_BATCH_SIZE, LAYER_COUNT, INPUT_SIZE = 8, 2, 600
DEPENDENT_LAUNCH = DependentLaunch(is_enabled=True)


def make_step(query_heads, kv_heads, head_dim, dtype, softcap=None, **overrides):
    shape = AttentionShape(query_heads, kv_heads, head_dim, dtype, 1e4, score_softcap=softcap)
    step = DecodeStep(
        shape, LAYER_COUNT, head_dim**-0.5, head_dim // 2, 1.0, None, (INPUT_SIZE,), dtype, 2048, 4
    )
    return replace(step, **overrides)


STEPS = {
    "norms_128": make_step(7, 1, 128, "bfloat16", norm_eps=1e-2, sm_count=3),
    "partial_rope_96": make_step(
        2, 2, 96, "float16", pair_count=18, rope_magnitude=1.2, query_scale=QueryScale(0.1, 16)
    ),
    "softcap_256": make_step(8, 1, 256, "float16", softcap=3.0, norm_eps=1e-6),
    "two_groups_per_kv_head_16": make_step(
        20, 2, 16, "float16", sm_count=48, shares_frequencies=True
    ),
}


def emit_export(step):
    state = declare_parameter("state", (make_size_variable("rows"), step.record_words), "int32")
    inputs = declare_parameter("input", (state.shape[0], INPUT_SIZE), step.input_dtype)
    table = paged_kv_args.PageTableArguments(step.shape, is_sliding=False)
    positions = paged_kv_args.declare_indices("positions")
    depth = declare_scalar_parameter("depth", "int32")
    with emit_kernel_body():
        views = paged_kv_args.PageTable(table), Array.view(positions)
        launch_export(step, *views, state, inputs, depth < 1, DependentLaunch(False))


def emit_attention(step):
    shape = step.shape
    buffers = (
        paged_kv_args.declare_heads("qkv", shape, shape.query_heads + 2 * shape.kv_heads),
        paged_kv_args.declare_pages(shape),
        declare_parameter("state", (MAX_BATCH_SIZE, step.record_words), "int32"),
        paged_kv_args.declare_heads("output", shape, shape.query_heads),
    )
    layer, window = (declare_scalar_parameter(name, "int32") for name in ("layer", "window"))

    def get_first_key(position):
        return tirx.max(position - window + 1, 0)

    with emit_kernel_body():
        launch_fused_attention(step, layer, get_first_key, buffers, DEPENDENT_LAUNCH)


@pytest.fixture(scope="module")
def program():
    functions = {}
    for name, step in STEPS.items():
        functions[f"export_{name}"] = build_prim_func(partial(emit_export, step))
        functions[f"prepare_{name}"] = build_prepare_kernel(step, MAX_BATCH_SIZE, True)
        functions[f"attend_{name}"] = DEPENDENT_LAUNCH.annotate_function(
            build_prim_func(partial(emit_attention, step))
        )
    return EmulatedProgram(functions, gpu="sm_90")


class DecodeCase:
    """A step for sequences of ``lengths``, which include the new token, over a forked cache."""

    def __init__(self, program, name, lengths, order="forward"):
        self.step = step = STEPS[name]
        self.run = lambda kernel, *arguments, **options: program.run(
            *arguments, **options, order=order, function=f"{kernel}_{name}"
        )
        shape, rng = step.shape, np.random.default_rng(2)

        def sample(*size):
            return rng.normal(size=size).astype(to_numpy_dtype(shape.dtype))

        self.sequences, (self.pages, *self.table) = make_random_cache(shape, lengths)
        self.positions = to_int32(lengths) - 1
        indptr, page_ids, _ = self.table
        self.new_slots = page_ids[indptr[1:] - 1], ..., self.positions % PAGE_TOKENS, slice(None)
        self.pages[self.new_slots] = np.nan
        self.qkv = sample(len(lengths), shape.query_heads + 2 * shape.kv_heads, shape.head_dim)
        self.inputs = sample(len(lengths), INPUT_SIZE)
        self.frequencies = rng.random((LAYER_COUNT, step.pair_count), np.float32) / 16
        if step.shares_frequencies:
            self.frequencies[:] = self.frequencies[0]
        self.norm_weights = [sample(shape.head_dim) for _ in range(2 * LAYER_COUNT)]
        self.state = np.full((MAX_BATCH_SIZE, step.record_words), -7, np.int32)

    def export(self, depths=(0, 1)):
        """Puts half of each sequence's pages, rounded up, into depth 0."""
        indptr, page_ids, last_page_lengths = self.table
        page_lists = np.split(page_ids, indptr[1:-1])
        shared_counts = to_int32([(len(ids) + 1) // 2 for ids in page_lists])
        is_forked = shared_counts < np.diff(indptr)
        state = self.state[: len(page_lists)]
        for depth in depths:
            parts = [np.split(*pair)[depth] for pair in zip(page_lists, shared_counts[:, None])]  # noqa: B905
            lengths = np.where(is_forked, PAGE_TOKENS, last_page_lengths)
            table = (
                to_int32(np.cumsum([0, *map(len, parts)])),
                np.concatenate(parts),
                to_int32(last_page_lengths * is_forked if depth else lengths),
                to_int32(depth * is_forked * shared_counts * PAGE_TOKENS),
            )
            self.run("export", state, self.inputs, self.pages, *table, self.positions, depth)

    def prepare(self):
        inputs = np.zeros_like(self.inputs)
        norm_weights = self.norm_weights if self.step.norm_eps else []
        frequencies = self.frequencies[0] if self.step.shares_frequencies else self.frequencies
        self.run("prepare", self.state, frequencies, *norm_weights, inputs)
        return inputs

    def attend(self, layer, window):
        shape = self.step.shape
        output = make_poisoned_array(self.qkv[:, : shape.query_heads].shape, shape.dtype)
        self.run(
            "attend",
            self.qkv,
            self.pages,
            self.state,
            output,
            layer,
            window,
            late_arrays=[self.qkv],
        )
        return output

    def compute_reference(self, sequence, layer, window):
        """Returns the output [query_heads, head_dim] and the new [2, kv_heads, head_dim]."""
        step, shape, pairs = self.step, self.step.shape, self.step.pair_count
        bounds = [shape.query_heads, shape.query_heads + shape.kv_heads]
        q, k, v = np.split(self.qkv[sequence].astype(float), bounds)
        angles = self.positions[sequence] * self.frequencies[layer].astype(float)
        for x, weight in zip((q, k), self.norm_weights[2 * layer :], strict=False):
            if step.norm_eps:
                x *= weight.astype(float) / np.sqrt((x**2).mean(1, keepdims=True) + step.norm_eps)
            rotated = (x[:, :pairs] + 1j * x[:, pairs : 2 * pairs]) * np.exp(1j * angles)
            magnitude = step.rope_magnitude if self.frequencies[layer].any() else 1
            x[:, : 2 * pairs] = np.hstack([rotated.real, rotated.imag]) * magnitude
        if scale := step.query_scale:
            q *= 1 + scale.beta * np.log1p(self.positions[sequence] // scale.period)
        kv = np.concatenate([self.sequences[sequence][:-1].astype(float), [[k, v]]])[-window:]
        keys, values = kv.repeat(shape.gqa_group_size, axis=2).swapaxes(0, 1)
        scores, softcap = np.einsum("hd,thd->ht", q, keys) * step.score_scale, shape.score_softcap
        weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
        return np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), values), kv[-1]


def assert_step_matches_numpy(case, layer, window=10**6):
    old_pages, output = case.pages.copy(), case.attend(layer, window)
    references = [case.compute_reference(index, layer, window) for index in range(len(output))]
    expected_output, expected_kv = map(np.stack, zip(*references, strict=True))
    epsilon = 2**-8 if case.step.shape.dtype == "bfloat16" else 2**-11
    assert np.abs(output.astype(float) - expected_output).max() < 5 * epsilon
    appended = case.pages[case.new_slots].astype(float)
    np.testing.assert_allclose(appended, expected_kv, rtol=epsilon, atol=1e-4)
    old_pages[case.new_slots] = case.pages[case.new_slots]
    assert case.pages.tobytes() == old_pages.tobytes()


@pytest.mark.parametrize("order", THREAD_ORDERS)
@pytest.mark.parametrize("name", STEPS)
def test_fused_attention_matches_numpy_for_a_batch(program, name, order):
    # Around the page size, and around the 8 pages that fill a split.
    case = DecodeCase(program, name, (1, 16, 17, 128, 129, 290), order)
    case.export()
    assert case.prepare().tobytes() == case.inputs.tobytes()
    assert_step_matches_numpy(case, layer=1)


@pytest.mark.parametrize("name", STEPS)
def test_fused_attention_merges_splits_in_consecutive_layers(program, name):
    # The last step has 12 splits, which take two batches of the merge.
    case = DecodeCase(program, name, [1700 if STEPS[name].max_split_count > 8 else 561])
    case.export()
    case.prepare()
    assert_step_matches_numpy(case, layer=1)
    assert_step_matches_numpy(case, layer=1, window=150)


def test_fused_attention_applies_no_rope_magnitude_in_a_layer_without_rope(program):
    case = DecodeCase(program, "partial_rope_96", [40])
    case.frequencies[1] = 0
    case.export()
    case.prepare()
    assert_step_matches_numpy(case, layer=1)


def test_prepare_traps_if_no_depth_ends_with_the_new_token(program):
    case = DecodeCase(program, "two_groups_per_kv_head_16", [5, 40])
    case.export(depths=[0])
    with pytest.raises(EmulationError, match="trap"):
        case.prepare()


def test_prepare_traps_beyond_the_capacity_of_the_page_ids(program):
    step = STEPS["two_groups_per_kv_head_16"]
    case = DecodeCase(program, "two_groups_per_kv_head_16", [step.max_context_length + 1])
    case.export()
    with pytest.raises(EmulationError, match="trap"):
        case.prepare()


REAL_STEPS = {
    "qwen3_8b": make_step(32, 8, 128, "bfloat16", norm_eps=1e-6, sm_count=132),
    "gemma2_9b": make_step(16, 8, 256, "float16", softcap=50.0, sm_count=132),
}


@pytest.mark.parametrize("name", REAL_STEPS)
def test_fused_attention_takes_at_most_half_of_an_sm_90(name):
    step = REAL_STEPS[name]
    source = generate_source(
        {name: build_decode_commands(step, make_cuda_target("sm_90"))}, "sm_90"
    )
    kernels = compile_and_disassemble(source, "sm_90").values()
    # Under a dependent launch, every kernel of the function must wait.
    assert all(kernel.find_lines("ACQBULK") and not kernel.has_spills for kernel in kernels)
    (fused,) = (kernel for kernel in kernels if kernel.find_lines("HMMA"))
    thread_count = 256 if step.shape.head_dim <= 128 else 128
    assert f"__launch_bounds__({thread_count}, 2)" in source
    assert fused.register_count * thread_count <= 2**16 // 2
    reserved_bytes = 1024
    assert get_shared_bytes(step) + reserved_bytes <= Gpu(90, 132).shared_bytes_per_sm // 2

    (wait,) = fused.find_lines("ACQBULK")
    assert min(fused.find_lines("LDGSTS")) < wait < min(fused.find_lines("(STG|ATOMG)"))
    assert all(".128" in fused.lines[index] for index in fused.find_lines("LDGSTS"))
    assert not any("CONSTANT" in line for line in fused.lines)
