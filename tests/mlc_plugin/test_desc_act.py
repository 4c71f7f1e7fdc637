"""A repacked GPTQ model with ``desc_act`` runs in MLC-LLM."""

import pytest

import omniquant
from omniquant.errors import OmniQuantError
from tests.mlc_plugin.commands import CPU, convert_checkpoint, needs_mlc, trace_model
from tests.mlc_plugin.general_library import build_reduced_executable, run_phases
from tests.repacking.test_column_order import save_desc_act_model
from tests.tvm_schedules.decode_scenario import assert_phases_match_pytorch
from tvm_schedules.versions import tvm_core

pytestmark = needs_mlc


def convert_desc_act_model(directory, name):
    save_desc_act_model(directory, name)
    checkpoint = omniquant.repack(directory / "in", directory / "checkpoint")
    assert checkpoint.scheme.has_permutations
    return checkpoint, convert_checkpoint(checkpoint, directory / "converted")


@pytest.mark.parametrize("name", ["qwen2-bias-160", "gpt2"])
def test_desc_act_model_matches_pytorch_logits(tmp_path, name):
    checkpoint, directory = convert_desc_act_model(tmp_path, name)
    build_reduced_executable(directory, CPU).export_library(str(tmp_path / "model.so"))
    phases = run_phases(directory, tmp_path / "model.so", tvm_core.cpu())
    assert_phases_match_pytorch(phases, checkpoint)


def test_compile_rejects_tensor_parallelism_with_desc_act(tmp_path):
    _, directory = convert_desc_act_model(tmp_path, "llama3-rope-odd-vocabulary")
    with pytest.raises(OmniQuantError, match=r"desc_act.*--tensor-parallel-shards 1"):
        trace_model(directory, tensor_parallel_shards=2)
