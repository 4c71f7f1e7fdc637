import json
import random

import numpy as np
import pytest
import torch
import transformers

from omniquant import OmniQuantError
from omniquant.runtime.generation_config import resolve_generation_options
from omniquant.runtime.sampling import Sampler, SamplingOptions


def process_with_transformers(options, input_ids, logits):
    """Returns float64 probabilities, from the processors in the order of ``generate``."""
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(float(options.repetition_penalty)),
        transformers.TemperatureLogitsWarper(float(options.temperature)),
        transformers.TopKLogitsWarper(options.top_k or len(logits)),
    ]
    if options.top_p < 1:
        processors.append(transformers.TopPLogitsWarper(options.top_p))
    processors.append(transformers.MinPLogitsWarper(options.min_p))
    scores = torch.from_numpy(logits)[None].double()
    for processor in processors:
        scores = processor(torch.tensor([input_ids]), scores)
    return scores.softmax(-1)[0].numpy()


def compute_probabilities(options, input_ids, logits):
    sampler, probabilities = Sampler(options), np.zeros(len(logits))
    sampler.start_sequence(input_ids)
    token_ids, weights = sampler.compute_candidates(logits.copy())
    probabilities[slice(None) if token_ids is None else token_ids] = weights
    return probabilities / probabilities.sum()


@pytest.mark.parametrize(("vocab_size", "trial_count"), [(7, 60), (5003, 60), (262_144, 6)])
def test_distribution_matches_the_logits_processors_of_transformers(vocab_size, trial_count):
    rng, array_rng = random.Random(vocab_size), np.random.default_rng(vocab_size)
    for _ in range(trial_count):
        logits = rng.choice([1, 4, 12]) * array_rng.standard_normal(vocab_size, np.float32)
        logits[rng.randrange(vocab_size)] = -np.inf
        input_ids = [*logits.argsort()[-3:], *array_rng.integers(vocab_size, size=20)]
        options = SamplingOptions(
            repetition_penalty=rng.choice([1, 0.8, 1.3]),
            temperature=rng.choice([0.2, 0.7, 1, 3]),
            top_k=rng.choice([0, 0, 0, 1, 5, 50, 3000, 10**6]),
            top_p=rng.choice([1, 0, 0.1, 0.9, 0.99]),
            min_p=rng.choice([0, 0, 0.05, 1]),
        )
        actual = compute_probabilities(options, input_ids, logits)
        expected = process_with_transformers(options, input_ids, logits)
        assert np.abs(actual - expected).max() < 1e-5, options
        assert np.abs(actual - expected).sum() < 1e-4, options


def test_top_k_keeps_ties_as_transformers_does():
    logits, options = np.array([1, 3, 1, 0], np.float32), SamplingOptions(temperature=1, top_k=2)
    expected = process_with_transformers(options, [0], logits)
    np.testing.assert_allclose(compute_probabilities(options, [0], logits), expected, atol=1e-7)


@pytest.mark.parametrize("filters", [{}, {"top_k": 4, "top_p": 0.8}])
def test_sampler_frequencies_follow_the_distribution(filters):
    logits, options = np.full(1500, -np.inf, np.float32), SamplingOptions(temperature=2, **filters)
    logits[[0, 511, 512, 700, 1499]] = [0, 1, 2, -1, 1.5]
    sampler = Sampler(options, seed=0)
    counts = np.bincount([sampler.sample_token(logits.copy()) for _ in range(4000)], minlength=1500)
    expected = process_with_transformers(options, [0], logits)
    np.testing.assert_array_equal(counts > 0, expected > 0)
    np.testing.assert_allclose(counts / 4000, expected, atol=0.025)


def test_greedy_repetition_penalty_covers_the_prompt_and_the_reply_once():
    sampler, logits = Sampler(SamplingOptions(repetition_penalty=2)), np.float32([4, 3, 2.5, 1])
    for _ in range(2):
        sampler.start_sequence([0, 0])
        assert [sampler.sample_token(logits.copy()) for _ in range(4)] == [1, 2, 0, 0]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_sampler_rejects_logits_that_are_not_finite(value, temperature):
    with pytest.raises(OmniQuantError, match="overflows"):
        Sampler(SamplingOptions(temperature=temperature)).sample_token(np.float32([0, value, 1]))


@pytest.mark.parametrize(
    ("config", "arguments", "expected"),
    [
        (None, {}, {}),
        (None, {"top_p": 0.9}, {"temperature": 1, "top_p": 0.9}),
        (None, {"top_k": 5, "temperature": 0}, {"top_k": 5}),
        ({"do_sample": True, "top_p": None, "num_beams": 1}, {}, {"temperature": 1, "top_k": 50}),
        (
            {"temperature": 0.6, "repetition_penalty": 1.1, "top_k": -1},
            {},
            {"repetition_penalty": 1.1},
        ),
        (
            {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95},
            {"top_k": 0, "top_p": None},
            {"temperature": 0.6, "top_p": 0.95},
        ),
    ],
)
def test_arguments_override_the_generation_config(tmp_path, config, arguments, expected):
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    actual = resolve_generation_options(config and tmp_path, None, **arguments)
    assert actual == (SamplingOptions(**expected), 512)


def test_generation_config_supplies_the_reply_length(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 9}')
    assert [resolve_generation_options(tmp_path, value)[1] for value in (None, 3)] == [9, 3]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "does not exist"),
        ({"no_repeat_ngram_size": 3}, "sets no_repeat_ngram_size"),
        ({"top_p": "high"}, "--top-p must be a finite number from 0 to 1; got 'high'"),
    ],
)
def test_unusable_generation_config_is_rejected(tmp_path, config, message):
    if config:
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
    with pytest.raises(OmniQuantError, match=message):
        resolve_generation_options(tmp_path, None)
