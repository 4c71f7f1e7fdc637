"""Validates the arguments of ``quantize`` against ``config.json``, before weights are fetched."""

import difflib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from omniquant.architecture import Architecture
from omniquant.calibration.recipes import Recipe, resolve_recipe
from omniquant.calibration.search_space import SearchSpace, is_pin
from omniquant.checkpoint import Manifest, is_checkpoint
from omniquant.checkpoint.layout import MANIFEST_FILE
from omniquant.checkpoint.reader import REPACKABLE_METHODS, get_quantization_method
from omniquant.checkpoint.served_size import check_scheme, count_weight_bytes
from omniquant.errors import OmniQuantError
from omniquant.families.validation import check_source_config
from omniquant.models.hub import ModelSource
from omniquant.scheme import Scheme
from omniquant.utils.sizes import parse_size

_VALID_SEEDS = range(2**32)
# The fields of ``Recipe`` that have a dedicated flag, and so cannot be changed with --set.
_DEDICATED_FLAGS = {"samples": "--samples", "seq_len": "--seq-len"}
_SETTING_MAXIMA = {"transform_alpha": 1, "self_share": 4}


@dataclass(frozen=True)
class CalibrationConfig:
    """The validated arguments of one calibration run."""

    model_config: dict[str, Any]
    """The contents of the model's ``config.json``."""
    architecture: Architecture
    scheme: Scheme
    """With a ``search_space``, an upper bound for the memory plan until a scheme is selected."""
    recipe_name: str
    recipe: Recipe
    """With ``overrides`` applied, and with the final values of ``samples`` and ``seq_len``."""
    seed: int
    overrides: dict[str, Any] = field(default_factory=dict)
    """The fields of ``recipe`` that the user has set, and the pins of a mixed scheme."""
    search_space: SearchSpace | None = None
    """The mixed schemes to select from, or None if the user has named the formats."""


def build_calibration_config(
    model: str | Path,
    scheme: str | Scheme,
    recipe_name: str,
    samples: int | None,
    seq_len: int | None,
    seed: int,
    settings: Mapping[str, object] | None = None,
    max_size: str | int | None = None,
) -> CalibrationConfig:
    """Validates the arguments, which are those of ``quantize``, and resolves their defaults.

    Reads only the model's ``config.json``.

    Raises:
        OmniQuantError: An argument is invalid, the model is already quantized, or ``scheme`` does
            not fit the model's shapes or ``max_size``.
    """
    scheme = Scheme.parse(scheme)
    recipe_name = recipe_name.lower()
    overrides, pins = _parse_settings(settings or {})
    max_size = None if max_size is None else parse_size(max_size, "--max-size")
    if seed not in _VALID_SEEDS:
        raise OmniQuantError(
            f"The seed {seed} is out of range; pass a --seed from 0 to {_VALID_SEEDS[-1]}."
        )

    source = ModelSource.locate(model)
    model_config = source.read_config()
    if "quantization_config" in model_config:
        raise _make_quantized_model_error(source, model_config, scheme)
    architecture = Architecture.from_config(model_config)
    check_source_config(model_config)
    check_scheme(architecture, scheme)
    recipe = replace(resolve_recipe(recipe_name, scheme, architecture.family), **overrides)
    if overrides:
        _validate_overridden_recipe(recipe_name, recipe, architecture)
    recipe = _resolve_rotations(recipe, architecture, is_overridden="rotations" in overrides)
    if recipe.samples:
        recipe = _resolve_sample_shape(recipe, samples, seq_len, architecture)
    search_space = _build_search_space(architecture, scheme, max_size, pins)
    if search_space is not None:
        if not recipe.samples:
            raise OmniQuantError(
                f"-q {scheme} measures sensitivity on calibration text, which the recipe "
                f"{recipe_name} does not use; pass --recipe gptq, fast or default."
            )
        scheme = search_space.build_planning_scheme()
    return CalibrationConfig(
        model_config,
        architecture,
        scheme,
        recipe_name,
        recipe,
        seed,
        overrides | pins,
        search_space,
    )


def parse_set_assignments(assignments: Iterable[str]) -> dict[str, str]:
    """Returns the ``NAME=VALUE`` arguments of ``--set`` as a mapping from name to value."""
    settings = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise OmniQuantError(f"--set {name} has no value; write --set {name}=VALUE.")
        settings[name] = value
    return settings


def format_set_assignment(name: str, value: object) -> str:
    """Returns the ``NAME=VALUE`` argument of ``--set`` that sets field ``name`` to ``value``."""
    items = value if isinstance(value, (list, tuple)) else [value]
    return f"{name}={','.join(map(str, items)).lower()}"


def _build_search_space(
    architecture: Architecture, scheme: Scheme, max_size: int | None, pins: Mapping[str, str]
) -> SearchSpace | None:
    """Returns None unless ``scheme`` is a mixed scheme without formats."""
    if not scheme.needs_formats:
        if max_size is not None or pins:
            option = f"--set {next(iter(pins))}" if pins else "--max-size"
            raise OmniQuantError(
                f"Scheme {scheme} already determines every layer's format; remove {option}, or "
                "use -q mixed with --max-size."
            )
        return None
    if max_size is None:
        examples = " or ".join(
            f"{math.ceil(count_weight_bytes(architecture, uniform) / 2**20)}MiB (as {uniform})"
            for uniform in (Scheme(bits, 128, scheme.fp_vocab_matrices) for bits in (3, 4))
        )
        raise OmniQuantError(
            f"-q {scheme} needs a size for the weights; pass --max-size, such as {examples}."
        )
    return SearchSpace.create(architecture, scheme, max_size, pins)


