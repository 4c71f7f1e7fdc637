"""``convert_weight`` on a full-precision model."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from mlc_plugin.artifact_checks import check_artifacts
from omniquant.calibration.recipes import RECIPES
from omniquant.checkpoint import Checkpoint
from omniquant.models.loading import load_model
from omniquant.testing import save_tiny_model
from tests.mlc_plugin.commands import get_mlc_error, make_config_arguments, needs_mlc, run_mlc

pytestmark = needs_mlc
QUANTIZATION = "omniquant_w4g32"


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, "default", replace(RECIPES["default"], samples=8, seq_len=32))
    return save_tiny_model(tmp_path / "model", "llama")


def test_convert_weight_calibrates_once_without_modifying_model(model, tmp_path, capfd):
    files, output = set(model.iterdir()), tmp_path / "out"
    run_mlc("convert_weight", model, "--quantization", QUANTIZATION, "-o", output)
    assert "first calibrated to w4g32, which takes roughly" in capfd.readouterr().err
    manifest = Checkpoint.open(output / "checkpoint").manifest
    assert (manifest.recipe, manifest.data.source) == ("default", "self")
    assert set(model.iterdir()) == files

    run_mlc("gen_config", *make_config_arguments(model, QUANTIZATION, output))
    assert check_artifacts(output)
    message = get_mlc_error("convert_weight", model, "--quantization", QUANTIZATION, "-o", output)
    assert f"convert_weight {output / 'checkpoint'}" in message


def test_convert_weight_merges_adapter_before_calibration(model, tmp_path):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(load_model(model, torch.float32, "cpu"), lora)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    merged_head = adapted.merge_and_unload().lm_head.weight.detach().numpy()
    base_head = load_model(model, torch.float32, "cpu").lm_head.weight.detach().numpy()

    options = (
        "--quantization",
        QUANTIZATION,
        "--lora-adapter",
        tmp_path / "adapter",
        "-o",
        tmp_path / "o",
    )
    run_mlc("convert_weight", model, *options)
    head = Checkpoint.open(tmp_path / "o" / "checkpoint").matrix("lm_head").dequantize()
    assert np.linalg.norm(head - merged_head) < 0.3 * np.linalg.norm(head - base_head)
    assert "full-precision model" in get_mlc_error(
        "convert_weight", tmp_path / "o" / "checkpoint", *options
    )


def test_convert_weight_rejects_missing_weights_before_logging(model, tmp_path, capfd):
    (model / "model.safetensors").unlink()
    assert "safetensors" in get_mlc_error(
        "convert_weight", model, "--quantization", QUANTIZATION, "-o", tmp_path / "o"
    )
    assert "calibrated" not in capfd.readouterr().err
