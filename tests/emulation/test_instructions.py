"""The emulated instructions against NumPy and exact arithmetic."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.emulation.snippets import Snippet, compile_snippets

DTYPES = {"f16": np.dtype("float16"), "bf16": np.dtype(ml_dtypes.bfloat16)}
ELEMENT_COUNT = 2048


def make_elementwise_snippet(instruction, constraint="r"):
    """Operands %1, %2 and %3 are the three rows of the input."""
    inputs = ", ".join(f'"{constraint}"(in[{row * ELEMENT_COUNT} + i])' for row in range(3))
    statement = f'asm("{instruction};" : "=r"(out[i]) : {inputs});'
    return Snippet(f"for (int i = t; i < {ELEMENT_COUNT}; i += 32) {statement}")


def make_mma_snippet(ptx_type):
    return Snippet(f"""unsigned* r = in + 6 * t; float* c = (float*)out + 4 * t;
        asm("mma.sync.aligned.m16n8k16.row.col.f32.{ptx_type}.{ptx_type}.f32 "
            "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
            : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
            : "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]), "r"(r[4]), "r"(r[5]));""")


def make_integer_mma_snippet(types):
    return Snippet(f"""unsigned *r = in + 10 * t, *d = out + 4 * t;
        asm("mma.sync.aligned.m16n8k32.row.col.s32.{types}.s32 "
            "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%10, %11, %12, %13}};"
            : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
            : {", ".join(f'"r"(r[{index}])' for index in range(10))});""")


def make_copy_snippet(byte_count):
    return Snippet(f"""__shared__ alignas(16) unsigned tile[128];
        for (int i = 0; i < 4; ++i) tile[4 * t + i] = 0;
        asm("cp.async.ca.shared.global [%0], [%1], {byte_count}; cp.async.commit_group;"
            :: "r"((unsigned)__cvta_generic_to_shared(tile + 4 * t)), "l"(in + 4 * t));
        asm("cp.async.wait_group 0;");
        ((uint4*)out)[t] = ((uint4*)tile)[t];""")


BYTE_DTYPES = {"u8": "uint8", "s8": "int8"}
REDUCTIONS = {
    "add.s32": lambda words: words.sum(dtype="uint32"),
    "max.u32": np.max,
    "min.u32": np.min,
    "max.s32": lambda words: words.view("int32").max().view("uint32"),
    "min.s32": lambda words: words.view("int32").min().view("uint32"),
}

