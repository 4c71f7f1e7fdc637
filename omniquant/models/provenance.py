"""Describes a source model in a checkpoint's manifest."""

from pathlib import Path
from typing import Any

from omniquant.models.hub import ModelSource
from omniquant.models.license import read_license_metadata


def describe_model_source(source: ModelSource, model_directory: Path) -> dict[str, Any]:
    """Returns the fields of ``Provenance`` that name ``source``, given its resolved directory."""
    base_model = None
    if base := source.base:
        base_model = "@".join(filter(None, (base.public_name, base.commit)))
    return {
        "model": source.public_name,
        "model_revision": source.commit,
        "base_model": base_model,
        "license": read_license_metadata(model_directory),
    }
