import json
import re

import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import omniquant
from omniquant.architecture import Architecture
from omniquant.calibration.config import build_calibration_config
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.errors import OmniQuantError
from omniquant.evaluation.backends.blockwise import BlockwiseBackend
from omniquant.evaluation.backends.pytorch import TorchBackend
from omniquant.families import FAMILIES
from omniquant.models.hub import read_config
from omniquant.models.lazy_weights import LazyWeights
from omniquant.models.loading import load_model
from omniquant.models.meta_model import create_meta_model
from omniquant.text.decoding import start_decoding
from tests.tiny_models import (
    EDGE_CASE_MODELS,
    NON_LLAMA_MODELS,
    save_modified_copy,
    save_multimodal_model,
    save_named_model,
)

CPU = torch.device("cpu")
INPUT_IDS = torch.randint(300, (2, 24), generator=torch.Generator().manual_seed(0))
CALIBRATION_OPTIONS = {"samples": 4, "seq_len": 24, "device": "cpu"}


@pytest.fixture(autouse=True)
def force_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


@torch.no_grad()
def compute_logits(model):
    return model(INPUT_IDS).logits


def load_with_transformers(directory):
    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


def test_every_family_has_test_model():
    assert {family for family, _ in (EDGE_CASE_MODELS | NON_LLAMA_MODELS).values()} == set(FAMILIES)


@pytest.mark.parametrize("name", NON_LLAMA_MODELS)
def test_family_description_matches_transformers_model(tmp_path, name):
    directory = save_named_model(tmp_path, name)
    expected = compute_logits(load_with_transformers(directory))
    architecture = Architecture.from_config(read_config(directory))
    blocks = create_meta_model(directory).get_submodule(architecture.family.blocks)
    for index, block in enumerate(blocks):
        sites = architecture.get_sites(index)
        assert len({site.name for site in sites}) == len(sites)
        float_layers = {name for site in sites for name in (site.router, *site.float_layers)}
        float_layers |= set(getattr(architecture.family, "float_layers", ()))
        assert architecture.get_layer_shapes(index) == {
            key: module.weight.shape
            for key, module in block.named_modules()
            if isinstance(module, torch.nn.Linear) and key not in float_layers
        }

    model = FullPrecisionModel(LazyWeights(directory))
    hidden_states = inputs = model.embed_input_ids(
        INPUT_IDS, model.read_weight(model.embedding_name)
    ).requires_grad_()
    for index, block_runner in enumerate(model.create_runners(INPUT_IDS.shape[1], CPU)):
        hidden_states = block_runner(model.read_block_parameters(index, CPU), hidden_states)
    head_inputs = torch.cat(list(model.iter_head_inputs(hidden_states, CPU)))
    actual = model.compute_logits(head_inputs, model.read_weight(model.head_name))
    assert (actual - expected.flatten(0, 1)).abs().max() < 1e-4
    assert torch.autograd.grad(actual.square().sum(), inputs)[0].abs().amax(-1).min() > 0

    assert (
        compute_logits(model.load_transformers_model(CPU, torch.float32, 1)) - expected
    ).abs().max() < 1e-4
    blockwise_logits = torch.stack(
        list(BlockwiseBackend(directory, CPU).iter_logits(INPUT_IDS.unbind()))
    )
    assert (blockwise_logits - expected).abs().max() < 1e-4
    torch_logits = torch.stack(list(TorchBackend(directory, CPU).iter_logits(INPUT_IDS.unbind())))
    assert (torch_logits - expected).abs().max() < 1e-4
    with start_decoding(model.load_transformers_model(CPU, torch.float32, 99), 24) as decode_step:
        decoded_logits = torch.stack([decode_step(token_ids) for token_ids in INPUT_IDS.T], dim=1)
    assert (decoded_logits - expected).abs().max() < 1e-4


def load_checkpoint_tensors(checkpoint):
    files = checkpoint.path.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def get_bit_width(module_name):
    """Returns the bits per weight under w4g32: 4 in the blocks, 6 in the embedding and LM head."""
    return 4 if re.search(r"\.\d+\.|_per_layer", module_name) else 6


def is_conv1d_weight(checkpoint, name):
    return checkpoint.architecture.model_type == "gpt2" and ".h." in name


