"""Estimates the memory and the disk space of a calibration run from the model's shapes."""

import math
from dataclasses import dataclass
from itertools import starmap
from typing import Self

import torch

from omniquant.calibration.algorithms.distillation import get_qweights_per_byte
from omniquant.calibration.algorithms.embedding import HEAD_TOKENS_PER_FEATURE
from omniquant.calibration.config import CalibrationConfig
from omniquant.calibration.execution.activation_cache import BATCH_TOKENS
from omniquant.calibration.precision import get_compute_dtype
from omniquant.checkpoint.served_size import FusedMatrix, list_fused_matrices
from omniquant.families import BLOCK_OUTPUT
from omniquant.scheme import LayerFormat
from omniquant.text.decoding import MAX_CPU_KV_CACHE_BYTES, compute_cache_bytes
from omniquant.text.sequences import estimate_pool_bytes

_FLOAT32_BYTES = torch.float32.itemsize
# The peak memory of each stage, in float32 copies of one block's weights.
_RTN_COPIES, _INITIALIZATION_COPIES, _GPTQ_COPIES, _TRAINING_COPIES = 3.5, 4.5, 2.5, 8.5
# The peak memory of the factorization, in copies of the largest Hessian.
_FACTORIZATION_COPIES = 4.25
# The peak memory of a pass, in copies of the batch's largest activation.
_FORWARD_COPIES, _BACKWARD_COPIES = 5, 10
# Bytes per weight of one vocabulary matrix, while the embedding and the LM head are quantized.
_VOCAB_BYTES_PER_WEIGHT = 12
# The same for a per-layer embedding: as read, as integers, dequantized, and twice serialized.
_PER_LAYER_BYTES_PER_WEIGHT = 9
# Distillation holds seven values per scale: the scale, its zero-point, its multiplier, the
# multiplier's gradient and best value, and Adam's two moments. A snapshot copies four, twice.
_DISTILLATION_COPIES, _SNAPSHOT_COPIES = 7, 4
# Lazily loaded libraries, and freed memory that the allocator retains.
_OVERHEAD_BYTES = 2**28


@dataclass(frozen=True)
class MemoryEstimate:
    """The requirements of one rank, in addition to what its process holds at the start."""

    device_bytes: int
    """The working memory on the compute device. On the CPU, the same memory as ``host_bytes``."""
    host_bytes: int
    hidden_state_bytes: int
    """All activation caches, which can be offloaded."""
    generation_bytes: int
    """The part of ``device_bytes`` that generating samples needs, with one block in memory."""
    resident_block_bytes: int
    """The additional memory for each block that stays on the device during generation."""
    checkpoint_bytes: int
    qweight_bytes: int
    """The integer weights of all blocks during distillation, which can be offloaded."""
    saved_activation_bytes: int
    """What all blocks save for the backward pass of distillation, unless they are recomputed."""
    scratch_disk_bytes: int
    sensitivity_disk_bytes: int
    """The inputs of all blocks for a mixed scheme's selection, before any shard is written."""

    @classmethod
    def from_config(
        cls, config: CalibrationConfig, data_is_self: bool, device: torch.device, world_size: int
    ) -> Self:
        """Estimates a run of ``config`` on ``world_size`` ranks that compute on ``device``.

        ``data_is_self`` is true if the model generates all samples.
        """
        architecture, recipe = config.architecture, config.recipe
        hidden_size, dtype = architecture.hidden_size, get_compute_dtype(device)
        token_count = recipe.seq_len * math.ceil(
            recipe.count_total_samples(data_is_self) / world_size
        )
        activation_cache_bytes = _FLOAT32_BYTES * architecture.state_size * token_count
        head_token_count = min(token_count, HEAD_TOKENS_PER_FEATURE * hidden_size)
        overflow_check_bytes = _FLOAT32_BYTES * architecture.state_size * head_token_count
        generated_count = math.ceil(recipe.count_generated_samples(data_is_self) / world_size)
        generation_bytes = _estimate_generation_bytes(config, generated_count, dtype)
        vocab_weight_count = _count_vocab_weights(config)
        vocab_bytes = _VOCAB_BYTES_PER_WEIGHT * vocab_weight_count + overflow_check_bytes
        vocab_bytes += _PER_LAYER_BYTES_PER_WEIGHT * _count_per_layer_weights(config)
        distillation = _estimate_distillation(config, token_count, dtype)
        batch_tokens = min(token_count, max(BATCH_TOKENS, recipe.seq_len))
        working_bytes = max(_estimate_stage_bytes(config, batch_tokens), distillation.device_bytes)
        sensitivity_bytes, sensitivity_disk_bytes = _estimate_sensitivity(
            config, data_is_self, world_size
        )
        working_bytes = max(working_bytes, sensitivity_bytes)
        # Every rank reads all samples, before the model is loaded.
        text_bytes = 0 if data_is_self else estimate_pool_bytes(recipe.samples * recipe.seq_len)

        if device.type == "cpu":
            snapshot_bytes = distillation.snapshot_bytes + distillation.state_bytes
            peak_bytes = max(working_bytes, vocab_bytes, snapshot_bytes, text_bytes)
            host_bytes = device_bytes = max(peak_bytes + _OVERHEAD_BYTES, generation_bytes)
        else:
            peak_bytes = max(working_bytes, _FLOAT32_BYTES * vocab_weight_count)
            device_bytes = max(peak_bytes + _OVERHEAD_BYTES, generation_bytes)
            loading_bytes = _FLOAT32_BYTES * architecture.block_weight_count + overflow_check_bytes
            host_bytes = max(loading_bytes, vocab_bytes, distillation.snapshot_bytes, text_bytes)
            host_bytes += _OVERHEAD_BYTES
        sites = architecture.list_distinct_sites()
        residual_modules = set(recipe.get_residual_modules(sites)) - {BLOCK_OUTPUT}
        cache_count = 2 + recipe.second_target + len(residual_modules)
        return cls(
            device_bytes=device_bytes,
            host_bytes=host_bytes,
            hidden_state_bytes=cache_count * activation_cache_bytes,
            generation_bytes=generation_bytes,
            resident_block_bytes=architecture.block_weight_count * dtype.itemsize,
            checkpoint_bytes=_estimate_block_file_bytes(config)
            + _estimate_vocab_file_bytes(config),
            qweight_bytes=distillation.qweight_bytes,
            saved_activation_bytes=distillation.saved_activation_bytes,
            scratch_disk_bytes=distillation.disk_bytes,
            sensitivity_disk_bytes=sensitivity_disk_bytes,
        )


