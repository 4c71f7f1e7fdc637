"""Patches ``mlc_llm compile``."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from tvm.relax.pipeline import PIPELINE_MAP

from mlc_plugin.artifact_checks import format_config_command
from mlc_plugin.compile_options import (
    OPT_ARGUMENT,
    check_cuda_architectures,
    limit_context_for_flashinfer,
    restrict_optimization_flags,
)
from mlc_plugin.model import make_model_entry
from mlc_plugin.patches.wrap import wrap_function
from mlc_plugin.pipeline import CURRENT_ARCHITECTURE, build_pipeline
from omniquant.architecture import Architecture
from omniquant.compiler.mlc_artifacts import (
    SCHEME_KEY,
    parse_omniquant_scheme,
    parse_stored_architecture,
)
from omniquant.compiler.support import check_deployable, check_runs_on_cpu
from omniquant.errors import OmniQuantError


def extend(module: ModuleType) -> None:
    """Wraps ``mlc_llm.interface.compile.compile`` and the Relax pipeline that it uses."""
    PIPELINE_MAP["mlc_llm"] = partial(build_pipeline, PIPELINE_MAP["mlc_llm"])
    wrap_function(module, "compile", _compile_model)


def _compile_model(original: Callable[..., None], **arguments: Any) -> None:
    quantization, config = arguments["quantization"].name, arguments["config"]
    config_scheme = config.get(SCHEME_KEY, quantization)
    if config_scheme != quantization and (
        parse_omniquant_scheme(quantization) or parse_omniquant_scheme(config_scheme)
    ):
        raise OmniQuantError(
            f"The config is for {config_scheme}, not {quantization}; omit --quantization, "
            f"or run {format_config_command(quantization, 'DIR')}."
        )
    if scheme := parse_omniquant_scheme(quantization, config.get("model_config")):
        if scheme.needs_formats:
            raise OmniQuantError(
                f"The config lacks the formats of {quantization}; run "
                f"{format_config_command(quantization, 'DIR')}, and compile DIR."
            )
        arguments["quantization"] = replace(arguments["quantization"], scheme=scheme)
        architecture, target = _parse_architecture(config, quantization), arguments["target"]
        check_deployable(architecture, scheme, for_mlc_llm=True)
        if target.kind.name == "llvm":
            check_runs_on_cpu(architecture)
        check_cuda_architectures(target)
        arguments["opt"] = restrict_optimization_flags(
            arguments["opt"], OPT_ARGUMENT.get(), architecture, target.kind.name == "cuda"
        )
        if arguments["opt"].flashinfer:
            arguments["overrides"] = limit_context_for_flashinfer(
                arguments["overrides"], config, architecture
            )
        arguments["model_type"] = make_model_entry(architecture, arguments["model_type"].name)
        CURRENT_ARCHITECTURE.set(architecture)
    original(**arguments)


def _parse_architecture(config: Mapping[str, Any], quantization: str) -> Architecture:
    if "model_config" not in config:  # MLC-LLM also compiles from a model's own config.json.
        return Architecture.from_config(config)
    if (architecture := parse_stored_architecture(config["model_config"])) is None:
        raise OmniQuantError(
            "The config was edited or is of another release; run "
            f"{format_config_command(quantization, 'DIR')}."
        )
    return architecture
