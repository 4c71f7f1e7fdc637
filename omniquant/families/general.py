"""Parses the ``config.json`` of a general family. transformers is imported on first use."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from omniquant.errors import OmniQuantError, summarize_error
from omniquant.families.configs import ArchitectureFields, Config, parse_llama_style_config
from omniquant.utils.hub import silence_libraries

# These differ between a model and its checkpoint, name local paths or code, or select outputs.
_NON_ARCHITECTURE_FIELDS = re.compile(
    r"_.*|name_or_path|auto_map|transformers_(?:version|weights)|(?:torch_)?dtype"
    r"|(?:quantization|compression)_config|(?:attn|experts)_implementation(?:_internal)?"
    r"|return_dict|output_(?:attentions|hidden_states|router_logits)"
)
# Llama's name of a field, and the names that other families use for it.
_FIELD_ALIASES = {
    "intermediate_size": ("n_inner",),
    "hidden_act": ("activation_function", "hidden_activation"),
    "rms_norm_eps": ("layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"),
}


def select_architecture_fields(config: Config) -> dict[str, Any]:
    """Returns, as JSON data, the part of ``config`` that a model and its checkpoints share."""
    names = (name for name in config if not _NON_ARCHITECTURE_FIELDS.fullmatch(name))
    return json.loads(json.dumps({name: config[name] for name in names}))


def create_transformers_config(config: Config) -> Any:
    """Returns transformers' config object for the parsed ``config.json``, which is not modified.

    Raises:
        OmniQuantError: transformers lacks the ``model_type``, or rejects a field.
    """
    from transformers import CONFIG_MAPPING

    if config["model_type"] not in CONFIG_MAPPING:
        raise OmniQuantError(
            f"The installed transformers has no {config['model_type']} model; upgrade it."
        )
    with wrap_config_errors():
        return CONFIG_MAPPING[config["model_type"]].from_dict(select_architecture_fields(config))


def complete_config(config: Config) -> dict[str, Any]:
    """Returns ``config`` with transformers' defaults and its aliases, such as ``hidden_size``."""
    transformers_config = create_transformers_config(config)
    fields = transformers_config.to_dict()
    aliases = transformers_config.attribute_map.items()
    return fields | {alias: fields[name] for alias, name in aliases if name in fields}


@contextmanager
def wrap_config_errors() -> Iterator[None]:
    """Silences libraries, and raises their errors as a defect of ``config.json``."""
    try:
        with silence_libraries():
            yield
    except OmniQuantError:
        raise
    except Exception as error:  # Validation errors have no common base class.
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise OmniQuantError(
            f"transformers rejects config.json ({summarize_error(cause)}); restore the file."
        ) from error


def parse_general_config(config: Config) -> ArchitectureFields:
    """Returns the ``Architecture`` fields that most families have, from a completed ``config``."""
    if config.get("add_cross_attention"):
        raise make_unsupported_error(config, "cross-attention (add_cross_attention)")
    defaults = {"intermediate_size": 4 * config["hidden_size"], "rms_norm_eps": 1e-5}
    renamed = {
        name: config[alias]
        for name, aliases in _FIELD_ALIASES.items()
        for alias in (name, *aliases)
        if config.get(alias) is not None
    }
    has_bias = bool(config.get("attention_bias"))
    return parse_llama_style_config({**config, **defaults, **renamed}) | {
        "sliding_window": config.get("sliding_window"),
        "qkv_bias": has_bias,
        "output_bias": has_bias,
        "mlp_bias": bool(config.get("mlp_bias")),
        "rotary_share": (config.get("rope_parameters") or {}).get("partial_rotary_factor") or 1.0,
    }


def make_unsupported_error(config: Config, feature: str) -> OmniQuantError:
    """Returns the error for a ``config`` with the unsupported ``feature``."""
    return OmniQuantError(
        f"{config['model_type']} models with {feature} are not supported; use another model."
    )
