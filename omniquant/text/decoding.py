"""Batched incremental decoding with a transformers model, one token per step."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    Cache,
    DynamicCache,
    DynamicLayer,
    PreTrainedModel,
)
from transformers.cache_utils import DynamicSlidingWindowLayer

from omniquant.architecture import Architecture
from omniquant.errors import OmniQuantError
from omniquant.utils.resources import get_free_bytes

MAX_CPU_KV_CACHE_BYTES = 2**30
"""The budget of the KV cache on a CPU."""
_MAX_BATCH = 64
_ATTENTION_IMPLEMENTATION = "omniquant_decode"

DecodeStep = Callable[[torch.Tensor], torch.Tensor]
"""Appends one token id per sequence, [batch], and returns the next logits, [batch, vocab_size]."""


def get_max_batch_size(model: PreTrainedModel, seq_len: int) -> int:
    """Returns the number of sequences of ``seq_len`` tokens to decode at once, from 1 to 64.

    Their KV cache fits in half of a GPU's free memory, or in ``MAX_CPU_KV_CACHE_BYTES``.
    """
    budget = (
        get_free_bytes(model.device) // 2 if model.device.type == "cuda" else MAX_CPU_KV_CACHE_BYTES
    )
    try:
        architecture = Architecture.from_config(model.config.to_dict())
        sequence_bytes = compute_cache_bytes(architecture, seq_len, model.dtype)
    except OmniQuantError:  # ``eval`` takes any model. Assume no grouped-query attention.
        value_count = 2 * model.config.num_hidden_layers * model.config.hidden_size * seq_len
        sequence_bytes = value_count * model.dtype.itemsize
    return max(1, min(_MAX_BATCH, budget // sequence_bytes))


def compute_cache_bytes(architecture: Architecture, token_count: int, dtype: torch.dtype) -> int:
    """Returns the size of the KV cache and the recurrent states of one sequence."""
    recurrent_count = len(architecture.recurrent_layers)
    kv_dim = architecture.num_kv_heads * architecture.head_dim
    kv_value_count = 2 * architecture.kv_layer_count * kv_dim * token_count
    state_bytes = recurrent_count * architecture.recurrent_state_size * torch.float32.itemsize
    return kv_value_count * dtype.itemsize + state_bytes


def make_cache_arguments(model: PreTrainedModel, cache: Cache) -> dict[str, Any]:
    """Returns the keyword arguments that make ``model.forward`` use ``cache``."""
    # The argument's name differs between releases of transformers 5.
    has_cache_parameter = "cache" in inspect.signature(model.forward).parameters
    return {"use_cache": True, "cache" if has_cache_parameter else "past_key_values": cache}


@contextmanager
def start_decoding(model: PreTrainedModel, max_tokens: int) -> Iterator[DecodeStep]:
    """Yields a function that decodes one step of initially empty sequences, up to ``max_tokens``.

    The attention of ``model`` is replaced, so it must not be called in any other way meanwhile.
    """
    cache = DynamicCache(config=model.config)
    for index, layer in enumerate(cache.layers):
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):  # Not a recurrent state.
            cache.layers[index] = _PreallocatedCacheLayer(max_tokens)
    arguments = make_cache_arguments(model, cache)

    @torch.no_grad()
    def decode_step(token_ids: torch.Tensor) -> torch.Tensor:
        return model(token_ids[:, None].to(model.device), **arguments).logits[:, 0]

    original_implementation = model.config._attn_implementation
    if not getattr(model.config, "attn_logit_softcapping", None):  # SDPA has no softcap.
        model.config._attn_implementation = _ATTENTION_IMPLEMENTATION
    try:
        yield decode_step
    finally:
        model.config._attn_implementation = original_implementation


def _compute_decode_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[torch.Tensor, None]:
    """Treats the query heads that share a KV head as query positions of a single head.

    Each key is then read once instead of once per head, which is 4x faster in bfloat16 on a CPU.
    """
    batch, num_heads, _, head_dim = query.shape
    grouped_query = query.reshape(batch, key.shape[1], -1, head_dim)
    output = torch.nn.functional.scaled_dot_product_attention(
        grouped_query, key, value, attention_mask, scale=scaling
    )
    return output.reshape(batch, 1, num_heads, -1), None


AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _compute_decode_attention)
# Without a mask function, sliding windows would be ignored.
AttentionMaskInterface.register(_ATTENTION_IMPLEMENTATION, AttentionMaskInterface()["sdpa"])


class _PreallocatedCacheLayer(DynamicLayer):
    """One layer of a KV cache that grows within a preallocated buffer.

    ``DynamicCache`` copies its contents at every step, and ``StaticCache`` makes attention process
    the unused positions too.
    """

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Appends [batch, num_kv_heads, tokens, head_dim] each; returns all keys and values."""
        start = self.get_seq_length()
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            # Under latent attention, the two have different sizes.
            self._storage = [
                states.new_empty(*states.shape[:2], self._capacity, states.shape[3])
                for states in (key_states, value_states)
            ]
        keys, values = (buffer[:, :, : start + key_states.shape[2]] for buffer in self._storage)
        keys[:, :, start:], values[:, :, start:] = key_states, value_states
        self.keys, self.values = keys, values
        return keys, values
