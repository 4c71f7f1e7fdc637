from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from omniquant.architecture import Architecture
from omniquant.calibration.algorithms.let import (
    LearnableEquivalentTransform,
    LearnableQueryKeyTransform,
)
from omniquant.calibration.algorithms.observers import ChannelStatistics
from omniquant.calibration.recipes import Recipe
from omniquant.models.hub import read_config
from omniquant.models.lazy_weights import LazyWeights
from omniquant.scheme import LayerFormat
from tests.tiny_models import EDGE_CASE_MODELS, NON_LLAMA_MODELS

SHIFTABLE_SITES = {
    "all-biases": ["out"],
    "opt": ["qkv", "out", "mlp"],
    "opt-post-norm": ["out"],
    "falcon-40b": ["qkv", "out", "mlp"],
    "falcon-rw": ["qkv", "out", "mlp"],
    "stablelm": ["qkv"],
    "phi": ["qkv", "out"],
    **{
        name: ["qkv", "out", "mlp"]
        for name, (model_type, _) in NON_LLAMA_MODELS.items()
        if model_type in ("gpt2", "gpt_bigcode", "gpt_neox", "starcoder2")
    },
}
ARCHITECTURE = Architecture(64, 64, 1, 2, 2, 32, 100, 100)
DOWN_SITE = ARCHITECTURE.get_sites(0)[-1]


def make_transform(inputs, site=DOWN_SITE, architecture=ARCHITECTURE, learn_shifts=False):
    statistics = ChannelStatistics.create_empty(inputs.shape[-1], inputs.device)
    statistics.add_batch(inputs)
    return LearnableEquivalentTransform(site, architecture, statistics, learn_shifts)


@pytest.mark.parametrize("name", [*EDGE_CASE_MODELS, *NON_LLAMA_MODELS, "all-biases"])
def test_let_with_random_parameters_preserves_logits(get_model_directory, name):
    directory = get_model_directory(name)
    model = LazyWeights(directory).load_full_model("cpu", torch.float32)
    architecture = Architecture.from_config(read_config(directory))
    input_ids = torch.randint(300, (2, 24), generator=torch.Generator().manual_seed(0))
    expected = AutoModelForCausalLM.from_pretrained(directory)(input_ids).logits
    original_parameters = {
        block: {key: value.clone() for key, value in block.state_dict().items()}
        for block in model.get_submodule(architecture.family.blocks)
    }
    shiftable_sites = [site.name for site in architecture.get_sites(0) if site.can_shift]
    assert shiftable_sites == SHIFTABLE_SITES.get(name, [])

    @settings(derandomize=True, deadline=None, max_examples=5, database=None)
    @given(seed=st.integers(0, 2**32), std=st.floats(0.5, 1.5))
    @torch.no_grad()
    def check_logits(seed, std):
        torch.manual_seed(seed)
        for index, (block, parameters) in enumerate(original_parameters.items()):
            transforms = [
                make_transform(
                    torch.ones(1, site.in_features), site, architecture, learn_shifts=True
                )
                for site in architecture.get_sites(index)
                if site.smooth_layer
            ]
            if architecture.smooths_query_key:
                transforms.append(LearnableQueryKeyTransform(architecture, input_ids.device))
            for transform in transforms:
                for tensor in transform.get_trainable_tensors():
                    tensor.normal_(0, std)
                    before, parameters = parameters, transform.fold_into(parameters)
                    assert not all(torch.allclose(parameters[key], before[key]) for key in before)
                    tensor.zero_()
            block.load_state_dict(parameters)  # Strict, so an additional bias would fail.
        assert (model(input_ids).logits - expected).abs().max() < 2e-4

    check_logits()


