"""Finds the prompts on which a checkpoint differs most, and has both models answer them."""

import torch

from omniquant.evaluation.backends import Backend
from omniquant.evaluation.backends.blockwise import BlockwiseBackend
from omniquant.evaluation.generation import Answer, AnswerGenerator
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.evaluation.report.findings import AnswerComparison, Exchange
from omniquant.evaluation.scoring import SampleScores, score_samples
from omniquant.text.evaluation_samples import EvaluationSample
from omniquant.utils.progress import track_progress

_WORST_CONVERSATION_COUNT = 3


class AnswerComparer:
    """Compares the answers of checkpoints with those of the baseline, which it generates once.

    A model that runs block by block cannot generate text, and gets no comparisons.

    Args:
        generator: The questions and the token limit.
        baseline: The full-precision model.
        baseline_backend: That model, loaded.
        max_seq_len: The KV cache capacity of every backend.
    """

    def __init__(
        self,
        generator: AnswerGenerator,
        baseline: ModelSpec,
        baseline_backend: Backend,
        max_seq_len: int,
    ) -> None:
        self._generator = generator
        self._tokenizer = baseline.tokenizer
        self._baseline_backend = baseline_backend
        self._max_seq_len = max_seq_len
        self._baseline_dialogues = self._generate_dialogues(baseline_backend)
        self._baseline_replies: dict[tuple[int, ...], Answer] = {}

    @property
    def baseline_texts(self) -> list[str] | None:
        """The baseline's answer to each turn of each question."""
        return _flatten_texts(self._baseline_dialogues)

    def compare_questions(
        self, backend: Backend
    ) -> tuple[list[str] | None, list[AnswerComparison]]:
        """Returns the answers of ``backend`` to all turns, and the questions by descending KL.

        Two greedy answers share no context after their first difference, so the KL divergence is
        measured on the baseline's answers.
        """
        dialogues, baseline_dialogues = self._generate_dialogues(backend), self._baseline_dialogues
        if dialogues is None or baseline_dialogues is None:
            return _flatten_texts(dialogues), []
        samples = [_build_sample(answer) for answers in baseline_dialogues for answer in answers]
        scores = score_samples(samples, backend, self._baseline_backend)
        turn_kls = map(scores.compute_sample_mean, range(len(samples)))
        comparisons = [
            AnswerComparison(
                location=f"question {index + 1}",
                kl=max(next(turn_kls) for _ in question.turns),
                context=list(question.context),
                exchanges=list(
                    map(Exchange, question.turns, baseline_dialogues[index], dialogues[index])
                ),
            )
            for index, question in enumerate(self._generator.questions)
        ]
        return _flatten_texts(dialogues), _sort_by_kl(comparisons)

    def compare_conversations(
        self, backend: Backend, scores: SampleScores
    ) -> list[AnswerComparison]:
        """Has both models write the worst reply of each worst conversation in ``scores``."""
        indices = scores.rank_conversations()[:_WORST_CONVERSATION_COUNT]
        if not indices or self._baseline_dialogues is None or isinstance(backend, BlockwiseBackend):
            return []
        comparisons = []
        for index in track_progress(indices, "Answering the worst conversations"):
            reply, kl = scores.find_worst_reply(index)
            prompt_ids, cache_key = reply.prompt_ids, tuple(reply.prompt_ids)
            if cache_key not in self._baseline_replies:
                baseline_answer = self._generate_reply(self._baseline_backend, prompt_ids)
                self._baseline_replies[cache_key] = baseline_answer
            prompt = (
                reply.history[-1].get("content")
                if reply.history
                else self._tokenizer.decode(prompt_ids)
            )
            answer = self._generate_reply(backend, prompt_ids)
            exchange = Exchange(str(prompt or ""), self._baseline_replies[cache_key], answer)
            location = scores.samples[index].location
            comparisons.append(AnswerComparison(location, kl, reply.history[:-1], [exchange]))
        return _sort_by_kl(comparisons)

    def _generate_dialogues(self, backend: Backend) -> list[list[Answer]] | None:
        if isinstance(backend, BlockwiseBackend):
            return None
        return self._generator.generate_answers(backend)

    def _generate_reply(self, backend: Backend, prompt_ids: list[int]) -> Answer:
        max_tokens = min(self._generator.max_tokens, self._max_seq_len - len(prompt_ids))
        return self._generator.generate_answer(backend, prompt_ids, max_tokens)


def _build_sample(answer: Answer) -> EvaluationSample:
    input_ids = torch.tensor([*answer.prompt_ids, *answer.token_ids])
    is_answer = torch.arange(len(input_ids)) >= len(answer.prompt_ids)
    return EvaluationSample(input_ids, "an answer of the baseline", is_answer)


def _flatten_texts(dialogues: list[list[Answer]] | None) -> list[str] | None:
    return None if dialogues is None else [answer.text for turns in dialogues for answer in turns]


def _sort_by_kl(comparisons: list[AnswerComparison]) -> list[AnswerComparison]:
    return sorted(comparisons, key=lambda comparison: comparison.kl, reverse=True)
