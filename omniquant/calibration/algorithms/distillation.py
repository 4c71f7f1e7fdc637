"""Knowledge distillation: trains the scales and the unquantized parameters of all blocks at once.

The teacher is the full-precision model. The student's integer weights are frozen.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from omniquant.calibration.algorithms.weight_tuning import ScaleMultipliers
from omniquant.calibration.config import CalibrationConfig
from omniquant.calibration.distributed import ProcessGroup
from omniquant.calibration.execution.activation_cache import (
    ActivationCache,
    allocate_activation_cache,
    iter_batches,
)
from omniquant.calibration.execution.block_runner import BlockRunner
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.calibration.execution.overflow import get_max_activation
from omniquant.calibration.precision import get_compute_dtype
from omniquant.calibration.quantizer.qparams import QuantizedBlock, get_inference_dtype
from omniquant.calibration.training.loss import get_validation_indices
from omniquant.calibration.training.trainer import ParamGroup
from omniquant.scheme import Scheme

BlockParameterFactory = Callable[[int], dict[str, Tensor]]
"""Computes the parameters of the block at an index, so that one block's are in memory at a time."""


def get_qweights_per_byte(scheme: Scheme) -> int:
    """Returns how many frozen integer weights of ``scheme`` the student packs into one byte.

    Tighter packing would be slower to unpack, which every training step does.
    """
    return 2 if scheme.bits <= 4 else 1


class StudentModel:
    """The quantized blocks, with frozen integer weights and trainable ``ScaleMultipliers``.

    Args:
        blocks: All blocks in order. They are consumed one at a time.
        config: Supplies the scheme and the learning rate.
        qweight_location: The device or the directory that stores the packed integer weights.
    """

    def __init__(
        self,
        blocks: Iterable[QuantizedBlock],
        config: CalibrationConfig,
        qweight_location: torch.device | Path,
    ) -> None:
        self._learning_rate = config.recipe.distillation_rate
        self._packs_nibbles = get_qweights_per_byte(config.scheme) == 2
        self._shapes: list[dict[str, torch.Size]] = []
        self._packed_qweights: list[ActivationCache] = []
        self._multipliers = []
        for block in blocks:
            self._shapes.append({name: item.qweight.shape for name, item in block.weights.items()})
            packed = torch.cat([weight.qweight.flatten() for weight in block.weights.values()])
            if self._packs_nibbles:
                low, high = packed.chunk(2)
                packed = low | high << 4
            cache = allocate_activation_cache((1, 1, len(packed)), qweight_location, torch.uint8)
            cache[:] = packed.view(1, 1, -1)
            self._packed_qweights.append(cache)
            self._multipliers.append(ScaleMultipliers(block, get_inference_dtype(config.scheme)))
        self._device = packed.device

    def get_param_groups(self) -> list[ParamGroup]:
        """Returns the log multipliers of all blocks, as one group."""
        tensors = [tensor for block in self._multipliers for tensor in block.get_log_multipliers()]
        return [ParamGroup(tensors, self._learning_rate)]

    def compute_parameters(self) -> BlockParameterFactory:
        """Returns a function that computes one block's differentiable parameters."""
        return lambda index: self._multipliers[index].compute_parameters(self._load_qweights(index))

    def export_block(self, index: int) -> QuantizedBlock:
        """Returns block ``index`` with its current multipliers applied."""
        return self._multipliers[index].export_block(self._load_qweights(index))

    def _load_qweights(self, index: int) -> dict[str, Tensor]:
        values = self._packed_qweights[index][:].flatten().to(self._device)
        if self._packs_nibbles:
            values = torch.cat([values & 15, values >> 4])
        segments = values.split([shape.numel() for shape in self._shapes[index].values()])
        pairs = zip(self._shapes[index].items(), segments, strict=True)
        return {name: segment.view(shape) for (name, shape), segment in pairs}


