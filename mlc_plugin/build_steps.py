"""The steps of ``omniquant deploy`` that need MLC-LLM. One subprocess runs all of them."""

import importlib
import io
import multiprocessing
import sys
from contextlib import redirect_stdout

import tvm_ffi
from mlc_llm.support.auto_device import AUTO_DETECT_DEVICES
from mlc_llm.support.auto_target import detect_target_and_host

from mlc_plugin.compile_options import check_cuda_architectures
from mlc_plugin.diagnostics import check_registration
from omniquant.errors import OmniQuantError


def resolve_device(device: str) -> str:
    """Returns the ``--device`` of ``mlc_llm compile``, with an index if it is a local device.

    Without an index, MLC-LLM would import itself in a subprocess for each kind of device.

    Raises:
        OmniQuantError: The plugin is not registered, or ``device`` gives no valid target.
    """
    check_registration()
    not_found_error = OmniQuantError(
        f"MLC-LLM finds no device or target {device!r}; use auto, cpu, cuda, "
        "or a tag such as nvidia/nvidia-a100."
    )
    # To MLC-LLM's compiler, "opencl" is a generic target rather than a local device.
    if device == "auto" or (device in AUTO_DETECT_DEVICES and device != "opencl"):
        kinds = AUTO_DETECT_DEVICES if device == "auto" else [device]
        if (kind := next(filter(_probe_device, kinds), None)) is None:
            raise not_found_error
        device = f"{kind}:0"
    try:
        target = detect_target_and_host(device)[0]
    except (ValueError, RuntimeError):
        raise not_found_error from None
    check_cuda_architectures(target)
    return device


def _probe_device(kind: str) -> bool:
    """Returns whether the device exists. The probe is forked, because a driver may crash."""
    process = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not tvm_ffi.device(kind, 0).exist)
    )
    process.start()
    process.join()
    return process.exitcode == 0


def run_command(command: str, *arguments: str) -> str:
    """Runs ``mlc_llm command arguments`` in this process, and returns its standard output."""
    with redirect_stdout(io.StringIO()) as stdout:
        importlib.import_module(f"mlc_llm.cli.{command}").main(list(arguments))
    return stdout.getvalue()
