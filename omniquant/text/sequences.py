"""Draws calibration samples from text sources."""

from __future__ import annotations

import math
import random
from array import array
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from omniquant.errors import OmniQuantError
from omniquant.text.documents import Document
from omniquant.text.packing import TokenPool
from omniquant.text.sources import DataSources, TextSource, normalize_sources, open_source
from omniquant.text.tokens import encode_document, get_bos_ids
from omniquant.utils.progress import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Calibration tokenizes random passages of a large source until it has this multiple of the required
# tokens, so that a few long documents cannot supply every sample.
_OVERSAMPLING_FACTOR = 8
# An upper estimate for most text. If it is too low, the source is read once more.
_CHARACTERS_PER_TOKEN = 6
# Limits the memory of one pass over a source of very short records.
_MAX_PASSAGES_PER_PASS = 2**18
_LARGE_SOURCE_CHARACTERS = 10**8
# A pooled token's id, and its share of the passages in memory.
_BYTES_PER_POOLED_TOKEN = 80


def calibration_windows(
    source: DataSources, tokenizer: PreTrainedTokenizerBase, samples: int, seq_len: int, seed: int
) -> torch.Tensor:
    """Returns random disjoint sequences of packed documents, as int64 [samples, seq_len].

    Args:
        source: A file, a directory, a Hub dataset or a key of ``CORPORA``, or a list of them.
            Several sources contribute equal numbers of samples, as far as their text allows.
        tokenizer: The model's tokenizer, whose chat template formats conversations.
        samples: The number of sequences.
        seq_len: The number of tokens per sequence.
        seed: The seed of the random selection.

    Raises:
        OmniQuantError: ``source`` is invalid or has too few tokens.
    """
    check_sample_shape(samples, seq_len)
    names = normalize_sources(source)
    check_source_count(names, samples, "--samples")
    rng = random.Random(seed)
    pools, size_descriptions = [], []
    for text_source in [open_source(name, "calibration") for name in names]:
        pool, size_description = _fill_pool(text_source, tokenizer, samples, seq_len, rng)
        pools.append(pool)
        size_descriptions.append(size_description)

    capacities = [pool.count_samples() for pool in pools]
    if sum(capacities) < samples:
        token_count = sum(pool.token_count for pool in pools)
        raise make_insufficient_text_error(
            " + ".join(names), token_count, sum(capacities), samples, seq_len, "--samples"
        )
    if 0 in capacities:
        index = capacities.index(0)
        raise make_insufficient_text_error(
            names[index], pools[index].token_count, 0, samples, seq_len, "--samples"
        )
    sequences: list[list[int]] = []
    for name, pool, size_description, sample_count in zip(
        names, pools, size_descriptions, _allocate_samples(samples, capacities), strict=True
    ):
        drawn_sequences, whole_count = pool.draw_samples(sample_count, rng)
        sequences += drawn_sequences
        message = (
            f"Calibration text: drew {sample_count:,} x {seq_len:,} = {sample_count * seq_len:,} "
            f"tokens at random from {name}, which has {size_description}."
        )
        if whole_count:
            message += f" Whole conversations in the samples: {whole_count:,}."
        if pool.long_conversation_count:
            message += " Conversations longer than --seq-len span several samples."
        logger.info(message)
    if len(names) > 1:
        rng.shuffle(sequences)  # The validation set and every rank need all sources.
    return torch.tensor(sequences, dtype=torch.int64)


def estimate_pool_bytes(token_count: int) -> int:
    """Returns the memory that ``calibration_windows`` needs for samples of ``token_count`` tokens.

    It excludes the read buffers, whose size is constant.
    """
    return _BYTES_PER_POOLED_TOKEN * _OVERSAMPLING_FACTOR * token_count


def check_sample_shape(num_samples: int, seq_len: int) -> None:
    """Raises ``OmniQuantError`` unless ``num_samples >= 1`` and ``seq_len >= 2``."""
    if num_samples < 1 or seq_len < 2:
        raise OmniQuantError(
            f"Cannot make {num_samples} samples of {seq_len} tokens; "
            "request at least 1 sample of at least 2 tokens."
        )


