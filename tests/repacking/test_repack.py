import json

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import omniquant
from omniquant.compiler.support import is_deployable
from omniquant.errors import OmniQuantError
from omniquant.models.hub import read_config
from omniquant.models.loading import load_model
from omniquant.runtime.loading import Model
from omniquant.testing import save_tiny_model
from tests.tiny_models import YARN_ROPE, save_modified_copy, update_json_file

LAYER_NAME = "model.layers.1.mlp.down_proj"
INPUT_IDS = torch.arange(40)[None]


def pack_rows(values, bits):
    """Packs each row as one little-endian integer, split into int32 words."""
    numbers = (sum(int(value) << bits * i for i, value in enumerate(row)) for row in values)
    size = 4 * -(-values.shape[1] * bits // 32)
    rows = [np.frombuffer(number.to_bytes(size, "little"), "<i4") for number in numbers]
    return torch.from_numpy(np.stack(rows))


def make_gptq_tensors(qweight, scales, zero_points, group_indices, bits, name):
    return {
        "qweight": pack_rows(qweight.numpy(), bits).T,
        "qzeros": pack_rows(zero_points.T.numpy() - (name == "gptq"), bits),
        "scales": scales.T,
        "g_idx": group_indices.int(),
        "bias": torch.zeros(len(qweight)),
    }


def make_awq_tensors(qweight, scales, zero_points, group_indices, bits, name):
    def pack_interleaved(values):  # Each word holds the channels 0, 2, 4, 6, 1, 3, 5, 7.
        words = values.T.reshape(values.shape[1], -1, 4, 2).transpose(2, 3)
        return pack_rows(words.flatten(1).numpy(), bits)

    return {
        "qweight": pack_interleaved(qweight),
        "qzeros": pack_interleaved(zero_points),
        "scales": scales.T,
    }


def make_compressed_tensors(qweight, scales, zero_points, group_indices, bits, name):
    qweight, zero_points = (
        (tensor - 2 ** (bits - 1)).to(torch.int8) for tensor in (qweight, zero_points)
    )
    tensors = {"weight_packed": pack_to_int32(qweight, bits), "weight_scale": scales}
    if name != "symmetric":
        is_unpacked = name == "early"
        tensors["weight_zero_point"] = (
            zero_points if is_unpacked else pack_to_int32(zero_points, bits, 0)
        )
    return tensors | {"weight_shape": torch.tensor(qweight.shape)}


def save_external_model(
    directory, name="gptq", bits=4, group_size=32, dtype=torch.float16, edit_layer=None
):
    """Saves an externally quantized model and returns its dequantized state dict.

    ``edit_layer`` modifies the is_unpacked tensors of ``LAYER_NAME`` in place.
    """
    save_tiny_model(directory, "llama", hidden_size=64, intermediate_size=160)
    expected_weights = {
        key: value.to(dtype) for key, value in load_file(directory / "model.safetensors").items()
    }
    stored, generator = dict(expected_weights), torch.Generator().manual_seed(0)
    for key in [key for key in expected_weights if key.endswith("proj.weight")]:
        rows, columns = stored.pop(key).shape
        group_indices = torch.arange(columns) // (group_size if group_size > 0 else columns)
        qweight = torch.randint(2**bits, (rows, columns), generator=generator)
        size = (rows, int(group_indices.max()) + 1)
        zero_points = torch.randint(int(name == "gptq"), 2**bits, size, generator=generator)
        zero_points = zero_points.fill_(2 ** (bits - 1)) if name == "symmetric" else zero_points
        scales = ((torch.rand(size, generator=generator) + 1) / 2**bits / 8).to(dtype)
        if edit_layer and key.startswith(LAYER_NAME):
            edit_layer(
                {
                    "scales": scales,
                    "zero_points": zero_points,
                    "group_indices": group_indices,
                    "qweight": qweight,
                }
            )
        expected_weights[key] = (qweight - zero_points[:, group_indices]) * scales[
            :, group_indices
        ].float()
        pack = make_gptq_tensors if "gptq" in name else make_compressed_tensors
        pack = make_awq_tensors if name == "awq" else pack
        for suffix, tensor in pack(qweight, scales, zero_points, group_indices, bits, name).items():
            stored[key.replace("weight", suffix)] = tensor.contiguous()
    save_file(stored, directory / "model.safetensors", metadata={"format": "pt"})

    config = {
        "quant_method": "gptq",
        "bits": bits,
        "group_size": group_size,
        "checkpoint_format": name,
    }
    if name == "awq":
        config |= {"quant_method": "awq", "checkpoint_format": None, "version": "gemm"}
    elif "gptq" not in name:
        weights = {"type": "int", "num_bits": bits, "symmetric": name == "symmetric"}
        weights |= (
            {"strategy": "group", "group_size": group_size}
            if group_size > 0
            else {"strategy": "channel"}
        )
        config = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
            "ignore": ["lm_head"],
        }
    update_quantization_config(directory, config)
    return expected_weights


