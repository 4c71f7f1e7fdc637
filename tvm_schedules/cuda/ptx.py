"""The PTX instructions and warp intrinsics that the kernels use, one wrapper each.

Each wrapper emits a call of an inline device function, and is named after its instruction.
"""

from collections.abc import Sequence
from typing import Literal

from tvm_schedules.tir.builder import Array, Expr, bind_value, cast, get_dtype, make_constant
from tvm_schedules.versions import T, synchronize_manually, tirx

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "uint8": "u8", "uint32": "u32"}
_C_TYPES = {
    "void": "void",
    "int32": "int",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float32": "float",
}


def _call_device_function(
    name: str, parameters: str, body: str, arguments: Sequence[Expr], dtype: str = "void"
) -> Expr:
    c_type = _C_TYPES[dtype]
    source = (
        f"__forceinline__ __device__ {c_type} omniquant_{name}({parameters}) {{\n  {body}\n}}\n"
    )
    return T.cuda.func_call(f"omniquant_{name}", *arguments, source_code=source, return_type=dtype)


def _emit_call(name: str, parameters: str, body: str, arguments: Sequence[Expr] = ()) -> None:
    T.evaluate(_call_device_function(name, parameters, body, arguments))


def _call_ternary(name: str, opcode: str, operands: Sequence[Expr], suffix: str = "") -> Expr:
    body = (
        f'unsigned d; asm("{opcode} %0, %1, %2, %3{suffix};"'
        ' : "=r"(d) : "r"(a), "r"(b), "r"(c)); return d;'
    )
    words = [make_constant(x, "uint32") if isinstance(x, int) else x for x in operands]
    return _call_device_function(name, "unsigned a, unsigned b, unsigned c", body, words, "uint32")


def mask_or(value: Expr, mask: int, bits: int) -> Expr:
    """Returns ``value & mask | bits`` with one ``lop3``; nvcc would emit two instructions."""
    return _call_ternary("mask_or", "lop3.b32", (value, mask, bits), ", 0xEA")


def mask_xor(value: Expr, mask: int, bits: int) -> Expr:
    """Returns ``value & mask ^ bits`` with one ``lop3``."""
    return _call_ternary("mask_xor", "lop3.b32", (value, mask, bits), ", 0x6A")


def select_bits(mask: int, if_set: Expr, if_clear: Expr) -> Expr:
    """Returns ``if_set & mask | if_clear & ~mask`` with one ``lop3``."""
    return _call_ternary("select_bits", "lop3.b32", (if_set, if_clear, mask), ", 0xE4")


def permute_bytes(low: Expr, high: Expr, selector: Expr) -> Expr:
    """``prmt``: nibble i of ``selector`` picks byte i of the result from ``high << 32 | low``."""
    return _call_ternary("permute_bytes", "prmt.b32", (low, high, selector))


def fma_pairs(dtype: str, a: Expr, b: Expr, c: Expr) -> Expr:
    """Returns ``a * b + c``, where each 32-bit word holds two floats of type ``dtype``."""
    ptx_type = _PTX_TYPES[dtype]
    return _call_ternary(f"fma_{ptx_type}x2", f"fma.rn.{ptx_type}x2", (a, b, c))


def pack_pair(dtype: str, low: Expr, high: Expr) -> Expr:
    """Rounds two float32 values to ``dtype`` and returns them as the halves of a 32-bit word."""
    ptx_type = _PTX_TYPES[dtype]
    body = (
        f'unsigned d; asm("cvt.rn.{ptx_type}x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));'
        " return d;"
    )
    parameters = "float low, float high"
    return _call_device_function(f"pack_{ptx_type}x2", parameters, body, [low, high], "uint32")


def mma(
    dtype: str, frag_c: Array, index: Expr, frag_a: Sequence[Expr], frag_b: Sequence[Expr]
) -> None:
    """``mma.m16n8k16``: adds ``A @ B`` to the float32 accumulators ``frag_c[index : index + 4]``.

    ``frag_a`` is four 32-bit words and ``frag_b`` two, each with two floats of type ``dtype``.
    """
    ptx_type = _PTX_TYPES[dtype]
    parameters = (
        "float* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1"
    )
    body = (
        f'asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.{ptx_type}.{ptx_type}.f32 '
        '{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"'
        ' : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])'
        ' : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));'
    )
    _emit_call(f"mma_{ptx_type}", parameters, body, [frag_c.get_address(index), *frag_a, *frag_b])


