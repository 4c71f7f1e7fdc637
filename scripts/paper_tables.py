"""Tables 1 and 2 of the OmniQuant paper for any model: python -m scripts.paper_tables MODEL -o DIR

The checkpoints stay in DIR, so the same command resumes after an interruption.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from tabulate import tabulate

import omniquant
from omniquant import OmniQuantError, Scheme
from omniquant.calibration.config import build_calibration_config, parse_set_assignments
from omniquant.evaluation.task_scores import select_accuracies
from omniquant.utils.paths import get_public_name
from scripts.cli import run_command
from scripts.paper_results import ACCURACY, FULL_PRECISION, PERPLEXITY

SCHEMES = ("w2", "w2g128", "w2g64", "w3", "w3g128", "w4", "w4g128", "w6a6", "w4a4")
_WEIGHT_RECIPES, _ACTIVATION_RECIPES = ("rtn", "gptq", "paper"), ("smoothquant", "paper")
_PAPER_SEQ_LEN = 2048

Row = tuple[str, str]
"""A scheme and a recipe."""


@dataclass(frozen=True)
class Experiment:
    """The options of ``main`` that all rows share."""

    model: str
    output: Path
    calibration_data: str
    samples: int | None
    seq_len: int | None
    settings: dict[str, str]
    """The ``--set`` overrides, which apply only to the recipe ``paper``."""
    data: str
    windows: int | None
    tasks: Sequence[str]
    limit: int | None
    device: str
    published: str
    """The model's key in ``PERPLEXITY`` and ``ACCURACY``."""

    def measure_tables(self, schemes: Sequence[Scheme]) -> str:
        """Calibrates and evaluates each of ``schemes``, and returns both tables as Markdown."""
        weight_rows = [
            (scheme.name, recipe)
            for scheme in schemes
            if not scheme.activations
            for recipe in _WEIGHT_RECIPES
        ]
        activation_rows = [
            (scheme.name, recipe)
            for scheme in schemes
            if scheme.activations
            for recipe in _ACTIVATION_RECIPES
        ]
        for scheme, recipe in weight_rows + activation_rows:
            settings = self._get_settings(recipe)
            build_calibration_config(
                self.model, scheme, recipe, self.samples, self.seq_len, 0, settings
            )
        # The full-precision row comes first, to reject bad text or tasks before any calibration.
        fp_cells = self._measure_row(FULL_PRECISION, self.tasks if activation_rows else ())
        sections = []
        if weight_rows:
            rows = [fp_cells, *(self._measure_row(row, ()) for row in weight_rows)]
            sections += ["## Table 1: weights only", _format_table(rows)]
        if activation_rows:
            rows = [fp_cells, *(self._measure_row(row, self.tasks) for row in activation_rows)]
            sections += ["## Table 2: weights and activations, simulated", _format_table(rows)]
        note = (
            f"Perplexity is on {get_public_name(self.data)}. Accuracy is in percent: acc_norm "
            "where a task has it, otherwise acc. In parentheses: the paper's result, on all of "
            "WikiText-2 and of each task."
        )
        return "\n\n".join([*sections, note])

    def _measure_row(self, row: Row, tasks: Sequence[str]) -> dict[str, str]:
        model = self.model if row == FULL_PRECISION else self._calibrate_model(*row)
        evaluation = omniquant.eval(
            model, self.data, windows=self.windows, seq_len=self.seq_len, device=self.device
        )
        cells = {"Scheme": row[0], "Recipe": row[1]}
        published = PERPLEXITY.get(self.published, {}).get(row)
        cells["Perplexity"] = _format_cell(evaluation.perplexity, published)
        accuracies = ACCURACY.get(self.published, {}).get(row, {})
        scores = tasks and omniquant.tasks(model, tasks, limit=self.limit, device=self.device)
        for task, score in select_accuracies(scores or ()).items():
            column = "Mean" if task == "paper" else task
            cells[column] = _format_cell(100 * score.value, accuracies.get(task))
        return cells

    def _calibrate_model(self, scheme: str, recipe: str) -> Path:
        # As in the paper, the embedding and LM head stay in 16 bits, and all recipes get one text.
        name = f"{scheme.replace('_h16', '')}_h16"
        architecture = build_calibration_config(self.model, name, "rtn", None, None, 0).architecture
        return omniquant.quantize(
            self.model,
            name,
            self.output / f"{scheme}-{recipe}",
            data=self.calibration_data,
            samples=self.samples,
            seq_len=self.seq_len or min(_PAPER_SEQ_LEN, architecture.max_positions),
            recipe=recipe,
            settings=self._get_settings(recipe),
            device=self.device,
        ).path

    def _get_settings(self, recipe: str) -> dict[str, str]:
        return self.settings if recipe == "paper" else {}


def _format_cell(measured: float, published: float | None) -> str:
    return f"{measured:,.2f}" + ("" if published is None else f" ({published:,.2f})")


def _format_table(rows: Sequence[dict[str, str]]) -> str:
    header = list(rows[-1])
    cells = [[row[column] for column in header] for row in rows]
    return tabulate(cells, header, "github", disable_numparse=True)


def _get_published_model_name(model: str, requested_name: str | None) -> str:
    if requested_name is None:
        return Path(model).name.lower().removesuffix("-hf")
    if requested_name.lower() not in PERPLEXITY:
        raise OmniQuantError(
            f"No published results for {requested_name}; use one of {', '.join(PERPLEXITY)}."
        )
    return requested_name.lower()


def main(
    model: Annotated[str, typer.Argument(help="A full-precision model's path or hub name.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The directory for checkpoints.")],
    schemes: Annotated[
        list[str] | None, typer.Option("-q", help="Repeatable.", show_default="the paper's nine")
    ] = None,
    calibration_data: str = "wikitext2",
    samples: int | None = None,
    seq_len: Annotated[int | None, typer.Option(help="For calibration and perplexity.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", help="NAME=VALUE for the recipe paper.")
    ] = None,
    data: Annotated[str, typer.Option(help="The text for perplexity.")] = "wikitext2",
    windows: int | None = None,
    tasks: Annotated[
        list[str] | None,
        typer.Option(
            "--task", help="A name or a file. Repeatable.", show_default="the paper's six"
        ),
    ] = None,
    limit: Annotated[int | None, typer.Option(help="Examples of each task.")] = None,
    device: str = "auto",
    published: Annotated[
        str | None,
        typer.Option(help=f"One of {', '.join(PERPLEXITY)}.", show_default="by the model's name"),
    ] = None,
) -> None:
    """Reproduce Tables 1 and 2 of the OmniQuant paper for MODEL."""
    experiment = Experiment(
        model=model,
        output=output,
        calibration_data=calibration_data,
        samples=samples,
        seq_len=seq_len,
        settings=parse_set_assignments(assignments or ()),
        data=data,
        windows=windows,
        tasks=tasks or ["paper"],
        limit=limit,
        device=device,
        published=_get_published_model_name(model, published),
    )
    print(experiment.measure_tables([Scheme.parse(name) for name in schemes or SCHEMES]))


if __name__ == "__main__":
    run_command(main)
