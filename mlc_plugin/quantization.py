"""Registers the ``omniquant_*`` schemes in MLC-LLM's ``QUANTIZATION`` dictionary."""

import itertools
from dataclasses import dataclass, field
from types import ModuleType

from omniquant.scheme import MixedScheme, Scheme

QUANTIZATION_KIND = "omniquant"


@dataclass(frozen=True)
class OmniQuantize:
    """The fields that MLC-LLM reads from every quantization."""

    name: str
    model_dtype: str
    scheme: Scheme = field(repr=False)
    """A registered mixed scheme has no formats. The compile step takes them from the config."""
    kind: str = QUANTIZATION_KIND


def extend(module: ModuleType) -> None:
    """Adds each deployable scheme to ``mlc_llm.quantization``."""
    mixed_schemes = itertools.starmap(
        MixedScheme, itertools.product([None], ("float16", "bfloat16"), (False, True))
    )
    for scheme in (*Scheme.list_deployable(), *mixed_schemes):
        module.QUANTIZATION[scheme.mlc_name] = OmniQuantize(scheme.mlc_name, scheme.dtype, scheme)
