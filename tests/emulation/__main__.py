"""Runs Python with an emulated CUDA device 0, which child processes inherit.

python -m tests.emulation SCRIPT [ARGUMENT ...]
python -m tests.emulation -m MODULE [ARGUMENT ...]

EMULATION_GPU=sm_90 selects an H100, and sm_90:4 one with 4 SMs. The default is sm_86.
"""

import os
import sys

from tests.emulation.toolchain import EMULATOR_DIRECTORY, REPOSITORY_ROOT

if len(sys.argv) < 2:
    sys.exit(__doc__)
paths = [str(EMULATOR_DIRECTORY / "startup"), str(REPOSITORY_ROOT), os.environ.get("PYTHONPATH")]
environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
