"""Parses Hugging Face Hub names and downloads files into the Hub's cache."""

import io
import logging
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from omniquant.errors import OmniQuantError, summarize_error
from omniquant.utils.paths import expand_home

_HUB_NAME_PATTERN = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\w[\w./-]*))?", re.ASCII)


class IncompleteCacheError(OmniQuantError):
    """The Hub is unreachable, and the cache has only some of the requested files."""


@dataclass(frozen=True)
class HubModel:
    """A model repository on the Hub."""

    name: str
    """``owner/name``."""
    revision: str | None = None
    """A branch, a tag, a commit or ``refs/pr/N``; None for the default branch."""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """Parses ``owner/name`` or ``owner/name@revision``. Returns None for any other form."""
        match = _HUB_NAME_PATTERN.fullmatch(text)
        return cls(*match.groups()) if match else None

    @classmethod
    def from_argument(cls, name_or_path: str | Path) -> Self | None:
        """Like ``parse``, but returns None for a ``Path`` or a string that exists as a path."""
        if isinstance(name_or_path, Path) or expand_home(name_or_path).exists():
            return None
        return cls.parse(name_or_path)

    def pin_to_snapshot(self, snapshot_directory: Path) -> Self:
        """Returns this model at the commit of ``snapshot_directory``, a result of ``download``."""
        return replace(self, revision=snapshot_directory.name)

    def download(self, patterns: Iterable[str], quiet: bool = True) -> Path:
        """Downloads the files that match ``patterns``, and returns the snapshot directory.

        Cached files are used when the Hub is unreachable. ``quiet`` hides the progress bars.

        Raises:
            OmniQuantError: The model or revision does not exist, or the download failed.
        """
        # Used for a single file too: without a network, `hf_hub_download` retries for 20 seconds.
        from huggingface_hub import errors, snapshot_download

        try:
            with silence_libraries() if quiet else nullcontext():
                return Path(
                    snapshot_download(self.name, revision=self.revision, allow_patterns=[*patterns])
                )
        except errors.GatedRepoError:
            raise OmniQuantError(
                f"{self.name} is gated; accept its license on the Hub and run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise OmniQuantError(
                f"{self.name} has no revision {self.revision}; name a branch, a tag or a commit."
            ) from None
        except errors.RepositoryNotFoundError:
            raise OmniQuantError(
                f"{self.name} is neither a directory nor a model on the Hub; check the name, and "
                "for a private model run `hf auth login`."
            ) from None
        except Exception as error:  # huggingface_hub also raises the errors of its HTTP library.
            is_incomplete = isinstance(error, errors.IncompleteSnapshotError)
            is_file_error = isinstance(error, OSError) and error.errno is not None
            hint = "the connection and the disk space in HF_HOME" if is_file_error else None
            raise (IncompleteCacheError if is_incomplete else OmniQuantError)(
                f"{self.name} is not a directory, and downloading it from the Hub failed "
                f"({summarize_error(error)}); check {hint or 'the name and the connection'}."
            ) from error


@contextmanager
def silence_libraries() -> Iterator[None]:
    """Suppresses standard error, warnings and logging. Callers report failures as exceptions."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
