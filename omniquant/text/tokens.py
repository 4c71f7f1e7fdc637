"""Tokenizes documents in the same way as prompts are tokenized at inference."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import chain
from typing import TYPE_CHECKING, Any

from omniquant.errors import OmniQuantError, summarize_error
from omniquant.text.documents import Document, validate_unicode
from omniquant.text.messages import REASONING_KEYS, Conversation, Message, encode_tool_arguments

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from omniquant.text.sources import TextSource

# Some templates print the current date. With a fixed one, an interrupted run finds the same tokens
# when it resumes on another day, and results are reproducible.
_TEMPLATE_DATE = datetime(2025, 1, 1, 12)
_DATE_CALL_PATTERN = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# Parameters of ``apply_chat_template`` that a record must not set.
_RESERVED_TEMPLATE_OPTIONS = {
    "chat_template",
    "tokenize",
    "add_generation_prompt",
    "return_assistant_tokens_mask",
}
# A long text is tokenized in segments of at least this length, which overlap.
_SEGMENT_CHARACTERS = 2**16
_OVERLAP_CHARACTERS = 2**11
_MIN_MATCHING_TOKENS = 16


def get_bos_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns ``[bos_token_id]`` if ``tokenizer`` prepends it to plain text, otherwise ``[]``.

    Many tokenizers define a BOS token and never add it.
    """
    first_ids = tokenizer.encode("a")[:1]
    return first_ids if first_ids == [tokenizer.bos_token_id] else []


def get_special_token_ids(tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Returns the ids of all special tokens. In generation, each one ends a text or a turn."""
    added_tokens = tokenizer.added_tokens_decoder
    return {*tokenizer.all_special_ids, *(i for i in added_tokens if added_tokens[i].special)}


def render_conversation(
    document: Document, tokenizer: PreTrainedTokenizerBase, add_generation_prompt: bool = False
) -> str:
    """Returns the text of the conversation ``document`` in the chat template of ``tokenizer``.

    Without a template, the messages are joined with blank lines. A prompt that starts with a
    special token is already formatted, and is concatenated with its completion.

    Raises:
        OmniQuantError: The template fails. The message names the location of ``document``.
    """
    messages = document.body
    assert not isinstance(messages, str)
    is_formatted = document.is_prompt_record and _starts_with_special_token(messages, tokenizer)
    if is_formatted or tokenizer.chat_template is None:
        text = ("" if is_formatted else "\n\n").join(map(_format_plain_message, messages))
        return validate_unicode(text, document.location)
    options = {
        name: value
        for name, value in (document.template_options or {}).items()
        if name not in _RESERVED_TEMPLATE_OPTIONS
    }
    try:
        template = _DATE_CALL_PATTERN.sub(
            lambda match: repr(_TEMPLATE_DATE.strftime(match[2])),
            tokenizer.get_chat_template(tools=options.get("tools")),
        )
        rendered = tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            **options,
        )
    except Exception as error:  # A template is a program, and can raise any exception.
        # Some templates, such as DeepSeek's, concatenate the arguments of a tool call as a string.
        if (encoded := list(map(encode_tool_arguments, messages))) != messages:
            document = replace(document, body=encoded)
            return render_conversation(document, tokenizer, add_generation_prompt)
        raise OmniQuantError(
            f"{document.location} is rejected by the model's chat template "
            f"({summarize_error(error)}); correct the messages or the template."
        ) from None
    return validate_unicode(str(rendered), document.location)


def encode_rendered_text(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the token ids of a result of ``render_conversation``. A template writes its BOS."""
    if tokenizer.chat_template is None:
        return _encode_plain_text(text, tokenizer)
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)


def encode_document(
    document: Document, tokenizer: PreTrainedTokenizerBase, source: TextSource | None = None
) -> list[int]:
    """Returns the token ids of ``document``, with the chat template applied to a conversation.

    BOS is not added if the text or the template already contains it. If the template omits a
    message or a tool call, a warning is logged once per ``source``.
    """
    if not document.body:
        return []
    if isinstance(document.body, str):
        return _encode_plain_text(document.body, tokenizer)
    text = render_conversation(document, tokenizer)
    if source is not None:
        for part in _find_omitted_parts(document.body, text):
            source.log_once(
                part,
                f"The model's chat template omits {part}, first in {document.location}. "
                "They are omitted from a served prompt too.",
            )
    return encode_rendered_text(text, tokenizer)


