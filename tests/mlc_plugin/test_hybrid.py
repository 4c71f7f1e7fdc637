"""What is specific to the hybrid families. ``test_general_route.py`` checks their logits."""

import functools
import json
import pickle
from types import SimpleNamespace

import pytest

import omniquant
from mlc_plugin.recurrent_engine import configure_recurrent_engine
from omniquant.architecture import Architecture
from omniquant.compiler.support import check_deployable
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from tests.emulation.device import run_python
from tests.mlc_plugin import emulated_hybrid, test_engine
from tests.mlc_plugin.commands import (
    A100,
    compile_for_cpu,
    convert_checkpoint,
    needs_mlc,
    trace_model,
)
from tests.mlc_plugin.general_library import build_reduced_executable
from tests.mlc_plugin.test_gpu_targets import needs_emulation
from tests.model_cases.hybrid import RELEASED_MODELS
from tests.tiny_models import save_named_model
from tests.tvm_schedules.decode_scenario import MAX_OTHER_LAUNCHES, assert_phases_match_pytorch
from tvm_schedules.relax.patterns import find_linear_ops

# 24 blocks have 32 matrices of 128 x 128, and the last 3 inputs of 8192 convolved channels.
QWEN_9B_STATE_BYTES = 24 * 4 * (32 * 128 * 128 + 3 * 8192)


@pytest.fixture(scope="module")
def get_hybrid_model(tmp_path_factory):
    """A cached function from a tiny model's name to its checkpoint and converted directory."""
    from mlc_llm.model import MODELS

    @functools.cache
    def get(name):
        directory = tmp_path_factory.mktemp(name)
        # The engine's cache then has room for all concurrent requests.
        model = save_named_model(directory / "fp_model", name, max_position_embeddings=2048)
        checkpoint = omniquant.quantize(model, "w4g32", directory / "checkpoint", recipe="rtn")
        if (model_type := checkpoint.architecture.model_type) not in MODELS:
            pytest.skip(f"this MLC-LLM has no {model_type}")
        return checkpoint, convert_checkpoint(checkpoint, directory / "converted")

    return get


def describe_fusion(op):
    fused = {"norm": op.norm_eps, "gate": op.gate, "residual": op.residual}
    return "+".join(name for name, value in fused.items() if value) or "plain"


@needs_mlc
@pytest.mark.parametrize(
    ("name", "recurrent_ops", "attention_ops", "mlp_ops"),
    [
        ("qwen3.5", "norm norm residual", "norm residual", "norm+gate residual"),
        ("lfm2", "norm residual", "norm residual", "norm+gate residual"),
        # A norm follows each output projection, before the residual addition.
        ("lfm3", "norm plain", "norm norm plain", "norm+gate plain"),
    ],
)
def test_hybrid_blocks_fuse_into_linear_kernels(
    name, recurrent_ops, attention_ops, mlp_ops, get_hybrid_model
):
    checkpoint, directory = get_hybrid_model(name)
    architecture, expected = checkpoint.architecture, []
    for index in range(architecture.num_layers):
        is_recurrent = index in architecture.recurrent_layers
        expected += f"{recurrent_ops if is_recurrent else attention_ops} {mlp_ops}".split()
    ops = find_linear_ops(trace_model(directory)["batch_decode"])
    assert list(map(describe_fusion, ops)) == [*expected, "norm"]
    assert ops[-1].output_dtype == "float32"


@needs_mlc
def test_hybrid_engine_matches_pytorch_for_concurrent_requests(get_hybrid_model):
    checkpoint, directory = get_hybrid_model("qwen3.5")
    test_engine.test_concurrent_requests_with_shared_prefix_match_pytorch(
        checkpoint, directory, compile_for_cpu(directory)
    )


@needs_mlc
@needs_emulation
@pytest.mark.parametrize("name", ["qwen3.5", "lfm3"])
def test_hybrid_decode_step_is_one_graph(name, get_hybrid_model, tmp_path):
    checkpoint, directory = get_hybrid_model(name)
    library, results_path = tmp_path / "a100.so", tmp_path / "results"
    build_reduced_executable(directory, A100).export_library(str(library))
    run_python("-m", emulated_hybrid.__name__, directory, library, results_path)
    phases = pickle.loads(results_path.read_bytes())
    assert_phases_match_pytorch(phases, checkpoint)
    steps = [step for phase in phases for step in phase.launches]
    assert {step.graph_count for step in steps} == {1}
    assert max(step.other_count for step in steps) <= MAX_OTHER_LAUNCHES
    assert not any("qk_norm" in kernel for kernel in steps[0].replayed_kernels)


@needs_mlc
@pytest.mark.parametrize("name", RELEASED_MODELS)
def test_released_config_builds_in_mlc_llm(name):
    from mlc_llm.model import MODELS

    from mlc_plugin.model import build_model, make_model_entry

    config, scheme = RELEASED_MODELS[name][0], Scheme.parse("w3g128")
    architecture = Architecture.from_config(config)
    check_deployable(architecture, scheme, for_mlc_llm=True)
    if architecture.model_type not in MODELS:
        pytest.skip(f"this MLC-LLM has no {architecture.model_type}")
    mlc_config = make_model_entry(architecture).config.from_dict(config)
    assert mlc_config.context_window_size == architecture.max_positions
    assert len(build_model(mlc_config, scheme).model.layers) == architecture.num_layers


def test_plan_counts_attention_blocks_and_recurrent_states(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(RELEASED_MODELS["Qwen3.5-9B"][0]))
    (plan,) = omniquant.plan(tmp_path, schemes=["w4g128"], context=4096, max_batch=2)
    token_bytes = 8 * 2 * 4 * 256 * 2  # 8 blocks have keys and values of 4 heads, in float16.
    assert plan.kv_cache_bytes == 2 * (4096 * token_bytes + QWEN_9B_STATE_BYTES)


def configure_engine(device_bytes, **settings):
    defaults = dict.fromkeys(("max_num_sequence", "gpu_memory_utilization"))
    defaults |= {"speculative_mode": "disable", "prefix_cache_mode": "radix", "mode": "server"}
    engine_config = SimpleNamespace(**defaults | settings)
    architecture = Architecture.from_config(RELEASED_MODELS["Qwen3.5-9B"][0])
    configure_recurrent_engine(engine_config, architecture, 128, device_bytes)
    return engine_config


@pytest.mark.parametrize(
    ("settings", "sequence_count", "utilization"),
    [
        ({"mode": "interactive"}, 1, 0.85),
        ({"mode": "local"}, 4, 0.85),
        ({}, 128, 0.85),
        ({"max_num_sequence": 16, "gpu_memory_utilization": 0.5}, 16, 0.5),
    ],
)
def test_recurrent_engine_reserves_memory_for_states(settings, sequence_count, utilization):
    device_bytes = 24 * 2**30
    engine_config = configure_engine(device_bytes, **settings)
    reserved_bytes = (utilization - engine_config.gpu_memory_utilization) * device_bytes
    assert reserved_bytes == pytest.approx(sequence_count * QWEN_9B_STATE_BYTES)
    assert engine_config.prefix_cache_mode == "disable"


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"speculative_mode": "small_draft"}, "speculative_mode"), ({}, "128 requests.*max_num_seq")],
)
def test_recurrent_engine_rejects_unsupported_settings(settings, message):
    with pytest.raises(OmniQuantError, match=message):
        configure_engine(6 * 2**30, **settings)
