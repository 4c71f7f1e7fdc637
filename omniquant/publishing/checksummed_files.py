"""Files with a checksum footer, so that a file that the user has edited is never overwritten."""

import hashlib
from pathlib import Path

from omniquant.utils.atomic import write_file_atomically
from omniquant.utils.shareable import remove_local_paths

_FOOTER_PREFIX = b"<!-- written by omniquant report, sha256 "


def is_replaceable(path: Path) -> bool:
    """Returns whether ``path`` is unused, or is an unedited file from ``write_with_checksum``."""
    if not path.exists():
        return not path.is_symlink()
    return path.is_file() and has_valid_checksum(path.read_bytes())


def has_valid_checksum(content: bytes) -> bool:
    """Returns whether ``content`` is an unedited result of ``add_checksum``."""
    return content == _append_footer(content.rpartition(_FOOTER_PREFIX)[0])


def add_checksum(text: str) -> bytes:
    """Returns ``text`` in UTF-8 without local paths, followed by its SHA-256 in an HTML comment."""
    return _append_footer(f"{remove_local_paths(text)}\n\n".encode(errors="replace"))


def write_with_checksum(path: Path, text: str) -> None:
    """Atomically writes ``add_checksum(text)`` to ``path``."""
    # Replace a symlink itself: its target may be shared, like a blob in the hub cache.
    if path.is_symlink():
        path.unlink()
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_bytes(add_checksum(text))


def _append_footer(body: bytes) -> bytes:
    return body + _FOOTER_PREFIX + hashlib.sha256(body).hexdigest().encode() + b" -->\n"
