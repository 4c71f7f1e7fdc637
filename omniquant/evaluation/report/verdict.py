"""Words a checkpoint's measurements as a verdict, against measured reference points."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from omniquant.evaluation.formatting import format_metric, format_stderr_note
from omniquant.evaluation.report.findings import CheckpointResult, Findings, RtnReference
from omniquant.evaluation.results import TokenMetrics
from omniquant.evaluation.task_scores import TaskScore, select_accuracies
from omniquant.scheme import Scheme

Level = Literal["good", "caution", "bad"]

# A difference counts if it exceeds this many standard errors, which is about 95% confidence.
_SIGNIFICANT_STDERRS = 2


@dataclass(frozen=True)
class ReferencePoint:
    """SmolLM2-135M-Instruct under RTN, on 16 samples of 128 tokens of WikiText-2's test split."""

    scheme: str
    kl: float
    top1: float
    perplexity_ratio: float
    """The perplexity divided by the full-precision model's."""
    level: Level
    headline: str
    """The verdict on a KL up to ``kl``, and above that of the previous point."""


# docs/measurements.md has the commands.
REFERENCE_POINTS = (
    ReferencePoint(
        "w8g64", 0.0019, 0.971, 1.007, "good", "Practically the same as the full-precision model."
    ),
    ReferencePoint(
        "w5g64", 0.078, 0.837, 1.04, "good", "Close to the full-precision model on this data."
    ),
    ReferencePoint(
        "w4g32", 0.237, 0.721, 1.24, "caution", "Measurably changed. Check it on your task first."
    ),
    ReferencePoint(
        "w3g64",
        1.60,
        0.358,
        3.93,
        "bad",
        "Substantially changed. Ship it only if it passes a test of your task.",
    ),
)
_DEGRADED_HEADLINE = "Badly degraded. Do not ship it."
_INCONCLUSIVE_HEADLINE = "Too little data for a verdict."
_TASK_LOSS_HEADLINE = "Worse than the full-precision model on a task. Check that loss first."


@dataclass(frozen=True)
class Verdict:
    """An answer to "can I ship this?", with the evidence for it and the limits of that evidence."""

    level: Level
    headline: str
    reasons: list[str]
    caveats: list[str]


def build_verdict(report_data: Findings, result: CheckpointResult) -> Verdict:
    """Returns the verdict on ``result``, one of ``report_data.checkpoints``."""
    metrics = result.quality.metrics
    lost_tasks = [score for score in result.task_scores if is_significant_loss(score)]
    level, headline = rate_metrics(metrics)
    if lost_tasks and level != "bad":
        level, headline = "caution", _TASK_LOSS_HEADLINE
    size_ratio = report_data.float_model.weight_bytes / result.weight_bytes
    tokens = "the assistant's tokens" if result.quality.evaluation.assistant else "tokens"
    assert metrics.baseline_perplexity is not None
    reasons = [
        f"It predicts the same next token as the full-precision model on {metrics.top1:.0%} of "
        f"{tokens}, and its perplexity is "
        f"{_describe_ratio(metrics.perplexity / metrics.baseline_perplexity)}. "
        f"Its weights are {size_ratio:.1f} times smaller.",
        _describe_position(metrics),
        *(_describe_reference(result, reference) for reference in result.references),
    ]
    if lost_tasks:
        losses = (f"{s.task} ({s.metric} {s.difference:+.3g})" for s in lost_tasks)
        reasons.append(f"It is worse by more than two standard errors on {', '.join(losses)}.")
    elif any(score.difference_stderr is not None for score in result.task_scores):
        reasons.append(_describe_task_sensitivity(result.task_scores))
    return Verdict(level, headline, reasons, list(_list_caveats(report_data, result)))


def rate_metrics(metrics: TokenMetrics) -> tuple[Level, str]:
    """Returns the level and headline for the upper end of the confidence interval of the KL."""
    assert metrics.kl is not None
    if metrics.kl_stderr is None:
        return "caution", _INCONCLUSIVE_HEADLINE
    upper_bound = metrics.kl + _SIGNIFICANT_STDERRS * metrics.kl_stderr
    for point in REFERENCE_POINTS:
        if upper_bound <= point.kl:
            return point.level, point.headline
    worst_point = REFERENCE_POINTS[-1]
    return "bad", _DEGRADED_HEADLINE if metrics.kl > worst_point.kl else worst_point.headline


