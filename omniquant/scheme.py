"""Quantization schemes: the format that a name such as ``w3g128`` assigns to each layer.

The format of every layer is a function of the scheme's name and the layer's shape, except in a
``MixedScheme``, whose formats are stored beside its name.
"""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Literal, Self

from omniquant.errors import OmniQuantError

SUPPORTED_BITS = range(2, 9)
DEPLOYABLE_BITS = (2, 3, 4, 6, 8)
GROUP_SIZES = (32, 64, 128, 256, 512)
MIN_GROUP_SIZE = GROUP_SIZES[0]
MLC_PREFIX = "omniquant_"
MIXED_NAME = "mixed"
MIXED_BITS = DEPLOYABLE_BITS
"""The bit widths that a mixed scheme can assign to a matrix."""

# Maps the bit width of the blocks to that of the embedding and the LM head. On SmolLM2-135M, a
# 4-bit tied embedding alone costs a KL divergence of 0.06, and a 6-bit one 0.004. With blocks of
# fewer than 4 bits, model size matters more.
_VOCAB_MATRIX_BITS = {2: 4, 3: 4, 4: 6, 5: 8, 6: 8, 7: 8, 8: 8}
_VOCAB_MATRIX_MAX_GROUP_SIZE = 128
# Gemma 4's per-layer embedding has up to half of the model's weights, and is never a head.
_PER_LAYER_EMBEDDING_SUFFIX = "_per_layer"
_UNQUANTIZED_BITS = 16

_NAME_PATTERN = re.compile(
    rf"(?:{MLC_PREFIX})?w(?P<bits>\d{{1,2}})(?:a(?P<activations>\d{{1,2}}))?"
    r"(?:g(?P<group>\d{1,5}))?"
    # Each suffix at most once, in any order.
    r"(?:_(?P<suffix>sym|h16|bf16|softmax)(?!.*_(?P=suffix))"
    r"(?:(?<=softmax)(?P<softmax>\d{1,2})|(?<!softmax)))*"
)
_MIXED_NAME_PATTERN = re.compile(rf"(?:{MLC_PREFIX})?{MIXED_NAME}(?:_h16)?(?:_bf16)?")
_LAYER_FORMAT_PATTERN = re.compile(r"w(\d{1,2})g(\d{1,7})")
_PERMUTED_SUFFIX = "_actorder"
_EXPERT_INDEX_PATTERN = re.compile(r"(?<=\.experts\.)\d+(?=\.)")


@dataclass(frozen=True)
class LayerFormat:
    """The quantization format of one matrix. Per channel, ``group_size`` is ``in_features``."""

    bits: int
    group_size: int
    symmetric: bool = False
    """Whether every zero-point is ``2 ** (bits - 1)``."""
    is_permuted: bool = False
    """Whether a group's input features are not adjacent. Only ``repack`` writes such matrices."""

    @classmethod
    def parse(cls, name: str) -> Self:
        """Parses the ``name`` of an asymmetric format, such as ``w4g64``, in any letter case."""
        if (match := _LAYER_FORMAT_PATTERN.fullmatch(name.strip().lower())) is None:
            raise OmniQuantError(
                f"Unknown layer format {name!r}: write w<bits>g<group>, for example w4g64."
            )
        return cls(int(match[1]), int(match[2]))

    @property
    def name(self) -> str:
        """The canonical name, such as ``w4g64``."""
        suffix = "_sym" * self.symmetric + _PERMUTED_SUFFIX * self.is_permuted
        return f"w{self.bits}g{self.group_size}{suffix}"


@dataclass(frozen=True)
class ActivationFormat:
    """The bit widths of simulated activation quantization."""

    bits: int
    softmax_bits: int | None = None
    """The bit width of the attention probabilities; None leaves them unquantized."""


