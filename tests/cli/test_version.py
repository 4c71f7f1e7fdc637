import subprocess
import sys
from importlib import metadata

import omniquant


def test_version_attribute_matches_package_metadata():
    assert omniquant.__version__ == metadata.version("omniquant-mlc")


def test_version_attribute_has_fallback_without_metadata(monkeypatch):
    def raise_not_found(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", raise_not_found)
    assert omniquant.__version__ == "0+unknown"


def test_version_flag_prints_version_without_torch_or_tvm():
    # Importing a module whose entry in sys.modules is None raises ImportError.
    code = (
        "import sys; sys.modules.update(torch=None, tvm=None, transformers=None)\n"
        "from omniquant.cli import main; main()"
    )
    output = subprocess.check_output([sys.executable, "-c", code, "--version"], text=True)
    assert output == f"omniquant {metadata.version('omniquant-mlc')}\n"
