"""Calibrates on a simulated device, and checks what would make a GPU wait for the host."""

import importlib
from collections import defaultdict

import pytest

import omniquant
from omniquant.calibration.algorithms.distillation import DistillationLoss
from omniquant.calibration.planning.placement import PlacementPlan
from omniquant.calibration.training.loss import ReconstructionLoss
from tests.calibration.simulated_device import DEVICE, simulate_device
from tests.tiny_models import save_named_model

pytestmark = pytest.mark.usefixtures("force_float32")

SEQ_LEN = 7
SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
SHAPE |= {"num_hidden_layers": 1}
# An epoch has three steps, and is validated only at its end.
OPTIONS = {"samples": 4, "seq_len": SEQ_LEN}
SETTINGS = {"self_share": 0, "step_tokens": 1, "code_epochs": 1}


@pytest.fixture
def quantize_on_device(text_file, tmp_path, monkeypatch):
    """A function that checks a run on the device against one on the CPU.

    It returns the recorder, and for each training run the synchronization count at every step.
    """

    def quantize_and_compare(model, scheme, **settings):
        options = OPTIONS | {"data": text_file, "settings": SETTINGS | settings}
        expected = omniquant.quantize(model, scheme, tmp_path / "cpu", device="cpu", **options)
        module = importlib.import_module("omniquant.calibration.quantize")
        monkeypatch.setattr(module, "resolve_torch_device", lambda _: DEVICE)
        counts_by_run = defaultdict(list)
        for loss_class in (ReconstructionLoss, DistillationLoss):

            def record_step(self, parameters, indices, original=loss_class.compute_loss):
                # The batches of an epoch are views of one tensor.
                counts_by_run[indices._base].append(recorder.synchronizations.total())
                return original(self, parameters, indices)

            monkeypatch.setattr(loss_class, "compute_loss", record_step)
        with simulate_device() as recorder:
            actual = omniquant.quantize(model, scheme, tmp_path / "device", **options)
        for actual_block, block in zip(
            actual.manifest.blocks, expected.manifest.blocks, strict=True
        ):
            assert actual_block.errors == pytest.approx(block.errors, rel=0.02)
        assert actual.manifest.distillation.after == pytest.approx(
            expected.manifest.distillation.after, rel=0.02
        )
        return recorder, list(counts_by_run.values())

    return quantize_and_compare


def select_hidden_states(shapes):
    """Returns the ``shapes`` of samples, or of flattened samples, at any width."""
    return [shape for shape in shapes if len(shape) > 1 and shape[-2] % SEQ_LEN == 0]


@pytest.mark.parametrize(
    ("name", "overrides", "scheme", "settings"),
    [
        ("llama-gqa-tied-192", {"num_hidden_layers": 2}, "w3g32", {}),
        # Also trains LWC and LET, with shifts, and has a projection before the LM head.
        (
            "opt-post-norm",
            {"ffn_dim": 32, "word_embed_proj_dim": 64},
            "w4a8_h16",
            {"clipping_epochs": 1},
        ),
    ],
    ids=["llama", "opt"],
)
def test_device_keeps_hidden_states_and_trains_without_synchronizing(
    quantize_on_device, tmp_path, name, overrides, scheme, settings
):
    model = save_named_model(tmp_path / "model", name, **SHAPE | overrides)
    recorder, counts_by_run = quantize_on_device(model, scheme, **settings)
    assert len(counts_by_run) == 3
    for counts in counts_by_run:
        assert counts == [counts[0]] * 3
    assert not select_hidden_states(recorder.downloaded_shapes)


def test_device_trains_on_hidden_states_that_are_offloaded(
    quantize_on_device, tmp_path, monkeypatch
):
    monkeypatch.setattr(PlacementPlan, "hidden_state_device", None)
    monkeypatch.setattr(PlacementPlan, "qweight_device", None)
    model = save_named_model(tmp_path / "model", "mixtral", **SHAPE, num_local_experts=2)
    recorder, counts_by_run = quantize_on_device(model, "w3g32_h16")
    # This also shows that the recorder detects what the other test rules out.
    assert select_hidden_states(recorder.downloaded_shapes)
    assert all(counts[0] < counts[1] for counts in counts_by_run)
