"""Tensor parallelism: MLC-LLM's shard strategies for the tiled weight layout.

A strategy's ``weight`` argument has the shape of one shard. Its function maps the unsharded tensor
to [shards, *weight.shape]. MLC-LLM generates one function for each strategy name.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mlc_llm.support.tensor_parallel import ShardSingleDim
from tvm import te
from tvm.relax.frontend import nn

from omniquant.architecture import Architecture
from omniquant.compiler.layers import LayerFactory
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from tvm_schedules.layout import K_BLOCK_SIZE, TILE_ROWS, MatrixFormat
from tvm_schedules.ops.linear import ExpertRouting
from tvm_schedules.relax.layers import TiledMatrix
from tvm_schedules.tir.builder import Expr
from tvm_schedules.versions import PrimFunc, create_prim_func

SHARD_STRATEGY = "shard_strategy"
OUTPUT_AXIS, INPUT_AXIS = 0, 1


@dataclass(frozen=True)
class ShardGroups:
    """Splits scales or zero points, [tiles, groups, tile_rows], along the input features.

    A shard may begin inside a quantization group. It then uses smaller groups, which repeat the
    stored values.
    """

    name: str
    stored_group_count: int

    def gen_tir(self, shards: int, weight: nn.Tensor) -> PrimFunc:
        """Returns the shard function."""
        group_count = weight.shape[1]
        repeat_count = shards * group_count // self.stored_group_count

        def get_source_index(shard: Expr, tile: Expr, group: Expr, row: Expr) -> tuple[Expr, ...]:
            return tile, (shard * group_count + group) // repeat_count, row

        return _build_gather(self.gen_shard_info(shards, weight), get_source_index)

    def gen_shard_info(self, shards: int, weight: nn.Tensor) -> dict[str, Any]:
        """Returns the name, shapes and dtype of the shard function."""
        tile_count, _, tile_rows = weight.shape
        in_shape = [tile_count, self.stored_group_count, tile_rows]
        return _build_shard_info(self.name, in_shape, shards, weight)


@dataclass(frozen=True)
class ShardSegments:
    """Splits each of ``segment_count`` equal ranges of tiles: every expert's gate and up."""

    name: str
    segment_count: int

    def gen_tir(self, shards: int, weight: nn.Tensor) -> PrimFunc:
        """Returns the shard function."""
        tiles_per_segment = weight.shape[0] // self.segment_count

        def get_source_index(shard: Expr, tile: Expr, *trailing: Expr) -> tuple[Expr, ...]:
            segment, offset = tile // tiles_per_segment, tile % tiles_per_segment
            return (segment * shards + shard) * tiles_per_segment + offset, *trailing

        return _build_gather(self.gen_shard_info(shards, weight), get_source_index)

    def gen_shard_info(self, shards: int, weight: nn.Tensor) -> dict[str, Any]:
        """Returns the name, shapes and dtype of the shard function."""
        in_shape = [shards * weight.shape[0], *weight.shape[1:]]
        return _build_shard_info(self.name, in_shape, shards, weight)


def _build_shard_info(
    name: str, in_shape: list[int], shard_count: int, weight: nn.Tensor
) -> dict[str, Any]:
    return {
        "func_name": name,
        "in_shape": in_shape,
        "out_shape": (shard_count, *weight.shape),
        "out_dtype": str(weight.dtype),
    }


def _build_gather(
    shard_info: dict[str, Any], get_source_index: Callable[..., tuple[Expr, ...]]
) -> PrimFunc:
    unsharded = te.placeholder(shard_info["in_shape"], shard_info["out_dtype"], name="unsharded")
    sharded = te.compute(
        shard_info["out_shape"], lambda *index: unsharded[get_source_index(*index)], name="sharded"
    )
    return create_prim_func([unsharded, sharded])


def _get_function_name(module_name: str, array_name: str, matrix_format: MatrixFormat) -> str:
    """Returns a strategy's name. The blocks in which a layer has the same format share it."""
    layer_name = module_name.rpartition(".")[2]
    return f"_shard_{layer_name}_{array_name}_w{matrix_format.bits}g{matrix_format.group_size}"


