"""Predicts the device memory of a model in MLC-LLM's engine, without TVM or MLC-LLM.

The formulas are those of ``EstimateMemoryUsageOnMode`` in MLC-LLM's ``cpp/serve/config.cc``. The
engine takes one term from the compiled library's memory plan, which ``_estimate_function_bytes``
approximates.
"""

import math
from dataclasses import dataclass, replace

from omniquant.architecture import Architecture
from omniquant.checkpoint.served_size import count_uniform_bytes, count_weight_bytes
from omniquant.compiler.context import get_uniform_window
from omniquant.errors import OmniQuantError
from omniquant.scheme import MIXED_BITS, Scheme
from omniquant.utils.sizes import format_size

GPU_MEMORY_UTILIZATION = 0.85
"""The fraction of a GPU's memory that the engine uses by default."""
LOCAL_MODE_CONTEXT = 8192
"""The most tokens that ``mlc_llm serve`` caches in its default mode, "local"."""
DEFAULT_MAX_BATCH = 8
"""The library's ``max_batch_size`` for one user. It leaves room for speculative drafts."""
LOCAL_MODE_BATCH = 4
"""The most concurrent requests in the mode "local"."""

_PREFILL_CHUNK_SIZES = (2048, 1024, 512, 256, 128)
_MAX_DEFAULT_WORKSPACE_BYTES = 10**9
# A chunk above this size is chosen only while the workspace is small beside the weights.
_SUFFICIENT_PREFILL_CHUNK = 512
_MAX_WORKSPACE_TO_WEIGHT_RATIO = 0.25
_ELEMENT_BYTES = 2
_LOGIT_BYTES = _STATE_ELEMENT_BYTES = 4
_EXPERT_PADDING_ROWS = 16
_PAGE_TABLE_BYTES_PER_TOKEN = 1.25


@dataclass(frozen=True)
class MemoryBudget:
    """The device memory of a served model under the given limits."""

    architecture: Architecture
    scheme: Scheme
    context: int
    """The maximum length of a conversation, in tokens."""
    max_batch: int | None
    """The number of concurrent requests, each with a whole context. With None, a few requests
    share the cache of one context, as in the engine's local mode."""
    prefill_chunk: int
    weight_bytes: int
    """The size of the parameters in the kernels' layout; a limit if the scheme needs formats."""

    @property
    def cache_tokens(self) -> int:
        """The capacity of the KV cache."""
        return self.context * (self.max_batch or 1)

    @property
    def kv_cache_bytes(self) -> int:
        """The size of the keys and values of ``cache_tokens`` tokens, and any recurrent states."""
        architecture = self.architecture
        key_size = architecture.kv_layer_count * architecture.num_kv_heads * architecture.head_dim
        sequence_count = self.max_batch or LOCAL_MODE_BATCH
        state_bytes = count_recurrent_state_bytes(architecture) * sequence_count
        pair_bytes = 2 * _ELEMENT_BYTES * key_size * self.cache_tokens
        return pair_bytes - self.reserved_value_bytes + state_bytes

    @property
    def reserved_value_bytes(self) -> int:
        """The engine's budget for values under latent attention, whose keys contain the values."""
        architecture = self.architecture
        value_size = architecture.num_layers * architecture.head_dim
        return _ELEMENT_BYTES * value_size * self.cache_tokens if architecture.kv_latent_dim else 0

    @property
    def workspace_bytes(self) -> int:
        """All other memory: temporary buffers, the sampler's buffers and the cache's tables."""
        architecture, chunk = self.architecture, self.prefill_chunk
        batch = self.max_batch or LOCAL_MODE_BATCH
        heads, head_dim = architecture.num_heads, architecture.head_dim
        cache_bytes = (
            (batch + 1) * 88
            + chunk * (heads + 1) * 8
            + chunk * head_dim * (heads + architecture.num_kv_heads) * 4
            + 48 * 2**20
            + self.cache_tokens * _PAGE_TABLE_BYTES_PER_TOKEN
            + self.reserved_value_bytes
        )
        embedding_bytes = (chunk + batch) * 4 + (2 * chunk + batch) * heads * head_dim * 2
        sampler_bytes = batch * (20 + architecture.vocab_size * 16.125)
        library_batch = self.max_batch or DEFAULT_MAX_BATCH
        # In a decode step, a recurrent kernel reads one copy of the states and writes another.
        state_bytes = 2 * library_batch * _STATE_ELEMENT_BYTES * architecture.recurrent_state_size
        function_bytes = max(
            _estimate_function_bytes(architecture, chunk),
            _estimate_function_bytes(architecture, library_batch) + state_bytes,
        )
        temporary_bytes = 2 * function_bytes  # A safety factor.
        return math.ceil(cache_bytes + embedding_bytes + sampler_bytes + temporary_bytes)

    @property
    def total_bytes(self) -> int:
        """The sum of the weights, the KV cache and the workspace."""
        return self.weight_bytes + self.kv_cache_bytes + self.workspace_bytes

    def fits(self, gpu_memory_bytes: int) -> bool:
        """Returns whether the engine allocates the whole cache on a GPU of that capacity."""
        return self.total_bytes <= GPU_MEMORY_UTILIZATION * gpu_memory_bytes

    def describe(self) -> str:
        """Returns the sizes and the limits in one line."""
        requests = f" for each of {self.max_batch} requests" if (self.max_batch or 1) > 1 else ""
        return (
            f"{self.scheme} needs {format_size(self.total_bytes)} with a context of {self.context} "
            f"tokens{requests}: weights {format_size(self.weight_bytes)}, KV cache "
            f"{format_size(self.kv_cache_bytes)}, workspace {format_size(self.workspace_bytes)} "
            f"(prefill chunk {self.prefill_chunk})"
        )


