"""Parses dataset records into documents: plain text or conversations."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omniquant.errors import OmniQuantError
from omniquant.text.messages import Conversation, decode_embedded_json, parse_message

LocatedRecord = tuple[object, str]
"""A record of a file, and its position for error messages, such as "chat.jsonl, line 3"."""

_TEXT_FIELDS = ("text", "content", "sentence")
CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
_PROMPT_FIELDS = ("instruction", "prompt", "question", "query", "input")
_REPLY_FIELDS = ("output", "completion", "response", "answer")
DOCUMENT_FIELDS = (*_TEXT_FIELDS, *CONVERSATION_FIELDS, *_PROMPT_FIELDS, *_REPLY_FIELDS)
_PROMPT_SUPPLEMENT_FIELDS = ("input", "context")
_SYSTEM_FIELDS = ("system", "system_prompt")
_MAX_PASSAGE_CHARACTERS = 100_000


@dataclass(frozen=True, slots=True)
class Document:
    """One record of a text source, or one passage of a long text."""

    body: str | Conversation
    location: str
    """The position in the source, for error messages, such as "chat.jsonl, line 3"."""
    template_options: Mapping[str, Any] | None = None
    """The variables of the chat template for a conversation, such as ``tools``."""
    is_continuation: bool = False
    """Whether the text continues the preceding document."""
    is_prompt_record: bool = False
    """Whether the conversation is made from a prompt and a reply, such as Alpaca's."""

    def count_characters(self) -> int:
        """Returns the length of the text, or the approximate length of the conversation."""
        if isinstance(self.body, str):
            return len(self.body)
        values = [*(self.template_options or {}).values()]
        values += [value for message in self.body for value in message.values()]
        return sum(map(len, map(str, values)))


class RecordFields:
    """The fields of the object ``record`` at ``location``. Tracks which have been read.

    Names are case-insensitive. NaN, which pandas writes for a missing value, counts as null.
    """

    def __init__(self, record: Mapping[str, Any], location: str) -> None:
        self._location = location
        self._unread = {
            normalize_field_name(name): value
            for name, value in record.items()
            if value is not None and not (isinstance(value, float) and math.isnan(value))
        }
        self._ignored_parts: list[str] = []

    def pop_value(self, names: Iterable[str], value_type: Any = object) -> Any:
        """Returns the first non-empty value of type ``value_type`` among ``names``, or None."""
        for name in names:
            value = self._unread.get(name)
            if isinstance(value, value_type) and value not in (None, "", []):
                return self._unread.pop(name)
        return None

    def pop_json(self, name: str, value_type: type) -> Any:
        """Returns the list or the object ``name``, which may be stored as a string, or None."""
        value = decode_embedded_json(self.pop_value([name]), name, self._location)
        if value is not None and not isinstance(value, value_type):
            raise OmniQuantError(
                f"{self._location} requires {'a list' if value_type is list else 'an object'} "
                f"in `{name}`; correct or remove it."
            )
        return value

    def pop_conversation(self) -> Conversation:
        """Returns the messages in one of ``CONVERSATION_FIELDS``, or an empty list."""
        for name in CONVERSATION_FIELDS:
            value = self._unread.get(name)
            is_list = isinstance(value, list) or (isinstance(value, str) and value.startswith("["))
            if is_list and (messages := self.pop_json(name, list)):
                return self.parse_messages(messages, "user")
        return []

    def pop_prompt(self, names: Iterable[str]) -> Conversation:
        """Returns the messages of the first of ``names``, with Alpaca's history and input."""
        prompt = self.pop_value(names, (str, list))
        if isinstance(prompt, str):
            while supplement := self.pop_value(_PROMPT_SUPPLEMENT_FIELDS, str):
                prompt = f"{prompt}\n\n{supplement}"
        messages: Conversation = []
        for entry in (self.pop_value(["history"], list) if prompt else None) or []:
            if isinstance(entry, list) and len(entry) == 2:
                messages += self.parse_messages(entry[0], "user")
                messages += self.parse_messages(entry[1], "assistant")
            else:
                messages += self.parse_messages([entry], "user")
        return messages + self.parse_messages(prompt, "user")

    def prepend_system_prompt(self, messages: Conversation) -> Conversation:
        """Returns ``messages`` after the record's system prompt, unless they have their own."""
        if messages and messages[0]["role"] == "system":
            return messages
        return self.parse_messages(self.pop_value(_SYSTEM_FIELDS, str), "system") + messages

    def pop_tools(self) -> list[Any] | None:
        """Returns the JSON schemas of the tools, or None."""
        tools = self.pop_json("tools", list) or self.pop_json("functions", list) or []
        return [decode_embedded_json(tool, "tools", self._location) for tool in tools] or None

    def parse_messages(self, value: object, role: str) -> Conversation:
        """Converts a list of messages, or the content of one message of ``role``, or None."""
        if value is None:
            return []
        if isinstance(value, (int, float)):  # Such as the answer to an arithmetic question.
            value = json.dumps(value)
        messages = value if isinstance(value, list) else [{"role": role, "content": value}]
        return [parse_message(item, self._location, self._ignored_parts) for item in messages]

    def get_ignored_names(self) -> list[str]:
        """Returns the unread fields that can contain text, and the skipped content parts."""
        names = [
            name
            for name, value in self._unread.items()
            if value and isinstance(value, (str, list, dict))
        ]
        return names + self._ignored_parts

    def has_value(self, names: Iterable[str]) -> bool:
        """Returns whether one of ``names`` is unread, and neither null nor empty."""
        return any(self._unread.get(name) not in (None, "", []) for name in names)


