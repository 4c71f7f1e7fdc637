"""Text for calibration and evaluation, as sequences of token ids."""

from omniquant.text.sequences import calibration_windows
from omniquant.text.sources import (
    SELF_SOURCE,
    DataSources,
    get_public_source_name,
    normalize_sources,
)

__all__ = [
    "SELF_SOURCE",
    "DataSources",
    "calibration_windows",
    "get_public_source_name",
    "normalize_sources",
]
