import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

import omniquant
from omniquant.calibration import pipeline
from omniquant.calibration.algorithms.gptq import GPTQSolver
from omniquant.calibration.execution.block_runner import BlockRunner
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.calibration.recipes import RECIPES
from omniquant.checkpoint import Checkpoint
from omniquant.cli.quantize import quantize as quantize_command
from omniquant.errors import OmniQuantError
from omniquant.testing import save_tiny_model
from omniquant.text import calibration_windows
from tests.calibration.helpers import compute_kl_divergence, read_files, write_random_text
from tests.tiny_models import EDGE_CASE_MODELS, save_modified_copy

OPTIONS = {"samples": 4, "seq_len": 32, "device": "cpu"}


def load_in_float32(directory):
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    return model.requires_grad_(False)


@pytest.mark.parametrize(
    ("name", "scheme"),
    list(zip(EDGE_CASE_MODELS, ["w3g128", "w2g64", "w4", "w3g32_h16", "w4g128"], strict=True)),
)
def test_fast_recipe_beats_rtn_on_unseen_text(
    get_model_directory, text_file, tmp_path, name, scheme
):
    model = get_model_directory(name)
    tokenizer = AutoTokenizer.from_pretrained(model)
    unseen_file = write_random_text(tmp_path / "unseen.txt", seed=1)
    unseen_ids = calibration_windows(str(unseen_file), tokenizer, 4, 64, seed=99)
    calibration_text = text_file.read_text()
    assert not any(tokenizer.decode(sample[8:24]) in calibration_text for sample in unseen_ids)
    expected_logits = load_in_float32(model)(unseen_ids).logits

    def compute_kl(recipe):
        checkpoint = omniquant.quantize(
            model, scheme, tmp_path / recipe, recipe=recipe, data=text_file, samples=16, seq_len=64
        )
        for block in checkpoint.manifest.blocks:
            assert block.errors[block.kept] == min(block.errors.values())
        logits = load_in_float32(checkpoint.path)(unseen_ids).logits
        return compute_kl_divergence(expected_logits, logits)

    assert compute_kl("fast") < 0.5 * compute_kl("rtn")


@pytest.mark.usefixtures("force_float32")
@pytest.mark.parametrize("name", ["llama-gqa-tied-192", "qwen2-bias-160"])
def test_checkpoint_reproduces_calibrated_hidden_states(
    get_model_directory, tmp_path, recorded_runs, name
):
    options = OPTIONS | {"settings": {"distillation_epochs": 0}}
    checkpoint = omniquant.quantize(
        get_model_directory(name), "w3g128", tmp_path / "out", **options
    )

    (run,) = recorded_runs
    model = load_in_float32(checkpoint.path)
    actual = model(run["input_ids"], output_hidden_states=True).hidden_states[-1]
    assert (actual - model.model.norm(run["hidden_states"])).abs().max() < 1e-4


def test_self_share_adds_generated_samples_to_a_file(llama, text_file, tmp_path, recorded_runs):
    options = OPTIONS | {"recipe": "gptq", "data": text_file, "settings": {"self_share": 0.5}}
    checkpoint = omniquant.quantize(llama, "w4", tmp_path / "out", **options)
    samples = set(map(tuple, recorded_runs[0]["input_ids"].tolist()))
    tokenizer = AutoTokenizer.from_pretrained(llama)
    file_ids = calibration_windows(str(text_file), tokenizer, 4, 32, seed=0)
    assert len(samples) == 6
    assert samples > set(map(tuple, file_ids.tolist()))
    assert checkpoint.manifest.data.samples == 4


def test_rtn_recipe_rounds_to_nearest_without_data(llama, tmp_path):
    checkpoint = omniquant.quantize(llama, "w3g128", tmp_path / "out", recipe="rtn")
    assert checkpoint.manifest.data is None
    for name, original in load_file(llama / "model.safetensors").items():
        if original.ndim == 1:
            np.testing.assert_array_equal(checkpoint.tensor(name), original.numpy())
            continue
        matrix = checkpoint.matrix(name.removesuffix(".weight"))
        groups = original.numpy().reshape(*matrix.scales.shape, -1)
        scale = np.ptp(groups, axis=-1, keepdims=True) / (2**matrix.bits - 1)
        assert (np.abs(matrix.dequantize().reshape(groups.shape) - groups) / scale).max() < 0.51


