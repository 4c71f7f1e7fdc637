"""Rewrites TVM's CUDA source as C++ that compiles with the headers in include/.

Only two constructs cannot be handled by macros: `asm` statements and `__shared__` declarations.
All other code is unchanged, and line numbers are preserved.

A native program compiles the result with src/*.cc and launches it through cuda_runtime.h.
"""

import re

from tests.emulation.inline_ptx import rewrite_inline_ptx

_SHARED_ARRAY = re.compile(
    r"(?:extern )?__shared__ (?:(?:alignas|__align__)\((?P<alignment>\d+)\) )?"
    r"(?P<type>[\w ]+) (?P<name>\w+)\[(?P<length>\d*)\];"
)
_KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\((\d+)[^)]*\) )?(\w+)\(")


def rewrite_source(source: str) -> str:
    """Returns the CUDA ``source`` as C++, followed by the table `emulated_kernels` of launch.h."""
    rewritten = _SHARED_ARRAY.sub(_rewrite_shared_array, rewrite_inline_ptx(source))
    return rewritten + _generate_kernel_table(source)


def _rewrite_shared_array(array: re.Match[str]) -> str:
    element = array["type"]
    memory = "emulation::dynamic_shared()"
    if array["length"]:
        size = f"sizeof({element}) * {array['length']}"
        alignment = array["alignment"] or f"alignof({element})"
        memory = f"emulation::static_shared(__LINE__, {size}, {alignment})"
    return f"{element}* const {array['name']} = static_cast<{element}*>({memory});"


def _generate_kernel_table(source: str) -> str:
    bounds = {name: f", {bound}" if bound else "" for bound, name in _KERNEL.findall(source)}
    entries = "".join(
        f'  emulation::KernelAdapter<{name}>::describe("{name}"{bound}),\n'
        for name, bound in bounds.items()
    )
    return f"\nconst emulation::Kernel emulated_kernels[] = {{\n{entries}  {{}}}};\n"
