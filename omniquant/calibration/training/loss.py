"""The block-wise reconstruction loss, and the split into validation and training samples."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from omniquant.calibration.distributed import SINGLE_PROCESS, ProcessGroup
from omniquant.calibration.execution.activation_cache import ActivationCache, iter_batches
from omniquant.calibration.execution.block_runner import BlockRunner
from omniquant.calibration.quantizer.qparams import FLOAT16_MAX

_SAMPLES_PER_VALIDATION_SAMPLE = 16
# Above this multiple of the median error, a token's loss grows logarithmically.
_OUTLIER_ERROR_RATIO = 16


def get_validation_indices(num_samples: int) -> slice:
    """Returns the first few of ``num_samples``, which select results and are not trained on."""
    return slice(0, max(1, num_samples // _SAMPLES_PER_VALIDATION_SAMPLE))


def get_train_indices(num_samples: int) -> slice:
    """Returns the rest of ``num_samples``. A single sample serves for training and validation."""
    return slice(get_validation_indices(num_samples).stop if num_samples > 1 else 0, num_samples)


class ReconstructionLoss:
    """The relative squared error of a quantized block's output.

    All caches are [num_samples, seq_len, state_size].

    Args:
        block: The block to run.
        inputs: The quantized model's hidden states before the block.
        targets: The expected outputs, over which the loss is averaged. The first is the
            full-precision model's hidden states after the block.
        balance_tokens: Whether to downweight tokens with outlier norms or outlier errors.
        max_activation: The largest value of the inference dtype.
        process_group: The ranks over which the validation loss is averaged.
        residual_targets: For GPTQ's residual correction: the full-precision residual stream inside
            the block, keyed by the module that reads it (``SmoothingSite.post_residual_module``).
        hidden_size: The number of leading channels that the loss covers; None for all.
    """

    def __init__(
        self,
        block: BlockRunner,
        inputs: ActivationCache,
        targets: Sequence[ActivationCache],
        balance_tokens: bool,
        max_activation: float = FLOAT16_MAX,
        process_group: ProcessGroup = SINGLE_PROCESS,
        residual_targets: Mapping[str, ActivationCache] | None = None,
        hidden_size: int | None = None,
    ) -> None:
        self.block = block
        self.inputs = inputs
        self.process_group = process_group
        self.residual_targets = residual_targets or {}
        self._targets = targets
        self._balance_tokens = balance_tokens
        self._max_activation = max_activation
        self._channels = slice(hidden_size)
        norms = [
            torch.linalg.vector_norm(targets[0][batch][..., self._channels], dim=-1)
            for batch in iter_batches(inputs)
        ]
        squared_norms = torch.cat(norms).square().clamp(min=1e-20)
        # These weights affect training and GPTQ, so no statistic includes the validation samples.
        train_indices = get_train_indices(len(inputs))
        if balance_tokens:
            token_weights = 1 / squared_norms.clamp(min=squared_norms[train_indices].median())
        else:
            token_weights = torch.ones_like(squared_norms)
        # Normalized, so that the loss is relative to the target's squared norm.
        self._token_weights = token_weights / (token_weights * squared_norms)[train_indices].mean()
        self._token_scales = (token_weights / token_weights[train_indices].max()).sqrt()

    def get_token_scales(self, sample_indices: slice) -> Tensor:
        """Returns the factor, at most 1, that scales each token's error: [batch_size, seq_len]."""
        return self._token_scales[sample_indices].to(self.block.device)

    def sample_output_errors(self, sample_indices: slice, generator: torch.Generator) -> Tensor:
        """Returns Gaussian noise in the outputs' shape, whose variance is each token's weight."""
        scales = self.get_token_scales(sample_indices)[..., None]
        noise = torch.zeros(*scales.shape[:2], self.inputs.shape[2])
        noise[..., self._channels].normal_(generator=generator)
        return noise.to(scales.device) * scales

    def compute_loss(self, parameters: Mapping[str, Tensor], sample_indices: Tensor) -> Tensor:
        """Returns the scalar loss on ``sample_indices``, differentiable in ``parameters``."""
        outputs = self.block(parameters, self.inputs[sample_indices])
        return self._reduce_errors(self._compute_token_errors(outputs, sample_indices))

    @torch.no_grad()
    def compute_validation_loss(self, parameters: Mapping[str, Tensor]) -> float:
        """Returns the loss of ``parameters`` on the validation samples, averaged over all ranks.

        The result is infinite if an activation would overflow the inference dtype.
        """
        indices = get_validation_indices(len(self.inputs))
        with self.block.observe_absmax() as get_absmax:
            batches = self.block.iter_outputs(parameters, self.inputs, indices)
            errors = torch.cat(
                [self._compute_token_errors(outputs, batch) for batch, outputs in batches], dim=1
            )
        is_in_range = get_absmax() <= self._max_activation
        loss = self._reduce_errors(errors).item() if is_in_range else math.inf
        return self.process_group.sum_across_ranks(loss) / self.process_group.world_size

    def _compute_token_errors(self, outputs: Tensor, sample_indices: Tensor | slice) -> Tensor:
        """Returns the weighted squared errors, [target_count, batch_size, seq_len]."""
        squared_errors = [
            (outputs - target[sample_indices].to(outputs.device))[..., self._channels]
            .square()
            .sum(-1)
            for target in self._targets
        ]
        return torch.stack(squared_errors) * self._token_weights[sample_indices].to(outputs.device)

    def _reduce_errors(self, errors: Tensor) -> Tensor:
        if not self._balance_tokens:
            return errors.mean()
        # Some tokens are at the threshold of a massive activation, and cross it in only one of the
        # two models. Without the logarithm, one of them dominates every gradient and comparison.
        threshold = _OUTLIER_ERROR_RATIO * errors.detach().median().clamp(min=1e-12)
        return threshold * (errors / threshold).log1p().mean()
