"""The data that a report shows. The Jinja templates read these fields by name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from omniquant.checkpoint import Checkpoint
from omniquant.evaluation.generation import Answer
from omniquant.evaluation.report.clipping import ClipRatioStatistics
from omniquant.evaluation.results import Evaluation, TokenMetrics
from omniquant.evaluation.task_scores import TaskScore
from omniquant.scheme import Scheme
from omniquant.text.messages import Conversation

if TYPE_CHECKING:
    from omniquant.benchmark.worker import Measurement

BlockArrays = list[dict[str, np.ndarray]]
"""For each transformer block, arrays keyed by the name of a smoothing site."""


@dataclass(frozen=True)
class BaselineResult:
    """The measurements of the full-precision model."""

    name: str
    weight_bytes: int
    """The size of the weights at 16 bits each."""
    speed: Measurement | None
    """None if the benchmark was skipped or failed."""
    answers: list[str] | None
    """The answer to each turn of each question, or None if the model runs block by block."""
    channel_absmax: BlockArrays | None
    """The per-channel absmax of the activations at each smoothing site. None if no checkpoint has
    an equivalent transformation."""


@dataclass(frozen=True)
class Quality:
    """The metrics of a quantized model against the baseline, and its answers to the questions."""

    evaluation: Evaluation
    answers: list[str] | None = None
    """As in ``BaselineResult``. None for a reference model too."""

    @property
    def metrics(self) -> TokenMetrics:
        """The metrics that the report shows: the assistant's, if the data has conversations."""
        return self.evaluation.assistant or self.evaluation


@dataclass(frozen=True)
class RtnReference:
    """The full-precision model under round-to-nearest (RTN), compared with a checkpoint."""

    scheme: Scheme
    weight_bytes: int
    quality: Quality
    kl_difference: float
    """The checkpoint's KL minus this model's, on the same tokens."""
    kl_difference_stderr: float | None


@dataclass(frozen=True)
class Exchange:
    """A message, and the replies of the full-precision model and of a checkpoint."""

    prompt: str
    baseline_answer: Answer
    answer: Answer


@dataclass(frozen=True)
class AnswerComparison:
    """Both models' replies to the turns of a question, or to one turn of a conversation."""

    location: str
    kl: float
    """The checkpoint's mean KL on the conversation's recorded reply. For a question, the highest
    mean KL on any of the full-precision model's answers."""
    context: Conversation
    """The messages before the first prompt."""
    exchanges: list[Exchange]


@dataclass(frozen=True)
class CheckpointResult:
    """The measurements of one checkpoint. Shared field names are as in ``BaselineResult``."""

    name: str
    checkpoint: Checkpoint
    weight_bytes: int
    """The size in the runtime's layout, or the size of the files if it is not deployable."""
    speed: Measurement | None
    quality: Quality
    rtn_quality: Quality | None
    """The quality of RTN with the same scheme, which has the same size and speed. None if RTN
    fails on this model."""
    references: list[RtnReference]
    """RTN with the same scheme and with 4 bits, except for the one that the checkpoint is."""
    task_scores: list[TaskScore]
    worst_conversations: list[AnswerComparison]
    """From the evaluation data, by descending KL."""
    ranked_questions: list[AnswerComparison]
    """All questions, by descending KL."""
    clipping: ClipRatioStatistics | None
    """None if calibration selected no clipping ranges, or did not record them."""
    channel_absmax: BlockArrays | None
    """None if the checkpoint has no equivalent transformation."""
    quantize_command: str
    """The shell command that reproduces the checkpoint."""


@dataclass(frozen=True)
class Findings:
    """The result of ``omniquant.report``."""

    float_model: BaselineResult
    checkpoints: list[CheckpointResult]
    data: str
    """The names of the evaluation data, without parent directories."""
    local_data: list[str]
    """Those of the names that are local files, which have no split for evaluation."""
    backend: str
    questions: list[str]
    """Each turn of each question."""
    has_builtin_questions: bool
    """Whether the questions are the built-in ones. The user's own never enter a model card."""
    report_command: str
    """The shell command that reproduces the report."""
