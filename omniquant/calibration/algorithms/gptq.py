"""GPTQ error compensation, with fixed quantization parameters.

GPTQ rounds a matrix column by column, and updates the remaining columns to compensate for each
rounding error. With ``Recipe.correct_residual``, a ridge regression first adjusts the layers that
write to the residual stream, so that they cancel the error that earlier layers left in it.

The columns are processed in panels. A CPU solves a panel by forward substitution, which needs the
least arithmetic. On a GPU that would launch several tiny kernels for each column, so it solves the
same triangular system by fixed-point iteration.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor

from omniquant.calibration.algorithms.attention import (
    AttentionStatistics,
    measure_attention_gradients,
)
from omniquant.calibration.algorithms.observers import HessianAccumulator
from omniquant.calibration.precision import get_compute_dtype
from omniquant.calibration.quantizer.clip_search import search_clip_ratios
from omniquant.calibration.quantizer.qparams import QuantizedWeight, QuantParams, split_into_groups
from omniquant.calibration.training.loss import ReconstructionLoss, get_train_indices
from omniquant.families import SmoothingSite
from omniquant.scheme import LayerFormat

# A panel is the columns whose errors are applied to the remaining columns in one matmul.
_SUBSTITUTION_PANEL_COLUMNS, _ITERATION_PANEL_COLUMNS = 64, 512
# In iterations. Each check makes the host wait for the device.
_CONVERGENCE_CHECK_INTERVAL = 4
# The kinds of consecutive sites whose Hessians one forward pass accumulates. The MLP's input barely
# depends on how the attention output projection is rounded, and experts are independent.
_KINDS_SHARING_PASS = (("out", "mlp"), ("down", "down"))
_DAMPING = 0.01
# With fewer tokens per input feature, more of each measured correlation is sampling noise. GPTQ's
# shrinkage is proportional to features / tokens, and the residual correction's to its square root.
_GPTQ_SHRINKAGE, _RESIDUAL_SHRINKAGE = 2.0, 3.0


class GPTQSolver:
    """A factorized Hessian, shared by all weight matrices that have the same input.

    Args:
        hessian: [in_features, in_features].
        damping: See ``_factorize_hessian``.
        shrinkage: See ``_factorize_hessian``.
    """

    def __init__(self, hessian: Tensor, damping: float = _DAMPING, shrinkage: float = 0) -> None:
        # Activation order: the most important columns go first, while the most columns remain to
        # compensate for them.
        self._order = hessian.diagonal().argsort(descending=True, stable=True)
        factor = _factorize_hessian(hessian[self._order[:, None], self._order], damping, shrinkage)
        pivots = factor.diagonal().clone()
        self.importance = pivots.square()[self._order.argsort()]
        """[in_features]: the loss per squared rounding error in each column, after compensation."""
        identity = torch.eye(len(factor), device=factor.device)
        inverse = torch.linalg.solve_triangular(factor, identity, upper=True)
        del factor, identity
        # Entry [j, i] is the fraction of column i's error that is subtracted from a later column j.
        self._feedback = inverse.mul_(pivots[:, None]).T.contiguous()

    @classmethod
    def from_samples(cls, hessian: Tensor, token_count: int) -> Self:
        """Factorizes a block's ``hessian``, with the shrinkage for ``token_count`` tokens."""
        return cls(hessian, _DAMPING, _GPTQ_SHRINKAGE * min(1, len(hessian) / max(1, token_count)))

    def compute_importance(self, hessian: Tensor) -> Tensor:
        """Returns ``importance``, [in_features], for a loss that has another ``hessian``."""
        product = hessian[self._order[:, None], self._order] @ self._feedback
        return product.mul_(self._feedback).sum(0)[self._order.argsort()]

    @torch.no_grad()
    def compensate_errors(self, groups: Tensor, qparams: QuantParams) -> Tensor:
        """Returns the value that each weight has at the moment when GPTQ rounds it.

        ``groups`` and the result are [out_features, group_count, group_size]. Applying
        ``qparams.quantize`` to the result gives GPTQ's integer weights.
        """
        # Transposed, so that each column is contiguous.
        columns = groups.flatten(1).T.contiguous().index_select(0, self._order)
        scales = qparams.scale.squeeze(-1).T.contiguous()
        zero_points = qparams.zero_point.squeeze(-1).T.contiguous()
        group_indices = self._order // groups.shape[-1]
        if columns.is_cpu:
            solve_panel, panel_size = _solve_panel_by_substitution, _SUBSTITUTION_PANEL_COLUMNS
        else:
            solve_panel, panel_size = _solve_panel_by_iteration, _ITERATION_PANEL_COLUMNS

        for start in range(0, len(columns), panel_size):
            end = start + panel_size
            scale, zero_point = (
                values.index_select(0, group_indices[start:end]) for values in (scales, zero_points)
            )
            errors = solve_panel(
                columns[start:end],
                self._feedback[start:end, start:end],
                QuantParams(scale, zero_point, qparams.bits),
            )
            columns[end:].addmm_(self._feedback[end:, start:end], errors, alpha=-1)
        return columns.index_select(0, self._order.argsort()).T.contiguous().view_as(groups)


