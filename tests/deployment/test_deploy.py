"""The decisions and files of ``deploy``, with a mock in place of MLC-LLM's commands."""

import importlib
import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

import omniquant
from omniquant.checkpoint import Checkpoint
from omniquant.cli import app
from omniquant.errors import OmniQuantError
from omniquant.testing import save_tiny_model
from omniquant.utils.subprocess_rpc import SubprocessError, SubprocessWorker
from tests.deployment.model_configs import save_config
from tests.models.test_hub import hub  # noqa: F401


class MockMlc:
    """Writes placeholders for the files of each command, and records its options."""

    def __init__(self):
        self.options, self.compile_error = {}, None

    def __call__(self, function, command, source=None, *arguments):
        if function == "resolve_device":
            return command
        options = self.options[command] = dict(zip(arguments[::2], arguments[1::2], strict=True))
        output = Path(options["-o"])
        if command == "gen_config":
            (output / "mlc-chat-config.json").write_text('{"conv_template": {"name": "chatml"}}')
        elif command == "convert_weight":
            metadata = {"omniquant_checkpoint": Checkpoint.open(source).fingerprint}
            (output / "tensor-cache.json").write_text(json.dumps({"metadata": metadata}))
            (output / "params_shard_0.bin").write_text("weights")
        elif self.compile_error:
            raise self.compile_error
        else:
            output.write_text(options["--device"])
        return ""


@pytest.fixture(autouse=True)
def mlc(monkeypatch):
    mock = MockMlc()
    monkeypatch.setattr(SubprocessWorker, "call", mock)
    module = importlib.import_module("omniquant.deployment.deploy")
    monkeypatch.setattr(module, "_check_environment", lambda: None)
    return mock


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=16384)


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    return omniquant.quantize(model, "w3g128", tmp_path_factory.mktemp("w3"), recipe="rtn").path


