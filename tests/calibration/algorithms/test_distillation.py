import pytest
import torch

import omniquant
from omniquant.calibration.algorithms.distillation import DistillationLoss
from omniquant.models.loading import load_model
from tests.calibration.helpers import compute_kl_divergence

pytestmark = pytest.mark.usefixtures("force_float32")


@pytest.fixture(scope="module")
def teacher(narrow_llama):
    return load_model(narrow_llama, torch.float32, "cpu")


@pytest.fixture
def run_distillation(narrow_llama, text_file, tmp_path, recorded_runs):
    """A function that quantizes with distillation, and returns the checkpoint and its samples."""

    def quantize_model(scheme, **settings):
        options = {"data": text_file, "samples": 32, "seq_len": 32, "recipe": "gptq"}
        options["settings"] = {"distillation_epochs": 1, "step_tokens": 128} | settings
        output = tmp_path / str(len(recorded_runs))
        checkpoint = omniquant.quantize(narrow_llama, scheme, output, **options)
        return checkpoint, recorded_runs[-1]["input_ids"]

    return quantize_model


@pytest.mark.parametrize("scheme", ["w2g32", "w3_sym_h16", "w2a6", "w5"])
def test_distillation_record_matches_the_stored_models(teacher, run_distillation, scheme):
    learning_rate = 0.002 if scheme == "w5" else 0.02
    distilled, input_ids = run_distillation(scheme, distillation_rate=learning_rate)
    undistilled, _ = run_distillation(scheme, distillation_epochs=0)
    validation_ids = input_ids[:2]

    def compute_validation_kl(checkpoint):
        logits = load_model(checkpoint.path, torch.float32, "cpu")(validation_ids).logits
        return compute_kl_divergence(teacher(validation_ids).logits, logits).item()

    before, after = compute_validation_kl(undistilled), compute_validation_kl(distilled)
    record = distilled.manifest.distillation
    assert (record.before, record.after) == pytest.approx((before, after), rel=0.01)
    assert after < 0.95 * before
    layer = "model.layers.1.mlp.up_proj"
    assert (distilled.matrix(layer).codes == undistilled.matrix(layer).codes).all()


def test_distillation_loss_has_the_kl_gradient(teacher, run_distillation, monkeypatch):
    original, steps = DistillationLoss.compute_loss, []

    def compute_and_record(self, parameters, sample_indices):
        first_block = parameters(0)
        loss = original(
            self, lambda index: parameters(index) if index else first_block, sample_indices
        )
        weight = first_block["self_attn.v_proj.weight"]
        steps.append((sample_indices, *torch.autograd.grad(loss, weight, retain_graph=True)))
        return loss

    monkeypatch.setattr(DistillationLoss, "compute_loss", compute_and_record)
    checkpoint, input_ids = run_distillation("w3g32", distillation_epochs=0.01, distillation_rate=0)
    ((sample_indices, actual),) = steps
    student, batch = load_model(checkpoint.path, torch.float32, "cpu"), input_ids[sample_indices]
    weight = student.model.layers[0].self_attn.v_proj.weight.requires_grad_()
    divergence = compute_kl_divergence(teacher(batch).logits, student(batch).logits)
    (expected,) = torch.autograd.grad(divergence, weight)
    assert (actual - expected).abs().max() < 1e-3 * expected.abs().max()


def test_distillation_is_reverted_if_it_diverges(run_distillation):
    diverged, _ = run_distillation("w3", distillation_rate=2)
    undistilled, _ = run_distillation("w3", distillation_epochs=0)
    assert diverged.manifest.files == undistilled.manifest.files
