import importlib.metadata
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from omniquant.architecture import Architecture
from omniquant.benchmark.kernels import get_output_specs
from omniquant.errors import OmniQuantError
from omniquant.runtime.devices import find_target
from scripts.gpu_check import compilation, nvcc, report, run, schedule, small_model, timeline
from scripts.gpu_check.baselines import time_baseline
from scripts.gpu_check.calibration import extrapolate_duration, time_calibration
from scripts.gpu_check.manifest import (
    CUBIN_DIRECTORY,
    MANIFEST_FILE,
    BundleManifest,
    CalibrationWorkload,
    Candidate,
    KernelEntry,
    SchemeEntry,
)
from scripts.gpu_check.pack import BUNDLED_DISTRIBUTIONS
from tvm_schedules.testing.cases import OPS

CALIBRATION = CalibrationWorkload(
    architecture=Architecture(128, 128, 8, 2, 1, 64, 320, 64), sample_count=4, sequence_length=16
)
ROLES = ("qkv", "output", "gate_up", "down")


def make_manifest(schemes=(), edge_case_kernels=(), **fields):
    return BundleManifest(
        target="cpu",
        shape="llama-7b",
        layer_count=1,
        edge_case_kernels=list(edge_case_kernels),
        small_model_directory=Path("missing"),
        schemes=dict.fromkeys(schemes, SchemeEntry(library_directory=Path(), matrices=[])),
        timed_token_counts=(1, 16, 2048),
        prompt_tokens=1,
        generated_tokens=1,
        **fields,
    )


def list_unbundled_modules():
    """Returns the installed top-level modules that the bundle lacks, except torch."""
    names = (*BUNDLED_DISTRIBUTIONS, "numpy", "apache-tvm")
    bundled = {importlib.metadata.distribution(name).name for name in names}
    exempt = {"omniquant", "tvm_schedules", "scripts", "torch", *sys.stdlib_module_names}
    return [
        module
        for module, distributions in importlib.metadata.packages_distributions().items()
        if bundled.isdisjoint(distributions) and module not in exempt
    ]


def test_report_compares_ratios_with_their_targets():
    matrix_result = {"candidates": [{"seconds": [10, 14, 100]}]}
    results = {
        "decode fp16": {"decode_tok_s": 100, "running_bytes": 15 * 2**30},
        "decode w3g128": {"decode_tok_s": 320, "running_bytes": 4 * 2**30},
        "matrices w3g128": {"matrices": dict.fromkeys(ROLES, matrix_result), "correct": True},
        "peer cublas": {"seconds": dict.fromkeys(ROLES, (5, 5, 90))},
        "peer tinygemm": {"seconds": dict.fromkeys(ROLES, (20, 1, 1))},
        "peer gemlite": {"seconds": dict.fromkeys(ROLES, (11, 1, 1))},
        "peer humming-w3": {"seconds": dict.fromkeys(ROLES, (10.5, 1, 1))},
        "peer humming-w4": {"failure": "AssertionError"},
        "calibration": {"minutes": 21},
    }
    actual = [
        (ratio.value, ratio.verdict)
        for ratio in report.compute_ratios(
            make_manifest(["fp16", "w3g128"], calibration=CALIBRATION), results
        )
    ]
    assert actual == [
        *((15, "missed"), (4, "met"), (3.2, "met"), (320, "missed")),
        *((1.05, "met"), (1.1, "missed"), (1.4, "missed"), (0.9, "met"), (21, "missed")),
    ]
    assert report.has_passed(results)
    assert not report.has_passed(results | {"edges": {"correct": False}})
    assert not report.has_passed(results | {"model": {"failure": "illegal address"}})
    assert not report.has_passed(results | {"decode fp16": {"skipped": "no time"}})
    assert report.has_passed(results | {"context 4096 fp16": {"skipped": "no time"}})
    assert {ratio.verdict for ratio in report.compute_ratios(make_manifest(["w2g128"]), {})} == {
        "not measured"
    }


