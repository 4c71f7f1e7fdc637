"""``omniquant compare``."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import omniquant
from omniquant.cli import options
from omniquant.cli.output import format_cell, print_stderr_note, print_table
from omniquant.errors import OmniQuantError
from omniquant.evaluation.formatting import SIMULATION_NOTE


def compare(
    model: options.EvaluatedModel,
    rival: Annotated[str, typer.Argument(help="The model to compare it with.")],
    questions: Annotated[
        Path,
        typer.Option(help="A text file with one question per line, or records with several turns."),
    ],
    judge_url: Annotated[
        str,
        typer.Option(
            help="Base URL of an OpenAI-compatible API, ending in /v1. "
            "The API key is read from OMNIQUANT_JUDGE_KEY."
        ),
    ],
    judge_model: Annotated[str, typer.Option(help="Name of the judge model at --judge-url.")],
    max_tokens: Annotated[int, typer.Option(help="Maximum number of tokens in an answer.")] = 512,
    backend: options.Backend = None,
    device: options.Device = "auto",
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON object, with answers and verdicts.")
    ] = False,
) -> None:
    """Compare two models' answers with a judge model, which sees each pair in both orders."""
    result = omniquant.compare(
        model,
        rival,
        questions,
        judge_url=judge_url,
        judge_model=judge_model,
        max_tokens=max_tokens,
        backend=backend,
        device=device,
    )
    if as_json:
        print(json.dumps(asdict(result)))
    else:
        print_table(
            [
                ("model-judged by", result.judge),
                ("win rate", format_cell(result.win_rate, result.win_rate_stderr, ".1%") or "none"),
                ("wins, ties, losses", f"{result.wins}, {result.ties}, {result.losses}"),
                ("questions", result.rounds[-1].question_index + 1),
                ("turns", len(result.rounds)),
                ("cut by --max-tokens", sum(round_.is_truncated for round_ in result.rounds)),
                ("order-dependent", result.order_dependent),
                ("unjudged", result.unjudged),
            ]
        )
        print_stderr_note(result.judged_questions, "questions")
        if result.simulated:
            print(SIMULATION_NOTE)
    if result.win_rate is None:
        raise OmniQuantError(
            f"The judge {judge_model} gave both verdicts for no question; "
            "pass --json to see its replies."
        )
