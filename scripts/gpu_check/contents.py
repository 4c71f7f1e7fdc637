"""Selects and compiles the kernels and models of a bundle."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import omniquant
from omniquant.architecture import Architecture
from omniquant.benchmark.kernel_check import VARIANT_TOKEN_COUNTS, get_checked_token_counts
from omniquant.benchmark.kernels import get_decoder_ops, get_output_specs
from omniquant.benchmark.model_presets import get_preset
from omniquant.compiler.cache import compute_source_digest
from omniquant.compiler.weight_formats import parse_scheme
from omniquant.models.loading import load_model
from omniquant.runtime.build import build_library
from omniquant.runtime.devices import find_target
from omniquant.runtime.library import Library
from omniquant.runtime.loading import Model
from omniquant.testing import save_tiny_model
from omniquant.utils.progress import track_progress
from scripts.gpu_check import small_model
from scripts.gpu_check.compilation import BundleCompiler
from scripts.gpu_check.manifest import (
    BundleManifest,
    CalibrationWorkload,
    Candidate,
    KernelEntry,
    SchemeEntry,
)
from scripts.gpu_check.schedule import sort_schemes
from scripts.table3 import paper
from tvm_schedules.cuda import config as cuda_config
from tvm_schedules.cuda import config_store
from tvm_schedules.cuda import linear as cuda_linear
from tvm_schedules.cuda.gpu import get_sm_version
from tvm_schedules.ops.linear import LinearOp
from tvm_schedules.testing.cases import OPS, TOKEN_COUNTS, get_op_id

TINY_SHAPE = "tiny"
"""A ``--shape`` that is small enough for a dry run on the emulated GPU."""
_TINY_ARCHITECTURE = Architecture(256, 384, 2, 2, 1, 128, 320, 2048)


@dataclass(frozen=True)
class _Workload:
    """The sizes that are timed and checked. None selects the default recipe's value."""

    timed_token_counts: tuple[int, int, int] = VARIANT_TOKEN_COUNTS
    prompt_tokens: int = 128
    generated_tokens: int = paper.GENERATED_TOKENS
    context_lengths: tuple[int, ...] = (4096, 16384)
    sample_count: int | None = None
    sequence_length: int | None = None
    checked_decode_steps: int = 1200
    """Enough for attention to merge many splits, whose memory ordering only a GPU can check."""


_TINY_WORKLOAD = _Workload((*VARIANT_TOKEN_COUNTS[:2], 65), 3, 2, (20,), 4, 16, 8)


