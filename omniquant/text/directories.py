"""Lists the data files of a directory or a ZIP archive, and assigns them to splits."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from omniquant.errors import OmniQuantError, summarize_error
from omniquant.text.files import RECORD_SUFFIXES, TEXT_SUFFIXES
from omniquant.text.streams import DataFile

ALL_SPLITS = "all"

# The conventions of the `datasets` library. Its own resolver silently omits the files that match
# no split, and those of every format but the most frequent.
_SPLIT_KEYWORDS = {
    "train": "train|training",
    "test": "test|testing|eval|evaluation",
    "validation": "validation|valid|val|dev",
}
_METADATA_FILES = (
    "readme.md",
    "config.json",
    "dataset_dict.json",
    "dataset_info.json",
    "dataset_infos.json",
    "state.json",
)
_MAX_LISTED_FILES = 10


@dataclass(frozen=True)
class FileSelection:
    """The files of a directory that belong to a split."""

    files: list[DataFile]
    """In the order of their paths."""
    notes: list[str]
    """Messages that list all other files."""
    splits: list[str]
    """The standard splits that the directory has."""


def select_files(path: Path, splits: Sequence[str], include_unassigned: bool) -> FileSelection:
    """Selects the files of the first of ``splits`` that the directory or ZIP archive ``path`` has.

    Args:
        path: The directory or the archive. Hidden files are ignored.
        splits: The names of splits, in order of preference. ``ALL_SPLITS`` matches every file.
        include_unassigned: Whether to add the files whose path names no standard split.

    Raises:
        OmniQuantError: ``path`` is unreadable, or has no file in a supported format.
    """
    try:
        root = path if path.is_dir() else zipfile.Path(path)
        all_files = dict(_walk_directory(root, str(path), (), set()))
    except (OSError, zipfile.BadZipFile) as error:
        raise OmniQuantError(
            f"Cannot list {path} ({summarize_error(error)}); check that it is intact and readable."
        ) from None
    files = {
        parts: file
        for parts, file in all_files.items()
        if file.suffix in (*TEXT_SUFFIXES, *RECORD_SUFFIXES)
        and parts[-1].lower() not in _METADATA_FILES
    }
    unsupported = [parts for parts in all_files if parts not in files]
    if not files:
        found = f", only {_format_paths(unsupported)}" if unsupported else ""
        raise OmniQuantError(
            f"{path} contains no data files{found}; add files with one of the extensions "
            f"{', '.join((*TEXT_SUFFIXES, *RECORD_SUFFIXES))}."
        )
    assigned = {parts: _assign_split(parts, file) for parts, file in files.items()}
    selected: set[tuple[str, ...]] = set()
    for split in splits:
        selected = selected or {
            parts
            for parts, file in files.items()
            if split in (ALL_SPLITS, assigned[parts])
            or (split not in _SPLIT_KEYWORDS and _find_keyword(re.escape(split), parts, file) >= 0)
        }
    if include_unassigned:
        selected |= {parts for parts in files if assigned[parts] is None}

    notes = []
    if unsupported:
        notes.append(f"{path}: skipping what is not a data file: {_format_paths(unsupported)}.")
    if unselected := [parts for parts in files if parts not in selected]:
        notes.append(
            f"{path}: skipping the files of other splits: {_format_paths(unselected)}. "
            f"Write {path}::{ALL_SPLITS} to include them."
        )
    return FileSelection(
        [file for parts, file in files.items() if parts in selected],
        notes,
        [split for split in _SPLIT_KEYWORDS if split in assigned.values()],
    )


def _walk_directory(
    directory: Path | zipfile.Path, name: str, parts: tuple[str, ...], visited: set[Path]
) -> Iterator[tuple[tuple[str, ...], DataFile]]:
    """Yields each file's relative path and the file. ``visited`` breaks cycles of symlinks."""
    if isinstance(directory, Path):
        if directory.resolve() in visited:
            return
        visited.add(directory.resolve())
    children: list[Path | zipfile.Path] = list(directory.iterdir())
    for child in sorted(children, key=lambda child: child.name):
        if child.name.startswith(".") or child.name in ("__MACOSX", "__pycache__"):
            continue
        if child.is_dir():
            yield from _walk_directory(child, f"{name}/{child.name}", (*parts, child.name), visited)
        else:
            yield (*parts, child.name), DataFile(child, f"{name}/{child.name}")


def _assign_split(parts: tuple[str, ...], file: DataFile) -> str | None:
    """Returns the standard split that is named last in the path, or None."""
    offsets = {
        split: _find_keyword(pattern, parts, file) for split, pattern in _SPLIT_KEYWORDS.items()
    }
    split = max(offsets, key=offsets.__getitem__)
    return split if offsets[split] >= 0 else None


def _find_keyword(pattern: str, parts: tuple[str, ...], file: DataFile) -> int:
    """Returns the offset of the last word in the path that matches ``pattern``, or -1."""
    relative_path = "/".join((*parts[:-1], file.uncompressed_name.stem))
    # The names of text files are often titles, such as "training-plan", so the word must be last.
    ending = r"[-._ ]?(data|set)?[-._ \d]*(of[-_\d]+)?(raw|tokens)?(/|$)"
    if file.suffix in RECORD_SUFFIXES:
        ending = r"(data|set)?([-._ \d/]|$)"
    matches = re.finditer(rf"(?<![^-._ /])({pattern})(?={ending})", relative_path, re.IGNORECASE)
    return max((match.start() for match in matches), default=-1)


def _format_paths(paths: Sequence[tuple[str, ...]]) -> str:
    listed = ", ".join("/".join(parts) for parts in paths[:_MAX_LISTED_FILES])
    remaining_count = len(paths) - _MAX_LISTED_FILES
    return f"{listed} and {remaining_count:,} more" if remaining_count > 0 else listed
