"""Adapts GPTQ to the query, key and value projections, whose errors pass through attention.

GPTQ treats all tokens alike and all rows as independent. Attention does neither:

- Most heads attend heavily to a sample's first token, the attention sink, so an error in its key
  or value reaches every other token. That token gets a larger weight in the Hessian.
- A query's error matters only in the directions in which the head's keys vary, and conversely. So
  the rows of a head are quantized in panels, and later panels compensate for earlier ones.

Both are measured from gradients with respect to the projections' outputs, which needs no knowledge
of the model's attention, position encoding or fused layout.
"""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from omniquant.architecture import Architecture
from omniquant.calibration.distributed import ProcessGroup
from omniquant.calibration.execution.activation_cache import iter_batches
from omniquant.calibration.quantizer.qparams import QuantizedWeight, QuantParams
from omniquant.calibration.training.loss import ReconstructionLoss, get_train_indices
from omniquant.families import SmoothingSite

# The number of tokens that suffices for the gradients' statistics.
_GRADIENT_TOKENS = 2048
# The first token's weight is at most this multiple of the weight of a whole sample.
_MAX_SINK_SAMPLE_RATIO = 4
# GPTQ runs once per panel. Eight panels gain little over four.
_ROW_PANEL_COUNT = 4
_ROW_DAMPING, _ROW_SHRINKAGE = 0.01, 0.2
_EPSILON = 1e-20

RowQuantizer = Callable[[Tensor, Tensor], tuple[Tensor, QuantizedWeight]]
"""Maps rows and their indices in the matrix to their unrounded groups and their quantized form."""


class RowCompensator:
    """Quantizes a matrix in panels of rows. Each head's later rows cancel its earlier errors.

    Args:
        weight: [out_features, in_features].
        row_hessians: The sum of g gᵀ over the gradients g with respect to each head's outputs,
            [head_count, head_dim, head_dim].
    """

    def __init__(self, weight: Tensor, row_hessians: Tensor) -> None:
        head_count, head_dim, _ = row_hessians.shape
        self._weight = weight
        # A row's rounding error is proportional to its norm, so errors are relative to that.
        norms = _compute_row_norms(weight).view(head_count, head_dim)
        hessians = row_hessians * norms[:, :, None] * norms[:, None]
        # The most important rows go first, while the most rows remain to compensate for them.
        order = hessians.diagonal(0, 1, 2).argsort(dim=1, descending=True, stable=True)
        heads = torch.arange(head_count, device=weight.device)[:, None]
        self._indices = heads * head_dim + order
        self._norms = norms[heads, order, None]
        self._hessians = hessians[heads[..., None], order[:, :, None], order[:, None]]
        diagonal = self._hessians.diagonal(0, 1, 2)
        diagonal += _ROW_SHRINKAGE * diagonal + _ROW_DAMPING * diagonal.mean(1, True) + _EPSILON
        size = math.ceil(head_dim / _ROW_PANEL_COUNT)
        self._panels = [slice(start, start + size) for start in range(0, head_dim, size)]

    def quantize_weight(self, quantize_rows: RowQuantizer) -> tuple[Tensor, QuantizedWeight]:
        """Returns the results of ``quantize_rows`` on all panels, in the matrix's row order."""
        rows, results = self._weight[self._indices].float(), []
        for panel in self._panels:
            values, indices = rows[:, panel], self._indices[:, panel].flatten()
            unrounded, weight = quantize_rows(values.flatten(0, 1), indices)
            qparams = weight.qparams
            results.append((indices, unrounded, weight.qweight, qparams.scale, qparams.zero_point))
            errors = (values - weight.dequantize().view_as(values)) / self._norms[:, panel]
            updates = self._solve_feedback(panel) @ errors
            rows[:, panel.stop :] += updates.mul_(self._norms[:, panel.stop :])
        indices, *tensors = map(torch.cat, zip(*results, strict=True))
        order = indices.argsort()
        unrounded, qweight, scale, zero_point = (tensor[order] for tensor in tensors)
        return unrounded, QuantizedWeight(qweight, QuantParams(scale, zero_point, qparams.bits))

    def predict_loss_ratio(self) -> Tensor:
        """Returns the scalar factor by which compensation multiplies the loss of random errors."""
        reductions = [
            (self._hessians[:, panel.stop :, panel] * self._solve_feedback(panel)).sum()
            for panel in self._panels
        ]
        return 1 - torch.stack(reductions).sum() / self._hessians.diagonal(0, 1, 2).sum()

    def _solve_feedback(self, panel: slice) -> Tensor:
        """Returns the later rows' updates per error: [head_count, later_count, panel_size]."""
        later_rows = self._hessians[:, panel.stop :]
        # Damping makes the matrix positive definite. A batched LU solve of wide heads fails in MKL
        # after torch.set_num_threads, and cholesky_ex does not wait for the device.
        factor, _ = torch.linalg.cholesky_ex(later_rows[..., panel.stop :])
        intermediate = torch.linalg.solve_triangular(factor, later_rows[..., panel], upper=False)
        return torch.linalg.solve_triangular(factor.mT, intermediate, upper=True)


