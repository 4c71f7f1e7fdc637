"""Helpers for writing scheduled TensorIR from Python, on top of TVM's script builder.

A Python loop is unrolled while the function is built. ``T.serial``, ``T.parallel`` and ``T.unroll``
are loops in the kernel.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from tvm_schedules.layout import ceil_div
from tvm_schedules.versions import (
    IRBuilder,
    IRModule,
    PrimFunc,
    T,
    Target,
    declare_buffer_parameter,
    get_elem_offset,
    make_opaque,
    tirx,
)

Expr: TypeAlias = Any
"""A TensorIR expression, or a Python number that stands for a constant."""
Buffer: TypeAlias = Any
"""A TensorIR buffer."""

# Kernels access bfloat16 as uint16: TVM's legalization of bfloat16 miscompiles reinterpret casts.
_BFLOAT16_STORAGE_DTYPE = "uint16"
_INDEX_DTYPES = ("int32", "int64", "bool")
_OPAQUE_OP_PATTERN = 8
_PARALLEL_FOR_BLOCK_SIZE = 64


def get_dtype(value: Expr) -> str:
    """Returns the dtype of ``value`` with its lanes, such as ``float32x16``."""
    return str(value.ty.dtype)


def get_lane_count(value: Expr) -> int:
    """Returns the number of vector lanes of ``value``; 1 for a scalar."""
    return int(get_dtype(value).partition("x")[2] or 1)


def make_vector_dtype(dtype: str, lanes: int) -> str:
    """Returns the dtype of a vector of ``lanes`` scalars of ``dtype``."""
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def broadcast(value: Expr, lanes: int) -> Expr:
    """Returns a vector with the scalar ``value`` in each of ``lanes`` lanes."""
    return value if lanes == 1 else tirx.Broadcast(value, lanes)


def make_constant(value: float, dtype: str, lanes: int = 1) -> Expr:
    """Returns a constant with ``value`` in each of ``lanes`` lanes."""
    return broadcast(tirx.const(value, dtype), lanes)


def cast(value: Expr, dtype: str) -> Expr:
    """Converts each lane of ``value`` to the scalar type ``dtype``."""
    result_dtype = make_vector_dtype(dtype, get_lane_count(value))
    return value if get_dtype(value) == result_dtype else tirx.Cast(result_dtype, value)


def bind_value(value: Expr) -> Expr:
    """Evaluates ``value`` once, at this point of the kernel, and returns its variable."""
    # TVM simplifies divisions by the bounds of indices, and fuses products into additions.
    is_visible = get_dtype(value) in _INDEX_DTYPES or type(value).__name__ == "Mul"
    return T.Bind(value) if is_visible else bind_opaque(value)


def bind_opaque(value: Expr) -> Expr:
    """Like ``bind_value``, but hides even an index from TVM's analyses.

    TVM repeats a visible value at each use, so nested values would grow exponentially.
    """
    return T.Bind(make_opaque(value))


def bind_variable(variable: Expr, value: Expr) -> None:
    """Defines ``variable``, which existing expressions already use, as ``value``."""
    T.Bind(value, var=variable)


def shuffle_lanes(vectors: Sequence[Expr], lane_indices: Sequence[int]) -> Expr:
    """Returns the lanes ``lane_indices`` of the concatenation of ``vectors``."""
    return tirx.Shuffle(list(vectors), [tirx.const(index, "int32") for index in lane_indices])


def concat_vectors(vectors: Sequence[Expr]) -> Expr:
    """Returns one vector with the lanes of all ``vectors``."""
    if len(vectors) == 1:
        return vectors[0]
    return shuffle_lanes(vectors, range(sum(map(get_lane_count, vectors))))


def sum_exprs(values: Sequence[Expr]) -> Expr:
    """Returns the sum of one or more expressions, added from left to right."""
    return sum(values[1:], values[0])


def apply_softcap(x: Expr, softcap: float | None, exp: Callable[[Expr], Expr] = tirx.exp) -> Expr:
    """Returns ``softcap * tanh(x / softcap)``, computed with ``exp``; without a softcap, ``x``."""
    if softcap is None:
        return x
    one, two = (make_constant(value, "float32", get_lane_count(x)) for value in (1, 2))
    return (one - two / (exp(x * (2 / softcap)) + one)) * softcap


def select_bits(mask: int, if_set: Expr, if_clear: Expr) -> Expr:
    """Returns ``if_set & mask | if_clear & ~mask`` for each uint32 lane."""
    lanes = get_lane_count(if_set)
    masked = if_set & make_constant(mask, "uint32", lanes)
    return masked | if_clear & make_constant(~mask & 0xFFFFFFFF, "uint32", lanes)


def decode_float_bits(words: Expr, dtype: str) -> Expr:
    """Converts the 16-bit float of ``dtype`` in the low half of each uint32 lane to float32."""
    lanes = get_lane_count(words)
    if dtype == "bfloat16":
        return tirx.reinterpret(make_vector_dtype("float32", lanes), words << 16)
    return cast(tirx.reinterpret(make_vector_dtype(dtype, lanes), cast(words, "uint16")), "float32")


def call_llvm_intrinsic(result_dtype: str, name: str, *arguments: Expr) -> Expr:
    """Returns a call of the LLVM intrinsic ``name``, which must have no side effects."""
    return tirx.call_llvm_pure_intrin(result_dtype, name, *arguments)


def emit_cpu_prefetch(address: Expr) -> None:
    """Prefetches the data at ``address`` into all cache levels, for reading. It cannot fault."""
    read, locality, data_cache = 0, 3, 1
    T.evaluate(tirx.call_llvm_intrin("void", "llvm.prefetch", address, read, locality, data_cache))


def emit_shared_memory_barrier(scope: str = "shared") -> None:
    """Synchronizes a GPU block's threads and their accesses to ``scope``: shared or shared.dyn."""
    T.evaluate(T.tvm_storage_sync(scope))


