"""Compiles the decoder for a target."""

from pathlib import Path
from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend import nn

from omniquant.architecture import Architecture
from omniquant.compiler.weight_formats import get_scheme_name
from omniquant.errors import OmniQuantError
from omniquant.runtime.decoder import Decoder
from omniquant.runtime.library import (
    MAX_LOGITS_TOKENS,
    METADATA_FILE,
    PREFILL_CHUNK_SIZE,
    SHARED_LIBRARY_FILE,
    Library,
    Parameter,
    get_prefill_chunk_size,
)
from omniquant.scheme import Scheme
from omniquant.utils.toolchain import (
    CUDA_INSTALL_HINT,
    LINKER_INSTALL_HINT,
    find_linker,
    select_cuda_compiler,
    use_cuda_toolkit,
)
from tvm_schedules.attention_dispatch import replace_attention
from tvm_schedules.layout import LAYOUT_VERSION
from tvm_schedules.relax.decode_graph import make_lowering_pass, rewrite_decode_function
from tvm_schedules.relax.fusion import fuse_quantized_matmuls
from tvm_schedules.relax.layers import find_packed_parameters
from tvm_schedules.relax.stock_kernels import skip_unused_cache_kernels
from tvm_schedules.versions import tvm_core

# As in MLC-LLM, so that both generate the same code. LLVM and nvcc run their own CSE.
LOWERING_OPTIONS = {"tirx.disable_cse_tir": True}
_MAX_TOKENS_BY_FUNCTION = {
    "extend": PREFILL_CHUNK_SIZE,
    "last_logits": PREFILL_CHUNK_SIZE,
    "logits": MAX_LOGITS_TOKENS,
}


def build_library(
    architecture: Architecture, scheme: Scheme | None, target: Any, directory: Path
) -> None:
    """Compiles a model for the TVM ``target``, and writes a ``Library`` into ``directory``.

    Raises:
        OmniQuantError: The architecture is unsupported, or a required compiler is missing.
    """
    decoder = Decoder(architecture, scheme)
    _check_toolchain(target)
    with use_cuda_toolkit():
        executable, named_parameters = _compile_decoder(decoder, target)
        executable.export_library(str(directory / SHARED_LIBRARY_FILE))
    matrix_arrays = find_packed_parameters(decoder)
    library = Library(
        layout_version=LAYOUT_VERSION,
        tvm_version=tvm.__version__,
        scheme=get_scheme_name(scheme),
        layer_formats=scheme.dump_layer_formats() if scheme else None,
        dtype=decoder.dtype,
        architecture=architecture,
        target={key: str(target.attrs[key]) for key in ("arch", "mcpu") if key in target.attrs}
        | {"kind": target.kind.name},
        parameters=[
            Parameter(
                name=name,
                shape=tuple(parameter.shape),
                dtype=str(parameter.dtype),
                matrix=matrix_arrays[name][0] if name in matrix_arrays else None,
                array=matrix_arrays[name][1] if name in matrix_arrays else None,
            )
            for name, parameter in named_parameters
            if parameter is not decoder.rope_frequencies
        ],
    )
    (directory / METADATA_FILE).write_text(library.model_dump_json(), encoding="utf-8")


def _check_toolchain(target: Any) -> None:
    if find_linker() is None:
        raise OmniQuantError(f"{LINKER_INSTALL_HINT}.")
    # Without a GPU, TVM embeds the CUDA source and compiles it when the library is loaded.
    if target.kind.name == "cuda" and tvm_core.cuda().exist and not select_cuda_compiler():
        raise OmniQuantError(
            "Compiling for this GPU needs nvcc; add a CUDA toolkit to PATH or, with a CUDA 13 "
            f"driver, {CUDA_INSTALL_HINT}."
        )


def _compile_decoder(decoder: Decoder, target: Any) -> tuple[Any, list[tuple[str, nn.Parameter]]]:
    """Returns the executable, and its named parameters in argument order."""
    is_cuda = target.kind.name == "cuda"
    with target, skip_unused_cache_kernels(target):
        module, named_parameters = decoder.export_tvm(decoder.get_export_spec(for_gpu=is_cuda))
    for name, max_tokens in _MAX_TOKENS_BY_FUNCTION.items():
        module[name] = module[name].with_attr("tir_var_upper_bound", {"tokens": max_tokens})
    attention, context_length = decoder.attention, decoder.architecture.max_context_length
    module, step = rewrite_decode_function(module, attention, target, context_length)
    module = fuse_quantized_matmuls(module, target)
    chunk_size = get_prefill_chunk_size(decoder.architecture)
    module = replace_attention(module, attention, target, step, chunk_size)
    config = LOWERING_OPTIONS | {"relax.backend.use_cuda_graph": is_cuda}
    # Memory is planned statically, so releasing each tensor would only add VM instructions.
    with tvm_core.transform.PassContext(config=config, disabled_pass=["KillAfterLastUse"]):
        passes = [relax.get_default_pipeline(target), relax.transform.CanonicalizeBindings()]
        pipeline = tvm_core.transform.Sequential([*passes, make_lowering_pass(step)])
        return relax.build(module, target, relax_pipeline=pipeline), named_parameters
