"""The gated delta layer of Qwen3.5, from its input projections to its output projection.

For each token, a value head with the state matrix S [key_dim, value_dim] computes::

    q, k, v = silu(causal_convolution(projection))         q and k are then L2-normalized
    S       = decay * S
    S       = S + outer(k, beta * (v - k @ S))
    output  = rms_norm(q @ S / sqrt(key_dim)) * silu(z)

See Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024). One block processes all tokens of
one value head of one sequence. On a GPU, a thread keeps one column of S in registers meanwhile. On
a CPU, a block is one thread, which loops over vectors of columns. ``causal_conv.py`` describes how
sequences and their states are passed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tvm.relax.frontend import nn

from tvm_schedules.cpu import vectors
from tvm_schedules.layout import ceil_div
from tvm_schedules.ops.placeholder import StandalonePlaceholder
from tvm_schedules.portable.causal_conv import CausalConvolution, get_vector_lanes, load_token_range
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_opaque,
    bind_value,
    broadcast,
    build_prim_func,
    cast,
    declare_parameter,
    emit_if,
    emit_kernel_body,
    emit_shared_memory_barrier,
    get_lane_count,
    make_constant,
    make_size_variable,
)
from tvm_schedules.versions import PrimFunc, T, Target, emit_unrolled_for, tirx

_L2_NORM_EPS = 1e-6


@dataclass(frozen=True)
class GatedDeltaRule(StandalonePlaceholder):
    """The convolution, the recurrence and the gated norm of a gated delta layer."""

    name: ClassVar[str] = "omniquant_gated_delta_rule"
    key_heads: int
    value_heads: int
    """A multiple of ``key_heads``. Consecutive value heads share a query and key head."""
    key_dim: int
    value_dim: int
    kernel_size: int
    eps: float
    """The epsilon of the output's RMSNorm."""
    dtype: str

    @property
    def value_size(self) -> int:
        """The number of channels of v, of z and of the output."""
        return self.value_heads * self.value_dim

    @property
    def channel_count(self) -> int:
        """The number of convolved channels: those of q, k and v."""
        return 2 * self.key_heads * self.key_dim + self.value_size

    @property
    def state_size(self) -> int:
        """The number of float32 values in one sequence's state, which starts as zeros.

        It has the matrices, in a layout that depends on the target, then the convolution's history.
        """
        return self.key_dim * self.value_size + (self.kernel_size - 1) * self.channel_count

    def __call__(
        self,
        projection: nn.Tensor,
        gate_logits: nn.Tensor,
        weights: Sequence[nn.Tensor],
        last_indices: nn.Tensor,
        state: nn.Tensor,
    ) -> tuple[nn.Tensor, nn.Tensor]:
        """Returns the output [batch, length, value_size] and the next state.

        Args:
            projection: q, k, v and z, [batch, length, channel_count + value_size].
            gate_logits: b and a, float32 [batch, length, 2 * value_heads]. ``beta`` is
                ``sigmoid(b)``, and ``decay`` is ``exp(-exp(a_log) * softplus(a + dt_bias))``.
            weights: The convolution's [channel_count, 1, kernel_size], the norm's [value_dim], and
                float32 ``a_log`` and ``dt_bias``, [value_heads] each.
            last_indices: int32 [sequences], into the ``batch * length`` tokens.
            state: float32 [sequences, state_size].
        """
        output_type = (*projection.shape[:2], self.value_size), self.dtype
        inputs = [projection, gate_logits, *weights, last_indices, state]
        output, new_state = self.emit_call(inputs, output_type, (state.shape, "float32"))
        return output, new_state

    def build_function(self, target: Target) -> PrimFunc:
        """Returns the kernel, which takes the tensors of ``__call__`` and then its results."""
        return build_prim_func(partial(self._emit, target))

    def _emit(self, target: Target) -> None:
        batch, length, sequences = (
            make_size_variable(name, "int64") for name in ("batch", "length", "sequences")
        )
        signature = {
            "projection": ((batch, length, self.channel_count + self.value_size), self.dtype),
            "gate_logits": ((batch, length, 2 * self.value_heads), "float32"),
            "conv_weight": ((self.channel_count, 1, self.kernel_size), self.dtype),
            "norm_weight": ((self.value_dim,), self.dtype),
            "a_log": ((self.value_heads,), "float32"),
            "dt_bias": ((self.value_heads,), "float32"),
            "last_indices": ((sequences,), "int32"),
            "state": ((sequences, self.state_size), "float32"),
            "output": ((batch, length, self.value_size), self.dtype),
            "new_state": ((sequences, self.state_size), "float32"),
        }
        buffers = {name: declare_parameter(name, *spec) for name, spec in signature.items()}
        with emit_kernel_body():
            arrays = {name: Array.view(buffer) for name, buffer in buffers.items()}
            block_count = cast(sequences, "int32") * self.value_heads
            lanes = get_vector_lanes(target, self.key_dim, self.value_dim)
            with _launch_blocks(target, block_count, self.value_dim, lanes) as block:
                _ValueHead(self, arrays, block).emit_all_tokens()


