"""Reads evaluation samples from text sources: whole conversations, and text of a fixed length."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from omniquant.text.assistant_mask import compute_assistant_mask
from omniquant.text.documents import Document
from omniquant.text.messages import Conversation
from omniquant.text.sequences import (
    check_sample_shape,
    check_source_count,
    make_insufficient_text_error,
)
from omniquant.text.sources import (
    DataSources,
    TextSource,
    get_public_source_name,
    join_texts,
    normalize_sources,
    open_source,
)
from omniquant.text.tokens import encode_document, encode_text_stream
from omniquant.utils.progress import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True)
class EvaluationSample:
    """One conversation, or one sequence of plain text."""

    input_ids: Tensor
    """int64 [token_count], with at least two tokens."""
    location: str
    """The position in the source, such as "chats.jsonl, line 3". It reveals no local path."""
    assistant_mask: Tensor | None = None
    """bool [token_count]: True for the tokens that the assistant generates. None for plain text."""
    messages: Conversation | None = None
    """None for plain text."""
    is_truncated: bool = False
    """Whether ``input_ids`` is only the beginning of the conversation."""


def read_evaluation_samples(
    data: DataSources,
    tokenizer: PreTrainedTokenizerBase,
    num_samples: int | None,
    seq_len: int,
    max_conversation_tokens: int,
) -> list[EvaluationSample]:
    """Returns the first samples of ``data``, and reads no more of it than they need.

    Each conversation is one sample. Plain text follows the paper's protocol: join the rows,
    tokenize them as one text, cut the tokens from the start and omit the remainder.

    Args:
        data: One source, or several, which alternate.
        tokenizer: The model's tokenizer, whose chat template formats conversations.
        num_samples: The number of samples, or None for all.
        seq_len: The number of tokens in a sample of plain text.
        max_conversation_tokens: The length at which a conversation is truncated.

    Raises:
        OmniQuantError: A source is invalid or has too little text.
    """
    names = normalize_sources(data)
    required_count = len(names) if num_samples is None else num_samples
    check_sample_shape(required_count, seq_len)
    check_source_count(names, required_count, "--windows")
    readers = [
        _SampleReader(open_source(name, "evaluation"), tokenizer, seq_len, max_conversation_tokens)
        for name in names
    ]
    iterators = [reader.iter_samples(required_count) for reader in readers]
    samples = list(islice(_interleave_samples(iterators), num_samples))
    if len(samples) < required_count:
        token_count = sum(reader.token_count for reader in readers)
        raise make_insufficient_text_error(
            " + ".join(names), token_count, len(samples), required_count, seq_len, "--windows"
        )
    if truncated := [sample for sample in samples if sample.is_truncated]:
        logger.warning(
            f"Conversations truncated to {max_conversation_tokens:,} tokens: {len(truncated):,}, "
            f"from {truncated[0].location}."
        )
    return samples


class _SampleReader:
    """Converts the documents of ``source`` to samples. ``token_count`` counts the tokens read."""

    def __init__(
        self,
        source: TextSource,
        tokenizer: PreTrainedTokenizerBase,
        seq_len: int,
        max_conversation_tokens: int,
    ) -> None:
        self._source, self._tokenizer = source, tokenizer
        self._seq_len, self._max_conversation_tokens = seq_len, max_conversation_tokens
        self._public_name = get_public_source_name(source.name)
        self._pending_ids: list[int] = []
        self._sample_count = self.token_count = 0

    def iter_samples(self, required_count: int) -> Iterator[EvaluationSample]:
        """Yields the samples. If there is none, raises an error that names ``required_count``."""
        documents = self._source.iter_documents()
        for is_text, group in groupby(documents, lambda document: isinstance(document.body, str)):
            for sample in self._cut_text(group) if is_text else self._encode_conversations(group):
                self._sample_count += 1
                yield sample
        if not self._sample_count:
            raise make_insufficient_text_error(
                self._source.name, self.token_count, 0, required_count, self._seq_len, "--windows"
            )
        if self._pending_ids:
            logger.info(
                f"The last {len(self._pending_ids):,} tokens of the text in {self._source.name} "
                f"do not fill a sample of {self._seq_len:,}, and are not scored."
            )

    def _cut_text(self, documents: Iterator[Document]) -> Iterator[EvaluationSample]:
        for token_ids in encode_text_stream(join_texts(documents), self._tokenizer):
            self.token_count += len(token_ids)
            token_ids = self._pending_ids + token_ids
            end = len(token_ids) - len(token_ids) % self._seq_len
            self._pending_ids = token_ids[end:]
            for input_ids in torch.tensor(token_ids[:end], dtype=torch.int64).view(
                -1, self._seq_len
            ):
                location = f"{self._public_name}, sample {self._sample_count + 1}"
                yield EvaluationSample(input_ids, location)

    def _encode_conversations(self, documents: Iterator[Document]) -> Iterator[EvaluationSample]:
        for document in documents:
            assert not isinstance(document.body, str)
            all_ids = encode_document(document, self._tokenizer, self._source)
            self.token_count += len(all_ids)
            if len(token_ids := all_ids[: self._max_conversation_tokens]) >= 2:
                yield EvaluationSample(
                    torch.tensor(token_ids, dtype=torch.int64),
                    self._source.get_public_location(document),
                    torch.tensor(compute_assistant_mask(document, token_ids, self._tokenizer)),
                    document.body,
                    is_truncated=len(token_ids) < len(all_ids),
                )


def _interleave_samples(
    iterators: Sequence[Iterator[EvaluationSample]],
) -> Iterator[EvaluationSample]:
    queue = deque(iterators)
    while queue:
        iterator = queue.popleft()
        if (sample := next(iterator, None)) is not None:
            yield sample
            queue.append(iterator)
