"""Kernels without target-specific intrinsics, for every target."""
