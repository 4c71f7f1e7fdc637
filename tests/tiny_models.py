"""Named configurations of tiny random models, and helpers that derive other test models."""

import importlib
import json
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from omniquant.testing import make_tiny_tokenizer, save_tiny_model

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 10000.0,
    "factor": 8.0,
    "original_max_position_embeddings": 256,
}

# Each table maps a name to (model_type, config overrides).
# Llama-style models with unaligned shapes, tied weights, biases or scaled RoPE.
EDGE_CASE_MODELS = {
    "llama-gqa-tied-192": (
        "llama",
        {
            "hidden_size": 192,
            "num_attention_heads": 6,
            "intermediate_size": 160,
            "tie_word_embeddings": True,
        },
    ),
    "llama3-rope-odd-vocabulary": ("llama", {"rope_parameters": _LLAMA3_ROPE, "vocab_size": 331}),
    "mistral-wide-heads-96": (
        "mistral",
        {"hidden_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64},
    ),
    "qwen2-bias-160": (
        "qwen2",
        {"hidden_size": 160, "num_attention_heads": 5, "num_key_value_heads": 5},
    ),
    "qwen3-norms-tied-odd-vocabulary": (
        "qwen3",
        {"head_dim": 64, "tie_word_embeddings": True, "vocab_size": 333},
    ),
}

_SMALL_SIZES = {"hidden_size": 64, "intermediate_size": 96}
_OPT = _SMALL_SIZES | {"ffn_dim": 96, "tie_word_embeddings": True, "max_position_embeddings": 256}
_FALCON = _SMALL_SIZES | {"ffn_hidden_size": 96, "tie_word_embeddings": True}
_NEW_FALCON = _FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2}

# Families that run only in PyTorch.
TORCH_ONLY_MODELS = {
    "opt": ("opt", _OPT),
    "opt-post-norm": ("opt", _OPT | {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    "opt-gelu-untied-no-bias": (
        "opt",
        _OPT | {"activation_function": "gelu", "enable_bias": False, "tie_word_embeddings": False},
    ),
    "falcon-7b": ("falcon", _FALCON),
    "falcon-40b": ("falcon", _NEW_FALCON | {"bias": True}),
    "falcon-11b": ("falcon", _NEW_FALCON | {"num_ln_in_parallel_attn": 1}),
    "falcon-rw": ("falcon", _FALCON | {"multi_query": False, "parallel_attn": False, "bias": True}),
}

_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + index / 4 for index in range(12)],
    "long_factor": [4.0] * 12,
}
_GEMMA = _SMALL_SIZES | {
    "head_dim": 32,
    "query_pre_attn_scalar": 20,
    "sliding_window": 19,
    "layer_types": ["sliding_attention", "full_attention"],
    "tie_word_embeddings": True,
}
_GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 50000.0, "factor": 8.0},
}

# Deployable families whose blocks differ from Llama's.
VARIANT_MODELS = {
    "phi3": ("phi3", _SMALL_SIZES),
    "phi3-long-partial-rope": (
        "phi3",
        {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 512},
    ),
    # The softcaps are low enough to change the output.
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("gemma3_text", _GEMMA | {"rope_parameters": _GEMMA3_ROPE}),
    "mixtral": ("mixtral", _SMALL_SIZES | {"num_local_experts": 4}),
    "qwen3-moe": (
        "qwen3_moe",
        _SMALL_SIZES | {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
    ),
}
# The cases of the families that have row files of their own, one module for each.
ROW_FILE_MODELS = {
    name: case
    for path in sorted(Path(__file__).with_name("model_cases").glob("*.py"))
    for name, case in importlib.import_module(f"tests.model_cases.{path.stem}").MODELS.items()
}
NON_LLAMA_MODELS = VARIANT_MODELS | TORCH_ONLY_MODELS | ROW_FILE_MODELS


def save_named_model(directory, name, **config_overrides):
    """Saves the model ``name`` of the tables above, and returns ``directory``."""
    model_type, overrides = (EDGE_CASE_MODELS | NON_LLAMA_MODELS)[name]
    return save_tiny_model(directory, model_type, **overrides | config_overrides)


def save_multimodal_model(source_directory, directory):
    """Saves the Gemma 3 text model in ``source_directory`` as part of a multimodal model."""
    text_model = AutoModelForCausalLM.from_pretrained(source_directory)
    size_fields = ("hidden_size", "intermediate_size", "image_size", "patch_size")
    vision_config = dict.fromkeys(size_fields, 8) | {
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = AutoConfig.for_model(
        "gemma3",
        text_config=text_model.config.to_dict(),
        vision_config=vision_config,
        mm_tokens_per_image=1,
    )
    model = AutoModelForCausalLM.from_config(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.save_pretrained(directory)
    make_tiny_tokenizer().save_pretrained(directory)
    return directory


def save_modified_copy(source_directory, directory, edit_tensors):
    """Copies a model to ``directory``. ``edit_tensors`` modifies its state dict in place."""
    shutil.copytree(source_directory, directory)
    tensors = load_file(source_directory / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    edit_tensors(tensors)
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    return directory


def save_overflowing_model(directory):
    """Saves a tiny Llama whose residual stream exceeds float16's 65,504; its norms rescale it."""

    def scale_residual_stream(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight")):
                tensor *= 2**15

    return save_modified_copy(
        save_tiny_model(directory / "original", "llama"),
        directory / "overflowing",
        scale_residual_stream,
    )


def add_default_system_message(directory):
    """Makes the chat template in ``directory`` write a system turn if the messages have none."""
    path = directory / "chat_template.jinja"
    path.write_text(
        "{% if messages[0]['role'] != 'system' %}"
        "{{ '<|im_start|>system\nYou are tiny.<|im_end|>\n' }}{% endif %}" + path.read_text()
    )


def update_json_file(path, **fields):
    """Adds ``fields`` to the JSON object at ``path``."""
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
