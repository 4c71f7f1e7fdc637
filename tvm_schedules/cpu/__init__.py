"""Vectorized kernels for CPUs."""
