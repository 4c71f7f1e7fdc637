"""Computes perplexity, KL divergence and top-1 agreement from logits."""

from __future__ import annotations

import json
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from omniquant.errors import OmniQuantError
from omniquant.evaluation.backends import CHUNK_TOKENS, Backend
from omniquant.evaluation.results import Evaluation, TokenMetrics, WorstCase
from omniquant.evaluation.standard_errors import compute_mean_and_stderr
from omniquant.text.evaluation_samples import EvaluationSample
from omniquant.text.messages import Conversation
from omniquant.utils.progress import track_progress

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_MAX_LOSS = 700.0  # math.exp overflows at about 709.8.
_MAX_TEXT_CLUSTERS = 32
_WORST_CASE_COUNT = 5
_CONTEXT_TOKENS = 16


class _Row(IntEnum):
    """The rows of per-token values. Without a baseline, only the first two exist."""

    LOSS = 0
    TOP_ID = 1  # float32 holds token ids exactly, up to 2**24.
    BASELINE_LOSS = 2
    BASELINE_TOP_ID = 3
    KL = 4


@dataclass(frozen=True)
class Reply:
    """An assistant's turn within a sample."""

    prompt_ids: list[int]
    """All tokens of the sample that precede the reply."""
    history: Conversation
    """The messages that precede it. Empty if the template merges or omits assistant messages."""


