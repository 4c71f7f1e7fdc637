"""The configs that the general route normalizes, and the models and mappings that it refuses."""

import shutil

import numpy as np
import pytest

import omniquant
from omniquant.architecture import Architecture
from omniquant.compiler.support import check_deployable, get_mlc_model_type
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from tests.mlc_plugin.commands import (
    convert_checkpoint,
    edit_json,
    get_mlc_error,
    make_config_arguments,
    needs_mlc,
    trace_model,
)
from tests.mlc_plugin.test_config import QUANTIZATION, generate_config
from tests.tiny_models import save_named_model
from tvm_schedules.relax.patterns import find_linear_ops

SCHEME = Scheme.parse(QUANTIZATION)
_QKV = "model.layers.0.self_attn.qkv_proj"
_SOURCES = [f"model.layers.0.self_attn.{projection}_proj.weight" for projection in "qkv"]


@pytest.fixture(scope="module")
def stablelm_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stablelm")
    model = save_named_model(directory / "fp_model", "stablelm")
    return omniquant.quantize(model, SCHEME, directory / "checkpoint", recipe="rtn")


def make_factory(architecture, map_sources):
    """Returns a factory whose only layer is the first QKV layer, [192, 64]."""
    from mlc_llm.loader import ExternMapping
    from tvm.relax.frontend import nn

    from mlc_plugin.mapped_layers import MappedLayerFactory

    mapping = ExternMapping()
    mapping.add_mapping(f"{_QKV}.weight", _SOURCES, map_sources)
    parameters = {f"{_QKV}.weight": nn.Parameter((192, 64))}
    return MappedLayerFactory(architecture, SCHEME, mapping, parameters)


@needs_mlc
@pytest.mark.parametrize("seed", range(3))
def test_mapped_weights_keep_integers_under_row_permutation(seed, stablelm_checkpoint):
    from mlc_plugin.general.model import build_general_model
    from mlc_plugin.general.weights import MappedWeights
    from mlc_plugin.model import make_model_entry
    from tvm_schedules.layout import pack_quantized

    checkpoint, rows = stablelm_checkpoint, np.random.default_rng(seed).permutation(192)
    config = make_model_entry(checkpoint.architecture).config.from_dict(checkpoint.config)
    model, factory = build_general_model(checkpoint.architecture, config, SCHEME)
    factory.mapping.map_func[f"{_QKV}.weight"] = lambda *sources: np.concatenate(sources)[rows]
    weights = MappedWeights(checkpoint, model, factory)
    actual = weights.convert_matrix(_QKV, factory.get_matrix_format(_QKV), "float16")
    matrices = [checkpoint.matrix(name.removesuffix(".weight")) for name in _SOURCES]
    fields = (
        np.concatenate([getattr(matrix, name) for matrix in matrices])[rows]
        for name in ("codes", "scales", "zeros")
    )
    np.testing.assert_equal(actual, pack_quantized(*fields, SCHEME.bits))


@needs_mlc
@pytest.mark.parametrize(
    "map_sources",
    [
        lambda q, k, v: np.concatenate([q * 0.5, k, v]),
        lambda q, k, v: np.concatenate([q + 1, k, v]),
        lambda q, k, v: np.concatenate([(q + k) / 2, k, v]),
        lambda q, k, v: np.concatenate([q[:, ::-1], k, v]),
        lambda q, k, v: np.concatenate([q.T, k, v]),
        lambda q, k, v: np.concatenate([q, k, v]).reshape(192, 2, -1).swapaxes(1, 2),
        lambda q, k, v: np.concatenate([q, k, v], axis=1),
    ],
    ids=["scale", "offset", "mean", "reverse", "transpose", "interleave", "columns"],
)
def test_factory_refuses_inexact_mapping_by_name(map_sources, stablelm_checkpoint):
    factory = make_factory(stablelm_checkpoint.architecture, map_sources)
    with pytest.raises(OmniQuantError, match=f"{_QKV} is not exact on integers"):
        factory.get_matrix_format(_QKV)


@needs_mlc
def test_convert_weight_refuses_to_drop_tensor(stablelm_checkpoint, tmp_path, monkeypatch):
    from mlc_plugin.corrections import CORRECTIONS

    class WithoutBias(CORRECTIONS["stablelm"]):
        def correct_model(self, model, config):
            model.model.layers[1].self_attn.qkv_proj.bias = None

    monkeypatch.setitem(CORRECTIONS, "stablelm", WithoutBias)
    arguments = stablelm_checkpoint.path, "--quantization", QUANTIZATION, "-o", tmp_path
    message = get_mlc_error("convert_weight", *arguments)
    assert "would ignore the tensor model.layers.1.self_attn.k_proj.bias" in message


