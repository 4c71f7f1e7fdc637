"""Streams the text of a local file, which may be compressed, in chunks or in lines."""

import io
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO

from fsspec.compression import compr  # type: ignore[import-untyped]
from fsspec.utils import infer_compression  # type: ignore[import-untyped]

from omniquant.errors import OmniQuantError, summarize_error

MAX_RECORD_CHARACTERS = 2**24
_CHUNK_CHARACTERS = 2**16


@dataclass(frozen=True)
class DataFile:
    """A local file, or a member of a ZIP archive."""

    path: Path | zipfile.Path
    name: str
    """The name in messages."""

    @property
    def compression(self) -> str | None:
        """fsspec's name for the compression that the last suffix selects, or None."""
        compression = infer_compression(self.path.name)
        # fsspec would read only the first member of an archive.
        return None if compression == "zip" else compression

    @property
    def uncompressed_name(self) -> PurePath:
        """The base name in lower case, without the suffix of the compression."""
        name = PurePath(self.path.name.lower())
        return PurePath(name.stem) if self.compression else name

    @property
    def suffix(self) -> str:
        """The suffix that selects the format: ``.jsonl`` for ``a.JSONL.gz``."""
        name = self.uncompressed_name
        # Notepad appends ".txt" to the name under which a new file is saved.
        if name.name.endswith((".jsonl.txt", ".json.txt", ".csv.txt", ".tsv.txt")):
            return name.suffixes[-2]
        return name.suffix

    @contextmanager
    def open_binary(self) -> Iterator[IO[bytes]]:
        """Yields the decompressed content. Errors while it is read become ``OmniQuantError``."""
        try:
            with self.path.open("rb") as stored, compr[self.compression](stored, mode="r") as file:
                yield file
        except (OmniQuantError, MemoryError):
            raise
        except Exception as error:  # Each decompressor has its own exception classes.
            raise OmniQuantError(
                f"Cannot read {self.name} ({summarize_error(error)}); check that it is complete "
                "and readable, and that its extension matches its format."
            ) from None


def iter_text_chunks(file: DataFile) -> Iterator[str]:
    """Yields the text of ``file`` in chunks, without a byte-order mark and with LF line endings.

    Raises:
        OmniQuantError: ``file`` is unreadable, or is not UTF-8 text. The message names the line.
    """
    line_number = 1

    def locate_offset(chunk: str, offset: int) -> str:
        line_index = chunk.count("\n", 0, offset)
        return f"{file.name}, line {line_number + line_index}"

    with (
        file.open_binary() as binary,
        # An invalid byte becomes a surrogate, so that its line can be reported.
        io.TextIOWrapper(binary, encoding="utf-8-sig", errors="surrogateescape") as stream,
    ):
        while chunk := stream.read(_CHUNK_CHARACTERS):
            try:
                chunk.encode()
            except UnicodeEncodeError as error:
                raise OmniQuantError(
                    f"{locate_offset(chunk, error.start)} is not UTF-8 text; save the file as "
                    "UTF-8, or add an extension such as .gz if it is compressed."
                ) from None
            # Many binary files are valid UTF-8, and would silently be used as calibration text.
            if (offset := chunk.find("\0")) >= 0:
                raise OmniQuantError(
                    f"{locate_offset(chunk, offset)} contains a NUL byte; "
                    "remove it, or save the file as UTF-8 text."
                )
            yield chunk
            line_number += chunk.count("\n")


def iter_lines(chunks: Iterable[str], file_name: str) -> Iterator[str]:
    """Yields each line of the concatenated ``chunks``, without its line ending.

    Raises:
        OmniQuantError: A line is longer than ``MAX_RECORD_CHARACTERS``.
    """
    line_number, partial_line = 1, ""
    for chunk in chunks:
        # Not splitlines(): JSON strings may contain U+2028 and other characters that it splits on.
        lines = chunk.split("\n")
        partial_line += lines[0]
        if len(partial_line) > MAX_RECORD_CHARACTERS:
            raise make_record_length_error(f"{file_name}, line {line_number}")
        if len(lines) > 1:
            yield partial_line
            yield from lines[1:-1]
            line_number, partial_line = line_number + len(lines) - 1, lines[-1]
    if partial_line:
        yield partial_line


def make_record_length_error(location: str) -> OmniQuantError:
    """Returns the error for a record at ``location`` that exceeds ``MAX_RECORD_CHARACTERS``."""
    return OmniQuantError(
        f"{location} is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters; "
        "split it into several records."
    )
