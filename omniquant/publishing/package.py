"""Selects the files of a checkpoint or a converted model that are published."""

import hashlib
import json
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Self

from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint, Manifest, is_checkpoint
from omniquant.checkpoint.auxiliary_files import (
    TOKENIZER_PATTERNS,
    list_auxiliary_files,
    match_files,
)
from omniquant.checkpoint.layout import CONFIG_FILE, MANIFEST_FILE
from omniquant.checkpoint.shards import CORRUPTION_HINT
from omniquant.compiler.mlc_artifacts import (
    CHAT_CONFIG_FILE,
    CHECKPOINT_SUBDIRECTORY,
    SOURCE_MANIFEST_FILE,
    WEIGHT_INDEX_FILE,
    is_mlc_directory,
    parse_omniquant_scheme,
    parse_weight_scheme,
    read_architecture,
    read_json_or_empty,
    read_mlc_config,
    read_weight_metadata,
    read_weight_records,
)
from omniquant.errors import OmniQuantError
from omniquant.models.license import MODEL_CARD_FILE
from omniquant.models.tokenizer_snapshot import SNAPSHOT_FILE
from omniquant.scheme import Scheme
from omniquant.utils.paths import expand_home
from omniquant.utils.shareable import remove_local_paths

# What loaders read. A file of another model with such a name could take precedence.
_MODEL_FILE_PATTERNS = (
    *("*.safetensors", "*.bin", "*.gguf", "*.pt", "*.pth"),
    *("*config.json", "*.index.json", "*-cache.json", MANIFEST_FILE, SOURCE_MANIFEST_FILE),
    *(*TOKENIZER_PATTERNS, SNAPSHOT_FILE),
)
# The JSON files with free-form fields, in which an earlier release may have stored a local path.
_CONFIG_PATTERNS = ("*config.json", MANIFEST_FILE, SOURCE_MANIFEST_FILE)


@dataclass(frozen=True)
class ModelPackage:
    """The files of a model, without its card. Create one with ``ModelPackage.open``."""

    directory: Path
    is_converted: bool
    """Whether the weights are in MLC-LLM's format."""
    architecture: Architecture
    manifest: Manifest
    """The manifest of the checkpoint, or of the one that was converted."""
    checkpoint: Checkpoint | None
    """None for a converted model whose checkpoint is not at hand."""
    files: dict[str, Path | bytes]
    """By name, the local file, or the content to publish in its place."""

    @classmethod
    def open(cls, path: str | Path, checkpoint_path: str | Path | None = None) -> Self:
        """Opens a checkpoint, or a converted model that was made from ``checkpoint_path``.

        Raises:
            OmniQuantError: ``path`` is neither, is incomplete, or has another source.
        """
        directory = expand_home(path)
        if is_mlc_directory(directory):
            return cls._open_converted(directory, checkpoint_path)
        checkpoint = Checkpoint.open(directory)
        if checkpoint_path is not None:
            raise OmniQuantError(f"{directory} is itself a checkpoint; omit --checkpoint.")
        names = [*checkpoint.manifest.files, MANIFEST_FILE, CONFIG_FILE]
        names += match_files(directory, [SNAPSHOT_FILE])
        files = _collect_files(directory, [*names, *list_auxiliary_files(directory)])
        return cls(
            directory, False, checkpoint.architecture, checkpoint.manifest, checkpoint, files
        )

    @classmethod
    def _open_converted(cls, directory: Path, checkpoint_path: str | Path | None) -> Self:
        config = read_mlc_config(directory)
        scheme = parse_omniquant_scheme(config.quantization, config.model_parameters)
        architecture = read_architecture(directory)
        if scheme is None or architecture is None:
            raise OmniQuantError(
                f"{directory} has no omniquant scheme; upload it with `hf upload`."
            )
        read_weight_records(directory)  # Raises if a shard is missing or truncated.
        if parse_weight_scheme(read_weight_metadata(directory)) != scheme:
            raise OmniQuantError(
                f"The weights and the config in {directory} have different schemes; "
                "run `omniquant deploy` again."
            )
        manifest, checkpoint = _find_source(directory, checkpoint_path, scheme, architecture)
        names = [CHAT_CONFIG_FILE, WEIGHT_INDEX_FILE, *_read_shard_checksums(directory)]
        names += read_json_or_empty(directory / CHAT_CONFIG_FILE).get("tokenizer_files", [])
        if (directory / SOURCE_MANIFEST_FILE).is_file():
            names.append(SOURCE_MANIFEST_FILE)
        files = _collect_files(directory, [*names, *list_auxiliary_files(directory)])
        if checkpoint:  # Earlier releases did not copy the license, which must accompany a model.
            files = _collect_files(checkpoint.path, _list_license_files(checkpoint.path)) | files
        return cls(directory, True, architecture, manifest, checkpoint, files)

    @property
    def scheme(self) -> Scheme:
        """The quantization scheme."""
        return self.manifest.parse_scheme()

    @property
    def index_file(self) -> str:
        """The name of the file that has the checksums of the weights, and so identifies them."""
        return WEIGHT_INDEX_FILE if self.is_converted else MANIFEST_FILE

    @property
    def size_bytes(self) -> int:
        """The total size of ``files``."""
        files = self.files.values()
        return sum(len(file) if isinstance(file, bytes) else file.stat().st_size for file in files)

    @property
    def license_files(self) -> list[str]:
        """The names of the license and its notices."""
        return sorted(name for name in self.files if not is_model_file(name))

    @property
    def has_chat_template(self) -> bool:
        """Whether the tokenizer has a chat template."""
        tokenizer_config = read_json_or_empty(self.directory / "tokenizer_config.json")
        return "chat_template.jinja" in self.files or bool(tokenizer_config.get("chat_template"))

    def read_file(self, name: str) -> bytes:
        """Returns the content that is published as ``name``."""
        file = self.files[name]
        return file if isinstance(file, bytes) else file.read_bytes()

    def list_other_entries(self) -> list[str]:
        """Returns the names in ``directory`` that belong neither to the model nor to its card."""
        used_names = {MODEL_CARD_FILE, *(Path(name).parts[0] for name in self.files)}
        return sorted({entry.name for entry in self.directory.iterdir()} - used_names)

    def verify(self) -> None:
        """Reads every weight file, and raises ``OmniQuantError`` on a checksum mismatch."""
        if not self.is_converted:
            assert self.checkpoint is not None
            self.checkpoint.verify()
            return
        for name, expected_md5 in _read_shard_checksums(self.directory).items():
            with (self.directory / name).open("rb") as file:
                digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
            if expected_md5 not in (None, digest.hexdigest()):
                raise OmniQuantError(
                    f"{self.directory / name} was altered; run `omniquant deploy` again."
                )