def _solve_panel_by_substitution(columns: Tensor, feedback: Tensor, qparams: QuantParams) -> Tensor:
    """Compensates ``columns`` in place, one at a time, and returns their rounding errors.

    Args:
        columns: [column_count, out_features], like the result.
        feedback: [column_count, column_count], lower triangular with a unit diagonal.
        qparams: A scale and a zero-point for each element of ``columns``.
    """
    errors = torch.empty_like(columns)
    rows = zip(columns, errors, qparams.scale, qparams.zero_point, strict=True)
    for index, (column, error, scale, zero_point) in enumerate(rows):
        column.addmv_(errors[:index].T, feedback[index, :index], alpha=-1)
        rounded = QuantParams(scale, zero_point, qparams.bits).quantize(column).dequantize()
        torch.sub(column, rounded, out=error)
    return errors


def _solve_panel_by_iteration(columns: Tensor, feedback: Tensor, qparams: QuantParams) -> Tensor:
    """Computes the same as ``_solve_panel_by_substitution``, with operations on the whole panel.

    For the initial columns W and their rounded values Q, GPTQ's compensated columns X satisfy::

        X = W + (inverse(feedback) - I) (W - Q),    Q = round(X)

    The matrix is strictly lower triangular, so column j of X depends only on the columns of Q
    before j. The solution is therefore unique, and iteration k makes at least k columns final. In
    practice few rounded values change in an iteration, and far fewer iterations suffice.
    """
    identity = torch.eye(len(columns), device=columns.device)
    inverse = torch.linalg.solve_triangular(feedback, identity, upper=False, unitriangular=True)
    coupling = inverse.tril_(-1)
    compensated, rounded = columns, qparams.quantize(columns).dequantize()
    for iteration in range(1, len(columns)):
        compensated = torch.addmm(columns, coupling, columns - rounded)
        previous, rounded = rounded, qparams.quantize(compensated).dequantize()
        if iteration % _CONVERGENCE_CHECK_INTERVAL == 0 and torch.equal(rounded, previous):
            break
    return columns.copy_(compensated) - rounded


def apply_gptq(
    parameters: dict[str, Tensor],
    formats: Mapping[str, LayerFormat],
    sites: Sequence[SmoothingSite],
    clip_ratios: Mapping[str, Tensor],
    loss_function: ReconstructionLoss,
    attention_aware: bool,
) -> Iterator[tuple[str, Tensor, QuantizedWeight]]:
    """Quantizes the linear layers of one block, each on the outputs of those quantized before it.

    Args:
        parameters: The block's parameters. Each weight is replaced by its dequantized value.
        formats: The format of each linear layer, by name.
        sites: The block's smoothing sites, in execution order.
        clip_ratios: [2, out_features, group_count, 1] by layer. Missing entries are searched for.
        loss_function: Supplies the block, its inputs and the residual targets.
        attention_aware: Whether to adapt GPTQ to the ``qkv`` sites; see ``attention.py``.

    Yields:
        A layer's name, the result of ``GPTQSolver.compensate_errors``, and its quantized weight.
    """
    dtype = get_compute_dtype(loss_function.block.device)
    for pass_sites in _split_into_passes(sites):
        attention = {}
        if attention_aware:
            attention = measure_attention_gradients(pass_sites, parameters, loss_function)
        accumulators = _accumulate_hessians(pass_sites, parameters, loss_function, attention)
        while accumulators:
            site, accumulator = accumulators.popitem()
            if accumulator.cross_covariance.numel():
                name = f"{site.balance_layers[0]}.weight"
                parameters[name] = parameters[name] + _solve_residual_correction(accumulator)
            hessian, token_count = accumulator.hessian, accumulator.token_count
            del accumulator
            solver = GPTQSolver.from_samples(hessian, token_count)
            del hessian
            for layer in site.balance_layers:
                name = f"{layer}.weight"
                quantize_rows = partial(
                    _quantize_rows, solver, formats[layer], clip_ratios.get(layer)
                )
                if site in attention:
                    compensator = attention[site].create_row_compensator(layer)
                    groups, weight = compensator.quantize_weight(quantize_rows)
                else:
                    groups, weight = quantize_rows(parameters[name], slice(None))
                parameters[name] = weight.dequantize().flatten(1).to(dtype)
                yield layer, groups, weight
            del solver, quantize_rows


