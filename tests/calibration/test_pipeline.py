import math
import re
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import omniquant
from omniquant.architecture import Architecture
from omniquant.calibration import pipeline
from omniquant.calibration.distributed import CPU
from omniquant.calibration.execution.block_runner import create_block_runners
from omniquant.calibration.recipes import RECIPES, Recipe
from omniquant.calibration.stages import run_stages
from omniquant.calibration.training.loss import ReconstructionLoss
from omniquant.scheme import Scheme
from omniquant.utils import progress

BASE_RECIPE = Recipe(samples=16, seq_len=64, step_tokens=256)


@pytest.fixture(scope="module")
def compute_stage_losses(llama):
    """A function from a recipe to each stage's validation loss, on a block with weight outliers."""
    model = AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)
    architecture = Architecture.from_config(model.config.to_dict())
    block = create_block_runners(model, Architecture.from_config(model.config.to_dict()), 64, CPU)[
        0
    ]
    block.module.post_attention_layernorm.weight[::16] /= 8
    block.module.mlp.gate_proj.weight[:, ::16] *= 8
    block.module.mlp.up_proj.weight[:, ::16] *= 8
    input_ids = torch.randint(300, (16, 64), generator=torch.Generator().manual_seed(0))
    inputs, parameters = model.model.embed_tokens(input_ids), block.module.state_dict()
    loss = ReconstructionLoss(block, inputs, [block(parameters, inputs)], balance_tokens=True)

    def run_recipe(recipe):
        generator = torch.Generator().manual_seed(0)
        stages = run_stages(
            0, dict(parameters), loss, architecture, Scheme(3, 64), recipe, generator
        )
        return {name: loss.compute_validation_loss(result.dequantize()) for name, result in stages}

    return run_recipe


def test_gptq_stage_improves_on_lwc_and_let(compute_stage_losses):
    recipe = replace(RECIPES["default"], clipping_start="search", clipping_epochs=1)
    losses = compute_stage_losses(recipe)
    assert list(losses) == ["rounding", "start", "clipping", "compensation", "codes"]
    assert losses["start"] < 0.5 * losses["rounding"]
    assert losses["compensation"] < 0.85 * losses["clipping"]


def test_weight_tuning_alone_reduces_loss(compute_stage_losses):
    losses = compute_stage_losses(replace(BASE_RECIPE, code_epochs=8, code_rate=0.02, scale_rate=0))
    assert losses["codes"] < 0.85 * losses["rounding"]


def test_lwc_alone_reduces_loss(compute_stage_losses):
    recipe = replace(BASE_RECIPE, clipping_start="paper", clipping_epochs=8, clipping_rate=0.2)
    losses = compute_stage_losses(recipe)
    assert losses["clipping"] < 0.85 * losses["start"]


def test_let_alone_reduces_loss(compute_stage_losses):
    recipe = replace(BASE_RECIPE, transform_sites=RECIPES["fast"].transform_sites)
    losses = compute_stage_losses(replace(recipe, clipping_epochs=8, transform_rate=0.02))
    assert losses["clipping"] < 0.95 * losses["start"]


def test_diverging_training_restores_initial_state(compute_stage_losses):
    recipe = replace(BASE_RECIPE, code_epochs=1, code_rate=5.0, scale_rate=0.5)
    losses = compute_stage_losses(recipe)
    assert losses["codes"] == losses["rounding"]


def test_nan_training_step_is_rolled_back_and_logged(compute_stage_losses, monkeypatch, capsys):
    original, factors = ReconstructionLoss.compute_loss, iter([1, 1, math.nan])
    monkeypatch.setattr(
        ReconstructionLoss, "compute_loss", lambda *args: original(*args) * next(factors, 1)
    )
    losses = compute_stage_losses(replace(BASE_RECIPE, code_epochs=2))
    assert losses["codes"] <= losses["rounding"]
    assert "model.layers.0: the loss of training step 3 is not finite" in capsys.readouterr().err


def test_pipeline_logs_each_block_and_revises_the_time_left(
    narrow_llama, tmp_path, monkeypatch, capsys
):
    now, block_seconds = [0], iter([600, 1800, 600])

    def run_timed_stages(*arguments):
        now[0] += next(block_seconds)
        return run_stages(*arguments)

    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    monkeypatch.setattr(pipeline, "run_stages", run_timed_stages)
    manifest = omniquant.quantize(
        narrow_llama, "w3g32", tmp_path / "out", samples=4, seq_len=8
    ).manifest
    log = capsys.readouterr().err
    lines = re.findall(r"^Block (.*), then about (\d+) \w+ of distillation$", log, re.MULTILINE)
    times = ["10 min elapsed, about 20 min left", "40 min elapsed, about 20 min left"]
    for index, (block, time) in enumerate(
        zip(manifest.blocks, [*times, "50 min elapsed"], strict=True)
    ):
        errors = f"error {block.errors[block.kept]:.3g}"
        if block.kept != "rounding":
            errors += f" (RTN {block.errors['rounding']:.3g})"
        assert lines[index][0] == f"{index + 1}/3: {errors}, {time}"
    assert lines[0][1] != lines[1][1]
    assert re.search(
        r"^Distilling: step 1/1, validation loss [\d.]+ \(initially", log, re.MULTILINE
    )