def check_source_count(names: Sequence[str], num_samples: int, count_flag: str) -> None:
    """Raises ``OmniQuantError`` unless each source can contribute one of ``num_samples``."""
    if num_samples < len(names):
        raise OmniQuantError(
            f"Cannot take {num_samples} samples from {len(names)} sources; "
            f"use {count_flag} {len(names)} or more."
        )


def make_insufficient_text_error(
    source: str,
    token_count: int,
    available_count: int,
    required_count: int,
    seq_len: int,
    count_flag: str,
) -> OmniQuantError:
    """Returns the error for a ``source`` with ``available_count`` of ``required_count`` samples.

    ``count_flag`` is the option that sets ``required_count``.
    """
    if token_count == 0:
        return OmniQuantError(f"{source} contains no text; pass another source.")
    flags = f"{count_flag} or --seq-len" if available_count else "--seq-len"
    return OmniQuantError(
        f"{source} contains {token_count:,} tokens, enough for {available_count} of the "
        f"{required_count} samples of {seq_len} tokens; provide more text, or lower {flags}."
    )


def _fill_pool(
    source: TextSource,
    tokenizer: PreTrainedTokenizerBase,
    sample_count: int,
    seq_len: int,
    rng: random.Random,
) -> tuple[TokenPool, str]:
    """Tokenizes random passages of ``source``. Also returns a description of its size."""
    passage_count = character_count = 0
    for passage in _iter_passages(source):
        passage_count += 1
        character_count += passage.count_characters()
        if character_count > _LARGE_SOURCE_CHARACTERS:
            source.log_once("large", f"Scanning all of {source.name} to draw samples evenly.")
    order = array("I", range(passage_count))
    rng.shuffle(order)

    target_count = _OVERSAMPLING_FACTOR * sample_count * seq_len
    fraction = _CHARACTERS_PER_TOKEN * target_count / max(character_count, 1)
    batch_size = min(math.ceil(fraction * passage_count) + 1, _MAX_PASSAGES_PER_PASS)
    pool = TokenPool(seq_len, get_bos_ids(tokenizer))
    tokenized_characters = 0
    for passage in _read_in_order(source, order, batch_size):
        token_ids = encode_document(passage, tokenizer, source)
        is_conversation = not isinstance(passage.body, str)
        is_plain_text = not is_conversation or tokenizer.chat_template is None
        # Without a BOS token, only the EOS token marks the boundary between documents.
        if is_plain_text and not pool.bos_ids and tokenizer.eos_token_id is not None:
            token_ids.append(tokenizer.eos_token_id)
        pool.add_document(token_ids, is_conversation)
        tokenized_characters += passage.count_characters()
        if pool.token_count >= target_count:
            break
    if tokenized_characters == character_count:
        return pool, f"{pool.token_count:,}"
    estimate = pool.token_count * character_count / max(tokenized_characters, 1)
    return pool, f"about {float(f'{estimate:.2g}'):,.0f}"


def _iter_passages(source: TextSource) -> Iterator[Document]:
    """Yields the conversations and the non-blank passages of ``source``."""
    for document in source.iter_documents():
        if not isinstance(document.body, str) or document.body.strip():
            yield document


def _read_in_order(source: TextSource, order: array[int], batch_size: int) -> Iterator[Document]:
    """Yields the passages with the indices ``order``, reading ``source`` once per batch."""
    for start in range(0, len(order), batch_size):
        batch: dict[int, Document | None] = dict.fromkeys(order[start : start + batch_size])
        for index, passage in zip(range(max(batch) + 1), _iter_passages(source), strict=False):
            if index in batch:
                batch[index] = passage
        for selected_passage in batch.values():
            if selected_passage is None:
                raise OmniQuantError(f"{source.name} changed while it was read; try again.")
            yield selected_passage


def _allocate_samples(sample_count: int, capacities: list[int]) -> list[int]:
    """Divides ``sample_count`` equally, and gives what one source lacks to the others."""
    counts = [0] * len(capacities)
    for rank, index in enumerate(sorted(range(len(capacities)), key=capacities.__getitem__)):
        share = (sample_count - sum(counts)) // (len(capacities) - rank)
        counts[index] = min(capacities[index], share)
    return counts
