"""``omniquant plan``."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import omniquant
from omniquant.cli.options import GpuMemory, MaxBatch, MaxSize
from omniquant.cli.output import print_table
from omniquant.utils.sizes import format_size

if TYPE_CHECKING:
    from omniquant.deployment.plan import SchemePlan


def plan(
    model: Annotated[
        str,
        typer.Argument(help="A full-precision model or a checkpoint: a directory or a Hub name."),
    ],
    gpu_memory: GpuMemory = None,
    context: Annotated[
        int | None,
        typer.Option(
            help="Maximum length of a conversation, in tokens.",
            show_default="8192, or the model's limit if that is lower",
        ),
    ] = None,
    max_batch: MaxBatch = None,
    schemes: Annotated[
        list[str] | None,
        typer.Option(
            "--quantization",
            "-q",
            help="A scheme to list. Repeatable.",
            show_default="the checkpoint's, or six from w4g128 to w2g128",
        ),
    ] = None,
    max_size: MaxSize = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """Show each scheme's memory in MLC-LLM, and which schemes fit a GPU.

    It reads only the model's config, and downloads no weights.
    """
    plans = omniquant.plan(
        model,
        gpu_memory=gpu_memory,
        context=context,
        max_batch=max_batch,
        schemes=schemes or (),
        max_size=max_size,
    )
    if as_json:
        print(json.dumps([asdict(scheme_plan) for scheme_plan in plans]))
        return
    header = ["scheme", "weights", "KV cache", "workspace", "total", "prefill chunk"]
    if gpu_memory is not None:
        header += ["fits", "max context"]
    rows = [_format_row(scheme_plan)[: len(header)] for scheme_plan in plans]
    print_table(rows, header, right_align_values=True)
    print(f"\n{_format_conclusion(plans, gpu_memory, max_batch)}")


def _format_row(plan: "SchemePlan") -> list[object]:
    sizes = (plan.weight_bytes, plan.kv_cache_bytes, plan.workspace_bytes, plan.total_bytes)
    fits = "yes" if plan.fits else "no"
    return [plan.scheme, *map(format_size, sizes), plan.prefill_chunk, fits, plan.max_context]


def _format_conclusion(
    plans: list["SchemePlan"], gpu_memory: str | None, max_batch: int | None
) -> str:
    from omniquant.compiler.serving_memory import GPU_MEMORY_UTILIZATION

    requests = f" for each of {max_batch} requests" if (max_batch or 1) > 1 else ""
    summary = f"The sizes are for a context of {plans[0].context} tokens{requests}."
    if gpu_memory is None:
        return f"{summary} Pass --gpu-memory to see what fits. To build:\n{plans[0].command}"
    summary += f" MLC-LLM uses {GPU_MEMORY_UTILIZATION:.0%} of the GPU's {gpu_memory}."
    if best := next((plan for plan in plans if plan.fits), None):
        return f"{summary}\nTo build the first scheme that fits:\n{best.command}"
    if max_context := max(plan.max_context or 0 for plan in plans):
        return f"{summary}\nNo scheme fits; pass --context {max_context} or less."
    return f"{summary}\nNo scheme fits with any context; choose a smaller model or a larger GPU."
