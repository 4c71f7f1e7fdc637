"""A library that MLC-LLM compiles for the CPU computes the checkpoint's logits.

``test_deploy.py`` checks Gemma 3 and Qwen3-MoE, on the libraries that it compiles.
"""

import pytest

from omniquant.errors import OmniQuantError
from tests.mlc_plugin.commands import CPU, compile_for_cpu, convert_checkpoint, needs_mlc
from tests.mlc_plugin.reference import assert_logits_match_pytorch
from tests.tiny_models import EDGE_CASE_MODELS

pytestmark = needs_mlc

_LLAMA3_ROPE = EDGE_CASE_MODELS["llama3-rope-odd-vocabulary"][1]["rope_parameters"]
_LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1000.0, "factor": 4.0}

# Compiling is slow, so each model also has a feature that MLC-LLM's class for its family lacks.
EDGE_CASES = {
    "llama-gqa-tied-192": ("w2g64", {"attention_bias": True, "mlp_bias": True}),
    "mistral-wide-heads-96": ("w4g128_bf16", {"tie_word_embeddings": True}),
    "qwen2-bias-160": ("w3_h16", {"rope_parameters": _LINEAR_ROPE}),
    "qwen3-norms-tied-odd-vocabulary": ("w4g32", {"rope_parameters": _LLAMA3_ROPE}),
}


def test_logits_match_with_llama3_rope_and_odd_vocabulary(checkpoint, converted, library):
    assert_logits_match_pytorch(checkpoint, converted, library)


@pytest.mark.parametrize("name", EDGE_CASES)
def test_logits_match_with_upstream_blocks(name, make_checkpoint, tmp_path):
    (family, config), (scheme, overrides) = EDGE_CASE_MODELS[name], EDGE_CASES[name]
    checkpoint = make_checkpoint(scheme, family, **config | overrides)
    directory = convert_checkpoint(checkpoint, tmp_path / "out")
    assert_logits_match_pytorch(checkpoint, directory, compile_for_cpu(directory))


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("phi3-long-partial-rope", "w3g64"), ("gemma2", "w4g32"), ("mixtral", "w3g128")],
)
def test_logits_match_with_omniquant_blocks(name, scheme, get_converted_model):
    checkpoint, directory = get_converted_model(name, scheme)
    library = compile_for_cpu(directory)
    assert_logits_match_pytorch(checkpoint, directory, library)
    if name == "gemma2":
        from mlc_llm.serve import EngineConfig, MLCEngine

        tree_config = EngineConfig(spec_tree_width=2)
        with pytest.raises(OmniQuantError, match="spec_tree_width"):
            MLCEngine(str(directory), CPU, model_lib=str(library), engine_config=tree_config)


def test_logits_match_beyond_sliding_window_with_rolling_cache(make_checkpoint, tmp_path):
    window_size = 24
    checkpoint = make_checkpoint("w4g64", "mistral", sliding_window=window_size)
    # MLC-LLM's window excludes the new token, and that of transformers includes it.
    options = ("--sliding-window-size", window_size - 1)
    directory = convert_checkpoint(checkpoint, tmp_path / "out", *options)
    library, chunk_lengths = compile_for_cpu(directory), (12, 9, 23, 23, *[1] * 40, 20, 1)
    assert_logits_match_pytorch(checkpoint, directory, library, chunk_lengths)
