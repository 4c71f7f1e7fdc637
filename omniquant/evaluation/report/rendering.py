"""Renders the HTML page, and the model card's section on quality. All text is escaped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jinja2

import omniquant
from omniquant.benchmark.worker import Measurement
from omniquant.checkpoint import Checkpoint
from omniquant.compiler.support import is_deployable
from omniquant.evaluation.formatting import format_metric
from omniquant.evaluation.report import charts
from omniquant.evaluation.report.findings import CheckpointResult, Findings, Quality
from omniquant.evaluation.report.verdict import (
    REFERENCE_POINTS,
    build_verdict,
    format_kl,
    is_significant_loss,
)
from omniquant.publishing.markdown import escape_markdown, fence_code
from omniquant.scheme import Scheme


@dataclass(frozen=True)
class _TableRow:
    """A row with a heading. ``cells`` is keyed by column title, and omits empty cells."""

    name: str
    description: str
    cells: dict[str, str]
    style: str = ""
    """A CSS class of the page."""


@dataclass(frozen=True)
class _Table:
    heading: str
    """The title of the first column."""
    rows: list[_TableRow]

    @property
    def columns(self) -> list[str]:
        """The titles of the columns in which any row has a cell."""
        rows = sorted(self.rows, key=lambda row: len(row.cells), reverse=True)
        return list(dict.fromkeys(title for row in rows for title in row.cells))


def render_page(report_data: Findings) -> str:
    """Returns a self-contained HTML page on all checkpoints in ``report_data``."""
    return _render_template("page.html.jinja", report_data, report_data.checkpoints)


def render_card_section(report_data: Findings, result: CheckpointResult) -> str:
    """Returns Markdown on ``result``, one of ``report_data.checkpoints``, for its model card.

    Cards are published, so it contains no text from the user's data or questions.
    """
    return _render_template("card_section.md.jinja", report_data, [result])


def _render_template(name: str, report_data: Findings, results: Sequence[CheckpointResult]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=jinja2.select_autoescape(["html.jinja"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "escape_markdown": escape_markdown,
        "fence_code": fence_code,
        "format_kl": format_kl,
    }
    environment.tests |= {"deployable": _is_checkpoint_deployable}
    return environment.get_template(name).render(
        report_data=report_data,
        results=results,
        verdicts=[build_verdict(report_data, result) for result in results],
        evaluation=results[0].quality.evaluation,
        model_table=_Table("Model", list(_build_model_rows(report_data, results))),
        task_tables=[_Table("Task", list(_build_task_rows(result))) for result in results],
        reference_table=_Table("Scheme", list(_build_reference_rows())),
        charts=charts,
        version=omniquant.__version__,
    )


def _is_checkpoint_deployable(checkpoint: Checkpoint) -> bool:
    arguments = checkpoint.architecture, checkpoint.scheme
    return is_deployable(*arguments) or is_deployable(*arguments, for_mlc_llm=True)


def _build_model_rows(
    report_data: Findings, results: Sequence[CheckpointResult]
) -> Iterator[_TableRow]:
    """Yields the baseline, each checkpoint, and each RTN reference that is not a checkpoint."""
    baseline, metrics = report_data.float_model, results[0].quality.metrics
    cells = {
        "Weights, MiB": _format_mib(baseline.weight_bytes),
        "Perplexity": format_metric(
            metrics.baseline_perplexity, metrics.baseline_perplexity_stderr, ",.2f"
        ),
    }
    yield _TableRow("Full-precision model", "16 bits", cells | _format_speed(baseline.speed))
    for result in results:
        scheme, recipe = result.checkpoint.scheme, result.checkpoint.manifest.recipe
        cells = _format_quality(result.weight_bytes, result.quality) | _format_speed(result.speed)
        yield _TableRow(
            result.name, f"{_format_scheme(scheme)}, recipe {recipe}", cells, "checkpoint"
        )
    references = {ref.scheme: ref for result in results for ref in result.references}
    for scheme, reference in references.items():
        if not any(result.quality.evaluation == reference.quality.evaluation for result in results):
            cells = _format_quality(reference.weight_bytes, reference.quality)
            yield _TableRow("Round-to-nearest", _format_scheme(scheme), cells)


def _build_task_rows(result: CheckpointResult) -> Iterator[_TableRow]:
    for score in result.task_scores:
        cells = {
            "Full precision": format_metric(score.baseline_value, score.baseline_stderr, ",.3f"),
            "Quantized": format_metric(score.value, score.stderr, ",.3f"),
            "Difference": format_metric(score.difference, score.difference_stderr, "+,.3f"),
        }
        if score.examples:
            cells["Examples"] = f"{score.examples:,}"
        yield _TableRow(
            score.task, score.metric, cells, "loss" if is_significant_loss(score) else ""
        )


def _build_reference_rows() -> Iterator[_TableRow]:
    for point in REFERENCE_POINTS:
        cells = {
            "KL": f"{point.kl:g}",
            "Top-1 agreement": f"{point.top1:.0%}",
            "Perplexity": f"{point.perplexity_ratio - 1:+.0%}",
        }
        yield _TableRow(point.scheme, f"Up to this KL: {point.headline}", cells)


def _format_scheme(scheme: Scheme) -> str:
    return f"{scheme}, simulated" if scheme.simulated else scheme.name


def _format_quality(weight_bytes: int, quality: Quality) -> dict[str, str]:
    metrics, evaluation = quality.metrics, quality.evaluation
    cells = {
        "Weights, MiB": _format_mib(weight_bytes),
        "Perplexity": format_metric(metrics.perplexity, metrics.perplexity_stderr, ",.2f"),
        "KL": format_kl(metrics.kl, metrics.kl_stderr),
        "KL, 99th percentile": format_kl(metrics.kl_p99),
        "Top-1 agreement": format_metric(metrics.top1, metrics.top1_stderr, ".1%"),
    }
    if evaluation.assistant:
        cells["KL, all tokens"] = format_kl(evaluation.kl, evaluation.kl_stderr)
    return cells


def _format_mib(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:,.1f}"


def _format_speed(speed: Measurement | None) -> dict[str, str]:
    if speed is None:
        return {}
    return {
        "Decode, tok/s": f"{speed.decode_tok_s:,.1f}",
        "Prefill, tok/s": f"{speed.prefill_tok_s:,.0f}",
    }
