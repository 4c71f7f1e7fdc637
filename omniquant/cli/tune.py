"""``omniquant tune``."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from omniquant.cli.output import print_table


def tune(
    model: Annotated[
        str | None, typer.Argument(help="A checkpoint or a full-precision model.")
    ] = None,
    shape: Annotated[
        str | None, typer.Option(help="A model preset instead of MODEL: llama-7b, llama-3-8b, ...")
    ] = None,
    schemes: Annotated[
        list[str] | None,
        typer.Option(
            "--quantization",
            "-q",
            help="A scheme to tune. Repeatable.",
            show_default="as for bench",
        ),
    ] = None,
    candidates: Annotated[
        int, typer.Option(help="Maximum number of kernel configurations to try per matrix.")
    ] = 8,
    prompt_tokens: Annotated[int, typer.Option(help="The prompt length to tune for.")] = 2048,
    device: Annotated[str, typer.Option(help="cuda or cuda:N.")] = "cuda",
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """Find the fastest CUDA kernel configurations for this GPU and save them for compilation."""
    from omniquant.benchmark.tune import tune

    results = tune(
        model,
        shape=shape,
        schemes=schemes or (),
        candidates=candidates,
        prompt_tokens=prompt_tokens,
        device=device,
    )
    if as_json:
        print(json.dumps([asdict(result) for result in results]))
        return
    rows = [
        (result.shape, token_count, f"{1e6 * default_seconds:.1f}", f"{1e6 * tuned_seconds:.1f}")
        for result in results
        for token_count, default_seconds, tuned_seconds in zip(
            result.tokens, result.default_seconds, result.tuned_seconds, strict=True
        )
    ]
    print_table(rows, ("matrix", "tokens", "default us", "tuned us"), right_align_values=True)
