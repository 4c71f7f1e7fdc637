"""Selects a mixed scheme: the formats with the least predicted KL divergence within a size.

1. ``calibration/search_space.py`` lists the formats of each fused matrix.
2. ``fisher.py`` measures how the model's predictions depend on each matrix.
3. ``sensitivity.py`` predicts the KL divergence of each matrix in each format.
4. ``knapsack.py`` minimizes the sum of those divergences.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from omniquant.calibration.config import CalibrationConfig
from omniquant.calibration.distributed import ProcessGroup
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.calibration.mixed.fisher import BackwardPass
from omniquant.calibration.mixed.knapsack import ItemClass, solve_knapsack
from omniquant.calibration.mixed.sensitivity import predict_divergences
from omniquant.calibration.search_space import SearchSpace
from omniquant.checkpoint.served_size import FusedMatrix
from omniquant.errors import OmniQuantError
from omniquant.scheme import LayerFormat, Scheme, get_format_key
from omniquant.utils.sizes import format_size

MAX_FORMATS_PER_ROLE = 3
"""The most formats among the corresponding matrices of all blocks. Each needs its own kernels."""


def select_scheme(
    fp_model: FullPrecisionModel,
    config: CalibrationConfig,
    input_ids: Tensor,
    process_group: ProcessGroup,
    cache_directory: Path,
) -> Scheme:
    """Measures ``fp_model``, and returns the best scheme of ``config.search_space``.

    Args:
        fp_model: The model to quantize.
        config: The run, which has a ``search_space``.
        input_ids: The calibration samples of all ranks, [num_samples, seq_len].
        process_group: Every rank must call this function, and all return the same scheme.
        cache_directory: Where the hidden states are stored, in anonymous files.

    Raises:
        OmniQuantError: The hidden states overflow, or a gradient is not finite.
    """
    space, world_size = config.search_space, process_group.world_size
    assert space is not None
    num_samples = world_size * config.recipe.count_sensitivity_samples(len(input_ids), world_size)
    order = torch.randperm(len(input_ids), generator=torch.Generator().manual_seed(config.seed))
    local_ids = process_group.get_local_shard(input_ids[order[:num_samples]])
    backward_pass = BackwardPass(fp_model, local_ids, config.scheme, process_group, cache_directory)
    divergences = predict_divergences(backward_pass, space.candidates, config)
    for matrix, values in divergences.items():
        # Ranks on different hardware may round differently, so all of them use the same sums.
        tensor = process_group.all_reduce_sum(torch.from_numpy(values).to(process_group.device))
        if not tensor.isfinite().all():
            raise OmniQuantError(
                f"The gradient of {matrix.module_names[0]} is not finite, so its sensitivity is "
                "unknown; use a scheme of one width, such as -q w3g128_bf16."
            )
        divergences[matrix] = tensor.cpu().numpy()
    return space.build_scheme(allocate_formats(space, divergences))


def allocate_formats(
    space: SearchSpace, divergences: Mapping[FusedMatrix, np.ndarray]
) -> dict[FusedMatrix, LayerFormat]:
    """Returns the formats with the least sum of ``divergences`` that fit ``space.max_size``.

    ``divergences`` has a finite value for each of a matrix's ``space.candidates``.
    """
    groups = defaultdict(list)
    for matrix, formats in space.candidates.items():
        groups[_get_role(matrix), matrix.out_features, matrix.in_features, formats].append(matrix)
    classes = [
        ItemClass(
            np.array([matrices[0].count_bytes(layer_format) for layer_format in formats]),
            np.stack([divergences[matrix] for matrix in matrices]),
        )
        for (*_, formats), matrices in groups.items()
    ]
    choices = solve_knapsack(classes, space.max_size - space.float_bytes, MAX_FORMATS_PER_ROLE)
    return {
        matrix: space.candidates[matrix][index]
        for matrices, indices in zip(groups.values(), choices, strict=True)
        for matrix, index in zip(matrices, indices, strict=True)
    }


def describe_selection(space: SearchSpace, scheme: Scheme) -> str:
    """Returns the size of ``scheme``, and a line with the formats of each kind of matrix."""
    counts: dict[str, Counter[LayerFormat]] = defaultdict(Counter)
    matrix_bytes = weight_count = 0
    for matrix in space.candidates:
        layer_format = scheme.get_layer_format(matrix.module_names[0], matrix.in_features)
        counts[_get_role(matrix)][layer_format] += 1
        matrix_bytes += matrix.count_bytes(layer_format)
        weight_count += matrix.out_features * matrix.in_features
    lines = [
        f"Selected {format_size(matrix_bytes + space.float_bytes)} of at most "
        f"{format_size(space.max_size)}, {8 * matrix_bytes / weight_count:.2f} bits per weight:"
    ]
    for role, counter in counts.items():
        formats = sorted(counter, key=lambda item: (item.bits, -item.group_size))
        summary = ", ".join(f"{counter[item]} x {item.name}" for item in formats)
        lines.append(f"  {role:<{max(map(len, counts))}}  {summary}")
    return "\n".join(lines)


def _get_role(matrix: FusedMatrix) -> str:
    """Returns a name that the corresponding matrices of all blocks share: ``mlp.down_proj``."""
    first_name, *other_names = dict.fromkeys(map(get_format_key, matrix.module_names))
    if matrix.block_index is not None:
        first_name = first_name.partition(f".{matrix.block_index}.")[2]
    return "+".join([first_name, *(name.rpartition(".")[2] for name in other_names)])
