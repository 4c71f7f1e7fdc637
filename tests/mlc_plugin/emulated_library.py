"""Runs a library on the emulated device: ``DIRECTORY LIBRARY STEP_COUNT RESULTS.pickle``.

The results are three lists of phases: up to 16 sequences, the largest batch that is one CUDA graph,
and the calls that need the stock ``batch_decode``.
"""

import os
import pickle
import sys
from pathlib import Path

import numpy as np

from mlc_plugin.compile_options import TREE_DRAFTS_VARIABLE
from omniquant.compiler.mlc_artifacts import read_architecture
from omniquant.compiler.rope import get_attention_shape
from tests.emulation.device import install_device
from tests.mlc_plugin.logits import CompiledModel
from tests.tvm_schedules.decode_scenario import (
    Phase,
    count_launches,
    get_builtin,
    run_conversations,
)
from tvm_schedules.versions import tvm_core

# From this many sequences on, the cache attends to a shared prefix with its prefill kernel.
COALESCED_BATCH_SIZE = 32


class SequenceEngine:
    """The methods of the built-in runtime's ``Engine``, for the sequence 0 of ``model``."""

    def __init__(self, model):
        self._model, self._length = model, 0

    def compute_logits(self, token_ids, function="batch_verify"):
        self._length += len(token_ids)
        return self._model.forward(function, token_ids)

    def compute_next_logits(self, token_ids):
        return self.compute_logits(token_ids, "decode")[0]

    def truncate(self, length):
        if length:
            get_builtin("kv_state_popn")(self._model.cache, 0, self._length - length)
        else:
            reset_cache(self._model)
        self._length = length


def reset_cache(model):
    get_builtin("kv_state_clear")(model.cache)
    get_builtin("kv_state_add_sequence")(model.cache, 0)


def run_batch(device, model, vocab_size, fork_positions, step_count):
    """Decodes forks of one prompt together. Position 0 gives a sequence without a shared block."""
    reset_cache(model)
    rng = np.random.default_rng(1)
    prompt = rng.integers(vocab_size, size=max(fork_positions)).tolist()
    model.forward("batch_verify", prompt)
    sequence_ids = range(1, len(fork_positions) + 1)
    for sequence_id, position in zip(sequence_ids, fork_positions, strict=True):
        get_builtin("kv_state_fork_sequence")(model.cache, 0, sequence_id, position)
    token_ids = rng.integers(vocab_size, size=(step_count, len(fork_positions)))
    steps = [
        count_launches(device, model.forward, "batch_decode", row, list(sequence_ids))
        for row in token_ids
    ]
    logits, launches = zip(*steps, strict=True)
    return [
        Phase(
            f"sequence {index} of {len(fork_positions)}",
            prompt[:position] + token_ids[:, index].tolist(),
            np.stack(logits)[:, index],
            list(launches[1:]),  # The first step captures the graphs.
        )
        for index, position in list(enumerate(fork_positions))[-4:]
    ]


def run_tree(model):
    """Decodes two alternative tokens after one prompt, as a draft model does."""
    reset_cache(model)
    prompt, leaves = list(range(3, 23)), [30, 40]
    model.forward("batch_verify", prompt)
    logits = model.forward("batch_decode", leaves, tree_parents=[-1, -1])
    return [Phase("tree", [*prompt, leaf], logits[[index]]) for index, leaf in enumerate(leaves)]


def main(directory, library, step_count, results_path):
    device, architecture = install_device(), read_architecture(Path(directory))
    model = CompiledModel(directory, library, tvm_core.cuda(), capacity=2048)
    vocab_size, engine = architecture.vocab_size, SequenceEngine(model)
    graph_phases = run_conversations(device, engine, model.cache, vocab_size, int(step_count))
    graph_phases += run_batch(device, model, vocab_size, [126, 30, 0], step_count=4)
    large_batch_phases, stock_phases = [], []
    if model.max_batch_size >= COALESCED_BATCH_SIZE:
        large_batch_phases = run_batch(
            device, model, vocab_size, [20] * (COALESCED_BATCH_SIZE - 1), 2
        )
        stock_phases += run_batch(device, model, vocab_size, [20] * COALESCED_BATCH_SIZE, 2)
    os.environ[TREE_DRAFTS_VARIABLE] = "1"
    stock_phases += run_batch(device, model, vocab_size, [30, 0], step_count=2)
    if get_attention_shape(architecture, "float16").supports_builtin_kernels:
        stock_phases += run_tree(model)
    Path(results_path).write_bytes(pickle.dumps((graph_phases, large_batch_phases, stock_phases)))


if __name__ == "__main__":
    main(*sys.argv[1:])