def normalize_field_name(name: str) -> str:
    """Returns ``name`` in lower case and without surrounding whitespace."""
    return name.strip().lower()


def is_record(fields: Mapping[str, object]) -> bool:
    """Returns whether ``fields`` has the keys of a text, a conversation, or a prompt and reply."""
    names = set(map(normalize_field_name, fields))
    return bool(names & {*_TEXT_FIELDS, *CONVERSATION_FIELDS}) or bool(
        names & {*_PROMPT_FIELDS} and names & {*_REPLY_FIELDS}
    )


def is_message(value: object) -> bool:
    """Returns whether ``value`` is a chat message in the OpenAI or the ShareGPT format."""
    return isinstance(value, Mapping) and (
        {"role", "content"} <= value.keys() or {"from", "value"} <= value.keys()
    )


def parse_record(record: object, location: str) -> tuple[Document | None, list[str]]:
    """Converts a string, a list of messages, or an object in a known layout to a document.

    Returns:
        The document, or None if ``record`` or its text is null, and the names of the fields and
        content parts that the document omits.

    Raises:
        OmniQuantError: ``record`` has another structure. The message names ``location``.
    """
    if record is None:
        return None, []
    if isinstance(record, (str, list)):
        record = {"text" if isinstance(record, str) else "messages": record}
    if not isinstance(record, Mapping):
        raise OmniQuantError(f"{location} is neither text nor an object; correct or remove it.")
    fields = RecordFields(record, location)
    messages = fields.pop_conversation()
    if not messages and (text := fields.pop_value(_TEXT_FIELDS, str)):
        return Document(validate_unicode(text, location), location), fields.get_ignored_names()
    is_prompt_record = not messages and _has_reply_field(record) and is_record(record)
    if is_prompt_record:
        messages = fields.pop_prompt(_PROMPT_FIELDS)
        messages += fields.parse_messages(fields.pop_value(_REPLY_FIELDS), "assistant")
    if messages:
        messages = fields.prepend_system_prompt(messages)
        options = dict(fields.pop_json("chat_template_kwargs", dict) or {})
        if tools := fields.pop_tools():
            options["tools"] = tools
        document = Document(messages, location, options or None, is_prompt_record=is_prompt_record)
        return document, fields.get_ignored_names()
    if fields.has_value(DOCUMENT_FIELDS) or not is_record(record):
        raise OmniQuantError(
            f"{location} requires a string in `text`, a list in `messages`, `prompt` and "
            f"`completion`, or `instruction` and `output`; its fields are {list(record)[:8]}."
        )
    is_empty_text = any(record.get(name) == "" for name in _TEXT_FIELDS)
    return Document("", location) if is_empty_text else None, fields.get_ignored_names()


def _has_reply_field(record: Mapping[str, object]) -> bool:
    return any(normalize_field_name(name) in _REPLY_FIELDS for name in record)


def validate_unicode(text: str, location: str) -> str:
    """Returns ``text``. JSON can encode a lone surrogate, which tokenizers reject.

    Raises:
        OmniQuantError: ``text`` contains one. The message names ``location``.
    """
    try:
        text.encode()
    except UnicodeEncodeError:
        raise OmniQuantError(
            f"{location} contains an unpaired Unicode surrogate; remove it."
        ) from None
    return text


def split_into_passages(chunks: Iterable[str], location: str) -> Iterator[Document]:
    """Yields the concatenated ``chunks`` as passages of bounded length, cut at line ends.

    The cuts do not depend on the sizes of the chunks.
    """
    text, is_continuation = "", False
    for chunk in chunks:
        text, start = text + chunk, 0
        while (end := start + _MAX_PASSAGE_CHARACTERS) < len(text):
            end = text.rfind("\n", start + _MAX_PASSAGE_CHARACTERS // 2, end) + 1 or end
            yield Document(text[start:end], location, is_continuation=is_continuation)
            start, is_continuation = end, True
        text = text[start:]
    yield Document(text, location, is_continuation=is_continuation)
