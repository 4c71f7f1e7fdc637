"""What general families need beyond the checks that ``test_families.py`` applies to every row."""

import json
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import omniquant
from omniquant.architecture import Architecture
from omniquant.calibration import pipeline
from omniquant.calibration.config import build_calibration_config
from omniquant.calibration.planning.memory_estimate import MemoryEstimate
from omniquant.checkpoint.served_size import count_weight_bytes
from omniquant.errors import OmniQuantError
from omniquant.evaluation.report.rendering import render_page
from omniquant.models.hub import read_config
from omniquant.models.loading import load_model
from omniquant.testing import make_tiny_tokenizer
from tests.calibration.helpers import hash_files
from tests.tiny_models import save_modified_copy, save_named_model

CPU = torch.device("cpu")
INPUT_IDS = torch.randint(300, (2, 24), generator=torch.Generator().manual_seed(0))
OPTIONS = {"samples": 4, "seq_len": 16, "device": "cpu"}


def list_layers(architecture, block_index=0):
    return [(site.kind, *site.balance_layers) for site in architecture.get_sites(block_index)]


def test_discovery_groups_layers_by_input_in_execution_order():
    # GPT-J defines k_proj first, and its attention and MLP read the same norm.
    assert list_layers(Architecture.from_config({"model_type": "gptj", "n_layer": 1})) == [
        ("qkv", "attn.q_proj", "attn.k_proj", "attn.v_proj", "mlp.fc_in"),
        ("out", "attn.out_proj"),
        ("down", "mlp.fc_out"),
    ]


def test_discovery_distinguishes_blocks(tmp_path):
    architecture = Architecture.from_config(read_config(save_named_model(tmp_path, "gemma4-small")))
    assert list_layers(architecture, 3) == [
        ("qkv", "self_attn.q_proj"),
        ("out", "self_attn.o_proj"),
        ("mlp", "mlp.gate_proj", "mlp.up_proj"),
        ("down", "mlp.down_proj"),
        ("other", "per_layer_input_gate"),
        ("other", "per_layer_projection"),
    ]
    shapes = [architecture.get_layer_shapes(index) for index in range(4)]
    assert [block["self_attn.o_proj"][1] for block in shapes] == [128, 256, 128, 256]
    assert [block["mlp.down_proj"][1] for block in shapes] == [96, 96, 192, 192]
    stored = json.loads(json.dumps(asdict(architecture)))
    assert Architecture(**stored) == architecture
    assert Architecture(**stored).get_sites(3) == architecture.get_sites(3)


@settings(derandomize=True, deadline=None, max_examples=12, database=None)
@given(
    kv_heads=st.sampled_from([1, 2, 4]),
    intermediate_size=st.sampled_from([16, 31, 32, 48, 64, 100]),
)
def test_discovery_leaves_unaligned_and_narrow_layers_in_floats(kv_heads, intermediate_size):
    config = {"model_type": "starcoder2", "hidden_size": 64, "num_attention_heads": 4}
    config |= {"num_key_value_heads": kv_heads, "intermediate_size": intermediate_size}
    architecture = Architecture.from_config(config | {"num_hidden_layers": 1})
    expected = {"q_proj", "o_proj"}
    expected |= {"k_proj", "v_proj"} if 16 * kv_heads >= 32 else set()
    expected |= {"c_fc"} if intermediate_size >= 32 else set()
    expected |= {"c_proj"} if intermediate_size in (32, 64) else set()
    assert {name.rpartition(".")[2] for name in architecture.get_layer_shapes(0)} == expected


