"""The TVM checks of ``omniquant doctor``. They run in a subprocess, because they may crash."""

# ruff: noqa: E402 (TVM must be loaded before the other imports)
from omniquant.utils.toolchain import load_tvm_without_torch

load_tvm_without_torch()

import numpy as np
import tvm
import tvm_ffi

from omniquant.errors import OmniQuantError
from omniquant.runtime.devices import get_device_target
from omniquant.utils.subprocess_rpc import serve_requests
from omniquant.utils.toolchain import use_cuda_toolkit
from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.layout import MatrixFormat, to_numpy_dtype
from tvm_schedules.ops.linear import LinearOp
from tvm_schedules.testing.reference import get_tolerance, make_random_test_case
from tvm_schedules.versions import Target, tvm_core

_GPU_KINDS = ("cuda", "rocm", "metal", "vulkan", "opencl")
_LINEAR_OP = LinearOp(MatrixFormat(64, 256, 3, 128), norm_eps=1e-5, residual=True)


def check_versions() -> str:
    """Returns the versions of TVM and apache-tvm-ffi. Crashes if they are incompatible."""
    tvm_core.ir.save_json(LinearKernel(_LINEAR_OP, Target("llvm"), one_token=True).build_function())
    return f"{tvm.__version__}, with apache-tvm-ffi {tvm_ffi.__version__}"


def list_devices() -> list[str]:
    """Returns the name of each device that TVM can use, such as ``cuda:0``."""
    device_names = ["cpu:0"]
    for kind in _GPU_KINDS:
        index = 0
        while tvm_ffi.device(kind, index).exist:
            device_names.append(f"{kind}:{index}")
            index += 1
    return device_names


def check_kernel(device_name: str) -> str:
    """Runs a 3-bit GEMV on the device, and describes its error relative to NumPy.

    Raises:
        OmniQuantError: The error exceeds the kernel's tolerance.
    """
    device = tvm_ffi.device(device_name)
    target = get_device_target(device)
    kernel = LinearKernel(_LINEAR_OP, target, one_token=True)
    test_case = make_random_test_case(_LINEAR_OP, token_count=1)
    with use_cuda_toolkit():
        function = tvm.compile(kernel.build_function().with_attr("global_symbol", "main"), target)
    outputs = [
        np.zeros(shape, to_numpy_dtype(dtype))
        for shape, dtype in kernel.get_output_signature([1]).values()
    ]
    tensors = [tvm_core.runtime.tensor(array, device) for array in (*test_case.inputs, *outputs)]
    function(*tensors)
    error = test_case.compute_relative_error(tensors[len(test_case.inputs)].numpy())
    if error >= get_tolerance(_LINEAR_OP):
        raise OmniQuantError(
            f"A 3-bit matmul on {device_name} has a relative error of {error:.1e}; use another "
            "--device, and report this output."
        )
    return f"a 3-bit matmul agrees with NumPy to {error:.0e}"


if __name__ == "__main__":
    serve_requests(check_versions, list_devices, check_kernel)
