"""The CUDA kernel that merges two partial attention results, against NumPy."""

import numpy as np
import pytest
from tvm.relax.frontend.nn.llm.kv_cache import _merge_state_inplace

from tests.emulation import THREAD_ORDERS, EmulatedProgram
from tvm_schedules.attention_dispatch import replace_attention
from tvm_schedules.cuda.merge_state import MERGE_STATE_NAME, build_merge_state
from tvm_schedules.layout import to_numpy_dtype
from tvm_schedules.ops.attention import AttentionShape
from tvm_schedules.tir.paged_kv_args import INITIAL_ROW_MAX
from tvm_schedules.versions import IRModule, Target

# The 15 rows leave the last block partly empty.
TOKEN_COUNT, HEAD_COUNT = 5, 3
SHAPES = {
    f"merge_{head_dim}_{dtype}": AttentionShape(HEAD_COUNT, 1, head_dim, dtype, 1e4)
    for head_dim, dtype in [
        *((head_dim, "float16") for head_dim in (64, 96, 128, 256, 6, 33)),
        (96, "bfloat16"),
        (256, "bfloat16"),
    ]
}


@pytest.fixture(scope="module")
def program():
    return EmulatedProgram({name: build_merge_state(shape) for name, shape in SHAPES.items()})


@pytest.mark.parametrize("order", THREAD_ORDERS)
@pytest.mark.parametrize("name", SHAPES)
def test_merge_state_matches_numpy(program, name, order):
    shape, rng = SHAPES[name], np.random.default_rng(0)
    outputs = rng.normal(size=(2, TOKEN_COUNT, HEAD_COUNT, shape.head_dim))
    outputs = outputs.astype(to_numpy_dtype(shape.dtype))
    lses = rng.normal(scale=2, size=(2, TOKEN_COUNT, HEAD_COUNT)).astype("float32")
    # Rows without keys on either side (TVM's and FlashInfer's values), and one that overflows exp2.
    lses[0, 0, 0], lses[1, 0, 1], lses[1, 0, 2] = INITIAL_ROW_MAX, INITIAL_ROW_MAX, -np.inf
    lses[:, 1, 0] += 200
    expected_lse = np.logaddexp2(*lses.astype(float))
    expected = (np.exp2(lses - expected_lse)[..., None] * outputs.astype(float)).sum(0)

    output, lse = outputs[0].copy(), lses[0].copy()
    program.run(output, lse, outputs[1], lses[1], order=order, function=name)

    half_ulp = 2**-8 if shape.dtype == "bfloat16" else 2**-11
    np.testing.assert_allclose(output.astype(float), expected, rtol=half_ulp, atol=1e-5)
    np.testing.assert_allclose(lse, expected_lse, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("head_dim", "architecture"), [(256, "sm_80"), (12, "sm_75")])
def test_replace_attention_replaces_merge_state_without_decode_kernel(head_dim, architecture):
    shape = AttentionShape(HEAD_COUNT, 1, head_dim, "float16", 1e4)
    target = Target({"kind": "cuda", "arch": architecture})
    upstream = _merge_state_inplace(HEAD_COUNT, head_dim, shape.dtype, target, MERGE_STATE_NAME)
    module = replace_attention(IRModule({MERGE_STATE_NAME: upstream}), shape, target)
    expected = build_merge_state(shape).with_attr("global_symbol", MERGE_STATE_NAME)
    assert module[MERGE_STATE_NAME].script() == expected.script()
