"""Helpers that build TensorIR."""