@dataclass(frozen=True)
class Scheme:
    """A parsed scheme name. Construction raises ``OmniQuantError`` for unsupported values."""

    bits: int
    """The bit width of the weights in the transformer blocks."""
    group_size: int | None
    """The number of weights that share a scale; None means one scale per output channel."""
    fp_vocab_matrices: bool = False
    """The ``_h16`` suffix: the embedding and the LM head stay in 16-bit floating point."""
    dtype: Literal["float16", "bfloat16"] = "float16"
    """The dtype of activations and unquantized parameters (``_bf16``). Scales are float16."""
    symmetric: bool = False
    """The ``_sym`` suffix: the weights in the blocks are quantized symmetrically."""
    activations: ActivationFormat | None = None
    """None for weight-only quantization."""

    def __post_init__(self) -> None:
        bit_widths = [self.bits, *(astuple(self.activations) if self.activations else ())]
        if any(bits not in (*SUPPORTED_BITS, None) for bits in bit_widths):
            raise OmniQuantError(
                f"Scheme {self.name} has an unsupported bit width; "
                "use 2 to 8 bits for weights and activations."
            )
        if self.group_size not in (*GROUP_SIZES, None):
            raise OmniQuantError(
                f"Scheme {self.name} has an unsupported group size; use 32, 64, 128, 256 or 512, "
                f"or w{self.bits} for per-channel scales."
            )

    @staticmethod
    def parse(name: "str | Scheme", layer_formats: Mapping[str, str] | None = None) -> "Scheme":
        """Parses ``name`` in any letter case: ``w3g128``, ``W3A16g128`` or ``omniquant_w3g128``.

        ``layer_formats`` is the result of ``dump_layer_formats``. Only a mixed scheme reads it.
        A ``Scheme`` is returned unchanged.
        """
        if isinstance(name, Scheme):
            return name
        normalized_name = name.strip().lower()
        dtype: Literal["float16", "bfloat16"] = (
            "bfloat16" if "_bf16" in normalized_name else "float16"
        )
        if _MIXED_NAME_PATTERN.fullmatch(normalized_name):
            formats = {
                key: _parse_stored_format(text) for key, text in (layer_formats or {}).items()
            }
            return MixedScheme(formats, dtype, "_h16" in normalized_name)
        match = _NAME_PATTERN.fullmatch(normalized_name)
        if match is None:
            raise OmniQuantError(
                f"Unknown scheme {name!r}: write w<bits>[a<bits>][g<group>][_sym][_softmax<bits>]"
                "[_h16][_bf16], for example w3g128, or mixed."
            )
        activation_bits, softmax_bits = (
            None if (bits := int(match[key] or _UNQUANTIZED_BITS)) == _UNQUANTIZED_BITS else bits
            for key in ("activations", "softmax")
        )
        if activation_bits is None and softmax_bits is not None:
            raise OmniQuantError(
                f"Scheme {name}: _softmax requires quantized activations, as in w4a4_softmax8."
            )
        return Scheme(
            int(match["bits"]),
            int(match["group"]) if match["group"] else None,
            "_h16" in normalized_name,
            dtype,
            "_sym" in normalized_name,
            None if activation_bits is None else ActivationFormat(activation_bits, softmax_bits),
        )

    @staticmethod
    def list_deployable() -> Iterator["Scheme"]:
        """Returns an iterator over every deployable scheme that its name determines."""
        flags, dtypes = (False, True), ("float16", "bfloat16")
        field_values = (DEPLOYABLE_BITS, (*GROUP_SIZES, None), flags, dtypes, flags)
        return itertools.starmap(Scheme, itertools.product(*field_values))

    @property
    def name(self) -> str:
        """The canonical name, such as ``w3g128_h16``."""
        activations = self.activations
        softmax_bits = activations and activations.softmax_bits
        components = (
            f"w{self.bits}",
            f"a{activations.bits}" if activations else "",
            "" if self.group_size is None else f"g{self.group_size}",
            "_sym" if self.symmetric else "",
            "" if softmax_bits is None else f"_softmax{softmax_bits}",
        )
        return "".join(components) + self._suffixes

    @property
    def _suffixes(self) -> str:
        return "_h16" * self.fp_vocab_matrices + "_bf16" * (self.dtype == "bfloat16")

    @property
    def mlc_name(self) -> str:
        """The value of MLC-LLM's ``--quantization`` flag, such as ``omniquant_w3g128``."""
        return MLC_PREFIX + self.name

    @property
    def unique_name(self) -> str:
        """A name that differs between unequal schemes, for cache keys and comparisons."""
        return self.name

    def __str__(self) -> str:
        return self.name

    @property
    def needs_formats(self) -> bool:
        """Whether this is a mixed scheme whose formats have yet to be selected."""
        return False

    @property
    def has_permutations(self) -> bool:
        """Whether any layer's format ``is_permuted``."""
        return False

    def dump_layer_formats(self) -> dict[str, str] | None:
        """Returns the JSON data that ``parse`` needs beside the name; None unless mixed."""
        return None

    @property
    def simulated(self) -> bool:
        """Whether no kernel supports the scheme, so that it runs only as fake quantization."""
        return self.activations is not None or self.bits not in DEPLOYABLE_BITS

    def check_deployable(self) -> None:
        """Raises ``OmniQuantError`` if no kernel supports the scheme."""
        if self.simulated:
            feature = "quantized activations" if self.activations else f"{self.bits}-bit weights"
            raise OmniQuantError(
                f"{self.name} is simulated only, because no kernel supports {feature}; evaluate it "
                "with `omniquant eval --backend torch`, or quantize only weights to 2, 3, 4, 6 or "
                "8 bits."
            )

    def get_layer_format(self, module_name: str, in_features: int) -> LayerFormat:
        """Returns the format of the linear layer ``module_name``, which is in a block.

        The group size is the largest divisor of ``self.group_size`` that divides ``in_features``.
        """
        self.check_in_features(module_name, in_features)
        group_size = math.gcd(self.group_size or in_features, in_features)
        return LayerFormat(self.bits, group_size, self.symmetric)

    def get_vocab_matrix_format(self, embedding_dim: int, module_name: str) -> LayerFormat | None:
        """Returns the format of the embedding or LM head ``module_name``; None if unquantized."""
        if self.fp_vocab_matrices:
            return None
        self.check_in_features(module_name, embedding_dim)
        max_group_size = _VOCAB_MATRIX_MAX_GROUP_SIZE
        group_size = math.gcd(self.group_size or max_group_size, max_group_size, embedding_dim)
        if module_name.endswith(_PER_LAYER_EMBEDDING_SUFFIX):
            return LayerFormat(4 if self.bits <= 4 else 8, group_size)
        return LayerFormat(_VOCAB_MATRIX_BITS[self.bits], group_size)

    def check_in_features(self, layer_name: str, in_features: int) -> None:
        """Raises ``OmniQuantError`` if no group size divides the layer's ``in_features``."""
        if in_features % MIN_GROUP_SIZE:
            raise OmniQuantError(
                f"Scheme {self.name} cannot quantize {layer_name}: in_features is {in_features}, "
                f"and every scheme requires a multiple of {MIN_GROUP_SIZE}."
            )


