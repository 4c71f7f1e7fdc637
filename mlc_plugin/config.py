"""Subclasses of MLC-LLM's model configs that are filled from an ``Architecture``.

MLC-LLM's own parsing of ``config.json`` ignores the ``rope_parameters`` of transformers 5, and its
configs lack fields that some models need. The subclasses also store the whole ``Architecture``.
"""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from mlc_plugin.corrections import make_correction
from omniquant.architecture import Architecture
from omniquant.compiler.context import get_uniform_window
from omniquant.compiler.mlc_artifacts import ARCHITECTURE_KEY
from omniquant.compiler.rope import get_attention_shape
from omniquant.compiler.support import get_mlc_model_type
from omniquant.errors import OmniQuantError
from omniquant.families.general import complete_config

_UNLIMITED = -1
_UPSTREAM_PREFILL_CHUNK = 8192


def get_architecture(config: Any) -> Architecture:
    """Returns the architecture in ``config``, an instance of a ``make_config_class`` result."""
    return Architecture(**getattr(config, ARCHITECTURE_KEY))


@functools.cache
def make_config_class(upstream_class: Any) -> Any:
    """Returns a subclass of one of MLC-LLM's config classes that stores an ``Architecture``."""

    @dataclasses.dataclass
    class OmniQuantConfig(upstream_class):
        omniquant_architecture: dict[str, Any] = dataclasses.field(default_factory=dict)

        @classmethod
        def from_dict(cls, source: Mapping[str, Any]) -> Any:
            """Parses a model's ``config.json``, or the ``model_config`` of a chat config."""
            if ARCHITECTURE_KEY not in source:
                architecture = Architecture.from_config(source)
                is_general = get_mlc_model_type(architecture)
                build_fields = _build_general_fields if is_general else _build_config_fields
                source = build_fields(architecture)
            config = super().from_dict(source)
            _apply_window_limits(config)
            return config

    # MLC-LLM logs the name of the class.
    OmniQuantConfig.__qualname__ = OmniQuantConfig.__name__ = upstream_class.__name__
    return OmniQuantConfig


def _build_config_fields(architecture: Architecture) -> dict[str, Any]:
    """Returns the union of the fields of the config classes. Each ignores those that it lacks."""
    return {
        ARCHITECTURE_KEY: dataclasses.asdict(architecture),
        "hidden_size": architecture.hidden_size,
        "intermediate_size": architecture.intermediate_size,
        "num_hidden_layers": architecture.num_layers,
        "num_attention_heads": architecture.num_heads,
        "num_key_value_heads": architecture.num_kv_heads,
        "head_dim": architecture.head_dim,
        "vocab_size": architecture.vocab_size,
        "rms_norm_eps": architecture.norm_eps,
        "hidden_act": architecture.activation,
        "attention_bias": architecture.qkv_bias,
        "tie_word_embeddings": architecture.tied,
        "rope_theta": architecture.rope_theta,
        "context_window_size": architecture.default_context_length,
        "sliding_window_size": _UNLIMITED,
        # By default MLC-LLM's Mistral attends to four sink tokens, unlike the original model.
        "attention_sink_size": 0,
    }


def _build_general_fields(architecture: Architecture) -> dict[str, Any]:
    """Returns transformers' completed config, with the keys of transformers 4 for RoPE."""
    assert architecture.source_config is not None
    config = complete_config(architecture.source_config)
    config["model_type"] = architecture.model_type
    config["head_dim"] = config.get("head_dim") or architecture.head_dim
    legacy_fields = {
        "rope_theta": architecture.rope_theta,
        "rope_scaling": copy.deepcopy(architecture.rope_scaling),
        "partial_rotary_factor": architecture.rotary_share,
        "context_window_size": architecture.default_context_length,
        "prefill_chunk_size": min(architecture.max_context_length, _UPSTREAM_PREFILL_CHUNK),
        "sliding_window_size": _UNLIMITED,
    }
    fields = make_correction(architecture).correct_config(config | legacy_fields)
    return fields | {ARCHITECTURE_KEY: dataclasses.asdict(architecture)}


def _apply_window_limits(config: Any) -> None:
    """Validates the window sizes in ``config``, and adjusts its other sizes for a rolling cache."""
    architecture = get_architecture(config)
    sliding_window = architecture.sliding_window
    max_context, limit_name = architecture.max_context_length, architecture.context_limit_name
    if max_context == architecture.max_positions and architecture.family.position_embedding:
        limit_name = "position embedding"
    elif max_context == architecture.max_positions:
        # The user may exceed the trained context length, but not a window that no kernel applies.
        max_context, limit_name = sliding_window or 0, "sliding window"
    shape = get_attention_shape(architecture, "float16")
    uniform_window = get_uniform_window(architecture)
    # A rolling cache has one window and one RoPE for all layers, and TVM's decode kernel.
    supports_rolling_cache = (
        hasattr(config, "sliding_window_size")
        and not get_mlc_model_type(architecture)
        and shape.window == uniform_window
        and shape.score_softcap is None
        and shape.cache_applies_rope
    )
    if getattr(config, "sliding_window_size", _UNLIMITED) != _UNLIMITED:
        if not supports_rolling_cache:
            raise OmniQuantError(
                f"This {architecture.model_type} model has no rolling cache; omit "
                "--sliding-window-size."
            )
        if uniform_window and not config.attention_sink_size:
            # MLC-LLM's window excludes the new token, and that of transformers includes it.
            config.sliding_window_size = min(config.sliding_window_size, uniform_window - 1)
        config.context_window_size = _UNLIMITED
        config.prefill_chunk_size = min(config.prefill_chunk_size, config.sliding_window_size)
    elif max_context and not 0 < config.context_window_size <= max_context:
        hint = f"pass --context-window-size {max_context} or less"
        if supports_rolling_cache and sliding_window:
            hint += f", or --sliding-window-size {sliding_window - 1}"
        raise OmniQuantError(
            f"This model has a {limit_name} of {max_context} tokens, which MLC-LLM would ignore; "
            f"{hint}."
        )
