"""Finds the experts of a mixture-of-experts block to which no training token is routed."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from omniquant.calibration.config import CalibrationConfig
from omniquant.calibration.distributed import ProcessGroup
from omniquant.calibration.execution.block_runner import BlockRunner
from omniquant.utils.progress import logger


class ExpertCounter:
    """Counts the calls of each expert of ``block``, whose index is ``block_index``."""

    def __init__(
        self,
        block_index: int,
        block: BlockRunner,
        config: CalibrationConfig,
        process_group: ProcessGroup,
    ) -> None:
        self._block_name = config.architecture.get_block_name(block_index)
        self._block = block
        self._process_group = process_group
        # A recipe without calibration data treats all experts alike, so there is nothing to report.
        sites = config.architecture.get_sites(block_index) if config.recipe.samples else ()
        self._expert_by_layer = {
            site.balance_layers[0]: site.expert_index
            for site in sites
            if site.expert_index is not None
        }
        self._call_counts = torch.zeros(len(self._expert_by_layer))

    def count_calls(self) -> AbstractContextManager[None]:
        """Returns a context manager, inside which the calls are counted."""

        def count_call(layer: str, inputs: Tensor, outputs: Tensor) -> None:
            if layer in self._expert_by_layer:
                self._call_counts[self._expert_by_layer[layer]] += 1

        return self._block.observe_modules(count_call) if self._expert_by_layer else nullcontext()

    def report_unrouted_experts(self) -> list[int]:
        """Returns the experts that received no token on any rank, and logs a warning about them.

        Every rank must call it.
        """
        if not self._expert_by_layer:
            return []
        process_group = self._process_group
        total_counts = process_group.all_reduce_sum(self._call_counts.to(process_group.device))
        unrouted_experts = (total_counts == 0).nonzero().flatten().tolist()
        if unrouted_experts:
            logger.warning(
                f"{self._block_name}: no token was routed to experts {unrouted_experts}, so they "
                "are quantized without calibration; use more varied --data."
            )
        return unrouted_experts
