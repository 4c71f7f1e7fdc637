"""Prints a Markdown table that compares models on MLC-LLM with their full-precision model."""

from pathlib import Path
from typing import Annotated

import typer

import omniquant
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.compiler.mlc_artifacts import read_weight_records
from omniquant.evaluation.formatting import format_metric
from omniquant.evaluation.model_spec import ModelSpec


def main(
    model: Annotated[str, typer.Argument(help="The full-precision model.")],
    entries: Annotated[list[str], typer.Argument(help="Checkpoints, or MLC-LLM scheme names.")],
    data: str = "wikitext2",
    windows: int = 4,
    seq_len: int = 128,
    device: str = "auto",
) -> None:
    """Evaluate each of ENTRIES on MLC-LLM against MODEL, and print its row when it finishes."""
    print("| Scheme | Weight bytes | Perplexity | KL | KL, 99th percentile | Top-1 agreement |")
    print("|---|--:|--:|--:|--:|--:|")
    for entry in entries:
        source, upstream_scheme = (entry, None) if is_checkpoint(entry) else (model, entry)
        directory = ModelSpec.open(source, "mlc", device, upstream_scheme).get_mlc_directory()
        weight_bytes = sum(record["nbytes"] for record in read_weight_records(directory).values())
        result = omniquant.eval(
            directory, data, windows=windows, seq_len=seq_len, baseline=model, device=device
        )
        cells = (
            f"`{entry}`" if upstream_scheme else _format_label(Path(entry)),
            f"{weight_bytes:,}",
            format_metric(result.perplexity, result.perplexity_stderr, ".1f"),
            format_metric(result.kl, result.kl_stderr, ".3f"),
            f"{result.kl_p99:.2f}",
            format_metric(result.top1, result.top1_stderr, ".1%"),
        )
        print(f"| {' | '.join(cells)} |", flush=True)
    perplexity = format_metric(result.baseline_perplexity, result.baseline_perplexity_stderr, ".1f")
    print(f"| Full precision, in PyTorch | | {perplexity} | | | |")


def _format_label(directory: Path) -> str:
    checkpoint = Checkpoint.open(directory)
    return f"`{checkpoint.scheme.mlc_name}`, recipe `{checkpoint.manifest.recipe}`"


if __name__ == "__main__":
    typer.run(main)
