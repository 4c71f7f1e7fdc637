"""Builds and runs a library with only the functions that compute logits.

As a program, it runs one on the emulated device: ``DIRECTORY LIBRARY RESULTS.pickle``.
"""

import pickle
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np

from omniquant.compiler.mlc_artifacts import read_architecture
from tests.mlc_plugin.commands import build_executable, compile_with_builder
from tests.mlc_plugin.logits import CompiledModel
from tests.tvm_schedules.decode_scenario import Phase
from tvm_schedules.relax.stock_kernels import skip_unused_cache_kernels
from tvm_schedules.versions import tvm_core

DECODE_STEP_COUNT = 40
_UNUSED_FUNCTION_PARTS = ("hidden_states", "get_logits")
# These add the sampler and the logit processors, which are the same for every family.
_UNUSED_PASSES = (
    "AttachGPUSamplingFunc",
    "AttachLogitProcessFunc",
    "AttachSoftmaxWithTemperature",
    "AttachSpecDecodeAuxFuncs",
)


def build_reduced_executable(directory, device):
    """Compiles the converted model in ``directory`` with MLC-LLM's default options."""
    from mlc_plugin.model import get_cache_shape

    def build(module, arguments, pipeline):
        names = {variable.name_hint for variable in module.get_global_vars()}
        for name in names:
            is_duplicate = name == "batch_prefill" and "prefill" in names
            is_duplicate |= name in ("prefill_tokens", "decode_tokens")
            if is_duplicate or any(part in name for part in _UNUSED_FUNCTION_PARTS):
                del module[name]
        config = dict(tvm_core.transform.PassContext.current().config)
        has_own_kernels = get_cache_shape(read_architecture(directory), "float16", 1)
        with (
            tvm_core.transform.PassContext(disabled_pass=_UNUSED_PASSES, config=config),
            patch("mlc_plugin.pipeline.replace_softmax_kernels", lambda module, _: module),
            skip_unused_cache_kernels(arguments.target) if has_own_kernels else nullcontext(),
        ):
            return build_executable(module, arguments, pipeline)

    return compile_with_builder(directory, device, build, max_batch_size=2, prefill_chunk_size=64)


def run_phases(directory, library, device):
    """Returns the logits of a prompt in two chunks, of decode steps, and of a decode batch."""
    model, phases = CompiledModel(directory, library, device), []
    rng, vocab_size = np.random.default_rng(0), read_architecture(directory).vocab_size
    prefill, decode = (
        name if model.has_function(name) else f"batch_{name}" for name in ("prefill", "decode")
    )
    token_ids, has_extend = [], model.has_function("extend")
    for function, chunk_lengths in (
        (prefill, [21]),
        ("batch_verify", [30]),
        (decode, [1] * DECODE_STEP_COUNT),
        *[("extend", [5]), ("extend", [1])] * has_extend,
    ):
        chunks = [rng.integers(vocab_size, size=length).tolist() for length in chunk_lengths]
        token_ids = token_ids + [token_id for chunk in chunks for token_id in chunk]
        logits = np.concatenate([model.forward(function, chunk) for chunk in chunks])
        phases.append(Phase(function, token_ids, logits))

    model.call_states("add_sequence", 1)
    batch_ids = rng.integers(vocab_size, size=(4, 2))
    functions = ["batch_decode"] * 3 + ["batch_extend" if has_extend else "batch_decode"]
    batch_logits = np.stack(
        [model.forward(name, row, [0, 1]) for name, row in zip(functions, batch_ids, strict=True)]
    )
    for index, prefix in enumerate((token_ids, [])):
        sequence_ids = prefix + batch_ids[:, index].tolist()
        phases.append(Phase(f"sequence {index} of a batch", sequence_ids, batch_logits[:, index]))
    return phases


if __name__ == "__main__":
    directory, library, results_path = map(Path, sys.argv[1:])
    results_path.write_bytes(pickle.dumps(run_phases(directory, library, tvm_core.cuda())))
