"""The pass that replaces placeholder calls by fused kernels."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax.frontend import nn

from omniquant.architecture import Architecture
from omniquant.runtime.decoder import Decoder
from omniquant.scheme import Scheme
from tvm_schedules.layout import MatrixFormat, pack_floats
from tvm_schedules.ops.linear import ExpertRouting, LinearOp
from tvm_schedules.ops.placeholder import MatmulPlaceholder, parse_placeholder
from tvm_schedules.relax.fusion import fuse_quantized_matmuls
from tvm_schedules.relax.layers import Experts, Linear
from tvm_schedules.testing.cases import A100
from tvm_schedules.versions import Target, tvm_core

HOST = Target.from_device("cpu")


def get_bound_values(function):
    return [binding.value for block in function.body.blocks for binding in block.bindings]


def get_callee_names(function):
    """Returns the name of each call's kernel or operator."""
    return [
        value.args[0].name_hint if value.op.name == "relax.call_tir" else value.op.name
        for value in get_bound_values(function)
        if isinstance(value, relax.Call)
    ]


def test_placeholder_carries_matrix_format_and_routing():
    routing = ExpertRouting(4, 2)
    experts = Experts(MatrixFormat(4 * 32, 128, 3, 64), "float16", routing)
    spec = {
        "x": nn.spec.Tensor([1, 1, 128], "float16"),
        "routing_metadata": nn.spec.Tensor(routing.get_metadata_shape(1), "int32"),
    }
    module, _ = experts.export_tvm({"forward": spec})
    calls = filter(None, map(parse_placeholder, get_bound_values(module["forward"])))
    expected = MatmulPlaceholder(LinearOp(MatrixFormat(32, 128, 3, 64), routing=routing))
    assert [placeholder for placeholder, _ in calls] == [expected]


def test_fusion_reduces_decoder_layer_to_four_matmuls_and_qk_norm():
    architecture = Architecture(64, 96, 1, 2, 1, 32, 50, 128, qkv_bias=True, qk_norm=True)
    decoder = Decoder(architecture, Scheme.parse("w3g64"))
    with A100:
        module, _ = decoder.export_tvm(decoder.get_export_spec())
    names = get_callee_names(fuse_quantized_matmuls(module, A100)["decode"])
    names = [name for name in names if name != "relax.reshape"]
    assert [name.removeprefix("omniquant_").removesuffix("_one_token") for name in names[1:]] == [
        "norm_w3_128x64_bias",
        "qk_norm",
        "relax.call_dps_packed",
        "w3_64x64_residual",
        "norm_w3_192x64_silu",
        "w3_64x96_residual",
        "norm_w4_50x64",
    ]


@pytest.mark.parametrize(
    ("activate", "weight_offset", "expected_names"),
    [
        (nn.op.gelu, 0, ["omniquant_layer_norm_w4_48x64_bias_ungated_gelu"]),
        (
            lambda x: nn.op.square(nn.op.relu(x)),
            1,
            ["relax.add", "relax.nn.layer_norm", "omniquant_w4_48x64_bias_ungated_relu_squared"],
        ),
    ],
)
def test_fusion_takes_activation_and_layer_norm_with_stored_parameters(
    activate, weight_offset, expected_names
):
    class Model(nn.Module):
        def __init__(self):
            self.linear = Linear(MatrixFormat(48, 64, 4, 32), "float16", bias=True)
            self.norm = nn.LayerNorm(64, dtype="float16")

        def forward(self, x):
            weight = self.norm.weight + weight_offset if weight_offset else self.norm.weight
            return activate(self.linear(nn.op.layer_norm(x, 64, weight, self.norm.bias)))

    module, _ = Model().export_tvm({"forward": {"x": nn.spec.Tensor(["tokens", 64], "float16")}})
    assert get_callee_names(fuse_quantized_matmuls(module, HOST)["forward"]) == expected_names


class RelaxOps:
    split_halves = staticmethod(lambda x: nn.op.split(x, 2, axis=-1))
    silu = staticmethod(nn.op.silu)


class NumPyOps:
    split_halves = staticmethod(lambda x: np.split(x, 2, axis=-1))
    silu = staticmethod(lambda x: x / (1 + np.exp(-x)))


def activate_second_half(ops, x, linear_a, linear_b, norm):
    up, gate = ops.split_halves(linear_a(x))
    return ops.silu(gate) * up


def use_gate_twice(ops, x, linear_a, linear_b, norm):
    gate, up = ops.split_halves(linear_a(x))
    return ops.silu(gate) * up + gate


def use_norm_as_residual(ops, x, linear_a, linear_b, norm):
    normalized = norm(x)
    return linear_a(normalized) + normalized


def add_two_matmuls(ops, x, linear_a, linear_b, norm):
    return linear_a(x) + linear_b(x)


def share_norm(ops, x, linear_a, linear_b, norm):
    normalized = norm(x)
    return linear_a(normalized) + linear_b(normalized) + x


def add_matmul_to_itself(ops, x, linear_a, linear_b, norm):
    y = linear_a(x)
    return y + y


def activate_before_gate(ops, x, linear_a, linear_b, norm):
    gate, up = ops.split_halves(ops.silu(linear_a(x)))
    return ops.silu(gate) * up


# Each graph resembles a fusion pattern, but must not be fused completely.
GRAPHS = [
    activate_second_half,
    activate_before_gate,
    use_gate_twice,
    use_norm_as_residual,
    add_two_matmuls,
    share_norm,
    add_matmul_to_itself,
]


@pytest.fixture(scope="module")
def vm():
    """One function for each of ``GRAPHS``, in one module so that they share kernels."""

    class Model(nn.Module):
        def __init__(self):
            self.a, self.b = (
                Linear(MatrixFormat.make_float_format(64, 64), "float16") for _ in range(2)
            )
            self.norm = nn.RMSNorm(64, -1, 1e-5, bias=False, dtype="float16")

    def make_method(graph):
        return lambda self, x: graph(RelaxOps, x, self.a, self.b, self.norm)

    for graph in GRAPHS:
        setattr(Model, graph.__name__, make_method(graph))
    spec = {graph.__name__: {"x": nn.spec.Tensor(["tokens", 64], "float16")} for graph in GRAPHS}
    module, _ = Model().export_tvm(spec)
    return relax.VirtualMachine(
        relax.build(fuse_quantized_matmuls(module, HOST), HOST), tvm_core.cpu()
    )


@pytest.mark.parametrize("graph", GRAPHS)
def test_fusion_preserves_result_of_partial_matches(graph, vm):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3, 64)).astype(np.float16)
    norm_weight = rng.normal(size=64).astype(np.float16)
    weight_a, weight_b = rng.normal(0, 1 / 8, (2, 64, 64)).astype(np.float16)
    arrays = [x, pack_floats(weight_a)["words"], pack_floats(weight_b)["words"], norm_weight]
    expected = graph(
        NumPyOps,
        x.astype(np.float64),
        lambda x: x @ weight_a.T,
        lambda x: x @ weight_b.T,
        lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * norm_weight,
    )
    output = vm[graph.__name__](*map(tvm_core.runtime.tensor, arrays)).numpy()
    np.testing.assert_allclose(output, expected, atol=0.02)