def update_quantization_config(directory, fields):
    config = read_config(directory)
    config["quantization_config"] = config.get("quantization_config", {}) | fields
    (directory / "config.json").write_text(json.dumps(config))


def assert_has_weights(checkpoint, expected_weights):
    checkpoint.verify()
    actual = load_model(checkpoint.path, torch.float32, "cpu").state_dict()
    assert [
        key
        for key in expected_weights
        if not torch.equal(actual[key], expected_weights[key].float())
    ] == []


@pytest.mark.parametrize(
    ("name", "bits", "group_size", "dtype", "scheme"),
    [
        ("gptq", 4, 32, torch.float16, "w4g32_h16"),
        ("gptq", 3, 128, torch.float16, "w3g128_h16"),
        ("gptq_v2", 2, -1, torch.bfloat16, "w2_h16_bf16"),
        ("gptq_v2", 3, 96, torch.float16, "w3g32_h16"),
        ("gptq", 8, 32, torch.float16, "w8g32_h16"),
        ("early", 8, -1, torch.float16, "w8_h16"),
        ("asymmetric", 6, 32, torch.float16, "w6g32_h16"),
        ("awq", 4, 32, torch.float16, "w4g32_h16"),
        ("asymmetric", 3, 32, torch.float16, "w3g32_h16"),
        ("symmetric", 4, -1, torch.bfloat16, "w4_h16_bf16"),
        ("early", 4, 32, torch.float16, "w4g32_h16"),
    ],
)
def test_repack_preserves_every_weight(tmp_path, name, bits, group_size, dtype, scheme):
    expected_weights = save_external_model(tmp_path / "in", name, bits, group_size, dtype)
    checkpoint = omniquant.repack(tmp_path / "in", tmp_path / "out")
    assert checkpoint.scheme.name == scheme
    assert is_deployable(checkpoint.architecture, checkpoint.scheme)
    assert_has_weights(checkpoint, expected_weights)


@torch.no_grad()
def test_repack_preserves_logits_in_transformers(tmp_path):
    save_external_model(tmp_path / "in", "asymmetric")
    omniquant.repack(tmp_path / "in", tmp_path / "out")
    before, after = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.float32)(INPUT_IDS).logits
        for name in ("in", "out")
    )
    assert torch.equal(before, after)


def test_repack_drops_vision_tensors(tmp_path):
    def add_vision(tensors):
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors["vision_tower.head.weight"] = torch.ones(2, 2)

    save_external_model(text_only := tmp_path / "text")
    multimodal = save_modified_copy(text_only, tmp_path / "multimodal", add_vision)
    actual, expected = (
        omniquant.repack(m, tmp_path / f"{m.name}-out") for m in (multimodal, text_only)
    )
    assert actual.manifest.files == expected.manifest.files


def test_repack_handles_negative_and_subnormal_scales_and_zero_groups(tmp_path):
    def edit_layer(layer_tensors):
        layer_tensors["scales"][::2] *= -1
        layer_tensors["scales"][3, 0], layer_tensors["scales"][5, 1] = 0, 1e-6
        layer_tensors["scales"][7], layer_tensors["scales"][9] = 2**-24, -3e-5
        layer_tensors["qweight"][5, 32:64] = layer_tensors["zero_points"][5, 1]

    expected_weights = save_external_model(tmp_path / "in", edit_layer=edit_layer)
    assert_has_weights(omniquant.repack(tmp_path / "in", tmp_path / "out"), expected_weights)


def rewrite_zero_points(directory, encode):
    tensors = {
        key: value.clone() for key, value in load_file(directory / "model.safetensors").items()
    }
    for key in (key for key in tensors if key.endswith("qzeros")):
        tensors[key] = torch.from_numpy(encode(tensors[key].numpy().view(np.uint32)).view(np.int32))
    save_file(tensors, directory / "model.safetensors")


