"""Compiles a bundle's libraries through the build cache, so that packing repeats no work."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

import omniquant
import tvm_schedules
from omniquant.architecture import Architecture
from omniquant.benchmark.kernels import compile_kernel
from omniquant.compiler.cache import get_or_create_cache_entry
from omniquant.compiler.weight_formats import parse_scheme
from omniquant.runtime.build import LOWERING_OPTIONS, build_library
from omniquant.runtime.devices import find_target
from omniquant.utils.progress import track_progress
from scripts.gpu_check.manifest import CUBIN_DIRECTORY, BundleManifest
from scripts.gpu_check.nvcc import compile_cubin, describe_compiler
from tvm_schedules.cuda import config_store
from tvm_schedules.cuda.config import KernelConfig
from tvm_schedules.cuda.gpu import get_sm_version
from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.ops.linear import LinearOp

_CACHE_KIND = "gpu-check"
_KERNEL_FILE = "kernel.so"
# The import contracts keep these packages out of ``build_library``.
_UNRELATED_PACKAGES = {"cli", "evaluation", "benchmark", "deployment", "repacking", "calibration"}


def copy_cached(key: str, write_entry: Callable[[Path], object], destination: Path) -> None:
    """Copies the files of ``write_entry``, which runs once per ``key``, into ``destination``."""

    def write_files(entry: Path) -> None:
        (entry / "files").mkdir()
        write_entry(entry / "files")

    entry = get_or_create_cache_entry(_CACHE_KIND, key, write_files)
    shutil.copytree(entry / "files", destination, dirs_exist_ok=True)


class BundleCompiler:
    """Adds libraries for the TVM ``target`` to the bundle in ``directory``.

    Without a driver, TVM embeds CUDA source instead of running nvcc. A copy of each source is
    stored beside its library, so that nvcc can compile all of them in parallel later.

    Attributes:
        source_paths: Those copies, relative to ``directory``, in the order of addition.
    """

    def __init__(self, directory: Path, target: Any) -> None:
        self._directory, self._target = directory, target
        self.source_paths: list[Path] = []
        is_cuda = target.kind.name == "cuda"
        gpu = config_store.find_gpu(get_sm_version(target)) if is_cuda else None
        self._key_prefix = f"{tvm.__version__} {target} {gpu} {LOWERING_OPTIONS}"

    def add_kernel(self, op: LinearOp, config: KernelConfig | None) -> Path:
        """Returns the shared library of one kernel. Its cache key is the kernel's TensorIR."""
        kernel = LinearKernel(op, self._target, config=config)

        def export_kernel(entry: Path) -> None:
            compile_kernel(kernel).export_library(str(entry / _KERNEL_FILE))

        return self.add_entry(kernel.build_function().script(), export_kernel) / _KERNEL_FILE

    def add_model(self, architecture: Architecture, scheme: str) -> Path:
        """Returns the directory of the ``Library`` of ``architecture`` in ``scheme``."""
        key = f"{architecture!r} {scheme} {_hash_model_sources()}"
        key += config_store.read_user_database_bytes().hex()
        build = partial(build_library, architecture, parse_scheme(scheme), self._target)
        return self.add_entry(key, build)

    def add_entry(self, key: str, write_entry: Callable[[Path], object]) -> Path:
        """Returns the relative directory with the files of ``write_entry``, cached by ``key``."""

        def write_with_sources(entry: Path) -> None:
            with _save_cuda_sources(entry):
                write_entry(entry)

        key = f"{self._key_prefix} {key}"
        path = Path("libraries", _hash_text(key))
        if not (self._directory / path).exists():
            copy_cached(key, write_with_sources, self._directory / path)
            sources = sorted((self._directory / path).glob("*.cu"))
            self.source_paths += [path / source.name for source in sources]
        return path


def precompile_sources(directory: Path, manifest: BundleManifest) -> None:
    """Adds to the bundle in ``directory`` the cubin of each CUDA source in ``manifest``."""
    for path in track_progress(manifest.first_sources + manifest.later_sources, "nvcc"):
        source = (directory / path).read_text(encoding="utf-8")
        architecture = f"sm_{get_sm_version(find_target(manifest.target))}"
        copy_cached(
            f"{describe_compiler()} {architecture} {source}",
            partial(compile_cubin, source, architecture),
            directory / CUBIN_DIRECTORY,
        )


@contextmanager
def _save_cuda_sources(directory: Path) -> Iterator[None]:
    def save_source(source: str, _target: Any) -> str:
        (directory / f"{_hash_text(source)}.cu").write_text(source, encoding="utf-8")
        return source

    hook = "tvm_callback_cuda_postproc"
    tvm_ffi.register_global_func(hook, save_source)
    try:
        yield
    finally:
        tvm_ffi.remove_global_func(hook)


@cache
def _hash_model_sources() -> str:
    digest = hashlib.sha256()
    for package in (Path(omniquant.__file__).parent, Path(tvm_schedules.__file__).parent):
        for file in sorted([*package.rglob("*.py"), *package.rglob("*.json")]):
            if file.relative_to(package).parts[0] not in _UNRELATED_PACKAGES:
                digest.update(file.read_bytes())
    return digest.hexdigest()


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
