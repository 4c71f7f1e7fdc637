"""Functions that several calibration test modules share."""

import hashlib

import numpy as np


def read_files(directory):
    """Returns the bytes of each file in ``directory``, by name."""
    return {file.name: file.read_bytes() for file in directory.iterdir()}


def hash_files(directory):
    """Returns each file's SHA-256. On the raw bytes, pytest takes minutes to print a difference."""
    return {name: hashlib.sha256(data).hexdigest() for name, data in read_files(directory).items()}


def write_random_text(path, seed):
    """Writes 20,000 random characters to ``path``, and returns ``path``."""
    path.write_text("".join(np.random.default_rng(seed).choice(list("etaoin shrdlu.\n"), 20000)))
    return path


def compute_kl_divergence(expected_logits, actual_logits):
    """Returns the mean KL divergence per token of ``actual_logits`` from ``expected_logits``."""
    log_p, log_q = expected_logits.detach().log_softmax(-1), actual_logits.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean()
