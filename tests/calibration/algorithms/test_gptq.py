import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omniquant.calibration.algorithms import gptq
from omniquant.calibration.algorithms.embedding import quantize_vocab_matrix
from omniquant.calibration.algorithms.gptq import GPTQSolver
from omniquant.calibration.algorithms.observers import HessianAccumulator
from omniquant.calibration.distributed import CPU, SINGLE_PROCESS
from omniquant.calibration.quantizer.qparams import (
    QuantParams,
    compute_group_bounds,
    split_into_groups,
)
from omniquant.scheme import LayerFormat
from tests.calibration.simulated_device import DEVICE, simulate_device

IN_FEATURES = 160  # Two and a half panels of columns.


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def make_correlated_inputs():
    independent = torch.randn(512, IN_FEATURES) * torch.logspace(0, -2, IN_FEATURES)
    return independent @ torch.randn(IN_FEATURES, IN_FEATURES)


def run_reference_gptq(weight, hessian, scales, zero_points, qmax):
    """Optimal Brain Surgeon: inverts the Hessian of the remaining columns at every step."""
    weight, qweight = weight.copy(), np.zeros_like(weight)
    order = np.argsort(-np.diag(hessian))
    hessian = hessian + 0.01 * np.diag(hessian).mean() * np.eye(IN_FEATURES)
    for step, column in enumerate(order):
        remaining = order[step:]
        inverse = np.linalg.inv(hessian[np.ix_(remaining, remaining)])
        scale, zero_point = scales[:, column // 32], zero_points[:, column // 32]
        qweight[:, column] = np.clip(np.round(weight[:, column] / scale) + zero_point, 0, qmax)
        error = weight[:, column] - (qweight[:, column] - zero_point) * scale
        weight[:, remaining] -= np.outer(error / inverse[0, 0], inverse[0])
    return qweight


def compensate_on_device(hessian, groups, qparams, device, **options):
    """Returns the result of ``compensate_errors`` on the CPU, and the record of that call."""
    with simulate_device() as recorder:
        solver = GPTQSolver(hessian.to(device), **options)
        qparams = QuantParams(qparams.scale.to(device), qparams.zero_point.to(device), qparams.bits)
        groups = groups.to(device)
        recorder.reset()
        return solver.compensate_errors(groups, qparams).cpu(), recorder


@pytest.mark.parametrize("device", [CPU, DEVICE], ids=["substitution", "iteration"])
def test_gptq_solver_matches_the_reference_algorithm(device, monkeypatch):
    monkeypatch.setattr(gptq, "_ITERATION_PANEL_COLUMNS", 64)
    inputs, weight = make_correlated_inputs(), torch.randn(6, IN_FEATURES)
    hessian, groups = inputs.T @ inputs, split_into_groups(weight, 32)
    qparams = QuantParams.from_bounds(compute_group_bounds(groups), bits=3)
    compensated, _ = compensate_on_device(hessian, groups, qparams, device)
    matrix = qparams.quantize(compensated).to_matrix()
    expected = run_reference_gptq(
        weight.double().numpy(), hessian.double().numpy(), matrix.scales, matrix.zeros, qmax=7
    )
    np.testing.assert_array_equal(matrix.codes, expected)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    column_count=st.integers(1, 40),
    bits=st.integers(2, 8),
    coupling=st.sampled_from([0.0, 0.05, 0.3]),
    seed=st.integers(0, 1000),
)
def test_panel_iteration_equals_substitution(column_count, bits, coupling, seed):
    torch.manual_seed(seed)
    feedback = coupling * torch.randn(column_count, column_count).tril(-1) + torch.eye(column_count)
    expected = torch.randn(column_count, 5)
    actual = expected.clone()
    # The range is narrow enough that some weights are clipped.
    scale = (2 + torch.rand_like(expected)) / 2**bits
    qparams = QuantParams(scale, torch.randint_like(scale, 2**bits), bits)
    expected_errors = gptq._solve_panel_by_substitution(expected, feedback, qparams)
    actual_errors = gptq._solve_panel_by_iteration(actual, feedback, qparams)
    assert torch.equal(qparams.quantize(actual).qweight, qparams.quantize(expected).qweight)
    assert (actual_errors - expected_errors).abs().max() < 1e-5 * (1 + expected.abs().max())


