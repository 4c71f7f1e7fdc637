"""Assigns the large tensors of a run to the device, RAM or disk, and rejects a run too large."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch

from omniquant.calibration.config import CalibrationConfig
from omniquant.calibration.distributed import CPU, ProcessGroup
from omniquant.calibration.planning.memory_estimate import MemoryEstimate
from omniquant.calibration.planning.time_estimate import estimate_calibration_duration
from omniquant.calibration.recipes import RECIPES, Recipe
from omniquant.errors import OmniQuantError
from omniquant.utils.progress import logger
from omniquant.utils.resources import get_free_bytes, get_resident_bytes

_GIB = 2**30
# The limits of what is suggested for a run that does not fit.
_FALLBACK_RECIPES = ("fast", "rtn")
_MIN_SUGGESTED_SAMPLES, _MIN_SUGGESTED_SEQ_LEN = 16, 256


@dataclass(frozen=True)
class AvailableMemory:
    """The free memory and disk space of one rank."""

    device_bytes: int
    host_bytes: int
    disk_bytes: int

    @classmethod
    def measure(
        cls, process_group: ProcessGroup, output_directory: Path, max_memory: float | None
    ) -> Self:
        """Queries the system. ``max_memory`` is a RAM budget in GiB, or None for the free RAM.

        The files that an interrupted run has written to ``output_directory`` count as free space.
        """
        if max_memory is None:
            host_bytes = get_free_bytes(CPU) // process_group.local_world_size
        else:
            host_bytes = int(max_memory * _GIB) - get_resident_bytes()
        written_bytes = sum(file.stat().st_size for file in output_directory.iterdir())
        device = process_group.device
        device_bytes = host_bytes if device == CPU else get_free_bytes(device)
        disk_bytes = shutil.disk_usage(output_directory).free + written_bytes
        return cls(device_bytes, host_bytes, disk_bytes)


@dataclass(frozen=True)
class PlacementPlan:
    """The placement decisions for a run of ``config`` within ``available`` memory."""

    config: CalibrationConfig
    data_is_self: bool
    """Whether the model generates all samples."""
    device: torch.device
    world_size: int
    available: AvailableMemory

    @cached_property
    def estimate(self) -> MemoryEstimate:
        """The requirements of one rank."""
        return MemoryEstimate.from_config(
            self.config, self.data_is_self, self.device, self.world_size
        )

    @property
    def hidden_state_device(self) -> torch.device | None:
        """The device of the activation caches, or None for the disk."""
        return self._select_offload_device(self.estimate.hidden_state_bytes)

    @property
    def qweight_device(self) -> torch.device | None:
        """The device of distillation's integer weights, or None. Hidden states have priority."""
        estimate = self.estimate
        return self._select_offload_device(estimate.hidden_state_bytes + estimate.qweight_bytes)

    @property
    def uses_gradient_checkpointing(self) -> bool:
        """Whether distillation recomputes each block in the backward pass, to save memory."""
        estimate = self.estimate
        size_bytes = estimate.hidden_state_bytes + estimate.qweight_bytes
        size_bytes += estimate.saved_activation_bytes
        return self._select_offload_device(size_bytes) != self.device

    @property
    def resident_block_count(self) -> int:
        """The number of blocks that stay on the device while the model generates samples."""
        estimate = self.estimate
        if not estimate.generation_bytes:
            return 0
        # On a GPU, the KV cache takes half of the memory that the resident blocks leave.
        budget_bytes = (self.available.device_bytes - estimate.generation_bytes) // 2
        block_count = budget_bytes // estimate.resident_block_bytes
        return min(self.config.architecture.num_layers, block_count)

    def check_capacity(self) -> None:
        """Raises OmniQuantError if the run does not fit, and suggests flags with which it does."""
        if (shortfall := self._describe_shortfall()) is None:
            return
        fitting_flags = (
            flags for flags, plan in self._iter_alternatives() if plan._describe_shortfall() is None
        )
        flags = next(fitting_flags, None)
        hint = f"{flags} fits" if flags else "no setting fits, so free more of it"
        raise OmniQuantError(f"This run needs about {shortfall}; {hint}.")

    def log_estimates(self) -> None:
        """Logs the expected memory, disk space and duration, and any offloading to disk."""
        estimate, architecture = self.estimate, self.config.architecture
        resident_weight_bytes = self.resident_block_count * estimate.resident_block_bytes
        device_bytes = max(
            estimate.device_bytes + self._sum_offloadable_bytes(self.device),
            estimate.generation_bytes + resident_weight_bytes,
        )
        if self.device == CPU:
            host_bytes, requirements = device_bytes, []
        else:
            host_bytes = estimate.host_bytes + self._sum_offloadable_bytes(CPU)
            requirements = [f"{_format_size(device_bytes)} on {self.device}"]
        requirements.append(f"{_format_size(host_bytes + get_resident_bytes())} of RAM")
        requirements.append(f"{_format_size(self._sum_disk_bytes())} of disk")
        offloaded_block_count = (
            architecture.num_layers - self.resident_block_count if estimate.generation_bytes else 0
        )
        duration = estimate_calibration_duration(
            architecture,
            self.config.recipe,
            self.data_is_self,
            self.device,
            self.world_size,
            offloaded_block_count * estimate.resident_block_bytes,
            selects_formats=self.config.search_space is not None,
        )
        logger.info(f"Expecting about {', '.join(requirements)}, and roughly {duration}.")
        if self.hidden_state_device is None:
            logger.info("The hidden states do not fit in memory, and are offloaded to disk.")
        if offloaded_block_count:
            logger.warning(
                f"Sampling reads {offloaded_block_count} of {architecture.num_layers} blocks from "
                "disk for every token; to avoid that, pass other --data and --set self_share=0."
            )

    def _select_offload_device(self, size_bytes: int) -> torch.device | None:
        """Returns the fastest device with ``2 * size_bytes`` free, or None to offload to disk.

        The factor 2 is a safety margin for errors in ``self.estimate``.
        """
        available, estimate = self.available, self.estimate
        if size_bytes <= (available.device_bytes - estimate.device_bytes) // 2:
            return self.device
        return CPU if size_bytes <= (available.host_bytes - estimate.host_bytes) // 2 else None

    def _sum_offloadable_bytes(self, device: torch.device | None) -> int:
        """Returns the size of the offloadable tensors that are on ``device``; None is the disk."""
        estimate = self.estimate
        saves_activations = self.device == device and not self.uses_gradient_checkpointing
        return (
            estimate.hidden_state_bytes * (self.hidden_state_device == device)
            + estimate.qweight_bytes * (self.qweight_device == device)
            + estimate.saved_activation_bytes * saves_activations
        )

    def _sum_disk_bytes(self) -> int:
        estimate = self.estimate
        offloaded_bytes = self.world_size * self._sum_offloadable_bytes(None)
        return max(
            estimate.checkpoint_bytes + estimate.scratch_disk_bytes + offloaded_bytes,
            self.world_size * estimate.sensitivity_disk_bytes,
        )

    def _describe_shortfall(self) -> str | None:
        """Describes the first resource that is insufficient, or returns None if the run fits."""
        estimate, available, process_bytes = self.estimate, self.available, get_resident_bytes()
        for resource, required_bytes, available_bytes in (
            ("RAM", estimate.host_bytes + process_bytes, available.host_bytes + process_bytes),
            (f"memory on {self.device}", estimate.device_bytes, available.device_bytes),
            ("disk", self._sum_disk_bytes(), available.disk_bytes),
        ):
            if required_bytes > available_bytes:
                return (
                    f"{_format_size(required_bytes)} of {resource} and has "
                    f"{_format_size(available_bytes)}"
                )
        return None

    def _iter_alternatives(self) -> Iterator[tuple[str, "PlacementPlan"]]:
        """Yields cheaper plans and their flags, starting with those that lose the least quality."""
        recipe = requested = self.config.recipe
        yield from self._iter_without_generation()
        while recipe.seq_len > _MIN_SUGGESTED_SEQ_LEN or recipe.samples > _MIN_SUGGESTED_SAMPLES:
            if recipe.seq_len > _MIN_SUGGESTED_SEQ_LEN:
                recipe = replace(recipe, seq_len=max(_MIN_SUGGESTED_SEQ_LEN, recipe.seq_len // 2))
            else:
                recipe = replace(recipe, samples=max(_MIN_SUGGESTED_SAMPLES, recipe.samples // 2))
            flags = f"--samples {recipe.samples} --seq-len {recipe.seq_len}"
            yield flags, self._with_recipe(recipe)
        for name in _FALLBACK_RECIPES:
            recipe, flags = RECIPES[name], f"--recipe {name}"
            if self.config.search_space and not recipe.samples:
                continue
            if recipe.samples:
                recipe = replace(recipe, samples=requested.samples, seq_len=requested.seq_len)
                flags += f" --samples {requested.samples} --seq-len {requested.seq_len}"
            yield flags, (plan := self._with_recipe(recipe))
            for extra_flags, cheaper_plan in plan._iter_without_generation():
                yield f"{flags} {extra_flags}", cheaper_plan
        if self.device != CPU:
            available = replace(self.available, device_bytes=self.available.host_bytes)
            yield "--device cpu", replace(self, device=CPU, available=available)

    def _iter_without_generation(self) -> Iterator[tuple[str, "PlacementPlan"]]:
        """Yields this plan without generated samples, unless it has none already."""
        if self.config.recipe.count_generated_samples(self.data_is_self):
            plan = self._with_recipe(replace(self.config.recipe, self_share=0))
            flags = "--data wikitext2 " * self.data_is_self + "--set self_share=0"
            yield flags, replace(plan, data_is_self=False)

    def _with_recipe(self, recipe: Recipe) -> Self:
        return replace(self, config=replace(self.config, recipe=recipe))


def _format_size(size_bytes: int) -> str:
    if size_bytes >= _GIB:
        return f"{size_bytes / _GIB:,.1f} GiB"
    return f"{max(1, size_bytes >> 20)} MiB"
