"""The Fisher information of every quantized matrix, from one backward pass of the model.

To second order, an error E in the weight of a linear layer adds this KL divergence per token::

    mean over tokens t of  sum over rows r of  (g[t, r] * (E[r] · x[t]))² / 2

where x is the layer's input, and g is the gradient with respect to its output of the
log-likelihood of labels that are sampled from the model's own predictions. Products between the
terms of different tokens are included only for the part of x that a sample's tokens share.

One block is in memory at a time. The forward pass stores the input of every block on disk, and the
backward pass runs each block again.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from omniquant.calibration.algorithms.attention import (
    AttentionStatistics,
    create_attention_statistics,
)
from omniquant.calibration.algorithms.observers import ChannelStatistics, HessianAccumulator
from omniquant.calibration.distributed import ProcessGroup
from omniquant.calibration.execution.activation_cache import (
    ActivationCache,
    DiskActivationCache,
    iter_batches,
)
from omniquant.calibration.execution.block_runner import BlockRunner
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.calibration.execution.overflow import check_absmax
from omniquant.calibration.precision import get_compute_dtype
from omniquant.checkpoint.served_size import FusedMatrix
from omniquant.families import SmoothingSite
from omniquant.scheme import Scheme
from omniquant.utils.progress import track_progress

# The most tokens of a sample from which their common input is estimated.
_MEDIAN_TOKENS = 128


class FisherAccumulator:
    """Sums the Fisher information of a matrix, as a factor for its rows and one for its columns.

    A row's rounding error is proportional to its norm. With the relative error e of a row that is
    drawn in proportion to ``row_weights``, the KL divergence of the whole matrix, summed over the
    tokens, is the expectation of ``e @ column_factor @ e / 2``.

    Args:
        weights: The layers whose rows form the matrix, [out_features, in_features] by name.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self.weights = weights
        self._squared_norms = {
            name: torch.linalg.vector_norm(weight, dim=1).float().square()
            for name, weight in weights.items()
        }
        self.row_weights = {
            name: torch.zeros_like(norms) for name, norms in self._squared_norms.items()
        }
        """[out_features] by layer."""
        weight = next(iter(weights.values()))
        self.column_factor = torch.zeros(weight.shape[1], weight.shape[1], device=weight.device)
        """[in_features, in_features]."""

    def add_batch(self, inputs: Tensor, squared_gradients: Mapping[str, Tensor]) -> None:
        """Accumulates one batch.

        Args:
            inputs: x, [token_count, in_features].
            squared_gradients: g² by layer that received x, float32 [token_count, out_features].
        """
        squared_input_norms = torch.linalg.vector_norm(inputs, dim=1).float().square()
        token_weights = torch.zeros_like(squared_input_norms)
        for name, values in squared_gradients.items():
            self.row_weights[name] += squared_input_norms @ values * self._squared_norms[name]
            token_weights += values @ self._squared_norms[name]
        tokens = (inputs * token_weights.sqrt()[:, None]).to(get_compute_dtype(inputs.device))
        self.column_factor += tokens.T @ tokens

    def add_cross_token_terms(
        self, inputs: Tensor, gradients: Mapping[str, Tensor], num_samples: int
    ) -> None:
        """Accumulates the terms between different tokens of a sample, for their common input.

        Attention averages over tokens, which does not reduce an error that all of them share.

        Args:
            inputs: x, [num_samples * seq_len, in_features].
            gradients: g by layer that received x, float32 [num_samples * seq_len, out_features].
            num_samples: The number of samples in the batch.
        """
        inputs = inputs.unflatten(0, (num_samples, -1))
        # A mean would be dominated by the few tokens with massive activations.
        common_inputs = inputs[:, :: 1 + inputs.shape[1] // _MEDIAN_TOKENS].float().median(1).values
        sample_weights = common_inputs.new_zeros(num_samples)
        for name, gradient in gradients.items():
            g = gradient.unflatten(0, (num_samples, -1))
            sample_weights += (g.sum(1).square() - g.square().sum(1)) @ self._squared_norms[name]
        # A negative weight could make the factor indefinite.
        self.column_factor.addmm_(common_inputs.T * sample_weights.clamp(min=0), common_inputs)

    def add_weight_gradient(self, name: str, gradient: Tensor) -> None:
        """Accumulates one batch's gradient with respect to the weight of the embedding ``name``."""
        rows = gradient.any(1).nonzero().flatten()
        scaled_rows = gradient[rows] * self._squared_norms[name][rows, None].sqrt()
        self.row_weights[name][rows] += scaled_rows.square().sum(1)
        self.column_factor += scaled_rows.T @ scaled_rows

    def all_reduce(self, process_group: ProcessGroup) -> None:
        """Sums over all ranks, and moves the sums to the device of ``process_group``."""

        def sum_tensor(tensor: Tensor) -> Tensor:
            return process_group.all_reduce_sum(tensor.to(process_group.device))

        self.row_weights = {name: sum_tensor(values) for name, values in self.row_weights.items()}
        self.column_factor = sum_tensor(self.column_factor)


@dataclass(frozen=True)
class SiteStatistics:
    """The measurements at one smoothing site, summed over all ranks."""

    fisher_by_matrix: dict[FusedMatrix, FisherAccumulator]
    """Each covers only the site's layers. Routed experts form a matrix across several sites."""
    hessian: HessianAccumulator
    """What GPTQ would use."""
    channels: ChannelStatistics
    """What LET would use."""
    attention: AttentionStatistics | None
    """What attention-aware GPTQ would use, at a ``qkv`` site."""


class BackwardPass:
    """Backpropagates through ``fp_model``. Construction runs the forward pass.

    Measure the head first, then each block from the last to the first, and then the embedding.

    Args:
        fp_model: The model.
        input_ids: This rank's samples, [num_samples, seq_len].
        scheme: Its dtype bounds the hidden states.
        process_group: The ranks over which the statistics are summed.
        cache_directory: Where the hidden states are stored, in anonymous files.

    Raises:
        ModelOverflowError: The hidden states exceed the range of ``scheme.dtype``.
    """

    @torch.no_grad()
    def __init__(
        self,
        fp_model: FullPrecisionModel,
        input_ids: Tensor,
        scheme: Scheme,
        process_group: ProcessGroup,
        cache_directory: Path,
    ) -> None:
        self._fp_model = fp_model
        self._input_ids = input_ids
        self._process_group = process_group
        architecture, device = fp_model.architecture, process_group.device
        self._blocks = fp_model.create_runners(input_ids.shape[1], device)
        shape = (len(input_ids), input_ids.shape[1], architecture.state_size)
        inputs = DiskActivationCache(shape, cache_directory)
        embedding = fp_model.read_weight(fp_model.embedding_name)
        for batch in iter_batches(inputs):
            inputs[batch] = fp_model.embed_input_ids(input_ids[batch], embedding)
        del embedding
        self._block_inputs = {}
        for index, block in enumerate(track_progress(self._blocks, "Sensitivity, forward pass")):
            self._block_inputs[index] = inputs
            outputs, absmaxes = DiskActivationCache(shape, cache_directory), []
            for batch, output in block.iter_outputs(
                fp_model.read_block_parameters(index, device), inputs
            ):
                outputs[batch] = output
                absmaxes.append(output.abs().max())
            absmax = process_group.max_across_ranks(torch.stack(absmaxes).max().item())
            check_absmax(architecture.get_block_name(index), absmax, scheme)
            inputs = outputs
        self._gradients: ActivationCache = inputs
        """The last block's output at first, and then the gradient that has been reached."""

    @torch.no_grad()
    def measure_head(self, seed: int) -> tuple[FisherAccumulator, Tensor]:
        """Samples the labels with ``seed``, and backpropagates through the LM head.

        Returns:
            The head's Fisher information, and its Hessian for GPTQ.
        """
        fp_model, process_group = self._fp_model, self._process_group
        architecture, device = fp_model.architecture, process_group.device
        weight = fp_model.read_weight(fp_model.head_name).to(device, get_compute_dtype(device))
        fisher = FisherAccumulator({fp_model.head_name: weight})
        hessian = HessianAccumulator(weight.shape[1], device)
        generator = torch.Generator().manual_seed(
            seed * process_group.world_size + process_group.rank
        )
        for batch in iter_batches(self._gradients):
            hidden_states = self._gradients[batch].requires_grad_()
            with torch.enable_grad():
                chunks = list(fp_model.iter_head_inputs(hidden_states, device))
            chunk_gradients = []
            for chunk in chunks:
                logits = fp_model.compute_logits(chunk, weight).float()
                slopes: Tensor | float = architecture.logit_scale
                if softcap := architecture.logit_limit:
                    slopes = slopes * (1 - (logits / softcap).square())
                probabilities = logits.softmax(-1)
                # The expectation of g² over the labels.
                variances = (1 - probabilities).mul_(probabilities).mul_(slopes**2)
                fisher.add_batch(chunk, {fp_model.head_name: variances})
                hessian.add_batch(chunk)
                labels = _sample_labels(probabilities, generator)
                probabilities.scatter_(1, labels, probabilities.gather(1, labels) - 1)
                gradient = probabilities.mul_(slopes).to(weight.dtype) @ weight
                chunk_gradients.append(gradient.to(chunk.dtype))
            self._gradients[batch] = torch.autograd.grad(chunks, hidden_states, chunk_gradients)[0]
        fisher.all_reduce(process_group)
        hessian.finalize(process_group)
        return fisher, hessian.hessian

    @torch.no_grad()
    def measure_block(
        self, index: int, matrices: Iterable[FusedMatrix]
    ) -> dict[SmoothingSite, SiteStatistics]:
        """Backpropagates through block ``index``, whose fused matrices are ``matrices``."""
        architecture = self._fp_model.architecture
        block, inputs = self._blocks[index], self._block_inputs.pop(index)
        parameters = self._fp_model.read_block_parameters(index, block.device)
        matrix_by_module = {name: matrix for matrix in matrices for name in matrix.module_names}
        statistics = {}
        for site in architecture.get_sites(index):
            weights: dict[FusedMatrix, dict[str, Tensor]] = defaultdict(dict)
            for layer in site.balance_layers:
                matrix = matrix_by_module[f"{architecture.get_block_name(index)}.{layer}"]
                weights[matrix][layer] = parameters[f"{layer}.weight"]
            statistics[site] = SiteStatistics(
                {matrix: FisherAccumulator(layers) for matrix, layers in weights.items()},
                HessianAccumulator(site.in_features, block.device),
                ChannelStatistics.create_empty(site.in_features, block.device),
                create_attention_statistics(site, parameters, architecture, inputs.shape[1]),
            )
        for batch in iter_batches(inputs):
            self._gradients[batch] = _backpropagate_batch(
                block, parameters, inputs[batch], self._gradients[batch], statistics
            )
        for site_statistics in statistics.values():
            for fisher in site_statistics.fisher_by_matrix.values():
                fisher.all_reduce(self._process_group)
            site_statistics.hessian.finalize(self._process_group)
            site_statistics.channels.all_reduce(self._process_group)
            if site_statistics.attention:
                site_statistics.attention.finalize(self._process_group)
        return statistics

    def measure_embedding(self) -> FisherAccumulator:
        """Returns the Fisher information of the embedding's lookups. Its weight is on the CPU."""
        name = self._fp_model.embedding_name
        weight = self._fp_model.read_weight(name).float()
        fisher, leaf = FisherAccumulator({name: weight}), weight.detach().requires_grad_()
        for batch in iter_batches(self._gradients):
            with torch.enable_grad():
                outputs = self._fp_model.embed_input_ids(self._input_ids[batch], leaf)
            fisher.add_weight_gradient(
                name, torch.autograd.grad(outputs, leaf, self._gradients[batch])[0]
            )
        fisher.all_reduce(self._process_group)
        return fisher


def _sample_labels(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """Draws a token id per row, [token_count, 1]. Unlike ``multinomial``, alike on all devices."""
    cumulative = probabilities.cumsum(-1)
    thresholds = torch.rand(len(cumulative), 1, generator=generator).to(cumulative.device)
    return torch.searchsorted(cumulative, thresholds * cumulative[:, -1:])


def _backpropagate_batch(
    block: BlockRunner,
    parameters: Mapping[str, Tensor],
    hidden_states: Tensor,
    output_gradient: Tensor,
    statistics: Mapping[SmoothingSite, SiteStatistics],
) -> Tensor:
    """Adds one batch to ``statistics``, and returns the gradient of ``hidden_states``."""
    quantized_layers = {layer for site in statistics for layer in site.balance_layers}
    input_gradient, gradients, layer_inputs = block.backpropagate(
        parameters, hidden_states, output_gradient, quantized_layers
    )
    for site, site_statistics in statistics.items():
        # An expert may have received no token of this batch.
        if (inputs := layer_inputs.get(site.input_module)) is not None:
            site_statistics.hessian.add_batch(inputs.to(get_compute_dtype(block.device)))
            site_statistics.channels.add_batch(inputs)
            if site_statistics.attention:
                site_statistics.attention.add_inputs(inputs)
                site_statistics.attention.add_gradients(gradients)
        for fisher in site_statistics.fisher_by_matrix.values():
            # Layers with the same tokens are accumulated together. Each expert has its own tokens.
            layers_by_input = defaultdict(list)
            for layer in filter(gradients.__contains__, fisher.weights):
                layers_by_input[layer_inputs[layer]].append(layer)
            for inputs, layers in layers_by_input.items():
                tokens = inputs.flatten(0, -2)
                by_layer = {name: gradients.pop(name).flatten(0, -2).float() for name in layers}
                fisher.add_batch(tokens, {name: g.square() for name, g in by_layer.items()})
                if len(tokens) == hidden_states.shape[:2].numel():  # An expert receives only some.
                    fisher.add_cross_token_terms(tokens, by_layer, len(hidden_states))
    return input_gradient
