"""Patches the ``mlc_llm`` commands to give one-line errors, before the slow device detection."""

import argparse
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from mlc_plugin.artifact_checks import check_artifacts, check_chat_config
from mlc_plugin.compile_options import OPT_ARGUMENT
from mlc_plugin.patches.wrap import wrap_function
from mlc_plugin.validation import check_source_model
from omniquant.checkpoint import is_checkpoint
from omniquant.compiler.mlc_artifacts import (
    AUTO_TEMPLATE,
    CHAT_CONFIG_FILE,
    parse_omniquant_scheme,
    read_json_or_empty,
)
from omniquant.compiler.serving_memory import DEFAULT_MAX_BATCH
from omniquant.errors import OmniQuantError

# Every other option of MLC-LLM takes a value.
_BOOLEAN_FLAG_PREFIXES = ("--enable-", "--allow-credentials")


def extend(module: ModuleType) -> None:
    """Wraps ``main`` in one of the modules of ``mlc_llm.cli``."""
    wrap_function(module, "main", partial(_run_command, module))


def _run_command(module: ModuleType, original: Callable[..., None], argv: Sequence[str]) -> None:
    command = module.__name__.rpartition(".")[2]
    options = _parse_options(argv)
    try:
        if options is not None and not options.help:
            _check_model_argument(command, _find_first_positional(argv), options)
            if command == "gen_config" and parse_omniquant_scheme(options.quantization):
                # MLC-LLM's default is for a server. The user's own value comes later, and wins.
                argv = ["--max-batch-size", str(DEFAULT_MAX_BATCH), *argv]
        with _override_globals(module, _get_overrides(module, command, options)):
            original(argv)
    except OmniQuantError as error:
        sys.exit(f"error: {error}")


def _check_model_argument(command: str, model: str | None, options: argparse.Namespace) -> None:
    if model is None:
        return
    path = Path(model)
    if command in ("chat", "serve"):
        if path.is_dir():
            check_artifacts(path, options.model_lib)
    elif command == "compile" and (path.is_dir() or path.name == CHAT_CONFIG_FILE):
        check_chat_config(path if path.is_dir() else path.parent)
    elif parse_omniquant_scheme(options.quantization) or (
        options.quantization and is_checkpoint(path)
    ):
        from mlc_llm.model import MODEL_PRESETS

        is_local = not model.startswith(("HF://", "http")) and model not in MODEL_PRESETS
        if is_local and "model_config" not in read_json_or_empty(path):
            check_source_model(path, options.quantization)


def _get_overrides(
    module: ModuleType, command: str, options: argparse.Namespace | None
) -> dict[str, Any]:
    """Returns the globals of ``module`` to replace while the command runs."""
    if options is None:
        return {}
    if command == "compile":
        return {"compile": partial(_compile_with_opt_argument, module.compile, options.opt)}
    if not parse_omniquant_scheme(options.quantization):
        return {}
    if command not in ("gen_config", "convert_weight"):
        return {}
    overrides: dict[str, Any] = {
        "detect_model_type": partial(
            _detect_model_type, module.detect_model_type, options.quantization
        )
    }
    if command == "gen_config":
        overrides["CONV_TEMPLATES"] = [AUTO_TEMPLATE, *module.CONV_TEMPLATES]
    else:
        # Our conversion runs in NumPy and finds its own files. MLC-LLM would start a subprocess
        # for each kind of device, and would load a single safetensors file completely in order
        # to write an index into the model's directory.
        overrides["detect_device"] = str
        overrides["detect_weight"] = lambda path, _config, kind: (path, kind)
    return overrides


def _detect_model_type(
    original: Callable[..., Any], quantization: str, model_type: str, config: Path
) -> Any:
    """MLC-LLM's names differ from transformers' for some models, and it may lack the model."""
    # Imported here, so that built-in schemes start without the kernel builders.
    from mlc_plugin.corrections.base import get_model_entry
    from mlc_plugin.model import make_model_entry

    if model_type == "auto" and (architecture := check_source_model(config, quantization)):
        return get_model_entry(make_model_entry(architecture).name)
    return original(model_type, config)


def _compile_with_opt_argument(
    original: Callable[..., None], opt_argument: str | None, **arguments: Any
) -> None:
    token = OPT_ARGUMENT.set(opt_argument)
    try:
        original(**arguments)
    finally:
        OPT_ARGUMENT.reset(token)


@contextmanager
def _override_globals(module: ModuleType, overrides: dict[str, Any]) -> Iterator[None]:
    namespace = vars(module)
    originals = {name: namespace[name] for name in overrides}
    namespace.update(overrides)
    try:
        yield
    finally:
        namespace.update(originals)


def _find_first_positional(argv: Sequence[str]) -> str | None:
    is_option_value = False
    for argument in argv:
        is_option = argument.startswith("-")
        if not is_option and not is_option_value:
            return argument
        is_option_value = (
            is_option and "=" not in argument and not argument.startswith(_BOOLEAN_FLAG_PREFIXES)
        )
    return None


def _parse_options(argv: Sequence[str]) -> argparse.Namespace | None:
    """Returns the options that the plugin needs, or None if MLC-LLM will reject ``argv``."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--help", "-h", action="store_true")
    # Without its own entry, --mode would be parsed as an abbreviation of --model-lib.
    for option in ("--quantization", "--opt", "--model-lib", "--mode"):
        parser.add_argument(option)
    try:
        return parser.parse_known_args(argv)[0]
    except argparse.ArgumentError:
        return None
