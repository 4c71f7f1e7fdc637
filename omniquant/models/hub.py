"""Resolves a local directory or a Hugging Face Hub name to a model's files, without torch."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.checkpoint.auxiliary_files import download_auxiliary_files
from omniquant.checkpoint.layout import ADAPTER_CONFIG_FILE, CONFIG_FILE, INDEX_FILE, MANIFEST_FILE
from omniquant.errors import OmniQuantError, summarize_error
from omniquant.families.multimodal import extract_text_config, is_multimodal_config
from omniquant.models.adapter import ADAPTER_WEIGHTS_FILE, Adapter, has_adapter
from omniquant.models.overlay import normalize_encodings, overlay_adapter
from omniquant.utils.config_files import read_json_object
from omniquant.utils.hub import HubModel, silence_libraries
from omniquant.utils.paths import expand_home, get_public_name

__all__ = [
    "QUANTIZER_CONFIG_FILES",
    "ModelSource",
    "could_be_hub_name",
    "is_multimodal_model",
    "list_weight_files",
    "read_config",
    "read_json_object",
    "read_stored_config",
    "resolve_model",
    "wrap_load_errors",
]

_WEIGHTS_FILE = "model.safetensors"
QUANTIZER_CONFIG_FILES = ("quantize_config.json", "quantization_config.json", "quant_config.json")
"""Files in which other quantizers store what ``quantization_config`` holds."""


@dataclass(frozen=True)
class ModelSource:
    """A model or a PEFT adapter whose config files are on disk. Create one with ``locate``."""

    argument: str | Path
    """The name or path as the user gave it."""
    directory: Path
    hub_model: HubModel | None
    """Pinned to a commit, so that all files come from the same one. None for a local model."""
    base: "ModelSource | None" = None
    """The base model, if ``directory`` holds only an adapter."""

    @classmethod
    def locate(cls, name_or_path: str | Path) -> Self:
        """Finds a directory, or ``owner/name[@revision]`` on the Hub, without fetching the model.

        Raises:
            OmniQuantError: The model or an adapter's base model does not exist or has no config.
        """
        directory, hub_model = _locate_directory(name_or_path)
        if has_adapter(directory):
            has_config = (directory / CONFIG_FILE).is_file()
            if hub_model:  # Some trainers save a config with an adapter, but no base weights.
                base_files = (INDEX_FILE, _WEIGHTS_FILE) if has_config else ()
                hub_model.download((ADAPTER_WEIGHTS_FILE, *base_files))
            has_weights = any((directory / name).is_file() for name in (INDEX_FILE, _WEIGHTS_FILE))
            if not (has_config and has_weights):
                return cls(
                    name_or_path, directory, hub_model, _locate_base(name_or_path, directory)
                )
        _check_has_config(name_or_path, directory)
        return cls(name_or_path, directory, hub_model)

    @property
    def public_name(self) -> str:
        """The Hub name without a revision, or a local directory's name without its parents."""
        return self.hub_model.name if self.hub_model else get_public_name(self.directory)

    @property
    def commit(self) -> str | None:
        """The Hub commit; None for a local model."""
        return self.hub_model.revision if self.hub_model else None

    def read_config(self) -> dict[str, Any]:
        """Returns the config of the model or of its text model, with any adapter merged."""
        config = read_stored_config((self.base or self).directory)
        if not has_adapter(self.directory):
            return config
        if "quantization_config" in config:
            raise OmniQuantError(
                f"The adapter in {self.argument} cannot be merged into quantized weights; keep it "
                "in a directory of its own, with the full-precision model as the "
                f"base_model_name_or_path of its {ADAPTER_CONFIG_FILE}."
            )
        return config | Adapter(self.directory, config).get_config_overrides()

    def resolve(self) -> Path:
        """Downloads the model if necessary, and returns a directory with all of its files.

        Raises:
            OmniQuantError: The download failed, or a safetensors weight file is missing.
        """
        if self.hub_model and is_checkpoint(self.directory):
            return Checkpoint.open(f"{self.hub_model.name}@{self.commit}").path
        if self.hub_model:
            download_auxiliary_files(self.hub_model)
        if self.base:
            return overlay_adapter(self.base.resolve(), self.directory)
        if self.hub_model:
            self.hub_model.download([INDEX_FILE])
            names = (_WEIGHTS_FILE, *list_weight_files(self.directory))
            # huggingface_hub shows progress bars even when every file is cached.
            is_cached = not _find_missing_weight_file(self.directory)
            self.hub_model.download(map(glob.escape, names), quiet=is_cached)
        if missing_file := _find_missing_weight_file(self.directory):
            hint = "download or save the model again as safetensors"
            if self.hub_model:
                hint = (
                    f"name a revision that has safetensors, such as {self.public_name}@refs/pr/N "
                    "for pull request N of SFconvertbot"
                )
            raise OmniQuantError(
                f"{self.argument} has no {missing_file}; {hint} (pickled weights are never opened)."
            )
        return normalize_encodings(self.directory)


def resolve_model(name_or_path: str | Path) -> Path:
    """Returns a local directory with the files of a model, a checkpoint or a PEFT adapter.

    A Hub name (``owner/name`` or ``owner/name@revision``) is downloaded first. For an adapter, the
    result is a temporary directory that also links to the base model's files.

    Raises:
        OmniQuantError: The model does not exist, or lacks its config or safetensors weights.
    """
    return ModelSource.locate(name_or_path).resolve()


