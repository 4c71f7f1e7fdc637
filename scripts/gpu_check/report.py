"""Writes the check's results as JSON and Markdown, and compares them with the speed targets."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate

from omniquant.utils.atomic import write_file_atomically
from scripts.gpu_check.manifest import BundleManifest
from scripts.gpu_check.schedule import HUMMING_BASELINES
from scripts.table3 import paper

Results = Mapping[str, Mapping[str, Any]]
"""The result of each stage, by the stage's name."""

# The decode speedup over fp16, the decode speed on an H100, and the single-token speedup over the
# fastest 4-bit baseline.
_SPEED_TARGETS = {"w4g128": (2.6, 620, 1.0), "w3g128": (3.1, 750, 1.2), "w2g128": (3.7, 900, 1.5)}
_MAX_BATCH_SLOWDOWN = 1.3
# On sm_90 and sm_100, cuBLAS has faster instructions than mma.
_MIN_PREFILL_SPEEDUP, _MIN_DATACENTER_PREFILL_SPEEDUP = 0.9, 0.6
_MAX_CALIBRATION_MINUTES = 20
_INT4_BASELINES = ("tinygemm", "gemlite", "humming-w4")
_JSON_FILE = "gpu_check.json"
_BLOCK_MATRICES = ("qkv", "output", "gate_up", "down")
_DECODE, _BATCH, _PREFILL = range(3)

_format_table = partial(tabulate, tablefmt="github", disable_numparse=True)


@dataclass(frozen=True)
class Ratio:
    """A measured value and its target. The field names are keys of gpu_check.json."""

    scheme: str
    quantity: str
    value: float | None
    target: float
    at_most: bool = False
    """Whether ``target`` is an upper bound, rather than a lower one."""

    @property
    def verdict(self) -> str:
        """One of "met", "missed" and "not measured"."""
        if self.value is None:
            return "not measured"
        is_met = self.value <= self.target if self.at_most else self.value >= self.target
        return "met" if is_met else "missed"


def format_status(result: Mapping[str, Any]) -> str:
    """Returns a one-line summary of a stage's ``result``."""
    if "failure" in result:
        return f"failed: {result['failure']}"
    if "skipped" in result:
        return f"skipped: {result['skipped']}"
    if "decode_tok_s" in result:
        return f"{result['decode_tok_s']:.1f} tok/s"
    return {True: "correct", False: "WRONG", None: "done"}[result.get("correct")]


def has_passed(results: Results) -> bool:
    """Returns whether no stage failed or was wrong, and no first stage was skipped.

    Baselines, the timeline and speed do not count, because they depend on other software.
    """
    return all(
        "failure" not in result
        and result.get("correct", True)
        and not ("skipped" in result and name.startswith(("edges", "model", "decode")))
        for name, result in results.items()
        if not name.startswith(("peer", "timeline"))
    )


def _collect_kernel_seconds(results: Results) -> dict[str, dict[str, list[float]]]:
    """Returns the time at each token count, by scheme or baseline and then by matrix."""
    seconds = {}
    for stage_name, result in results.items():
        name = stage_name.partition(" ")[2]
        if "seconds" in result:
            seconds[name] = result["seconds"]
        elif "matrices" in result and result["correct"]:
            matrices = result["matrices"].items()
            seconds[name] = {role: matrix["candidates"][0]["seconds"] for role, matrix in matrices}
            if any(len(matrix["candidates"]) > 1 for _, matrix in matrices):
                seconds[f"{name} tuned"] = {
                    role: matrix["best"]["seconds"] for role, matrix in matrices
                }
    return seconds


