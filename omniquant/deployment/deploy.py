"""``omniquant deploy``: builds a directory that MLC-LLM serves, from a model or a checkpoint."""

import importlib.util
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from omniquant.calibration.config import build_calibration_config
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.compiler.mlc_artifacts import (
    AUTO_TEMPLATE,
    CHAT_CONFIG_FILE,
    CHECKPOINT_SUBDIRECTORY,
    PLUGIN_PACKAGE,
    TEMPLATE_REMARK_PREFIX,
    read_json_or_empty,
)
from omniquant.compiler.serving_memory import (
    DEFAULT_MAX_BATCH,
    GPU_MEMORY_UTILIZATION,
    LOCAL_MODE_CONTEXT,
    MemoryBudget,
)
from omniquant.compiler.support import check_runs_on_cpu
from omniquant.deployment.doctor import MLC_INSTALL_HINT
from omniquant.deployment.output_directory import check_output_directory, stage_deployment
from omniquant.deployment.plan import find_max_context, list_budgets, read_checkpoint_scheme
from omniquant.errors import OmniQuantError
from omniquant.models.hub import resolve_model
from omniquant.scheme import MIN_GROUP_SIZE, MixedScheme, Scheme
from omniquant.utils.paths import expand_home
from omniquant.utils.progress import logger, show_activity
from omniquant.utils.sizes import format_size, parse_size
from omniquant.utils.subprocess_rpc import SubprocessError, SubprocessWorker, run_python
from omniquant.utils.torchrun import get_rank_and_world_size

LIBRARY_FILE = "model.so"
_LOCAL_DEVICE_PATTERN = re.compile(r"(?:cpu|cuda|rocm|metal|vulkan)(?::\d+)?")


@dataclass(frozen=True)
class Deployment:
    """What ``deploy`` wrote or used, and the commands that run it."""

    folder: Path
    library: Path
    checkpoint: Path
    conv_template: str
    budget: MemoryBudget
    chat_command: str
    serve_command: str
    """It makes the engine allocate the KV cache of ``budget``."""


def deploy(
    model: str | Path,
    output: str | Path,
    *,
    scheme: str | Scheme | None = None,
    max_size: str | int | None = None,
    gpu_memory: str | int | None = None,
    context: int | None = None,
    max_batch: int | None = None,
    device: str = "auto",
    conv_template: str | None = None,
    recipe: str = "default",
    data: str | Path | Sequence[str | Path] = "self",
    samples: int | None = None,
    seq_len: int | None = None,
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
    calibration_device: str = "auto",
    max_memory: float | None = None,
) -> Deployment:
    """Runs MLC-LLM's three build commands, and calibrates ``model`` if it is not quantized.

    Repeating the call resumes or reuses the calibration, and builds again. ``recipe`` and the
    arguments after it are those of ``quantize``, whose ``device`` is ``calibration_device``.

    Args:
        model: A checkpoint, or any model or adapter that ``quantize`` takes.
        output: The directory for the config, weights and library, and for a new checkpoint. It
            must be new or empty, or hold a deployment of the same checkpoint.
        scheme: The quantization scheme. The default is the checkpoint's, or the first scheme of
            ``plan`` that fits ``gpu_memory``.
        max_size: The limit on the weights, as in ``plan``. Without it, the scheme "mixed" takes
            what ``gpu_memory`` leaves.
        gpu_memory: The capacity of the GPU that will serve the model, as in ``plan``.
        context: The maximum length of a conversation, as in ``plan``. Without it and
            ``gpu_memory``, the library accepts the model's whole context, or with LongRoPE
            the length of its short factors.
        max_batch: The number of concurrent requests, as in ``plan``.
        device: The device or target that the library is compiled for.
        conv_template: The name of one of MLC-LLM's conversation templates. The default is one
            that gives the same token ids as the model's chat template.

    Raises:
        OmniQuantError: An argument is invalid or the model does not fit, which is detected before
            calibration, or one of MLC-LLM's commands fails.
    """
    # These checks come first, because installing MLC-LLM would not make them pass.
    budget = _select_budget(model, scheme, gpu_memory, context, max_batch, max_size)
    max_weight_bytes = budget.weight_bytes if budget.scheme.needs_formats else None
    needs_calibration = read_checkpoint_scheme(model) is None
    if needs_calibration:
        if scheme is None and gpu_memory is None and max_size is None:
            raise OmniQuantError(
                f"{model} is a full-precision model; name a scheme, for example -q w3g128, or "
                "pass --gpu-memory."
            )
        build_calibration_config(
            model,
            budget.scheme,
            recipe,
            samples,
            seq_len,
            seed,
            settings,
            max_size=max_weight_bytes,
        )
    elif (recipe, data) != ("default", "self") or any((samples, seq_len, settings, seed)):
        logger.warning(f"{model} is already quantized, so the calibration options are ignored.")
    _check_environment()
    logger.info(f"Memory budget: {budget.describe()}.")

    output = expand_home(output).resolve()
    limits_context = any(limit is not None for limit in (context, gpu_memory, max_batch))
    config_options = _list_config_options(budget, conv_template, limits_context)
    if needs_calibration:
        directory = output / CHECKPOINT_SUBDIRECTORY
        source = expand_home(model).resolve()
        earlier_checkpoint = Checkpoint.open(directory) if is_checkpoint(directory) else None
        check_output_directory(output, source, earlier_checkpoint)
        _check_build_arguments(model, budget, device, config_options)
        from omniquant.calibration.quantize import quantize  # Imports torch.

        checkpoint = quantize(
            model,
            budget.scheme,
            directory,
            max_size=max_weight_bytes,
            data=data,
            samples=samples,
            seq_len=seq_len,
            recipe=recipe,
            settings=settings,
            seed=seed,
            device=calibration_device,
            max_memory=max_memory,
        )
        if max_weight_bytes is not None:  # The selected formats may leave part of it unused.
            budget = _select_budget(checkpoint.path, None, gpu_memory, context, max_batch, None)
            config_options = _list_config_options(budget, conv_template, limits_context)
    else:
        checkpoint = Checkpoint.open(model)
        source = checkpoint.path.resolve()
        check_output_directory(output, source, checkpoint)
    with stage_deployment(output, source, checkpoint) as build_directory:
        _build(checkpoint, build_directory, device, config_options)
    return _describe_deployment(output, checkpoint, budget, device)