def mma_int8(frag_c: Array, frag_a: Sequence[Expr], frag_b: Sequence[Expr]) -> None:
    """``mma.m16n8k32``: adds ``A @ B`` to the four int32 accumulators ``frag_c``.

    ``frag_a`` is four words of uint8 and ``frag_b`` two words of int8.
    """
    parameters = (
        "int* c, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1"
    )
    body = (
        'asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 '
        '{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"'
        ' : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])'
        ' : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));'
    )
    _emit_call("mma_int8", parameters, body, [frag_c.get_address(0), *frag_a, *frag_b])


def pin_register(value: Expr) -> Expr:
    """Evaluates the int32, uint64 or float32 ``value`` here, and hides its origin.

    Under a register limit, nvcc could otherwise recompute it inside a loop.
    """
    dtype = get_dtype(value)
    constraint = {"int32": "r", "uint64": "l", "float32": "f"}[dtype]
    body = f'asm volatile("" : "+{constraint}"(value)); return value;'
    parameters = f"{_C_TYPES[dtype]} value"
    return bind_value(_call_device_function(f"pin_{dtype}", parameters, body, [value], dtype))


def convert_to_integer(pointer: Expr) -> Expr:
    """Returns the address in ``pointer`` as a uint64."""
    body = "return (unsigned long long)pointer;"
    return _call_device_function(
        "convert_to_integer", "const void* pointer", body, [pointer], "uint64"
    )


def multiply_add_wide(a: Expr, b: int, c: Expr) -> Expr:
    """Returns the uint64 ``a * b + c`` for a nonnegative int32 ``a``, in one instruction."""
    wide = cast(cast(pin_register(make_constant(0, "int32") + a), "uint32"), "uint64")
    return pin_register(c + wide * b)


# The functions below take int32 addresses of shared memory. TVM does not see their accesses, and so
# adds no block barrier between a warp's writes and its reads.


def get_shared_address(pointer: Expr) -> Expr:
    """Returns the address of ``pointer`` within shared memory."""
    body = "return (int)__cvta_generic_to_shared(pointer);"
    address = _call_device_function(
        "get_shared_address", "const void* pointer", body, [pointer], "int32"
    )
    register = Array.allocate(1, "int32")
    with synchronize_manually():
        register[0] = address
    return bind_value(register[0])


def load_shared(address: Expr, dtype: Literal["uint8", "uint32"]) -> Expr:
    """Returns the value at ``address`` as a uint32."""
    body = (
        f'unsigned d; asm volatile("ld.shared.{_PTX_TYPES[dtype]} %0, [%1];"'
        ' : "=r"(d) : "r"(address) : "memory"); return d;'
    )
    return bind_value(
        _call_device_function(f"load_shared_{dtype}", "int address", body, [address], "uint32")
    )


def load_shared_words(registers: Array, index: Expr, count: int, address: Expr) -> None:
    """Loads 2 or 4 words from ``address`` to ``registers[index : index + count]``."""
    body = _format_load(f"ld.shared.v{count}.u32", count, '"r"(address)')
    arguments = [registers.get_address(index), address]
    _emit_call(f"load_shared_{count}", "unsigned* dst, int address", body, arguments)


def store_shared(address: Expr, word: Expr) -> None:
    """Stores the uint32 ``word`` at ``address``."""
    body = 'asm volatile("st.shared.u32 [%0], %1;" :: "r"(address), "r"(word) : "memory");'
    _emit_call("store_shared", "int address, unsigned word", body, [address, word])


def sync_warp() -> None:
    """Synchronizes the lanes of a warp and orders their memory accesses."""
    _emit_call("sync_warp", "", "__syncwarp();")


# None of these loads is marked read-only (.nc). ptxas sinks such loads past barriers to their
# first use, so the weight loads would be issued only after the RMSNorm.


