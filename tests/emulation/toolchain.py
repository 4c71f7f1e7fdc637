"""Compiles C++ against the emulator, with a content-addressed cache in build/emulation."""

import functools
import hashlib
import subprocess
from collections.abc import Sequence
from pathlib import Path

from omniquant.utils.atomic import write_file_atomically
from tests.emulation.errors import EmulationError
from tests.emulation.rewrite import rewrite_source

EMULATOR_DIRECTORY = Path(__file__).resolve().parent
REPOSITORY_ROOT = EMULATOR_DIRECTORY.parents[1]
CACHE_DIRECTORY = REPOSITORY_ROOT / "build" / "emulation"

# Sanitized programs run briefly, so -Og saves more in the compiler than it costs at run time.
SANITIZER_FLAGS = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all", "-g1", "-Og"]
_COMPILER = "g++"
_COMMON_FLAGS = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", f"-I{EMULATOR_DIRECTORY}/include"]
# With pattern initialization, reading an uninitialized register corrupts the result.
_KERNEL_FLAGS = ["-O1", "-ftrivial-auto-var-init=pattern", "-ffp-contract=off", "-w"]


def store_input(content: bytes, name: str) -> Path:
    """Writes a compiler input to a path that is derived from ``content``, and returns the path."""
    path = _get_cache_path(content, name)
    if not path.exists():
        with write_file_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    return path


def compile_cached(name: str, arguments: Sequence[str | Path]) -> Path:
    """Runs the compiler with ``arguments`` unless the output is cached, and returns its path.

    The cache key covers only input files that belong to the emulator or come from this module.
    """
    command = [_COMPILER, *_COMMON_FLAGS, *map(str, arguments)]
    path = _get_cache_path(repr(command).encode() + _hash_emulator(), name)
    if not path.exists():
        with write_file_atomically(path) as temporary_path:
            command += ["-o", str(temporary_path)]
            result = subprocess.run(command, capture_output=True, text=True)
            if result.returncode:
                raise EmulationError(f"cannot compile {name}:\n{result.stderr[:4000]}")
    return path


def build_emulator_library() -> Path:
    """Returns the shared library with the scheduler and the warp instructions.

    For speed, it is never instrumented by the sanitizers.
    """
    sources = sorted((EMULATOR_DIRECTORY / "src").glob("*.cc"))
    flags = ["-O2", "-fno-math-errno", "-fno-semantic-interposition", "-ffp-contract=off"]
    return compile_cached("libemulation.so", ["-shared", *flags, *sources])


def compile_kernels(cuda_source: str, flags: Sequence[str] = ()) -> Path:
    """Returns an object file that defines the table ``emulated_kernels`` for ``cuda_source``."""
    flags = [*_KERNEL_FLAGS, *flags]
    prelude = store_input(b"#include <cuda.h>\n", "prelude.h")
    # For `-include NAME`, g++ loads the precompiled header NAME.gch.
    header = compile_cached("prelude.h.gch", [*flags, "-x", "c++-header", prelude]).with_suffix("")
    source = store_input(rewrite_source(cuda_source).encode(), "kernels.cc")
    return compile_cached("kernels.o", ["-c", *flags, "-include", header, source])


@functools.cache
def _hash_emulator() -> bytes:
    files = sorted(path for path in EMULATOR_DIRECTORY.rglob("*") if path.suffix in (".h", ".cc"))
    version = subprocess.check_output([_COMPILER, "--version"])
    return hashlib.sha256(version + b"".join(path.read_bytes() for path in files)).digest()


def _get_cache_path(key: bytes, name: str) -> Path:
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    return CACHE_DIRECTORY / f"{hashlib.sha256(key).hexdigest()[:16]}-{name}"
