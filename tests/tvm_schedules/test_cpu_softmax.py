"""The CPU replacements for MLC-LLM's softmax kernels."""

from functools import cache

import numpy as np
import pytest

from tvm_schedules.cpu.softmax import build_softmax_kernels
from tvm_schedules.versions import IRModule, Target, tirx, tvm_core


@cache
def compile_softmax(active_vocab_size):
    kernels = {
        name: function.with_attr("global_symbol", name)
        for name, function in build_softmax_kernels(active_vocab_size).items()
    }
    return tirx.build(IRModule(kernels), Target.from_device("cpu"))


@pytest.mark.parametrize(
    ("vocab_size", "active_vocab_size"), [(5003, None), (5003, 4990), (7, None), (64, 100)]
)
def test_softmax_matches_numpy(vocab_size, active_vocab_size):
    module = compile_softmax(active_vocab_size)
    logits = np.random.default_rng(0).normal(0, 8, (4, vocab_size)).astype(np.float32)
    logits[:, 1] = np.finfo(np.float32).min
    logits[3, 2] = logits[3, 5] = 90
    temperatures = np.array([1, 0.2, 2, 0], np.float32)
    row_statistics = [np.zeros((4, 2), np.float32)] * 2
    arguments = list(map(tvm_core.runtime.tensor, [logits, temperatures, *row_statistics]))
    output = tvm_core.runtime.tensor(np.full_like(logits, np.nan))
    module["chunk_lse"](*arguments)
    module["softmax_with_chunked_sum"](*arguments, output)

    active_logits = logits[:, :active_vocab_size].astype(np.float64)
    scaled = active_logits / np.maximum(temperatures, 1e-12)[:, None]
    weights = np.exp(scaled - scaled.max(-1, keepdims=True))
    expected = np.zeros(logits.shape)
    expected[:, :active_vocab_size] = weights / weights.sum(-1, keepdims=True)
    np.testing.assert_allclose(output.numpy(), expected, rtol=1e-4, atol=1e-25)
    assert not output.numpy()[:, 1].any()
