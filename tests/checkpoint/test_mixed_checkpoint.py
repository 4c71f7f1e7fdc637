"""Checkpoints of a mixed scheme, in our reader and in transformers."""

import re

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint
from omniquant.checkpoint.layout import get_layer_formats, get_vocab_formats
from omniquant.checkpoint.quantization_config import build_quantization_config
from omniquant.checkpoint.served_size import list_fused_matrices
from omniquant.scheme import MIXED_BITS
from tests.deployment.model_configs import MODEL_CONFIGS
from tests.mixed_schemes import make_mixed_scheme, quantize_mixed
from tests.tiny_models import save_named_model


@pytest.mark.parametrize("name", ["llama3-rope-odd-vocabulary", "llama-gqa-tied-192"])
def test_mixed_checkpoint_has_the_same_weights_in_transformers(name, tmp_path):
    model_directory = save_named_model(tmp_path / "fp", name)
    checkpoint = Checkpoint.open(quantize_mixed(model_directory, tmp_path / "out").path)
    architecture, scheme = checkpoint.architecture, checkpoint.scheme
    assert scheme == make_mixed_scheme(architecture)
    assert (checkpoint.manifest.format_version, checkpoint.manifest.scheme) == (2, "mixed")
    formats = get_layer_formats(architecture, scheme) | get_vocab_formats(architecture, scheme)
    assert {layer_format.bits for layer_format in formats.values()} == {*MIXED_BITS}

    original = AutoModelForCausalLM.from_pretrained(model_directory)
    assert {*checkpoint.tensor_names} == {*dict(original.named_parameters())}
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        checkpoint.path, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading_info.values())
    model(torch.tensor([[1]]))  # The first forward pass decompresses the weights.
    for module_name, layer_format in formats.items():
        matrix = checkpoint.matrix(module_name)
        assert (matrix.bits, matrix.group_size) == (layer_format.bits, layer_format.group_size)
        loaded = model.get_submodule(module_name).weight.detach().numpy()
        np.testing.assert_array_equal(loaded, matrix.dequantize(), err_msg=module_name)
        error = np.abs(loaded - original.get_submodule(module_name).weight.detach().numpy())
        assert (error <= np.repeat(matrix.scales, matrix.group_size, axis=1)).all()


@pytest.mark.parametrize("name", ["llama-8b", "mixtral"])
def test_quantization_config_gives_each_layer_exactly_its_own_format(name):
    architecture = Architecture.from_config(MODEL_CONFIGS[name] | {"num_hidden_layers": 12})
    scheme = make_mixed_scheme(architecture)
    groups = build_quantization_config(architecture, scheme)["config_groups"].values()
    matrices = list_fused_matrices(architecture)
    in_features = {name: matrix.in_features for matrix in matrices for name in matrix.module_names}
    for module_name, layer_format in get_layer_formats(architecture, scheme).items():
        matches = [
            (group["weights"]["num_bits"], group["weights"]["group_size"])
            for group in groups
            for target in group["targets"]
            if re.match(target.removeprefix("re:"), module_name)
        ]
        is_per_channel = layer_format.group_size == in_features[module_name]
        assert matches == [(layer_format.bits, None if is_per_channel else layer_format.group_size)]
