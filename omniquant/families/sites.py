"""The smoothing sites of each family's transformer block. Module names are block-relative."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from omniquant.architecture import Architecture

FALCON_QKV = "self_attention.query_key_value"
PHI3_QKV = "self_attn.qkv_proj"
BLOCK_OUTPUT = "<output>"
"""Used instead of a module name where the residual stream leaves the block."""

_QKV_LAYERS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_MLP_NORM = "post_attention_layernorm"


@dataclass(frozen=True)
class SmoothingSite:
    """A smoothing site: a smoothing layer and the linear layers that share its output as input.

    Every quantized linear layer of a block belongs to exactly one site.
    """

    kind: str
    """The name that recipes use: ``qkv``, ``out``, ``mlp`` or ``down``; or ``other``."""
    smooth_layer: str | None
    """The module into which per-channel scales can be folded; None if there is none."""
    balance_layers: tuple[str, ...]
    """The quantized linear layers that read the input."""
    in_features: int
    """The number of channels of the input."""
    out_features: tuple[int, ...]
    """The number of rows of each of ``balance_layers``."""
    through_attention: bool = False
    """Whether the input is attention's output, which repeats each value channel per query head."""
    can_shift: bool = False
    """Whether the smoothing layer and the linear layers have biases that can absorb a shift."""
    router: str | None = None
    """The MoE router, which also reads the input and is not quantized."""
    expert_index: int | None = None
    """The index of the expert, for a site inside one."""
    post_residual_module: str | None = None
    """The module that reads the residual stream after the site's only linear layer is added."""
    float_layers: tuple[str, ...] = ()
    """The unquantized linear layers that also read the input."""
    label: str | None = None
    """Replaces ``kind`` in ``name``, if an earlier site of the block has the same kind."""
    channel_count: int | None = None
    """The size of ``smooth_layer``, if it is a norm that all heads share."""
    norm_offset: float | None = None
    """Replaces ``Family.norm_offset`` for ``smooth_layer``."""
    experts_module: str | None = None
    """The module that dispatches the input to the experts, if the router has another input."""

    @property
    def name(self) -> str:
        """An identifier that is unique within a block."""
        if self.expert_index is not None:
            return f"{self.kind}.{self.expert_index}"
        return self.label or self.kind

    @property
    def input_consumers(self) -> tuple[str, ...]:
        """All layers that read the input."""
        return (*filter(None, [self.router]), *self.balance_layers, *self.float_layers)

    @property
    def input_module(self) -> str:
        """The module to observe: its first argument is the input, with all of the site's tokens."""
        return self.router or self.experts_module or self.balance_layers[0]


@dataclass(frozen=True)
class SiteDeclaration:
    """What the row of a general family states about the discovered site that has ``layer``.

    The other fields are those of ``SmoothingSite``. ``can_shift`` holds only where the discovered
    layers have the necessary biases.
    """

    kind: str
    layer: str
    smooth_layer: str | None = None
    through_attention: bool = False
    can_shift: bool = False
    post_residual_module: str | None = None
    channel_count: int | None = None
    norm_offset: float | None = None


def declare_llama_sites(architecture: Architecture) -> tuple[SiteDeclaration, ...]:
    """Returns the declarations for a general family with Llama's norms and layer names."""
    return tuple(
        SiteDeclaration(
            site.kind,
            site.balance_layers[0],
            site.smooth_layer,
            site.through_attention,
            site.can_shift,
            site.post_residual_module,
        )
        for site in build_llama_sites(architecture)
    )


def build_llama_sites(architecture: Architecture) -> tuple[SmoothingSite, ...]:
    """Returns the sites of a Llama, Mistral or Qwen block."""
    return (
        *_build_attention_sites(architecture, "input_layernorm", "self_attn.o_proj", _MLP_NORM),
        _build_mlp_site(architecture, _MLP_NORM, "mlp.gate_proj", "mlp.up_proj"),
        _build_down_site(architecture, "mlp.up_proj", "mlp.down_proj"),
    )


def build_phi3_sites(architecture: Architecture) -> tuple[SmoothingSite, ...]:
    """Returns the sites of a Phi-3 block, which has fused QKV and gate-up layers."""
    gate_up_layer, hidden_size = "mlp.gate_up_proj", architecture.hidden_size
    qkv_size, gate_up_size = sum(_get_qkv_sizes(architecture)), 2 * architecture.intermediate_size
    return (
        SmoothingSite("qkv", "input_layernorm", (PHI3_QKV,), hidden_size, (qkv_size,)),
        _build_out_site(architecture, PHI3_QKV, "self_attn.o_proj", _MLP_NORM),
        SmoothingSite("mlp", _MLP_NORM, (gate_up_layer,), hidden_size, (gate_up_size,)),
        _build_down_site(architecture, gate_up_layer, "mlp.down_proj"),
    )


def build_gemma_sites(architecture: Architecture) -> tuple[SmoothingSite, ...]:
    """Returns the sites of a Gemma 2 or Gemma 3 block."""
    # Each output passes through a norm first, so none is added directly to the residual stream.
    qkv, out, mlp, down = (
        replace(site, post_residual_module=None) for site in build_llama_sites(architecture)
    )
    return qkv, out, replace(mlp, smooth_layer="pre_feedforward_layernorm"), down


