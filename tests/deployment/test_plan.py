import json
import random
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import omniquant
from omniquant.architecture import Architecture
from omniquant.cli import app
from omniquant.errors import OmniQuantError
from omniquant.runtime.decoder import Decoder
from omniquant.scheme import Scheme
from omniquant.testing import save_tiny_model
from tests.deployment.model_configs import save_config
from tests.mixed_schemes import quantize_mixed
from tests.model_cases import hybrid
from tests.models.test_hub import hub  # noqa: F401
from tests.tiny_models import EDGE_CASE_MODELS, VARIANT_MODELS, save_named_model


@pytest.fixture
def model(tmp_path):
    return save_config(tmp_path / "my model", "llama-8b")


@pytest.mark.parametrize("name", [*EDGE_CASE_MODELS, *VARIANT_MODELS])
def test_plan_weight_bytes_equal_those_of_bench(name, tmp_path):
    overrides = {"attention_bias": True, "mlp_bias": True} if name.startswith("llama-") else {}
    model = save_named_model(tmp_path, name, **overrides)
    architecture = Architecture.from_config(json.loads((model / "config.json").read_text()))
    for plan in omniquant.plan(model, schemes=["w4g128", "w3g32_h16", "w2_bf16"]):
        assert plan.weight_bytes == Decoder(architecture, Scheme.parse(plan.scheme)).weight_bytes


@pytest.mark.parametrize("name", ["llama-8b", "qwen3-8b", "gemma2-9b"])
def test_plan_default_workspace_is_at_most_one_gigabyte(name, tmp_path):
    for plan in omniquant.plan(save_config(tmp_path, name)):
        assert plan.workspace_bytes <= 10**9
        assert (plan.context, plan.fits, plan.max_context) == (8192, None, None)
        assert plan.prefill_chunk >= 256


def test_plan_gives_each_request_a_whole_context(model):
    (plan,) = omniquant.plan(model, context=1000, max_batch=3, schemes=["w3g128"])
    assert plan.kv_cache_bytes == 3 * 1000 * 128 * 1024
    assert plan.total_bytes == plan.weight_bytes + plan.kv_cache_bytes + plan.workspace_bytes


def test_plan_max_context_is_boundary_of_fitting(model):
    generator, boundary_count = random.Random(0), 0
    for _ in range(20):
        limits = {
            "gpu_memory": generator.randrange(3 * 2**30, 9 * 2**30),
            "max_batch": generator.choice([None, 1, 5]),
            "schemes": [generator.choice(["w2g64", "w3g128", "w4g128"])],
        }
        (plan,) = omniquant.plan(model, **limits)
        assert plan.fits == (plan.total_bytes <= 0.85 * limits["gpu_memory"])
        assert plan.fits == (plan.context <= plan.max_context)
        if 0 < plan.max_context < 32768:
            boundary_count += 1
            assert omniquant.plan(model, context=plan.max_context, **limits)[0].fits
            assert not omniquant.plan(model, context=plan.max_context + 1, **limits)[0].fits
    assert boundary_count > 5


def test_plan_lists_only_scheme_of_checkpoint(tmp_path):
    model = save_tiny_model(tmp_path / "model", "llama")
    checkpoint = omniquant.quantize(model, "w3g32", tmp_path / "checkpoint", recipe="rtn").path
    assert [(plan.scheme, plan.context) for plan in omniquant.plan(checkpoint)] == [("w3g32", 2048)]
    with pytest.raises(OmniQuantError, match="is a w3g32 checkpoint, not w4g128"):
        omniquant.plan(checkpoint, schemes=["w4g128"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gpu_memory": "8"}, "--gpu-memory is '8'"),
        ({"context": 0}, "--context is 0"),
        ({"context": 32769}, "context is 32768 tokens"),
        ({"max_batch": -1}, "--max-batch is -1"),
        ({"schemes": ["w4a4"]}, "simulated only"),
        ({"schemes": ["mixed"]}, "pass --max-size or --gpu-memory"),
        ({"schemes": ["w4g128"], "max_size": "3GiB"}, "4.16 GiB under w4g128, more than"),
    ],
)
def test_plan_rejects_invalid_argument(options, expected, model):
    with pytest.raises(OmniQuantError, match=expected):
        omniquant.plan(model, **options)


