"""The QK norm kernels on the CPU and on the emulated GPU."""

import numpy as np
import pytest

from tests.emulation import THREAD_ORDERS, EmulatedProgram
from tvm_schedules.portable.full_qk_norm import FullQKNorm
from tvm_schedules.portable.qk_norm import QKNorm
from tvm_schedules.testing.cases import A100
from tvm_schedules.versions import Target, tirx, tvm_core


@pytest.mark.parametrize("norm_class", [QKNorm, FullQKNorm])
@pytest.mark.parametrize("head_dim", [24, 128])
def test_qk_norm_matches_numpy_on_cpu_and_gpu(head_dim, norm_class):
    rng = np.random.default_rng(0)
    qkv = rng.normal(0, 300, (2, 3, 8, head_dim)).astype(np.float16)
    expected, weights = qkv.astype(np.float64), []
    for x in (expected[:, :, :4], expected[:, :, 4:6]):
        axes = (-1,) if norm_class is QKNorm else (-2, -1)
        weight = rng.normal(size=x.shape[axes[0] :]).astype(np.float16)
        x *= weight / np.sqrt((x * x).mean(axes, keepdims=True) + 1e-6)
        weights.append(weight.ravel())

    def build_function(target):
        qk_norm = norm_class(4, 2, head_dim, 1e-6, "float16", one_token=False)
        return qk_norm.build_function(target).with_attr("global_symbol", "main")

    host = Target.from_device("cpu")
    output = tvm_core.runtime.empty(qkv.shape, "float16")
    tirx.build(build_function(host), host)(*map(tvm_core.runtime.tensor, [qkv, *weights]), output)
    np.testing.assert_allclose(output.numpy(), expected, rtol=1e-3, atol=1e-6)

    program = EmulatedProgram(build_function(A100))
    for order in THREAD_ORDERS:
        output = np.full_like(qkv, np.nan)
        program.run(qkv, *weights, output, order=order)
        np.testing.assert_allclose(output, expected, rtol=1e-3, atol=1e-6)
