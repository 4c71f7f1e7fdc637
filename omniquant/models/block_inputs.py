"""Helpers for running the blocks of a transformers model outside its ``forward`` method."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from omniquant.architecture import Architecture
from omniquant.models.lazy_weights import LazyWeights

# Keyword arguments of Gemma 4's blocks.
_PER_LAYER_INPUT, _SHARED_KV = "per_layer_input", "shared_kv_states"


def embed_tokens(
    model: PreTrainedModel,
    weights: LazyWeights,
    embedding: Tensor,
    input_ids: Tensor,
    device: torch.device,
    dtype: torch.dtype,
) -> Tensor:
    """Returns the first block's states, [batch, seq_len, state_size], on ``device`` in ``dtype``.

    Args:
        model: A model with its ``pre_block_modules`` loaded in ``dtype``, on any device.
        weights: Supplies the architecture, and the per-layer embedding if the model has one.
        embedding: The embedding matrix, [vocab_size, embedding_dim], on any device.
        input_ids: Token ids, [batch, seq_len].
    """
    architecture = weights.architecture
    states = embedding[input_ids].to(device, dtype).mul_(architecture.embedding_scale)
    if architecture.pre_block_modules:
        model_device = model.get_parameter(f"{architecture.pre_block_modules[0]}.weight").device
        per_layer_embeds = None
        if per_layer_dim := architecture.per_layer_input_dim:
            table = weights[f"{architecture.family.per_layer_embedding}.weight"]
            per_layer_embeds = table[input_ids].to(model_device, dtype).mul_(per_layer_dim**0.5)
        states, block_kwargs = _capture_block_arguments(
            model, architecture, states.to(model_device), per_layer_embeds
        )
        if per_layer_dim:
            states = torch.cat([states, *(item[_PER_LAYER_INPUT] for item in block_kwargs)], -1)
    kv_size = architecture.state_size - states.shape[-1]
    return (nn.functional.pad(states, (0, kv_size)) if kv_size else states).to(device)


def capture_block_kwargs(
    model: PreTrainedModel,
    architecture: Architecture,
    seq_len: int,
    device: torch.device,
    dtype: torch.dtype,
) -> list[dict[str, Any]]:
    """Returns each block's keyword arguments, such as the attention mask and the RoPE tables.

    They are those of one sample of ``seq_len`` tokens, and broadcast over a batch of any size.
    ``device`` is that of the loaded modules of ``model``, and ``dtype`` that of the hidden states.
    """
    # The arguments depend only on seq_len, so zeros suffice as input.
    embeds = [
        torch.zeros(1, seq_len, column_count, device=device, dtype=dtype)
        for _, column_count in architecture.embedding_shapes.values()
    ]
    return _capture_block_arguments(model, architecture, *embeds)[1]


def call_block(
    block: Callable[..., Any],
    architecture: Architecture,
    block_index: int,
    states: Tensor,
    kwargs: Mapping[str, Any],
) -> Tensor:
    """Returns the states after block ``block_index``, in the shape of ``states``.

    What a block needs from the tokens or from earlier blocks is carried in further channels of the
    states, so that callers store, batch and differentiate a single tensor.

    Args:
        block: The transformers block, or a function with its signature.
        architecture: Its ``state_size`` describes the channels.
        block_index: The index of ``block``.
        states: [batch, seq_len, state_size].
        kwargs: The block's entry of ``capture_block_kwargs``.
    """
    kwargs, shared_kv = dict(kwargs), dict[str, Sequence[Tensor]]()
    if _SHARED_KV in kwargs:
        kwargs[_SHARED_KV] = shared_kv
    if architecture.state_size == architecture.hidden_size:
        return get_primary_output(block(states, **kwargs))
    per_layer_dim, kv_shapes = architecture.per_layer_input_dim, architecture.shared_kv_shapes
    sizes = [architecture.hidden_size, architecture.num_layers * per_layer_dim]
    sizes += (2 * math.prod(shape) for shape in kv_shapes.values())
    hidden_states, per_layer_inputs, *kv_segments = states.split(sizes, -1)
    if per_layer_dim:
        kwargs[_PER_LAYER_INPUT] = per_layer_inputs.split(per_layer_dim, -1)[block_index]
    for (layer_type, shape), segment in zip(kv_shapes.items(), kv_segments, strict=True):
        # The keys and the values are [batch, num_kv_heads, seq_len, head_dim].
        shared_kv[layer_type] = segment.unflatten(-1, (2, *shape)).transpose(1, 3).unbind(2)
    segments = [get_primary_output(block(hidden_states, **kwargs)), per_layer_inputs]
    segments += (item.transpose(1, 2).flatten(2) for kind in kv_shapes for item in shared_kv[kind])
    return torch.cat(segments, -1)


def get_output_layers(model: PreTrainedModel, architecture: Architecture) -> nn.Sequential:
    """Returns the modules of ``model`` that map the last block's output to the LM head's input."""
    return nn.Sequential(*map(model.get_submodule, architecture.post_block_modules))


def get_primary_output(output: Any) -> Any:
    """Returns a module's ``output`` without auxiliary results such as attention weights."""
    return output[0] if isinstance(output, tuple) else output


