"""The ``mlc`` backend: calls a model library compiled by MLC-LLM, as MLC-LLM's engine does."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tvm_ffi
from torch import Tensor
from tvm.contrib.tvmjs import load_tensor_cache
from tvm.runtime.vm import VirtualMachine

from omniquant.compiler.mlc_artifacts import WEIGHT_INDEX_FILE, read_mlc_config, read_weight_records
from omniquant.errors import OmniQuantError, summarize_error
from omniquant.evaluation.backends import CHUNK_TOKENS
from omniquant.evaluation.backends.mlc_build import compile_mlc_library
from omniquant.models.hub import read_json_object
from omniquant.runtime.devices import find_device, is_cpu
from omniquant.scheme import MLC_PREFIX
from tvm_schedules.versions import tvm_core

_SEQUENCE_ID = 0
_PAGE_SIZE = 16
_HYBRID_STATE = "hybrid"
_LAYOUT_KEY = "omniquant_layout"


class MlcBackend:
    """Runs converted weights through an MLC-LLM model library, one sequence at a time.

    Args:
        weight_directory: The output of ``mlc_llm convert_weight`` and ``gen_config``.
        library_path: The output of ``mlc_llm compile``, or None to compile a library.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
        max_seq_len: The capacity of the KV cache in tokens.
    """

    def __init__(
        self, weight_directory: Path, library_path: Path | None, device: str, max_seq_len: int
    ) -> None:
        self._device = find_device(device)
        records = read_weight_records(weight_directory)
        if library_path is None:
            library_path = compile_mlc_library(weight_directory, self._device, max_seq_len)
        self._vm, metadata = _load_library(library_path, self._device)
        _check_library_matches_weights(library_path, metadata, weight_directory, records)
        # TVM's CPU kernel for prefill over cached pages reads out of bounds. Libraries for the
        # omniquant_* schemes replace it; other libraries must prefill a sequence in one call.
        is_upstream_scheme = not metadata["quantization"].startswith(MLC_PREFIX)
        needs_single_call = is_cpu(self._device) and is_upstream_scheme
        max_chunk_size = metadata["prefill_chunk_size"]
        self._chunk_size = (
            max_seq_len if needs_single_call else min(max_seq_len, CHUNK_TOKENS, max_chunk_size)
        )
        if self._chunk_size > max_chunk_size:
            raise OmniQuantError(
                f"{library_path} has a prefill_chunk_size of {max_chunk_size}, but "
                f"{self._chunk_size} is required; omit --model-lib to compile a suitable library."
            )
        tensors, _ = load_tensor_cache(str(weight_directory), self._device)
        self._weights = tvm_ffi.Array([tensors[entry["name"]] for entry in metadata["params"]])
        # max_batch_size, max_total_seq_len, prefill_chunk_size, page_size, support_sliding_window
        cache_sizes = (1, max_seq_len, self._chunk_size, _PAGE_SIZE, 0)
        create_kv_cache = self._vm["create_tir_paged_kv_cache"]
        self._states = [create_kv_cache(*(tvm_ffi.Shape([size]) for size in cache_sizes))]
        # Gemma 4's per-layer embedding needs the token ids in every function.
        self._takes_token_ids = self._vm.module.implements_function("batch_verify_tokens")
        self._is_hybrid = metadata["kv_state_kind"] == _HYBRID_STATE
        if self._is_hybrid:  # The arguments are max_batch_size and max_history.
            self._states.append(self._vm["create_rnn_state"](*[tvm_ffi.Shape([1])] * 2))
        # With latent attention, `prefill` only starts a sequence, and `extend` continues it.
        self._has_extend, self._is_empty = self._vm.module.implements_function("extend"), True

    def iter_logits(self, sequences: Sequence[Tensor]) -> Iterator[Tensor]:
        """See ``Backend.iter_logits``."""
        for input_ids in sequences:
            self.reset()
            # The library's chunks can be longer or shorter than those that are yielded.
            for span in input_ids.split(max(self._chunk_size, CHUNK_TOKENS)):
                chunks = span.split(self._chunk_size)
                logits = [self._verify(chunk.tolist()) for chunk in chunks]
                yield from (torch.cat(logits) if logits[1:] else logits[0]).split(CHUNK_TOKENS)

    def reset(self) -> None:
        """See ``Backend.reset``."""
        self._call_kv_state("clear")
        self._call_kv_state("add_sequence", _SEQUENCE_ID)
        self._is_empty = True

    def step(self, token_ids: Sequence[int]) -> Tensor:
        """See ``Backend.step``."""
        for start in range(0, len(token_ids), self._chunk_size):
            chunk = token_ids[start : start + self._chunk_size]
            prefill_name = "extend" if self._has_extend and not self._is_empty else "prefill"
            function_name = "decode" if len(chunk) == 1 else prefill_name
            has_only_batch_functions = self._is_hybrid or self._takes_token_ids
            logits = self._forward("batch_" * has_only_batch_functions + function_name, chunk)
        return logits[-1]

    def _verify(self, token_ids: Sequence[int]) -> Tensor:
        """Returns logits for each token. Latent attention needs a prefix and two or more tokens."""
        if not (self._has_extend and (self._is_empty or len(token_ids) == 1)):
            return self._forward("batch_verify", token_ids)
        logits = self._forward("decode", token_ids[:1])
        return torch.cat([logits, self._verify(token_ids[1:])]) if token_ids[1:] else logits

    def _forward(self, function_name: str, token_ids: Sequence[int]) -> Tensor:
        """Returns logits: a row per token for ``batch_verify``, otherwise only the last row."""
        input_ids = tvm_core.runtime.tensor(np.array(token_ids, np.int32), self._device)
        embeddings = self._vm["embed"](input_ids, self._weights)
        reshape = tvm_ffi.get_global_func("vm.builtin.reshape")
        inputs = [reshape(embeddings, tvm_ffi.Shape([1, *embeddings.shape]))]
        if self._takes_token_ids:
            inputs.append(reshape(input_ids, tvm_ffi.Shape([1, len(token_ids)])))
        if function_name == "batch_prefill":
            if self._takes_token_ids:  # The modality of each token, where 0 is text.
                modality_ids = np.zeros((1, len(token_ids)), np.int32)
                inputs.append(tvm_core.runtime.tensor(modality_ids, self._device))
            logit_positions = np.array([len(token_ids) - 1], np.int32)
            inputs.append(tvm_core.runtime.tensor(logit_positions, self._device))
        lengths = tvm_ffi.Shape([len(token_ids)])
        self._call_kv_state("begin_forward", tvm_ffi.Shape([_SEQUENCE_ID]), lengths)
        function = self._vm[function_name + "_tokens" * self._takes_token_ids]
        logits = function(*inputs, *self._states, self._weights)[0]
        self._call_kv_state("end_forward")
        self._is_empty = False
        return torch.from_numpy(logits.numpy()[0])

    def _call_kv_state(self, operation: str, *arguments: Any) -> None:
        for state in self._states:
            tvm_ffi.get_global_func(f"vm.builtin.kv_state_{operation}")(state, *arguments)


def _load_library(library_path: Path, device: Any) -> tuple[Any, dict[str, Any]]:
    """Returns a Relax VM for the library on the TVM ``device``, and the library's metadata."""
    try:
        module = tvm_core.runtime.load_module(str(library_path))
        vm = VirtualMachine(module, device)
        metadata = json.loads(vm["_metadata"]())
    except Exception as error:  # TVM raises several exception types here.
        raise OmniQuantError(
            f"Cannot load {library_path} as an MLC-LLM library ({summarize_error(error)}); "
            "compile it with this environment's `mlc_llm compile`."
        ) from None
    if _contains_cuda_module(module) == is_cpu(device):
        raise OmniQuantError(
            f"{library_path} was compiled for a device type other than that of {device}; "
            "select a matching --device."
        )
    return vm, metadata


