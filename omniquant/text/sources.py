"""Resolves the names of text sources (the values of ``--data``), and streams their documents."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import metadata_load

from omniquant.errors import OmniQuantError, summarize_error
from omniquant.models.hub import could_be_hub_name
from omniquant.text.directories import select_files
from omniquant.text.documents import (
    DOCUMENT_FIELDS,
    Document,
    LocatedRecord,
    parse_record,
    split_into_passages,
)
from omniquant.text.files import (
    RECORD_SUFFIXES,
    TEXT_SUFFIXES,
    check_file_format,
    iter_file_records,
    iter_table_records,
)
from omniquant.text.streams import DataFile, iter_text_chunks
from omniquant.utils.paths import expand_home, get_public_name
from omniquant.utils.progress import logger

SELF_SOURCE = "self"
"""The source name for text that the model generates itself. It has no documents."""

DataSources = str | Path | Sequence[str | Path]
"""The name of one text source, or of several."""

Purpose = Literal["calibration", "evaluation"]

TEXT_SEPARATOR = "\n\n"
"""Joins the rows of a text, as in the paper's protocol for WikiText."""

# The train split is what calibration reads, so evaluation uses it only on request.
_DEFAULT_SPLITS = {"calibration": ("train",), "evaluation": ("test", "validation")}
_MAX_LISTED_FIELDS = 20


@dataclass(frozen=True)
class DatasetSpec:
    """The arguments for loading a dataset with the ``datasets`` library."""

    path: str
    config: str | None = None
    split: str | None = None
    """None selects the first existing split of ``_DEFAULT_SPLITS``."""
    max_rows: int | None = 20_000
    """The number of rows to stream; None reads all. Some datasets have terabytes."""
    join_rows: bool = False
    """Whether the rows are lines of one text rather than separate documents."""
    load_options: dict[str, object] = field(default_factory=dict)


def _make_c4_spec(split: str, shard_count: int, max_rows: int) -> DatasetSpec:
    files = {split: f"en/c4-{split}.00000-of-{shard_count:05}.json.gz"}
    return DatasetSpec("allenai/c4", None, split, max_rows, load_options={"data_files": files})


def _make_ptb_spec(split: str) -> DatasetSpec:
    # The main branch contains only a loading script, which `datasets` does not run.
    options: dict[str, object] = {
        "revision": "refs/convert/parquet",
        "data_files": {split: f"penn_treebank/{split}/*.parquet"},
    }
    return DatasetSpec("ptb-text-only/ptb_text_only", None, split, None, True, options)


_WIKITEXT2 = DatasetSpec("Salesforce/wikitext", "wikitext-2-raw-v1", max_rows=None, join_rows=True)

CORPORA: dict[str, dict[Purpose, DatasetSpec]] = {
    "wikitext2": {"calibration": _WIKITEXT2, "evaluation": _WIKITEXT2},
    "c4": {
        "calibration": _make_c4_spec("train", 1024, 20_000),
        "evaluation": _make_c4_spec("validation", 8, 1100),
    },
    "ptb": {"calibration": _make_ptb_spec("train"), "evaluation": _make_ptb_spec("validation")},
}


def normalize_sources(data: DataSources) -> tuple[str, ...]:
    """Returns the distinct source names in ``data``, in order.

    Raises:
        OmniQuantError: ``data`` is empty, or combines ``self`` with another source.
    """
    names = tuple(dict.fromkeys(map(str, [data] if isinstance(data, (str, Path)) else data)))
    if not names:
        raise OmniQuantError("The list of data sources is empty; pass at least one.")
    if SELF_SOURCE in names and len(names) > 1:
        raise OmniQuantError(
            f"--data {SELF_SOURCE} cannot be combined with other sources; remove it. "
            "The main recipes add generated samples to any calibration data."
        )
    return names


def get_public_source_name(source: str) -> str:
    """Returns ``source`` without the parent directories of a local path, for shared files."""
    if source == SELF_SOURCE or source.lower() in CORPORA:
        return source
    name, _, _ = _parse_source_name(source)
    public_name = get_public_name(name)
    if public_name == SELF_SOURCE or public_name.lower() in CORPORA:
        public_name = f"./{public_name}"
    return public_name + source.removeprefix(name)


