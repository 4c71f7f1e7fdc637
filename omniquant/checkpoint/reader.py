"""Opens and validates a checkpoint, and reads it one tensor at a time."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from omniquant.architecture import Architecture
from omniquant.checkpoint.auxiliary_files import download_auxiliary_files
from omniquant.checkpoint.layout import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    MANIFEST_FILE,
    get_vocab_formats,
)
from omniquant.checkpoint.manifest import Manifest, matches_file_record
from omniquant.checkpoint.matrix import QuantizedMatrix
from omniquant.checkpoint.served_size import count_weight_bytes
from omniquant.checkpoint.shards import CORRUPTION_HINT, ShardReader
from omniquant.errors import OmniQuantError
from omniquant.families import GeneralFamily
from omniquant.scheme import MixedScheme, Scheme, get_format_key
from omniquant.utils.config_files import read_json_object
from omniquant.utils.hub import HubModel
from omniquant.utils.paths import expand_home
from omniquant.utils.sizes import format_size

REPACKABLE_METHODS = ("gptq", "awq", "auto-round", "compressed-tensors")
"""The values of ``quant_method`` that ``repack`` reads."""


def get_quantization_method(quantization_config: object) -> str:
    """Returns the lowercase ``quant_method`` of a ``quantization_config``, or ``"unknown"``."""
    fields = quantization_config if isinstance(quantization_config, dict) else {}
    return str(fields.get("quant_method") or "unknown").lower()


def is_checkpoint(path: str | Path) -> bool:
    """Returns whether the directory ``path`` has a manifest. ``Checkpoint.open`` validates it."""
    return (expand_home(path) / MANIFEST_FILE).is_file()


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A quantized model on disk. Create one with ``Checkpoint.open``."""

    path: Path
    scheme: Scheme
    config: dict[str, Any] = field(repr=False)
    architecture: Architecture = field(repr=False)
    manifest: Manifest = field(repr=False)
    fingerprint: str
    """A cache key that depends on the scheme, the weights and the config, but not on ``path``."""
    _shards: ShardReader = field(repr=False)

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Opens the checkpoint in the directory ``path`` without reading any weights.

        A Hub name (``owner/name`` or ``owner/name@revision``) is downloaded first.

        Raises:
            OmniQuantError: ``path`` is not a checkpoint, or a file is missing or has another size
                than the manifest records.
        """
        if hub_model := HubModel.from_argument(path):
            path = _download_checkpoint(hub_model, str(path))
        path = expand_home(path)
        _check_is_checkpoint(path, str(path))
        manifest = Manifest.read(path / MANIFEST_FILE)
        _check_file_sizes(path, manifest)
        config = _read_config(path / CONFIG_FILE)
        checksums = {name: record.sha256 for name, record in manifest.files.items()}
        scheme = manifest.parse_scheme()
        fingerprint_input = json.dumps([scheme.unique_name, checksums, config], sort_keys=True)
        return cls(
            path=path,
            scheme=scheme,
            config=config,
            architecture=Architecture.from_config(config),
            manifest=manifest,
            fingerprint=hashlib.sha256(fingerprint_input.encode()).hexdigest()[:32],
            _shards=ShardReader(
                path, (name for name in manifest.files if name.endswith(".safetensors"))
            ),
        )

    def verify(self) -> None:
        """Reads every weight file, and raises ``OmniQuantError`` on a checksum mismatch."""
        for name, record in self.manifest.files.items():
            if not matches_file_record(self.path / name, record):
                raise OmniQuantError(f"{self.path / name} was altered; {CORRUPTION_HINT}.")

    def describe_size(self) -> str:
        """Returns the size of the weight files and, if kernels can run the model, the served size.

        The files are larger, because they store the embedding dequantized.
        """
        file_bytes = sum(record.size for record in self.manifest.files.values())
        description = f"{format_size(file_bytes)} on disk"
        family = self.architecture.family
        has_kernels = family.is_deployable or (
            isinstance(family, GeneralFamily) and family.mlc_model_type
        )
        if self.scheme.simulated or not has_kernels:
            return description
        weight_bytes = count_weight_bytes(self.architecture, self.scheme)
        return f"{description}, {format_size(weight_bytes)} of weights when served"

    def matrix(self, module_name: str) -> QuantizedMatrix:
        """Reads the quantized weight of a module such as ``model.layers.0.mlp.up_proj``."""
        return self._shards.read_matrix(module_name, self._get_bits(module_name))

    def _get_bits(self, module_name: str) -> int | None:
        if isinstance(self.scheme, MixedScheme):
            layer_format = self.scheme.layer_formats.get(get_format_key(module_name))
            return layer_format.bits if layer_format else None
        if module_name in (self.architecture.family.embedding, self.architecture.family.lm_head):
            return self.manifest.table_bits
        layer_format = get_vocab_formats(self.architecture, self.scheme).get(module_name)
        return layer_format.bits if layer_format else self.scheme.bits

    @property
    def tensor_names(self) -> list[str]:
        """The names of all stored parameters. That of a quantized matrix ends in ``.weight``."""
        return self._shards.list_parameter_names()

    def tensor(self, parameter_name: str) -> np.ndarray:
        """Reads an unquantized parameter such as ``model.norm.weight``, as float32."""
        return self._shards.read_tensor(parameter_name).astype(np.float32)


def _download_checkpoint(hub_model: HubModel, name: str) -> Path:
    directory = hub_model.download((MANIFEST_FILE, CONFIG_FILE, ADAPTER_CONFIG_FILE))
    _check_is_checkpoint(directory, name)
    hub_model = hub_model.pin_to_snapshot(directory)
    download_auxiliary_files(hub_model)
    file_names = Manifest.read(directory / MANIFEST_FILE).files
    is_cached = all((directory / file_name).is_file() for file_name in file_names)
    return hub_model.download(file_names, quiet=is_cached)


def _check_is_checkpoint(directory: Path, name: str) -> None:
    """``name`` is the path or the Hub name by which the messages refer to ``directory``."""
    if is_checkpoint(directory):
        if (directory / ADAPTER_CONFIG_FILE).is_file():
            raise OmniQuantError(
                f"{name} holds an adapter, which cannot be merged into quantized weights; move it "
                "to a directory of its own, and run `omniquant quantize` on that."
            )
        return
    hint = "pass the output directory of `omniquant quantize`"
    if not directory.is_dir():
        raise OmniQuantError(f"Checkpoint path {name} is not a directory; {hint}.")
    if not (directory / CONFIG_FILE).is_file():
        raise OmniQuantError(f"{name} contains no checkpoint: {MANIFEST_FILE} is missing; {hint}.")
    if quantization := _read_config(directory / CONFIG_FILE).get("quantization_config"):
        if (method := get_quantization_method(quantization)) not in REPACKABLE_METHODS:
            raise OmniQuantError(
                f"{name} was quantized by another program ({method}); run `omniquant quantize` on "
                "the full-precision model."
            )
        raise OmniQuantError(
            f"{name} lacks {MANIFEST_FILE}, so it is incomplete or was quantized by another "
            f"program; in that case, first run `omniquant repack {name} -o DIR`."
        )
    raise OmniQuantError(
        f"{name} holds a float model; first run `omniquant quantize {name} -q w4g128 -o DIR`."
    )


def _check_file_sizes(directory: Path, manifest: Manifest) -> None:
    for name, record in manifest.files.items():
        path = directory / name
        if not path.is_file():
            raise OmniQuantError(f"{path} is missing; {CORRUPTION_HINT}.")
        if (size := path.stat().st_size) != record.size:
            raise OmniQuantError(
                f"{path} is truncated or altered: expected {record.size} bytes, got {size}; "
                f"{CORRUPTION_HINT}."
            )


def _read_config(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise OmniQuantError(f"{path} is missing; {CORRUPTION_HINT}.")
    return read_json_object(path)
