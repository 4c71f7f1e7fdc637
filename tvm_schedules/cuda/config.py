"""Configurations of the CUDA linear kernels: their limits, defaults and search space.

The fields of the dataclasses are the keys of ``cards.json``.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, TypeAdapter, with_config

from tvm_schedules.cuda.gpu import Gpu, has_dependent_launch
from tvm_schedules.cuda.tiling import (
    B_TILE_WORDS,
    K_TILE_WORDS,
    SCHEDULE_STEP_WORDS,
    SLAB_PLANE_WORDS,
    TILE_TOKENS,
    VECTORS_PER_K_TILE,
    WARP_SIZE,
    count_k_tiles,
    count_slabs,
    count_stage_words,
)
from tvm_schedules.layout import TILE_ROWS, ceil_div
from tvm_schedules.ops.linear import LinearOp

BATCH_TOKENS = (8, 16, 32)
"""Tokens per block of each small-batch kernel. The last kernel runs up to two token blocks."""
MAX_DIRECT_TOKENS = 16
"""The largest token count whose kernel can read its input itself, and so need one launch."""
MAX_BATCH_TOKENS = 2 * BATCH_TOKENS[-1]
"""The largest token count that uses a small-batch kernel."""
MAX_PREFILL_TOKENS = 128
"""The largest number of tokens per block in the prefill kernel."""
MAX_SHARED_BYTES = 99 * 1024
"""The limit per block on sm_86, sm_89 and sm_120, so that every configuration runs on every GPU."""
_DEFAULT_SHARED_WORDS = 48 * 1024 // 4

# The warps of the one-token kernel that are resident on an SM, at 128 registers per thread. A limit
# of 80 registers would allow 24 warps, but spills.
_RESIDENT_WARPS = 16
# The driver reserves this much shared memory for each resident block.
_RESERVED_SHARED_BYTES = 1024
_REGISTERS_PER_SM = 64 * 1024
_MAX_GEMV_STAGES = 4
_MAX_PREFILL_ACCUMULATORS = 128
_MAX_TILES = 4
_WARP_COUNTS = (1, 2, 4, 8, 16)

_Count = Annotated[int, Field(strict=True, gt=0)]


@dataclass(frozen=True)
class SharedLayout:
    """Consecutive regions of shared memory, in each of which every warp has its own part."""

    warp_count: int
    word_counts: Mapping[str, int]
    """The 32-bit words of one warp's part, by region."""
    start: Any = 0
    """The address of the first region."""

    @property
    def nbytes(self) -> int:
        """The size of all regions."""
        return 4 * self.warp_count * sum(self.word_counts.values())

    def get_address(self, region: str, warp: Any) -> Any:
        """Returns the address of the part of ``region`` that belongs to ``warp``."""
        earlier_counts = list(self.word_counts.values())[: list(self.word_counts).index(region)]
        region_offset = 4 * self.warp_count * sum(earlier_counts)
        return self.start + region_offset + warp * (4 * self.word_counts[region])


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class GemvConfig:
    """The configuration of the integer one-token kernel."""

    blocks: _Count
    """The number of blocks, which divide the output tiles evenly."""
    warps: _Count
    """Warps per block."""
    stages: _Count
    """The slabs of weights that each warp keeps in flight."""
    registers: Literal[64, 128]
    """The limit for each thread."""

    def count_iterations(self, op: LinearOp) -> int:
        """Returns the largest number of slabs that a warp takes from one tile."""
        return ceil_div(count_slabs(op.matrix), self.warps)

    def count_weight_tiles(self, op: LinearOp) -> int:
        """Returns the largest number of tiles in a block, in all projections together."""
        return ceil_div(op.output_tiles, self.blocks) * op.projection_count

    def get_shared_layout(self, op: LinearOp) -> SharedLayout:
        """Returns the layout of a block's shared memory."""
        tile_count = self.count_weight_tiles(op)
        step_count = self.count_iterations(op) * tile_count + self.stages
        word_counts = {
            "stages": self.stages * count_stage_words(op.matrix),
            "planes": SLAB_PLANE_WORDS,
            "sums": tile_count * TILE_ROWS,
            "schedule": step_count * SCHEDULE_STEP_WORDS,
            "input_sums": 2 if op.layer_norm else 1,
        }
        return SharedLayout(self.warps, word_counts)

    @property
    def min_blocks_per_sm(self) -> int:
        """The ``__launch_bounds__`` value that limits a thread to ``registers``."""
        return _REGISTERS_PER_SM // (self.registers * self.warps * WARP_SIZE)

    def is_valid_for(self, op: LinearOp) -> bool:
        """Returns whether every block and warp has work, and each thread at most one output."""
        return (
            op.matrix.is_quantized
            and self.warps <= min(_RESIDENT_WARPS, count_slabs(op.matrix))
            and self.stages <= WARP_SIZE
            and self.blocks <= op.output_tiles
            and ceil_div(op.output_tiles, self.blocks) * TILE_ROWS <= self.warps * WARP_SIZE
            and self.get_shared_layout(op).nbytes <= MAX_SHARED_BYTES
        )


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class SplitKConfig:
    """The configuration of the float one-token kernel or of the small-batch kernels."""

    tiles: _Count
    """Output tiles per block."""
    warps: _Count
    """Warps per block."""
    depth: _Count
    """The prefetch depth: the k-tiles of weights that each warp keeps in flight."""

    def count_partial_sums(self, op: LinearOp, token_count: int) -> int:
        """Returns the float32 values that a block with ``token_count`` tokens reduces."""
        return self.warps * self.tiles * op.projection_count * token_count * TILE_ROWS

    def count_static_shared_words(self, op: LinearOp) -> int:
        """Returns an upper bound on the one-token kernel's static shared memory, in 32-bit words.

        It holds the partial sums of the GEMV and of the norm.
        """
        return self.count_partial_sums(op, 1) + WARP_SIZE

    def count_dynamic_shared_words(self, op: LinearOp) -> int:
        """Returns the size of the one-token kernel's dynamic shared memory, in 32-bit words.

        It holds the activations and the norm's parameters.
        """
        k_tiles_per_iteration = self.warps * WARP_SIZE // VECTORS_PER_K_TILE
        iteration_count = ceil_div(count_k_tiles(op.matrix), k_tiles_per_iteration)
        array_count = 1 + len(op.norm_parameters)
        word_count = iteration_count * k_tiles_per_iteration * K_TILE_WORDS * array_count
        # TVM opts in to more than 48 KiB in total only if the dynamic part alone reaches 48 KiB.
        if word_count + self.count_static_shared_words(op) > _DEFAULT_SHARED_WORDS:
            return max(word_count, _DEFAULT_SHARED_WORDS)
        return word_count

    def get_min_blocks_per_sm(self, op: LinearOp) -> int:
        """Returns the one-token kernel's ``__launch_bounds__`` value, which limits its registers.

        The result is 1 for a kernel that would spill under that limit.
        """
        weight_registers = self.depth * self.tiles * op.projection_count * (2 * op.matrix.bits + 2)
        thread_count = self.warps * WARP_SIZE
        norm_registers = 0 if op.norm_eps is None else op.matrix.columns // (2 * thread_count)
        would_spill = weight_registers > 56 or norm_registers > 32
        return 1 if would_spill else _RESIDENT_WARPS // self.warps

    def is_valid_for(self, _op: LinearOp) -> bool:
        """Returns whether the block's shape is within the limits of both kernels."""
        return self.warps in _WARP_COUNTS and self.tiles <= _MAX_TILES


