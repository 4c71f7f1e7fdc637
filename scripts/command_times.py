"""Times each command and its Python function, on a small model and on one ten times as deep.

The models have SmolLM2-135M's hidden size and vocabulary, random weights, and 3 or 30 blocks.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from tabulate import tabulate
from transformers import AutoConfig, AutoModelForCausalLM

import omniquant
from omniquant.checkpoint import Checkpoint
from omniquant.checkpoint.layout import get_layer_formats
from omniquant.models.hub import resolve_model
from omniquant.models.loading import load_model, load_tokenizer
from omniquant.text.sampling import sample_windows
from omniquant.utils.toolchain import override_environment
from scripts.cli import run_command

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_COUNTS = (3, 30)

Timing = tuple[str, float | None, float | None]
"""A label, the seconds of the command, and the seconds of the Python function."""


def time_call(function: Callable[[], object]) -> float:
    """Returns the wall seconds of one call of ``function``."""
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def time_command(program: str, *arguments: object, python: str = sys.executable) -> float:
    """Returns the wall seconds of the console script ``program`` in ``python``'s environment."""
    argv = [str(Path(python).with_name(program)), *map(str, arguments)]
    return time_call(lambda: subprocess.run(argv, check=True, capture_output=True))


def save_random_model(directory: Path, block_count: int) -> Path:
    """Saves ``MODEL`` with ``block_count`` random blocks, and returns ``directory``."""
    source = resolve_model(MODEL)
    config = AutoConfig.from_pretrained(source, num_hidden_layers=block_count)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    load_tokenizer(source).save_pretrained(directory)
    return directory


def read_checkpoint(directory: Path) -> None:
    """Verifies the checkpoint in ``directory``, and unpacks every matrix of its blocks."""
    checkpoint = Checkpoint.open(directory)
    checkpoint.verify()
    for module_name in get_layer_formats(checkpoint.architecture, checkpoint.scheme):
        checkpoint.matrix(module_name)


def measure_timings(
    directory: Path, block_count: int, text: Path, mlc_python: str | None
) -> Iterator[Timing]:
    """Yields each timing for a model of ``block_count`` blocks. Files go into ``directory``."""
    model = save_random_model(directory / "model", block_count)
    checkpoint, compiled = directory / "checkpoint", directory / "compiled"
    time_cli = partial(time_command, "omniquant")
    yield "`--help`", time_cli("--help"), None
    yield (
        "`quantize --recipe rtn`, which is mostly writing",
        time_cli("quantize", model, "-q", "w3g128", "--recipe", "rtn", "-o", checkpoint),
        time_call(lambda: omniquant.quantize(model, "w3g128", directory / "rtn", recipe="rtn")),
    )
    quantize_fast = partial(omniquant.quantize, recipe="fast", data=text, samples=4, seq_len=128)
    seconds = time_call(lambda: quantize_fast(model, "w3g128", directory / "fast"))
    yield "`quantize --recipe fast`, 4 samples of 128", None, seconds
    fp_model, tokenizer = load_model(model, torch.bfloat16, "cpu"), load_tokenizer(model)
    seconds = time_call(lambda: sample_windows(fp_model, tokenizer, 16, 64, 0))
    yield "Generating `self`, 16 samples of 64", None, seconds
    yield "Reading and verifying a checkpoint", None, time_call(lambda: read_checkpoint(checkpoint))

    yield "`compile`, the first time", time_cli("compile", checkpoint, "-o", compiled), None
    yield (
        "`compile`, with the library cached",
        time_cli("compile", checkpoint, "-o", compiled),
        time_call(lambda: omniquant.compile(checkpoint, compiled)),
    )
    omniquant.chat(checkpoint, "Hi", max_tokens=1)
    yield (
        "`chat`, one token and exit",
        time_cli("chat", checkpoint, "--prompt", "Hi", "--max-tokens", 1),
        time_call(lambda: omniquant.chat(checkpoint, "Hi", max_tokens=1)),
    )
    for backend in ("torch", "tvm"):
        eval_flags = ("--data", text, "--windows", 4, "--seq-len", 512, "--backend", backend)
        yield (
            f"`eval --backend {backend}`, 4 samples of 512",
            time_cli("eval", checkpoint, *eval_flags),
            time_call(
                partial(omniquant.eval, checkpoint, text, windows=4, seq_len=512, backend=backend)
            ),
        )
    report_flags = ("--baseline", model, "--data", text, "--windows", 2, "--seq-len", 256)
    seconds = time_cli("report", checkpoint, *report_flags, "-o", directory / "report.html")
    yield "`report`, 2 samples of 256", seconds, None
    if mlc_python:
        arguments = (checkpoint, "--quantization", "omniquant_w3g128", "-o", directory / "mlc")
        seconds = time_command("mlc_llm", "convert_weight", *arguments, python=mlc_python)
        yield "`mlc_llm convert_weight`", seconds, None


def main(
    text: Annotated[Path, typer.Argument(help="A text file of at least 2048 tokens.")],
    mlc_python: Annotated[str | None, typer.Option(help="A Python that has MLC-LLM.")] = None,
) -> None:
    """Time each command and its Python function, on random models of 3 and 30 blocks."""
    timings = []
    for block_count in BLOCK_COUNTS:
        with (
            tempfile.TemporaryDirectory() as directory,
            override_environment(OMNIQUANT_CACHE=str(Path(directory, "cache"))),
        ):
            timings.append(list(measure_timings(Path(directory), block_count, text, mlc_python)))
    rows = [
        [small[0], small[1], large[1], small[2], large[2]]
        for small, large in zip(*timings, strict=True)
    ]
    header = ["Seconds", "Command, 3 blocks", "30 blocks", "Function, 3 blocks", "30 blocks"]
    print(tabulate(rows, header, "github", floatfmt=".2f"))


if __name__ == "__main__":
    run_command(main)
