"""``omniquant tasks``."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

import omniquant
from omniquant.cli import options
from omniquant.cli.output import format_cell, print_stderr_note, print_table
from omniquant.evaluation.formatting import SIMULATION_NOTE


def tasks(
    model: options.EvaluatedModel,
    names: Annotated[
        list[str],
        typer.Argument(
            help="Task names such as mmlu, YAML or JSONL task files, or the preset `paper` "
            "(the six tasks of the OmniQuant paper)."
        ),
    ],
    baseline: Annotated[
        str | None, typer.Option(help="A model to score on the same prompts, for the difference.")
    ] = None,
    chat_template: Annotated[
        bool,
        typer.Option("--chat-template", help="Send the prompts as user turns of a conversation."),
    ] = False,
    system: Annotated[
        str | None, typer.Option(help="A system prompt. Implies --chat-template.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(help="Evaluate only the first N examples of each task.", show_default="all"),
    ] = None,
    shots: Annotated[
        int | None, typer.Option(help="Number of few-shot examples.", show_default="the task's")
    ] = None,
    seq_len: Annotated[
        int | None,
        typer.Option(
            help="Truncate longer prompts on the left to N tokens.", show_default="no truncation"
        ),
    ] = None,
    backend: options.Backend = None,
    device: options.Device = "auto",
    quantization: options.UpstreamScheme = None,
    model_lib: options.ModelLib = None,
    blockwise: options.Blockwise = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """Evaluate a model on lm-evaluation-harness tasks."""
    scores = omniquant.tasks(
        model,
        names,
        baseline=baseline,
        chat_template=chat_template,
        system=system,
        limit=limit,
        shots=shots,
        seq_len=seq_len,
        backend=backend,
        device=device,
        quantization=quantization,
        model_lib=model_lib,
        blockwise=blockwise,
    )
    if as_json:
        print(json.dumps(list(map(asdict, scores))))
        return
    rows = []
    for score in scores:
        cells = [format_cell(score.value, score.stderr, ".4f")]
        if baseline is not None:
            cells.append(format_cell(score.baseline_value, score.baseline_stderr, ".4f"))
            cells.append(format_cell(score.difference, score.difference_stderr, "+.4f"))
        rows.append((score.task, score.metric, *cells, score.examples or ""))
    value_columns = ("value",) if baseline is None else ("value", "baseline", "difference")
    print_table(rows, ("task", "metric", *value_columns, "examples"))
    if example_counts := [score.examples for score in scores if score.examples]:
        print_stderr_note(min(example_counts), "examples")
    if any(score.simulated for score in scores):
        print(SIMULATION_NOTE)
