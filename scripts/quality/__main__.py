"""Compares calibration recipes with AutoRound and llama.cpp, on one core or one GPU.

python -m scripts.quality -o quality --data VALID.txt --text WIKITEXT.txt:16 --text WEB.txt:8

A scheme such as w3g64_h16 is compared with AutoRound at that scheme. A type of llama.cpp such as
Q3_K_M is compared with `mixed` at the size of that type. Every method gets the same samples.
"""

import json
import math
import re
import resource
import time
from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer
from tabulate import tabulate

import omniquant
from omniquant.calibration.recipes import get_recipe
from omniquant.errors import OmniQuantError
from omniquant.utils.atomic import write_file_atomically
from omniquant.utils.progress import logger
from omniquant.utils.subprocess_rpc import run_python
from omniquant.utils.toolchain import override_environment
from scripts.cli import run_command
from scripts.quality import autoround, k_quants

_AUTOROUND, _LLAMA_CPP = "autoround", "llama.cpp"
_PEER_SCRIPTS = {_AUTOROUND: autoround.__file__, _LLAMA_CPP: k_quants.__file__}
_GGUF_TYPE = re.compile(r"I?Q\d_\w+")
# As published, `paper` does six times AutoRound's work.
_RECIPE_FLAGS = {"paper": ("--set", "clipping_epochs=10")}


@dataclass(frozen=True)
class Conditions:
    """The options of ``main`` that all rows share."""

    model: str
    data: str
    samples: int
    seq_len: int
    device: str


def time_python(argv: Sequence[object], device: str) -> float:
    """Runs Python with ``argv`` on one core; returns CPU seconds, or on a GPU wall seconds."""

    def read_clock() -> float:
        if device != "cpu":
            return time.perf_counter()
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start_time = read_clock()
    with override_environment(OMP_NUM_THREADS="1"):
        run_python(*argv)
    return read_clock() - start_time


def time_calibration(conditions: Conditions, scheme: str, method: str, directory: Path) -> float:
    """Calibrates into ``directory`` unless an earlier run did, and returns the seconds.

    ``method`` is a peer or a recipe. For a recipe and a type of llama.cpp, llama.cpp must have run.
    """
    seconds_file = directory.with_name(f"{directory.name}.seconds")
    if seconds_file.exists():
        return float(seconds_file.read_text())
    model, data, samples, seq_len, device = astuple(conditions)
    if method in _PEER_SCRIPTS:
        argv = [_PEER_SCRIPTS[method], model, scheme, directory, data, samples, seq_len, device]
    else:
        # Resuming an interrupted run would measure only a part of the time.
        if list(directory.parent.glob(f".{directory.name}.*")) or directory.exists():
            raise OmniQuantError(f"An untimed run has written to {directory}; choose another -o.")
        argv = ["-m", "omniquant", "quantize", model, "-o", directory, "--recipe", method]
        argv += ["--data", data, "--samples", samples, "--seq-len", seq_len, "--device", device]
        if get_recipe(method).self_share:
            argv += ["--set", "self_share=0"]
        argv += _RECIPE_FLAGS.get(method, ())
        if _GGUF_TYPE.fullmatch(scheme):
            size_file = directory.parent / f"{_LLAMA_CPP}-{scheme}" / k_quants.WEIGHT_BYTES_FILE
            argv += ["-q", "mixed", "--max-size", f"{size_file.read_text()}B"]
        else:
            argv += ["-q", scheme]
    logger.info(f"Calibrating {scheme} with {method}.")
    _write_json(seconds_file, seconds := time_python(argv, device))
    return seconds


def _read_json_object(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def _write_json(path: Path, value: object) -> None:
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(value))


