import pytest
import torch
from transformers import AutoModelForCausalLM

import omniquant
from omniquant.calibration import data, pipeline
from omniquant.calibration.algorithms.distillation import StudentModel
from omniquant.calibration.execution import overflow
from omniquant.errors import OmniQuantError
from omniquant.models.loading import load_model
from omniquant.testing import save_tiny_model
from tests.tiny_models import save_modified_copy, save_overflowing_model

OPTIONS = {"recipe": "fast", "samples": 8, "seq_len": 32, "device": "cpu"}


@pytest.fixture(scope="module")
def overflowing_model(tmp_path_factory):
    return save_overflowing_model(tmp_path_factory.mktemp("fp_model"))


def test_overflow_is_rejected_before_generating_samples(overflowing_model, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "sample_windows", lambda *_, **__: pytest.fail("generated samples"))
    with pytest.raises(OmniQuantError, match=r"layers\.0 reaches .*use -q w4g32_h16_bf16\.$"):
        omniquant.quantize(overflowing_model, "w4g32_h16", tmp_path / "out", **OPTIONS)


@pytest.mark.parametrize("module", ["model.layers.1.self_attn.q_proj", "model.norm"])
def test_overflow_in_inner_activations_or_logits_is_rejected_before_training(
    llama, text_file, tmp_path, monkeypatch, module
):
    monkeypatch.setattr(pipeline, "run_stages", lambda *_: pytest.fail("ran the stages"))
    model = save_modified_copy(
        llama, tmp_path / "fp_model", lambda tensors: tensors[f"{module}.weight"].mul_(5e4)
    )
    with pytest.raises(OmniQuantError, match="use -q w4_bf16"):
        omniquant.quantize(model, "w4", tmp_path / "out", data=text_file, **OPTIONS)


def test_overflow_during_calibration_keeps_only_the_journal(
    overflowing_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(overflow, "check_absmax", lambda *_: None)  # Only the initial checks.
    with pytest.raises(OmniQuantError, match="use -q w4g32_bf16"):
        omniquant.quantize(overflowing_model, "w4g32", tmp_path / "out", **OPTIONS)
    kept_files = [path.name for path in tmp_path.rglob("[!.]*") if path.is_file()]
    assert kept_files == ["journal.json"]


def test_overflow_that_distillation_causes_is_rejected(
    narrow_llama, text_file, tmp_path, monkeypatch
):
    layer = "mlp.down_proj"

    def quantize_amplified(name, factor):
        def amplify_output(tensors):
            tensors[f"model.layers.2.{layer}.weight"] *= factor

        model = save_modified_copy(narrow_llama, tmp_path / name, amplify_output)
        options = {"recipe": "gptq", "samples": 2, "seq_len": 8, "data": text_file}
        settings = {"distillation_epochs": 1, "distillation_rate": 0, "compensate": False}
        output = tmp_path / f"{name}-out"
        return omniquant.quantize(model, "w4_h16", output, **options, settings=settings).manifest

    factor = 4096 * 40000 / quantize_amplified("probe", 4096).peak_activation
    assert quantize_amplified("in-range", factor).peak_activation > 65504 / 2
    original = StudentModel.export_block

    def export_with_doubled_scales(student, index):
        block = original(student, index)
        block.weights[layer].qparams.scale.mul_(2)
        return block

    monkeypatch.setattr(StudentModel, "export_block", export_with_doubled_scales)
    with pytest.raises(OmniQuantError, match=r"layers\.2 reaches .*use -q w4_h16_bf16"):
        quantize_amplified("doubled", factor)


@pytest.mark.parametrize("scheme", ["w4g32_bf16", "w4g32_h16_bf16"])
@torch.no_grad()
def test_bf16_scheme_calibrates_a_model_that_overflows_float16(overflowing_model, tmp_path, scheme):
    checkpoint = omniquant.quantize(overflowing_model, scheme, tmp_path / "out", **OPTIONS)
    assert checkpoint.manifest.peak_activation > 65504
    for block in checkpoint.manifest.blocks:
        assert block.errors[block.kept] < block.errors["rounding"]
    unquantized_names = ["model.norm.weight", "model.layers.1.input_layernorm.weight"]
    for name in unquantized_names + ["lm_head.weight"] * ("h16" in scheme):
        stored = torch.from_numpy(checkpoint.tensor(name))
        assert torch.equal(stored.bfloat16().float(), stored)

    def compute_logit_error(model_directory, quantized):
        input_ids = torch.arange(256).view(4, 64)
        quantized_model = AutoModelForCausalLM.from_pretrained(quantized.path)
        assert quantized_model.dtype == getattr(torch, quantized.scheme.dtype)
        expected = load_model(model_directory, torch.float32, "cpu")(input_ids).logits
        return (quantized_model(input_ids).logits - expected).norm()

    # This model computes the same function, with activations that fit in float16.
    reference_model = save_tiny_model(tmp_path / "reference", "llama")
    float16_scheme = scheme.removesuffix("_bf16")
    reference = omniquant.quantize(reference_model, float16_scheme, tmp_path / "f16", **OPTIONS)
    reference_error = compute_logit_error(reference_model, reference)
    assert compute_logit_error(overflowing_model, checkpoint) < 1.1 * reference_error
