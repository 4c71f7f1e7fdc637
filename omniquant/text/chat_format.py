"""Extracts the token ids that a chat template inserts between the messages of a conversation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from omniquant.errors import OmniQuantError
from omniquant.text.documents import Document
from omniquant.text.tokens import render_conversation
from omniquant.utils.progress import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONTENT_PLACEHOLDER = "Xyzzy"


@dataclass(frozen=True)
class ChatFormat:
    """The token ids that precede the content of each message."""

    prefix_ids: list[int]
    """Before the first user message, including any default system prompt."""
    assistant_turn_ids: list[int]
    """Between a user message and the assistant's reply."""
    user_turn_ids: list[int]
    """Between the assistant's reply and the next user message."""


def extract_chat_format(tokenizer: PreTrainedTokenizerBase) -> ChatFormat | None:
    """Returns the format, or None if ``tokenizer`` has no template that renders a dialogue."""
    if tokenizer.chat_template is None or not tokenizer.is_fast:
        return None
    roles = ("user", "assistant", "user")
    messages = [{"role": role, "content": _CONTENT_PLACEHOLDER} for role in roles]
    try:
        text = render_conversation(
            Document(messages, "A dialogue of three messages"),
            tokenizer,
            add_generation_prompt=True,
        )
    except OmniQuantError as error:
        logger.warning(f"Generating only plain text. {error}")
        return None
    separators = text.split(_CONTENT_PLACEHOLDER)
    if len(separators) != len(messages) + 1:
        return None

    # Tokenize the entire text: in isolation, a separator could gain or lose a leading space.
    encoding = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    tokens = list(zip(encoding["input_ids"], encoding["offset_mapping"], strict=True))
    separator_ids, start = [], 0
    for separator in separators:
        end = start + len(separator)
        separator_ids.append(
            [token_id for token_id, (left, right) in tokens if start <= left and right <= end]
        )
        start = end + len(_CONTENT_PLACEHOLDER)
    prefix_ids, _, user_turn_ids, assistant_turn_ids = separator_ids
    return ChatFormat(prefix_ids, assistant_turn_ids, user_turn_ids) if prefix_ids else None
