"""Times third-party matmul kernels in the same way as ``omniquant.benchmark.timing``."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from omniquant.benchmark.timing import count_weight_copies, measure_median_seconds
from omniquant.errors import OmniQuantError

Layer = Callable[[torch.Tensor], torch.Tensor]

_GROUP_SIZE = 128
# Detects only a wrong call. It is loose because Humming quantizes the weights again.
_MAX_RELATIVE_ERROR = 0.2


@dataclass(frozen=True)
class _IntegerWeights:
    """``(qweight - 2**(bits - 1)) * scales``, which is exact in float16 and in bfloat16."""

    bits: int
    qweight: torch.Tensor
    """[out_features, in_features]"""
    scales: torch.Tensor
    """[out_features, in_features // _GROUP_SIZE]"""

    @classmethod
    def make_random(
        cls, bits: int, out_features: int, in_features: int, device: str
    ) -> "_IntegerWeights":
        qweight = torch.randint(
            2**bits, (out_features, in_features), dtype=torch.uint8, device=device
        )
        scales = torch.randint(1, 5, (out_features, in_features // _GROUP_SIZE), device=device)
        return cls(bits, qweight, scales / 1024)

    def dequantize(self) -> torch.Tensor:
        centered = self.qweight.float() - 2 ** (self.bits - 1)
        return centered * self.scales.repeat_interleave(_GROUP_SIZE, dim=1)


def _make_cublas_layer(weights: _IntegerWeights) -> Layer:
    return partial(torch.nn.functional.linear, weight=weights.dequantize().half())


def _make_tinygemm_layer(weights: _IntegerWeights) -> Layer:
    """tinygemm dequantizes as ``(qweight - 8) * scale + offset``, and supports only bfloat16."""
    scales = weights.scales.t()
    qparams = torch.stack([scales, torch.zeros_like(scales)], dim=-1).bfloat16().contiguous()
    if not weights.qweight.is_cuda:
        packed = torch._convert_weight_to_int4pack_for_cpu(weights.qweight.int(), 1)
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, _GROUP_SIZE, qparams)
    nibble_pairs = weights.qweight[:, ::2] << 4 | weights.qweight[:, 1::2]
    packed = torch._convert_weight_to_int4pack(nibble_pairs.contiguous(), 8)
    return lambda x: torch._weight_int4pack_mm(x, packed, _GROUP_SIZE, qparams)


def _make_gemlite_layer(weights: _IntegerWeights) -> Layer:
    from gemlite import DType, GemLiteLinear

    out_features, in_features = weights.qweight.shape
    layer = GemLiteLinear(
        4, _GROUP_SIZE, in_features, out_features, input_dtype=DType.FP16, output_dtype=DType.FP16
    )
    scales = weights.scales.half().reshape(-1, 1)
    layer.pack(weights.qweight, scales, torch.full_like(scales, 8), None)
    return layer


def _make_humming_layer(weights: _IntegerWeights) -> Layer:
    from humming.layer import HummingLayer

    out_features, in_features = weights.qweight.shape
    config = {"dtype": f"uint{weights.bits}", "group_size": _GROUP_SIZE, "has_zero_point": True}
    layer = HummingLayer(
        shape_n=out_features, shape_k=in_features, weight_config=config, torch_dtype=torch.float16
    ).cuda()
    layer.load_from_unquantized(weights.dequantize().half())
    layer.transform()
    return layer


# Name: (layer factory, activation dtype, bits per weight).
_BASELINES: dict[str, tuple[Callable[[_IntegerWeights], Layer], torch.dtype, int]] = {
    "cublas": (_make_cublas_layer, torch.float16, 16),
    "tinygemm": (_make_tinygemm_layer, torch.bfloat16, 4),
    "gemlite": (_make_gemlite_layer, torch.float16, 4),
    **{f"humming-w{bits}": (_make_humming_layer, torch.float16, bits) for bits in (4, 3, 2)},
}


@torch.no_grad()
def time_baseline(
    name: str,
    matrix_shapes: Mapping[str, tuple[int, int]],
    token_counts: Sequence[int],
    device: str,
    layer_count: int,
) -> dict[str, list[float]]:
    """Returns, for each of ``matrix_shapes``, the seconds per call at each of ``token_counts``.

    Args:
        name: "cublas", "tinygemm", "gemlite", "humming-w4", "humming-w3" or "humming-w2".
        matrix_shapes: The ``(out_features, in_features)`` of each matrix, by name.
        token_counts: The batch sizes to time.
        device: A torch device name.
        layer_count: The model's block count, which limits the number of weight copies.

    Raises:
        OmniQuantError: The baseline's output is wrong.
    """
    make_layer, dtype, bits = _BASELINES[name]
    seconds: dict[str, list[float]] = {}
    for role, (out_features, in_features) in matrix_shapes.items():
        weights = _IntegerWeights.make_random(min(bits, 4), out_features, in_features, device)
        copy_count = count_weight_copies(out_features * in_features * bits // 8, layer_count)
        layers = [make_layer(weights) for _ in range(copy_count)]
        seconds[role] = []
        for token_count in token_counts:
            x = torch.randn(token_count, in_features, device=device).to(dtype)
            expected = x.float() @ weights.dequantize().t()
            error = (layers[0](x) - expected).abs().max() / expected.abs().max()
            if not error < _MAX_RELATIVE_ERROR:
                raise OmniQuantError(
                    f"{name} has a relative error of {float(error):.2g} on {role}; "
                    "check whether its API has changed."
                )
            seconds[role].append(_time_layers(layers, x) / copy_count)
    return seconds


def _time_layers(layers: Sequence[Layer], x: torch.Tensor) -> float:
    """Returns the total seconds of calling each of ``layers`` once."""

    def call_all() -> None:
        for layer in layers:
            layer(x)

    if not x.is_cuda:
        return measure_median_seconds(call_all, lambda: None)
    call_all()  # JIT compilation and autotuning must finish before the capture.
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call_all()
    return measure_median_seconds(graph.replay, torch.cuda.synchronize)
