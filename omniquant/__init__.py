"""OmniQuant for MLC-LLM. Each ``omniquant`` command is also a function of the same name here."""

import importlib
from typing import TYPE_CHECKING, Any

from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme

if TYPE_CHECKING:
    from omniquant.benchmark.bench import bench
    from omniquant.benchmark.tune import tune
    from omniquant.calibration.quantize import quantize
    from omniquant.deployment.deploy import deploy
    from omniquant.deployment.doctor import doctor
    from omniquant.deployment.plan import plan
    from omniquant.evaluation.compare import compare
    from omniquant.evaluation.evaluate import eval
    from omniquant.evaluation.harness.tasks import tasks
    from omniquant.evaluation.report.report import report
    from omniquant.publishing.push import push
    from omniquant.repacking.repack import repack
    from omniquant.runtime.chat import chat
    from omniquant.runtime.compile import compile

    __version__: str

# The module that defines each command. Imports are lazy, because torch and TVM load slowly.
_COMMAND_MODULES = {
    "plan": "omniquant.deployment.plan",
    "quantize": "omniquant.calibration.quantize",
    "repack": "omniquant.repacking.repack",
    "eval": "omniquant.evaluation.evaluate",
    "tasks": "omniquant.evaluation.harness.tasks",
    "compare": "omniquant.evaluation.compare",
    "report": "omniquant.evaluation.report.report",
    "bench": "omniquant.benchmark.bench",
    "chat": "omniquant.runtime.chat",
    "compile": "omniquant.runtime.compile",
    "tune": "omniquant.benchmark.tune",
    "deploy": "omniquant.deployment.deploy",
    "push": "omniquant.publishing.push",
    "doctor": "omniquant.deployment.doctor",
}

__all__ = [
    "OmniQuantError",
    "Scheme",
    "__version__",
    "bench",
    "chat",
    "compare",
    "compile",
    "deploy",
    "doctor",
    "eval",
    "plan",
    "push",
    "quantize",
    "repack",
    "report",
    "tasks",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Resolves ``__version__`` and the command functions on access."""
    if name == "__version__":
        return _read_version()
    if name not in _COMMAND_MODULES:
        raise AttributeError(f"module 'omniquant' has no attribute {name!r}")
    return getattr(importlib.import_module(_COMMAND_MODULES[name]), name)


def _read_version() -> str:
    from importlib import metadata

    try:
        return metadata.version("omniquant-mlc")
    except metadata.PackageNotFoundError:  # A source tree that was never installed.
        return "0+unknown"
