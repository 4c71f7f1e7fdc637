"""``journal.json``: the inputs and the finished work of a run, from which it can resume."""

import errno
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, fields
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from omniquant.calibration.config import CalibrationConfig, format_set_assignment
from omniquant.calibration.recipes import Recipe
from omniquant.checkpoint import Checkpoint
from omniquant.checkpoint.manifest import BlockRecord, FileName, FileRecord, matches_file_record
from omniquant.checkpoint.staging import StagingArea
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from omniquant.text import SELF_SOURCE
from omniquant.utils.progress import logger

_JOURNAL_FILE = "journal.json"
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_SCHEME_INPUTS = ("scheme", "--max-size", "pinned layers", "layer formats")

RunInputs = dict[str, Any]
"""Values that determine a checkpoint's bytes. The keys are stored, and appear in error messages."""


class _ShardRecord(BaseModel):
    files: dict[FileName, FileRecord]
    block: BlockRecord | None
    """None for the first shard, which holds the embedding and the LM head."""


class _JournalContents(BaseModel):
    inputs: RunInputs = {}
    sampled: list[list[int]] = []
    """The token ids of the samples that the model has generated."""
    layer_formats: dict[str, str] | None = None
    """Those of the mixed scheme that the run has selected."""
    shards: list[_ShardRecord] = []
    sampled_inputs: RunInputs = {}
    """After an overflow, the inputs with which another run may reuse ``sampled``."""


class Journal:
    """The journal in ``staging``; empty if no run has written one.

    Hidden states are not saved, because running the finished blocks again reproduces them. If
    ``has_distillation`` is true, the blocks are stored outside the output until they are distilled.

    Raises:
        OmniQuantError: The journal file is damaged.
    """

    def __init__(self, staging: StagingArea, has_distillation: bool) -> None:
        self._staging = staging
        self.block_directory = (
            staging.directory / "undistilled" if has_distillation else staging.result_directory
        )
        """Distillation rewrites the blocks, and needs the originals again if it is interrupted."""
        path = staging.directory / _JOURNAL_FILE
        try:
            self._contents = _JournalContents.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            self._contents = _JournalContents()
        except ValidationError:
            raise OmniQuantError(
                f"{path} is damaged; delete {staging.directory} to start again."
            ) from None

    @property
    def generated_ids(self) -> Tensor:
        """The samples generated so far, int64 [num_samples, seq_len], or [0] if there are none."""
        return torch.tensor(self._contents.sampled, dtype=torch.int64)

    @property
    def has_progress(self) -> bool:
        """Whether any samples, the selection of a mixed scheme, or any shards are finished."""
        return bool(self._contents.sampled or self.layer_formats or self._contents.shards)

    @property
    def layer_formats(self) -> dict[str, str] | None:
        """The selected mixed scheme, for ``Scheme.parse``, or None if none has been selected."""
        return self._contents.layer_formats

    @property
    def has_vocab_shard(self) -> bool:
        """Whether the embedding and the LM head are finished."""
        return bool(self._contents.shards)

    @property
    def blocks(self) -> list[BlockRecord]:
        """The records of the finished blocks, in order."""
        return [shard.block for shard in self._contents.shards if shard.block]

    @property
    def files(self) -> dict[str, FileRecord]:
        """The files of all finished shards, by name."""
        return {name: file for shard in self._contents.shards for name, file in shard.files.items()}

    @property
    def checksum(self) -> str:
        """The SHA-256 of the run's inputs and all finished work."""
        return hashlib.sha256(
            self._contents.model_dump_json(exclude={"sampled_inputs"}).encode()
        ).hexdigest()

    def register_inputs(self, inputs: RunInputs) -> None:
        """Adds ``inputs``. Raises OmniQuantError if the interrupted run had other values."""
        if mismatch := _describe_mismatch(self._contents.inputs, inputs):
            raise OmniQuantError(
                f"{self._staging.directory} holds an unfinished run that differs in its "
                f"{mismatch}; repeat its command, or delete that directory to start again."
            )
        self._contents.inputs |= inputs
        if _describe_mismatch(self._contents.sampled_inputs, inputs):
            self._contents.sampled, self._contents.sampled_inputs = [], {}

    def discard_scheme_results(self) -> None:
        """Deletes all resume state but the generated samples, which do not depend on the scheme.

        The next run reuses them if only its scheme differs, and otherwise starts again.
        """
        contents = self._contents
        if not contents.sampled:
            self._staging.clear()
            return
        inputs = contents.sampled_inputs | contents.inputs
        for name in _SCHEME_INPUTS:
            inputs.pop(name, None)
        self._contents = _JournalContents(sampled=contents.sampled, sampled_inputs=inputs)
        self._write_file()
        self._staging.clear(kept_file_name=_JOURNAL_FILE)
        logger.info("The generated samples are kept for a run with the same output directory.")

    def drop_damaged_shards(self) -> None:
        """Drops the first shard whose checksum is wrong, and all later ones, which depend on it.

        A power failure can lose the contents of a file that the journal already lists.
        """
        for index, shard in enumerate(self._contents.shards):
            directory = self.block_directory if shard.block else self._staging.result_directory
            if not all(
                matches_file_record(directory / name, file) for name, file in shard.files.items()
            ):
                del self._contents.shards[index:]
                break

    def save_generated_ids(self, input_ids: Tensor) -> None:
        """Saves all samples generated so far, [num_samples, seq_len]."""
        self._contents.sampled = input_ids.tolist()
        self._write_file()

    def save_layer_formats(self, scheme: Scheme) -> None:
        """Saves the selected mixed ``scheme``, so that a resumed run does not select again."""
        self._contents.layer_formats = scheme.dump_layer_formats()
        self._write_file()

    def add_shard(self, files: Mapping[str, FileRecord], block: BlockRecord | None) -> None:
        """Saves ``files`` as finished. ``block`` is None for the embedding and the LM head."""
        self._contents.shards.append(_ShardRecord(files=dict(files), block=block))
        self._write_file()

    def _write_file(self) -> None:
        self._staging.write_state_file(_JOURNAL_FILE, self._contents.model_dump_json().encode())


