"""Lets MLC-LLM's Python engines format prompts with the model's own Jinja chat template.

A conversation template cannot express every chat template: some move the system message, trim
messages or contain the date. ``gen_config`` therefore stores the chat template beside it.
"""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from mlc_llm.protocol.conversation_protocol import Conversation

from omniquant.compiler.mlc_artifacts import CHAT_TEMPLATE_KEY
from omniquant.models.chat_template import PromptEncoder, render_chat_template

_TEXT_ROLES = ("system", "user", "assistant")


class _RenderedConversation(Conversation):
    prompt: str

    def as_prompt(self, config: Any = None) -> list[str]:
        return [self.prompt]


def build_chat_template_record(
    encoder: PromptEncoder, conv_template: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the value of ``CHAT_TEMPLATE_KEY`` in a chat config that has ``conv_template``."""
    return {
        "source": encoder.snapshot.chat_template,
        "special_tokens": encoder.snapshot.special_tokens,
        "conv_template_sha256": _hash_json(conv_template),
    }


def render_conversation(
    request: Any, chat_config: Mapping[str, Any], conversation: Conversation
) -> Conversation:
    """Returns a copy of ``conversation`` whose prompt is the chat template's for ``request``.

    It returns ``conversation`` itself if the user has edited it in ``chat_config``, if ``request``
    has tools or content parts, or if the chat template does not accept the messages.
    """
    record = chat_config[CHAT_TEMPLATE_KEY]
    messages = [message.model_dump(exclude_none=True) for message in request.messages]
    is_plain_text = not request.tools and all(
        message["role"] in _TEXT_ROLES and isinstance(message.get("content"), str)
        for message in messages
    )
    is_edited = record["conv_template_sha256"] != _hash_json(chat_config["conv_template"])
    if is_edited or not is_plain_text:
        return conversation
    prompt = _render_prompt(record, messages)
    if prompt is None and len(messages) > 1 and messages[0]["role"] == "system":
        # The template has no system turn, so the text becomes a paragraph of the next message.
        system, first, *others = messages
        first = first | {"content": f"{system['content']}\n\n{first['content']}"}
        prompt = _render_prompt(record, [first, *others])
    if prompt is None:
        return conversation
    fields = dict(conversation) | {"system_prefix_token_ids": None, "prompt": prompt}
    return _RenderedConversation.model_construct(**fields)


def _render_prompt(record: Mapping[str, Any], messages: list[dict[str, Any]]) -> str | None:
    """Returns None if the template rejects ``messages``, or drops a system message."""
    try:
        prompt = render_chat_template(record["source"], messages, record["special_tokens"])
    except Exception:  # A template is a program, and can raise any exception.
        return None
    system_texts = (message["content"] for message in messages if message["role"] == "system")
    return prompt if all(text.strip() in prompt for text in system_texts) else None


def _hash_json(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
