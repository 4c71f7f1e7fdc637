"""Times llama.cpp and the built-in runtime alternately, on the same shapes and threads.

Needs `pip install gguf llama-cpp-python`, which builds llama.cpp for this processor.
"""

import os
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import gguf
import llama_cpp
import numpy as np
import tvm_ffi
import typer

import omniquant
from omniquant.architecture import Architecture
from omniquant.benchmark.model_presets import get_preset
from omniquant.runtime.decoder import Decoder
from omniquant.runtime.devices import find_device, get_device_target
from omniquant.utils.resources import count_usable_cores
from tvm_schedules.cpu.linear import load_with_prefetch
from tvm_schedules.cpu.vectors import LANES, Registers
from tvm_schedules.tir.builder import (
    Array,
    build_prim_func,
    declare_parameter,
    emit_kernel_body,
    make_constant,
)
from tvm_schedules.versions import T, tirx, tvm_core

GGUF_TYPES = {"w4g128": "Q4_0", "w3g128": "Q3_K", "w2g128": "Q2_K"}
# The bytes of each GGUF block that hold its float16 scales. All other bytes may be random.
_SCALE_BYTES = {"Q4_0": slice(0, 2), "Q3_K": slice(108, 110), "Q2_K": slice(80, 84)}


@dataclass(frozen=True)
class Speed:
    """Tokens per second."""

    decode: float
    prefill: float


@dataclass(frozen=True)
class Workload:
    """The options of ``main`` that all rows share."""

    tokens: int
    prompt_tokens: int
    rounds: int
    threads: int


def make_bandwidth_benchmark() -> Callable[[], float]:
    """Returns a function that measures bytes per second, reading 1 GiB as the kernels do."""
    segment_count, segment_length = 256, 2**20

    def emit_kernel() -> None:
        buffers = (
            declare_parameter("values", [segment_count * segment_length], "uint32"),
            declare_parameter("partial_sums", [segment_count * LANES], "uint32"),
        )
        with emit_kernel_body(), T.parallel(segment_count) as segment:
            values, partial_sums = map(Array.view, buffers)
            accumulator = Registers([make_constant(0, "uint32", LANES)])
            with T.serial(segment_length // LANES) as vector_index:
                accumulator[0] += load_with_prefetch(
                    values, segment * segment_length + vector_index * LANES
                )
            partial_sums[segment * LANES] = accumulator[0]

    target = get_device_target(find_device("cpu"))
    function = build_prim_func(emit_kernel).with_attr("global_symbol", "read")
    read_fn = tirx.build(function, target)["read"]
    # Allocated by NumPy, which requests huge pages.
    memory = np.ones(segment_count * segment_length + LANES, np.uint32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :][: segment_count * segment_length]
    arguments = (
        tvm_ffi.from_dlpack(aligned),
        tvm_core.runtime.empty([segment_count * LANES], "uint32"),
    )
    return lambda: aligned.nbytes * 20 / timeit.timeit(lambda: read_fn(*arguments), number=20)


def write_random_gguf(path: Path, architecture: Architecture, type_name: str) -> None:
    """Writes random weights of the GGUF type ``type_name`` to ``path``.

    As in llama.cpp, a matrix falls back to Q4_0 if its columns are not a multiple of 256.
    """
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_context_length(architecture.max_positions)
    writer.add_embedding_length(architecture.hidden_size)
    writer.add_feed_forward_length(architecture.intermediate_size)
    writer.add_block_count(architecture.num_layers)
    writer.add_head_count(architecture.num_heads)
    writer.add_head_count_kv(architecture.num_kv_heads)
    writer.add_key_length(architecture.head_dim)
    writer.add_value_length(architecture.head_dim)
    writer.add_layer_norm_rms_eps(architecture.norm_eps)
    writer.add_vocab_size(architecture.vocab_size)
    writer.add_tokenizer_model("none")

    def add_matrix(name: str, rows: int, columns: int) -> None:
        gguf_type = gguf.GGMLQuantizationType[type_name if columns % 256 == 0 else "Q4_0"]
        block_length, block_bytes = gguf.GGML_QUANT_SIZES[gguf_type]
        blocks = rng.integers(
            256, size=(rows, columns // block_length, block_bytes), dtype=np.uint8
        )
        blocks[..., _SCALE_BYTES[gguf_type.name]].view(np.float16)[...] = 3e-4
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=gguf_type)

    hidden_size, intermediate_size = architecture.hidden_size, architecture.intermediate_size
    query_size = architecture.num_heads * architecture.head_dim
    kv_size = architecture.num_kv_heads * architecture.head_dim
    matrices = {
        "attn_q": (query_size, hidden_size),
        "attn_k": (kv_size, hidden_size),
        "attn_v": (kv_size, hidden_size),
        "attn_output": (hidden_size, query_size),
        "ffn_gate": (intermediate_size, hidden_size),
        "ffn_up": (intermediate_size, hidden_size),
        "ffn_down": (hidden_size, intermediate_size),
    }
    for vocab_matrix in ["token_embd"] if architecture.tied else ["token_embd", "output"]:
        add_matrix(vocab_matrix, architecture.vocab_size, hidden_size)
    writer.add_tensor("output_norm.weight", np.ones(hidden_size, np.float32))
    for layer in range(architecture.num_layers):
        for name, shape in matrices.items():
            add_matrix(f"blk.{layer}.{name}", *shape)
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(hidden_size, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_llama_cpp(path: Path, threads: int, prompt_tokens: int, tokens: int) -> Speed:
    """Times the GGUF file ``path`` through llama.cpp's C API, with defaults and no sampling."""
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    context_params = llama_cpp.llama_context_default_params()
    context_params.n_ctx = context_params.n_batch = prompt_tokens + tokens
    context_params.n_threads = context_params.n_threads_batch = threads
    context = llama_cpp.llama_init_from_model(model, context_params)

    def time_decode_calls(call_count: int, token_count: int) -> float:
        ids = (llama_cpp.llama_token * token_count)(*range(token_count))
        start_time = time.perf_counter()
        for _ in range(call_count):
            if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(ids, token_count)):
                raise RuntimeError("llama.cpp could not decode.")
        return time.perf_counter() - start_time

    time_decode_calls(1, min(prompt_tokens, 128))
    time_decode_calls(min(3, tokens), 1)
    llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), True)
    prefill, decode = time_decode_calls(1, prompt_tokens), time_decode_calls(tokens, 1)
    llama_cpp.llama_free(context)
    llama_cpp.llama_model_free(model)
    return Speed(tokens / decode, prompt_tokens / prefill)


