"""Every release must open the checkpoints of all earlier ones. Never regenerate the fixtures."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from omniquant.checkpoint import Checkpoint
from omniquant.scheme import LayerFormat, Scheme

VERSION_1 = Path(__file__).parent / "version1"
VERSION_2 = Path(__file__).parent / "version2"


def compute_weight_digest(checkpoint):
    digest = hashlib.sha256()
    for name in ("model.embed_tokens", "model.layers.1.mlp.down_proj", "lm_head"):
        matrix = checkpoint.matrix(name)
        for array in (matrix.codes, matrix.scales, matrix.zeros):
            digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def test_version_1_checkpoint_has_unchanged_quantized_weights():
    checkpoint = Checkpoint.open(VERSION_1)
    checkpoint.verify()
    assert checkpoint.scheme == Scheme(3, 64)
    assert (checkpoint.manifest.format_version, checkpoint.manifest.recipe) == (1, "fast")
    assert checkpoint.architecture.qkv_bias
    assert compute_weight_digest(checkpoint) == "6614d6aa60e7374a"


def test_version_2_checkpoint_has_unchanged_quantized_weights():
    checkpoint = Checkpoint.open(VERSION_2)
    checkpoint.verify()
    assert (checkpoint.manifest.format_version, checkpoint.scheme.name) == (2, "mixed")
    layer_format = checkpoint.scheme.get_layer_format("model.layers.0.mlp.down_proj", 96)
    assert layer_format == LayerFormat(3, 96)
    assert compute_weight_digest(checkpoint) == "b40f3999afa81510"


@pytest.mark.parametrize("directory", [VERSION_1, VERSION_2], ids=lambda path: path.name)
def test_released_checkpoint_matches_transformers(directory):
    checkpoint = Checkpoint.open(directory)
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    model(torch.tensor([[1]]))  # The first forward pass decompresses the weights.
    for name, parameter in model.named_parameters():
        if name.endswith((".weight", ".bias")):
            module = name.rpartition(".")[0]
            is_matrix = parameter.ndim == 2
            actual = (
                checkpoint.matrix(module).dequantize() if is_matrix else checkpoint.tensor(name)
            )
            np.testing.assert_array_equal(actual, parameter.detach().numpy(), err_msg=name)
