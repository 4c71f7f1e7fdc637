"""Compares ``plan`` with MLC-LLM's memory planner, on two blocks of full-sized models."""

import pytest

import omniquant
from tests.deployment.model_configs import MODEL_CONFIGS, save_config
from tests.mlc_plugin.commands import (
    A100,
    compile_with_builder,
    lower_module,
    make_config_arguments,
    needs_mlc,
    read_chat_config,
    run_mlc,
)

pytestmark = needs_mlc


def estimate_workspace_bytes(config, metadata):
    """Transcribes the local mode of ``EstimateMemoryUsageOnMode`` in cpp/serve/config.cc."""
    chunk, batch = config["prefill_chunk_size"], min(4, config["max_batch_size"])
    cache = metadata["kv_cache"]
    heads, kv_heads = cache["num_attention_heads"], cache["num_key_value_heads"]
    head_dim = cache["head_dim"]
    return (
        2 * max(metadata["memory_usage"].values())
        + ((batch + 1) * 88 + chunk * (heads + 1) * 8 + chunk * head_dim * (heads + kv_heads) * 4)
        + 48 * 1024 * 1024
        + (chunk * 4 + batch * 4 + (chunk * 2 + batch) * head_dim * heads * 2)
        + (batch * 20 + batch * config["vocab_size"] * 16.125)
    )


@pytest.mark.parametrize("name", MODEL_CONFIGS)
def test_plan_workspace_matches_memory_planner(name, tmp_path, monkeypatch):
    from mlc_llm.interface import compile as compiler

    model = save_config(tmp_path / "model", name)
    (plan,) = omniquant.plan(model, schemes=["w4g128"])
    arguments = make_config_arguments(model, "omniquant_w4g128", tmp_path / "full")
    run_mlc("gen_config", *arguments)
    config = read_chat_config(tmp_path / "full")["model_config"]
    assert config["prefill_chunk_size"] == plan.prefill_chunk

    save_config(model, name, num_hidden_layers=2)
    run_mlc("gen_config", *arguments, "--prefill-chunk-size", plan.prefill_chunk)
    library = {}
    monkeypatch.setattr(
        compiler, "_report_memory_usage", lambda metadata, **_: library.update(metadata)
    )
    compile_with_builder(tmp_path / "full", A100, lower_module, opt="O0")
    expected = estimate_workspace_bytes(config, library)
    assert plan.workspace_bytes == pytest.approx(expected, rel=0.05)
    assert expected <= 10**9
    (plan,), cache = omniquant.plan(model, schemes=["w4g128"]), library["kv_cache"]
    token_bytes = 4 * cache["num_hidden_layers"] * cache["num_key_value_heads"] * cache["head_dim"]
    assert plan.kv_cache_bytes == plan.context * token_bytes
