"""A whole Relax model on the emulated device."""

import json
import re

from tests.emulation.device import run_python
from tests.emulation.toolchain import EMULATOR_DIRECTORY


def test_attention_layer_matches_numpy(tmp_path):
    result = run_python(EMULATOR_DIRECTORY / "attention_model.py", tmp_path / "model.so")
    errors = json.loads(result.stdout)
    assert len(errors) == 5
    assert all(error < 5e-3 for error in errors), errors
    assert re.search(r"[1-9]\d* kernels, [1-9]\d* graphs", result.stderr)
