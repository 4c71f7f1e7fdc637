"""Writes the table as JSON and Markdown, with the paper's results next to the measured ones."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from tabulate import tabulate

from omniquant.scheme import MLC_PREFIX
from omniquant.utils.atomic import write_file_atomically
from scripts.table3 import paper
from scripts.table3.cases import CaseResult, Workload


def get_device_name(results: Sequence[CaseResult]) -> str:
    """Returns the name of the device that ``results`` were measured on."""
    measurements = (result.measurement for result in results if result.measurement)
    return next((measurement.device for measurement in measurements), "no device")


def format_paper_label(results: Sequence[CaseResult]) -> str:
    """Returns the label of the paper's results, which says so if they are from another GPU."""
    device_name = get_device_name(results)
    is_same_gpu = "A100" in device_name and "80G" in device_name
    return f"paper, {paper.GPU_NAME}" + ("" if is_same_gpu else " (another GPU)")


def get_published_result(result: CaseResult) -> paper.PublishedResult | None:
    """Returns the paper's result for the same shape and scheme, if it has one."""
    return paper.RESULTS.get((result.shape, result.scheme.removeprefix(MLC_PREFIX)))


def _format_row(result: CaseResult) -> list[str]:
    measured = [str(result.absence).replace("|", "/"), "", "", ""]
    if measurement := result.measurement:
        measured = [
            f"{measurement.weight_bytes / paper.GIB:.2f}",
            f"{measurement.running_bytes / paper.GIB:.2f}",
            f"{measurement.decode_tok_s:.1f}",
            f"{1000 * measurement.first_token_s:.1f}",
        ]
    published = " / ".join(map(str, get_published_result(result) or ()))
    if not published and result.shape in paper.SHAPES and result.scheme in paper.SCHEMES:
        published = "out of memory"
    return [result.shape, result.scheme, result.runner, *measured, published]


def format_markdown(results: Sequence[CaseResult], workload: Workload) -> str:
    """Returns the content of table3.md."""
    header = [
        *("Model", "Scheme", "Backend", "Weights, GiB", "Running, GiB", "tok/s", "First token, ms"),
        f"Weights / running / tok/s in the {format_paper_label(results)}",
    ]
    table = tabulate(list(map(_format_row, results)), header, "github", disable_numparse=True)
    return (
        f"# Table 3 on {get_device_name(results)}\n\n"
        f"{workload.tokens} tokens generated after a prompt of {workload.prompt_tokens}; the paper "
        f"generates {paper.GENERATED_TOKENS}. The built-in runtime uses random weights.\n\n"
        f"{table}\n"
    )


def write_report(results: Sequence[CaseResult], workload: Workload, output_directory: Path) -> None:
    """Writes table3.json and table3.md into ``output_directory``."""
    rows = [
        result.model_dump()
        | {"paper": published._asdict() if (published := get_published_result(result)) else None}
        for result in results
    ]
    content = asdict(workload) | {
        "card": get_device_name(results),
        "paper_card": paper.GPU_NAME,
        "cells": rows,
    }
    with write_file_atomically(output_directory / "table3.json") as path:
        path.write_text(json.dumps(content, indent=1), encoding="utf-8")
    with write_file_atomically(output_directory / "table3.md") as path:
        path.write_text(format_markdown(results, workload), encoding="utf-8")
