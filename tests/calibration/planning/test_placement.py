import re
from dataclasses import replace

import pytest
import torch

import omniquant
from omniquant.architecture import Architecture
from omniquant.calibration.config import CalibrationConfig, build_calibration_config
from omniquant.calibration.distributed import CPU
from omniquant.calibration.planning.memory_estimate import MemoryEstimate
from omniquant.calibration.planning.placement import AvailableMemory, PlacementPlan
from omniquant.calibration.recipes import RECIPES
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from tests.calibration.helpers import hash_files

GIB = 2**30
LLAMA3_8B = Architecture(4096, 14336, 32, 32, 8, 128, 128256, 8192)
LLAMA3_70B = Architecture(8192, 28672, 80, 64, 8, 128, 128256, 8192)


def make_plan(architecture, recipe, device, available_gib):
    """``available_gib`` is the free device memory, RAM and disk space."""
    config = CalibrationConfig({}, architecture, Scheme(3, 128), recipe, RECIPES[recipe], 0)
    available = AvailableMemory(*(int(size * GIB) for size in available_gib))
    return PlacementPlan(config, True, torch.device(device), 1, available)


def test_offloading_to_disk_gives_identical_files(narrow_llama, tmp_path, monkeypatch, capsys):
    def quantize_and_hash(name):
        options = {"samples": 3, "seq_len": 8, "device": "cpu", "settings": {"second_target": True}}
        return hash_files(omniquant.quantize(narrow_llama, "w2", tmp_path / name, **options).path)

    expected = quantize_and_hash("in memory")
    assert re.match(r"Expecting about .* of RAM, .* of disk, and roughly", capsys.readouterr().err)
    monkeypatch.setattr(PlacementPlan, "hidden_state_device", None)
    monkeypatch.setattr(PlacementPlan, "qweight_device", None)
    monkeypatch.setattr(PlacementPlan, "uses_gradient_checkpointing", True)
    monkeypatch.setattr(PlacementPlan, "resident_block_count", 1)
    assert quantize_and_hash("on disk") == expected
    assert "Sampling reads 2 of 3 blocks from disk" in capsys.readouterr().err


def test_plan_offloads_hidden_states_to_ram_then_disk():
    devices = [
        make_plan(LLAMA3_8B, "default", "cuda", available_gib).hidden_state_device
        for available_gib in [(40, 64, 100), (10, 64, 100), (10, 7, 100)]
    ]
    assert devices == [torch.device("cuda"), CPU, None]


@pytest.mark.parametrize(
    ("recipe", "device", "available_gib", "resource", "hint"),
    [
        ("default", "cpu", (8, 8, 100), "RAM", "--recipe fast"),
        ("default", "cuda", (5, 64, 100), "memory on cuda", "--recipe rtn"),
        ("default", "cuda", (2, 64, 100), "memory on cuda", "--device cpu"),
        ("paper", "cuda", (10, 8, 9), "disk", "--samples 128 --seq-len 1024"),
        ("rtn", "cpu", (64, 64, 1), "disk", "no setting"),
    ],
)
def test_plan_rejects_oversized_run_and_suggests_flags(
    recipe, device, available_gib, resource, hint
):
    with pytest.raises(OmniQuantError, match=f"needs about .* of {resource} and has .*; {hint}"):
        make_plan(LLAMA3_8B, recipe, device, available_gib).check_capacity()


def test_plan_fits_large_models_on_one_gpu():
    make_plan(LLAMA3_8B, "default", "cuda", (9.3, 14, 100)).check_capacity()
    make_plan(LLAMA3_70B, "default", "cuda", (37, 32, 100)).check_capacity()


@pytest.mark.parametrize("scheme", ["w3g128", "w4", "w2g32_h16"])
@pytest.mark.parametrize("name", ["llama3-rope-odd-vocabulary", "qwen3-norms-tied-odd-vocabulary"])
def test_memory_estimate_predicts_checkpoint_size(get_model_directory, tmp_path, name, scheme):
    model = get_model_directory(name)
    config = build_calibration_config(model, scheme, "rtn", None, None, 0)
    estimate = MemoryEstimate.from_config(config, False, CPU, 1)
    files = omniquant.quantize(model, scheme, tmp_path / "out", recipe="rtn").manifest.files
    actual_bytes = sum(file.size for file in files.values())
    assert estimate.checkpoint_bytes == pytest.approx(actual_bytes, rel=0.08)


def test_memory_estimate_includes_tokenized_text():
    recipe = replace(RECIPES["gptq"], samples=4096, seq_len=2048, self_share=0)
    architecture = Architecture(64, 128, 2, 2, 1, 32, 320, 2048)
    config = CalibrationConfig({}, architecture, Scheme(3, 32), "gptq", recipe, 0)
    # Eight times the required tokens are pooled, each as a pointer and a Python integer.
    pool_bytes = 8 * 4096 * 2048 * (8 + 28)
    for device in (CPU, torch.device("cuda")):
        assert MemoryEstimate.from_config(config, False, device, 1).host_bytes > pool_bytes
