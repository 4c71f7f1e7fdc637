"""Placeholder calls: the one mechanism by which a kernel enters a Relax graph.

A model is exported before its target is known. A layer therefore emits
``call_pure_packed("omniquant.placeholder", attributes, *inputs)``, where ``attributes`` is a
``Placeholder`` serialized as JSON. ``relax/fusion.py`` replaces each such call by a kernel.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any, ClassVar

from pydantic import TypeAdapter
from tvm import relax
from tvm.relax.frontend import nn

from tvm_schedules.ops.linear import LinearOp
from tvm_schedules.versions import PrimFunc, Target

_PLACEHOLDER_SYMBOL = "omniquant.placeholder"
_CLASSES_BY_NAME: dict[str, type["Placeholder"]] = {}


@dataclass(frozen=True)
class Placeholder:
    """The compile-time attributes of a kernel call: numbers, strings and dataclasses of them."""

    def __init_subclass__(cls) -> None:
        _CLASSES_BY_NAME[cls.__name__] = cls

    def emit_call(self, inputs: Sequence[nn.Tensor], *outputs: tuple[Sequence[Any], str]) -> Any:
        """Adds the call to the function that is being exported.

        Args:
            inputs: The tensor arguments.
            outputs: The shape and dtype of each result.

        Returns:
            A tensor, or a tuple of tensors if there are several ``outputs``.
        """
        class_name = type(self).__name__
        types = [relax.TensorType(*output) for output in outputs]
        call = relax.call_pure_packed(
            _PLACEHOLDER_SYMBOL,
            json.dumps([class_name, asdict(self)]),
            *(tensor._expr for tensor in inputs),
            ty_args=types[0] if len(types) == 1 else relax.TupleType(types),
        )
        return nn.wrap_nested(call, class_name.lower())


@dataclass(frozen=True)
class MatmulPlaceholder(Placeholder):
    """A matmul, which is fused with its neighbors. Its inputs are those of the unfused ``op``."""

    op: LinearOp


@dataclass(frozen=True)
class StandalonePlaceholder(Placeholder):
    """An operator that becomes a kernel of its own, with the symbol ``name``."""

    name: ClassVar[str]

    def build_function(self, target: Target) -> PrimFunc:
        """Returns the kernel for ``target``. Its parameters are the inputs, then the outputs."""
        raise NotImplementedError


def parse_placeholder(value: Any) -> tuple[Placeholder, list[Any]] | None:
    """Returns the attributes and inputs of a placeholder call, or None for any other ``value``."""
    if not (
        isinstance(value, relax.Call)
        and getattr(value.op, "name", None) == "relax.call_pure_packed"
        and value.args[0].global_symbol == _PLACEHOLDER_SYMBOL
    ):
        return None
    _, attributes, *inputs = value.args
    return _parse_attributes(str(attributes.value)), inputs


@cache
def _parse_attributes(attributes: str) -> Placeholder:
    class_name, fields = json.loads(attributes)
    return TypeAdapter(_CLASSES_BY_NAME[class_name]).validate_python(fields)
