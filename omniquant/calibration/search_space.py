"""The formats that each matrix may have under ``-q mixed``, from ``config.json`` and the pins."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Self

from omniquant.architecture import Architecture
from omniquant.checkpoint.served_size import (
    FusedMatrix,
    build_mixed_scheme,
    count_float_bytes,
    list_fused_matrices,
)
from omniquant.errors import OmniQuantError
from omniquant.scheme import GROUP_SIZES, MIXED_BITS, LayerFormat, MixedScheme, Scheme

# Besides a scale per channel. Groups of 32 decode more slowly.
_SEARCHED_GROUP_SIZES = (64, 128, 256)
# The default of an embedding whose sensitivity is not measured, as in w3g128.
_UNMEASURED_BITS, _UNMEASURED_GROUP_SIZE = 4, 128
_PIN_PATTERN = re.compile(r"(?P<width>\d)|w(?P<bits>\d)(?:g(?P<group>\d{1,7}))?")


def is_pin(name: str, value: object) -> bool:
    """Returns whether the setting ``name``, which is no field of ``Recipe``, is meant as a pin."""
    is_module_name = re.search(r"[.*]|_proj$|^lm_head$|^embed_", name)
    return bool(is_module_name or re.match(r"\s*[wW]\d", str(value)))


@dataclass(frozen=True)
class SearchSpace:
    """The mixed schemes among which a run selects."""

    request: Scheme
    """The mixed scheme without formats."""
    max_size: int
    """The bound on the served weights, in bytes."""
    float_bytes: int
    """The part of the served weights that stays in floats."""
    candidates: dict[FusedMatrix, tuple[LayerFormat, ...]]
    """The formats of each quantized matrix, by increasing bit width and then group size."""

    @classmethod
    def create(
        cls, architecture: Architecture, request: Scheme, max_size: int, pins: Mapping[str, str]
    ) -> Self:
        """Lists the formats that ``pins`` allow.

        Args:
            architecture: The model.
            request: As the field.
            max_size: As the field.
            pins: By pattern of module names, a format such as ``w4g64`` or a width such as ``4``.

        Raises:
            OmniQuantError: A pin is invalid, or no scheme fits ``max_size``.
        """
        matrices, float_bytes = [], count_float_bytes(architecture)
        for matrix in list_fused_matrices(architecture):
            if request.fp_vocab_matrices and matrix.block_index is None:
                float_bytes += matrix.count_bytes(None)
            else:
                matrices.append(matrix)
        pattern_by_matrix = _assign_pins(architecture, matrices, pins)
        family, candidates = architecture.family, {}
        for matrix in matrices:
            widths: tuple[int, ...] = MIXED_BITS
            group_sizes: tuple[int, ...] = (*_SEARCHED_GROUP_SIZES, matrix.in_features)
            is_main_vocab_matrix = matrix.module_names[0] in (family.embedding, family.lm_head)
            if matrix.block_index is None and not is_main_vocab_matrix:
                widths, group_sizes = (_UNMEASURED_BITS,), (_UNMEASURED_GROUP_SIZE,)
            if (pattern := pattern_by_matrix.get(matrix)) is not None:
                bits, pinned_group_sizes = _parse_pin(pattern, pins[pattern], matrix.in_features)
                widths, group_sizes = (bits,), pinned_group_sizes or group_sizes
            divisors = sorted({math.gcd(size, matrix.in_features) for size in group_sizes})
            candidates[matrix] = tuple(LayerFormat(b, size) for b in widths for size in divisors)
        space = cls(request, max_size, float_bytes, candidates)
        if (min_size := space.min_size) > max_size:
            raise OmniQuantError(
                f"--max-size is {max_size:,} bytes, but the smallest mixed model "
                f"{'with these pins ' if pins else ''}has {min_size:,}; pass --max-size "
                f"{math.ceil(10 * min_size / 2**20) / 10}MiB or more."
            )
        return space

    @property
    def min_size(self) -> int:
        """The served weights of the smallest scheme, in bytes."""
        return self.float_bytes + sum(
            min(map(matrix.count_bytes, formats)) for matrix, formats in self.candidates.items()
        )

    def build_scheme(self, formats: Mapping[FusedMatrix, LayerFormat]) -> MixedScheme:
        """Returns ``request`` with ``formats``, which has the keys of ``candidates``."""
        scheme = build_mixed_scheme(formats, self.request.dtype)
        return replace(scheme, fp_vocab_matrices=self.request.fp_vocab_matrices)

    def build_planning_scheme(self) -> MixedScheme:
        """Returns a scheme with no fewer bytes or scales than any that can be selected."""
        for bits in MIXED_BITS:
            formats = {
                matrix: min(candidates, key=lambda item: abs(item.bits - bits))
                for matrix, candidates in self.candidates.items()
            }
            matrix_bytes = sum(matrix.count_bytes(item) for matrix, item in formats.items())
            if self.float_bytes + matrix_bytes >= self.max_size:
                break
        return self.build_scheme(formats)


def _parse_pin(pattern: str, value: str, in_features: int) -> tuple[int, tuple[int, ...]]:
    """Returns the bit width that ``value`` pins, and its group size unless that is left open."""
    if match := _PIN_PATTERN.fullmatch(value):
        bits, group_size = int(match["width"] or match["bits"]), int(match["group"] or in_features)
        if bits in MIXED_BITS and group_size in (*GROUP_SIZES, in_features):
            return bits, () if match["width"] else (group_size,)
    raise OmniQuantError(
        f"Cannot pin {pattern} to {value!r}; pass a width of 2, 3, 4, 6 or 8, or a format such as "
        "w4g64 (groups of 32, 64, 128, 256 or 512) or w4 (a scale per channel)."
    )


def _assign_pins(
    architecture: Architecture, matrices: list[FusedMatrix], pins: Mapping[str, str]
) -> dict[FusedMatrix, str]:
    """Returns the pattern that pins each matrix: of several, the one with the fewest matrices."""
    matches = {pattern: _match_pattern(architecture, matrices, pattern) for pattern in pins}
    pattern_by_matrix: dict[FusedMatrix, str] = {}
    for pattern in sorted(pins, key=lambda pattern: len(matches[pattern])):
        for matrix in matches[pattern]:
            _parse_pin(pattern, pins[pattern], matrix.in_features)  # Even if it is overridden.
            other = pattern_by_matrix.setdefault(matrix, pattern)
            if len(matches[other]) == len(matches[pattern]) and pins[other] != pins[pattern]:
                raise OmniQuantError(
                    f"{other}={pins[other]} and {pattern}={pins[pattern]} both pin the fused "
                    f"matrix of {matrix.module_names[0]}, which has one format; remove one of them."
                )
    return pattern_by_matrix


def _match_pattern(
    architecture: Architecture, matrices: list[FusedMatrix], pattern: str
) -> list[FusedMatrix]:
    """Returns the matrices with a module whose name, or its end after a dot, is ``pattern``."""
    family = architecture.family
    aliases = {family.embedding: (family.lm_head,)} if architecture.tied else {}
    matching_matrices = [
        matrix
        for matrix in matrices
        if any(
            fnmatchcase(f".{name}", f"*.{pattern}")
            for name in (*matrix.module_names, *aliases.get(matrix.module_names[0], ()))
        )
    ]
    if not matching_matrices:
        raise OmniQuantError(
            f"The pin {pattern!r} matches no quantized layer; use a name such as "
            f"{matrices[-1].module_names[0]}, with * for any part."
        )
    return matching_matrices
