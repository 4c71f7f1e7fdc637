"""Translates each `asm` statement into calls of the functions in ptx.h that emulate its opcodes."""

import re
from collections.abc import Iterator

from tests.emulation.errors import EmulationError

_STATEMENT_START = re.compile(r"\b(?:asm|__asm__)\s*(?:volatile|__volatile__)?\s*\(")
_STRING = r'"(?:[^"\\]|\\.)*"'
_CACHE_HINTS = r"(?:\.L1::(?:no_allocate|evict_\w+))?(?:\.L2::(?:64|128|256)B)?"
_SHARED = r"shared(?:::cta)?"
_SCOPE = r"\.(?:cta|gpu|sys)"
_LOAD_MODE = rf"(?:\.volatile|\.(?:relaxed|acquire){_SCOPE})?"
_STORE_MODE = rf"(?:\.volatile|\.(?:relaxed|release){_SCOPE})?"
_ATOMIC_MODE = rf"(?:\.(?:relaxed|acquire|release|acq_rel))?(?:{_SCOPE})?"
_INTEGER_MMA = r"mma\.sync\.aligned\.m16n8k32\.row\.col\.s32"
_MMA = r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32"
_LDMATRIX = r"ldmatrix\.sync\.aligned\.m8n8"

_BYTE_TYPES = {"u": "uint8_t", "s": "int8_t"}
_WORD_TYPES = {"u32": "uint32_t", "s32": "int32_t"}
_SPACES = {"global": "emulation::ptx::kGlobal", _SHARED: "emulation::ptx::kShared"}
# (opcode suffix, element type, vector length) of loads and stores.
_ACCESSES = [
    (r"\.[ub]8", "uint8_t", ""),
    (r"\.s8", "int8_t", ""),
    (r"\.[ub]16", "uint16_t", ""),
    (r"\.s16", "int16_t", ""),
    (r"\.[usbf]32", "uint32_t", ""),
    (r"\.[usb]64", "uint64_t", ""),
    (r"\.v2\.[usbf]32", "uint32_t", 2),
    (r"\.v4\.[usbf]32", "uint32_t", 4),
]
# Maps the opcode suffix of an atomic or a reduction to its operation in ptx.h.
_OPERATIONS = {
    r"add\.[us]32": "add<uint32_t>",
    **{
        rf"{name}\.{suffix}": f"{name}<{c_type}>"
        for name in ("min", "max")
        for suffix, c_type in _WORD_TYPES.items()
    },
}
_ATOMIC_OPERATIONS = _OPERATIONS | {r"add\.f32": "add<float>", r"inc\.u32": "increment"}