def _split_into_passes(sites: Sequence[SmoothingSite]) -> list[list[SmoothingSite]]:
    passes: list[list[SmoothingSite]] = []
    for site in sites:
        if not passes or (passes[-1][-1].kind, site.kind) not in _KINDS_SHARING_PASS:
            passes.append([])
        passes[-1].append(site)
    return passes


def _factorize_hessian(hessian: Tensor, damping: float, shrinkage: float) -> Tensor:
    """Returns the upper triangular U for which U Uᵀ is ``hessian`` with a regularized diagonal.

    Each diagonal entry grows by ``damping`` times the diagonal's mean and by ``shrinkage`` times
    itself. ``damping`` is increased tenfold whenever the factorization fails.
    """
    # Factorizing in reverse order gives the Cholesky factor of the inverse with a single solve.
    hessian, diagonal = hessian.flip(0, 1), hessian.diagonal().flip(0)
    while damping < 100:
        hessian.diagonal().copy_((1 + shrinkage) * diagonal + damping * diagonal.mean())
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed and factor.isfinite().all():
            del hessian  # In a large model, the largest Hessian is as large as a block's weights.
            return factor.flip(0, 1)
        damping *= 10
    # The input is always zero, so there is nothing to compensate.
    return torch.eye(len(hessian), device=hessian.device)


def _accumulate_hessians(
    sites: Sequence[SmoothingSite],
    parameters: Mapping[str, Tensor],
    loss_function: ReconstructionLoss,
    attention: Mapping[SmoothingSite, AttentionStatistics],
) -> dict[SmoothingSite, HessianAccumulator]:
    """Returns the Hessians of ``sites`` from one pass over the training set.

    The pass also completes the ``attention`` statistics, whose sinks the Hessians include.
    """
    block, inputs = loss_function.block, loss_function.inputs
    targets, hidden_size = loss_function.residual_targets, inputs.shape[2]
    accumulators = {
        site: HessianAccumulator(
            site.in_features, block.device, hidden_size * (site.post_residual_module in targets)
        )
        for site in sites
    }
    modules = {site.input_module for site in sites}
    modules |= targets.keys() & {site.post_residual_module for site in sites}
    train_indices = get_train_indices(len(inputs))
    for batch, captured in block.capture_inputs(modules, parameters, inputs, train_indices):
        for site in sites:
            # An expert may have received no token of this batch.
            if site.input_module not in captured:
                continue
            site_inputs = captured[site.input_module].to(get_compute_dtype(block.device))
            if site.post_residual_module is not None and site.post_residual_module in targets:
                target = targets[site.post_residual_module][batch].to(block.device)
                errors = target - captured[site.post_residual_module].view_as(target)
                token_scales = loss_function.get_token_scales(batch)
                accumulators[site].add_batch(site_inputs, errors, token_scales)
            else:
                accumulators[site].add_batch(site_inputs)
            if site in attention:
                attention[site].add_inputs(site_inputs)
    for accumulator in accumulators.values():
        accumulator.finalize(loss_function.process_group)
    for site, statistics in attention.items():
        statistics.finalize(loss_function.process_group)
        statistics.add_sink_to_hessian(accumulators[site].hessian)
    return accumulators


def _solve_residual_correction(accumulator: HessianAccumulator) -> Tensor:
    """Returns the weight update that cancels the residual stream's error, by ridge regression."""
    features_per_token = min(1, len(accumulator.hessian) / max(1, accumulator.token_count))
    shrinkage = _RESIDUAL_SHRINKAGE * math.sqrt(features_per_token)
    factor = _factorize_hessian(accumulator.hessian, _DAMPING, shrinkage)
    intermediate = torch.linalg.solve_triangular(factor, accumulator.cross_covariance, upper=True)
    return torch.linalg.solve_triangular(factor.T, intermediate, upper=False).T


def _quantize_rows(
    solver: GPTQSolver,
    layer_format: LayerFormat,
    clip_ratios: Tensor | None,
    rows: Tensor,
    row_indices: Tensor | slice,
) -> tuple[Tensor, QuantizedWeight]:
    """Applies GPTQ to ``rows``, which are at ``row_indices`` of the matrix's ``clip_ratios``."""
    groups = split_into_groups(rows, layer_format.group_size)
    if clip_ratios is None:
        bits, symmetric = layer_format.bits, layer_format.symmetric
        clip_ratios = search_clip_ratios(groups, solver.importance, bits, symmetric=symmetric)
    else:
        clip_ratios = clip_ratios[:, row_indices]
    qparams = QuantParams.from_clip_ratios(groups, clip_ratios, layer_format)
    groups = solver.compensate_errors(groups, qparams)
    return groups, qparams.quantize(groups).to_uint8()