@pytest.mark.parametrize("name", ["cublas", "tinygemm"])
def test_torch_baseline_computes_the_expected_matmul(name):
    (seconds,) = time_baseline(name, {"qkv": (64, 256)}, [2], "cpu", layer_count=1)["qkv"]
    assert seconds > 0


@pytest.mark.parametrize("wrong_token", [None, 75, 500])
def test_model_comparison_detects_one_wrong_token(tmp_path, wrong_token):
    logits = np.random.default_rng(0).standard_normal((600, 8))
    np.savez(tmp_path / small_model.REFERENCE_FILE, ids=np.arange(600), logits=logits)
    if wrong_token:
        logits[wrong_token] *= -1
    engine = SimpleNamespace(
        library=SimpleNamespace(directory=tmp_path),
        compute_logits=lambda token_ids: logits[token_ids],
        compute_next_logits=lambda token_ids: logits[token_ids[-1]],
    )
    assert small_model.compare_with_reference(engine)["correct"] == (wrong_token is None)


def test_schedule_starts_with_correctness_and_every_decode_speed():
    manifest = make_manifest(
        ["fp16", "w4g128", "w3g128"],
        context_lengths=(4096,),
        second_shape="llama-3-8b",
        calibration=CALIBRATION,
    )
    first_names = [stage.name for stage in schedule.list_first_stages(manifest)]
    assert first_names == ["edges", "model", "decode fp16", "decode w4g128", "decode w3g128"]
    later_names = [stage.name for stage in schedule.list_later_stages(manifest, True)]
    assert len(set(later_names)) == len(later_names)
    # Each kind of measurement precedes the repetitions for other schemes.
    assert later_names[: later_names.index("matrices w4g128")] == [
        *("matrices w3g128", "timeline w3g128", "context 4096 w3g128", "shape llama-3-8b w3g128"),
        *("peer humming-w3", "peer cublas", "sanitizer memcheck edges", "sanitizer memcheck model"),
        "calibration",
    ]
    assert {"peer humming-w4", "context 4096 fp16", "shape llama-3-8b w4g128"} < set(later_names)


def test_timeline_attributes_overlapping_kernels_of_last_step():
    download = "Memcpy DtoH (Device -> Pageable)"
    rows = [
        *(("kernel", "old", 0, 5), ("gpu_memcpy", download, 98, 2)),
        *(("kernel", "matmul", 110, 10), ("kernel", "attention", 112, 13)),
        *(("kernel", "matmul", 113, 22), ("gpu_memcpy", download, 138, 2)),
        ("cuda_runtime", "cudaGraphLaunch", 105, 3),
    ]
    events = [dict(zip(("cat", "name", "ts", "dur"), row, strict=True)) for row in rows[::-1]]
    summary = timeline.summarize_step(timeline.select_last_step(events))
    assert [tuple(row.values()) for row in summary] == [
        ("matmul", 2, 30, -1, 16),
        ("attention", 1, 5, -8, 13),
        (download, 1, 5, 3, 2),
    ]
    results = {"card": {"name": "GPU"}, "timeline w3g128": {"kernels": summary}}
    text = " ".join(report.format_markdown(make_manifest(), results).split())
    assert "| attention | 1 | 5.0 | -8.0 | 13.0 |" in text
    with pytest.raises(OmniQuantError, match="no complete decode step"):
        timeline.select_last_step(events[:5])


def test_calibration_estimate_scales_each_phase():
    messages = [
        *((1, "Generated 2 of 4"), (3, "Generated 4 of 4")),
        *((20, "Block 1/2"), (25, "Block 2/2"), (27, "Finished")),
    ]
    seconds = 3 * 16 + 17 + 5 * 31 + 2 * 16
    assert extrapolate_duration(messages, 32)["minutes"] == pytest.approx(seconds / 60)


def test_calibration_stage_times_each_phase_of_real_run():
    result = time_calibration(CALIBRATION, "cpu")
    assert all(0 < measured <= scaled for measured, scaled in result["phases"].values())
    results = {"card": {"name": "CPU"}, "calibration": result}
    assert "| each later block" in report.format_markdown(make_manifest(), results)


