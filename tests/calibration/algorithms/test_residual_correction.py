import pytest
import torch

import omniquant
from omniquant.architecture import Architecture
from omniquant.calibration.distributed import CPU
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.models.hub import read_config
from omniquant.models.lazy_weights import LazyWeights
from tests.tiny_models import NON_LLAMA_MODELS


@pytest.mark.usefixtures("force_float32")
@pytest.mark.parametrize("name", ["qwen2-bias-160", *NON_LLAMA_MODELS])
def test_site_output_is_added_to_the_residual_stream(get_model_directory, name):
    torch.manual_seed(0)
    directory = get_model_directory(name)
    architecture = Architecture.from_config(read_config(directory))
    fp_model = FullPrecisionModel(LazyWeights(directory))
    inputs, blocks = torch.randn(2, 8, architecture.state_size), fp_model.create_runners(8, CPU)
    index_by_site = {
        site: index
        for index in range(architecture.num_layers)
        for site in architecture.get_sites(index)
        if site.post_residual_module
    }
    # Where each output passes through a norm, none is added directly to the residual stream.
    assert index_by_site or architecture.norms in ("around", "outputs", "after")
    for site, index in index_by_site.items():
        block, parameters = blocks[index], fp_model.read_block_parameters(index, CPU)
        (layer,) = site.balance_layers
        delta = torch.randn_like(parameters[f"{layer}.weight"])
        perturbed = parameters | {f"{layer}.weight": parameters[f"{layer}.weight"] + delta}
        _, before = next(
            block.capture_inputs([layer, site.post_residual_module], parameters, inputs)
        )
        _, after = next(block.capture_inputs([layer, site.post_residual_module], perturbed, inputs))
        residual_change = (
            after[site.post_residual_module] - before[site.post_residual_module]
        ).flatten(0, -2)
        assert (residual_change - before[layer].flatten(0, -2) @ delta.T).abs().max() < 1e-3


def test_residual_correction_improves_on_gptq(narrow_llama, text_file, tmp_path):
    def compute_last_block_loss(correct_residual):
        options = {"data": text_file, "samples": 64, "seq_len": 64, "recipe": "gptq"}
        options["settings"] = {"correct_residual": correct_residual}
        output = tmp_path / str(correct_residual)
        checkpoint = omniquant.quantize(narrow_llama, "w3", output, **options)
        return checkpoint.manifest.blocks[-1].errors["compensation"]

    assert compute_last_block_loss(True) < 0.9 * compute_last_block_loss(False)
