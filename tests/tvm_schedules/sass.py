"""Compiles generated CUDA with nvcc and parses the SASS disassembly."""

import hashlib
import inspect
import re
import subprocess
from dataclasses import dataclass

from omniquant.runtime.build import LOWERING_OPTIONS
from scripts.gpu_check.nvcc import compile_cubin, find_cuda_tool
from tests.emulation.program import make_module
from tests.emulation.toolchain import REPOSITORY_ROOT
from tvm_schedules.versions import Target, tirx, tvm_core

# One mma.m16n8k16 consumes 16 x 16 weights, from 32 lanes, and an m16n8k32 twice as many.
_WEIGHTS_PER_LANE_PER_MMA = 8


@dataclass(frozen=True)
class MachineCode:
    """The disassembly of one kernel."""

    register_count: int
    lines: list[str]
    """Instructions, and labels, which end in a colon."""

    def get_opcodes(self, start=0, stop=None):
        instructions = (line for line in self.lines[start:stop] if not line.endswith(":"))
        return [re.match(r"(?:@\S+ )?(\w+)", line)[1] for line in instructions]

    def find_lines(self, opcode):
        """Returns the indices of the lines whose opcode matches the pattern ``opcode``."""
        return [i for i, line in enumerate(self.lines) if re.match(rf"(@\S+ )?{opcode}\b", line)]

    @property
    def has_spills(self):
        return bool(self.find_lines("(STL|LDL)"))

    @property
    def main_loop(self):
        """The opcodes of the innermost loop that contains the mma instructions.

        If the loop is fully unrolled, those from the preceding barrier to the last mma.
        """
        first_mma, *_, last_mma = self.find_lines("[HI]MMA")
        for end in self.find_lines("BRA"):
            start = self.lines.index(re.search(r"\((\S+)\)", self.lines[end])[1] + ":")
            if start < first_mma < end:
                return self.get_opcodes(start, end + 1)
        barrier = max((i for i in self.find_lines("BAR") if i < first_mma), default=0)
        return self.get_opcodes(barrier, last_mma + 1)

    @property
    def has_int_to_float_conversion(self):
        return any(opcode.startswith("I2F") for opcode in self.main_loop)

    def count_instructions_per_weight(self, bits):
        loop = self.main_loop
        # On the float tensor cores, six-bit weights use a second mma, for their zero-points.
        float_mma_count = loop.count("HMMA") / (2 if bits == 6 else 1)
        return len(loop) / ((float_mma_count + 2 * loop.count("IMMA")) * _WEIGHTS_PER_LANE_PER_MMA)


def make_cuda_target(architecture):
    return Target({"kind": "cuda", "arch": architecture}, host="llvm")


def generate_source(functions, architecture):
    """Returns the CUDA source. Function NAME has the kernels NAME_kernel, NAME_kernel_1, ..."""
    with tvm_core.transform.PassContext(config=LOWERING_OPTIONS):
        module = tirx.build(make_module(functions), make_cuda_target(architecture))
    return module.imports[0].inspect_source("cuda")


def compile_and_disassemble(source, architecture):
    """Returns the ``MachineCode`` of each kernel in ``source``, by name."""
    cubin = compile_cubin(source, architecture, _get_cubin_directory())
    listing = subprocess.check_output([find_cuda_tool("nvdisasm"), "-c", cubin], text=True)
    kernels = {}
    for section in listing.split("//--------------------- .text.")[1:]:
        lines = re.findall(r"^\s+/\*[0-9a-f]+\*/\s+(.*?) ?;|^(\.L\w+:)", section, re.MULTILINE)
        register_count = max(map(int, re.findall(r"\bR(\d+)", section))) + 1
        kernels[section.split()[0]] = MachineCode(register_count, ["".join(line) for line in lines])
    return kernels


def _get_cubin_directory():
    """Returns a persistent cache directory that changes with nvcc's version and flags."""
    version = subprocess.check_output([find_cuda_tool("nvcc"), "--version"], text=True)
    key = version + inspect.getsource(inspect.getmodule(compile_cubin))
    return REPOSITORY_ROOT / "build" / "cubins" / hashlib.sha256(key.encode()).hexdigest()[:16]