@dataclass(frozen=True, init=False)
class MixedScheme(Scheme):
    """The scheme ``mixed``: a format for each linear layer, embedding and untied LM head.

    ``bits`` is only an upper bound, and ``group_size`` is unused. Without formats, the scheme is a
    request to select them.
    """

    bits: int = field(init=False, repr=False, default=max(MIXED_BITS))
    group_size: int | None = field(init=False, repr=False, default=None)
    symmetric: bool = field(init=False, repr=False, default=False)
    activations: ActivationFormat | None = field(init=False, repr=False, default=None)
    layer_formats: Mapping[str, LayerFormat] = field(default_factory=dict, hash=False)
    """By Hugging Face module name, in sorted order. ``*`` replaces the index of an expert."""

    def __init__(
        self,
        layer_formats: Mapping[str, LayerFormat] | None = None,
        dtype: Literal["float16", "bfloat16"] = "float16",
        fp_vocab_matrices: bool = False,
    ) -> None:
        """Raises OmniQuantError if a format is unsupported, or differs among a block's experts."""
        formats: dict[str, LayerFormat] = {}
        for module_name, layer_format in (layer_formats or {}).items():
            _check_mixed_format(module_name, layer_format)
            key = get_format_key(module_name)
            if formats.setdefault(key, layer_format) != layer_format:
                raise OmniQuantError(
                    f"{key} has the formats {formats[key].name} and {layer_format.name}; use one "
                    "format for all experts of a block."
                )
        object.__setattr__(self, "layer_formats", dict(sorted(formats.items())))
        object.__setattr__(self, "dtype", dtype)
        object.__setattr__(self, "fp_vocab_matrices", fp_vocab_matrices)

    @property
    def name(self) -> str:
        """``mixed``, with any suffixes ``_h16`` and ``_bf16``."""
        return MIXED_NAME + self._suffixes

    @property
    def unique_name(self) -> str:
        """The name and a digest of the formats, such as ``mixed-3f2a9c0d51e7b846``."""
        digest = hashlib.sha256(json.dumps(self.dump_layer_formats()).encode()).hexdigest()
        return f"{self.name}-{digest[:16]}"

    @property
    def simulated(self) -> bool:
        """False, because kernels support all of ``MIXED_BITS``."""
        return False

    @property
    def needs_formats(self) -> bool:
        """Whether the formats have yet to be selected."""
        return not self.layer_formats

    @property
    def has_permutations(self) -> bool:
        """Whether any layer's format ``is_permuted``."""
        return any(layer_format.is_permuted for layer_format in self.layer_formats.values())

    def dump_layer_formats(self) -> dict[str, str]:
        """Returns the name of each format, by the keys of ``layer_formats``."""
        return {key: layer_format.name for key, layer_format in self.layer_formats.items()}

    def get_layer_format(self, module_name: str, in_features: int) -> LayerFormat:
        """Returns the format of ``module_name``. Raises OmniQuantError if it has no valid one."""
        self.check_in_features(module_name, in_features)
        if (layer_format := self.layer_formats.get(get_format_key(module_name))) is None:
            raise OmniQuantError(
                f"Scheme {self.name} has no format for {module_name}; use a checkpoint from "
                f"`omniquant quantize MODEL -q {self.name} --max-size SIZE -o DIR`."
            )
        if in_features % layer_format.group_size:
            raise OmniQuantError(
                f"{module_name} cannot have the format {layer_format.name}; use a group size that "
                f"divides its {in_features} input features."
            )
        return layer_format

    def get_vocab_matrix_format(self, embedding_dim: int, module_name: str) -> LayerFormat | None:
        """Returns the format of the embedding or untied head ``module_name``, if quantized."""
        return None if self.fp_vocab_matrices else self.get_layer_format(module_name, embedding_dim)


def get_format_key(module_name: str) -> str:
    """Returns ``module_name`` with ``*`` for the index of a routed expert, if it has one."""
    return _EXPERT_INDEX_PATTERN.sub("*", module_name)


def _parse_stored_format(name: str) -> LayerFormat:
    layer_format = LayerFormat.parse(name.removesuffix(_PERMUTED_SUFFIX))
    return replace(layer_format, is_permuted=name.endswith(_PERMUTED_SUFFIX))


def _check_mixed_format(module_name: str, layer_format: LayerFormat) -> None:
    group_size = layer_format.group_size
    is_valid_group_size = group_size > 0 and group_size % MIN_GROUP_SIZE == 0
    if layer_format.bits not in MIXED_BITS or layer_format.symmetric or not is_valid_group_size:
        raise OmniQuantError(
            f"A mixed scheme cannot give {module_name} the format {layer_format.name}; use 2, 3, "
            f"4, 6 or 8 asymmetric bits, and a group size that is a multiple of {MIN_GROUP_SIZE}."
        )
