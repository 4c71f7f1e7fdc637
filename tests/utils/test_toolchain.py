import ctypes
import os
import shutil
import subprocess
import sys

import pytest

from omniquant.utils import toolchain

# Runs with a stub driver, an empty environment and no CUDA toolkit on PATH.
COMPILE_WITH_PACKAGED_TOOLKIT = """
import os, shutil
from omniquant.utils.toolchain import load_tvm_without_torch, use_cuda_toolkit
initial_environment = dict(os.environ)
load_tvm_without_torch()
import omniquant.benchmark.tune, omniquant.compiler.layers, omniquant.runtime.chat, tvm_ffi
from tvm_schedules.versions import Target
assert dict(os.environ) == initial_environment
assert "libcudart.so.13" in open("/proc/self/maps").read()
source = '#include <cuda_fp16.h>\\nextern "C" __global__ void probe(half* x) { *x = *x + *x; }'
with use_cuda_toolkit(), Target("nvidia/nvidia-a100"):
    assert len(tvm_ffi.get_global_func("tvm_callback_cuda_compile")(source)) > 500
    print(shutil.which("nvcc"))
assert dict(os.environ) == initial_environment
"""


def build_stub_driver(directory, version):
    source = f"int cuDriverGetVersion(int* version) {{ *version = {version}; return 0; }}"
    command = ["gcc", "-shared", "-x", "c", "-", "-o", directory / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return directory / "libcuda.so.1"


def write_stub_nvcc(directory):
    directory.mkdir(parents=True)
    (directory / "nvcc").touch(mode=0o755)
    return str(directory / "nvcc")


@pytest.fixture
def nvcc_paths(tmp_path, monkeypatch):
    """A packaged nvcc and one on PATH, with a CUDA 13 driver."""
    monkeypatch.setattr(toolchain, "PACKAGED_CUDA", tmp_path / "packaged")
    monkeypatch.setattr(toolchain, "get_cuda_driver_version", lambda: 13000)
    monkeypatch.setenv("PATH", str(tmp_path / "system"))
    monkeypatch.delenv("TVM_CUDA_COMPILE_MODE", raising=False)
    return {
        "packaged": write_stub_nvcc(tmp_path / "packaged" / "bin"),
        "system": write_stub_nvcc(tmp_path / "system"),
    }


@pytest.mark.skipif(
    not (toolchain.PACKAGED_CUDA / "bin" / "nvcc").exists(), reason="needs the cuda extra"
)
def test_packaged_toolkit_compiles_with_only_a_driver_and_imports_keep_the_environment(tmp_path):
    build_stub_driver(tmp_path, 13000)
    environment = {
        "PATH": "/usr/bin:/bin",
        "LD_LIBRARY_PATH": str(tmp_path),
        "PYTHONPATH": os.environ.get("PYTHONPATH", ""),
    }
    command = [sys.executable, "-c", COMPILE_WITH_PACKAGED_TOOLKIT]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == str(toolchain.PACKAGED_CUDA / "bin" / "nvcc")


def test_get_cuda_driver_version_queries_the_driver(tmp_path, monkeypatch):
    driver = ctypes.CDLL(build_stub_driver(tmp_path, 12080))
    monkeypatch.setattr(toolchain, "_try_load_library", lambda name: driver)
    assert toolchain.get_cuda_driver_version() == 12080
    monkeypatch.setattr(toolchain, "_try_load_library", lambda name: None)
    assert toolchain.get_cuda_driver_version() is None


@pytest.mark.parametrize(
    ("driver_version", "expected"),
    [(13000, "packaged"), (13020, "packaged"), (12080, "system"), (None, "system")],
)
def test_use_cuda_toolkit_selects_nvcc_by_driver_version(
    nvcc_paths, monkeypatch, driver_version, expected
):
    monkeypatch.setattr(toolchain, "get_cuda_driver_version", lambda: driver_version)
    initial_environment = dict(os.environ)
    with toolchain.use_cuda_toolkit():
        assert shutil.which("nvcc") == nvcc_paths[expected]
        assert os.environ["TVM_CUDA_COMPILE_MODE"] == "nvcc"
    assert dict(os.environ) == initial_environment


def test_use_cuda_toolkit_changes_nothing_without_a_usable_nvcc(nvcc_paths, monkeypatch):
    monkeypatch.setattr(toolchain, "get_cuda_driver_version", lambda: 12080)
    monkeypatch.setenv("PATH", "/nonexistent")
    initial_environment = dict(os.environ)
    with toolchain.use_cuda_toolkit():
        assert dict(os.environ) == initial_environment
    assert toolchain.select_cuda_compiler() is None


def test_use_cuda_toolkit_keeps_the_users_compile_mode(nvcc_paths, monkeypatch):
    monkeypatch.setenv("TVM_CUDA_COMPILE_MODE", "nvrtc")
    with toolchain.use_cuda_toolkit():
        assert os.environ["TVM_CUDA_COMPILE_MODE"] == "nvrtc"
    assert os.environ["TVM_CUDA_COMPILE_MODE"] == "nvrtc"


def test_use_cuda_toolkit_restores_the_environment_after_an_error(nvcc_paths):
    initial_environment = dict(os.environ)
    with pytest.raises(RuntimeError), toolchain.use_cuda_toolkit():
        raise RuntimeError
    assert dict(os.environ) == initial_environment
