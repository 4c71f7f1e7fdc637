import pytest

from omniquant.testing import save_tiny_model

SMALL_SIZES = {"hidden_size": 64, "intermediate_size": 96}


@pytest.fixture
def small_llama(tmp_path):
    return save_tiny_model(tmp_path / "base", "llama", **SMALL_SIZES)
