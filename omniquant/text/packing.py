"""Cuts and packs tokenized documents into calibration samples of one length, without padding."""

import heapq
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class TokenPool:
    """The tokenized documents from which samples of ``seq_len`` tokens are drawn."""

    seq_len: int
    bos_ids: list[int]
    """The BOS token, if the tokenizer adds one."""
    stream_ids: list[int] = field(default_factory=list)
    """The concatenated texts and conversations longer than ``seq_len``, which can be cut."""
    conversations: list[list[int]] = field(default_factory=list)
    """The conversations that fit in a sample."""
    long_conversation_count: int = 0
    token_count: int = 0

    def add_document(self, token_ids: list[int], is_conversation: bool) -> None:
        """Appends the tokens of one document."""
        self.token_count += len(token_ids)
        if is_conversation and len(token_ids) <= self.seq_len:
            self.conversations.append(token_ids)
        else:
            self.stream_ids += token_ids
            self.long_conversation_count += is_conversation

    def count_samples(self) -> int:
        """Returns the number of samples that the pool can supply."""
        return sum(map(len, (*self.conversations, *self._cut_stream()))) // self.seq_len

    def draw_samples(self, sample_count: int, rng: random.Random) -> tuple[list[list[int]], int]:
        """Returns random disjoint samples, and the number of whole conversations in them.

        ``sample_count`` must not exceed ``count_samples()``.
        """
        if not self.conversations:
            sequences = [piece for piece in self._cut_stream() if len(piece) == self.seq_len]
            return rng.sample(sequences, sample_count), 0
        pieces = [(token_ids, True) for token_ids in self.conversations]
        pieces += [(token_ids, False) for token_ids in self._cut_stream()]
        rng.shuffle(pieces)
        # The pieces are chosen before they are packed, because packing would favor short ones.
        spare_pieces, chosen_pieces = deque(pieces), []
        missing_count = sample_count * self.seq_len
        while missing_count > 0:
            chosen_pieces.append(spare_pieces.popleft())
            missing_count -= len(chosen_pieces[-1][0])

        # Worst-fit decreasing: each piece goes to the sample with the fewest tokens.
        bins: list[list[list[int]]] = [[] for _ in range(sample_count)]
        heap = [(0, index) for index in range(sample_count)]
        whole_count = 0
        for piece in sorted(chosen_pieces, key=lambda piece: -len(piece[0])):
            token_ids, is_conversation = piece
            length, index = heap[0]
            if length + len(token_ids) > self.seq_len:
                spare_pieces.appendleft(piece)
                continue
            bins[index].append(token_ids)
            heapq.heapreplace(heap, (length + len(token_ids), index))
            whole_count += is_conversation

        samples = []
        for members in bins:
            rng.shuffle(members)
            sample = [token_id for token_ids in members for token_id in token_ids]
            # The beginning of a spare piece fills the gap. Its remainder is the last resort.
            while gap := self.seq_len - len(sample):
                token_ids, is_conversation = spare_pieces.popleft()
                sample += token_ids[:gap]
                if len(token_ids) > gap:
                    spare_pieces.append((token_ids[gap:], False))
                else:
                    whole_count += is_conversation
            samples.append(sample)
        rng.shuffle(samples)
        return samples, whole_count

    def _cut_stream(self) -> Iterator[list[int]]:
        """Yields ``stream_ids`` in pieces of ``seq_len`` tokens. The last may be shorter.

        At inference, every prompt starts with BOS, whose activations are outliers. A piece that
        starts in the middle of a document is therefore prefixed with ``bos_ids``.
        """
        start = 0
        while start < len(self.stream_ids):
            prefix = [] if self.stream_ids[start : start + 1] == self.bos_ids else self.bos_ids
            end = start + self.seq_len - len(prefix)
            yield prefix + self.stream_ids[start:end]
            start = end
