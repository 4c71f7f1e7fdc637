"""Runs a compiled model on the emulated device: ``DIRECTORY STEP_COUNT RESULTS.pickle``.

After it has written the results, it decodes with a second KV cache, which must abort the process.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import tvm_ffi

from omniquant.runtime.engine import Engine
from omniquant.runtime.library import Library
from omniquant.runtime.weights import load_weights
from tests.emulation.device import install_device
from tests.tvm_schedules.decode_scenario import count_launches, run_conversations
from tvm_schedules.versions import tvm_core

CONTEXT_LENGTH = 512

directory, device, gpu = Path(sys.argv[1]), install_device(), tvm_core.cuda()
library = Library.open(directory)
vocab_size = library.architecture.vocab_size
engine = Engine(library, load_weights(library, directory), gpu, CONTEXT_LENGTH)
phases = run_conversations(device, engine, engine._cache, vocab_size, int(sys.argv[2]))

greedy_steps = []
for token_ids in ([5, 6, 7], [8], [9]):
    length, expected = engine.length, int(np.argmax(engine.compute_next_logits(token_ids)))
    engine.truncate(length)
    greedy_steps.append((expected, *count_launches(device, engine.compute_greedy_token, token_ids)))
Path(sys.argv[3]).write_bytes(pickle.dumps((phases, greedy_steps)))

first_cache = engine._cache  # It stays allocated, so that only the kernel's check can fail.
engine._cache = engine.vm["create_cache"](*[tvm_ffi.Shape([CONTEXT_LENGTH])] * 2)
engine.reset()
engine.compute_next_logits([1])
