from functools import cache

import pytest
import torch

from omniquant.calibration.pipeline import CalibrationLoop
from omniquant.testing import save_tiny_model
from tests.calibration.helpers import write_random_text
from tests.tiny_models import EDGE_CASE_MODELS, NON_LLAMA_MODELS

_SLIDING_WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
_MODELS = {
    **EDGE_CASE_MODELS,
    **NON_LLAMA_MODELS,
    "all-biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "sliding": ("mistral", {"sliding_window": 8}),
    "second-block-sliding": ("qwen2", _SLIDING_WINDOW),
}


@pytest.fixture(scope="session")
def get_model_directory(tmp_path_factory):
    """A function from a name in ``_MODELS`` to its directory, which tests must not modify."""

    @cache
    def save_model(name):
        family, overrides = _MODELS[name]
        return save_tiny_model(tmp_path_factory.mktemp("fp_model"), family, **overrides)

    return save_model


@pytest.fixture(scope="session")
def llama(get_model_directory):
    return get_model_directory("llama-gqa-tied-192")


@pytest.fixture(scope="session")
def narrow_llama(tmp_path_factory):
    """A model of three blocks with a hidden size of 32, which calibrates quickly."""
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return save_tiny_model(tmp_path_factory.mktemp("narrow"), "llama", num_hidden_layers=3, **shape)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    return write_random_text(tmp_path_factory.mktemp("text") / "calibration.txt", seed=0)


@pytest.fixture
def force_float32(monkeypatch):
    """Makes float32 the compute dtype, even on a CPU that supports bfloat16."""
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


@pytest.fixture
def recorded_runs(monkeypatch):
    """A list that receives the samples and the final quantized hidden states of each run."""
    original, runs = CalibrationLoop.run, []

    def run_and_record(loop: CalibrationLoop):
        result = original(loop)
        runs.append({"input_ids": loop._input_ids, "hidden_states": loop._quantized_hidden_states})
        return result

    monkeypatch.setattr(CalibrationLoop, "run", run_and_record)
    return runs