class AttentionStatistics:
    """How a loss depends on the outputs of the layers of one ``qkv`` site.

    Args:
        weights: The site's layers, [out_features, in_features] by name.
        head_dim: The number of consecutive rows that may compensate for each other.
        seq_len: The number of tokens per sample.
    """

    def __init__(self, weights: Mapping[str, Tensor], head_dim: int, seq_len: int) -> None:
        self._weights = dict(weights)
        self._seq_len = seq_len
        self._row_hessians = {}
        for name, weight in weights.items():
            size = math.gcd(head_dim, len(weight))
            shape = (len(weight) // size, size, size)
            self._row_hessians[name] = torch.zeros(shape, device=weight.device)
        self._position_weights = torch.zeros(seq_len, device=weight.device)
        self._sink_hessian = torch.zeros(weight.shape[1], weight.shape[1], device=weight.device)

    def add_inputs(self, inputs: Tensor) -> None:
        """Accumulates a batch of the ``inputs`` that the site's Hessian also receives."""
        first_tokens = inputs.flatten(0, -2)[:: self._seq_len].float()
        self._sink_hessian.addmm_(first_tokens.T, first_tokens)

    def add_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """Accumulates one batch's ``gradients`` by layer, [..., seq_len, out_features]."""
        for name, hessians in self._row_hessians.items():
            tokens = gradients[name].flatten(0, -2).float()
            token_weights = tokens.square() @ _compute_row_norms(self._weights[name]).square()
            self._position_weights += token_weights.view(-1, self._seq_len).sum(0)
            heads = tokens.unflatten(1, (len(hessians), -1)).transpose(0, 1)
            hessians.baddbmm_(heads.mT, heads)

    def finalize(self, process_group: ProcessGroup) -> None:
        """Sums over all ranks. A sum that is not finite is treated as no measurement."""
        for tensor in (self._position_weights, self._sink_hessian, *self._row_hessians.values()):
            process_group.all_reduce_sum(tensor)
            tensor.masked_fill_(~tensor.isfinite().all(), 0)

    def add_sink_to_hessian(self, hessian: Tensor) -> None:
        """Raises the weight of the first tokens in ``hessian`` from 1 to their measured weight."""
        ratio = self._position_weights[0] / (self._position_weights[1:].mean() + _EPSILON)
        max_weight = _MAX_SINK_SAMPLE_RATIO * self._seq_len
        hessian.addcmul_(self._sink_hessian, ratio.clamp(1, max_weight) - 1)

    def create_row_compensator(self, layer: str) -> RowCompensator:
        """Returns the compensator for the weight of ``layer``."""
        return RowCompensator(self._weights[layer], self._row_hessians[layer])


def create_attention_statistics(
    site: SmoothingSite, parameters: Mapping[str, Tensor], architecture: Architecture, seq_len: int
) -> AttentionStatistics | None:
    """Returns empty statistics for the block's ``parameters``, or None unless ``site`` is qkv."""
    if site.kind != "qkv":
        return None
    weights = {layer: parameters[f"{layer}.weight"] for layer in site.balance_layers}
    return AttentionStatistics(weights, architecture.head_dim, seq_len)


def measure_attention_gradients(
    sites: list[SmoothingSite], parameters: Mapping[str, Tensor], loss_function: ReconstructionLoss
) -> dict[SmoothingSite, AttentionStatistics]:
    """Returns the statistics of the ``qkv`` sites among ``sites``, without their inputs.

    Backpropagates random errors of the block's output on the first training samples. In
    expectation, the gradients' outer products are the Gauss-Newton matrix of ``loss_function``.
    """
    block, inputs = loss_function.block.with_activation_format(None), loss_function.inputs
    architecture, seq_len = block.architecture, inputs.shape[1]
    statistics = {
        site: site_statistics
        for site in sites
        if (site_statistics := create_attention_statistics(site, parameters, architecture, seq_len))
    }
    layers = [layer for site in statistics for layer in site.balance_layers]
    start, generator = get_train_indices(len(inputs)).start, torch.Generator().manual_seed(0)
    sample_count = math.ceil(_GRADIENT_TOKENS / seq_len) if statistics else 0
    for batch in iter_batches(inputs, slice(start, start + sample_count)):
        errors = loss_function.sample_output_errors(batch, generator)
        gradients = block.backpropagate(parameters, inputs[batch], errors, layers).by_layer
        for site_statistics in statistics.values():
            site_statistics.add_gradients(gradients)
    return statistics


def _compute_row_norms(weight: Tensor) -> Tensor:
    return torch.linalg.vector_norm(weight, dim=1).float().clamp(min=math.sqrt(_EPSILON))
