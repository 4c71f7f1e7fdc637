"""Compares the predicted KL divergence with that of transformers' model, one matrix at a time."""

import pytest
import torch

from omniquant.calibration.algorithms.gptq import GPTQSolver
from omniquant.calibration.config import build_calibration_config
from omniquant.calibration.distributed import CPU, ProcessGroup
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.calibration.mixed import sensitivity
from omniquant.calibration.mixed.fisher import BackwardPass
from omniquant.calibration.quantizer.qparams import QuantParams
from omniquant.models.lazy_weights import LazyWeights
from omniquant.models.loading import load_model
from tests.calibration.helpers import compute_kl_divergence
from tests.calibration.simulated_device import DEVICE, simulate_device

pytestmark = pytest.mark.usefixtures("force_float32")

INPUT_IDS = torch.randint(300, (32, 16), generator=torch.Generator().manual_seed(0))


def predict_divergences(directory, cache_directory, recipe, settings, input_ids, device=CPU):
    """Returns each matrix's KL divergence per token, in the format that ``settings`` pin."""
    config = build_calibration_config(directory, "mixed", recipe, 1, 16, 0, settings, "1GB")
    fp_model, process_group = FullPrecisionModel(LazyWeights(directory)), ProcessGroup(device)
    backward_pass = BackwardPass(fp_model, input_ids, config.scheme, process_group, cache_directory)
    candidates = config.search_space.candidates
    divergences = sensitivity.predict_divergences(backward_pass, candidates, config)
    return {matrix: values.item() / input_ids.numel() for matrix, values in divergences.items()}


@pytest.mark.parametrize(
    ("name", "seq_len"),
    # OPT has projections around its blocks. Its random biases make longer samples too noisy.
    [("llama-gqa-tied-192", 16), ("gemma2", 16), ("qwen3-moe", 16), ("opt-post-norm", 1)],
)
@torch.no_grad()
def test_predicted_divergence_matches_noise_in_one_matrix(
    get_model_directory, tmp_path, name, seq_len
):
    directory, settings = get_model_directory(name), {"transform_sites": "none", "*": "w8g32"}
    samples = INPUT_IDS.view(-1, seq_len)
    predictions = predict_divergences(directory, tmp_path, "smoothquant", settings, samples)
    model, generator = load_model(directory, torch.float32, "cpu"), torch.Generator().manual_seed(0)

    def measure_divergence(matrix, input_ids, expected_logits):
        """Adds 1/64 of the rounding noise, which changes no routing decision, and extrapolates."""
        parameters = {}
        for key in (f"{module}.weight" for module in matrix.module_names):
            groups = model.get_parameter(key).unflatten(1, (-1, 32))
            steps = (groups.amax(-1, True) - groups.amin(-1, True)) / 255
            noise = steps * (torch.rand(groups.shape, generator=generator) - 0.5)
            parameters[key] = (groups + noise / 64).flatten(1)
        logits = torch.func.functional_call(model, parameters, input_ids).logits
        return 64**2 * compute_kl_divergence(expected_logits.double(), logits.double())

    # Each batch has its own noise, because one draw can be far from the expectation.
    batches = [(input_ids, model(input_ids).logits) for input_ids in samples.chunk(16)]
    for matrix, predicted in predictions.items():
        actual = torch.stack([measure_divergence(matrix, *batch) for batch in batches]).mean()
        assert predicted == pytest.approx(actual.item(), rel=0.3), matrix.module_names[0]


def test_device_predicts_the_same_divergences_as_the_cpu(narrow_llama, tmp_path):
    arguments = (narrow_llama, tmp_path, "fast", {"*": "w6g32", "lm_head": "w3"}, INPUT_IDS[:4])
    expected = predict_divergences(*arguments)
    with simulate_device():
        assert predict_divergences(*arguments, DEVICE) == pytest.approx(expected, rel=0.01)


def test_gptq_importance_predicts_the_loss_under_another_hessian():
    generator = torch.Generator().manual_seed(0)
    inputs, other_inputs = torch.randn(2, 40, 32, generator=generator) * torch.rand(
        32, generator=generator
    )
    solver, hessian = GPTQSolver(inputs.T @ inputs), other_inputs.T @ other_inputs
    groups = torch.randn(4000, 1, 32, generator=generator)
    # A step of 0.1, and a range that clips nothing.
    qparams = QuantParams(torch.full((4000, 1, 1), 0.1), torch.full((4000, 1, 1), 128.0), 8)
    rounded = qparams.quantize(solver.compensate_errors(groups, qparams)).dequantize()
    actual = ((rounded - groups)[:, 0] @ other_inputs.T).square().sum(1).mean()
    predicted = solver.compute_importance(hessian).sum() * 0.1**2 / 12
    assert predicted.item() == pytest.approx(actual.item(), rel=0.03)
