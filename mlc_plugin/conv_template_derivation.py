"""Derives MLC-LLM conversation templates from a model's Jinja chat template.

The chat template is rendered with marker strings as messages. The text between the markers then
gives the role prefixes and the separators::

    header USER after_user ASSISTANT after_assistant USER generation_prompt
"""

import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from mlc_llm.protocol.conversation_protocol import Conversation, MessagePlaceholders

from omniquant.errors import OmniQuantError
from omniquant.models.chat_template import Message, PromptEncoder

_NAME = "derived"
_MARKER = "OMNIQUANTMARKER"
_SYSTEM, _USER, _ASSISTANT = (
    {"role": role, "content": _MARKER} for role in ("system", "user", "assistant")
)
_SYSTEM_PLACEHOLDER = MessagePlaceholders.SYSTEM.value


def render_text(encoder: PromptEncoder, messages: Sequence[Message]) -> str | None:
    """Returns the prompt for ``messages``, or None if the chat template rejects them."""
    try:
        return encoder.render(messages)
    except OmniQuantError:
        return None


def find_end_of_turn(encoder: PromptEncoder) -> int | None:
    """Returns the id of the special token that follows a reply in the chat template, if any."""
    segments = _render_segments(encoder, [_USER, _ASSISTANT, _USER])
    token = segments and _match_special_token(encoder, segments[2].lstrip())
    return encoder.tokenizer.token_to_id(token) if token else None


def derive_conv_templates(encoder: PromptEncoder) -> Iterator[Conversation]:
    """Yields candidates, which differ in where the system message goes. The caller tests them."""
    segments = _render_segments(encoder, [_USER, _ASSISTANT, _USER])
    if segments is None:
        return
    header, after_user, after_assistant, generation_prompt = segments
    end_token = re.escape(_match_special_token(encoder, after_assistant.lstrip()))
    user_prefix = re.sub(rf"\A\s*{end_token}\s*", "", after_assistant)
    assistant_end = after_assistant.removesuffix(user_prefix)
    shared = os.path.commonprefix([after_user, generation_prompt])  # noqa: RUF071 (not paths)
    user_end = assistant_end if shared.startswith(assistant_end) else ""
    assistant_format = after_user.removeprefix(shared) + MessagePlaceholders.ASSISTANT.value
    reasoned = {"role": "assistant", "content": "<think>OMNIQUANTREASONING</think>" + _MARKER}
    history = render_text(encoder, [_USER, reasoned, _USER]) or ""
    for system_fields in _derive_system_fields(encoder, header, user_prefix):
        yield Conversation(
            name=_NAME,
            roles={
                "user": user_prefix,
                "assistant": shared.removeprefix(user_end),
                "tool": user_prefix,
            },
            role_templates={"assistant": assistant_format},
            role_empty_sep=generation_prompt.removeprefix(shared),
            seps=[user_end, assistant_end],
            strip_reasoning_in_history="OMNIQUANTREASONING" not in history,
            **system_fields,
        )


def _derive_system_fields(
    encoder: PromptEncoder, header: str, user_prefix: str
) -> Iterator[dict[str, Any]]:
    """Yields the fields of ``Conversation`` that make the text before the first user message."""
    # A template that rejects system messages gets them as a paragraph of the first user turn.
    before, after, _ = _render_segments(encoder, [_SYSTEM, _USER]) or (header, "\n\n", "")

    def make_fields(system_template: str, **fields: Any) -> dict[str, Any]:
        has_own_turn = system_template.endswith(user_prefix)
        return fields | {
            "system_template": system_template.removesuffix(user_prefix),
            "add_role_after_system_message": has_own_turn,
        }

    with_system = before + _SYSTEM_PLACEHOLDER + after
    default = re.fullmatch(f"{re.escape(before)}(.*){re.escape(after)}", header, re.DOTALL)
    if default:
        yield make_fields(with_system, system_message=default[1])
    # The system turn is omitted when it is empty, so what precedes it must be token ids. MLC-LLM
    # 9fa644f5 ignores render_empty_system_message.
    start = header.removesuffix(user_prefix)
    yield make_fields(
        with_system.removeprefix(start),
        system_prefix_token_ids=encoder.tokenizer.encode(start, add_special_tokens=False).ids,
        render_empty_system_message=False,
    )
    yield make_fields(header + _SYSTEM_PLACEHOLDER)


def _render_segments(encoder: PromptEncoder, messages: Sequence[Message]) -> list[str] | None:
    """Returns the texts around the messages, or None unless each message appears once."""
    segments = (render_text(encoder, messages) or "").split(_MARKER)
    return segments if len(segments) == len(messages) + 1 else None


def _match_special_token(encoder: PromptEncoder, text: str) -> str:
    """Returns the longest special token that ``text`` starts with, or an empty string."""
    tokens = encoder.tokenizer.get_added_tokens_decoder().values()
    matches = (
        token.content for token in tokens if token.special and text.startswith(token.content)
    )
    return max(matches, key=len, default="")