def mark_thread_invariant(condition: Expr) -> Expr:
    """Returns ``condition``, declared equal in all threads. TVM rejects barriers under others."""
    return tirx.op.tvm_thread_invariant(condition)


class Array:
    """A flat buffer. Python's index syntax emits loads and stores.

    Args:
        buffer: A one-dimensional buffer.
        shape: The shape of the parameter that ``buffer`` is a view of.
        start: The offset in ``buffer`` of index 0.
    """

    def __init__(self, buffer: Buffer, shape: Sequence[Expr] = (), start: Expr = None) -> None:
        self.buffer, self.shape, self._start = buffer, shape, start

    @classmethod
    def allocate(cls, size: Expr, dtype: str, scope: str = "local") -> "Array":
        """Allocates ``size`` uninitialized elements in the memory ``scope``."""
        buffer = T.alloc_buffer((size,), dtype, scope=scope)
        if scope == "shared":
            return cls(buffer)
        # TVM neither analyzes (slowly) nor shrinks an allocation behind a view. It would, however,
        # overlay one on an equally large array whose last use is in the statement of its own first
        # use. The store is an earlier use. A kernel has only one array in dynamic shared memory.
        array = cls(T.decl_buffer((size,), dtype, data=buffer.data, scope=scope))
        if scope != "shared.dyn":
            scalar_dtype, _, lanes = dtype.partition("x")
            array[0] = make_constant(0, scalar_dtype, int(lanes or 1))
        return array

    @classmethod
    def allocate_workspace(cls, size: Expr, dtype: str) -> "Array":
        """Allocates CPU memory: on the stack if it is small, and otherwise from TVM's pool.

        TVM may merge such arrays, so ``dtype`` must be a scalar type.
        """
        return cls.allocate(size, dtype, "global")

    @classmethod
    def allocate_filled(cls, size: int, value: Expr) -> "Array":
        """Allocates ``size`` local elements and sets each to ``value``."""
        array = cls.allocate(size, get_dtype(value))
        for index in range(size):
            array[index] = value
        return array

    @classmethod
    def view(cls, buffer: Buffer) -> "Array":
        """Returns a row-major flat view of the parameter ``buffer``."""
        dtype = str(buffer.dtype)
        flat_buffer = T.decl_buffer(
            (math.prod(buffer.shape),),
            _BFLOAT16_STORAGE_DTYPE if dtype == "bfloat16" else dtype,
            data=buffer.data,
            elem_offset=get_elem_offset(buffer),
        )
        return cls(flat_buffer, buffer.shape)

    def with_offset(self, start: Expr) -> "Array":
        """Returns a view whose index 0 is element ``start`` of the underlying buffer."""
        return Array(self.buffer, self.shape, start)

    @property
    def dtype(self) -> str:
        """The dtype of the elements; uint16 for bfloat16."""
        return str(self.buffer.dtype)

    def __getitem__(self, index: Expr) -> Expr:
        return self.load(index, 1)

    def __setitem__(self, index: Expr, value: Expr) -> None:
        """Stores ``value``. In an array of scalars, a vector fills consecutive elements."""
        value = tirx.const(value, self.dtype) if isinstance(value, int) else value
        lanes = 1 if "x" in self.dtype else get_lane_count(value)
        T.buffer_store(self.buffer, value, [self._make_index(index, lanes)])

    def load(self, index: Expr, lanes: int) -> Expr:
        """Returns ``lanes`` consecutive elements from ``index`` on, as one vector."""
        return tirx.BufferLoad(self.buffer, [self._make_index(index, lanes)])

    def load_floats(self, index: Expr, lanes: int = 1) -> Expr:
        """Returns ``lanes`` consecutive elements from ``index`` on, converted to float32."""
        elements = self.load(index, lanes)
        if self.dtype == _BFLOAT16_STORAGE_DTYPE:
            return decode_float_bits(cast(elements, "uint32"), "bfloat16")
        return cast(elements, "float32")

    def store_floats(self, index: Expr, value: Expr) -> None:
        """Stores the float32 ``value`` in this array's dtype, rounded to nearest even."""
        if self.dtype == _BFLOAT16_STORAGE_DTYPE:
            bits = bind_value(
                tirx.reinterpret(make_vector_dtype("uint32", get_lane_count(value)), value)
            )
            # Rounding would carry the mantissa of CUDA's NaN, 0x7FFFFFFF, into its sign.
            lanes = get_lane_count(value)
            magnitude = tirx.min(bits & 0x7FFFFFFF, make_constant(0x7FC00000, "uint32", lanes))
            sign = bits & make_constant(0x80000000, "uint32", lanes)
            value = (sign | magnitude + (bits >> 16 & 1) + 0x7FFF) >> 16
        self[index] = cast(value, self.dtype)

    def get_address(self, index: Expr) -> Expr:
        """Returns a pointer to element ``index``."""
        return tirx.address_of(self[index])

    def _make_index(self, index: Expr, lanes: int) -> Expr:
        index = index if self._start is None else self._start + index
        if lanes == 1:
            return index
        index = tirx.const(index, "int32") if isinstance(index, int) else index
        return tirx.Ramp(index, tirx.const(1, get_dtype(index)), lanes)