class DistillationLoss:
    """The mean KL divergence per token of the student's predictions from the teacher's.

    Args:
        fp_model: The teacher.
        blocks: The runners of all blocks.
        student_head: The dequantized LM head, [vocab_size, embedding_dim].
        inputs: The student's inputs to the first block, [num_samples, seq_len, state_size].
        teacher_outputs: The outputs of the teacher's last block, in the same shape.
        scheme: Its dtype bounds the activations.
        process_group: The ranks over which the validation loss is averaged.
        gradient_checkpointing: Whether to recompute each block in the backward pass.
    """

    def __init__(
        self,
        fp_model: FullPrecisionModel,
        blocks: Sequence[BlockRunner],
        student_head: Tensor,
        inputs: ActivationCache,
        teacher_outputs: ActivationCache,
        scheme: Scheme,
        process_group: ProcessGroup,
        gradient_checkpointing: bool,
    ) -> None:
        self.inputs = inputs
        self.process_group = process_group
        self._fp_model = fp_model
        self._blocks = blocks
        self._teacher_outputs = teacher_outputs
        self._max_activation = get_max_activation(scheme)
        self._gradient_checkpointing = gradient_checkpointing
        device, dtype = process_group.device, get_compute_dtype(process_group.device)
        self._student_head = student_head.to(device, dtype)
        self._teacher_head = fp_model.read_weight(fp_model.head_name).to(device, dtype)

    def compute_loss(self, parameters: BlockParameterFactory, sample_indices: Tensor) -> Tensor:
        """Returns a scalar with the gradient of the KL divergence on ``sample_indices``.

        Its value is not the divergence, which would take longer to compute.
        """
        terms, architecture = [], self._fp_model.architecture
        for student_hidden, teacher_hidden in self._compute_head_inputs(parameters, sample_indices):
            # Backpropagate through the head now, so that no logits are saved for the backward pass.
            with torch.no_grad():
                logits, teacher_logits = self._compute_logits(student_hidden, teacher_hidden)
                grad_logits = logits.softmax(-1).sub_(teacher_logits.softmax(-1))
                if softcap := architecture.logit_limit:
                    grad_logits *= 1 - (logits / softcap).square()
                grad_hidden = (grad_logits @ self._student_head) * architecture.logit_scale
            terms.append((student_hidden * grad_hidden).sum())
        return torch.stack(terms).sum() / (len(sample_indices) * self.inputs.shape[1])

    @torch.no_grad()
    def compute_validation_loss(self, parameters: BlockParameterFactory) -> float:
        """Returns the KL divergence on the validation samples, averaged over all ranks.

        The result is infinite if an activation would overflow the inference dtype.
        """
        indices = get_validation_indices(len(self.inputs))
        with ExitStack() as stack:
            absmax_getters = [stack.enter_context(block.observe_absmax()) for block in self._blocks]
            chunk_sums = []
            for batch in iter_batches(self.inputs, indices):
                for hidden_states in self._compute_head_inputs(parameters, batch):
                    log_q, log_p = (
                        logits.float().log_softmax(-1)
                        for logits in self._compute_logits(*hidden_states)
                    )
                    chunk_sums.append(log_q.sub_(log_p).mul_(log_p.exp_()).sum())
        mean = -sum(torch.stack(chunk_sums).tolist()) / (indices.stop * self.inputs.shape[1])
        is_in_range = all(get_absmax() <= self._max_activation for get_absmax in absmax_getters)
        loss = mean if is_in_range else math.inf
        return self.process_group.sum_across_ranks(loss) / self.process_group.world_size

    def _compute_head_inputs(
        self, parameters: BlockParameterFactory, sample_indices: Tensor | slice
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Returns chunks of the student's and the teacher's inputs to the LM head, in pairs."""

        def forward_block(index: int, hidden_states: Tensor) -> Tensor:
            return self._blocks[index](parameters(index), hidden_states)

        hidden_states, device = self.inputs[sample_indices], self.process_group.device
        for index in range(len(self._blocks)):
            if self._gradient_checkpointing and torch.is_grad_enabled():
                hidden_states = checkpoint(forward_block, index, hidden_states, use_reentrant=False)
            else:
                hidden_states = forward_block(index, hidden_states)
        teacher_chunks = self._fp_model.iter_head_inputs(
            self._teacher_outputs[sample_indices], device
        )
        return zip(
            self._fp_model.iter_head_inputs(hidden_states, device), teacher_chunks, strict=True
        )

    def _compute_logits(
        self, student_hidden: Tensor, teacher_hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        return (
            self._fp_model.compute_logits(student_hidden, self._student_head),
            self._fp_model.compute_logits(teacher_hidden, self._teacher_head),
        )
