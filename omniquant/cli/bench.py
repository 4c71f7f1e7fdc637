"""``omniquant bench``."""

import json
from typing import Annotated

import typer

from omniquant.cli.options import Device
from omniquant.cli.output import print_table
from omniquant.utils.toolchain import load_tvm_without_torch


def bench(
    model: Annotated[
        str | None,
        typer.Argument(help="A checkpoint, a compiled model directory or a full-precision model."),
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option(help="A model preset with random weights: tinyllama-1.1b, llama-7b, ..."),
    ] = None,
    schemes: Annotated[
        list[str] | None,
        typer.Option(
            "--quantization",
            "-q",
            help="A scheme, or fp16. Repeatable.",
            show_default="the model's; w4g128, w3g128 and w2g128 for --shape",
        ),
    ] = None,
    tokens: Annotated[int, typer.Option(help="Number of tokens to generate.")] = 128,
    prompt_tokens: Annotated[int, typer.Option(help="Prompt length in tokens.")] = 128,
    repeats: Annotated[int, typer.Option(help="Number of runs; the median is reported.")] = 3,
    device: Device = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """Measure memory use and tokens per second on the built-in runtime."""
    load_tvm_without_torch()
    from omniquant.benchmark.bench import bench

    results = bench(
        model,
        shape=shape,
        schemes=schemes or (),
        tokens=tokens,
        prompt_tokens=prompt_tokens,
        repeats=repeats,
        device=device,
    )
    if as_json:
        print(json.dumps([result.model_dump() for result in results]))
        return
    rows = [
        (
            result.scheme,
            f"{result.weight_bytes / 2**30:.3f}",
            f"{result.running_bytes / 2**30:.3f}",
            f"{result.decode_tok_s:.1f}",
            f"{result.prefill_tok_s:.1f}",
        )
        for result in results
    ]
    header = ("scheme", "weights GiB", "running GiB", "decode tok/s", "prefill tok/s")
    print_table(rows, header, right_align_values=True)