def reads_input_directly(op: LinearOp, block_tokens: int) -> bool:
    """Returns whether the small-batch kernel for ``block_tokens`` needs no permute kernel.

    Otherwise every block would repeat the gather, or the pass over the input for LayerNorm's mean.
    """
    return block_tokens <= MAX_DIRECT_TOKENS and not (op.layer_norm or op.matrix.is_permuted)


def supports_float_one_token_kernel(op: LinearOp) -> bool:
    """Returns whether one token's activations fit in shared memory in every ``SplitKConfig``.

    If they do not, such a configuration runs a single token on the small-batch kernel.
    """
    largest = SplitKConfig(_MAX_TILES, _WARP_COUNTS[-1], depth=1)
    word_count = largest.count_dynamic_shared_words(op) + largest.count_static_shared_words(op)
    return 4 * word_count <= MAX_SHARED_BYTES


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class PrefillConfig:
    """The configuration of the prefill kernel."""

    tiles: _Count
    """Output tiles per warp."""
    warps: _Count
    """Warps per block."""
    tokens: _Count
    """Tokens per block."""
    stages: _Count
    """Stages of the ``cp.async`` pipeline for the activations."""

    @property
    def stage_words(self) -> int:
        """The size of one stage in shared memory, in 32-bit words."""
        return self.tokens // TILE_TOKENS * B_TILE_WORDS


