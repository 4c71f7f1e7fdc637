"""The full-precision model, whose weights stay on disk and are read on demand."""

from collections.abc import Iterator
from copy import deepcopy

import torch
from torch import Tensor
from transformers import PreTrainedModel

from omniquant.calibration.distributed import CPU
from omniquant.calibration.execution.block_runner import BlockRunner, create_block_runners
from omniquant.calibration.execution.cpu_attention import BLOCKED_ATTENTION
from omniquant.errors import OmniQuantError
from omniquant.models.block_inputs import compute_logits, embed_tokens, get_output_layers
from omniquant.models.lazy_weights import LazyWeights

# With a vocabulary of 50,000, the logits of one chunk stay below 32 MiB, which is the largest
# allocation that glibc reuses without page faults.
_HEAD_CHUNK_TOKENS = 160


class FullPrecisionModel:
    """Piecewise access to the model that ``weights`` reads."""

    def __init__(self, weights: LazyWeights) -> None:
        self.architecture = architecture = weights.architecture
        family = architecture.family
        self.embedding_name = family.embedding
        self.head_name = family.embedding if architecture.tied else family.lm_head
        """The module that stores the LM head's weight: the embedding, if the two are tied."""
        self._weights = weights
        self._meta_model = self._weights.load_partial_model(CPU, torch.float32)
        self._output_layers = {CPU: get_output_layers(self._meta_model, architecture)}
        self._head_bias = weights.read_head_bias()

    def check_weights(self) -> None:
        """Reads all weights, so that a defect in the last block does not surface after hours.

        Raises:
            OmniQuantError: A weight is not finite.
        """
        architecture = self.architecture
        modules = (
            *architecture.embedding_shapes,
            *architecture.pre_block_modules,
            *map(architecture.get_block_name, range(architecture.num_layers)),
            *architecture.post_block_modules,
            self.head_name,
        )
        for module in dict.fromkeys(modules):
            for name, parameter in self._read_parameters(module).items():
                if not all(bound.isfinite() for bound in parameter.aminmax()):
                    raise OmniQuantError(
                        f"{module}.{name} contains NaN or infinity; download or save "
                        f"{self._weights.directory} again."
                    )

    def read_weight(self, module: str) -> Tensor:
        """Reads the embedding or LM head ``module``, [vocab_size, embedding_dim], in its dtype."""
        return self._read_parameters(module)["weight"]

    def read_non_block_parameters(self) -> dict[str, Tensor]:
        """Reads all but the blocks, the embedding and the LM head, by full parameter name.

        Examples are the weight of the final norm and the bias of the LM head.
        """
        parameters = {
            f"{module}.{name}": parameter
            for module in (
                *self.architecture.pre_block_modules,
                *self.architecture.post_block_modules,
            )
            for name, parameter in self._read_parameters(module).items()
        }
        if self._head_bias is not None:
            parameters[f"{self.architecture.family.lm_head}.bias"] = self._head_bias.cpu()
        return parameters

    def read_block_parameters(self, index: int, device: torch.device) -> dict[str, Tensor]:
        """Reads block ``index`` to ``device`` in float32, by parameter name within the block."""
        parameters = self._read_parameters(self.architecture.get_block_name(index))
        # Two calls, because a single one converts on the host and then copies twice the bytes.
        return {name: value.to(device).float() for name, value in parameters.items()}

    def create_runners(self, seq_len: int, device: torch.device) -> list[BlockRunner]:
        """Returns a runner on ``device`` for each block, for samples of ``seq_len`` tokens."""
        if device == CPU and self.architecture.score_limit is None:
            self._meta_model.set_attn_implementation(BLOCKED_ATTENTION)
        return create_block_runners(self._meta_model, self.architecture, seq_len, device)

    def embed_input_ids(self, input_ids: Tensor, embedding: Tensor) -> Tensor:
        """Returns the first block's inputs, float32 [num_samples, seq_len, state_size].

        ``input_ids`` is [num_samples, seq_len], and ``embedding`` is [vocab_size, embedding_dim].
        """
        return embed_tokens(
            self._meta_model, self._weights, embedding, input_ids, embedding.device, torch.float32
        )

    def iter_head_inputs(self, hidden_states: Tensor, device: torch.device) -> Iterator[Tensor]:
        """Yields the LM head's inputs on ``device``, in chunks of [token_count, embedding_dim].

        ``hidden_states`` is the last block's output, [num_samples, seq_len, state_size]. The
        chunks are differentiable in it, and short enough that their logits are small.
        """
        if device not in self._output_layers:
            self._output_layers[device] = deepcopy(self._output_layers[CPU]).to(device)
        hidden_states = hidden_states[..., : self.architecture.hidden_size]
        chunks = hidden_states.flatten(0, 1).split(_HEAD_CHUNK_TOKENS)
        return (self._output_layers[device](chunk.to(device)) for chunk in chunks)

    def compute_logits(self, head_inputs: Tensor, head_weight: Tensor) -> Tensor:
        """Returns the logits, [token_count, vocab_size], in the dtype of ``head_weight``.

        ``head_inputs`` is a chunk of ``iter_head_inputs``, and ``head_weight`` is the LM head's
        full-precision or dequantized weight, [vocab_size, embedding_dim].
        """
        if self._head_bias is not None:
            self._head_bias = self._head_bias.to(head_weight.device)
        return compute_logits(self.architecture, head_inputs, head_weight, self._head_bias)

    def load_transformers_model(
        self, device: torch.device, dtype: torch.dtype, resident_block_count: int
    ) -> PreTrainedModel:
        """Returns the transformers model on ``device``, in ``dtype``.

        Only the first ``resident_block_count`` blocks stay in memory. The others are read from disk
        in every forward pass.
        """
        return self._weights.load_full_model(device, dtype, resident_block_count)

    def _read_parameters(self, module: str) -> dict[str, Tensor]:
        return self._weights.read_parameters(self._meta_model.get_submodule(module), module)
