"""Samples the next token from the logits, with the semantics of transformers' logits processors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from omniquant.errors import OmniQuantError

_MIN_TEMPERATURE = 1e-6
_BLOCK_SIZE = 512
# Top-p looks for the nucleus above each of these weights in turn. The largest weight is 1.
_NUCLEUS_BOUNDS = (2.0**-10, 2.0**-14, 2.0**-18, 0.0)
# A whole vocabulary of smaller weights sums to about the rounding error of float32.
_NEGLIGIBLE_WEIGHT = 2.0**-41


@dataclass(frozen=True)
class SamplingOptions:
    """The transformations of the logits, in the order in which they apply."""

    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of the tokens seen so far."""
    temperature: float = 0.0
    """Divides the logits. 0 selects the largest one, and the remaining options have no effect."""
    top_k: int = 0
    """Keeps this many tokens, and those that tie with the last. 0 keeps all tokens."""
    top_p: float = 1.0
    """Keeps the most probable tokens whose probabilities sum to at least this value."""
    min_p: float = 0.0
    """Keeps the tokens with at least this fraction of the largest probability."""

    def __post_init__(self) -> None:
        check_number("--repetition-penalty", self.repetition_penalty, 1e-6)
        check_number("--temperature", self.temperature, 0)
        check_number("--top-k", self.top_k, 0, is_integer=True)
        check_number("--top-p", self.top_p, 0, 1)
        check_number("--min-p", self.min_p, 0, 1)

    @property
    def is_plain_greedy(self) -> bool:
        """Whether the next token is the argmax of the unchanged logits."""
        return self.temperature == 0 and self.repetition_penalty == 1


def check_number(
    flag: str, value: object, minimum: float, maximum: float = math.inf, is_integer: bool = False
) -> None:
    """Raises OmniQuantError unless ``value`` is a finite number from ``minimum`` to ``maximum``."""
    if not (
        isinstance(value, Integral if is_integer else Real)
        and minimum <= float(value) <= maximum
        and math.isfinite(value)
    ):
        kind = "an integer" if is_integer else "a finite number"
        bounds = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise OmniQuantError(f"{flag} must be {kind} {bounds}; got {value!r}.")


class Sampler:
    """Selects tokens under ``options``. ``seed`` is that of the generator; None is a random one."""

    def __init__(self, options: SamplingOptions, seed: int | None = None) -> None:
        if seed is not None:
            check_number("--seed", seed, 0, is_integer=True)
        self.options, self._rng = options, np.random.default_rng(seed)
        self.start_sequence([])

    def start_sequence(self, prompt_ids: Iterable[int]) -> None:
        """Makes the repetition penalty apply to ``prompt_ids`` and the tokens sampled from now."""
        self._seen_ids = set(prompt_ids)
        self._seen_indices = np.fromiter(self._seen_ids, np.intp)

    def sample_token(self, logits: np.ndarray) -> int:
        """Returns a token id for float32 ``logits`` [vocab_size], which it overwrites."""
        token_ids, weights = self.compute_candidates(logits)
        index = self._sample_index(weights) if len(weights) > 1 else 0
        token_id = index if token_ids is None else int(token_ids[index])
        if self.options.repetition_penalty != 1 and token_id not in self._seen_ids:
            self._seen_ids.add(token_id)
            self._seen_indices = np.append(self._seen_indices, token_id)
        return token_id

    def compute_candidates(self, logits: np.ndarray) -> tuple[np.ndarray | None, np.ndarray]:
        """Returns the distribution of the next token, and overwrites ``logits`` [vocab_size].

        Returns:
            The ids of the tokens that can be sampled [count], or None for the whole vocabulary,
            and their unnormalized probabilities [count].

        Raises:
            OmniQuantError: A logit is NaN or positive infinity.
        """
        options = self.options
        if (penalty := options.repetition_penalty) != 1:
            seen = logits[self._seen_indices]
            logits[self._seen_indices] = np.where(seen < 0, seen * penalty, seen / penalty)
        top_id = logits.argmax()  # argmax treats NaN as the maximum.
        if not math.isfinite(top_logit := logits[top_id]):
            raise OmniQuantError(
                "The logits are not finite, because the model overflows its 16-bit dtype; "
                "quantize it with a _bf16 scheme."
            )
        if options.temperature == 0:
            return np.array([top_id]), np.ones(1, np.float32)

        token_ids, temperature = None, max(options.temperature, _MIN_TEMPERATURE)
        if 0 < options.top_k < len(logits):
            token_ids = _select_top_k(logits, options.top_k)
        else:
            # At a low temperature this skips most of the vocabulary, and its subnormal weights.
            is_candidate = logits >= top_logit + temperature * math.log(_NEGLIGIBLE_WEIGHT)
            if np.count_nonzero(is_candidate) < len(logits) // 4:
                token_ids = np.flatnonzero(is_candidate)
        if token_ids is not None:
            logits = logits[token_ids]
        logits -= top_logit
        logits *= 1 / temperature
        weights = np.exp(logits, out=logits)
        if options.top_p < 1:
            indices = _select_top_p(weights, options.top_p)
            indices = indices[weights[indices] >= options.min_p]
        elif options.min_p > 0:
            indices = np.flatnonzero(weights >= options.min_p)
        else:
            return token_ids, weights
        return indices if token_ids is None else token_ids[indices], weights[indices]

    def _sample_index(self, weights: np.ndarray) -> int:
        """Samples a block and then an index in it, because ``cumsum`` is not vectorized."""
        start = 0
        if len(weights) > 2 * _BLOCK_SIZE:
            block_weights = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK_SIZE))
            start = _BLOCK_SIZE * self._sample_index(block_weights)
            weights = weights[start : start + _BLOCK_SIZE]
        cumulative = weights.cumsum(dtype=np.float64)
        return start + int(cumulative.searchsorted(self._rng.random() * cumulative[-1], "right"))


def _select_top_k(logits: np.ndarray, count: int) -> np.ndarray:
    """Returns the ascending indices of the ``count`` largest ``logits`` and of their ties."""
    # The count-th largest maximum of disjoint groups is a lower bound of the count-th largest
    # logit, and few logits exceed it.
    group_count = min(max(4 * count, 2 * _BLOCK_SIZE), len(logits))
    grouped = logits[: len(logits) // group_count * group_count].reshape(-1, group_count)
    indices = np.flatnonzero(logits >= np.partition(grouped.max(axis=0), -count)[-count])
    candidates = logits[indices]
    return indices[candidates >= np.partition(candidates, -count)[-count]]


def _select_top_p(weights: np.ndarray, fraction: float) -> np.ndarray:
    """Returns the ascending indices of the largest ``weights`` that make ``fraction`` of their sum.

    Ties with the smallest of them are included. Only a superset of the result is sorted.
    """
    required_sum = fraction * float(weights.sum())
    for bound in _NUCLEUS_BOUNDS:
        indices = np.flatnonzero(weights > bound)
        candidates = weights[indices]
        if candidates.sum() >= required_sum:
            break
    descending = np.sort(candidates)[::-1]
    last_index = descending.cumsum(dtype=np.float64).searchsorted(required_sum)
    return indices[candidates >= descending[min(int(last_index), len(descending) - 1)]]
