"""The rows of the general families whose blocks are all equal, with attention and a dense MLP."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from omniquant.families.configs import ArchitectureFields, Config, parse_sliding_window
from omniquant.families.family import Family, GeneralFamily
from omniquant.families.general import parse_general_config
from omniquant.families.sites import BLOCK_OUTPUT, SiteDeclaration

if TYPE_CHECKING:
    from omniquant.architecture import Architecture

_ALL_BIASES = dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), True)
_GPT2_QKV, _NEOX_QKV = "attn.c_attn", "attention.query_key_value"
# Weight files from transformers 4 store each block's causal mask.
_CAUSAL_MASK = r".*\.(?:attn|attention)\.bias"


@dataclass(frozen=True)
class _BlockNames:
    """The block-relative module names that determine a block's sites. The defaults are Llama's."""

    attention_norm: str = "input_layernorm"
    value: str = "self_attn.v_proj"
    output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"

    def declare_sites(self, architecture: Architecture) -> list[SiteDeclaration]:
        """Returns the sites. With a ``shared`` norm, the MLP's input is in the ``qkv`` site."""
        # A positive scale commutes with ReLU, and with no other activation function.
        has_linear_up = architecture.family.gated_mlp or architecture.activation == "relu"
        return [
            SiteDeclaration("qkv", self.value, self.attention_norm, can_shift=True),
            SiteDeclaration(
                "out",
                self.output,
                self.value,
                through_attention=True,
                can_shift=True,
                post_residual_module=self.mlp_norm if architecture.norms == "before" else None,
            ),
            SiteDeclaration("mlp", self.up, self.mlp_norm, can_shift=True),
            SiteDeclaration(
                "down",
                self.down,
                self.up if has_linear_up else None,
                post_residual_module=BLOCK_OUTPUT,
            ),
        ]


def _declare_olmo_sites(architecture: Architecture) -> list[SiteDeclaration]:
    # The norms have no weights, and clipping the values does not commute with a scale.
    is_clipped = (architecture.source_config or {}).get("clip_qkv") is not None
    fixed_kinds = ("qkv", "mlp", "out") if is_clipped else ("qkv", "mlp")
    return [
        replace(site, smooth_layer=None) if site.kind in fixed_kinds else site
        for site in _BlockNames().declare_sites(architecture)
    ]


def _extend_parser(
    parse_fields: Callable[[Config], ArchitectureFields],
) -> Callable[[Config], ArchitectureFields]:
    return lambda config: parse_general_config(config) | parse_fields(config)


def _parse_gpt2_fields(config: Config) -> ArchitectureFields:
    return _ALL_BIASES | {"score_scale": None if config["scale_attn_weights"] else 1.0}


def _parse_gpt_bigcode_fields(config: Config) -> ArchitectureFields:
    num_kv_heads = 1 if config["multi_query"] else config["n_head"]
    return _parse_gpt2_fields(config) | {"num_kv_heads": num_kv_heads}


def _parse_gpt_neox_fields(config: Config) -> ArchitectureFields:
    return {"mlp_bias": True, "norms": "parallel" if config["use_parallel_residual"] else "before"}


def _parse_gptj_fields(config: Config) -> ArchitectureFields:
    rotary_share = config["rotary_dim"] * config["n_head"] / config["n_embd"]
    # transformers ignores any scaling, such as the one that MLC-LLM's own class needs in the file.
    return {"mlp_bias": True, "norms": "shared", "rotary_share": rotary_share, "rope_scaling": None}


def _parse_phi_fields(config: Config) -> ArchitectureFields:
    return _ALL_BIASES | {"norms": "shared", "qk_norm": config["qk_layernorm"]}


def _parse_stablelm_fields(config: Config) -> ArchitectureFields:
    return {
        "qkv_bias": config["use_qkv_bias"],
        "qk_norm": config["qk_layernorm"],
        "norms": "shared" if config["use_parallel_residual"] else "before",
    }


def _parse_starcoder2_fields(config: Config) -> ArchitectureFields:
    window_fields = {"sliding_window": None} | parse_sliding_window(config)
    return window_fields | dict.fromkeys(_ALL_BIASES, config["use_bias"])


