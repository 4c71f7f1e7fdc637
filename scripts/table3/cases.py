"""Measures one shape in one scheme, on the built-in runtime or on MLC-LLM."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import BaseModel

import omniquant
from omniquant.benchmark.bench import estimate_memory_bytes
from omniquant.benchmark.model_presets import get_preset
from omniquant.benchmark.worker import Measurement
from omniquant.compiler.weight_formats import parse_scheme
from omniquant.errors import OmniQuantError
from omniquant.runtime.devices import find_device
from omniquant.utils.resources import get_free_bytes
from omniquant.utils.subprocess_rpc import SubprocessError, run_python
from scripts.table3.paper import GIB

_OUT_OF_MEMORY_MESSAGES = ("out of memory", "insufficient gpu memory")


class CaseResult(BaseModel):
    """One row of the table. The field names are keys of table3.json."""

    shape: str
    scheme: str
    runner: str
    """The backend: "embedded" for the built-in runtime, or "MLC-LLM"."""
    measurement: Measurement | None = None
    absence: str | None = None
    """The reason why ``measurement`` is None."""


@dataclass(frozen=True)
class Workload:
    """The keyword arguments of ``omniquant.bench`` that all cases share."""

    tokens: int
    prompt_tokens: int
    repeats: int
    device: str


def measure_builtin_case(shape: str, scheme: str, workload: Workload) -> CaseResult:
    """Runs ``omniquant.bench`` on the preset ``shape``, unless it exceeds the free memory."""
    result = CaseResult(shape=shape, scheme=scheme, runner="embedded")
    context_length = workload.prompt_tokens + workload.tokens
    architecture = get_preset(shape, context_length)
    required_bytes = estimate_memory_bytes(architecture, parse_scheme(scheme), context_length)
    if required_bytes > get_free_bytes(find_device(workload.device)):
        result.absence = f"does not fit: needs {required_bytes / GIB:.1f} GiB"
        return result
    try:
        (result.measurement,) = omniquant.bench(shape=shape, schemes=[scheme], **asdict(workload))
    except OmniQuantError as error:
        result.absence = _describe_failure(str(error))
    return result


def read_mlc_scheme(model_directory: Path) -> str:
    """Returns the quantization name of the MLC-LLM model in ``model_directory``."""
    config_file = model_directory / "mlc-chat-config.json"
    if not config_file.is_file():
        raise OmniQuantError(f"{config_file} is missing; run `mlc_llm gen_config` first.")
    return str(json.loads(config_file.read_bytes())["quantization"])


def measure_mlc_case(
    shape: str, model_directory: Path, library: Path | None, python: str, workload: Workload
) -> CaseResult:
    """Times a converted model on MLC-LLM's engine, which compiles it if ``library`` is None.

    ``python`` is the interpreter of MLC-LLM's environment, which has a TVM of its own.
    """
    result = CaseResult(shape=shape, scheme=read_mlc_scheme(model_directory), runner="MLC-LLM")
    paths = {"model_directory": str(model_directory), "library": library and str(library)}
    script = Path(__file__).with_name("mlc_engine.py")
    try:
        output = run_python(script, json.dumps(asdict(workload) | paths), executable=python)
    except SubprocessError as error:
        result.absence = _describe_failure(str(error))
    else:
        metrics = json.loads(output.strip().rpartition("\n")[2])
        result.measurement = Measurement(scheme=result.scheme, **metrics)
    return result


def _describe_failure(cause: str) -> str:
    if any(message in cause.lower() for message in _OUT_OF_MEMORY_MESSAGES):
        return "does not fit: ran out of memory"
    return f"failed: {cause[:200]}"
