"""``omniquant report``."""

from pathlib import Path
from typing import Annotated

import typer

import omniquant
from omniquant.cli import options


def report(
    checkpoints: Annotated[
        list[str], typer.Argument(help="One or more checkpoints of the same model.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The output HTML file.")] = Path(
        "report.html"
    ),
    baseline: Annotated[
        str | None,
        typer.Option(help="The full-precision model.", show_default="the checkpoints' source"),
    ] = None,
    verify_baseline: Annotated[
        bool, typer.Option(help="Require the baseline to have the checksum in the checkpoints.")
    ] = True,
    data: Annotated[
        list[str] | None,
        typer.Option(
            help="Evaluation data, as for eval. Use held-out conversations for a chat model.",
            show_default="self",
        ),
    ] = None,
    windows: options.SampleCount = None,
    seq_len: options.SequenceLength = None,
    questions: Annotated[
        Path | None,
        typer.Option(
            help="Questions for the sample answers: one per line, or JSON Lines.",
            show_default="three built-in questions",
        ),
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(help="Maximum number of tokens in a sample answer.")
    ] = 96,
    tasks: Annotated[
        list[str] | None,
        typer.Option("--task", help="A task name or file, as for tasks. May be repeated."),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(help="Evaluate only the first N examples of each task.", show_default="all"),
    ] = None,
    chat_template: Annotated[
        bool, typer.Option("--chat-template", help="Send the tasks' prompts as user turns.")
    ] = False,
    speed: Annotated[
        bool, typer.Option(help="Benchmark the models on the built-in runtime.")
    ] = True,
    backend: Annotated[
        str | None,
        typer.Option(
            help="The backend for the checkpoints: tvm, mlc or torch.",
            show_default="tvm if it supports them all, otherwise torch",
        ),
    ] = None,
    device: options.Device = "auto",
) -> None:
    """Write an HTML report with a verdict, and a model card."""
    from omniquant.evaluation.report.verdict import build_verdict

    report_data = omniquant.report(
        checkpoints,
        output,
        baseline=baseline,
        verify_baseline=verify_baseline,
        data=data or "self",
        windows=windows,
        seq_len=seq_len,
        questions=questions,
        max_tokens=max_tokens,
        tasks=tasks or (),
        limit=limit,
        chat_template=chat_template,
        speed=speed,
        backend=backend,
        device=device,
    )
    for result in report_data.checkpoints:
        print(f"{result.name}: {build_verdict(report_data, result).headline}")
    print(f"Wrote {output}")