def apply_softcap(values: Tensor, softcap: float | None) -> Tensor:
    """Returns ``softcap * tanh(values / softcap)``, or ``values`` if ``softcap`` is None."""
    return values if softcap is None else (values / softcap).tanh() * softcap


def compute_logits(
    architecture: Architecture, head_inputs: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """Returns the logits, [..., vocab_size], with the dtype and the device of ``weight``.

    Args:
        architecture: Supplies the scale and the softcap of the logits.
        head_inputs: [..., embedding_dim].
        weight: The LM head's weight, [vocab_size, embedding_dim].
        bias: The LM head's bias, [vocab_size], if it has one.
    """
    bias = None if bias is None else bias.to(weight)
    logits = nn.functional.linear(head_inputs.to(weight), weight, bias)
    if architecture.logit_scale != 1:
        logits = logits * architecture.logit_scale
    return apply_softcap(logits, architecture.logit_limit)


def _capture_block_arguments(
    model: PreTrainedModel,
    architecture: Architecture,
    inputs_embeds: Tensor,
    per_layer_embeds: Tensor | None = None,
) -> tuple[Tensor, list[dict[str, Any]]]:
    """Captures the arguments that ``model`` passes to its blocks, without running the blocks.

    Args:
        model: A model whose blocks may be on the meta device.
        architecture: The architecture of ``model``.
        inputs_embeds: Token embeddings, [batch, seq_len, embedding_dim].
        per_layer_embeds: [batch, seq_len, num_layers * per_layer_input_dim], if the model has them.

    Returns:
        The first block's hidden states, [batch, seq_len, hidden_size], and each block's keyword
        arguments, such as the attention mask and the position embeddings.
    """
    family, inputs = architecture.family, {"inputs_embeds": inputs_embeds}
    if per_layer_embeds is not None:
        inputs["per_layer_inputs"] = per_layer_embeds.unflatten(-1, (architecture.num_layers, -1))
    calls: list[tuple[Tensor, dict[str, Any]]] = []

    def record_call(
        names: list[str], hidden_states: Tensor, *arguments: Any, **kwargs: Any
    ) -> Tensor | tuple[Tensor]:
        calls.append((hidden_states, dict(zip(names, arguments, strict=False)) | kwargs))
        return (hidden_states,) if family.block_returns_tuple else hidden_states

    blocks = list(model.get_submodule(family.blocks).children())
    for block in blocks:
        block.forward = partial(record_call, list(inspect.signature(block.forward).parameters)[1:])
    try:
        model.base_model(**inputs, use_cache=False)
    finally:
        for block in blocks:
            del block.forward
    return calls[0][0], [kwargs for _, kwargs in calls]
