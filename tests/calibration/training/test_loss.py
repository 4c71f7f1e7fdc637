import pytest
import torch

from omniquant.calibration.training.loss import ReconstructionLoss


@pytest.mark.parametrize(("outlier_target", "outlier_output"), [(1000, 1900), (1, 1000)])
def test_reconstruction_loss_downweights_outlier_tokens(outlier_target, outlier_output):
    targets, outputs = torch.ones(1, 1000, 8), torch.full((1, 1000, 8), 1.2)
    targets[0, 0], outputs[0, 0] = outlier_target, outlier_output

    def compute_loss(balance_tokens):
        loss = ReconstructionLoss(lambda _, inputs: inputs, outputs, [targets], balance_tokens)
        return loss.compute_loss({}, torch.tensor([0])).item()

    assert compute_loss(balance_tokens=True) == pytest.approx(0.2**2, rel=0.4)
    relative_mse = (outputs - targets).square().mean() / targets.square().mean()
    assert compute_loss(balance_tokens=False) == pytest.approx(relative_mse.item(), rel=1e-4)
