"""Released configs of the families in ``llama_variants.py``, and sliding windows in all others."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import omniquant
from omniquant.architecture import Architecture
from omniquant.checkpoint.served_size import count_weight_bytes
from omniquant.compiler.support import check_deployable
from omniquant.errors import OmniQuantError
from omniquant.families.multimodal import extract_text_config
from omniquant.families.validation import check_source_config
from omniquant.runtime.decoder import Decoder
from omniquant.scheme import Scheme
from omniquant.testing import make_tiny_tokenizer
from tests.model_cases.llama_variants import MODELS
from tests.tiny_models import save_named_model, update_json_file

_SIZE_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "vocab_size"),
)
_OLMO2_FIELDS = {"max_position_embeddings": 4096, "rope_theta": 500000}
# By name: the type, the values of _SIZE_FIELDS, other fields, and the context length.
RELEASED_MODELS = {
    "SmolLM3-3B": (
        "smollm3",
        (2048, 11008, 36, 16, 4, 128256),
        {"max_position_embeddings": 65536, "rope_theta": 5e6},
        65536,
    ),
    "Ministral-3-3B": ("ministral3", (3072, 9216, 26, 32, 8, 131072), {}, 262144),
    "Ministral-3-8B": ("ministral3", (4096, 14336, 34, 32, 8, 131072), {}, 262144),
    "Ministral-3-14B": ("ministral3", (5120, 16384, 40, 32, 8, 131072), {}, 262144),
    "OLMo-2-1B": ("olmo2", (2048, 8192, 16, 16, 16, 100352), _OLMO2_FIELDS, 4096),
    "OLMo-2-7B": ("olmo2", (4096, 11008, 32, 32, 32, 100352), _OLMO2_FIELDS, 4096),
    "OLMo-2-13B": ("olmo2", (5120, 13824, 40, 40, 40, 100352), _OLMO2_FIELDS, 4096),
    "OLMo-2-32B": ("olmo2", (5120, 27648, 64, 40, 8, 100352), _OLMO2_FIELDS, 4096),
    "gemma-2b": ("gemma", (2048, 16384, 18, 8, 1, 256000), {"hidden_act": "gelu"}, 8192),
    "gemma-7b": ("gemma", (3072, 24576, 28, 16, 16, 256000), {"hidden_act": "gelu"}, 8192),
    "Mistral-7B-v0.1": (
        "mistral",
        (4096, 14336, 32, 32, 8, 32000),
        {"max_position_embeddings": 32768, "sliding_window": 4096},
        32768,
    ),
    "Phi-4-mini": (
        "phi3",
        (3072, 8192, 32, 24, 8, 200064),
        {
            "max_position_embeddings": 131072,
            "sliding_window": 262144,
            "partial_rotary_factor": 0.75,
            "rope_scaling": {"type": "longrope", "short_factor": [1] * 48, "long_factor": [2] * 48},
        },
        131072,
    ),
}


@pytest.mark.parametrize("name", RELEASED_MODELS)
def test_released_config_is_deployable_at_its_full_context(name):
    model_type, sizes, fields, context_length = RELEASED_MODELS[name]
    config = dict(zip(_SIZE_FIELDS, sizes, strict=True)) | fields | {"model_type": model_type}
    if model_type == "ministral3":
        config = {"model_type": "mistral3", "text_config": config, "vision_config": {}}
    check_source_config(extract_text_config(config))
    architecture = Architecture.from_config(config)
    for for_mlc_llm in (False, True):
        check_deployable(architecture, Scheme.parse("w4g128"), for_mlc_llm=for_mlc_llm)
    assert (architecture.model_type, architecture.max_context_length) == (
        model_type,
        context_length,
    )


@pytest.mark.parametrize("name", MODELS)
def test_count_weight_bytes_matches_the_decoder(name, tmp_path):
    config = AutoConfig.from_pretrained(save_named_model(tmp_path, name))
    architecture, scheme = Architecture.from_config(config.to_dict()), Scheme.parse("w4g32")
    assert count_weight_bytes(architecture, scheme) == Decoder(architecture, scheme).weight_bytes


_QWEN_WINDOW = {"use_sliding_window": True, "max_window_layers": 3}
_LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"] * 2}


@pytest.mark.parametrize(
    ("model_type", "fields", "expected"),
    [
        ("llama", {"use_sliding_window": True}, []),
        ("mistral", {}, [0, 1, 2, 3]),
        ("mistral", _LAYER_TYPES, [0, 2]),
        ("mistral", {"sliding_window": 64}, []),
        ("phi3", _LAYER_TYPES, [0, 1, 2, 3]),
        ("qwen2", {"max_window_layers": 3}, []),
        ("qwen2", _QWEN_WINDOW, [3]),
        ("qwen3", _QWEN_WINDOW | _LAYER_TYPES, [0, 2]),
        ("qwen3", _QWEN_WINDOW | {"max_window_layers": 4}, []),
        ("qwen3_moe", _QWEN_WINDOW | {"num_experts": 8, "moe_intermediate_size": 32}, [0, 1, 2, 3]),
        ("smollm3", {"use_sliding_window": True, "no_rope_layer_interval": 2}, [1, 3]),
    ],
)
def test_sliding_window_applies_to_the_expected_blocks(model_type, fields, expected):
    config = dict(zip(_SIZE_FIELDS, (64, 96, 4, 2, 2, 320), strict=True))
    config |= {"model_type": model_type, "max_position_embeddings": 64, "sliding_window": 8}
    architecture = Architecture.from_config(config | fields)
    assert architecture.local_layers == expected
    assert architecture.local_window == (8 if expected else None)
    assert architecture.max_context_length == 64


@pytest.mark.parametrize("name", ["ministral3", "mistral-wide-heads-96"])
def test_mistral3_model_quantizes_like_its_text_model(name, tmp_path):
    text_model = AutoModelForCausalLM.from_pretrained(save_named_model(tmp_path / "text", name))
    size_fields = ("hidden_size", "intermediate_size", "image_size", "patch_size")
    vision_config = dict.fromkeys(size_fields, 8) | {"model_type": "pixtral"}
    vision_config |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "mistral3",
        text_config=text_model.config.to_dict(),
        vision_config=vision_config,
        tie_word_embeddings=False,
    )
    model = AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.to(torch.float32).save_pretrained(tmp_path / "multimodal")
    make_tiny_tokenizer().save_pretrained(tmp_path / "multimodal")

    expected, actual = (
        omniquant.quantize(tmp_path / kind, "w4g32", tmp_path / f"{kind}-out", recipe="rtn")
        for kind in ("text", "multimodal")
    )
    assert actual.architecture == expected.architecture
    assert actual.manifest.files == expected.manifest.files

    # Ministral 3's default release stores FP8 weights.
    quantization_config = {"quant_method": "fp8", "activation_scheme": "static"}
    update_json_file(tmp_path / "multimodal/config.json", quantization_config=quantization_config)
    with pytest.raises(OmniQuantError, match=r"quantized \(fp8\).*full-precision model"):
        omniquant.quantize(tmp_path / "multimodal", "w4g32", tmp_path / "fp8-out", recipe="rtn")
