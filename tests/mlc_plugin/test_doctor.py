"""``omniquant doctor``."""

import importlib.util
import os
import subprocess
import sys

import pytest

from omniquant.errors import OmniQuantError
from tests.mlc_plugin.commands import needs_mlc


def run_doctor(**environment):
    """Returns the exit status, and the output lines with whitespace collapsed."""
    command = [sys.executable, "-m", "omniquant", "doctor"]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    return result.returncode, [" ".join(line.split()) for line in result.stdout.splitlines()]


def test_doctor_passes_in_test_environment():
    exit_status, lines = run_doctor()
    assert exit_status == 0, lines
    assert any(line.startswith("ok Kernel on cpu:0") for line in lines)
    if importlib.util.find_spec("mlc_llm"):
        assert lines[-2].startswith(("ok Tested versions MLC-LLM", "untried Tested versions"))
        assert lines[-1].startswith("ok Pairing")
    else:
        assert lines[-1].startswith("absent MLC-LLM")


@pytest.mark.parametrize(
    ("statement", "expected"),
    [("os._exit(139)", "exit status 139"), ("os.kill(os.getpid(), 11)", "it crashed: Segm")],
)
def test_doctor_reports_tvm_crash(statement, expected, tmp_path):
    (tmp_path / "tvm.py").write_text(f"import os; {statement}")
    python_path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    exit_status, lines = run_doctor(PYTHONPATH=python_path)
    assert exit_status == 1
    assert any(line.startswith(f"failed TVM {expected}") and "pip" in line for line in lines)


@needs_mlc
def test_check_versions_tested_looks_up_source_digests(monkeypatch):
    from mlc_plugin import diagnostics

    digests = diagnostics.compute_source_digests()
    monkeypatch.setattr(diagnostics, "TESTED_VERSIONS", {digests: "this pair"})
    assert diagnostics.check_versions_tested() == "this pair"
    monkeypatch.setattr(diagnostics, "TESTED_VERSIONS", {(digests[0], "other"): "another pair"})
    with pytest.raises(OmniQuantError, match=r"not been tested together.*another pair"):
        diagnostics.check_versions_tested()