def read_config(name_or_path: str | Path) -> dict[str, Any]:
    """Returns the config of a model, or of its text model, without downloading the model."""
    return ModelSource.locate(name_or_path).read_config()


def read_stored_config(model_directory: Path) -> dict[str, Any]:
    """Like ``read_config``, but ignores an adapter. An empty ``quantization_config`` is omitted."""
    config = extract_text_config(read_json_object(model_directory / CONFIG_FILE))
    if not config.get("quantization_config"):
        config.pop("quantization_config", None)
    return config


def is_multimodal_model(name_or_path: str | Path) -> bool:
    """Returns whether the model contains a vision model in addition to its text model."""
    source = ModelSource.locate(name_or_path)
    return is_multimodal_config(read_json_object((source.base or source).directory / CONFIG_FILE))


def could_be_hub_name(name: str) -> bool:
    """Returns whether ``name`` has the form ``owner/name``, without a revision.

    Anything else is treated as a path, so that a mistyped path causes no network request.
    """
    return HubModel.parse(name) == HubModel(name)


def list_weight_files(model_directory: Path) -> list[str]:
    """Returns the names of the weight files that transformers would load; they may not exist."""
    config_path, name = model_directory / CONFIG_FILE, _WEIGHTS_FILE
    if not (model_directory / name).is_file():
        if (model_directory / INDEX_FILE).is_file():
            name = INDEX_FILE
        elif (autogptq_path := model_directory / QUANTIZER_CONFIG_FILES[0]).is_file():
            fields = read_json_object(autogptq_path)
            default_stem = f"gptq_model-{fields.get('bits')}bit-{fields.get('group_size')}g"
            name = f"{fields.get('model_file_base_name') or default_stem}.safetensors"
    if config_path.is_file():
        name = str(read_json_object(config_path).get("transformers_weights") or name)
    names = [name]
    if name.endswith(".index.json") and (model_directory / name).is_file():
        weight_map = read_json_object(model_directory / name).get("weight_map")
        names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if other_files := [
        name for name in names if not name.endswith((".safetensors", ".index.json"))
    ]:
        raise OmniQuantError(
            f"{model_directory} names {other_files[0]} as a weight file; save the model again as "
            "safetensors (pickled weights are never opened)."
        )
    return names or [_WEIGHTS_FILE]


@contextmanager
def wrap_load_errors(description: str) -> Iterator[None]:
    """Silences libraries, and raises their errors as "Cannot load ``description``: ..."."""
    try:
        with silence_libraries():
            yield
    except OmniQuantError:
        raise
    except Exception as error:  # tokenizers and safetensors raise the base class Exception.
        cause = summarize_error(error)
        if isinstance(error, KeyError):
            cause = f"its config files lack the field, or have the unknown value, {cause}"
        elif cause.endswith(":") and isinstance(error.__cause__, Exception):
            cause = f"{cause} {summarize_error(error.__cause__)}"
        raise OmniQuantError(f"Cannot load {description}: {cause}.") from error


def _locate_directory(name_or_path: str | Path) -> tuple[Path, HubModel | None]:
    if hub_model := HubModel.from_argument(name_or_path):
        directory = hub_model.download(
            (CONFIG_FILE, ADAPTER_CONFIG_FILE, MANIFEST_FILE, *QUANTIZER_CONFIG_FILES)
        )
        return directory, hub_model.pin_to_snapshot(directory)
    path = expand_home(name_or_path)
    if path.is_dir():
        return path, None
    if path.exists():
        raise OmniQuantError(f"{path} is a file; pass the model's directory.")
    raise OmniQuantError(
        f"There is no directory {path}; pass a model directory or a Hub name (owner/name)."
    )


def _locate_base(adapter_name: str | Path, adapter_directory: Path) -> ModelSource:
    config = read_json_object(adapter_directory / ADAPTER_CONFIG_FILE)
    base_name = str(config.get("base_model_name_or_path") or "")
    if config.get("revision") and HubModel.from_argument(base_name) == HubModel(base_name):
        base_name += f"@{config['revision']}"
    try:
        if not base_name:
            raise OmniQuantError("it is not named")
        directory, hub_model = _locate_directory(base_name)
        _check_has_config(base_name, directory)
    except OmniQuantError as error:
        raise OmniQuantError(
            f"Cannot open the base model of the adapter {adapter_name} ({summarize_error(error)}); "
            f"set base_model_name_or_path in its {ADAPTER_CONFIG_FILE}, or copy the adapter's "
            "files into the base model's directory."
        ) from None
    return ModelSource(base_name, directory, hub_model)


def _check_has_config(name_or_path: str | Path, directory: Path) -> None:
    if not (directory / CONFIG_FILE).is_file():
        raise OmniQuantError(
            f"{name_or_path} has no {CONFIG_FILE}; pass a model in the Hugging Face format."
        )


def _find_missing_weight_file(directory: Path) -> str | None:
    missing = (name for name in list_weight_files(directory) if not (directory / name).is_file())
    return next(missing, None)
