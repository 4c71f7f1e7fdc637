"""Every difference between the supported TVMs.

TVM 0.26 and 0.27 are one package, ``tvm``. After the TIRx split, TensorIR, targets, devices and
tensors are in the separate package ``tvm_tirx``, and much of the IR builder has other names.
Other modules import the moved names from here, and spell ``T`` and ``tirx`` as TVM 0.26 does.

The compiler's names resolve on first use, because the GPU check has only TVM's runtime.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import tvm
import tvm_ffi

IS_SPLIT = not hasattr(tvm, "cpu")
"""Whether ``tvm`` is built on ``tvm_tirx``."""
tvm_core: Any = importlib.import_module("tvm_tirx") if IS_SPLIT else tvm
"""The package that has ``cpu``, ``cuda``, ``runtime.tensor``, ``target`` and ``transform``."""


# TVMScript calls `inspect.stack()` twice for every function that it parses. For each frame without
# a source file, `inspect` scans all of `sys.modules` in vain, unless the frame's file name is in
# this cache. These scans would dominate the construction of TVM's own kernels.
_FILE_NAMES_WITHOUT_SOURCE = (
    "<ast>",
    "<frozen importlib._bootstrap>",
    "<frozen importlib._bootstrap_external>",
    "<frozen runpy>",
)
vars(inspect)["modulesbyfile"].update(dict.fromkeys(_FILE_NAMES_WITHOUT_SOURCE, ""))


class _Namespace:
    """``module``, with ``overrides`` added to its attributes."""

    def __init__(self, module: Any, **overrides: Any) -> None:
        self._module = module
        vars(self).update(overrides)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _import_core(submodule: str) -> Any:
    return importlib.import_module(f"{tvm_core.__name__}.{submodule}")


def _accept_leading_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    """The result's type was the first argument of ``function``, and is now the keyword ``ty``."""
    return lambda dtype, *arguments: function(*arguments, ty=dtype)


@functools.cache
def _load_tirx() -> Any:
    tirx = tvm_core.tirx
    if not IS_SPLIT:
        return tirx
    ir = tvm_core.ir
    typed = ("reinterpret", "min_value", "call_llvm_intrin", "call_llvm_pure_intrin", "call_extern")
    return _Namespace(
        tirx,
        **{name: _accept_leading_dtype(getattr(tirx, name)) for name in typed},
        **{name: getattr(ir.prim, name) for name in ("Broadcast", "Ramp", "Shuffle")},
        IntImm=ir.IntImm,
        BufferLoad=ir.TensorLoad,
        op=_Namespace(tirx.op, tvm_thread_invariant=tirx.op.gpu_thread_invariant),
        build=lambda function, target: tirx.compile(function, target).mod,
    )


@functools.cache
def _load_builder() -> Any:
    if not IS_SPLIT:
        return _import_core("tirx.script").builder
    builder = importlib.import_module("tvm.s_tir.script.ir_builder")

    cuda = _import_core("tirx.script.ir_builder").cuda

    def alloc_buffer(shape: Sequence[Any], dtype: str, scope: str) -> Any:
        return builder.alloc_tensor(ty_args=[_make_tensor_type(shape, dtype, scope)]).value

    def decl_buffer(
        shape: Sequence[Any], dtype: str, data: Any, scope: str = "global", elem_offset: Any = None
    ) -> Any:
        tensor_type = _make_tensor_type(shape, dtype, scope, elem_offset)
        return bind(builder.decl_tensor(data, ty_args=[tensor_type]))

    def bind(value: Any, var: Any = None) -> Any:
        variable = tvm_core.ir.Var("v", value.ty) if var is None else var
        builder.add_to_parent(tvm_core.ir.Bind(variable, value))
        return variable

    def func_call(name: str, *arguments: Any, source_code: str, return_type: str) -> Any:
        return cuda.func_call(name, *arguments, source_code, ty=return_type)

    return _Namespace(
        builder,
        prim_func=lambda private, s_tir: builder.function(private=private),
        arg=builder.arg_,
        Bind=bind,
        While=builder.while_,
        If=builder.if_,
        Then=builder.then_,
        Else=builder.else_,
        alloc_buffer=alloc_buffer,
        decl_buffer=decl_buffer,
        buffer_store=lambda buffer, value, indices: builder.tensor_store(buffer, indices, value),
        tvm_storage_sync=builder.gpu_storage_sync,
        cuda=_Namespace(cuda, func_call=func_call),
    )


def _load_codegen() -> Any:
    if not IS_SPLIT:
        return tvm_core.target.codegen
    llvm = tvm_core.codegen.llvm
    names = ("get_cpu_features", "get_system_triple", "version_major")
    return _Namespace(tvm_core.codegen, **{f"llvm_{name}": getattr(llvm, name) for name in names})


