"""Libraries for GPU targets, with MLC-LLM's default options. No test needs an NVIDIA GPU."""

import os
import pickle
import shutil
import subprocess

import pytest

from tests.emulation.device import run_python
from tests.mlc_plugin import emulated_library, logits
from tests.mlc_plugin.commands import (
    A100,
    CPU,
    build_executable,
    compile_with_builder,
    get_mlc_error,
    lower_module,
    needs_mlc,
    run_mlc,
)
from tests.mlc_plugin.reference import MAX_MEAN_KL, compute_kl, make_input_ids
from tests.tvm_schedules import decode_scenario
from tvm_schedules.versions import tvm_core

pytestmark = needs_mlc
H100 = "nvidia/nvidia-h100"
ROCM = '{"kind": "rocm", "mcpu": "gfx90a"}'
needs_emulation = pytest.mark.skipif(
    tvm_core.cuda().exist, reason="with a GPU present, libraries contain no source to emulate"
)
needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not installed")


def get_device_sources(executable):
    return [module.inspect_source() for module in executable.mod.imports[0].imports]


def generate_sources(directory, device, **overrides):
    executable = compile_with_builder(directory, device, build_executable, **overrides)
    return get_device_sources(executable)


def assert_sources_contain(sources, expected_strings):
    assert [string for string in expected_strings if string not in "".join(sources)] == []


def assert_nvcc_accepts(sources, directory, architecture="sm_80"):
    for source in sources:
        (directory / "model.cu").write_text(source)
        command = ["nvcc", f"-arch={architecture}", "--cubin", "-w", "model.cu"]
        result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


def assert_emulated_decoding_matches(checkpoint, converted, library, step_count=30):
    assert "is for cuda" in get_mlc_error(
        "chat", converted, "--device", CPU, "--model-lib", library
    )
    results_path = library.with_name("results")
    arguments = converted, library, str(step_count), results_path
    run_python("-m", emulated_library.__name__, *arguments, gpu="sm_90")
    graph_phases, large_batch_phases, stock_phases = pickle.loads(results_path.read_bytes())
    phases = graph_phases + large_batch_phases + stock_phases
    decode_scenario.assert_phases_match_pytorch(phases, checkpoint)
    decode_scenario.assert_steps_are_one_graph(graph_phases, checkpoint.architecture)
    assert all(step.graph_count == 1 for phase in large_batch_phases for step in phase.launches)
    # The stock function still captures its matmuls, between the layers' attention calls.
    graph_counts = {step.graph_count for phase in stock_phases for step in phase.launches}
    assert min(graph_counts) >= checkpoint.architecture.num_layers


@pytest.fixture(scope="module")
def mixtral_executable(get_converted_model):
    return compile_with_builder(get_converted_model("mixtral", "w3g128")[1], A100, build_executable)


@needs_nvcc
def test_nvcc_accepts_sharded_h100_library_for_oldest_multi_arch(converted, tmp_path, monkeypatch):
    monkeypatch.setattr("mlc_llm.support.auto_target.MLC_MULTI_ARCH", "80,90")
    sources = generate_sources(converted, H100, tensor_parallel_shards=2)
    expected = ["lop3.b32", "mma.sync", "_shard_o_proj_scales", "omniquant_prepare_decode"]
    assert_sources_contain(sources, expected)
    assert "griddepcontrol" not in "".join(sources)
    assert_nvcc_accepts(sources, tmp_path)


@needs_nvcc
def test_nvcc_accepts_portable_kernels_for_sm_75(converted, tmp_path, monkeypatch):
    """This is what the error for an ``MLC_MULTI_ARCH`` below sm_80 recommends."""
    monkeypatch.setattr("mlc_llm.support.auto_target.MLC_MULTI_ARCH", "75,80")
    assert_nvcc_accepts(generate_sources(converted, "nvidia/nvidia-t4"), tmp_path, "sm_75")


