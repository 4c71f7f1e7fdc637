import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from omniquant.calibration.distributed import CPU
from omniquant.calibration.execution.cpu_attention import compute_blocked_attention
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.models.lazy_weights import LazyWeights
from omniquant.models.loading import load_model
from tests.tiny_models import TORCH_ONLY_MODELS


@pytest.mark.parametrize("seq_len", [1, 127, 128, 129, 300])
@pytest.mark.parametrize(("num_kv_heads", "scaling"), [(1, None), (2, 1.0), (6, 0.1)])
def test_blocked_attention_matches_sdpa_outputs_and_gradients(seq_len, num_kv_heads, scaling):
    torch.manual_seed(seq_len)
    head_counts = (6, num_kv_heads, num_kv_heads)
    qkv = [torch.randn(2, count, seq_len, 8, requires_grad=True) for count in head_counts]
    actual, _ = compute_blocked_attention(None, *qkv, None, scaling=scaling)
    expected = scaled_dot_product_attention(*qkv, is_causal=True, scale=scaling, enable_gqa=True)
    expected, grad_output = expected.transpose(1, 2), torch.randn(actual.shape)
    assert (actual - expected).abs().max() < 1e-5
    gradients = (torch.autograd.grad(output, qkv, grad_output) for output in (actual, expected))
    for actual_gradient, expected_gradient in zip(*gradients, strict=True):
        assert (actual_gradient - expected_gradient).abs().max() < 1e-4


@pytest.mark.parametrize(
    "name", ["sliding", *(name for name in TORCH_ONLY_MODELS if "opt" in name or "falcon" in name)]
)
@torch.no_grad()
def test_blocked_attention_keeps_masks_in_bfloat16(get_model_directory, monkeypatch, name):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    directory = get_model_directory(name)
    input_ids = torch.randint(300, (2, 40), generator=torch.Generator().manual_seed(0))
    fp_model = FullPrecisionModel(LazyWeights(directory))
    hidden_states = fp_model.embed_input_ids(
        input_ids, fp_model.read_weight(fp_model.embedding_name)
    )
    for index, block in enumerate(fp_model.create_runners(40, CPU)):
        hidden_states = block(fp_model.read_block_parameters(index, CPU), hidden_states)
    actual = torch.cat([*fp_model.iter_head_inputs(hidden_states, CPU)])
    expected = load_model(directory, torch.float32, CPU).base_model(input_ids).last_hidden_state
    assert (actual - expected.flatten(0, 1)).abs().max() < 0.2