# (opcode pattern, function, operands). `d` is a destination, `s` a source, `i` an immediate and `a`
# an address. A digit gives the length of a vector operand, and `?` marks an optional operand.
_INSTRUCTIONS = [
    (r"lop3\.b32", "lop3", "d s s s i"),
    (r"prmt\.b32", "prmt", "d s s s"),
    (r"fma\.rn\.f16x2", "fma_pair<emulation::kHalf>", "d s s s"),
    (r"fma\.rn\.bf16x2", "fma_pair<emulation::kBfloat16>", "d s s s"),
    (r"cvt\.rn\.f16x2\.f32", "cvt_pair<emulation::kHalf>", "d s s"),
    (r"cvt\.rn\.bf16x2\.f32", "cvt_pair<emulation::kBfloat16>", "d s s"),
    (rf"{_MMA}\.f16\.f16\.f32", "mma<emulation::kHalf>", "d4 s4 s2 s4"),
    (rf"{_MMA}\.bf16\.bf16\.f32", "mma<emulation::kBfloat16>", "d4 s4 s2 s4"),
    *(
        (rf"{_LDMATRIX}\.x{count}{suffix}\.{_SHARED}\.b16", f"ldmatrix<{flag}>", f"d{count} a")
        for count in (1, 2, 4)
        for suffix, flag in (("", "false"), (r"\.trans", "true"))
    ),
    *(
        row
        for a, a_type in _BYTE_TYPES.items()
        for b, b_type in _BYTE_TYPES.items()
        for row in (
            (rf"{_INTEGER_MMA}\.{a}8\.{b}8\.s32", f"mma_int8<{a_type}, {b_type}>", "d4 s4 s2 s4"),
            (rf"dp4a\.{a}32\.{b}32", f"dp4a<{a_type}, {b_type}>", "d s s s"),
        )
    ),
    *(
        (rf"mad\.wide\.{suffix}", f"mad_wide<{c_type}>", "d s s s")
        for suffix, c_type in _WORD_TYPES.items()
    ),
    (r"cvt\.rni\.s32\.f32", "cvt_rni", "d s"),
    *(
        row
        for name, space in _SPACES.items()
        for suffix, element, length in _ACCESSES
        for row in (
            (
                rf"ld{_LOAD_MODE}\.{name}(?:\.(?:ca|cg|cs|cv))?(?:\.nc)?{_CACHE_HINTS}{suffix}",
                f"ld<{space}, {element}>",
                f"d{length} a",
            ),
            (
                rf"st{_STORE_MODE}\.{name}(?:\.(?:wb|cg|cs|wt))?{suffix}",
                f"st<{space}, {element}>",
                f"a s{length}",
            ),
        )
    ),
    *(
        (
            rf"{opcode}{_ATOMIC_MODE}\.{name}\.{suffix}",
            f"{opcode}<{space}, emulation::ptx::{operation}>",
            operands,
        )
        for opcode, operands in (("atom", "d a s"), ("red", "a s"))
        for name, space in _SPACES.items()
        for suffix, operation in _ATOMIC_OPERATIONS.items()
    ),
    *(
        (rf"redux\.sync\.{suffix}", f"redux<emulation::ptx::{operation}>", "d s s")
        for suffix, operation in _OPERATIONS.items()
    ),
    (r"bar\.warp\.sync", "bar_warp_sync", "s"),
    (rf"fence(?:\.(?:sc|acq_rel))?{_SCOPE}|membar\.(?:cta|gl|sys)", "fence", ""),
    (r"prefetch\.global\.L[12]", "prefetch", "a"),
    (r"trap", "trap", ""),
    (rf"cp\.async\.ca\.{_SHARED}\.global{_CACHE_HINTS}", "cp_async", "a a i s?"),
    (rf"cp\.async\.cg\.{_SHARED}\.global{_CACHE_HINTS}", "cp_async_cg", "a a i s?"),
    (r"cp\.async\.commit_group", "cp_async_commit_group", ""),
    (r"cp\.async\.wait_group", "cp_async_wait_group", "i"),
    (r"cp\.async\.wait_all", "cp_async_wait_all", ""),
    (r"griddepcontrol\.wait", "griddepcontrol_wait", ""),
    (r"griddepcontrol\.launch_dependents", "griddepcontrol_launch_dependents", ""),
]

_REGISTER_TYPES = {"h": "uint16_t", "r": "uint32_t", "f": "uint32_t", "l": "uint64_t"}


def rewrite_inline_ptx(source: str) -> str:
    """Returns ``source`` with every `asm` statement translated, preserving line numbers."""
    while start := _STATEMENT_START.search(source):
        rest = source[start.end() :]
        body = rest[: next(index for index, char in _iterate_top_level(rest) if char == ")")]
        end = start.end() + len(body) + 1
        newlines = "\n" * source.count("\n", start.start(), end)
        source = source[: start.start()] + _translate_asm(body) + newlines + source[end:]
    return source


def _iterate_top_level(text: str) -> Iterator[tuple[int, str]]:
    """Yields (index, character) for the characters outside string literals and brackets."""
    depth = 0
    for token in re.finditer(rf"{_STRING}|.", text, re.DOTALL):
        if token[0] in "([{":
            depth += 1
        elif depth == 0:
            yield token.start(), token[0]
        elif token[0] in ")]}":
            depth -= 1