class TextSource:
    """A source of documents, which can be streamed repeatedly.

    Each kind of content that is not read is logged once.

    Attributes:
        name: The source as the user named it.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._logged_keys: set[str] = set()
        self._ignored_fields: set[str] = set()

    def iter_documents(self) -> Iterator[Document]:
        """Yields the conversations and texts in order, with a long text as several passages.

        Raises:
            OmniQuantError: A file or a record is malformed.
        """
        raise NotImplementedError

    def get_public_location(self, document: Document) -> str:
        """Returns the location of ``document`` without the parent directories of the source."""
        return document.location

    def log_once(self, key: str, message: str) -> None:
        """Logs the warning ``message``, unless one with the same ``key`` has been logged."""
        if key not in self._logged_keys:
            self._logged_keys.add(key)
            logger.warning(message)

    def _parse_records(self, records: Iterable[LocatedRecord], name: str) -> Iterator[Document]:
        null_count, first_null_location = 0, ""
        try:
            for record, location in records:
                document, ignored_names = parse_record(record, location)
                if not self._ignored_fields.issuperset(ignored_names):
                    self._log_ignored_fields(ignored_names, location)
                if document is None:
                    null_count += 1
                    first_null_location = first_null_location or location
                elif isinstance(document.body, str):
                    yield from split_into_passages([document.body], location)
                else:
                    yield document
        finally:  # The caller may need only the first documents.
            if null_count:
                self.log_once(
                    name,
                    f"Skipped records without text: {null_count:,}, from {first_null_location}.",
                )

    def _log_ignored_fields(self, names: list[str], location: str) -> None:
        if len(self._ignored_fields) < _MAX_LISTED_FIELDS:
            new_names = [name for name in dict.fromkeys(names) if name not in self._ignored_fields]
            self._ignored_fields.update(new_names)
            logger.info(f"Ignoring {', '.join(map(repr, new_names))}, first seen in {location}.")


class _FileSource(TextSource):
    """The ``files`` of the file, directory or archive ``path``."""

    def __init__(self, name: str, path: Path, files: list[DataFile], notes: list[str]) -> None:
        super().__init__(name)
        self._path, self._files, self._notes = path, files, notes
        self._pipe_documents: list[Document] | None = None

    def iter_documents(self) -> Iterator[Document]:
        for note in self._notes:
            self.log_once(note, note)
        documents = chain.from_iterable(map(self._read_file, self._files))
        if self._path.is_file() or self._path.is_dir():
            return documents
        if self._pipe_documents is None:  # A pipe can be read only once.
            self._pipe_documents = list(documents)
        return iter(self._pipe_documents)

    def get_public_location(self, document: Document) -> str:
        return get_public_name(self._path) + document.location.removeprefix(str(self._path))

    def _read_file(self, file: DataFile) -> Iterator[Document]:
        if file.suffix in RECORD_SUFFIXES:
            return self._parse_records(iter_file_records(file, DOCUMENT_FIELDS), file.name)
        return split_into_passages(iter_text_chunks(file), file.name)


class _DatasetSource(TextSource):
    """One split of a dataset that the ``datasets`` library streams."""

    def __init__(self, name: str, spec: DatasetSpec, purpose: Purpose) -> None:
        from datasets import load_dataset

        super().__init__(name)
        self._spec = spec
        self._corpus_documents: list[Document] | None = None
        try:
            splits = load_dataset(spec.path, spec.config, streaming=True, **spec.load_options)
        except Exception as error:  # `datasets` propagates the errors of many libraries.
            raise self._make_read_error(error) from error
        requested_splits = (spec.split,) if spec.split else _DEFAULT_SPLITS[purpose]
        split = next((split for split in requested_splits if split in splits), None)
        if split is None:
            raise _make_missing_split_error(spec.path, spec.config, requested_splits, list(splits))
        self._dataset = splits[split]

    def iter_documents(self) -> Iterator[Document]:
        documents = self._parse_records(iter_table_records(self._iter_rows(), self.name), self.name)
        if self._spec.join_rows:
            documents = split_into_passages(join_texts(documents), self.name)
        if self.name.lower() not in CORPORA:
            return documents
        if self._corpus_documents is None:  # The corpora are small, and are downloaded only once.
            self._corpus_documents = list(documents)
        return iter(self._corpus_documents)

    def get_public_location(self, document: Document) -> str:
        return get_public_source_name(self.name) + document.location.removeprefix(self.name)

    def _iter_rows(self) -> Iterator[dict[str, Any]]:
        try:
            rows = iter(self._dataset)
            yield from islice(rows, self._spec.max_rows)
            has_more_rows = next(rows, None) is not None
        except Exception as error:
            raise self._make_read_error(error) from error
        if has_more_rows and self.name.lower() not in CORPORA:
            self.log_once(
                "max_rows",
                f"{self.name}: read the first {self._spec.max_rows:,} rows. "
                "To use all rows, download the dataset and pass its directory.",
            )

    def _make_read_error(self, error: Exception) -> OmniQuantError:
        return OmniQuantError(
            f"Cannot read the dataset {self.name} ({summarize_error(error)}); "
            "check the name and the connection, or pass a local file."
        )


def open_source(source: str, purpose: Purpose) -> TextSource:
    """Resolves a text source without reading its documents.

    Args:
        source: A key of ``CORPORA``, a file, or a directory, ZIP archive or Hub name with an
            optional ``:config:split`` suffix.
        purpose: Selects the default split.

    Raises:
        OmniQuantError: ``source`` or its split does not exist, or ``source`` is ``self``.
    """
    if source == SELF_SOURCE:
        raise OmniQuantError("The source 'self' requires a model; use sample_windows for it.")
    if source.lower() in CORPORA:
        return _DatasetSource(source, CORPORA[source.lower()][purpose], purpose)
    name, config, split = _parse_source_name(source)
    if not name:  # An empty path would mean the working directory.
        raise _make_unknown_source_error(source)
    path = expand_home(name)
    if path.is_dir() and (config or _has_dataset_configs(path)):
        return _DatasetSource(source, DatasetSpec(str(path), config, split, None), purpose)
    if path.is_dir() or (path.is_file() and path.suffix.lower() == ".zip"):
        requested_splits = (split,) if split else _DEFAULT_SPLITS[purpose]
        selection = select_files(path, requested_splits, include_unassigned=split is None)
        if not selection.files:
            raise _make_missing_split_error(name, None, requested_splits, selection.splits)
        return _FileSource(source, path, selection.files, selection.notes)
    file = DataFile(path, str(path))
    if path.exists():
        if name != source:
            raise OmniQuantError(f"{name} is a file, which has no splits; pass only its path.")
        check_file_format(file)
        return _FileSource(source, path, [file], [])
    if file.suffix in (*TEXT_SUFFIXES, *RECORD_SUFFIXES, ".zip") or not could_be_hub_name(name):
        raise _make_unknown_source_error(source)
    return _DatasetSource(source, DatasetSpec(name, config, split), purpose)


def join_texts(documents: Iterable[Document]) -> Iterator[str]:
    """Yields the texts of ``documents`` with ``TEXT_SEPARATOR`` between them."""
    for index, document in enumerate(documents):
        separator = TEXT_SEPARATOR if index and not document.is_continuation else ""
        yield f"{separator}{document.body}"


def _parse_source_name(source: str) -> tuple[str, str | None, str | None]:
    """Splits ``name[:config[:split]]``. The name of an existing path may contain colons."""
    for suffix_count in range(3):
        name, *suffixes = source.rsplit(":", suffix_count)
        if expand_home(name).exists():
            break
    config, split = (*suffixes, "", "")[:2]
    return name, config or None, split or None


def _has_dataset_configs(directory: Path) -> bool:
    """Returns whether ``directory`` has a dataset card that assigns its files to splits."""
    try:
        return "configs" in (metadata_load(directory / "README.md") or {})
    except Exception:  # The file is missing, or is not a dataset card.
        return False


def _make_unknown_source_error(source: str) -> OmniQuantError:
    return OmniQuantError(
        f"There is no file {source!r}; pass a file, a directory, a Hub dataset (owner/name), "
        f"or one of {SELF_SOURCE}, {', '.join(CORPORA)}."
    )


def _make_missing_split_error(
    name: str, config: str | None, requested: Sequence[str], available: Sequence[str]
) -> OmniQuantError:
    hint = f"write {name}:{config or ''}:SPLIT with one of {', '.join(available)}"
    return OmniQuantError(
        f"{name} has no split {' or '.join(requested)}; {hint if available else f'pass {name}'}."
    )
