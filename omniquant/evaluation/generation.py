"""Greedy text generation on any backend."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from omniquant.errors import OmniQuantError
from omniquant.evaluation.backends import Backend
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.evaluation.questions import Question
from omniquant.text.messages import Conversation
from omniquant.text.tokens import encode_prompt
from omniquant.utils.progress import logger, track_progress

# An answer that joins the history is tokenized again, and can grow: an invalid byte decodes to
# U+FFFD, which has three bytes.
_MAX_RETOKENIZATION_FACTOR = 3


@dataclass(frozen=True)
class Answer:
    """A model's greedy reply to a prompt."""

    text: str
    prompt_ids: list[int]
    token_ids: list[int]
    """The generated tokens, including the one that ended the reply."""
    is_truncated: bool
    """Whether the token limit ended the reply."""


def check_finite_logit(value: Tensor) -> None:
    """Raises ``OmniQuantError`` if the scalar ``value``, derived from logits, is not finite."""
    if not value.isfinite():
        raise OmniQuantError(
            f"The model's logits are not finite ({value.item()}); "
            "check for overflow or corrupt weights."
        )


def generate_tokens(
    backend: Backend, prompt_ids: Sequence[int], max_tokens: int, stop_ids: Collection[int]
) -> Iterator[int]:
    """Yields the greedy continuation of ``prompt_ids``, up to and including one of ``stop_ids``."""
    backend.reset()
    input_ids = prompt_ids
    for _ in range(max_tokens):
        logits = backend.step(input_ids)
        token_id = int(logits.argmax())  # argmax treats NaN as the maximum.
        check_finite_logit(logits[token_id])
        yield token_id
        if token_id in stop_ids:
            return
        input_ids = [token_id]


def build_messages(question: Question, answers: Sequence[str]) -> Conversation:
    """Returns the messages that precede the next answer to ``question``, after ``answers``."""
    messages = list(question.context)
    for turn, answer in zip(question.turns, answers, strict=False):
        messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": answer}]
    return [*messages, {"role": "user", "content": question.turns[len(answers)]}]


class AnswerGenerator:
    """Validates ``questions`` for the model ``spec`` without loading weights, and answers them.

    Attributes:
        questions: The argument.
        max_tokens: The maximum number of tokens in an answer.
        max_seq_len: The KV cache capacity that the longest dialogue can need.
    """

    def __init__(self, spec: ModelSpec, questions: Sequence[Question], max_tokens: int) -> None:
        if max_tokens < 1:
            raise OmniQuantError(f"--max-tokens is {max_tokens}; use at least 1.")
        self._spec = spec
        self.questions = questions
        self.max_tokens = max_tokens
        spec.check_chat_template()
        if spec.tokenizer.chat_template is None:
            logger.info(f"{spec.name} has no chat template; questions are used as raw prompts.")
        self.max_seq_len = 0
        for index, question in enumerate(questions):
            history_count = len(question.turns) - 1
            prompt_length = len(self._encode_turn(index, ["a"] * history_count))
            required_length = prompt_length + history_count * max_tokens + max_tokens
            self._check_length(index, required_length, spec.context_length)
            margin = (_MAX_RETOKENIZATION_FACTOR - 1) * history_count * max_tokens
            self.max_seq_len = max(self.max_seq_len, required_length + margin)
        self.max_seq_len = min(self.max_seq_len, spec.context_length)

    def generate_answers(self, backend: Backend) -> list[list[Answer]]:
        """Returns the answer of ``backend`` to each turn of each question.

        The prompt of a later turn holds the same model's earlier answers.
        """
        dialogues = []
        for index in track_progress(range(len(self.questions)), "Generating answers"):
            answers: list[Answer] = []
            for _ in self.questions[index].turns:
                prompt_ids = self._encode_turn(index, [answer.text for answer in answers])
                self._check_length(index, len(prompt_ids) + self.max_tokens, self.max_seq_len)
                answers.append(self.generate_answer(backend, prompt_ids, self.max_tokens))
            dialogues.append(answers)
        return dialogues

    def generate_answer(self, backend: Backend, prompt_ids: list[int], max_tokens: int) -> Answer:
        """Returns the reply of ``backend`` to ``prompt_ids``, of 1 to ``max_tokens`` tokens."""
        stop_ids = self._spec.stop_ids
        token_ids = list(generate_tokens(backend, prompt_ids, max_tokens, stop_ids))
        is_truncated = token_ids[-1] not in stop_ids
        text = str(self._spec.tokenizer.decode(token_ids if is_truncated else token_ids[:-1]))
        return Answer(text.strip(), prompt_ids, token_ids, is_truncated)

    def _encode_turn(self, question_index: int, answers: Sequence[str]) -> list[int]:
        question, location = self.questions[question_index], f"Question {question_index + 1}"
        messages = build_messages(question, answers)
        prompt_ids = encode_prompt(messages, self._spec.tokenizer, location, question.tools)
        self._spec.check_token_id(max(prompt_ids))
        return prompt_ids

    def _check_length(self, question_index: int, token_count: int, max_token_count: int) -> None:
        if token_count > max_token_count:
            raise OmniQuantError(
                f"Question {question_index + 1} and its answers need {token_count} tokens, but "
                f"{self._spec.name} is limited to {max_token_count}; "
                "shorten the question or lower --max-tokens."
            )
