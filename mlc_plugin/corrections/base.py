"""The steps of the general route that a family can override, in the order in which they run."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
from mlc_llm.loader import ExternMapping
from mlc_llm.model import MODELS
from tvm.relax.frontend import nn

from mlc_plugin.mapped_layers import MappedLayerFactory
from omniquant.architecture import Architecture
from omniquant.compiler.rope import get_attention_shape
from omniquant.compiler.support import get_mlc_model_type
from omniquant.errors import OmniQuantError
from omniquant.families.multimodal import strip_text_model_prefix
from tvm_schedules.ops.attention import AttentionShape


class Correction:
    """Adapts MLC-LLM's class for ``architecture``. The base class corrects nothing."""

    applies_rope = True
    """Whether the plugin applies the architecture's RoPE, in place of that of the class's KV cache.
    False if the model has no RoPE, or if its class rotates the queries and keys itself."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture

    def get_model_entry(self) -> Any:
        """Returns the entry of MLC-LLM's ``MODELS``, or raises OmniQuantError if it has none."""
        return get_model_entry(get_mlc_model_type(self.architecture))

    def correct_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Returns the input of MLC-LLM's config class, given transformers' completed config."""
        return fields

    def correct_model(self, model: nn.Module, config: Any) -> None:
        """Modifies MLC-LLM's float32 ``model`` in place, before its layers are replaced."""

    def get_source_name(self, name: str) -> str:
        """Returns the checkpoint's name of the tensor that MLC-LLM's loader reads as ``name``."""
        for module, stored_module in self.architecture.family.renamed_modules.items():
            name = f".{name}".replace(f".{stored_module}.", f".{module}.")[1:]
        return strip_text_model_prefix(name)

    def load_mapping(self, config: Any, parameters: Mapping[str, nn.Parameter]) -> ExternMapping:
        """Returns the mapping from the checkpoint's tensors to the model's ``parameters``.

        It is that of MLC-LLM's loader. A bias that the loader lacks is mapped like its weight, and
        any other parameter from the tensor of the same name.
        """
        # Loaders trace the whole model only to list its parameters.
        with patch.object(nn.Module, "export_tvm", _list_parameters):
            mapping = self.get_model_entry().source["huggingface-safetensor"](config, None)
        for name in parameters.keys() - mapping.param_map.keys():
            weight_name = name.removesuffix(".bias") + ".weight"
            if sources := mapping.param_map.get(weight_name):
                sources = [source.removesuffix(".weight") + ".bias" for source in sources]
                mapping.add_mapping(name, sources, mapping.map_func[weight_name])
            else:
                mapping.add_mapping(name, [name], np.asarray)
        for name, sources in mapping.param_map.items():
            mapping.param_map[name] = list(map(self.get_source_name, sources))
        mapping.unused_params = set(map(self.get_source_name, mapping.unused_params))
        return mapping

    def replace_module(
        self, name: str, module: nn.Module, factory: MappedLayerFactory
    ) -> nn.Module | None:
        """Returns the replacement of the submodule ``name``, or None for the default.

        The submodules of a replacement are not visited. A ``TiledMatrix`` at the path P is filled
        from the mapping of ``P.weight``.
        """
        return None

    def get_attention_shape(self, dtype: str) -> AttentionShape | None:
        """Returns the parameters of our attention kernels; None keeps the class's own KV cache."""
        shape = get_attention_shape(self.architecture, dtype)
        return shape if self.applies_rope else replace(shape, cache_applies_rope=False)

    def get_block_index(self, cache_layer: int) -> int:
        """Returns the index of the block that uses the layer ``cache_layer`` of the KV cache."""
        return cache_layer


def get_model_entry(model_type: str | None) -> Any:
    """Returns ``MODELS[model_type]``. Raises OmniQuantError if this MLC-LLM has no such entry."""
    if model_type not in MODELS:
        raise OmniQuantError(f"The installed MLC-LLM has no {model_type} model; upgrade MLC-LLM.")
    return MODELS[model_type]


def transform_mapped(
    mapping: ExternMapping, name: str, transform: Callable[[np.ndarray], np.ndarray]
) -> None:
    """Makes ``mapping`` apply ``transform`` to its result for the parameter ``name``."""
    map_sources = mapping.map_func[name]
    mapping.map_func[name] = lambda *sources: transform(map_sources(*sources))


def get_rope_permutation(architecture: Architecture) -> np.ndarray:
    """Returns the order [head_dim] that moves a head's RoPE pair (2i, 2i + 1) to (i, i + pairs)."""
    channels, rotary_dim = np.arange(architecture.head_dim), 2 * architecture.rotary_pair_count
    return np.r_[channels[:rotary_dim:2], channels[1:rotary_dim:2], channels[rotary_dim:]]


def permute_rope_rows(mapping: ExternMapping, name: str, architecture: Architecture) -> None:
    """Converts the fused QKV layer ``name`` from interleaved RoPE to the rotate-half layout.

    Queries and keys get the same permutation, so the attention scores are unchanged.
    """
    rotated_heads = architecture.num_heads + architecture.num_kv_heads
    rows = np.arange((rotated_heads + architecture.num_kv_heads) * architecture.head_dim)
    heads = rows.reshape(-1, architecture.head_dim)
    heads[:rotated_heads] = heads[:rotated_heads, get_rope_permutation(architecture)]
    for parameter_name in {f"{name}.weight", f"{name}.bias"} & mapping.map_func.keys():
        transform_mapped(mapping, parameter_name, lambda values: values[rows])


def _list_parameters(
    model: nn.Module, spec: Any, debug: bool = False, allow_extern: bool = False
) -> tuple[Any, ...]:
    """Returns what ``nn.Module.export_tvm`` does, without the module."""
    parameters = list(model.named_parameters())
    return (None, parameters, []) if allow_extern else (None, parameters)
