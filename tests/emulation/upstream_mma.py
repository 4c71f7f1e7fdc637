"""TVM's `ldmatrix` and `mma` schedule, which is known to be correct on hardware."""

import functools

from tvm import te
from tvm.testing.tir import mma_schedule

from tvm_schedules.versions import PrimFunc, create_prim_func


@functools.cache
def build_upstream_matmul(size: int, b_transposed: bool, shared_scope: str) -> PrimFunc:
    """Returns a [size, size] fp16 matmul with fp32 accumulation, in blocks of four warps."""
    # This import is slow, so it does not run during test collection.
    from tvm.s_tir.tensor_intrin import cuda as intrinsics

    a = te.placeholder((size, size), "float16", name="A")
    b = te.placeholder((size, size), "float16", name="B")
    k = te.reduce_axis((0, size), name="k")

    def compute_element(i, j):
        right = b[j, k] if b_transposed else b[k, j]
        return te.sum(a[i, k].astype("float32") * right.astype("float32"), axis=k)

    group = intrinsics.get_mma_intrin_group(
        load_scope=shared_scope,
        store_scope="global",
        in_dtype="float16",
        out_dtype="float32",
        trans_a=False,
        trans_b=b_transposed,
        not_use_mma_store_intrinic=False,
    )

    def map_to_fragment(i, j):
        return i // 16, j // 16, *intrinsics.shared_16x16_to_ldmatrix_32x8_layout(i % 16, j % 16)

    schedule = mma_schedule(
        create_prim_func([a, b, te.compute((size, size), compute_element, name="C")]),
        k_inner=16,
        in_dtype="float16",
        b_transposed=b_transposed,
        i_factors=[None, 1, 2, 1, 1],
        j_factors=[1, None, 2, 1, 1],
        k_factors=[None, 2, 1],
        index_map_A=map_to_fragment,
        index_map_B=map_to_fragment,
        index_map_C=map_to_fragment,
        ldmatrix_a_intrin=group["load_a"],
        ldmatrix_b_intrin=group["load_b"],
        mma_intrin=group["compute"],
        mma_fill_intrin=group["init"],
        mma_store_intrin=group["store"],
        shared_scope=shared_scope,
    )
    return schedule.mod["main"]
