"""Creates an output directory atomically, from a locked staging directory that supports resume."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import filelock

from omniquant.errors import OmniQuantError
from omniquant.utils.atomic import flush_to_disk, write_file_atomically

_LOCK_FILE = ".lock"
_SOFT_LOCK_FILE = ".soft-lock"
_SOFT_LOCK_TIMEOUT_SECONDS = 0.2  # Reclaiming a stale marker file can take a second attempt.


@dataclass(frozen=True)
class StagingArea:
    """The hidden sibling of an output directory, in which a run writes until it is complete."""

    directory: Path
    """Every file directly in it, except the lock files, is resume state."""

    @classmethod
    def from_output_directory(cls, output_directory: Path) -> Self:
        """Returns the staging area of ``output_directory``, without creating it."""
        return cls(output_directory.parent / f".{output_directory.name}.omniquant-partial")

    @property
    def result_directory(self) -> Path:
        """The subdirectory that is renamed to the output directory.

        The resume state is outside it, and therefore exists until the rename has succeeded.
        """
        return self.directory / "checkpoint"

    @property
    def has_resume_state(self) -> bool:
        """Whether there is resume state, in which case a failed run keeps the staging area."""
        return self.directory.is_dir() and any(path.is_file() for path in self._list_state_paths())

    def write_state_file(self, file_name: str, content: bytes) -> None:
        """Atomically creates or replaces the resume state file ``file_name``."""
        with write_file_atomically(self.directory / file_name) as temporary_path:
            temporary_path.write_bytes(content)

    def clear(self, kept_file_name: str | None = None) -> None:
        """Deletes all results, and all resume state except the file ``kept_file_name``."""
        for path in (*self.result_directory.iterdir(), *self._list_state_paths()):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name != kept_file_name:
                path.unlink()

    def _list_state_paths(self) -> list[Path]:
        other_names = (_LOCK_FILE, _SOFT_LOCK_FILE, self.result_directory.name)
        return [path for path in self.directory.iterdir() if path.name not in other_names]

    def discard(self) -> None:
        """Deletes the staging area, including any resume state."""
        shutil.rmtree(self.directory, ignore_errors=True)


@contextmanager
def stage_output_directory(output_directory: Path) -> Iterator[StagingArea]:
    """Yields a locked staging area, whose result becomes ``output_directory`` if the body succeeds.

    Raises:
        OmniQuantError: ``output_directory`` is not empty or not writable, or another process holds
            the lock.
    """
    output_directory = output_directory.resolve()
    _check_output_directory(output_directory)
    staging = StagingArea.from_output_directory(output_directory)
    try:
        staging.result_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OmniQuantError(
            f"Cannot write to {output_directory.parent}: {error.strerror}; "
            "choose another output directory."
        ) from None
    with _acquire_lock(staging, output_directory):
        try:
            if not staging.has_resume_state:
                staging.clear()  # Any existing file was left by a process that was killed.
            for interrupted_write in staging.result_directory.glob(".*.partial"):
                shutil.rmtree(interrupted_write)
            yield staging
            flush_to_disk(*staging.result_directory.rglob("*"), staging.result_directory)
        except BaseException:
            if not staging.has_resume_state:
                staging.discard()
            raise
        try:
            staging.result_directory.rename(output_directory)  # Fails unless it is absent or empty.
        except OSError as error:
            raise OmniQuantError(
                f"Cannot create {output_directory}: {error.strerror}; "
                f"the result is in {staging.result_directory}, so move it from there."
            ) from None
        staging.discard()
    # NFS cannot delete an open file, so the lock file may have kept the directory from removal.
    with suppress(OSError):
        staging.directory.rmdir()


def _check_output_directory(directory: Path) -> None:
    if not directory.exists():
        return
    if not directory.is_dir() or any(directory.iterdir()):
        raise OmniQuantError(
            f"{directory} exists and is not an empty directory; "
            "remove it or choose another output directory."
        )
    if directory.is_mount() or directory == Path.cwd():
        raise OmniQuantError(
            f"{directory} is a mount point or the working directory; choose a new subdirectory."
        )


@contextmanager
def _acquire_lock(staging: StagingArea, output_directory: Path) -> Iterator[None]:
    hint = "wait for it or choose another output directory"
    lock: filelock.BaseFileLock
    try:
        try:
            lock = filelock.FileLock(staging.directory / _LOCK_FILE, fallback_to_soft=False)
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise
        except OSError:
            # Some network file systems lack flock. filelock reclaims the marker file of a killed
            # process, but only on the same host.
            lock = filelock.SoftFileLock(staging.directory / _SOFT_LOCK_FILE)
            hint = f"wait for it, or delete {lock.lock_file} if that run has stopped"
            lock.acquire(timeout=_SOFT_LOCK_TIMEOUT_SECONDS)
    except filelock.Timeout:
        raise OmniQuantError(f"Another run is writing {output_directory}; {hint}.") from None
    except OSError as error:
        raise OmniQuantError(
            f"Cannot lock {staging.directory}: {error.strerror}; choose another output directory."
        ) from None
    try:
        yield
    finally:
        lock.release()