def describe_config_inputs(config: CalibrationConfig) -> RunInputs:
    """Returns the inputs that ``config`` determines, which are known before any download."""
    max_size = config.search_space.max_size if config.search_space else None
    inputs = _describe_scheme(config.scheme, max_size, config.overrides)
    return inputs | _describe_settings(config.recipe_name, _dump_recipe(config.recipe), config.seed)


def describe_content_inputs(model_sha256: str | None, text_id: str | None) -> RunInputs:
    """Returns the inputs that identify the model and the calibration text.

    ``text_id`` is a checksum of token ids, ``SELF_SOURCE``, or None for a recipe without data.
    """
    return {"model": model_sha256, "text": text_id}


def compute_token_checksum(input_ids: Tensor) -> str:
    """Returns the SHA-256 of ``input_ids``, an int64 tensor on the CPU."""
    return hashlib.sha256(input_ids.numpy().tobytes()).hexdigest()


def check_checkpoint_inputs(checkpoint: Checkpoint, inputs: RunInputs) -> None:
    """Raises OmniQuantError if ``checkpoint`` was made from values other than ``inputs``."""
    manifest, data = checkpoint.manifest, checkpoint.manifest.data
    text_id = None if data is None else SELF_SOURCE if data.source == SELF_SOURCE else data.sha256
    stored = _describe_scheme(checkpoint.scheme, manifest.max_size, manifest.overrides)
    stored |= _describe_settings(manifest.recipe, manifest.settings, manifest.seed)
    stored |= describe_content_inputs(manifest.model_sha256, text_id)
    if mismatch := _describe_mismatch(stored, inputs):
        raise OmniQuantError(
            f"{checkpoint.path} holds a checkpoint that differs in its {mismatch}; "
            "remove it or choose another output directory."
        )


@contextmanager
def add_resume_hints(staging: StagingArea) -> Iterator[None]:
    """Tells the user how to resume from ``staging`` after Ctrl-C, a full disk or lack of memory.

    KeyboardInterrupt propagates, and the two errors become OmniQuantError.
    """

    def format_hint() -> str:
        if staging.has_resume_state:
            return f"run the same command to resume from {staging.directory}"
        return "run the same command to start again"

    try:
        yield
    except KeyboardInterrupt:
        logger.info(f"Interrupted; {format_hint()}.")
        raise
    except (MemoryError, torch.OutOfMemoryError):
        raise OmniQuantError(f"Out of memory; free some memory and {format_hint()}.") from None
    except OSError as error:
        if error.errno not in _DISK_FULL_ERRNOS:
            raise
        raise OmniQuantError(
            f"Cannot write to {staging.directory.parent}: {error.strerror}; free disk space and "
            f"{format_hint()}."
        ) from None


def _dump_recipe(recipe: Recipe) -> dict[str, Any]:
    """Returns the fields of ``recipe`` as they are read back from JSON."""
    return json.loads(json.dumps(asdict(recipe)))


def _describe_scheme(
    scheme: Scheme, max_size: int | None, overrides: Mapping[str, Any]
) -> RunInputs:
    """With a ``max_size``, the formats of ``scheme`` are a result of the run, and not an input."""
    pin_names = overrides.keys() - {field.name for field in fields(Recipe)}
    pins = sorted(format_set_assignment(name, overrides[name]) for name in pin_names)
    formats_id = scheme.unique_name if max_size is None else None
    return dict(zip(_SCHEME_INPUTS, (scheme.name, max_size, pins, formats_id), strict=True))


def _describe_settings(recipe: str, settings: Mapping[str, Any], seed: int) -> RunInputs:
    return {
        "--recipe": recipe,
        "--samples": settings.get("samples"),
        "--seq-len": settings.get("seq_len"),
        "--seed": seed,
        "recipe's settings": settings,
    }


def _describe_mismatch(stored: RunInputs, requested: RunInputs) -> str | None:
    """Describes the first key that has different values in the two, or returns None."""
    for name, value in requested.items():
        if isinstance(value, dict):
            # An earlier release lacks the newer settings, whose defaults disable them.
            settings = _dump_recipe(Recipe()) | stored.get(name, value)
            if settings != value:
                return f"{name} ({_describe_setting_mismatch(settings, value)})"
        elif stored.get(name, value) != value:
            # The others are checksums.
            shows_values = name in ("scheme", "pinned layers") or name.startswith("--")
            return f"{name} ({stored[name]}, not {value})" if shows_values else name
    return None


def _describe_setting_mismatch(stored: Mapping[str, Any], requested: Mapping[str, Any]) -> str:
    if stored.keys() != requested.keys():
        return "written by another release"
    name = next(name for name in requested if stored[name] != requested[name])
    return f"{name} is {stored[name]}, not {requested[name]}"
