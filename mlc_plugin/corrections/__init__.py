"""The changes that make MLC-LLM's model classes compute what transformers does."""

from mlc_plugin.corrections import classic, gemma4, hybrid, moe
from mlc_plugin.corrections.base import Correction
from omniquant.architecture import Architecture

CORRECTIONS: dict[str, type[Correction]] = {
    **classic.CORRECTIONS,
    **gemma4.CORRECTIONS,
    **hybrid.CORRECTIONS,
    **moe.CORRECTIONS,
}
"""By the ``model_type`` of transformers. A general family without an entry is used unchanged."""


def make_correction(architecture: Architecture) -> Correction:
    """Returns the correction for ``architecture``, which is of a general family."""
    return CORRECTIONS.get(architecture.model_type, Correction)(architecture)
