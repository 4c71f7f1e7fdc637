"""The chat config that ``gen_config`` writes, and the models that it rejects."""

import shutil

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from omniquant.checkpoint.manifest import Manifest
from omniquant.scheme import Scheme
from omniquant.testing import save_tiny_model
from tests.mlc_plugin.commands import (
    edit_json,
    get_mlc_error,
    make_config_arguments,
    needs_mlc,
    read_chat_config,
    run_mlc,
)
from tests.tiny_models import EDGE_CASE_MODELS, add_default_system_message, save_named_model

pytestmark = needs_mlc
QUANTIZATION = "omniquant_w3g128"


def generate_config(model, output, *options, template="chatml"):
    run_mlc("gen_config", *make_config_arguments(model, QUANTIZATION, output, template), *options)
    return read_chat_config(output)


def convert_to_transformers_4(config):
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope


def test_plugin_registers_every_scheme():
    from mlc_llm.quantization import QUANTIZATION as REGISTRY

    assert all(
        REGISTRY[scheme.mlc_name].name == scheme.mlc_name for scheme in Scheme.list_deployable()
    )


@pytest.mark.parametrize("name", EDGE_CASE_MODELS)
def test_gen_config_reads_transformers_4_and_5_rope_fields(name, tmp_path):
    family, overrides = EDGE_CASE_MODELS[name]
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 500000.0}}
    model = save_tiny_model(tmp_path / "5", family, **rope | overrides)
    model_v4 = shutil.copytree(model, tmp_path / "4")
    edit_json(model_v4 / "config.json", convert_to_transformers_4)
    config = generate_config(model, tmp_path / "out5")
    assert config == generate_config(model_v4, tmp_path / "out4")
    fields = config["model_config"]
    assert fields.get("position_embedding_base", fields.get("rope_theta")) == 500000


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_gen_config_keeps_full_context_with_sliding_window(family, tmp_path):
    overrides = {} if family == "mistral" else {"use_sliding_window": True, "max_window_layers": 1}
    model = save_tiny_model(tmp_path / "model", family, sliding_window=48, **overrides)
    config = generate_config(model, tmp_path / "out")
    assert (config["context_window_size"], config["sliding_window_size"]) == (2048, -1)
    if family == "mistral":
        assert config["prefill_chunk_size"] == 48


def test_gen_config_limits_context_when_window_equals_max_positions(tmp_path):
    model = save_tiny_model(tmp_path / "model", "mistral", sliding_window=2048)
    arguments = (
        *make_config_arguments(model, QUANTIZATION, tmp_path / "out"),
        "--context-window-size",
        2049,
    )
    assert "--context-window-size 2048" in get_mlc_error("gen_config", *arguments)


def test_gen_config_defaults_to_short_longrope_range(tmp_path):
    model = save_named_model(tmp_path / "model", "phi3-long-partial-rope")
    config = generate_config(model, tmp_path / "out")
    assert (config["model_type"], config["context_window_size"]) == ("phi3", 512)
    arguments = make_config_arguments(model, QUANTIZATION, tmp_path / "out")
    assert "no rolling cache" in get_mlc_error(
        "gen_config", *arguments, "--sliding-window-size", 64
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"model_type": "opt", "ffn_dim": 256}, "opt models run in PyTorch only"),
        ({"model_type": "bert"}, "choose from llama"),
        ({"intermediate_size": 200}, "mlp.down_proj: in_features is 200"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "'proportional'"),
        ({"model_type": "qwen2", "head_dim": 64}, "4 heads of 64"),
        ({"quantization_config": {"quant_method": "gptq"}}, "another program"),
    ],
)
@pytest.mark.parametrize("command", ["convert_weight", "gen_config", "compile"])
def test_commands_reject_unsupported_model_by_name(
    command, changes, expected, checkpoint, tmp_path
):
    config = tmp_path / "config.json"
    config.write_bytes((checkpoint.path.with_name("fp_model") / "config.json").read_bytes())
    edit_json(config, lambda fields: fields.update(changes))
    options = ["--conv-template", "chatml"] if command == "gen_config" else []
    assert expected in get_mlc_error(
        command, config, "--quantization", QUANTIZATION, *options, "-o", tmp_path / "o"
    )
    assert not (tmp_path / "o").exists()