def get_stacked_expert(tensors, name):
    """Returns the expert's weight ``name``, [out, in], as a view of stacked tensors."""
    experts, index, layer, _ = name.rsplit(".", 3)
    stacked_name = "down_proj" if layer == "down_proj" else "gate_up_proj"
    weight = tensors[f"{experts}.{stacked_name}"][int(index)]
    weight = weight.T if ".feed_forward." in name else weight  # Llama 4.
    return weight if layer == "down_proj" else weight.chunk(2)[layer == "up_proj"]


def stack_experts(weights, architecture):
    count, size = architecture.num_experts, architecture.intermediate_size
    hidden_size = architecture.hidden_size
    for name in [name for name in weights if ".experts." in name]:
        experts = name.rsplit(".", 3)[0]
        for layer, shape in ("gate_up", (2 * size, hidden_size)), ("down", (hidden_size, size)):
            shape = shape[::-1] if ".feed_forward." in name else shape
            weights.setdefault(f"{experts}.{layer}_proj", torch.empty(count, *shape))
        get_stacked_expert(weights, name).copy_(weights.pop(name))


def save_dequantized_model(checkpoint, directory):
    """Dequantizes a w4g32 checkpoint with compressed-tensors, using none of OmniQuant's readers."""
    stored = load_checkpoint_tensors(checkpoint)
    weights = {name: t.float() for name, t in stored.items() if ".weight_" not in name}
    for module in [name.rpartition(".")[0] for name in stored if name.endswith("weight_packed")]:
        bits, scales = get_bit_width(module), stored[f"{module}.weight_scale"].float()
        shape = torch.Size(stored[f"{module}.weight_shape"].tolist())
        qweight = unpack_from_int32(stored[f"{module}.weight_packed"], bits, shape).float()
        zero_points = unpack_from_int32(
            stored[f"{module}.weight_zero_point"], bits, scales.shape, 0
        )
        groups = (qweight.reshape(*scales.shape, 32) - zero_points[..., None]) * scales[..., None]
        weight = groups.reshape(shape)
        is_transposed = is_conv1d_weight(checkpoint, module)
        weights[f"{module}.weight"] = (weight.T if is_transposed else weight).contiguous()
    config = json.loads((checkpoint.path / "config.json").read_text())
    del config["quantization_config"]
    if config["model_type"] in ("llama4_text", "gemma4_text"):
        stack_experts(weights, checkpoint.architecture)
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    save_file(weights, directory / "model.safetensors", metadata={"format": "pt"})
    return directory


def save_rtn_model(source, checkpoint, directory):
    """Applies min-max RTN to the matrices of ``source`` that ``checkpoint`` quantizes."""
    scale_names = [
        name for name in load_checkpoint_tensors(checkpoint) if name.endswith(".weight_scale")
    ]

    def round_weights(tensors):
        for name in (name.removesuffix("_scale") for name in scale_names):
            if name not in tensors and ".experts." in name:
                weight = get_stacked_expert(tensors, name)
            else:
                weight = tensors[name if name in tensors else name.replace("lm_head", "embed_out")]
            weight = weight.T if is_conv1d_weight(checkpoint, name) else weight
            max_level, groups = 2 ** get_bit_width(name) - 1, weight.reshape(-1, 32)
            minimum, maximum = groups.aminmax(dim=1, keepdim=True)
            scales = (maximum - minimum) / max_level
            lower_bound = (minimum / scales).round()
            quantized = (groups / scales).round().clamp(lower_bound, lower_bound + max_level)
            weight.copy_((quantized * scales).view(weight.shape))

    return save_modified_copy(source, directory, round_weights)


