import math
import statistics
import weakref

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.distributions import Categorical, kl_divergence

from omniquant.errors import OmniQuantError
from omniquant.evaluation.backends import CHUNK_TOKENS
from omniquant.evaluation.scoring import score_samples
from omniquant.evaluation.standard_errors import compute_mean_and_stderr
from omniquant.testing import make_tiny_tokenizer
from omniquant.text.evaluation_samples import EvaluationSample


class BigramBackend:
    """A backend whose logits are the row of ``bigram_logits`` for the current token."""

    def __init__(self, bigram_logits):
        self.bigram_logits = bigram_logits
        self.live_chunks = weakref.WeakSet()
        self.max_live_chunks = 0

    def iter_logits(self, sequences):
        for chunk in (chunk for ids in sequences for chunk in ids.split(CHUNK_TOKENS)):
            logits = self.bigram_logits[chunk]
            self.live_chunks.add(logits)
            self.max_live_chunks = max(self.max_live_chunks, len(self.live_chunks))
            yield logits


def evaluate_rows(input_ids, *backends):
    samples = [EvaluationSample(ids, f"sample {n}") for n, ids in enumerate(input_ids, start=1)]
    return score_samples(samples, *backends).summarize(make_tiny_tokenizer())


def make_conversation(token_ids, mask, *texts):
    roles = ("user", "assistant") * 2
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return EvaluationSample(torch.tensor(token_ids), texts[0], torch.tensor(mask).bool(), messages)


def compute_stderr(token_values):
    return statistics.stdev(token_values.mean(1).tolist()) / math.sqrt(len(token_values))


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(num_samples=st.integers(8, 10), seq_len=st.integers(2, 3 * CHUNK_TOKENS))
@example(num_samples=8, seq_len=CHUNK_TOKENS)
@example(num_samples=8, seq_len=CHUNK_TOKENS + 1)
@example(num_samples=8, seq_len=CHUNK_TOKENS + 2)
def test_score_samples_matches_torch_distributions(num_samples, seq_len):
    generator = torch.Generator().manual_seed(seq_len)
    signal, noise = torch.randn(2, 201, 201, generator=generator)
    model_logits, baseline_logits = 3 * signal + noise, 3 * signal
    input_ids = torch.randint(201, (num_samples, seq_len), generator=generator)
    result = evaluate_rows(input_ids, BigramBackend(model_logits), BigramBackend(baseline_logits))

    q, p = (
        Categorical(logits=logits.double()[input_ids[:, :-1]])
        for logits in (model_logits, baseline_logits)
    )
    loss, baseline_loss = -q.log_prob(input_ids[:, 1:]), -p.log_prob(input_ids[:, 1:])
    kl, agreement = kl_divergence(p, q), (p.mode == q.mode).double()
    expected = {
        "perplexity": loss.mean().exp(),
        "perplexity_stderr": loss.mean().exp() * compute_stderr(loss),
        "baseline_perplexity": baseline_loss.mean().exp(),
        "baseline_perplexity_stderr": baseline_loss.mean().exp() * compute_stderr(baseline_loss),
        "kl": kl.mean(),
        "kl_stderr": compute_stderr(kl),
        "kl_p99": kl.quantile(0.99),
        "top1": agreement.mean(),
        "top1_stderr": compute_stderr(agreement),
        "windows": num_samples,
        "seq_len": seq_len,
        "tokens": num_samples * (seq_len - 1),
    }
    expected = {key: float(value) for key, value in expected.items()}
    assert {key: getattr(result, key) for key in expected} == pytest.approx(expected, rel=1e-3)
    assert (result.assistant, result.worst, result.independent_samples) == (None, [], num_samples)


