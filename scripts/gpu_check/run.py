"""Checks and times the kernels on this host's GPU."""

import argparse  # The bundle does not include typer.
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import psutil

from omniquant.benchmark.tuning_database import save_gpu_entry
from omniquant.errors import OmniQuantError
from omniquant.utils.atomic import write_file_atomically
from scripts.gpu_check import nvcc, report
from scripts.gpu_check.manifest import CUBIN_DIRECTORY, BundleManifest
from scripts.gpu_check.schedule import (
    SANITIZER,
    TORCH_STAGES,
    Stage,
    list_first_stages,
    list_later_stages,
)
from tvm_schedules.cuda import config_store
from tvm_schedules.cuda.config import KernelConfig

# A stage's timeout, as a fraction of --seconds, so that later stages still run if one hangs.
_STAGE_TIMEOUT_FRACTION = 0.4
_OUT_OF_TIME = "--seconds had elapsed"


def _hide_torch(stub_directory: Path) -> str:
    """Returns a PYTHONPATH without torch, whose import by TVM would slow down every stage."""
    (stub_directory / "torch.py").write_text("raise ImportError('hidden')", encoding="utf-8")
    return os.pathsep.join(filter(None, [str(stub_directory), os.environ.get("PYTHONPATH")]))


def run_stage(
    options: argparse.Namespace, stage: Stage, remaining_seconds: float
) -> dict[str, Any]:
    """Runs ``stage`` in a subprocess, for at most ``remaining_seconds``.

    Returns:
        The stage's result. On failure, "failure" holds the cause and "log" the end of its output.
        If the stage could not run or finish on this host, "skipped" holds the reason.
    """
    if remaining_seconds < 1:
        return {"skipped": _OUT_OF_TIME}
    timeout = min(remaining_seconds, _STAGE_TIMEOUT_FRACTION * options.seconds)
    with tempfile.TemporaryDirectory() as directory:
        result_file, log_file = Path(directory, "result.json"), Path(directory, "log")
        arguments = stage.command.split()
        command = [*stage.wrapper, sys.executable, "-m", "scripts.gpu_check.stages"]
        command += [str(options.bundle_directory), str(result_file)]
        command += ["jit" if options.jit else "packed", *arguments]
        # The files of a stage that is killed are deleted with ``directory``.
        environment = os.environ | {"TMPDIR": directory}
        if arguments[0] not in TORCH_STAGES:
            environment["PYTHONPATH"] = _hide_torch(Path(directory))
        with log_file.open("wb") as log:
            process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)
        try:
            exit_status = process.wait(timeout)
        except psutil.TimeoutExpired:
            _kill_processes([*process.children(recursive=True), process])
            exit_status = None
        if exit_status == 0:
            return json.loads(result_file.read_bytes())
        output = log_file.read_text(errors="replace").strip()
    if exit_status is not None:
        outcome = {"failure": output.rpartition("\n")[2][:300] or f"exit status {exit_status}"}
    elif timeout < remaining_seconds:
        outcome = {"failure": f"timed out after {timeout:.0f} s"}
    else:
        outcome = {"skipped": _OUT_OF_TIME}
    return outcome | {"log": output[-8000:]}


