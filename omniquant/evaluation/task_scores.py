"""Turns the results of lm-evaluation-harness into scores. Does not import the harness."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from omniquant.evaluation.formatting import MIN_INDEPENDENT_SAMPLES
from omniquant.evaluation.standard_errors import compute_mean_and_stderr

TaskResults = dict[str, Any]
"""The result of ``lm_eval.evaluate``, with the logged samples."""


@dataclass(frozen=True)
class TaskScore:
    """One metric of one task. The field names are the keys of ``--json``.

    The baseline and difference fields are None without a baseline. Standard errors are None for
    too few examples.
    """

    task: str
    metric: str
    """The harness's metric name, followed by its filter if any: ``exact_match,strict-match``."""
    value: float
    stderr: float | None
    examples: int | None
    """The number of evaluated examples."""
    simulated: bool = False
    """Whether the model or the baseline uses a scheme that no kernel implements."""
    baseline_value: float | None = None
    baseline_stderr: float | None = None
    difference: float | None = None
    """``value - baseline_value``."""
    difference_stderr: float | None = None
    """From the differences on each example if the metric is a mean over examples. Otherwise the
    two standard errors are combined as if independent, which overestimates it."""
    higher_is_better: bool | None = None


def parse_scores(results: TaskResults, baseline_results: TaskResults | None) -> list[TaskScore]:
    """Returns a score for each numeric ``"metric,filter"`` entry of each task in ``results``."""
    scores = []
    for task, entries in results["results"].items():
        for key, value in entries.items():
            metric, comma, _ = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, Real):
                continue
            score = TaskScore(
                task,
                key.removesuffix(",none"),
                float(value),
                _get_stderr(entries, key),
                entries.get("sample_len"),
                higher_is_better=results.get("higher_is_better", {}).get(task, {}).get(metric),
            )
            if baseline_results is not None:
                score = _add_baseline(score, key, results, baseline_results)
            scores.append(score)
    return scores


def select_accuracies(scores: Iterable[TaskScore]) -> dict[str, TaskScore]:
    """Returns, by task, ``acc_norm`` where the task has it and otherwise ``acc``."""
    accuracies: dict[str, TaskScore] = {}
    for score in scores:
        if score.metric == "acc_norm" or (score.metric == "acc" and score.task not in accuracies):
            accuracies[score.task] = score
    return accuracies


def average_scores(name: str, tasks: Sequence[str], scores: Sequence[TaskScore]) -> list[TaskScore]:
    """Returns the unweighted means over ``tasks``, as scores of a task ``name``.

    ``acc`` is the mean of ``acc``. ``acc_norm`` is the mean of ``select_accuracies``, which is the
    figure that the OmniQuant paper reports.
    """
    scores = [score for score in scores if score.task in tasks]
    selections = {
        "acc": [score for score in scores if score.metric == "acc"],
        "acc_norm": list(select_accuracies(scores).values()),
    }
    return [
        TaskScore(
            task=name,
            metric=metric,
            value=statistics.fmean(score.value for score in selected),
            stderr=_average_stderrs([score.stderr for score in selected]),
            examples=sum(score.examples or 0 for score in selected),
            baseline_value=_average_values([score.baseline_value for score in selected]),
            baseline_stderr=_average_stderrs([score.baseline_stderr for score in selected]),
            difference=_average_values([score.difference for score in selected]),
            difference_stderr=_average_stderrs([score.difference_stderr for score in selected]),
            higher_is_better=True,
        )
        for metric, selected in selections.items()
        if selected
    ]


def _get_stderr(entries: dict[str, Any], key: str) -> float | None:
    stderr = entries.get(key.replace(",", "_stderr,", 1))
    has_enough_examples = entries.get("sample_len", math.inf) >= MIN_INDEPENDENT_SAMPLES
    is_valid = has_enough_examples and isinstance(stderr, Real) and math.isfinite(stderr)
    return float(stderr) if is_valid and stderr is not None else None


def _add_baseline(
    score: TaskScore, key: str, results: TaskResults, baseline_results: TaskResults
) -> TaskScore:
    baseline_entries = baseline_results["results"][score.task]
    baseline_value = float(baseline_entries[key])
    baseline_stderr = _get_stderr(baseline_entries, key)
    values = _get_example_values(results, score.task, key)
    baseline_values = _get_example_values(baseline_results, score.task, key)
    difference_stderr = None
    if values is not None and baseline_values is not None:
        _, difference_stderr = compute_mean_and_stderr(
            values - baseline_values, np.ones(len(values)), range(len(values))
        )
    elif score.stderr is not None and baseline_stderr is not None:
        difference_stderr = math.hypot(score.stderr, baseline_stderr)
    return replace(
        score,
        baseline_value=baseline_value,
        baseline_stderr=baseline_stderr,
        difference=score.value - baseline_value,
        difference_stderr=difference_stderr,
    )


def _get_example_values(results: TaskResults, task: str, key: str) -> np.ndarray | None:
    """Returns each example's value of the metric ``key``, or None unless it is their mean."""
    metric, _, filter_name = key.partition(",")
    examples = results["samples"].get(task, ())
    values = [example.get(metric) for example in examples if example["filter"] == filter_name]
    if not values or not all(isinstance(value, (Real, np.bool_)) for value in values):
        return None
    array = np.array(values, np.float64)
    return array if math.isclose(array.mean(), results["results"][task][key]) else None


def _average_values(values: Sequence[float | None]) -> float | None:
    known_values = [value for value in values if value is not None]
    return statistics.fmean(known_values) if len(known_values) == len(values) else None


def _average_stderrs(stderrs: Sequence[float | None]) -> float | None:
    """Returns the standard error of the mean of independent estimates."""
    known_stderrs = [stderr for stderr in stderrs if stderr is not None]
    return math.hypot(*known_stderrs) / len(stderrs) if len(known_stderrs) == len(stderrs) else None
