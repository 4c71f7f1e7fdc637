"""Resolves the values of ``--device`` and ``--target`` to TVM devices and targets."""

import re
from typing import Any

import tvm_ffi

from omniquant.errors import OmniQuantError
from omniquant.utils.progress import logger
from omniquant.utils.resources import configure_tvm_threads
from omniquant.utils.toolchain import (
    CUDA_INSTALL_HINT,
    get_cuda_driver_version,
    select_cuda_compiler,
)
from tvm_schedules.versions import set_default_cuda_compiler, tvm_core

_DEVICE_PATTERN = re.compile(r"(cpu|cuda)(?::(\d{1,3}))?")


def find_device(name: str) -> Any:
    """Returns the TVM device "cpu", "cuda" or "cuda:N", or for "auto" a GPU if there is one.

    Raises:
        OmniQuantError: ``name`` is invalid, or this host has no such device.
    """
    configure_tvm_threads()
    if name.lower() == "auto":
        if tvm_core.cuda().exist:
            return tvm_core.cuda()
        if get_cuda_driver_version() is not None:
            logger.warning(
                "Using the CPU, because TVM finds no GPU. It needs a CUDA 13 driver and runtime; "
                f"for the runtime, {CUDA_INSTALL_HINT}."
            )
        return tvm_core.cpu()
    match = _DEVICE_PATTERN.fullmatch(name.lower())
    if match is None:
        raise OmniQuantError(f"Unknown device {name!r}; use auto, cpu, cuda or cuda:N.")
    device = tvm_ffi.device(match[1], int(match[2] or 0))
    if not device.exist:
        raise OmniQuantError(f"TVM finds no device {name!r} on this host; use auto or cpu.")
    return device


def is_cpu(device: Any) -> bool:
    """Returns whether the TVM ``device`` is the CPU."""
    return bool(device.dlpack_device_type() == tvm_core.cpu().dlpack_device_type())


def get_device_target(device: Any) -> Any:
    """Returns the compilation target of the TVM ``device``, with an LLVM host for a GPU."""
    target = tvm_core.target.Target.from_device(device)
    return target if is_cpu(device) else _complete_gpu_target(target)


def _complete_gpu_target(target: Any) -> Any:
    """Adds the choice of CUDA compiler, and an LLVM host unless ``target`` has one."""
    if target.kind.name == "cuda" and (compiler := select_cuda_compiler()):
        target = set_default_cuda_compiler(target, compiler)
    return target.with_host(tvm_core.target.Target("llvm")) if target.host is None else target


def find_target(name: str) -> Any:
    """Returns the TVM target for a device name, "sm_80" and the like, a TVM tag, or JSON.

    Raises:
        OmniQuantError: ``name`` is invalid, or the target is neither LLVM nor CUDA.
    """
    if name.lower() == "auto" or _DEVICE_PATTERN.fullmatch(name.lower()):
        return get_device_target(find_device(name))
    description: Any = name
    if re.fullmatch(r"sm_\d{2,3}", name):
        description = {"kind": "cuda", "arch": name, "max_shared_memory_per_block": 49152}
    try:
        target = tvm_core.target.Target(description)
    except Exception:  # TVM raises several exception types here.
        raise OmniQuantError(
            f"Unknown target {name!r}; use cpu, cuda, an architecture such as sm_80, "
            "or a TVM tag such as nvidia/nvidia-a100."
        ) from None
    if target.kind.name not in ("llvm", "cuda"):
        raise OmniQuantError(
            f"The built-in runtime has no {target.kind.name} target; use `mlc_llm compile` for it."
        )
    return _complete_gpu_target(target) if target.kind.name == "cuda" else target
