"""``model_sha256``: identifies the full-precision model from which a checkpoint was made."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from omniquant.checkpoint.layout import CONFIG_FILE
from omniquant.checkpoint.manifest import compute_file_record
from omniquant.models.adapter import ADAPTER_FILES
from omniquant.models.hub import list_weight_files

# Manifests store the result, so the names and their order must not change.
_LICENSE_FILES = ("LICENSE", "LICENSE.txt")
_METADATA_FILES = (
    CONFIG_FILE,
    *_LICENSE_FILES,
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)


def compute_model_checksum(model_directory: Path) -> str:
    """Returns a SHA-256 over the config, tokenizer, weights and adapter in ``model_directory``."""
    return _combine_checksums(_compute_file_checksums(model_directory), with_license=False)


def matches_model_checksum(model_directory: Path, model_sha256: str | None) -> bool:
    """Returns whether ``model_directory`` holds the model of a manifest with ``model_sha256``."""
    checksums = _compute_file_checksums(model_directory)
    # Release 0.2.0 included the license of a local model.
    return any(_combine_checksums(checksums, flag) == model_sha256 for flag in (False, True))


def _compute_file_checksums(directory: Path) -> dict[str, str]:
    names = (*_METADATA_FILES, *list_weight_files(directory), *ADAPTER_FILES)
    return {
        name: compute_file_record(directory / name).sha256
        for name in names
        if (directory / name).is_file()
    }


def _combine_checksums(checksums: Mapping[str, str], with_license: bool) -> str:
    names = (name for name in checksums if with_license or name not in _LICENSE_FILES)
    lines = "".join(f"{name} {checksums[name]}\n" for name in names)
    return hashlib.sha256(lines.encode()).hexdigest()
