"""Predicts the KL divergence that each matrix adds in each format, without quantizing the model.

The prediction multiplies the Fisher information (``fisher.py``) by the rounding error of a sample
of rows. It accounts for the recipe's initial LET scales, clipping and GPTQ, but not for its
training or its residual correction.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from omniquant.calibration.algorithms.attention import AttentionStatistics
from omniquant.calibration.algorithms.embedding import HEAD_DAMPING
from omniquant.calibration.algorithms.gptq import GPTQSolver
from omniquant.calibration.algorithms.let import LearnableEquivalentTransform
from omniquant.calibration.algorithms.observers import compute_column_importance
from omniquant.calibration.config import CalibrationConfig
from omniquant.calibration.mixed.fisher import BackwardPass, FisherAccumulator, SiteStatistics
from omniquant.calibration.quantizer.clip_search import search_clip_ratios
from omniquant.calibration.quantizer.qparams import QuantParams, split_into_groups
from omniquant.calibration.recipes import Recipe
from omniquant.checkpoint.served_size import FusedMatrix
from omniquant.families import SmoothingSite
from omniquant.scheme import LayerFormat
from omniquant.utils.progress import track_progress

_SAMPLED_ROW_COUNT = 64
# The down projections of all experts form one matrix, and each has its own Hessian.
_MAX_SAMPLED_SITES = 4
# Wider formats gain almost nothing from clipping, whose search takes most of the time.
_MAX_CLIPPED_BITS = 4
# The bit width at which LET's scales are searched. They depend on the group size much more.
_LET_SEARCH_BITS = 3
# A margin for 2 bits, where GPTQ's large updates move more weights out of their group's range.
_ERROR_FACTOR_BY_BITS = {2: 1.25}

Candidates = Mapping[FusedMatrix, Sequence[LayerFormat]]


@torch.no_grad()
def predict_divergences(
    backward_pass: BackwardPass, candidates: Candidates, config: CalibrationConfig
) -> dict[FusedMatrix, np.ndarray]:
    """Runs ``backward_pass``, and predicts the effect of quantizing one matrix at a time.

    Args:
        backward_pass: Nothing has been measured with it yet.
        candidates: The formats of each of the model's quantized matrices.
        config: Supplies the architecture, the recipe and the seed.

    Returns:
        By matrix, the KL divergence in each of its formats, summed over the tokens of all ranks.
    """
    architecture = config.architecture
    divergences = {matrix: np.zeros(len(formats)) for matrix, formats in candidates.items()}

    def add_vocab_divergences(fisher: FisherAccumulator, head_hessian: Tensor) -> None:
        for matrix, formats in candidates.items():
            if matrix.module_names == tuple(fisher.weights):
                is_head = architecture.tied or architecture.family.lm_head in fisher.weights
                hessian = head_hessian if is_head else None
                divergences[matrix] += _predict_vocab_matrix(
                    fisher, formats, hessian, config.recipe
                )

    head_fisher, head_hessian = backward_pass.measure_head(config.seed)
    add_vocab_divergences(head_fisher, head_hessian)
    del head_fisher
    for index in track_progress(range(architecture.num_layers)[::-1], "Sensitivity, backward pass"):
        matrices = [matrix for matrix in candidates if matrix.block_index == index]
        statistics = backward_pass.measure_block(index, matrices)
        for site, factors in _sample_sites(statistics).items():
            formats = {matrix: candidates[matrix] for matrix in factors}
            for matrix, values in _predict_site(site, statistics[site], formats, config).items():
                divergences[matrix] += factors[matrix] * values
        del statistics
    # A tied matrix adds the divergence of its lookups to that of its logits.
    add_vocab_divergences(backward_pass.measure_embedding(), head_hessian)
    return divergences


def _predict_vocab_matrix(
    fisher: FisherAccumulator,
    formats: Sequence[LayerFormat],
    hessian: Tensor | None,
    recipe: Recipe,
) -> np.ndarray:
    """Mirrors ``quantize_vocab_matrix``. ``hessian`` is None unless the matrix is the LM head."""
    solver, importance = None, torch.ones_like(fisher.column_factor[0])
    if hessian is not None and recipe.compensate:
        solver = GPTQSolver(hessian, HEAD_DAMPING)
        importance = compute_column_importance(hessian.diagonal())
    return _predict_formats(fisher, formats, solver, importance if recipe.clips_weights else None)


def _sample_sites(
    statistics: Mapping[SmoothingSite, SiteStatistics],
) -> dict[SmoothingSite, dict[FusedMatrix, float]]:
    """Returns the sites to evaluate, each with its factor in the sum for each of its matrices."""
    traces_by_matrix: dict[FusedMatrix, dict[SmoothingSite, Tensor]] = defaultdict(dict)
    for site, site_statistics in statistics.items():
        for matrix, fisher in site_statistics.fisher_by_matrix.items():
            traces_by_matrix[matrix][site] = fisher.column_factor.diagonal().sum()
    factors: dict[SmoothingSite, dict[FusedMatrix, float]] = defaultdict(dict)
    for matrix, trace_by_site in traces_by_matrix.items():
        sites, traces = list(trace_by_site), torch.stack(list(trace_by_site.values())).cpu()
        if len(sites) <= _MAX_SAMPLED_SITES or not traces.sum() > 0:
            for site in sites[:_MAX_SAMPLED_SITES]:
                factors[site][matrix] = 1.0
            continue
        for index, count in Counter(_sample_indices(traces, _MAX_SAMPLED_SITES).tolist()).items():
            probability = (traces[index] / traces.sum()).item()
            factors[sites[index]][matrix] = count / _MAX_SAMPLED_SITES / probability
    return factors


def _sample_indices(weights: Tensor, count: int) -> Tensor:
    """Returns ``count`` indices, at evenly spaced quantiles of the CPU tensor ``weights``."""
    cumulative = weights.double().nan_to_num(0, 0).cumsum(0)
    return torch.searchsorted(cumulative, cumulative[-1] * (torch.arange(count) + 0.5) / count)


def _predict_site(
    site: SmoothingSite,
    statistics: SiteStatistics,
    candidates: Candidates,
    config: CalibrationConfig,
) -> dict[FusedMatrix, np.ndarray]:
    recipe, accumulator = config.recipe, statistics.hessian
    solver, importance = None, accumulator.hessian.diagonal()
    attention = statistics.attention if recipe.compensate and recipe.attention_aware else None
    if attention:
        attention.add_sink_to_hessian(accumulator.hessian)
    if recipe.compensate:
        solver = GPTQSolver.from_samples(accumulator.hessian, accumulator.token_count)
        importance = solver.importance
    compute_scales = None
    if recipe.select_let_sites([site]):
        compute_scales = cache(partial(_compute_let_scales, site, statistics, config))
    return {
        matrix: _predict_row_compensation(statistics.fisher_by_matrix[matrix], attention)
        * _predict_formats(
            statistics.fisher_by_matrix[matrix],
            formats,
            solver,
            importance if recipe.clips_weights else None,
            compute_scales,
        )
        for matrix, formats in candidates.items()
    }


def _predict_row_compensation(
    fisher: FisherAccumulator, attention: AttentionStatistics | None
) -> float:
    """Returns the factor by which compensation between rows multiplies a matrix's divergence."""
    if attention is None:
        return 1.0
    shares = torch.stack([weights.sum() for weights in fisher.row_weights.values()])
    ratios = [
        attention.create_row_compensator(name).predict_loss_ratio() for name in fisher.weights
    ]
    return (shares @ torch.stack(ratios) / shares.sum().clamp(min=1e-30)).item()


