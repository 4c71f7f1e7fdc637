import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import omniquant
from omniquant.errors import OmniQuantError
from omniquant.families import FAMILIES
from omniquant.models.lazy_weights import LazyWeights
from omniquant.models.loading import load_model
from omniquant.models.rotation import RotatedWeights, list_possible_rotations, rotate_channels
from omniquant.testing import save_tiny_model
from tests.tiny_models import EDGE_CASE_MODELS, NON_LLAMA_MODELS

CPU = torch.device("cpu")
INPUT_IDS = torch.randint(200, (2, 12), generator=torch.Generator().manual_seed(0))
ROTATABLE_MODELS = {
    name: (model_type, overrides)
    for name, (model_type, overrides) in (EDGE_CASE_MODELS | NON_LLAMA_MODELS).items()
    if FAMILIES[model_type].rotations
}


@torch.no_grad()
def compute_logits(weights):
    return weights.load_full_model(CPU, torch.float32).eval()(INPUT_IDS).logits


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 200))
def test_rotation_is_orthogonal_and_spreads_every_channel(size):
    matrix = rotate_channels(torch.eye(size), dim=1)
    assert (matrix @ matrix.T - torch.eye(size)).abs().max() < 1e-5
    assert matrix.abs().max() < (2 / size) ** 0.5 + 1e-5
    assert (rotate_channels(torch.eye(size), dim=0) - matrix.T).abs().max() < 1e-6


@pytest.mark.parametrize("name", ROTATABLE_MODELS)
def test_rotations_change_weights_but_not_logits(tmp_path, name):
    model_type, overrides = ROTATABLE_MODELS[name]
    if "residual" in FAMILIES[model_type].rotations:
        overrides = overrides | {"tie_word_embeddings": False}
    original = LazyWeights(save_tiny_model(tmp_path, model_type, **overrides))
    architecture = original.architecture
    rotations = list_possible_rotations(architecture)
    rotated = RotatedWeights(original.directory, rotations)
    assert (compute_logits(rotated) - compute_logits(original)).abs().max() < 2e-4
    output_layers = [
        f"{architecture.get_block_name(index)}.{site.balance_layers[0]}.weight"
        for index in range(architecture.num_layers)
        for site in architecture.get_sites(index)
        if site.through_attention
    ]
    assert output_layers
    assert not any(torch.allclose(rotated[key], original[key].float()) for key in output_layers)


def test_rotated_checkpoint_matches_the_original_model_in_transformers(tmp_path):
    model = save_tiny_model(tmp_path / "fp", "llama", tie_word_embeddings=False)
    checkpoint = omniquant.quantize(
        model,
        "w8g32",
        tmp_path / "out",
        recipe="gptq",
        samples=2,
        seq_len=16,
        settings={"rotations": "value,residual"},
    )
    assert checkpoint.manifest.settings["rotations"] == ["value", "residual"]
    assert (checkpoint.tensor("model.norm.weight") == 1).all()
    expected, actual = (
        load_model(directory, torch.float32, "cpu")(INPUT_IDS).logits
        for directory in (model, checkpoint.path)
    )
    assert (actual - expected).abs().max() < 0.05 * expected.abs().max()


def test_quantize_rejects_the_residual_rotation_of_a_tied_model(tmp_path):
    model = save_tiny_model(tmp_path / "fp", "llama", tie_word_embeddings=True)
    with pytest.raises(OmniQuantError, match=r"residual rotation.*tied.*rotations=value"):
        omniquant.quantize(model, "w4", tmp_path / "out", settings={"rotations": "residual"})
