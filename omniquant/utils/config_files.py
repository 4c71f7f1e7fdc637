"""Reads the JSON files and templates of a model directory, as editors save them."""

import json
from pathlib import Path
from typing import Any

from omniquant.errors import OmniQuantError


def read_config_text(path: Path) -> str:
    """Returns the text at ``path``: UTF-8 or UTF-16, without its byte order mark, if any."""
    content = path.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise OmniQuantError(
            f"{path} is not UTF-8 text at byte {error.start}; save it as UTF-8."
        ) from None


def is_plain_utf8(path: Path) -> bool:
    """Returns whether ``path`` is UTF-8 without a byte order mark, as transformers requires."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) == "utf-8"


def read_json_object(path: Path) -> dict[str, Any]:
    """Parses the file at ``path``, and raises ``OmniQuantError`` unless it is a JSON object."""
    try:
        parsed = json.loads(read_config_text(path))
    except json.JSONDecodeError as error:
        raise OmniQuantError(
            f"{path} is not valid JSON ({error}); correct or restore the file."
        ) from None
    if not isinstance(parsed, dict):
        raise OmniQuantError(f"{path} is not a JSON object; restore the file.")
    return parsed
