"""With this directory on PYTHONPATH, every Python process starts with the emulated device."""

import atexit
import sys

try:
    from tests.emulation.device import install_device

    device = install_device()
except Exception as error:
    # Python would only print a warning, and the program would silently fall back to the CPU.
    sys.exit(f"Cannot start the emulated device: {error}")


@atexit.register
def report_launches() -> None:
    if device.launches:
        counts = f"{len(device.launches)} kernels, {device.graph_launch_count} graphs"
        print(f"Launched on the emulated device: {counts}", file=sys.stderr)