def test_float_layers_are_rescaled_and_stored(tmp_path):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 1, "intermediate_size": 80}
    source = save_named_model(tmp_path / "float", "starcoder2", **sizes)
    checkpoint = omniquant.quantize(
        source, "w8g32", tmp_path / "out", recipe="smoothquant", **OPTIONS
    )
    assert checkpoint.tensor("model.layers.0.self_attn.k_proj.weight").shape == (16, 128)
    assert checkpoint.tensor("model.layers.0.mlp.c_proj.weight").shape == (128, 80)
    expected, actual = (
        AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)(INPUT_IDS).logits
        for directory in (source, checkpoint.path)
    )
    assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize(
    ("name", "prefix", "attention"),
    [("gpt2", "transformer.", "h.1.attn"), ("gpt-neox", "", "gpt_neox.layers.1.attention")],
)
def test_quantize_reads_files_of_transformers_4(tmp_path, name, prefix, attention):
    def convert_tensors(tensors):
        for key in list(tensors):
            tensors[key.removeprefix(prefix).replace("lm_head", "embed_out")] = tensors.pop(key)
        tensors[f"{attention}.bias"] = torch.ones(1, 1, 256, 256).tril()
        tensors[f"{attention}.masked_bias"] = torch.tensor(-1e4)

    source = save_named_model(tmp_path / "float", name)
    legacy = save_modified_copy(source, tmp_path / "legacy", convert_tensors)
    expected, actual = (
        omniquant.quantize(directory, "w3", f"{directory}-out", recipe="rtn").manifest.files
        for directory in (source, legacy)
    )
    assert actual == expected
    expected, actual = (
        load_model(path, torch.float32, CPU)(INPUT_IDS) for path in (source, legacy)
    )
    assert torch.equal(actual.logits, expected.logits)


def test_multimodal_gemma4_quantizes_like_its_text_model(tmp_path):
    def add_tensors(tensors):
        for name in ("language_model.layers.3.self_attn.k_proj", "audio_tower.output_proj"):
            tensors[f"model.{name}.weight"] = torch.ones(4, 4)

    source = save_named_model(tmp_path / "text", "gemma4-small")
    text_model = AutoModelForCausalLM.from_pretrained(source)
    config = AutoConfig.for_model("gemma4", text_config=text_model.config.to_dict())
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    for item in (model, make_tiny_tokenizer()):
        item.save_pretrained(tmp_path / "saved")
    multimodal = save_modified_copy(tmp_path / "saved", tmp_path / "multimodal", add_tensors)
    expected, actual = (
        omniquant.quantize(directory, "w4g32", f"{directory}-out", recipe="rtn")
        for directory in (source, multimodal)
    )
    assert actual.manifest.files == expected.manifest.files
    assert type(AutoModelForCausalLM.from_pretrained(actual.path)) is type(text_model)
    assert actual.matrix("model.embed_tokens_per_layer").codes.shape == (320, 4 * 32)


@pytest.mark.filterwarnings("ignore::UserWarning")
@torch.no_grad()
def test_adapter_of_conv1d_layers_matches_peft(tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    options = {"target_modules": ["c_attn", "c_fc"], "modules_to_save": ["attn.c_proj"]}
    base = AutoModelForCausalLM.from_pretrained(save_named_model(tmp_path / "base", "gpt2"))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, **options)).eval()
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter")
    actual = load_model(tmp_path / "adapter", torch.float32, CPU)(INPUT_IDS).logits
    assert (actual - model(INPUT_IDS).logits).abs().max() < 2e-4


@pytest.mark.parametrize(
    ("name", "scheme", "recipe"),
    [
        *(("gemma4-small", "w3g32", recipe) for recipe in ("fast", "gptq", "paper")),
        ("gpt2", "w4a4", "paper"),
        ("gemma4-small", "w4a8_softmax8", "default"),
    ],
    ids=str,
)
def test_recipe_improves_on_rtn_in_general_family(tmp_path, name, scheme, recipe):
    source = save_named_model(tmp_path / "float", name)
    overrides = {"clipping_epochs": 2} if recipe == "paper" else None
    checkpoint = omniquant.quantize(
        source, scheme, tmp_path / "out", recipe=recipe, settings=overrides, **OPTIONS
    )
    for block in checkpoint.manifest.blocks:
        assert len(block.errors) > 1
        assert max(block.errors.values()) < 2 * block.errors["rounding"]
    assert any(block.kept != "rounding" for block in checkpoint.manifest.blocks)


