"""Computes logits with a library that MLC-LLM compiled, through the functions its engine calls."""

import itertools
import json

import numpy as np
from tvm import relax
from tvm.contrib import tvmjs
from tvm_ffi import Shape

from tests.tvm_schedules.decode_scenario import get_builtin
from tvm_schedules.versions import tvm_core

# A prompt, decode steps, and further prompts on the cached prefix, across page boundaries.
CHUNK_LENGTHS = (37, 1, 1, 1, 1, 70, 1, 1, 5)


class CompiledModel:
    """A loaded library with its weights and a KV cache, which holds the empty sequence 0."""

    def __init__(self, directory, library, device, capacity=256):
        self.device, self._previous_logits = device, None
        self.vm = relax.VirtualMachine(tvm_core.runtime.load_module(str(library)), device)
        metadata = json.loads(self.vm["_metadata"]())
        tensors, _ = tvmjs.load_tensor_cache(str(directory), device)
        self.weights = [tensors[parameter["name"]] for parameter in metadata["params"]]
        window_size = metadata["sliding_window_size"]
        self.max_batch_size = metadata["max_batch_size"]
        chunk_size = metadata["prefill_chunk_size"]
        sizes = self.max_batch_size, capacity, chunk_size, 16, int(window_size != -1)
        self.cache = self.vm["create_tir_paged_kv_cache"](*(Shape([size]) for size in sizes))
        self.states = [self.cache]
        if metadata["kv_state_kind"] == "hybrid":
            batch_shape, history_shape = Shape([self.max_batch_size]), Shape([1])
            self.states.append(self.vm["create_rnn_state"](batch_shape, history_shape))
        self.call_states("add_sequence", 0)
        if window_size != -1:
            enable_window = get_builtin("attention_kv_cache_enable_sliding_window_for_seq")
            enable_window(self.cache, 0, window_size, metadata["attention_sink_size"])

    def call_states(self, operation, *arguments):
        """Applies ``operation`` to the KV cache, and to the recurrent state of a hybrid model."""
        for state in self.states:
            get_builtin(f"kv_state_{operation}")(state, *arguments)

    def has_function(self, name):
        return self.vm.module.implements_function(name)

    def forward(self, function, token_ids, sequence_ids=(0,), tree_parents=None):
        """Appends equal shares of ``token_ids`` to the sequences; returns [tokens, vocab_size].

        The prefill functions return only the row of the last token.
        """
        input_ids = tvm_core.runtime.tensor(np.asarray(token_ids, np.int32), self.device)
        embeddings = self.vm["embed"](input_ids, self.weights)
        token_dims = (len(token_ids), 1) if function == "batch_decode" else (1, len(token_ids))
        embeddings = get_builtin("reshape")(embeddings, Shape([*token_dims, embeddings.shape[1]]))
        lengths = [len(token_ids) // len(sequence_ids)] * len(sequence_ids)
        shapes = [Shape(values) for values in (sequence_ids, lengths, tree_parents) if values]
        inputs = [embeddings]
        suffix = "_tokens" * self.has_function("batch_verify_tokens")
        if suffix:  # The token ids, and in prefill their modalities.
            ids = input_ids.numpy().reshape(token_dims)
            arrays = [ids, 0 * ids] if function == "batch_prefill" else [ids]
            inputs += [tvm_core.runtime.tensor(array, self.device) for array in arrays]
        if function in ("batch_prefill", "batch_extend"):
            last_indices = np.cumsum(lengths, dtype=np.int32) - 1
            inputs.append(tvm_core.runtime.tensor(last_indices, self.device))
        self.call_states("begin_forward", *shapes)
        logits = self.vm[function + suffix](*inputs, *self.states, self.weights)[0]
        self.call_states("end_forward")
        # The engine passes the logits to further functions, whose buffers must not alias them.
        if self._previous_logits:
            tensor, values = self._previous_logits
            assert tensor.numpy().tobytes() == values.tobytes()
        self._previous_logits = logits, logits.numpy()
        return self._previous_logits[1].reshape(-1, logits.shape[-1])


def compute_logits(directory, library, input_ids, chunk_lengths=CHUNK_LENGTHS, device=None):
    """Returns [len(input_ids), vocab_size], with one forward pass for each chunk."""
    model = CompiledModel(directory, library, device or tvm_core.cpu())
    decode_names = itertools.cycle(["decode", "batch_decode"])
    return np.concatenate(
        [
            model.forward(next(decode_names) if len(chunk) == 1 else "batch_verify", chunk)
            for chunk in np.split(np.asarray(input_ids), np.cumsum(chunk_lengths)[:-1])
        ]
    )