@needs_emulation
@pytest.mark.parametrize(
    ("name", "scheme", "device", "step_count"),
    [
        ("llama3-rope-odd-vocabulary", "w3g128", H100, 300),
        ("qwen3-norms-tied-odd-vocabulary", "w4g128_bf16", A100, 30),
        ("mistral-wide-heads-96", "w2g64", H100, 30),
        ("qwen2-bias-160", "w4g32", A100, 30),
        ("gemma3", "w3g128", A100, 30),
        ("qwen3-moe", "w3g128", A100, 30),
    ],
)
def test_default_library_matches_pytorch_with_one_graph_per_step(
    name, scheme, device, step_count, get_converted_model, tmp_path
):
    checkpoint, directory = get_converted_model(name, scheme)
    options = ("--overrides", "max_batch_size=32") if step_count == 300 else ()
    run_mlc("compile", directory, "--device", device, *options, "-o", tmp_path / "cuda.so")
    assert_emulated_decoding_matches(checkpoint, directory, tmp_path / "cuda.so", step_count)


@needs_emulation
def test_mixtral_matches_pytorch_on_emulated_gpu(mixtral_executable, get_converted_model, tmp_path):
    mixtral_executable.export_library(str(tmp_path / "a100.so"))
    assert_emulated_decoding_matches(
        *get_converted_model("mixtral", "w3g128"), tmp_path / "a100.so"
    )


def test_mixtral_generates_cuda_source(mixtral_executable, tmp_path):
    sources = get_device_sources(mixtral_executable)
    assert_sources_contain(sources, ["omniquant_route", "silu_experts"])
    if shutil.which("nvcc"):
        assert_nvcc_accepts(sources, tmp_path)


def test_sharded_gemma3_generates_cuda_source(get_converted_model, tmp_path):
    _, directory = get_converted_model("gemma3", "w3g128", intermediate_size=128)
    sources = generate_sources(directory, A100, tensor_parallel_shards=2)
    assert_sources_contain(sources, ["omniquant_rotate", "shfl"])
    if shutil.which("nvcc"):
        assert_nvcc_accepts(sources, tmp_path)


@pytest.mark.parametrize(
    ("name", "expected_strings"),
    [("gemma2", ["softcap"]), ("qwen3-moe", ["omniquant_route", "silu_experts"])],
)
def test_omniquant_blocks_generate_webgpu_source(name, expected_strings, get_converted_model):
    _, directory = get_converted_model(name, "w3g128")
    assert_sources_contain(generate_sources(directory, "webgpu"), expected_strings)


@pytest.mark.parametrize("device", ["metal:generic", "webgpu", "opencl"])
def test_portable_kernels_generate_source(device, converted):
    assert_sources_contain(generate_sources(converted, device), ["omniquant_norm_w3"])


@pytest.mark.parametrize("device", ["vulkan:generic", ROCM])
def test_pipeline_lowers_for_targets_that_need_vendor_tools(device, converted):
    module = compile_with_builder(converted, device, lower_module)
    assert any("omniquant_norm_w3" in name.name_hint for name in module.functions)


@pytest.mark.skipif("ROCM_PATH" not in os.environ, reason="needs ROCm's device libraries and lld")
def test_rocm_generates_machine_code(converted):
    (module,) = compile_with_builder(converted, ROCM, build_executable).mod.imports[0].imports
    assert ".amdhsa_kernel omniquant_norm_w3" in module.inspect_source("asm")


@pytest.mark.skipif(not tvm_core.vulkan().exist, reason="needs a TVM with Vulkan, and a device")
@pytest.mark.parametrize(
    ("name", "scheme"),
    [("llama-gqa-tied-192", "w2g64_h16"), ("gemma2", "w4g32"), ("qwen3-moe", "w3g128")],
)
def test_portable_kernels_match_pytorch_on_vulkan(name, scheme, get_converted_model, tmp_path):
    checkpoint, directory = get_converted_model(name, scheme)
    library = tmp_path / "vulkan.so"
    run_mlc("compile", directory, "--device", "vulkan:0", "-o", library)
    input_ids = make_input_ids(checkpoint, sum(logits.CHUNK_LENGTHS))
    actual = logits.compute_logits(directory, library, input_ids, device=tvm_core.vulkan())
    assert compute_kl(checkpoint, input_ids, actual).mean() < MAX_MEAN_KL
