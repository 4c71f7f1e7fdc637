import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from omniquant.architecture import Architecture
from omniquant.calibration.algorithms import attention
from omniquant.calibration.algorithms.attention import AttentionStatistics, RowCompensator
from omniquant.calibration.distributed import CPU, SINGLE_PROCESS
from omniquant.calibration.execution.block_runner import create_block_runners
from omniquant.calibration.quantizer.qparams import QuantParams, split_into_groups
from omniquant.calibration.recipes import RECIPES
from omniquant.calibration.stages import run_stages
from omniquant.calibration.training.loss import ReconstructionLoss
from omniquant.scheme import Scheme

pytestmark = pytest.mark.usefixtures("force_float32")

SEQ_LEN = 16


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def round_rows(rows, row_indices):
    """Rounds to a step that depends on the row's index, in a range that clips nothing."""
    scale = 0.125 + row_indices[:, None, None] / 4096
    qparams = QuantParams(scale, torch.full_like(scale, 128), 8)
    groups = split_into_groups(rows, rows.shape[1]).clone()
    return groups, qparams.quantize(groups).to_uint8()


def make_row_hessians(head_count, head_dim):
    gradients = torch.randn(head_count, 3, head_dim)
    return gradients.mT @ gradients + 0.1 * torch.eye(head_dim)


def compute_row_loss(errors, hessians):
    errors = errors.view(*hessians.shape[:2], -1)
    return (errors * (hessians @ errors)).sum().item()


