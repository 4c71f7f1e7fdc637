"""Packs the GPU check into one file, for a GPU host without this project or a network.

python -m scripts.gpu_check.pack --target sm_90 -o out/gpu_check.pyz
"""

import importlib.metadata
import shutil
import tempfile
import zipapp
from pathlib import Path
from typing import Annotated

import tvm
import typer

from omniquant.compiler.weight_formats import get_scheme_name, parse_scheme
from omniquant.errors import OmniQuantError
from omniquant.utils.atomic import write_file_atomically
from omniquant.utils.subprocess_rpc import SubprocessError, run_python
from scripts.cli import run_command
from scripts.gpu_check.compilation import copy_cached, precompile_sources
from scripts.gpu_check.contents import TINY_SHAPE, compile_contents
from scripts.gpu_check.manifest import MANIFEST_FILE
from scripts.table3 import paper

MAX_BUNDLE_MIB = 50
BUNDLED_DISTRIBUTIONS = (
    *("apache-tvm-ffi", "ml_dtypes", "psutil", "safetensors", "typing_extensions"),
    *("filelock", "platformdirs", "tabulate"),
    *("pydantic", "pydantic_core", "annotated-types", "typing-inspection"),
    *("rich", "pygments", "markdown-it-py", "mdurl"),
    # Calibration needs these besides the host's torch and transformers.
    *("compressed-tensors", "loguru", "xxhash"),
)
"""Installed in this environment's versions. TVM is copied, because it suits every Python."""
_PROJECT_ROOT = Path(__file__).resolve().parents[2]
# TVM's CUDA backend links to this, and silently finds no GPU without it.
_CUDA_RUNTIME_REQUIREMENT = "nvidia-cuda-runtime>=13.0,<13.1"
_HUMMING_REQUIREMENT = "humming-kernels==0.1.22"
_PLATFORMS = ("manylinux_2_28", "manylinux_2_27", "manylinux_2_24", "manylinux2014")
_IGNORED_FILES = shutil.ignore_patterns(
    "__pycache__", "libtvm_compiler.so", "3rdparty", "src", "web", "include", "cmake"
)


def install_packages(directory: Path, python_version: str) -> None:
    """Adds this project, TVM's runtime and their dependencies to the bundle's ``directory``."""
    for name in ("omniquant", "tvm_schedules", "scripts"):
        shutil.copytree(_PROJECT_ROOT / name, directory / name, ignore=_IGNORED_FILES)
    shutil.copytree(Path(tvm.__file__).parent, directory / "tvm", ignore=_IGNORED_FILES)
    shutil.copyfile(Path(__file__).with_name("unpack.py"), directory / "__main__.py")
    arguments = [
        *("--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"),
        f"--python-version={python_version}",
        *(f"--platform={platform}_x86_64" for platform in _PLATFORMS),
        *(f"{name}=={importlib.metadata.version(name)}" for name in BUNDLED_DISTRIBUTIONS),
        *(_CUDA_RUNTIME_REQUIREMENT, _HUMMING_REQUIREMENT),
    ]
    try:
        copy_cached(
            repr(arguments),
            lambda entry: run_python("-m", "pip", "install", f"--target={entry}", *arguments),
            directory,
        )
    except SubprocessError as error:
        raise OmniQuantError(
            f"pip cannot fetch packages for Python {python_version}: {error}"
        ) from None
    # A package named nvidia would shadow the one that holds torch's CUDA libraries.
    (directory / "lib").mkdir()
    shutil.move(directory / "nvidia" / "cu13" / "lib" / "libcudart.so.13", directory / "lib")
    shutil.rmtree(directory / "nvidia")


def main(
    target: Annotated[str, typer.Option(help="Such as sm_80, or cpu for a dry run.")] = "sm_90",
    output: Annotated[Path, typer.Option("--output", "-o")] = Path("out/gpu_check.pyz"),
    shape: Annotated[
        str, typer.Option(help=f"As for bench, or {TINY_SHAPE} for a dry run.")
    ] = "llama-7b",
    schemes: Annotated[
        list[str] | None,
        typer.Option("-q", help="A scheme. Repeatable.", show_default=", ".join(paper.SCHEMES)),
    ] = None,
    tunings: Annotated[int, typer.Option(help="Kernel configs to try for each matrix.")] = 4,
    second_shape: Annotated[
        str, typer.Option(help="Another shape to time and to calibrate, or none.")
    ] = "llama-3-8b",
    precompile: Annotated[
        bool, typer.Option(help="Run nvcc here, for a GPU host that has none.")
    ] = False,
    python_version: Annotated[str, typer.Option(help="The GPU host's Python.")] = "3.12",
) -> None:
    """Pack the GPU check into one file, for a GPU host without this project or a network."""
    names = [get_scheme_name(parse_scheme(name)) for name in schemes or paper.SCHEMES]
    if tunings < 1:
        raise OmniQuantError(f"--tunings must be at least 1; got {tunings}.")
    with write_file_atomically(output) as archive, tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        install_packages(directory, python_version)
        manifest = compile_contents(
            directory,
            target,
            shape,
            None if second_shape == "none" else second_shape,
            list(dict.fromkeys(names)),
            tunings,
        )
        if precompile:
            precompile_sources(directory, manifest)
        (directory / MANIFEST_FILE).write_text(manifest.model_dump_json(), encoding="utf-8")
        zipapp.create_archive(directory, archive, compressed=True)
    size_bytes = output.stat().st_size
    print(f"{output} ({size_bytes / 2**20:.1f} MiB)")
    if size_bytes > MAX_BUNDLE_MIB * 2**20:
        raise OmniQuantError(
            f"The bundle exceeds {MAX_BUNDLE_MIB} MiB; pack fewer schemes or --tunings."
        )


if __name__ == "__main__":
    run_command(main)
