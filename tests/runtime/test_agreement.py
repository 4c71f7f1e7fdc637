"""Compares compiled models with the same weights in PyTorch."""

import numpy as np
import pytest
import torch

import omniquant
from omniquant.models.loading import load_model
from omniquant.runtime.loading import Model
from omniquant.testing import save_tiny_model
from tests.tiny_models import EDGE_CASE_MODELS, save_named_model, save_overflowing_model

LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 4.0}
MODELS = EDGE_CASE_MODELS | {
    "llama-biases-linear-rope-narrow-heads": (
        "llama",
        {
            "hidden_size": 96,
            "head_dim": 24,
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": LINEAR_ROPE,
        },
    )
}
SCHEMES = ["w3g128", "w4", "w2g64_h16", "w4g32", "w3g64", "w2g128"]
TOKEN_IDS = np.random.default_rng(0).integers(300, size=300).tolist()
CONTEXT_LENGTH = 320


def quantize_rtn(model_directory, scheme, parent_directory):
    return omniquant.quantize(model_directory, scheme, parent_directory / "out", recipe="rtn")


def compute_log_probabilities(logits):
    return torch.as_tensor(np.array(logits)).double().log_softmax(-1)


def compare_with_torch(model_directory):
    """Returns the KL divergence at each position, and the difference between the mean losses."""
    engine = Model.open(model_directory).load_engine("cpu", CONTEXT_LENGTH)
    with torch.no_grad():
        reference = load_model(model_directory, torch.float32, "cpu")
        expected = compute_log_probabilities(reference(torch.tensor([TOKEN_IDS])).logits[0].numpy())

    # As in a conversation: a prompt, a second prompt on its KV cache, then decode steps.
    logits = [*engine.compute_logits(TOKEN_IDS[:13]), *engine.compute_logits(TOKEN_IDS[13:260])]
    logits += [engine.compute_next_logits([token_id]) for token_id in TOKEN_IDS[260:]]
    engine.truncate(21)
    logits.append(engine.compute_next_logits(TOKEN_IDS[21:40]))

    actual, expected = compute_log_probabilities(logits), torch.cat([expected, expected[39:40]])
    divergences = (expected.exp() * (expected - actual)).sum(-1)
    actual_loss, expected_loss = (-x[range(299), TOKEN_IDS[1:]].mean() for x in (actual, expected))
    return divergences, abs(actual_loss - expected_loss)


def assert_agrees_with_torch(model_directory):
    """Returns the maximum KL divergence."""
    divergences, loss_difference = compare_with_torch(model_directory)
    print(f"mean KL {divergences.mean():.2g}, maximum {divergences.max():.2g}")
    assert divergences.mean() < 0.005
    assert divergences.max() < 0.05
    assert loss_difference < np.log(1.005)
    return divergences.max()


def record_compiled_topk_ids(model_directory, token_ids, top_k):
    """Returns the experts that the compiled routers select, as [blocks, tokens, top_k]."""
    engine, topk_ids = Model.open(model_directory).load_engine("cpu", CONTEXT_LENGTH), []

    def record_call(function, name, before_run, result, *arguments):
        if not before_run and not name.startswith("vm.builtin"):
            topk_ids.extend(
                tensor.numpy()
                for tensor in arguments
                if hasattr(tensor, "numpy")
                and (str(tensor.dtype), tuple(tensor.shape)) == ("int32", (len(token_ids), top_k))
            )
        return 0  # Execute the call as usual.

    engine.vm.set_instrument(record_call)
    engine.compute_next_logits(token_ids)
    return np.stack(topk_ids)


def record_torch_router_logits(model_directory, token_ids):
    """Returns the router logits in PyTorch, as [blocks, tokens, experts]."""
    model, router_logits = load_model(model_directory, torch.float32, "cpu"), []
    for block in model.model.layers:
        block.mlp.gate.register_forward_pre_hook(
            lambda router, inputs: router_logits.append(inputs[0] @ router.weight.T)
        )
    with torch.no_grad():
        model(torch.tensor([token_ids]))
    return torch.stack(router_logits).reshape(len(router_logits), len(token_ids), -1).numpy()


