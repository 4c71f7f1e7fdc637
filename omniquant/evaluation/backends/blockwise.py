"""The ``torch`` backend for models that exceed device memory: one block is loaded at a time."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from omniquant.errors import OmniQuantError
from omniquant.evaluation.backends import CHUNK_TOKENS
from omniquant.evaluation.backends.pytorch import select_dtype
from omniquant.models.block_inputs import (
    call_block,
    capture_block_kwargs,
    compute_logits,
    embed_tokens,
    get_output_layers,
)
from omniquant.models.lazy_weights import LazyWeights
from omniquant.models.meta_model import create_meta_model
from omniquant.models.simulation import simulate_activation_quantization
from omniquant.utils.resources import get_free_bytes

# Host memory for the hidden states of one pass. Each pass reads all weights from disk once.
_MAX_HIDDEN_STATE_BYTES = 2**29
# Fraction of free memory that weights may take. The remainder is for activations and logits.
_MAX_WEIGHT_FRACTION = 0.8


def fits_in_memory(model_directory: Path, device: torch.device) -> bool:
    """Returns whether all dense weights of the model fit in the free memory of ``device``."""
    parameter_count = sum(p.numel() for p in create_meta_model(model_directory).parameters())
    weight_bytes = parameter_count * select_dtype(model_directory, device).itemsize
    return weight_bytes <= _MAX_WEIGHT_FRACTION * get_free_bytes(device)


class BlockwiseBackend:
    """Runs the model in ``model_directory`` on ``device``, reading each block from disk on demand.

    The transformers model computes each block's attention mask and position embeddings, so this
    class has no code for specific families. It implements ``Backend``, except for generation.

    Attributes:
        architecture: The model's architecture.
        blocks: The transformer blocks. Each is on the meta device except while it runs.
    """

    def __init__(self, model_directory: Path, device: torch.device) -> None:
        self._model_directory = model_directory
        self._device = device
        self._dtype = select_dtype(model_directory, device)
        self._weights = LazyWeights(model_directory)
        self.architecture = self._weights.architecture
        self._model = self._weights.load_partial_model(device, self._dtype)
        self._output_layers = get_output_layers(self._model, self.architecture)
        block_list = self._model.get_submodule(self.architecture.family.blocks)
        self.blocks = list(block_list.children())
        if checkpoint := self._weights.checkpoint:
            simulate_activation_quantization(block_list, checkpoint.scheme.activations)

    @torch.no_grad()
    def iter_logits(self, sequences: Sequence[Tensor]) -> Iterator[Tensor]:
        """See ``Backend.iter_logits``."""
        sequence_bytes = max(map(len, sequences)) * self.architecture.state_size * 4
        sequences_per_pass = max(1, _MAX_HIDDEN_STATE_BYTES // sequence_bytes)
        for start in range(0, len(sequences), sequences_per_pass):
            pass_sequences = sequences[start : start + sequences_per_pass]
            yield from self._apply_lm_head(self.run_blocks(pass_sequences))

    def reset(self) -> NoReturn:
        """Raises ``OmniQuantError``: generation would read every weight for every token."""
        raise OmniQuantError(
            f"{self._model_directory} runs block by block, which cannot generate text; "
            "use a --device with enough memory for the entire model."
        )

    def step(self, token_ids: Sequence[int]) -> NoReturn:
        """Raises ``OmniQuantError``, like ``reset``."""
        self.reset()

    @torch.no_grad()
    def run_blocks(self, sequences: Sequence[Tensor]) -> list[Tensor]:
        """Runs the int64 ``[seq_len]`` tensors in ``sequences`` through each block in order.

        Returns:
            For each sequence, the last block's output ``[1, seq_len, state_size]`` on the CPU.
        """
        model, device, dtype = self._model, self._device, self._dtype
        all_hidden_states = self._embed_sequences(sequences)
        # Most sequences have the same length.
        get_kwargs = lru_cache(1)(partial(capture_block_kwargs, model, self.architecture))
        for block_index, block in enumerate(self.blocks):
            with self._weights.load_block(block, block_index, device, dtype):
                for hidden_states in all_hidden_states:
                    kwargs = get_kwargs(hidden_states.shape[1], device, dtype)[block_index]
                    inputs = hidden_states.to(device)
                    hidden_states.copy_(
                        call_block(block, self.architecture, block_index, inputs, kwargs)
                    )
        return all_hidden_states

    def _embed_sequences(self, sequences: Sequence[Tensor]) -> list[Tensor]:
        """Returns the first block's input ``[1, seq_len, state_size]`` for each sequence."""
        embedding = self._weights[f"{self.architecture.family.embedding}.weight"]
        return [
            embed_tokens(
                self._model, self._weights, embedding, input_ids[None], self._device, self._dtype
            ).cpu()
            for input_ids in sequences
        ]

    def _apply_lm_head(self, all_hidden_states: Sequence[Tensor]) -> Iterator[Tensor]:
        lm_head = self._weights[f"{self.architecture.family.lm_head}.weight"]
        lm_head = lm_head.to(self._device, self._dtype)
        bias = self._weights.read_head_bias()
        for hidden_states in all_hidden_states:
            for chunk in hidden_states[0, :, : self.architecture.hidden_size].split(CHUNK_TOKENS):
                head_inputs = self._output_layers(chunk.to(self._device))
                yield compute_logits(self.architecture, head_inputs, lm_head, bias)
