"""Calibration benchmarks: the perplexity, the KL divergence and the run time of each recipe."""
