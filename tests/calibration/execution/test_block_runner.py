import pytest
import torch
from transformers import AutoModelForCausalLM

from omniquant.architecture import Architecture
from omniquant.calibration.distributed import CPU
from omniquant.calibration.execution.block_runner import create_block_runners
from omniquant.models.hub import read_config
from tests.tiny_models import EDGE_CASE_MODELS


@pytest.mark.parametrize("name", [*EDGE_CASE_MODELS, "sliding", "second-block-sliding"])
@pytest.mark.parametrize(("has_bfloat16", "tolerance"), [(False, 1e-4), (True, 0.15)])
@torch.no_grad()
def test_block_runners_match_the_model(
    get_model_directory, monkeypatch, name, has_bfloat16, tolerance
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    model = AutoModelForCausalLM.from_pretrained(get_model_directory(name))
    input_ids = torch.randint(300, (3, 40), generator=torch.Generator().manual_seed(0))

    hidden_states = model.model.embed_tokens(input_ids)
    for block in create_block_runners(
        model, Architecture.from_config(model.config.to_dict()), 40, CPU
    ):
        block.forward_all(block.module.state_dict(), hidden_states, outputs=hidden_states)
    expected = model.model(input_ids).last_hidden_state
    assert (model.model.norm(hidden_states) - expected).abs().max() < tolerance


def test_observe_absmax_includes_inner_activations_except_at_ignored_sites(llama):
    model = AutoModelForCausalLM.from_pretrained(llama)
    block = create_block_runners(model, Architecture.from_config(model.config.to_dict()), 8, CPU)[0]
    parameters, inputs = block.module.state_dict(), torch.ones(1, 8, 192)
    parameters["mlp.up_proj.weight"] = parameters["mlp.up_proj.weight"] * 2**20
    parameters["mlp.down_proj.weight"] = parameters["mlp.down_proj.weight"] / 2**20
    outputs, sites = (
        torch.empty_like(inputs),
        Architecture.from_config(read_config(llama)).get_sites(0),
    )
    with block.observe_absmax() as get_absmax, block.observe_absmax(sites) as get_absmax_elsewhere:
        block.forward_all(parameters, inputs, outputs)
    assert outputs.abs().max() <= get_absmax_elsewhere() < 100
    assert get_absmax() > 2**19
