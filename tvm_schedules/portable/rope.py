"""RoPE with arbitrary frequencies, for models whose RoPE TVM's KV cache cannot compute."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tvm.relax.frontend import nn

from tvm_schedules.ops.attention import QueryScale
from tvm_schedules.ops.placeholder import StandalonePlaceholder
from tvm_schedules.tir import paged_kv_args
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    build_prim_func,
    cast,
    declare_parameter,
    emit_kernel_body,
    emit_parallel_for,
    make_size_variable,
)
from tvm_schedules.versions import PrimFunc, T, Target, tirx


def compute_query_scale(scale: QueryScale, position: Expr) -> Expr:
    """Emits the float32 factor of the query at the int32 ``position``."""
    period_count = cast(tirx.truncdiv(position + scale.offset, scale.period), "float32")
    return bind_value(1 + scale.beta * tirx.log(1 + period_count))


@dataclass(frozen=True)
class FusedQKVRope(StandalonePlaceholder):
    """Applies RoPE to the query and key heads of a fused QKV tensor, and copies the value heads."""

    name: ClassVar[str] = "omniquant_rotate"
    query_heads: int
    kv_heads: int
    head_dim: int
    pair_count: int
    """Channel i rotates with i + pair_count. Channels from 2 * pair_count on are copied."""
    magnitude: float
    """The factor of the cosines and sines."""
    dtype: str
    query_scale: QueryScale | None = None

    def __call__(self, qkv: nn.Tensor, positions: nn.Tensor, frequencies: nn.Tensor) -> nn.Tensor:
        """Returns the rotated tensor, in the shape of ``qkv``.

        Args:
            qkv: [batch, length, query_heads + 2 * kv_heads, head_dim].
            positions: int32 [batch * length].
            frequencies: The angle per position of each pair in radians, float32 [pair_count].
        """
        return self.emit_call([qkv, positions, frequencies], (qkv.shape, self.dtype))

    def build_function(self, target: Target) -> PrimFunc:
        """Returns the kernel ``(qkv, positions, frequencies, output)``."""
        return build_prim_func(partial(self._emit, target))

    def _emit(self, target: Target) -> None:
        batch, length = (make_size_variable(name, "int64") for name in ("batch", "length"))
        head_count, half_dim = self.query_heads + 2 * self.kv_heads, self.head_dim // 2
        shape = (batch, length, head_count, self.head_dim)
        buffers = (
            declare_parameter("qkv", shape, self.dtype),
            paged_kv_args.declare_indices("positions"),
            declare_parameter("frequencies", (self.pair_count,), "float32"),
            declare_parameter("output", shape, self.dtype),
        )
        with emit_kernel_body():
            qkv, positions, frequencies, output = map(Array.view, buffers)
            with emit_parallel_for(cast(batch * length, "int32") * half_dim, target) as index:
                token, pair = index // half_dim, index % half_dim
                is_rotary = pair < self.pair_count
                frequency = frequencies[tirx.min(pair, self.pair_count - 1)]
                angle = bind_value(cast(positions[token], "float32") * frequency)
                cos, sin = (bind_value(f(angle) * self.magnitude) for f in (tirx.cos, tirx.sin))
                start = token * head_count * self.head_dim + tirx.Select(is_rotary, pair, 2 * pair)
                stride = bind_value(tirx.Select(is_rotary, self.pair_count, 1))
                if self.query_scale:
                    query_scale = compute_query_scale(self.query_scale, positions[token])
                with T.serial(head_count) as head:
                    offset = bind_value(start + head * self.head_dim)
                    x = bind_value(qkv.load_floats(offset))
                    y = bind_value(qkv.load_floats(offset + stride))
                    if self.query_scale:
                        scale = tirx.Select(head < self.query_heads, query_scale, 1.0)
                        x, y = bind_value(x * scale), bind_value(y * scale)
                    rotates = tirx.all(is_rotary, head < head_count - self.kv_heads)
                    output.store_floats(offset, tirx.Select(rotates, x * cos - y * sin, x))
                    output.store_floats(offset + stride, tirx.Select(rotates, y * cos + x * sin, y))