@pytest.mark.parametrize("scheme", ["w3g64_sym", "w5g512", "w7", "w8g32_sym"])
def test_uncommon_schemes_round_to_nearest_and_load_in_transformers(llama, tmp_path, scheme):
    checkpoint = omniquant.quantize(llama, scheme, tmp_path / "out", recipe="rtn")
    name = "model.layers.1.mlp.up_proj"
    matrix, model = checkpoint.matrix(name), load_in_float32(checkpoint.path)
    model(torch.tensor([[1]]))  # The first forward pass unpacks the weights.
    np.testing.assert_array_equal(model.get_submodule(name).weight, matrix.dequantize())
    original = load_file(llama / "model.safetensors")[f"{name}.weight"].numpy()
    groups = original.reshape(*matrix.scales.shape, -1)
    ranges = 2 * abs(groups).max(-1) if "_sym" in scheme else np.ptp(groups, axis=-1)
    errors = abs(matrix.dequantize().reshape(groups.shape) - groups).max(-1)
    assert (errors / ranges).max() * (2**matrix.bits - 1) < 0.51
    assert (matrix.zeros == 2 ** (matrix.bits - 1)).all() == ("_sym" in scheme)


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_runs_on_a_single_sample(llama, tmp_path, recipe):
    checkpoint = omniquant.quantize(
        llama, "w2g64", tmp_path / "out", recipe=recipe, samples=1, seq_len=16
    )
    checkpoint.verify()
    assert checkpoint.manifest.recipe == recipe
    if recipe != "smoothquant":  # Smoothing alone does not always reduce the weights' error.
        assert (checkpoint.manifest.blocks[0].kept == "rounding") == (recipe == "rtn")


def test_quantize_output_depends_only_on_its_seed(llama, tmp_path):
    def quantize_and_read(name, seed):
        torch.manual_seed(len(name))
        checkpoint = omniquant.quantize(llama, "w3g128", tmp_path / name, seed=seed, **OPTIONS)
        return read_files(checkpoint.path)

    model_files, first_files = read_files(llama), quantize_and_read("first", seed=1)
    assert quantize_and_read("repeated", seed=1) == first_files
    shard = "model-block-000.safetensors"
    assert quantize_and_read("other", seed=2)[shard] != first_files[shard]
    assert read_files(llama) == model_files
    assert str(llama.parent).encode() not in b"".join(first_files.values())


