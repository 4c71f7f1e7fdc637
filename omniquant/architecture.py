"""The hyperparameters of a decoder-only model, read from its ``config.json``."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal, Self

from omniquant.errors import OmniQuantError
from omniquant.families import FAMILIES, Family, GeneralFamily, SmoothingSite
from omniquant.families.configs import CONFIG_DEFAULTS, DEFAULT_ROPE_THETA
from omniquant.families.general import complete_config, select_architecture_fields
from omniquant.families.multimodal import extract_text_config
from omniquant.families.validation import check_field_types


@dataclass(frozen=True)
class Architecture:
    """The hyperparameters of a model, with the same names for every family.

    Compiled and converted models store these fields by name, so a rename changes their format.
    """

    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    model_type: str = "llama"
    norm_eps: float = 1e-5
    tied: bool = False
    """Whether the LM head shares its weight with the embedding."""
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    qk_norm_per_head: bool = True
    """If not, one norm spans the channels of all query heads, and another those of all keys."""
    sliding_window: int | None = None
    """A window that the kernels do not apply, so that it limits the context."""
    rope_theta: float = DEFAULT_ROPE_THETA
    rope_scaling: Mapping[str, Any] | None = None
    """In the format of transformers 4, with ``rope_type`` set; None for unscaled RoPE."""
    activation: str = "silu"
    num_experts: int = 0
    """0 for a dense MLP. Otherwise ``intermediate_size`` is the size of one expert."""
    chosen_experts: int = 0
    """The router's top-k: the number of experts per token."""
    renormalizes_experts: bool = True
    """Whether the routing weights of a token's top-k experts are rescaled to sum to one."""
    norms: Literal["before", "after", "around", "outputs", "shared", "parallel"] = "before"
    """The position of the norms: ``before`` attention and the MLP, on their ``outputs``, at both
    (``around``), or ``after`` the residual sums. Where attention and the MLP run in parallel, they
    have one ``shared`` or two ``parallel`` norms."""
    has_final_norm: bool = True
    projected_width: int | None = None
    """The embedding dimension, if it differs from ``hidden_size``."""
    embedding_scale: float = 1.0
    rotary_share: float = 1.0
    """The fraction of a head's channels that RoPE rotates (``partial_rotary_factor``)."""
    local_layers: list[int] = field(default_factory=list)
    """Indices of the blocks with a sliding window of ``local_window`` tokens."""
    local_window: int | None = None
    is_window_chunked: bool = False
    """Whether the window does not slide, but starts at the last multiple of ``local_window``."""
    local_rope_theta: float | None = None
    """The RoPE base of ``local_layers``, if they have their own."""
    nope_layers: list[int] = field(default_factory=list)
    """Indices of the blocks that apply no RoPE."""
    query_scale_beta: float = 0.0
    query_scale_period: int = 1
    """A query at position p is multiplied by ``1 + query_scale_beta * ln(1 + p // period)``."""
    score_scale: float | None = None
    """The scale of the attention scores; None means ``head_dim ** -0.5``."""
    score_limit: float | None = None
    """The softcap of the attention scores: ``softcap * tanh(x / softcap)``."""
    logit_limit: float | None = None
    """The softcap of the output logits."""
    logit_scale: float = 1.0
    """The factor of the LM head's output."""
    kv_latent_dim: int = 0
    """In multi-head latent attention, the channels of the one KV head that are also its values."""
    recurrent_layers: list[int] = field(default_factory=list)
    """Indices of the blocks that have a recurrent state instead of a KV cache."""
    recurrent_state_size: int = 0
    """The number of float32 values in the state of one such block, for one sequence."""
    per_layer_input_dim: int = 0
    """The size of the input that each block gets from the token itself, as in Gemma 4."""
    shared_kv_layer_count: int = 0
    """The number of final blocks that reuse the keys and values of earlier ones."""
    shared_kv_shapes: Mapping[str, list[int]] = field(default_factory=dict)
    """The [num_kv_heads, head_dim] of those keys and values, by transformers' layer type."""
    source_config: Mapping[str, Any] | None = None
    """The text model's ``config.json``, in a general family. The fields above only summarize it."""

    def __post_init__(self) -> None:
        for definition in fields(self):
            value = getattr(self, definition.name)
            if definition.type is int and not isinstance(value, int):
                raise OmniQuantError(
                    f"config.json gives {definition.name} as {value!r}; change it to an integer."
                )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Builds the architecture from a parsed ``config.json``.

        Raises:
            OmniQuantError: The ``model_type`` or an option is unsupported, or a field is missing.
        """
        config = extract_text_config(config)
        model_type = config.get("model_type")
        if not isinstance(model_type, str) or model_type not in FAMILIES:
            raise OmniQuantError(
                f"Unknown architecture {model_type!r}; choose from {', '.join(FAMILIES)}."
            )
        check_field_types(config)
        family, source_config = FAMILIES[model_type], None
        if isinstance(family, GeneralFamily):
            source_config, config = select_architecture_fields(config), complete_config(config)
        config = {**CONFIG_DEFAULTS.get(model_type, {}), **config}
        try:
            parsed_fields = family.parse_config(config)
            return cls(model_type=model_type, source_config=source_config, **parsed_fields)
        except KeyError as missing_key:
            raise OmniQuantError(
                f"config.json lacks the field {missing_key}; restore the file."
            ) from None
        except (TypeError, IndexError, AttributeError) as error:
            raise OmniQuantError(
                f"config.json has a null or invalid field ({error}); restore the file."
            ) from None

    @property
    def family(self) -> Family:
        """The entry of ``FAMILIES`` for ``model_type``."""
        return FAMILIES[self.model_type]

    def get_sites(self, block_index: int) -> tuple[SmoothingSite, ...]:
        """Returns the smoothing sites of block ``block_index``, in execution order.

        For a general family, the first call imports torch and transformers.
        """
        return self._block_sites[block_index]

    @cached_property
    def _block_sites(self) -> list[tuple[SmoothingSite, ...]]:
        family = self.family
        if not isinstance(family, GeneralFamily):
            return [family.build_sites(self)] * self.num_layers
        from omniquant.families.discovery import discover_sites

        assert self.source_config is not None
        declarations = family.declare_sites(self)
        return discover_sites(
            self.source_config, family, declarations, self.num_experts, self.intermediate_size
        )

    def get_layer_shapes(self, block_index: int) -> dict[str, tuple[int, int]]:
        """Returns (out_features, in_features) of a block's quantized layers, by relative name."""
        return {
            layer: (out_features, site.in_features)
            for site in self.get_sites(block_index)
            for layer, out_features in zip(site.balance_layers, site.out_features, strict=True)
        }

    def count_block_weights(self, block_index: int) -> int:
        """Returns the number of quantized weights in block ``block_index``."""
        sites = self.get_sites(block_index)
        return sum(site.in_features * sum(site.out_features) for site in sites)

    def list_distinct_sites(self) -> list[SmoothingSite]:
        """Returns the smoothing sites of all blocks, without duplicates."""
        sites = (site for index in range(self.num_layers) for site in self.get_sites(index))
        return list(dict.fromkeys(sites))

    @property
    def embedding_dim(self) -> int:
        """The number of columns of the embedding and the LM head."""
        return self.projected_width or self.hidden_size

    @property
    def embedding_shapes(self) -> dict[str, tuple[int, int]]:
        """The (rows, columns) of each token embedding by module name, the main one first."""
        shapes = {self.family.embedding: (self.vocab_size, self.embedding_dim)}
        if self.per_layer_input_dim and (name := self.family.per_layer_embedding):
            shapes[name] = (self.vocab_size, self.num_layers * self.per_layer_input_dim)
        return shapes

    @property
    def kv_layer_count(self) -> int:
        """The number of blocks that have their own keys and values in the KV cache."""
        return self.num_layers - len(self.recurrent_layers) - self.shared_kv_layer_count

    @property
    def state_size(self) -> int:
        """The number of channels per token that pass from one block to the next.

        They are the hidden state, the per-layer inputs of all blocks, and shared keys and values.
        """
        kv_size = sum(2 * heads * head_dim for heads, head_dim in self.shared_kv_shapes.values())
        return self.hidden_size + self.num_layers * self.per_layer_input_dim + kv_size

    @property
    def rotary_pair_count(self) -> int:
        """The number of channel pairs per head that RoPE rotates."""
        return int(self.head_dim * self.rotary_share) // 2

    @property
    def pre_block_modules(self) -> tuple[str, ...]:
        """Names of the unquantized modules between the embedding and the first block."""
        names = filter(None, (self._projection_names[0], self.family.position_embedding))
        return (*names, *(self.family.per_layer_modules if self.per_layer_input_dim else ()))

    @property
    def post_block_modules(self) -> tuple[str, ...]:
        """Names of the unquantized modules from the last block to the LM head, in order."""
        norm_name = self.family.final_norm if self.has_final_norm else None
        return tuple(filter(None, (norm_name, self._projection_names[1])))

    @property
    def _projection_names(self) -> tuple[str | None, str | None]:
        return (self.family.projections if self.projected_width else None) or (None, None)

    @property
    def smooths_query_key(self) -> bool:
        """Whether LET can move a scale between ``query_key_smooth_layers``."""
        # The QK norms of general families differ in their names and shapes.
        has_unknown_norms = self.qk_norm and isinstance(self.family, GeneralFamily)
        return self.family.smooths_query_key and not has_unknown_norms

    @property
    def query_key_smooth_layers(self) -> tuple[str, str]:
        """Block-relative names of the last modules with weights on the query and the key path."""
        if fused_name := self.family.fused_qkv:
            return fused_name, fused_name
        suffix = "norm" if self.qk_norm else "proj"
        return f"self_attn.q_{suffix}", f"self_attn.k_{suffix}"

    def get_block_name(self, index: int) -> str:
        """Returns the module name of block ``index``, such as ``model.layers.0``."""
        return f"{self.family.blocks}.{index}"

    @cached_property
    def max_features(self) -> int:
        """The largest ``in_features`` of a quantized layer."""
        return max(site.in_features for site in self.list_distinct_sites())

    @cached_property
    def block_weight_count(self) -> int:
        """The number of quantized weights in the largest block."""
        return max(map(self.count_block_weights, range(self.num_layers)))

    @cached_property
    def total_block_weight_count(self) -> int:
        """The number of quantized weights in all blocks."""
        return sum(map(self.count_block_weights, range(self.num_layers)))

    @property
    def max_context_length(self) -> int:
        """The maximum context length, in tokens, in the built-in runtime and in MLC-LLM."""
        return self._context_limits[self.context_limit_name]

    @property
    def short_rope_length(self) -> int | None:
        """The longest sequence that has LongRoPE's short factors; None without two sets of them."""
        scaling = self.rope_scaling or {}
        return scaling["positions"] if "long_divisors" in scaling else None

    @property
    def default_context_length(self) -> int:
        """The default context in MLC-LLM, where a longer one selects LongRoPE's long factors."""
        return min(self.max_context_length, self.short_rope_length or self.max_context_length)

    @property
    def context_limit_name(self) -> str:
        """The name of the constraint that determines ``max_context_length``, for messages."""
        return min(self._context_limits, key=self._context_limits.__getitem__)

    @property
    def _context_limits(self) -> dict[str, int]:
        scaling = {} if self.short_rope_length else self.rope_scaling or {}
        limits = {
            "context": self.max_positions,
            "sliding window": self.sliding_window,
            "range of short RoPE factors": scaling.get("positions"),
        }
        return {name: token_count for name, token_count in limits.items() if token_count}