@dataclass(frozen=True)
class KernelConfig:
    """A configuration for each kernel variant of one linear operation."""

    one_token: GemvConfig | SplitKConfig
    batch: SplitKConfig
    prefill: PrefillConfig

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Inverts ``dataclasses.asdict``. Raises ``ValidationError`` if ``values`` is malformed."""
        return TypeAdapter(cls).validate_python(values)

    def is_valid_for(self, op: LinearOp) -> bool:
        """Returns whether the kernels of ``op`` can be built and launched in this configuration."""
        one_token, batch, prefill = self.one_token, self.batch, self.prefill
        shared_words = max(
            batch.count_partial_sums(op, BATCH_TOKENS[-1]), prefill.stages * prefill.stage_words
        )
        return (
            one_token.is_valid_for(op)
            # The float one-token kernel copies its input with `cp.async`, which cannot gather.
            and (isinstance(one_token, GemvConfig) or not op.matrix.is_permuted)
            and batch.is_valid_for(op)
            and prefill.warps in _WARP_COUNTS
            and 4 * shared_words <= MAX_SHARED_BYTES
            and prefill.tokens in (32, 64, MAX_PREFILL_TOKENS)
            and prefill.stages >= 2
            and prefill.tiles * op.projection_count * prefill.tokens // 2
            <= _MAX_PREFILL_ACCUMULATORS
        )


def _derive_gemv_config(
    op: LinearOp, gpu: Gpu, sm_warps: int = _RESIDENT_WARPS, max_stages: int = _MAX_GEMV_STAGES
) -> GemvConfig:
    """Returns the configuration with the most warps, then the fewest waves, that fits an SM.

    An SM runs at most ``sm_warps`` warps of the kernel. With dependent launch, half of its
    registers and shared memory are left to the next kernel.
    """
    kernels_per_sm = 2 if has_dependent_launch(gpu.sm_version) else 1
    sm_count = max(gpu.sm_count // (op.routing.top_k if op.routing else 1), 1)
    iteration_count = ceil_div(count_slabs(op.matrix), sm_warps)
    warps = ceil_div(count_slabs(op.matrix), iteration_count)
    # Narrow matrices have few warps in a block, so an SM gets several blocks.
    blocks_per_sm = sm_warps // warps
    needs_register_limit = 128 * sm_warps * WARP_SIZE * kernels_per_sm > _REGISTERS_PER_SM
    would_spill = needs_register_limit and op.matrix.bits > 4
    for wave_count in range(1, 1 if would_spill else ceil_div(op.output_tiles, sm_count) + 1):
        blocks = min(wave_count * blocks_per_sm * sm_count, op.output_tiles)
        for stages in range(max_stages, 1, -1):
            config = GemvConfig(blocks, warps, stages, 64 if needs_register_limit else 128)
            block_bytes = config.get_shared_layout(op).nbytes + _RESERVED_SHARED_BYTES
            sm_bytes = kernels_per_sm * blocks_per_sm * block_bytes
            if config.is_valid_for(op) and sm_bytes <= gpu.shared_bytes_per_sm:
                return config
    return _derive_gemv_config(op, gpu, sm_warps // 2, max_stages)


def _derive_float_one_token_config(op: LinearOp, sm_count: int) -> SplitKConfig:
    # (weight tiles, warps) per block. More tiles amortize the work on the activations.
    block_shapes = [(1, 8), (2, 8), (2, 4), (4, 4)] if op.matrix.is_quantized else [(1, 8), (1, 4)]
    choices = [(ceil_div(tiles, op.projection_count), warps) for tiles, warps in block_shapes]
    # All blocks should be resident at once: a partial second wave would leave many SMs idle.
    single_wave_choices = [
        (tiles, warps)
        for tiles, warps in choices
        if ceil_div(op.output_tiles, tiles) * warps <= _RESIDENT_WARPS * sm_count
    ]
    return _make_split_k_config(op, *(single_wave_choices or choices[-1:])[0])


def derive_default_config(op: LinearOp, gpu: Gpu) -> KernelConfig:
    """Returns the heuristic configuration of ``op`` for ``gpu``."""
    sm_count = gpu.sm_count
    # A batch's activations are larger than a tile's weights, so a block gets as many tiles as
    # possible while about every SM still gets a block.
    batch_tiles = 1
    while (
        op.matrix.is_quantized
        and batch_tiles * op.projection_count < 4
        and op.output_tiles / (2 * batch_tiles) >= 0.9 * sm_count
    ):
        batch_tiles *= 2
    batch_warps = 8 if op.output_tiles <= batch_tiles * sm_count else 4
    prefill_tiles = 2 // op.projection_count if op.matrix.is_quantized else 1
    return KernelConfig(
        one_token=_derive_gemv_config(op, gpu)
        if op.matrix.is_quantized
        else _derive_float_one_token_config(op, sm_count),
        batch=_make_split_k_config(op, batch_tiles, batch_warps),
        prefill=PrefillConfig(prefill_tiles, warps=4, tokens=64, stages=3),
    )


def _make_split_k_config(
    op: LinearOp, tiles: int, warps: int, words_in_flight: int = 24
) -> SplitKConfig:
    """Limits ``warps`` to the k-tile count, and derives the depth from a thread's word budget."""
    k_tile_count = count_k_tiles(op.matrix)
    warps = min(warps, 2 ** (k_tile_count.bit_length() - 1))
    depth = words_in_flight // (2 * op.matrix.bits * tiles * op.projection_count)
    return SplitKConfig(tiles, warps, min(max(depth, 1), 4, ceil_div(k_tile_count, warps)))