class ShardedLayerFactory(LayerFactory):
    """Makes the layers of one of ``shard_count`` workers, and sets their shard strategies."""

    def __init__(self, architecture: Architecture, scheme: Scheme, shard_count: int) -> None:
        super().__init__(architecture, scheme)
        self.shard_count = shard_count

    def make_column_parallel_linear(
        self, name: str, segments: Sequence[int], bias: bool, routing: ExpertRouting | None = None
    ) -> TiledMatrix:
        """Returns a column-parallel layer. ``segments`` are the unsharded output sizes."""
        local_sizes = [size // self.shard_count for size in segments]
        layer = super().make_column_parallel_linear(name, local_sizes, bias, routing)
        if self.shard_count == 1:
            return layer
        tile_counts = [size // TILE_ROWS for size in local_sizes]
        for array_name, parameter in layer.packed_parameters.items():
            function_name = _get_function_name(name, array_name, layer.matrix)
            parameter.attrs[SHARD_STRATEGY] = (
                ShardSegments(function_name, routing.expert_count * len(local_sizes))
                if routing
                else ShardSingleDim(function_name, OUTPUT_AXIS, tile_counts)
            )
        if bias:
            layer.bias.attrs[SHARD_STRATEGY] = ShardSingleDim(
                _get_function_name(name, "bias", layer.matrix), OUTPUT_AXIS, local_sizes
            )
        return layer

    def make_row_parallel_linear(
        self, name: str, columns: int, bias: bool, routing: ExpertRouting | None = None
    ) -> TiledMatrix:
        """Returns a row-parallel layer. ``columns`` is the unsharded input size."""
        unsharded_format = self.get_unsharded_format(
            name, self.architecture.hidden_size, columns, routing
        )
        local_size = columns // self.shard_count
        group_size = math.gcd(unsharded_format.group_size, local_size)
        local_format = replace(unsharded_format, columns=local_size, group_size=group_size)
        layer = self.make_linear(local_format, bias, routing)
        if self.shard_count == 1:
            return layer
        for array_name, parameter in layer.packed_parameters.items():
            function_name = _get_function_name(name, array_name, unsharded_format)
            parameter.attrs[SHARD_STRATEGY] = (
                ShardSingleDim(function_name, INPUT_AXIS)
                if array_name == "words"
                else ShardGroups(function_name, unsharded_format.group_count)
            )
        return layer

    def all_reduce_output(self, output: nn.Tensor) -> nn.Tensor:
        """Returns the sum over all workers of a row-parallel layer's ``output``."""
        return nn.op.ccl_allreduce(output, "sum") if self.shard_count > 1 else output


def check_scheme_sharding(scheme: Scheme, shard_count: int) -> None:
    """Raises OmniQuantError if the formats of ``scheme`` rule out ``shard_count`` shards."""
    if scheme.has_permutations and shard_count != 1:
        raise OmniQuantError(
            f"Cannot split this model into {shard_count} shards: its reordered quantization groups "
            "(desc_act) span the attention heads; pass --tensor-parallel-shards 1."
        )


def check_shard_count(architecture: Architecture, shard_count: int) -> None:
    """Raises OmniQuantError, with the valid counts, if ``shard_count`` cannot split the model."""
    if reason := _get_sharding_error(architecture, shard_count):
        candidates = range(1, architecture.num_kv_heads + 1)
        valid = [str(count) for count in candidates if not _get_sharding_error(architecture, count)]
        raise OmniQuantError(
            f"Cannot split this model into {shard_count} shards: {reason}; "
            f"pass --tensor-parallel-shards {' or '.join(valid)}."
        )


def _get_sharding_error(architecture: Architecture, shard_count: int) -> str | None:
    if shard_count == 1:
        return None
    if shard_count < 1 or architecture.num_kv_heads % shard_count:
        return f"it has {architecture.num_kv_heads} key-value heads"
    if architecture.qk_norm and not architecture.qk_norm_per_head:
        return "its query and key norms span all heads"
    if architecture.output_bias or architecture.mlp_bias:
        layer_name = "o_proj" if architecture.output_bias else "down_proj"
        return f"the bias of {layer_name} would be added once per shard"
    for layer_name, feature_count, alignment in (
        ("k_proj", architecture.num_kv_heads * architecture.head_dim, TILE_ROWS),
        ("o_proj", architecture.num_heads * architecture.head_dim, K_BLOCK_SIZE),
        ("down_proj", architecture.intermediate_size, K_BLOCK_SIZE),
    ):
        if feature_count % (shard_count * alignment):
            return (
                f"{layer_name} has {feature_count} features, and each shard needs a multiple of "
                f"{alignment}"
            )
    return None
