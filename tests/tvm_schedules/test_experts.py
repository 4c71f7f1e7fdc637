"""The mixture-of-experts router and the grouped GEMM, against NumPy."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.emulation import THREAD_ORDERS, EmulatedProgram
from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.layout import MatrixFormat
from tvm_schedules.ops.linear import ExpertRouting, LinearOp
from tvm_schedules.portable.moe_router import ExpertGroups, TopKRouter
from tvm_schedules.testing.cases import A100, BF16
from tvm_schedules.testing.reference import (
    get_tolerance,
    make_poisoned_array,
    make_random_matrix,
    make_random_test_case,
)
from tvm_schedules.versions import Target, tirx, tvm_core

EXPERT_COUNT, TOP_K = 5, 2
HOST = Target.from_device("cpu")
TURING = Target({"kind": "cuda", "arch": "sm_75"})
OPS = {
    "gate_up": LinearOp(
        MatrixFormat(64, 160, 3, 32),
        norm_eps=1e-5,
        gate="silu",
        routing=ExpertRouting(EXPERT_COUNT, TOP_K),
    ),
    "down": LinearOp(
        MatrixFormat(48, 128, 2, 64), **BF16, routing=ExpertRouting(EXPERT_COUNT, TOP_K, TOP_K)
    ),
}


def compile_function(function, target):
    """Returns ``run(inputs, output_signature)``, which yields the outputs of each thread order."""
    function = function.with_attr("global_symbol", "main")
    compiled = tirx.build(function, HOST) if target is HOST else EmulatedProgram(function)

    def run(inputs, output_signature):
        for order in [None] if target is HOST else THREAD_ORDERS:
            outputs = [make_poisoned_array(*spec) for spec in output_signature.values()]
            if target is HOST:
                tensors = [tvm_core.runtime.tensor(array) for array in (*inputs, *outputs)]
                compiled(*tensors)
                outputs = [tensor.numpy() for tensor in tensors[len(inputs) :]]
            else:
                compiled.run(*inputs, *outputs, order=order)
            yield outputs

    return run


@cache
def compile_router(router, target):
    return compile_function(router.build_function(target), target)


def run_router(logits, target, renormalize=True):
    router = TopKRouter(EXPERT_COUNT, TOP_K, renormalize, one_token=len(logits) == 1)
    run = compile_router(router, target)
    return run([logits.astype(np.float32)], router.get_output_signature(len(logits)))


def assert_router_matches_numpy(logits, target, renormalize):
    topk_ids = np.argsort(-logits, axis=1, kind="stable")[:, :TOP_K]
    weights = np.exp(logits - logits.max(1, keepdims=True))
    topk_weights = np.take_along_axis(weights, topk_ids, 1)
    expected = topk_weights / (topk_weights if renormalize else weights).sum(1, keepdims=True)
    for routing_weights, metadata, *_ in run_router(logits, target, renormalize):
        assert np.abs(routing_weights - expected).max() < 1e-6
        assignments = [(index, row[0]) for row in metadata for index in row[2 : 2 + row[1]]]
        assert sorted(assignments) == list(enumerate(topk_ids.flatten()))


@pytest.mark.parametrize("renormalize", [False, True])
@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(token_count=st.integers(2, 200), level_count=st.integers(1, 200), seed=st.integers(0, 99))
def test_router_lists_each_assignment_once(renormalize, token_count, level_count, seed):
    # Few distinct logits cause ties. With one, every token selects the same experts.
    logits = np.random.default_rng(seed).integers(level_count, size=(token_count, EXPERT_COUNT))
    assert_router_matches_numpy(logits.astype(float), HOST, renormalize)


@pytest.mark.parametrize("token_count", [1, 70])
def test_router_matches_numpy_on_gpu(token_count):
    logits = np.random.default_rng(0).integers(9, size=(token_count, EXPERT_COUNT)).astype(float)
    assert_router_matches_numpy(logits, A100, renormalize=True)


def route_with_numpy(router, logits, bias):
    """Returns each token's weight for every expert, which is 0 unless the expert is selected."""
    logits = logits[:, : router.expert_count].astype(np.float64)
    scores = 1 / (1 + np.exp(-logits))
    if router.score_function == "softmax":
        scores = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    keys = scores + bias
    if groups := router.groups:
        grouped = keys.reshape(len(keys), groups.count, -1)
        group_scores = np.sort(grouped)[..., -1 - groups.sums_two_best :].sum(-1)
        grouped[(-group_scores).argsort().argsort() >= groups.selected_count] = -np.inf
    weights = scores * ((-keys).argsort().argsort() < router.top_k)
    if router.renormalize:
        weights /= weights.sum(1, keepdims=True)
    return weights * router.weight_scale


ROUTERS = {
    "qwen2_moe": TopKRouter(7, 3, False, False, has_shared_gate=True),
    "deepseek_v2": TopKRouter(12, 4, False, False, "softmax", 16.0, ExpertGroups(4, 2, False)),
    "deepseek_v3": TopKRouter(
        24, 5, True, False, "sigmoid", 2.5, ExpertGroups(6, 2, True), bias_dtype="float16"
    ),
    "llama4": TopKRouter(6, 1, False, False, "sigmoid"),
}


