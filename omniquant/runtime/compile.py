"""``omniquant compile``: exports a library, converted weights and the tokenizer."""

import shutil
from contextlib import suppress
from pathlib import Path

from omniquant.checkpoint.auxiliary_files import (
    TOKENIZER_PATTERNS,
    check_auxiliary_files,
    copy_auxiliary_files,
    list_auxiliary_files,
)
from omniquant.checkpoint.layout import CONFIG_FILE
from omniquant.compiler.cache import wrap_write_errors
from omniquant.compiler.checksums import CHECKSUMS_FILE, write_checksums
from omniquant.errors import OmniQuantError
from omniquant.models.tokenizer_snapshot import SNAPSHOT_FILE, compute_tokenizer_digest
from omniquant.runtime.devices import find_target
from omniquant.runtime.library import METADATA_FILE, SHARED_LIBRARY_FILE, is_compiled
from omniquant.runtime.loading import Model
from omniquant.runtime.weights import WEIGHTS_FILE
from omniquant.utils.atomic import write_directory_atomically
from omniquant.utils.config_files import read_json_object
from omniquant.utils.paths import expand_home
from omniquant.utils.shareable import write_shareable_file

_TEMPLATE_DIRECTORY = "additional_chat_templates"
_OUTPUT_FILES = (
    SHARED_LIBRARY_FILE,
    METADATA_FILE,
    WEIGHTS_FILE,
    CHECKSUMS_FILE,
    CONFIG_FILE,
    SNAPSHOT_FILE,
    *TOKENIZER_PATTERNS,
    _TEMPLATE_DIRECTORY,
    "generation_config.json",
)


def compile(model: str | Path, output: str | Path, *, target: str = "auto") -> Path:
    """Writes a directory that ``chat`` and ``bench`` run without the checkpoint, and returns it.

    Args:
        model: A checkpoint or a full-precision model.
        output: A new or empty directory, or an earlier output of this function to replace.
        target: A local device, a GPU architecture such as "sm_80", a TVM tag, or a JSON target.

    Raises:
        OmniQuantError: ``model`` cannot be compiled for ``target``, or ``output`` has other files.
    """
    source, output = Model.open(model), expand_home(output)
    if source.compiled is not None:
        raise OmniQuantError(f"{model} is compiled already; pass the checkpoint it was built from.")
    _check_output_directory(output, source.directory)
    check_auxiliary_files(source.directory)
    library = source.get_library(find_target(target))
    hint = "free some space there, or pass another output directory"
    with (
        wrap_write_errors(output, hint),
        write_directory_atomically(output, replace=True) as directory,
    ):
        source.write_weights(directory, library)
        for name in (SHARED_LIBRARY_FILE, METADATA_FILE):
            shutil.copyfile(library.directory / name, directory / name)
        write_checksums(directory)  # Of the built files only: users may edit the others.
        _copy_model_metadata(source, directory)
        shutil.rmtree(output / _TEMPLATE_DIRECTORY, ignore_errors=True)
    return output


def _copy_model_metadata(source: Model, directory: Path) -> None:
    copy_auxiliary_files(source.directory, directory)
    write_shareable_file(directory / CONFIG_FILE, read_json_object(source.directory / CONFIG_FILE))
    with suppress(OmniQuantError):  # `bench` needs no tokenizer, and `chat` reports the error.
        snapshot = source.load_prompt_encoder().snapshot
        snapshot.source_digest = compute_tokenizer_digest(directory)  # The copies are reformatted.
        snapshot.write(directory)


def _check_output_directory(output: Path, source_directory: Path) -> None:
    if not output.exists():
        return
    hint = "pass a new or empty directory"
    if not output.is_dir():
        raise OmniQuantError(f"{output} is a file; {hint}.")
    output_files = {*_OUTPUT_FILES, *list_auxiliary_files(source_directory)}
    replaceable_files = output_files if is_compiled(output) else set()
    if other_files := sorted({file.name for file in output.iterdir()} - replaceable_files):
        raise OmniQuantError(f"{output} already holds {other_files[0]}; {hint}.")
