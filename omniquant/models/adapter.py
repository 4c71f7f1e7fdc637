"""Merges a PEFT LoRA adapter into a model's parameters, one tensor at a time and without torch."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from omniquant.architecture import Architecture
from omniquant.checkpoint.layout import ADAPTER_CONFIG_FILE
from omniquant.checkpoint.safetensors_reader import SafetensorsReader
from omniquant.errors import OmniQuantError
from omniquant.families import FAMILIES
from omniquant.families.multimodal import is_vision_tensor, strip_text_model_prefix
from omniquant.utils.config_files import read_json_object

ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE)

_TENSOR_NAME = re.compile(
    r"base_model\.model\.(?P<module>.+?)\.(?:token_adapter\.|modules_to_save\.)?(?:base_layer\.)?"
    r"(?P<role>weight|bias|lora_[AB]\.weight|lora_B\.bias|lora_embedding_[AB]"
    r"|lora_magnitude_vector|trainable_tokens_delta)(?:(?<=vector)\.weight)?"
)
# The fields that are applied, and those whose effect the stored tensors already show. Any other
# field must be unset, because each variant of LoRA adds one.
_KNOWN_FIELDS = {
    *("alpha_pattern", "ensure_weight_tying", "init_lora_weights", "lora_alpha", "modules_to_save"),
    *("peft_type", "r", "rank_pattern", "trainable_token_indices", "use_dora", "use_rslora"),
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("bias", "exclude_modules", "layers_pattern", "layers_to_transform", "lora_bias"),
    *("eva_config", "fan_in_fan_out", "lora_dropout", "megatron_core", "qalora_group_size"),
    *("modules_to_tie", "runtime_config", "target_modules", "target_modules_to_tie", "task_type"),
}
# The other initializations, such as PiSSA and LoftQ, also change the base model's weights.
_MERGEABLE_INITIALIZATIONS = (True, False, None, "gaussian", "eva", "orthogonal")


def has_adapter(directory: Path) -> bool:
    """Returns whether ``directory`` holds a PEFT adapter."""
    return (directory / ADAPTER_CONFIG_FILE).is_file()


class Adapter:
    """The adapter in ``directory``, for a base model with the text config ``base_config``.

    Raises:
        OmniQuantError: The adapter is incomplete, or has a field or tensor that cannot be merged.
    """

    def __init__(self, directory: Path, base_config: Mapping[str, Any]) -> None:
        self._directory = directory
        self._config = read_json_object(directory / ADAPTER_CONFIG_FILE)
        self._check_config()
        if (model_type := str(base_config.get("model_type"))) not in FAMILIES:
            raise self._make_error(f"a base model of the type {model_type!r}")
        self._family = FAMILIES[model_type]
        if not (directory / ADAPTER_WEIGHTS_FILE).is_file():
            raise OmniQuantError(
                f"The adapter in {directory} has no {ADAPTER_WEIGHTS_FILE}; save it again as "
                "safetensors (pickled weights are never opened)."
            )
        self._files = SafetensorsReader(directory, [ADAPTER_WEIGHTS_FILE], strips_prefix=False)
        self._headers = self._files.read_headers()
        self._roles: dict[str, dict[str, str]] = defaultdict(dict)
        """For each module, the stored tensor names by role."""
        self._peft_module_names: dict[str, str] = {}
        for name in self._headers:
            if (match := _TENSOR_NAME.fullmatch(name)) is None:
                raise self._make_error(f"the tensor {name}")
            module = strip_text_model_prefix(match["module"])
            for suffix, stored_suffix in self._family.renamed_modules.items():
                module = re.sub(f"{re.escape(stored_suffix)}$", suffix, module)
            if not (is_vision_tensor(module) or module.endswith(".original_module")):
                self._roles[module][match["role"]] = name
                self._peft_module_names[module] = match["module"]
        if not self._headers:
            raise OmniQuantError(f"The adapter in {directory} has no tensors; save it again.")
        is_untied = "tie_word_embeddings" in self.get_config_overrides()
        if is_untied and Architecture.from_config(base_config).tied:
            self._share_tied_base_weight()

    def get_config_overrides(self) -> dict[str, Any]:
        """Returns the fields of ``config.json`` that merging changes."""
        overrides: dict[str, Any] = {}
        for module in (self._family.embedding, self._family.lm_head):
            roles = self._roles.get(module, {})
            if "weight" in roles:  # Tokens may have been added.
                overrides["vocab_size"] = self._headers[roles["weight"]].shape[0]
            is_trained = self._is_saved_copy(module) or any("lora" in role for role in roles)
            if is_trained and not self._config.get("ensure_weight_tying"):
                overrides["tie_word_embeddings"] = False
        return overrides

    def changes_parameter(self, name: str) -> bool:
        """Returns whether ``merge`` changes the parameter ``name``."""
        module, _, leaf = name.rpartition(".")
        roles = self._roles.get(module, {})
        return any(role.endswith("bias") == (leaf == "bias") for role in roles)

    def get_replacement_shape(self, name: str) -> tuple[int, ...] | None:
        """Returns the shape of the adapter's own copy of parameter ``name``, if it has one."""
        module, _, leaf = name.rpartition(".")
        stored_name = self._roles.get(module, {}).get(leaf)
        return self._headers[stored_name].shape if stored_name else None

    def check_tensors(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Raises ``OmniQuantError`` unless each tensor fits ``shapes``, by parameter name."""
        for module, roles in self._roles.items():
            expected_shapes = self._get_expected_shapes(module, shapes)
            for role in sorted(roles.keys() | expected_shapes.keys()):
                actual = self._headers[roles[role]].shape if role in roles else None
                if actual != (expected := expected_shapes.get(role)):
                    raise OmniQuantError(
                        f"The adapter in {self._directory} does not fit its base model at "
                        f"{module}.{role} (expected {expected or 'no tensor'}, got "
                        f"{actual or 'no tensor'}); use the model that it was trained on."
                    )

    def merge(
        self, name: str, read_base: Callable[[], np.ndarray], is_transposed: bool
    ) -> np.ndarray:
        """Returns the parameter ``name`` with the adapter applied, in float32.

        ``read_base`` returns the base model's value. It is not called if the adapter has its own,
        which is stored with reversed axes if ``is_transposed``.
        """
        module, _, leaf = name.rpartition(".")
        roles = self._roles[module]

        def read_role(role: str) -> np.ndarray:
            return self._files.read_tensor(roles[role]).astype(np.float32)

        values = read_role(leaf) if leaf in roles else read_base().astype(np.float32)
        if leaf in roles and is_transposed:
            values = np.ascontiguousarray(values.T)
        if leaf == "bias":
            if "lora_B.bias" in roles:
                values += read_role("lora_B.bias") * self._get_scale(module)
            return values
        if "trainable_tokens_delta" in roles:  # Despite its name, it replaces the rows.
            values[self._get_token_indices(module)] = read_role("trainable_tokens_delta")
        if is_embedding := "lora_embedding_A" in roles:
            scaled_b = read_role("lora_embedding_B") * self._get_scale(module)
            values += read_role("lora_embedding_A").T @ scaled_b.T
        elif "lora_A.weight" in roles:
            scaled_b = read_role("lora_B.weight") * self._get_scale(module)
            values += scaled_b @ read_role("lora_A.weight")
        if "lora_magnitude_vector" in roles:  # DoRA sets the norm of each output channel.
            norms = np.linalg.norm(values, axis=0 if is_embedding else 1, keepdims=True)
            values *= read_role("lora_magnitude_vector").reshape(norms.shape) / norms
        return values

    def _share_tied_base_weight(self) -> None:
        """Gives the embedding and the LM head the tied base weight that PEFT stores only once."""
        for module, other in permutations((self._family.embedding, self._family.lm_head)):
            if "weight" in self._roles.get(module, {}) and not self._is_saved_copy(module):
                self._roles[other].setdefault("weight", self._roles[module]["weight"])
                self._peft_module_names.setdefault(other, other)

    def _check_config(self) -> None:
        config = self._config
        if config.get("peft_type") != "LORA":
            raise self._make_error(f"peft_type {config.get('peft_type')!r}")
        if (initialization := config.get("init_lora_weights")) not in _MERGEABLE_INITIALIZATIONS:
            raise self._make_error(f"init_lora_weights {initialization!r}")
        for field, value in config.items():
            if value and field not in _KNOWN_FIELDS:
                raise self._make_error(f"the field {field}")
        for field, pattern_field in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")):
            values = [config.get(field, 8), *(config.get(pattern_field) or {}).values()]
            if not all(isinstance(value, (int, float)) and value > 0 for value in values):
                raise OmniQuantError(
                    f"{self._directory / ADAPTER_CONFIG_FILE} has an invalid {field} or "
                    f"{pattern_field}; use positive numbers."
                )

    def _get_expected_shapes(
        self, module: str, shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each tensor of ``module`` that its other tensors imply."""
        roles = self._roles[module]
        expected: dict[str, tuple[int, ...]] = {}
        for leaf in ("weight", "bias"):
            if leaf in roles and f"{module}.{leaf}" in shapes:
                expected[leaf] = shapes[f"{module}.{leaf}"]
        if len(shape := shapes.get(f"{module}.weight", ())) != 2:
            return expected
        if "trainable_tokens_delta" in roles:
            expected["trainable_tokens_delta"] = (len(self._get_token_indices(module)), shape[1])
        if any("lora" in role for role in roles):
            is_embedding = module in (self._family.embedding, self._family.position_embedding)
            out_features, in_features = shape[::-1] if is_embedding else shape
            rank = self._get_module_option(module, "r", "rank_pattern")
            role_format = "lora_embedding_{}" if is_embedding else "lora_{}.weight"
            expected[role_format.format("A")] = (rank, in_features)
            expected[role_format.format("B")] = (out_features, rank)
            if self._config.get("use_dora"):
                expected["lora_magnitude_vector"] = (out_features,)
            if "lora_B.bias" in roles and f"{module}.bias" in shapes:
                expected["lora_B.bias"] = (out_features,)
        return expected

    def _get_module_option(self, module: str, field: str, pattern_field: str) -> Any:
        """Returns the first value in ``pattern_field`` that matches ``module``, or ``field``."""
        for pattern, value in (self._config.get(pattern_field) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", self._peft_module_names[module]):
                return value
        return self._config.get(field, 8)  # PEFT's default of both the rank and alpha.

    def _get_scale(self, module: str) -> float:
        rank = self._get_module_option(module, "r", "rank_pattern")
        alpha = self._get_module_option(module, "lora_alpha", "alpha_pattern")
        return float(alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank))

    def _get_token_indices(self, module: str) -> list[int]:
        indices = self._config.get("trainable_token_indices") or []
        if not isinstance(indices, dict):
            return list(indices)
        name = self._peft_module_names[module]
        # A tied LM head shares the indices of the embedding.
        matches = [value for key, value in indices.items() if name.endswith(key)]
        return list((matches or [*indices.values()])[0])

    def _is_saved_copy(self, module: str) -> bool:
        """Returns whether PEFT trained a copy of ``module``, which is not tied to any other."""
        suffixes = tuple(self._config.get("modules_to_save") or ())
        return module in self._roles and self._peft_module_names[module].endswith(suffixes)

    def _make_error(self, feature: str) -> OmniQuantError:
        return OmniQuantError(
            f"Cannot merge the adapter in {self._directory}, which has {feature}; merge it with "
            "PEFT's merge_and_unload(), and pass the saved model."
        )