def _kill_processes(processes: Sequence[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)


def start_compilations(
    executor: Executor, bundle_directory: Path, source_paths: Sequence[Path], sm_version: int
) -> None:
    """Submits to ``executor`` each of ``source_paths`` that has no cubin for ``sm_version``.

    A stage waits only for the cubins that it loads. It also repeats and reports a failed one.

    Raises:
        OmniQuantError: A cubin is missing, and so is nvcc.
    """
    architecture = f"sm_{sm_version}"
    for path in source_paths:
        source = (bundle_directory / path).read_text(encoding="utf-8")
        arguments = source, architecture, bundle_directory / CUBIN_DIRECTORY
        if nvcc.get_cubin_path(*arguments).is_file():
            continue
        try:
            nvcc.find_cuda_tool("nvcc")
        except OmniQuantError:
            raise OmniQuantError(
                f"nvcc is not on PATH; add it, or pack with --target {architecture} --precompile."
            ) from None
        executor.submit(nvcc.compile_cubin, *arguments)


def save_best_configs(results: dict[str, Any], path: Path) -> None:
    """Saves the fastest config of each matrix in ``results`` to the tuning database ``path``."""
    configs = {
        matrix["shape"]: KernelConfig.from_dict(matrix["best"]["tuning"])
        for result in results.values()
        for matrix in result.get("matrices", {}).values()
        if matrix["best"] and matrix["best"]["tuning"]
    }
    if configs:
        gpu = results["card"]
        entry = config_store.GpuEntry(gpu["name"], gpu["multiprocessors"], configs)
        save_gpu_entry(gpu["architecture"], entry, path)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("gpu_check.pyz", description=__doc__)
    parser.add_argument("bundle_directory", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu_check"), help="a directory")
    parser.add_argument("--sanitize", action="store_true", help=f"also run {SANITIZER}")
    parser.add_argument("--seconds", type=float, default=540, help="the timeout of the whole run")
    parser.add_argument(
        "--stages", nargs="+", metavar="PATTERN", help="run only these, such as 'decode *'"
    )
    parser.add_argument(
        "--resume", action="store_true", help="keep the finished stages in the output directory"
    )
    parser.add_argument("--jit", action="store_true", help="let TVM compile the embedded source")
    return parser.parse_args()


def _select_stages(options: argparse.Namespace, manifest: BundleManifest) -> list[list[Stage]]:
    """Returns the first and the later stages that match ``options.stages``."""
    groups = list_first_stages(manifest), list(list_later_stages(manifest, options.sanitize))
    names = [stage.name for group in groups for stage in group]
    selected_names = set()
    for pattern in options.stages or ["*"]:
        if not (matches := {name for name in names if fnmatchcase(name, pattern)}):
            raise OmniQuantError(f"No stage matches {pattern!r}; choose from {', '.join(names)}.")
        selected_names |= matches
    return [[stage for stage in group if stage.name in selected_names] for group in groups]


def _save_results(manifest: BundleManifest, results: dict[str, Any], directory: Path) -> None:
    for result in results.values():
        if trace := result.pop("trace", None):
            with write_file_atomically(directory / "timeline.json") as path:
                path.write_text(json.dumps({"traceEvents": trace}), encoding="utf-8")
    report.write_report(manifest, results, directory)
    save_best_configs(results, directory / "cards.json")


def run_check(options: argparse.Namespace, executor: Executor) -> bool:
    """Runs the stages that ``options`` selects, and returns whether the check has passed.

    nvcc runs in ``executor``. The later stages' sources wait until decoding has been timed, because
    its speed depends on the host's latency.
    """
    if options.sanitize and not shutil.which(SANITIZER):
        raise OmniQuantError(f"{SANITIZER} is not on PATH; add it, or omit --sanitize.")
    start_time = time.monotonic()
    manifest = BundleManifest.read(options.bundle_directory)
    stage_groups = _select_stages(options, manifest)
    card = run_stage(options, Stage("card"), options.seconds)
    if "name" not in card:
        raise OmniQuantError(f"Cannot open the device: {card.get('log') or card}")
    results = report.read_results(options.output) if options.resume else {}
    card["manifest_sha256"] = hashlib.sha256(manifest.model_dump_json().encode()).hexdigest()
    if results.setdefault("card", card) != card:
        raise OmniQuantError(f"{options.output} is from another GPU or bundle; omit --resume.")

    options.output.mkdir(parents=True, exist_ok=True)
    source_groups = manifest.first_sources, manifest.later_sources
    for stages, sources in zip(stage_groups, source_groups, strict=True):
        if sources and not options.jit:
            start_compilations(executor, options.bundle_directory, sources, card["architecture"])
        for stage in stages:
            if stage.name in results and not results[stage.name].keys() & {"failure", "skipped"}:
                continue
            result = run_stage(options, stage, start_time + options.seconds - time.monotonic())
            elapsed_seconds = round(time.monotonic() - start_time)
            results[stage.name] = result | {"finished_at_s": elapsed_seconds}
            print(
                f"[{elapsed_seconds} s] {stage.name}: {report.format_status(result)}",
                file=sys.stderr,
            )
            # Written after every stage, in case the run is killed.
            _save_results(manifest, results, options.output)
    print(report.format_markdown(manifest, results))
    return report.has_passed(results)


def main() -> None:
    """Runs the check, and exits with status 1 unless it passes."""
    options, executor = _parse_options(), ThreadPoolExecutor(os.cpu_count())
    try:
        sys.exit(0 if run_check(options, executor) else 1)
    except OmniQuantError as error:
        sys.exit(f"error: {error}")
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        _kill_processes(psutil.Process().children(recursive=True))


if __name__ == "__main__":
    main()
