"""``repack`` of GPTQ checkpoints with ``desc_act``, for every family."""

import zlib

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import omniquant
from omniquant.checkpoint.layout import get_layer_formats
from omniquant.checkpoint.served_size import count_weight_bytes
from omniquant.models.lazy_weights import LazyWeights
from omniquant.models.loading import load_model
from omniquant.publishing.loaders import get_transformers_support, get_vllm_support
from omniquant.runtime.decoder import Decoder
from omniquant.runtime.loading import Model
from omniquant.scheme import Scheme
from tests.repacking.test_repack import (
    INPUT_IDS,
    get_repack_error,
    make_gptq_tensors,
    update_quantization_config,
)
from tests.tiny_models import EDGE_CASE_MODELS, NON_LLAMA_MODELS, save_named_model
from tvm_schedules.layout import count_array_bytes

# The first tiny model of each family.
MODEL_NAMES = {
    model_type: name
    for name, (model_type, _) in reversed((EDGE_CASE_MODELS | NON_LLAMA_MODELS).items())
}


def shuffle_by_input(module_name, group_indices):
    """Orders like GPTQ: by the input, which an expert's or a block's layers of one width share."""
    parent, _, leaf = module_name.rpartition(".")
    is_expert = ".experts." in module_name
    key = parent if is_expert else next(part for part in parent.split(".") if part.isdigit())
    key += leaf if leaf in ("o_proj", "down_proj", "w2") else ""
    generator = torch.Generator().manual_seed(zlib.crc32(key.encode()))
    return group_indices[torch.randperm(len(group_indices), generator=generator)]


