"""Streams the records of a JSON or JSON Lines file.

Each record is parsed separately. The JSON loader of ``datasets`` infers one schema for all records,
which adds null keys to tool calls, converts strings to dates and reports no line numbers.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain

from omniquant.errors import OmniQuantError
from omniquant.text import streams
from omniquant.text.documents import LocatedRecord, is_message, is_record
from omniquant.text.streams import DataFile, iter_lines, iter_text_chunks

MAX_NESTING_DEPTH = 64
_DEPTH_CAUSE = f"too deeply nested: the limit is {MAX_NESTING_DEPTH} levels"
_NON_SPACE_PATTERN = re.compile(r"\S")
# The lists under these keys are parts of one record.
_RECORD_LIST_KEYS = {"turns", "prompt", "tools", "history", "choices"}
_DECODER = json.JSONDecoder()


def iter_json_records(file: DataFile) -> Iterator[LocatedRecord]:
    """Yields each record of ``file`` and its location.

    The content determines the format too, because JSON and JSON Lines often have each other's
    suffix.
    """
    buffer = _JsonBuffer(iter_text_chunks(file), file.name)
    if _is_json_lines(buffer, file.suffix):
        for number, line in enumerate(iter_lines(buffer.release_chunks(), file.name), start=1):
            # Concatenated files have a byte-order mark each.
            if (text := line.removeprefix("\ufeff")).strip():
                yield _parse_json(text, file.name, number), f"{file.name}, line {number}"
        return
    if buffer.fill(streams.MAX_RECORD_CHARACTERS):
        records = _stream_records(buffer)
    else:
        text = "".join(buffer.release_chunks()).rstrip()
        records = iter(_extract_records(_parse_json(text, file.name, 1)))
    for number, record in enumerate(records, start=1):
        yield record, f"{file.name}, record {number}"


class _JsonBuffer:
    """A sliding window over the text of a JSON file, from which values are decoded in order."""

    def __init__(self, chunks: Iterator[str], file_name: str) -> None:
        self._chunks, self._file_name = chunks, file_name
        self.text = ""
        self._offset = 0
        self._first_line_number = 1

    def fill(self, character_count: int) -> bool:
        """Buffers more than ``character_count`` unread characters. False if the file ends first."""
        self._first_line_number += self.text.count("\n", 0, self._offset)
        parts = [self.text[self._offset :]]
        length = len(parts[0])
        while length <= character_count and (chunk := next(self._chunks, "")):
            parts.append(chunk)
            length += len(chunk)
        self.text, self._offset = "".join(parts), 0
        return length > character_count

    def extend(self) -> bool:
        """Doubles the unread text. False at the end of the file or beyond the record limit."""
        length = len(self.text) - self._offset
        if length > streams.MAX_RECORD_CHARACTERS:
            return False
        self.fill(min(2 * length, streams.MAX_RECORD_CHARACTERS))
        return len(self.text) > length

    def release_chunks(self) -> Iterator[str]:
        """Returns the whole text of the file, if nothing has been decoded."""
        text, self.text = self.text, ""
        return chain(iter([text]), self._chunks)

    def peek_character(self) -> str:
        """Skips whitespace and returns the next character, or "" at the end of the file."""
        while not (match := _NON_SPACE_PATTERN.search(self.text, self._offset)):
            self._offset = len(self.text)
            if not self.fill(0):
                return ""
        self._offset = match.start()
        return match[0]

    def consume_character(self, expected: str) -> str:
        """Consumes and returns the next character, which must be one of ``expected``."""
        character = self.peek_character()
        if not character or character not in expected:
            raise self.make_error(f"Expecting {' or '.join(map(repr, expected))}")
        self._offset += 1
        return character

    def decode_value(self) -> object:
        """Consumes and returns the next value."""
        self.peek_character()
        while True:
            start, first_line_number = self._offset, self._first_line_number
            try:
                value, end = _DECODER.raw_decode(self.text, start)
            except json.JSONDecodeError as error:
                if self.extend():  # The value may be incomplete.
                    continue
                self._check_record_length(error)
                raise _convert_json_error(error, self._file_name, first_line_number) from None
            except (ValueError, RecursionError) as error:
                raise _convert_json_error(error, self._file_name, self._get_line_number()) from None
            # A number may continue in the next chunk, after at most two characters such as "e+".
            if end + 2 >= len(self.text) and self.extend():
                continue
            if _exceeds_max_depth(value):
                raise self.make_error(_DEPTH_CAUSE)
            self._offset += end - start
            return value

    def make_error(self, cause: str) -> OmniQuantError:
        """Returns the error for invalid JSON at the current offset."""
        return _make_syntax_error(self._file_name, self._get_line_number(), cause)

    def _get_line_number(self) -> int:
        return self._first_line_number + self.text.count("\n", 0, self._offset)

    def _check_record_length(self, error: json.JSONDecodeError) -> None:
        """Raises ``OmniQuantError`` if ``error`` is caused by the end of a full buffer."""
        if len(self.text) - self._offset > streams.MAX_RECORD_CHARACTERS and (
            error.msg.startswith("Unterminated") or error.pos >= len(self.text) - len("-Infinity")
        ):
            raise streams.make_record_length_error(
                f"{self._file_name}, the record in line {self._get_line_number()}"
            )


def _is_json_lines(buffer: _JsonBuffer, suffix: str) -> bool:
    while not buffer.text.strip() and buffer.extend():
        pass
    text = buffer.text.lstrip()
    if not text or (suffix != ".json" and not text.startswith("[")):
        return True
    # Otherwise, there must be several lines, the first of which is valid JSON by itself.
    while not (match := re.search(r"\S[^\S\n]*\n\s*\S", buffer.text)):
        if not buffer.extend():
            return False
    try:
        json.loads(buffer.text[: match.end() - 1])
    except (ValueError, RecursionError):
        return False
    return True


def _extract_records(parsed: object) -> list[object]:
    """A JSON file contains one record, a list of records, or such a list under one key."""
    if isinstance(parsed, dict) and not is_record(parsed):
        lists = {key: value for key, value in parsed.items() if isinstance(value, list)}
        if len(lists) == 1 and not lists.keys() & _RECORD_LIST_KEYS:
            (parsed,) = lists.values()
    if isinstance(parsed, list) and not any(map(is_message, parsed[:1])):
        return parsed
    return [parsed]


def _stream_records(buffer: _JsonBuffer) -> Iterator[object]:
    """Yields the records of a file that is too long to be a single record."""
    if buffer.peek_character() == "[":
        yield from _stream_list(buffer)
    else:
        list_count = 0
        delimiter = buffer.consume_character("{[")
        while delimiter != "}":
            buffer.decode_value()
            buffer.consume_character(":")
            if buffer.peek_character() != "[":
                buffer.decode_value()
            elif (list_count := list_count + 1) == 1:
                yield from _stream_list(buffer)
            else:
                break
            delimiter = buffer.consume_character(",}")
        if list_count != 1:
            raise buffer.make_error("Expecting exactly one list of records")
    if buffer.peek_character():
        raise buffer.make_error("Extra data")


def _stream_list(buffer: _JsonBuffer) -> Iterator[object]:
    delimiter = buffer.consume_character("[")
    if buffer.peek_character() == "]":
        delimiter = buffer.consume_character("]")
    while delimiter != "]":
        yield buffer.decode_value()
        delimiter = buffer.consume_character(",]")


def _parse_json(text: str, file_name: str, line_number: int) -> object:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _convert_json_error(error, file_name, line_number) from None
    if text.count("[") + text.count("{") > MAX_NESTING_DEPTH and _exceeds_max_depth(parsed):
        raise _make_syntax_error(file_name, line_number, _DEPTH_CAUSE)
    return parsed


def _convert_json_error(error: Exception, file_name: str, line_number: int) -> OmniQuantError:
    """``line_number`` is that of the first line of the text that was parsed."""
    if isinstance(error, json.JSONDecodeError):
        line_number, cause = line_number + error.lineno - 1, error.msg.removesuffix(" at")
    else:
        cause = "a number has too many digits" if isinstance(error, ValueError) else _DEPTH_CAUSE
    return _make_syntax_error(file_name, line_number, cause)


def _make_syntax_error(file_name: str, line_number: int, cause: str) -> OmniQuantError:
    return OmniQuantError(
        f"{file_name}, line {line_number} is not valid JSON ({cause}); correct or remove it."
    )


def _exceeds_max_depth(parsed: object) -> bool:
    """Applies a fixed limit, because that of the JSON parser differs between Python versions."""
    level = [parsed]
    for _ in range(MAX_NESTING_DEPTH + 1):
        containers = [value for value in level if isinstance(value, (dict, list))]
        if not containers:
            return False
        level = [
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
        ]
    return True