def is_model_file(name: str) -> bool:
    """Returns whether loaders read the file ``name`` of a repository: weights, configs, tokens."""
    is_in_scope = "/" not in name or name.startswith("additional_chat_templates/")
    return is_in_scope and _matches_any(name, _MODEL_FILE_PATTERNS)


def _list_license_files(directory: Path) -> list[str]:
    return [name for name in list_auxiliary_files(directory) if not is_model_file(name)]


def _matches_any(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _find_source(
    directory: Path, checkpoint_path: str | Path | None, scheme: Scheme, architecture: Architecture
) -> tuple[Manifest, Checkpoint | None]:
    """Returns the manifest from which ``directory`` was converted, and its checkpoint if known."""
    manifest_path = directory / SOURCE_MANIFEST_FILE
    manifest = Manifest.read(manifest_path) if manifest_path.is_file() else None
    source_path = checkpoint_path or directory / CHECKPOINT_SUBDIRECTORY
    if checkpoint_path or is_checkpoint(source_path):
        checkpoint = Checkpoint.open(source_path)
        has_same_format = (checkpoint.scheme, checkpoint.architecture) == (scheme, architecture)
        if has_same_format and (manifest is None or manifest.files == checkpoint.manifest.files):
            return checkpoint.manifest, checkpoint
        if checkpoint_path:
            raise OmniQuantError(
                f"{directory} was not converted from {checkpoint_path}; "
                "pass its own source as --checkpoint."
            )
    if manifest is None:
        raise OmniQuantError(
            f"{directory} does not record the checkpoint that it was converted from; "
            "pass it as --checkpoint."
        )
    return manifest, None


def _read_shard_checksums(directory: Path) -> dict[str, str | None]:
    shards = read_json_or_empty(directory / WEIGHT_INDEX_FILE)["records"]
    return {shard["dataPath"]: shard.get("md5sum") for shard in shards}


def _collect_files(directory: Path, names: list[str]) -> dict[str, Path | bytes]:
    """Returns ``ModelPackage.files`` for ``names``, which an untrusted config may have listed."""
    files: dict[str, Path | bytes] = {}
    for name in names:
        path = directory / name
        if Path(name).is_absolute() or ".." in Path(name).parts or not path.is_file():
            raise OmniQuantError(f"{name} is not a file in {directory}; {CORRUPTION_HINT}.")
        files[name] = path
        if _matches_any(name, _CONFIG_PATTERNS):
            config = read_json_or_empty(path)
            if (cleaned_config := remove_local_paths(config)) != config:
                files[name] = (json.dumps(cleaned_config, indent=2) + "\n").encode()
    return files