SNIPPETS = {
    **{f"mma_{a_type}": make_integer_mma_snippet(f"{a_type}.s8") for a_type in BYTE_DTYPES},
    **{
        f"dp4a_{a_type}": make_elementwise_snippet(f"dp4a.{a_type[0]}32.s32 %0, %1, %2, %3")
        for a_type in BYTE_DTYPES
    },
    "cvt_rni": make_elementwise_snippet("cvt.rni.s32.f32 %0, %1", "f"),
    "mad_wide": Snippet("""unsigned long long *d = (unsigned long long*)out + 2 * t, c = 5;
        asm volatile("" : "+l"(c));
        asm("mad.wide.u32 %0, %2, %3, %4; mad.wide.s32 %1, %2, %3, %4;"
            : "=l"(d[0]), "=l"(d[1]) : "r"(in[t]), "r"(in[32 + t]), "l"(c));"""),
    "redux": Snippet(
        "".join(
            f'asm("redux.sync.{name} %0, %1, %2;" : "=r"(out[{32 * row} + t])'
            ' : "r"(in[t]), "r"(t < 8 ? 0xFFu : ~0xFFu));'
            for row, name in enumerate(REDUCTIONS)
        )
    ),
    "shared_accesses": Snippet("""__shared__ alignas(16) unsigned tile[128];
        unsigned base = __cvta_generic_to_shared(tile), *d = out + 8 * t, r[4];
        asm("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
            : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "l"(in + 4 * t));
        asm("st.shared.v2.u32 [%0], {%1, %2}; st.shared.u32 [%0+8], %3; st.shared.u32 [%0+12], %4;"
            :: "r"(base + 16 * t), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]));
        asm("bar.warp.sync 0xffffffff;");
        base += 16 * (31 - t);
        asm("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
            : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3]) : "r"(base));
        asm("ld.shared.u8 %0, [%4+1]; ld.shared.s8 %1, [%4+1];"
            "ld.shared.u16 %2, [%4+2]; ld.shared.s16 %3, [%4+2];"
            : "=r"(d[4]), "=r"(d[5]), "=r"(d[6]), "=r"(d[7]) : "r"(base));"""),
    "last_block_merges": Snippet(
        """unsigned ticket, value;
        out[2 + blockIdx.y] = in[blockIdx.y];
        asm("fence.acq_rel.gpu;");
        asm("atom.relaxed.gpu.global.inc.u32 %0, [%1], 4;" : "=r"(ticket) : "l"(out));
        asm("membar.gl;");
        for (int i = 0; i < 5 && ticket == 4; ++i) {
          asm("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(out + 2 + i));
          asm("atom.global.add.u32 %0, [%1], %2;" : "=r"(out[2 + i]) : "l"(out + 1), "r"(value));
        }""",
        thread_count=1,
        grid_y=5,
    ),
    **{f"copy_{byte_count}": make_copy_snippet(byte_count) for byte_count in (4, 8, 16)},
    "lop3": make_elementwise_snippet("lop3.b32 %0, %1, %2, %3, 0xEA"),
    "lop3_reordered": make_elementwise_snippet("lop3.b32 %0, %3, %2, %1, 0xEA"),
    "prmt": make_elementwise_snippet("prmt.b32 %0, %1, %2, %3"),
    **{
        f"fma_{ptx_type}": make_elementwise_snippet(f"fma.rn.{ptx_type}x2 %0, %1, %2, %3")
        for ptx_type in DTYPES
    },
    **{
        f"cvt_{ptx_type}": make_elementwise_snippet(f"cvt.rn.{ptx_type}x2.f32 %0, %1, %2", "f")
        for ptx_type in DTYPES
    },
    **{f"mma_{ptx_type}": make_mma_snippet(ptx_type) for ptx_type in DTYPES},
    "shuffles": Snippet("""
        out[t] = __shfl_sync(~0u, t, 3, 8);
        out[32 + t] = __shfl_up_sync(~0u, t, 2, 8);
        out[64 + t] = __shfl_down_sync(~0u, t, 2, 8);
        out[96 + t] = __shfl_xor_sync(~0u, t, 5);
        if (t % 2) out[128 + t] = __activemask();
        out[160 + t] = __activemask();"""),
    "short_copy": Snippet("""__shared__ alignas(16) unsigned tile[128];
        asm("cp.async.cg.shared.global [%0], [%1], 16, %2;"
            :: "r"((unsigned)__cvta_generic_to_shared(tile + 4 * t)), "l"(in), "r"(t % 3 * 4));
        asm("cp.async.wait_all;");
        ((uint4*)out)[t] = ((uint4*)tile)[t];"""),
}


@pytest.fixture(scope="module")
def run_snippet():
    program = compile_snippets(SNIPPETS)

    def run_by_name(name, inputs, output_words=ELEMENT_COUNT):
        output = np.zeros(output_words, "uint32")
        program.run(inputs.ravel().view("uint32"), output, function=name)
        return output

    return run_by_name


@pytest.fixture
def random_words():
    return np.random.default_rng(0).integers(2**32, size=(3, ELEMENT_COUNT), dtype="uint32")


def test_lop3_follows_template_operand_order(run_snippet, random_words):
    a, b, c = random_words
    np.testing.assert_array_equal(run_snippet("lop3", random_words), a & b | c)
    np.testing.assert_array_equal(run_snippet("lop3_reordered", random_words), c & b | a)


