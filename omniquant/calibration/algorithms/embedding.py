"""Quantizes the vocabulary matrices: the embedding and the LM head."""

import math

import numpy as np
import torch
from torch import Tensor

from omniquant.calibration.algorithms.gptq import GPTQSolver
from omniquant.calibration.algorithms.observers import HessianAccumulator, compute_column_importance
from omniquant.calibration.config import CalibrationConfig
from omniquant.calibration.distributed import ProcessGroup
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.calibration.execution.overflow import check_activation_overflow
from omniquant.calibration.quantizer.clip_search import search_clip_ratios
from omniquant.calibration.quantizer.qparams import (
    FLOAT16_PRECISION,
    QuantParams,
    compute_group_bounds,
    get_inference_dtype,
    split_into_groups,
)
from omniquant.calibration.training.loss import get_train_indices
from omniquant.checkpoint import QuantizedMatrix
from omniquant.checkpoint.layout import get_vocab_formats, get_vocab_matrix_shapes
from omniquant.scheme import LayerFormat, Scheme

# The number of tokens per input feature that suffices to estimate the LM head's Hessian.
HEAD_TOKENS_PER_FEATURE = 8
# A tied matrix also serves embedding lookups, for which errors in all directions cost the same.
# High damping adds that isotropic term to the Hessian.
HEAD_DAMPING = 0.1
_CHUNK_ROWS = 4096


def compute_head_hessian(
    fp_model: FullPrecisionModel,
    config: CalibrationConfig,
    input_ids: Tensor,
    process_group: ProcessGroup,
    hidden_state_device: torch.device,
) -> Tensor:
    """Returns the Hessian of the LM head, [embedding_dim, embedding_dim], summed over all ranks.

    Runs the first training samples of ``input_ids`` [num_samples, seq_len] through ``fp_model``,
    with their hidden states on ``hidden_state_device``.

    Raises:
        ModelOverflowError: An activation exceeds the range of ``config.scheme.dtype``.
    """
    embedding_dim, device = config.architecture.embedding_dim, process_group.device
    token_count = HEAD_TOKENS_PER_FEATURE * embedding_dim
    num_samples = math.ceil(token_count / input_ids.shape[1] / process_group.world_size)
    train_ids = input_ids[get_train_indices(len(input_ids))]
    outputs = check_activation_overflow(
        fp_model, config, train_ids[:num_samples], process_group, hidden_state_device
    )
    accumulator = HessianAccumulator(embedding_dim, device)
    for chunk in fp_model.iter_head_inputs(outputs, device):
        accumulator.add_batch(chunk)
    accumulator.finalize(process_group)
    return accumulator.hessian


def quantize_vocab_shard(
    fp_model: FullPrecisionModel, config: CalibrationConfig, head_hessian: Tensor
) -> tuple[dict[str, QuantizedMatrix], dict[str, np.ndarray]]:
    """Converts all parameters outside the blocks, on the device of ``head_hessian``.

    Returns:
        The quantized vocabulary matrices by module name, and the unquantized parameters in the
        inference dtype by parameter name.
    """
    scheme, recipe = config.scheme, config.recipe
    formats = get_vocab_formats(config.architecture, scheme)
    matrices = {}
    fp_parameters = {
        name: _to_inference_array(parameter, scheme)
        for name, parameter in fp_model.read_non_block_parameters().items()
    }
    for name in get_vocab_matrix_shapes(config.architecture):
        if (layer_format := formats.get(name)) is None:
            fp_parameters[f"{name}.weight"] = _to_inference_array(
                fp_model.read_weight(name), scheme
            )
        else:
            matrices[name] = quantize_vocab_matrix(
                fp_model.read_weight(name),
                layer_format,
                head_hessian.device,
                search_clipping=recipe.clips_weights,
                hessian=head_hessian if recipe.compensate and name == fp_model.head_name else None,
            )
    return matrices, fp_parameters


def quantize_vocab_matrix(
    weight: Tensor,
    layer_format: LayerFormat,
    device: torch.device,
    *,
    search_clipping: bool,
    hessian: Tensor | None,
) -> QuantizedMatrix:
    """Quantizes an embedding or an LM head in chunks of rows.

    Args:
        weight: [vocab_size, embedding_dim].
        layer_format: The bit width and the group size.
        device: Where to compute.
        search_clipping: Whether to search for clip ratios instead of spanning each group's range.
        hessian: [embedding_dim, embedding_dim] to apply GPTQ, or None to round to nearest.
    """
    bits = layer_format.bits
    # The checkpoint stores the embedding dequantized. With a scale of reduced precision, every
    # (qweight - zero_point) * scale is exact in float16.
    scale_precision = FLOAT16_PRECISION - bits
    importance, solver = torch.ones(weight.shape[1], device=device), None
    if hessian is not None:
        importance = compute_column_importance(hessian.diagonal())
        solver = GPTQSolver(hessian, HEAD_DAMPING)

    chunks = []
    for rows in weight.split(_CHUNK_ROWS):
        groups = split_into_groups(rows.to(device).float(), layer_format.group_size)
        bounds = compute_group_bounds(groups)
        if search_clipping:
            bounds *= search_clip_ratios(groups, importance, bits, scale_precision)
        qparams = QuantParams.from_bounds(bounds, bits, scale_precision)
        if solver is not None:
            groups = solver.compensate_errors(groups, qparams)
        chunks.append(qparams.quantize(groups).to_matrix())
    return QuantizedMatrix(
        codes=np.concatenate([chunk.codes for chunk in chunks]),
        scales=np.concatenate([chunk.scales for chunk in chunks]),
        zeros=np.concatenate([chunk.zeros for chunk in chunks]),
        bits=bits,
    )


def _to_inference_array(parameter: Tensor, scheme: Scheme) -> np.ndarray:
    # Tensor.numpy() rejects bfloat16, so pass the bits as int16 and reinterpret them.
    return parameter.to(get_inference_dtype(scheme)).view(torch.int16).numpy().view(scheme.dtype)
