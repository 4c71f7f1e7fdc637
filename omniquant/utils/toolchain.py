"""Locates what TVM needs on this host: the CUDA runtime library, nvcc and a linker.

The ``cuda`` extra installs CUDA 13's runtime library and compiler into ``site-packages``, where TVM
does not search. With them, a host needs only NVIDIA's driver.
"""

import ctypes
import importlib
import importlib.util
import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from omniquant.errors import OmniQuantError

PACKAGED_CUDA = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")
"""The root directory of the toolkit that the ``cuda`` extra installs."""
CUDA_INSTALL_HINT = "run `pip install '.[cuda]'` in this project's directory"
LINKER_INSTALL_HINT = "TVM links its libraries with a C++ compiler; install g++ or clang"

_PACKAGED_CUDA_VERSION = 13000
_CUDA_RUNTIME_LIBRARY = "libcudart.so.13"
_COMPILE_MODE_VARIABLE = "TVM_CUDA_COMPILE_MODE"


def _try_load_library(library: str | Path) -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(str(library))
    except OSError:
        return None


def get_cuda_driver_version() -> int | None:
    """Returns the newest CUDA version that the driver supports, as ``1000 * major + 10 * minor``.

    The result is None if no driver is installed, and 0 if the driver reports no version.
    """
    driver = _try_load_library("libcuda.so.1")
    if driver is None:
        return None
    version = ctypes.c_int(0)
    if hasattr(driver, "cuDriverGetVersion"):
        driver.cuDriverGetVersion(ctypes.byref(version))  # Does not initialize CUDA.
    return version.value


def _driver_supports_packaged_cuda() -> bool:
    return (get_cuda_driver_version() or 0) >= _PACKAGED_CUDA_VERSION


def prepare_tvm_import() -> None:
    """Loads the CUDA runtime library, without which TVM silently finds no GPU.

    Call this before TVM is imported. It changes no environment variable.

    Raises:
        OmniQuantError: TVM is not installed.
    """
    if importlib.util.find_spec("tvm") is None:
        raise OmniQuantError(
            "Running a model needs TVM; run `pip install '.[tvm]'` in this project's directory."
        )
    if _driver_supports_packaged_cuda() and not _try_load_library(_CUDA_RUNTIME_LIBRARY):
        _try_load_library(PACKAGED_CUDA / "lib" / _CUDA_RUNTIME_LIBRARY)


def load_tvm_without_torch() -> None:
    """Imports TVM and prevents it from importing torch, which takes seconds.

    TVM then cannot use torch's tensors and streams, so call this only from an entry point.
    """
    prepare_tvm_import()
    if "torch" in sys.modules:
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tvm")
    finally:
        del sys.modules["torch"]


@contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Sets the environment ``variables`` within the context, and restores them afterwards."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def find_nvcc() -> str | None:
    """Returns the packaged nvcc if the driver can run its output, or else the one on ``PATH``."""
    packaged_nvcc = shutil.which("nvcc", path=PACKAGED_CUDA / "bin")
    if packaged_nvcc and _driver_supports_packaged_cuda():
        return packaged_nvcc
    return shutil.which("nvcc")


def select_cuda_compiler() -> str | None:
    """Returns the user's ``TVM_CUDA_COMPILE_MODE``, or else "nvcc" if there is one, or None.

    nvcc is preferred because TVM's default, NVRTC, needs the headers of a complete toolkit.
    """
    return os.environ.get(_COMPILE_MODE_VARIABLE) or ("nvcc" if find_nvcc() else None)


@contextmanager
def use_cuda_toolkit() -> Iterator[None]:
    """Makes TVM compile CUDA with ``find_nvcc`` and ``select_cuda_compiler`` within the context.

    TVM compiles CUDA source when it builds a module on a host that has a GPU, and when it loads a
    module that was built without one. It finds nvcc only through ``PATH``.
    """
    variables = {}
    if (nvcc := find_nvcc()) and nvcc != shutil.which("nvcc"):
        variables["PATH"] = os.pathsep.join([str(Path(nvcc).parent), *os.get_exec_path()])
    if compiler := select_cuda_compiler():
        variables[_COMPILE_MODE_VARIABLE] = compiler
    with override_environment(**variables):
        yield


def find_linker() -> str | None:
    """Returns the path of a C or C++ compiler with which TVM can link a library, or None."""
    compilers = ("g++", "gcc", "clang++", "clang", "c++", "cc")
    return next(filter(None, map(shutil.which, compilers)), None)
