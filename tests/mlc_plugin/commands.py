"""Runs MLC-LLM's commands on tiny models."""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

needs_mlc = pytest.mark.skipif(
    importlib.util.find_spec("mlc_llm") is None, reason="MLC-LLM is not installed"
)
REPOSITORY_ROOT = Path(__file__).parents[2]
# Given an index, MLC-LLM does not start a subprocess to detect the device.
CPU = "cpu:0"
A100 = "nvidia/nvidia-a100"


def run_mlc(command, *arguments):
    """Runs a command in this process, which saves importing MLC-LLM each time."""
    importlib.import_module(f"mlc_llm.cli.{command}").main(list(map(str, arguments)))


def run_mlc_subprocess(*arguments, stdin="", **environment):
    return subprocess.run(
        [sys.executable, "-m", "mlc_llm", *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | environment,
        timeout=900,
    )


def get_mlc_error(command, *arguments):
    """Runs a command that must fail with a one-line error, and returns that line."""
    with pytest.raises(SystemExit) as exit_info:
        run_mlc(command, *arguments)
    message = exit_info.value.code
    assert message.startswith("error: ")
    assert "\n" not in message
    return message


def make_config_arguments(model, quantization, output_directory, template="chatml"):
    options = ("--quantization", quantization, "--conv-template", template)
    return model, *options, "-o", output_directory


def convert_checkpoint(checkpoint, output_directory, *config_options):
    quantization = checkpoint.scheme.mlc_name
    run_mlc(
        "convert_weight", checkpoint.path, "--quantization", quantization, "-o", output_directory
    )
    arguments = make_config_arguments(checkpoint.path, quantization, output_directory)
    run_mlc("gen_config", *arguments, *config_options)
    return output_directory


def compile_for_cpu(directory):
    run_mlc("compile", directory, "--device", CPU, "-o", directory / "cpu.so")
    return directory / "cpu.so"


def compile_with_builder(directory, device, build, opt="O2", **overrides):
    """Runs ``mlc_llm compile`` with the build function ``build``, and returns its result.

    ``build`` takes the module, MLC-LLM's ``CompileArgs`` and the pipeline.
    """
    from mlc_llm.interface import compile as compiler
    from mlc_llm.model import MODELS
    from mlc_llm.quantization import QUANTIZATION
    from mlc_llm.support.auto_target import detect_target_and_host

    results, config = [], read_chat_config(directory)
    compiler.compile(
        config,
        QUANTIZATION[config["quantization"]],
        MODELS[config["model_type"]],
        detect_target_and_host(device)[0],
        compiler.OptimizationFlags.from_str(opt),
        lambda module, arguments, pipeline: results.append(build(module, arguments, pipeline)),
        "",
        directory / "unused",
        compiler.ModelConfigOverride(**overrides),
    )
    return results[0]


def trace_model(directory, device=CPU, **overrides):
    """Returns the Relax module that ``mlc_llm compile`` exports, before any pass."""
    with patch("mlc_llm.interface.compile._report_memory_usage"):
        return compile_with_builder(directory, device, lambda module, *_: module, **overrides)


def lower_module(module, _arguments, pipeline):
    """A build function that returns the input of code generation."""
    return pipeline(module)


def build_executable(module, arguments, pipeline):
    """A build function that does not link, for which some targets need their vendor's tools."""
    from tvm import relax

    return relax.build(module, arguments.target, relax_pipeline=pipeline)


def read_chat_config(directory):
    return json.loads((directory / "mlc-chat-config.json").read_text())


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))
