"""The helpers that write TensorIR."""

import ml_dtypes
import numpy as np

from tvm_schedules.tir.builder import Array, build_prim_func, declare_parameter, emit_kernel_body
from tvm_schedules.versions import T, tirx, tvm_core


def test_bfloat16_store_keeps_the_nan_of_cuda():
    def emit():
        source, output = (declare_parameter(name, [1], dtype) for name, dtype in parameters.items())
        with emit_kernel_body():
            Array.view(output).store_floats(0, Array.view(source)[0])

    parameters = {"source": "float32", "output": "bfloat16"}
    function = tirx.build(build_prim_func(emit).with_attr("global_symbol", "main"), "llvm")
    nan, zero = np.array([0x7FFFFFFF], np.uint32).view(np.float32), np.zeros(1, ml_dtypes.bfloat16)
    source, output = map(tvm_core.runtime.tensor, (nan, zero))
    function(source, output)
    assert np.isnan(output.numpy()).all()


def test_arrays_that_overlap_in_one_loop_do_not_share_memory():
    def emit():
        buffer = declare_parameter("values", [4], "int32")
        with emit_kernel_body():
            values = Array.view(buffer)
            first, second = (Array.allocate_workspace(4, "int32") for _ in range(2))
            first[0] = values.load(0, 4)
            with T.serial(4) as index:
                second[index] = first[3 - index]
            values[0] = second.load(0, 4)

    values = tvm_core.runtime.tensor(np.arange(4, dtype=np.int32))
    tirx.build(build_prim_func(emit).with_attr("global_symbol", "main"), "llvm")(values)
    assert values.numpy().tolist() == [3, 2, 1, 0]
