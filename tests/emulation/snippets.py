"""Wraps snippets of CUDA as functions of one module, so that tests share one compilation."""

from dataclasses import dataclass

from tests.emulation import EmulatedProgram
from tvm_schedules.tir.builder import (
    build_prim_func,
    declare_parameter,
    emit_kernel_body,
    make_size_variable,
)
from tvm_schedules.versions import PrimFunc, T


@dataclass(frozen=True)
class Snippet:
    """A kernel body, with the variables `unsigned* in`, `unsigned* out` and `t` (threadIdx.x)."""

    body: str
    thread_count: int = 32
    grid_y: int = 1


def compile_snippets(snippets: dict[str, Snippet]) -> EmulatedProgram:
    """Returns a program with a function ``(in, out)`` for each key of ``snippets``."""
    return EmulatedProgram(
        {name: _build_function(name, snippet) for name, snippet in snippets.items()}
    )


def _build_function(name: str, snippet: Snippet) -> PrimFunc:
    callee = f"{name}_body"
    source = (
        f"__device__ void {callee}(unsigned* in, unsigned* out, int t) {{\n{snippet.body}\n}}\n"
    )

    def emit_kernel() -> None:
        inputs = declare_parameter("inputs", [make_size_variable("input_words")], "uint32")
        outputs = declare_parameter("outputs", [make_size_variable("output_words")], "uint32")
        with (
            emit_kernel_body(),
            T.launch_thread("blockIdx.y", snippet.grid_y),
            T.launch_thread("threadIdx.x", snippet.thread_count) as thread_index,
        ):
            arguments = inputs.data, outputs.data, thread_index
            T.evaluate(T.cuda.func_call(callee, *arguments, source_code=source, return_type="void"))

    return build_prim_func(emit_kernel)
