"""Runs `omniquant tune` for one matrix on the emulated device, with a simulated clock.

Each kernel launch advances the clock by a fixed time, so the test knows which candidate should win:

0. The default configuration.
1. The fastest, but incorrect, because it launches nothing.
2. Faster than the default for one token, and slower for a batch and for prefill.
"""

import time

from omniquant.benchmark import tune
from omniquant.cli import main
from tests.emulation.device import install_device
from tvm_schedules.testing.cases import OPS

ONE_TOKEN_KERNEL = "main_kernel"
# By candidate index: the seconds of a launch of the one-token kernel, and of any other kernel.
LAUNCH_SECONDS = {0: (1.0, 1.0), 2: (0.5, 1.5)}

device, original_compile, compiled_kernels = install_device(), tune.compile_kernel, []


def compile_with_fault(kernel):
    compiled_kernels.append(kernel)
    device.launches.clear()
    if len(compiled_kernels) == 2:
        return {"main": lambda *arrays: None}
    return original_compile(kernel)


def read_simulated_clock():
    """Returns the total time of the current candidate's launches."""
    return sum(
        LAUNCH_SECONDS[len(compiled_kernels) - 1][launch.kernel != ONE_TOKEN_KERNEL]
        for launch in device.launches
    )


time.perf_counter = read_simulated_clock
tune.compile_kernel = compile_with_fault
tune.list_decoder_ops = lambda architecture, scheme: [OPS[8]]
main()