def _list_split_k_alternatives(op: LinearOp, base: SplitKConfig) -> list[SplitKConfig]:
    other_tiles = base.tiles // 2 or 2
    other_warps = 4 if base.warps == 8 else 8
    return [
        _make_split_k_config(op, base.tiles, other_warps),
        _make_split_k_config(op, other_tiles, base.warps),
        _make_split_k_config(op, base.tiles, base.warps, words_in_flight=48),
        _make_split_k_config(op, other_tiles, other_warps),
        _make_split_k_config(op, base.tiles, 16),
        _make_split_k_config(op, 4 // op.projection_count, 8, words_in_flight=48),
        _make_split_k_config(op, base.tiles, 2),
    ]


def _list_one_token_alternatives(op: LinearOp, gpu: Gpu) -> list[GemvConfig | SplitKConfig]:
    float_config = _derive_float_one_token_config(op, gpu.sm_count)
    float_alternatives = _list_split_k_alternatives(op, float_config)
    if not op.matrix.is_quantized:
        return [*float_alternatives]
    base = _derive_gemv_config(op, gpu)
    return [
        float_config,
        _derive_gemv_config(op, gpu, sm_warps=8),
        _derive_gemv_config(op, gpu, max_stages=2),
        replace(base, blocks=2 * base.blocks),
        _derive_gemv_config(op, gpu, sm_warps=4),
        *float_alternatives[:3],
    ]


def _list_prefill_alternatives(base: PrefillConfig) -> list[PrefillConfig]:
    return [
        replace(base, warps=8),
        replace(base, tokens=128, stages=2),
        replace(base, tiles=2 * base.tiles),
        replace(base, warps=8, tokens=128),
        replace(base, stages=2),
        replace(base, tokens=32, stages=4),
    ]


def generate_candidate_configs(op: LinearOp, gpu: Gpu) -> list[KernelConfig]:
    """Returns the default and then valid alternatives for ``op``, the most promising first.

    The three variants are separate kernels, so each candidate varies all of them at once.
    """
    initial = derive_default_config(op, gpu)

    def filter_valid(variant: str, alternatives: Iterable[Any]) -> list[Any]:
        unique = dict.fromkeys([getattr(initial, variant), *alternatives])
        return [
            config for config in unique if replace(initial, **{variant: config}).is_valid_for(op)
        ]

    variants = [
        filter_valid("one_token", _list_one_token_alternatives(op, gpu)),
        filter_valid("batch", _list_split_k_alternatives(op, initial.batch)),
        filter_valid("prefill", _list_prefill_alternatives(initial.prefill)),
    ]
    return [
        KernelConfig(*(configs[index % len(configs)] for configs in variants))
        for index in range(max(map(len, variants)))
    ]