def load_streaming(registers: Array, index: Expr, source: Expr, word_offset: int) -> None:
    """Loads two 32-bit words from ``source + word_offset`` to ``registers[index]``, bypassing L1.

    This is for weights, which are read once; L1 is left to the activations. Loads with the same
    ``source`` share one address register.
    """
    body = (
        'asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"'
        ' : "=r"(dst[0]), "=r"(dst[1]) : "l"(source + word_offset));'
    )
    parameters = "unsigned* dst, const unsigned* source, int word_offset"
    arguments = [registers.get_address(index), source, make_constant(word_offset, "int32")]
    _emit_call("load_streaming", parameters, body, arguments)


def load_vector(registers: Array, index: Expr, source: Expr) -> None:
    """Loads 16 bytes from the global address ``source`` to ``registers[index : index + 4]``."""
    body = (
        'asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"'
        ' : "=r"(dst[0]), "=r"(dst[1]), "=r"(dst[2]), "=r"(dst[3]) : "l"(source));'
    )
    parameters = "unsigned* dst, const void* source"
    _emit_call("load_vector", parameters, body, [registers.get_address(index), source])


def load_word(registers: Array, source: Expr) -> None:
    """Loads one 32-bit word from the global address ``source`` to ``registers[0]``."""
    body = 'asm volatile("ld.global.u32 %0, [%1];" : "=r"(dst[0]) : "l"(source));'
    parameters = "unsigned* dst, const void* source"
    _emit_call("load_word", parameters, body, [registers.get_address(0), source])


def load_halves(low: Expr, high: Expr) -> Expr:
    """Returns the 16-bit values at the global addresses ``low`` and ``high`` as one word."""
    loads = (
        f'asm volatile("ld.global.u16 %0, [%1];" : "=r"({register}) : "l"({address}));'
        for register, address in (("a", "low"), ("b", "high"))
    )
    body = f"unsigned a, b; {' '.join(loads)} return a | b << 16;"
    parameters = "const void* low, const void* high"
    return _call_device_function("load_halves", parameters, body, [low, high], "uint32")


def prefetch_to_l1(source: Expr) -> None:
    """Requests the cache line at the global address ``source``."""
    body = 'asm volatile("prefetch.global.L1 [%0];" :: "l"(source));'
    _emit_call("prefetch_to_l1", "const void* source", body, [source])


def load_element_bits(source: Expr, dtype: str) -> Expr:
    """Returns the bits of the 16-bit or 32-bit ``dtype`` at the global ``source``, as a uint32."""
    c_type = "unsigned" if dtype == "float32" else "unsigned short"
    body = f"return *(const volatile {c_type}*)source;"
    return _call_device_function(f"load_{dtype}", "const void* source", body, [source], "uint32")


def cp_async(shared_address: Expr, source_address: Expr) -> None:
    """Starts copying 16 bytes from a uint64 global address to an int32 shared address."""
    body = (
        'asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"'
        ' :: "r"(shared), "l"(source) : "memory");'
    )
    _emit_call(
        "cp_async", "int shared, unsigned long long source", body, [shared_address, source_address]
    )


def cp_async_zfill(shared: Expr, source: Expr, predicate: Expr) -> None:
    """Like ``cp_async``, but caches in L1, and writes zeros if ``predicate`` is false."""
    body = (
        'asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;"'
        ' :: "r"((unsigned)__cvta_generic_to_shared(shared)), "l"(source), "r"(bytes) : "memory");'
    )
    source_bytes = (
        make_constant(16, "int32") if predicate is True else tirx.Select(predicate, 16, 0)
    )
    parameters = "void* shared, const void* source, int bytes"
    with synchronize_manually():
        _emit_call("cp_async_zfill", parameters, body, [shared, source, source_bytes])


def cp_async_commit() -> None:
    """Commits this thread's uncommitted ``cp.async`` copies as one group."""
    _emit_call("cp_async_commit", "", 'asm volatile("cp.async.commit_group;" ::: "memory");')


def cp_async_wait(max_pending: int) -> None:
    """Waits until at most ``max_pending`` of this thread's committed groups are incomplete."""
    body = f'asm volatile("cp.async.wait_group {max_pending};" ::: "memory");'
    _emit_call(f"cp_async_wait_{max_pending}", "", body)