def _parse_cohere_fields(config: Config) -> ArchitectureFields:
    return {
        "norms": "shared",
        "qk_norm": bool(config["use_qk_norm"]),
        "logit_scale": float(config["logit_scale"]),
    }


_GPT_BIGCODE = GeneralFamily(
    _extend_parser(_parse_gpt_bigcode_fields),
    declare_sites=_BlockNames(
        "ln_1", _GPT2_QKV, "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"
    ).declare_sites,
    embedding="transformer.wte",
    blocks="transformer.h",
    final_norm="transformer.ln_f",
    position_embedding="transformer.wpe",
    transformers_loads_checkpoint=False,
    unused_tensors=_CAUSAL_MASK,
    fused_qkv=_GPT2_QKV,
    gated_mlp=False,
    smooths_query_key=True,
    rotations=("value",),
)

_ROWS = {
    "gpt2": replace(
        _GPT_BIGCODE,
        parse_config=_extend_parser(_parse_gpt2_fields),
        has_transposed_weights=True,
        has_concatenated_projections=True,
    ),
    "gpt_bigcode": _GPT_BIGCODE,
    "gpt_neox": GeneralFamily(
        _extend_parser(_parse_gpt_neox_fields),
        declare_sites=_BlockNames(
            value=_NEOX_QKV,
            output="attention.dense",
            up="mlp.dense_h_to_4h",
            down="mlp.dense_4h_to_h",
        ).declare_sites,
        embedding="gpt_neox.embed_in",
        blocks="gpt_neox.layers",
        final_norm="gpt_neox.final_layer_norm",
        renamed_modules={"lm_head": "embed_out"},
        unused_tensors=_CAUSAL_MASK,
        fused_qkv=_NEOX_QKV,
        has_partial_rope=True,
        gated_mlp=False,
        smooths_query_key=True,
        rotations=("value",),
    ),
    "gptj": GeneralFamily(
        _extend_parser(_parse_gptj_fields),
        declare_sites=_BlockNames(
            "ln_1", "attn.v_proj", "attn.out_proj", up="mlp.fc_in", down="mlp.fc_out"
        ).declare_sites,
        embedding="transformer.wte",
        blocks="transformer.h",
        final_norm="transformer.ln_f",
        has_head_bias=True,
        unused_tensors=_CAUSAL_MASK,
        gated_mlp=False,
        rotations=("value",),
    ),
    "phi": GeneralFamily(
        _extend_parser(_parse_phi_fields),
        declare_sites=_BlockNames(
            output="self_attn.dense", up="mlp.fc1", down="mlp.fc2"
        ).declare_sites,
        final_norm="model.final_layernorm",
        has_head_bias=True,
        has_partial_rope=True,
        gated_mlp=False,
        smooths_query_key=True,
        rotations=("value",),
    ),
    "stablelm": GeneralFamily(
        _extend_parser(_parse_stablelm_fields),
        declare_sites=_BlockNames().declare_sites,
        has_partial_rope=True,
        smooths_query_key=True,
        rotations=("value",),
    ),
    "starcoder2": GeneralFamily(
        _extend_parser(_parse_starcoder2_fields),
        declare_sites=_BlockNames(up="mlp.c_fc", down="mlp.c_proj").declare_sites,
        gated_mlp=False,
        smooths_query_key=True,
        rotations=("value",),
    ),
    "cohere": GeneralFamily(
        _extend_parser(_parse_cohere_fields),
        declare_sites=_BlockNames().declare_sites,
        rotations=("value",),
    ),
    "nemotron": GeneralFamily(
        parse_general_config,
        declare_sites=_BlockNames().declare_sites,
        norm_offset=1,
        has_partial_rope=True,
        gated_mlp=False,
        smooths_query_key=True,
        rotations=("value",),
    ),
    "olmo": GeneralFamily(parse_general_config, declare_sites=_declare_olmo_sites),
}
FAMILIES: dict[str, Family] = {
    name: replace(family, mlc_model_type=name) for name, family in _ROWS.items()
}
