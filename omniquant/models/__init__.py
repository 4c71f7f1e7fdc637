"""Resolves and loads Hugging Face models. torch and transformers are imported on first use."""

from omniquant.models.hub import resolve_model
from omniquant.models.loading import load_model, load_tokenizer

__all__ = ["load_model", "load_tokenizer", "resolve_model"]
