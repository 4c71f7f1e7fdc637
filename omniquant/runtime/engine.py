"""Runs a compiled decoder on one sequence. Needs TVM's runtime, but not its compiler."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from omniquant.compiler.context import compute_rope_frequencies, select_rope_factors
from omniquant.errors import OmniQuantError
from omniquant.runtime.library import (
    MAX_LOGITS_TOKENS,
    SHARED_LIBRARY_FILE,
    Library,
    get_prefill_chunk_size,
)
from omniquant.runtime.sampling import Sampler, SamplingOptions
from omniquant.runtime.weights import copy_weights_to_device
from omniquant.utils.toolchain import use_cuda_toolkit
from tvm_schedules.versions import tvm_core

_SEQUENCE_ID = 0


def _get_kv_cache_function(name: str) -> Any:
    return tvm_ffi.get_global_func(f"vm.builtin.kv_state_{name}")


class Engine:
    """A loaded model with the KV cache of one sequence.

    When the length of the sequence crosses LongRoPE's ``short_rope_length`` in either direction,
    the engine changes the RoPE factors and computes the whole KV cache again.

    Args:
        library: The compiled model.
        weights: An array for each of ``library.parameters``, in order.
        device: The TVM device to run on.
        context_length: The capacity of the KV cache, in tokens.
    """

    def __init__(
        self, library: Library, weights: Iterable[np.ndarray], device: Any, context_length: int
    ) -> None:
        self.library, self.device, self.context_length = library, device, context_length
        self._cached_ids: list[int] = []
        with use_cuda_toolkit():
            module = tvm_core.runtime.load_module(str(library.directory / SHARED_LIBRARY_FILE))
        self.vm = vm = VirtualMachine(module, device)
        self._extend, self._decode = vm["extend"], vm["decode"]
        self._logits, self._last_logits = vm["logits"], vm["last_logits"]
        # A library for the CPU has no such function.
        self._select_token = (
            vm["select_token"] if vm.module.implements_function("select_token") else None
        )
        self._greedy_sampler = Sampler(SamplingOptions())
        tensors, architecture = (
            copy_weights_to_device(library, weights, device),
            library.architecture,
        )
        self._has_long_factors = False
        if architecture.short_rope_length:
            frequencies = compute_rope_frequencies(architecture)
            self._rope_frequencies = tvm_core.runtime.tensor(frequencies, device)
            tensors.append(self._rope_frequencies)
        self._weights = tvm_ffi.Array(tensors)
        self._chunk_size = get_prefill_chunk_size(architecture)
        cache_sizes = (context_length, min(context_length, self._chunk_size))
        self._cache = vm["create_cache"](*(tvm_ffi.Shape([size]) for size in cache_sizes))
        self._begin_forward = _get_kv_cache_function("begin_forward")
        self._end_forward = _get_kv_cache_function("end_forward")
        self._sequence_ids = tvm_ffi.Shape([_SEQUENCE_ID])
        self._decode_input = tvm_core.runtime.empty((1, 1), "int32", device)
        self.reset()

    @property
    def length(self) -> int:
        """The number of tokens in the KV cache."""
        return len(self._cached_ids)

    def reset(self) -> None:
        """Empties the KV cache."""
        _get_kv_cache_function("clear")(self._cache)
        _get_kv_cache_function("add_sequence")(self._cache, _SEQUENCE_ID)
        self._cached_ids = []

    def truncate(self, length: int) -> None:
        """Removes all but the first ``length`` tokens from the KV cache."""
        if length == 0:
            self.reset()
        elif length < self.length:
            _get_kv_cache_function("popn")(self._cache, _SEQUENCE_ID, self.length - length)
            del self._cached_ids[length:]

    def compute_next_logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """Appends ``token_ids`` and returns the last token's logits [vocab_size]."""
        return self._compute_device_logits(token_ids).numpy()[0, 0]

    def compute_greedy_token(self, token_ids: Sequence[int]) -> int:
        """Appends ``token_ids`` and returns the most probable next token, selected on the device.

        Raises:
            OmniQuantError: A logit is NaN, or the largest is infinite.
        """
        logits = self._compute_device_logits(token_ids)
        if self._select_token and (token_id := int(self._select_token(logits).numpy()[0])) >= 0:
            return token_id
        return self._greedy_sampler.sample_token(logits.numpy()[0, 0])

    def compute_logits(self, token_ids: Sequence[int]) -> np.ndarray:
        """Appends ``token_ids`` and returns every token's logits [len(token_ids), vocab_size]."""
        self._check_token_ids(token_ids)
        self._select_rope_factors(self.length + len(token_ids))
        chunks = self._prefill_chunks(token_ids, min(self._chunk_size, MAX_LOGITS_TOKENS))
        return np.concatenate([self._logits(chunk, self._weights).numpy()[0] for chunk in chunks])

    def _compute_device_logits(self, token_ids: Sequence[int]) -> Any:
        """Returns the last token's logits [1, 1, vocab_size] as a TVM tensor."""
        self._check_token_ids(token_ids)
        self._select_rope_factors(self.length + len(token_ids))
        if len(token_ids) == 1:
            self._decode_input.copyfrom(np.array([token_ids], np.int32))
            return self._run_forward(self._decode, self._decode_input, token_ids)
        return self._last_logits(self._prefill(token_ids), self._weights)

    def _select_rope_factors(self, sequence_length: int) -> None:
        """Gives the parameters and the cached tokens the factors for ``sequence_length`` tokens."""
        architecture = self.library.architecture
        is_long = sequence_length > (architecture.short_rope_length or sequence_length)
        if is_long == self._has_long_factors:
            return
        cached_ids = self._cached_ids
        self.reset()
        # In place, because a CUDA graph has captured the address.
        self._rope_frequencies.copyfrom(
            compute_rope_frequencies(select_rope_factors(architecture, sequence_length))
        )
        self._has_long_factors = is_long
        if cached_ids:
            self._prefill(cached_ids)

    def _prefill(self, token_ids: Sequence[int]) -> Any:
        """Returns the hidden states of the last chunk. Those of earlier chunks are released."""
        return deque(self._prefill_chunks(token_ids, self._chunk_size), maxlen=1).pop()

    def _check_token_ids(self, token_ids: Sequence[int]) -> None:
        if not token_ids:
            raise OmniQuantError("token_ids is empty; pass at least one token.")
        if (length := self.length + len(token_ids)) > self.context_length:
            raise OmniQuantError(
                f"{length} tokens do not fit the context of {self.context_length}; "
                "use a longer context or a shorter input."
            )
        vocab_size = self.library.architecture.vocab_size
        for token_id in (min(token_ids), max(token_ids)):
            if not 0 <= token_id < vocab_size:
                raise OmniQuantError(
                    f"Token id {token_id} is outside the model's vocabulary of {vocab_size}; "
                    "check that the tokenizer belongs to this model."
                )

    def _prefill_chunks(self, token_ids: Sequence[int], chunk_size: int) -> Iterator[Any]:
        """Yields the hidden states [1, tokens, hidden_size] of each chunk."""
        for start in range(0, len(token_ids), chunk_size):
            chunk = token_ids[start : start + chunk_size]
            input_ids = tvm_core.runtime.tensor(np.array([chunk], np.int32), self.device)
            yield self._run_forward(self._extend, input_ids, chunk)

    def _run_forward(self, function: Any, input_ids: Any, token_ids: Sequence[int]) -> Any:
        """``input_ids`` is the device's copy of ``token_ids``."""
        self._begin_forward(self._cache, self._sequence_ids, tvm_ffi.Shape([len(token_ids)]))
        self._cached_ids.extend(token_ids)
        result = function(input_ids, self._cache, self._weights)
        self._end_forward(self._cache)
        return result