def test_stage_with_higher_loss_is_not_stored(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(GPTQSolver, "compensate_errors", lambda self, groups, qparams: -groups)
    checkpoint = omniquant.quantize(llama, "w4g32_h16", tmp_path / "out", recipe="gptq", **OPTIONS)
    name = "model.layers.0.mlp.up_proj"
    original = load_file(llama / "model.safetensors")[f"{name}.weight"].numpy()
    assert np.abs(checkpoint.matrix(name).dequantize() - original).max() < 0.1


def test_dead_channels_and_tiny_weights_give_finite_logits(llama, tmp_path):
    def make_degenerate(tensors):
        tensors["model.layers.0.input_layernorm.weight"][:40] = 0
        tensors["model.layers.0.mlp.gate_proj.weight"].zero_()
        tensors["model.layers.1.self_attn.o_proj.weight"] *= 1e-7
        tensors["model.embed_tokens.weight"][1] = 0

    model = save_modified_copy(llama, tmp_path / "fp_model", make_degenerate)
    checkpoint = omniquant.quantize(model, "w3g128", tmp_path / "out", **OPTIONS)
    assert load_in_float32(checkpoint.path)(torch.arange(16)[None]).logits.isfinite().all()
    assert all(block.kept != "rounding" for block in checkpoint.manifest.blocks)


def test_large_outliers_are_recorded_and_fit_in_float16(llama, tmp_path):
    def amplify_channel(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"][5] *= 8000

    model = save_modified_copy(llama, tmp_path / "fp_model", amplify_channel)
    checkpoint = omniquant.quantize(model, "w4g128", tmp_path / "out", **OPTIONS)
    assert 8000 < checkpoint.manifest.peak_activation < 65504
    quantized_model = AutoModelForCausalLM.from_pretrained(checkpoint.path)
    assert quantized_model.dtype == torch.float16
    assert quantized_model(torch.arange(16)[None]).logits.isfinite().all()


@pytest.mark.parametrize("recipe", ["rtn", "fast"])
@pytest.mark.parametrize(
    ("module", "factor", "message"),
    [
        ("model.layers.1.mlp.down_proj", 1e5, r"model\.layers\.1 reaches .*-q w4g128_bf16"),
        ("model.layers.1.self_attn.q_proj", 5e4, r"model\.layers\.1 reaches .*-q w4g128_bf16"),
        ("model.norm", 2e4, r"lm_head reaches .*-q w4g128_bf16"),
        ("model.layers.0.mlp.up_proj", float("nan"), r"up_proj\.weight contains NaN"),
    ],
)
def test_quantize_rejects_values_outside_float16(llama, tmp_path, recipe, module, factor, message):
    model = save_modified_copy(
        llama, tmp_path / "fp_model", lambda tensors: tensors[f"{module}.weight"].mul_(factor)
    )
    with pytest.raises(OmniQuantError, match=message):
        omniquant.quantize(model, "w4g128", tmp_path / "out", recipe=recipe, **OPTIONS)
    assert list(tmp_path.iterdir()) == [model]


def test_stored_tied_head_must_equal_the_embedding(llama, tmp_path):
    def quantize_with_head(name, factor):
        def add_head(tensors):
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * factor

        model = save_modified_copy(llama, tmp_path / name, add_head)
        return omniquant.quantize(model, "w3", tmp_path / f"{name}-out", recipe="rtn")

    quantized_model = load_in_float32(quantize_with_head("equal", 1).path)
    assert quantized_model.lm_head.weight is quantized_model.model.embed_tokens.weight
    with pytest.raises(OmniQuantError, match="differs from the embedding"):
        quantize_with_head("different", 2)


@pytest.mark.parametrize("has_rope_scaling", [False, True])
def test_transformers_4_and_5_configs_give_identical_weights(tmp_path, has_rope_scaling):
    rope = dict(EDGE_CASE_MODELS["llama3-rope-odd-vocabulary"][1]["rope_parameters"])
    if not has_rope_scaling:
        rope = {"rope_type": "default", "rope_theta": rope["rope_theta"]}
    model = save_tiny_model(
        tmp_path / "fp_model", "llama", num_hidden_layers=1, rope_parameters=rope
    )
    config = json.loads((model / "config.json").read_text())

    def get_file_records(name):
        checkpoint = omniquant.quantize(model, "w3", tmp_path / name, recipe="gptq", **OPTIONS)
        return checkpoint.manifest.files

    expected = get_file_records("version5")
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": config.pop("dtype")}
    config["rope_scaling"] = rope if has_rope_scaling else None
    (model / "config.json").write_text(json.dumps(config))
    assert get_file_records("version4") == expected


def test_large_odd_vocabulary_is_processed_in_chunks(tmp_path, monkeypatch):
    shape = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = save_tiny_model(tmp_path / "fp_model", "llama", vocab_size=50257, **shape)
    chunk_sizes, original = [], pipeline.compute_head_absmax

    def record_chunk_sizes(head_weight, input_chunks):
        input_chunks = list(input_chunks)
        chunk_sizes.extend(map(len, input_chunks))
        return original(head_weight, input_chunks)

    monkeypatch.setattr(pipeline, "compute_head_absmax", record_chunk_sizes)
    (text_path := tmp_path / "text.txt").write_text("q" * 700)
    checkpoint = omniquant.quantize(
        model, "w4", tmp_path / "out", recipe="gptq", data=text_path, samples=1, seq_len=600
    )
    assert chunk_sizes == [160, 160, 160, 120]
    quantized_model, fp_weights = (
        load_in_float32(checkpoint.path),
        load_file(model / "model.safetensors"),
    )
    quantized_model(torch.tensor([[1]]))  # The first forward pass unpacks the weights.
    for name in ("model.embed_tokens", "lm_head"):
        actual, expected = quantized_model.get_submodule(name).weight, fp_weights[f"{name}.weight"]
        assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.2


@pytest.mark.parametrize("replacement", [None, torch.ones(3, 3)], ids=["missing", "wrong-shape"])
def test_invalid_weight_is_reported_before_any_block_runs(
    llama, tmp_path, monkeypatch, replacement
):
    name = "model.layers.1.mlp.up_proj.weight"

    def replace_weight(tensors):
        del tensors[name]
        if replacement is not None:
            tensors[name] = replacement

    model = save_modified_copy(llama, tmp_path / "fp_model", replace_weight)
    monkeypatch.setattr(BlockRunner, "__call__", lambda *_: pytest.fail("ran a block"))
    with pytest.raises(OmniQuantError, match=f"lacks {name}"):
        omniquant.quantize(model, "w3", tmp_path / "out", **OPTIONS)


def test_quantize_rejects_a_tokenizer_larger_than_the_vocabulary(tmp_path):
    model = save_tiny_model(tmp_path / "fp_model", "llama", vocab_size=100)
    with pytest.raises(OmniQuantError, match="only 100 tokens"):
        omniquant.quantize(model, "w3", tmp_path / "out", recipe="rtn")


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        ({"model_type": "bert"}, {}, "Unknown architecture 'bert'"),
        ({"intermediate_size": 200}, {}, r"cannot quantize \S+mlp\.down_proj"),
        ({"quantization_config": {"quant_method": "awq"}}, {}, r"already quantized \(awq\)"),
        ({}, {"model": Path(__file__).parents[1] / "checkpoint/version1"}, r"\(w3g64\).* w3g128"),
        ({}, {"model": "/no/such/model"}, "/no/such/model"),
        ({}, {"scheme": "w9"}, "2 to 8 bits"),
        ({}, {"recipe": "quick"}, "Unknown recipe 'quick'"),
        ({}, {"data": "absent.txt"}, r"absent\.txt"),
        ({}, {"data": "fp_model/config.json"}, r"config\.json"),
        ({}, {"samples": 0}, "--samples"),
        ({}, {"seq_len": 4096}, "context length of 2048"),
        ({}, {"seed": -1}, "seed"),
        ({}, {"device": "tpu"}, "tpu"),
        ({}, {"max_memory": 0}, "--max-memory"),
        ({}, {"max_memory": 0.1}, "of RAM and has 102 MiB; no setting fits"),
        ({}, {"output": "fp_model"}, "not an empty directory"),
    ],
)
def test_quantize_rejects_invalid_arguments_before_loading_weights(
    llama, tmp_path, monkeypatch, config, arguments, message
):
    model = shutil.copytree(llama, tmp_path / "fp_model")
    config_path = model / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(FullPrecisionModel, "__init__", lambda *_: pytest.fail("loaded weights"))

    with pytest.raises(OmniQuantError, match=message) as error:
        omniquant.quantize(**{"model": model, "scheme": "w3g128", "output": "out"} | arguments)
    assert "\n" not in str(error.value)
    assert list(tmp_path.iterdir()) == [model]


def test_quantize_command_forwards_flags_and_prints_one_line(llama, text_file, tmp_path):
    app = typer.Typer()
    app.command()(quantize_command)
    output = tmp_path / "out"
    flags = ["--samples", "3", "--seq-len", "20", "--recipe", "gptq", "--seed", "7"]
    result = CliRunner().invoke(
        app, [str(llama), "-q", "W3A16g64", "-o", str(output), "--data", str(text_file), *flags]
    )
    assert result.exit_code == 0, result.output
    assert result.stdout.startswith(f"Wrote {output}: w3g64, ")
    assert result.stdout.count("\n") == 1
    manifest = Checkpoint.open(output).manifest
    assert (manifest.recipe, manifest.seed) == ("gptq", 7)
    data = manifest.data
    assert (data.source, data.samples, data.seq_len) == (text_file.name, 3, 20)
