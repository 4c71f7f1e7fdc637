"""Estimates the duration of a calibration run, to within a small factor."""

import math
import time
from functools import cache

import torch

from omniquant.architecture import Architecture
from omniquant.calibration.precision import get_compute_dtype
from omniquant.calibration.recipes import Recipe

_BENCHMARK_MATRIX_SIZE = 1024
_BENCHMARK_SECONDS = 0.05
# Costs in forward passes over the samples. The base cost advances the two sets of hidden states.
_PASSES_PER_EPOCH, _GENERATION_PASSES, _GPTQ_PASSES, _BASE_PASSES = 3, 3, 2.5, 2.5
_SENSITIVITY_PASSES = 6
# Costs in multiply-accumulates (MACs) that do not depend on the samples: rounding, per weight, and
# factorization, per cube of the largest in_features.
_ROUNDING_MACS, _FACTORIZATION_MACS = 2000, 2
# The fraction of the benchmarked matmul throughput that calibration achieves.
_UTILIZATION = 0.6
# For generation with blocks that are offloaded to disk.
_DISK_BYTES_PER_SECOND = 2e9
_GENERATION_BATCH_SIZE = 32


def estimate_calibration_duration(
    architecture: Architecture,
    recipe: Recipe,
    data_is_self: bool,
    device: torch.device,
    world_size: int = 1,
    offloaded_bytes: int = 0,
    selects_formats: bool = False,
) -> str:
    """Returns the estimated duration as text, such as ``"40 minutes"``.

    Args:
        architecture: The model's shapes.
        recipe: The resolved recipe.
        data_is_self: Whether the model generates all samples.
        device: The compute device, whose matmul throughput is measured briefly.
        world_size: The number of ranks.
        offloaded_bytes: The size of the weights that each decode step reads from disk.
        selects_formats: Whether the run first selects a mixed scheme.
    """
    generated_count = math.ceil(recipe.count_generated_samples(data_is_self) / world_size)
    generation_macs = (
        _GENERATION_PASSES * generated_count * recipe.seq_len * _get_mean_weight_count(architecture)
    )
    num_samples = math.ceil(recipe.count_total_samples(data_is_self) / world_size)
    block_macs = generation_macs + sum(_estimate_block_macs(architecture, recipe, num_samples))
    if selects_formats:
        total_sample_count = recipe.count_total_samples(data_is_self)
        sample_count = recipe.count_sensitivity_samples(total_sample_count, world_size)
        macs_per_weight = _SENSITIVITY_PASSES * sample_count * recipe.seq_len
        block_macs += macs_per_weight * _get_mean_weight_count(architecture)
        block_macs += _FACTORIZATION_MACS * architecture.max_features**3
    macs_per_second = _UTILIZATION * _measure_macs_per_second(device)
    seconds = architecture.num_layers * block_macs / macs_per_second
    decode_steps = math.ceil(generated_count / _GENERATION_BATCH_SIZE) * recipe.seq_len
    minutes = (seconds + decode_steps * offloaded_bytes / _DISK_BYTES_PER_SECOND) / 60
    if minutes < 2:
        return "a minute"
    return f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:.0f} hours"


def estimate_distillation_seconds(
    architecture: Architecture, recipe: Recipe, num_samples: int, seconds_per_block: float
) -> float:
    """Returns the duration of distillation, in proportion to the measured ``seconds_per_block``.

    ``num_samples`` is the number of samples of one rank.
    """
    stage_macs, distillation_macs = _estimate_block_macs(architecture, recipe, num_samples)
    return architecture.num_layers * seconds_per_block * distillation_macs / stage_macs


def _estimate_block_macs(
    architecture: Architecture, recipe: Recipe, num_samples: int
) -> tuple[float, float]:
    """Returns the cost of one block's stages, and one block's share of the cost of distillation."""
    token_count, weight_count = num_samples * recipe.seq_len, _get_mean_weight_count(architecture)
    epochs = recipe.clipping_epochs + recipe.code_epochs
    pass_count = _BASE_PASSES + _GPTQ_PASSES * recipe.compensate + _PASSES_PER_EPOCH * epochs
    stage_macs = weight_count * (pass_count * token_count + _ROUNDING_MACS)
    if recipe.compensate:
        stage_macs += _FACTORIZATION_MACS * architecture.max_features**3
    # The LM head also takes three matmuls per step: the student's, the teacher's and the gradient.
    head_share = architecture.vocab_size * architecture.embedding_dim / architecture.num_layers
    distillation_passes = _PASSES_PER_EPOCH * recipe.distillation_epochs
    return stage_macs, distillation_passes * token_count * (weight_count + head_share)


def _get_mean_weight_count(architecture: Architecture) -> float:
    return architecture.total_block_weight_count / architecture.num_layers


@cache
def _measure_macs_per_second(device: torch.device) -> float:
    size = _BENCHMARK_MATRIX_SIZE
    matrix = torch.ones(size, size, dtype=get_compute_dtype(device), device=device)
    (matrix @ matrix)[0, 0].item()  # Warm up the thread pool or the GPU.
    start, iteration_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < _BENCHMARK_SECONDS:
        (matrix @ matrix)[0, 0].item()
        iteration_count += 1
    return iteration_count * size**3 / elapsed
