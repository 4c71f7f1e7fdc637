"""Translates a kernel's host code, which selects a variant by token count, to C++."""

from collections.abc import Mapping
from typing import Any

from omniquant.runtime.build import LOWERING_OPTIONS
from omniquant.utils.toolchain import use_cuda_toolkit
from tvm_schedules.versions import PrimFunc, tirx, tvm_core

# Token counts are positive, so C's division equals floor division.
_OPERATORS = {"Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "/", "LE": "<=", "LT": "<"}


def format_expression(node: Any) -> str:
    """Returns the C++ for a TIR size or condition ``node`` whose only variable is ``tokens``."""
    node_type = type(node).__name__
    if isinstance(node, int | tirx.IntImm):
        return f"{int(node)}LL"
    if isinstance(node, tirx.Var):
        return "tokens"
    if node_type == "Cast":
        return format_expression(node.value)
    if node_type == "Call" and node.op.name == "tirx.tvm_thread_invariant":
        return format_expression(node.args[0])
    return f"({format_expression(node.a)} {_OPERATORS[node_type]} {format_expression(node.b)})"


def generate_sources(functions: Mapping[str, PrimFunc], target: Any) -> tuple[str, dict[str, str]]:
    """Returns the CUDA source of ``functions``, and each one's body for ``Linear::launch``."""
    lowered_modules = []

    @tvm_core.instrument.pass_instrument
    class CaptureHostCode:
        def run_before_pass(self, module: Any, info: Any) -> None:
            if info.name == "tirx.MakePackedAPI":
                lowered_modules.append(module)

    module = tvm_core.IRModule(
        {name: function.with_attr("global_symbol", name) for name, function in functions.items()}
    )
    pass_context = tvm_core.transform.PassContext(
        config=LOWERING_OPTIONS, instruments=[CaptureHostCode()]
    )
    with use_cuda_toolkit(), pass_context:
        source = tirx.build(module, target).imports[0].inspect_source("cuda")
    return source, {name: _HostCodeTranslator(lowered_modules[0], name).body for name in functions}


class _HostCodeTranslator:
    """Translates the host function ``name`` of a lowered ``module`` to the C++ in ``body``."""

    def __init__(self, module: Any, name: str) -> None:
        self._module, function = module, module[name]
        self._arrays = {array: f"arrays[{index}]" for index, array in enumerate(function.params)}
        self.body = self._format_statement(function.body) + "return cudaSuccess;\n"

    def _format_statement(self, node: Any) -> str:
        if isinstance(node, tirx.SeqStmt):
            return "".join(map(self._format_statement, node.seq))
        if isinstance(node, tirx.DeclBuffer):
            self._arrays[node.buffer] = self._format_argument(node.data)
            return ""
        if isinstance(node, tirx.IfThenElse):
            then_code = self._format_statement(node.then_case)
            else_code = self._format_statement(node.else_case)
            condition = format_expression(node.condition)
            return f"if ({condition}) {{\n{then_code}}} else {{\n{else_code}}}\n"
        return self._format_launch(node.value.args[0].value, list(node.value.args)[1:])

    def _format_argument(self, node: Any) -> str:
        is_array = getattr(getattr(node, "op", None), "name", None) == "tirx.buffer_data"
        return self._arrays[node.args[0]] if is_array else format_expression(node)

    def _format_launch(self, kernel: str, values: list[Any]) -> str:
        """``values`` holds the kernel's arguments, followed by its launch parameters."""
        tags = list(self._module[kernel].attrs["tirx.kernel_launch_params"])
        sizes = dict(zip(tags, map(format_expression, values[-len(tags) :]), strict=True))
        grid, block = (
            f"dim3({', '.join(sizes.get(f'{index}.{axis}', '1') for axis in 'xyz')})"
            for index in ("blockIdx", "threadIdx")
        )
        shared_bytes = sizes.get("tirx.use_dyn_shared_memory", "0")
        arguments = ", ".join(map(self._format_argument, values[: -len(tags)]))
        call = f"launch({kernel}, {grid}, {block}, {shared_bytes}, stream, {arguments})"
        return f"if (cudaError_t status = {call}) return status;\n"
