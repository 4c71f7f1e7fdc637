"""Loads models and tokenizers. torch and transformers are imported on first use."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.checkpoint.auxiliary_files import VOCABULARY_FILES, match_files
from omniquant.checkpoint.safetensors_reader import SafetensorsReader
from omniquant.errors import OmniQuantError
from omniquant.families import FAMILIES
from omniquant.models.adapter import has_adapter
from omniquant.models.hub import (
    ModelSource,
    is_multimodal_model,
    list_weight_files,
    wrap_load_errors,
)
from omniquant.models.meta_model import load_transformers_config
from omniquant.models.overlay import normalize_encodings
from omniquant.models.weights import is_droppable_tensor, make_unused_tensor_error

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


def load_tokenizer(model_directory: str | Path) -> PreTrainedTokenizerBase:
    """Returns the tokenizer in ``model_directory``. Custom code is never executed."""
    from transformers import AutoTokenizer

    # Without one of these files, transformers silently builds an empty tokenizer.
    if not match_files(Path(model_directory), VOCABULARY_FILES):
        raise OmniQuantError(
            f"{model_directory} has no tokenizer.json; copy the model's tokenizer there."
        )
    with wrap_load_errors(f"the tokenizer in {model_directory}"):
        directory = normalize_encodings(Path(model_directory))
        tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    if not isinstance(max_length := tokenizer.model_max_length, (int, float)):
        raise OmniQuantError(
            f"tokenizer_config.json in {model_directory} gives model_max_length as "
            f"{max_length!r}; change it to an integer."
        )
    return tokenizer


def load_model(
    model_directory: str | Path, dtype: torch.dtype, device: torch.device | str
) -> PreTrainedModel:
    """Loads a full-precision model or a checkpoint as a transformers model in evaluation mode.

    A checkpoint's weights are dequantized to ``dtype``. If its scheme quantizes activations, the
    returned model fake-quantizes them. A PEFT adapter is merged.

    Raises:
        OmniQuantError: A weight is missing, unused or of the wrong shape, or the model needs
            custom code.
    """
    from omniquant.models.lazy_weights import LazyWeights
    from omniquant.models.simulation import simulate_activation_quantization

    source = ModelSource.locate(model_directory)
    config, model_directory = source.read_config(), source.resolve()
    family = FAMILIES.get(str(config.get("model_type")))
    scheme = None
    if family and is_checkpoint(model_directory):
        scheme = Checkpoint.open(model_directory).scheme
    if family and (
        family.experts
        or (scheme and scheme.has_permutations)
        or has_adapter(model_directory)
        or is_multimodal_model(model_directory)
        or ("quantization_config" in config and not family.transformers_loads_checkpoint)
    ):
        model = LazyWeights(model_directory).load_full_model(device, dtype)
    else:
        model = _load_with_transformers(model_directory, dtype, device)
    if family and scheme:
        simulate_activation_quantization(model.get_submodule(family.blocks), scheme.activations)
    return model


def _load_with_transformers(
    model_directory: Path, dtype: torch.dtype, device: torch.device | str
) -> PreTrainedModel:
    from compressed_tensors.compressors import decompress_module
    from transformers import AutoModelForCausalLM

    config = load_transformers_config(model_directory)
    is_quantized = hasattr(config, "quantization_config")
    with wrap_load_errors(f"the model in {model_directory}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            model_directory,
            config=config,
            dtype=dtype,
            device_map=device,
            use_safetensors=True,
            trust_remote_code=False,
            use_kernels=False,  # They are code that transformers downloads from the Hub.
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # So that the error below can name the parameter.
        )
    model, loading_info = loaded
    if not is_quantized and (unused_keys := sorted(loading_info["unexpected_keys"])):
        files = SafetensorsReader(model_directory, list_weight_files(model_directory))
        for name in unused_keys:
            if not is_droppable_tensor(files, name):
                raise make_unused_tensor_error(model_directory, name)
    mismatched_keys = (key for key, *_ in loading_info["mismatched_keys"])
    if unloaded_keys := sorted({*loading_info["missing_keys"], *mismatched_keys}):
        raise OmniQuantError(
            f"{model_directory} lacks {unloaded_keys[0]} in the shape that config.json implies "
            f"({len(unloaded_keys)} such parameters); download or save the model again."
        )
    if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
        # transformers decompresses in a hook on the first forward pass, which never runs for
        # callers of the decoder or of one block. Its `dequantize=True` is not an alternative: it
        # unpacks every layer in the format of the first layer.
        with wrap_load_errors(f"the model in {model_directory}"):
            for module in model.modules():
                decompress_module(module)
            compressor.remove_decompression_hook(model)
    return model


def resolve_torch_device(name: str) -> torch.device:
    """Returns the device ``name``, in any letter case. ``auto`` prefers an accelerator to the CPU.

    Raises:
        OmniQuantError: The device is not available.
    """
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name.lower() == "auto":
        return accelerator or torch.device("cpu")
    available = ["cpu"]
    if accelerator is not None:
        available.append(accelerator.type)
        available += [f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count())]
    if name.lower() not in available:
        raise OmniQuantError(
            f"PyTorch finds no device {name!r} on this host; use auto, {', '.join(available)}."
        )
    return torch.device(name.lower())