def _split_top_level(text: str, separator: str) -> list[str]:
    separator_indices = [index for index, char in _iterate_top_level(text) if char == separator]
    bounds = zip([-1, *separator_indices], [*separator_indices, len(text)], strict=True)
    return [text[start + 1 : end].strip() for start, end in bounds] if text.strip() else []


def _translate_asm(body: str) -> str:
    template, outputs, inputs, *_ = [*_split_top_level(body, ":"), "", ""]
    declarations, write_backs = [], []
    for index, binding in enumerate(_split_top_level(outputs, ",") + _split_top_level(inputs, ",")):
        match = re.fullmatch(r'"([=+]?)&?([hrfln])"\s*(\(.*\))', " ".join(binding.split()))
        if not match:
            raise EmulationError(f"unsupported asm operand: {binding}")
        access, constraint, value = match.groups()
        declarations.append(_declare_operand(f"ptx_{index}", access, constraint, value))
        if access:
            write_backs.append(f"emulation::ptx::from_register({value}, ptx_{index});")
    text = "".join(literal[1:-1] for literal in re.findall(_STRING, template))
    instructions = _split_top_level(re.sub(r"\\[nt]", " ", text), ";")
    calls = [_translate_instruction(instruction) for instruction in instructions if instruction]
    return f"do {{ {' '.join(declarations + calls + write_backs)} }} while (0)"


def _declare_operand(name: str, access: str, constraint: str, value: str) -> str:
    if constraint == "n":
        return f"constexpr auto {name} = {value};"
    register = _REGISTER_TYPES[constraint]
    if access == "=":
        # The poison value exposes an instruction that reads a write-only operand.
        return f"{register} {name} = {register}(-1);"
    qualifier = "" if access else "const "
    return f"{qualifier}{register} {name} = emulation::ptx::to_register<{register}>({value});"


def _translate_instruction(instruction: str) -> str:
    opcode, operand_text = re.fullmatch(r"([\w.:]*)(.*)", instruction).groups()
    entry = next((row for row in _INSTRUCTIONS if re.fullmatch(row[0], opcode)), None)
    if entry is None:
        raise EmulationError(f"unknown PTX instruction: {instruction}")
    _, function, signature = entry
    roles, operands = signature.split(), _split_top_level(operand_text, ",")
    if not len(roles) - signature.count("?") <= len(operands) <= len(roles):
        raise EmulationError(f"wrong number of operands: {instruction}")
    arguments = [
        _translate_operand(role.rstrip("?"), text)
        for role, text in zip(roles, operands, strict=False)
    ]
    return f"emulation::ptx::{function}({', '.join(arguments)});"


def _translate_operand(role: str, operand: str) -> str:
    kind, length = role[0], role[1:]
    if length:
        elements = _split_top_level(operand[1:-1], ",")
        if not operand.startswith("{") or len(elements) != int(length):
            raise EmulationError(f"expected a vector of {length} registers, not {operand}")
        prefix = "&" if kind == "d" else ""
        return "{" + ", ".join(prefix + _translate_scalar(element) for element in elements) + "}"
    if kind == "a":
        if not re.fullmatch(r"\[.*\]", operand):
            raise EmulationError(f"expected an address, not {operand}")
        return " + ".join(_translate_scalar(term) for term in _split_top_level(operand[1:-1], "+"))
    if kind == "i":
        return f"std::integral_constant<uint32_t, {_translate_scalar(operand)}>()"
    return _translate_scalar(operand)


def _translate_scalar(operand: str) -> str:
    if re.fullmatch(r"%\d+", operand):
        return f"ptx_{operand[1:]}"
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", operand):
        return f"0x{operand[2:]}u"
    if re.fullmatch(r"-?(?:0[xX][0-9a-fA-F]+|\d+)U?", operand):
        return operand
    raise EmulationError(f"unsupported PTX operand: {operand}")
