"""The bundle's ``__main__``. It extracts the archive, from which shared libraries cannot load."""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path


def _join_search_path(*directories: str | None) -> str:
    return os.pathsep.join(filter(None, directories))


def main() -> int:
    """Runs ``scripts.gpu_check.run`` on the extracted files, and returns its exit status."""
    with tempfile.TemporaryDirectory() as directory:
        with zipfile.ZipFile(sys.argv[0]) as bundle:
            for member in bundle.infolist():
                # zipfile drops permissions, and Humming includes an executable.
                Path(bundle.extract(member, directory)).chmod(member.external_attr >> 16 & 0o777)
        environment = os.environ | {
            "PYTHONPATH": _join_search_path(directory, os.environ.get("PYTHONPATH")),
            "PYTHONSAFEPATH": "1",
            "LD_LIBRARY_PATH": _join_search_path(
                os.environ.get("LD_LIBRARY_PATH"), f"{directory}/lib"
            ),
            # Otherwise TVM may spend minutes compiling a torch extension that nothing here uses.
            "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
        }
        command = [sys.executable, "-m", "scripts.gpu_check.run", directory, *sys.argv[1:]]
        return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
