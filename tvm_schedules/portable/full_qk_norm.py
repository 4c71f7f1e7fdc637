"""The RMSNorm of a token's queries and that of its keys, each over all heads (as in OLMo 2)."""

import math
from dataclasses import dataclass
from typing import ClassVar

from tvm_schedules.cpu import vectors
from tvm_schedules.portable.qk_norm import BaseQKNorm
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    broadcast,
    cast,
    emit_if,
    emit_shared_memory_barrier,
    make_constant,
    sum_exprs,
)
from tvm_schedules.versions import T, Target, tirx

_MAX_GPU_THREADS = 256
# The GPU adds the threads' sums in two rounds, with at most this many threads in the first.
_MAX_REDUCING_THREADS = 16


@dataclass(frozen=True)
class FullQKNorm(BaseQKNorm):
    """Normalizes all queries and all keys of a token, with weights [heads * head_dim]."""

    name: ClassVar[str] = "omniquant_full_qk_norm"

    @property
    def _segment_sizes(self) -> tuple[int, int, int]:
        """The number of query, key and value channels of one token."""
        kv_size = self.kv_heads * self.head_dim
        return self.query_heads * self.head_dim, kv_size, kv_size

    @property
    def _weight_sizes(self) -> tuple[int, int]:
        return self._segment_sizes[:2]

    def _emit_body(self, target: Target, arrays: list[Array], token_count: Expr) -> None:
        token_count = token_count if self.one_token else cast(token_count, "int32")
        (self._emit_cpu if target.kind.name == "llvm" else self._emit_gpu)(arrays, token_count)

    def _emit_cpu(self, arrays: list[Array], token_count: Expr) -> None:
        lanes = math.gcd(self._segment_sizes[1], vectors.LANES)
        with (T.serial if self.one_token else T.parallel)(token_count) as token:
            for segment in range(2):
                sums = self._sum_squares(arrays[0], token, segment, 0, lanes, lanes)
                total = vectors.sum_lanes(sums)
                self._store_segment(arrays, token, segment, 0, lanes, lanes, total)
            self._store_segment(arrays, token, 2, 0, lanes, lanes, None)

    def _emit_gpu(self, arrays: list[Array], token_count: Expr) -> None:
        """A block handles one token. Thread t has the channels t, t + thread_count and so on."""
        thread_count = math.gcd(self._segment_sizes[1], _MAX_GPU_THREADS)
        reducer_count = math.gcd(thread_count, _MAX_REDUCING_THREADS)
        with (
            T.launch_thread("blockIdx.x", token_count) as token,
            T.launch_thread("threadIdx.x", thread_count) as thread,
        ):
            thread_sums = Array.allocate(2 * thread_count, "float32", "shared")
            reducer_sums = Array.allocate(2 * reducer_count, "float32", "shared")
            for segment in range(2):
                thread_sums[segment * thread_count + thread] = self._sum_squares(
                    arrays[0], token, segment, thread, thread_count, 1
                )
            emit_shared_memory_barrier()
            with emit_if(thread < reducer_count):
                for segment in range(2):
                    starts = range(segment * thread_count, (segment + 1) * thread_count)
                    reducer_sums[segment * reducer_count + thread] = sum_exprs(
                        [thread_sums[start + thread] for start in starts[::reducer_count]]
                    )
            emit_shared_memory_barrier()
            for segment in range(2):
                start = segment * reducer_count
                total = sum_exprs([reducer_sums[start + index] for index in range(reducer_count)])
                self._store_segment(arrays, token, segment, thread, thread_count, 1, total)
            self._store_segment(arrays, token, 2, thread, thread_count, 1, None)

    def _get_segment_offset(self, token: Expr, segment: int) -> Expr:
        return token * sum(self._segment_sizes) + sum(self._segment_sizes[:segment])

    def _sum_squares(
        self, qkv: Array, token: Expr, segment: int, first: Expr, stride: int, lanes: int
    ) -> Expr:
        """Returns the sums [lanes] over the channels ``first``, ``first + stride`` and so on."""
        zero = make_constant(0, "float32", lanes)
        sums = Array.allocate_filled(1, zero) if lanes == 1 else vectors.Registers([zero])
        offset = self._get_segment_offset(token, segment) + first
        with T.serial(self._segment_sizes[segment] // stride) as index:
            x = bind_value(qkv.load_floats(offset + index * stride, lanes))
            sums[0] += x * x
        return bind_value(sums[0])

    def _store_segment(
        self,
        arrays: list[Array],
        token: Expr,
        segment: int,
        first: Expr,
        stride: int,
        lanes: int,
        sum_of_squares: Expr | None,
    ) -> None:
        """Stores the channels of ``_sum_squares``; without ``sum_of_squares``, unchanged."""
        (qkv, *weights, output), size = arrays, self._segment_sizes[segment]
        offset = self._get_segment_offset(token, segment)
        if sum_of_squares is not None:
            mean_square = sum_of_squares * (1 / size)
            inverse_rms = bind_value(broadcast(tirx.rsqrt(mean_square + self.eps), lanes))
        with T.serial(size // stride) as index:
            channel = first + index * stride
            x = qkv.load_floats(offset + channel, lanes)
            if sum_of_squares is not None:
                x = x * inverse_rms * weights[segment].load_floats(channel, lanes)
            output.store_floats(offset + channel, x)
