"""Wraps a function of one of MLC-LLM's modules."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any


def wrap_function(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces ``module.name`` with a function that calls ``wrapper(original, **arguments)``.

    All arguments are passed by keyword, so that ``wrapper`` can forward those that a later
    MLC-LLM adds. Arguments that the caller omits are absent.
    """
    original = getattr(module, name)
    signature = inspect.signature(original)

    @functools.wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, **signature.bind(*args, **kwargs).arguments)

    setattr(module, name, call_wrapper)
