"""Compares a compiled model with the PyTorch logits that were saved when it was packed."""

from pathlib import Path
from typing import Any

import numpy as np

from omniquant.runtime.engine import Engine
from omniquant.runtime.library import Library
from omniquant.runtime.weights import load_weights

REFERENCE_FILE = "reference.npz"
MAX_MEAN_KL = 0.005
PREFILL_LENGTHS = (70, 9, 3)
"""A prompt, then two small batches that attend to cached pages."""
DECODE_STEPS = 4
"""The decode steps that follow are compared in groups of this size."""


def open_engine(directory: Path, device: Any) -> Engine:
    """Loads the output of ``compile_small_model`` onto the TVM ``device``."""
    library = Library.open(directory)
    token_count = len(np.load(directory / REFERENCE_FILE)["ids"])
    return Engine(library, load_weights(library, directory), device, 2 * token_count)


def compare_with_reference(engine: Engine) -> dict[str, Any]:
    """Returns "mean_kl", the mean KL of each prefill and group of decode steps, and "correct".

    The means are separate so that many correct tokens cannot hide an error in a few.
    """
    reference = np.load(engine.library.directory / REFERENCE_FILE)
    prefill_offsets = np.cumsum(PREFILL_LENGTHS)
    group_offsets = range(prefill_offsets[-1], len(reference["ids"]), DECODE_STEPS)
    offsets = [*prefill_offsets[:-1], *group_offsets]
    groups = [input_ids.tolist() for input_ids in np.split(reference["ids"], offsets)]
    actual = [engine.compute_logits(input_ids) for input_ids in groups[: len(PREFILL_LENGTHS)]]
    actual += [
        np.stack([engine.compute_next_logits([token_id]) for token_id in input_ids])
        for input_ids in groups[len(PREFILL_LENGTHS) :]
    ]
    expected = np.split(reference["logits"], offsets)
    mean_kl = [_compute_mean_kl(*pair) for pair in zip(expected, actual, strict=True)]
    return {"mean_kl": mean_kl, "correct": all(kl <= MAX_MEAN_KL for kl in mean_kl)}


def _compute_mean_kl(expected_logits: np.ndarray, actual_logits: np.ndarray) -> float:
    log_p, log_q = (
        logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)
        for logits in (expected_logits.astype(np.float64), actual_logits.astype(np.float64))
    )
    return float((np.exp(log_p) * (log_p - log_q)).sum(-1).mean())
