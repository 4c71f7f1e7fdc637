from dataclasses import replace

import pytest

import omniquant
from omniquant.architecture import Architecture
from omniquant.checkpoint.served_size import (
    check_scheme,
    count_float_bytes,
    count_weight_bytes,
    list_fused_matrices,
)
from omniquant.errors import OmniQuantError
from omniquant.families import FAMILIES
from omniquant.models.hub import read_config
from omniquant.runtime.decoder import Decoder
from omniquant.scheme import LayerFormat, MixedScheme, Scheme
from tests.deployment.model_configs import MODEL_CONFIGS
from tests.mixed_schemes import make_mixed_scheme
from tests.tiny_models import EDGE_CASE_MODELS, NON_LLAMA_MODELS, save_named_model

_DECODER_MODELS = [
    name
    for name, (model_type, _) in (EDGE_CASE_MODELS | NON_LLAMA_MODELS).items()
    if model_type in FAMILIES and FAMILIES[model_type].is_deployable
]


@pytest.fixture(scope="module")
def architecture():
    return Architecture.from_config(MODEL_CONFIGS["llama-8b"] | {"num_hidden_layers": 2})


@pytest.mark.parametrize("name", _DECODER_MODELS)
def test_count_weight_bytes_equals_size_of_compiled_parameters(name, tmp_path):
    architecture = Architecture.from_config(read_config(save_named_model(tmp_path, name)))
    for scheme in (
        Scheme(3, 64, True),
        Scheme(8, 128),
        *(make_mixed_scheme(architecture, i) for i in range(3)),
    ):
        expected = Decoder(architecture, scheme).weight_bytes
        assert count_weight_bytes(architecture, scheme) == expected


def test_list_fused_matrices_stacks_the_experts_of_a_block():
    architecture = Architecture.from_config(MODEL_CONFIGS["mixtral"] | {"num_hidden_layers": 1})
    matrices = list_fused_matrices(architecture)
    assert [(len(m.module_names), m.out_features, m.in_features) for m in matrices] == [
        (1, 32000, 4096),
        (1, 32000, 4096),
        (3, 6144, 4096),
        (1, 4096, 4096),
        (16, 16 * 14336, 4096),
        (8, 8 * 4096, 14336),
    ]


@pytest.mark.parametrize(
    ("module_name", "layer_format", "expected"),
    [
        ("model.layers.1.self_attn.k_proj", LayerFormat(2, 32), "q_proj and .*k_proj are fused"),
        ("model.layers.1.mlp.down_proj", LayerFormat(4, 96), "divides its 14336 input features"),
        ("model.layers.2.mlp.down_proj", LayerFormat(4, 32), "not a quantized layer"),
        ("lm_head", None, "no format for lm_head"),
    ],
)
def test_check_scheme_rejects_invalid_formats(architecture, module_name, layer_format, expected):
    scheme = make_mixed_scheme(architecture)
    check_scheme(architecture, scheme)
    formats = {**scheme.layer_formats, module_name: layer_format}
    scheme = MixedScheme({name: value for name, value in formats.items() if value})
    with pytest.raises(OmniQuantError, match=expected):
        check_scheme(architecture, scheme)


def test_check_scheme_accepts_request_only_if_formats_exist(architecture):
    check_scheme(architecture, Scheme.parse("mixed"))
    with pytest.raises(OmniQuantError, match=r"Scheme mixed cannot .* multiple of 32"):
        check_scheme(replace(architecture, intermediate_size=100), Scheme.parse("mixed"))


@pytest.mark.parametrize("name", ["gpt2", "gptj", "stablelm-parallel-norms"])
def test_count_float_bytes_of_general_family_equals_unquantized_tensors(name, tmp_path):
    model = save_named_model(tmp_path / "fp", name)
    checkpoint = omniquant.quantize(model, "w4g32", tmp_path / "out", recipe="rtn")
    matrices = list_fused_matrices(checkpoint.architecture)
    quantized = {f"{name}.weight" for matrix in matrices for name in matrix.module_names}
    expected = sum(
        2 * checkpoint.tensor(key).size for key in {*checkpoint.tensor_names} - quantized
    )
    assert count_float_bytes(checkpoint.architecture) == expected
