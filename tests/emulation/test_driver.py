"""The emulated driver's graphs and dependent launches, through CUDA's C API and without TVM."""

import ctypes
import os
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from multiprocessing import get_context

import numpy as np
import pytest

from tests.emulation import THREAD_ORDERS
from tests.emulation.device import IMAGE_PREFIX, Copy, EmulatedDevice, load_driver

WORD_COUNT, BLOCK_COUNT = 128, 2
WAIT = 'asm volatile("griddepcontrol.wait;");'
KERNEL_BODIES = {
    "add": f"{WAIT} out[i] = in[i] + value;",
    "add_without_wait": "out[i] = in[i] + value;",
    "read_before_wait": f"unsigned early = in[i]; {WAIT} out[i] = early + value;",
    "write_before_wait": f"if (i == 70) out[i] = 0; {WAIT} out[i] = in[i] + value;",
    "exit_before_wait": "",
    "trap": f'{WAIT} __syncthreads(); if (i == 70) asm("trap;");',
    # Registers, shared memory, a pending copy and a barrier all span the wait.
    "keep_state": f"""__shared__ unsigned tile[128];
        unsigned t = threadIdx.x, neighbor = __shfl_xor_sync(~0u, i, 1);
        tile[t] = i;
        asm("cp.async.ca.shared.global [%0], [%1], 4;"
            :: "r"((unsigned)__cvta_generic_to_shared(tile + 64 + t)), "l"(out + i));
        if (t == 40) {WAIT}
        __syncthreads();
        asm("cp.async.wait_all;");
        out[i] = in[i] + neighbor + tile[63 - t] + tile[64 + t];""",
}
SOURCE = IMAGE_PREFIX + "".join(
    f"""extern "C" __global__ void {name}(unsigned* in, unsigned* out, unsigned value) {{
        unsigned i = blockIdx.x * blockDim.x + threadIdx.x;\n{body}\n}}\n"""
    for name, body in KERNEL_BODIES.items()
)
# From CUDA's driver_types.h.
ILLEGAL_ADDRESS, LAUNCH_FAILED, NOT_SUPPORTED = 700, 719, 801
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_ISOLATION, CAPTURE_IMPLICIT = 900, 901, 905, 906
PROGRAMMATIC_STREAM_SERIALIZATION = 6


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 7),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


class Client:
    """One stream and the kernels of ``SOURCE``. Methods that can fail return CUDA's status."""

    def __init__(self, gpu):
        os.environ["EMULATION_GPU"] = gpu
        self.driver = load_driver()
        self.device = EmulatedDevice(self.driver)
        self.stream = self.create("cudaStreamCreate")
        self.module = self.create("cuModuleLoadData", SOURCE.encode())

    def create(self, function, *arguments):
        handle = c_void_p()
        assert getattr(self.driver, function)(byref(handle), *arguments) == 0
        return handle

    def allocate(self, value):
        pointer = self.create("cudaMalloc", c_size_t(4 * WORD_COUNT))
        self.write(pointer, value)
        return pointer

    def copy(self, destination, source, kind):
        size = c_size_t(4 * WORD_COUNT)
        return self.driver.cudaMemcpyAsync(destination, source, size, kind, self.stream)

    def write(self, pointer, value):
        assert self.copy(pointer, np.full(WORD_COUNT, value, "uint32").ctypes, 1) == 0

    def read(self, pointer):
        words = np.empty(WORD_COUNT, "uint32")
        assert self.copy(words.ctypes, pointer, 2) == 0
        return words.tolist()

    def launch(self, name, source, destination, value, is_dependent=False):
        function = self.create("cuModuleGetFunction", self.module, name.encode())
        attribute = (c_int * 18)(PROGRAMMATIC_STREAM_SERIALIZATION, 0, 1)
        sizes = BLOCK_COUNT, 1, 1, WORD_COUNT // BLOCK_COUNT, 1, 1, 0
        config = LaunchConfig(sizes, self.stream, ctypes.addressof(attribute), is_dependent)
        arguments = (c_void_p * 3)(*map(ctypes.addressof, (source, destination, value)))
        return self.driver.cuLaunchKernelEx(byref(config), function, arguments, None)

    def capture(self, enqueue):
        """Returns the status of the capture of ``enqueue()``, and the executable graph."""
        graph = c_void_p()
        assert self.driver.cudaStreamBeginCapture(self.stream, 0) == 0
        enqueue()
        status = self.driver.cudaStreamEndCapture(self.stream, byref(graph))
        return status, graph and self.create("cudaGraphInstantiate", graph)

    def replay(self, graph):
        return self.driver.cudaGraphLaunch(graph, self.stream)


def call_with_client(scenario, gpu, arguments):
    return scenario(Client(gpu), *arguments)


def run_scenario(scenario, *arguments, gpu="sm_90"):
    """Returns ``scenario(client, *arguments)`` from a child process, which a fault terminates."""
    with ProcessPoolExecutor(1, get_context("fork")) as executor:
        return executor.submit(call_with_client, scenario, gpu, arguments).result()


def replay_with_changed_arguments(client):
    x, y, z = (client.allocate(value) for value in (1, 0, 0))
    value, source = c_uint(10), c_void_p(x.value)
    client.device.take_activity()
    _, graph = client.capture(
        lambda: (client.launch("add", source, y, value), client.copy(z, y, 3))
    )
    results = [client.read(z)]
    value.value, source.value = 20, z.value
    for input_value in (2, 3):
        client.write(x, input_value)
        assert client.replay(graph) == 0
        results.append(client.read(z))
    client.launch("add_without_wait", x, y, value)
    activity = client.device.take_activity()
    client.driver.cudaFree(x)
    client.allocate(0)
    return results, activity, client.replay(graph)


