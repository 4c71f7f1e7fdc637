"""What the families with shared experts need beyond the checks of ``test_families.py``."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import omniquant
from omniquant.architecture import Architecture
from omniquant.calibration.config import build_calibration_config
from omniquant.calibration.recipes import RECIPES
from omniquant.errors import OmniQuantError
from omniquant.families.general import create_transformers_config
from omniquant.models.hub import read_config
from omniquant.models.loading import load_model
from omniquant.publishing.loaders import get_transformers_support
from tests.model_cases.moe import RELEASED_CONFIGS
from tests.tiny_models import save_modified_copy, save_named_model, update_json_file

INPUT_IDS = torch.randint(300, (2, 24), generator=torch.Generator().manual_seed(0))


def quantize_with_rtn(directory, scheme="w4g32"):
    return omniquant.quantize(directory, scheme, f"{directory}-out", recipe="rtn")


@torch.no_grad()
def compute_logits(directory):
    return load_model(directory, torch.float32, "cpu")(INPUT_IDS).logits


@pytest.mark.parametrize("recipe", RECIPES)
def test_qwen2_moe_is_accurate_with_every_recipe(tmp_path, recipe):
    # With every expert selected, a small error cannot change the selection.
    source = save_named_model(tmp_path / "float", "qwen2-moe", num_experts=2, num_hidden_layers=2)
    options = {"recipe": recipe, "samples": 2, "seq_len": 8, "device": "cpu"}
    checkpoint = omniquant.quantize(source, "w8g32_h16", tmp_path / "out", **options)
    assert checkpoint.tensor("model.layers.0.mlp.shared_expert_gate.weight").shape == (1, 64)
    expected = compute_logits(source)
    assert (compute_logits(checkpoint.path) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", ["qwen2-moe", "deepseek-v2", "deepseek-v3", "llama4"])
def test_transformers_loads_symmetric_experts_as_the_model_card_states(tmp_path, name):
    checkpoint = quantize_with_rtn(save_named_model(tmp_path / "float", name), "w4g32_sym")
    model = AutoModelForCausalLM.from_pretrained(checkpoint.path, dtype=torch.float32)
    assert (model(INPUT_IDS).logits - compute_logits(checkpoint.path)).abs().max() < 1e-2
    assert get_transformers_support(checkpoint.architecture, checkpoint.scheme) == "direct"


def test_selection_bias_keeps_its_differences_in_bfloat16(tmp_path):
    name = "model.layers.1.mlp.gate.e_score_correction_bias"
    differences = torch.arange(8) / 1000
    source = save_modified_copy(
        save_named_model(tmp_path / "original", "deepseek-v3"),
        tmp_path / "float",
        lambda tensors: tensors.update({name: 7 + differences}),
    )
    expected = AutoModelForCausalLM.from_pretrained(source)(INPUT_IDS).logits
    assert (compute_logits(source) - expected).abs().max() < 1e-4
    stored = quantize_with_rtn(source, "w4g32_bf16").tensor(name).astype("float32")
    assert abs(stored - differences.numpy()).max() < 1e-4


def test_only_declared_draft_layers_are_dropped(tmp_path):
    source = save_modified_copy(
        save_named_model(tmp_path / "original", "deepseek-v3"),
        tmp_path / "float",
        lambda tensors: tensors.update({"model.layers.2.eh_proj.weight": torch.ones(64, 128)}),
    )
    update_json_file(source / "config.json", num_nextn_predict_layers=0)
    with pytest.raises(
        OmniQuantError, match=r"model\.layers\.2\.eh_proj\.weight, which matches no"
    ):
        quantize_with_rtn(source)
    update_json_file(source / "config.json", num_nextn_predict_layers=1)
    expected = quantize_with_rtn(tmp_path / "original").manifest.files
    assert quantize_with_rtn(source).manifest.files == expected


def test_multimodal_llama4_quantizes_like_its_text_model(tmp_path):
    def nest_tensors(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        for name in ("vision_model.class_embedding", "multi_modal_projector.linear_1.weight"):
            tensors[name] = torch.ones(4, 4)

    text_only = save_named_model(tmp_path / "text", "llama4")
    multimodal = save_modified_copy(text_only, tmp_path / "multimodal", nest_tensors)
    config = {"model_type": "llama4", "text_config": read_config(text_only)}
    (multimodal / "config.json").write_text(json.dumps(config))
    expected, actual = map(quantize_with_rtn, (text_only, multimodal))
    assert actual.manifest.files == expected.manifest.files
    assert torch.equal(compute_logits(actual.path), compute_logits(expected.path))


@pytest.mark.parametrize(
    ("name", "parameter_billions"),
    [
        ("Qwen1.5-MoE-A2.7B", 14.3),
        ("Qwen2-57B-A14B", 57.4),
        ("DeepSeek-V2-Lite", 15.7),
        ("DeepSeek-V2", 236),
        ("DeepSeek-V3", 671),
        ("Llama-4-Scout", 107.8),
        ("Llama-4-Maverick", 400.7),
        ("MobileLLM-R1-950M", 0.95),
    ],
)
def test_released_config_is_accepted_without_weights(tmp_path, name, parameter_billions):
    (tmp_path / "config.json").write_text(json.dumps(RELEASED_CONFIGS[name]))
    config = build_calibration_config(tmp_path, "w4g128", "default", None, None, seed=0)
    architecture = config.architecture
    vocab_count = architecture.vocab_size * architecture.hidden_size * (2 - architecture.tied)
    weight_count = architecture.total_block_weight_count + vocab_count
    assert weight_count / 1e9 == pytest.approx(parameter_billions, rel=0.005)


@pytest.mark.parametrize(
    ("name", "parameter_billions", "cached_values_per_token"),
    [
        ("Qwen1.5-MoE-A2.7B", 14.3, 24 * 2 * 16 * 128),
        ("DeepSeek-V2-Lite", 15.7, 27 * (512 + 64)),
        ("Llama-4-Scout", 107.8, 48 * 2 * 8 * 128),
    ],
)
def test_plan_counts_experts_and_cache(tmp_path, name, parameter_billions, cached_values_per_token):
    (tmp_path / "config.json").write_text(json.dumps(RELEASED_CONFIGS[name]))
    (plan,) = omniquant.plan(tmp_path, schemes=["w4g128"], context=4096)
    assert plan.kv_cache_bytes == 2 * 4096 * cached_values_per_token
    # A group of 128 has 3 more bytes, and the embedding and the head have more bits.
    assert 4.1875 < 8 * plan.weight_bytes / (parameter_billions * 1e9) < 4.35


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("DeepSeek-V3", {"quantization_config": {"quant_method": "fp8"}}, r"quantized \(fp8\)"),
        ("DeepSeek-V3", {"scoring_func": "softmax"}, 'scoring_func set to "softmax"'),
        ("DeepSeek-V3", {"n_group": 7}, r"7 \(n_group\) equal groups"),
        ("DeepSeek-V3", {"n_group": 64, "topk_group": 1}, "selects 8 of 256 experts"),
        ("DeepSeek-V2", {"topk_group": None}, "topk_group"),
        ("DeepSeek-V2", {"norm_topk_prob": True}, "norm_topk_prob set to true"),
        ("DeepSeek-V2-Lite", {"moe_layer_freq": 2}, "moe_layer_freq set to 2"),
        ("DeepSeek-V2-Lite", {"num_key_value_heads": 4}, "num_key_value_heads other than"),
        ("DeepSeek-V2-Lite", {"num_experts_per_tok": None}, "num_experts_per_tok as null"),
        ("Qwen1.5-MoE-A2.7B", {"num_experts_per_tok": 61}, "from 1 to num_experts, 60"),
    ],
    ids=str,
)
def test_quantize_rejects_config_before_reading_weights(tmp_path, name, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(RELEASED_CONFIGS[name] | changes))
    with pytest.raises(OmniQuantError, match=message):
        omniquant.quantize(tmp_path, "w4", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "rope_changes"),
    [("Llama-4-Scout", {}), ("Llama-4-Scout", {"high_freq_factor": 4.0}), ("DeepSeek-V3", {})],
)
def test_rope_divisors_match_transformers(name, rope_changes):
    config = RELEASED_CONFIGS[name].get("text_config", RELEASED_CONFIGS[name])
    config = config | {"rope_scaling": config["rope_scaling"] | rope_changes}
    transformers_config = create_transformers_config(config)
    initialize = ROPE_INIT_FUNCTIONS[transformers_config.rope_parameters["rope_type"]]
    expected, magnitude = initialize(transformers_config)
    architecture = Architecture.from_config(config)
    exponents = -torch.arange(architecture.rotary_pair_count) / architecture.rotary_pair_count
    actual = architecture.rope_theta**exponents / torch.tensor(
        architecture.rope_scaling["divisors"]
    )
    assert (actual / expected - 1).abs().max() < 1e-5
    assert architecture.rope_scaling.get("magnitude", 1) == pytest.approx(magnitude)
