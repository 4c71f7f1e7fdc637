from dataclasses import replace

import pytest

from omniquant.errors import OmniQuantError
from omniquant.scheme import ActivationFormat, LayerFormat, MixedScheme, Scheme


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("w3g128", Scheme(3, 128)),
        ("W3A16g128", Scheme(3, 128)),
        (" omniquant_w2g64_H16 ", Scheme(2, 64, fp_vocab_matrices=True)),
        ("w4", Scheme(4, None)),
        ("W4A16_BF16", Scheme(4, None, dtype="bfloat16")),
        ("w3g64_bf16_h16", Scheme(3, 64, True, "bfloat16")),
        ("W4A8g512", Scheme(4, 512, activations=ActivationFormat(8))),
        ("w6a6_Softmax8_h16_SYM", Scheme(6, None, True, "float16", True, ActivationFormat(6, 8))),
    ],
)
def test_parse_accepts_name_variants(text, expected):
    assert Scheme.parse(text) == expected == Scheme.parse(expected.name)


def test_scheme_names_are_unique_and_round_trip():
    schemes = list(Scheme.list_deployable())
    assert len({scheme.name for scheme in schemes}) == 5 * 6 * 2 * 2 * 2
    assert [Scheme.parse(scheme.mlc_name) for scheme in schemes] == schemes


@pytest.mark.parametrize(
    "text",
    [
        "",
        "q4f16_1",
        "w1",
        "w9",
        "w3g0",
        "w3g48",
        "w3g1024",
        "w4a1",
        "w4a0",
        "w4a12",
        "w3g",
        "w4_sym_sym",
        "w4_softmax8",
        "w4a4_softmax",
        "w4a4_softmax9",
        "w4_sym8",
    ],
)
def test_parse_rejects_invalid_names(text):
    with pytest.raises(OmniQuantError, match=r"^[^\n]*[Ss]cheme[^\n]*$"):
        Scheme.parse(text)


@pytest.mark.parametrize(
    ("name", "in_features", "group_size"),
    [("w3g128", 4096, 128), ("w3g128", 576, 64), ("w3g128", 160, 32), ("w3", 576, 576)],
)
def test_layer_format_selects_largest_dividing_group_size(name, in_features, group_size):
    assert Scheme.parse(name).get_layer_format("layer", in_features) == LayerFormat(3, group_size)


@pytest.mark.parametrize("name", ["w3g128", "w3"])
def test_layer_format_rejects_unaligned_in_features(name):
    with pytest.raises(OmniQuantError, match=r"mlp\.down_proj: in_features is 200"):
        Scheme.parse(name).get_layer_format("mlp.down_proj", 200)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("w2g32", LayerFormat(4, 32)),
        ("w3", LayerFormat(4, 64)),
        ("w4g128", LayerFormat(6, 64)),
        ("w3g128_h16", None),
    ],
)
def test_vocab_matrix_format_matches_released_checkpoints(name, expected):
    assert Scheme.parse(name).get_vocab_matrix_format(576, "lm_head") == expected


@pytest.mark.parametrize(("name", "upstream_gib"), [("w3g128", 3.37), ("w4g128", 4.21)])
def test_llama3_8b_is_smaller_than_with_upstream_mlc_scheme(name, upstream_gib):
    def get_size_bytes(weight_count, layer_format):
        scale_and_zero_bits = 16 + 8
        return (
            weight_count * (layer_format.bits + scale_and_zero_bits / layer_format.group_size) / 8
        )

    scheme = Scheme.parse(name)
    block_bytes = get_size_bytes(
        32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336), scheme.get_layer_format("", 4096)
    )
    assert (
        block_bytes
        + get_size_bytes(2 * 128256 * 4096, scheme.get_vocab_matrix_format(4096, "lm_head"))
        < upstream_gib * 2**30
    )


_MIXED_FORMATS = {
    "model.layers.0.mlp.experts.0.w1": LayerFormat(2, 64),
    "model.layers.0.mlp.experts.1.w1": LayerFormat(2, 64),
    "lm_head": LayerFormat(8, 96),
}


@pytest.mark.parametrize("name", ["mixed", "mixed_bf16", "mixed_h16", "mixed_h16_bf16"])
def test_mixed_scheme_round_trips_through_name_and_formats(name):
    request = Scheme.parse(f"OmniQuant_{name}")
    assert (request.name, request.needs_formats, request.simulated) == (name, True, False)
    scheme = replace(request, layer_formats=_MIXED_FORMATS)
    formats = scheme.dump_layer_formats()
    assert formats == {"lm_head": "w8g96", "model.layers.0.mlp.experts.*.w1": "w2g64"}
    assert {Scheme.parse(name, formats), Scheme.parse(scheme), request} == {scheme, request}
    assert scheme.get_layer_format("model.layers.0.mlp.experts.7.w1", 128) == LayerFormat(2, 64)
    assert (scheme.get_vocab_matrix_format(192, "lm_head") is None) == ("h16" in name)


def test_mixed_scheme_unique_name_depends_on_formats_but_not_their_order():
    scheme, reordered = (
        MixedScheme(dict(order(_MIXED_FORMATS.items()))) for order in (list, reversed)
    )
    other = MixedScheme(_MIXED_FORMATS | {"lm_head": LayerFormat(8, 32)})
    assert scheme.unique_name == reordered.unique_name != other.unique_name
    assert replace(scheme, dtype="bfloat16").unique_name.startswith("mixed_bf16-")


@pytest.mark.parametrize(
    ("format_name", "expected"),
    [
        ("w5g32", "the format w5g32"),
        ("w4g48", "the format w4g48"),
        ("w4g0", "the format w4g0"),
        ("w4", "Unknown layer format"),
        ("w4g32", "all experts of a block"),
    ],
)
def test_mixed_scheme_rejects_invalid_format(format_name, expected):
    formats = {"mlp.experts.0.w1": "w2g32", "mlp.experts.1.w1": format_name}
    with pytest.raises(OmniQuantError, match=expected):
        Scheme.parse("mixed", formats)


@pytest.mark.parametrize(("name", "expected"), [("w2g64", 4), ("w4g128", 4), ("w5g128", 8)])
def test_per_layer_embedding_has_four_bits_up_to_four_bit_blocks(name, expected):
    layer_format = Scheme.parse(name).get_vocab_matrix_format(256, "model.embed_tokens_per_layer")
    assert layer_format.bits == expected