class SampleScores:
    """The per-token values of ``samples``. ``score_samples`` creates it.

    ``values`` has a float32 array ``[row_count, token_count - 1]`` for each sample.
    """

    def __init__(self, samples: Sequence[EvaluationSample], values: Sequence[np.ndarray]) -> None:
        self.samples = samples
        self._values = values
        self._has_baseline = len(values[0]) == len(_Row)
        self._clusters = _assign_clusters(samples)
        self._all_tokens = {index: np.ones(v.shape[1], bool) for index, v in enumerate(values)}
        self._assistant_tokens = {
            index: sample.assistant_mask[1:].numpy()
            for index, sample in enumerate(samples)
            if sample.assistant_mask is not None and sample.assistant_mask[1:].any()
        }
        # Users see only the assistant's tokens, so those rank conversations and models.
        self._ranked_tokens = self._assistant_tokens or self._all_tokens
        self._ranked_row = _Row.KL if self._has_baseline else _Row.LOSS

    def summarize(self, tokenizer: PreTrainedTokenizerBase) -> Evaluation:
        """Returns the metrics, and the worst conversations with text that ``tokenizer`` decodes.

        Raises:
            OmniQuantError: A perplexity overflows.
        """
        assistant_tokens = self._assistant_tokens
        worst_indices = self.rank_conversations()[:_WORST_CASE_COUNT]
        return Evaluation(
            **vars(self._compute_metrics(self._all_tokens)),
            windows=len(self.samples),
            seq_len=max(len(sample.input_ids) for sample in self.samples),
            conversations=sum(sample.messages is not None for sample in self.samples),
            truncated=sum(sample.is_truncated for sample in self.samples),
            assistant=self._compute_metrics(assistant_tokens) if assistant_tokens else None,
            worst=[self._describe_case(index, tokenizer) for index in worst_indices],
        )

    def compute_sample_mean(self, index: int) -> float:
        """Returns the mean KL (without a baseline, loss) of the assistant in sample ``index``."""
        return float(self._values[index][self._ranked_row, self._assistant_tokens[index]].mean())

    def rank_conversations(self) -> list[int]:
        """Returns the indices of the samples with a reply, by descending ``compute_sample_mean``.

        Of several samples in one cluster, such as duplicates, only the worst is listed.
        """
        worst_by_cluster: dict[Hashable, int] = {}
        for index in sorted(self._assistant_tokens, key=self.compute_sample_mean, reverse=True):
            worst_by_cluster.setdefault(self._clusters[index], index)
        return list(worst_by_cluster.values())

    def find_worst_reply(self, index: int) -> tuple[Reply, float]:
        """Returns the reply of sample ``index`` with the highest mean KL or loss, and that mean."""
        start, end, history = self._find_worst_span(index)
        reply = Reply(self.samples[index].input_ids[: start + 1].tolist(), history)
        return reply, float(self._values[index][self._ranked_row, start:end].mean())

    def compute_kl_difference(self, other: SampleScores) -> tuple[float, float | None]:
        """Returns this mean KL minus that of ``other`` on the same samples, and its standard error.

        If there are conversations, only the assistant's tokens count.
        """
        differences = {
            index: (self._values[index][_Row.KL] - other._values[index][_Row.KL])[mask]
            for index, mask in self._ranked_tokens.items()
        }
        return self._compute_mean(differences)

    def _compute_mean(self, token_values: dict[int, np.ndarray]) -> tuple[float, float | None]:
        """Returns the mean of ``token_values``, keyed by sample index, and its standard error."""
        return compute_mean_and_stderr(
            [values.sum(dtype=np.float64) for values in token_values.values()],
            [len(values) for values in token_values.values()],
            [self._clusters[index] for index in token_values],
        )

    def _compute_metrics(self, masks: dict[int, np.ndarray]) -> TokenMetrics:
        """Returns the metrics of the tokens that ``masks``, keyed by sample index, select."""

        def select_row(row: _Row) -> dict[int, np.ndarray]:
            return {index: self._values[index][row, mask] for index, mask in masks.items()}

        def compute_perplexity(row: _Row) -> tuple[float, float | None]:
            return _exponentiate_loss(*self._compute_mean(select_row(row)))

        token_count = sum(int(mask.sum()) for mask in masks.values())
        cluster_count = len({self._clusters[index] for index in masks})
        model_fields = (*compute_perplexity(_Row.LOSS), token_count, cluster_count)
        if not self._has_baseline:
            return TokenMetrics(*model_fields)
        divergences, baseline_ids = select_row(_Row.KL), select_row(_Row.BASELINE_TOP_ID)
        agreements = {i: ids == baseline_ids[i] for i, ids in select_row(_Row.TOP_ID).items()}
        return TokenMetrics(
            *model_fields,
            *compute_perplexity(_Row.BASELINE_LOSS),
            *self._compute_mean(divergences),
            float(np.quantile(np.concatenate(list(divergences.values())), 0.99)),
            *self._compute_mean(agreements),
        )

    def _find_worst_span(self, index: int) -> tuple[int, int, Conversation]:
        """Returns the range of target indices of the worst reply, and the messages before it."""
        sample, values = self.samples[index], self._values[index][self._ranked_row]
        edges = np.diff(self._assistant_tokens[index], prepend=False, append=False)
        spans = np.flatnonzero(edges).reshape(-1, 2).tolist()
        reply_index = int(np.argmax([values[start:end].mean() for start, end in spans]))
        messages = sample.messages or []
        message_indices = [
            i for i, message in enumerate(messages) if message["role"] == "assistant"
        ]
        is_aligned = len(spans) == len(message_indices) or (
            sample.is_truncated and len(spans) < len(message_indices)
        )
        start, end = spans[reply_index]
        return start, end, messages[: message_indices[reply_index]] if is_aligned else []

    def _describe_case(self, index: int, tokenizer: PreTrainedTokenizerBase) -> WorstCase:
        sample, values, mask = (
            self.samples[index],
            self._values[index],
            self._assistant_tokens[index],
        )
        start, end, history = self._find_worst_span(index)
        position = start + int(values[self._ranked_row, start:end].argmax())
        context_ids = sample.input_ids[max(start, position - _CONTEXT_TOKENS) + 1 : position + 1]
        expected_id = (
            values[_Row.BASELINE_TOP_ID, position]
            if self._has_baseline
            else sample.input_ids[position + 1]
        )
        metrics = self._compute_metrics({index: mask})
        return WorstCase(
            location=sample.location,
            tokens=metrics.tokens,
            perplexity=metrics.perplexity,
            kl=metrics.kl,
            top1=metrics.top1,
            prompt=str(history[-1].get("content") or "") if history else "",
            context=str(tokenizer.decode(context_ids.tolist())),
            expected_token=str(tokenizer.decode([int(expected_id)])),
            predicted_token=str(tokenizer.decode([int(values[_Row.TOP_ID, position])])),
        )


