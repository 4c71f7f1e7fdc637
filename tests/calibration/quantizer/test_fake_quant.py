import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omniquant.calibration.quantizer.fake_quant import dequantize_ste, fake_quantize
from omniquant.calibration.quantizer.qparams import QuantParams, compute_group_bounds


@pytest.fixture(autouse=True, scope="module")
def force_float32():
    """Overrides the shared fixture, because Hypothesis rejects function-scoped fixtures."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
        yield


def round_ste(values):
    return values + (values.round() - values).detach()


def assert_values_and_gradients_match(actual, expected, leaves):
    assert (actual - expected).abs().max() < 1e-5
    grad_output = torch.randn_like(actual)
    gradients = (torch.autograd.grad(output, leaves, grad_output) for output in (actual, expected))
    for actual_grad, expected_grad in zip(*gradients, strict=True):
        assert (actual_grad - expected_grad).abs().max() <= 1e-4 * expected_grad.abs().max()


@settings(derandomize=True, deadline=None, max_examples=20)
@given(bits=st.integers(2, 8), clip_ratio=st.floats(0.3, 0.9), seed=st.integers(0, 99))
def test_fake_quant_values_and_gradients_match_the_paper_formula(bits, clip_ratio, seed):
    torch.manual_seed(seed)
    groups, qmax = torch.randn(5, 2, 32), 2**bits - 1
    qparams = QuantParams.from_bounds(compute_group_bounds(groups) * clip_ratio, bits)
    scale, zero_point, quantized = qparams.scale, qparams.zero_point, qparams.quantize(groups)
    dequantized = quantized.dequantize().flatten(1)
    assert torch.equal(fake_quantize(groups, qparams), dequantized)
    assert torch.equal(dequantize_ste(quantized.to_uint8().qweight, qparams), dequantized)

    leaves = [tensor.requires_grad_() for tensor in (groups, scale, zero_point)]
    qweight = round_ste(groups / scale + zero_point)
    qweight = qweight.where((qweight >= 0) & (qweight <= qmax), qweight.detach().clamp(0, qmax))
    expected = ((qweight - zero_point) * scale).flatten(1)
    assert_values_and_gradients_match(fake_quantize(groups, qparams), expected, leaves)

    unrounded = (torch.rand_like(groups) * qmax).requires_grad_()
    expected = ((round_ste(unrounded) - zero_point) * scale).flatten(1)
    actual = dequantize_ste(unrounded, qparams)
    assert_values_and_gradients_match(actual, expected, [unrounded, scale])
