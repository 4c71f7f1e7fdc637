"""Properties of the SASS that nvcc generates. `pytest -s` prints the instruction counts."""

import itertools
import os
import re
from dataclasses import dataclass, replace
from functools import cache

import pytest

from omniquant.benchmark.kernels import get_decoder_ops
from omniquant.benchmark.model_presets import MODEL_PRESETS
from tests.tvm_schedules.sass import compile_and_disassemble, generate_source, make_cuda_target
from tvm_schedules.cuda.attention import build_decode_attention
from tvm_schedules.cuda.config import derive_default_config, generate_candidate_configs
from tvm_schedules.cuda.config_store import find_gpu
from tvm_schedules.cuda.gpu import get_sm_version
from tvm_schedules.cuda.merge_state import build_merge_state
from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.ops.attention import AttentionShape
from tvm_schedules.testing.cases import BF16, get_op_id

# For each architecture, the operation that is compiled with all kernel variants.
ALL_VARIANT_OPS = {
    "sm_80": ("gate_up", 3, 128, "float16"),
    "sm_86": ("down", 4, 32, "bfloat16"),
    "sm_89": ("qkv", 2, 64, "float16"),
    "sm_90": ("gate_up", 4, 128, "float16"),
    "sm_120": ("head", 6, 128, "float16"),
}
ARCHITECTURES = tuple(ALL_VARIANT_OPS)
GROUP_SIZES = (32, 64, 128, None)
# By bit width. The spare bits of 6-bit weights take more instructions.
MAX_INSTRUCTIONS_PER_WEIGHT = {2: 1.25, 3: 1.25, 4: 1.25, 6: 1.3, 8: 0.9}
MAX_FLOAT_INSTRUCTIONS_PER_WEIGHT = {"float16": 2.0, "bfloat16": 2.3}
LAYERS = ("qkv", "output", "gate_up", "down")


@cache
def get_llama_7b_ops():
    return get_decoder_ops(MODEL_PRESETS["llama-7b"], None)


def make_llama_7b_op(layer, bits, group_size, dtype):
    op = get_llama_7b_ops()[layer]
    matrix = replace(op.matrix, bits=bits, group_size=group_size or op.matrix.columns)
    return replace(op, matrix=matrix, **(BF16 if dtype == "bfloat16" else {}))


def generate_one_token_ops(architecture):
    """Yields every bit width and group size, cycling through the dtypes and layers.

    With OMNIQUANT_ALL_KERNELS=1, yields every combination, which takes minutes to compile.
    """
    offset = ARCHITECTURES.index(architecture)
    for (bits_index, bits), (size_index, size) in itertools.product(
        enumerate((2, 3, 4, 6)), enumerate(GROUP_SIZES)
    ):
        layers = ["head"] if bits == 6 else LAYERS
        choices = list(itertools.product(layers, MAX_FLOAT_INSTRUCTIONS_PER_WEIGHT))
        if not os.environ.get("OMNIQUANT_ALL_KERNELS"):
            choices = [choices[(3 * (offset + size_index) + bits_index) % len(choices)]]
        yield from (make_llama_7b_op(layer, bits, size, dtype) for layer, dtype in choices)


@dataclass
class Build:
    architecture: str
    one_token_ops: dict
    float_ops: dict
    """The operations that are also compiled with the float one-token kernel, a tuning candidate."""
    source: str
    kernels: dict


@pytest.fixture(scope="module", params=ARCHITECTURES)
def build(request):
    """All kernels of one architecture, from one run of nvcc."""
    architecture, target = request.param, make_cuda_target(request.param)
    ops = {get_op_id(op): op for op in generate_one_token_ops(architecture)}
    functions = {name: LinearKernel(op, target, True).build_function() for name, op in ops.items()}
    # The architectures divide the bit widths and group sizes among themselves.
    selected = list(ops.items())[ARCHITECTURES.index(architecture) :: len(ARCHITECTURES)]
    float_ops = {f"float_{name}": op for name, op in selected}
    for name, op in float_ops.items():
        config = generate_candidate_configs(op, find_gpu(get_sm_version(target)))[1]
        functions[name] = LinearKernel(op, target, True, config=config).build_function()
    op = make_llama_7b_op(*ALL_VARIANT_OPS[architecture])
    attention_shape = AttentionShape(32, 8, 128, op.dtype, 1e4)
    functions |= {
        "linear": LinearKernel(op, target).build_function(),
        "attention": build_decode_attention(attention_shape),
        "merge": build_merge_state(attention_shape),
    }
    source = generate_source(functions, architecture)
    return Build(
        architecture, ops, float_ops, source, compile_and_disassemble(source, architecture)
    )


