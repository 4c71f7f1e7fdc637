"""Locates the text model in a multimodal model. Its encoders are never quantized or loaded."""

import re
from collections.abc import Mapping
from typing import Any

from omniquant.families import FAMILIES
from omniquant.families.family import GeneralFamily, Multimodal

# These apply to the text model, but are stored at the top level of the config.
_TOP_LEVEL_FIELDS = (
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "tie_word_embeddings",
    "dtype",
    "torch_dtype",
    "quantization_config",
)

# Weight files name the text model ``language_model.model`` or ``model.language_model``.
_TEXT_MODEL_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_ENCODER_PREFIXES = (
    *("vision_tower.", "vision_model.", "visual.", "audio_tower."),
    *("multi_modal_projector.", "embed_vision.", "embed_audio.", "vision_embedder."),
)


def is_multimodal_config(config: Mapping[str, Any]) -> bool:
    """Returns whether ``config`` nests the config of a supported text model."""
    return bool(_find_text_families(config))


def extract_text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of the text model's config, with its family's corrections."""
    text_config = _unwrap_config(config)
    family = FAMILIES.get(str(text_config.get("model_type")))
    return (
        dict(family.correct_config(text_config))
        if isinstance(family, GeneralFamily)
        else text_config
    )


def _unwrap_config(config: Mapping[str, Any]) -> dict[str, Any]:
    if not (families := _find_text_families(config)):
        return dict(config)
    model_type = config["text_config"].get("model_type")
    if model_type in (None, config["model_type"]):
        model_type = next(iter(families))
    multimodal = families.get(model_type)
    if multimodal is None:
        return dict(config)
    top_level = {key: config[key] for key in _TOP_LEVEL_FIELDS if config.get(key) is not None}
    model_class = {"model_type": model_type, "architectures": [multimodal.text_model_class]}
    return {**multimodal.text_defaults, **config["text_config"], **top_level, **model_class}


def get_multimodal_model_type(text_model_type: str) -> str | None:
    """Returns the ``model_type`` of the multimodal model that contains such a text model."""
    family = FAMILIES.get(text_model_type)
    return family.multimodal.model_type if family and family.multimodal else None


def strip_text_model_prefix(tensor_name: str) -> str:
    """Returns the name that the tensor ``tensor_name`` has in a text-only model."""
    return _TEXT_MODEL_PREFIX.sub("", tensor_name)


def is_vision_tensor(tensor_name: str) -> bool:
    """Returns whether ``tensor_name`` belongs to a vision or audio encoder, or to its projector."""
    return tensor_name.removeprefix("model.").startswith(_ENCODER_PREFIXES)


def _find_text_families(config: Mapping[str, Any]) -> dict[str, Multimodal]:
    """Returns the families that the ``text_config`` of ``config`` can have, by ``model_type``."""
    if not isinstance(config.get("text_config"), dict):
        return {}
    return {
        model_type: family.multimodal
        for model_type, family in FAMILIES.items()
        if family.multimodal
        and config.get("model_type") in (family.multimodal.model_type, model_type)
    }