@dataclass(frozen=True)
class _Block:
    """The threads that cooperate on one head. ``thread`` is None on a CPU."""

    index: Expr
    thread: Expr
    thread_count: int
    lanes: int

    @property
    def is_cpu(self) -> bool:
        return self.thread is None

    @contextmanager
    def distribute(self, count: int) -> Iterator[Expr]:
        """Distributes ``count`` elements over the threads; yields the first of ``lanes``."""
        if self.is_cpu:
            with T.serial(count // self.lanes) as vector:
                yield vector * self.lanes
            return
        with emit_unrolled_for(ceil_div(count, self.thread_count)) as step:
            index = step * self.thread_count + self.thread
            with emit_if(count % self.thread_count == 0 or index < count):
                yield index

    def iterate(self, count: int) -> AbstractContextManager[Expr]:
        """Opens a loop that each thread runs in full. On a GPU, its index can select a register."""
        return T.serial(count) if self.is_cpu else emit_unrolled_for(count)

    def allocate(self, size: int, scope: str) -> Array:
        """Allocates float32 values, in the ``scope`` "shared" or "local" on a GPU."""
        return Array.allocate(size, "float32", "global" if self.is_cpu else scope)

    def synchronize(self) -> None:
        if not self.is_cpu:
            emit_shared_memory_barrier()

    def compute_sums(
        self, count: int, lanes: int, term_count: int, get_terms: Callable[[Expr], list[Expr]]
    ) -> list[Expr]:
        """Sums each of the ``term_count`` results of ``get_terms`` over ``count`` indices."""
        sums = [self.allocate(lanes, "local") for _ in range(term_count)]
        for total in sums:
            total[0] = make_constant(0, "float32", lanes)
        with self.iterate(count) as index:
            for total, term in zip(sums, get_terms(index), strict=True):
                total[0] = total.load(0, lanes) + term
        return [bind_value(total.load(0, lanes)) for total in sums]

    def compute_silu(self, x: Expr) -> Expr:
        exp = vectors.exp if self.is_cpu else tirx.exp
        return x / (exp(x * -1.0) + make_constant(1, "float32", get_lane_count(x)))


@contextmanager
def _launch_blocks(
    target: Target, block_count: Expr, thread_count: int, lanes: int
) -> Iterator[_Block]:
    if target.kind.name == "llvm":
        with T.parallel(block_count) as index:
            yield _Block(index, None, 1, lanes)
        return
    with (
        T.launch_thread("blockIdx.x", block_count) as index,
        T.launch_thread("threadIdx.x", thread_count) as thread,
    ):
        yield _Block(index, thread, thread_count, lanes)


class _ValueHead:
    """Emits the work of ``block``: one value head of one sequence."""

    def __init__(self, op: GatedDeltaRule, arrays: dict[str, Array], block: _Block) -> None:
        self._op, self._arrays, self._block = op, arrays, block
        sequence, self._head = block.index // op.value_heads, block.index % op.value_heads
        self._start, self._token_count = load_token_range(arrays["last_indices"], sequence)
        matrix_offset = sequence * op.state_size + self._head * op.key_dim * op.value_dim
        history_offset = sequence * op.state_size + op.key_dim * op.value_size
        self._old_matrix = arrays["state"].with_offset(matrix_offset)
        self._new_matrix = arrays["new_state"].with_offset(matrix_offset)
        self._new_history = arrays["new_state"].with_offset(history_offset)
        self._convolution = CausalConvolution(
            arrays["conv_weight"],
            arrays["state"].with_offset(history_offset),
            self._load_projection,
            block.lanes,
        )
        self._qkv_size = 2 * op.key_dim + op.value_dim
        self._qkv = block.allocate(self._qkv_size, "shared")
        self._outputs = block.allocate(op.value_dim, "shared")
        self._matrix = self._new_matrix if block.is_cpu else block.allocate(op.key_dim, "local")

    def emit_all_tokens(self) -> None:
        op, block = self._op, self._block
        with block.distribute(op.value_dim) as column, block.iterate(op.key_dim) as row:
            value = self._old_matrix.load(self._get_stored_index(row, column), block.lanes)
            self._matrix[self._get_working_index(row, column)] = value
        with T.serial(self._token_count) as position:
            with block.distribute(self._qkv_size) as index:
                value = self._convolution.compute_output(position, self._get_channel(index))
                self._qkv[index] = block.compute_silu(value)
            decay, beta = self._compute_gates(position)
            block.synchronize()
            self._emit_recurrence(decay, beta)
            block.synchronize()
            self._emit_gated_norm(position)
        if not block.is_cpu:
            with block.iterate(op.key_dim) as row:
                self._new_matrix[self._get_stored_index(row, block.thread)] = self._matrix[row]
        # The first of the value heads that share a key head stores the history of q and k.
        is_first = self._head % (op.value_heads // op.key_heads) == 0
        with (
            block.distribute(self._qkv_size) as index,
            emit_if(tirx.any(is_first, index >= 2 * op.key_dim)),
        ):
            channel = self._get_channel(index)
            self._convolution.store_history(self._new_history, self._token_count, channel)

    def _get_stored_index(self, row: Expr, column: Expr) -> Expr:
        """A CPU's vectors of columns are contiguous. A GPU's threads read a row together."""
        if self._block.is_cpu:
            return column * self._op.key_dim + row * self._block.lanes
        return row * self._op.value_dim + column

    def _get_working_index(self, row: Expr, column: Expr) -> Expr:
        return self._get_stored_index(row, column) if self._block.is_cpu else row

    def _get_channel(self, index: Expr) -> Expr:
        """Maps an index into this head's concatenated q, k and v to a channel of the projection."""
        op = self._op
        key_head = self._head // (op.value_heads // op.key_heads)
        key_channel = (index // op.key_dim * op.key_heads + key_head) * op.key_dim
        value_channel = 2 * (op.key_heads - 1) * op.key_dim + self._head * op.value_dim + index
        is_value = index >= 2 * op.key_dim
        return bind_opaque(tirx.Select(is_value, value_channel, key_channel + index % op.key_dim))

    def _load_projection(self, position: Expr, channel: Expr) -> Expr:
        offset = (self._start + position) * (self._op.channel_count + self._op.value_size) + channel
        return self._arrays["projection"].load_floats(offset, self._block.lanes)

    def _compute_gates(self, position: Expr) -> tuple[Expr, Expr]:
        """Returns the scalars ``decay`` and ``beta``."""
        arrays, head, head_count = self._arrays, self._head, self._op.value_heads
        offset = (self._start + position) * 2 * head_count + head
        step = bind_value(arrays["gate_logits"][offset + head_count] + arrays["dt_bias"][head])
        softplus = tirx.max(step, 0.0) + tirx.log(tirx.exp(tirx.abs(step) * -1.0) + 1.0)
        decay = tirx.exp(tirx.exp(arrays["a_log"][head]) * softplus * -1.0)
        beta = 1.0 / (tirx.exp(arrays["gate_logits"][offset] * -1.0) + 1.0)
        return bind_value(decay), bind_value(beta)

    def _emit_recurrence(self, decay: Expr, beta: Expr) -> None:
        """Updates the matrix, and stores ``q @ S`` before its norm.

        The L2 norms of q and k are applied as scalars. With ``q @ S_new = decay * (q @ S) +
        (q @ k) * update``, one pass over the old matrix gives both of its products.
        """
        op, block, qkv, lanes = self._op, self._block, self._qkv, self._block.lanes

        def get_products(row: Expr) -> list[Expr]:
            query, key = bind_value(qkv[row]), bind_value(qkv[op.key_dim + row])
            return [query * query, key * key, query * key]

        query_square, key_square, query_key = block.compute_sums(op.key_dim, 1, 3, get_products)
        query_scale = tirx.rsqrt(query_square + _L2_NORM_EPS) * op.key_dim**-0.5
        key_scale = tirx.rsqrt(key_square + _L2_NORM_EPS)
        decay, beta, query_key, query_scale, key_scale = (
            bind_value(broadcast(scalar, lanes))
            for scalar in (decay, beta, query_key, query_scale, key_scale)
        )
        with block.distribute(op.value_dim) as column:

            def load_row(row: Expr) -> Expr:
                return self._matrix.load(self._get_working_index(row, column), lanes)

            def get_row_products(row: Expr) -> list[Expr]:
                return [load_row(row) * broadcast(qkv[i + row], lanes) for i in (0, op.key_dim)]

            query_row, key_row = block.compute_sums(op.key_dim, lanes, 2, get_row_products)
            value = qkv.load(2 * op.key_dim + column, lanes)
            update = bind_opaque(beta * key_scale * (value - decay * key_scale * key_row))
            with block.iterate(op.key_dim) as row:
                key = broadcast(qkv[op.key_dim + row], lanes)
                self._matrix[self._get_working_index(row, column)] = (
                    decay * load_row(row) + key * update
                )
            self._outputs[column] = (decay * query_row + query_key * update) * query_scale

    def _emit_gated_norm(self, position: Expr) -> None:
        op, block, outputs, lanes = self._op, self._block, self._outputs, self._block.lanes
        (square,) = block.compute_sums(op.value_dim, 1, 1, lambda i: [outputs[i] * outputs[i]])
        inverse_rms = bind_value(broadcast(tirx.rsqrt(square * (1 / op.value_dim) + op.eps), lanes))
        with block.distribute(op.value_dim) as column:
            channel = self._head * op.value_dim + column
            gate = bind_value(self._load_projection(position, op.channel_count + channel))
            weight = self._arrays["norm_weight"].load_floats(column, lanes)
            value = outputs.load(column, lanes) * inverse_rms * weight * block.compute_silu(gate)
            offset = (self._start + position) * op.value_size + channel
            self._arrays["output"].store_floats(offset, value)
