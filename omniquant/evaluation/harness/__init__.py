"""Integration with lm-evaluation-harness, which is an optional dependency."""

import importlib.util

from omniquant.errors import OmniQuantError

if importlib.util.find_spec("lm_eval") is None:
    raise OmniQuantError(
        "lm-evaluation-harness is not installed; "
        "run `pip install '.[tasks]'` in this project's directory."
    )
