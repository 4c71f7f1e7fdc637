"""Selects the reader of a local file by its suffix."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from omniquant.errors import OmniQuantError, summarize_error
from omniquant.text.csv_records import iter_csv_records
from omniquant.text.documents import LocatedRecord
from omniquant.text.json_records import iter_json_records
from omniquant.text.streams import DataFile

TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", ".tex")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CSV_SUFFIXES = (".csv", ".tsv")
RECORD_SUFFIXES = (*JSON_SUFFIXES, *_CSV_SUFFIXES, ".parquet", ".arrow")

# Some of these can be valid UTF-8, and would be read as plain text.
_HINTS_BY_UNSUPPORTED_SUFFIX = {
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "save it as CSV UTF-8"),
    **dict.fromkeys((".pdf", ".docx", ".doc", ".odt", ".rtf"), "save it as UTF-8 text"),
    **dict.fromkeys((".tar", ".tgz", ".7z", ".rar", ".zip"), "extract it and pass the directory"),
}
_PARQUET_BATCH_ROWS = 64
_PARQUET_BUFFER_BYTES = 2**20


def check_file_format(file: DataFile) -> None:
    """Raises ``OmniQuantError`` if the suffix of ``file`` is that of an unsupported format."""
    if hint := _HINTS_BY_UNSUPPORTED_SUFFIX.get(file.suffix):
        raise OmniQuantError(f"{file.name} has the unsupported format {file.suffix}; {hint}.")


def iter_file_records(file: DataFile, known_fields: Sequence[str]) -> Iterator[LocatedRecord]:
    """Yields each record of ``file``, whose suffix is in ``RECORD_SUFFIXES``, and its location.

    The header of a CSV file must name one of ``known_fields``.
    """
    if file.suffix in JSON_SUFFIXES:
        return iter_json_records(file)
    if file.suffix in _CSV_SUFFIXES:
        return iter_csv_records(file, known_fields)
    return iter_table_records(_iter_arrow_rows(file), file.name)


def read_json_records(path: Path) -> Iterator[LocatedRecord]:
    """Yields each record of the JSON or JSON Lines file ``path``, and its location."""
    return iter_json_records(DataFile(path, str(path)))


def iter_table_records(rows: Iterable[Mapping[str, Any]], name: str) -> Iterator[LocatedRecord]:
    """Yields each row of the Arrow table ``name`` and its location.

    Arrow gives every nested object the keys of all others, with null values, which a chat template
    would render. They are removed.
    """
    for number, row in enumerate(rows, start=1):
        record = {field: _remove_null_keys(value) for field, value in row.items()}
        yield record, f"{name}, row {number}"


def _remove_null_keys(value: object) -> object:
    if isinstance(value, dict):
        return {key: _remove_null_keys(item) for key, item in value.items() if item is not None}
    return list(map(_remove_null_keys, value)) if isinstance(value, list) else value


def _iter_arrow_rows(file: DataFile) -> Iterator[dict[str, Any]]:
    import pyarrow.ipc  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    is_parquet = file.suffix == ".parquet"
    with file.open_binary() as binary:
        try:
            if is_parquet:
                batches = pyarrow.parquet.ParquetFile(
                    binary, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False
                ).iter_batches(_PARQUET_BATCH_ROWS, use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(binary)
            for batch in batches:
                yield from batch.to_pylist()
        except pyarrow.ArrowException as error:
            raise OmniQuantError(
                f"{file.name} is not {'a Parquet file' if is_parquet else 'an Arrow stream'} "
                f"({summarize_error(error)}); export it again."
            ) from None