def _make_quantized_model_error(
    source: ModelSource, model_config: dict[str, Any], scheme: Scheme
) -> OmniQuantError:
    description = get_quantization_method(model_config["quantization_config"])
    hint = f"quantize the full-precision model to {scheme}"
    if is_checkpoint(source.directory):
        description = Manifest.read(source.directory / MANIFEST_FILE).scheme
    elif description in REPACKABLE_METHODS:
        hint += ", or, if they are integers, keep these weights with `omniquant repack`"
    return OmniQuantError(f"{source.argument} is already quantized ({description}); {hint}.")


def _validate_overridden_recipe(name: str, recipe: Recipe, architecture: Architecture) -> None:
    if not recipe.samples:
        raise OmniQuantError(
            f"The recipe {name} only rounds to nearest and takes no --set; choose another --recipe."
        )
    let_sites = recipe.select_let_sites(architecture.list_distinct_sites())
    has_let = let_sites or "qk" in recipe.transform_sites
    if recipe.clipping_epochs and recipe.clipping_start == "none" and not has_let:
        raise OmniQuantError(
            f"clipping_epochs={recipe.clipping_epochs:g} has neither clipping nor a transformation "
            "to learn; set clipping_start, other transform_sites, or clipping_epochs=0."
        )


def _resolve_rotations(recipe: Recipe, architecture: Architecture, is_overridden: bool) -> Recipe:
    """Drops the rotations that cannot fold into the model, or rejects them if the user set them."""
    from omniquant.models.rotation import list_possible_rotations  # Imports torch.

    possible = list_possible_rotations(architecture)
    if is_overridden and (impossible := set(recipe.rotations) - set(possible)):
        name = min(impossible)
        cause = ", whose LM head is tied" if name in architecture.family.rotations else ""
        raise OmniQuantError(
            f"The {name} rotation cannot fold into this {architecture.model_type} model{cause}; "
            f"pass --set rotations={','.join(possible) or 'none'}."
        )
    return replace(recipe, rotations=tuple(name for name in recipe.rotations if name in possible))


def _resolve_sample_shape(
    recipe: Recipe, num_samples: int | None, seq_len: int | None, architecture: Architecture
) -> Recipe:
    """Returns ``recipe`` with the given ``num_samples`` and ``seq_len``, or their defaults."""
    context_length, default_num_samples = architecture.max_positions, recipe.samples
    if seq_len is None:
        seq_len = min(recipe.seq_len, context_length)
        if architecture.family.position_embedding:
            # Each learned position has its own outliers, so the samples must span the context.
            # The total number of tokens stays the same.
            default_num_samples = math.ceil(recipe.samples * seq_len / context_length)
            seq_len = context_length
    num_samples = default_num_samples if num_samples is None else num_samples
    if num_samples < 1:
        raise OmniQuantError(f"Cannot calibrate on {num_samples} samples; increase --samples.")
    if not 2 <= seq_len <= context_length:
        raise OmniQuantError(
            f"Cannot calibrate on samples of {seq_len} tokens; pass a --seq-len from 2 to the "
            f"model's context length of {context_length}."
        )
    return replace(recipe, samples=num_samples, seq_len=seq_len)


def _parse_settings(settings: Mapping[str, object]) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the values for fields of ``Recipe``, in the fields' types, and the layer pins."""
    field_types = get_type_hints(Recipe, include_extras=True)
    overrides, pins = {}, {}
    for raw_name, raw_value in settings.items():
        name = raw_name.strip().lower().replace("-", "_")
        if name in _DEDICATED_FLAGS:
            raise OmniQuantError(f"{name} has its own flag; use {_DEDICATED_FLAGS[name]}.")
        if name not in field_types and is_pin(raw_name.strip(), raw_value):
            pins[raw_name.strip()] = str(raw_value).strip().lower()
            continue
        if name not in field_types:
            valid_names = [key for key in field_types if key not in _DEDICATED_FLAGS]
            matches = difflib.get_close_matches(name, valid_names, n=1)
            hint = f"try {matches[0]}" if matches else f"choose from {', '.join(valid_names)}"
            raise OmniQuantError(f"Unknown setting {raw_name!r}; {hint}.")
        overrides[name] = _parse_setting_value(name, field_types[name], raw_value)
    return overrides, pins


def _parse_setting_value(name: str, field_type: Any, raw_value: object) -> Any:
    """Converts ``raw_value`` to ``field_type``. A tuple may be given as comma-separated text."""
    value = raw_value
    if isinstance(raw_value, str):
        value = text = raw_value.strip().lower()
        if get_origin(field_type) is tuple:
            value = [] if text in ("", "none") else [item.strip() for item in text.split(",")]
    try:
        parsed = TypeAdapter(field_type).validate_python(value)
    except ValidationError as error:
        raise OmniQuantError(
            f"Cannot set {name} to {raw_value!r}. {error.errors()[0]['msg']}."
        ) from None
    maximum = _SETTING_MAXIMA.get(name, math.inf)
    if isinstance(parsed, (int, float)) and not (math.isfinite(parsed) and 0 <= parsed <= maximum):
        bounds = f"from 0 to {maximum}" if maximum < math.inf else "that is finite and not negative"
        raise OmniQuantError(f"Cannot set {name} to {raw_value!r}; pass a number {bounds}.")
    return parsed