def _contains_cuda_module(module: Any) -> bool:
    return module.kind == "cuda" or any(map(_contains_cuda_module, module.imports))


def _check_library_matches_weights(
    library_path: Path,
    metadata: dict[str, Any],
    weight_directory: Path,
    records: dict[str, dict[str, Any]],
) -> None:
    """Raises ``OmniQuantError`` if the scheme, weight layout or a parameter shape differs."""

    def has_matching_shape(parameter: dict[str, Any]) -> bool:
        stored_shape = records.get(parameter["name"], {}).get("shape", ())
        # The metadata gives a symbolic dimension as a string, which matches any size.
        return len(stored_shape) == len(parameter["shape"]) and all(
            isinstance(expected, str) or expected == actual
            for expected, actual in zip(parameter["shape"], stored_shape, strict=True)
        )

    scheme = read_mlc_config(weight_directory).quantization
    weight_metadata = read_json_object(weight_directory / WEIGHT_INDEX_FILE).get("metadata", {})
    if (
        metadata["quantization"] != scheme
        or metadata.get(_LAYOUT_KEY) != weight_metadata.get(_LAYOUT_KEY)
        or not all(map(has_matching_shape, metadata["params"]))
    ):
        raise OmniQuantError(
            f"{library_path} ({metadata['quantization']}) does not match the weights in "
            f"{weight_directory} ({scheme}); convert and compile the same model with one release."
        )
    if metadata["kv_state_kind"] not in ("kv_cache", _HYBRID_STATE):
        raise OmniQuantError(
            f"{weight_directory} contains a recurrent model; evaluate a transformer model instead."
        )
