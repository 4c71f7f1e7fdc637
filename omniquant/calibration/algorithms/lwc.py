"""Learnable weight clipping (LWC), from the OmniQuant paper.

LWC learns two clip ratios in (0, 1) for each group of weights, the paper's gamma and beta::

    scale = (gamma * max(W) - beta * min(W)) / (2**bits - 1)
    zero_point = -round(beta * min(W) / scale)

Each ratio is the sigmoid of a trainable logit. ``W`` is frozen, apart from the learnable equivalent
transformation (``let.py``), which is applied first and trained jointly.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from omniquant.architecture import Architecture
from omniquant.calibration.algorithms.let import (
    LearnableEquivalentTransform,
    LearnableQueryKeyTransform,
)
from omniquant.calibration.algorithms.observers import ChannelStatistics, compute_column_importance
from omniquant.calibration.quantizer.clip_search import search_clip_ratios
from omniquant.calibration.quantizer.fake_quant import fake_quantize
from omniquant.calibration.quantizer.qparams import (
    QuantizedBlock,
    QuantParams,
    compute_group_bounds,
    round_to_dtype,
    split_into_groups,
)
from omniquant.calibration.recipes import Recipe
from omniquant.calibration.training.trainer import ParamGroup
from omniquant.families import SmoothingSite
from omniquant.scheme import LayerFormat


class LearnableWeightClipping:
    """The trainable LWC and LET parameters of one block, initialized as ``recipe`` specifies.

    Args:
        parameters: The block's full-precision parameters, which are not modified.
        formats: The format of each linear layer, by name.
        sites: The block's smoothing sites.
        statistics: The statistics of each site's input, by site name.
        architecture: The model's shapes.
        recipe: Selects the LET sites, the initialization and the learning rates.
        dtype: The inference dtype, to which unquantized parameters are rounded.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        formats: Mapping[str, LayerFormat],
        sites: Sequence[SmoothingSite],
        statistics: Mapping[str, ChannelStatistics],
        architecture: Architecture,
        recipe: Recipe,
        dtype: torch.dtype,
    ) -> None:
        self._parameters = parameters
        self._formats = formats
        self._statistics = statistics
        self._recipe = recipe
        self._dtype = dtype
        self._transforms: dict[str, LearnableEquivalentTransform | LearnableQueryKeyTransform] = {}
        """By site name, or "qk", in the order in which they are folded."""
        for site in recipe.select_let_sites(sites):
            transform = LearnableEquivalentTransform(
                site, architecture, statistics[site.name], recipe.shifts
            )
            weights = [parameters[f"{name}.weight"] for name in site.balance_layers]
            transform.initialize(recipe, weights, formats[site.balance_layers[0]])
            self._transforms[site.name] = transform
        if "qk" in recipe.transform_sites and architecture.smooths_query_key:
            device = next(iter(parameters.values())).device
            self._transforms["qk"] = LearnableQueryKeyTransform(architecture, device)
        self._clip_logits = self._create_initial_logits(sites)

    def get_param_groups(self) -> list[ParamGroup]:
        """Returns the LWC logits and the LET tensors, as two groups."""
        let_tensors = [
            tensor
            for transform in self._transforms.values()
            for tensor in transform.get_trainable_tensors()
        ]
        return [
            ParamGroup(list(self._clip_logits.values()), self._recipe.clipping_rate),
            ParamGroup(let_tensors, self._recipe.transform_rate),
        ]

    def compute_parameters(self) -> dict[str, Tensor]:
        """Returns the block's fake-quantized parameters, differentiable in LWC and LET."""
        parameters = self.apply_let()
        layers = _iter_layer_qparams(parameters, self._formats, self.compute_clip_ratios())
        weights = {
            f"{name}.weight": fake_quantize(groups, qparams) for name, groups, qparams in layers
        }
        return weights | _round_fp_parameters(parameters, self._formats, self._dtype)

    def export_block(self) -> QuantizedBlock:
        """Returns the block quantized with the current LWC and LET parameters."""
        return round_block_to_nearest(
            self.apply_let(), self._formats, self.compute_clip_ratios(), self._dtype
        )

    def compute_clip_ratios(self) -> dict[str, Tensor]:
        """Returns each layer's (beta, gamma), [2, out_features, group_count, 1]; {} without LWC."""
        return {name: logits.sigmoid() for name, logits in self._clip_logits.items()}

    def compute_let_scales(self) -> dict[str, Tensor]:
        """Returns the per-channel scales of each transformation, by site name or "qk"."""
        return {name: transform.compute_scales() for name, transform in self._transforms.items()}

    def apply_let(self) -> dict[str, Tensor]:
        """Returns the block's full-precision parameters with all transformations folded in."""
        parameters = dict(self._parameters)
        for transform in self._transforms.values():
            parameters = transform.fold_into(parameters)
        return parameters

    def _compute_input_sum_of_squares(self, site: SmoothingSite) -> Tensor:
        transform = self._transforms.get(site.name)
        if isinstance(transform, LearnableEquivalentTransform):
            return transform.compute_sum_of_squares()
        return self._statistics[site.name].compute_sum_of_squares()

    def _create_initial_logits(self, sites: Sequence[SmoothingSite]) -> dict[str, Tensor]:
        if self._recipe.clipping_start == "none":
            return {}
        logits = {}
        parameters = self.apply_let()
        for site in sites:
            importance = compute_column_importance(self._compute_input_sum_of_squares(site))
            for name in site.balance_layers:
                layer_format = self._formats[name]
                groups = split_into_groups(parameters[f"{name}.weight"], layer_format.group_size)
                if self._recipe.clipping_start == "search":
                    clip_ratios = search_clip_ratios(
                        groups, importance, layer_format.bits, symmetric=layer_format.symmetric
                    )
                else:
                    clip_ratios = torch.ones_like(compute_group_bounds(groups))
                logits[name] = clip_ratios.logit().clamp(max=self._recipe.clipping_logit)
        return logits