def _select_budget(
    model: str | Path,
    scheme: str | Scheme | None,
    gpu_memory: str | int | None,
    context: int | None,
    max_batch: int | None,
    max_size: str | int | None,
) -> MemoryBudget:
    """Returns the budget of the first candidate scheme that fits ``gpu_memory``."""
    gpu_bytes = None if gpu_memory is None else parse_size(gpu_memory, "--gpu-memory")
    budgets = list_budgets(
        model, [] if scheme is None else [scheme], context, max_batch, gpu_bytes, max_size
    )
    if gpu_bytes is None:
        return budgets[0]
    if fitting := next((budget for budget in budgets if budget.fits(gpu_bytes)), None):
        return fitting
    smallest = budgets[-1]
    hint = "choose a smaller model or a larger GPU"
    if max_context := find_max_context(smallest, gpu_bytes):
        hint = f"pass --context {max_context} or less"
    elif smallest.scheme.needs_formats:
        hint = "omit --max-size" if max_size else hint
    elif len(budgets) == 1:
        hint = "run `omniquant plan` on the full-precision model to find a scheme that fits"
    raise OmniQuantError(
        f"{smallest.describe()}, but MLC-LLM uses only {GPU_MEMORY_UTILIZATION:.0%} of the GPU's "
        f"{format_size(gpu_bytes)}; {hint}."
    )


def _check_environment() -> None:
    if get_rank_and_world_size()[1] > 1:
        raise OmniQuantError(
            "deploy runs in one process; run `omniquant quantize` under torchrun, then deploy its "
            "checkpoint."
        )
    if importlib.util.find_spec("mlc_llm") is None:
        raise OmniQuantError(
            f"deploy requires MLC-LLM; use `omniquant chat`, or {MLC_INSTALL_HINT}."
        )


def _list_config_options(
    budget: MemoryBudget, conv_template: str | None, limits_context: bool
) -> list[object]:
    """Returns the options of ``gen_config``, except its scheme and its output directory."""
    return [
        *("--conv-template", conv_template or AUTO_TEMPLATE),
        *("--prefill-chunk-size", budget.prefill_chunk),
        *("--max-batch-size", budget.max_batch or DEFAULT_MAX_BATCH),
        *(("--context-window-size", budget.context) if limits_context else ()),
    ]


