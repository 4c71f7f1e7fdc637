"""``omniquant compare``: two models answer the same questions, and a third model judges them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from omniquant.errors import OmniQuantError
from omniquant.evaluation.generation import Answer, AnswerGenerator, build_messages
from omniquant.evaluation.judge import Judge
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.evaluation.questions import Question, load_questions
from omniquant.evaluation.standard_errors import compute_mean_and_stderr
from omniquant.utils.progress import logger, track_progress

Outcome = Literal["win", "tie", "loss"]
_OUTCOME_SCORES: dict[Outcome, float] = {"win": 1.0, "tie": 0.5, "loss": 0.0}


@dataclass(frozen=True)
class Verdict:
    """The judge's decision on one question, for one order of the two answers."""

    outcome: Outcome | None
    """The outcome for ``model``. None if the request failed or the reply has no choice."""
    reason: str
    """The judge's reply, or the error message of the request."""


@dataclass(frozen=True)
class Round:
    """One turn of a question, with both models' answers and the judge's verdicts."""

    question: str
    answer: str
    rival_answer: str
    verdicts: tuple[Verdict, Verdict]
    """The verdict with ``answer`` shown first, then the one with ``rival_answer`` shown first."""
    question_index: int
    turn_index: int
    is_truncated: bool
    """Whether ``max_tokens`` cut either answer."""


@dataclass(frozen=True)
class Comparison:
    """The result of ``omniquant.compare``. The field names are the keys of ``--json``.

    ``wins``, ``ties`` and ``losses`` count verdicts, over the rounds that have a verdict in
    both orders.
    """

    judge: str
    wins: int
    ties: int
    losses: int
    win_rate: float | None
    """A tie counts as half a win. None if no round has both verdicts."""
    win_rate_stderr: float | None
    order_dependent: int
    """The number of rounds whose verdict changed with the order of the answers."""
    unjudged: int
    """The number of rounds that are excluded because a verdict is missing."""
    rounds: list[Round]
    judged_questions: int
    """The number of independent samples behind ``win_rate_stderr``."""
    judge_temperature: float | None
    """0, or None if the endpoint accepts only its default, so that verdicts may vary by run."""
    method: str = "model-judged"
    simulated: bool = False
    """Whether either model uses a scheme that no kernel implements."""


def compare(
    model: str | Path,
    rival: str | Path,
    questions: str | Path,
    *,
    judge_url: str,
    judge_model: str,
    max_tokens: int = 512,
    backend: str | None = None,
    device: str = "auto",
) -> Comparison:
    """Returns the win rate of ``model`` against ``rival``, as decided by a judge model.

    Args:
        model: Any model that ``omniquant.eval`` accepts.
        rival: The model to compare it with.
        questions: A text file with one question per line, or a file of records, each of which
            may have several turns.
        judge_url: The base URL of an OpenAI-compatible API. The API key, if one is required, is
            read from ``OMNIQUANT_JUDGE_KEY``.
        judge_model: The name of the judge model at ``judge_url``.
        max_tokens: The maximum number of tokens in an answer.
        backend: ``torch``, ``tvm`` or ``mlc``. The default depends on each model's format.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
    """
    judge = Judge(judge_url, judge_model)
    loaded_questions = load_questions(questions)
    specs = [ModelSpec.open(name, backend, device) for name in (model, rival)]
    _check_judge(judge)
    generators = [AnswerGenerator(spec, loaded_questions, max_tokens) for spec in specs]
    for spec in specs:
        if spec.runs_blockwise:
            raise OmniQuantError(
                f"{spec.name} does not fit in memory, so it cannot generate answers; "
                "use a --device with more memory, or --backend tvm for a checkpoint."
            )
    # Each model is freed before the next is loaded, so the device never holds both.
    answers, rival_answers = [
        generator.generate_answers(spec.load(generator.max_seq_len))
        for spec, generator in zip(specs, generators, strict=True)
    ]
    cases = list(zip(loaded_questions, answers, rival_answers, strict=True))
    rounds = [
        round_
        for index, case in enumerate(track_progress(cases, "Judging"))
        for round_ in _judge_dialogue(judge, index, *case)
    ]
    result = _summarize_rounds(judge, rounds)
    return replace(result, simulated=any(spec.is_simulated for spec in specs))


def _check_judge(judge: Judge) -> None:
    """Sends a trivial comparison, so that a misconfigured judge fails before generation starts."""
    choice, _ = judge.choose_answer("What is 2 + 2?", "4", "5")
    if choice is None:
        raise OmniQuantError(
            f"The judge {judge.model} chose no answer in a test comparison; "
            "use a more capable --judge-model."
        )


def _judge_dialogue(
    judge: Judge,
    question_index: int,
    question: Question,
    answers: Sequence[Answer],
    rival_answers: Sequence[Answer],
) -> Iterator[Round]:
    """Yields a round for each turn of ``question``."""
    texts, rival_texts = ([answer.text for answer in side] for side in (answers, rival_answers))
    for turn_index, turn in enumerate(question.turns):
        text, rival_text = texts[turn_index], rival_texts[turn_index]
        history = build_messages(question, texts[:turn_index])[:-1]
        rival_history = build_messages(question, rival_texts[:turn_index])[:-1]
        verdicts = (
            _request_verdict(judge, "A", turn, text, rival_text, history, rival_history),
            _request_verdict(judge, "B", turn, rival_text, text, rival_history, history),
        )
        is_truncated = answers[turn_index].is_truncated or rival_answers[turn_index].is_truncated
        yield Round(turn, text, rival_text, verdicts, question_index, turn_index, is_truncated)


def _request_verdict(judge: Judge, model_label: str, *arguments: Any) -> Verdict:
    """Passes ``arguments`` to ``choose_answer``. ``model_label`` is the choice that is a win."""
    try:
        choice, reply = judge.choose_answer(*arguments)
    except OmniQuantError as error:  # Not fatal: the answers were expensive to generate.
        logger.warning(str(error))
        return Verdict(None, str(error))
    if choice is None:
        return Verdict(None, reply)
    if choice == "TIE":
        return Verdict("tie", reply)
    return Verdict("win" if choice == model_label else "loss", reply)


def _summarize_rounds(judge: Judge, rounds: Sequence[Round]) -> Comparison:
    # A round needs both verdicts, because one alone would carry the judge's position bias.
    judged_rounds = [r for r in rounds if all(verdict.outcome for verdict in r.verdicts)]
    scores = np.array(
        [[_OUTCOME_SCORES[v.outcome] for v in r.verdicts if v.outcome] for r in judged_rounds]
    )
    wins, ties, losses = (int((scores == value).sum()) for value in _OUTCOME_SCORES.values())
    question_indices = [round_.question_index for round_ in judged_rounds]
    win_rate, stderr = (
        compute_mean_and_stderr(scores.mean(axis=1), np.ones(len(scores)), question_indices)
        if judged_rounds
        else (None, None)
    )
    return Comparison(
        judge=judge.model,
        wins=wins,
        ties=ties,
        losses=losses,
        win_rate=win_rate,
        win_rate_stderr=stderr,
        order_dependent=sum(bool(first != second) for first, second in scores),
        unjudged=len(rounds) - len(judged_rounds),
        rounds=list(rounds),
        judged_questions=len(set(question_indices)),
        judge_temperature=judge.temperature,
    )