def test_plan_command_prints_first_scheme_that_fits(model):
    def run_plan(*options):
        return CliRunner().invoke(app, ["plan", str(model), *options]).stdout.splitlines()

    limits = ["--gpu-memory", "5.5GiB", "--context", "4096"]
    lines = run_plan(*limits)
    assert [line.split()[-2] for line in lines[1:4]] == ["no", "yes", "yes"]
    expected = ["omniquant", "deploy", str(model), "-q", "w3g64", *limits]
    assert shlex.split(lines[-1]) == [*expected, "-o", "my model-w3g64-mlc"]
    assert "No scheme fits; pass --context" in run_plan("--gpu-memory", "4GiB")[-1]
    assert "with any context" in run_plan("--gpu-memory", "1GiB")[-1]


def test_plan_command_needs_no_torch_tvm_or_mlc_llm(model):
    code = (
        "import sys; sys.modules.update(torch=None, tvm=None, transformers=None, mlc_llm=None)\n"
        "from omniquant.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "plan", model, "--gpu-memory", "8GiB", "--json"]
    plan = json.loads(subprocess.check_output(command))[0]
    assert (plan["scheme"], plan["kv_cache_bytes"], plan["fits"]) == ("w4g128", 2**30, True)


def test_plan_downloads_no_weights(hub, tmp_path):  # noqa: F811
    model = save_tiny_model(tmp_path / "model", "llama")
    checkpoint = omniquant.quantize(model, "w3g32", tmp_path / "checkpoint", recipe="rtn").path
    hub.add_revision("owner/model", model, "v1")
    hub.add_revision("owner/checkpoint", checkpoint)
    plan = omniquant.plan("owner/model@v1")[0]
    assert plan.command == "omniquant deploy owner/model@v1 -q w4g128 -o model-w4g128-mlc"
    assert [plan.scheme for plan in omniquant.plan("owner/checkpoint")] == ["w3g32"]
    assert set(hub.downloaded_names) == {"config.json", "omniquant.json"}


def test_plan_gives_mixed_scheme_all_memory_that_is_left(model):
    generator = random.Random(0)
    for _ in range(10):
        limits = {
            "gpu_memory": generator.randrange(5 * 2**30, 9 * 2**30),
            "context": generator.randrange(1, 8192),
            "schemes": ["mixed"],
        }
        (plan,) = omniquant.plan(model, **limits)
        assert plan.fits
        assert not omniquant.plan(model, max_size=plan.weight_bytes + 1, **limits)[0].fits
    # 8.03 billion weights, with 3 bytes for each 128.
    for gpu_memory, bits, fits in (("1GiB", 2, False), ("80GiB", 8, True)):
        (plan,) = omniquant.plan(model, gpu_memory=gpu_memory, schemes=["mixed"])
        assert plan.weight_bytes == pytest.approx(8.03e9 * (bits / 8 + 3 / 128), rel=1e-3)
        assert plan.fits == fits


def test_plan_max_size_selects_mixed_scheme(model):
    lines = (
        CliRunner().invoke(app, ["plan", str(model), "--max-size", "3.5GiB"]).stdout.splitlines()
    )
    assert lines[1].split()[:3] == ["mixed", "3.50", "GiB"]
    assert shlex.split(lines[-1])[3:7] == ["-q", "mixed", "--max-size", "3.5GiB"]


def test_plan_weight_bytes_of_mixed_checkpoint_equal_those_of_bench(tmp_path):
    checkpoint = quantize_mixed(save_named_model(tmp_path / "fp", "qwen3-moe"), tmp_path / "out")
    (plan,) = omniquant.plan(checkpoint.path, schemes=["mixed"])
    assert plan.weight_bytes == Decoder(checkpoint.architecture, checkpoint.scheme).weight_bytes


def test_plan_counts_cache_and_states_of_hybrid_model(tmp_path):
    config, _ = hybrid.RELEASED_MODELS["Qwen3.5-4B"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (plan,) = omniquant.plan(tmp_path, schemes=["w4g128"])
    # Each of 4 requests has 32 matrices of 128 x 128, and 3 inputs of a convolution of 8192.
    state_bytes = 4 * 24 * 4 * (32 * 128 * 128 + 3 * 8192)
    assert plan.kv_cache_bytes == 8192 * 8 * 4 * 256 * 4 + state_bytes
    # MLC-LLM's estimate, from the memory plan of four of these blocks for an A100.
    assert (plan.prefill_chunk, plan.workspace_bytes) == (256, pytest.approx(631.6e6, rel=0.05))
