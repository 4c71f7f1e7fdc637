from dataclasses import replace

import pytest
import torch

import omniquant
from omniquant.errors import OmniQuantError
from omniquant.evaluation.backends import blockwise
from omniquant.evaluation.backends.blockwise import BlockwiseBackend
from omniquant.evaluation.backends.pytorch import TorchBackend
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.testing import save_tiny_model
from tests.tiny_models import EDGE_CASE_MODELS

CPU = torch.device("cpu")
SLIDING_WINDOW_CONFIG = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
MODEL_CONFIGS = EDGE_CASE_MODELS | {"one-sliding-layer": ("qwen2", SLIDING_WINDOW_CONFIG)}
SEQUENCES = [torch.arange(length) % 290 for length in (260, 1, 40)]


def assert_same_logits(model_directory):
    actual_chunks = BlockwiseBackend(model_directory, CPU).iter_logits(SEQUENCES)
    expected_chunks = TorchBackend(model_directory, CPU).iter_logits(SEQUENCES)
    for actual, expected in zip(actual_chunks, expected_chunks, strict=True):
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("model_name", MODEL_CONFIGS)
def test_blockwise_logits_match_torch_backend(tmp_path, model_name):
    family, overrides = MODEL_CONFIGS[model_name]
    assert_same_logits(save_tiny_model(tmp_path, family, **overrides))


@pytest.mark.parametrize(("scheme", "tied"), [("w3g64", False), ("w2", True), ("w4g32_h16", False)])
def test_blockwise_checkpoint_logits_match_torch_backend(tmp_path, scheme, tied):
    model = save_tiny_model(tmp_path / "fp_model", "qwen2", tie_word_embeddings=tied)
    assert_same_logits(omniquant.quantize(model, scheme, tmp_path / "out", recipe="rtn").path)


def test_blockwise_loads_one_block_and_bounds_hidden_states(model, monkeypatch):
    monkeypatch.setattr(blockwise, "_MAX_HIDDEN_STATE_BYTES", 3 * 20 * 128 * 4)  # 3 sequences
    backend = BlockwiseBackend(model, CPU)
    blocks, loaded = backend.blocks, []

    def record_loaded_blocks(*_):
        loaded.append([i for i, block in enumerate(blocks) if not block.mlp.up_proj.weight.is_meta])

    for block in blocks:
        block.mlp.register_forward_hook(record_loaded_blocks)
    assert len(list(backend.iter_logits([torch.arange(20)] * 4))) == 4
    assert loaded == [[0]] * 3 + [[1]] * 3 + [[0], [1]]


def test_load_falls_back_to_blockwise_when_memory_is_low(model, checkpoint, data, monkeypatch):
    options = {"windows": 8, "seq_len": 20, "baseline": model, "device": "cpu"}
    assert isinstance(ModelSpec.open(model, device="cpu").load(40), TorchBackend)
    expected = omniquant.eval(checkpoint, data, **options)

    monkeypatch.setattr(blockwise, "get_free_bytes", lambda _: 2**20)
    backend = ModelSpec.open(model, device="cpu").load(40)
    assert isinstance(backend, BlockwiseBackend)
    actual = omniquant.eval(checkpoint, data, **options)
    assert actual.worst == expected.worst
    assert vars(replace(actual, worst=None)) == pytest.approx(vars(replace(expected, worst=None)))
    with pytest.raises(OmniQuantError, match="cannot generate"):
        backend.step([1])