def _make_tensor_type(shape: Sequence[Any], dtype: str, scope: str, elem_offset: Any = None) -> Any:
    """After the split, an element offset is part of a tensor's layout."""
    layouts = _import_core("tirx.layout")
    layout = (
        layouts.S[tuple(shape)] if elem_offset is None else layouts.S[tuple(shape)] + elem_offset
    )
    memory_scope = tvm_core.runtime.MemoryScope(scope)
    return tvm_core.tirx.TensorType(shape, dtype, memory_scope, layout=layouts.TileLayout(layout))


_COMPILER_NAMES: dict[str, Callable[[], Any]] = {
    "tirx": _load_tirx,
    "T": _load_builder,
    "IRModule": lambda: tvm_core.IRModule,
    "Target": lambda: tvm_core.target.Target,
    "IRBuilder": lambda: _import_core("script.ir_builder").IRBuilder,
    "PrimFunc": lambda: tvm_core.tirx.Function if IS_SPLIT else tvm_core.tirx.PrimFunc,
    "create_prim_func": lambda: tvm.te.create_function if IS_SPLIT else tvm.te.create_prim_func,
    "codegen": _load_codegen,
}


def __getattr__(name: str) -> Any:
    if name not in _COMPILER_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _COMPILER_NAMES[name]()


def declare_buffer_parameter(name: str, shape: Sequence[Any], dtype: str, elem_offset: Any) -> Any:
    """Adds a tensor parameter to the function being built, and returns its buffer.

    ``elem_offset`` is a variable that receives the argument's offset, or None if that must be 0.
    """
    builder = _load_builder()
    if IS_SPLIT:
        return builder.arg(name, _make_tensor_type(shape, dtype, "global", elem_offset))
    handle = builder.arg(name, builder.handle())
    buffer = builder.match_buffer(handle, tuple(shape), dtype, elem_offset=elem_offset)
    _COMPILER_NAMES["IRBuilder"]().name(name, buffer)
    return buffer


def get_elem_offset(buffer: Any) -> Any:
    """Returns the offset of ``buffer`` within its allocation, in elements."""
    if not IS_SPLIT:
        return buffer.elem_offset
    return next(iter(buffer.layout.offset.values()), None)


@contextmanager
def emit_unrolled_for(extent: int) -> Iterator[Any]:
    """Opens a ``#pragma unroll`` loop of ``extent`` iterations and yields its index.

    nvcc does the unrolling, because unrolling in TVM would slow down each of its later passes.
    """
    builder = _load_builder()
    if IS_SPLIT:
        with builder.unroll(extent, annotations={"tirx.unroll_explicit": False}) as index:
            yield index
    else:
        with builder.attr(0, "pragma_unroll_explicit", 0), builder.unroll(extent) as index:
            yield index


@contextmanager
def launch_with_bounds(
    block_count: Any,
    thread_count: int,
    min_blocks_per_sm: int | None,
    dependent_launch: bool = False,
) -> Iterator[tuple[Any, Any]]:
    """Opens a CUDA kernel with ``__launch_bounds__``, and yields blockIdx.x and threadIdx.x.

    Set ``dependent_launch`` if ``DependentLaunch`` annotates the function.
    """
    builder = _load_builder()
    block_scope = builder.launch_thread("blockIdx.x", block_count)
    thread_scope = builder.launch_thread("threadIdx.x", thread_count)
    if IS_SPLIT:
        fields = {f"{kind}.{axis}": 1 for kind in ("grid", "block") for axis in "xyz"}
        fields |= {"grid.x": block_count, "block.x": thread_count}
        if dependent_launch:
            fields["programmatic_stream_serialization"] = 1
        attributes = {
            "cuda.launch_fields": list(fields),
            "cuda.kernel_attrs": {"min_blocks_per_sm": min_blocks_per_sm}
            if min_blocks_per_sm
            else {},
        }
        bounds = builder.region("tirx.device_scope", list(fields.values()), attrs=attributes)
        with bounds, block_scope as block_index, thread_scope as thread_index:
            yield block_index, thread_index
    else:
        key = "tirx.launch_bounds_min_blocks_per_sm"
        bounds = builder.attr(0, key, min_blocks_per_sm) if min_blocks_per_sm else nullcontext()
        with block_scope as block_index, thread_scope as thread_index, bounds:
            yield block_index, thread_index


@functools.cache
def _register_opaque_op() -> str:
    name, read_state = "tirx.omniquant_opaque", 2
    if IS_SPLIT:
        tvm_ffi.get_global_func("ir.RegisterOp")(name, "The identity")
        tvm_core.ir.Op.get(name).set_signature(var_args="operands")
    else:
        tvm_core.ir.register_op_attr(name, "TScriptPrinterName", "omniquant_opaque")
    tvm_core.ir.register_op_attr(name, "TCallEffectKind", read_state)
    registry = _import_core("tirx.op") if IS_SPLIT else tvm_core.ir
    registry.register_intrin_lowering(name, target="default", f=lambda call: call.args[0])
    return name


