"""Makes the groups of GPTQ's ``desc_act`` contiguous, by sorting each matrix's columns.

The order of an MLP's output layer folds into the rows of the layers before it. Every other matrix
keeps its order as a permutation, through which the kernels gather their input.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from omniquant.architecture import Architecture
from omniquant.checkpoint.matrix import sort_columns_by_group
from omniquant.checkpoint.served_size import FusedMatrix, list_fused_matrices
from omniquant.repacking.formats import SourceFormat, SourceMatrix, SourceTensors, make_repack_error
from omniquant.scheme import LayerFormat


@dataclass
class Reordering:
    """The permutations of a model's layers, by module name. Entry i is the source's index."""

    column_orders: dict[str, np.ndarray] = field(default_factory=dict)
    row_orders: dict[str, np.ndarray] = field(default_factory=dict)
    gathering_modules: set[str] = field(default_factory=set)
    """The modules whose column order is not folded into other layers."""

    def reorder_rows(self, module_name: str, values: np.ndarray) -> np.ndarray:
        """Returns ``values`` [out_features, ...] in the row order of ``module_name``."""
        order = self.row_orders.get(module_name)
        return values if order is None else values[order]

    def reorder_matrix(self, module_name: str, matrix: SourceMatrix) -> SourceMatrix:
        """Returns ``matrix`` in the row order and the column order of ``module_name``."""
        arrays = (matrix.qweight, matrix.scales, matrix.zero_points)
        qweight, scales, zero_points = (self.reorder_rows(module_name, array) for array in arrays)
        matrix = SourceMatrix(qweight, scales, zero_points, matrix.group_indices)
        if (order := self.column_orders.get(module_name)) is None:
            return matrix
        group_indices = matrix.group_indices[order]
        return replace(matrix, qweight=qweight.take(order, axis=1), group_indices=group_indices)


def plan_reordering(
    source_format: SourceFormat,
    tensors: SourceTensors,
    architecture: Architecture,
    layer_formats: Mapping[str, LayerFormat],
    parameter_shapes: Mapping[str, tuple[int, ...]],
) -> Reordering:
    """Returns the permutations that make every group contiguous. Reads only the group indices.

    Args:
        source_format: The format of ``tensors``.
        tensors: The source model's tensors.
        architecture: The source model's architecture.
        layer_formats: The format of each quantized layer in the checkpoint, by module name.
        parameter_shapes: The shape of every parameter of the full-precision model, by name.

    Raises:
        OmniQuantError: A matrix's groups differ in size, or fused layers differ in their groups.
    """
    reordering = Reordering()
    producers = dict(_find_mlp_producers(architecture, layer_formats, parameter_shapes))
    for matrix in list_fused_matrices(architecture):
        if matrix.block_index is None:
            continue
        orders = {
            name: _find_column_order(
                name,
                source_format.read_group_indices(tensors, name, matrix.in_features),
                layer_formats[name].group_size,
            )
            for name in matrix.module_names
        }
        if all((np.diff(order) == 1).all() for order in orders.values()):
            continue
        _check_shared_orders(matrix, orders)
        reordering.column_orders |= orders
        if not orders.keys() <= producers.keys():
            reordering.gathering_modules.update(orders)
            continue
        for name, order in orders.items():
            for producer in producers[name]:
                # A layer that concatenates gate and up has the same order in both halves.
                starts = range(0, parameter_shapes[f"{producer}.weight"][0], len(order))
                reordering.row_orders[producer] = np.concatenate([order + i for i in starts])
    return reordering


def _find_column_order(module_name: str, group_indices: np.ndarray, group_size: int) -> np.ndarray:
    """Returns an order in which each ``group_size`` columns have one group; if possible, theirs."""
    identity = np.arange(len(group_indices), dtype=np.int32)
    for order in (identity, sort_columns_by_group(group_indices)):
        groups = group_indices[order].reshape(-1, group_size)
        if (groups == groups[:, :1]).all():
            return order
    raise make_repack_error(f"{module_name}, whose g_idx gives its groups unequal sizes")


def _check_shared_orders(matrix: FusedMatrix, orders: Mapping[str, np.ndarray]) -> None:
    for first_name, *other_names in matrix.split_by_expert():
        for name in other_names:
            if not np.array_equal(orders[name], orders[first_name]):
                raise make_repack_error(
                    f"{first_name} and {name}, which are fused but differ in g_idx (desc_act)"
                )


def _find_mlp_producers(
    architecture: Architecture,
    layer_formats: Mapping[str, LayerFormat],
    parameter_shapes: Mapping[str, tuple[int, ...]],
) -> Iterator[tuple[str, Sequence[str]]]:
    """Yields each MLP's output layer, with the layers whose row i alone determines its input i.

    That holds if the MLP is a module whose only other parameters are those of its input layers.
    """
    descendants: dict[str, set[str]] = {}
    for parameter_name in parameter_shapes:
        ancestor = module_name = parameter_name.rpartition(".")[0]
        while ancestor := ancestor.rpartition(".")[0]:
            descendants.setdefault(ancestor, set()).add(module_name)
    for index in range(architecture.num_layers):
        for site in architecture.get_sites(index):
            if site.kind != "down" or len(site.balance_layers) != 1:
                continue
            name = f"{architecture.get_block_name(index)}.{site.balance_layers[0]}"
            siblings = sorted(descendants[name.rpartition(".")[0]] - {name})
            if not all(sibling in layer_formats for sibling in siblings):
                continue
            size = site.in_features
            layouts = [[size], [size, size]]
            layouts += [[2 * size]] if architecture.family.has_concatenated_projections else []
            if [parameter_shapes[f"{sibling}.weight"][0] for sibling in siblings] in layouts:
                yield name, siblings
