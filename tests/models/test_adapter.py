"""Merged adapters are compared with PEFT's own forward pass and merge."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import omniquant
from omniquant.checkpoint import Checkpoint
from omniquant.errors import OmniQuantError
from omniquant.models.checksum import matches_model_checksum
from omniquant.models.hub import resolve_model
from omniquant.models.loading import load_model
from omniquant.testing import save_tiny_model
from tests.tiny_models import update_json_file

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INPUT_IDS = torch.arange(0, 320, 5)[None]
VOCAB_MODULES = ["embed_tokens", "lm_head"]
TIED = {"tie_word_embeddings": True}


def save_adapter(base, directory, vocab_size=None, **options):
    """Saves a LoRA adapter with random values in all trained parameters, and returns the model."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, use_kernels=False)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    return model


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({}, {"use_rslora": True, "rank_pattern": {"down_proj": 2}}),
        ({}, {"alpha_pattern": {r"layers\.1\..*q_proj": 20}, "modules_to_save": ["norm"]}),
        ({}, {"use_dora": True, "target_modules": ["k_proj", *VOCAB_MODULES]}),
        ({"attention_bias": True}, {"bias": "all", "target_modules": ["q_proj"]}),
        ({"attention_bias": True}, {"lora_bias": True, "target_modules": ["q_proj"]}),
        ({}, {"modules_to_save": VOCAB_MODULES, "vocab_size": 330}),
        (TIED, {"vocab_size": 330}),
        (TIED, {"target_modules": ["embed_tokens"], "vocab_size": 330}),
        (TIED, {"target_modules": ["lm_head"]}),
        (TIED, {"modules_to_save": ["embed_tokens"]}),
        (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        (TIED, {"trainable_token_indices": [5, 10]}),
    ],
    ids=str,
)
@torch.no_grad()
def test_load_model_matches_peft_logits(tmp_path, config, options):
    base = save_tiny_model(tmp_path / "base", "llama", hidden_size=64, **config)
    expected = save_adapter(base, tmp_path / "adapter", **options)(INPUT_IDS).logits
    actual = load_model(tmp_path / "adapter", torch.float32, "cpu")(INPUT_IDS).logits
    assert (actual - expected).abs().max() < 2e-4


@pytest.mark.parametrize("is_beside_base", [False, True])
def test_quantize_matches_quantizing_peft_merge(small_llama, tmp_path, is_beside_base):
    adapter, merged = tmp_path / "adapter", shutil.copytree(small_llama, tmp_path / "merged")
    save_adapter(small_llama, adapter).merge_and_unload().save_pretrained(merged)
    if is_beside_base:
        adapter = shutil.copytree(adapter, small_llama, dirs_exist_ok=True)
    actual, expected = (
        omniquant.quantize(model, "w4g32", tmp_path / f"{model.name}-out", recipe="rtn")
        for model in (adapter, merged)
    )
    for layer in ("self_attn.q_proj", "mlp.down_proj", "mlp.up_proj"):
        first, second = (model.matrix(f"model.layers.1.{layer}") for model in (actual, expected))
        assert (first.codes == second.codes).all()
        assert (first.scales == second.scales).all()
    manifest = actual.manifest
    assert (manifest.model, manifest.base_model) == (
        adapter.name,
        None if is_beside_base else "base",
    )
    assert matches_model_checksum(resolve_model(adapter), manifest.model_sha256)
    assert matches_model_checksum(small_llama, manifest.model_sha256) == is_beside_base
    assert not list(actual.path.glob("adapter*"))


def test_quantize_uses_adapter_tokenizer_and_ignores_trainer_config(small_llama, tmp_path):
    save_adapter(small_llama, adapter := tmp_path / "adapter", vocab_size=330)
    tokenizer = AutoTokenizer.from_pretrained(small_llama)
    tokenizer.add_tokens(["<added>"])
    tokenizer.chat_template = "{{ messages[0].content }}<added>"
    tokenizer.save_pretrained(adapter)
    (adapter / "config.json").write_text('{"quantization_config": {"load_in_4bit": true}}')
    checkpoint = omniquant.quantize(adapter, "w4g32", tmp_path / "out", recipe="rtn")
    stored = AutoTokenizer.from_pretrained(checkpoint.path)
    assert (stored.chat_template, len(stored)) == (tokenizer.chat_template, 301)
    assert checkpoint.matrix("lm_head").codes.shape == (330, 64)


def rewrite_tensors(adapter, transform):
    path = adapter / "adapter_model.safetensors"
    save_file({transform(key): value.clone() for key, value in load_file(path).items()}, path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'.*merge_and_unload"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "layer_replication"),
        ({"future_variant": True}, "future_variant"),
        ({"r": 8}, r"lora_A.weight \(expected \(8, 96\), got \(4, 96\)"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"lora_alpha": "16"}, "invalid lora_alpha"),
        ({"base_model_name_or_path": "/content/gone"}, "/content/gone.*base_model_name_or_path"),
        (lambda name: name.replace("layers.1", "layers.7"), r"does not fit.*layers\.7"),
        (lambda name: name.replace("lora_B.weight", "lora_E"), "the tensor .*lora_E"),
        ("pickle", "pickled weights are never opened"),
        ("quantized base", "cannot be merged into quantized weights"),
    ],
)
def test_quantize_names_what_prevents_merging(small_llama, tmp_path, change, message):
    save_adapter(small_llama, adapter := tmp_path / "adapter")
    if callable(change):
        rewrite_tensors(adapter, change)
    elif change == "pickle":
        (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    elif change == "quantized base":
        update_json_file(small_llama / "config.json", quantization_config={"load_in_4bit": True})
    else:
        update_json_file(adapter / "adapter_config.json", **change)
    with pytest.raises(OmniQuantError, match=message):
        omniquant.quantize(adapter, "w4g32", tmp_path / "out", recipe="rtn")


def test_checkpoint_rejects_adapter_beside_quantized_weights(small_llama, tmp_path):
    checkpoint = omniquant.quantize(small_llama, "w4g32", tmp_path / "out", recipe="rtn")
    (checkpoint.path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.raises(OmniQuantError, match="holds an adapter"):
        Checkpoint.open(checkpoint.path)
