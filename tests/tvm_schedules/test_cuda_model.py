"""A whole model, compiled for CUDA by the built-in runtime, on the emulated device."""

import os
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest

import omniquant
from omniquant.benchmark.kernels import list_decoder_ops
from omniquant.runtime.build import build_library
from omniquant.runtime.devices import find_target
from omniquant.runtime.library import Library
from omniquant.runtime.loading import Model
from tests.emulation.device import run_python
from tests.emulation.errors import EmulationError
from tests.mixed_schemes import quantize_mixed
from tests.model_cases import llama_variants
from tests.repacking.test_column_order import save_desc_act_model
from tests.tiny_models import EDGE_CASE_MODELS, VARIANT_MODELS, save_named_model
from tests.tvm_schedules import decode_scenario

# The model, the scheme, the architecture and the number of decode steps. Each takes a minute, so
# all but the first are tested only with OMNIQUANT_ALL_KERNELS=1.
CASES = [
    ("llama-gqa-tied-192", "w3g128", "sm_90", 300),
    ("llama3-rope-odd-vocabulary", "mixed", "sm_90", 30),
    ("llama-gqa-tied-192", "desc_act", "sm_90", 30),
    ("gemma3", "w4g32_bf16", "sm_90", 30),
    *((name, "w3g128", "sm_86", 30) for name in EDGE_CASE_MODELS | VARIANT_MODELS),
    *((name, "w4g32", "sm_90", 40) for name in llama_variants.MODELS),
]
# The third prompt selects the long RoPE factors, and the first truncation the short ones again.
CONFIG_OVERRIDES = {
    "phi3-long-partial-rope": {"original_max_position_embeddings": 100, "sliding_window": 50}
}


def make_checkpoint(directory, name, scheme):
    """``scheme`` is a name, or "desc_act" for a repacked GPTQ model with permuted columns."""
    if scheme == "desc_act":
        save_desc_act_model(directory, name)
        return omniquant.repack(directory / "in", directory / "checkpoint")
    fp_model = save_named_model(directory / "fp", name, **CONFIG_OVERRIDES.get(name, {}))
    if scheme == "mixed":
        return quantize_mixed(fp_model, directory / "checkpoint")
    return omniquant.quantize(fp_model, scheme, directory / "checkpoint", recipe="rtn")


@pytest.fixture(
    scope="module",
    params=CASES if os.environ.get("OMNIQUANT_ALL_KERNELS") else CASES[:1],
    ids=lambda case: "-".join(case[:3]),
)
def model_run(request, tmp_path_factory):
    name, scheme, architecture, step_count = request.param
    directory, library_directory = (tmp_path_factory.mktemp(kind) for kind in ("cuda", "library"))
    checkpoint = make_checkpoint(directory, name, scheme)
    model = Model.open(checkpoint.path)
    build_library(
        model.architecture, checkpoint.scheme, find_target(architecture), library_directory
    )
    model.write_weights(library_directory, Library.open(library_directory))

    script, results_path = Path(__file__).with_name("emulated_model.py"), directory / "results"
    with pytest.raises(EmulationError) as error_info:
        run_python(script, library_directory, str(step_count), results_path, gpu=architecture)
    assert results_path.exists(), str(error_info.value)
    phases, greedy_steps = pickle.loads(results_path.read_bytes())
    return SimpleNamespace(
        checkpoint=checkpoint,
        phases=phases,
        greedy_steps=greedy_steps,
        second_cache_error=str(error_info.value),
    )


def test_logits_match_pytorch(model_run):
    decode_scenario.assert_phases_match_pytorch(model_run.phases, model_run.checkpoint)


def test_decode_step_is_one_graph_with_five_kernels_per_layer(model_run):
    decode_scenario.assert_steps_are_one_graph(model_run.phases, model_run.checkpoint.architecture)


def test_cuda_graph_replays_tuned_kernels(model_run):
    checkpoint, kernels = model_run.checkpoint, model_run.phases[-1].launches[-1].replayed_kernels
    *block_ops, _ = list_decoder_ops(checkpoint.architecture, checkpoint.scheme)
    # The kernels of experts have other names, so only attention's two are compared then.
    for op in block_ops[:2] if checkpoint.architecture.num_experts else block_ops:
        assert any(kernel.startswith(op.name) for kernel in kernels), op.name


def test_compute_greedy_token_selects_the_argmax_on_the_device(model_run):
    assert all(actual == expected for expected, actual, _ in model_run.greedy_steps)
    # The export, the head and the argmax.
    _, _, launches = model_run.greedy_steps[-1]
    assert (launches.graph_count, launches.other_count) == (1, 3)


def test_decode_traps_on_a_cache_that_the_graph_did_not_capture(model_run):
    assert "executed trap" in model_run.second_cache_error