def test_panel_iteration_solves_a_chain_in_which_every_column_flips_the_next():
    """The worst case, which needs one iteration for each column."""
    feedback = torch.eye(11) + torch.full((10,), 2.0).diag(-1)
    expected = torch.rand(11, 64, generator=torch.Generator().manual_seed(0)) + 100
    actual, qparams = expected.clone(), QuantParams(torch.ones(11, 64), torch.zeros(11, 64), 8)
    gptq._solve_panel_by_substitution(expected, feedback, qparams)
    gptq._solve_panel_by_iteration(actual, feedback, qparams)
    assert torch.equal(actual.round(), expected.round())


def test_gptq_solver_launches_less_than_one_kernel_per_column_on_a_device():
    in_features = 1024
    inputs = torch.randn(2048, in_features) + torch.randn(2048, 16) @ torch.randn(16, in_features)
    hessian, groups = inputs.T @ inputs, split_into_groups(torch.randn(32, in_features), 128)
    qparams = QuantParams.from_bounds(compute_group_bounds(groups), bits=3)
    actual, recorder = compensate_on_device(hessian, groups, qparams, DEVICE, shrinkage=0.13)
    assert recorder.launches.total() < in_features / 2
    assert recorder.synchronizations.total() < in_features / 50
    expected = GPTQSolver(hessian, shrinkage=0.13).compensate_errors(groups, qparams)
    assert (actual - expected).abs().max() < 1e-4


@pytest.mark.parametrize("device", [CPU, DEVICE], ids=["substitution", "iteration"])
@pytest.mark.parametrize("diagonal", [torch.zeros(IN_FEATURES), torch.arange(IN_FEATURES) % 2.0])
def test_gptq_solver_reduces_to_rtn_for_dead_channels(diagonal, device):
    groups = split_into_groups(torch.randn(4, IN_FEATURES), 32)
    qparams = QuantParams.from_bounds(compute_group_bounds(groups), bits=3)
    assert torch.equal(compensate_on_device(diagonal.diag(), groups, qparams, device)[0], groups)


def test_gptq_importance_predicts_the_final_loss():
    inputs, groups = make_correlated_inputs(), split_into_groups(torch.randn(6, IN_FEATURES), 32)
    hessian, qparams = (
        inputs.T @ inputs,
        QuantParams.from_bounds(compute_group_bounds(groups), bits=3),
    )
    solver = GPTQSolver(hessian, damping=0.01, shrinkage=0.1)
    compensated = solver.compensate_errors(groups, qparams)
    rounded = qparams.quantize(compensated).dequantize()
    damped = hessian + (0.1 * hessian.diagonal() + 0.01 * hessian.diagonal().mean()).diag()
    errors = (rounded - groups).flatten(1)
    predicted_loss = (rounded - compensated).flatten(1).square() @ solver.importance
    assert (predicted_loss / (errors @ damped * errors).sum(1) - 1).abs().max() < 1e-3


def test_hessian_downweights_outlier_tokens():
    inputs = torch.randn(512, IN_FEATURES)
    inputs[0, 7] = 30000
    accumulator = HessianAccumulator(IN_FEATURES, CPU)
    accumulator.add_batch(inputs)
    assert accumulator.hessian[7, 7] < 10 * accumulator.hessian.diagonal().median()


@pytest.mark.parametrize("in_features", [5, 192, 200, 1600])
def test_hessian_accumulated_in_panels_equals_the_full_matmul(in_features):
    inputs = torch.randn(2, 16, in_features)
    accumulator = HessianAccumulator(in_features, CPU)
    for batch in inputs:
        accumulator.add_batch(batch)
    accumulator.finalize(SINGLE_PROCESS)
    tokens = inputs.flatten(0, 1).double()
    assert (accumulator.hessian - tokens.T @ tokens).abs().max() < 1e-4


def test_vocab_matrix_with_gptq_has_lower_logit_error_and_is_exact_in_float16():
    inputs, weight = make_correlated_inputs(), torch.randn(4099, IN_FEATURES)  # Two row chunks.

    def compute_logit_error(**options):
        matrix = quantize_vocab_matrix(weight, LayerFormat(4, 32), CPU, **options)
        dequantized = torch.from_numpy(matrix.dequantize())
        assert torch.equal(dequantized.half().float(), dequantized)
        return ((dequantized - weight) @ inputs.T).square().mean()

    clipped_error = compute_logit_error(search_clipping=True, hessian=None)
    assert clipped_error < compute_logit_error(search_clipping=False, hessian=None)
    gptq_error = compute_logit_error(search_clipping=True, hessian=inputs.T @ inputs)
    assert gptq_error < 0.6 * clipped_error