def run_reference_compensation(weight, hessian, first_row):
    """One head. Each panel minimizes the loss given the total errors of all earlier panels."""
    squared_norms = np.square(weight).sum(1)
    importance = np.diag(hessian) * squared_norms
    hessian = hessian + np.diag((0.2 * importance + 0.01 * importance.mean()) / squared_norms)
    order, size = np.argsort(-importance, kind="stable"), -(-len(weight) // 4)
    unrounded, rounded = weight.copy(), weight.copy()
    for start in range(0, len(weight), size):
        done, remaining = order[:start], order[start:]
        gradient = hessian[np.ix_(remaining, done)] @ (rounded - weight)[done]
        optimum = weight[remaining] - np.linalg.solve(
            hessian[np.ix_(remaining, remaining)], gradient
        )
        panel = remaining[:size]
        steps = 0.125 + (first_row + panel[:, None]) / 4096
        unrounded[panel] = optimum[:size]
        rounded[panel] = np.round(optimum[:size] / steps) * steps
    return unrounded, rounded


@settings(max_examples=25, deadline=None, derandomize=True)
@given(head_count=st.integers(1, 3), head_dim=st.integers(1, 18), seed=st.integers(0, 1000))
def test_row_compensation_matches_the_reference_algorithm(head_count, head_dim, seed):
    torch.manual_seed(seed)
    weight = torch.randn(head_count * head_dim, 8) * (0.5 + torch.rand(head_count * head_dim, 1))
    hessians = make_row_hessians(head_count, head_dim)
    unrounded, quantized = RowCompensator(weight, hessians).quantize_weight(round_rows)
    for head, hessian in enumerate(hessians.double().numpy()):
        rows = slice(head * head_dim, (head + 1) * head_dim)
        expected = run_reference_compensation(weight[rows].double().numpy(), hessian, rows.start)
        actual = (unrounded[rows, 0], quantized.dequantize()[rows, 0])
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def test_predicted_loss_ratio_bounds_the_measured_ratio():
    weight, hessians = torch.randn(64, 2048), make_row_hessians(4, 16)
    compensator = RowCompensator(weight, hessians)
    results = (compensator.quantize_weight(round_rows), round_rows(weight, torch.arange(64)))
    loss, baseline = (
        compute_row_loss(quantized.dequantize()[:, 0] - weight, hessians)
        for _, quantized in results
    )
    # The prediction includes the damping, which no compensation reduces.
    assert loss / baseline < compensator.predict_loss_ratio() < 0.6
    diagonal = torch.diag_embed(hessians.diagonal(0, 1, 2))
    assert RowCompensator(weight, diagonal).predict_loss_ratio() == 1


def test_wide_heads_are_solved_after_the_thread_count_is_set():
    """In a subprocess, because a failure in MKL hangs, and the thread count is global."""
    program = """
import torch
from omniquant.calibration.algorithms.attention import RowCompensator
torch.manual_seed(0)
gradients, weight = torch.randn(8, 600, 512), torch.randn(4096, 64)
for thread_count in (1, 2):
    torch.set_num_threads(thread_count)
    print(RowCompensator(weight, gradients.mT @ gradients).predict_loss_ratio().item())
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    expected, actual = map(float, output.split())
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("gradient", [0, torch.inf, torch.nan])
def test_unusable_gradients_leave_plain_gptq(gradient):
    weight = torch.randn(16, 8)
    weight[3] = 0
    statistics = AttentionStatistics({"layer": weight}, 8, SEQ_LEN)
    statistics.add_inputs(torch.randn(2, SEQ_LEN, 8))
    statistics.add_gradients({"layer": torch.full((2, SEQ_LEN, 16), float(gradient))})
    statistics.finalize(SINGLE_PROCESS)
    statistics.add_sink_to_hessian(hessian := torch.eye(8))
    unrounded, _ = statistics.create_row_compensator("layer").quantize_weight(round_rows)
    assert torch.equal(hessian, torch.eye(8))
    assert torch.equal(unrounded[:, 0], weight)


@pytest.mark.parametrize(("gradient", "expected_weight"), [(0.5, 1), (3, 9), (100, 4 * SEQ_LEN)])
def test_first_token_is_weighted_by_its_squared_gradient(gradient, expected_weight):
    inputs, gradients = torch.randn(3, SEQ_LEN, 8), torch.ones(3, SEQ_LEN, 4)
    gradients[:, 0] = gradient
    statistics = AttentionStatistics({"layer": torch.randn(4, 8)}, 4, SEQ_LEN)
    statistics.add_inputs(inputs)
    statistics.add_gradients({"layer": gradients})
    statistics.add_sink_to_hessian(hessian := torch.einsum("sti,stj->ij", inputs, inputs))
    weights = torch.tensor([expected_weight] + [1.0] * (SEQ_LEN - 1))
    expected = torch.einsum("t,sti,stj->ij", weights, inputs, inputs)
    torch.testing.assert_close(hessian, expected, rtol=1e-4, atol=1e-4)


@pytest.fixture
def llama_block(llama):
    """The loss of a block without an MLP, on inputs with a few dominant directions."""
    model = AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)
    architecture = Architecture.from_config(model.config.to_dict())
    block = create_block_runners(model, architecture, SEQ_LEN, CPU)[0]
    block.module.mlp.down_proj.weight.zero_()
    inputs = torch.randn(129, SEQ_LEN, 4) @ torch.randn(4, architecture.hidden_size)
    inputs += 0.5 * torch.randn_like(inputs)
    parameters = block.module.state_dict()
    loss = ReconstructionLoss(block, inputs, [block(parameters, inputs)], balance_tokens=True)
    return SimpleNamespace(architecture=architecture, parameters=parameters, loss=loss)


@torch.no_grad()
def test_row_hessians_predict_the_loss_of_an_output_error(llama_block):
    """Adds independent noise to each token's query, in one direction of one head at a time."""
    loss, parameters, layer = llama_block.loss, llama_block.parameters, "self_attn.q_proj"
    sites = llama_block.architecture.get_sites(0)
    (statistics,) = attention.measure_attention_gradients(sites, parameters, loss).values()
    hessians, indices = statistics._row_hessians[layer], slice(8, None)
    inputs, module = loss.inputs[indices], loss.block.module.get_submodule(layer)
    expected_outputs = loss.block(parameters, inputs)
    for head, hessian in enumerate(hessians):
        directions = torch.zeros(hessians.shape[:2])
        directions[head] = 0.01 * torch.randn(len(hessian))
        noise = torch.randn(*inputs.shape[:2], 1).sign() * directions.flatten()
        with module.register_forward_hook(lambda _, __, output, noise=noise: output + noise):
            errors = loss.block(parameters, inputs) - expected_outputs
        actual = (errors * loss.get_token_scales(indices)[..., None]).square().sum()
        assert directions[head] @ hessian @ directions[head] == pytest.approx(actual, rel=0.25)


@pytest.mark.parametrize("clipping_epochs", [0, 1], ids=["searched", "learned"])
def test_attention_aware_gptq_lowers_the_block_loss(llama_block, clipping_epochs):
    def compute_loss(attention_aware):
        recipe = replace(RECIPES["gptq"], attention_aware=attention_aware)
        if clipping_epochs:
            recipe = replace(recipe, clipping_start="search", clipping_epochs=clipping_epochs)
        arguments = (dict(llama_block.parameters), llama_block.loss, llama_block.architecture)
        stages = dict(run_stages(0, *arguments, Scheme(3, 64), recipe, torch.Generator()))
        return llama_block.loss.compute_validation_loss(stages["compensation"].dequantize())

    assert compute_loss(True) < 0.95 * compute_loss(False)
