"""Runs ``omniquant.quantize`` in subprocesses, forked from a server that has done the imports."""

import ctypes
import itertools
import multiprocessing
import os
import resource
import signal
import sys

import torch

import omniquant
from omniquant.calibration import pipeline
from omniquant.calibration.planning.placement import PlacementPlan
from omniquant.utils.progress import console

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["omniquant.calibration.quantize", "transformers.models.llama.modeling_llama", "torch._dynamo"]
)
_TIMEOUT_SECONDS = 300
_M_MMAP_THRESHOLD = -3
_DISK_AUDIT_EVENTS = ("os.rename", "os.remove", "os.rmdir", "os.mkdir")


class QuantizeProcess:
    """A subprocess that calls ``setup()``, then ``omniquant.quantize(**arguments)``."""

    def __init__(self, arguments, setup=None):
        self._receiver, sender = _CONTEXT.Pipe(duplex=False)
        self._process = _CONTEXT.Process(
            target=_run_quantize, args=(arguments, setup, sender), daemon=True
        )
        self._process.start()

    def wait_for_exit(self):
        """Returns the exit code."""
        self._process.join(_TIMEOUT_SECONDS)
        self._process.kill()
        return self._process.exitcode

    def wait_for_metrics(self):
        """Asserts success, and returns the CPU seconds, the peak memory and the disk events."""
        assert self.wait_for_exit() == 0
        return self._receiver.recv()


def kill_after(cpu_seconds):
    """Kills this process after ``cpu_seconds``. CPU time is independent of the system's load."""
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # SIGPROF has no handler.


def kill_at_disk_event(event_index, directory):
    """Kills this process before that event in ``directory``, or 40 bytes after it opens a file."""
    counter = itertools.count()

    def on_disk_event(event):
        if next(counter) != event_index:
            return
        if event != "open":
            os.kill(os.getpid(), signal.SIGKILL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))

    _observe_disk_events(directory, on_disk_event)


def force_offloading():
    """Makes the placement plan offload everything that it can."""
    PlacementPlan.hidden_state_device = PlacementPlan.qweight_device = None
    PlacementPlan.resident_block_count, PlacementPlan.uses_gradient_checkpointing = 0, True
    # Return small tensors to the system when they are freed, like the large ones of a real model.
    # On the heap they would change the peak by up to 15 MiB from run to run.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 16 * 1024)


def configure_rank(rank, world_size, port):
    """Sets torchrun's variables, and fails the run if the ranks compute different blocks."""
    original = pipeline.select_best_stage

    def select_and_compare(stages, loss_function):
        stage, block, losses = original(stages, loss_function)
        for weight in block.dequantize().values():
            assert torch.equal(loss_function.process_group.all_reduce_max(weight.clone()), weight)
        return stage, block, losses

    pipeline.select_best_stage = select_and_compare
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size), MASTER_PORT=str(port))
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")


def configure_failing_rank(file_name, rank, world_size, port):
    """Calls ``configure_rank``, and kills this process when it opens ``file_name``."""

    def audit_hook(event, arguments):
        if event == "open" and str(arguments[0]).endswith(file_name):
            os.kill(os.getpid(), signal.SIGKILL)

    configure_rank(rank, world_size, port)
    sys.addaudithook(audit_hook)


def _observe_disk_events(directory, observer):
    def audit_hook(event, arguments):
        is_write = event in _DISK_AUDIT_EVENTS or (event == "open" and arguments[2] & os.O_WRONLY)
        if is_write and str(arguments[0]).startswith(str(directory)):
            observer(event)

    sys.addaudithook(audit_hook)


def _run_quantize(arguments, setup, sender):
    torch.set_num_threads(1)
    console.quiet = True
    events = []
    _observe_disk_events(arguments["output"].parent, events.append)
    before = resource.getrusage(resource.RUSAGE_SELF)
    if setup:
        setup()
    omniquant.quantize(**arguments)
    after = resource.getrusage(resource.RUSAGE_SELF)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    sender.send({"cpu_seconds": seconds, "peak_mib": after.ru_maxrss / 1024, "disk_events": events})
