"""Finds the assistant's tokens in a conversation, for any chat template.

Few templates have ``{% generation %}`` tags. Comparing the lengths of rendered prefixes fails too,
because many templates render a turn differently when it is the last one. Instead, a marker is
appended to each message, which locates the end of that message in any rendering. The template's
text after a marker is then compared between the whole conversation and a prefix of it.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from omniquant.errors import OmniQuantError
from omniquant.text.documents import Document
from omniquant.text.messages import Conversation, Message
from omniquant.text.tokens import (
    count_common_prefix,
    encode_rendered_text,
    get_special_token_ids,
    render_conversation,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Alphanumeric, so that filters such as ``tojson`` and ``trim`` preserve it.
_MARKER = "Xq7MessageEnd{}Zq"
_MARKER_PATTERN = re.compile(_MARKER.format(r"(\d+)"))


@dataclass(frozen=True)
class _Rendering:
    text: str
    """Without the markers."""
    marker_offsets: dict[int, int]
    """The offset in ``text`` of each message's marker, by message index."""


def compute_assistant_mask(
    document: Document, token_ids: list[int], tokenizer: PreTrainedTokenizerBase
) -> list[bool]:
    """Returns whether each token of a conversation is one that the assistant generates.

    These are the tokens after the generation prompt, up to and including the end-of-turn token.

    Args:
        document: A conversation.
        token_ids: The result of ``encode_document`` for it, or a prefix of that.
        tokenizer: The tokenizer with the chat template.
    """
    assert not isinstance(document.body, str)
    locator = _ReplyLocator(document, document.body, tokenizer)
    special_ids = get_special_token_ids(tokenizer)

    def count_tokens_before(offset: int) -> int:
        prefix_ids = encode_rendered_text(locator.text[:offset], tokenizer)
        return count_common_prefix(prefix_ids, token_ids)

    mask = [False] * len(token_ids)
    for index, message in enumerate(document.body):
        if message["role"] != "assistant" or (span := locator.find_reply(index)) is None:
            continue
        start, end = map(count_tokens_before, span)
        if start == len(token_ids):
            break
        # The first special token after the content ends the turn. It can be just outside the span,
        # if it is the next role's token or if the last turn ends with another token.
        if (content_end := locator.get_content_end(index)) is not None:
            first_index = count_tokens_before(content_end)
        else:
            while end > start and str(tokenizer.decode(token_ids[end - 1 : end])).isspace():
                end -= 1
            first_index = max(start, end - 1)
        candidates = range(first_index, min(end + 1, len(token_ids)))
        end = next((i + 1 for i in candidates if token_ids[i] in special_ids), end)
        mask[start:end] = [True] * (end - start)
    return mask


class _ReplyLocator:
    """Finds character offsets in ``text``, the rendering of the ``messages`` of ``document``."""

    def __init__(
        self, document: Document, messages: Conversation, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._document, self._messages, self._tokenizer = document, messages, tokenizer
        self.text = render_conversation(document, tokenizer)
        self._marked_messages = [_append_marker(item, i) for i, item in enumerate(messages)]
        rendering = self._render(self._marked_messages)
        if rendering.text != self.text:
            # The template inspects the end of some content, so those messages get no marker.
            self._marked_messages = list(messages)
            for index, message in enumerate(messages):
                self._marked_messages[index] = _append_marker(message, index)
                if self._render(self._marked_messages).text != self.text:
                    self._marked_messages[index] = message
            rendering = self._render(self._marked_messages)
        self._marker_offsets = rendering.marker_offsets

    def get_content_end(self, index: int) -> int | None:
        """Returns the end of the content of message ``index``, if no tool calls accompany it."""
        return None if self._messages[index].get("tool_calls") else self._marker_offsets.get(index)

    def find_reply(self, index: int) -> tuple[int, int] | None:
        """Returns the start and end of message ``index``, or None if the template omits it."""
        start = self._find_prefix_end(index, add_generation_prompt=True)
        end = self._find_prefix_end(index + 1, add_generation_prompt=False)
        if (content_end := self.get_content_end(index)) is not None:
            end = max(end or 0, content_end)
            content = self._messages[index]["content"].strip()
            if self.text.endswith(content, 0, content_end):
                content_start = content_end - len(content)
                start = content_start if start is None else min(start, content_start)
        if start is None or end is None or end < start:
            return None
        reply = self.text[start:end]
        if not reply.strip():
            return (end, end) if index in self._marker_offsets else None
        return end - len(reply.lstrip()), start + len(reply.rstrip())

    def _find_prefix_end(self, message_count: int, add_generation_prompt: bool) -> int | None:
        """Returns the offset in ``text`` at which the rendering of the first messages ends."""
        prefix = self._render(self._marked_messages[:message_count], add_generation_prompt)
        if not prefix.text:
            return None
        offset = prefix_offset = 0
        if shared_indices := prefix.marker_offsets.keys() & self._marker_offsets.keys():
            index = max(shared_indices)
            offset, prefix_offset = self._marker_offsets[index], prefix.marker_offsets[index]
        return offset + count_common_prefix(self.text[offset:], prefix.text[prefix_offset:])

    def _render(self, messages: Conversation, add_generation_prompt: bool = False) -> _Rendering:
        """The result is empty if the template rejects ``messages``."""
        try:
            marked_text = render_conversation(
                replace(self._document, body=messages), self._tokenizer, add_generation_prompt
            )
        except OmniQuantError:
            return _Rendering("", {})
        offsets: dict[int, int] = {}
        removed_length = 0
        for match in _MARKER_PATTERN.finditer(marked_text):
            offsets.setdefault(int(match[1]), match.start() - removed_length)
            removed_length += len(match[0])
        return _Rendering(_MARKER_PATTERN.sub("", marked_text), offsets)


def _append_marker(message: Message, index: int) -> Message:
    """Marks the name of the last tool call, or else the last non-space character of the content."""
    marker = _MARKER.format(index)
    if message.get("tool_calls"):
        *calls, last_call = message["tool_calls"]
        function = last_call["function"] | {"name": last_call["function"]["name"] + marker}
        return message | {"tool_calls": [*calls, last_call | {"function": function}]}
    content = message["content"].rstrip()
    return message | {"content": content + marker + message["content"][len(content) :]}