@dataclass(frozen=True)
class _DistillationEstimate:
    """All fields are 0 for a recipe without distillation."""

    state_bytes: int = 0
    """What stays on the device between steps."""
    device_bytes: int = 0
    snapshot_bytes: int = 0
    qweight_bytes: int = 0
    saved_activation_bytes: int = 0
    disk_bytes: int = 0


def _estimate_distillation(
    config: CalibrationConfig, token_count: int, dtype: torch.dtype
) -> _DistillationEstimate:
    architecture, recipe, scheme = config.architecture, config.recipe, config.scheme
    if not recipe.distillation_epochs:
        return _DistillationEstimate()
    weight_count = architecture.total_block_weight_count
    block_bytes = _FLOAT32_BYTES * architecture.block_weight_count
    group_counts = starmap(_count_groups, _list_matrix_formats(config, in_blocks=True))
    scale_bytes = _FLOAT32_BYTES * sum(group_counts)
    step_tokens = min(token_count, max(recipe.step_tokens, recipe.seq_len))
    saved_bytes_per_block = _estimate_saved_activation_bytes(config, step_tokens) + block_bytes
    head_bytes = _count_vocab_weights(config) * dtype.itemsize
    state_bytes = _DISTILLATION_COPIES * scale_bytes + 2 * head_bytes
    snapshot_bytes = _SNAPSHOT_COPIES * scale_bytes
    return _DistillationEstimate(
        state_bytes=state_bytes,
        device_bytes=state_bytes + saved_bytes_per_block + 2 * block_bytes,
        snapshot_bytes=2 * snapshot_bytes + scale_bytes,
        qweight_bytes=weight_count // get_qweights_per_byte(scheme),
        saved_activation_bytes=architecture.num_layers * saved_bytes_per_block,
        # A snapshot's temporary file no longer exists when the blocks are written a second time.
        disk_bytes=snapshot_bytes + max(snapshot_bytes, _estimate_block_file_bytes(config)),
    )


def _estimate_sensitivity(
    config: CalibrationConfig, data_is_self: bool, world_size: int
) -> tuple[int, int]:
    """Returns the device memory and the disk space with which a mixed scheme is selected."""
    architecture, recipe = config.architecture, config.recipe
    if config.search_space is None or not recipe.samples:
        return 0, 0
    total_sample_count = recipe.count_total_samples(data_is_self)
    token_count = recipe.seq_len * recipe.count_sensitivity_samples(total_sample_count, world_size)
    block_bytes = _FLOAT32_BYTES * architecture.block_weight_count
    # Each site has a Hessian and a Fisher factor, and a qkv site also its attention sink's Hessian.
    statistics_bytes = _FLOAT32_BYTES * max(
        sum(
            (2 + (site.kind == "qkv")) * site.in_features**2
            for site in architecture.get_sites(index)
        )
        for index in range(architecture.num_layers)
    )
    hessian_bytes = _FLOAT32_BYTES * architecture.max_features**2
    batch_tokens = min(token_count, max(BATCH_TOKENS, recipe.seq_len))
    # The backward pass also holds the weights in bfloat16, and one batch's term of a sum.
    backward_bytes = _estimate_saved_activation_bytes(config, batch_tokens)
    backward_bytes += block_bytes // 2 + hessian_bytes
    factorization_bytes = int((_FACTORIZATION_COPIES - 1) * hessian_bytes)
    return (
        block_bytes + statistics_bytes + max(backward_bytes, factorization_bytes),
        _FLOAT32_BYTES * (architecture.num_layers + 1) * architecture.state_size * token_count,
    )


