"""`omniquant tune`, which searches for the fastest configuration of the CUDA kernels."""

import json
from pathlib import Path

import pytest

import omniquant
from omniquant.benchmark.kernel_check import CandidateResult, select_fastest_configs
from omniquant.testing import save_tiny_model
from tests.emulation.device import run_python
from tvm_schedules.cuda import config_store
from tvm_schedules.cuda.config import (
    KernelConfig,
    PrefillConfig,
    SplitKConfig,
    generate_candidate_configs,
)
from tvm_schedules.cuda.gpu import Gpu
from tvm_schedules.testing.cases import OPS


def test_tune_discards_incorrect_candidate_and_saves_fastest(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIQUANT_CACHE", str(tmp_path / "cache"))
    model = save_tiny_model(tmp_path / "model", "llama")
    flags = ["--candidates", "3", "--prompt-tokens", "65", "--json"]
    process = run_python(Path(__file__).with_name("emulated_tuning.py"), "tune", model, *flags)
    (result,) = json.loads(process.stdout)

    # The emulated device has 82 SMs. emulated_tuning.py sets the time of each candidate.
    default, incorrect, alternative = generate_candidate_configs(OPS[8], Gpu(86, 82))[:3]
    expected = KernelConfig(alternative.one_token, default.batch, default.prefill)
    assert len({default, incorrect, alternative, expected}) == 4
    assert KernelConfig.from_dict(result["tuning"]) == expected
    assert process.stderr.count("Dropped") == 1
    assert str(incorrect.prefill) in process.stderr
    assert str(expected.prefill) not in process.stderr
    # Prefill takes two launches.
    assert result["default_seconds"] == [1, 1, 2]
    assert result["tuned_seconds"] == [0.5, 1, 2]
    assert json.loads(config_store.read_user_database_bytes())["sm_86"]["shapes"] == {
        result["shape"]: result["tuning"]
    }
    assert config_store.get_kernel_config(OPS[8], 86) == expected


def test_tuner_selects_config_per_variant_above_noise_threshold():
    first, second, incorrect = (
        KernelConfig(*[SplitKConfig(n, 4, 1)] * 2, PrefillConfig(n, 4, 32, 3)) for n in (1, 2, 4)
    )
    best = select_fastest_configs(
        [
            CandidateResult(first, 0, 1, [10, 10, 10]),
            CandidateResult(second, 0, 1, [5, 9.9, 20]),
            CandidateResult(incorrect, 2, 1, [1, 1, 1]),
        ]
    )
    assert best.tuning == KernelConfig(second.one_token, first.batch, first.prefill)
    assert best.seconds == [5, 10, 10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a model or"),
        ({"shape": "llama-7b", "device": "cpu"}, "Only NVIDIA GPUs"),
        ({"shape": "llama-7b", "candidates": 0}, "at least 1"),
        ({"shape": "llama-7b", "schemes": ["w5"]}, "2, 3, 4, 6 or 8 bits"),
    ],
)
def test_tune_rejects_invalid_arguments(arguments, message):
    with pytest.raises(omniquant.OmniQuantError, match=message):
        omniquant.tune(**arguments)
