"""The import hook, on a stub package with MLC-LLM's module names."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PTH_FILE = "omniquant_mlc.pth"


@pytest.fixture
def run_python(tmp_path):
    """A function that runs code after Python has read our .pth file twice, and no other."""
    (tmp_path / PTH_FILE).write_bytes((ROOT / PTH_FILE).read_bytes())
    package = tmp_path / "mlc_llm"
    package.mkdir()
    (package / "__init__.py").write_text("from .quantization import QUANTIZATION")
    (package / "quantization.py").write_text("QUANTIZATION = ['builtin']\nprint(__name__)")
    (tmp_path / "extension.py").write_text(
        "def extend(m): m.QUANTIZATION = [*m.QUANTIZATION, 'omniquant']"
    )

    def run(code, path=(str(ROOT),)):
        preamble = (
            f"import site, sys; sys.path += {path}; before = set(sys.modules)\n"
            f"site.addsitedir({str(tmp_path)!r}); site.addsitedir({str(tmp_path)!r})\n"
        )
        command = [sys.executable, "-I", "-S", "-c", preamble + code]
        return subprocess.run(command, capture_output=True, text=True, check=True)

    return run


def test_startup_imports_only_hook(run_python):
    loaded = run_python("print(*(set(sys.modules) - before))").stdout.split()
    assert {name for name in loaded if "encodings" not in name} == {"mlc_plugin", "mlc_plugin.hook"}


def test_hook_extends_module_once_before_other_imports(run_python):
    result = run_python(
        "import mlc_plugin.hook as hook; hook.EXTENSIONS['mlc_llm.quantization'] = 'extension'\n"
        "import mlc_llm as m; print(m.QUANTIZATION, type(m.quantization.__loader__).__name__)"
    )
    assert result.stdout.splitlines()[-1] == "['builtin', 'omniquant'] SourceFileLoader"
    assert not result.stderr


def test_hook_prints_one_warning_if_extension_fails(run_python):
    # Without site-packages, that extension cannot import its dependencies.
    result = run_python(
        "import mlc_plugin.hook as hook\n"
        "hook.EXTENSIONS['mlc_llm.quantization'] = 'mlc_plugin.patches.compile'\n"
        "import mlc_llm; print(mlc_llm.QUANTIZATION)"
    )
    assert result.stdout.splitlines()[-1] == "['builtin']"
    (warning,) = result.stderr.splitlines()
    assert "No module named 'tvm'" in warning
    assert "omniquant doctor" in warning


def test_startup_is_silent_if_package_is_missing(run_python):
    result = run_python("import mlc_llm; print('mlc_plugin' in sys.modules)", path=())
    assert (result.stdout.split()[-1], result.stderr) == ("False", "")


def test_extended_module_runs_as_script(run_python):
    code = "import runpy; runpy.run_module('mlc_llm.quantization', run_name='__main__')"
    preamble = "import mlc_llm; del sys.modules['mlc_llm.quantization']\n"
    assert run_python(preamble + code).stdout.split()[-1] == "__main__"


def test_wheel_installs_pth_file_at_top_level():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wheel = project["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert wheel["force-include"][PTH_FILE] == PTH_FILE
