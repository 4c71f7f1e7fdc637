"""Writes quantized blocks in the checkpoint's format, and reads finished shards back."""

from pathlib import Path

import torch
from torch import Tensor

from omniquant.calibration.config import CalibrationConfig
from omniquant.calibration.quantizer.qparams import QuantizedBlock, QuantizedWeight
from omniquant.checkpoint.layout import (
    VOCAB_SHARD,
    get_block_layer_formats,
    get_block_shard_name,
    get_shard_file_name,
    get_vocab_formats,
)
from omniquant.checkpoint.manifest import FileRecord
from omniquant.checkpoint.shards import ShardReader
from omniquant.checkpoint.writer import CheckpointWriter


class BlockStore:
    """The block shards in ``directory``, one file per block, in the scheme of ``config``."""

    def __init__(self, directory: Path, config: CalibrationConfig) -> None:
        self._directory = directory
        self._writer = CheckpointWriter(directory, config.model_config, config.scheme)
        self._architecture, self._scheme = config.architecture, config.scheme

    def write_block(self, index: int, block: QuantizedBlock) -> dict[str, FileRecord]:
        """Writes ``block`` as block ``index``. Returns the size and checksum by file name."""
        prefix = f"{self._architecture.get_block_name(index)}."
        self._directory.mkdir(exist_ok=True)
        return self._writer.write_shard(
            get_block_shard_name(index),
            {prefix + layer: weight.to_matrix() for layer, weight in block.weights.items()},
            {prefix + name: value.cpu().numpy() for name, value in block.fp_parameters.items()},
        )

    def read_block(self, index: int, device: torch.device) -> QuantizedBlock:
        """Reads block ``index`` to ``device``."""
        prefix = f"{self._architecture.get_block_name(index)}."
        formats = get_block_layer_formats(self._architecture, self._scheme, index)
        reader = ShardReader(self._directory, [get_shard_file_name(get_block_shard_name(index))])
        weights = {
            layer: QuantizedWeight.from_matrix(
                reader.read_matrix(prefix + layer, layer_format.bits), device
            )
            for layer, layer_format in formats.items()
        }
        fp_parameters = {
            name.removeprefix(prefix): torch.as_tensor(
                reader.read_dequantized(name, None), device=device
            )
            for name in reader.list_parameter_names()
            if name in reader  # A quantized weight is stored under other names.
        }
        return QuantizedBlock(weights, fp_parameters)


def read_vocab_matrix(directory: Path, config: CalibrationConfig, module: str) -> Tensor:
    """Reads the embedding or LM head ``module`` from the shard in ``directory``.

    Returns the dequantized weight, [vocab_size, embedding_dim].
    """
    layer_format = get_vocab_formats(config.architecture, config.scheme).get(module)
    reader = ShardReader(directory, [get_shard_file_name(VOCAB_SHARD)])
    bits = layer_format.bits if layer_format else None
    return torch.from_numpy(reader.read_dequantized(f"{module}.weight", bits))
