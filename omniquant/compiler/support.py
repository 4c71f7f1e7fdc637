"""Decides whether a model can be deployed. Imports no TVM and reads no weights."""

import json
from collections.abc import Mapping
from pathlib import Path

from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.checkpoint.served_size import check_scheme
from omniquant.errors import OmniQuantError
from omniquant.families import FAMILIES, Family, GeneralFamily
from omniquant.families.configs import PER_PAIR_ROPE
from omniquant.families.general import complete_config
from omniquant.models.hub import read_config
from omniquant.scheme import Scheme
from tvm_schedules.layout import K_BLOCK_SIZE

UPSTREAM_BLOCK_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
"""The model types that keep MLC-LLM's own decoder blocks under the plugin."""

_SUPPORTED_ACTIVATIONS = ("silu", "gelu_pytorch_tanh")

TANH_GELU_NAMES = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
"""The names that transformers has for the tanh approximation of GELU."""

_MLP_ACTIVATIONS = ("gelu", *TANH_GELU_NAMES, "relu")
_GPT_FIELD_VALUES = {"activation_function": _MLP_ACTIVATIONS, "scale_attn_weights": (True,)}
# The values of config.json fields that MLC-LLM's class computes, with the plugin's corrections.
_MLC_FIELD_VALUES: dict[str, Mapping[str, tuple[object, ...]]] = {
    "gpt2": _GPT_FIELD_VALUES,
    "gpt_bigcode": _GPT_FIELD_VALUES | {"multi_query": (True,)},
    "gpt_neox": {"hidden_act": _MLP_ACTIVATIONS},
    "gptj": {"activation_function": _MLP_ACTIVATIONS},
    "phi": {"hidden_act": _MLP_ACTIVATIONS, "qk_layernorm": (False,)},
    "stablelm": {"hidden_act": ("silu",)},
    "starcoder2": {"hidden_act": _MLP_ACTIVATIONS},
    "cohere": {"hidden_act": ("silu",), "tie_word_embeddings": (True,)},
    "nemotron": {"hidden_act": ("relu2",)},
    "olmo": {"hidden_act": ("silu",)},
    "qwen3_5_text": {"hidden_act": ("silu",)},
    "lfm3": {"attention_bias": (False,)},
    **{
        model_type: {"hidden_act": ("silu",)}
        for model_type in ("qwen2_moe", "deepseek_v2", "deepseek_v3", "llama4_text")
    },
}


def check_deployable(
    model: str | Path | Architecture, scheme: Scheme | None = None, *, for_mlc_llm: bool = False
) -> None:
    """Checks that the compiled kernels can run ``model``.

    Args:
        model: An architecture, a checkpoint directory, or a full-precision model's path or hub id.
        scheme: The quantization scheme, or None for float16. A checkpoint has its own.
        for_mlc_llm: Whether to check for MLC-LLM instead of the built-in runtime.

    Raises:
        OmniQuantError: The message names the unsupported property.
    """
    if isinstance(model, Architecture):
        architecture = model
    elif is_checkpoint(model):
        checkpoint = Checkpoint.open(model)
        architecture, scheme = checkpoint.architecture, checkpoint.scheme
    else:
        architecture = Architecture.from_config(read_config(model))

    check_family(architecture.model_type, for_mlc_llm)
    if scheme is not None:
        scheme.check_deployable()
        check_scheme(architecture, scheme)
    _check_rope_scaling(architecture)
    if get_mlc_model_type(architecture):
        _check_field_values(architecture)
        if architecture.num_experts:
            _check_kernel_limits(architecture)
        return
    _check_kernel_limits(architecture)
    if for_mlc_llm:
        _check_mlc_llm_limits(architecture)


def check_runs_on_cpu(architecture: Architecture) -> None:
    """Raises OmniQuantError if MLC-LLM can compile ``architecture`` only for GPUs."""
    if architecture.kv_latent_dim:
        raise OmniQuantError(
            f"TVM has no CPU kernels for the latent attention of {architecture.model_type} models; "
            "pass a GPU as --device, or use `omniquant eval --backend torch`."
        )


def is_deployable(
    architecture: Architecture, scheme: Scheme | None = None, *, for_mlc_llm: bool = False
) -> bool:
    """Returns whether ``check_deployable`` accepts the same arguments."""
    try:
        check_deployable(architecture, scheme, for_mlc_llm=for_mlc_llm)
    except OmniQuantError:
        return False
    return True


