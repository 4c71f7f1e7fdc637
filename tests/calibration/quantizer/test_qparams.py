import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omniquant.calibration.quantizer.clip_search import search_clip_ratios
from omniquant.calibration.quantizer.qparams import (
    QuantParams,
    compute_group_bounds,
    round_scale_up,
)


def make_random_groups(seed, row_count=16):
    return torch.randn(row_count, 2, 32, generator=torch.Generator().manual_seed(seed))


def round_up_to_float16(values):
    nearest = values.astype(np.float16)
    return np.where(nearest < values, np.nextafter(nearest, np.float16(np.inf)), nearest)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_qparams_match_the_paper_formula(bits):
    groups, (beta, gamma), qmax = make_random_groups(bits), (0.75, 0.875), 2**bits - 1
    bounds = compute_group_bounds(groups) * torch.tensor([beta, gamma]).view(2, 1, 1, 1)
    matrix = QuantParams.from_bounds(bounds, bits).quantize(groups).to_matrix()

    weights = groups.numpy().astype(float)
    scale = round_up_to_float16((gamma * weights.max(-1) - beta * weights.min(-1)) / qmax)
    zero_point = -np.round(beta * weights.min(-1) / scale)
    qweight = np.clip(np.round(weights / scale[..., None]) + zero_point[..., None], 0, qmax)
    np.testing.assert_array_equal(matrix.scales, scale)
    np.testing.assert_array_equal(matrix.zeros, zero_point)
    np.testing.assert_array_equal(matrix.codes, qweight.reshape(16, 64))


@settings(derandomize=True, deadline=None)
@given(
    bits=st.sampled_from([2, 3, 4, 6]),
    std=st.sampled_from([0, 1e-9, 1e-4, 1, 300]),
    mean=st.sampled_from([0, 1e-7, 5, -5]),
    seed=st.integers(0, 99),
)
def test_qparams_round_constant_one_sided_and_tiny_groups_to_nearest(bits, std, mean, seed):
    groups = make_random_groups(seed) * std + mean
    quantized = QuantParams.from_bounds(compute_group_bounds(groups), bits).quantize(groups)
    matrix, dequantized = quantized.to_matrix(), quantized.dequantize()
    assert max(matrix.codes.max(), matrix.zeros.max()) < 2**bits
    assert matrix.scales.min() >= 2.0**-14
    np.testing.assert_array_equal(matrix.dequantize(), dequantized.flatten(1).numpy())
    assert ((dequantized - groups).abs() / quantized.qparams.scale).max() <= 0.5001


@pytest.mark.parametrize("bits", [4, 6])
def test_reduced_precision_scale_has_exact_float16_multiples(bits):
    exact_scales = torch.logspace(-4, 2, 1000)
    scales = round_scale_up(exact_scales, precision=11 - bits)
    assert (scales >= exact_scales).all()
    assert (scales / exact_scales).max() <= 1 + 2.0 ** (bits - 10)
    multiples = scales[:, None] * torch.arange(2**bits)
    assert torch.equal(multiples.half().float(), multiples)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_clip_search_is_close_to_exhaustive_search(bits):
    groups, importance = make_random_groups(0, row_count=128), torch.linspace(0.01, 1, 64) ** 3

    def compute_errors(clip_ratios):
        qparams = QuantParams.from_bounds(compute_group_bounds(groups) * clip_ratios, bits)
        squared_errors = (qparams.quantize(groups).dequantize() - groups).square()
        return (squared_errors * importance.view(2, 32)).sum(-1)

    errors = compute_errors(search_clip_ratios(groups, importance, bits))
    assert (errors <= compute_errors(1)).all()

    candidates = torch.cartesian_prod(*[torch.linspace(0.35, 1, 14)] * 2).view(-1, 2, 1, 1, 1)
    min_errors = torch.stack([compute_errors(candidate) for candidate in candidates]).amin(0)
    assert errors.sum() <= 1.1 * min_errors.sum()