@pytest.mark.parametrize("name", NON_LLAMA_MODELS)
def test_calibrated_checkpoint_matches_independent_references(tmp_path, name):
    source = save_named_model(tmp_path / "float", name)
    # Every kind of text, and two validation samples, because one is too noisy to rank the stages.
    options = CALIBRATION_OPTIONS | {"samples": 32}
    checkpoint = omniquant.quantize(source, "w4g32", tmp_path / "out", **options)
    for block in checkpoint.manifest.blocks:
        assert block.errors[block.kept] < block.errors["rounding"]
    actual = compute_logits(load_model(checkpoint.path, torch.float32, CPU))
    fp_logits, dequantized_logits, rtn_logits = (
        compute_logits(load_with_transformers(directory))
        for directory in (
            source,
            save_dequantized_model(checkpoint, tmp_path / "dequantized"),
            save_rtn_model(source, checkpoint, tmp_path / "rtn"),
        )
    )
    assert (actual - dequantized_logits).abs().max() < 1e-4
    # These tokens are unlike the calibration samples, so calibration may only match RTN.
    # In an MoE model, quantization also changes the experts of a few tokens, which adds noise.
    max_ratio = 1.15 if checkpoint.architecture.num_experts else 1.05
    assert (actual - fp_logits).norm() < max_ratio * (rtn_logits - fp_logits).norm()
    blockwise_logits = torch.stack(
        list(BlockwiseBackend(checkpoint.path, CPU).iter_logits(INPUT_IDS.unbind()))
    )
    assert (blockwise_logits - actual).abs().max() < 1e-4
    architecture = checkpoint.architecture
    if architecture.family.transformers_loads_checkpoint and not architecture.num_experts:
        assert (compute_logits(load_with_transformers(checkpoint.path)) - actual).abs().max() < 1e-4


_LONG_ROPE = NON_LLAMA_MODELS["phi3-long-partial-rope"][1]["rope_parameters"]
_TRANSFORMERS_4_FIELDS = {
    "phi3-long-partial-rope": {
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "su"}
        | {k: _LONG_ROPE[k] for k in ("short_factor", "long_factor")},
    },
    "gemma2": {"rope_theta": 10000.0},
    "gemma3": {
        "rope_theta": 50000.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_local_base_freq": 500.0,
        "sliding_window_pattern": 2,
    },
    "mixtral": {"rope_theta": 1000000.0},
    "qwen3-moe": {"rope_theta": 10000.0},
}


@pytest.mark.parametrize("name", _TRANSFORMERS_4_FIELDS)
def test_architecture_is_equal_for_transformers_4_and_5_configs(tmp_path, name):
    config = read_config(directory := save_named_model(tmp_path, name))
    expected = compute_logits(load_with_transformers(directory))
    transformers_5_keys = (
        "rope_parameters",
        "layer_types",
        "tie_word_embeddings",
        "partial_rotary_factor",
    )
    legacy_config = {key: value for key, value in config.items() if key not in transformers_5_keys}
    (directory / "config.json").write_text(
        json.dumps(legacy_config := legacy_config | _TRANSFORMERS_4_FIELDS[name])
    )
    assert torch.equal(compute_logits(load_with_transformers(directory)), expected)
    assert Architecture.from_config(legacy_config) == Architecture.from_config(config)


def test_opt_weights_load_without_model_prefix(tmp_path):
    def strip_prefix(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)

    source = save_named_model(tmp_path / "float", "opt")
    expected, actual = (
        omniquant.quantize(
            directory, "w3", tmp_path / f"{directory.name}-out", recipe="rtn"
        ).manifest
        for directory in (source, save_modified_copy(source, tmp_path / "bare", strip_prefix))
    )
    assert actual.files == expected.files


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_multimodal_gemma3_quantizes_like_its_text_model(tmp_path, prefix):
    def rename_text_tensors(tensors):
        for name in [name for name in tensors if "language_model" in name]:
            tensors[prefix + name.split(".", 2)[2]] = tensors.pop(name)

    text_only = save_named_model(tmp_path / "text", "gemma3")
    multimodal = save_modified_copy(
        save_multimodal_model(text_only, tmp_path / "saved"),
        tmp_path / "multimodal",
        rename_text_tensors,
    )
    assert (
        compute_logits(load_model(multimodal, torch.float32, CPU))
        - compute_logits(load_with_transformers(multimodal))
    ).abs().max() < 1e-4
    expected, actual = (
        omniquant.quantize(
            directory,
            "w4g32",
            tmp_path / f"{directory.name}-out",
            recipe="fast",
            **CALIBRATION_OPTIONS,
        )
        for directory in (text_only, multimodal)
    )
    assert actual.manifest.files == expected.manifest.files
    assert torch.equal(
        compute_logits(load_with_transformers(actual.path)),
        compute_logits(load_with_transformers(expected.path)),
    )