def subtract_word_offsets(words):
    offsets = np.array([0x24924924, 0x92492492, 0x49249249], np.uint32)
    return words - np.tile(offsets, words.shape[1] // 3)


@pytest.mark.parametrize("version", ["5.8.0", "7.0.0"])
def test_repack_decodes_3_bit_zero_points_by_gptqmodel_version(tmp_path, version):
    is_legacy = version < "7"
    expected_weights = save_external_model(tmp_path / "in", "gptq_v2" if is_legacy else "gptq", 3)
    if is_legacy:
        rewrite_zero_points(tmp_path / "in", subtract_word_offsets)
    meta = {"quantizer": ["optimum:1.24.0", f"gptqmodel:{version}"]}
    update_quantization_config(tmp_path / "in", {"checkpoint_format": "gptq", "meta": meta})
    assert_has_weights(omniquant.repack(tmp_path / "in", tmp_path / "out"), expected_weights)


@pytest.mark.parametrize(
    ("label", "stored_value", "encode"),
    [("gptq", 4, np.copy), ("gptq_v2", 3, np.copy), ("gptq", 4, subtract_word_offsets)],
)
def test_repack_corrects_mislabelled_symmetric_zero_points(tmp_path, label, stored_value, encode):
    def fill_zero_points(words):
        values = np.full((len(words), words.shape[1] * 32 // 3), stored_value)
        return encode(pack_rows(values, 3).numpy().view(np.uint32))

    save_external_model(tmp_path / "in", label, 3)
    rewrite_zero_points(tmp_path / "in", fill_zero_points)
    update_quantization_config(tmp_path / "in", {"sym": True})
    assert (omniquant.repack(tmp_path / "in", tmp_path / "out").matrix(LAYER_NAME).zeros == 4).all()


@pytest.mark.parametrize(
    ("name", "packing_format"),
    [("gptq", "auto_round:auto_gptq"), ("gptq_v2", "auto_round"), ("awq", "auto_round:auto_awq")],
)
def test_repack_reads_autoround_formats(tmp_path, name, packing_format):
    expected_weights = save_external_model(tmp_path / "in", name)
    fields = {"quant_method": "auto-round", "packing_format": packing_format, "sym": False}
    fields |= {"bits": 4, "group_size": 32, "data_type": "int"}
    update_json_file(tmp_path / "in/config.json", quantization_config=fields)
    assert_has_weights(omniquant.repack(tmp_path / "in", tmp_path / "out"), expected_weights)


@pytest.mark.parametrize(
    ("name", "file_name", "fields"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "desc_act": False}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_repack_reads_separate_config_file(tmp_path, name, file_name, fields):
    expected_weights = save_external_model(source := tmp_path / "in", name)
    update_json_file(source / "config.json", quantization_config=None)
    (source / file_name).write_text(json.dumps(fields), encoding="utf-8-sig")
    if name == "gptq":
        (source / "model.safetensors").rename(source / "gptq_model-4bit-32g.safetensors")
    assert_has_weights(omniquant.repack(source, tmp_path / "out"), expected_weights)


def test_repack_selects_bfloat16_if_activations_overflow_float16(tmp_path):
    def scale_mlp_input(tensors):
        tensors["model.layers.1.post_attention_layernorm.weight"].fill_(2**11)

    save_external_model(tmp_path / "original")
    source = save_modified_copy(tmp_path / "original", tmp_path / "in", scale_mlp_input)
    actual = omniquant.repack(source, tmp_path / "out")
    expected = omniquant.repack(tmp_path / "original", tmp_path / "expected")
    assert (actual.scheme.name, expected.scheme.name) == ("w4g32_h16_bf16", "w4g32_h16")
    assert (
        actual.matrix(LAYER_NAME).dequantize() == expected.matrix(LAYER_NAME).dequantize()
    ).all()


@torch.no_grad()
def test_runtime_matches_pytorch_with_subnormal_scales_and_yarn(tmp_path):
    def move_scale_to_output_projection(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("v_proj.scales", "o_proj.scales")):
                tensor *= 2**-9 if "v_proj" in name else 2**9

    save_external_model(tmp_path / "original", "gptq_v2")
    model = save_modified_copy(
        tmp_path / "original", tmp_path / "in", move_scale_to_output_projection
    )
    update_json_file(model / "config.json", rope_parameters=YARN_ROPE)
    checkpoint = omniquant.repack(model, tmp_path / "out")
    assert checkpoint.matrix("model.layers.0.self_attn.v_proj").scales.max() < 2**-14
    engine = Model.open(checkpoint.path).load_engine("cpu", 64)
    actual = torch.tensor(np.array([*engine.compute_logits(INPUT_IDS[0].tolist())])).log_softmax(-1)
    expected = (
        load_model(checkpoint.path, torch.float32, "cpu")(INPUT_IDS).logits[0].log_softmax(-1)
    )
    assert (expected.exp() * (expected - actual)).sum(-1).max() < 0.01


def test_repack_rejects_asymmetric_model_without_zero_points(tmp_path):
    save_external_model(tmp_path / "in", "symmetric")
    path = tmp_path / "in/config.json"
    path.write_text(path.read_text().replace('"symmetric": true', '"symmetric": false'))
    assert "weight_zero_point" in get_repack_error(tmp_path)


def get_repack_error(directory):
    with pytest.raises(OmniQuantError) as exc_info:
        omniquant.repack(directory / "in", directory / "out")
    assert [path.name for path in directory.iterdir()] == ["in"]
    return str(exc_info.value)


@pytest.mark.parametrize("bits", [4, 8])
def test_repack_names_layer_with_ambiguous_zero_points(tmp_path, bits):
    def edit_layer(layer_tensors):
        layer_tensors["zero_points"][-1].fill_(2**bits)

    save_external_model(tmp_path / "in", bits=bits, edit_layer=edit_layer)
    error = get_repack_error(tmp_path)
    assert "gptq_v2" in error
    assert LAYER_NAME in error


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gptq", {"quant_method": "hqq"}, "'hqq'"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("gptq_v2", {"rotation": "hadamard"}, "rotation"),
        ("gptq_v2", {"adapter": {"name": "lora"}}, "adapter"),
        ("gptq_v2", {"sym": True}, "contradict sym"),
        ("gptq", {"quant_method": "auto-round"}, "packing_format None"),
        ("gptq", {"quant_method": "auto-round", "act_bits": 8}, "act_bits"),
        ("gptq", {"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"bits": 5}, "5-bit"),
        ("gptq", {"bits": 2}, "width or packing"),
        ("gptq", {"group_size": 16}, "group_size 16"),
        ("gptq", {"group_size": "32"}, "is invalid"),
        ("symmetric", {"format": "float-quantized"}, "float-quantized"),
        ("symmetric", {"transform_config": {"config_groups": {}}}, "transform_config"),
        (
            "symmetric",
            {"config_groups": {"0": {"input_activations": {"num_bits": 8}}}},
            "activations",
        ),
    ],
)
def test_repack_names_unsupported_format(tmp_path, name, fields, message):
    save_external_model(tmp_path / "in", name)
    update_quantization_config(tmp_path / "in", fields)
    assert message in get_repack_error(tmp_path)


@pytest.mark.parametrize(
    ("key", "message"),
    [(f"{LAYER_NAME}.bias", "matches no parameter"), (f"{LAYER_NAME}.weight", "is not quantized")],
)
def test_repack_rejects_unexpected_tensor(tmp_path, key, message):
    save_external_model(tmp_path / "in")
    file = tmp_path / "in" / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items()} | {key: torch.ones(64)}, file)
    assert message in get_repack_error(tmp_path)


def test_model_card_does_not_attribute_repacked_weights_to_omniquant(tmp_path):
    save_external_model(tmp_path / "in")
    checkpoint = omniquant.repack(tmp_path / "in", tmp_path / "out")
    baseline = save_tiny_model(tmp_path / "float", "llama", hidden_size=64, intermediate_size=160)
    options = {"windows": 1, "seq_len": 8, "max_tokens": 1, "speed": False, "backend": "torch"}
    omniquant.report(checkpoint.path, tmp_path / "page.html", baseline=baseline, **options)
    card = (checkpoint.path / "README.md").read_text()
    assert "omniquant repack in -o out" in card
    assert "with OmniQuant" not in card


def test_chat_suggests_repack_for_external_format(tmp_path):
    save_external_model(tmp_path)
    with pytest.raises(OmniQuantError, match="omniquant repack"):
        omniquant.chat(tmp_path, "Hello")
