"""Inference backends for evaluation. ``ModelSpec.load`` selects and constructs one."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

CHUNK_TOKENS = 256
"""Number of tokens whose logits are held at once: 125 MiB for a vocabulary of 128k."""


class Backend(Protocol):
    """A loaded model. ``iter_logits`` is for scoring; ``reset`` and ``step`` are for generation."""

    def iter_logits(self, sequences: Sequence[Tensor]) -> Iterator[Tensor]:
        """Runs each int64 ``[seq_len]`` tensor in ``sequences`` with an empty KV cache.

        Yields:
            Logits ``[chunk_len, vocab_size]`` for each ``CHUNK_TOKENS`` tokens of each sequence,
            in order. The last chunk of a sequence may be shorter.
        """
        ...

    def reset(self) -> None:
        """Clears the KV cache. Call it before the first ``step`` of a sequence."""
        ...

    def step(self, token_ids: Sequence[int]) -> Tensor:
        """Appends ``token_ids`` to the sequence; returns the next-token logits ``[vocab_size]``."""
        ...
