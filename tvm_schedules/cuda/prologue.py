"""The prologue of the linear kernels: the optional norm, then a permutation to fragment order.

The kernels for more than 16 tokens read the output of a separate permute kernel, in which a block
handles one token and each thread one 16-byte vector an iteration::

    grid     block 0 = token 0, block 1 = token 1, ..., padded to the GEMM's tokens per block

    block                k-block 0  k-block 1  k-block 2  k-block 3
    k-tile 0  vector 0   thread 0   thread 1   thread 2   thread 3
              ...
              vector 3   thread 12  thread 13  thread 14  thread 15
    k-tile 1  vector 0   thread 16  ...        (256 threads cover 16 k-tiles an iteration)

Its output is 32-bit words laid out as [token tile, k-tile, vector, lane, 4], so that one load of a
warp is 512 consecutive bytes. Padding columns and tokens are zero, so the GEMM needs no bounds
checks. The kernels for fewer tokens read the input themselves, through ``SharedActivations`` or
``DirectActivations``.
"""

from collections.abc import Callable, Sequence

from tvm_schedules.cuda import ptx
from tvm_schedules.cuda.config import SplitKConfig
from tvm_schedules.cuda.dependent_launch import DependentLaunch
from tvm_schedules.cuda.registers import (
    allocate_accumulators,
    unpack_pair,
    warp_reduce_absmax,
    warp_reduce_sum,
)
from tvm_schedules.cuda.tiling import (
    B_TILE_WORDS,
    FRAG_C_SIZE,
    K_BLOCKS_PER_K_TILE,
    K_TILE_WORDS,
    TILE_TOKENS,
    VECTOR_COLUMNS,
    VECTOR_WORDS,
    VECTORS_PER_K_BLOCK,
    VECTORS_PER_K_TILE,
    WARP_SIZE,
    count_k_tiles,
)
from tvm_schedules.layout import K_BLOCK_SIZE, MatrixFormat, ceil_div
from tvm_schedules.tir.builder import (
    Array,
    Expr,
    bind_value,
    cast,
    emit_if,
    emit_shared_memory_barrier,
    make_constant,
    sum_exprs,
)
from tvm_schedules.tir.linear_operands import Operands
from tvm_schedules.versions import T, emit_unrolled_for, tirx

_PERMUTE_THREAD_COUNT = 256
_K_BLOCK_WORDS = VECTORS_PER_K_BLOCK * VECTOR_WORDS
# Indices into the result of `_get_sources`.
_ACTIVATIONS, _NORM_WEIGHT, _NORM_BIAS = 0, 1, 2


def get_b_tile_offset(matrix: MatrixFormat, token_tile: Expr, k_tile: Expr) -> Expr:
    """Returns the word offset of (``token_tile``, ``k_tile``) in the permuted activations."""
    return (token_tile * count_k_tiles(matrix) + k_tile) * B_TILE_WORDS


def get_vector_offset(vector: Expr, lane: Expr, lane_count: int = WARP_SIZE) -> Expr:
    """Returns the word offset of (``vector``, ``lane``) in a tile [vector, lane_count, 4]."""
    return (vector * lane_count + lane) * VECTOR_WORDS


def load_input_vector(
    operands: Operands, registers: Array, index: Expr, source: Array, column: Expr
) -> None:
    """Loads 8 values of the row ``source`` to ``registers[index : index + 4]``.

    They are the input features that the matrix's 8 columns from ``column`` on multiply.
    """
    if not operands.op.matrix.is_permuted:
        ptx.load_vector(registers, index, source.get_address(column))
        return
    features = Array.allocate(VECTOR_COLUMNS, "uint32")
    for start in range(0, VECTOR_COLUMNS, VECTOR_WORDS):
        ptx.load_vector(features, start, operands["permutation"].get_address(column + start))
    for word in range(VECTOR_WORDS):
        low, high = (cast(features[2 * word + half], "int32") for half in range(2))
        registers[index + word] = ptx.load_halves(source.get_address(low), source.get_address(high))