@pytest.mark.parametrize(
    ("name", "target"),
    [*((name, HOST) for name in ROUTERS), ("deepseek_v3", A100)],
    ids=lambda value: value if isinstance(value, str) else value.kind.name,
)
@settings(derandomize=True, deadline=None, max_examples=10, database=None)
@given(token_count=st.integers(2, 40), seed=st.integers(0, 99))
def test_router_variants_match_numpy(name, target, token_count, seed):
    router, rng = ROUTERS[name], np.random.default_rng(seed)
    logits = 2 * rng.standard_normal((token_count, router.logit_count), np.float32)
    bias = [rng.normal(-1, 0.3, router.expert_count).astype(np.float16)] * bool(router.bias_dtype)
    expected, run = route_with_numpy(router, logits, sum(bias)), compile_router(router, target)
    for weights, _, topk_ids, _ in run([logits, *bias], router.get_output_signature(token_count)):
        actual = np.zeros_like(expected)
        np.put_along_axis(actual, topk_ids, weights, 1)
        assert np.abs(actual - expected).max() < 1e-6 * router.weight_scale


def test_router_selects_valid_experts_for_nan_logits():
    ((_, metadata, *_),) = run_router(np.full((1, EXPERT_COUNT), np.nan), HOST)
    assert set(metadata[:, 0]) <= set(range(EXPERT_COUNT))


@pytest.mark.parametrize(
    ("target", "op_name", "token_count"),
    [
        (HOST, "gate_up", 1),
        (HOST, "down", 100),
        (A100, "gate_up", 40),
        (A100, "gate_up", 100),
        (A100, "down", 1),
        (TURING, "gate_up", 70),
    ],
    ids=lambda value: value if isinstance(value, str | int) else value.kind.name,
)
def test_grouped_gemm_matches_numpy(target, op_name, token_count):
    op: LinearOp = OPS[op_name]
    # One expert gets every token, which can take several rows of metadata, and one gets none.
    expert_bias = np.array([0, 0, -9, 9, 0])
    logits = np.random.default_rng(0).normal(size=(token_count, EXPERT_COUNT)) + expert_bias
    ((_, metadata, topk_ids, _),) = run_router(logits, HOST)
    # The reference multiplies every input row by all experts, as one matrix without a gate.
    dense_op = LinearOp(op.packed_format, op.dtype, op.output_dtype, op.norm_eps)
    case = make_random_test_case(dense_op, token_count * op.routing.inputs_per_token)
    inputs = dict(zip(dense_op.get_input_signature([1]), case.inputs, strict=True))
    inputs["x"] = inputs["x"].reshape(token_count, op.routing.inputs_per_token, -1)
    inputs["routing_metadata"] = metadata
    dense_outputs = case.expected.reshape(
        token_count, op.routing.inputs_per_token, EXPERT_COUNT, -1
    )
    expected = np.take_along_axis(dense_outputs, topk_ids[..., None, None], 2)[:, :, 0]
    if op.gate:
        gate, up = np.split(expected, 2, axis=-1)
        expected = gate / (1 + np.exp(-gate)) * up

    kernel = LinearKernel(op, target, one_token=token_count == 1)
    run = compile_function(kernel.build_function(), target)
    arguments = [inputs[name] for name in op.get_input_signature([token_count])]
    for output, *_ in run(arguments, kernel.get_output_signature([token_count])):
        assert replace(case, expected=expected).compute_relative_error(output) < get_tolerance(op)


@pytest.mark.parametrize(
    ("target", "bits", "token_count"),
    [(HOST, 8, 9), (A100, 6, 1), (A100, 8, 9)],
    ids=lambda value: value if isinstance(value, int) else value.kind.name,
)
def test_grouped_gemm_applies_permutation_of_each_expert(target, bits, token_count):
    matrix = MatrixFormat(32, 96, bits, 32, permutation_count=1)
    op = LinearOp(matrix, routing=ExpertRouting(EXPERT_COUNT, TOP_K))
    rng = np.random.default_rng(0)
    ((_, metadata, topk_ids, _),) = run_router(rng.normal(size=(token_count, EXPERT_COUNT)), HOST)
    packed, weight = make_random_matrix(op.packed_format, op.dtype, rng)
    # The CPU kernel quantizes these values exactly, in any order.
    x = rng.choice([-1, 1], (token_count, 1, matrix.columns)).astype(np.float16)
    gathered = np.take_along_axis(x, packed["permutation"][topk_ids], -1)
    expected = np.einsum("tkc,tkrc->tkr", gathered, weight.reshape(-1, 32, 96)[topk_ids])

    kernel = LinearKernel(op, target, one_token=token_count == 1)
    run = compile_function(kernel.build_function(), target)
    outputs = run([x, *packed.values(), metadata], kernel.get_output_signature([token_count]))
    for output, *_ in outputs:
        assert np.abs(output - expected).max() < get_tolerance(op) * np.abs(expected).max()
