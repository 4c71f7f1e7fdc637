"""What the families with shared experts need beyond the cases of ``test_general_route.py``."""

import numpy as np
import pytest
import torch
from transformers.models.deepseek_v3 import modeling_deepseek_v3

from omniquant.architecture import Architecture
from omniquant.compiler.context import specialize_for_mlc_cache
from omniquant.compiler.rope import get_attention_shape
from omniquant.compiler.support import check_deployable
from omniquant.errors import OmniQuantError
from omniquant.families.general import create_transformers_config
from omniquant.scheme import Scheme
from tests.mlc_plugin.commands import (
    CPU,
    get_mlc_error,
    make_config_arguments,
    needs_mlc,
    run_mlc,
)
from tests.model_cases.moe import RELEASED_CONFIGS
from tests.tiny_models import save_named_model
from tvm_schedules.relax.decode_graph import plan_decode_step
from tvm_schedules.relax.patterns import find_linear_ops
from tvm_schedules.testing.cases import A100

SCHEME = Scheme.parse("w4g128")


def export_decode_function(config):
    """Returns the ``decode`` function of MLC-LLM's model for the parsed ``config.json``."""
    from tvm.relax.frontend import nn

    from mlc_plugin.model import build_model, make_model_entry

    entry = make_model_entry(Architecture.from_config(config))
    model = build_model(entry.config.from_dict(config), SCHEME)
    spec = model.get_default_spec()
    method_spec = spec.method_specs[spec.method_names.index("decode")]
    spec = nn.spec.ModuleSpec(model, ["decode"], [method_spec])
    return model.export_tvm(spec, allow_extern=True)[0]["decode"]


def get_reduced_config(name, layer_count):
    config = RELEASED_CONFIGS[name]
    config = config.get("text_config", config) | {"num_hidden_layers": layer_count}
    return config | {"no_rope_layers": config.get("no_rope_layers", [])[:layer_count]}


@needs_mlc
@pytest.mark.parametrize(
    ("name", "scaled_layers"),
    [("Qwen1.5-MoE-A2.7B", None), ("Llama-4-Scout", (3,)), ("MobileLLM-R1-950M", None)],
)
def test_released_model_decodes_with_fused_kernels_in_one_graph(name, scaled_layers):
    config = get_reduced_config(name, 4)
    architecture, function = Architecture.from_config(config), export_decode_function(config)
    step = plan_decode_step(function, get_attention_shape(architecture, "float16"), A100, 8192)
    assert step.scaled_layers == scaled_layers
    gated_ops = [op for op in find_linear_ops(function) if op.gate]
    assert len(gated_ops) == (8 if architecture.num_experts else 4)
    # Llama 4 scales an expert's input after the norm.
    assert all(op.norm_eps for op in gated_ops if not (op.routing and name == "Llama-4-Scout"))


@needs_mlc
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_deepseek_rope_gives_the_scores_of_transformers(is_interleaved):
    from tvm.relax.frontend import nn

    from mlc_plugin.corrections.moe import _rotate_heads

    config = RELEASED_CONFIGS["DeepSeek-V3"]
    config = config | {"rope_scaling": config["rope_scaling"] | {"mscale_all_dim": 0.5}}
    architecture = Architecture.from_config(config)

    class Rope(nn.Module):
        def forward(self, heads, positions):
            return _rotate_heads(architecture, is_interleaved, heads, positions)

    heads = torch.randn(2, 3, 1, 64, generator=torch.Generator().manual_seed(0))
    positions = torch.tensor([[0, 1, 2], [500, 17, 90]], dtype=torch.int32)
    inputs = {
        "heads": nn.spec.Tensor([2, 3, 1, 64], "float32"),
        "positions": nn.spec.Tensor([6], "int32"),
    }
    actual = Rope().jit({"forward": inputs})["forward"](heads, positions.flatten()).view(6, 64)
    module = modeling_deepseek_v3
    tables = module.DeepseekV3RotaryEmbedding(create_transformers_config(config))(heads, positions)
    rotate = (
        module.apply_rotary_pos_emb_interleave if is_interleaved else module.apply_rotary_pos_emb
    )
    expected = rotate(heads, heads, *tables, unsqueeze_dim=2)[0].view(6, 64)
    assert np.abs((actual @ actual.T - expected @ expected.T).numpy()).max() < 2e-3


@needs_mlc
@pytest.mark.parametrize(("changes", "expected"), [({}, True), ({"kv_lora_rank": 256}, False)])
def test_latent_attention_keeps_flashinfer_only_for_its_sizes(changes, expected):
    from mlc_llm.interface.compiler_flags import OptimizationFlags

    from mlc_plugin.compile_options import restrict_optimization_flags

    architecture = Architecture.from_config(RELEASED_CONFIGS["DeepSeek-V2-Lite"] | changes)
    flags = restrict_optimization_flags(OptimizationFlags.from_str("O2"), None, architecture, True)
    assert flags.flashinfer == expected


@needs_mlc
def test_compile_rejects_latent_attention_on_cpu(tmp_path):
    model = save_named_model(tmp_path / "model", "deepseek-v2")
    run_mlc("gen_config", *make_config_arguments(model, "omniquant_w4g32", tmp_path / "out"))
    message = get_mlc_error("compile", tmp_path / "out", "--device", CPU, "-o", tmp_path / "cpu.so")
    assert "no CPU kernels for the latent attention of deepseek_v2" in message


@pytest.mark.parametrize(("context_length", "expected"), [(8192, None), (8193, 8192)])
def test_chunks_are_omitted_if_the_context_fits_in_one(context_length, expected):
    architecture = Architecture.from_config(RELEASED_CONFIGS["Llama-4-Scout"])
    sizes = {"context_window_size": context_length}
    assert specialize_for_mlc_cache(architecture, sizes).local_window == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"hidden_act": "gelu"}, "hidden_act"), ({"moe_intermediate_size": 48}, "multiple of 32")],
)
def test_check_deployable_rejects_experts_without_kernels(changes, message):
    architecture = Architecture.from_config(get_reduced_config("Qwen1.5-MoE-A2.7B", 1) | changes)
    with pytest.raises(OmniQuantError, match=message):
        check_deployable(architecture, SCHEME, for_mlc_llm=True)
