"""Instantiates a transformers model without weights. torch is imported on first use."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from omniquant.architecture import Architecture
from omniquant.families import FAMILIES, GeneralFamily
from omniquant.families.general import create_transformers_config
from omniquant.families.validation import check_source_config
from omniquant.models.hub import read_config, wrap_load_errors
from omniquant.models.overlay import normalize_encodings
from omniquant.models.weights import ModelWeights

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Training scripts leave these in config.json. They select outputs, not the function.
_OUTPUT_OPTIONS = {
    "return_dict": True,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_router_logits": False,
}


def load_transformers_config(model_directory: Path) -> Any:
    """Returns the transformers config in ``model_directory``, without options that load code."""
    from transformers import AutoConfig

    fields = read_config(model_directory)
    with wrap_load_errors(f"the model in {model_directory}"):
        if isinstance(FAMILIES.get(str(fields.get("model_type"))), GeneralFamily):
            config = create_transformers_config(fields)
            config.quantization_config = fields.get("quantization_config")
        else:
            config = AutoConfig.from_pretrained(
                normalize_encodings(model_directory), trust_remote_code=False
            )
        for section in (config, config.get_text_config()):
            for name, value in _OUTPUT_OPTIONS.items():
                if hasattr(section, name):
                    setattr(section, name, value)
        # These can name a kernel on the Hub, which transformers would download and run.
        config._attn_implementation = config._experts_implementation = None
        if not getattr(config, "quantization_config", True):
            del config.quantization_config
    return config


def create_meta_model(model_directory: Path) -> PreTrainedModel:
    """Returns the text model in evaluation mode, with its parameters on the meta device.

    Every linear layer is an ``nn.Linear``, and each MoE expert has its own. The buffers that weight
    files store are parameters, and the others are computed, on the CPU.
    """
    import torch
    from transformers import AutoModelForCausalLM

    from omniquant.models.moe import unfuse_experts

    architecture = Architecture.from_config(read_config(model_directory))
    config = load_transformers_config(model_directory).get_text_config()
    # An adapter can change both.
    config.vocab_size, config.tie_word_embeddings = architecture.vocab_size, architecture.tied
    with wrap_load_errors(f"the model in {model_directory}"), torch.no_grad():
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        _replace_conv1d_layers(model)
        _initialize_buffers(model)
    # transformers renames a Mistral with ``layer_types`` to Ministral.
    model.config.model_type = architecture.model_type
    # Llama 4's names no submodule, so that ``base_model`` would include the LM head.
    model.base_model_prefix = architecture.family.blocks.partition(".")[0]
    unfuse_experts(model, architecture)
    model.tie_weights()
    return model.eval()


def _replace_conv1d_layers(model: PreTrainedModel) -> None:
    from torch import nn
    from transformers.pytorch_utils import Conv1D

    for name, module in list(model.named_modules()):
        if isinstance(module, Conv1D):
            model.set_submodule(name, nn.Linear(module.nx, module.nf, device="meta"))


def _initialize_buffers(model: PreTrainedModel) -> None:
    """Computes the buffers that weight files omit, and turns the others into parameters."""
    import torch

    stored_names = model.state_dict().keys()
    for module_name, module in model.named_modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if f"{module_name}.{name}" in stored_names:
                delattr(module, name)
                module.register_parameter(name, torch.nn.Parameter(buffer, requires_grad=False))
            else:
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
        if list(module.buffers(recurse=False)):
            model._init_weights(module)  # As in ``from_pretrained``.


def check_source_model(model_directory: Path, meta_model: PreTrainedModel | None = None) -> None:
    """Checks that all of a full-precision model's config fields and tensors are accounted for.

    Reads only file headers, unless a tied LM head is stored. ``meta_model`` is the result of
    ``create_meta_model``, if the caller already has it.

    Raises:
        OmniQuantError: The message names the field or the tensor that would be ignored or misread.
    """
    check_source_config(read_config(model_directory))
    model = create_meta_model(model_directory) if meta_model is None else meta_model
    parameters = model.named_parameters(remove_duplicate=False)
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters}
    ModelWeights(model_directory).check_tensors(shapes)
