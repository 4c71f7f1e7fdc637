"""Relax layers and the pass that fuses them into kernels."""
