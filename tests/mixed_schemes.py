"""Mixed schemes that cover many formats, and tiny checkpoints that have them."""

import itertools

import omniquant
from omniquant.architecture import Architecture
from omniquant.checkpoint.served_size import build_mixed_scheme, list_fused_matrices
from omniquant.models.hub import read_config
from omniquant.scheme import LayerFormat

# In an untied model, the embedding and the head get the first two. Then follow the four matrices of
# each block. The first of these has one bit width in both blocks, with different group sizes.
_BIT_WIDTHS = (8, 6, 4, 2, 8, 3, 4, 6, 3, 8)


def make_mixed_scheme(architecture, offset=0, dtype="float16"):
    """Cycles through all bit widths, and through the valid group sizes of each matrix."""
    bit_widths = itertools.islice(itertools.cycle(_BIT_WIDTHS), offset, None)
    formats = {}
    for index, matrix in enumerate(list_fused_matrices(architecture), offset):
        columns = matrix.in_features
        group_sizes = [size for size in range(32, columns + 1, 32) if columns % size == 0]
        group_size = group_sizes[(index + (matrix.block_index or 0)) % len(group_sizes)]
        formats[matrix] = LayerFormat(next(bit_widths), group_size)
    return build_mixed_scheme(formats, dtype)


def quantize_mixed(model_directory, output_directory, offset=0, dtype="float16"):
    """Returns a round-to-nearest checkpoint in the scheme of ``make_mixed_scheme``."""
    architecture = Architecture.from_config(read_config(model_directory))
    scheme = make_mixed_scheme(architecture, offset, dtype)
    return omniquant.quantize(model_directory, scheme, output_directory, recipe="rtn")