def _divide(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def compute_ratios(manifest: BundleManifest, results: Results) -> Iterator[Ratio]:
    """Yields every quantity that has a target, with a value of None if it was not measured."""
    seconds = _collect_kernel_seconds(results)
    _, batch_tokens, prefill_tokens = manifest.timed_token_counts

    def get_block_seconds(name: str, variant: int) -> float | None:
        times = seconds.get(name)
        return sum(times[role][variant] for role in _BLOCK_MATRICES) if times else None

    def get_model_metric(scheme: str, key: str) -> float | None:
        return results.get(f"decode {scheme}", {}).get(key)

    baseline_times = (get_block_seconds(name, _DECODE) for name in _INT4_BASELINES)
    baseline_seconds = min(filter(None, baseline_times), default=None)
    cublas_seconds = get_block_seconds("cublas", _PREFILL)
    fp16_speed = get_model_metric("fp16", "decode_tok_s")
    has_faster_cublas = results.get("card", {}).get("architecture", 0) // 10 in (9, 10)
    for scheme in manifest.schemes:
        if published := paper.RESULTS.get((manifest.shape, scheme)):
            running_gib = _divide(get_model_metric(scheme, "running_bytes"), paper.GIB)
            yield Ratio(scheme, "running memory, GiB", running_gib, published.running_gib, True)
        if scheme not in _SPEED_TARGETS:
            continue
        min_speedup, h100_speed, min_baseline_speedup = _SPEED_TARGETS[scheme]
        speed = get_model_metric(scheme, "decode_tok_s")
        yield Ratio(scheme, "decode speed over fp16", _divide(speed, fp16_speed), min_speedup)
        yield Ratio(scheme, "decode tok/s, the aim on an H100", speed, h100_speed)
        humming_seconds = get_block_seconds(HUMMING_BASELINES[scheme], _DECODE)
        for name in [scheme, *([f"{scheme} tuned"] if f"{scheme} tuned" in seconds else [])]:
            decode_seconds = get_block_seconds(name, _DECODE)
            yield Ratio(
                name,
                "1 token, speed over Humming at the same width",
                _divide(humming_seconds, decode_seconds),
                1.0,
            )
            yield Ratio(
                name,
                "1 token, speed over the fastest W4 baseline",
                _divide(baseline_seconds, decode_seconds),
                min_baseline_speedup,
            )
            yield Ratio(
                name,
                f"{batch_tokens} tokens, time over 1",
                _divide(get_block_seconds(name, _BATCH), decode_seconds),
                _MAX_BATCH_SLOWDOWN,
                at_most=True,
            )
            yield Ratio(
                name,
                f"{prefill_tokens} tokens, speed over cuBLAS",
                _divide(cublas_seconds, get_block_seconds(name, _PREFILL)),
                _MIN_DATACENTER_PREFILL_SPEEDUP if has_faster_cublas else _MIN_PREFILL_SPEEDUP,
            )
    if manifest.calibration:
        minutes = results.get("calibration", {}).get("minutes")
        yield Ratio(
            "", "calibration, extrapolated minutes", minutes, _MAX_CALIBRATION_MINUTES, True
        )


def _list_candidate_rows(results: Results) -> Iterator[tuple[str, ...]]:
    """Yields the one-token times of every config, which compares the kinds of kernel."""
    for stage_name, result in results.items():
        for role, matrix in result.get("matrices", {}).items():
            times = (
                f"{1e6 * candidate['seconds'][_DECODE]:.1f}" if candidate["seconds"] else "WRONG"
                for candidate in matrix["candidates"]
            )
            yield stage_name.partition(" ")[2], role, " / ".join(times)


def _format_later_sections(results: Results) -> Iterator[str]:
    """Yields the headings and tables of the later stages that have a result."""
    if rows := list(_list_candidate_rows(results)):
        yield "## Configurations, µs at 1 token"
        yield _format_table(rows, ["Scheme", "Matrix", "The default / the alternatives"])
    for name, result in results.items():
        if "kernels" in result:
            keys = "total_us", "gap_us", "duration_us"
            rows = [
                (row["name"], str(row["count"]), *(f"{row[key]:.1f}" for key in keys))
                for row in result["kernels"]
            ]
            yield f"## One traced decode step at {name.partition(' ')[2]}, µs"
            yield (
                "The total runs from the end of each predecessor to the kernel's own end. The gap "
                "runs to its start, and is negative if they overlap. Tracing adds overhead."
            )
            yield _format_table(rows, ["Kernel", "Count", "Total", "Median gap", "Median duration"])
        if "phases" in result:
            rows = [
                (phase, *(f"{seconds:.1f}" for seconds in times))
                for phase, times in result["phases"].items()
            ]
            yield "## Calibration with the default recipe, seconds"
            yield _format_table(rows, ["Phase", "Two blocks", "Extrapolated"])


def format_markdown(manifest: BundleManifest, results: Results) -> str:
    """Returns the content of gpu_check.md."""
    stage_rows = [
        (name, format_status(result)) for name, result in results.items() if name != "card"
    ]
    target_rows = [
        (
            ratio.scheme,
            ratio.quantity,
            "" if ratio.value is None else f"{ratio.value:.2f}",
            f"{'at most' if ratio.at_most else 'at least'} {ratio.target}",
            ratio.verdict,
        )
        for ratio in compute_ratios(manifest, results)
    ]
    model_rows = [
        (
            result.get("shape", manifest.shape),
            result["scheme"],
            str(result["prompt_tokens"]),
            *(f"{result[key] / paper.GIB:.2f}" for key in ("weight_bytes", "running_bytes")),
            *(f"{result[key]:.1f}" for key in ("decode_tok_s", "prefill_tok_s")),
        )
        for result in results.values()
        if "decode_tok_s" in result
    ]
    seconds = _collect_kernel_seconds(results)
    roles = list(next(iter(seconds.values()), ()))
    matrix_rows = [
        (name, *(" / ".join(f"{1e6 * time:.1f}" for time in times[role]) for role in roles))
        for name, times in seconds.items()
    ]
    sections = [
        f"# GPU check of {manifest.shape} on {results['card']['name']}",
        "## Stages",
        _format_table(stage_rows, ["Stage", "Result"]),
        "## Targets",
        "The targets are for llama-7b on a GPU. Kernel ratios sum the four matmuls of a block. "
        "OmniQuant's kernels include the fused norm, gate and residual; the baselines do not.",
        _format_table(target_rows, ["Scheme", "Quantity", "Value", "Target", "Verdict"]),
        f"## Whole model, {manifest.generated_tokens} generated tokens",
        _format_table(
            model_rows,
            [
                "Shape",
                "Scheme",
                "Prompt",
                "Weights, GiB",
                "Running, GiB",
                "Decode, tok/s",
                "Prefill, tok/s",
            ],
        ),
        f"## Single matrices, µs at {' / '.join(map(str, manifest.timed_token_counts))} tokens",
        _format_table(matrix_rows, ["Kernel", *roles]),
        *_format_later_sections(results),
    ]
    return "\n\n".join(sections) + "\n"


def read_results(output_directory: Path) -> dict[str, Any]:
    """Returns the results that ``write_report`` wrote to ``output_directory``, if any."""
    path = output_directory / _JSON_FILE
    return json.loads(path.read_bytes())["stages"] if path.is_file() else {}


def write_report(manifest: BundleManifest, results: Results, output_directory: Path) -> None:
    """Writes gpu_check.json and gpu_check.md into ``output_directory``."""
    ratios = compute_ratios(manifest, results)
    content = {
        "card": results["card"]["name"],
        "shape": manifest.shape,
        "passed": has_passed(results),
        "timed_tokens": manifest.timed_token_counts,
        "ratios": [asdict(ratio) | {"verdict": ratio.verdict} for ratio in ratios],
        "stages": results,
    }
    with write_file_atomically(output_directory / _JSON_FILE) as path:
        path.write_text(json.dumps(content, indent=1), encoding="utf-8")
    with write_file_atomically(output_directory / "gpu_check.md") as path:
        path.write_text(format_markdown(manifest, results), encoding="utf-8")