@contextmanager
def emit_if(condition: Expr) -> Iterator[None]:
    """Emits the body under ``if (condition)``. For Python's ``True``, it emits only the body."""
    if condition is True:
        yield
    else:
        with T.If(condition), T.Then():
            yield


def emit_if_else(
    condition: Expr, emit_then: Callable[[], None], emit_else: Callable[[], None]
) -> None:
    """Emits an if-else statement. For a Python bool, it emits only the branch that is taken."""
    if isinstance(condition, bool):
        (emit_then if condition else emit_else)()
        return
    with T.If(condition):
        with T.Then():
            emit_then()
        with T.Else():
            emit_else()


@contextmanager
def emit_parallel_for(count: Expr, target: Target) -> Iterator[Expr]:
    """Distributes ``count`` independent iterations over the target's threads; yields the index."""
    if target.kind.name == "llvm":
        with T.parallel(count) as index:
            yield index
        return
    with (
        T.launch_thread("blockIdx.x", ceil_div(count, _PARALLEL_FOR_BLOCK_SIZE)) as block,
        T.launch_thread("threadIdx.x", _PARALLEL_FOR_BLOCK_SIZE) as thread,
        emit_if((index := block * _PARALLEL_FOR_BLOCK_SIZE + thread) < count),
    ):
        yield index


def make_size_variable(name: str, dtype: str = "int32") -> Expr:
    """Returns a symbolic dimension, which the kernel reads from the shape of its argument."""
    return tirx.Var(name, dtype)


def declare_parameter(
    name: str, shape: Sequence[Expr], dtype: str, has_offset: bool = False
) -> Buffer:
    """Declares the next tensor parameter. With ``has_offset``, it may start inside its storage."""
    index_dtype = "int32" if isinstance(shape[0], int) else get_dtype(shape[0])
    elem_offset = tirx.Var(f"{name}_offset", index_dtype) if has_offset else None
    return declare_buffer_parameter(name, shape, dtype, elem_offset)


def declare_scalar_parameter(name: str, dtype: str) -> Expr:
    """Declares the next parameter as a scalar of ``dtype``, and returns its variable."""
    return T.arg(name, tirx.Var(name, dtype))


@contextmanager
def emit_kernel_body() -> Iterator[None]:
    """Opens the body, after the parameters are declared. MLC-LLM's passes need this root block."""
    with T.sblock("root"):
        T.reads()
        T.writes()
        yield


def build_prim_func(emit: Callable[[], None]) -> PrimFunc:
    """Returns the function that ``emit`` writes. Later passes neither fuse nor schedule it."""
    with IRBuilder() as builder, T.prim_func(private=True, s_tir=True):
        T.func_attr(
            {"tirx.is_scheduled": True, "tirx.noalias": True, "op_pattern": _OPAQUE_OP_PATTERN}
        )
        emit()
    return builder.get()


def replace_kernels(module: IRModule, kernels: Mapping[str, PrimFunc]) -> IRModule:
    """Replaces functions of ``module`` by name, in place, and keeps their symbols and targets."""
    for name, kernel in kernels.items():
        original_attrs = module[name].attrs
        for key in ("global_symbol", "target"):
            if key in original_attrs:
                kernel = kernel.with_attr(key, original_attrs[key])
        module[name] = kernel
    return module
