"""Means and standard errors of correlated observations."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from omniquant.evaluation.formatting import MIN_INDEPENDENT_SAMPLES


def compute_mean_and_stderr(
    sums: ArrayLike, counts: ArrayLike, clusters: Sequence[Hashable]
) -> tuple[float, float | None]:
    """Returns ``sum(sums) / sum(counts)`` and its cluster-robust standard error.

    Args:
        sums: For each sample, the sum of its observations, such as its tokens' losses.
        counts: For each sample, the positive number of its observations.
        clusters: For each sample, a key. Only samples with different keys count as independent.

    Returns:
        The standard error is None for fewer than ``MIN_INDEPENDENT_SAMPLES`` clusters.
    """
    sums, counts = np.asarray(sums, np.float64), np.asarray(counts, np.float64)
    mean = float(sums.sum() / counts.sum())
    cluster_indices = {key: index for index, key in enumerate(dict.fromkeys(clusters))}
    cluster_count = len(cluster_indices)
    if cluster_count < MIN_INDEPENDENT_SAMPLES:
        return mean, None
    residuals = np.bincount([cluster_indices[key] for key in clusters], sums - mean * counts)
    variance = cluster_count / (cluster_count - 1) * float(np.square(residuals).sum())
    return mean, math.sqrt(variance) / float(counts.sum())
