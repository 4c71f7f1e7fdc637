"""The causal depthwise convolution of recurrent layers, and LFM2's gated convolution.

A recurrent kernel processes the concatenated tokens of several sequences. ``last_indices`` has the
index of each sequence's last token. The kernel reads one row of float32 state for each sequence,
and writes the next state to another tensor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tvm.relax.frontend import nn

from tvm_schedules.cpu import vectors
from tvm_schedules.layout import ceil_div
from tvm_schedules.ops.placeholder import StandalonePlaceholder
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_opaque,
    bind_value,
    build_prim_func,
    cast,
    declare_parameter,
    emit_if,
    emit_kernel_body,
    emit_parallel_for,
    make_size_variable,
    sum_exprs,
)
from tvm_schedules.versions import PrimFunc, T, Target, tirx

_TOKENS_PER_THREAD = 4


def get_vector_lanes(target: Target, *sizes: int) -> int:
    """Returns the adjacent channels that a thread processes at once. It divides all ``sizes``."""
    return math.gcd(vectors.LANES, *sizes) if target.kind.name == "llvm" else 1


def load_token_range(last_indices: Array, sequence: Expr) -> tuple[Expr, Expr]:
    """Returns the index of the first token of ``sequence``, and its number of tokens."""
    previous_end = last_indices[tirx.max(sequence - 1, 0)] + 1
    start = bind_opaque(tirx.Select(sequence > 0, previous_end, 0))
    return start, bind_opaque(last_indices[sequence] + 1 - start)


@dataclass(frozen=True)
class CausalConvolution:
    """Emits the convolution of one sequence, ``lanes`` adjacent channels at a time."""

    weight: Array
    """[channel_count, 1, kernel_size]. The last tap multiplies the current token."""
    history: Array
    """The inputs of the earlier calls' last tokens, [kernel_size - 1, channel_count]."""
    load_input: Callable[[Expr, Expr], Expr]
    """Maps a position among this call's tokens and a channel to the float32 input."""
    lanes: int

    def compute_output(self, position: Expr, channel: Expr) -> Expr:
        """Returns the float32 output at ``position``, which counts this call's tokens from 0."""
        _, kernel_size = self._get_sizes()
        products = [
            self._load_padded_input(position + tap - (kernel_size - 1), channel)
            * self._load_tap(tap, channel)
            for tap in range(kernel_size)
        ]
        return bind_value(sum_exprs(products))

    def store_history(self, new_history: Array, token_count: Expr, channel: Expr) -> None:
        """Stores the history that follows this call's ``token_count`` tokens."""
        channel_count, kernel_size = self._get_sizes()
        with T.serial(kernel_size - 1) as row:
            value = self._load_padded_input(token_count + row - (kernel_size - 1), channel)
            new_history[row * channel_count + channel] = value

    def _get_sizes(self) -> tuple[int, int]:
        channel_count, _, kernel_size = map(int, self.weight.shape)
        return channel_count, kernel_size

    def _load_padded_input(self, position: Expr, channel: Expr) -> Expr:
        """Negative positions are in the history. Both loads are clamped, to avoid a branch."""
        channel_count, kernel_size = self._get_sizes()
        position = bind_opaque(position)
        row = tirx.min(position, -1) + kernel_size - 1
        earlier = bind_value(self.history.load(row * channel_count + channel, self.lanes))
        current = bind_value(self.load_input(tirx.max(position, 0), channel))
        return bind_value(tirx.Select(position < 0, earlier, current))

    def _load_tap(self, tap: int, channel: Expr) -> Expr:
        _, kernel_size = self._get_sizes()
        if self.lanes == 1:
            return self.weight.load_floats(channel * kernel_size + tap)
        gathered = Array.allocate_workspace(self.lanes, "float32")
        with T.serial(self.lanes) as lane:
            gathered[lane] = self.weight.load_floats((channel + lane) * kernel_size + tap)
        return bind_value(gathered.load(0, self.lanes))


@dataclass(frozen=True)
class GatedConvolution(StandalonePlaceholder):
    """Computes ``c * convolution(b * x)`` for the thirds b, c and x of a projection."""

    name: ClassVar[str] = "omniquant_gated_convolution"
    channel_count: int
    kernel_size: int
    dtype: str

    @property
    def state_size(self) -> int:
        """The number of float32 values in one sequence's state, which starts as zeros."""
        return (self.kernel_size - 1) * self.channel_count

    def __call__(
        self, projection: nn.Tensor, weight: nn.Tensor, last_indices: nn.Tensor, state: nn.Tensor
    ) -> tuple[nn.Tensor, nn.Tensor]:
        """Returns the output [batch, length, channel_count] and the next state.

        Args:
            projection: [batch, length, 3 * channel_count].
            weight: [channel_count, 1, kernel_size].
            last_indices: int32 [sequences], into the ``batch * length`` tokens.
            state: float32 [sequences, state_size].
        """
        output_type = (*projection.shape[:2], self.channel_count), self.dtype
        inputs = [projection, weight, last_indices, state]
        output, new_state = self.emit_call(inputs, output_type, (state.shape, "float32"))
        return output, new_state

    def build_function(self, target: Target) -> PrimFunc:
        """Returns the kernel ``(projection, weight, last_indices, state, output, new_state)``."""
        return build_prim_func(partial(self._emit, target))

    def _emit(self, target: Target) -> None:
        batch, length, sequences = (
            make_size_variable(name, "int64") for name in ("batch", "length", "sequences")
        )
        channel_count, lanes = self.channel_count, get_vector_lanes(target, self.channel_count)
        buffers = (
            declare_parameter("projection", (batch, length, 3 * channel_count), self.dtype),
            declare_parameter("weight", (channel_count, 1, self.kernel_size), self.dtype),
            declare_parameter("last_indices", (sequences,), "int32"),
            declare_parameter("state", (sequences, self.state_size), "float32"),
            declare_parameter("output", (batch, length, channel_count), self.dtype),
            declare_parameter("new_state", (sequences, self.state_size), "float32"),
        )
        with emit_kernel_body():
            projection, weight, last_indices, state, output, new_state = map(Array.view, buffers)
            sequence_count, vector_count = cast(sequences, "int32"), channel_count // lanes
            # This many threads share the tokens of one channel of one sequence, round-robin.
            stride = ceil_div(cast(batch * length, "int32"), sequence_count * _TOKENS_PER_THREAD)
            with emit_parallel_for(stride * sequence_count * vector_count, target) as index:
                channel, row = index % vector_count * lanes, bind_opaque(index // vector_count)
                sequence = bind_opaque(row % sequence_count)
                first_position = bind_opaque(row // sequence_count)
                start, token_count = load_token_range(last_indices, sequence)

                def load_third(third: int, position: Expr, channel: Expr) -> Expr:
                    offset = ((start + position) * 3 + third) * channel_count + channel
                    return projection.load_floats(offset, lanes)

                convolution = CausalConvolution(
                    weight,
                    state.with_offset(sequence * self.state_size),
                    lambda *indices: load_third(0, *indices) * load_third(2, *indices),
                    lanes,
                )
                with T.serial((token_count + stride - 1 - first_position) // stride) as step:
                    position = first_position + step * stride
                    value = convolution.compute_output(position, channel)
                    value = value * load_third(1, position, channel)
                    output.store_floats((start + position) * channel_count + channel, value)
                with emit_if(first_position == 0):
                    new_history = new_state.with_offset(sequence * self.state_size)
                    convolution.store_history(new_history, token_count, channel)