def choose_budget(
    architecture: Architecture,
    scheme: Scheme,
    context: int | None = None,
    max_batch: int | None = None,
    gpu_memory_bytes: int | None = None,
    max_weight_bytes: int | None = None,
) -> MemoryBudget:
    """Returns the budget with the largest affordable prefill chunk, or else the smallest chunk.

    Args:
        architecture: A deployable model.
        scheme: A deployable scheme.
        context: The default is ``LOCAL_MODE_CONTEXT``, or the model's default if that is lower.
        max_batch: As in ``MemoryBudget``.
        gpu_memory_bytes: The GPU's capacity. The result need not fit it.
        max_weight_bytes: The size within which a scheme that ``needs_formats`` will get them. The
            default is what the GPU leaves with the smallest chunk, for 2 to 8 bits per weight.

    Raises:
        OmniQuantError: ``context`` or ``max_batch`` is not positive.
    """
    for option_name, value in (("--context", context), ("--max-batch", max_batch)):
        if value is not None and value < 1:
            raise OmniQuantError(f"{option_name} is {value}; pass 1 or more.")
    context = context or min(LOCAL_MODE_CONTEXT, architecture.default_context_length)
    budget = MemoryBudget(architecture, scheme, context, max_batch, prefill_chunk=1, weight_bytes=0)
    if not scheme.needs_formats:
        weight_bytes = count_weight_bytes(architecture, scheme)
    else:
        weight_bytes = max_weight_bytes or _choose_weight_bytes(budget, gpu_memory_bytes)
    return select_prefill_chunk(replace(budget, weight_bytes=weight_bytes), gpu_memory_bytes)


def select_prefill_chunk(budget: MemoryBudget, gpu_memory_bytes: int | None) -> MemoryBudget:
    """Returns ``budget`` with the prefill chunk that ``choose_budget`` describes."""
    for size in _PREFILL_CHUNK_SIZES:
        budget = _replace_prefill_chunk(budget, size)
        if _is_workspace_affordable(budget) and (
            gpu_memory_bytes is None or budget.fits(gpu_memory_bytes)
        ):
            break
    return budget


def _replace_prefill_chunk(budget: MemoryBudget, size: int) -> MemoryBudget:
    # Within a uniform sliding window, a chunk has a faster attention kernel.
    size = min(size, get_uniform_window(budget.architecture) or size)
    # A decode step has a token for each request, and must fit in a chunk.
    return replace(budget, prefill_chunk=min(max(size, budget.max_batch or 1), budget.context))


def _choose_weight_bytes(budget: MemoryBudget, gpu_memory_bytes: int | None) -> int:
    min_bytes, max_bytes = (
        count_uniform_bytes(budget.architecture, budget.scheme, bits)
        for bits in (min(MIXED_BITS), max(MIXED_BITS))
    )
    if gpu_memory_bytes is None:
        return max_bytes
    budget = _replace_prefill_chunk(budget, min(_PREFILL_CHUNK_SIZES))
    usable_bytes = int(GPU_MEMORY_UTILIZATION * gpu_memory_bytes)
    free_bytes = usable_bytes - budget.kv_cache_bytes - budget.workspace_bytes
    return min(max(free_bytes, min_bytes), max_bytes)


def _is_workspace_affordable(budget: MemoryBudget) -> bool:
    # The buffers for a larger batch are the user's choice, and do not count against the chunk.
    budget = replace(budget, max_batch=None)
    workspace_bytes = budget.workspace_bytes - budget.reserved_value_bytes
    return workspace_bytes <= _MAX_DEFAULT_WORKSPACE_BYTES and (
        budget.prefill_chunk <= _SUFFICIENT_PREFILL_CHUNK
        or workspace_bytes <= _MAX_WORKSPACE_TO_WEIGHT_RATIO * budget.weight_bytes
    )


def count_recurrent_state_bytes(architecture: Architecture) -> int:
    """Returns the size of one sequence's float32 state in all recurrent blocks."""
    block_bytes = _STATE_ELEMENT_BYTES * architecture.recurrent_state_size
    return len(architecture.recurrent_layers) * block_bytes


def _get_qkv_size(architecture: Architecture) -> int:
    return (architecture.num_heads + 2 * architecture.num_kv_heads) * architecture.head_dim


def _estimate_function_bytes(architecture: Architecture, token_count: int) -> int:
    """Returns the memory of the largest function, ``batch_verify``, as compiled for CUDA.

    It returns logits for every token. All blocks reuse the same buffers.
    """
    hidden_size, intermediate_size = architecture.hidden_size, architecture.intermediate_size
    top_k = architecture.chosen_experts or 1
    # Normalizing the queries and keys takes two more copies, and so does latent attention.
    has_copies = architecture.qk_norm or architecture.kv_latent_dim
    qkv_size = (3 if has_copies else 1) * _get_qkv_size(architecture)
    token_size = hidden_size + qkv_size + top_k * intermediate_size
    if architecture.num_experts:
        token_size += top_k * hidden_size
    if (names := architecture.family.experts) and names.shared_expert:
        token_size += architecture.max_features  # The largest dense MLP or shared expert.
    # The kernels permute their input into a scratch buffer, in which each expert's rows are padded.
    scratch_rows = top_k * token_count + _EXPERT_PADDING_ROWS * architecture.num_experts
    # With narrow experts, the memory planner keeps two such buffers for the hidden states.
    scratch_columns = max(2 * hidden_size, intermediate_size)
    element_count = token_count * token_size + scratch_rows * scratch_columns
    return _ELEMENT_BYTES * element_count + _LOGIT_BYTES * token_count * architecture.vocab_size
