"""Streams the rows of a CSV or TSV file as records. Every cell stays a string."""

import csv
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from omniquant.errors import OmniQuantError
from omniquant.text.documents import LocatedRecord, normalize_field_name
from omniquant.text.streams import MAX_RECORD_CHARACTERS, DataFile, iter_lines, iter_text_chunks

_DELIMITERS = ",;\t|"
# A table with one column has no delimiter, and spreadsheets do not always quote its commas.
_NO_DELIMITER = "\0"
_QUOTING_HINT = (
    "put a cell that contains a delimiter, a line break or a quote in double quotes, "
    "and double the quotes inside it"
)


class _Header(NamedTuple):
    columns: list[str]
    delimiter: str
    has_space_after_delimiter: bool


def iter_csv_records(file: DataFile, known_fields: Sequence[str]) -> Iterator[LocatedRecord]:
    """Yields each non-blank row as a dictionary, with None for an empty cell, and its location.

    The first non-blank line is the header. It must name one of ``known_fields``, and it determines
    the delimiter.

    Raises:
        OmniQuantError: There is no header, or a row does not match it.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS))
    lines = iter_lines(iter_text_chunks(file), file.name)
    header, header_line_number = _read_header(lines, file.name, known_fields)
    reader = csv.reader(
        (f"{line}\n" for line in lines),
        delimiter=header.delimiter,
        skipinitialspace=header.has_space_after_delimiter,
        strict=True,
    )
    column_count = len(header.columns)
    while True:
        location = f"{file.name}, line {header_line_number + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = str(error).replace("\0", "end of line").replace("\t", "tab")
            raise OmniQuantError(
                f"{location} is not valid CSV ({cause}); {_QUOTING_HINT}."
            ) from None
        if cells is None:
            return
        if not "".join(cells).strip():
            continue
        if len(cells) < column_count or "".join(cells[column_count:]).strip():
            raise OmniQuantError(
                f"{location} has {len(cells)} cells, but the header has {column_count}; "
                f"{_QUOTING_HINT}."
            )
        yield (
            {name: cell or None for name, cell in zip(header.columns, cells, strict=False)},
            location,
        )


def _read_header(
    lines: Iterator[str], file_name: str, known_fields: Sequence[str]
) -> tuple[_Header, int]:
    """Consumes ``lines`` up to the header, and returns it with its line number."""
    for line_number, line in enumerate(lines, start=1):
        # A line such as "sep=;" tells Excel the delimiter.
        if not line.strip(f"{_DELIMITERS} ") or line.startswith("sep="):
            continue
        headers = [_parse_header(line, delimiter) for delimiter in _NO_DELIMITER + _DELIMITERS]
        headers = [header for header in headers if {*header.columns} & {*known_fields}]
        if not headers:
            raise OmniQuantError(
                f"{file_name}, line {line_number} ({line[:60]!r}) is not a header with a known "
                f"column; start the file with column names from {', '.join(known_fields)}."
            )
        header = max(headers, key=lambda candidate: len(candidate.columns))
        if duplicates := [name for name in known_fields if header.columns.count(name) > 1]:
            raise OmniQuantError(
                f"{file_name}, line {line_number} has several columns named {duplicates[0]}; "
                "rename all but one."
            )
        return header, line_number
    raise OmniQuantError(f"{file_name} is empty; export it again.")


def _parse_header(line: str, delimiter: str) -> _Header:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    columns = list(map(normalize_field_name, cells))
    return _Header(columns, delimiter, line.count(f"{delimiter} ") >= len(columns) - 1 > 0)
