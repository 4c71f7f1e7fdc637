"""The device state of one decode step, and the two kernels that fill it.

A CUDA graph freezes the addresses that its kernels receive, but TVM's KV cache moves its page
tables as a sequence grows or forks. Everything that changes between steps is therefore copied into
one tensor at a fixed address. It has a record of 32-bit words for each sequence::

    section      written by                 content
    header       export kernel              the new token's position, and a tag of the page pool
    input        export kernel              the token id or the embedding
    page ids     export kernel              the page of every 16 positions, from position 0 on
    layers       prepare kernel             each layer's cosines, sines, and q and k norm weights
    counters     prepare kernel, attention  the finished splits of each head group
    partials     attention                  each split's unnormalized output, maximum and sum

The export kernel runs before the graph, once for each block depth of the cache. The prepare kernel
is the graph's first. It is no dependent launch, so the page ids and all keys of earlier steps are
complete before any later kernel starts.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate

from tvm_schedules.cuda import ptx
from tvm_schedules.cuda.dependent_launch import DependentLaunch
from tvm_schedules.cuda.tiling import VECTOR_WORDS
from tvm_schedules.layout import ceil_div, count_array_bytes
from tvm_schedules.ops.attention import PAGE_TOKENS, AttentionShape, QueryScale
from tvm_schedules.tir import paged_kv_args
from tvm_schedules.tir.builder import (
    Array,
    Buffer,
    Expr,
    bind_value,
    build_prim_func,
    cast,
    declare_parameter,
    emit_if,
    emit_kernel_body,
    make_size_variable,
)
from tvm_schedules.versions import PrimFunc, T, tirx

MAX_GROUP_HEADS = 8
"""The query heads that one attention block can process: the N of an mma."""
POSITION, POOL_TAG = 0, 1
"""The words of a record's header."""

_INVALID_POSITION = -1
_CACHE_LINE_WORDS = 32
_MAX_SPLIT_COUNT = 32
_THREAD_COUNT = 128