def score_samples(
    samples: Sequence[EvaluationSample], model: Backend, baseline: Backend | None = None
) -> SampleScores:
    """Runs each of ``samples`` from an empty KV cache, and scores every token but its first.

    Raises:
        OmniQuantError: The logits of ``model`` or ``baseline`` are not finite.
    """
    sequences = [sample.input_ids[:-1] for sample in samples]
    offsets = np.cumsum(list(map(len, sequences)))
    row_count = _Row.BASELINE_LOSS if baseline is None else len(_Row)
    # Preallocated, because small results allocated between large logits fragment the heap.
    all_values = np.split(np.empty((row_count, offsets[-1]), np.float32), offsets[:-1], axis=1)
    backends = [model] if baseline is None else [model, baseline]
    logit_iterators = [backend.iter_logits(sequences) for backend in backends]
    for sample, values in track_progress(list(zip(samples, all_values, strict=True)), "Scoring"):
        values[:] = _score_sample(sample.input_ids[1:], logit_iterators).numpy()
        if not np.isfinite(values).all():
            is_baseline = baseline is not None and np.isfinite(values[_Row.LOSS]).all()
            raise OmniQuantError(
                f"The {'baseline' if is_baseline else 'model'}'s logits are not finite in "
                f"{sample.location}: its weights are corrupt, or it overflows 16 bits; "
                "use --backend torch --device cpu for float32."
            )
    return SampleScores(samples, all_values)


def _assign_clusters(samples: Sequence[EvaluationSample]) -> list[Hashable]:
    """Returns a key for each sample, which samples share if they are not independent.

    Conversations share a key if they agree up to the end of the first reply: duplicates, and
    prefixes of one dialogue. Adjacent samples of text often come from one document, so they are
    pooled into at most ``_MAX_TEXT_CLUSTERS`` contiguous runs (the method of batch means).
    """
    text_count = sum(sample.messages is None for sample in samples)
    text_keys = (index * _MAX_TEXT_CLUSTERS // text_count for index in range(text_count))
    keys: list[Hashable] = []
    for sample in samples:
        if sample.messages is None:
            keys.append(next(text_keys))
            continue
        roles = [message["role"] for message in sample.messages]
        opening_length = roles.index("assistant") + 1 if "assistant" in roles else len(roles)
        keys.append(json.dumps(sample.messages[:opening_length], default=str))
    return keys


def _score_sample(targets: Tensor, logit_iterators: list[Iterator[Tensor]]) -> Tensor:
    """Consumes one sample's chunks from each iterator, and concatenates their metrics."""
    chunk_metrics = [
        _score_chunk(chunk, *map(next, logit_iterators)).cpu()
        for chunk in targets.split(CHUNK_TOKENS)
    ]
    return torch.cat(chunk_metrics, dim=1)


def _score_chunk(targets: Tensor, logits: Tensor, baseline_logits: Tensor | None = None) -> Tensor:
    """Returns float32 ``[row_count, len(targets)]``, with the rows that ``_Row`` names."""
    # If the devices differ, the baseline's is faster: the compiled backends return CPU tensors.
    device = (logits if baseline_logits is None else baseline_logits).device
    targets = targets.to(device)[:, None]
    log_q = logits.to(device).log_softmax(-1, dtype=torch.float32)
    loss = -log_q.gather(1, targets)[:, 0]
    top_ids = log_q.argmax(-1)
    if baseline_logits is None:
        return torch.stack([loss, top_ids.float()])
    log_p = baseline_logits.log_softmax(-1, dtype=torch.float32)
    baseline_loss = -log_p.gather(1, targets)[:, 0]
    baseline_top_ids = log_p.argmax(-1)
    # In-place operations avoid further copies of the logits.
    log_ratio = log_q.neg_().add_(log_p)
    divergence = log_p.exp_().mul_(log_ratio).sum(-1)
    return torch.stack([loss, top_ids.float(), baseline_loss, baseline_top_ids.float(), divergence])


def _exponentiate_loss(loss: float, stderr: float | None) -> tuple[float, float | None]:
    """Returns the perplexity of a mean ``loss``, and its standard error by the delta method."""
    if loss > _MAX_LOSS:
        raise OmniQuantError(
            f"The mean loss is {loss:.3g}, too large for a perplexity; check for corrupt weights."
        )
    perplexity = math.exp(loss)
    return perplexity, None if stderr is None else perplexity * stderr
