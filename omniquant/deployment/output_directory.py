"""Writes a deployment into its output directory, without replacing another model."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from omniquant.checkpoint import Checkpoint
from omniquant.checkpoint.staging import StagingArea, stage_output_directory
from omniquant.compiler.mlc_artifacts import (
    CHAT_CONFIG_FILE,
    CHECKPOINT_SUBDIRECTORY,
    FINGERPRINT_KEY,
    WEIGHT_INDEX_FILE,
    WEIGHT_SHARD_PATTERN,
    is_mlc_directory,
    read_weight_metadata,
)
from omniquant.errors import OmniQuantError

# The files are built within the output directory, because it may already hold the checkpoint.
_BUILD_SUBDIRECTORY = ".deployment"


def check_output_directory(output: Path, source: Path, checkpoint: Checkpoint | None) -> None:
    """Checks that deploying into ``output`` replaces at most a deployment of ``checkpoint``.

    Args:
        output: The resolved output directory, which need not exist.
        source: The resolved directory of the input model, which may be in ``output``.
        checkpoint: The checkpoint to deploy, or None if it has not been calibrated yet.
    """
    if not output.exists():
        return
    if is_mlc_directory(output):
        fingerprint = read_weight_metadata(output).get(FINGERPRINT_KEY)
        if checkpoint is None or fingerprint != checkpoint.fingerprint:
            raise OmniQuantError(
                f"{output} contains an MLC-LLM model that is not known to be this one; choose "
                "another output directory."
            )
        return
    own_paths = {source}
    for path in (output / CHECKPOINT_SUBDIRECTORY, output / _BUILD_SUBDIRECTORY):
        own_paths |= {path, StagingArea.from_output_directory(path).directory}
    if not output.is_dir() or not own_paths.issuperset(output.iterdir()):
        raise OmniQuantError(f"{output} contains other files; pass a new or empty directory.")


@contextmanager
def stage_deployment(output: Path, source: Path, checkpoint: Checkpoint) -> Iterator[Path]:
    """Yields an empty directory, whose files move into ``output`` if the body succeeds.

    The arguments are those of ``check_output_directory``.
    """
    build_directory, is_new = output / _BUILD_SUBDIRECTORY, not output.exists()
    shutil.rmtree(build_directory, ignore_errors=True)  # A killed run may have left it.
    try:
        with stage_output_directory(build_directory) as staging:
            yield staging.result_directory
            check_output_directory(output, source, checkpoint)  # It may have changed meanwhile.
    except BaseException:
        if is_new:
            with suppress(OSError):
                output.rmdir()
        raise
    _move_files(build_directory, output)


def _move_files(build_directory: Path, output: Path) -> None:
    """If this is interrupted, ``output`` does not load, and the same command repairs it."""
    for path in (output / CHAT_CONFIG_FILE, *output.glob(WEIGHT_SHARD_PATTERN)):
        path.unlink(missing_ok=True)
    # The index identifies the checkpoint, and the engine loads nothing without the chat config.
    order = {WEIGHT_INDEX_FILE: -1, CHAT_CONFIG_FILE: 1}
    for path in sorted(build_directory.iterdir(), key=lambda path: order.get(path.name, 0)):
        path.replace(output / path.name)
    build_directory.rmdir()
