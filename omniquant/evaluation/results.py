"""The results of ``omniquant.eval``. The field names are the keys of ``--json``."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TokenMetrics:
    """Means over a set of predicted tokens.

    Standard errors are None with too few independent samples. The baseline, KL and top-1 fields
    are None without a baseline.
    """

    perplexity: float
    perplexity_stderr: float | None
    tokens: int
    """The number of predicted tokens. The first token of a sample is not predicted."""
    independent_samples: int
    """The number of conversations and runs of text from which the standard errors come."""
    baseline_perplexity: float | None = None
    baseline_perplexity_stderr: float | None = None
    kl: float | None = None
    """The mean of KL(baseline || model) over tokens, in nats."""
    kl_stderr: float | None = None
    kl_p99: float | None = None
    """The 99th percentile of the per-token KL divergence."""
    top1: float | None = None
    """The fraction of positions at which both models have the same argmax."""
    top1_stderr: float | None = None


@dataclass(frozen=True)
class WorstCase:
    """A conversation, with the metrics of its assistant's tokens and its worst prediction."""

    location: str
    """The file name and line."""
    tokens: int
    perplexity: float
    kl: float | None
    top1: float | None
    prompt: str
    """The message before the reply that has the highest KL (without a baseline, loss)."""
    context: str
    """The text of that reply just before its worst token."""
    expected_token: str
    """The baseline's most likely token there. Without a baseline, the conversation's token."""
    predicted_token: str
    """The model's most likely token there."""


@dataclass(frozen=True, kw_only=True)
class Evaluation(TokenMetrics):
    """The metrics of all tokens, and details of the conversations among the samples."""

    windows: int
    """The number of samples."""
    seq_len: int
    """The length of the longest sample."""
    conversations: int
    """The number of samples that are conversations."""
    truncated: int
    """The number of conversations that were cut to ``seq_len``."""
    assistant: TokenMetrics | None
    """The metrics of the assistant's tokens alone. None if there are none."""
    worst: list[WorstCase]
    """The conversations with the highest KL on those tokens (without a baseline, perplexity)."""
    simulated: bool = False
    """Whether the model or the baseline uses a scheme that no kernel implements."""
    baseline_is_source: bool | None = None
    """Whether the baseline has the checksum of the model that the checkpoint was quantized from.
    None unless the model is a checkpoint that records one, and the baseline is full-precision."""