@torch.no_grad()
def save_desc_act_model(
    directory, name, bits=4, group_size=32, reorder=shuffle_by_input, **config_overrides
):
    """Saves a GPTQ model in ``directory/in``, and returns it as a dequantized float32 model."""
    weights = LazyWeights(save_named_model(directory / "in", name, **config_overrides))
    model = weights.load_full_model("cpu", torch.float32)
    layer_names = get_layer_formats(weights.architecture, Scheme(4, 32))
    generator, stored = torch.Generator().manual_seed(0), {}
    for key, parameter in model.named_parameters():
        if (module_name := key.removesuffix(".weight")) not in layer_names:
            stored[key] = parameter.half()
            parameter.copy_(stored[key])
            continue
        rows, columns = parameter.shape
        g_idx = reorder(module_name, torch.arange(columns) // group_size)
        size = (rows, int(g_idx.max()) + 1)
        qweight = torch.randint(2**bits, (rows, columns), generator=generator)
        zeros = torch.randint(2 ** (bits - 2), 3 * 2 ** (bits - 2), size, generator=generator)
        scales = ((torch.rand(size, generator=generator) + 1) * 2 / 2**bits / columns**0.5).half()
        # The formula of AutoGPTQ's and GPTQModel's reference kernels.
        parameter.copy_(scales[:, g_idx].float() * (qweight - zeros[:, g_idx]))
        tensors = make_gptq_tensors(qweight, scales, zeros, g_idx, bits, "gptq")
        del tensors["bias"]
        stored |= {f"{module_name}.{suffix}": tensor for suffix, tensor in tensors.items()}
    for module, stored_module in weights.architecture.family.renamed_modules.items():
        stored = {key.replace(f"{module}.", f"{stored_module}."): t for key, t in stored.items()}
    stored = {key: tensor.contiguous() for key, tensor in stored.items()}
    save_file(stored, directory / "in/model.safetensors", metadata={"format": "pt"})
    fields = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": True}
    update_quantization_config(directory / "in", fields)
    return model


@torch.no_grad()
def assert_logits_match(checkpoint, expected_model):
    actual = load_model(checkpoint.path, torch.float32, "cpu")(INPUT_IDS).logits
    expected = expected_model(INPUT_IDS).logits
    # Only the order of the MLP's sum differs.
    assert (actual - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize("name", MODEL_NAMES.values())
def test_repack_preserves_logits_of_every_family(tmp_path, name):
    expected_model = save_desc_act_model(tmp_path, name)
    assert_logits_match(omniquant.repack(tmp_path / "in", tmp_path / "out"), expected_model)


@pytest.fixture(scope="module")
def repacked_llama(tmp_path_factory):
    """A row of 192 or 160 columns ends in a shorter group."""
    directory = tmp_path_factory.mktemp("desc_act")
    expected_model = save_desc_act_model(directory, "llama-gqa-tied-192", group_size=128)
    return omniquant.repack(directory / "in", directory / "out"), expected_model


def test_repack_keeps_attention_weights_and_folds_the_order_of_down_proj(repacked_llama):
    checkpoint, expected_model = repacked_llama
    assert (checkpoint.scheme.name, checkpoint.manifest.format_version) == ("mixed_h16", 2)
    layer_formats = checkpoint.scheme.dump_layer_formats()
    down_name = "model.layers.0.mlp.down_proj"
    order = shuffle_by_input(down_name, torch.arange(160) // 128).argsort(stable=True)
    for name in (name for name in layer_formats if name.startswith("model.layers.0.")):
        expected = expected_model.get_submodule(name).weight
        if ".mlp." in name:
            expected = expected[:, order] if name == down_name else expected[order]
        np.testing.assert_array_equal(checkpoint.matrix(name).dequantize(), expected)
        assert layer_formats[name] == ("w4g32" if name == down_name else "w4g64_actorder")


def test_transformers_rejects_permuted_checkpoint_instead_of_misreading_it(repacked_llama):
    checkpoint, _ = repacked_llama
    with pytest.raises(ValueError, match="actorder"):
        AutoModelForCausalLM.from_pretrained(checkpoint.path)
    arguments = checkpoint.architecture, checkpoint.scheme
    assert get_transformers_support(*arguments) == get_vllm_support(*arguments) == "none"


def test_repack_reads_weight_g_idx_of_compressed_tensors(tmp_path):
    expected_model = save_desc_act_model(tmp_path, "gemma2", bits=8)
    # Without its manifest, a checkpoint is a compressed-tensors model with actorder.
    (omniquant.repack(tmp_path / "in", tmp_path / "first").path / "omniquant.json").unlink()
    checkpoint = omniquant.repack(tmp_path / "first", tmp_path / "second")
    assert checkpoint.scheme.has_permutations
    assert_logits_match(checkpoint, expected_model)


@torch.no_grad()
def test_runtime_matches_pytorch_with_desc_act(tmp_path):
    # With all 4 experts selected, rounding errors cannot change the routing.
    expected_model = save_desc_act_model(tmp_path, "mixtral", num_experts_per_tok=4)
    checkpoint = omniquant.repack(tmp_path / "in", tmp_path / "out")
    parameters = Decoder(checkpoint.architecture, checkpoint.scheme).parameters()
    parameter_bytes = sum(count_array_bytes(item.shape, str(item.dtype)) for item in parameters)
    assert count_weight_bytes(checkpoint.architecture, checkpoint.scheme) == parameter_bytes
    engine, token_ids = Model.open(checkpoint.path).load_engine("cpu", 64), INPUT_IDS[0].tolist()
    logits = [*engine.compute_logits(token_ids[:20])]
    logits += [engine.compute_next_logits([token_id]).copy() for token_id in token_ids[20:]]
    actual = torch.tensor(np.array(logits)).log_softmax(-1)
    expected = expected_model(INPUT_IDS).logits[0].log_softmax(-1)
    assert (expected.exp() * (expected - actual)).sum(-1).max() < 0.01


def test_repack_keeps_uniform_scheme_if_every_order_folds(tmp_path):
    def shuffle_down_proj(name, indices):
        return shuffle_by_input(name, indices) if name.endswith("down_proj") else indices

    expected_model = save_desc_act_model(tmp_path, "phi3", bits=3, reorder=shuffle_down_proj)
    checkpoint = omniquant.repack(tmp_path / "in", tmp_path / "out")
    assert checkpoint.scheme.name == "w3g32_h16"
    assert_logits_match(checkpoint, expected_model)


@pytest.mark.parametrize(
    ("layer", "edit_indices", "message"),
    [
        ("k_proj", lambda indices: indices.roll(1), "q_proj and model.layers.0.self_attn.k_proj"),
        ("o_proj", lambda indices: (torch.arange(len(indices)) < 5).long(), "unequal sizes"),
        ("o_proj", lambda indices: indices - 1, "nonnegative"),
    ],
)
def test_repack_names_layer_with_unusable_g_idx(tmp_path, layer, edit_indices, message):
    def reorder(name, indices):
        return edit_indices(indices) if name.endswith(layer) else indices

    save_desc_act_model(tmp_path, "gemma2", reorder=reorder)
    assert message in get_repack_error(tmp_path)
