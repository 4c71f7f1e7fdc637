"""LongRoPE's long factors, and the options that limit the context to a sliding window."""

from types import SimpleNamespace

import pytest

from omniquant.errors import OmniQuantError
from omniquant.testing import save_tiny_model
from tests.mlc_plugin.commands import (
    CPU,
    convert_checkpoint,
    get_mlc_error,
    make_config_arguments,
    needs_mlc,
    run_mlc,
)
from tests.mlc_plugin.general_library import build_reduced_executable
from tests.mlc_plugin.reference import assert_logits_match_pytorch
from tests.tiny_models import VARIANT_MODELS, save_named_model

pytestmark = needs_mlc
QUANTIZATION = "omniquant_w4g32"


def test_logits_match_with_long_rope_factors_in_a_long_context(make_checkpoint, tmp_path):
    family, overrides = VARIANT_MODELS["phi3-long-partial-rope"]
    overrides = overrides | {"original_max_position_embeddings": 40}
    checkpoint = make_checkpoint("w4g32", family, **overrides)
    directory = convert_checkpoint(checkpoint, tmp_path / "out", "--context-window-size", 128)
    build_reduced_executable(directory, CPU).export_library(str(library := tmp_path / "model.so"))
    # The first chunk is shorter than the short length, and the reference sees the whole sequence.
    assert_logits_match_pytorch(checkpoint, directory, library, (30, 25, *[1] * 40))


def test_tree_drafts_limit_sequences_to_a_uniform_window(tmp_path, monkeypatch):
    from mlc_plugin.compile_options import TREE_DRAFTS_VARIABLE
    from mlc_plugin.patches.engine import _prepare_tree_drafts

    monkeypatch.setenv(TREE_DRAFTS_VARIABLE, "")
    model = save_tiny_model(tmp_path / "model", "mistral", sliding_window=48)
    run_mlc("gen_config", *make_config_arguments(model, QUANTIZATION, tmp_path / "out"))
    for requested, expected in ((None, 48), (100, 48), (20, 20)):
        engine_config = SimpleNamespace(max_single_sequence_length=requested)
        _prepare_tree_drafts(tmp_path / "out", engine_config)
        assert engine_config.max_single_sequence_length == expected

    model = save_named_model(tmp_path / "mixed", "smollm3")
    run_mlc("gen_config", *make_config_arguments(model, QUANTIZATION, tmp_path / "mixed-out"))
    with pytest.raises(OmniQuantError, match="spec_tree_width"):
        _prepare_tree_drafts(tmp_path / "mixed-out", engine_config)


def test_gen_config_rejects_shards_of_norms_that_span_all_heads(tmp_path):
    arguments = make_config_arguments(
        save_named_model(tmp_path / "model", "olmo2"), QUANTIZATION, tmp_path / "out"
    )
    message = get_mlc_error("gen_config", *arguments, "--tensor-parallel-shards", 2)
    assert "span all heads; pass --tensor-parallel-shards 1." in message