def _estimate_generation_bytes(
    config: CalibrationConfig, num_samples: int, dtype: torch.dtype
) -> int:
    if not num_samples:
        return 0
    architecture = config.architecture
    sample_kv_bytes = compute_cache_bytes(architecture, config.recipe.seq_len, dtype)
    kv_cache_bytes = min(
        num_samples * sample_kv_bytes, max(sample_kv_bytes, MAX_CPU_KV_CACHE_BYTES)
    )
    # A weight is briefly in memory twice while it is cast to ``dtype``.
    weight_count = (3 - architecture.tied) * _count_vocab_weights(config)
    weight_count += 2 * architecture.block_weight_count + _count_per_layer_weights(config)
    return weight_count * dtype.itemsize + kv_cache_bytes + _OVERHEAD_BYTES


def _estimate_saved_activation_bytes(config: CalibrationConfig, token_count: int) -> int:
    """Returns what one block saves for its backward pass."""
    architecture = config.architecture
    max_features = architecture.max_features
    scores_per_token = architecture.num_heads * config.recipe.seq_len // 2
    return _FLOAT32_BYTES * token_count * (_BACKWARD_COPIES * max_features + scores_per_token)


def _estimate_stage_bytes(config: CalibrationConfig, batch_tokens: int) -> int:
    """Returns the peak memory over all stages of one block."""
    architecture, recipe = config.architecture, config.recipe
    block_bytes = _FLOAT32_BYTES * architecture.block_weight_count
    max_features = architecture.max_features
    activation_bytes = _FLOAT32_BYTES * batch_tokens * max_features
    stage_bytes = [_RTN_COPIES * block_bytes]
    if recipe.samples:
        stage_bytes.append(
            _INITIALIZATION_COPIES * block_bytes + _FORWARD_COPIES * activation_bytes
        )
    if recipe.compensate:
        # The Hessians of all experts are accumulated in the same pass.
        expert_values = max(0, architecture.num_experts - 1) * architecture.intermediate_size**2
        hessian_bytes = _FLOAT32_BYTES * (_FACTORIZATION_COPIES * max_features**2 + expert_values)
        stage_bytes.append(_GPTQ_COPIES * block_bytes + hessian_bytes)
    saved_bytes = _estimate_saved_activation_bytes(config, batch_tokens)
    if recipe.compensate and recipe.attention_aware:
        stage_bytes.append(_GPTQ_COPIES * block_bytes + saved_bytes)
    if recipe.clipping_epochs or recipe.code_epochs:
        stage_bytes.append(_TRAINING_COPIES * block_bytes + saved_bytes)
    return int(max(stage_bytes))


def _count_per_layer_weights(config: CalibrationConfig) -> int:
    architecture = config.architecture
    return architecture.vocab_size * architecture.num_layers * architecture.per_layer_input_dim


def _count_vocab_weights(config: CalibrationConfig) -> int:
    return config.architecture.vocab_size * config.architecture.embedding_dim


def _list_matrix_formats(
    config: CalibrationConfig, in_blocks: bool
) -> list[tuple[FusedMatrix, LayerFormat | None]]:
    """Returns the matrices of the blocks, or else the vocabulary matrices, with their formats."""
    return [
        (matrix, matrix.get_format(config.scheme))
        for matrix in list_fused_matrices(config.architecture)
        if (matrix.block_index is not None) == in_blocks
    ]


def _count_groups(matrix: FusedMatrix, layer_format: LayerFormat | None) -> int:
    weight_count = matrix.out_features * matrix.in_features
    return weight_count // layer_format.group_size if layer_format else 0


def _compute_packed_bytes(matrix: FusedMatrix, layer_format: LayerFormat | None) -> int:
    bits = layer_format.bits if layer_format else 16
    group_bits = (16 + bits) * _count_groups(matrix, layer_format)
    return (matrix.out_features * matrix.in_features * bits + group_bits) // 8


def _estimate_block_file_bytes(config: CalibrationConfig) -> int:
    return sum(starmap(_compute_packed_bytes, _list_matrix_formats(config, in_blocks=True)))


def _estimate_vocab_file_bytes(config: CalibrationConfig) -> int:
    size_bytes = 0
    for matrix, layer_format in _list_matrix_formats(config, in_blocks=False):
        if matrix.module_names[0] == config.architecture.family.lm_head:
            size_bytes += _compute_packed_bytes(matrix, layer_format)
        else:  # An embedding is stored dequantized, beside its scales and zero-points.
            size_bytes += _compute_packed_bytes(matrix, None)
            size_bytes += 3 * _count_groups(matrix, layer_format)
    return size_bytes
