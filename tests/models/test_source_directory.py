"""Every tensor, field and file of a source model is used, harmless, or refused by name."""

import hashlib
import json
import shutil

import pytest
import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import omniquant
from omniquant.errors import OmniQuantError
from omniquant.models.checksum import matches_model_checksum
from omniquant.models.hub import read_config
from omniquant.models.loading import load_model, load_tokenizer
from omniquant.models.meta_model import check_source_model, create_meta_model
from tests.tiny_models import save_modified_copy, save_named_model, update_json_file

INPUT_IDS = torch.arange(20)[None]
LAYER = "model.layers.1.self_attn.q_proj"


def quantize_with_rtn(model):
    return omniquant.quantize(model, "w4g32", model.with_name(f"{model.name}-out"), recipe="rtn")


def convert_to_fp8(tensors):
    scale = tensors[f"{LAYER}.weight_scale"] = tensors[f"{LAYER}.weight"].abs().max() / 448
    tensors[f"{LAYER}.weight"] = (tensors[f"{LAYER}.weight"] / scale).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("added_name", "message"),
    [
        (None, "weight_scale.*weights are quantized"),
        (f"{LAYER}.bias", r"q_proj\.bias, which matches no parameter"),
        (f"{LAYER}.qweight", "qweight.*omniquant repack"),
        ("model.layers.2.mlp.up_proj.weight", r"layers\.2"),
        ("model.layers.0.self_attn.q_norm.weight", "q_norm"),
        ("score.weight", r"score\.weight"),
    ],
)
def test_unused_tensor_is_refused_by_name(small_llama, tmp_path, added_name, message):
    edit = (lambda tensors: tensors.update({added_name: torch.ones(64)})) if added_name else None
    model = save_modified_copy(small_llama, tmp_path / "model", edit or convert_to_fp8)
    with pytest.raises(OmniQuantError, match=message):
        quantize_with_rtn(model)
    with pytest.raises(OmniQuantError, match=message):
        load_model(model, torch.float32, "cpu")


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_check_source_model_refuses_quantized_dtype(small_llama, tmp_path, dtype):
    def cast_layer(tensors):
        tensors[f"{LAYER}.weight"] = tensors[f"{LAYER}.weight"].to(dtype)

    with pytest.raises(OmniQuantError, match=rf"{LAYER}\.weight as (I8|F8_E4M3)"):
        check_source_model(save_modified_copy(small_llama, tmp_path / "model", cast_layer))


@torch.no_grad()
def test_harmless_tensors_and_fields_change_nothing(small_llama, tmp_path, monkeypatch):
    harmless = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8),
        "v_head.summary.weight": torch.ones(1, 64),
        f"{LAYER}.bias": torch.zeros(64),
    }
    model = save_modified_copy(small_llama, tmp_path / "model", lambda old: old.update(harmless))
    update_json_file(
        model / "config.json",
        quantization_config=None,
        return_dict=False,
        output_hidden_states=True,
        attn_implementation="someone/attention-kernel",
        _attn_implementation="someone/attention-kernel",
    )
    kernel_requests = []
    monkeypatch.setattr(
        PreTrainedModel, "set_use_kernels", lambda _, value, *__: kernel_requests.append(value)
    )
    monkeypatch.setattr("transformers.modeling_utils.lazy_import_flash_attention", pytest.fail)
    loaded, reference = (load_model(path, torch.float32, "cpu") for path in (model, small_llama))
    assert torch.equal(loaded(INPUT_IDS).logits, reference(INPUT_IDS).logits)
    assert kernel_requests == [False, False]
    assert create_meta_model(model).config._attn_implementation == "sdpa"
    checkpoint = quantize_with_rtn(model)
    assert checkpoint.manifest.files == quantize_with_rtn(small_llama).manifest.files
    assert "attention-kernel" not in (checkpoint.path / "config.json").read_text()


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
@torch.no_grad()
def test_load_model_reads_fused_experts(tmp_path, name):
    reference = AutoModelForCausalLM.from_pretrained(
        save_named_model(tmp_path / "separate", name), use_kernels=False
    )
    reference.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "fused/model.safetensors").read_bytes()
    actual = load_model(tmp_path / "fused", torch.float32, "cpu")(INPUT_IDS).logits
    assert (actual - reference(INPUT_IDS).logits).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"is_causal": False}, "is_causal"),
        ({"hidden_act": "SILU"}, "unknown value, 'SILU'"),
        ({"attention_dropout": "n/a"}, "'attention_dropout': .*n/a"),
        ({"per_layer_config": {"0": {"intermediate_size": 32}}}, "per_layer_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}, "move the fields of rope_scaling"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings as 'false'.*true or false"),
        ({"num_attention_heads": "4"}, "num_attention_heads as '4'"),
        ({"num_attention_heads": 0}, "positive integer"),
        ({"num_attention_heads": None}, "null or invalid"),
        ({"tie_word_embeddings": True}, "LM head that differs"),
        ({"transformers_weights": "adapter_model.bin"}, "pickled"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, r"to w4g32\.$"),
    ],
)
def test_quantize_names_config_field_that_would_be_misread(small_llama, fields, message):
    update_json_file(small_llama / "config.json", **fields)
    with pytest.raises(OmniQuantError, match=message):
        quantize_with_rtn(small_llama)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_quantize_reads_files_as_windows_saves_them(small_llama, tmp_path, encoding):
    model = shutil.copytree(small_llama, tmp_path / "windows")
    for path in (*model.glob("*.json"), model / "chat_template.jinja"):
        path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    actual, expected = quantize_with_rtn(model), quantize_with_rtn(small_llama)
    assert actual.fingerprint == expected.fingerprint
    messages = [{"role": "user", "content": "Hello"}]
    tokenizers = (
        load_tokenizer(model),
        AutoTokenizer.from_pretrained(actual.path),
        AutoTokenizer.from_pretrained(small_llama),
    )
    assert len({str(tokenizer.apply_chat_template(messages)) for tokenizer in tokenizers}) == 1
    assert load_model(model, torch.float32, "cpu").config.hidden_size == 64