def round_block_to_nearest(
    parameters: Mapping[str, Tensor],
    formats: Mapping[str, LayerFormat],
    clip_ratios: Mapping[str, Tensor],
    dtype: torch.dtype,
) -> QuantizedBlock:
    """Quantizes the layers in ``formats``, and rounds the other ``parameters`` to ``dtype``.

    ``clip_ratios`` holds [2, out_features, group_count, 1] by layer. A layer without an entry is
    not clipped, so an empty mapping gives plain round-to-nearest (RTN).
    """
    weights = {
        name: qparams.quantize(groups).to_uint8()
        for name, groups, qparams in _iter_layer_qparams(parameters, formats, clip_ratios)
    }
    return QuantizedBlock(weights, _round_fp_parameters(parameters, formats, dtype))


def _iter_layer_qparams(
    parameters: Mapping[str, Tensor],
    formats: Mapping[str, LayerFormat],
    clip_ratios: Mapping[str, Tensor],
) -> Iterator[tuple[str, Tensor, QuantParams]]:
    """Yields each linear layer's name, grouped weight and quantization parameters."""
    for name, layer_format in formats.items():
        groups = split_into_groups(parameters[f"{name}.weight"], layer_format.group_size)
        qparams = QuantParams.from_clip_ratios(groups, clip_ratios.get(name, 1.0), layer_format)
        yield name, groups, qparams


def _round_fp_parameters(
    parameters: Mapping[str, Tensor], formats: Mapping[str, LayerFormat], dtype: torch.dtype
) -> dict[str, Tensor]:
    quantized_names = {f"{name}.weight" for name in formats}
    return {
        name: round_to_dtype(parameter, dtype)
        for name, parameter in parameters.items()
        if name not in quantized_names
    }