@pytest.mark.parametrize(("name", "scheme"), list(zip(MODELS, SCHEMES, strict=True)))
def test_edge_case_checkpoint_agrees_with_torch(name, scheme, tmp_path):
    family, overrides = MODELS[name]
    model = save_tiny_model(tmp_path / "fp", family, **overrides)
    assert_agrees_with_torch(quantize_rtn(model, scheme, tmp_path).path)


@pytest.mark.parametrize("name", ["gemma2", "qwen3-moe", "ministral3"])
def test_unquantized_variant_family_agrees_closely_with_torch(name, tmp_path):
    """Without int8 activations, a wrong sliding window, RoPE angle or routing weight stands out."""
    assert assert_agrees_with_torch(save_named_model(tmp_path, name)) < 1e-4


@pytest.mark.parametrize(
    ("name", "scheme", "overrides"),
    # With all 4 experts selected, rounding errors cannot change the routing.
    [("gemma3", "w4g32_bf16", {}), ("mixtral", "w3g128", {"num_experts_per_tok": 4})],
)
def test_quantized_variant_family_agrees_with_torch(name, scheme, overrides, tmp_path):
    model = save_named_model(tmp_path / "fp", name, **overrides)
    assert_agrees_with_torch(quantize_rtn(model, scheme, tmp_path).path)


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("smollm3", "w4g32"), ("ministral3", "w3g64"), ("olmo2", "w4g32"), ("gemma1", "w4g32")],
)
def test_quantized_llama_variant_agrees_with_torch(name, scheme, tmp_path):
    model = save_named_model(tmp_path / "fp", name)
    assert_agrees_with_torch(quantize_rtn(model, scheme, tmp_path).path)


def test_quantized_moe_selects_the_same_experts_as_torch(tmp_path):
    model = save_named_model(tmp_path / "fp", "mixtral", num_experts_per_tok=2)
    checkpoint = quantize_rtn(model, "w3g128", tmp_path).path
    actual_ids = np.sort(record_compiled_topk_ids(checkpoint, TOKEN_IDS, top_k=2))
    router_logits = record_torch_router_logits(checkpoint, TOKEN_IDS)
    expected_ids = np.sort(np.argsort(router_logits)[..., -2:])
    assert actual_ids.shape == expected_ids.shape == (2, len(TOKEN_IDS), 2)

    # Rounding errors may swap the second and third expert only where their logits nearly tie.
    sorted_logits = np.sort(router_logits)
    is_near_tie = sorted_logits[..., -2] - sorted_logits[..., -3] < 0.05
    is_equal = (actual_ids == expected_ids).all(-1)
    # After a swap in the first block, the second block's input differs for that token.
    is_comparable = ~is_near_tie & np.stack([np.ones_like(is_equal[0]), is_equal[0]])
    assert is_comparable.mean() > 0.85
    assert is_equal[is_comparable].all()
    # A swap changes one token's logits, so only the mean divergence is bounded.
    assert compare_with_torch(checkpoint)[0].mean() < 0.005


def test_large_symmetric_groups_agree_with_torch(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}
    model = save_tiny_model(tmp_path / "fp", "llama", **sizes)
    assert_agrees_with_torch(quantize_rtn(model, "w3g512_sym", tmp_path).path)


def test_bfloat16_scheme_runs_a_model_that_overflows_float16(tmp_path):
    checkpoint = quantize_rtn(save_overflowing_model(tmp_path), "w4g32_bf16", tmp_path)
    assert checkpoint.manifest.peak_activation > 65504
    assert_agrees_with_torch(checkpoint.path)


def test_full_precision_model_agrees_with_torch(fp_model):
    assert_agrees_with_torch(fp_model)


def test_eval_gives_the_same_metrics_on_both_backends(checkpoint):
    options = {"data": "self", "windows": 4, "seq_len": 300, "baseline": checkpoint}
    evaluation = omniquant.eval(checkpoint, backend="tvm", **options)
    assert 0 < evaluation.kl < 0.005
    assert evaluation.perplexity == pytest.approx(evaluation.baseline_perplexity, rel=0.005)