@pytest.mark.parametrize("num_samples", [1, 2, 7, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_perplexity_of_uniform_logits_is_vocab_size(num_samples, dtype):
    uniform = BigramBackend(torch.zeros(1, 50257, dtype=dtype))
    result = evaluate_rows(torch.zeros(num_samples, 9, dtype=torch.int64), uniform)
    assert result.perplexity == pytest.approx(50257, rel=1e-5)
    assert result.perplexity_stderr == (None if num_samples < 8 else pytest.approx(0, abs=1e-6))


def test_score_samples_frees_consumed_logits():
    model, baseline = BigramBackend(torch.zeros(1, 5)), BigramBackend(torch.zeros(1, 5))
    evaluate_rows(torch.zeros(4, 8 * CHUNK_TOKENS, dtype=torch.int64), model, baseline)
    assert max(model.max_live_chunks, baseline.max_live_chunks) <= 3


@pytest.mark.parametrize(
    ("logit", "baseline_logit", "message"),
    [
        (math.nan, 0.0, "model's logits are not finite in sample 2"),
        (0.0, math.inf, "baseline's logits are not finite in sample 2"),
        (1e6, 0.0, "too large for a perplexity"),
    ],
)
def test_score_samples_rejects_nonfinite_metrics(logit, baseline_logit, message):
    models = [
        BigramBackend(torch.tensor([[0.0, 0.0], [value, 0.0]])) for value in (logit, baseline_logit)
    ]
    with pytest.raises(OmniQuantError, match=message):
        evaluate_rows(torch.tensor([[0, 0], [1, 1]]), *models)


def test_stderr_matches_simulated_spread_of_correlated_unequal_samples():
    rng = np.random.default_rng(0)
    clusters = np.repeat(np.arange(40), 3)
    estimates = []
    for _ in range(400):
        counts = rng.integers(1, 50, len(clusters))
        sums = counts * (rng.normal(size=40)[clusters] + 0.3 * rng.normal(size=len(clusters)))
        estimates.append(compute_mean_and_stderr(sums, counts, clusters.tolist()))
    means, stderrs = np.array(estimates).T
    assert stderrs.mean() == pytest.approx(means.std(), rel=0.1)


def test_stderr_pools_adjacent_samples_of_text():
    backend = BigramBackend(torch.tensor([[0.0, 0.0], [5.0, 0.0]]))
    document_ids = torch.arange(32) % 2
    input_ids = document_ids[:, None].expand(32, 4)
    expected = evaluate_rows(input_ids, backend)
    actual = evaluate_rows(input_ids.repeat_interleave(5, dim=0), backend)
    assert actual.independent_samples == 32
    assert actual.perplexity_stderr == pytest.approx(expected.perplexity_stderr)


def test_duplicates_and_prefixes_of_conversations_are_one_independent_sample():
    samples = [make_conversation([0, 1, 0], [0, 1, 1], "q", "a")] * 9
    samples += [make_conversation([0, 1, 0, 1], [0, 1, 0, 1], "q", "a", "q2", "a2")]
    samples += [make_conversation([0, 1], [0, 1], "other", "a")]
    scores = score_samples(samples, BigramBackend(torch.zeros(2, 2)))
    result = scores.summarize(make_tiny_tokenizer())
    assert (result.windows, result.independent_samples, result.perplexity_stderr) == (11, 2, None)
    assert len(result.worst) == 2


def test_worst_case_names_reply_and_token_with_highest_assistant_kl():
    tokenizer = make_tiny_tokenizer()
    a, b, c, x, y = tokenizer.convert_tokens_to_ids(list("abcxy"))
    baseline_logits = torch.zeros(300, 300)
    baseline_logits[:, x] = 9
    logits = baseline_logits.clone()
    logits[b, y], logits[c, y] = 11, 30  # The models differ after "b", and more after "c".
    samples = [
        make_conversation([c, a, a, a], [0, 0, 1, 1], "differs in the prompt", "reply"),
        make_conversation([a, a, a, a, b, a], [0, 1, 0, 1, 1, 1], "first", "r", "second", "r"),
        make_conversation([a, a], [0, 0], "has no reply"),
    ]
    scores = score_samples(samples, BigramBackend(logits), BigramBackend(baseline_logits))
    worst, unchanged = scores.summarize(tokenizer).worst
    kl = kl_divergence(Categorical(logits=baseline_logits[b]), Categorical(logits=logits[b])).item()
    assert (worst.location, worst.prompt, worst.tokens, worst.top1) == ("first", "second", 4, 0.75)
    assert (worst.context, worst.expected_token, worst.predicted_token) == ("ab", "x", "y")
    assert (worst.kl, unchanged.kl) == pytest.approx((kl / 4, 0), abs=1e-5)
    reply, reply_kl = scores.find_worst_reply(1)
    assert (reply.prompt_ids, reply.history) == ([a, a, a], samples[1].messages[:3])
    assert reply_kl == pytest.approx(kl / 3, rel=1e-4)
