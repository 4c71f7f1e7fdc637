"""The types of the rows of ``FAMILIES``."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from omniquant.families.configs import ArchitectureFields, Config
from omniquant.families.sites import (
    SiteDeclaration,
    SmoothingSite,
    build_llama_sites,
    declare_llama_sites,
)

if TYPE_CHECKING:
    from omniquant.architecture import Architecture


@dataclass(frozen=True)
class ExpertNames:
    """MoE module names in the weight files, such as ``mlp.experts.0.gate_proj.weight``."""

    moe_layer: str
    """The block-relative name of the module that contains the router and ``experts``; empty if that
    is the block itself."""
    gate: str
    up: str
    down: str
    router: str = "gate"
    block_attribute: str = "mlp"
    """The name of ``moe_layer`` in transformers' block."""
    shared_expert: str | None = None
    """The MLP that every token passes through, besides its routed experts."""
    shared_expert_gate: str | None = None
    """The layer of one row whose sigmoid scales the output of ``shared_expert``."""
    selection_bias: str | None = None
    """The tensor that is added to the scores that select experts, but not to their weights."""
    is_transposed: bool = False
    """Whether transformers stacks the experts as [experts, in_features, out_features]."""
    scales_inputs: bool = False
    """Whether a routing weight multiplies its expert's input instead of the output."""
    shares_router_input: bool = True
    """Whether the experts read the tensor that the router reads."""

    def get_path(self, name: str) -> str:
        """Returns the block-relative name of the submodule ``name`` of ``moe_layer``."""
        return f"{self.moe_layer}.{name}" if self.moe_layer else name

    @property
    def input_module(self) -> str:
        """The block-relative name of a module whose first argument is the experts' input."""
        return self.get_path(self.router if self.shares_router_input else "experts")


@dataclass(frozen=True)
class Multimodal:
    """The multimodal model that has a family's config as its ``text_config``."""

    model_type: str
    text_model_class: str
    """The name of transformers' class for the text model alone."""
    text_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values that the multimodal config gives to fields that ``text_config`` omits."""


@dataclass(frozen=True)
class Family:
    """One ``model_type``. Module names are those of transformers; the defaults are Llama's."""

    parse_config: Callable[[Config], ArchitectureFields]
    build_sites: Callable[[Architecture], tuple[SmoothingSite, ...]] = build_llama_sites
    """Lists every quantized layer of a block, without importing torch."""
    is_deployable: bool = True
    """Whether ``compiler/layers.py`` computes the family, in the built-in runtime and MLC-LLM."""
    transformers_loads_checkpoint: bool = True
    """Whether ``from_pretrained`` can load the family's quantized checkpoints."""

    embedding: str = "model.embed_tokens"
    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    lm_head: str = "lm_head"
    position_embedding: str | None = None
    """The learned position embedding, in families without RoPE."""
    projections: tuple[str, str] | None = None
    """The layers from the embedding dimension to ``hidden_size`` and back, if the two differ."""
    per_layer_embedding: str | None = None
    """A second token embedding, with ``Architecture.per_layer_input_dim`` columns per block."""
    per_layer_modules: tuple[str, ...] = ()
    """The unquantized modules that add the main embedding's share to the per-layer inputs."""
    has_head_bias: bool = False

    multimodal: Multimodal | None = None
    renamed_modules: Mapping[str, str] = field(default_factory=dict)
    """Maps the end of a module's name to the one that weight files may have instead."""
    has_transposed_weights: bool = False
    """Whether the blocks have ``Conv1D`` layers, with weights [in_features, out_features]."""
    unused_tensors: str | None = None
    """A regular expression for the names of stored tensors that do not affect the logits."""

    fused_qkv: str | None = None
    """The fused QKV layer. Its rows are grouped by KV head: query heads, key, value."""
    has_concatenated_projections: bool = False
    """Whether the rows of ``fused_qkv`` are instead all queries, then all keys, then all values.
    The gate and up projections are then concatenated likewise."""
    norm_offset: float = 0
    """A norm multiplies by ``norm_offset + weight``."""
    has_partial_rope: bool = False
    """Whether transformers applies the config's ``partial_rotary_factor``."""
    has_per_layer_config: bool = False
    """Whether ``parse_config`` reads the config's ``per_layer_config``."""
    gated_mlp: bool = True
    experts: ExpertNames | None = None
    block_returns_tuple: bool = False
    has_weight_outliers: bool = False
    """Whether the paper applies LET to the family even in weight-only quantization."""
    smooths_query_key: bool = True
    """Whether LET can move a scale between ``Architecture.query_key_smooth_layers``."""
    rotations: tuple[Literal["value", "residual"], ...] = ()
    """The rotations that fold into the family's weights; see ``models/rotation.py``."""


@dataclass(frozen=True)
class GeneralFamily(Family):
    """A family whose linear layers are discovered in transformers' model (``discovery.py``).

    ``parse_config`` receives the config with transformers' defaults, and ``build_sites`` is unused.
    """

    is_deployable: bool = False
    smooths_query_key: bool = False

    correct_config: Callable[[Config], Config] = lambda config: config
    """Rewrites a released config that transformers would misread. It must be idempotent."""
    declare_sites: Callable[[Architecture], Sequence[SiteDeclaration]] = declare_llama_sites
    """Lists where LET and the residual correction apply, for all kinds of block together."""
    float_layers: tuple[str, ...] = ()
    """Block-relative names of linear layers that stay unquantized whatever their size."""
    mlc_model_type: str | None = None
    """The name of MLC-LLM's model that serves the family; None if it runs only in PyTorch."""
    find_mlc_limitation: Callable[[Config], str | None] = lambda config: None
    """Names a property of a completed config that MLC-LLM's model does not compute, if any."""
