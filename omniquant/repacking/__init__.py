"""Converts externally quantized models to OmniQuant checkpoints, without requantizing them."""