class _ActivationLoader:
    """Maps one token's 16-byte vectors to threads, in the order [k-tile, vector, k-block]."""

    def __init__(self, operands: Operands, thread_index: Expr, thread_count: int) -> None:
        self._operands, self._matrix = operands, operands.op.matrix
        self._thread_index, self._thread_count = thread_index, thread_count
        self._vector_count = count_k_tiles(self._matrix) * VECTORS_PER_K_TILE
        self.iteration_count = ceil_div(self._vector_count, thread_count)

    def get_vector_index(self, iteration: Expr) -> Expr:
        """Returns the index of the vector that this thread loads in ``iteration``."""
        return iteration * self._thread_count + self._thread_index

    def _get_k_block(self, iteration: Expr) -> Expr:
        index = self.get_vector_index(iteration)
        return index // VECTORS_PER_K_TILE * K_BLOCKS_PER_K_TILE + index % K_BLOCKS_PER_K_TILE

    def get_column(self, iteration: Expr) -> Expr:
        """Returns the first input column of this thread's vector in ``iteration``."""
        vector = self.get_vector_index(iteration) // K_BLOCKS_PER_K_TILE % VECTORS_PER_K_BLOCK
        return (self._get_k_block(iteration) * VECTORS_PER_K_BLOCK + vector) * VECTOR_COLUMNS

    def is_in_input(self, iteration: Expr) -> Expr:
        """Whether the vector is inside the input row. The last iteration may run past its end."""
        is_divisible = self._matrix.k_block_count * VECTORS_PER_K_BLOCK % self._thread_count == 0
        return is_divisible or self._get_k_block(iteration) < self._matrix.k_block_count

    def is_in_output(self, iteration: Expr) -> Expr:
        """Whether the vector is inside the permuted row, which is padded to whole k-tiles."""
        is_divisible = self._vector_count % self._thread_count == 0
        return is_divisible or self.get_vector_index(iteration) < self._vector_count

    def get_register_offset(self, source: int, iteration: Expr) -> Expr:
        """Returns the offset of a vector in registers laid out as [source, iteration, 4]."""
        return (source * self.iteration_count + iteration) * VECTOR_WORDS

    def apply_norm(self, load_vector: Callable[[int, Expr], Expr], output: Array) -> None:
        """Writes this thread's normalized vectors to the registers ``output``.

        ``load_vector(source, iteration)`` returns an input vector, and may read from ``output``.
        """
        dtype = self._operands.op.dtype

        def load_floats(source: int, iteration: Expr) -> list[Expr]:
            words = Array.allocate(VECTOR_WORDS, "uint32")
            words[0] = load_vector(source, iteration)
            return [x for word in range(VECTOR_WORDS) for x in unpack_pair(words[word], dtype)]

        def sum_row(compute_term: Callable[[Expr], Expr]) -> Expr:
            total = Array.allocate_filled(1, make_constant(0, "float32"))
            with emit_unrolled_for(self.iteration_count) as iteration:
                for value in map(bind_value, load_floats(_ACTIVATIONS, iteration)):
                    total[0] += compute_term(value)
            return _block_reduce_sum(total[0], self._thread_index, self._thread_count)

        if is_layer_norm := self._operands.op.layer_norm:
            mean, factor = self._operands.compute_layer_norm_statistics(
                bind_value(sum_row(lambda x: x)), sum_row(lambda x: x * x)
            )
        else:
            factor = self._operands.compute_inverse_rms(sum_row(lambda x: x * x))
        with emit_unrolled_for(self.iteration_count) as iteration:
            values = load_floats(_ACTIVATIONS, iteration)
            weights = load_floats(_NORM_WEIGHT, iteration)
            if is_layer_norm:
                columns = zip(values, weights, load_floats(_NORM_BIAS, iteration), strict=True)
                normalized = [(x - mean) * factor * w + b for x, w, b in columns]
            else:
                normalized = [x * factor * w for x, w in zip(values, weights, strict=True)]
            for word in range(VECTOR_WORDS):
                packed = ptx.pack_pair(dtype, *normalized[2 * word : 2 * word + 2])
                output[self.get_register_offset(_ACTIVATIONS, iteration) + word] = packed


def _get_sources(operands: Operands, token: Expr) -> list[Array]:
    """Returns the activations of ``token``, followed by the parameters of the norm."""
    x = operands["x"].with_offset(operands.get_input_offset(token))
    return [x, *(operands[name] for name in operands.op.norm_parameters)]


