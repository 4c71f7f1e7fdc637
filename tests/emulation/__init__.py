"""Runs the CUDA source that TVM generates on a CPU.

``EmulatedProgram`` runs single functions under AddressSanitizer. The module ``device`` provides an
emulated CUDA device, which runs whole models.

Importing this package must not import TVM, because the emulated device is installed before it.
"""

from tests.emulation.errors import EmulationError
from tests.emulation.program import THREAD_ORDERS, EmulatedProgram, Launch

__all__ = ["THREAD_ORDERS", "EmulatedProgram", "EmulationError", "Launch"]
