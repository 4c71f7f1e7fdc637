"""The calibration loop.

``CalibrationLoop.run`` quantizes a model in three steps:

1. Quantize the embedding and the LM head (``algorithms/embedding.py``).
2. For each transformer block, minimize the difference between the outputs of the quantized block
   and of the full-precision block. ``stages.py`` applies the algorithms that the recipe enables,
   and the result with the lowest validation loss is written to disk.
3. Tune the scales of all blocks end to end (``algorithms/distillation.py``).
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from omniquant.calibration.algorithms.distillation import DistillationLoss, StudentModel
from omniquant.calibration.algorithms.embedding import compute_head_hessian, quantize_vocab_shard
from omniquant.calibration.distributed import CPU, ProcessGroup
from omniquant.calibration.execution.activation_cache import (
    ActivationCache,
    allocate_activation_cache,
    iter_batches,
)
from omniquant.calibration.execution.block_runner import BlockRunner
from omniquant.calibration.execution.expert_coverage import ExpertCounter
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.calibration.execution.overflow import (
    check_absmax,
    compute_head_absmax,
    get_max_activation,
    requires_overflow_recheck,
    warn_if_near_overflow,
)
from omniquant.calibration.planning.placement import PlacementPlan
from omniquant.calibration.planning.time_estimate import estimate_distillation_seconds
from omniquant.calibration.quantizer.qparams import (
    QuantizedBlock,
)
from omniquant.calibration.resume.block_store import BlockStore, read_vocab_matrix
from omniquant.calibration.resume.journal import Journal
from omniquant.calibration.stages import run_stages, select_best_stage
from omniquant.calibration.training.loss import (
    ReconstructionLoss,
    get_train_indices,
    get_validation_indices,
)
from omniquant.calibration.training.state import SnapshotStore
from omniquant.calibration.training.trainer import TrainingSchedule, train_quantizer
from omniquant.checkpoint.layout import VOCAB_SHARD
from omniquant.checkpoint.manifest import BlockRecord, DistillationRecord, FileRecord
from omniquant.checkpoint.staging import StagingArea
from omniquant.checkpoint.writer import CheckpointWriter
from omniquant.families import BLOCK_OUTPUT
from omniquant.utils.progress import (
    ProgressTimer,
    format_duration,
    logger,
    show_activity,
    track_progress,
)


@dataclass(frozen=True)
class CalibrationResult:
    """What the manifest needs from the loop, besides the block records in the journal."""

    files: dict[str, FileRecord]
    activation_absmax: float
    """The largest magnitude of any activation or logit of the quantized model."""
    distillation: DistillationRecord | None = None


class CalibrationLoop:
    """Quantizes a model block by block, and writes the weight files into ``staging``.

    The loop advances two sets of hidden states, [num_samples, seq_len, hidden_size] each: the
    full-precision model's and the quantized model's. The latter pass through the weights as read
    back from disk, so they are identical in a resumed run, and every rank uses the weights that
    rank 0 wrote.

    Args:
        fp_model: The model to quantize.
        placement: The calibration config, and the devices for the large tensors.
        input_ids: This rank's samples, [num_samples, seq_len].
        process_group: The ranks that calibrate together.
        staging: The temporary directory of the output.
        journal: The record of finished work, which the loop skips and extends.
    """

    def __init__(
        self,
        fp_model: FullPrecisionModel,
        placement: PlacementPlan,
        input_ids: Tensor,
        process_group: ProcessGroup,
        staging: StagingArea,
        journal: Journal,
    ) -> None:
        self._fp_model = fp_model
        self._placement = placement
        self._config = placement.config
        self._input_ids = input_ids
        self._process_group = process_group
        self._staging = staging
        self._journal = journal
        self._block_store = BlockStore(journal.block_directory, placement.config)

    @torch.no_grad()
    def run(self) -> CalibrationResult:
        """Runs the steps that the journal does not record as finished."""
        fp_model, journal = self._fp_model, self._journal
        finished_block_count = len(journal.blocks)

        # 1. The embedding and the LM head.
        if not journal.has_vocab_shard:
            self._quantize_vocab_matrices()
        self._fp_hidden_states = self._allocate_cache()
        self._quantized_hidden_states = self._allocate_cache()
        self._embed_samples(fp_model.read_weight(fp_model.embedding_name), self._fp_hidden_states)
        self._embed_samples(
            self._read_matrix(fp_model.embedding_name), self._quantized_hidden_states
        )

        # 2. The transformer blocks. Either call advances both sets of hidden states by one block.
        blocks = fp_model.create_runners(self._input_ids.shape[1], self._process_group.device)
        block_absmaxes = []
        if finished_block_count:
            for index in track_progress(range(finished_block_count), "Running finished blocks"):
                block_absmaxes.append(self._forward_finished_block(index, blocks[index]))
        if indices := range(finished_block_count, len(blocks)):
            timer = ProgressTimer(len(indices))
            for index in track_progress(indices, "Calibrating blocks"):
                record = self._calibrate_block(index, blocks[index])
                block_absmaxes.append(record.peak_activation)
                timer.advance()
                self._log_block(index, record, timer)
        result = CalibrationResult(journal.files, max(self._check_head_overflow(), *block_absmaxes))

        # 3. End-to-end distillation.
        if self._config.recipe.distillation_epochs:
            result = self._distill_model(blocks, result)
            if requires_overflow_recheck(result.activation_absmax, self._config.scheme):
                result = replace(result, activation_absmax=self._check_distilled_model(blocks))
        warn_if_near_overflow(result.activation_absmax, self._config.scheme)
        return result

    def _quantize_vocab_matrices(self) -> None:
        config, process_group = self._config, self._process_group
        device = self._placement.hidden_state_device or CPU
        head_hessian = compute_head_hessian(
            self._fp_model, config, self._input_ids, process_group, device
        )
        if process_group.is_main_process:
            with show_activity("Quantizing the embedding and the LM head"):
                tensors = quantize_vocab_shard(self._fp_model, config, head_hessian)
            writer = CheckpointWriter(
                self._staging.result_directory, config.model_config, config.scheme
            )
            self._journal.add_shard(writer.write_shard(VOCAB_SHARD, *tensors), None)
        process_group.barrier()

    def _calibrate_block(self, index: int, block: BlockRunner) -> BlockRecord:
        """Quantizes, writes and journals a block, and returns its record."""
        config, process_group = self._config, self._process_group
        selected_stage, quantized_block, stage_losses = self._quantize_block(index, block)
        is_main_process = process_group.is_main_process
        files = self._block_store.write_block(index, quantized_block) if is_main_process else {}
        summary = quantized_block.summary
        del quantized_block
        process_group.barrier()
        expert_counter = ExpertCounter(index, block, config, process_group)
        absmax = self._forward_quantized_block(index, block, expert_counter.count_calls)
        record = BlockRecord(
            errors=stage_losses,
            kept=selected_stage,
            peak_activation=absmax,
            idle_experts=expert_counter.report_unrouted_experts(),
            summary=summary,
        )
        if is_main_process:
            self._journal.add_shard(files, record)
        return record

    def _log_block(self, index: int, record: BlockRecord, timer: ProgressTimer) -> None:
        """Logs the validation error of block ``index``, and the time that the rest will take."""
        architecture, recipe = self._config.architecture, self._config.recipe
        message = f"Block {index + 1}/{architecture.num_layers}: "
        message += f"error {record.errors.get(record.kept, math.inf):.3g}"
        if record.kept != "rounding":
            message += f" (RTN {record.errors.get('rounding', math.inf):.3g})"
        message += f", {timer.format_times()}"
        if recipe.distillation_epochs:
            seconds = estimate_distillation_seconds(
                architecture, recipe, len(self._input_ids), timer.seconds_per_step
            )
            message += f", then about {format_duration(seconds)} of distillation"
        logger.info(message)

    def _quantize_block(
        self, index: int, block: BlockRunner
    ) -> tuple[str, QuantizedBlock, dict[str, float]]:
        """Runs the stages on a block, and returns what ``select_best_stage`` selects."""
        config, architecture = self._config, self._config.architecture
        parameters = self._fp_model.read_block_parameters(index, block.device)
        loss_function = self._create_block_loss(index, block, parameters)
        # One seed per block, so that a block's result depends only on its inputs.
        generator = torch.Generator().manual_seed(config.seed * architecture.num_layers + index)
        stages = run_stages(
            index, parameters, loss_function, architecture, config.scheme, config.recipe, generator
        )
        return select_best_stage(stages, loss_function)

    def _create_block_loss(
        self, index: int, block: BlockRunner, fp_parameters: dict[str, Tensor]
    ) -> ReconstructionLoss:
        """Advances the full-precision hidden states, which become the target of the loss."""
        scheme, recipe = self._config.scheme, self._config.recipe
        fp_hidden_states, inputs = self._fp_hidden_states, self._quantized_hidden_states
        residual_targets = {
            module: fp_hidden_states if module == BLOCK_OUTPUT else self._allocate_cache()
            for module in recipe.get_residual_modules(self._config.architecture.get_sites(index))
        }
        caches = {**residual_targets, BLOCK_OUTPUT: fp_hidden_states}
        for batch, captured in block.capture_inputs(caches, fp_parameters, fp_hidden_states):
            for module, cache in caches.items():
                cache[batch] = captured[module].view(-1, *cache.shape[1:])
        targets = [fp_hidden_states]
        if recipe.second_target:
            targets.append(self._allocate_cache())
            block.forward_all(fp_parameters, inputs, outputs=targets[-1])
        return ReconstructionLoss(
            block.with_activation_format(scheme.activations),
            inputs,
            targets,
            recipe.balance_tokens,
            get_max_activation(scheme),
            self._process_group,
            residual_targets,
            self._config.architecture.hidden_size,
        )

    def _forward_finished_block(self, index: int, block: BlockRunner) -> float:
        """Advances both sets of hidden states through a block that an earlier run wrote."""
        cache = self._fp_hidden_states
        block.forward_all(
            self._fp_model.read_block_parameters(index, block.device), cache, outputs=cache
        )
        return self._forward_quantized_block(index, block)

    def _forward_quantized_block(
        self,
        index: int,
        block: BlockRunner,
        observe_train_samples: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> float:
        """Advances the quantized hidden states. Returns the absmax of the block's activations."""
        scheme, cache = self._config.scheme, self._quantized_hidden_states
        parameters = self._block_store.read_block(index, block.device).dequantize()
        block = block.with_activation_format(scheme.activations)
        with block.observe_absmax() as get_local_absmax:
            train_indices = get_train_indices(len(cache))
            block.forward_all(parameters, cache, cache, slice(train_indices.start))
            with observe_train_samples():
                block.forward_all(parameters, cache, cache, train_indices)
        absmax = self._process_group.max_across_ranks(get_local_absmax())
        check_absmax(self._config.architecture.get_block_name(index), absmax, scheme)
        return absmax

    def _check_head_overflow(self) -> float:
        """Checks and returns the absmax of the LM head's inputs and logits on validation data."""
        cache, process_group = self._quantized_hidden_states, self._process_group
        head_inputs = (
            chunk
            for batch in iter_batches(cache, get_validation_indices(len(cache)))
            for chunk in self._fp_model.iter_head_inputs(cache[batch], process_group.device)
        )
        local_absmax = compute_head_absmax(self._read_matrix(self._fp_model.head_name), head_inputs)
        absmax = process_group.max_across_ranks(local_absmax)
        check_absmax(self._config.architecture.family.lm_head, absmax, self._config.scheme)
        return absmax

    def _distill_model(
        self, blocks: Sequence[BlockRunner], result: CalibrationResult
    ) -> CalibrationResult:
        """Trains the scales of all blocks, rewrites the blocks, and returns the new ``result``."""
        config, process_group = self._config, self._process_group
        inputs = self._quantized_hidden_states
        indices = range(len(blocks))
        student = StudentModel(
            (self._block_store.read_block(index, process_group.device) for index in indices),
            config,
            self._placement.qweight_device or self._staging.result_directory,
        )
        self._embed_samples(self._read_matrix(self._fp_model.embedding_name), inputs)
        loss_function = DistillationLoss(
            self._fp_model,
            [block.with_activation_format(config.scheme.activations) for block in blocks],
            self._read_matrix(self._fp_model.head_name),
            inputs,
            self._fp_hidden_states,
            config.scheme,
            process_group,
            self._placement.uses_gradient_checkpointing,
        )
        # Reread the journal, because only rank 0 has added to its copy.
        process_group.barrier()
        journal_checksum = Journal(self._staging, has_distillation=True).checksum
        initial_loss, final_loss = train_quantizer(
            "Distilling",
            student,
            loss_function,
            TrainingSchedule.from_recipe(config.recipe, config.recipe.distillation_epochs),
            torch.Generator().manual_seed(config.seed),
            # Another number of ranks has other validation samples, whose losses are not comparable.
            SnapshotStore(self._staging, f"{journal_checksum}/{process_group.world_size}"),
        )
        files, output_store = dict(result.files), BlockStore(self._staging.result_directory, config)
        if process_group.is_main_process:
            for index in track_progress(indices, "Writing distilled blocks"):
                files |= output_store.write_block(index, student.export_block(index))
        record = DistillationRecord(before=initial_loss, after=final_loss)
        return replace(result, files=files, distillation=record)

    def _check_distilled_model(self, blocks: Sequence[BlockRunner]) -> float:
        """Runs all samples through the stored model, and checks and returns its absmax."""
        self._process_group.barrier()  # Rank 0 has written the blocks.
        self._block_store = BlockStore(self._staging.result_directory, self._config)
        # Distillation has left the embedded samples in the quantized hidden states.
        block_absmaxes = [
            self._forward_quantized_block(index, block)
            for index, block in enumerate(track_progress(blocks, "Checking for overflow"))
        ]
        return max(self._check_head_overflow(), *block_absmaxes)

    def _embed_samples(self, embedding: Tensor, outputs: ActivationCache) -> None:
        for batch in iter_batches(outputs):
            outputs[batch] = self._fp_model.embed_input_ids(self._input_ids[batch], embedding)

    def _allocate_cache(self) -> ActivationCache:
        num_samples, seq_len = self._input_ids.shape
        shape = (num_samples, seq_len, self._config.architecture.state_size)
        location = self._placement.hidden_state_device or self._staging.result_directory
        return allocate_activation_cache(shape, location)

    def _read_matrix(self, module: str) -> Tensor:
        return read_vocab_matrix(self._staging.result_directory, self._config, module)