@pytest.fixture(scope="module")
def gemma4_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gemma4")
    source = save_named_model(directory / "float", "gemma4-small")
    return source, omniquant.quantize(source, "w3g32", directory / "out", **OPTIONS)


def test_resume_restores_shared_keys_and_values(gemma4_run, tmp_path):
    (source, expected), run_stages = gemma4_run, pipeline.run_stages

    def interrupt_last_block(block_index, *arguments):
        if block_index == 3:
            raise KeyboardInterrupt
        return run_stages(block_index, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "run_stages", interrupt_last_block)
        with pytest.raises(KeyboardInterrupt):
            omniquant.quantize(source, "w3g32", tmp_path / "out", **OPTIONS)
    actual = omniquant.quantize(source, "w3g32", tmp_path / "out", **OPTIONS)
    assert hash_files(actual.path) == hash_files(expected.path)


def test_report_covers_layers_that_only_some_blocks_have(gemma4_run, tmp_path):
    source, checkpoint = gemma4_run
    options = {"windows": 2, "seq_len": 8, "max_tokens": 1}
    report_data = omniquant.report(
        checkpoint.path, tmp_path / "report.html", baseline=source, **options
    )
    page = render_page(report_data)
    assert "Input of q, k, v." in page
    assert report_data.checkpoints[0].weight_bytes == count_weight_bytes(
        checkpoint.architecture, checkpoint.scheme
    )
    assert "Input of per_layer_projection." in page


def make_config(model_type, hidden_size, layer_count, head_count, vocab_size, **fields):
    names = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    if model_type in ("gpt2", "gptj", "gpt_bigcode"):
        names = ("n_embd", "n_layer", "n_head", "vocab_size")
    sizes = dict(zip(names, (hidden_size, layer_count, head_count, vocab_size), strict=True))
    return {"model_type": model_type} | sizes | fields


def make_gemma4_config(hidden_size, layer_count, head_count, period, **fields):
    layer_types = (["sliding_attention"] * (period - 1) + ["full_attention"]) * layer_count
    fields |= {"layer_types": layer_types[:layer_count], "global_head_dim": 512}
    sizes = (hidden_size, layer_count, head_count, 262144)
    return {"model_type": "gemma4", "text_config": make_config("gemma4_text", *sizes, **fields)}


def get_mlp_fields(size, kv_heads=None):
    return {"intermediate_size": size} | ({"num_key_value_heads": kv_heads} if kv_heads else {})


