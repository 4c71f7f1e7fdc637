"""Detects accidental damage to a directory of build outputs. XXH3 runs at memory speed."""

import json
import mmap
from pathlib import Path

import xxhash

CHECKSUMS_FILE = "checksums.json"


def write_checksums(directory: Path) -> None:
    """Writes ``CHECKSUMS_FILE`` for the files that are in ``directory`` and its subdirectories."""
    names = [str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()]
    checksums = {name: _compute_checksum(directory / name) for name in sorted(names)}
    (directory / CHECKSUMS_FILE).write_text(json.dumps(checksums, indent=2), encoding="utf-8")


def find_damaged_file(directory: Path) -> Path | None:
    """Returns a file in ``directory`` that is missing or differs from its checksum, or None."""
    try:
        checksums = json.loads((directory / CHECKSUMS_FILE).read_bytes())
    except (OSError, ValueError):
        checksums = None
    if not isinstance(checksums, dict):
        return directory / CHECKSUMS_FILE
    for name, expected in checksums.items():
        path = directory / name
        if not path.is_file() or _compute_checksum(path) != expected:
            return path
    return None


def _compute_checksum(path: Path) -> str:
    if path.stat().st_size == 0:  # An empty file cannot be mapped.
        return xxhash.xxh3_64_hexdigest(b"")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return xxhash.xxh3_64_hexdigest(content)
