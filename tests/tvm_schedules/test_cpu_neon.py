"""The NEON linear kernels, cross-compiled and run under QEMU."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi
from tvm_ffi import libinfo

from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.testing.cases import OPS, build_main_function, get_op_id, make_poisoned_outputs
from tvm_schedules.testing.reference import get_tolerance, make_random_test_case
from tvm_schedules.versions import Target, tirx

COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
GRAVITON = Target({"kind": "llvm", "mtriple": "aarch64-linux-gnu", "mcpu": "neoverse-n1"})


@pytest.fixture(scope="module")
def harness_object(tmp_path_factory):
    if not (shutil.which(COMPILER) and shutil.which(EMULATOR)):
        pytest.skip(f"needs {COMPILER} and {EMULATOR}")
    source = Path(__file__).with_name("run_kernel.c")
    object_path = tmp_path_factory.mktemp("harness") / "run_kernel.o"
    includes = [f"-I{libinfo.find_include_path()}", f"-I{libinfo.find_dlpack_include_path()}"]
    subprocess.run([COMPILER, "-c", *includes, source, "-o", object_path], check=True)
    return object_path


@pytest.mark.parametrize("op", [*OPS[:7], OPS[11]], ids=get_op_id)
def test_neon_linear_matches_numpy(op, harness_object, tmp_path):
    kernel = LinearKernel(op, GRAVITON)
    module = tirx.build(build_main_function(kernel), GRAVITON)
    assert ("sdot" in module.inspect_source("asm")) == op.matrix.is_quantized
    module.write_to_file(str(tmp_path / "kernel.o"))
    argv = [COMPILER, "-static", harness_object, "kernel.o", "-lm"]
    subprocess.run(argv, cwd=tmp_path, check=True)

    case = make_random_test_case(op, 5)
    (output,) = make_poisoned_outputs(kernel, 5)
    argv = [EMULATOR, tmp_path / "a.out"]
    for index, array in enumerate([*case.inputs, output]):
        path, dtype = tmp_path / f"{index}.bin", tvm_ffi.dtype(array.dtype.name)
        path.write_bytes(array.tobytes())
        argv += [path, int(dtype.type_code), dtype.bits, array.ndim, *array.shape]
    subprocess.run(list(map(str, argv)), check=True)
    output = np.frombuffer(path.read_bytes(), output.dtype).reshape(output.shape)
    assert case.compute_relative_error(output) < get_tolerance(op)
