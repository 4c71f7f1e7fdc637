"""The ``torch`` backend: an unmodified transformers model, with all weights on the device."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor
from transformers import DynamicCache

from omniquant.evaluation.backends import CHUNK_TOKENS
from omniquant.models.block_inputs import apply_softcap
from omniquant.models.hub import read_config
from omniquant.models.loading import load_model
from omniquant.text.decoding import make_cache_arguments


class TorchBackend:
    """Loads the full-precision model or checkpoint in ``model_directory`` as ``self.model``."""

    def __init__(self, model_directory: Path, device: torch.device) -> None:
        self.model = load_model(model_directory, select_dtype(model_directory, device), device)
        self.reset()

    @torch.no_grad()
    def iter_logits(self, sequences: Sequence[Tensor]) -> Iterator[Tensor]:
        """See ``Backend.iter_logits``."""
        lm_head = self.model.get_output_embeddings()
        softcap = getattr(self.model.config, "final_logit_softcapping", None)
        scale = getattr(self.model.config, "logit_scale", None) or 1
        for input_ids in sequences:
            batch = input_ids[None].to(self.model.device)
            hidden_states = self.model.base_model(batch, use_cache=False).last_hidden_state[0]
            for chunk in hidden_states.split(CHUNK_TOKENS):
                yield apply_softcap(lm_head(chunk).mul_(scale), softcap)

    def reset(self) -> None:
        """See ``Backend.reset``."""
        self._cache_kwargs = make_cache_arguments(
            self.model, DynamicCache(config=self.model.config)
        )

    @torch.no_grad()
    def step(self, token_ids: Sequence[int]) -> Tensor:
        """See ``Backend.step``."""
        batch = torch.tensor([token_ids], device=self.model.device)
        return self.model(batch, logits_to_keep=1, **self._cache_kwargs).logits[0, -1]


def select_dtype(model_directory: Path, device: torch.device) -> torch.dtype:
    """Returns float32 on the CPU, and the dtype in config.json on a GPU, whose memory is small."""
    if device.type == "cpu":
        return torch.float32
    config = read_config(model_directory)
    dtype_name = str(config.get("dtype") or config.get("torch_dtype"))
    return {"float16": torch.float16, "bfloat16": torch.bfloat16}.get(dtype_name, torch.float32)
