"""The Relax rewrite that puts a decode step into one CUDA graph, and its RoPE frequencies."""

import numpy as np
import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from omniquant.architecture import Architecture
from omniquant.compiler.rope import get_attention_shape
from omniquant.runtime.decoder import Decoder
from omniquant.scheme import Scheme
from tests.tiny_models import EDGE_CASE_MODELS, save_named_model
from tests.tvm_schedules.test_fusion import get_bound_values
from tvm_schedules.ops.placeholder import MatmulPlaceholder, parse_placeholder
from tvm_schedules.relax.decode_graph import rewrite_decode_function
from tvm_schedules.relax.patterns import get_operator_name
from tvm_schedules.testing.cases import A100
from tvm_schedules.versions import Target


def rewrite_decoder(architecture, target):
    decoder = Decoder(architecture, Scheme.parse("w3g64"))
    module, _ = decoder.export_tvm({"decode": decoder.get_export_spec()["decode"]})
    return rewrite_decode_function(module, decoder.attention, target, context_length=128)


@pytest.mark.parametrize(
    "name",
    [
        *EDGE_CASE_MODELS,
        "phi3-long-partial-rope",
        "gemma2",
        "gemma3",
        "smollm3",
        "ministral3",
        "gemma1",
    ],
)
def test_rewrite_leaves_only_matmuls_and_one_attention_call_per_layer(name, tmp_path):
    config = AutoConfig.from_pretrained(save_named_model(tmp_path, name))
    architecture = Architecture.from_config(config.to_dict())
    module, step = rewrite_decoder(architecture, A100)
    assert (step.norm_eps is not None) == architecture.qk_norm
    assert step.pair_count == architecture.rotary_pair_count
    assert step.rope_magnitude == (architecture.rope_scaling or {}).get("magnitude", 1)
    assert step.shares_frequencies == (name == "phi3-long-partial-rope")
    assert (step.query_scale is not None) == (name == "ministral3")

    values = get_bound_values(module["decode"])
    placeholders = [call[0] for call in map(parse_placeholder, values) if call]
    assert all(isinstance(placeholder, MatmulPlaceholder) for placeholder in placeholders)
    symbols = [
        value.args[0].global_symbol
        for value in values
        if (get_operator_name(value) or "").endswith("_packed") and not parse_placeholder(value)
    ]
    assert symbols == ["omniquant.export_decode_state", "omniquant.attend", "omniquant.attend"]


@pytest.mark.parametrize(
    ("head_dim", "target"),
    [(24, A100), (32, Target({"kind": "cuda", "arch": "sm_75"})), (32, Target("llvm"))],
)
def test_rewrite_skips_unsupported_head_sizes_and_targets(head_dim, target):
    module, step = rewrite_decoder(Architecture(96, 96, 1, 4, 4, head_dim, 50, 128), target)
    assert step is None
    assert module["decode"].attrs["num_input"] == 2


@pytest.mark.parametrize(
    "overrides",
    [{}, {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}],
    ids=["llama3", "linear"],
)
def test_compute_cache_frequencies_matches_transformers(overrides, tmp_path):
    directory = save_named_model(tmp_path, "llama3-rope-odd-vocabulary", **overrides)
    model = AutoModelForCausalLM.from_pretrained(directory)
    shape = get_attention_shape(Architecture.from_config(model.config.to_dict()), "float16")
    expected = model.model.rotary_emb.inv_freq.numpy()
    np.testing.assert_allclose(shape.compute_cache_frequencies(), expected, rtol=1e-5)