def test_prmt_selects_or_sign_extends_bytes(run_snippet, random_words):
    sources = random_words[:2].T.copy().view("uint8")
    selectors = random_words[2][:, None] >> np.arange(0, 16, 4)
    selected = np.take_along_axis(sources, selectors & 7, axis=1)
    expected = np.where(selectors & 8, selected // 128 * 255, selected)
    np.testing.assert_array_equal(run_snippet("prmt", random_words).view("uint8"), expected.ravel())


def round_to_nearest_even(exact, dtype):
    info = ml_dtypes.finfo(dtype)
    exponent = max(int(np.frexp(float(exact))[1]) - 1, info.minexp)
    ulp = Fraction(2) ** (exponent - info.nmant)
    rounded = float(round(exact / ulp) * ulp)
    return rounded if abs(rounded) <= float(info.max) else rounded * np.inf


@pytest.mark.parametrize("ptx_type", DTYPES)
def test_fma_rounds_once(run_snippet, random_words, ptx_type):
    dtype = DTYPES[ptx_type]
    operands = random_words.view(dtype)
    operands[~np.isfinite(operands.astype("float32"))] = 1
    # The product is a rounding tie, which the addend breaks. For bf16, the sum exceeds a double's
    # precision.
    info = ml_dtypes.finfo(dtype)
    operands[:, 0] = 1.5, 1 + float(info.eps), -float(info.smallest_subnormal)
    exact = [Fraction(a) * Fraction(b) + Fraction(c) for a, b, c in operands.T.astype("float64")]
    result = run_snippet(f"fma_{ptx_type}", operands).view(dtype).astype("float64")
    np.testing.assert_array_equal(result, [round_to_nearest_even(value, dtype) for value in exact])


@pytest.mark.parametrize("ptx_type", DTYPES)
def test_cvt_packs_first_operand_in_high_half(run_snippet, random_words, ptx_type):
    random_words[:, ::2] &= 0xFFFFF000  # Makes ties common.
    floats = random_words.view("float32")
    floats[0, :3] = np.inf, 65519.0, 65520.0
    with np.errstate(over="ignore", invalid="ignore"):
        expected = floats[[1, 0]].T.astype(DTYPES[ptx_type]).astype("float32")
    result = run_snippet(f"cvt_{ptx_type}", floats).view(DTYPES[ptx_type]).astype("float32")
    np.testing.assert_array_equal(result, expected.ravel())


@pytest.mark.parametrize("ptx_type", DTYPES)
def test_mma_multiplies_fragments(run_snippet, ptx_type):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-9, 9, (16, 16)), rng.integers(-9, 9, (16, 8))
    a_fragments = a.reshape(2, 8, 2, 4, 2).transpose(1, 3, 2, 0, 4).reshape(32, 8)
    b_fragments = b.reshape(2, 4, 2, 8).transpose(3, 1, 0, 2).reshape(32, 4)
    registers = np.hstack([a_fragments, b_fragments]).astype(DTYPES[ptx_type])
    frag_c = run_snippet(f"mma_{ptx_type}", registers, 128).view("float32")
    np.testing.assert_array_equal(frag_c, (a @ b).reshape(2, 8, 4, 2).transpose(1, 2, 0, 3).ravel())


def test_shuffles_stay_within_segments(run_snippet, random_words):
    lane = np.arange(32)
    expected = [
        lane // 8 * 8 + 3,
        np.where(lane % 8 >= 2, lane - 2, lane),
        np.where(lane % 8 < 6, lane + 2, lane),
        lane ^ 5,
        lane % 2 * 0xAAAAAAAA,
        np.full(32, 0xFFFFFFFF),
    ]
    np.testing.assert_array_equal(
        run_snippet("shuffles", random_words, 192), np.concatenate(expected)
    )


def test_cp_async_zero_fills_beyond_source_size(run_snippet):
    rows = run_snippet("short_copy", np.array([7, 9], "uint32"), 128).reshape(32, 4)
    assert rows[:3].tolist() == [[0, 0, 0, 0], [7, 0, 0, 0], [7, 9, 0, 0]]


