import pytest
import torch

from omniquant.calibration.distributed import CPU
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.models.lazy_weights import LazyWeights
from omniquant.models.loading import load_model
from tests.tiny_models import EDGE_CASE_MODELS


@pytest.mark.parametrize("name", EDGE_CASE_MODELS)
@torch.no_grad()
def test_model_with_offloaded_blocks_gives_identical_logits(get_model_directory, name):
    directory, input_ids = get_model_directory(name), torch.arange(12)[None]
    fp_model = FullPrecisionModel(LazyWeights(directory))
    model = fp_model.load_transformers_model(CPU, torch.float32, 1)
    expected = load_model(directory, torch.float32, "cpu")(input_ids).logits
    assert torch.equal(model(input_ids).logits, expected)
    assert [block.mlp.up_proj.weight.is_meta for block in model.model.layers] == [False, True]
