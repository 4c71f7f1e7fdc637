"""The RMSNorm of each query and key head of a fused QKV tensor (as in Qwen3), in one kernel."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tvm.relax.frontend import nn

from tvm_schedules.cpu import vectors
from tvm_schedules.ops.placeholder import StandalonePlaceholder
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    broadcast,
    build_prim_func,
    cast,
    declare_parameter,
    emit_kernel_body,
    emit_shared_memory_barrier,
    get_lane_count,
    make_constant,
    make_size_variable,
    sum_exprs,
)
from tvm_schedules.versions import PrimFunc, T, Target, tirx

_MAX_GPU_THREADS = 32


@dataclass(frozen=True)
class BaseQKNorm(StandalonePlaceholder):
    """The signature of a kernel that normalizes the queries and keys, and copies the values."""

    query_heads: int
    kv_heads: int
    head_dim: int
    eps: float
    dtype: str
    one_token: bool
    """Whether the batch size and the sequence length are both fixed at 1."""

    def __call__(self, qkv: nn.Tensor, q_weight: nn.Tensor, k_weight: nn.Tensor) -> nn.Tensor:
        """Normalizes ``qkv`` [batch, tokens, heads, head_dim] with two weight vectors."""
        return self.emit_call([qkv, q_weight, k_weight], (qkv.shape, self.dtype))

    def build_function(self, target: Target) -> PrimFunc:
        """Returns the kernel ``(qkv, q_weight, k_weight, output)``."""
        return build_prim_func(partial(self._emit, target))

    @property
    def _head_count(self) -> int:
        return self.query_heads + 2 * self.kv_heads

    @property
    def _weight_sizes(self) -> tuple[int, int]:
        """The lengths of ``q_weight`` and ``k_weight``."""
        raise NotImplementedError

    def _emit_body(self, target: Target, arrays: list[Array], token_count: Expr) -> None:
        """Emits the computation on ``arrays``, which are the kernel's parameters in order."""
        raise NotImplementedError

    def _emit(self, target: Target) -> None:
        token_dims = [
            1 if self.one_token else make_size_variable(name, "int64")
            for name in ("batch", "tokens")
        ]
        qkv_shape = (*token_dims, self._head_count, self.head_dim)
        buffers = [
            declare_parameter("qkv", qkv_shape, self.dtype),
            declare_parameter("q_weight", (self._weight_sizes[0],), self.dtype),
            declare_parameter("k_weight", (self._weight_sizes[1],), self.dtype),
            declare_parameter("output", qkv_shape, self.dtype),
        ]
        with emit_kernel_body():
            arrays = [Array.view(buffer) for buffer in buffers]
            self._emit_body(target, arrays, math.prod(token_dims))


@dataclass(frozen=True)
class QKNorm(BaseQKNorm):
    """Normalizes each query and key head, with two weights [head_dim]."""

    name: ClassVar[str] = "omniquant_qk_norm"

    @property
    def _weight_sizes(self) -> tuple[int, int]:
        return self.head_dim, self.head_dim

    def _emit_body(self, target: Target, arrays: list[Array], token_count: Expr) -> None:
        row_count = token_count * self._head_count
        row_count = row_count if self.one_token else cast(row_count, "int32")
        (self._emit_cpu if target.kind.name == "llvm" else self._emit_gpu)(arrays, row_count)

    def _emit_cpu(self, arrays: list[Array], row_count: Expr) -> None:
        qkv, lanes = arrays[0], math.gcd(self.head_dim, vectors.LANES)
        with (T.serial if self.one_token else T.parallel)(row_count) as row:
            columns = list(range(0, self.head_dim, lanes))
            values = [
                bind_value(qkv.load_floats(row * self.head_dim + column, lanes))
                for column in columns
            ]
            sum_of_squares = vectors.sum_lanes(sum_exprs([x * x for x in values]))
            self._store_row(arrays, row, columns, values, sum_of_squares)

    def _emit_gpu(self, arrays: list[Array], row_count: Expr) -> None:
        qkv, thread_count = arrays[0], math.gcd(self.head_dim, _MAX_GPU_THREADS)
        with (
            T.launch_thread("blockIdx.x", row_count) as row,
            T.launch_thread("threadIdx.x", thread_count) as thread,
        ):
            partial_sums = Array.allocate(thread_count, "float32", "shared")
            columns = [start + thread for start in range(0, self.head_dim, thread_count)]
            values = [
                bind_value(qkv.load_floats(row * self.head_dim + column)) for column in columns
            ]
            partial_sums[thread] = sum_exprs([x * x for x in values])
            emit_shared_memory_barrier()
            sum_of_squares = sum_exprs([partial_sums[index] for index in range(thread_count)])
            self._store_row(arrays, row, columns, values, sum_of_squares)

    def _store_row(
        self,
        arrays: list[Array],
        row: Expr,
        columns: list[Expr],
        values: list[Expr],
        sum_of_squares: Expr,
    ) -> None:
        """Scales and stores ``values``, which start at ``columns`` of one head of one token."""
        _, q_weight, k_weight, output = arrays
        lanes = get_lane_count(values[0])
        mean_square = sum_of_squares * (1 / self.head_dim)
        inverse_rms = bind_value(broadcast(tirx.rsqrt(mean_square + self.eps), lanes))
        head = row % self._head_count
        is_query, is_value = head < self.query_heads, head >= self.query_heads + self.kv_heads
        for column, x in zip(columns, values, strict=True):
            weights = [
                bind_value(array.load_floats(column, lanes)) for array in (q_weight, k_weight)
            ]
            scale = tirx.Select(is_query, *weights) * inverse_rms
            scale = tirx.Select(is_value, make_constant(1, "float32", lanes), scale)
            output.store_floats(row * self.head_dim + column, x * scale)