def make_opaque(value: Any) -> Any:
    """Returns ``value`` inside an identity that TVM's simplifier does not look through."""
    name, call_intrin = _register_opaque_op(), tvm_core.tirx.call_intrin
    return (
        call_intrin(name, value, ty=value.ty)
        if IS_SPLIT
        else call_intrin(value.ty.dtype, name, value)
    )


def synchronize_manually() -> AbstractContextManager[Any]:
    """Opens a region whose shared memory accesses the kernel orders with its own barriers.

    After the split, TVM takes a pointer passed to a call for a write of the whole buffer, and
    would put a barrier between any two ``cp.async`` instructions.
    """
    return _load_builder().manual_sync() if IS_SPLIT else nullcontext()


def request_dependent_launch(function: Any) -> Any:
    """Returns ``function`` with programmatic dependent launch for its kernels.

    After the TIRx split, a kernel with bounds fails to launch if its function has the attribute.
    There only ``launch_with_bounds`` requests it, and other kernels are launched normally.
    """
    if IS_SPLIT:
        return function
    # The spelling is TVM's.
    return function.with_attr("tirx.kernel_launch_params", ["tirx.use_programtic_dependent_launch"])


def get_launch_parameter_names(kernel: Any) -> list[str]:
    """Returns the names of the values that follow the lowered ``kernel``'s own arguments."""
    attributes = kernel.attrs
    return list(attributes.get("cuda.launch_fields") or attributes["tirx.kernel_launch_params"])


def call_tir(function: Any, arguments: Sequence[Any], output_types: Sequence[Any]) -> Any:
    """Returns ``relax.call_tir``: a tensor for one of ``output_types``, and a tuple for more."""
    if not IS_SPLIT:
        return tvm.relax.call_tir(function, arguments, output_types)
    result = output_types[0] if len(output_types) == 1 else tvm.relax.TupleType(output_types)
    return tvm.relax.call_tir(function, arguments, ty_args=[result])


def call_dps_packed(symbol: str, arguments: Sequence[Any], output_type: Any) -> Any:
    """Returns a call of the global function ``symbol``, whose last argument is its output."""
    if not IS_SPLIT:
        return tvm.relax.call_dps_packed(symbol, arguments, output_type)
    return tvm.relax.call_dps_packed(symbol, arguments, ty_args=[output_type])


def make_if(condition: Any, if_true: Any, if_false: Any) -> Any:
    """Returns Relax's conditional expression."""
    return (tvm.relax.IfExpr if IS_SPLIT else tvm.relax.If)(condition, if_true, if_false)


def create_tensor_view(tensor: Any, shape: Any, dtype: str) -> Any:
    """Returns the lowered form of ``relax.op.memory.view``, with an offset of zero."""
    relax = tvm.relax
    symbol = "runtime.TensorCreateView" if IS_SPLIT else "runtime.TVMTensorCreateView"
    dtype_class = getattr(relax, "DataTypeImm", None) or tvm_core.ir.DataTypeImm
    arguments = [tensor, shape, dtype_class(dtype), relax.prim_value(0)]
    return relax.Call(relax.ExternFunc(symbol), arguments, ty_args=[relax.AnyType()])


def set_default_cuda_compiler(target: Any, compiler: str) -> Any:
    """Returns the CUDA ``target`` with ``compiler``, "nvcc" or "nvrtc", as its default.

    TVM 0.26 reads that choice from ``TVM_CUDA_COMPILE_MODE`` instead.
    """
    if not IS_SPLIT or "backend_config" in target.attrs:
        return target
    backend_config = {"cuda": {"compiler": compiler}}
    return tvm_core.target.Target(dict(target.export()) | {"backend_config": backend_config})


def register_cuda_compiler(compile_source: Callable[[str], bytes], image_format: str) -> None:
    """Makes TVM call ``compile_source`` in place of NVRTC or nvcc.

    ``image_format`` is "ptx" or "cubin". TVM 0.26 infers it from the first byte instead.
    """

    def callback(source: str, *_config: str) -> Any:
        image = compile_source(source)
        return [image, image_format] if IS_SPLIT else image

    tvm_ffi.register_global_func("tvm_callback_cuda_compile", callback, override=True)


def get_constant_array(value: Any) -> np.ndarray | None:
    """Returns the data of a Relax constant, whose class moved in 0.27, or None for other values."""
    if hasattr(tvm.relax, "Constant"):
        return value.data.numpy() if isinstance(value, tvm.relax.Constant) else None
    return value.value.numpy() if isinstance(value, tvm_core.ir.GenericConst) else None