@needs_mlc
def test_gen_config_reads_legacy_and_omitted_fields(tmp_path):
    def convert_to_transformers_4(config):
        rope = config.pop("rope_parameters")
        config |= {"rotary_emb_base": rope["rope_theta"], "rotary_pct": 1.0}
        del config["layer_norm_eps"]

    model = save_named_model(tmp_path / "5", "gpt-neox-sequential")
    model_v4 = shutil.copytree(model, tmp_path / "4")
    edit_json(model_v4 / "config.json", convert_to_transformers_4)
    for directory in (model, model_v4):
        fields = generate_config(directory, directory / "out")["model_config"]
        assert fields["position_embedding_base"] == 500
        assert (fields["rotary_pct"], fields["layer_norm_eps"]) == (1.0, 1e-5)


@needs_mlc
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (("--context-window-size", 257), "position embedding of 256 tokens"),
        (("--tensor-parallel-shards", 2), "Tensor parallelism is not supported for gpt2"),
        (("--model-type", "llama"), "This is a gpt2 model, not llama"),
    ],
)
def test_gen_config_refuses_unsupported_option(options, expected, tmp_path):
    model = save_named_model(tmp_path / "model", "gpt2")
    arguments = make_config_arguments(model, QUANTIZATION, tmp_path / "out")
    assert expected in get_mlc_error("gen_config", *arguments, *options)


@needs_mlc
def test_gen_config_names_model_that_mlc_llm_lacks(stablelm_checkpoint, tmp_path, monkeypatch):
    from mlc_llm.model import MODELS

    monkeypatch.delitem(MODELS, "stablelm")
    arguments = make_config_arguments(stablelm_checkpoint.path, QUANTIZATION, tmp_path)
    assert "has no stablelm model; upgrade MLC-LLM" in get_mlc_error("gen_config", *arguments)


@needs_mlc
def test_compile_fuses_block_and_keeps_position_table_with_shorter_context(tmp_path):
    model = save_named_model(tmp_path / "model", "gpt2")
    checkpoint = omniquant.quantize(model, "w4g32", tmp_path / "checkpoint", recipe="rtn")
    directory = convert_checkpoint(checkpoint, tmp_path / "out", "--context-window-size", 100)
    decode = trace_model(directory)["decode"]
    assert [op.name for op in find_linear_ops(decode)[-5:]] == [
        "omniquant_layer_norm_w4_192x64_bias",
        "omniquant_w4_64x64_bias_residual",
        "omniquant_layer_norm_w4_256x64_bias_ungated_gelu_tanh",
        "omniquant_w4_64x256_bias_residual",
        "omniquant_layer_norm_w6_331x64",
    ]
    assert [256, 64] in [list(map(int, field.shape)) for field in decode.params[-1].ty.fields]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "gpt_bigcode", "multi_query": False}, "multi_query to be true"),
        ({"model_type": "gpt2", "scale_attn_weights": False}, "scale_attn_weights to be true"),
        ({"model_type": "phi", "qk_layernorm": True}, "qk_layernorm to be false"),
        ({"model_type": "stablelm", "hidden_act": "gelu"}, 'hidden_act to be "silu"'),
    ],
)
def test_check_deployable_names_field_that_mlc_llm_cannot_compute(config, expected):
    with pytest.raises(OmniQuantError, match=expected):
        check_deployable(Architecture.from_config(config), for_mlc_llm=True)


def test_check_deployable_names_deploy_for_general_family():
    architecture = Architecture.from_config({"model_type": "gpt2"})
    check_deployable(architecture, for_mlc_llm=True)
    with pytest.raises(OmniQuantError, match="omniquant deploy"):
        check_deployable(architecture)


@needs_mlc
@pytest.mark.parametrize(
    "preset",
    ["gpt2_medium", "gpt_bigcode", "redpajama_3b_v1", "stablelm", "starcoder2", "aya-23", "gpt_j"],
)
def test_build_model_accepts_real_config(preset):
    from mlc_llm.model import MODEL_PRESETS

    from mlc_plugin.model import build_model, make_model_entry

    architecture = Architecture.from_config(MODEL_PRESETS[preset])
    assert get_mlc_model_type(architecture)
    config = make_model_entry(architecture).config.from_dict(MODEL_PRESETS[preset])
    parameters = build_model(config, SCHEME).parameters()
    word_count = sum(np.prod(item.shape) for item in parameters if str(item.dtype) == "uint32")
    assert word_count * 32 > architecture.total_block_weight_count * SCHEME.bits
