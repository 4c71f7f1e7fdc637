"""Learnable equivalent transformation (LET), from the OmniQuant paper.

LET moves activation outliers into the weights with a per-channel scale and shift (the paper's s and
delta), without changing the function that the block computes::

    x W + b = ((x - shift) / scale) (scale W) + (b + shift W)

``(x - shift) / scale`` is folded into the smoothing layer, which produces ``x``, and the rest into
the linear layers that read ``x``. Inference therefore has no extra operations. ``lwc.py`` trains
the scales and shifts jointly with the clip ratios.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from omniquant.architecture import Architecture
from omniquant.calibration.algorithms.observers import ChannelStatistics, compute_column_importance
from omniquant.calibration.quantizer.qparams import FLOAT16_MAX, QuantParams, split_into_groups
from omniquant.calibration.recipes import Recipe
from omniquant.families import SmoothingSite
from omniquant.models.rotation import view_last_projection
from omniquant.scheme import LayerFormat

# The optimal scale of a dead channel is unbounded, and would push folded weights out of float16.
_MAX_LOG_SCALE = math.log(32)
# No channel is amplified beyond this absmax, which leaves headroom for out-of-distribution text.
_MAX_AMPLIFIED_ABSMAX = FLOAT16_MAX / 8
_SEARCH_EXPONENTS = (0.0, 0.2, 0.4, 0.6)
# The search evaluates about this many rows of each weight matrix.
_SEARCH_ROW_COUNT = 128


class LearnableEquivalentTransform:
    """LET at one smoothing site: a scale and an optional shift per smoothed channel.

    A *channel* is an output of the smoothing layer, and a *column* is an input feature of the
    linear layers. They differ under grouped-query attention, where one channel of the value
    projection feeds one column per query head.

    Args:
        site: A site that has a smoothing layer.
        architecture: Supplies the head counts and the layout of fused layers.
        statistics: The statistics of the site's input, per column.
        learn_shifts: Whether to learn shifts too, if the site's biases can absorb them.
    """

    def __init__(
        self,
        site: SmoothingSite,
        architecture: Architecture,
        statistics: ChannelStatistics,
        learn_shifts: bool = False,
    ) -> None:
        assert site.smooth_layer is not None
        self.site = site
        self._smooth_layer = site.smooth_layer
        self._architecture = architecture
        self._statistics = statistics
        self._norm_offset = (
            architecture.family.norm_offset if site.norm_offset is None else site.norm_offset
        )
        # The columns, viewed as [KV heads, query heads per KV head, channels per head].
        channel_count = site.channel_count or len(statistics.absmax)
        self._column_layout = (1, len(statistics.absmax) // channel_count, channel_count)
        if site.through_attention:
            num_kv_heads = architecture.num_kv_heads
            queries_per_kv = architecture.num_heads // num_kv_heads
            self._column_layout = (num_kv_heads, queries_per_kv, architecture.head_dim)
        absmax = self._reduce_to_channels(statistics.absmax)
        self._min_log_scales = (absmax / _MAX_AMPLIFIED_ABSMAX).log().clamp(-_MAX_LOG_SCALE, 0)
        self.log_scales = torch.zeros_like(absmax)
        self.shifts = torch.zeros_like(absmax) if learn_shifts and site.can_shift else None

    @torch.no_grad()
    def initialize(
        self, recipe: Recipe, weights: Sequence[Tensor], layer_format: LayerFormat
    ) -> None:
        """Sets the initial values that ``recipe.transform_start`` and ``shift_start`` select.

        ``weights`` are those of the site's linear layers, [out_features, in_features] each, and
        ``layer_format`` is the format that they will be quantized to.
        """
        if self.shifts is not None and recipe.shift_start == "centre":
            maximum = self._reduce_to_channels(self._statistics.maximum)
            self.shifts = (maximum - self._reduce_to_channels(-self._statistics.minimum)) / 2
        if recipe.transform_start == "smoothquant":
            weight_absmax = torch.stack([weight.abs().amax(0) for weight in weights]).amax(0)
            alpha = recipe.transform_alpha
            self.log_scales = alpha * self._compute_centered_log(self._statistics.absmax)
            self.log_scales -= (1 - alpha) * self._compute_centered_log(weight_absmax)
        elif recipe.transform_start == "search":
            self._search_scales(weights, layer_format, recipe.compensate)

    def get_trainable_tensors(self) -> list[Tensor]:
        """Returns the log scales and, if enabled, the shifts: [channel_count] each."""
        return [self.log_scales] if self.shifts is None else [self.log_scales, self.shifts]

    def fold_into(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns a block's ``parameters`` with this transformation folded in, differentiably."""
        folded, layer = dict(parameters), self._smooth_layer
        row_count = len(parameters[f"{layer}.weight"])
        if self.shifts is not None:
            bias = f"{layer}.bias"
            folded[bias] = folded[bias] - self._expand_to_rows(self.shifts, 0, row_count)
            column_shifts = self._expand_to_columns(self.shifts)
            for linear in self.site.balance_layers:
                bias = f"{linear}.bias"
                folded[bias] = folded[bias] + folded[f"{linear}.weight"] @ column_shifts
        row_scales = self._expand_to_rows(self.compute_scales(), 1, row_count)
        _divide_outputs(folded, layer, row_scales, self._norm_offset)
        column_scales = self.compute_column_scales()
        for linear in self.site.input_consumers:
            folded[f"{linear}.weight"] = folded[f"{linear}.weight"] * column_scales
        return folded

    def compute_scales(self) -> Tensor:
        """Returns the scale of each channel, clamped to its safe range: [channel_count]."""
        return self.log_scales.clamp(max=_MAX_LOG_SCALE).clamp(min=self._min_log_scales).exp()

    def compute_column_scales(self) -> Tensor:
        """Returns the scale of each column of the linear layers: [in_features]."""
        return self._expand_to_columns(self.compute_scales())

    def compute_sum_of_squares(self) -> Tensor:
        """Returns the weighted sum over tokens of the squared transformed input: [in_features]."""
        return self._compute_shifted_sum_of_squares() / self.compute_column_scales().square()

    def _search_scales(
        self, weights: Sequence[Tensor], layer_format: LayerFormat, uses_gptq: bool
    ) -> None:
        """Sets the scales to the power of the input's RMS that minimizes the rounding error."""
        rows = torch.cat(
            [weight[:: max(1, len(weight) // _SEARCH_ROW_COUNT)] for weight in weights]
        )
        sum_of_squares = self._compute_shifted_sum_of_squares()
        log_rms = self._compute_centered_log(sum_of_squares.sqrt())
        importance = compute_column_importance(sum_of_squares) if uses_gptq else sum_of_squares

        def compute_rounding_error(exponent: float) -> float:
            self.log_scales = exponent * log_rms
            scales = self.compute_column_scales()
            groups = split_into_groups(rows * scales, layer_format.group_size)
            qparams = QuantParams.from_clip_ratios(groups, 1.0, layer_format)
            rounded = qparams.quantize(groups).dequantize()
            return ((rounded.flatten(1) / scales - rows).square() @ importance).sum().item()

        self.log_scales = min(_SEARCH_EXPONENTS, key=compute_rounding_error) * log_rms

    def _compute_shifted_sum_of_squares(self) -> Tensor:
        shifts = 0 if self.shifts is None else self._expand_to_columns(self.shifts)
        return self._statistics.compute_sum_of_squares(shifts)

    def _expand_to_columns(self, channel_values: Tensor) -> Tensor:
        num_kv_heads, queries_per_kv, head_dim = self._column_layout
        by_head = channel_values.view(num_kv_heads, 1, head_dim)
        return by_head.expand(-1, queries_per_kv, -1).flatten()

    def _reduce_to_channels(self, column_values: Tensor) -> Tensor:
        """Returns the maximum over the columns that each channel feeds."""
        return column_values.view(self._column_layout).amax(1).flatten()

    def _expand_to_rows(self, channel_values: Tensor, fill_value: float, row_count: int) -> Tensor:
        """Returns one value per row of the smoothing layer, which may be a fused layer."""
        rows = channel_values.new_full((row_count,), fill_value)
        view = view_last_projection(
            self._architecture, self._smooth_layer, rows, len(channel_values)
        )
        view.copy_(channel_values.view(view.shape))
        return rows

    def _compute_centered_log(self, column_values: Tensor) -> Tensor:
        # A factor common to all channels changes no integer weight, but would waste float16 range.
        log_values = self._reduce_to_channels(column_values).clamp(min=1e-20).log()
        return log_values - log_values.median()


class LearnableQueryKeyTransform:
    """LET inside attention: divides the queries by a scale, and multiplies the keys by it.

    The scales start at 1 on ``device``.
    """

    def __init__(self, architecture: Architecture, device: torch.device) -> None:
        self._architecture = architecture
        # RoPE mixes channels i and i + rotary_pair_count, so they must share a scale.
        self._channels_per_scale = 1 if architecture.family.position_embedding else 2
        # A QK norm would cancel a scale before it, so the scale is folded into the norm's weight,
        # which all heads share.
        head_count = 1 if architecture.qk_norm else architecture.num_kv_heads
        scales_per_head = architecture.head_dim // self._channels_per_scale
        self.log_scales = torch.zeros(head_count, scales_per_head, device=device)

    def get_trainable_tensors(self) -> list[Tensor]:
        """Returns the log scales, [head_count, scales_per_head]."""
        return [self.log_scales]

    def compute_scales(self) -> Tensor:
        """Returns the scales, clamped to their safe range: [head_count, scales_per_head]."""
        return self.log_scales.clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp()

    def fold_into(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns a block's ``parameters`` with this transformation folded in, differentiably."""
        architecture, folded = self._architecture, dict(parameters)
        segments = self.compute_scales().tensor_split([architecture.rotary_pair_count], dim=1)
        scales = torch.cat(
            [segment.repeat(1, self._channels_per_scale) for segment in segments], dim=1
        )
        (query, key), offset = architecture.query_key_smooth_layers, architecture.family.norm_offset
        if query == key:
            row_scales = _expand_to_fused_qkv(
                architecture, scales, 1 / scales, torch.ones_like(scales)
            )
            _divide_outputs(folded, query, row_scales, offset)
        else:
            queries_per_kv = architecture.num_heads // architecture.num_kv_heads
            query_scales = scales.repeat(1, 1 if architecture.qk_norm else queries_per_kv)
            _divide_outputs(folded, query, query_scales.flatten(), offset)
            _divide_outputs(folded, key, 1 / scales.flatten(), offset)
        return folded


def _divide_outputs(
    parameters: dict[str, Tensor], module: str, scales: Tensor, norm_offset: float
) -> None:
    """Divides the outputs of the norm or linear ``module`` by ``scales``, in ``parameters``."""
    weight, bias = f"{module}.weight", f"{module}.bias"
    if parameters[weight].ndim == 1:
        parameters[weight] = (parameters[weight] + norm_offset) / scales - norm_offset
    else:
        parameters[weight] = parameters[weight] / scales[:, None]
    if bias in parameters:
        parameters[bias] = parameters[bias] / scales


def _expand_to_fused_qkv(
    architecture: Architecture, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Returns one value per row of a fused QKV layer, given one per channel of each KV head."""
    num_kv_heads = architecture.num_kv_heads
    query, key, value = (values.view(num_kv_heads, -1) for values in (query, key, value))
    segments = query.repeat(1, architecture.num_heads // num_kv_heads), key, value
    if architecture.family.has_concatenated_projections:
        return torch.cat([segment.flatten() for segment in segments])
    return torch.cat(segments, dim=1).flatten()
