"""PyTorch reference results for a checkpoint."""

import numpy as np
import torch

from omniquant.models.loading import load_model
from tests.mlc_plugin.logits import CHUNK_LENGTHS, compute_logits

MAX_MEAN_KL = 0.005


def make_input_ids(checkpoint, token_count):
    return np.random.default_rng(0).integers(checkpoint.architecture.vocab_size, size=token_count)


@torch.no_grad()
def compute_log_probabilities(checkpoint, input_ids):
    model = load_model(checkpoint.path, torch.float32, "cpu")
    return model(torch.tensor(input_ids)[None]).logits[0].log_softmax(-1)


def compute_kl(checkpoint, input_ids, logits):
    """Returns the KL divergence of ``logits`` from PyTorch's at each position."""
    expected = compute_log_probabilities(checkpoint, input_ids)
    actual = torch.tensor(logits).log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).numpy()


def assert_logits_match_pytorch(checkpoint, directory, library, chunk_lengths=CHUNK_LENGTHS):
    input_ids = make_input_ids(checkpoint, sum(chunk_lengths))
    logits = compute_logits(directory, library, input_ids, chunk_lengths)
    kl = compute_kl(checkpoint, input_ids, logits)
    assert kl.mean() < MAX_MEAN_KL
    assert kl.max() < 10 * MAX_MEAN_KL
