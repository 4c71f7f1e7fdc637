"""The CMake build_directory of the native library and its check program, for one small matrix."""

import subprocess
import sys
from pathlib import Path

import pytest

from scripts.gpu_check.nvcc import find_cuda_tool

ROOT = Path(__file__).resolve().parents[2]


def run_command(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


@pytest.fixture(scope="module")
def build_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("native")
    options = {
        "OMNIQUANT_PYTHON": sys.executable,
        "OMNIQUANT_CASES": "^w2_16x32",
        "OMNIQUANT_CUDA": 0,
    }
    for command in (
        [
            "cmake",
            "-S",
            ROOT,
            "-B",
            directory,
            *(f"-D{key}={value}" for key, value in options.items()),
        ],
        ["cmake", "--build", directory],
    ):
        status, output = run_command(*command)
        assert status == 0, output
    return directory


def test_ctest_passes(build_directory):
    status, output = run_command("ctest", "--test-dir", build_directory)
    assert status == 0, output
    assert "0 tests failed out of 2" in output


def test_check_program_detects_wrong_output(build_directory, tmp_path):
    (case_file,) = (build_directory / "emulated").glob("*.bin")
    (tmp_path / case_file.name).write_bytes(case_file.read_bytes()[:-4] + b"\0\0\x20\x41")
    status, output = run_command(build_directory / "omniquant_check_emulated", tmp_path)
    assert status == 1
    assert "WRONG" in output


def test_nvcc_compiles_library_and_check_program(build_directory, tmp_path):
    sources = [build_directory / "emulated" / "kernels.cu", ROOT / "native" / "check.cc"]
    flags = ["-std=c++17", "-arch=sm_80", "--lib", f"-I{ROOT / 'native'}", "-o", tmp_path / "all.a"]
    status, output = run_command(find_cuda_tool("nvcc"), *flags, *sources)
    assert status == 0, output