def count_bytes_per_token(architecture: Architecture, scheme: str) -> int:
    """Returns the size of the weights that a decode step reads: all but an untied embedding."""
    decoder = Decoder(architecture, omniquant.Scheme.parse(scheme))
    unread_bytes = 0 if architecture.tied else decoder.model.embed_tokens.matrix.nbytes
    return decoder.weight_bytes - unread_bytes


def measure_row(
    shape: str, scheme: str, workload: Workload, measure_bandwidth: Callable[[], float]
) -> str:
    """Times both programs on the preset ``shape``, and returns a row of the Markdown table."""
    prompt_tokens, tokens = workload.prompt_tokens, workload.tokens
    architecture = get_preset(shape, prompt_tokens + tokens)
    speeds, baseline_speeds, bandwidths = [], [], []
    with tempfile.TemporaryDirectory() as directory:
        gguf_file = Path(directory, "model.gguf")
        write_random_gguf(gguf_file, architecture, GGUF_TYPES[scheme])
        for _ in range(workload.rounds):
            (result,) = omniquant.bench(
                shape=shape,
                schemes=[scheme],
                tokens=tokens,
                prompt_tokens=prompt_tokens,
                repeats=1,
                device="cpu",
            )
            speeds.append(Speed(result.decode_tok_s, result.prefill_tok_s))
            bandwidths.append(measure_bandwidth())
            baseline_speeds.append(
                time_llama_cpp(gguf_file, workload.threads, prompt_tokens, tokens)
            )

    def format_cells(get_speed: Callable[[Speed], float]) -> str:
        actual, baseline = ([get_speed(run) for run in runs] for runs in (speeds, baseline_speeds))
        # Ratios are taken within a round, because a shared host's memory bandwidth drifts.
        ratio = statistics.median(a / b for a, b in zip(actual, baseline, strict=True))
        return f"{statistics.median(actual):.1f} / {statistics.median(baseline):.1f} | {ratio:.2f}"

    bandwidth = statistics.median(bandwidths)
    decode_speed = statistics.median(speed.decode for speed in speeds)
    utilization = decode_speed * count_bytes_per_token(architecture, scheme) / bandwidth
    return (
        f"| {shape} | `{scheme}` / {GGUF_TYPES[scheme]} "
        f"| {format_cells(lambda speed: speed.decode)} "
        f"| {utilization:.0%} of {bandwidth / 1e9:.0f} GB/s "
        f"| {format_cells(lambda speed: speed.prefill)} |"
    )


def main(
    shapes: Annotated[list[str] | None, typer.Argument(show_default="tinyllama-1.1b")] = None,
    schemes: Annotated[
        list[str] | None,
        typer.Option("--schemes", "-q", help="One or more.", show_default=", ".join(GGUF_TYPES)),
    ] = None,
    tokens: int = 64,
    prompt_tokens: int = 128,
    rounds: Annotated[int, typer.Option(help="Runs, whose median is reported.")] = 5,
    threads: Annotated[int | None, typer.Option(show_default="the usable cores")] = None,
) -> None:
    """Time llama.cpp and the built-in runtime alternately, on the same shapes and threads."""
    # typer has no variadic options, so the B of `-q A B` arrives as a positional argument.
    schemes = [*(schemes or ()), *(name for name in shapes or () if name in GGUF_TYPES)]
    shapes = [name for name in shapes or () if name not in GGUF_TYPES]
    if unknown := [name for name in schemes if name not in GGUF_TYPES]:
        raise typer.BadParameter(f"Unknown scheme {unknown[0]}; use {', '.join(GGUF_TYPES)}.")
    workload = Workload(tokens, prompt_tokens, rounds, threads or count_usable_cores())
    os.environ["TVM_NUM_THREADS"] = str(workload.threads)
    llama_cpp.llama_backend_init()
    llama_cpp._logger.set_verbose(False)

    measure_bandwidth = make_bandwidth_benchmark()
    print(
        "| Shape | OmniQuant / llama.cpp | Decode tok/s | Ratio | Of bandwidth "
        "| Prefill tok/s | Ratio |"
    )
    print("|---|---|---|---|---|---|---|")
    for shape in shapes or ["tinyllama-1.1b"]:
        for scheme in schemes or GGUF_TYPES:
            print(measure_row(shape, scheme, workload, measure_bandwidth), flush=True)


if __name__ == "__main__":
    typer.run(main)
