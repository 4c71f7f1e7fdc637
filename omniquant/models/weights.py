"""Reads a model's parameters by their names in the transformers model, without importing torch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from omniquant.architecture import Architecture
from omniquant.checkpoint import is_checkpoint
from omniquant.checkpoint.safetensors_reader import SafetensorsReader, TensorSlice
from omniquant.errors import OmniQuantError
from omniquant.families import FAMILIES
from omniquant.families.multimodal import is_vision_tensor
from omniquant.models.adapter import Adapter, has_adapter
from omniquant.models.hub import list_weight_files, read_stored_config

_FLOAT_DTYPES = ("F16", "BF16", "F32", "F64")
# Tensors that do not affect the logits: buffers that are recomputed, scales for a quantized KV
# cache, the value head of reinforcement learning, and the draft layers of multi-token prediction.
_UNUSED_TENSOR = re.compile(
    r".*\.(?:inv_freq|cos_cached|sin_cached|masked_bias|position_ids|[kv]_scale|kv_scale)"
    r"|(?:model\.)?(?:v_head|mtp|mtp_layers)\..*"
)


def is_droppable_tensor(files: SafetensorsReader, name: str) -> bool:
    """Returns whether ``name``, which matches no parameter, is known not to affect the logits."""
    if _UNUSED_TENSOR.fullmatch(name) or is_vision_tensor(name):
        return True
    config = read_stored_config(files.directory)
    family = FAMILIES.get(str(config.get("model_type")))
    if family and family.unused_tensors and re.fullmatch(family.unused_tensors, name):
        return True
    # DeepSeek V3 stores the draft layers of multi-token prediction after the last block.
    block_count = config.get("num_hidden_layers", 0)
    for index in range(config.get("num_nextn_predict_layers") or 0):
        if name.startswith(f"model.layers.{block_count + index}."):
            return True
    if ".final_layer_norm." in name and ".layers." not in name:
        return bool(config.get("_remove_final_layer_norm"))
    # Some programs store a bias of zeros for a layer that has none.
    return name.endswith("bias") and name in files and not files.read_tensor(name).any()


def make_unused_tensor_error(model_directory: str | Path, name: str) -> OmniQuantError:
    """Returns the error for a stored tensor ``name`` that matches no parameter of the model."""
    hint = "use a config.json that describes it, or remove it if the model does not need it"
    if name.endswith(("qweight", "qzeros", "g_idx", "scales")):
        hint = "use the full-precision model, or convert these weights with `omniquant repack`"
    elif "scale" in name.rpartition(".")[2]:
        hint = "the weights are quantized, so use the full-precision model"
    return OmniQuantError(
        f"{model_directory} stores {name}, which matches no parameter of the model; {hint}."
    )


class ModelWeights:
    """The parameters in ``model_directory``, with a PEFT adapter in it merged on each read."""

    def __init__(self, model_directory: Path) -> None:
        self._directory = model_directory
        config = read_stored_config(model_directory)
        self.files = SafetensorsReader(model_directory, list_weight_files(model_directory))
        self._adapter = Adapter(model_directory, config) if has_adapter(model_directory) else None
        self._is_base_tied = Architecture.from_config(config).tied
        overrides = self._adapter.get_config_overrides() if self._adapter else {}
        self.architecture = Architecture.from_config(config | overrides)
        family = self.architecture.family
        self._vocab_names = (f"{family.embedding}.weight", f"{family.lm_head}.weight")
        # A checkpoint stores every matrix as [out_features, in_features].
        self._stores_transposed = family.has_transposed_weights and not is_checkpoint(
            model_directory
        )

    def read_tensor(self, name: str, framework: str = "np") -> Any:
        """Returns the parameter ``name`` as a NumPy array (``np``) or a torch tensor (``pt``).

        It has its stored dtype, or float32 if an adapter changes it. The weight of a linear layer
        is [out_features, in_features].
        """
        adapted_name = self._find_adapted_name(name)
        if self._adapter is None or adapted_name is None:
            return self._read_base_tensor(name, framework)
        merged = self._adapter.merge(
            adapted_name, lambda: self._read_base_tensor(name, "np"), self._is_transposed(name)
        )
        if framework == "np":
            return merged
        import torch

        return torch.from_numpy(merged)

    def check_tensors(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Accounts for every stored tensor, given the ``shapes`` of the parameters by name.

        Raises:
            OmniQuantError: A tensor is unused and not known to be harmless; a parameter is missing,
                quantized or of another shape; or a tied LM head differs from the embedding.
        """
        headers = self.files.read_headers()
        locations = {name: self._find_location(name) for name in shapes}
        used_names = {location[0] for location in locations.values() if location}
        for name in sorted(headers.keys() - used_names):
            if not is_droppable_tensor(self.files, name):
                raise make_unused_tensor_error(self._directory, name)
        if self._adapter:
            self._adapter.check_tensors(shapes)
        for name, location in locations.items():
            if location is None:
                raise self._make_missing_error(name)
            stored_name, index = location
            dtype, shape = headers[stored_name]
            if dtype not in _FLOAT_DTYPES:
                raise OmniQuantError(
                    f"{self._directory} stores {stored_name} as {dtype}, so it is already "
                    "quantized; use the full-precision model."
                )
            if index and len(shape) == 3 and shape[0] == self.architecture.num_experts:
                shape = np.broadcast_to(0, shape)[index].shape
            if self._adapter and (adapted_name := self._find_adapted_name(name)):
                shape = self._adapter.get_replacement_shape(adapted_name) or shape
            if self._is_transposed(name):
                shape = shape[::-1]
            if shape != shapes[name]:
                raise OmniQuantError(
                    f"{self._directory} lacks {name} in the shape that config.json implies, "
                    f"{shapes[name]}, and has {shape}; restore the model's own config.json."
                )
        if self._is_base_tied and len(set(map(self._find_location, self._vocab_names))) == 2:
            embedding, head = (self._read_base_tensor(name, "np") for name in self._vocab_names)
            if not np.array_equal(embedding, head, equal_nan=True):
                raise OmniQuantError(
                    f"{self._directory} stores an LM head that differs from the embedding it is "
                    "tied to; set tie_word_embeddings to false in its config.json."
                )

    def _find_adapted_name(self, name: str) -> str | None:
        """Returns the name under which the adapter changes the parameter ``name``, if it does."""
        is_tied = self.architecture.tied and name in self._vocab_names
        names = self._vocab_names if is_tied else (name,)
        adapter = self._adapter
        return next((key for key in names if adapter and adapter.changes_parameter(key)), None)

    def _read_base_tensor(self, name: str, framework: str) -> Any:
        if (location := self._find_location(name)) is None:
            raise self._make_missing_error(name)
        stored_name, index = location
        tensor = self.files.read_tensor(stored_name, framework, index)
        names = self.architecture.family.experts
        if names and names.selection_bias and name.endswith(names.selection_bias):
            # A common offset selects the same experts, and in 16 bits would erase the differences.
            tensor = tensor.astype(np.float32) if framework == "np" else tensor.float()
            return tensor - tensor.min()
        if tensor.ndim == 2 and self._is_transposed(name):
            return np.ascontiguousarray(tensor.T) if framework == "np" else tensor.T.contiguous()
        return tensor

    def _is_transposed(self, name: str) -> bool:
        """Returns whether the files store the parameter ``name`` with its axes reversed."""
        names, location = self.architecture.family.experts, self._find_location(name)
        if names and location and location[1]:
            return names.is_transposed
        return self._stores_transposed and name.startswith(f"{self.architecture.family.blocks}.")

    def _find_location(self, name: str) -> tuple[str, TensorSlice] | None:
        """Returns the stored tensor that holds the parameter ``name``, and its index in it."""
        candidates: list[tuple[str, TensorSlice]] = [(name, ())]
        for module, stored_module in self.architecture.family.renamed_modules.items():
            candidates.append((name.replace(f"{module}.", f"{stored_module}."), ()))
        if self._is_base_tied and name in self._vocab_names:  # The files may omit either one.
            candidates += [(alias, ()) for alias in self._vocab_names]
        candidates += self._list_fused_expert_locations(name)
        for alias, index in candidates:
            # Files saved from the base model, as some of OPT's are, lack the first name component.
            for stored_name in (alias, alias.partition(".")[2]):
                if stored_name in self.files:
                    return stored_name, index
        return None

    def _list_fused_expert_locations(self, name: str) -> list[tuple[str, TensorSlice]]:
        """Locates a router or an expert in files that have the layout of transformers' modules."""
        names = self.architecture.family.experts
        if not (names and (match := re.fullmatch(rf"(.+?\.\d+)\.{names.get_path('(.+)')}", name))):
            return []
        block_name, relative_name = match.groups()
        moe_name = ".".join(filter(None, (block_name, names.block_attribute)))
        if not relative_name.startswith("experts."):
            return [(f"{moe_name}.{relative_name}", ())]
        _, expert_index, layer, _ = relative_name.split(".")
        size = self.architecture.intermediate_size
        fused_name, rows = {
            names.gate: ("gate_up_proj", slice(0, size)),
            names.up: ("gate_up_proj", slice(size, None)),
            names.down: ("down_proj", slice(None)),
        }[layer]
        matrix_index = (slice(None), rows) if names.is_transposed else (rows,)
        return [(f"{moe_name}.experts.{fused_name}", (int(expert_index), *matrix_index))]

    def _make_missing_error(self, name: str) -> OmniQuantError:
        hint = "download or save the model again"
        if name == self._vocab_names[1]:
            hint += ", or set tie_word_embeddings to true in config.json if the head is tied"
        return OmniQuantError(f"{self._directory} lacks {name}; {hint}.")
