"""The stages that quantize one block. Each starts from the result of the one before.

================  ===============================================================
Stage             Algorithm
================  ===============================================================
``rounding``      Round-to-nearest (RTN), the baseline
``start``         Initialization of LWC and LET (``algorithms/lwc.py``, ``let.py``)
``clipping``      Training of LWC and LET, the method of the OmniQuant paper
``compensation``  GPTQ error compensation (``algorithms/gptq.py``)
``codes``         Training of the integer weights (``algorithms/weight_tuning.py``)
================  ===============================================================
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from omniquant.architecture import Architecture
from omniquant.calibration.algorithms.gptq import apply_gptq
from omniquant.calibration.algorithms.lwc import LearnableWeightClipping, round_block_to_nearest
from omniquant.calibration.algorithms.observers import collect_channel_statistics
from omniquant.calibration.algorithms.weight_tuning import QWEIGHT_MOMENTUM, LearnableWeights
from omniquant.calibration.quantizer.qparams import (
    QuantizedBlock,
    get_inference_dtype,
    split_into_groups,
)
from omniquant.calibration.recipes import Recipe
from omniquant.calibration.summary import BlockSummarizer
from omniquant.calibration.training.loss import ReconstructionLoss
from omniquant.calibration.training.trainer import TrainingSchedule, train_quantizer
from omniquant.checkpoint.layout import get_block_layer_formats
from omniquant.scheme import Scheme


def run_stages(
    block_index: int,
    parameters: dict[str, Tensor],
    loss_function: ReconstructionLoss,
    architecture: Architecture,
    scheme: Scheme,
    recipe: Recipe,
    generator: torch.Generator,
) -> Iterator[tuple[str, QuantizedBlock]]:
    """Yields the name and the result of each stage that ``recipe`` enables for one block.

    ``parameters`` holds the block's full-precision parameters and is consumed. The last stage has
    the highest peak memory, so every tensor that it does not need is released before it starts.
    ``generator`` shuffles the training samples.
    """
    block_name, dtype = architecture.get_block_name(block_index), get_inference_dtype(scheme)
    formats = get_block_layer_formats(architecture, scheme, block_index)
    summarizer = BlockSummarizer(parameters, formats, let_scales={})
    latest = round_block_to_nearest(parameters, formats, {}, dtype)
    yield "rounding", summarizer.attach_summary(latest)
    if not recipe.samples:
        return

    sites, clip_ratios = architecture.get_sites(block_index), {}
    if recipe.transform_sites or recipe.clipping_start != "none":
        statistics = collect_channel_statistics(loss_function, parameters, sites)
        lwc = LearnableWeightClipping(
            parameters, formats, sites, statistics, architecture, recipe, dtype
        )
        summarizer = BlockSummarizer(lwc.apply_let(), formats, lwc.compute_let_scales())
        yield "start", summarizer.attach_summary(latest := lwc.export_block())
        if recipe.clipping_epochs:
            schedule = TrainingSchedule.from_recipe(recipe, recipe.clipping_epochs)
            train_quantizer(block_name, lwc, loss_function, schedule, generator)
            summarizer = BlockSummarizer(lwc.apply_let(), formats, lwc.compute_let_scales())
            yield "clipping", summarizer.attach_summary(latest := lwc.export_block())
            clip_ratios = lwc.compute_clip_ratios()
        parameters.update(lwc.apply_let())
        del lwc

    if recipe.compensate:
        unrounded_weights, weights = {}, {}
        for name, unrounded, weight in apply_gptq(
            parameters, formats, sites, clip_ratios, loss_function, recipe.attention_aware
        ):
            unrounded_weights[name], weights[name] = unrounded, weight
        del unrounded, weight
        latest = QuantizedBlock({name: weights[name] for name in formats}, latest.fp_parameters)
        parameters.clear()
        yield "compensation", summarizer.attach_summary(latest)
    else:
        unrounded_weights = {
            name: split_into_groups(parameters.pop(f"{name}.weight"), layer_format.group_size)
            for name, layer_format in formats.items()
        }

    if recipe.code_epochs:
        learnable_weights = LearnableWeights(latest, unrounded_weights, recipe, dtype)
        del latest
        schedule = TrainingSchedule.from_recipe(recipe, recipe.code_epochs, QWEIGHT_MOMENTUM)
        train_quantizer(block_name, learnable_weights, loss_function, schedule, generator)
        yield "codes", summarizer.attach_summary(learnable_weights.export_block())


def select_best_stage(
    stages: Iterator[tuple[str, QuantizedBlock]], loss_function: ReconstructionLoss
) -> tuple[str, QuantizedBlock, dict[str, float]]:
    """Returns the stage with the lowest validation loss, its result, and all finite losses."""
    best_stage, best_block = next(stages)
    losses = {best_stage: loss_function.compute_validation_loss(best_block.dequantize())}
    for stage, candidate in stages:
        losses[stage] = loss_function.compute_validation_loss(candidate.dequantize())
        if losses[stage] < losses[best_stage]:
            best_stage, best_block = stage, candidate
        del candidate  # Otherwise it stays in memory during the next stage.
    finite_losses = {stage: loss for stage, loss in losses.items() if math.isfinite(loss)}
    return best_stage, best_block, finite_losses
