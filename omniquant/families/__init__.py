"""The model families: module names and options for each ``model_type``. Does not import torch."""

from omniquant.families import classic, configs, gemma4, hybrid, llama_variants, moe, sites
from omniquant.families.family import ExpertNames, Family, GeneralFamily, Multimodal
from omniquant.families.sites import BLOCK_OUTPUT, SmoothingSite

__all__ = ["BLOCK_OUTPUT", "FAMILIES", "ExpertNames", "Family", "GeneralFamily", "SmoothingSite"]

FAMILIES: dict[str, Family] = {
    "llama": Family(configs.parse_llama_config, rotations=("value", "residual")),
    "mistral": Family(
        configs.parse_mistral_config,
        multimodal=Multimodal("mistral3", "MistralForCausalLM"),
        rotations=("value", "residual"),
    ),
    "qwen2": Family(configs.parse_qwen2_config, rotations=("value", "residual")),
    "qwen3": Family(configs.parse_qwen3_config, rotations=("value", "residual")),
    "phi3": Family(
        configs.parse_phi3_config,
        sites.build_phi3_sites,
        fused_qkv=sites.PHI3_QKV,
        has_concatenated_projections=True,
        has_partial_rope=True,
        rotations=("value", "residual"),
    ),
    "gemma2": Family(
        configs.parse_gemma2_config, sites.build_gemma_sites, norm_offset=1, rotations=("value",)
    ),
    "gemma3_text": Family(
        configs.parse_gemma3_config,
        sites.build_gemma_sites,
        multimodal=Multimodal(
            "gemma3", "Gemma3ForCausalLM", {"vocab_size": 262208, "max_position_embeddings": 131072}
        ),
        norm_offset=1,
        rotations=("value",),
    ),
    "mixtral": Family(
        configs.parse_mixtral_config,
        sites.build_moe_sites,
        transformers_loads_checkpoint=False,
        experts=ExpertNames("block_sparse_moe", gate="w1", up="w3", down="w2"),
        rotations=("value", "residual"),
    ),
    "qwen3_moe": Family(
        configs.parse_qwen3_moe_config,
        sites.build_moe_sites,
        transformers_loads_checkpoint=False,
        experts=ExpertNames("mlp", gate="gate_proj", up="up_proj", down="down_proj"),
        rotations=("value", "residual"),
    ),
    "opt": Family(
        configs.parse_opt_config,
        sites.build_opt_sites,
        is_deployable=False,
        embedding="model.decoder.embed_tokens",
        blocks="model.decoder.layers",
        final_norm="model.decoder.final_layer_norm",
        position_embedding="model.decoder.embed_positions",
        projections=("model.decoder.project_in", "model.decoder.project_out"),
        gated_mlp=False,
        has_weight_outliers=True,
        rotations=("value",),
    ),
    "falcon": Family(
        configs.parse_falcon_config,
        sites.build_falcon_sites,
        is_deployable=False,
        transformers_loads_checkpoint=False,
        embedding="transformer.word_embeddings",
        blocks="transformer.h",
        final_norm="transformer.ln_f",
        fused_qkv=sites.FALCON_QKV,
        gated_mlp=False,
        block_returns_tuple=True,
        rotations=("value",),
    ),
    **llama_variants.FAMILIES,
    **classic.FAMILIES,
    **gemma4.FAMILIES,
    **hybrid.FAMILIES,
    **moe.FAMILIES,
}