@pytest.mark.parametrize("byte_count", [4, 8, 16])
def test_cp_async_copies_requested_size(run_snippet, random_words, byte_count):
    expected = random_words[0, :128].reshape(32, 4) * (np.arange(4) < byte_count // 4)
    result = run_snippet(f"copy_{byte_count}", random_words, 128)
    np.testing.assert_array_equal(result, expected.ravel())


@pytest.mark.parametrize("a_type", BYTE_DTYPES)
def test_integer_mma_multiplies_fragments(run_snippet, a_type):
    rng = np.random.default_rng(0)
    a = rng.integers(256, size=(16, 32)).astype(BYTE_DTYPES[a_type])
    b = rng.integers(256, size=(32, 8)).astype("int8")
    c = rng.integers(-(2**30), 2**30, (16, 8), dtype="int32")
    # The row and column of element i of each lane, as the PTX manual states them.
    group, thread = np.divmod(np.arange(32)[:, None], 4)
    i = np.arange(16)
    frag_a = a[group + 8 * ((i >= 4) & (i < 8) | (i >= 12)), thread * 4 + (i & 3) + 16 * (i >= 8)]
    frag_b = b[thread * 4 + (i[:8] & 3) + 16 * (i[:8] >= 4), group]
    c_indices = group + 8 * (i[:4] >= 2), thread * 2 + (i[:4] & 1)
    registers = np.hstack([fragment.view("uint32") for fragment in (frag_a, frag_b, c[c_indices])])
    result = run_snippet(f"mma_{a_type}", registers, 128).view("int32")
    np.testing.assert_array_equal(result, (a.astype("int64") @ b + c)[c_indices].ravel())


@pytest.mark.parametrize("a_type", BYTE_DTYPES)
def test_dp4a_accumulates_byte_products(run_snippet, random_words, a_type):
    a, b, c = random_words
    products = a.view(BYTE_DTYPES[a_type]).astype("int64") * b.view("int8")
    expected = (products.reshape(-1, 4).sum(axis=1) + c).astype("uint32")
    np.testing.assert_array_equal(run_snippet(f"dp4a_{a_type}", random_words), expected)


def test_cvt_rni_rounds_to_even_and_saturates(run_snippet):
    floats = np.zeros((3, ELEMENT_COUNT), "float32")
    floats[0, :9] = 0.5, 1.5, -2.5, -2.51, 2**31, -3e9, np.inf, -np.inf, np.nan
    expected = [0, 2, -2, -3, 2**31 - 1, -(2**31), 2**31 - 1, -(2**31), 0]
    assert run_snippet("cvt_rni", floats).view("int32")[:9].tolist() == expected


def test_mad_wide_keeps_all_product_bits(run_snippet, random_words):
    factors = random_words[0, :64].reshape(2, 32)
    result = run_snippet("mad_wide", factors, 128)
    np.testing.assert_array_equal(result.view("uint64")[::2], factors.prod(0, "uint64") + 5)
    signed_products = factors.view("int32").prod(0, "int64")
    np.testing.assert_array_equal(result.view("int64")[1::2], signed_products + 5)


def test_redux_reduces_lanes_in_mask(run_snippet, random_words):
    groups = np.split(random_words[0, :32], [8])
    expected = [[reduce(group)] * len(group) for reduce in REDUCTIONS.values() for group in groups]
    np.testing.assert_array_equal(run_snippet("redux", random_words, 160), np.concatenate(expected))


def test_shared_loads_extend_by_signedness(run_snippet, random_words):
    rows = random_words[0, :128].reshape(32, 4)[::-1].copy()
    narrow_values = [rows.view(dtype)[:, 1] for dtype in ("uint8", "int8", "uint16", "int16")]
    expected = np.column_stack([rows, *narrow_values]).astype("uint32")
    result = run_snippet("shared_accesses", random_words, 256)
    np.testing.assert_array_equal(result, expected.ravel())


def test_atomics_return_previous_value_and_wrap(run_snippet):
    counter, total, *prefix_sums = run_snippet("last_block_merges", np.uint32([1, 2, 4, 8, 16]), 7)
    assert (counter, total, prefix_sums) == (0, 31, [0, 1, 3, 7, 15])
