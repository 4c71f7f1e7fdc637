"""Temporary model directories that consist of links, so that a user's files are never changed."""

import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from omniquant.checkpoint.auxiliary_files import (
    TOKENIZER_PATTERNS,
    VOCABULARY_FILES,
    is_model_text_file,
    list_auxiliary_files,
    match_files,
)
from omniquant.checkpoint.layout import ADAPTER_CONFIG_FILE, CONFIG_FILE, INDEX_FILE
from omniquant.errors import OmniQuantError
from omniquant.models.adapter import ADAPTER_FILES, has_adapter
from omniquant.utils.config_files import is_plain_utf8, read_config_text


def overlay_adapter(base_directory: Path, adapter_directory: Path) -> Path:
    """Returns a directory with the base model and the adapter, which lasts as long as the process.

    The adapter's tokenizer, templates and generation config replace those of the base model.

    Raises:
        OmniQuantError: ``adapter_directory`` has no adapter, or the base model has one of its own.
    """
    if not has_adapter(adapter_directory):
        raise OmniQuantError(
            f"{adapter_directory} has no {ADAPTER_CONFIG_FILE}; pass a PEFT adapter's directory."
        )
    if has_adapter(base_directory):
        raise OmniQuantError(
            f"The base model {base_directory} has an adapter of its own; merge that one with "
            "PEFT's merge_and_unload(), or move it out of the directory."
        )
    files = _list_files(base_directory)
    if match_files(adapter_directory, VOCABULARY_FILES):
        for name in match_files(base_directory, TOKENIZER_PATTERNS):
            del files[name]
    tokenizer_files = match_files(
        adapter_directory, (*TOKENIZER_PATTERNS, "generation_config.json")
    )
    for name in list_auxiliary_files(adapter_directory):
        files.setdefault(name, adapter_directory / name)  # The base model's license still applies.
    for name in (*tokenizer_files, *match_files(adapter_directory, ADAPTER_FILES)):
        files[name] = adapter_directory / name
    return _create_overlay(adapter_directory.resolve().name, files)


def normalize_encodings(directory: Path) -> Path:
    """Returns ``directory`` if transformers can decode its files, and otherwise a UTF-8 overlay."""
    names = [*list_auxiliary_files(directory), *match_files(directory, (CONFIG_FILE, INDEX_FILE))]
    if all(is_plain_utf8(directory / name) for name in filter(is_model_text_file, names)):
        return directory
    return _create_overlay(directory.resolve().name, _list_files(directory))


def _list_files(directory: Path) -> dict[str, Path]:
    names = (*match_files(directory, ["*"]), *list_auxiliary_files(directory))
    return {name: directory / name for name in names}


def _create_overlay(directory_name: str, files: Mapping[str, Path]) -> Path:
    overlay = Path(tempfile.mkdtemp(dir=_get_overlay_root().name), directory_name)
    for name, source in files.items():
        (overlay / name).parent.mkdir(parents=True, exist_ok=True)
        if is_model_text_file(name) and not is_plain_utf8(source):
            (overlay / name).write_bytes(read_config_text(source).encode())
        else:
            (overlay / name).symlink_to(source.absolute())
    return overlay


@cache
def _get_overlay_root() -> tempfile.TemporaryDirectory[str]:
    """Returns the parent of all overlays, which is deleted when the process exits."""
    return tempfile.TemporaryDirectory(prefix="omniquant-")
