import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint, QuantizedMatrix
from omniquant.checkpoint.manifest import Provenance
from omniquant.checkpoint.quantization_config import build_quantization_config
from omniquant.checkpoint.writer import CheckpointWriter
from omniquant.errors import OmniQuantError
from omniquant.scheme import LayerFormat, Scheme
from omniquant.testing import save_tiny_model
from tests.tiny_models import EDGE_CASE_MODELS

PROVENANCE = Provenance(model="tiny", recipe="rtn", settings={}, seed=0, data=None)


def make_random_matrix(shape, layer_format, rng):
    """Covers every quantized value, both extreme zero-points and the minimum scale."""
    qparams_shape = (shape[0], shape[1] // layer_format.group_size)
    level_count = 2**layer_format.bits
    scales = (rng.integers(16, 32, qparams_shape) / 2**12).astype(np.float16)
    scales[0] = 2.0**-14
    qweight, zero_points = (
        rng.permutation(np.arange(np.prod(size)) % level_count).reshape(size).astype(np.uint8)
        for size in (shape, qparams_shape)
    )
    return QuantizedMatrix(qweight, scales, zero_points, layer_format.bits)


@pytest.mark.parametrize(
    ("model_name", "scheme_name"),
    [
        ("llama-gqa-tied-192", "w4g128"),
        ("llama3-rope-odd-vocabulary", "w4g32"),
        ("llama3-rope-odd-vocabulary", "w3"),
        ("mistral-wide-heads-96", "w3g128"),
        ("qwen2-bias-160", "w2g64_h16"),
        ("qwen2-bias-160", "w3g64_h16_bf16"),
        ("llama-gqa-tied-192", "w3g64_bf16"),
        ("qwen3-norms-tied-odd-vocabulary", "w2"),
    ],
)
def test_writer_round_trips_through_reader_and_transformers(tmp_path, model_name, scheme_name):
    model_type, overrides = EDGE_CASE_MODELS[model_name]
    model_directory = save_tiny_model(tmp_path / "float", model_type, **overrides)
    (model_directory / "modeling_custom.py").write_text("raise SystemExit")
    config = json.loads((model_directory / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_custom.Model"}
    scheme, rng = Scheme.parse(scheme_name), np.random.default_rng(0)
    matrices, fp_tensors = {}, {}
    for name, parameter in AutoModelForCausalLM.from_pretrained(model_directory).named_parameters():
        layer_format = None
        if parameter.ndim == 2 and "layers" in name:
            layer_format = scheme.get_layer_format(name, parameter.shape[1])
        elif parameter.ndim == 2:
            layer_format = scheme.get_vocab_matrix_format(parameter.shape[1], name)
        if layer_format:
            matrices[name[: -len(".weight")]] = make_random_matrix(
                parameter.shape, layer_format, rng
            )
        else:
            fp_tensors[name] = parameter.detach().to(getattr(torch, scheme.dtype)).float().numpy()

    (output_directory := tmp_path / "quantized").mkdir()
    writer = CheckpointWriter(output_directory, config, scheme)
    files = writer.write_shard("matrices", matrices, {}) | writer.write_shard(
        "fp_tensors", {}, fp_tensors
    )
    writer.write_metadata(model_directory, files, PROVENANCE, [], 1.0)

    checkpoint = Checkpoint.open(output_directory)
    assert checkpoint.architecture == Architecture.from_config(config)
    assert checkpoint.manifest.format_version == 1
    assert checkpoint.config["dtype"] == scheme.dtype
    assert "auto_map" not in checkpoint.config
    assert not list(output_directory.glob("*.py"))
    model, loading_info = AutoModelForCausalLM.from_pretrained(
        output_directory, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading_info.values())
    model(torch.tensor([[1]]))  # The first forward pass decompresses the weights.
    is_tied = model.lm_head.weight is model.model.embed_tokens.weight
    assert is_tied == config["tie_word_embeddings"]
    for name, expected in matrices.items():
        actual = checkpoint.matrix(name)
        assert actual.bits == expected.bits
        for field_name in ("codes", "scales", "zeros"):
            np.testing.assert_array_equal(
                getattr(actual, field_name), getattr(expected, field_name), strict=True
            )
        zero_points, scales = (
            np.repeat(array.astype(float), expected.group_size, axis=1)
            for array in (expected.zeros, expected.scales)
        )
        loaded = model.get_submodule(name).weight.detach().numpy()
        np.testing.assert_array_equal(loaded, (expected.codes - zero_points) * scales, err_msg=name)
    for name, values in fp_tensors.items():
        np.testing.assert_array_equal(checkpoint.tensor(name), values, strict=True)
        np.testing.assert_array_equal(model.get_parameter(name).detach().numpy(), values)


def test_writer_reproduces_version_1_quantization_config(checkpoint_directory):
    checkpoint = Checkpoint.open(checkpoint_directory)
    actual = build_quantization_config(checkpoint.architecture, checkpoint.scheme)
    assert actual == checkpoint.config["quantization_config"]


@pytest.fixture
def writer(checkpoint_directory, tmp_path):
    checkpoint = Checkpoint.open(checkpoint_directory)
    return CheckpointWriter(tmp_path, checkpoint.config, checkpoint.scheme)


@pytest.mark.parametrize(
    ("module", "field_name", "value"),
    [
        ("lm_head", "codes", 16),
        ("lm_head", "zeros", 16),
        ("lm_head", "scales", np.nan),
        ("lm_head", "scales", 0),
        ("lm_head", "scales", 5000),
        ("model.embed_tokens", "scales", 1 + 2**-10),  # Its multiples are not exact in float16.
    ],
)
def test_writer_rejects_out_of_range_matrix(writer, tmp_path, module, field_name, value):
    matrix = make_random_matrix((8, 32), LayerFormat(4, 32), np.random.default_rng(0))
    matrix = replace(matrix, **{field_name: np.full_like(getattr(matrix, field_name), value)})
    with pytest.raises(OmniQuantError, match=module):
        writer.write_shard("bad", {module: matrix}, {})
    assert not list(tmp_path.glob("*.safetensors"))


@pytest.mark.parametrize("value", [np.nan, np.inf, 70000.0, 0.1])
def test_writer_rejects_inexact_fp_tensor(writer, value):
    with pytest.raises(OmniQuantError, match=r"model\.norm\.weight"):
        writer.write_shard("bad", {}, {"model.norm.weight": np.array([1, value], np.float32)})
