"""What is specific to the hybrid families. ``test_families.py`` runs their tiny models too."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import omniquant
from omniquant.architecture import Architecture
from omniquant.checkpoint.layout import get_layer_formats
from omniquant.errors import OmniQuantError
from omniquant.families.validation import check_source_config
from omniquant.models.hub import read_config
from omniquant.models.loading import load_model
from omniquant.scheme import Scheme
from omniquant.testing import make_tiny_tokenizer
from tests.model_cases.hybrid import RELEASED_MODELS
from tests.tiny_models import save_modified_copy, save_named_model

CPU = torch.device("cpu")
INPUT_IDS = torch.randint(300, (1, 24), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def compute_logits(model):
    return model(INPUT_IDS).logits


@pytest.mark.parametrize("name", RELEASED_MODELS)
def test_released_config_has_published_parameter_count(name):
    config, parameter_count = RELEASED_MODELS[name]
    architecture = Architecture.from_config(config)
    check_source_config(architecture.source_config)
    assert get_layer_formats(architecture, Scheme.parse("w3g128"))
    vocab_count = (2 - architecture.tied) * architecture.vocab_size * architecture.hidden_size
    count = architecture.total_block_weight_count + vocab_count
    assert count == pytest.approx(parameter_count, rel=0.005)
    assert architecture.get_sites(0)[-1].in_features == architecture.intermediate_size


def test_released_lfm3_rope_rotates_only_first_pairs(tmp_path):
    source = save_named_model(tmp_path / "float", "lfm3")
    expected = compute_logits(AutoModelForCausalLM.from_pretrained(source))
    config = read_config(source)
    architecture = Architecture.from_config(config)
    config["rope_parameters"]["full_attention"]["rope_type"] = "default"
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_lfm3.Lfm3ForCausalLM"}
    (source / "config.json").write_text(json.dumps(config))
    assert Architecture.from_config(config) == architecture
    assert (compute_logits(load_model(source, torch.float32, CPU)) - expected).abs().max() < 1e-4

    checkpoint = omniquant.quantize(source, "w4g32", tmp_path / "out", recipe="rtn")
    stored_config = json.loads((checkpoint.path / "config.json").read_text())
    assert stored_config["rope_parameters"]["full_attention"]["rope_type"] == "proportional"
    assert "auto_map" not in stored_config


def test_multimodal_qwen3_5_quantizes_like_its_text_model(tmp_path):
    text_only = save_named_model(tmp_path / "text", "qwen3.5")
    text_model = AutoModelForCausalLM.from_pretrained(text_only)
    vision_config = {"depth": 1, "num_heads": 1, "patch_size": 2, "num_position_embeddings": 4}
    vision_config |= dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 8)
    model = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(
            "qwen3_5", text_config=text_model.config.to_dict(), vision_config=vision_config
        )
    )
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.save_pretrained(tmp_path / "saved")
    make_tiny_tokenizer().save_pretrained(tmp_path / "saved")
    multimodal = save_modified_copy(
        tmp_path / "saved",
        tmp_path / "multimodal",
        lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(64, 128)}),
    )
    assert "model.language_model.norm.weight" in load_file(multimodal / "model.safetensors")
    options = {"recipe": "fast", "samples": 2, "seq_len": 16, "device": "cpu"}
    expected, actual = (
        omniquant.quantize(directory, "w4g32", tmp_path / f"{directory.name}-out", **options)
        for directory in (text_only, multimodal)
    )
    assert actual.manifest.files == expected.manifest.files
    logits = compute_logits(AutoModelForCausalLM.from_pretrained(actual.path, dtype=torch.float32))
    assert (
        logits - compute_logits(load_model(expected.path, torch.float32, CPU))
    ).abs().max() < 1e-4


_PARTIAL_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ("qwen3.5", {"attn_output_gate": False}, "ungated attention"),
        ("qwen3.5", {"layer_types": ["linear_attention"] * 3}, "no attention"),
        ("lfm2", {"layer_types": ["full_attention"] * 3}, "only attention"),
        ("lfm2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "sliding_attention bl"),
        ("lfm2", {"conv_bias": True}, "conv_bias"),
        ("lfm2", {"conv_L_cache": 1}, "conv_L_cache of 1"),
        (
            "lfm3",
            {
                "rope_parameters": {
                    "full_attention": _PARTIAL_ROPE,
                    "sliding_attention": _PARTIAL_ROPE,
                }
            },
            "partial RoPE in sliding-window layers",
        ),
    ],
)
def test_architecture_names_unsupported_hybrid_variant(tmp_path, name, changes, message):
    config = read_config(save_named_model(tmp_path, name))
    with pytest.raises(OmniQuantError, match=message):
        Architecture.from_config(config | changes)