@dataclass(frozen=True)
class DecodeStep:
    """The compile-time parameters of a model's decode step, and the layout of its state."""

    shape: AttentionShape
    layer_count: int
    score_scale: float
    pair_count: int
    """Channel i rotates with i + pair_count. Channels from 2 * pair_count on do not rotate."""
    rope_magnitude: float
    """The factor of the cosines and sines. It does not apply where the frequency is 0."""
    norm_eps: float | None
    """The epsilon of the q and k norms, or None if the model has none."""
    input_shape: tuple[int, ...]
    """The shape of one sequence's input, without the batch dimension."""
    input_dtype: str
    max_context_length: int
    sm_count: int
    query_scale: QueryScale | None = None
    shares_frequencies: bool = False
    """Whether one vector of RoPE frequencies applies to all layers."""
    scaled_layers: tuple[int, ...] | None = None
    """The layers to which ``query_scale`` applies; None for all."""

    @property
    def group_heads(self) -> int:
        """The number of query heads in a head group. They share a KV head and a block."""
        size = self.shape.gqa_group_size
        return max(count for count in range(1, MAX_GROUP_HEADS + 1) if size % count == 0)

    @property
    def group_count(self) -> int:
        """The number of head groups."""
        return self.shape.query_heads // self.group_heads

    @property
    def max_split_count(self) -> int:
        """The largest number of blocks that share one head group's keys: about one for each SM."""
        return max(1, min(self.sm_count // self.group_count, _MAX_SPLIT_COUNT))

    @property
    def partial_words(self) -> int:
        """The size of one head's partial result: its output, its maximum, its sum and padding."""
        return self.shape.head_dim + VECTOR_WORDS

    @property
    def input_words(self) -> int:
        """The size of one sequence's input."""
        return count_array_bytes(self.input_shape, self.input_dtype) // 4

    @property
    def max_page_count(self) -> int:
        """The number of page ids in a record."""
        return ceil_div(self.max_context_length, PAGE_TOKENS)

    @property
    def record_words(self) -> int:
        """The size of one sequence's record."""
        return self._section_offsets["end"]

    def get_offset(self, sequence: Expr, section: str) -> Expr:
        """Returns the offset in the state of ``section`` of the record ``sequence``."""
        return sequence * self.record_words + self._section_offsets[section]

    def get_rotation_offset(self, sequence: Expr, layer: Expr) -> Expr:
        """Returns the offset of a layer's float32 [head_dim / 4, (cos, sin), 2]."""
        return self.get_offset(sequence, "layers") + layer * 2 * self.shape.head_dim

    def get_norm_offset(self, sequence: Expr, layer: Expr) -> Expr:
        """Returns the offset of a layer's 16-bit norm weights [(q, k), head_dim]."""
        return self.get_rotation_offset(sequence, layer) + self.shape.head_dim

    @cached_property
    def _section_offsets(self) -> dict[str, int]:
        sizes = {
            "header": 2,
            "input": self.input_words,
            "page_ids": self.max_page_count,
            "layers": self.layer_count * 2 * self.shape.head_dim,
            "counters": self.group_count,
            "partials": self.max_split_count * self.shape.query_heads * self.partial_words,
            "end": 0,
        }
        aligned = (ceil_div(size, _CACHE_LINE_WORDS) * _CACHE_LINE_WORDS for size in sizes.values())
        return dict(zip(sizes, accumulate(aligned, initial=0), strict=False))


def view_storage(buffer: Buffer, size: Expr, dtype: str) -> Array:
    """Returns ``size`` elements of ``dtype`` at the address of ``buffer``, whatever its shape."""
    return Array(T.decl_buffer((size,), dtype, data=buffer.data))


def get_pool_tag(pages: Array) -> Expr:
    """Returns 32 bits that distinguish the page pool ``pages`` from that of another cache."""
    return cast(ptx.convert_to_integer(pages.get_address(0)) >> 8, "int32")


def launch_export(
    step: DecodeStep,
    table: paged_kv_args.PageTable,
    positions: Array,
    state_buffer: Buffer,
    input_buffer: Buffer,
    is_first_depth: Expr,
    dependent_launch: DependentLaunch,
) -> None:
    """Emits the kernel that copies one block depth's page ids into the state.

    Args:
        step: The layout of the state.
        table: The page table of this depth, with the page pool of layer 0.
        positions: The position of each sequence's new token.
        state_buffer: A view [sequences, ...] of the start of the state.
        input_buffer: A view of the start of the step's input.
        is_first_depth: Whether to reset the headers and copy the input, which is otherwise unused.
        dependent_launch: That of the enclosing function.
    """
    sequence_count = state_buffer.shape[0]
    state = view_storage(state_buffer, sequence_count * step.record_words, "int32")
    inputs = view_storage(input_buffer, sequence_count * step.input_words, "int32")
    item_count = tirx.max(table.page_ids.shape[0], step.input_words)
    with (
        T.launch_thread("blockIdx.x", ceil_div(item_count, _THREAD_COUNT)) as block_index,
        T.launch_thread("blockIdx.y", sequence_count) as sequence,
        T.launch_thread("threadIdx.x", _THREAD_COUNT) as thread_index,
    ):
        dependent_launch.emit_wait()
        index = block_index * _THREAD_COUNT + thread_index
        with emit_if(tirx.all(is_first_depth, index < step.input_words)):
            word = Array.allocate(1, "uint32")
            ptx.load_word(word, inputs.get_address(sequence * step.input_words + index))
            state[step.get_offset(sequence, "input") + index] = cast(word[0], "int32")

        pages = paged_kv_args.SequencePages(table, sequence)
        first_position = bind_value(table.key_positions[sequence])
        page_index = first_position // PAGE_TOKENS + index
        with emit_if(tirx.all(index < pages.page_count, page_index < step.max_page_count)):
            state[step.get_offset(sequence, "page_ids") + page_index] = pages.get_page_id(index)

        with emit_if(index == 0):
            header, position = step.get_offset(sequence, "header"), bind_value(positions[sequence])
            with emit_if(is_first_depth):
                state[header + POSITION] = _INVALID_POSITION
                state[header + POOL_TAG] = get_pool_tag(table.pages)
            # The position stays invalid unless the new token is the last of contiguous whole pages.
            ends_with_new_token = tirx.all(
                pages.page_count > 0,
                first_position % PAGE_TOKENS == 0,
                first_position + pages.key_count == position + 1,
            )
            with emit_if(tirx.all(ends_with_new_token, position < step.max_context_length)):
                state[header + POSITION] = position


def build_prepare_kernel(step: DecodeStep, max_batch_size: int, is_batched: bool) -> PrimFunc:
    """Returns the kernel ``(state, frequencies, *norm_weights, input)``, which updates the state.

    ``state`` is int32 [max_batch_size, record_words], and holds one sequence unless ``is_batched``.
    ``frequencies`` is float32 [layer_count, pair_count], or with ``shares_frequencies``
    [pair_count], in radians per position. If the model has q and k norms, each layer's two weights
    [head_dim] follow. The result ``input`` is the exported input. The kernel traps if the export
    found no valid position.
    """
    return build_prim_func(partial(_emit_prepare_kernel, step, max_batch_size, is_batched))


def _emit_prepare_kernel(step: DecodeStep, max_batch_size: int, is_batched: bool) -> None:
    shape = step.shape
    batch_size = make_size_variable("batch_size", "int64") if is_batched else 1
    state_buffer = declare_parameter("state", (max_batch_size, step.record_words), "int32")
    frequency_shape = (*(() if step.shares_frequencies else (step.layer_count,)), step.pair_count)
    frequency_stride = 0 if step.shares_frequencies else step.pair_count
    frequency_buffer = declare_parameter("frequencies", frequency_shape, "float32")
    norm_buffers = [
        declare_parameter(f"norm_weight_{index}", (shape.head_dim,), shape.dtype)
        for index in range(0 if step.norm_eps is None else 2 * step.layer_count)
    ]
    input_buffer = declare_parameter("input", (batch_size, *step.input_shape), step.input_dtype)
    with emit_kernel_body():
        sequence_count = cast(batch_size, "int32") if is_batched else 1
        state = Array.view(state_buffer)
        inputs = view_storage(input_buffer, sequence_count * step.input_words, "int32")
        frequencies, head_words = Array.view(frequency_buffer), shape.head_dim // 2
        norm_weights = [view_storage(buffer, head_words, "int32") for buffer in norm_buffers]
        item_blocks = ceil_div(max(step.input_words, step.group_count), _THREAD_COUNT)
        with (
            T.launch_thread("blockIdx.x", max(step.layer_count, item_blocks)) as block_index,
            T.launch_thread("blockIdx.y", sequence_count) as sequence,
            T.launch_thread("threadIdx.x", _THREAD_COUNT) as thread_index,
        ):
            position = bind_value(state[step.get_offset(sequence, "header") + POSITION])
            with emit_if(position == _INVALID_POSITION):
                ptx.trap()
            index = block_index * _THREAD_COUNT + thread_index
            with emit_if(index < step.input_words):
                word = state[step.get_offset(sequence, "input") + index]
                inputs[sequence * step.input_words + index] = word
            with emit_if(index < step.group_count):
                state[step.get_offset(sequence, "counters") + index] = 0
            layer, pair = block_index, thread_index
            with emit_if(tirx.all(layer < step.layer_count, thread_index < head_words)):
                frequency = bind_value(
                    frequencies[layer * frequency_stride + tirx.min(pair, step.pair_count - 1)]
                )
                rotates = tirx.all(pair < step.pair_count, frequency > 0)
                angle = bind_value(cast(position, "float32") * frequency)
                offset = step.get_rotation_offset(sequence, layer) + pair // 2 * 4 + pair % 2
                for word, (function, identity) in {0: (tirx.cos, 1.0), 2: (tirx.sin, 0.0)}.items():
                    value = function(angle) * step.rope_magnitude
                    value = tirx.Select(rotates, value, identity)
                    state[offset + word] = tirx.reinterpret("int32", value)
                for weight_index, weight in enumerate(norm_weights):
                    with emit_if(layer == weight_index // 2):
                        offset = step.get_norm_offset(sequence, weight_index // 2)
                        offset += weight_index % 2 * head_words
                        state[offset + thread_index] = weight[thread_index]