def test_bundle_compiler_reuses_only_equal_kernels(tmp_path, monkeypatch):
    class FakeModule:
        def __init__(self, kernel):
            compiled_ops.append(kernel.op)

        def export_library(self, path):
            Path(path).write_text(repr(compiled_ops[-1]))

    compiled_ops = []
    monkeypatch.setenv("OMNIQUANT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compilation, "compile_kernel", FakeModule)
    for index, op in enumerate([OPS[8], OPS[8], OPS[10]]):
        directory = tmp_path / str(index)
        path = compilation.BundleCompiler(directory, find_target("sm_75")).add_kernel(op, None)
        assert (directory / path).read_text() == repr(op)
    assert compiled_ops == [OPS[8], OPS[10]]


def test_nvcc_runs_once_per_source_on_either_host(tmp_path, monkeypatch):
    def fake_nvcc(source, architecture, cubin):
        compiled_sources.append(source)
        cubin.write_text(architecture)

    def find_no_tool(name):
        raise OmniQuantError(f"{name} is missing")

    compiled_sources, paths = [], [Path("a.cu"), Path("b.cu")]
    for path in paths:
        (tmp_path / path).write_text(path.stem)
    monkeypatch.setattr(nvcc, "_run_nvcc", fake_nvcc)
    monkeypatch.setattr(nvcc, "find_cuda_tool", str)
    monkeypatch.setattr(compilation, "describe_compiler", str)
    monkeypatch.setenv("OMNIQUANT_CACHE", str(tmp_path / "cache"))
    manifest = make_manifest(first_sources=paths[:1]).model_copy(update={"target": "sm_90"})
    for _ in range(2):
        compilation.precompile_sources(tmp_path, manifest)
    assert compiled_sources == ["a"]
    with ThreadPoolExecutor(2) as executor:
        run.start_compilations(executor, tmp_path, paths, 90)
        assert nvcc.compile_cubin("b", "sm_90", tmp_path / CUBIN_DIRECTORY).read_text() == "sm_90"
    assert sorted(compiled_sources) == ["a", "b"]
    monkeypatch.setattr(nvcc, "find_cuda_tool", find_no_tool)
    run.start_compilations(executor, tmp_path, paths, 90)
    with pytest.raises(OmniQuantError, match="--target sm_80 --precompile"):
        run.start_compilations(executor, tmp_path, paths, 80)


def test_run_needs_only_bundled_packages_and_reports_each_failed_stage(tmp_path, monkeypatch):
    monkeypatch.setenv("OMNIQUANT_CACHE", str(tmp_path / "cache"))
    op, target = OPS[3], find_target("cpu")
    library = compilation.BundleCompiler(tmp_path, target).add_kernel(op, None)
    candidates = [Candidate(library=library, config=None)]
    output_specs = get_output_specs(op, target, [1, 9])
    kernel = KernelEntry(name="edge", op=op, output_specs=output_specs, candidates=candidates)
    (tmp_path / MANIFEST_FILE).write_text(
        make_manifest(edge_case_kernels=[kernel]).model_dump_json()
    )
    # As on a GPU host that has only the bundle and NumPy.
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({list_unbundled_modules()}))"
    )
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")

    def run_check(*flags):
        result = subprocess.run(
            [sys.executable, "-m", "scripts.gpu_check.run", tmp_path, "-o", tmp_path, *flags],
            cwd=Path(__file__).resolve().parents[2],
            env=os.environ | {"TVM_USE_RUNTIME_LIB": "1", "PYTHONPATH": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        return result.returncode, result.stderr

    exit_status, progress = run_check("--stages", "edges", "model")
    assert exit_status == 1, progress
    text = " ".join((tmp_path / "gpu_check.md").read_text().split())
    assert "| edges | correct |" in text
    assert "| model | failed: FileNotFoundError" in text

    exit_status, progress = run_check("--resume", "--stages", "edges", "peer cu*")
    assert exit_status == 1, "the failure of the first run still counts"
    assert "edges" not in progress
    assert "peer cublas: skipped: torch is not installed" in progress
    assert json.loads((tmp_path / "gpu_check.json").read_bytes())["stages"]["edges"]["correct"]