def griddepcontrol(action: str) -> None:
    """``griddepcontrol``, for sm_90 and later. ``action`` is "launch_dependents" or "wait"."""
    body = f'asm volatile("griddepcontrol.{action};" ::: "memory");'
    _emit_call(f"griddepcontrol_{action}", "", body)


def shuffle_xor(value: Expr, lane_mask: int) -> Expr:
    """Returns the float32 ``value`` of lane ``lane ^ lane_mask``. All lanes must execute it."""
    body = "return __shfl_xor_sync(0xffffffffu, value, mask);"
    arguments = [value, tirx.const(lane_mask, "int32")]
    return _call_device_function("shuffle_xor", "float value, int mask", body, arguments, "float32")


def shuffle(value: Expr, source_lane: Expr) -> Expr:
    """Returns the float32 ``value`` of ``source_lane``. All lanes must execute it."""
    body = "return __shfl_sync(0xffffffffu, value, lane);"
    return _call_device_function(
        "shuffle", "float value, int lane", body, [value, source_lane], "float32"
    )


def load_matrices(
    registers: Array, index: Expr, count: int, address: Expr, transpose: bool = False
) -> None:
    """``ldmatrix``: loads ``count`` 8 by 8 matrices to ``registers[index : index + count]``.

    Lane ``8 * i + r`` passes the shared ``address`` of row r of matrix i.
    """
    variant = f"x{count}.trans" if transpose else f"x{count}"
    name, opcode = variant.replace(".", "_"), f"ldmatrix.sync.aligned.m8n8.{variant}.shared.b16"
    body = _format_load(opcode, count, '"r"(address)')
    arguments = [registers.get_address(index), address]
    _emit_call(f"load_matrices_{name}", "unsigned* dst, int address", body, arguments)


def load_coherent(registers: Array, index: Expr, count: int, source: Expr) -> None:
    """Loads 2 or 4 words that another block of the same kernel wrote, bypassing L1."""
    body = _format_load(f"ld.relaxed.gpu.global.v{count}.u32", count, '"l"(source)')
    parameters = "unsigned* dst, const void* source"
    _emit_call(f"load_coherent_{count}", parameters, body, [registers.get_address(index), source])


def _format_load(opcode: str, count: int, address_operand: str) -> str:
    registers = ", ".join(f"%{word}" for word in range(count))
    outputs = ", ".join(f'"=r"(dst[{word}])' for word in range(count))
    instruction = f"{opcode} {{{registers}}}, [%{count}];"
    return f'asm volatile("{instruction}" : {outputs} : {address_operand} : "memory");'


def cp_async_or_zero(shared_address: Expr, source_address: Expr, predicate: Expr) -> None:
    """Like ``cp_async``, but writes zeros if ``predicate`` is false."""
    body = (
        'asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"'
        ' :: "r"(address), "l"(source), "r"(bytes) : "memory");'
    )
    arguments = [shared_address, source_address, tirx.Select(predicate, 16, 0)]
    parameters = "int address, unsigned long long source, int bytes"
    _emit_call("cp_async_or_zero", parameters, body, arguments)


def store_vector(destination: Expr, words: Sequence[Expr]) -> None:
    """Stores four 32-bit ``words`` at the global address ``destination``."""
    parameters = "void* dst, unsigned x, unsigned y, unsigned z, unsigned w"
    _emit_call("store_vector", parameters, "*(uint4*)dst = {x, y, z, w};", [destination, *words])


def count_arrival(counter: Expr, expected_count: Expr) -> Expr:
    """Increments the global ``counter`` between two fences, and returns its old value.

    The last of ``expected_count`` arrivals resets it to 0, and sees the writes that precede the
    other arrivals.
    """
    fence = 'asm volatile("fence.acq_rel.gpu;" ::: "memory");'
    body = (
        f'unsigned old; {fence} asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;"'
        f' : "=r"(old) : "l"(counter), "r"(count - 1) : "memory"); {fence} return old;'
    )
    arguments = [counter, expected_count]
    parameters = "void* counter, int count"
    return _call_device_function("count_arrival", parameters, body, arguments, "uint32")


def trap() -> None:
    """Aborts the kernel. The next CUDA call that waits for it returns an error."""
    _emit_call("trap", "", 'asm volatile("trap;");')
