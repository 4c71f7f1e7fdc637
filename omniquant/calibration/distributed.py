"""Data parallelism under ``torchrun``: every rank holds a full block and a shard of the samples."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, distributed

from omniquant.utils.progress import console
from omniquant.utils.torchrun import get_rank_and_world_size

CPU = torch.device("cpu")
# Long, because the other ranks wait while rank 0 quantizes the embedding and the LM head.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank and device, and the collective operations over all ranks.

    Every rank must call the collectives in the same order. With one rank they do nothing.
    """

    device: torch.device = CPU
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    """The number of ranks on this node."""

    @property
    def is_main_process(self) -> bool:
        """True on rank 0, the only rank that writes files."""
        return self.rank == 0

    def get_local_shard(self, samples: Tensor) -> Tensor:
        """Returns this rank's rows of ``samples``.

        The shard is contiguous, not strided, because generated samples alternate between two kinds.
        """
        return samples.tensor_split(self.world_size)[self.rank]

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sums ``tensor`` over all ranks in place, and returns it."""
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def all_reduce_max(self, tensor: Tensor) -> Tensor:
        """Takes the elementwise maximum of ``tensor`` over all ranks in place, and returns it."""
        if self.world_size > 1:
            distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
        return tensor

    def sum_across_ranks(self, value: float) -> float:
        """Returns the sum of ``value`` over all ranks."""
        return self.all_reduce_sum(self._to_tensor(value)).item() if self.world_size > 1 else value

    def max_across_ranks(self, value: float) -> float:
        """Returns the maximum of ``value`` over all ranks, or infinity if any rank passes NaN."""
        value = math.inf if math.isnan(value) else value
        return self.all_reduce_max(self._to_tensor(value)).item() if self.world_size > 1 else value

    def barrier(self) -> None:
        """Blocks until every rank has called this method."""
        self.sum_across_ranks(0)

    def _to_tensor(self, value: float) -> Tensor:
        return torch.tensor(value, dtype=torch.float64, device=self.device)


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def join_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    """Yields the group that ``torchrun``'s environment variables describe, or a group of one.

    A CUDA ``device`` without an index becomes the GPU of the local rank. Only rank 0 logs.
    """
    rank, world_size = get_rank_and_world_size()
    if world_size == 1:
        yield ProcessGroup(device)
        return
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    was_initialized, was_quiet = distributed.is_initialized(), console.quiet
    if not was_initialized:
        distributed.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT
        )
    console.quiet = was_quiet or rank > 0
    try:
        yield ProcessGroup(device, rank, world_size, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    finally:
        console.quiet = was_quiet
        if not was_initialized:
            distributed.destroy_process_group()