def launch_permute(operands: Operands, token_multiple: int, launch: DependentLaunch) -> None:
    """Emits the kernel that writes the activations to the workspace in fragment order.

    The token count is padded with zeros to a multiple of ``token_multiple``.
    """
    matrix = operands.op.matrix
    padded_token_count = ceil_div(operands.max_token_count, token_multiple) * token_multiple
    with (
        T.launch_thread("blockIdx.x", padded_token_count) as token,
        T.launch_thread("threadIdx.x", _PERMUTE_THREAD_COUNT) as thread_index,
    ):
        launch.emit_trigger()
        launch.emit_wait()
        loader = _ActivationLoader(operands, thread_index, _PERMUTE_THREAD_COUNT)
        sources = _get_sources(operands, token)
        registers = Array.allocate(loader.get_register_offset(len(sources), 0), "uint32")

        def load_vector(source: int, iteration: Expr) -> Expr:
            return registers.load(loader.get_register_offset(source, iteration), VECTOR_WORDS)

        with emit_unrolled_for(loader.iteration_count) as iteration:
            for source, array in enumerate(sources):
                offset = loader.get_register_offset(source, iteration)
                registers[offset] = make_constant(0, "uint32", VECTOR_WORDS)
                with emit_if(token < operands.token_count), emit_if(loader.is_in_input(iteration)):
                    column = loader.get_column(iteration)
                    load_input_vector(operands, registers, offset, array, column)
        if operands.op.norm_eps is not None:
            loader.apply_norm(load_vector, registers)
        with emit_unrolled_for(loader.iteration_count) as iteration:
            index = loader.get_vector_index(iteration)
            offset = get_b_tile_offset(matrix, token // TILE_TOKENS, index // VECTORS_PER_K_TILE)
            lane = token % TILE_TOKENS * K_BLOCKS_PER_K_TILE + index % K_BLOCKS_PER_K_TILE
            offset += get_vector_offset(index // K_BLOCKS_PER_K_TILE % VECTORS_PER_K_BLOCK, lane)
            with emit_if(loader.is_in_output(iteration)):
                operands["permuted_x"][offset] = load_vector(_ACTIVATIONS, iteration)


class SharedActivations:
    """One token's activations in shared memory, as [k-tile, vector, k-block, 4] words.

    The constructor starts a ``cp.async`` copy, and ``wait_and_normalize`` completes it. With a copy
    through registers, nvcc could wait for the activations before it issues any weight load.
    """

    def __init__(self, operands: Operands, thread_index: Expr, config: SplitKConfig) -> None:
        self._loader = loader = _ActivationLoader(operands, thread_index, config.warps * WARP_SIZE)
        self._op = op = operands.op
        word_count = config.count_dynamic_shared_words(op)
        self._shared = Array.allocate(word_count, "uint32", "shared.dyn")
        with emit_unrolled_for(loader.iteration_count) as iteration:
            is_in_input, column = loader.is_in_input(iteration), loader.get_column(iteration)
            if is_in_input is not True:
                column = tirx.min(column, op.matrix.columns - VECTOR_COLUMNS)
            for source, array in enumerate(_get_sources(operands, 0)):
                destination = self._shared.get_address(self._get_offset(source, iteration))
                ptx.cp_async_zfill(destination, array.get_address(column), is_in_input)
        ptx.cp_async_commit()

    def _get_offset(self, source: int, iteration: Expr) -> Expr:
        loader = self._loader
        return loader.get_vector_index(source * loader.iteration_count + iteration) * VECTOR_WORDS

    def _load_copied_vector(self, source: int, iteration: Expr) -> Expr:
        return self._shared.load(self._get_offset(source, iteration), VECTOR_WORDS)

    def wait_and_normalize(self) -> None:
        """Waits for the copy, then applies the norm in place if the operation has one."""
        loader = self._loader
        ptx.cp_async_wait(0)
        emit_shared_memory_barrier("shared.dyn")
        if self._op.norm_eps is None:
            return
        normalized = Array.allocate(loader.iteration_count * VECTOR_WORDS, "uint32")
        loader.apply_norm(self._load_copied_vector, normalized)
        with emit_unrolled_for(loader.iteration_count) as iteration:
            offset = loader.get_register_offset(_ACTIVATIONS, iteration)
            vector = normalized.load(offset, VECTOR_WORDS)
            self._shared[self._get_offset(_ACTIVATIONS, iteration)] = vector
        emit_shared_memory_barrier("shared.dyn")

    def load_vector(self, k_tile: Expr, k_block: Expr, vector: int) -> Expr:
        """Returns four 32-bit words. ``k_block`` and ``vector`` are indices within ``k_tile``."""
        offset = k_tile * K_TILE_WORDS + get_vector_offset(vector, k_block, K_BLOCKS_PER_K_TILE)
        return self._shared.load(offset, VECTOR_WORDS)


class DirectActivations:
    """A warp's B fragments for a small batch, read from the input rows with no permute kernel.

    The fragments hold ``x * norm_weight / output_scale``. RMSNorm's factor commutes with the
    matmul, so the epilogue applies it. The constructor reads only weights.

    Args:
        operands: The kernel's arguments.
        first_token: The block's first token.
        token_tile_count: The block's number of token tiles.
        k_tiles: The k-tiles of this warp. They may lie past the last one.
        lane: The lane index.
    """

    def __init__(
        self,
        operands: Operands,
        first_token: Expr,
        token_tile_count: int,
        k_tiles: Sequence[Expr],
        lane: Expr,
    ) -> None:
        self._operands, self._op, self._lane = operands, operands.op, lane
        self._has_norm = operands.op.norm_eps is not None
        # Tokens past the end repeat the last token, and their results are not stored.
        tokens = [first_token + tile * TILE_TOKENS + lane // 4 for tile in range(token_tile_count)]
        self._row_offsets = [
            bind_value(operands.get_input_offset(tirx.min(token, operands.token_count - 1)))
            for token in tokens
        ]
        if self._has_norm:
            self._gram_matrices = allocate_accumulators(token_tile_count * FRAG_C_SIZE)
        self.output_scale: Expr = None
        """The power of two that the warp's results must be multiplied by, or None for 1."""
        if self._has_norm and self._op.dtype == "float16":
            self.output_scale = self._bound_norm_weights(k_tiles)
            inverse = bind_value(make_constant(1, "float32") / self.output_scale)
            self._inverse_scale_pair = bind_value(ptx.pack_pair("float16", inverse, inverse))

    def _bound_norm_weights(self, k_tiles: Sequence[Expr]) -> Expr:
        """Returns a power of two above the warp's norm weights, so that no product overflows."""
        values, last_column = [], self._op.matrix.columns - VECTOR_COLUMNS
        for k_tile in k_tiles:
            vector = k_tile * VECTORS_PER_K_TILE + self._lane % VECTORS_PER_K_TILE
            column = tirx.min(vector * VECTOR_COLUMNS, last_column)
            words = Array.allocate(VECTOR_WORDS, "uint32")
            ptx.load_vector(words, 0, self._operands["norm_weight"].get_address(column))
            values += [
                x for word in range(VECTOR_WORDS) for x in unpack_pair(words[word], "float16")
            ]
        absmax = warp_reduce_absmax(values, VECTORS_PER_K_TILE, min_exponent=-14)
        exponent_bits = tirx.reinterpret("uint32", absmax) & 0x7F800000
        return bind_value(tirx.reinterpret("float32", exponent_bits) * 2.0)

    def _load_k_block(self, source: Array, offset: Expr, k_tile: Expr) -> Array:
        """Returns the lane's 32 columns of the row at ``offset``, or zeros past its end."""
        k_block_count = self._op.matrix.k_block_count
        k_block = k_tile * K_BLOCKS_PER_K_TILE + self._lane % 4
        words = allocate_accumulators(_K_BLOCK_WORDS, "uint32")
        is_in_row = k_block_count % K_BLOCKS_PER_K_TILE == 0 or k_block < k_block_count
        with emit_if(is_in_row), emit_unrolled_for(VECTORS_PER_K_BLOCK) as vector:
            column = k_block * K_BLOCK_SIZE + vector * VECTOR_COLUMNS
            ptx.load_vector(words, vector * VECTOR_WORDS, source.get_address(offset + column))
        return words

    def load_k_tile(self, k_tile: Expr) -> Array:
        """Returns the lane's B fragments of ``k_tile``, as [token tile, vector, 4] words."""
        dtype, operands = self._op.dtype, self._operands
        rows = [self._load_k_block(operands["x"], offset, k_tile) for offset in self._row_offsets]
        fragments = Array.allocate(len(rows) * _K_BLOCK_WORDS, "uint32")
        if self._has_norm:
            weights = self._load_k_block(operands["norm_weight"], 0, k_tile)
            with emit_unrolled_for(_K_BLOCK_WORDS // 2) as pair:
                for tile, row in enumerate(rows):
                    frag_b = [row[2 * pair], row[2 * pair + 1]]
                    frag_a = [word for word in frag_b for _ in range(2)]
                    ptx.mma(dtype, self._gram_matrices, tile * FRAG_C_SIZE, frag_a, frag_b)
        with emit_unrolled_for(_K_BLOCK_WORDS) as word:
            if self.output_scale is not None:
                weights[word] = ptx.fma_pairs(dtype, weights[word], self._inverse_scale_pair, 0)
            for tile, row in enumerate(rows):
                fragments[tile * _K_BLOCK_WORDS + word] = (
                    ptx.fma_pairs(dtype, row[word], weights[word], 0)
                    if self._has_norm
                    else row[word]
                )
        return fragments

    def store_sums_of_squares(self, store: Callable[[Expr, Expr], None]) -> None:
        """Calls ``store(token, value)`` in the lanes that hold the diagonal of ``x @ x.T``."""
        g = self._lane // 4
        with emit_if(g // 2 == self._lane % 4):
            for tile in range(len(self._row_offsets)):
                even, odd = (self._gram_matrices[tile * FRAG_C_SIZE + index] for index in range(2))
                store(tile * TILE_TOKENS + g, tirx.Select(g % 2 == 0, even, odd))


def _block_reduce_sum(value: Expr, thread_index: Expr, thread_count: int) -> Expr:
    warp_count = thread_count // WARP_SIZE
    warp_sums = Array.allocate(warp_count, "float32", "shared")
    warp_sum = warp_reduce_sum(value, WARP_SIZE)
    with emit_if(thread_index % WARP_SIZE == 0):
        warp_sums[thread_index // WARP_SIZE] = warp_sum
    emit_shared_memory_barrier()
    return sum_exprs([warp_sums[warp] for warp in range(warp_count)])
