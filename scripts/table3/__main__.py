"""Measures memory and speed for the models and schemes of the paper's Table 3."""

import shlex
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import typer

from omniquant.benchmark.bench import check_workload
from omniquant.benchmark.model_presets import get_preset
from omniquant.compiler.weight_formats import get_scheme_name, parse_scheme
from omniquant.errors import OmniQuantError
from omniquant.runtime.devices import find_device
from omniquant.utils.progress import logger
from scripts.cli import run_command
from scripts.table3 import paper, report
from scripts.table3.cases import (
    CaseResult,
    Workload,
    measure_builtin_case,
    measure_mlc_case,
    read_mlc_scheme,
)
from scripts.table3.plot import write_plot

_DEFAULT_SHAPES = (*paper.SHAPES, "llama-3-8b")

Case = Callable[[], CaseResult]


def _make_builtin_cases(
    shapes: Sequence[str], schemes: Sequence[str], workload: Workload
) -> list[Case]:
    scheme_names = [get_scheme_name(parse_scheme(name)) for name in schemes]
    cases: list[Case] = []
    for shape in map(str.lower, shapes):
        get_preset(shape, workload.tokens)
        cases += [partial(measure_builtin_case, shape, name, workload) for name in scheme_names]
    return cases


def _make_mlc_case(option_value: str, python: str, workload: Workload) -> Case:
    values = shlex.split(option_value)
    if len(values) not in (2, 3):
        raise OmniQuantError(f"--mlc takes SHAPE DIRECTORY [LIBRARY]; got {option_value!r}.")
    if not shutil.which(python):
        raise OmniQuantError(f"--mlc-python {python} is not executable; pass MLC-LLM's Python.")
    directory, library = Path(values[1]), Path(values[2]) if values[2:] else None
    read_mlc_scheme(directory)
    return partial(measure_mlc_case, values[0].lower(), directory, library, python, workload)


def measure_table(
    output: Annotated[Path, typer.Option("--output", "-o", help="A directory.")] = Path(
        "out/table3"
    ),
    shapes: Annotated[
        list[str] | None,
        typer.Option("--shape", help="Repeatable.", show_default=", ".join(_DEFAULT_SHAPES)),
    ] = None,
    schemes: Annotated[
        list[str] | None,
        typer.Option("-q", help="A scheme. Repeatable.", show_default=", ".join(paper.SCHEMES)),
    ] = None,
    tokens: Annotated[int, typer.Option(help="Tokens to generate.")] = paper.GENERATED_TOKENS,
    prompt_tokens: int = 128,
    repeats: int = 3,
    device: str = "auto",
    mlc_models: Annotated[
        list[str] | None,
        typer.Option(
            "--mlc",
            metavar="SHAPE DIRECTORY [LIBRARY]",
            help="Also time this MLC-LLM model, in the rows of SHAPE. Repeatable.",
        ),
    ] = None,
    mlc_python: Annotated[str, typer.Option(help="A Python that has MLC-LLM.")] = sys.executable,
) -> None:
    """Measure memory and speed for the models and schemes of the paper's Table 3."""
    # Every argument is validated before the first case, because the cases take hours.
    check_workload(tokens, prompt_tokens, repeats)
    find_device(device)
    workload = Workload(tokens, prompt_tokens, repeats, device)
    cases = _make_builtin_cases(shapes or _DEFAULT_SHAPES, schemes or paper.SCHEMES, workload)
    cases += [_make_mlc_case(value, mlc_python, workload) for value in mlc_models or ()]

    output.mkdir(parents=True, exist_ok=True)
    results = []
    for measure_case in cases:
        results.append(result := measure_case())
        logger.info(f"{result.shape} at {result.scheme}: {result.absence or 'measured'}.")
        report.write_report(results, workload, output)
    write_plot(results, output / "table3.png")
    print(report.format_markdown(results, workload))
    if any(str(result.absence).startswith("failed") for result in results):
        raise OmniQuantError("Some cases failed; see the table for the causes.")


def join_mlc_values(argv: Sequence[str]) -> list[str]:
    """Quotes the values after each ``--mlc`` into one, because typer has no variadic options."""
    joined, index = [], 0
    while index < len(argv):
        joined.append(argv[index])
        index += 1
        if joined[-1] == "--mlc":
            values = list(takewhile(lambda value: not value.startswith("-"), argv[index:]))
            joined.append(shlex.join(values))
            index += len(values)
    return joined


def main() -> None:
    """Runs ``measure_table`` with the command line's options."""
    run_command(measure_table, join_mlc_values(sys.argv[1:]))


if __name__ == "__main__":
    main()
