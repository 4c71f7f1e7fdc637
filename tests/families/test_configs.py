"""``Architecture`` reads each field of ``config.json`` as transformers does."""

import dataclasses
import random

import numpy as np
import pytest
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from omniquant.architecture import Architecture
from omniquant.compiler.context import compute_rope_frequencies, select_rope_factors
from omniquant.families import FAMILIES, GeneralFamily

# transformers itself completes the config of a general family.
PARSED_MODEL_TYPES = [name for name, row in FAMILIES.items() if not isinstance(row, GeneralFamily)]
SIZES = {
    "hidden_size": 2048,
    "intermediate_size": 256,
    "ffn_dim": 256,
    "moe_intermediate_size": 64,
    "num_local_experts": 8,
    "num_hidden_layers": 7,
    "num_attention_heads": 32,
    "vocab_size": 320,
}
# Fields that affect only training, generation defaults or the outputs that a call returns.
INERT_FIELDS = {
    *("attention_dropout", "dropout", "embd_pdrop", "hidden_dropout", "resid_pdrop", "layerdrop"),
    *("init_std", "initializer_range", "pretraining_tp", "router_aux_loss_coef", "use_cache"),
    *("router_jitter_noise", "output_router_logits", "bos_token_id", "eos_token_id"),
    "pad_token_id",
}
OTHER_ACCOUNTED_FIELDS = {
    "gemma3_text": {"attn_logit_softcapping"},  # transformers does not apply it.
    "falcon": {"layer_norm_epsilon"},  # Only transformers' own blocks run this family.
}


class RecordingConfig(dict):
    """Records the names of the fields that are read."""

    def __init__(self, fields):
        super().__init__(fields)
        self.read_names = set()

    def __getitem__(self, name):
        self.read_names.add(name)
        return super().__getitem__(name)

    def get(self, name, default=None):
        self.read_names.add(name)
        return super().get(name, default)


@pytest.mark.parametrize("model_type", PARSED_MODEL_TYPES)
def test_architecture_has_the_defaults_of_transformers(model_type):
    config = SIZES | {"model_type": model_type, "use_sliding_window": "qwen" in model_type}
    expected = Architecture.from_config(AutoConfig.for_model(**config).to_dict())
    assert Architecture.from_config(config) == expected


@pytest.mark.parametrize("model_type", PARSED_MODEL_TYPES)
def test_parser_reads_every_field_that_changes_the_function(model_type):
    reference = AutoConfig.for_model(model_type)
    fields = reference.to_dict()
    names = set(type(reference).__annotations__) & {f.name for f in dataclasses.fields(reference)}
    read_names = set()
    # Some fields are read only if another one is set.
    long_rope = {"rope_type": "longrope", "short_factor": [1.0], "long_factor": [1.0]}
    for variant in (
        {"use_sliding_window": True, "multi_query": False},
        {"rope_parameters": long_rope} if model_type == "phi3" else {},
        {"num_local_experts": None, "num_experts": 8} if model_type == "qwen3_moe" else {},
    ):
        config = RecordingConfig(fields | variant)
        FAMILIES[model_type].parse_config(config)
        read_names |= config.read_names
    assert names - read_names - INERT_FIELDS == OTHER_ACCOUNTED_FIELDS.get(model_type, set())


def test_rope_frequencies_and_magnitude_match_transformers():
    generator = random.Random(0)
    optional_fields = {
        "original_max_position_embeddings": [16, 512, 32768],
        "beta_fast": [8, 64],
        "beta_slow": [0.5, 2],
        "truncate": [False],
        "attention_factor": [1.25],
        "mscale": [0.7],
        "mscale_all_dim": [1.0],
    }
    for _ in range(60):
        rope_type = generator.choice(["yarn", "yarn", "dynamic", "longrope"])
        head_dim = generator.choice([32, 128])
        rope = {"rope_type": rope_type, "factor": generator.choice([1.0, 4.0, 32.0])}
        if rope_type == "yarn":
            names = generator.sample(sorted(optional_fields), 3)
            rope |= {name: generator.choice(optional_fields[name]) for name in names}
        elif rope_type == "longrope":
            factors = [generator.uniform(1, 4) for _ in range(head_dim // 2)]
            rope |= {"short_factor": factors, "long_factor": factors[::-1]}
        config = SIZES | {"model_type": "llama", "head_dim": head_dim, "rope_scaling": rope}
        config["rope_theta"] = generator.choice([1e4, 1e6])
        architecture = Architecture.from_config(config)
        reference = AutoConfig.for_model(**config)
        # LongRoPE changes its factors between these lengths.
        short_length = architecture.short_rope_length
        for length in (short_length, short_length + 1) if short_length else (1,):
            expected, magnitude = ROPE_INIT_FUNCTIONS[rope_type](reference, seq_len=length)
            selected = select_rope_factors(architecture, length)
            np.testing.assert_allclose(compute_rope_frequencies(selected), expected, rtol=1e-5)
            assert (selected.rope_scaling or {}).get("magnitude", 1) == pytest.approx(magnitude)
