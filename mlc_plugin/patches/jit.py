"""Patches the options and the cache key of MLC-LLM's just-in-time compilation.

The key is a hash of the model config and the scheme's name. For our schemes the config must also
contain the whole architecture, the formats of a mixed scheme and a digest of our sources, or
another model or an upgrade would reuse a stale library.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from mlc_plugin.compile_options import restrict_optimization_flags
from mlc_plugin.patches.wrap import wrap_function
from omniquant.compiler.cache import compute_source_digest
from omniquant.compiler.mlc_artifacts import (
    LAYER_FORMATS_KEY,
    parse_stored_architecture,
    read_architecture,
)

_DEFAULT_OPT = "O2"


@dataclasses.dataclass(frozen=True)
class _CacheKeyConfig:
    """Replaces a config class in the one expression ``config.from_dict(fields).asdict()``."""

    upstream_class: Any

    def from_dict(self, fields: Mapping[str, Any]) -> Any:
        if (architecture := parse_stored_architecture(fields)) is None:
            return self.upstream_class.from_dict(fields)
        # Imported here, so that built-in schemes start without the kernel builders.
        from mlc_plugin.model import make_model_entry

        config = make_model_entry(architecture).config.from_dict(fields).asdict()
        cache_key = config | {
            LAYER_FORMATS_KEY: fields.get(LAYER_FORMATS_KEY),
            "omniquant_sources": compute_source_digest(Path(__file__).parents[1]),
        }
        return SimpleNamespace(asdict=lambda: cache_key)


class _CacheKeyModels:
    """A view of ``MODELS`` rather than a copy, so that it includes models registered later."""

    def __init__(self, models: Mapping[str, Any]) -> None:
        self._models = models

    def __getitem__(self, model_type: str) -> Any:
        upstream_entry = self._models[model_type]
        return dataclasses.replace(upstream_entry, config=_CacheKeyConfig(upstream_entry.config))


def extend(module: ModuleType) -> None:
    """Wraps ``mlc_llm.interface.jit.jit``, and replaces the ``MODELS`` that it reads."""
    vars(module)["MODELS"] = _CacheKeyModels(module.MODELS)
    wrap_function(module, "jit", _compile_just_in_time)


def _compile_just_in_time(original: Callable[..., Any], **arguments: Any) -> Any:
    """Restricts the flags here, because the subprocess gets each of them as an explicit value."""
    from mlc_llm.interface.compiler_flags import OptimizationFlags
    from mlc_llm.support.auto_device import device2str

    if architecture := read_architecture(Path(arguments["model_path"])):
        device, opt_argument = arguments["device"], arguments["overrides"].get("opt")
        device_name = device if isinstance(device, str) else device2str(device)
        flags = restrict_optimization_flags(
            OptimizationFlags.from_str(_DEFAULT_OPT if opt_argument is None else opt_argument),
            opt_argument,
            architecture,
            is_cuda=device_name.startswith(("cuda", "nvidia/")),
        )
        arguments["overrides"] = arguments["overrides"] | {"opt": repr(flags)}
    return original(**arguments)
