"""The emulator runs TVM's generated host code, which selects and configures the launches."""

import ml_dtypes
import numpy as np
import pytest

from tests.emulation import EmulatedProgram, EmulationError, Launch
from tvm_schedules.cuda.dependent_launch import DependentLaunch
from tvm_schedules.tir.builder import (
    Array,
    build_prim_func,
    declare_parameter,
    declare_scalar_parameter,
    emit_if_else,
    emit_kernel_body,
    emit_shared_memory_barrier,
    make_size_variable,
)
from tvm_schedules.versions import T, launch_with_bounds


def emit_scale():
    """One launch for a single element, and otherwise two that share a workspace."""
    size = make_size_variable("size")
    buffers = declare_parameter("x", [size], "bfloat16"), declare_parameter("y", [size], "float32")
    factor = declare_scalar_parameter("factor", "float32")
    with emit_kernel_body():
        x, y = map(Array.view, buffers)
        workspace = Array.allocate(size, "float32", "global")

        def emit_one_launch():
            with T.launch_thread("threadIdx.x", 1) as index:
                y[index] = x.load_floats(index) * factor

        def emit_two_launches():
            with T.launch_thread("blockIdx.x", size) as index:
                workspace[index] = x.load_floats(index)
            with T.launch_thread("threadIdx.y", size) as index:
                y[index] = workspace[index] * factor

        emit_if_else(size == 1, emit_one_launch, emit_two_launches)


@pytest.fixture(scope="module", params=[True, False], ids=["sanitized", "unsanitized"])
def program(request):
    return EmulatedProgram(build_prim_func(emit_scale), sanitize=request.param)


@pytest.mark.parametrize(
    ("size", "expected_launches"),
    [
        (1, [Launch("main_kernel", (1, 1, 1), (1, 1, 1), 0)]),
        (
            5,
            [
                Launch("main_kernel_1", (5, 1, 1), (1, 1, 1), 0),
                Launch("main_kernel_2", (1, 1, 1), (1, 5, 1), 0),
            ],
        ),
    ],
)
def test_host_code_selects_launches(program, size, expected_launches):
    x, y = np.arange(1, size + 1).astype(ml_dtypes.bfloat16), np.zeros(size, "float32")
    x.flags.writeable = False
    assert program.run(x, y, 0.5) == expected_launches
    np.testing.assert_array_equal(y, np.arange(1, size + 1) / 2)


def compile_with_dynamic_shared(size, **options):
    def emit_reverse():
        buffer = declare_parameter("x", [32], "uint8")
        with emit_kernel_body():
            x = Array.view(buffer)
            with T.launch_thread("blockIdx.x", 1), T.launch_thread("threadIdx.x", 32) as index:
                tile = Array.allocate(size, "uint8", "shared.dyn")
                tile[size - 1 - index] = x[index]
                tile[index] = x[index]
                emit_shared_memory_barrier("shared.dyn")
                x[index] = tile[size - 32 + index]

    return EmulatedProgram(build_prim_func(emit_reverse), **options)


def test_dynamic_shared_memory_is_limited_to_99_kib():
    x = np.arange(32, dtype="uint8")
    [launch] = compile_with_dynamic_shared(99 * 1024).run(x)
    assert (launch.shared_bytes, x.tolist()) == (99 * 1024, list(range(31, -1, -1)))
    with pytest.raises(EmulationError, match="over the limit of 101376"):
        compile_with_dynamic_shared(100 * 1024).run(x)
    [launch] = compile_with_dynamic_shared(100 * 1024, gpu="sm_90").run(x)
    assert launch.shared_bytes == 100 * 1024


def test_host_code_validates_arguments(program):
    with pytest.raises(EmulationError, match=r"y\.shape\[0\]"):
        program.run(np.zeros(3, ml_dtypes.bfloat16), np.zeros(4, "float32"), 0.5)


def build_dependent_copy(statements):
    """Returns a function that copies through a local array, in the order of ``statements``."""
    dependent_launch = DependentLaunch(True)

    def emit_copy():
        buffers = [declare_parameter(name, [64], "int32") for name in "xy"]
        with emit_kernel_body():
            x, y = map(Array.view, buffers)
            with launch_with_bounds(2, 32, 1, True) as (block_index, thread_index):
                values, index = Array.allocate(32, "int32"), 32 * block_index + thread_index
                for statement in statements:
                    if statement == "wait":
                        dependent_launch.emit_wait()
                    elif statement == "read":
                        values[thread_index] = x[index]
                    else:
                        y[index] = values[x[index] if statement == "overflow" else thread_index]

    return dependent_launch.annotate_function(build_prim_func(emit_copy))


@pytest.fixture(scope="module")
def run_dependent_copy():
    names = "wait_read_write", "read_wait_write", "read_write", "read_wait_overflow"
    program = EmulatedProgram({name: build_dependent_copy(name.split("_")) for name in names})

    def run_by_name(name):
        x, y = np.arange(64, dtype="int32"), np.zeros(64, "int32")
        [launch] = program.run(x, y, function=name, late_arrays=[x])
        assert launch.is_dependent
        return y.tolist()

    return run_by_name


def test_late_array_is_poisoned_until_wait(run_dependent_copy):
    assert run_dependent_copy("wait_read_write") == list(range(64))
    assert run_dependent_copy("read_wait_write") == [-1] * 64


def test_removed_wait_is_reported(run_dependent_copy):
    with pytest.raises(EmulationError, match=r"global memory before griddepcontrol\.wait"):
        run_dependent_copy("read_write")


def test_sanitizer_checks_local_arrays_after_wait(run_dependent_copy):
    with pytest.raises(EmulationError, match="stack-buffer-overflow"):
        run_dependent_copy("read_wait_overflow")
