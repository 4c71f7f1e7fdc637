"""``omniquant eval``."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

import omniquant
from omniquant.cli import options
from omniquant.cli.output import format_cell, print_stderr_note, print_table
from omniquant.evaluation.formatting import SIMULATION_NOTE
from omniquant.evaluation.results import Evaluation, TokenMetrics, WorstCase

_MAX_PROMPT_CHARACTERS = 80


def eval(
    model: options.EvaluatedModel,
    data: options.EvaluationData,
    windows: options.SampleCount = None,
    seq_len: options.SequenceLength = None,
    baseline: Annotated[
        str | None, typer.Option(help="A model to measure KL and top-1 agreement against.")
    ] = None,
    backend: options.Backend = None,
    device: options.Device = "auto",
    quantization: options.UpstreamScheme = None,
    model_lib: options.ModelLib = None,
    blockwise: options.Blockwise = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure perplexity, and KL divergence from a baseline."""
    result = omniquant.eval(
        model,
        data,
        windows=windows,
        seq_len=seq_len,
        baseline=baseline,
        backend=backend,
        device=device,
        quantization=quantization,
        model_lib=model_lib,
        blockwise=blockwise,
    )
    if as_json:
        print(json.dumps(asdict(result)))
        return
    header = ("", "all tokens", "assistant's tokens") if result.assistant else ()
    print_table(_format_rows(result), header)
    print_stderr_note((result.assistant or result).independent_samples)
    if result.baseline_is_source is False:
        print(
            f"The baseline is not the model that {model} was quantized from: its checksum differs."
        )
    if result.simulated:
        print(SIMULATION_NOTE)
    if result.worst:
        print("\nWorst conversations, on the assistant's tokens:")
    for case in result.worst:
        print(_format_case(case))


def _format_rows(result: Evaluation) -> list[tuple[str, ...]]:
    """Returns a label and a value per row, and the assistant's value if there is one."""
    columns = [_format_metrics(metrics) for metrics in (result, result.assistant) if metrics]
    rows = [(label, *(column[label] for column in columns)) for label in columns[0]]
    rows.append(("samples", f"{result.windows:,}"))
    if result.conversations:
        rows.append(("conversations", f"{result.conversations:,}"))
    if result.truncated:
        rows.append(("conversations truncated", f"{result.truncated:,}"))
    length_label = "longest sample" if result.conversations else "sequence length"
    return [*(row for row in rows if row[1]), (length_label, f"{result.seq_len:,}")]


def _format_metrics(metrics: TokenMetrics) -> dict[str, str]:
    return {
        "perplexity": format_cell(metrics.perplexity, metrics.perplexity_stderr, ".3f"),
        "baseline perplexity": format_cell(
            metrics.baseline_perplexity, metrics.baseline_perplexity_stderr, ".3f"
        ),
        "KL, mean": format_cell(metrics.kl, metrics.kl_stderr, ".4g"),
        "KL, 99th percentile": format_cell(metrics.kl_p99, None, ".4g"),
        "top-1 agreement": format_cell(metrics.top1, metrics.top1_stderr, ".2%"),
        "tokens scored": f"{metrics.tokens:,}",
    }


def _format_case(case: WorstCase) -> str:
    """Quotes the texts with ``repr``, which escapes line breaks and terminal control codes."""
    metric = f"perplexity {case.perplexity:.3f}" if case.kl is None else f"KL {case.kl:.4g}"
    lines = [f"{case.location}: {metric} over {case.tokens:,} tokens"]
    if prompt := case.prompt:
        ellipsis = "..." if len(prompt) > _MAX_PROMPT_CHARACTERS else ""
        lines.append(f"  prompt       {prompt[:_MAX_PROMPT_CHARACTERS]!r}{ellipsis}")
    position = f"after {case.context!r}" if case.context else "at the start of the reply"
    source = "the data has" if case.kl is None else "the baseline predicts"
    prediction = f"the model predicts {case.predicted_token!r}"
    if case.kl is not None and case.predicted_token == case.expected_token:
        prediction = "so does the model, with other probabilities"
    lines.append(f"  worst token  {position}, {source} {case.expected_token!r} and {prediction}")
    encoding = sys.stdout.encoding or "utf-8"
    return "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)
