"""Names and readers for the files that MLC-LLM's commands write. Imports neither MLC-LLM nor TVM.

``gen_config`` writes the chat config, ``convert_weight`` the weight index and its shard files, and
``compile`` the model library. ``mlc_plugin.artifact_checks`` checks that they belong together.
"""

import json
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from omniquant.architecture import Architecture
from omniquant.errors import OmniQuantError
from omniquant.scheme import MLC_PREFIX, Scheme
from omniquant.utils.paths import expand_home

PLUGIN_PACKAGE = "mlc_plugin"
CHAT_CONFIG_FILE = "mlc-chat-config.json"
WEIGHT_INDEX_FILE = "tensor-cache.json"
WEIGHT_SHARD_PATTERN = "params_shard_*.bin"
SOURCE_MANIFEST_FILE = "omniquant-source.json"
"""A copy of the checkpoint's manifest. Under its own name, it would mark a checkpoint."""
CHECKPOINT_SUBDIRECTORY = "checkpoint"
"""Holds the checkpoint within the output directory, if the input was a full-precision model."""

# Keys in the chat config, and in the metadata of the weight index and of the library.
SCHEME_KEY = "quantization"
LAYOUT_KEY = "omniquant_layout"
TARGET_KEY = "omniquant_target"
ARCHITECTURE_KEY = "omniquant_architecture"
LAYER_FORMATS_KEY = "omniquant_layer_formats"
"""Beside ``ARCHITECTURE_KEY``, and only for a mixed scheme."""
CHAT_TEMPLATE_KEY = "omniquant_chat_template"
FINGERPRINT_KEY = "omniquant_checkpoint"

AUTO_TEMPLATE = "auto"
"""The ``--conv-template`` value that selects the template from the model's own chat template."""
PLAIN_TEXT_TEMPLATE = "LM"
"""MLC-LLM's conversation template that only concatenates the messages."""
TEMPLATE_REMARK_PREFIX = "Conversation template: "
"""Starts the line of standard output in which ``gen_config`` describes its choice."""

_LIBRARY_METADATA_PREFIX = b'{"model_type": '


class MlcConfig(BaseModel):
    """The fields of the chat config that evaluation needs, for any quantization."""

    model_type: str
    quantization: str
    model_parameters: dict[str, Any] = Field(alias="model_config")
    vocab_size: int
    context_window_size: int
    sliding_window_size: int = -1

    @property
    def max_context_length(self) -> int:
        """The smaller of the two window sizes, each of which is -1 if it does not apply."""
        window_sizes = (self.context_window_size, self.sliding_window_size)
        return min((size for size in window_sizes if size > 0), default=0)


def parse_omniquant_scheme(name: object, fields: Mapping[str, Any] | None = None) -> Scheme | None:
    """Returns the scheme of an ``omniquant_*`` quantization name, and None for any other value.

    A mixed scheme gets the formats in ``fields``, a ``model_config`` or the weights' metadata.

    Raises:
        OmniQuantError: The scheme is malformed, or is simulated only.
    """
    if not (isinstance(name, str) and name.startswith(MLC_PREFIX)):
        return None
    scheme = Scheme.parse(name, (fields or {}).get(LAYER_FORMATS_KEY))
    scheme.check_deployable()
    return scheme


def parse_weight_scheme(metadata: Mapping[str, Any]) -> Scheme | None:
    """Like ``parse_omniquant_scheme``, for the result of ``read_weight_metadata``."""
    return parse_omniquant_scheme(metadata.get(SCHEME_KEY), metadata)


def dump_scheme_fields(scheme: Scheme) -> dict[str, Any]:
    """Returns the ``fields`` from which ``parse_omniquant_scheme`` restores ``scheme``."""
    layer_formats = scheme.dump_layer_formats()
    return {LAYER_FORMATS_KEY: layer_formats} if layer_formats else {}


def is_mlc_directory(path: str | Path) -> bool:
    """Returns whether ``path`` is a directory with a chat config or a weight index."""
    return any(
        (expand_home(path) / name).is_file() for name in (CHAT_CONFIG_FILE, WEIGHT_INDEX_FILE)
    )


def read_json_or_empty(path: Path) -> dict[str, Any]:
    """Returns the JSON object in ``path``, or ``{}`` if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def read_mlc_config(directory: Path) -> MlcConfig:
    """Returns the chat config in ``directory``. Raises OmniQuantError if it is not valid."""
    path = directory / CHAT_CONFIG_FILE
    try:
        return MlcConfig.model_validate(read_json_or_empty(path))
    except ValidationError:
        raise OmniQuantError(f"{path} is missing or damaged; run `mlc_llm gen_config`.") from None


def read_weight_metadata(directory: Path) -> dict[str, Any]:
    """Returns the metadata of the weight index in ``directory``, or ``{}`` if there is none."""
    return read_json_or_empty(directory / WEIGHT_INDEX_FILE).get("metadata", {})


def read_weight_records(
    directory: Path, hint: str = "run `mlc_llm convert_weight`"
) -> dict[str, dict[str, Any]]:
    """Returns each converted tensor's ``shape``, ``dtype`` and ``nbytes``, by parameter name.

    Raises:
        OmniQuantError: The weight index or a shard file in ``directory`` is missing or damaged.
            The message ends in ``hint``.
    """
    index_path = directory / WEIGHT_INDEX_FILE
    try:
        shards = read_json_or_empty(index_path)["records"]
        expected_sizes = {directory / shard["dataPath"]: shard["nbytes"] for shard in shards}
        records = {record["name"]: record for shard in shards for record in shard["records"]}
    except (KeyError, TypeError):
        raise OmniQuantError(f"{index_path} is missing or damaged; {hint}.") from None
    for path, size_bytes in expected_sizes.items():
        if not path.is_file() or path.stat().st_size != size_bytes:
            raise OmniQuantError(f"{path} is missing or truncated; {hint}.")
    return records


def read_library_metadata(library: Path) -> dict[str, Any]:
    """Returns what the library's ``_metadata`` function would, or ``{}`` for any other file.

    It searches the file's bytes, because loading a library needs its device and may compile CUDA.
    """
    try:
        with (
            library.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        ):
            start = data.find(_LIBRARY_METADATA_PREFIX)
            # The JSON text is ASCII and contains no zero byte.
            text = data[start : data.find(b"\0", start)].decode("latin-1")
        return json.JSONDecoder().raw_decode(text)[0]
    except (OSError, ValueError):
        return {}


def parse_stored_architecture(fields: Mapping[str, Any]) -> Architecture | None:
    """Returns the architecture in a ``model_config`` or in weight metadata, or None if invalid.

    Fields that were added after the file was written take their defaults.
    """
    try:
        return Architecture(**fields[ARCHITECTURE_KEY])
    except (KeyError, TypeError):
        return None


def read_architecture(directory: Path) -> Architecture | None:
    """Returns the architecture in the chat config, which only ``omniquant_*`` schemes store."""
    config = read_json_or_empty(directory / CHAT_CONFIG_FILE)
    return parse_stored_architecture(config.get("model_config", {}))
