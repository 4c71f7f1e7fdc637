"""Runs a model block by block, and checks its activations."""
