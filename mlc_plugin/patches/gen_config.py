"""Patches ``mlc_llm gen_config``."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from mlc_plugin.artifact_checks import format_convert_command
from mlc_plugin.model import check_sharding, make_model_entry
from mlc_plugin.patches.wrap import wrap_function
from mlc_plugin.validation import check_source_model, get_model_directory, read_source_scheme
from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.checkpoint.layout import CONFIG_FILE
from omniquant.compiler.mlc_artifacts import (
    AUTO_TEMPLATE,
    CHAT_CONFIG_FILE,
    CHAT_TEMPLATE_KEY,
    CHECKPOINT_SUBDIRECTORY,
    FINGERPRINT_KEY,
    SCHEME_KEY,
    TEMPLATE_REMARK_PREFIX,
    dump_scheme_fields,
    parse_omniquant_scheme,
    read_json_or_empty,
    read_weight_metadata,
)
from omniquant.compiler.serving_memory import choose_budget
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from omniquant.utils.atomic import write_file_atomically
from omniquant.utils.progress import logger
from omniquant.utils.shareable import write_shareable_file

if TYPE_CHECKING:
    from omniquant.models.chat_template import PromptEncoder

# MLC-LLM takes only the name of a registered template. Its JSON is then overwritten.
_PLACEHOLDER_TEMPLATE = "LM"
_TOKENIZER_FILE = "tokenizer.json"
_TOKENIZER_CONFIG_FILE = "tokenizer_config.json"


def extend(module: ModuleType) -> None:
    """Wraps ``mlc_llm.interface.gen_config.gen_config``."""
    wrap_function(module, "gen_config", _generate_config)


def _generate_config(original: Callable[..., None], **arguments: Any) -> None:
    quantization, output = arguments["quantization"].name, Path(arguments["output"])
    model_path = Path(arguments["config"])
    architecture = check_source_model(model_path, quantization)
    weight_scheme = read_weight_metadata(output).get(SCHEME_KEY)
    if parse_omniquant_scheme(weight_scheme) and weight_scheme != quantization:
        raise OmniQuantError(
            f"{output} contains {weight_scheme} weights, not {quantization}; choose another output "
            f"directory, or first run {format_convert_command(quantization, output)}."
        )
    if architecture is None:
        return original(**arguments)
    if not is_checkpoint(get_model_directory(model_path)) and (
        checkpoint := _find_converted_checkpoint(output)
    ):
        # A merged adapter may have changed the tokenizer, the chat template and the sizes.
        logger.info(f"Using {checkpoint.path}, from which the weights in {output} were converted.")
        model_path = arguments["config"] = checkpoint.path / CONFIG_FILE
        architecture = checkpoint.architecture
    scheme = read_source_scheme(get_model_directory(model_path), quantization)
    shard_count = arguments["tensor_parallel_shards"]
    check_sharding(architecture, scheme, 1 if shard_count is None else shard_count)
    arguments["model"] = make_model_entry(architecture, arguments["model"].name)
    # Imported here, because built-in schemes do not need its dependencies.
    from mlc_plugin.conv_template import load_prompt_encoder, resolve_conv_template
    from mlc_plugin.jinja_prompt import build_chat_template_record

    model_directory, template_name = get_model_directory(model_path), arguments["conv_template"]
    encoder = load_prompt_encoder(model_directory, template_name)
    template, remark = resolve_conv_template(model_directory, encoder, template_name)
    max_context = architecture.max_context_length
    if max_context < architecture.max_positions and not arguments["sliding_window_size"]:
        limit_name = architecture.context_limit_name
        logger.info(f"The context is limited to the model's {limit_name} of {max_context} tokens.")
    if (short_length := architecture.short_rope_length) and not arguments["context_window_size"]:
        logger.info(
            f"The context is {short_length} tokens, with LongRoPE's short factors. For up to "
            f"{max_context}, pass --context-window-size, which selects the long factors."
        )
    if arguments["prefill_chunk_size"] is None:
        arguments["prefill_chunk_size"] = _choose_prefill_chunk(architecture, scheme, arguments)
    # The config is parsed first, because a general family needs transformers for that.
    model_config = arguments["model"].config.from_file(model_path)
    config_reader = SimpleNamespace(from_file=lambda _path: model_config)
    arguments["model"] = replace(arguments["model"], config=config_reader)
    has_tokenizer_json = (model_directory / _TOKENIZER_FILE).is_file()
    with _hide_transformers() if has_tokenizer_json else nullcontext():
        original(**arguments | {"conv_template": _PLACEHOLDER_TEMPLATE})

    config = read_json_or_empty(output / CHAT_CONFIG_FILE) | {"conv_template": template}
    config["model_config"] |= dump_scheme_fields(scheme)
    if encoder is not None:
        config |= _write_tokenizer(encoder, output, config)
        if template_name == AUTO_TEMPLATE and encoder.has_chat_template:
            config[CHAT_TEMPLATE_KEY] = build_chat_template_record(encoder, template)
    if tokenizer_config := read_json_or_empty(output / _TOKENIZER_CONFIG_FILE):
        write_shareable_file(output / _TOKENIZER_CONFIG_FILE, tokenizer_config)
    write_shareable_file(output / CHAT_CONFIG_FILE, config)
    print(TEMPLATE_REMARK_PREFIX + remark)


def _find_converted_checkpoint(output: Path) -> Checkpoint | None:
    """Returns the checkpoint that ``convert_weight`` calibrated for the weights in ``output``."""
    if not is_checkpoint(output / CHECKPOINT_SUBDIRECTORY):
        return None
    checkpoint = Checkpoint.open(output / CHECKPOINT_SUBDIRECTORY)
    is_converted = checkpoint.fingerprint == read_weight_metadata(output).get(FINGERPRINT_KEY)
    return checkpoint if is_converted else None


def _choose_prefill_chunk(
    architecture: Architecture, scheme: Scheme, arguments: dict[str, Any]
) -> int:
    """MLC-LLM's default is 8192 tokens, and its engine reserves logits for each, twice."""
    context, max_batch = arguments["context_window_size"] or 0, arguments["max_batch_size"]
    budget = choose_budget(architecture, scheme, context if context > 0 else None, max_batch)
    return budget.prefill_chunk


@contextmanager
def _hide_transformers() -> Iterator[None]:
    """Keeps MLC-LLM from importing transformers and torch only to count the tokens."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Detecting active_vocab_size")

    upstream_logger = logging.getLogger("mlc_llm.interface.gen_config")
    upstream_logger.addFilter(is_relevant)
    module = sys.modules.get("transformers")
    sys.modules["transformers"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["transformers"]
        if module is not None:
            sys.modules["transformers"] = module
        upstream_logger.removeFilter(is_relevant)


def _write_tokenizer(
    encoder: "PromptEncoder", output: Path, config: dict[str, Any]
) -> dict[str, Any]:
    """Writes the tokenizer as transformers resolves it, and returns its fields of the config.

    The model's own tokenizer.json may lack added tokens, and may truncate or pad every prompt.
    """
    from mlc_llm.tokenizers import Tokenizer

    with write_file_atomically(output / _TOKENIZER_FILE) as temporary_path:
        encoder.tokenizer.save(str(temporary_path), pretty=False)
    token_count = max(encoder.tokenizer.get_vocab().values()) + 1
    return {
        "tokenizer_files": list(dict.fromkeys([*config["tokenizer_files"], _TOKENIZER_FILE])),
        "tokenizer_info": asdict(Tokenizer.detect_tokenizer_info(str(output))),
        "active_vocab_size": min(token_count, config["vocab_size"]),
    }
