"""``omniquant doctor``: reports what is installed, and whether the packages work together."""

import importlib.metadata
import importlib.util
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from omniquant.compiler.mlc_artifacts import PLUGIN_PACKAGE
from omniquant.errors import OmniQuantError
from omniquant.utils.subprocess_rpc import SubprocessError, SubprocessWorker
from omniquant.utils.toolchain import LINKER_INSTALL_HINT, find_linker

MLC_INSTALL_HINT = (
    "run `pip uninstall apache-tvm`, then `pip install --pre -U -f https://mlc.ai/wheels "
    "mlc-llm-nightly-cpu mlc-ai-nightly-cpu` (on an NVIDIA GPU, cu128 or cu130 in place of cpu)"
)

_REQUIRED_PACKAGES = ("omniquant-mlc", "torch", "transformers", "compressed-tensors")
_TVM_CHECK_MODULE = "omniquant.deployment.tvm_check"
_TVM_INSTALL_HINT = "run `pip install '.[tvm]'` in this project's directory"
_DEVICE_HINT = "check the device's driver and toolkit, or choose another --device"


@dataclass(frozen=True)
class CheckResult:
    """One line of the report of ``doctor``."""

    subject: str
    status: Literal["ok", "absent", "untried", "failed"]
    """``absent`` is for optional components, ``untried`` for versions that we have not tested."""
    detail: str
    """Ends in a hint unless ``status`` is ``ok``."""


def doctor() -> Iterator[CheckResult]:
    """Runs the checks one at a time, and yields the result of each."""
    yield CheckResult("Python", "ok", platform.python_version())
    yield from map(_check_package, _REQUIRED_PACKAGES)
    has_mlc_llm = importlib.util.find_spec("mlc_llm") is not None
    # MLC-LLM's wheels have their own `tvm` package, which apache-tvm would overwrite.
    tvm_hint = MLC_INSTALL_HINT if has_mlc_llm else _TVM_INSTALL_HINT
    if importlib.util.find_spec("tvm") is None:
        yield CheckResult("TVM", "absent", f"only running a model requires it; {tvm_hint}")
    else:
        yield from _check_tvm(tvm_hint)
    if has_mlc_llm:
        yield from _check_mlc_llm()
    else:
        detail = f"only deploying and serving require it; {MLC_INSTALL_HINT}"
        yield CheckResult("MLC-LLM", "absent", detail)


def _check_package(name: str) -> CheckResult:
    try:
        return CheckResult(name, "ok", importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        detail = "not installed; run `pip install .` in this project's directory"
        return CheckResult(name, "failed", detail)


def _check_tvm(install_hint: str) -> Iterator[CheckResult]:
    if compiler := find_linker():
        yield CheckResult("C++ compiler", "ok", compiler)
    else:
        yield CheckResult("C++ compiler", "failed", LINKER_INSTALL_HINT)
    with SubprocessWorker(_TVM_CHECK_MODULE) as worker:
        yield (versions := _run_check("TVM", install_hint, worker, "check_versions"))
        if versions.status != "ok":
            return
        try:
            device_names = worker.call("list_devices")
        except SubprocessError as error:
            yield CheckResult("Devices", "failed", f"{error}; check the GPU's driver")
            device_names = ["cpu:0"]
        for name in device_names:
            yield _run_check(f"Kernel on {name}", _DEVICE_HINT, worker, "check_kernel", name)


def _check_mlc_llm() -> Iterator[CheckResult]:
    # MLC-LLM compiles CUDA with the nvcc on PATH, whatever TVM's own default is.
    if nvcc := shutil.which("nvcc"):
        yield CheckResult("nvcc", "ok", nvcc)
    else:
        detail = (
            "only compiling for an NVIDIA GPU requires it; add to PATH the CUDA toolkit that "
            "matches MLC-LLM's wheel (12.8 for cu128, 13.0 for cu130)"
        )
        yield CheckResult("nvcc", "absent", detail)
    with SubprocessWorker(PLUGIN_PACKAGE) as worker:
        registration = _run_check("MLC-LLM", MLC_INSTALL_HINT, worker, "check_registration")
        yield registration
        if registration.status != "ok":
            return
        versions = _run_check("Tested versions", MLC_INSTALL_HINT, worker, "check_versions_tested")
        yield versions if versions.status == "ok" else replace(versions, status="untried")
        yield _run_check("Pairing", MLC_INSTALL_HINT, worker, "check_compatibility")


def _run_check(name: str, crash_hint: str, worker: SubprocessWorker, *request: str) -> CheckResult:
    """Calls ``request``, a function's name and its arguments, in ``worker``."""
    try:
        return CheckResult(name, "ok", worker.call(*request))
    except SubprocessError as error:
        return CheckResult(name, "failed", f"{error}; {crash_hint}")
    except OmniQuantError as error:
        return CheckResult(name, "failed", str(error))