def _check_build_arguments(
    model: str | Path, budget: MemoryBudget, device: str, config_options: list[object]
) -> None:
    """Lets MLC-LLM reject the device or the template before calibration, which takes long."""
    scheme = budget.scheme
    if isinstance(scheme, MixedScheme):  # gen_config reads its formats only from a checkpoint.
        scheme = Scheme(4, MIN_GROUP_SIZE, dtype=scheme.dtype)
    config_options = ["--quantization", scheme.mlc_name, *config_options]
    with SubprocessWorker(PLUGIN_PACKAGE) as worker, tempfile.TemporaryDirectory() as directory:
        if _resolve_device(worker, device).startswith("cpu"):
            check_runs_on_cpu(budget.architecture)
        _run_command(worker, "gen_config", resolve_model(model), *config_options, "-o", directory)


def _build(
    checkpoint: Checkpoint, directory: Path, device: str, config_options: list[object]
) -> None:
    """Runs the three commands in one subprocess, so that MLC-LLM is imported once."""
    source, quantization = checkpoint.path.resolve(), checkpoint.scheme.mlc_name
    config_options = ["--quantization", quantization, *config_options]
    with SubprocessWorker(PLUGIN_PACKAGE) as worker:
        device = _resolve_device(worker, device)
        stdout = _run_command(worker, "gen_config", source, *config_options, "-o", directory)
        for line in stdout.splitlines():
            if line.startswith(TEMPLATE_REMARK_PREFIX):
                logger.info(line)
        with show_activity("Converting the weights"):
            _run_command(
                worker, "convert_weight", source, "--quantization", quantization, "-o", directory
            )
        with show_activity(f"Compiling for {device}"):
            library = directory / LIBRARY_FILE
            _run_command(worker, "compile", directory, "--device", device, "-o", library)


def _resolve_device(worker: SubprocessWorker, device: str) -> str:
    try:
        return str(worker.call("resolve_device", device))
    except SubprocessError as error:
        raise OmniQuantError(f"MLC-LLM does not load ({error}); run `omniquant doctor`.") from None


def _describe_deployment(
    output: Path, checkpoint: Checkpoint, budget: MemoryBudget, device: str
) -> Deployment:
    library = output / LIBRARY_FILE
    arguments = [str(output), "--model-lib", str(library)]
    if _LOCAL_DEVICE_PATTERN.fullmatch(device):
        arguments += ["--device", device]
    serve_options = []
    if budget.max_batch is not None:
        serve_options = ["--mode", "server"]
    elif budget.context > LOCAL_MODE_CONTEXT:
        serve_options = ["--overrides", f"max_total_seq_length={budget.context}"]
    return Deployment(
        folder=output,
        library=library,
        checkpoint=checkpoint.path.resolve(),
        conv_template=read_json_or_empty(output / CHAT_CONFIG_FILE)["conv_template"]["name"],
        budget=budget,
        chat_command=shlex.join(["mlc_llm", "chat", *arguments]),
        serve_command=shlex.join(["mlc_llm", "serve", *arguments, *serve_options]),
    )


def _run_command(worker: SubprocessWorker, command: str, *arguments: object) -> str:
    """Like ``run_mlc``, but in the subprocess of ``worker``."""
    with _wrap_command_errors(command):
        return str(worker.call("run_command", command, *arguments))


def run_mlc(command: str, *arguments: object) -> str:
    """Runs ``mlc_llm command arguments`` in a subprocess and returns its standard output.

    Raises:
        OmniQuantError: The command failed. The message has the last line of its standard error.
    """
    with show_activity(f"Running mlc_llm {command}"), _wrap_command_errors(command):
        return run_python("-m", "mlc_llm", command, *arguments)


@contextmanager
def _wrap_command_errors(command: str) -> Iterator[None]:
    try:
        yield
    except SubprocessError as error:
        message = str(error).removeprefix("error: ")
        if message == str(error):  # It is not one of the plugin's messages, which have a hint.
            with tempfile.NamedTemporaryFile(
                "w", encoding="utf-8", prefix="mlc_llm-", suffix=".log", delete=False
            ) as log_file:
                log_file.write(error.log)
            message += f"; its output is in {log_file.name}."
        raise OmniQuantError(f"mlc_llm {command}: {message}") from None