def measure_scores(
    conditions: Conditions, directory: Path, text: str, seq_len: int | None
) -> dict[str, float]:
    """Returns the perplexities and the KL divergence of a model on ``text``, "SOURCE:WINDOWS"."""
    cache_file = directory.with_name(f"{directory.name}.scores")
    scores, key = _read_json_object(cache_file), f"{text}:{seq_len}"
    if key not in scores:
        source, _, sample_count = text.rpartition(":")
        evaluation = omniquant.eval(
            directory,
            source,
            windows=int(sample_count),
            seq_len=seq_len,
            baseline=conditions.model,
            device=conditions.device,
        )
        names = ("perplexity", "baseline_perplexity", "kl")
        scores[key] = {name: getattr(evaluation, name) for name in names}
        _write_json(cache_file, scores)
    return dict(scores[key])


def record_conditions(output_directory: Path, conditions: dict[str, str]) -> None:
    """Adds ``conditions``, which map flags to values, to those stored in ``output_directory``.

    Raises:
        OmniQuantError: The stored results were measured with other values, and are not comparable.
    """
    conditions_file = output_directory / "conditions.json"
    recorded = _read_json_object(conditions_file)
    for name, value in conditions.items():
        if recorded.setdefault(name, value) != value:
            raise OmniQuantError(
                f"{output_directory} holds results for --{name} {recorded[name]}; "
                "choose another -o."
            )
    _write_json(conditions_file, recorded)


def _format_scores(scores: dict[str, float], peer_scores: dict[str, float]) -> tuple[str, str]:
    """Returns the perplexity and the KL divergence, each with its loss relative to the peer's."""
    loss, peer_loss = (
        math.log(values["perplexity"] / values["baseline_perplexity"])
        for values in (scores, peer_scores)
    )
    return (
        f"{scores['perplexity']:.2f} ({loss / peer_loss:.2f})",
        f"{scores['kl']:.4f} ({scores['kl'] / peer_scores['kl']:.2f})",
    )


def main(
    output: Annotated[Path, typer.Option("-o", help="The directory for models and results.")],
    data: Annotated[str, typer.Option(help="The calibration text.")],
    texts: Annotated[list[str], typer.Option("--text", help="SOURCE:WINDOWS to score.")],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    schemes: Annotated[list[str] | None, typer.Option("-q")] = None,
    recipes: Annotated[list[str] | None, typer.Option("--recipe")] = None,
    device: str = "cpu",
    samples: Annotated[int, typer.Option(help="The number of calibration samples.")] = 128,
    seq_len: Annotated[int, typer.Option(help="Tokens per calibration sample.")] = 512,
    window_len: Annotated[int | None, typer.Option(help="Tokens per scored window.")] = None,
) -> None:
    """Calibrate with a peer and with each recipe, and print perplexity, KL divergence and time."""
    recipes = recipes or ["fast", "default"]
    conditions = Conditions(model, data, samples, seq_len, device)
    flags = {name.replace("_", "-"): str(value) for name, value in asdict(conditions).items()}
    settings = {f"recipe {name}": f"as {get_recipe(name)}" for name in recipes}
    record_conditions(output, flags | settings)
    rows = []
    for scheme in schemes or ["w3g64_h16"]:
        peer = _LLAMA_CPP if _GGUF_TYPE.fullmatch(scheme) else _AUTOROUND
        for method in (peer, *recipes):
            directory = output / f"{method}-{scheme}"
            seconds = time_calibration(conditions, scheme, method, directory)
            scores = [measure_scores(conditions, directory, text, window_len) for text in texts]
            if method == peer:
                peer_scores, peer_seconds = scores, seconds
            cells = chain.from_iterable(map(_format_scores, scores, peer_scores))
            time_cell = f"{seconds:.0f} ({seconds / peer_seconds:.2f})"
            rows.append([f"`{scheme}`", f"`{method}`", *cells, time_cell])
    header, fp_row = ["Scheme", "Method"], ["Full precision", ""]
    for text, text_scores in zip(texts, scores, strict=True):
        header += [Path(text.rpartition(":")[0]).name, "KL"]
        fp_row += [f"{text_scores['baseline_perplexity']:.2f}", ""]
    print(tabulate([[*fp_row, ""], *rows], [*header, "Seconds"], "github", disable_numparse=True))


if __name__ == "__main__":
    run_command(main)