def encode_prompt(
    messages: Conversation,
    tokenizer: PreTrainedTokenizerBase,
    location: str,
    tools: list[Any] | None = None,
) -> list[int]:
    """Returns the token ids of ``messages`` and ``tools``, followed by the generation prompt.

    Raises:
        OmniQuantError: The chat template fails. The message names ``location``.
    """
    document = Document(messages, location, {"tools": tools})
    text = render_conversation(document, tokenizer, add_generation_prompt=True)
    return encode_rendered_text(text, tokenizer)


def encode_text_stream(
    chunks: Iterable[str], tokenizer: PreTrainedTokenizerBase
) -> Iterator[list[int]]:
    """Yields, in parts, the token ids that the concatenated ``chunks`` have as one document.

    A tokenizer needs over 100 bytes of memory per character, so it is given overlapping segments.
    The tokens near a segment's ends may differ from those of the whole text. Two segments are
    therefore joined inside their overlap, in a run of tokens on which they agree.
    """

    def encode_segment(segment: str) -> list[int]:
        return tokenizer.encode(segment, add_special_tokens=False, verbose=False)

    segments = _group_chunks(chunks)
    if not (text := next(segments, "")):
        return
    prefix_ids, suffix_ids = _get_enclosing_ids(text, tokenizer)
    yield prefix_ids
    token_ids, start = encode_segment(text), 0
    for segment in segments:
        overlap = text[-_OVERLAP_CHARACTERS:]
        overlap_ids, next_ids = encode_segment(overlap), encode_segment(overlap + segment)
        # Both segments agree with ``overlap_ids[match_start:match_end]``.
        pending_ids = token_ids[start:]
        match_start = len(overlap_ids) - count_common_prefix(overlap_ids[::-1], pending_ids[::-1])
        match_end = count_common_prefix(overlap_ids, next_ids)
        if match_end - match_start >= _MIN_MATCHING_TOKENS:
            start = (match_start + match_end) // 2
            yield pending_ids[: start - len(overlap_ids)]
            text, token_ids = overlap + segment, next_ids
        else:
            text += segment
            token_ids = encode_segment(text)
    yield token_ids[start:] + suffix_ids


def count_common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the number of leading items that ``first`` and ``second`` share."""
    mismatches = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(mismatches, min(len(first), len(second)))


def _encode_plain_text(text: str, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=not _has_bos(text, tokenizer), verbose=False)


def _has_bos(text: str, tokenizer: PreTrainedTokenizerBase) -> bool:
    return bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)


def _starts_with_special_token(messages: Conversation, tokenizer: PreTrainedTokenizerBase) -> bool:
    special_tokens = tokenizer.convert_ids_to_tokens(list(get_special_token_ids(tokenizer)))
    return any(message["content"].startswith(tuple(special_tokens)) for message in messages[:1])


def _get_enclosing_ids(
    text: str, tokenizer: PreTrainedTokenizerBase
) -> tuple[list[int], list[int]]:
    """Returns the special tokens before and after a document that starts with ``text``."""
    if _has_bos(text, tokenizer):
        return [], []
    content_ids, all_ids = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    start = all_ids.index(content_ids[0]) if content_ids else len(all_ids)
    return all_ids[:start], all_ids[start + len(content_ids) :]


def _group_chunks(chunks: Iterable[str]) -> Iterator[str]:
    """Concatenates ``chunks`` into segments of at least ``_SEGMENT_CHARACTERS``, but the last."""
    segment = ""
    for chunk in chunks:
        segment += chunk
        if len(segment) >= _SEGMENT_CHARACTERS:
            yield segment
            segment = ""
    if segment:
        yield segment


def _format_plain_message(message: Message) -> str:
    reasoning = next((str(message[key]) for key in REASONING_KEYS if message.get(key)), "")
    calls = (
        json.dumps(call["function"], ensure_ascii=False, default=str)
        for call in message.get("tool_calls", ())
    )
    return "\n\n".join(filter(None, chain([reasoning, message["content"]], calls)))


def _find_omitted_parts(messages: Conversation, text: str) -> Iterator[str]:
    """Yields a description of each message and tool call that is missing from ``text``."""
    for message in messages:
        # A template may trim or escape the content, or remove the reasoning that precedes it.
        last_words = re.findall(r"[^\W_]+", message["content"][-100:])[-1:]
        if any(word not in text for word in last_words) and not message["content"].endswith(">"):
            yield f"{message['role']} messages"
        if any(call["function"]["name"] not in text for call in message.get("tool_calls", ())):
            yield "tool calls"