_LARGE_GEMMA4 = {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
# The sizes of released models, and the parameters of their text models in billions.
POPULAR_MODELS = {
    "gpt2-xl": (make_config("gpt2", 1600, 48, 25, 50257), 1.56),
    "gpt-j-6b": (make_config("gptj", 4096, 28, 16, 50400, rotary_dim=64), 6.05),
    "starcoder": (make_config("gpt_bigcode", 6144, 40, 48, 49152, n_positions=8192), 15.5),
    "pythia-2.8b": (
        make_config("gpt_neox", 2560, 32, 32, 50304, rotary_pct=0.25, **get_mlp_fields(10240)),
        2.78,
    ),
    "phi-2": (
        make_config("phi", 2560, 32, 32, 51200, partial_rotary_factor=0.4, **get_mlp_fields(10240)),
        2.78,
    ),
    "stablelm-2-1.6b": (
        make_config("stablelm", 2048, 24, 32, 100352, use_qkv_bias=True, **get_mlp_fields(5632)),
        1.64,
    ),
    "starcoder2-7b": (
        make_config(
            "starcoder2", 4608, 32, 36, 49152, sliding_window=4096, **get_mlp_fields(18432, 4)
        ),
        7.17,
    ),
    "aya-23-8b": (make_config("cohere", 4096, 32, 32, 256000, **get_mlp_fields(14336, 8)), 8.03),
    "minitron-4b": (
        make_config("nemotron", 3072, 32, 24, 256000, **get_mlp_fields(9216, 8)),
        4.19,
    ),
    "olmo-7b": (make_config("olmo", 4096, 32, 32, 50304, **get_mlp_fields(11008)), 6.89),
    "gemma-4-e2b": (
        make_gemma4_config(
            1536,
            35,
            8,
            5,
            num_kv_shared_layers=20,
            use_double_wide_mlp=True,
            **get_mlp_fields(6144, 1),
        ),
        4.63,
    ),
    "gemma-4-e4b": (
        make_gemma4_config(2560, 42, 8, 6, num_kv_shared_layers=18, **get_mlp_fields(10240, 2)),
        7.46,
    ),
    "gemma-4-26b-a4b": (
        make_gemma4_config(
            2816,
            30,
            16,
            6,
            num_global_key_value_heads=2,
            enable_moe_block=True,
            num_experts=128,
            top_k_experts=8,
            moe_intermediate_size=704,
            **get_mlp_fields(2112, 8),
            **_LARGE_GEMMA4,
        ),
        25.2,
    ),
    "gemma-4-31b": (
        make_gemma4_config(
            5376,
            60,
            32,
            6,
            num_global_key_value_heads=4,
            **get_mlp_fields(21504, 16),
            **_LARGE_GEMMA4,
        ),
        30.7,
    ),
}


@pytest.mark.parametrize("name", POPULAR_MODELS)
def test_popular_config_is_planned_without_weights(tmp_path, name):
    fields, parameter_billions = POPULAR_MODELS[name]
    (tmp_path / "config.json").write_text(json.dumps(fields))
    config = build_calibration_config(tmp_path, "w4g128", "default", None, None, seed=0)
    architecture = config.architecture
    weight_count = architecture.total_block_weight_count
    weight_count += sum(rows * columns for rows, columns in architecture.embedding_shapes.values())
    weight_count += architecture.vocab_size * architecture.hidden_size * (not architecture.tied)
    assert weight_count / 1e9 == pytest.approx(parameter_billions, rel=0.01)
    estimate = MemoryEstimate.from_config(config, True, CPU, 1)
    assert weight_count / 2 < estimate.checkpoint_bytes < 1.5 * weight_count


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gpt2", "add_cross_attention": True}, "with cross-attention"),
        ({"model_type": "gpt2", "n_head": 0}, "n_head as 0"),
        ({"model_type": "gpt2", "n_head": 7}, "transformers rejects config.json.*divisible"),
        ({"model_type": "gpt2", "activation_function": "other"}, "transformers rejects"),
        ({"model_type": "gpt2", "n_embd": 36, "n_inner": 40}, "multiple of 32"),
        ({"model_type": "phi", "qk_layernorm": "no"}, "transformers rejects.*qk_layernorm"),
        ({"model_type": "olmo", "partial_rotary_factor": 0.5}, "do not implement"),
        ({"model_type": "gemma4_text", "use_bidirectional_attention": "all"}, "bidirectional"),
        (
            {"model_type": "gemma4_text", "per_layer_config": {"1": {"head_dim": 64}}},
            "per_layer_config for block 1",
        ),
    ],
    ids=str,
)
def test_quantize_rejects_config_before_reading_weights(tmp_path, fields, message):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(OmniQuantError, match=message) as raised:
        omniquant.quantize(tmp_path, "w4", tmp_path / "out")
    assert "\n" not in str(raised.value)


def test_declared_family_imports_neither_torch_nor_transformers():
    program = (
        "import sys; from omniquant.architecture import Architecture; "
        "Architecture(64, 64, 1, 2, 2, 32, 100, 100).get_sites(0); "
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
