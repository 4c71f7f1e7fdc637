"""The file and shard names of a checkpoint, and the quantization format of each matrix."""

from omniquant.architecture import Architecture
from omniquant.scheme import LayerFormat, Scheme

MANIFEST_FILE = "omniquant.json"
CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
INDEX_FILE = "model.safetensors.index.json"
EMBEDDING_QPARAMS_FILE = "embedding_grid.safetensors"
"""The embedding's scales and zero-points. The index omits this file, because third-party loaders
reject tensors that match no parameter of the model."""

VOCAB_SHARD = "tables"
"""The shard with every tensor outside the blocks, such as the embedding and the LM head."""


def get_block_shard_name(index: int) -> str:
    """Returns the name of the shard that stores block ``index``."""
    return f"block-{index:03}"


def get_shard_file_name(shard_name: str) -> str:
    """Returns the file name of the shard ``shard_name``."""
    return f"model-{shard_name}.safetensors"


def get_block_layer_formats(
    architecture: Architecture, scheme: Scheme, block_index: int
) -> dict[str, LayerFormat]:
    """Returns the format of each quantized linear layer of a block, by block-relative name.

    Raises:
        OmniQuantError: A layer's ``in_features`` is not a multiple of the minimum group size.
    """
    block_name = architecture.get_block_name(block_index)
    return {
        name: scheme.get_layer_format(f"{block_name}.{name}", site.in_features)
        for site in architecture.get_sites(block_index)
        for name in site.balance_layers
    }


def get_layer_formats(architecture: Architecture, scheme: Scheme) -> dict[str, LayerFormat]:
    """Like ``get_block_layer_formats``, for all blocks and by full module name."""
    return {
        f"{architecture.get_block_name(index)}.{name}": layer_format
        for index in range(architecture.num_layers)
        for name, layer_format in get_block_layer_formats(architecture, scheme, index).items()
    }


def get_vocab_matrix_shapes(architecture: Architecture) -> dict[str, tuple[int, int]]:
    """Returns the (rows, columns) of each embedding and of an untied LM head, by module name."""
    shapes = dict(architecture.embedding_shapes)
    if not architecture.tied:
        shapes[architecture.family.lm_head] = (architecture.vocab_size, architecture.embedding_dim)
    return shapes


def get_vocab_formats(architecture: Architecture, scheme: Scheme) -> dict[str, LayerFormat]:
    """Returns the format of each quantized embedding and untied LM head, by module name."""
    return {
        name: layer_format
        for name, (_, column_count) in get_vocab_matrix_shapes(architecture).items()
        if (layer_format := scheme.get_vocab_matrix_format(column_count, name))
    }