def test_quantize_rejects_damaged_generation_config_before_calibrating(small_llama, monkeypatch):
    (small_llama / "generation_config.json").write_text('{\n"temperature": 0.7,\n}')
    monkeypatch.setattr("omniquant.calibration.pipeline.CalibrationLoop.run", pytest.fail)
    with pytest.raises(OmniQuantError, match=r"generation_config\.json is not valid JSON.*line"):
        quantize_with_rtn(small_llama)


def test_load_tokenizer_names_length_that_is_text(small_llama):
    update_json_file(small_llama / "tokenizer_config.json", model_max_length="2048")
    with pytest.raises(OmniQuantError, match="model_max_length as '2048'"):
        load_tokenizer(small_llama)


def test_quantize_names_git_lfs_pointer(small_llama):
    (small_llama / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(OmniQuantError, match="git lfs pull"):
        quantize_with_rtn(small_llama)


def test_quantize_copies_templates_and_licenses_but_no_code_or_path(small_llama, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(small_llama)
    tokenizer.chat_template = {"default": "{{ messages[0].content }}", "tool_use": "{{ tools }}"}
    tokenizer.save_pretrained(small_llama)
    license_names = ["LICENSE", "LICENSE-MODEL", "licence.md", "Notice.txt", "USE_POLICY.md"]
    for name in (*license_names, "license_check.py"):
        (small_llama / name).write_text(name)
    (small_llama / "README.md").write_text("---\nlicense: mit\n---\n")
    update_json_file(small_llama / "config.json", training={"data": "/srv/client/chats.jsonl"})
    update_json_file(small_llama / "generation_config.json", _name_or_path="client/model")
    update_json_file(small_llama / "tokenizer_config.json", name_or_path="/srv/client/model")
    data = tmp_path / "client" / "dataset"
    data.mkdir(parents=True)
    (data / "validation.jsonl").write_text(json.dumps({"text": "Rivers run to the sea. " * 20}))
    (other_data := tmp_path / "client" / "notes.txt").write_text("The fox jumps. " * 20)
    sources = [f"{data}::validation", other_data]
    checkpoint = omniquant.quantize(
        small_llama, "w4g32", tmp_path / "out", recipe="gptq", data=sources, samples=2, seq_len=16
    )
    assert AutoTokenizer.from_pretrained(checkpoint.path).chat_template == tokenizer.chat_template
    assert all((checkpoint.path / name).read_text() == name for name in license_names)
    assert not list(checkpoint.path.rglob("*.py"))
    assert checkpoint.manifest.data.source == "dataset::validation, notes.txt"
    assert checkpoint.manifest.license == {"license": "mit"}
    for path in checkpoint.path.glob("*.json"):
        assert "client" not in path.read_text()
        assert str(tmp_path) not in path.read_text()


def test_quantize_reads_sentencepiece_tokenizer(small_llama):
    (small_llama / "tokenizer.json").unlink()
    text = "The quick brown fox jumps over the lazy dog"
    with (small_llama / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text] * 4),
            model_writer=file,
            model_type="bpe",
            vocab_size=300,
            byte_fallback=True,
            normalization_rule_name="identity",
            minloglevel=2,
        )
    (small_llama / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    actual = load_tokenizer(quantize_with_rtn(small_llama).path)
    expected = sentencepiece.SentencePieceProcessor(str(small_llama / "tokenizer.model"))
    assert actual.encode(text, add_special_tokens=False) == expected.encode(text)


def test_model_checksum_matches_released_manifests(tmp_path):
    files = {"config.json": b"{}", "LICENSE": b"MIT", "model.safetensors": b"weights"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for names in (files, ["config.json", "model.safetensors"]):  # A local model, and a download.
        lines = "".join(f"{name} {hashlib.sha256(files[name]).hexdigest()}\n" for name in names)
        assert matches_model_checksum(tmp_path, hashlib.sha256(lines.encode()).hexdigest())
    assert not matches_model_checksum(tmp_path, "0" * 64)


def test_read_config_omits_null_quantization_config(small_llama):
    update_json_file(small_llama / "config.json", quantization_config=None)
    assert "quantization_config" not in read_config(small_llama)
