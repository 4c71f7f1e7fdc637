"""Validation samples select among results, and must contribute to none of them."""

import pytest
import torch

import omniquant
from omniquant.calibration.algorithms.distillation import DistillationLoss
from omniquant.calibration.pipeline import CalibrationLoop
from omniquant.calibration.training.loss import ReconstructionLoss, get_validation_indices
from tests.tiny_models import save_named_model


@pytest.fixture
def quantize_samples(tmp_path_factory, text_file, monkeypatch):
    """A function that calibrates on the given token ids, and returns the manifest."""
    original = CalibrationLoop.__init__

    def quantize_model(model, input_ids, **settings):
        monkeypatch.setattr(
            CalibrationLoop,
            "__init__",
            lambda self, fp_model, placement, _, *rest: original(
                self, fp_model, placement, input_ids, *rest
            ),
        )
        options = {"samples": len(input_ids), "seq_len": input_ids.shape[1], "data": text_file}
        options["settings"] = {"self_share": 0} | settings
        output = tmp_path_factory.mktemp("run") / "out"
        return omniquant.quantize(model, "w3g32", output, device="cpu", **options).manifest

    return quantize_model


def test_weights_do_not_depend_on_validation_samples(narrow_llama, quantize_samples, monkeypatch):
    # Each validation loss is lower than the one before, so selection always takes the last result.
    losses = iter(range(1000, 0, -1))
    for loss_class in (ReconstructionLoss, DistillationLoss):
        monkeypatch.setattr(loss_class, "compute_validation_loss", lambda *_: float(next(losses)))
    input_ids = torch.randint(300, (5, 16), generator=torch.Generator().manual_seed(0))
    settings = {"clipping_start": "search", "clipping_epochs": 1, "code_epochs": 1}
    expected = quantize_samples(narrow_llama, input_ids, **settings)
    input_ids[get_validation_indices(len(input_ids))] = 7
    assert quantize_samples(narrow_llama, input_ids, **settings).files == expected.files
    input_ids[-1, -1] += 1
    assert quantize_samples(narrow_llama, input_ids, **settings).files != expected.files


def test_expert_with_only_validation_tokens_is_reported_as_unrouted(quantize_samples, tmp_path):
    model = save_named_model(
        tmp_path / "model", "mixtral", num_experts_per_tok=1, num_hidden_layers=1
    )
    # The training sample repeats one token, so all of it is routed to the same one of four experts.
    input_ids = torch.stack([torch.arange(32), torch.full((32,), 7)])
    manifest = quantize_samples(model, input_ids, code_epochs=0, distillation_epochs=0)
    assert len(manifest.blocks[0].idle_experts) == 3