@pytest.fixture(scope="module")
def replay_outcome():
    return run_scenario(replay_with_changed_arguments)


def test_graph_runs_only_at_replay_with_frozen_arguments(replay_outcome):
    assert replay_outcome[0] == [[value] * WORD_COUNT for value in (0, 12, 13)]


def test_activity_separates_graphs_from_direct_work(replay_outcome):
    activity = replay_outcome[1]
    graphs = [[launch.kernel for launch in graph] for graph in activity.graph_launches]
    assert graphs == [["add"], ["add"]]
    assert [launch.kernel for launch in activity.direct_launches] == ["add_without_wait"]
    download, upload = (Copy(kind, 512) for kind in ("device_to_host", "host_to_device"))
    assert activity.copies == [download, upload, download, upload, download]
    assert activity.graph_copies == [Copy("device_to_device", 512)] * 2


def test_replay_fails_after_captured_memory_is_freed(replay_outcome):
    assert replay_outcome[2] == ILLEGAL_ADDRESS


def make_illegal_calls(client):
    driver, stream, x = client.driver, client.stream, client.allocate(0)
    event, (_, graph) = client.create("cudaEventCreate"), client.capture(lambda: None)
    calls = [
        lambda: driver.cudaMalloc(byref(c_void_p()), c_size_t(4)),
        lambda: driver.cudaFree(x),
        lambda: driver.cudaStreamSynchronize(stream),
        lambda: driver.cudaEventSynchronize(event),
        lambda: client.replay(graph),
        lambda: driver.cudaStreamWaitEvent(stream, event, 0),
        lambda: driver.cudaMemcpyAsync(x, x, c_size_t(4), 3, None),
    ]
    statuses = []
    end_statuses = [client.capture(lambda call=call: statuses.append(call()))[0] for call in calls]
    return statuses, end_statuses


def test_illegal_call_fails_and_invalidates_capture():
    statuses, end_statuses = run_scenario(make_illegal_calls)
    assert statuses == [*[CAPTURE_UNSUPPORTED] * 5, CAPTURE_ISOLATION, CAPTURE_IMPLICIT]
    assert end_statuses == [CAPTURE_INVALIDATED] * 7


def run_chain(client, last_kernel, uses_graph, order="forward", middle_kernel="add"):
    """Three kernels write ``y``, ``z`` and ``z``. The last reads the result of the first."""
    client.device.set_order(order)
    x, y, z = (client.allocate(value) for value in (1, 500, 7000))

    def enqueue():
        assert client.launch("add", x, y, c_uint(10)) == 0
        assert client.launch(middle_kernel, x, z, c_uint(0), is_dependent=True) == 0
        assert client.launch(last_kernel, y, z, c_uint(100), is_dependent=True) == 0

    if uses_graph:
        assert client.replay(client.capture(enqueue)[1]) == 0
    else:
        enqueue()
    return client.read(z)


@pytest.mark.parametrize("uses_graph", [False, True])
@pytest.mark.parametrize(("kernel", "expected"), [("add", 111), ("read_before_wait", 600)])
def test_dependent_kernel_reads_stale_data_only_before_wait(kernel, expected, uses_graph):
    assert run_scenario(run_chain, kernel, uses_graph) == [expected] * WORD_COUNT


@pytest.mark.parametrize("order", THREAD_ORDERS)
def test_block_state_survives_wait(order):
    index = np.arange(WORD_COUNT)
    expected = 11 + (index ^ 1) + (index ^ 63) + 7000
    assert run_scenario(run_chain, "keep_state", False, order) == expected.tolist()


@pytest.mark.parametrize("uses_graph", [False, True])
@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        ("add_without_wait", "thread 0: write to global memory before griddepcontrol.wait"),
        ("write_before_wait", "thread 6: write to global memory before griddepcontrol.wait"),
        ("exit_before_wait", "executes no griddepcontrol.wait"),
    ],
)
def test_dependent_launch_fault_is_reported(capfd, kernel, message, uses_graph):
    with pytest.raises(RuntimeError, match="terminated abruptly"):
        run_scenario(run_chain, "add", uses_graph, "forward", kernel)
    error_text = capfd.readouterr().err
    assert error_text.startswith(kernel)
    assert message in error_text


def launch_after_trap(client):
    x, y = client.allocate(1), client.allocate(0)
    client.launch("trap", x, y, c_uint(0), is_dependent=True)
    status = client.driver.cudaStreamSynchronize(client.stream)
    client.launch("add", x, y, c_uint(4))
    return status, client.read(y)


def test_trap_fails_next_synchronization():
    assert run_scenario(launch_after_trap) == (LAUNCH_FAILED, [5] * WORD_COUNT)


def query_device(client):
    values = [c_int() for _ in range(4)]
    # The compute capability, the SM count, and a block's maximum shared memory.
    for value, attribute in zip(values, (75, 76, 16, 97), strict=True):
        assert client.driver.cudaDeviceGetAttribute(byref(value), attribute, 0) == 0
    x = client.allocate(0)
    return *(value.value for value in values), client.launch("add", x, x, c_uint(0), True)


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ("sm_80", (8, 0, 108, 163 * 1024, NOT_SUPPORTED)),
        ("sm_90", (9, 0, 132, 227 * 1024, 0)),
        ("sm_120:3:64", (12, 0, 3, 63 * 1024, 0)),
    ],
)
def test_device_has_selected_properties(gpu, expected):
    assert run_scenario(query_device, gpu=gpu) == expected
