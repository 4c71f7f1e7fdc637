"""Rewrites a CUDA file as C++ for native builds.

python -m tests.emulation.rewrite_file kernels.cu kernels.cc
"""

import sys
from pathlib import Path

from tests.emulation.rewrite import rewrite_source

input_path, output_path = map(Path, sys.argv[1:])
output_path.write_text(rewrite_source(input_path.read_text()))
