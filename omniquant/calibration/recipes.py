"""Recipes: named settings of the calibration loop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from omniquant.errors import OmniQuantError
from omniquant.families import Family, SmoothingSite
from omniquant.scheme import Scheme

# The kinds of smoothing site, and "qk" for the scale between queries and keys.
SiteKind = Literal["qkv", "out", "mlp", "down", "qk"]
# A mixed scheme's sensitivity is measured on this fraction of the samples, up to a token count.
_SENSITIVITY_SAMPLE_FRACTION, _MAX_SENSITIVITY_TOKENS = 1 / 6, 2**14


@dataclass(frozen=True)
class Recipe:
    """The settings of a calibration. The defaults disable every stage but round-to-nearest.

    The field names are public: ``--set`` takes them, and the manifest stores them. Their meanings
    are in ``SETTING_DESCRIPTIONS``.
    """

    samples: int = 0
    """The number of calibration samples. With 0, the recipe needs no data."""
    seq_len: int = 0
    self_share: float = 0
    rotations: tuple[Literal["value", "residual"], ...] = ()

    # Initialization of learnable equivalent transformation (LET) and weight clipping (LWC)
    transform_sites: tuple[SiteKind, ...] = ()
    transform_start: Literal["search", "smoothquant", "ones"] = "search"
    transform_alpha: float = 0.5
    shifts: bool = False
    shift_start: Literal["centre", "zeros"] = "centre"
    clipping_start: Literal["none", "paper", "search"] = "none"
    clipping_logit: float = 4.0

    # Joint training of LWC and LET
    clipping_epochs: float = 0
    clipping_rate: float = 0.03
    transform_rate: float = 0.003

    # Error compensation
    compensate: bool = False
    correct_residual: bool = False
    attention_aware: bool = False

    # Training of a block's integer weights ("codes"), scales and norm weights
    code_epochs: float = 0
    code_rate: float = 0.01
    scale_rate: float = 0.002

    # Training of all scales and norm weights against the full-precision model's predictions
    distillation_epochs: float = 0
    distillation_rate: float = 0.001

    # Common to all training
    step_tokens: int = 1024
    decay_rates: bool = True
    balance_tokens: bool = True
    second_target: bool = False

    @property
    def clips_weights(self) -> bool:
        """Whether a group's range is searched or learned, instead of spanning all its weights."""
        return self.compensate or self.clipping_start != "none"

    def count_generated_samples(self, data_is_self: bool) -> int:
        """Returns how many samples the model generates; ``data_is_self`` is ``--data self``."""
        return self.samples if data_is_self else round(self.self_share * self.samples)

    def count_total_samples(self, data_is_self: bool) -> int:
        """Returns the number of generated samples plus the number read from a data set."""
        return self.count_generated_samples(data_is_self) + (0 if data_is_self else self.samples)

    def count_sensitivity_samples(self, total_sample_count: int, world_size: int) -> int:
        """Returns on how many samples each of ``world_size`` ranks measures the sensitivity."""
        sample_count = min(
            _SENSITIVITY_SAMPLE_FRACTION * total_sample_count,
            _MAX_SENSITIVITY_TOKENS / self.seq_len,
        )
        return math.ceil(sample_count / world_size)

    def get_residual_modules(self, sites: Sequence[SmoothingSite]) -> list[str]:
        """Returns the modules whose full-precision inputs ``correct_residual`` needs as targets."""
        is_enabled = self.compensate and self.correct_residual
        return [
            site.post_residual_module for site in sites if site.post_residual_module and is_enabled
        ]

    def select_let_sites(self, sites: Sequence[SmoothingSite]) -> list[SmoothingSite]:
        """Returns the ``sites`` that are in ``transform_sites`` and have a smoothing layer."""
        return [site for site in sites if site.smooth_layer and site.kind in self.transform_sites]