def build_moe_sites(architecture: Architecture) -> tuple[SmoothingSite, ...]:
    """Returns the sites of a mixture-of-experts block, with one ``down`` site per expert."""
    names = architecture.family.experts
    assert names is not None
    prefixes = [f"{names.moe_layer}.experts.{index}." for index in range(architecture.num_experts)]
    gate_up_layers = tuple(prefix + name for prefix in prefixes for name in (names.gate, names.up))
    router = f"{names.moe_layer}.{names.router}"
    return (
        *_build_attention_sites(architecture, "input_layernorm", "self_attn.o_proj", _MLP_NORM),
        replace(_build_mlp_site(architecture, _MLP_NORM, *gate_up_layers), router=router),
        *(
            replace(
                _build_down_site(architecture, prefix + names.up, prefix + names.down, None),
                expert_index=index,
            )
            for index, prefix in enumerate(prefixes)
        ),
    )


def build_opt_sites(architecture: Architecture) -> tuple[SmoothingSite, ...]:
    """Returns the sites of a pre-norm or post-norm OPT block."""
    # The output of a post-norm is also the residual stream, so scales cannot be folded into it.
    is_pre_norm = architecture.norms == "before"
    norms = ("self_attn_layer_norm", "final_layer_norm")
    attention_norm, mlp_norm = norms if is_pre_norm else (None, None)
    after_attention, after_mlp = (norms[1], BLOCK_OUTPUT) if is_pre_norm else norms
    # A positive scale commutes with ReLU, and with no other activation function.
    down_smooth_layer = "fc1" if architecture.activation == "relu" else None
    can_shift = is_pre_norm and architecture.mlp_bias
    return (
        *_build_attention_sites(
            architecture, attention_norm, "self_attn.out_proj", after_attention, can_shift
        ),
        replace(_build_mlp_site(architecture, mlp_norm, "fc1"), can_shift=can_shift),
        _build_down_site(architecture, down_smooth_layer, "fc2", after_mlp),
    )


def build_falcon_sites(architecture: Architecture) -> tuple[SmoothingSite, ...]:
    """Returns the sites of a Falcon block, whose attention and MLP may run in parallel."""
    up_layer = "mlp.dense_h_to_4h"
    sizes = {
        FALCON_QKV: sum(_get_qkv_sizes(architecture)),
        up_layer: architecture.intermediate_size,
    }

    def build_norm_site(kind: str, norm: str, *layers: str) -> SmoothingSite:
        out_features, can_shift = tuple(sizes[layer] for layer in layers), architecture.mlp_bias
        return SmoothingSite(
            kind, norm, layers, architecture.hidden_size, out_features, can_shift=can_shift
        )

    after_attention = _MLP_NORM if architecture.norms == "before" else None
    out = _build_out_site(architecture, FALCON_QKV, "self_attention.dense", after_attention)
    down = _build_down_site(architecture, None, "mlp.dense_4h_to_h")
    if architecture.norms == "shared":
        return build_norm_site("qkv", "input_layernorm", FALCON_QKV, up_layer), out, down
    attention_norm, mlp_norm = (
        ("ln_attn", "ln_mlp")
        if architecture.norms == "parallel"
        else ("input_layernorm", _MLP_NORM)
    )
    qkv = build_norm_site("qkv", attention_norm, FALCON_QKV)
    return qkv, out, build_norm_site("mlp", mlp_norm, up_layer), down


def _build_attention_sites(
    architecture: Architecture,
    norm: str | None,
    output_layer: str,
    next_module: str,
    can_shift: bool = False,
) -> tuple[SmoothingSite, SmoothingSite]:
    hidden_size, sizes = architecture.hidden_size, _get_qkv_sizes(architecture)
    qkv = SmoothingSite("qkv", norm, _QKV_LAYERS, hidden_size, sizes, can_shift=can_shift)
    return qkv, _build_out_site(architecture, _QKV_LAYERS[-1], output_layer, next_module)


def _get_qkv_sizes(architecture: Architecture) -> tuple[int, int, int]:
    kv_size = architecture.num_kv_heads * architecture.head_dim
    return architecture.num_heads * architecture.head_dim, kv_size, kv_size


def _build_mlp_site(architecture: Architecture, norm: str | None, *layers: str) -> SmoothingSite:
    out_features = (architecture.intermediate_size,) * len(layers)
    return SmoothingSite("mlp", norm, layers, architecture.hidden_size, out_features)


def _build_out_site(
    architecture: Architecture, value_layer: str, output_layer: str, next_module: str | None
) -> SmoothingSite:
    return SmoothingSite(
        "out",
        value_layer,
        (output_layer,),
        architecture.num_heads * architecture.head_dim,
        (architecture.hidden_size,),
        through_attention=True,
        # Attention probabilities sum to one, so a shift of the values shifts the output equally.
        can_shift=architecture.qkv_bias and architecture.output_bias,
        post_residual_module=next_module,
    )


def _build_down_site(
    architecture: Architecture,
    up_layer: str | None,
    down_layer: str,
    next_module: str | None = BLOCK_OUTPUT,
) -> SmoothingSite:
    return SmoothingSite(
        "down",
        up_layer,
        (down_layer,),
        architecture.intermediate_size,
        (architecture.hidden_size,),
        post_residual_module=next_module,
    )
