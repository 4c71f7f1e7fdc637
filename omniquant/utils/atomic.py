"""Atomic writes: a file or a directory appears complete or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def flush_to_disk(*paths: Path) -> None:
    """Calls ``fsync`` on each file or directory in ``paths``."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _reserve_temporary_path(destination: Path) -> Iterator[Path]:
    """Yields an unused path on the file system of ``destination``, and deletes it afterwards."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    # A path inside the directory gets the usual permissions; the directory itself is private.
    directory = tempfile.mkdtemp(".partial", f".{destination.name}.", destination.parent)
    try:
        yield Path(directory, destination.name)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which replaces ``path`` if the body succeeds."""
    path = path.resolve()
    with _reserve_temporary_path(path) as temporary_path:
        yield temporary_path
        flush_to_disk(temporary_path)
        temporary_path.replace(path)


@contextmanager
def write_directory_atomically(directory: Path, replace: bool) -> Iterator[Path]:
    """Yields an empty directory to write, which becomes ``directory`` if the body succeeds.

    If ``directory`` exists by then, its files are deleted when ``replace`` is true. Otherwise it
    is kept, and the new files are discarded.
    """
    directory = directory.resolve()
    with _reserve_temporary_path(directory) as temporary_directory:
        temporary_directory.mkdir()
        yield temporary_directory
        if replace and directory.is_dir():
            for file in directory.iterdir():
                file.unlink()
        try:
            temporary_directory.rename(directory)
        except OSError:
            if replace or not directory.is_dir():
                raise
