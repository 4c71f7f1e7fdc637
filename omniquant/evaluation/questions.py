"""Reads the question files of ``omniquant compare`` and ``omniquant report``."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omniquant.errors import OmniQuantError
from omniquant.text.documents import (
    CONVERSATION_FIELDS,
    RecordFields,
    is_message,
    validate_unicode,
)
from omniquant.text.files import (
    RECORD_SUFFIXES,
    TEXT_SUFFIXES,
    check_file_format,
    iter_file_records,
)
from omniquant.text.messages import Conversation
from omniquant.text.streams import DataFile, iter_lines, iter_text_chunks
from omniquant.utils.paths import expand_home

# Vicuna-Bench uses `text`, and MT-Bench a list of `turns`.
_PROMPT_FIELDS = ("question", "prompt", "text", "instruction", "query", "input")
_QUESTION_FIELDS = (*_PROMPT_FIELDS, "turns", *CONVERSATION_FIELDS)


@dataclass(frozen=True)
class Question:
    """A question of one or several turns."""

    turns: tuple[str, ...]
    """The user's messages. The model answers each in order, and sees its earlier answers."""
    context: Conversation = field(default_factory=list)
    """The fixed messages before the first turn: a system prompt and recorded earlier turns."""
    tools: list[Any] | None = None
    """The JSON schemas of the tools, for the chat template."""


def load_questions(file: str | Path) -> list[Question]:
    """Returns a question per non-blank line of a text file, or per record of another file.

    In a recorded conversation, the question is the last user message. Earlier messages are its
    context, and later ones are omitted.

    Raises:
        OmniQuantError: ``file`` is missing, empty or malformed, or has an unsupported suffix.
    """
    path = expand_home(file)
    if not path.is_file():
        raise OmniQuantError(f"--questions {path} is not a file; pass a .txt or .jsonl file.")
    data_file = DataFile(path, str(path))
    check_file_format(data_file)
    if data_file.suffix in RECORD_SUFFIXES:
        records = iter_file_records(data_file, _QUESTION_FIELDS)
        questions = [_parse_question(record, location) for record, location in records]
    elif data_file.suffix in (*TEXT_SUFFIXES, ""):
        lines = iter_lines(iter_text_chunks(data_file), data_file.name)
        questions = [Question((line.strip(),)) for line in lines if line.strip()]
    else:
        raise OmniQuantError(
            f"Cannot read questions from {path}; save them as .txt, .jsonl or .csv."
        )
    if not questions:
        raise OmniQuantError(f"{path} contains no questions; add at least one.")
    return questions


def _parse_question(record: object, location: str) -> Question:
    if not isinstance(record, Mapping):
        record = {"turns" if isinstance(record, list) else "question": record}
    fields = RecordFields(record, location)
    messages = fields.pop_conversation()
    if not messages:
        turns = fields.pop_json("turns", list) or fields.pop_value(_PROMPT_FIELDS, list) or []
        for turn in turns:
            # Arena-Hard's turns are objects with only a `content`.
            message = turn if isinstance(turn, Mapping) else {"content": turn}
            message = message if is_message(message) else {"role": "user", **message}
            messages += fields.parse_messages([message], "user")
    messages = fields.prepend_system_prompt(messages or fields.pop_prompt(_PROMPT_FIELDS))

    end = len(messages)
    while end and messages[end - 1]["role"] != "user":
        end -= 1
    start = end
    while start and messages[start - 1]["role"] == "user":
        start -= 1
    texts = tuple(
        validate_unicode(message["content"].strip(), location) for message in messages[start:end]
    )
    if not texts or not all(texts):
        raise OmniQuantError(
            f"{location} has no question; put text in `question`, a list of texts in `turns`, "
            "or a user message in `messages`."
        )
    return Question(texts, messages[:start], fields.pop_tools())
