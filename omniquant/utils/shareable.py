"""Writes the files that users publish, such as manifests and model cards, without local paths."""

import html
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omniquant.utils.atomic import write_file_atomically

# A JSON string that is an absolute or explicitly relative path, on this host or on any other.
_WHOLE_PATH = re.compile(r"(?:file://)?(?:/[^/\n]+/|(?:~[\w.-]*|\.\.?|[A-Za-z]:)[/\\]|\\\\\w).*")
# A JSON key whose value is a path even if it is relative, such as ``tokenizer_file``.
_PATH_KEY = re.compile(r"(?:^|_)(?:path|file|dir|directory|folder)s?$")
# A JSON key whose value is text that the model reads or writes. Changing it would change the model.
_MODEL_TEXT_KEY = re.compile(r"(?:_token|_tokens|_tokens_decoder|_template|stop_strings?)$")

# The start of an absolute path in text: not a part of a URL, a fraction or a closing HTML tag.
_PATH_START = re.compile(r"(?:file://|(?<![\w/.<~])(?<!:(?=//)))(?P<root>~?/)(?=[^\s/])")
_REMAINING_DIRECTORIES = re.compile(r"(?:[^\s/<>\"'`]+/+(?=[^\s/<>\"'`]))*")
# These are the same on every host, and occur in sample answers about programming.
_SYSTEM_DIRECTORIES = re.compile(r"/(?:dev|etc|proc|sys|usr/(?:local/)?(?:s?bin|include|lib))/")
_MAX_PATH_LENGTH = 4096


def remove_local_paths(content: Any) -> Any:
    """Returns ``content``, which is text or JSON data, with each local path cut to its base name.

    In text, a local path is one that starts with ``~/`` or with two directories that exist on this
    host. In JSON data, so is any string that has the form of a path. Tokens and chat templates are
    never changed.
    """
    if isinstance(content, str):
        return _remove_paths_from_text(content)
    return _remove_paths_from_json(content, key="")


def write_shareable_file(path: Path, content: str | Mapping[str, Any]) -> None:
    """Atomically writes ``remove_local_paths(content)`` to ``path``: text, or a mapping as JSON."""
    cleaned = remove_local_paths(content)
    text = cleaned if isinstance(cleaned, str) else json.dumps(cleaned, indent=2) + "\n"
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def _remove_paths_from_json(value: Any, key: str) -> Any:
    if _MODEL_TEXT_KEY.search(key):
        return value
    if isinstance(value, Mapping):
        return {
            _remove_paths_from_json(name, ""): _remove_paths_from_json(item, str(name))
            for name, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [_remove_paths_from_json(item, key) for item in value]
    if not isinstance(value, str):
        return value
    if _WHOLE_PATH.fullmatch(value) or _PATH_KEY.search(key):
        return re.split(r"[/\\]", value.rstrip("/\\"))[-1]
    return _remove_paths_from_text(value)


def _remove_paths_from_text(text: str) -> str:
    pieces, position = [], 0
    for match in _PATH_START.finditer(text):
        start = match.start("root")
        if start < position:
            continue
        if prefix_length := _measure_local_prefix(text[start : start + _MAX_PATH_LENGTH]):
            pieces.append(text[position : match.start()])
            position = start + prefix_length
    return "".join(pieces) + text[position:]


def _measure_local_prefix(text: str) -> int:
    """Returns the length of the parent directories of the local path that starts ``text``, or 0."""
    if _SYSTEM_DIRECTORIES.match(text):
        return 0
    # The file system delimits the directories, because their names may contain spaces.
    length = 0
    for separator in re.finditer("/", text):
        prefix = text[: separator.end()]
        unescaped = html.unescape(prefix).replace("\\", "")  # The text may be HTML or Markdown.
        if not any(os.path.isdir(os.path.expanduser(name)) for name in (prefix, unescaped)):  # noqa: PTH111, PTH112 (pathlib raises on long names)
            break
        length = separator.end()
    if not text.startswith("~") and text.count("/", 0, length) < 3:
        first_word = re.split(r"[\s<>\"'`]", text, maxsplit=1)[0].rstrip(".,;:)").partition("::")[0]
        if text.count("/", 0, length) < 2 or not os.path.lexists(first_word):
            return 0
    remaining = _REMAINING_DIRECTORIES.match(text, length)
    return remaining.end() if remaining else length
