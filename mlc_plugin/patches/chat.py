"""Keeps ``mlc_llm chat`` from sending a prompt without tokens, which stops its engine.

Its warm-up request has an empty message. For a plain-text model without a BOS token, such as
GPT-2, the conversation template adds nothing to that.
"""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from mlc_plugin.patches.wrap import wrap_function
from omniquant.compiler.mlc_artifacts import (
    CHAT_CONFIG_FILE,
    PLAIN_TEXT_TEMPLATE,
    SCHEME_KEY,
    parse_omniquant_scheme,
    read_json_or_empty,
)


def extend(module: ModuleType) -> None:
    """Wraps the two methods of ``mlc_llm.interface.chat.ChatState`` that send a request."""
    for name in ("process_system_prompts", "generate"):
        wrap_function(module.ChatState, name, _skip_empty_request)


def _skip_empty_request(original: Callable[..., None], **arguments: Any) -> None:
    if arguments.get("prompt") or not _has_empty_template(arguments["self"].engine):
        original(**arguments)


def _has_empty_template(engine: Any) -> bool:
    if not hasattr(engine, "engine_config"):  # It is the client of a server.
        return False
    config = read_json_or_empty(Path(engine.engine_config.model) / CHAT_CONFIG_FILE)
    if not parse_omniquant_scheme(config.get(SCHEME_KEY)):
        return False
    template = config["conv_template"]
    return template["name"] == PLAIN_TEXT_TEMPLATE and not template.get("system_prefix_token_ids")
