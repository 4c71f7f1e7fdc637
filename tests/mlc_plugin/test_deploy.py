"""``omniquant deploy``."""

import re
import subprocess
import sys

import pytest

import omniquant
from omniquant.checkpoint import Checkpoint
from omniquant.errors import OmniQuantError
from omniquant.models.chat_template import PromptEncoder
from omniquant.testing import save_tiny_model
from tests.mlc_plugin.commands import CPU, edit_json, needs_mlc, read_chat_config
from tests.tiny_models import add_default_system_message, save_multimodal_model, save_named_model


@pytest.fixture
def model(tmp_path):
    directory = save_tiny_model(tmp_path / "model", "qwen2")
    add_default_system_message(directory)
    return directory


@needs_mlc
def test_deploy_serves_chat_template_within_budget(model, tmp_path, capfd):
    from mlc_llm.serve import EngineConfig, MLCEngine

    limits = {"gpu_memory": "1GiB", "context": 1024, "max_batch": 3}
    deployment = omniquant.deploy(model, tmp_path / "out", recipe="rtn", device="cpu", **limits)
    assert deployment.conv_template == "qwen2"
    assert "Conversation template: " in capfd.readouterr().err
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    input_ids = PromptEncoder(model).encode(messages)
    assert deployment.serve_command.endswith("--device cpu --mode server")
    directory, library = str(deployment.folder), str(deployment.library)
    engine = MLCEngine(directory, device=CPU, model_lib=library, mode="server")
    try:
        chat = engine.chat.completions.create(messages=messages, temperature=0, max_tokens=8)
        completion = engine.completions.create(prompt=input_ids, temperature=0, max_tokens=8)
    finally:
        engine.terminate()
    assert chat.usage.prompt_tokens == len(input_ids)
    assert chat.choices[0].message.content == completion.choices[0].text
    assert read_chat_config(deployment.folder)["conv_template"]["stop_token_ids"] == [2]

    log = capfd.readouterr().err
    assert "max batch size is 3, max KV cache token capacity is 3072," in log
    total_mib, weight_mib = re.search(r"usage: (\S+) MB \(Parameters: (\S+)", log).groups()
    assert deployment.budget.total_bytes / 2**20 == pytest.approx(float(total_mib), rel=0.02)
    assert deployment.budget.weight_bytes / 2**20 == pytest.approx(float(weight_mib), abs=0.001)
    for path in deployment.folder.rglob("*"):
        assert path.is_dir() or str(tmp_path).encode() not in path.read_bytes(), path
    for fields, expected in (
        ({"max_num_sequence": 4}, "max_batch_size=4"),
        ({"prefill_chunk_size": 513}, "compiled for 512"),
        ({"speculative_mode": "small_draft", "spec_draft_length": 3}, "max_num_sequence to 4"),
    ):
        with pytest.raises(OmniQuantError, match=expected):
            MLCEngine(directory, CPU, model_lib=library, engine_config=EngineConfig(**fields))


@needs_mlc
@pytest.mark.parametrize(("name", "scheme"), [("gemma3", "w4g32_bf16"), ("qwen3-moe", "w3g128")])
def test_deploy_with_omniquant_blocks_matches_pytorch(name, scheme, tmp_path):
    from mlc_llm.serve import EngineConfig, MLCEngine

    from tests.mlc_plugin.reference import assert_logits_match_pytorch, compute_log_probabilities

    model = save_named_model(tmp_path / "text", name)
    if name == "gemma3":
        model = save_multimodal_model(model, tmp_path / "multimodal")
    deployment = omniquant.deploy(model, tmp_path / "out", scheme=scheme, device=CPU, recipe="rtn")
    checkpoint = Checkpoint.open(deployment.checkpoint)
    directory, library = str(deployment.folder), str(deployment.library)
    assert_logits_match_pytorch(checkpoint, directory, library)

    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Paris?"}]
    prompt_format = PromptEncoder(model)
    engine = MLCEngine(directory, CPU, model_lib=library)
    try:
        chat = engine.chat.completions.create(messages=messages, temperature=0, max_tokens=3)
    finally:
        engine.terminate()
    token_ids = prompt_format.encode(messages)
    for _ in range(3):
        # The engine masks the ids beyond the tokenizer's 300.
        token_ids.append(int(compute_log_probabilities(checkpoint, token_ids)[-1, :300].argmax()))
    assert chat.usage.prompt_tokens == len(token_ids) - 3
    assert chat.choices[0].message.content == prompt_format.tokenizer.decode(token_ids[-3:])
    if name == "gemma3":
        tree_config = EngineConfig(spec_tree_width=2)
        with pytest.raises(OmniQuantError, match="spec_tree_width"):
            MLCEngine(directory, CPU, model_lib=library, engine_config=tree_config)


@needs_mlc
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "name a scheme"),
        ({"scheme": "w3g128", "device": "abacus"}, "'abacus'"),
        ({"scheme": "w3g128", "conv_template": "morse"}, "'morse'"),
    ],
)
def test_deploy_rejects_invalid_request_before_calibration(options, expected, model, tmp_path):
    with pytest.raises(OmniQuantError, match=expected):
        omniquant.deploy(model, tmp_path / "out", **options)
    assert not (tmp_path / "out" / "checkpoint").exists()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"rope_parameters": {"rope_type": "proportional"}}, "'proportional'"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"head_dim": 64}, "4 heads of 64"),
        ({"intermediate_size": 200}, "mlp.down_proj: in_features is 200"),
    ],
)
def test_deploy_rejects_unsupported_model_without_mlc_llm(
    changes, expected, model, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "mlc_llm", None)
    edit_json(model / "config.json", lambda config: config.update(changes))
    with pytest.raises(OmniQuantError, match=expected):
        omniquant.deploy(model, tmp_path / "out", scheme="w3g128")


def test_support_module_imports_no_tvm():
    code = "import sys, omniquant.compiler.support; sys.exit('tvm' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_deploy_without_mlc_llm_gives_install_command(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlc_llm", None)
    with pytest.raises(OmniQuantError, match=r"mlc\.ai/wheels"):
        omniquant.deploy(model, tmp_path / "out", scheme="w3g128")
