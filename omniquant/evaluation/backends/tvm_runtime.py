"""The ``tvm`` backend: the compiled kernels of the built-in runtime."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from omniquant.evaluation.backends import CHUNK_TOKENS
from omniquant.runtime.loading import Model


class TvmBackend:
    """Runs the model in ``model_directory`` with a KV cache of ``max_seq_len`` tokens."""

    def __init__(self, model_directory: Path, device: str, max_seq_len: int) -> None:
        self._engine = Model.open(model_directory).load_engine(device, max_seq_len)

    def iter_logits(self, sequences: Sequence[Tensor]) -> Iterator[Tensor]:
        """See ``Backend.iter_logits``."""
        for input_ids in sequences:
            self.reset()
            for chunk in input_ids.split(CHUNK_TOKENS):
                yield torch.from_numpy(self._engine.compute_logits(chunk.tolist()))

    def reset(self) -> None:
        """See ``Backend.reset``."""
        self._engine.reset()

    def step(self, token_ids: Sequence[int]) -> Tensor:
        """See ``Backend.step``."""
        return torch.from_numpy(self._engine.compute_next_logits(token_ids))
