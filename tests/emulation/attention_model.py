"""Runs one attention layer on CUDA device 0, with no code specific to the emulator.

It uses TVM's paged KV cache, dlight schedules and CUDA graphs, and prints the relative error of
each step as JSON.
"""

import json
import sys

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, RopeMode, TIRPagedKVCache

from tvm_schedules.cuda.merge_state import MERGE_STATE_NAME, build_merge_state
from tvm_schedules.ops.attention import AttentionShape
from tvm_schedules.tir.builder import replace_kernels
from tvm_schedules.versions import tirx, tvm_core

HEAD_COUNT, KV_HEAD_COUNT, HEAD_DIM = 4, 2, 32
HIDDEN_SIZE = HEAD_COUNT * HEAD_DIM
PAGE_SIZE, ROPE_BASE = 16, 10000
# Two prefill steps, of which the second attends to cached pages, and then decode steps.
STEP_LENGTHS = (19, 5, 1, 1, 1)


class AttentionLayer(nn.Module):
    def __init__(self, target):
        self.target = target
        self.qkv = nn.Linear(
            HIDDEN_SIZE, (HEAD_COUNT + 2 * KV_HEAD_COUNT) * HEAD_DIM, False, "float16"
        )
        self.up = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE, False, "float16")
        self.gate = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE, False, "float16")
        self.down = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE, False, "float16")

    def prefill(self, x: nn.Tensor, cache: PagedKVCache):
        tokens = x.shape[1]
        qkv = self.qkv(x).reshape(1, tokens, HEAD_COUNT + 2 * KV_HEAD_COUNT, HEAD_DIM)
        attention_output = cache.attention_with_fused_qkv(0, qkv, HEAD_COUNT, HEAD_DIM**-0.5)
        attention_output = attention_output.reshape(1, tokens, HIDDEN_SIZE)
        return self.down(nn.silu(self.gate(self.up(attention_output))))

    def decode(self, x: nn.Tensor, cache: PagedKVCache):
        return self.prefill(x, cache)

    def create_cache(self):
        sequences, tokens, chunk, page, sliding = (
            tirx.const(size, "int64") for size in (1, 64, 32, PAGE_SIZE, 0)
        )
        return TIRPagedKVCache(
            attn_kind="mha",
            max_batch_size=sequences,
            max_total_seq_len=tokens,
            prefill_chunk_size=chunk,
            page_size=page,
            support_sliding_window=sliding,
            layer_partition=relax.ShapeExpr([0, 1]),
            num_hidden_layers=1,
            num_attention_heads=HEAD_COUNT,
            num_key_value_heads=KV_HEAD_COUNT,
            qk_head_dim=HEAD_DIM,
            v_head_dim=HEAD_DIM,
            mla_original_qk_head_dim=0,
            mla_original_v_head_dim=0,
            rope_mode=RopeMode.NORMAL,
            rope_scale=1,
            rope_theta=ROPE_BASE,
            rope_scaling={},
            rope_ext_factors=relax.prim_value(0),
            rotary_dim=HEAD_DIM,
            enable_disaggregation=False,
            dtype="float16",
            target=self.target,
        )


def export_library(path, target):
    def make_step_spec(tokens):
        return {
            "x": nn.spec.Tensor([1, tokens, HIDDEN_SIZE], "float16"),
            "cache": nn.spec.Object(object_type=PagedKVCache),
            "$": {"param_mode": "packed", "effect_mode": "none"},
        }

    no_parameters = {"$": {"param_mode": "none", "effect_mode": "none"}}
    spec = {
        "prefill": make_step_spec("tokens"),
        "decode": make_step_spec(1),
        "create_cache": no_parameters,
    }
    module, parameters = AttentionLayer(target).export_tvm(spec)
    # TVM's merge kernel has a data race, so it is the one kernel that is replaced.
    shape = AttentionShape(HEAD_COUNT, KV_HEAD_COUNT, HEAD_DIM, "float16", ROPE_BASE)
    module = replace_kernels(module, {MERGE_STATE_NAME: build_merge_state(shape)})
    with tvm_core.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        pipeline = relax.get_default_pipeline(target)
        tvm.compile(module, target, relax_pipeline=pipeline).export_library(path)
    return [[int(size) for size in parameter.shape] for _, parameter in parameters]


def apply_rope(heads):
    half = HEAD_DIM // 2
    angles = np.arange(len(heads))[:, None, None] * ROPE_BASE ** (-np.arange(half) / half)
    rotated = (heads[..., :half] + 1j * heads[..., half:]) * np.exp(1j * angles)
    return np.concatenate([rotated.real, rotated.imag], axis=-1)


def compute_reference(x, weights):
    qkv, up, gate, down = (weight.astype("float64") for weight in weights)
    q, k, v = np.split(
        (x @ qkv.T).reshape(len(x), -1, HEAD_DIM), [HEAD_COUNT, HEAD_COUNT + KV_HEAD_COUNT], 1
    )
    k, v = (np.repeat(heads, HEAD_COUNT // KV_HEAD_COUNT, axis=1) for heads in (apply_rope(k), v))
    scores = np.tril(np.exp(np.einsum("ihd,jhd->hij", apply_rope(q), k) * HEAD_DIM**-0.5))
    attention_output = np.einsum("hij,jhd->ihd", scores / scores.sum(-1, keepdims=True), v)
    gated = attention_output.reshape(len(x), HIDDEN_SIZE) @ up.T @ gate.T
    return gated / (1 + np.exp(-gated)) @ down.T


def main(library_path):
    device = tvm_core.cuda(0)
    shapes = export_library(library_path, tvm_core.target.Target.from_device(device))
    vm = relax.VirtualMachine(tvm_core.runtime.load_module(library_path), device)

    rng = np.random.default_rng(0)
    weights = [
        (rng.standard_normal(shape) * HIDDEN_SIZE**-0.5).astype("float16") for shape in shapes
    ]
    x = rng.standard_normal((sum(STEP_LENGTHS), HIDDEN_SIZE)).astype("float16")
    split_indices = np.cumsum(STEP_LENGTHS)[:-1]
    parameters = [tvm_core.runtime.tensor(weight, device) for weight in weights]

    cache = vm["create_cache"]()
    tvm_ffi.get_global_func("vm.builtin.kv_state_add_sequence")(cache, 0)
    errors = []
    for step_input, expected in zip(
        np.split(x, split_indices),
        np.split(compute_reference(x, weights), split_indices),
        strict=True,
    ):
        sequences, lengths = tvm_ffi.Shape([0]), tvm_ffi.Shape([len(step_input)])
        tvm_ffi.get_global_func("vm.builtin.kv_state_begin_forward")(cache, sequences, lengths)
        forward = vm["decode" if len(step_input) == 1 else "prefill"]
        output = forward(
            tvm_core.runtime.tensor(step_input[None], device), cache, parameters
        ).numpy()
        tvm_ffi.get_global_func("vm.builtin.kv_state_end_forward")(cache)
        errors.append(float(np.abs(output[0] - expected).max() / np.abs(expected).max()))
    print(json.dumps(errors))


if __name__ == "__main__":
    main(sys.argv[1])
