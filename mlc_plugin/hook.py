"""Extends MLC-LLM's modules as they are imported, because it has no plugin discovery.

``omniquant_mlc.pth`` imports this module whenever Python starts, including in the subprocesses in
which MLC-LLM compiles. It must therefore import nothing that Python has not loaded already.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Maps a module of MLC-LLM to the plugin module whose `extend(module)` function patches it. That
# function runs before other code can import names from the module.
EXTENSIONS = {
    "mlc_llm.quantization": "mlc_plugin.quantization",
    "mlc_llm.interface.convert_weight": "mlc_plugin.patches.convert_weight",
    "mlc_llm.interface.gen_config": "mlc_plugin.patches.gen_config",
    "mlc_llm.interface.compile": "mlc_plugin.patches.compile",
    "mlc_llm.interface.jit": "mlc_plugin.patches.jit",
    "mlc_llm.interface.chat": "mlc_plugin.patches.chat",
    "mlc_llm.serve.engine_base": "mlc_plugin.patches.engine",
    "mlc_llm.cli.convert_weight": "mlc_plugin.patches.cli",
    "mlc_llm.cli.gen_config": "mlc_plugin.patches.cli",
    "mlc_llm.cli.compile": "mlc_plugin.patches.cli",
    "mlc_llm.cli.chat": "mlc_plugin.patches.cli",
    "mlc_llm.cli.serve": "mlc_plugin.patches.cli",
    "mlc_llm.cli.package": "mlc_plugin.patches.cli",
}

failures: dict[str, str] = {}
"""Maps the name of each module that could not be extended to the error."""


class _ExtendingLoader:
    """A proxy for a module's loader, which extends the module after executing it."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        try:
            __import__(EXTENSIONS[module.__name__], fromlist=["extend"]).extend(module)
        except Exception as error:  # MLC-LLM's built-in schemes must still work.
            _report_failure(module.__name__, error)


class _ExtendingFinder:
    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in EXTENSIONS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec: Any = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec:
                spec.loader = spec.loader and _ExtendingLoader(spec.loader)
                return spec
        return None


def _report_failure(name: str, error: Exception) -> None:
    reason = f"{type(error).__name__}: {error}".splitlines()[0]
    if not failures:
        print(
            f"warning: the omniquant_* schemes are unavailable ({reason}); run `omniquant doctor`.",
            file=sys.stderr,
        )
    failures[name] = reason


def install() -> None:
    """Installs the hook. Idempotent: Python reads a virtual environment's .pth files twice."""
    if _ExtendingFinder not in sys.meta_path:
        sys.meta_path.insert(0, _ExtendingFinder)