def compile_contents(
    directory: Path,
    target_name: str,
    shape: str,
    second_shape: str | None,
    schemes: Sequence[str],
    config_count: int,
) -> BundleManifest:
    """Compiles everything that the check runs into ``directory``, and returns its manifest.

    Args:
        directory: The bundle's root.
        target_name: A value for ``find_target``, such as "sm_90".
        shape: A preset architecture, or ``TINY_SHAPE``, which also replaces ``second_shape``.
        second_shape: A preset that is timed only as a whole model. It is also the one that
            is calibrated, or else ``shape`` is.
        schemes: The schemes to compile both architectures in.
        config_count: The number of kernel configs to compile for each quantized matrix.
    """
    target, is_tiny = find_target(target_name), shape == TINY_SHAPE
    workload = _TINY_WORKLOAD if is_tiny else _Workload()
    second_shape = second_shape and (TINY_SHAPE if is_tiny else second_shape)

    def get_architecture(name: str, prompt_tokens: int) -> Architecture:
        context_length = prompt_tokens + workload.generated_tokens
        return _TINY_ARCHITECTURE if name == TINY_SHAPE else get_preset(name, context_length)

    architecture = get_architecture(shape, max(workload.context_lengths))
    second_architecture = get_architecture(second_shape or shape, workload.prompt_tokens)
    compiler = BundleCompiler(directory, target)

    def compile_candidates(
        name: str, op: LinearOp, token_counts: Sequence[int], max_candidates: int
    ) -> KernelEntry:
        configs: Sequence[cuda_config.KernelConfig | None] = [None]
        if cuda_linear.is_target_supported(target):
            gpu = config_store.find_gpu(get_sm_version(target))
            configs = cuda_config.generate_candidate_configs(op, gpu)[:max_candidates]
        candidates = [
            Candidate(library=compiler.add_kernel(op, config), config=config) for config in configs
        ]
        output_specs = get_output_specs(op, target, token_counts)
        return KernelEntry(name=name, op=op, output_specs=output_specs, candidates=candidates)

    # The compiler lists the CUDA sources in this order, which is that of the stages.
    edge_case_kernels = [
        compile_candidates(get_op_id(op), op, TOKEN_COUNTS, 1)
        for op in track_progress(OPS, "Edge cases")
    ]
    # The head size of a 7B model, with the grouped-query attention of later models.
    small_model_directory = compiler.add_entry(
        f"small model {workload} {compute_source_digest(Path(__file__).parent)}",
        partial(
            compile_small_model,
            target=target,
            scheme="w3g128",
            family="llama",
            decode_steps=workload.checked_decode_steps,
            head_dim=128,
        ),
    )
    library_directories = {
        name: compiler.add_model(architecture, name) for name in track_progress(schemes, shape)
    }
    first_sources = list(compiler.source_paths)

    scheme_entries, token_counts = {}, get_checked_token_counts(workload.timed_token_counts)
    for name in sort_schemes(schemes):
        scheme = parse_scheme(name)
        ops = get_decoder_ops(architecture, scheme).items()
        scheme_entries[name] = SchemeEntry(
            library_directory=library_directories[name],
            matrices=[
                compile_candidates(role, op, token_counts, 1 if scheme is None else config_count)
                for role, op in track_progress(ops, f"Matrices at {name}", len(ops))
            ],
            second_library_directory=(
                compiler.add_model(second_architecture, name) if second_shape else None
            ),
        )
    calibration = CalibrationWorkload(
        architecture=second_architecture,
        sample_count=workload.sample_count,
        sequence_length=workload.sequence_length,
    )
    return BundleManifest(
        target=target_name,
        shape=shape,
        layer_count=architecture.num_layers,
        edge_case_kernels=edge_case_kernels,
        small_model_directory=small_model_directory,
        schemes={name: scheme_entries[name] for name in schemes},
        timed_token_counts=workload.timed_token_counts,
        prompt_tokens=workload.prompt_tokens,
        generated_tokens=workload.generated_tokens,
        context_lengths=workload.context_lengths,
        second_shape=second_shape,
        calibration=calibration,
        first_sources=first_sources,
        later_sources=compiler.source_paths[len(first_sources) :],
    )


def compile_small_model(
    directory: Path,
    target: Any,
    scheme: str,
    family: str,
    decode_steps: int = small_model.DECODE_STEPS,
    **config_overrides: Any,
) -> None:
    """Writes a random two-block model's library, weights and PyTorch logits into ``directory``."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        fp_model = save_tiny_model(Path(temporary_directory, "fp"), family, **config_overrides)
        checkpoint = omniquant.quantize(
            fp_model, scheme, Path(temporary_directory, "checkpoint"), recipe="rtn", device="cpu"
        )
        model = Model.open(checkpoint.path)
        build_library(model.architecture, checkpoint.scheme, target, directory)
        model.write_weights(directory, Library.open(directory))
        input_ids = np.random.default_rng(0).integers(
            model.architecture.vocab_size, size=sum(small_model.PREFILL_LENGTHS) + decode_steps
        )
        with torch.no_grad():
            reference = load_model(checkpoint.path, torch.float32, "cpu")
            logits = reference(torch.from_numpy(input_ids)[None]).logits[0].numpy()
    np.savez(directory / small_model.REFERENCE_FILE, ids=input_ids, logits=logits)
