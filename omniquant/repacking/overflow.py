"""Detects whether a repacked model's activations exceed the range of float16."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from omniquant.checkpoint.auxiliary_files import VOCABULARY_FILES, match_files
from omniquant.models.block_inputs import get_primary_output
from omniquant.models.lazy_weights import LazyWeights
from omniquant.models.loading import load_tokenizer

# The largest activations occur at the first token and at the first delimiters.
_PROBE_TEXT = "Rivers run to the sea.\n\nQ: What is 12 + 30?\nA: It is 42, of course."


@torch.no_grad()
def overflows_float16(checkpoint_directory: Path) -> bool:
    """Runs a short text through the checkpoint in float32, with one block in memory at a time."""
    weights = LazyWeights(checkpoint_directory)
    architecture, token_ids = weights.architecture, list(range(16))
    if match_files(checkpoint_directory, VOCABULARY_FILES):
        token_ids = load_tokenizer(checkpoint_directory).encode(_PROBE_TEXT)
    input_ids = torch.tensor([token_ids[: architecture.max_positions]]) % architecture.vocab_size
    model = weights.load_full_model("cpu", torch.float32, resident_block_count=0)
    absmaxes: list[torch.Tensor] = []

    def record_absmax(_module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        for value in (*inputs[:1], get_primary_output(output)):
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel():
                absmaxes.append(value.abs().max())

    for module in model.modules():
        module.register_forward_hook(record_absmax)
    model(input_ids, use_cache=False)
    return bool(torch.stack(absmaxes).max() > torch.finfo(torch.float16).max)
