"""The training loop for one block or the whole model: Adam, with selection by validation loss."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from omniquant.calibration.distributed import ProcessGroup
from omniquant.calibration.execution.activation_cache import ActivationCache, get_index_device
from omniquant.calibration.recipes import Recipe
from omniquant.calibration.training.loss import get_train_indices
from omniquant.calibration.training.state import SnapshotStore, TrainingProgress
from omniquant.utils.progress import ProgressTimer, logger, track_progress

_MIN_VALIDATION_INTERVAL = 64
# The loss is relative and small, so Adam's default of 1e-8 would swamp one weight's gradient.
_ADAM_EPSILON = 1e-15

Parameters = TypeVar("Parameters")
_Parameters_co = TypeVar("_Parameters_co", covariant=True)
_Parameters_contra = TypeVar("_Parameters_contra", contravariant=True)


class ParamGroup(NamedTuple):
    """Tensors that training updates in place, and their initial learning rate."""

    tensors: list[Tensor]
    learning_rate: float


class TrainableQuantizer(Protocol[_Parameters_co]):
    """Trainable tensors, from which the parameters of a quantized block or model are computed."""

    def get_param_groups(self) -> list[ParamGroup]:
        """Returns the trainable tensors. A group may be empty."""

    def compute_parameters(self) -> _Parameters_co:
        """Returns the fake-quantized parameters, differentiable in the trainable tensors."""


class LossFunction(Protocol[_Parameters_contra]):
    """Evaluates the parameters of a ``TrainableQuantizer`` on this rank's ``inputs``."""

    inputs: ActivationCache
    process_group: ProcessGroup

    def compute_loss(self, parameters: _Parameters_contra, sample_indices: Tensor) -> Tensor:
        """Returns the scalar to minimize on the samples at ``sample_indices``."""

    def compute_validation_loss(self, parameters: _Parameters_contra) -> float:
        """Returns the loss on the validation samples, which is the same on all ranks."""


@dataclass(frozen=True)
class TrainingSchedule:
    """The length and the optimizer settings of one training run."""

    epochs: float
    step_tokens: int
    """The number of tokens per optimizer step, over all ranks."""
    decays_learning_rate: bool
    momentum: float
    """Adam's beta1."""

    @classmethod
    def from_recipe(cls, recipe: Recipe, epochs: float, momentum: float = 0.9) -> Self:
        """Returns a schedule of ``epochs``, with the batch size and the decay of ``recipe``."""
        return cls(epochs, recipe.step_tokens, recipe.decay_rates, momentum)


@torch.no_grad()
def train_quantizer(
    name: str,
    quantizer: TrainableQuantizer[Parameters],
    loss_function: LossFunction[Parameters],
    schedule: TrainingSchedule,
    generator: torch.Generator,
    snapshots: SnapshotStore | None = None,
) -> tuple[float, float]:
    """Trains ``quantizer`` in place, and leaves it in the state with the lowest validation loss.

    That can be the initial state. The host reads from the device only at a validation, so a GPU
    never waits for the next step. If a step's loss is not finite, training stops at the next
    validation, which is then skipped.

    Args:
        name: The label for log messages and the progress bar.
        quantizer: Holds the tensors to train.
        loss_function: Holds the samples, and computes the loss.
        schedule: The number of epochs, the batch size and the optimizer settings.
        generator: Shuffles the training samples.
        snapshots: Makes a long run resumable, and enables progress reports.

    Returns:
        The validation loss before and after training.
    """
    param_groups = [group for group in quantizer.get_param_groups() if group.tensors]
    tensors = [tensor for group in param_groups for tensor in group.tensors]
    optimizer = torch.optim.Adam(
        [{"params": group.tensors, "lr": group.learning_rate} for group in param_groups],
        betas=(schedule.momentum, 0.99),
        eps=_ADAM_EPSILON,
        fused=True,
    )
    process_group = loss_function.process_group
    num_samples, seq_len, _ = loss_function.inputs.shape
    train_indices = torch.arange(num_samples)[get_train_indices(num_samples)]
    batch_size = schedule.step_tokens // seq_len // process_group.world_size
    batch_size = min(len(train_indices), max(1, batch_size))
    global_samples = process_group.sum_across_ranks(len(train_indices))
    global_batch_size = process_group.sum_across_ranks(batch_size)
    total_steps = math.ceil(schedule.epochs * global_samples / global_batch_size)
    # The cost of one validation grows with the data, so validate at most twice per epoch.
    half_epoch_steps = math.ceil(global_samples / global_batch_size / 2)
    validation_interval = max(_MIN_VALIDATION_INTERVAL, half_epoch_steps)

    best_values = [tensor.clone() for tensor in tensors]
    progress = (
        snapshots.restore_snapshot(total_steps, optimizer, best_values) if snapshots else None
    )
    if progress is None:
        initial_loss = loss_function.compute_validation_loss(quantizer.compute_parameters())
        progress = TrainingProgress(0, initial_loss, initial_loss)
    first_step = progress.step
    # LinearLR updates the rate recursively, so a resumed run would round differently.
    scheduler = LambdaLR(
        optimizer,
        lambda step: 1 - (first_step + step) / total_steps if schedule.decays_learning_rate else 1,
    )
    index_device = get_index_device(loss_function.inputs)
    batches = _iter_shuffled_batches(train_indices, batch_size, generator, index_device)
    batches = islice(batches, first_step, total_steps)
    step_losses = torch.zeros(total_steps, device=tensors[0].device)
    for tensor in tensors:
        tensor.requires_grad_(True)
    timer = ProgressTimer(total_steps - first_step)
    for batch in track_progress(batches, name, timer.total) if snapshots else batches:
        with torch.enable_grad():
            loss = loss_function.compute_loss(quantizer.compute_parameters(), batch)
            loss.backward()
        step_losses[progress.step] = loss
        for tensor in tensors:
            if tensor.grad is not None:
                # No division by the world size, because Adam is invariant to the gradient's scale.
                process_group.all_reduce_sum(tensor.grad)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        progress.step += 1
        timer.advance()
        if progress.step == total_steps or progress.step % validation_interval == 0:
            # On a copy, so that the next validation does not sum these losses again.
            is_finite = process_group.all_reduce_sum(step_losses.clone()).isfinite().tolist()
            if not all(is_finite):
                logger.warning(
                    f"{name}: the loss of training step {is_finite.index(False) + 1} is not "
                    "finite; restored the best earlier state."
                )
                break
            validation_loss = loss_function.compute_validation_loss(quantizer.compute_parameters())
            if validation_loss < progress.best_loss:
                progress.best_loss = validation_loss
                for best_value, tensor in zip(best_values, tensors, strict=True):
                    best_value.copy_(tensor)
            if snapshots and process_group.is_main_process:
                snapshots.save_snapshot(total_steps, progress, optimizer, best_values)
                logger.info(
                    f"{name}: step {progress.step}/{total_steps}, validation loss "
                    f"{validation_loss:.3g} (initially {progress.initial_loss:.3g}), "
                    f"{timer.format_times()}"
                )

    for tensor, best_value in zip(tensors, best_values, strict=True):
        tensor.requires_grad_(False).copy_(best_value)
    return progress.initial_loss, progress.best_loss


def _iter_shuffled_batches(
    indices: Tensor, batch_size: int, generator: torch.Generator, device: torch.device
) -> Iterator[Tensor]:
    """Yields batches of ``indices`` on ``device`` without end, reshuffled in every epoch."""
    while True:
        shuffled = indices[torch.randperm(len(indices), generator=generator)]
        yield from shuffled.to(device).split(batch_size)