def count_instructions(build, name, op):
    code = build.kernels[f"{name}_kernel"]
    count = code.count_instructions_per_weight(op.matrix.bits)
    summary = f"{count:.2f} instructions per weight, {code.register_count} registers"
    print(f"\n{build.architecture} {name}: {summary}", end="")
    return count


def test_gemv_main_loop_meets_instruction_budget(build):
    assert not [
        name
        for name, op in build.one_token_ops.items()
        if count_instructions(build, name, op) > MAX_INSTRUCTIONS_PER_WEIGHT[op.matrix.bits]
    ]


def test_gemv_has_one_block_barrier_after_the_matmul(build):
    for name in build.one_token_ops:
        code = build.kernels[f"{name}_kernel"]
        (barrier,) = code.find_lines("BAR")
        assert barrier > code.find_lines("IMMA")[-1]


def test_two_gemv_kernels_fit_an_sm_with_dependent_launch(build):
    gpu = find_gpu(int(build.architecture.removeprefix("sm_")))
    kernel_count = 2 if gpu.sm_version >= 90 else 1
    for name, op in build.one_token_ops.items():
        config = derive_default_config(op, gpu).one_token
        # Registers are allocated in units of 8 a thread, and the driver adds 1 KiB to a block.
        register_count = -(-build.kernels[f"{name}_kernel"].register_count // 8) * 8
        assert kernel_count * config.warps * 32 * register_count <= 65536
        block_bytes = config.get_shared_layout(op).nbytes + 1024
        assert kernel_count * block_bytes <= gpu.shared_bytes_per_sm


def test_linear_kernels_move_no_store_or_constant_load_before_the_dependency_wait(build):
    prefixes = ("linear", "float_", *build.one_token_ops)
    for name, code in build.kernels.items():
        if name.startswith(prefixes):
            waits = code.find_lines("ACQBULK")
            assert bool(waits) == (int(build.architecture.removeprefix("sm_")) >= 90), name
            accesses = code.find_lines(r"(STG|LDG\S*\.CONSTANT)")
            assert not waits or min(accesses) > waits[0], name


def test_float_one_token_main_loop_meets_instruction_budget(build):
    failures = []
    for name, op in build.float_ops.items():
        code, count = build.kernels[f"{name}_kernel"], count_instructions(build, name, op)
        first_barrier = code.find_lines("BAR")[0]
        early_load_count = sum(index < first_barrier for index in code.find_lines("LDG"))
        checks = {
            "spills registers": code.has_spills,
            "converts integers to floats": code.has_int_to_float_conversion,
            f"executes {count:.2f}": count > MAX_FLOAT_INSTRUCTIONS_PER_WEIGHT[op.dtype],
            "reaches a barrier before it issues its weight loads": early_load_count < 8,
        }
        failures += [f"{name} {message}" for message, has_failed in checks.items() if has_failed]
    assert not failures


def test_all_kernels_compile_without_spills(build):
    assert not [name for name, code in build.kernels.items() if code.has_spills]


def test_linear_variants_use_mma_and_cp_async_without_conversions(build):
    kernels = [code for name, code in build.kernels.items() if name.startswith("linear_kernel")]
    matmuls = [code for code in kernels if code.find_lines("HMMA")]
    assert len(matmuls) == 4
    assert not any(code.has_int_to_float_conversion for code in matmuls)
    assert any(code.find_lines("LDGSTS") for code in matmuls)


def test_dynamic_shared_memory_has_one_type(build):
    """nvcc rejects a module in which two extern arrays have the same name and different types."""
    element_types = re.findall(r"extern __shared__ \S+ (\w+)", build.source)
    assert element_types == ["uint"] * (len(build.one_token_ops) + len(build.float_ops) + 5)


def test_wide_permuted_and_layer_norm_gemvs_have_no_spills():
    """sm_90 has the lowest register limit, because two kernels share an SM."""
    ops = [
        make_llama_7b_op("gate_up", 8, 32, "bfloat16"),
        make_llama_7b_op("down", 8, 128, "float16"),
        make_llama_7b_op("gate_up", 6, 128, "float16"),
        *(
            replace(op, matrix=replace(op.matrix, permutation_count=permutation_count), **fields)
            for op in [make_llama_7b_op("qkv", 4, 128, "float16")]
            for permutation_count in (0, 1)
            for fields in ({}, {"layer_norm": True, "bias": True, "activation": "gelu"})
        ),
    ]
    target = make_cuda_target("sm_90")
    functions = {get_op_id(op): LinearKernel(op, target, True).build_function() for op in ops}
    kernels = compile_and_disassemble(generate_source(functions, "sm_90"), "sm_90")
    for op in ops:
        code, bits = kernels[f"{get_op_id(op)}_kernel"], op.matrix.bits
        assert not code.has_spills, op.name
        assert code.count_instructions_per_weight(bits) <= MAX_INSTRUCTIONS_PER_WEIGHT[bits], (
            op.name
        )
