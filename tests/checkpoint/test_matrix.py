import numpy as np
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from hypothesis import given, settings
from hypothesis import strategies as st

from omniquant.checkpoint.matrix import unpack_rows


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    bits=st.sampled_from([2, 3, 4, 6]),
    row_count=st.integers(1, 5),
    column_count=st.integers(1, 200),
)
def test_unpack_rows_inverts_compressed_tensors_packing(bits, row_count, column_count):
    qweight = np.random.default_rng(column_count).integers(0, 2**bits, (row_count, column_count))
    packed = pack_to_int32(torch.tensor(qweight - 2 ** (bits - 1), dtype=torch.int8), bits)
    np.testing.assert_array_equal(unpack_rows(packed.numpy(), bits, column_count), qweight)