def read_files(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.parametrize(
    ("options", "expected_limits", "expected_serve_options"),
    [
        ("", (None, 8), ""),
        ("--gpu-memory 8GiB", (8192, 8), ""),
        ("--context 9000", (9000, 8), " --overrides max_total_seq_length=9000"),
        ("--context 1000 --max-batch 32", (1000, 32), " --mode server"),
    ],
)
def test_deploy_command_prints_budget_and_matching_commands(
    options, expected_limits, expected_serve_options, checkpoint, mlc, tmp_path
):
    output = tmp_path / "my model"
    result = CliRunner().invoke(app, ["deploy", str(checkpoint), "-o", output, *options.split()])
    budget_line, chat_command, serve_command = result.stdout.splitlines()
    assert budget_line.startswith("# w3g128 needs ")
    arguments = shlex.join([str(output), "--model-lib", str(output / "model.so")])
    assert chat_command == f"mlc_llm chat {arguments}"
    assert serve_command == f"mlc_llm serve {arguments}{expected_serve_options}"
    config = mlc.options["gen_config"]
    assert (config.get("--context-window-size"), config["--max-batch-size"]) == expected_limits


def test_deploy_chooses_most_accurate_scheme_that_fits(model, tmp_path):
    smallest_budgets = omniquant.plan(model, gpu_memory=1)
    gpu_memory = int(smallest_budgets[0].total_bytes / 0.85) - 2
    deployment = omniquant.deploy(model, tmp_path / "out", gpu_memory=gpu_memory, recipe="rtn")
    assert Checkpoint.open(deployment.checkpoint).scheme.name == "w3g64"
    assert deployment.budget.prefill_chunk == 128


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"gpu_memory": "4GiB"}, r"w2g128 needs .*; pass --context \d+ or less"),
        ({"gpu_memory": "1GiB"}, "choose a smaller model"),
        ({"gpu_memory": "4GiB", "scheme": "w4g128"}, "run `omniquant plan`"),
        ({"scheme": "w4g128", "settings": {"shift": 1}}, "try shifts"),
        ({}, "name a scheme"),
    ],
)
def test_deploy_rejects_request_from_config_alone(options, expected, tmp_path):
    with pytest.raises(OmniQuantError, match=expected):
        omniquant.deploy(save_config(tmp_path / "model", "llama-8b"), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_deploy_command_passes_options_of_quantize(model, tmp_path):
    options = "-q w4g32 --recipe gptq --samples 2 --seq-len 16 --seed 7 --set compensate=false"
    result = CliRunner().invoke(app, ["deploy", str(model), "-o", tmp_path, *options.split()])
    assert result.exit_code == 0, result.exception
    manifest = Checkpoint.open(tmp_path / "checkpoint").manifest
    assert (manifest.recipe, manifest.seed) == ("gptq", 7)
    assert (manifest.data.samples, manifest.data.seq_len) == (2, 16)
    assert manifest.overrides == {"compensate": False}


def test_deploy_never_replaces_another_model(model, checkpoint, tmp_path):
    output = omniquant.deploy(checkpoint, tmp_path / "out").folder
    other_model = save_tiny_model(tmp_path / "other", "llama", rms_norm_eps=1e-3)
    other_checkpoint = omniquant.quantize(other_model, "w3g128", tmp_path / "w3", recipe="rtn").path
    builtin = shutil.copytree(output, tmp_path / "builtin")
    (builtin / "tensor-cache.json").write_text('{"metadata": {"ParamSize": 1}}')
    files = read_files(tmp_path)
    for source, directory, expected in (
        (other_checkpoint, output, "contains an MLC-LLM model"),
        (model, output, "contains an MLC-LLM model"),
        (checkpoint, builtin, "contains an MLC-LLM model"),
        (checkpoint, other_model, "contains other files"),
        (other_checkpoint, other_checkpoint, "contains other files"),
    ):
        with pytest.raises(OmniQuantError, match=expected):
            omniquant.deploy(source, directory, scheme="w3g128")
    assert read_files(tmp_path) == files


def test_deploy_replaces_own_files_only_on_success(checkpoint, mlc, tmp_path):
    omniquant.deploy(checkpoint, tmp_path, device="cpu")
    (tmp_path / "notes.txt").write_text("Mine")
    files = read_files(tmp_path)
    mlc.compile_error = KeyboardInterrupt()
    for output in (tmp_path, tmp_path / "new"):
        with pytest.raises(KeyboardInterrupt):
            omniquant.deploy(checkpoint, output, device="cuda")
    assert read_files(tmp_path) == files
    mlc.compile_error = None
    omniquant.deploy(checkpoint, tmp_path, device="cuda")
    assert read_files(tmp_path) == files | {tmp_path / "model.so": b"cuda"}


def test_deploy_reuses_calibration_after_failed_compilation(model, mlc, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    output, options = tmp_path / "out", {"scheme": "w2g32", "recipe": "rtn"}
    mlc.compile_error = SubprocessError("1 error", log="The compiler's output")
    with pytest.raises(OmniQuantError, match="mlc_llm compile: 1 error; its output") as error_info:
        omniquant.deploy(model, output, **options)
    assert Path(str(error_info.value).split()[-1][:-1]).read_text() == "The compiler's output"
    assert [path.name for path in output.iterdir()] == ["checkpoint"]
    modification_time = (output / "checkpoint" / "omniquant.json").stat().st_mtime_ns
    mlc.compile_error = None
    for _ in range(2):
        assert omniquant.deploy(model, output, **options).library.is_file()
    assert (output / "checkpoint" / "omniquant.json").stat().st_mtime_ns == modification_time


def test_deploy_takes_hub_checkpoint_and_adapter(model, checkpoint, hub, tmp_path):  # noqa: F811
    hub.add_revision("owner/checkpoint", checkpoint, "v1")
    deployed = omniquant.deploy("owner/checkpoint@v1", tmp_path / "first").checkpoint
    assert Checkpoint.open(deployed).fingerprint == Checkpoint.open(checkpoint).fingerprint

    adapter = tmp_path / "adapter"
    adapter.mkdir()
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": str(model)}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    layer = "model.layers.0.self_attn.q_proj"
    tensors = {
        f"base_model.model.{layer}.lora_A.weight": torch.ones(1, 128),
        f"base_model.model.{layer}.lora_B.weight": torch.ones(128, 1),
    }
    save_file(tensors, adapter / "adapter_model.safetensors")
    commit = hub.add_revision("owner/adapter", adapter, "v2")
    deployed = omniquant.deploy("owner/adapter@v2", tmp_path / "second", scheme="w3", recipe="rtn")
    merged = Checkpoint.open(deployed.checkpoint)
    assert merged.manifest.model_reference == f"owner/adapter@{commit}"
    matrix = merged.matrix(layer)
    weight = (matrix.codes - matrix.zeros.astype(float)) * matrix.scales
    assert weight.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("limit_name", ["max_size", "gpu_memory"])
def test_deploy_mixed_scheme_stays_within_limit(limit_name, model, mlc, tmp_path):
    (plan,) = omniquant.plan(model, schemes=["w3g64"], gpu_memory=1)
    limit = plan.weight_bytes if limit_name == "max_size" else int(plan.total_bytes / 0.85)
    options = {limit_name: limit, "scheme": "mixed", "recipe": "gptq", "samples": 2, "seq_len": 8}
    deployment = omniquant.deploy(model, tmp_path / "out", **options)
    checkpoint = Checkpoint.open(deployment.checkpoint)
    assert deployment.budget.scheme == checkpoint.scheme
    assert 0.9 * plan.weight_bytes < deployment.budget.weight_bytes <= plan.weight_bytes
    assert mlc.options["gen_config"]["--quantization"] == "omniquant_mixed"
    assert limit_name == "max_size" or deployment.budget.fits(limit)