def get_mlc_model_type(architecture: Architecture) -> str | None:
    """Returns the name of MLC-LLM's model if ``architecture`` takes the plugin's general route."""
    return _get_general_type(architecture.family)


def _get_general_type(family: Family) -> str | None:
    return family.mlc_model_type if isinstance(family, GeneralFamily) else None


def check_family(model_type: str, for_mlc_llm: bool) -> None:
    """The part of ``check_deployable`` that needs only ``model_type``, a key of ``FAMILIES``."""
    if _get_general_type(FAMILIES[model_type]):
        if not for_mlc_llm:
            raise OmniQuantError(
                f"The built-in runtime has no decoder for {model_type} models; run "
                "this model in MLC-LLM with `omniquant deploy`."
            )
    elif not FAMILIES[model_type].is_deployable:
        deployable = ", ".join(
            name
            for name, family in FAMILIES.items()
            if family.is_deployable or (for_mlc_llm and _get_general_type(family))
        )
        raise OmniQuantError(
            f"{model_type} models run in PyTorch only "
            f"(`omniquant eval --backend torch`); the deployable model types are {deployable}."
        )


def _check_field_values(architecture: Architecture) -> None:
    assert architecture.source_config is not None
    config, family = complete_config(architecture.source_config), architecture.family
    if isinstance(family, GeneralFamily) and (limitation := family.find_mlc_limitation(config)):
        raise OmniQuantError(
            f"MLC-LLM's {architecture.model_type} does not support {limitation}; run this model "
            "with `omniquant eval --backend torch`."
        )
    for name, values in _MLC_FIELD_VALUES.get(architecture.model_type, {}).items():
        if config.get(name) not in values:
            raise OmniQuantError(
                f"MLC-LLM's {architecture.model_type} needs {name} to be "
                f"{' or '.join(map(json.dumps, values))}, and this model has "
                f"{json.dumps(config.get(name))}; run it with `omniquant eval --backend torch`."
            )


def needs_rope_kernel(architecture: Architecture) -> bool:
    """Returns whether RoPE needs a kernel before the KV cache, which rotates all layers alike."""
    return bool(
        architecture.local_rope_theta
        or architecture.rotary_share < 1
        or architecture.nope_layers
        or architecture.query_scale_beta
        or (architecture.rope_scaling or {}).get("rope_type") == PER_PAIR_ROPE
    )


def _check_rope_scaling(architecture: Architecture) -> None:
    rope_type = (architecture.rope_scaling or {}).get("rope_type")
    if rope_type in (None, "linear", PER_PAIR_ROPE):
        return
    # Only the KV cache's RoPE implements Llama 3 scaling.
    if rope_type != "llama3" or needs_rope_kernel(architecture):
        raise OmniQuantError(
            f"RoPE scaling {rope_type!r} cannot be deployed in a {architecture.model_type} model; "
            "use a model with unscaled, linear, YaRN or Phi-3 RoPE."
        )


def _check_kernel_limits(architecture: Architecture) -> None:
    if architecture.activation not in _SUPPORTED_ACTIVATIONS:
        raise OmniQuantError(
            f"The activation {architecture.activation!r} cannot be deployed; use a model with "
            f"{' or '.join(_SUPPORTED_ACTIVATIONS)}."
        )
    for name, size in (
        ("hidden_size", architecture.hidden_size),
        ("intermediate_size", architecture.intermediate_size),
        ("num_attention_heads * head_dim", architecture.num_heads * architecture.head_dim),
    ):
        if size % K_BLOCK_SIZE:
            raise OmniQuantError(
                f"The kernels need {name} to be a multiple of {K_BLOCK_SIZE}, and this model has "
                f"{size}; run it with `omniquant eval --backend torch`."
            )


def _check_mlc_llm_limits(architecture: Architecture) -> None:
    model_type, hidden_size = architecture.model_type, architecture.hidden_size
    num_heads, head_dim = architecture.num_heads, architecture.head_dim
    if model_type in UPSTREAM_BLOCK_FAMILIES and architecture.activation != "silu":
        unsupported = f"the activation {architecture.activation!r}"
    elif (model_type == "qwen2" and num_heads * head_dim != hidden_size) or (
        model_type != "qwen3" and hidden_size % num_heads
    ):
        unsupported = f"{num_heads} heads of {head_dim} with hidden_size {hidden_size}"
    else:
        return
    raise OmniQuantError(
        f"MLC-LLM's {model_type} does not support {unsupported}; run this model with "
        "`omniquant chat`."
    )
