"""An emulated CUDA device, which runs whole compiled models.

TVM's CUDA runtime is used unmodified; only libcudart and libcuda are replaced. A library that is
exported with this device installed contains CUDA source instead of machine code, and runs only on
this device.

The environment variable EMULATION_GPU selects the GPU, in the syntax of ``program.DEFAULT_GPU``.
"""

import ctypes
import functools
import os
import subprocess
import sys
import traceback
from dataclasses import dataclass, field
from pathlib import Path

from tests.emulation import toolchain
from tests.emulation.errors import EmulationError
from tests.emulation.program import DEFAULT_GPU, Launch

# The soname that TVM's wheel links to, which is also the version of the symbols that it imports.
_RUNTIME_SONAME = "libcudart.so.13"
_DRIVER_SOURCE = b'extern "C" int cuDriverGetVersion(int* out) { *out = 13000; return 0; }\n'
# TVM treats an image that starts with a slash as PTX, and passes it to the driver as text.
IMAGE_PREFIX = "/* CUDA source for emulation */"

_KernelLoader = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
# By cudaMemcpyKind.
_COPY_KINDS = {"1": "host_to_device", "2": "device_to_host", "3": "device_to_device"}


@dataclass(frozen=True)
class Copy:
    """One copy. ``kind`` is "host_to_device", "device_to_host" or "device_to_device"."""

    kind: str
    byte_count: int


@dataclass
class Activity:
    """What the device ran. A capture runs nothing, and so adds nothing.

    Attributes:
        graph_launches: For each launch of a CUDA graph, its kernel launches.
        direct_launches: The kernel launches outside graphs.
        copies: The copies outside graphs.
        graph_copies: The copies inside graphs.
    """

    graph_launches: list[list[Launch]] = field(default_factory=list)
    direct_launches: list[Launch] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)
    graph_copies: list[Copy] = field(default_factory=list)


class EmulatedDevice:
    """Reports what ran on the emulated device. Each report first completes the queued kernels."""

    def __init__(self, driver: ctypes.CDLL) -> None:
        self._driver = driver
        self._launches: list[Launch] = []
        self._replayed_kernels: list[str] = []
        self._graph_launch_count = 0
        self._activity = Activity()
        self._kernel_loader = _KernelLoader(_load_kernels)
        driver.emulation_set_kernel_loader(self._kernel_loader)
        driver.emulation_take_log.restype = ctypes.c_char_p

    def set_order(self, order: str) -> None:
        """Sets the thread order of later launches to one of ``THREAD_ORDERS``."""
        self._driver.emulation_set_order(order.encode())

    def take_activity(self) -> Activity:
        """Returns what ran since the previous call, or since the installation."""
        self._read_log()
        activity, self._activity = self._activity, Activity()
        return activity

    @property
    def launches(self) -> list[Launch]:
        """All kernel launches in order, including replayed ones. The caller may clear the list."""
        self._read_log()
        return self._launches

    @property
    def replayed_kernels(self) -> list[str]:
        """The names of the kernels that graphs replayed. The caller may clear the list."""
        self._read_log()
        return self._replayed_kernels

    @property
    def graph_launch_count(self) -> int:
        """The number of CUDA graph launches since the installation."""
        self._read_log()
        return self._graph_launch_count

    def _read_log(self) -> None:
        activity = self._activity
        launches, copies = activity.direct_launches, activity.copies
        for line in self._driver.emulation_take_log().decode().splitlines():
            match line.split():
                case ["begin_graph"]:
                    launches, copies = [], activity.graph_copies
                case ["end_graph"]:
                    activity.graph_launches.append(launches)
                    self._replayed_kernels += [launch.kernel for launch in launches]
                    self._graph_launch_count += 1
                    launches, copies = activity.direct_launches, activity.copies
                case ["copy", kind, byte_count]:
                    copies.append(Copy(_COPY_KINDS[kind], int(byte_count)))
                case _:
                    launches.append(Launch.parse(line))
                    self._launches.append(launches[-1])


@functools.cache
def install_device() -> EmulatedDevice:
    """Installs the emulated device and returns it. Later calls return the same device.

    Raises:
        EmulationError: TVM was imported before the first call, or does not find the device.
    """
    if "tvm" in sys.modules:
        raise EmulationError("the emulated device must be installed before TVM is imported")
    device = EmulatedDevice(load_driver())

    from tvm_schedules.versions import register_cuda_compiler, tvm_core

    # In a runtime-only TVM, the program loads the CUDA runtime itself, as it does on a real GPU.
    if not tvm_core.cuda(0).exist and not tvm_core.base._RUNTIME_ONLY:
        raise EmulationError("TVM's CUDA runtime did not load on the emulated driver")
    register_cuda_compiler(lambda source: (IMAGE_PREFIX + source).encode(), "ptx")
    return device


def run_python(*arguments: str | Path, gpu: str = DEFAULT_GPU) -> subprocess.CompletedProcess[str]:
    """Runs Python with ``arguments`` and the emulated device ``gpu``, and captures its output.

    Raises:
        EmulationError: The exit status is not zero.
    """
    result = subprocess.run(
        [sys.executable, "-m", "tests.emulation", *arguments],
        cwd=toolchain.REPOSITORY_ROOT,
        env=os.environ | {"EMULATION_GPU": gpu},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise EmulationError(result.stderr[-4000:])
    return result


def load_driver() -> ctypes.CDLL:
    """Loads the replacement libraries. The dynamic linker then resolves their sonames to them."""
    version_script = toolchain.store_input(
        f"{_RUNTIME_SONAME} {{ global: *; }};".encode(), "symbols.map"
    )
    runtime = toolchain.compile_cached(
        _RUNTIME_SONAME,
        [
            "-shared",
            f"-Wl,-soname,{_RUNTIME_SONAME},--version-script,{version_script}",
            toolchain.EMULATOR_DIRECTORY / "host" / "driver.cc",
            toolchain.build_emulator_library(),
        ],
    )
    # TVM finds the driver API in the runtime library. Only the version is looked up in libcuda.
    driver = toolchain.store_input(_DRIVER_SOURCE, "libcuda.cc")
    ctypes.CDLL(
        toolchain.compile_cached("libcuda.so", ["-shared", "-Wl,-soname,libcuda.so.1", driver])
    )
    return ctypes.CDLL(runtime)


def _load_kernels(image: bytes) -> int | None:
    """Compiles ``image`` and returns the address of its kernel table, or None on an error.

    An exception cannot propagate through the driver, so it is printed instead.
    """
    try:
        if not image.startswith(IMAGE_PREFIX.encode()):
            raise EmulationError("the module contains machine code; only source can be emulated")
        kernels = toolchain.compile_kernels(image.decode(), ["-fno-gnu-unique"])
        arguments = ["-shared", kernels, toolchain.build_emulator_library()]
        library = ctypes.CDLL(toolchain.compile_cached("kernels.so", arguments))
        return ctypes.addressof(ctypes.c_char.in_dll(library, "emulated_kernels"))
    except Exception:
        traceback.print_exc()
        return None
