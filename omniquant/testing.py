"""Deterministic random two-block models with a tokenizer, for tests and the GPU check."""

from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerFast,
)

from omniquant.families import FAMILIES, GeneralFamily

_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TOKENIZER_VOCAB_SIZE = 300
_VOCAB_MATRIX_NAMES = ("embed_tokens", "embed_in", "wte", "lm_head")
_CHATML_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_TOKENIZER_TRAINING_TEXT = (
    "system user assistant. What is the capital of France? The capital of France is Paris. "
    "The quick brown fox jumps over the lazy dog, and then there is nothing more to tell."
)

_MAX_CACHED_MODEL_BYTES = 4 * 2**20
_model_file_cache: dict[str, dict[str, bytes]] = {}
"""The contents of the files of each small model that this process has saved, by its arguments."""


def save_tiny_model(directory: str | Path, model_type: str, **config_overrides: Any) -> Path:
    """Saves a random float32 model, whose values are exact in float16, and its tokenizer.

    Equal arguments give byte-identical files. The global random state is not changed.

    Args:
        directory: The output directory, which is created if necessary.
        model_type: A ``model_type`` of transformers.
        **config_overrides: Fields of the model's config.

    Returns:
        ``directory`` as a ``Path``.
    """
    directory, cache_key = Path(directory), repr((model_type, config_overrides))
    directory.mkdir(parents=True, exist_ok=True)
    if cache_key in _model_file_cache:
        for file_name, content in _model_file_cache[cache_key].items():
            (directory / file_name).write_bytes(content)
        return directory
    was_empty = not any(directory.iterdir())
    _build_model(model_type, config_overrides).save_pretrained(directory)
    make_tiny_tokenizer().save_pretrained(directory)
    files = list(directory.iterdir())
    if was_empty and sum(file.stat().st_size for file in files) <= _MAX_CACHED_MODEL_BYTES:
        _model_file_cache[cache_key] = {file.name: file.read_bytes() for file in files}
    return directory


def make_tiny_config(model_type: str, config_overrides: dict[str, Any]) -> PreTrainedConfig:
    """Returns the config that ``save_tiny_model`` uses for the same arguments."""
    config_fields: dict[str, Any] = {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 320,
        "max_position_embeddings": 2048,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    if model_type == "mistral":
        config_fields["sliding_window"] = None
    config_fields |= deepcopy(config_overrides)  # transformers modifies nested values.
    if isinstance(FAMILIES.get(model_type), GeneralFamily):
        config_class = CONFIG_MAPPING[model_type]
        known_names = {*config_overrides, *config_class.attribute_map, *config_class().to_dict()}
        if "head_dim" in known_names:
            head_dim = config_fields["hidden_size"] // config_fields["num_attention_heads"]
            config_fields.setdefault("head_dim", head_dim)
        config_fields = {
            config_class.attribute_map.get(name, name): value
            for name, value in config_fields.items()
            if name in known_names
        }
    elif model_type in ("opt", "falcon"):
        del config_fields["num_key_value_heads"], config_fields["intermediate_size"]
    else:
        config_fields.setdefault(
            "head_dim", config_fields["hidden_size"] // config_fields["num_attention_heads"]
        )
    return AutoConfig.for_model(model_type, **config_fields)


def _build_model(model_type: str, config_overrides: dict[str, Any]) -> PreTrainedModel:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(make_tiny_config(model_type, config_overrides))
        for name, parameter in model.named_parameters():
            values = _sample_parameter(name, parameter.shape)
            # These norms apply 1 + weight. Only Nemotron's do not start from zero.
            if name.endswith("norm.weight") and (model_type == "nemotron" or not parameter.any()):
                values -= 1
            if "gemma4" in model_type and name.endswith("k_norm.weight"):
                values /= len(values) ** 0.5  # Gemma 4 has no other scale of the attention scores.
            parameter.data = values.half().float()
        stored_names = model.state_dict().keys()
        for name, buffer in model.named_buffers():
            if name in stored_names:
                buffer.copy_(_sample_parameter(name, buffer.shape).half())
    return model


def _sample_parameter(name: str, shape: torch.Size) -> torch.Tensor:
    # The default initialization gives near-uniform attention and logits, which hide most bugs.
    if name.endswith("A_log"):  # A gated delta layer then remembers tens of tokens, not just one.
        return 0.5 * torch.randn(shape) - 3.5
    if name.endswith("bias"):
        return 0.5 * torch.randn(shape)
    if len(shape) == 1 or name.endswith("norm.weight"):  # Cohere has a row for each head.
        return torch.exp(0.3 * torch.randn(shape))
    scale = 2.0 if any(part in name for part in _VOCAB_MATRIX_NAMES) else 1.0
    return scale * torch.randn(shape) / shape[-1] ** 0.5


@cache
def make_tiny_tokenizer() -> PreTrainedTokenizerFast:
    """Returns a shared byte-level BPE tokenizer with 300 tokens and the ChatML template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_TOKENIZER_VOCAB_SIZE,
        special_tokens=_SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_TOKENIZER_TRAINING_TEXT], trainer)
    pad, bos, eos = _SPECIAL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pad,
        bos_token=bos,
        eos_token=eos,
        chat_template=_CHATML_TEMPLATE,
    )