def is_significant_loss(score: TaskScore) -> bool:
    """Returns whether ``score`` is worse than the baseline's by more than two standard errors."""
    if (
        score.difference is None
        or score.difference_stderr is None
        or score.higher_is_better is None
    ):
        return False
    loss = -score.difference if score.higher_is_better else score.difference
    return loss > _SIGNIFICANT_STDERRS * score.difference_stderr


def _describe_ratio(ratio: float) -> str:
    if ratio >= 2:
        return f"{ratio:,.1f} times as high"
    return f"{ratio - 1:.1%} higher" if ratio > 1 else "no higher"


def _describe_task_sensitivity(scores: Sequence[TaskScore]) -> str:
    """Says that no loss is significant, and how large a loss of accuracy could have been missed."""
    sentence = "No task score is worse by more than two standard errors"
    worst_losses = [
        _SIGNIFICANT_STDERRS * score.difference_stderr - score.difference
        for score in select_accuracies(scores).values()
        if score.difference is not None and score.difference_stderr is not None
    ]
    if (worst_loss := max(worst_losses, default=0)) <= 0:
        return f"{sentence}."
    return f"{sentence}, but an accuracy loss of up to {100 * worst_loss:.1f} points is possible."


def _describe_position(metrics: TokenMetrics) -> str:
    assert metrics.kl is not None
    index = sum(point.kl < metrics.kl for point in REFERENCE_POINTS)
    neighbors = " and ".join(
        f"{point.kl:g} at {Scheme.parse(point.scheme).bits} bits"
        for point in REFERENCE_POINTS[max(index - 1, 0) : index + 1]
    )
    kl = format_kl(metrics.kl, metrics.kl_stderr)
    return f"Its KL divergence is {kl}. For scale, the reference model has {neighbors}."


def format_kl(kl: float | None, stderr: float | None = None) -> str:
    """Formats a KL divergence with three decimals, or with five if it is below 0.01."""
    return format_metric(kl, stderr, ".5f" if kl is not None and kl < 0.01 else ".3f")


def _describe_reference(result: CheckpointResult, reference: RtnReference) -> str:
    difference, stderr = reference.kl_difference, reference.kl_difference_stderr
    if reference.scheme == result.checkpoint.scheme:
        subject = "Round-to-nearest at the same size"
    else:
        subject = f"4-bit round-to-nearest ({reference.scheme})"
    sentence = f"{subject} has a KL of {format_kl(reference.quality.metrics.kl)} on the same data"
    if stderr is None:
        return f"{sentence}."
    if abs(difference) <= _SIGNIFICANT_STDERRS * stderr:
        return f"{sentence}: no measurable difference."
    return f"{sentence}: this checkpoint is {'better' if difference < 0 else 'worse'}."


def _list_caveats(report_data: Findings, result: CheckpointResult) -> Iterator[str]:
    evaluation, calibration_data = result.quality.evaluation, result.checkpoint.manifest.data
    if note := format_stderr_note(result.quality.metrics.independent_samples):
        yield note
    if not evaluation.baseline_is_source:
        yield "No checksum confirms that the baseline is the model that was quantized."
    calibration_sources = calibration_data.source.split(", ") if calibration_data else []
    for name in report_data.local_data:
        if name in calibration_sources:
            yield (
                f"Calibration also used a file named {name}. If it is the same file, these "
                "figures are optimistic: evaluate on held-out data."
            )
    if evaluation.truncated:
        yield f"{evaluation.truncated:,} conversations were cut to {evaluation.seq_len:,} tokens."
    if evaluation.simulated:
        yield "The scheme is simulated: no kernel implements it, so it cannot be deployed."
    if not result.task_scores:
        yield "No task was scored. KL measures change, not correctness."
