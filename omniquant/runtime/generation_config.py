"""Combines the sampling options that the user passes with a model's ``generation_config.json``."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from omniquant.errors import OmniQuantError
from omniquant.models.hub import read_json_object
from omniquant.runtime.sampling import SamplingOptions, check_number

DEFAULT_MAX_TOKENS = 512
_TRANSFORMERS_DEFAULT_TOP_K = 50
_FILTER_NAMES = frozenset({"top_k", "top_p", "min_p"})
# Fields that change the tokens that transformers generates, with the value that disables each.
_UNSUPPORTED_FIELDS: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


def resolve_generation_options(
    model_directory: Path | None, max_tokens: int | None, **sampling_arguments: float | None
) -> tuple[SamplingOptions, int]:
    """Returns the sampling options and the maximum token count of a reply.

    An argument that is not None overrides the model's value. Decoding is greedy unless an argument
    sets the temperature or a filter such as ``top_p``, or the model sets ``do_sample``.

    Args:
        model_directory: The model whose ``generation_config.json`` supplies the defaults, or None.
        max_tokens: The maximum token count of a reply.
        **sampling_arguments: Fields of ``SamplingOptions``.

    Raises:
        OmniQuantError: A value is invalid, or the file is missing or sets an unsupported field.
    """
    config = {} if model_directory is None else _read_generation_config(model_directory)
    arguments: dict[str, Any] = {
        name: value for name, value in sampling_arguments.items() if value is not None
    }
    values: dict[str, Any] = {
        field.name: config[field.name] for field in fields(SamplingOptions) if field.name in config
    }
    is_sampled = config.get("do_sample") or _FILTER_NAMES & arguments.keys()
    values["temperature"] = config.get("temperature", 1.0) if is_sampled else 0.0
    if max_tokens is None:
        max_tokens = config.get("max_new_tokens", DEFAULT_MAX_TOKENS)
    check_number("--max-tokens", max_tokens, 1, is_integer=True)
    return SamplingOptions(**values | arguments), max_tokens


def _read_generation_config(model_directory: Path) -> dict[str, Any]:
    path = model_directory / "generation_config.json"
    hint = "omit --generation-config, and pass options such as --temperature instead"
    if not path.is_file():
        raise OmniQuantError(f"{path} does not exist; {hint}.")
    config = {name: value for name, value in read_json_object(path).items() if value is not None}
    for name, disabled_value in _UNSUPPORTED_FIELDS.items():
        if config.get(name, disabled_value) != disabled_value:
            raise OmniQuantError(f"{path} sets {name}, which chat does not support; {hint}.")
    if config.get("top_k") == -1:  # vLLM's value for no limit.
        config["top_k"] = 0
    return {"top_k": _TRANSFORMERS_DEFAULT_TOP_K} | config