def _compute_let_scales(
    site: SmoothingSite, statistics: SiteStatistics, config: CalibrationConfig, group_size: int
) -> Tensor:
    """Returns the initial LET scales of the site's columns, [in_features]."""
    fishers = statistics.fisher_by_matrix.values()
    weights = [weight for fisher in fishers for weight in fisher.weights.values()]
    transform = LearnableEquivalentTransform(site, config.architecture, statistics.channels)
    transform.initialize(config.recipe, weights, LayerFormat(_LET_SEARCH_BITS, group_size))
    return transform.compute_column_scales()


def _predict_formats(
    fisher: FisherAccumulator,
    formats: Sequence[LayerFormat],
    solver: GPTQSolver | None,
    clip_importance: Tensor | None,
    compute_scales: Callable[[int], Tensor] | None = None,
) -> np.ndarray:
    """Returns the KL divergence of one matrix in each of ``formats``, summed over the tokens.

    Args:
        fisher: The matrix and its Fisher information.
        formats: The formats to evaluate.
        solver: The GPTQ that will compensate the rounding errors, if any.
        clip_importance: As for ``search_clip_ratios``, before LET. None disables clipping.
        compute_scales: Maps a group size to the LET scales, [in_features]. None disables LET.
    """
    column_factor = fisher.column_factor
    importance = solver.compute_importance(column_factor) if solver else column_factor.diagonal()
    rows = _sample_rows(fisher)
    squared_norms = rows.square().sum(1).clamp(min=1e-30)
    divergences = []
    for layer_format in formats:
        bits, group_size = layer_format.bits, layer_format.group_size
        # LET only rescales the importance, because GPTQ's column order stays the same.
        scales = compute_scales(group_size) if compute_scales else torch.ones_like(importance)
        groups = split_into_groups(rows * scales, group_size)
        clip_ratios: Tensor | float = 1.0
        if clip_importance is not None and bits <= _MAX_CLIPPED_BITS:
            clip_ratios = search_clip_ratios(groups, clip_importance / scales.square(), bits)
        qparams = QuantParams.from_clip_ratios(groups, clip_ratios, layer_format)
        # The actual errors, because the clip search fits the most important columns, which GPTQ
        # rounds first and so does not move.
        errors = qparams.quantize(groups).dequantize().sub_(groups).square_().flatten(1)
        divergence = (errors @ (importance / scales.square()) / squared_norms).mean() / 2
        divergences.append(divergence * _ERROR_FACTOR_BY_BITS.get(bits, 1.0))
    return torch.stack(divergences).cpu().double().numpy()


def _sample_rows(fisher: FisherAccumulator) -> Tensor:
    """Draws rows in proportion to their ``row_weights``: float32 [row_count, in_features]."""
    indices = _sample_indices(
        torch.cat(list(fisher.row_weights.values())).cpu(), _SAMPLED_ROW_COUNT
    )
    rows = []
    for weight in fisher.weights.values():
        rows.append(weight[indices[(indices >= 0) & (indices < len(weight))]])
        indices -= len(weight)
    return torch.cat(rows).to(fisher.column_factor)
