"""The emulator detects each kind of kernel bug that it is meant to detect."""

import numpy as np
import pytest

from tests.emulation import THREAD_ORDERS, EmulationError
from tests.emulation.rewrite import rewrite_source
from tests.emulation.snippets import Snippet, compile_snippets

WORD_COUNT = 256
POISON = 0xFFFFFFFF
SHARED = "__shared__ alignas(16) unsigned tile[256];\n"
COMMIT = 'asm volatile("cp.async.commit_group;");'


def format_cp_async(destination, source):
    return f"""asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
        :: "r"((unsigned)__cvta_generic_to_shared(tile + {destination})), "l"(in + {source}));"""


def make_two_copy_snippet(wait):
    """Copies each half of the output in one group. Any poison comes from an incomplete copy."""
    return Snippet(f"""{SHARED}
        for (int i = 0; i < 8; ++i) tile[8 * t + i] = 0;
        __syncthreads();
        {format_cp_async("4 * t", "4 * t")} {COMMIT}
        {format_cp_async("128 + 4 * t", "128 + 4 * t")} {COMMIT} {wait}
        __syncthreads();
        for (int i = 0; i < 8; ++i) out[8 * t + i] = tile[8 * t + i];""")


def make_shared_array_snippet(word_count):
    return Snippet(f"__shared__ unsigned big[{word_count}];\nbig[t] = 0;")


FAULTING_SNIPPETS = {
    "read_past_end": (Snippet("out[t] = in[225 + t];"), "use-after-poison"),
    "write_before_start": (Snippet("out[t - 1] = 0;"), "heap-buffer-overflow"),
    "past_shared": (Snippet(SHARED + "out[t] = tile[225 + t];"), "use-after-poison"),
    "past_local": (
        Snippet("unsigned r[31]; r[t] = 1; out[t] = r[in[0]];"),
        "stack-buffer-overflow",
    ),
    "misaligned_vector": (Snippet("*(uint4*)out = *(uint4*)(in + 2);"), "misaligned address"),
    "misaligned_ld": (
        Snippet(
            'asm("ld.global.nc.v2.u32 {%0, %1}, [%2];" : "=r"(out[0]), "=r"(out[1]) : "l"(in + 1));'
        ),
        "misaligned 8-byte read",
    ),
    "copy_misaligned": (Snippet(SHARED + format_cp_async(2, 0)), "misaligned 16-byte access"),
    "copy_past_shared": (Snippet(SHARED + format_cp_async(256, 0)), "out of bounds"),
    "copy_past_global": (Snippet(SHARED + format_cp_async(0, 256)), "use-after-poison"),
    "skipped_barrier": (Snippet("if (t < 32) __syncthreads();", 64), "exited without reaching"),
    "split_barrier": (
        Snippet("if (t < 32) __syncthreads();\nelse __syncthreads();", 64),
        "threads wait on lines",
    ),
    "partial_warp_shuffle": (
        Snippet("if (t < 16) __shfl_xor_sync(~0u, t, 1);\n__syncthreads();"),
        "deadlock",
    ),
    "trap": (Snippet('if (t == 5) asm("trap;");'), "executed trap"),
    "too_many_threads": (Snippet("out[0] = 0;", thread_count=1056), "block of .* outside"),
    "too_many_blocks": (Snippet("out[0] = 0;", grid_y=65536), "grid of .* outside"),
    "too_much_shared": (make_shared_array_snippet(12289), "over the limit of 49152"),
}

COMPLETING_SNIPPETS = {
    "no_wait": make_two_copy_snippet(""),
    "wait_for_first": make_two_copy_snippet('asm volatile("cp.async.wait_group 1;");'),
    "wait_for_both": make_two_copy_snippet('asm volatile("cp.async.wait_group %0;" :: "n"(0));'),
    "unwritten_shared": Snippet(
        SHARED + "out[32 * blockIdx.y + t] = tile[t]; tile[t] = 0;", grid_y=8
    ),
    "race": Snippet(SHARED + "tile[t] = in[t]; if (t >= 32) out[t] = tile[t - 32];", 64),
    "max_shared": make_shared_array_snippet(12288),
}


@pytest.fixture(scope="module")
def run_snippet():
    program = compile_snippets(
        {name: row[0] for name, row in FAULTING_SNIPPETS.items()} | COMPLETING_SNIPPETS
    )

    def run_by_name(name, order="forward"):
        output = np.zeros(WORD_COUNT, "uint32")
        program.run(np.arange(WORD_COUNT, dtype="uint32"), output, order=order, function=name)
        return output

    return run_by_name


@pytest.mark.parametrize("name", FAULTING_SNIPPETS)
def test_fault_is_trapped(run_snippet, name):
    with pytest.raises(EmulationError, match=FAULTING_SNIPPETS[name][1]):
        run_snippet(name)


@pytest.mark.parametrize("order", THREAD_ORDERS)
@pytest.mark.parametrize(
    ("name", "completed_words"), [("no_wait", 0), ("wait_for_first", 128), ("wait_for_both", 256)]
)
def test_cp_async_completes_only_at_wait(run_snippet, name, completed_words, order):
    assert run_snippet(name, order).tolist() == [
        *range(completed_words),
        *[POISON] * (WORD_COUNT - completed_words),
    ]


def test_shared_memory_is_poisoned_for_each_block(run_snippet):
    assert (run_snippet("unwritten_shared") == POISON).all()


def test_shared_memory_at_limit_is_accepted(run_snippet):
    assert not run_snippet("max_shared").any()


def test_reverse_order_exposes_race(run_snippet):
    assert run_snippet("race", "forward")[32:64].tolist() == list(range(32))
    assert (run_snippet("race", "reverse")[32:64] == POISON).all()


@pytest.mark.parametrize(
    ("instruction", "message"),
    [
        ("lop4.b32 %0, %1, %1, %1, 1;", "unknown PTX instruction"),
        ("prmt.b32 %0, %1, %1;", "wrong number of operands"),
        ("ld.global.v4.u32 {%0, %0}, [%1];", "vector of 4"),
        ("ld.global.u32 %0, %1;", "expected an address"),
    ],
)
def test_malformed_ptx_is_rejected(instruction, message):
    with pytest.raises(EmulationError, match=message):
        rewrite_source(f'asm("{instruction}" : "=r"(d) : "r"(a));')