def test_let_sum_of_squares_describes_the_shifted_and_scaled_input():
    torch.manual_seed(0)
    architecture = replace(ARCHITECTURE, model_type="opt", mlp_bias=True)
    inputs = torch.randn(200, 64) + 5 * torch.randn(64)
    inputs[0] *= 30
    transform = make_transform(
        inputs, architecture.get_sites(0)[0], architecture, learn_shifts=True
    )
    recipe = Recipe(transform_start="smoothquant")
    transform.initialize(recipe, [torch.randn(8, 64)], LayerFormat(4, 64))
    transformed = (inputs - transform.shifts) / transform.compute_column_scales()
    assert (transformed.amax(0) + transformed.amin(0)).abs().max() < 1e-3
    norms = inputs.norm(dim=1, keepdim=True)
    weighted = (transformed * (4 * norms.median() / norms).clamp(max=1)).double()
    expected = weighted.square().sum(0)
    assert (transform.compute_sum_of_squares() - expected).abs().max() < 1e-4 * expected.max()


@pytest.mark.parametrize(("method", "alpha"), [("smoothquant", 0.75), ("ones", None)])
def test_let_initial_scales_match_the_formula(method, alpha):
    torch.manual_seed(0)
    inputs, weight = torch.randn(2, 16, 64)
    transform = make_transform(inputs)
    recipe = Recipe(transform_start=method, transform_alpha=alpha or 0.5)
    transform.initialize(recipe, [weight], LayerFormat(4, 64))
    ratios = transform.compute_column_scales()
    if alpha:
        ratios /= inputs.abs().amax(0) ** alpha / weight.abs().amax(0) ** (1 - alpha)
    assert ratios.max() / ratios.min() < 1.0001


@pytest.mark.parametrize("method", ["search", "smoothquant"])
def test_let_initialization_migrates_outliers_and_bounds_dead_channels(method):
    torch.manual_seed(0)
    inputs, weight = torch.randn(256, 64), torch.randn(32, 64)
    inputs[:, 3] *= 30
    inputs[:, 5] = weight[:, 9] = 0
    transform = make_transform(inputs)
    transform.initialize(Recipe(transform_start=method), [weight], LayerFormat(3, 32))
    scales = transform.compute_column_scales()
    assert scales[3] > 1.5 * scales.median()
    assert scales.log2().abs().max() <= 5.001


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    num_kv_heads=st.integers(1, 3),
    queries_per_kv=st.integers(1, 4),
    head_dim=st.integers(1, 9),
    std=st.floats(0, 6),
)
def test_let_preserves_grouped_query_attention_output(num_kv_heads, queries_per_kv, head_dim, std):
    torch.manual_seed(0)
    num_heads = num_kv_heads * queries_per_kv
    architecture = Architecture(8, 8, 1, num_heads, num_kv_heads, head_dim, 100, 100)
    parameters = {
        "self_attn.v_proj.weight": torch.randn(num_kv_heads * head_dim, 8),
        "self_attn.v_proj.bias": torch.randn(num_kv_heads * head_dim),
        "self_attn.o_proj.weight": torch.randn(8, num_heads * head_dim),
    }
    inputs, probabilities = torch.randn(5, 8), torch.randn(num_heads, 5, 5).softmax(-1)

    def compute_output(v_weight, v_bias, o_weight):
        values = (inputs @ v_weight.T + v_bias).view(5, num_kv_heads, head_dim).transpose(0, 1)
        context = probabilities @ values.repeat_interleave(queries_per_kv, dim=0)
        return context.transpose(0, 1).flatten(1) @ o_weight.T

    site = architecture.get_sites(0)[1]
    transform = make_transform(torch.ones(1, num_heads * head_dim), site, architecture)
    transform.log_scales.normal_().mul_(std)
    actual = compute_output(*transform.fold_into(parameters).values())
    assert (actual - compute_output(*parameters.values())).abs().max() < 1e-4


def test_let_never_amplifies_a_channel_towards_overflow():
    absmax = torch.logspace(0, 4.7, 64)
    transform = make_transform(absmax[None])
    transform.log_scales.fill_(-100)
    assert (absmax / transform.compute_column_scales() <= absmax.clamp(min=8192)).all()
