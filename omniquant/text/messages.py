"""Converts the chat messages of OpenAI and ShareGPT files to the input format of chat templates."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from omniquant.errors import OmniQuantError

Message = dict[str, Any]
"""Has a ``role`` and a string ``content``, and may have other keys such as ``tool_calls``."""
Conversation = list[Message]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLE_ALIASES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_MEDIA_KEYWORDS = ("image", "audio", "video", "file", "document")


def parse_message(message: object, location: str, ignored_names: list[str]) -> Message:
    """Returns ``message`` with a standard role, text content and decoded tool calls.

    Other keys are passed on, unless they are null.

    Args:
        message: An object with ``role`` and ``content``, or with ``from`` and ``value``.
        location: The position of the record, for error messages.
        ignored_names: Receives a name for each content part that is not text, such as an image.

    Raises:
        OmniQuantError: ``message`` has another structure.
    """
    if isinstance(message, str) and message.startswith("{"):
        message = decode_embedded_json(message, "message", location)
    items = message.items() if isinstance(message, Mapping) else ()
    fields = {key: value for key, value in items if value is not None}
    role = fields.pop("role", fields.pop("from", None))
    content = fields.pop("content", fields.pop("value", None))
    if role == "function_call":  # ShareGPT stores the calls as the content.
        fields["tool_calls"], content = content, None
    if calls := fields.pop("tool_calls", None) or fields.pop("function_call", None):
        fields["tool_calls"] = _parse_tool_calls(calls, location)
    if isinstance(role, str):
        role = role.strip().lower()
        role = _ROLE_ALIASES.get(role, role)
    if content is None and fields.keys() & {"tool_calls", *REASONING_KEYS}:
        content = ""
    elif role == "tool" and content is not None and not _is_text_content(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    elif isinstance(content, list):
        content = "".join(_get_part_text(part, location, ignored_names) for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise OmniQuantError(
            f"{location} has a message without `role` and a text `content` (or `from` and "
            "`value`); correct or remove it."
        )
    return {"role": role, "content": content, **fields}


def encode_tool_arguments(message: Message) -> Message:
    """Returns ``message`` with the arguments of its tool calls as JSON strings."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def decode_embedded_json(value: object, name: str, location: str) -> Any:
    """Parses ``value`` if it is a string, as which tables and APIs store nested values.

    Raises:
        OmniQuantError: The string is not JSON. The message names ``name`` and ``location``.
    """
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise OmniQuantError(
            f"{location} has a string in `{name}` that is not valid JSON; correct or remove it."
        ) from None


def _is_text_content(content: object) -> bool:
    """Distinguishes a string or a list of content parts from a tool's structured result."""
    if isinstance(content, list):
        return any(isinstance(part, Mapping) and part.get("type") == "text" for part in content)
    return isinstance(content, str)


def _get_part_text(part: object, location: str, ignored_names: list[str]) -> str:
    text = part.get("text") if isinstance(part, Mapping) else part
    if isinstance(text, str):
        return text
    part_type = str(part.get("type")) if isinstance(part, Mapping) else type(part).__name__
    if not any(keyword in part_type for keyword in _MEDIA_KEYWORDS):
        raise OmniQuantError(
            f"{location} has a content part of type {part_type!r} without `text`; write tool calls "
            "as `tool_calls`, results as `tool` messages and reasoning as `reasoning_content`."
        )
    ignored_names.append(f"{part_type} parts")
    return ""


def _parse_tool_calls(calls: object, location: str) -> list[dict[str, Any]]:
    decoded = decode_embedded_json(calls, "tool_calls", location)
    return [
        _parse_tool_call(decode_embedded_json(call, "tool_calls", location), location)
        for call in (decoded if isinstance(decoded, list) else [decoded])
    ]


def _parse_tool_call(call: object, location: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    function = decode_embedded_json(function, "function", location)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise OmniQuantError(
            f"{location} has a tool call without a function `name`; correct or remove it."
        )
    # The OpenAI API encodes the arguments as a string, but chat templates expect an object.
    # A model can generate invalid JSON, which stays a string.
    arguments = function.get("arguments") or {}
    with suppress(OmniQuantError):
        arguments = decode_embedded_json(arguments, "arguments", location)
    call_id = {"id": call["id"]} if isinstance(call, Mapping) and call.get("id") else {}
    return {**call_id, "type": "function", "function": {**function, "arguments": arguments}}