@pytest.mark.parametrize(("template", "expected_name"), [("auto", "qwen2"), ("llama-3", "llama-3")])
def test_gen_config_writes_stop_tokens_of_model(template, expected_name, tmp_path, capsys):
    model = save_tiny_model(tmp_path / "model", "qwen2")
    add_default_system_message(model)
    edit_json(model / "generation_config.json", lambda config: config.update(eos_token_id=[0, 2]))
    written = generate_config(model, tmp_path / "out", template=template)["conv_template"]
    assert (written["name"], written["stop_token_ids"]) == (expected_name, [0, 2])
    assert "Conversation template: " in capsys.readouterr().out


def test_gen_config_resolves_template_before_writing(tmp_path):
    model = save_tiny_model(tmp_path / "model", "llama")
    # MLC-LLM cannot express a template that reverses the messages.
    reversing = "{% for m in messages | reverse %}{{ loop.length }}{{ m['content'] }}{% endfor %}"
    (model / "chat_template.jinja").write_text(reversing)
    arguments = make_config_arguments(model, QUANTIZATION, tmp_path / "out", "auto")
    assert "--conv-template" in get_mlc_error("gen_config", *arguments)
    assert not list(tmp_path.glob("out/*"))


def test_gen_config_accepts_named_template_without_tokenizer(checkpoint, tmp_path):
    config_path = shutil.copy(checkpoint.path.with_name("fp_model") / "config.json", tmp_path)
    assert generate_config(config_path, tmp_path / "out")["conv_template"]["name"] == "chatml"


def test_gen_config_rejects_auto_template_for_builtin_scheme(checkpoint, tmp_path, capsys):
    model = checkpoint.path.with_name("fp_model")
    with pytest.raises(SystemExit):
        run_mlc("gen_config", *make_config_arguments(model, "q4f16_1", tmp_path, "auto"))
    assert "invalid choice: 'auto'" in capsys.readouterr().err


def test_gen_config_defaults_to_one_user_and_keeps_explicit_limits(checkpoint, tmp_path):
    def get_limits(*options):
        fields = generate_config(checkpoint.path, tmp_path, *options)["model_config"]
        return fields["context_window_size"], fields["prefill_chunk_size"], fields["max_batch_size"]

    assert get_limits() == (2048, 512, 8)
    assert get_limits("--context-window-size", 100) == (100, 100, 8)
    assert get_limits("--prefill-chunk-size", 2048, "--max-batch-size", 128) == (2048, 2048, 128)


def test_gen_config_writes_resolved_tokenizer_without_local_paths(tmp_path):
    model = save_tiny_model(tmp_path / "model", "llama")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.enable_truncation(4)
    tokenizer.save(str(model / "tokenizer.json"))
    fields = {"name_or_path": str(model), "extra_special_tokens": ["<tool>"]}
    edit_json(model / "tokenizer_config.json", lambda config: config.update(fields))

    config = generate_config(model, tmp_path / "out")

    expected, text = AutoTokenizer.from_pretrained(model), "Call <tool> for the capital of France."
    written = Tokenizer.from_file(str(tmp_path / "out" / "tokenizer.json"))
    assert written.encode(text).ids == expected.encode(text)
    assert config["active_vocab_size"] == len(expected) == 301
    assert not any(str(tmp_path) in path.read_text() for path in (tmp_path / "out").iterdir())


def test_convert_weight_copies_license_and_manifest(checkpoint, tmp_path):
    source, output = shutil.copytree(checkpoint.path, tmp_path / "source"), tmp_path / "out"
    (source / "LICENSE.txt").write_text("Terms")
    edit_json(source / "omniquant.json", lambda manifest: manifest.update(model=str(source)))
    run_mlc("convert_weight", source, "--quantization", QUANTIZATION, "-o", output)
    for name in ("LICENSE.txt", "chat_template.jinja"):
        assert (output / name).read_bytes() == (source / name).read_bytes()
    manifest = Manifest.read(output / "omniquant-source.json")
    assert (manifest.model, manifest.files) == ("source", checkpoint.manifest.files)


def test_gen_config_reads_checkpoint_that_weights_were_calibrated_to(checkpoint, tmp_path):
    source = shutil.copytree(checkpoint.path, tmp_path / "checkpoint")
    add_default_system_message(source)  # As an adapter's template would.
    run_mlc("convert_weight", source, "--quantization", QUANTIZATION, "-o", tmp_path)
    fp_model = checkpoint.path.with_name("fp_model")
    config = generate_config(fp_model, tmp_path, template="auto")
    assert config["conv_template"]["system_message"] == "You are tiny."
    options = ("--quantization", QUANTIZATION, "--lora-adapter", source, "-o", tmp_path)
    assert "after this command" in get_mlc_error("convert_weight", fp_model, *options)
