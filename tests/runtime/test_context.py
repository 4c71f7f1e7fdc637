"""The built-in runtime beyond a sliding window, and on both sides of LongRoPE's short length."""

import numpy as np
import pytest
import torch

from omniquant.models.loading import load_model
from omniquant.runtime.loading import Model
from tests.tiny_models import save_named_model

SHORT_LENGTH, WINDOW = 40, 19
TOKEN_IDS = np.random.default_rng(0).integers(300, size=90).tolist()


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_named_model(
        tmp_path_factory.mktemp("phi3"),
        "phi3-long-partial-rope",
        original_max_position_embeddings=SHORT_LENGTH,
        sliding_window=WINDOW,
    )


@pytest.fixture(scope="module")
def assert_matches_transformers(model_directory):
    """Compares logits with the last ones of a forward pass over ``length`` tokens."""
    model = load_model(model_directory, torch.float32, "cpu")

    @torch.no_grad()
    def assert_matches(logits, length):
        actual = torch.tensor(np.atleast_2d(logits)).log_softmax(-1)
        expected = model(torch.tensor([TOKEN_IDS[:length]])).logits[0, -len(actual) :]
        expected = expected.log_softmax(-1)
        assert (expected.exp() * (expected - actual)).sum(-1).max() < 1e-4, length

    return assert_matches


@pytest.fixture
def engine(model_directory):
    return Model.open(model_directory).load_engine("cpu", len(TOKEN_IDS))


@pytest.mark.parametrize("length", [SHORT_LENGTH, SHORT_LENGTH + 1, len(TOKEN_IDS)])
def test_prefill_matches_transformers_at_every_position(
    engine, assert_matches_transformers, length
):
    assert_matches_transformers(engine.compute_logits(TOKEN_IDS[:length]), length)


def test_decode_matches_transformers_across_short_length(engine, assert_matches_transformers):
    engine.compute_next_logits(TOKEN_IDS[:30])
    for length in range(31, 71):
        assert_matches_transformers(engine.compute_next_logits([TOKEN_IDS[length - 1]]), length)
        assert engine.length == length


def test_second_prompt_recomputes_the_first_with_long_factors(engine, assert_matches_transformers):
    engine.compute_logits(TOKEN_IDS[:25])
    assert_matches_transformers(engine.compute_logits(TOKEN_IDS[25:60]), 60)


@pytest.mark.parametrize("kept_length", [0, 30])
def test_truncated_sequence_has_short_factors_again(
    engine, assert_matches_transformers, kept_length
):
    engine.compute_next_logits(TOKEN_IDS)
    engine.truncate(kept_length)
    assert_matches_transformers(engine.compute_next_logits(TOKEN_IDS[kept_length:35]), 35)
