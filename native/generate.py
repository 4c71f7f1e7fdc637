"""Writes kernels.cu for CMake: the generated CUDA, and the registry that kernels.h declares."""

import math
import re
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from native.host_code import format_expression, generate_sources
from omniquant.benchmark.kernels import get_decoder_ops
from omniquant.benchmark.model_presets import get_preset
from omniquant.compiler.weight_formats import parse_scheme
from omniquant.errors import OmniQuantError
from omniquant.runtime.devices import find_target
from omniquant.utils.atomic import write_file_atomically
from scripts.cli import run_command
from tvm_schedules.dispatch import LinearKernel
from tvm_schedules.layout import to_numpy_dtype
from tvm_schedules.ops.linear import LinearOp
from tvm_schedules.testing.cases import OPS, TOKEN_COUNTS, get_op_id
from tvm_schedules.testing.reference import get_tolerance, make_random_test_case
from tvm_schedules.versions import tirx


def _format_array_list(kernel: LinearKernel) -> str:
    """Returns the C++ initializers of the ``omniquant::Array`` of each kernel argument."""
    op, tokens = kernel.op, [tirx.Var("tokens", "int64")]
    roles = dict.fromkeys(kernel.get_output_signature(tokens), "Scratch") | {"output": "Output"}
    roles |= dict.fromkeys(op.matrix.arrays, "Matrix")
    return "".join(
        f'{{"{name}", "{dtype}", Role::k{roles.get(name, "Input")}, '
        f"size_t({format_expression(math.prod(shape) * to_numpy_dtype(dtype).itemsize)})}},\n"
        for name, (shape, dtype) in (
            op.get_input_signature(tokens) | kernel.get_output_signature(tokens)
        ).items()
    )


def _write_test_case(op: LinearOp, output_directory: Path) -> None:
    """Writes the concatenated inputs and the expected float32 output, which check.cc reads."""
    test_case = make_random_test_case(op, TOKEN_COUNTS[-1])
    arrays = [*test_case.inputs, test_case.expected.astype(np.float32)]
    with write_file_atomically(output_directory / f"{get_op_id(op)}.bin") as path:
        path.write_bytes(b"".join(array.tobytes() for array in arrays))


def main(
    output_directory: Path,
    architecture: Annotated[str, typer.Option(help="Selects the kernel configs, such as sm_80.")],
    cases: Annotated[str, typer.Option(help="A regex for the names of the edge cases.")] = ".",
    shape: Annotated[str, typer.Option(help="The model whose matrices to add.")] = "llama-7b",
    schemes: Annotated[
        list[str] | None, typer.Option(help="A scheme for those matrices. Repeatable.")
    ] = None,
) -> None:
    """Write kernels.cu, and a test case for each edge case, into OUTPUT_DIRECTORY."""
    edge_case_ops = [op for op in OPS if re.search(cases, get_op_id(op))]
    if not edge_case_ops:
        raise OmniQuantError(f"No edge case's name matches {cases!r}; change --cases.")
    model_ops = [
        op
        for scheme in map(parse_scheme, schemes or ())
        for op in get_decoder_ops(get_preset(shape, 1), scheme).values()
    ]
    target = find_target(architecture)
    kernels = {get_op_id(op): LinearKernel(op, target) for op in edge_case_ops + model_ops}
    functions = {name: kernel.build_function() for name, kernel in kernels.items()}
    device_source, launcher_bodies = generate_sources(functions, target)
    linear_entries = "".join(
        f'{{"{name}", {get_tolerance(kernel.op) if kernel.op in edge_case_ops else 0},\n'
        "[](long long tokens) { return std::vector<Array>{\n"
        f"{_format_array_list(kernel)}}}; }},\n"
        "[](void* const* arrays, long long tokens, cudaStream_t stream) -> cudaError_t {\n"
        f"{launcher_bodies[name]}}}}},\n"
        for name, kernel in kernels.items()
    )
    getters = (
        ("Linear", "linears", linear_entries),
        ("long long", "edge_token_counts", ", ".join(map(str, TOKEN_COUNTS))),
    )
    definitions = "".join(
        f"const std::vector<{element_type}>& omniquant::{name}() {{\n"
        f"static const std::vector<{element_type}> all{{\n{values}}};\nreturn all;\n}}\n"
        for element_type, name, values in getters
    )
    for op in edge_case_ops:
        _write_test_case(op, output_directory)
    source = f'#include "launch.h"\n{device_source}\nusing omniquant::Linear;\n{definitions}'
    with write_file_atomically(output_directory / "kernels.cu") as path:
        path.write_text(source, encoding="utf-8")


if __name__ == "__main__":
    run_command(main)
