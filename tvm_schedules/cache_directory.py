"""The directory that keeps compiled libraries and tuned kernel configurations between runs."""

import os
from pathlib import Path

import platformdirs


def get_cache_directory() -> Path:
    """Returns ``$OMNIQUANT_CACHE``, or else the user's cache directory, which may not exist yet.

    On Linux that is ``$XDG_CACHE_HOME/omniquant``, by default ``~/.cache/omniquant``.
    """
    if override := os.environ.get("OMNIQUANT_CACHE"):
        return Path(os.path.expanduser(override))  # noqa: PTH111 (Path.expanduser can raise)
    return platformdirs.user_cache_path("omniquant", appauthor=False)