SETTING_DESCRIPTIONS = {
    "self_share": "Generated samples added to other --data, as a fraction of --samples.",
    "rotations": "Rotations folded into the weights: none, or a list of value and residual.",
    "transform_sites": "Where LET applies: none, or a list of qkv, out, mlp, down and qk.",
    "transform_start": "Initial LET scales: search, smoothquant or ones.",
    "transform_alpha": "SmoothQuant's migration strength, from 0 to 1.",
    "shifts": "Whether LET also has shifts, in layers with biases.",
    "shift_start": "Initial LET shifts: centre or zeros.",
    "clipping_start": "Initial LWC clip ratios: paper, search, or none for no LWC.",
    "clipping_logit": "Largest initial LWC logit; 4 is a clip ratio of 0.982.",
    "clipping_epochs": "Epochs of joint LWC and LET training for each block.",
    "clipping_rate": "Learning rate of the LWC logits.",
    "transform_rate": "Learning rate of the LET scales and shifts.",
    "compensate": "Whether to apply GPTQ to the blocks and the LM head.",
    "correct_residual": "Whether to cancel the residual stream's error before GPTQ.",
    "attention_aware": "Whether GPTQ accounts for attention in the q, k and v projections.",
    "code_epochs": "Epochs of training each block's integer weights and scales.",
    "code_rate": "Learning rate of the integer weights.",
    "scale_rate": "Learning rate of a block's scales and norm weights.",
    "distillation_epochs": "Epochs of end-to-end training of all scales and norm weights.",
    "distillation_rate": "Learning rate of distillation.",
    "step_tokens": "Tokens per optimizer step; a step has at least one sample.",
    "decay_rates": "Whether the learning rates decay linearly to zero.",
    "balance_tokens": "Whether the loss downweights tokens with massive activations.",
    "second_target": "Whether to also fit the full-precision block on quantized inputs.",
}
"""One line for each field of ``Recipe`` that ``--set`` takes. LET is the learnable equivalent
transformation, and LWC is learnable weight clipping."""

_GPTQ = Recipe(samples=128, seq_len=512, compensate=True)
_FAST = replace(
    _GPTQ,
    self_share=0.125,
    transform_sites=("qkv", "out", "mlp", "down"),
    correct_residual=True,
    attention_aware=True,
)
_DEFAULT = replace(_FAST, code_epochs=3, distillation_epochs=1)

RECIPES = {
    "default": _DEFAULT,
    "fast": _FAST,
    "best": replace(
        _DEFAULT, samples=256, seq_len=1024, code_epochs=2, code_rate=0.005, scale_rate=0.001
    ),
    "paper": Recipe(
        samples=128,
        seq_len=2048,
        transform_sites=("qkv", "out", "mlp", "qk"),
        transform_start="smoothquant",
        clipping_start="paper",
        clipping_epochs=20,
        clipping_rate=0.01,
        transform_rate=0.005,
        step_tokens=1,
        decay_rates=False,
        balance_tokens=False,
    ),
    "gptq": _GPTQ,
    "smoothquant": Recipe(
        samples=128, seq_len=512, transform_sites=("qkv", "mlp"), transform_start="smoothquant"
    ),
    "rtn": Recipe(),
}
RECIPE_DESCRIPTIONS = {
    "default": "The fast recipe, then training of each block and of the whole model.",
    "fast": "Searched scales and clipping, then GPTQ; no training.",
    "best": "The default recipe on four times the text; slower and more accurate.",
    "paper": "The OmniQuant paper's LWC and LET training; the slowest.",
    "gptq": "Baseline: GPTQ with searched clipping.",
    "smoothquant": "Baseline for quantized activations: SmoothQuant's scales.",
    "rtn": "Baseline: round to nearest, without data; the fastest and least accurate.",
}
"""One line for each key of ``RECIPES``."""


def get_recipe(name: str) -> Recipe:
    """Returns ``RECIPES[name]``, or raises OmniQuantError with the valid names."""
    if name not in RECIPES:
        raise OmniQuantError(f"Unknown recipe {name!r}; choose from {', '.join(RECIPES)}.")
    return RECIPES[name]


def resolve_recipe(name: str, scheme: Scheme, family: Family) -> Recipe:
    """Returns the recipe ``name``, adapted to ``scheme`` and to the model ``family``."""
    recipe = get_recipe(name)
    if name == "paper":
        return _apply_paper_settings(recipe, scheme, family)
    if scheme.activations and recipe.correct_residual:
        return _adapt_to_quantized_activations(recipe)
    return recipe


def _adapt_to_quantized_activations(recipe: Recipe) -> Recipe:
    """Enables LET training, because no choice of integer weights removes an activation outlier."""
    return replace(
        recipe,
        transform_sites=(*recipe.transform_sites, "qk"),
        transform_start="smoothquant",
        shifts=True,
        clipping_start="search",
        clipping_epochs=max(1, recipe.code_epochs),
        transform_rate=0.01,
    )


def _apply_paper_settings(recipe: Recipe, scheme: Scheme, family: Family) -> Recipe:
    if scheme.bits == 2:
        recipe = replace(recipe, clipping_epochs=40, second_target=True)
    if scheme.activations:
        return replace(recipe, shifts=True)
    return recipe if family.has_weight_outliers else replace(recipe, transform_sites=())
