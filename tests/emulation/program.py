"""Runs functions that are built for CUDA, with their host code, in a subprocess.

TVM and tvm_ffi are imported inside functions: the emulated device must be installed before TVM,
and the command-line tools of this package should not wait for either import.
"""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tests.emulation import toolchain
from tests.emulation.errors import EmulationError

if TYPE_CHECKING:
    import tvm_ffi

    from tvm_schedules.versions import IRModule, PrimFunc, Target

THREAD_ORDERS = ("forward", "reverse")
"""The orders in which the emulator can schedule blocks, warps and lanes."""

DEFAULT_GPU = "sm_86"
"""A GPU is written "sm_VERSION[:SM_COUNT[:SHARED_KIB_PER_SM]]"; src/gpu.cc has the defaults."""

_TARGET = {"kind": "cuda", "arch": "sm_80"}
# Wide redzones detect an index that is off by a row, not only by an element.
_SANITIZER_OPTIONS = "detect_leaks=0:detect_stack_use_after_return=0:redzone=2048:print_legend=0"


@dataclass(frozen=True)
class Launch:
    """One kernel launch.

    ``shared_bytes`` is a block's static plus dynamic shared memory. ``is_dependent`` is true for a
    programmatic dependent launch.
    """

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    is_dependent: bool = False

    @classmethod
    def parse(cls, line: str) -> Launch:
        """Parses a line of the log in include/emulation/launch_queue.h."""
        _, kernel, *fields = line.split()
        values = tuple(map(int, fields))
        return cls(kernel, values[:3], values[3:6], values[6], bool(values[7]))


class EmulatedProgram:
    """An executable that ``tirx.build`` compiles with the built-in runtime's options.

    Args:
        functions: One function, a module, or functions by name. Functions that are compiled
            together share one run of the compiler and the linker.
        sanitize: Whether to check memory accesses with AddressSanitizer.
        edit_source: Transforms the generated CUDA, for tests that inject a fault.
        gpu: The GPU that limits shared memory, in the syntax of ``DEFAULT_GPU``.
    """

    def __init__(
        self,
        functions: PrimFunc | IRModule | Mapping[str, PrimFunc],
        sanitize: bool = True,
        edit_source: Callable[[str], str] | None = None,
        gpu: str = DEFAULT_GPU,
    ) -> None:
        self._gpu = gpu
        module, self._launch_tags = _build_module(functions)
        self.source = module.imports[0].inspect_source("cuda")
        if edit_source:
            self.source = edit_source(self.source)
        flags = toolchain.SANITIZER_FLAGS if sanitize else []
        inputs = [
            _compile_main_object(),
            _store_host_object(module),
            toolchain.compile_kernels(self.source, flags),
            toolchain.build_emulator_library(),
        ]
        arguments = [*flags, "-rdynamic", *inputs, "-ldl"]
        self._executable = toolchain.compile_cached("program", arguments)

    def run(
        self,
        *arguments: np.ndarray | int | float,
        order: str = "forward",
        function: str = "main",
        late_arrays: Sequence[np.ndarray] = (),
    ) -> list[Launch]:
        """Calls ``function`` with the thread order ``order``, and returns its kernel launches.

        Arrays are updated in place, and an array that is passed twice is one buffer. If the program
        has only one function, "main" is an alias of it.

        ``late_arrays`` are the arguments that an earlier kernel writes. A dependent launch reads
        poison from them until it has executed ``griddepcontrol.wait``.

        Raises:
            EmulationError: The host code rejected an argument, or a kernel faulted.
        """
        arrays = {f"{id(value)}.bin": value for value in arguments if isinstance(value, np.ndarray)}
        kernels = [f"{name}={','.join(tags)}" for name, tags in self._launch_tags.items()]
        command = [self._executable, order, function, *kernels, "--"]
        late_ids = set(map(id, late_arrays))
        command += [
            "late_" * (id(value) in late_ids) + _format_argument(value) for value in arguments
        ]
        environment = os.environ | {"ASAN_OPTIONS": _SANITIZER_OPTIONS, "EMULATION_GPU": self._gpu}
        with tempfile.TemporaryDirectory() as directory:
            for name, array in arrays.items():
                Path(directory, name).write_bytes(array.tobytes())
            result = subprocess.run(
                command, cwd=directory, env=environment, capture_output=True, text=True
            )
            if result.returncode:
                raise EmulationError(result.stderr or f"exit status {result.returncode}")
            for name, array in arrays.items():
                content = Path(directory, name).read_bytes()
                # Only modified arrays are written, because inputs may be read-only.
                if content != array.tobytes():
                    array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)
        return [Launch.parse(line) for line in result.stdout.splitlines()]


def make_module(functions: Mapping[str, PrimFunc]) -> IRModule:
    """Returns a module that exports each of ``functions`` under its key."""
    from tvm_schedules.versions import IRModule

    return IRModule({name: f.with_attr("global_symbol", name) for name, f in functions.items()})


def _build_module(
    functions: PrimFunc | IRModule | Mapping[str, PrimFunc],
) -> tuple[tvm_ffi.Module, dict[str, list[str]]]:
    """Returns the built module and each kernel's launch parameter tags, which it keeps private."""
    import tvm_ffi

    from omniquant.runtime.build import LOWERING_OPTIONS
    from tvm_schedules.versions import PrimFunc, get_launch_parameter_names, tirx, tvm_core

    if isinstance(functions, Mapping):
        functions = make_module(functions)
    elif isinstance(functions, PrimFunc) and "global_symbol" not in functions.attrs:
        # TVM generates no host entry point for a private function.
        functions = functions.with_attr("global_symbol", "main")
    generate_cuda = tvm_ffi.get_global_func("target.build.cuda")
    launch_tags = {}

    def record_launch_tags(kernels: IRModule, target: Target) -> tvm_ffi.Module:
        for name, kernel in kernels.functions.items():
            launch_tags[name.name_hint] = get_launch_parameter_names(kernel)
        return generate_cuda(kernels, target)

    tvm_ffi.register_global_func("target.build.cuda", record_launch_tags, override=True)
    try:
        with tvm_core.transform.PassContext(config=LOWERING_OPTIONS):
            return tirx.build(functions, _TARGET), launch_tags
    finally:
        tvm_ffi.register_global_func("target.build.cuda", generate_cuda, override=True)


def _store_host_object(module: tvm_ffi.Module) -> Path:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "host.o")
        module.write_to_file(str(path))
        return toolchain.store_input(path.read_bytes(), path.name)


def _compile_main_object() -> Path:
    from tvm_ffi import libinfo

    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    source = toolchain.EMULATOR_DIRECTORY / "host" / "run_function.cc"
    return toolchain.compile_cached("run_function.o", ["-c", *includes, source])


def _format_argument(argument: np.ndarray | int | float) -> str:
    """Returns ``argument`` in the command-line syntax of host/run_function.cc."""
    import tvm_ffi

    if isinstance(argument, np.ndarray):
        dtype = tvm_ffi.dtype(argument.dtype.name)
        fields = [int(dtype.type_code), dtype.bits, argument.ndim, *argument.shape]
        return f"tensor {' '.join(map(str, fields))} {id(argument)}.bin"
    return f"{'int' if isinstance(argument, int | np.integer) else 'float'} {argument}"
