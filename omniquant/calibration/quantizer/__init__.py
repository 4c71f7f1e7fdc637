"""Quantization parameters and fake quantization."""