def test_multimodal_gemma3_config_uses_transformers_defaults():
    text_config = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    full_config = AutoConfig.for_model(
        "gemma3", text_config=dict(text_config)
    ).text_config.to_dict()
    minimal_config = {"model_type": "gemma3", "text_config": text_config}
    assert Architecture.from_config(minimal_config) == Architecture.from_config(full_config)


def test_default_seq_len_covers_learned_positions(tmp_path):
    model = save_named_model(tmp_path, "opt", max_position_embeddings=2048)

    def get_sample_shape(recipe, seq_len=None):
        resolved_recipe = build_calibration_config(
            model, "w4", recipe, None, seq_len, seed=0
        ).recipe
        return resolved_recipe.samples, resolved_recipe.seq_len

    assert get_sample_shape("default") == (32, 2048)
    assert get_sample_shape("paper") == (128, 2048)
    assert get_sample_shape("default", seq_len=64) == (128, 64)
    # A context shorter than the recipe's seq_len does not increase the number of samples.
    model = save_named_model(tmp_path / "short", "opt", max_position_embeddings=96)
    assert get_sample_shape("default") == (128, 96)


def test_unrouted_expert_is_stored_and_recorded(tmp_path, capsys):
    router_name = "model.layers.1.block_sparse_moe.gate.weight"

    def disable_expert(tensors):
        # The mean of the other experts' logits is never the maximum.
        tensors[router_name][2] = tensors[router_name][[0, 1, 3]].mean(0)

    source = save_named_model(tmp_path / "original", "mixtral", num_experts_per_tok=1)
    source = save_modified_copy(source, tmp_path / "float", disable_expert)
    checkpoint = omniquant.quantize(source, "w4g32", tmp_path / "out", **CALIBRATION_OPTIONS)
    assert [block.idle_experts for block in checkpoint.manifest.blocks] == [[], [2]]
    assert "model.layers.1: no token was routed to experts [2]" in capsys.readouterr().err
    assert len(set(checkpoint.tensor(router_name)[0])) > 50

    name = "model.layers.1.block_sparse_moe.experts.2.w2"
    original = load_model(source, torch.float32, CPU).get_parameter(f"{name}.weight").numpy()
    assert abs(checkpoint.matrix(name).dequantize() - original).max() < 0.15 * original.max()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("falcon-7b", {"alibi": True}, "falcon models with ALiBi"),
        ("phi3", {"hidden_size": 64.0}, "hidden_size as 64.0"),
        ("falcon-40b", {"parallel_attn": False}, "parallel_attn"),
        ("qwen3-moe", {"mlp_only_layers": [0]}, "dense blocks"),
        ("opt", {"layer_norm_elementwise_affine": False}, "norms without weights"),
        (
            "opt-post-norm",
            {"word_embed_proj_dim": 40},
            "cannot quantize model.decoder.embed_tokens",
        ),
    ],
)
def test_quantize_names_unsupported_variant(tmp_path, name, changes, message):
    source = save_named_model(tmp_path / "float", name)
    (source / "config.json").write_text(json.dumps(read_config(source) | changes))
    with pytest.raises(OmniQuantError, match=message):
        omniquant.quantize(source, "w4", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "scheme", "message"),
    [
        ("opt", None, "opt models run in PyTorch only.*llama, mistral, qwen2, qwen3"),
        ("falcon-7b", "w4", "falcon models run in PyTorch only"),
        ("qwen2-bias-160", "w4a4", "w4a4 is simulated only.*quantized activations"),
        ("qwen2-bias-160", "w7", "w7 is simulated only.*7-bit weights"),
    ],
)
def test_deployment_commands_reject_undeployable_model(tmp_path, name, scheme, message):
    model = save_named_model(tmp_path / "float", name)
    if scheme:
        model = omniquant.quantize(model, scheme, tmp_path / "checkpoint", recipe="rtn").path
    for command in (
        lambda: omniquant.chat(model, "Hello"),
        lambda: omniquant.compile(model, tmp_path / "out"),
        lambda: omniquant.bench(model),
        lambda: omniquant.tune(model),
        lambda: omniquant.deploy(model, tmp_path / "out"),
        lambda: omniquant.eval(model, "self", backend="tvm"),
        lambda: omniquant.eval(model, "self", backend="mlc"),
    ):
        with pytest.raises(OmniQuantError, match=message):
            command()
    assert not (tmp_path / "out").exists()
