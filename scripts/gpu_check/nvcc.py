"""Compiles generated CUDA source to cubins, with or without a GPU."""

import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

from omniquant.errors import OmniQuantError
from omniquant.utils.atomic import write_file_atomically
from omniquant.utils.toolchain import PACKAGED_CUDA

# The flags with which TVM compiles the same source on a user's host.
_NVCC_FLAGS = ("-O3", "--use_fast_math", "--ptxas-options=--register-usage-level=10")


def find_cuda_tool(name: str) -> str:
    """Returns the path of a CUDA tool: the cuda extra's pinned version, or else the host's."""
    if path := shutil.which(name, path=PACKAGED_CUDA / "bin") or shutil.which(name):
        return path
    raise OmniQuantError(f"{name} is missing; install this project's cuda and dev extras.")


def describe_compiler() -> str:
    """Returns the version and the flags of nvcc, for cache keys."""
    version = subprocess.check_output([find_cuda_tool("nvcc"), "--version"], text=True)
    return " ".join([version, *_NVCC_FLAGS])


def get_cubin_path(source: str, architecture: str, cache_directory: Path) -> Path:
    """Returns the path that ``compile_cubin`` writes for the same arguments."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:24]
    return cache_directory / f"{digest}.{architecture}.cubin"


def compile_cubin(source: str, architecture: str, cache_directory: Path) -> Path:
    """Returns the cubin of ``source`` for ``architecture``, such as "sm_80".

    nvcc runs only if the cubin is not yet in ``cache_directory``. If another thread or process is
    compiling it, this waits for its result.
    """
    cubin = get_cubin_path(source, architecture, cache_directory)
    cache_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(cubin.with_suffix(".lock")):
        if not cubin.is_file():
            _run_nvcc(source, architecture, cubin)
    return cubin


def _run_nvcc(source: str, architecture: str, cubin: Path) -> None:
    with (
        tempfile.NamedTemporaryFile("w", suffix=".cu") as source_file,
        write_file_atomically(cubin) as output_path,
    ):
        print(source, file=source_file, flush=True)
        command = [find_cuda_tool("nvcc"), "-cubin", f"-arch={architecture}", *_NVCC_FLAGS]
        # TVM's built-in kernels cause so many warnings that they would hide an error.
        command += [source_file.name, "--disable-warnings", "-o", str(output_path)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"nvcc rejects the generated source:\n{result.stderr[:4000]}")
