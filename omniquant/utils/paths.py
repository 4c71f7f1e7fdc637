"""Normalizes paths that come from user input."""

import os
import re
from pathlib import Path

_HUB_CACHE_SNAPSHOT = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})")


def expand_home(path: str | Path) -> Path:
    """Returns ``path`` with ``~`` expanded. An unknown ``~user`` is left unchanged."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on "~typo")


def get_public_name(path_or_name: str | Path) -> str:
    """Returns the base name of a local path, and any other name unchanged.

    Checkpoints and reports are shared, so they must not reveal the parent directories. A snapshot
    in the Hugging Face cache is named ``owner/name@commit``.
    """
    path = expand_home(path_or_name)
    is_local = isinstance(path_or_name, Path) or path_or_name.startswith(("/", "~", "."))
    if not (is_local or path.exists()):
        return str(path_or_name)
    path = path.resolve() if path.is_dir() else path  # A linked file's target may be a hash.
    if match := _HUB_CACHE_SNAPSHOT.fullmatch(path.as_posix()):
        return "{}/{}@{}".format(*match.groups())
    return path.name
