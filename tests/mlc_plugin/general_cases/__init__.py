"""The cases of ``test_general_route.py``. Each module maps tiny models' names to a ``Case``."""

import importlib
import pkgutil
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    scheme: str = "w4g32"
    is_gpu_only: bool = False
    """Whether the logits come from the A100 build on the emulated GPU, instead of a CPU build."""
    config_overrides: dict = field(default_factory=dict)


def load_cases():
    names = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    modules = map(importlib.import_module, names)
    return {name: case for module in modules for name, case in module.CASES.items()}
