"""Plots the table as bar charts, with a marker for each of the paper's results."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from omniquant.benchmark.worker import Measurement
from omniquant.utils.atomic import write_file_atomically
from scripts.table3.cases import CaseResult
from scripts.table3.paper import GIB
from scripts.table3.report import format_paper_label, get_device_name, get_published_result

# The axis label, a getter of the measured value, and the field of ``PublishedResult``, if any.
_PANELS: list[tuple[str, Callable[[Measurement], float], str]] = [
    ("Decode, tokens per second", lambda measurement: measurement.decode_tok_s, "decode_tok_s"),
    ("Weights, GiB", lambda measurement: measurement.weight_bytes / GIB, "weight_gib"),
    ("Running memory, GiB", lambda measurement: measurement.running_bytes / GIB, "running_gib"),
    ("First token, ms", lambda measurement: 1000 * measurement.first_token_s, ""),
]
_MARKER: dict[str, Any] = {"marker": "D", "color": "black", "markersize": 4, "linestyle": "none"}


def _get_series_name(result: CaseResult) -> str:
    return result.scheme if result.runner == "embedded" else f"{result.scheme} on {result.runner}"


def write_plot(results: Sequence[CaseResult], path: Path) -> None:
    """Writes an image with one panel for each metric to ``path``."""
    shapes = list(dict.fromkeys(result.shape for result in results))
    series = list(dict.fromkeys(map(_get_series_name, results)))
    bar_width = 0.8 / len(series)
    figure = Figure(figsize=(12, 7), layout="constrained")
    for axes, (label, get_value, field) in zip(figure.subplots(2, 2).flat, _PANELS, strict=True):
        for result in results:
            index = series.index(_get_series_name(result))
            x = shapes.index(result.shape) + (index + 0.5) * bar_width - 0.4
            if result.measurement:
                bar = axes.bar(x, get_value(result.measurement), bar_width, color=f"C{index}")
                axes.bar_label(bar, fmt=lambda value: f"{float(f'{value:.3g}'):g}", size=6)
            else:
                reason = str(result.absence).partition(":")[0]
                transform = axes.get_xaxis_transform()
                axes.text(x, 0.02, reason, transform=transform, rotation=90, ha="center", size=8)
            if published_value := getattr(get_published_result(result), field, None):
                axes.plot(x, published_value, **_MARKER)
        axes.set_xticks(range(len(shapes)), shapes)
        axes.set(ylabel=label, xlim=(-0.5, len(shapes) - 0.5), ylim=(0, None))
    handles: list[Any] = [Patch(color=f"C{i}", label=name) for i, name in enumerate(series)]
    handles.append(Line2D([], [], label=format_paper_label(results), **_MARKER))
    figure.legend(handles=handles, loc="outside lower center", ncols=4)
    figure.suptitle(f"Table 3 on {get_device_name(results)}")
    with write_file_atomically(path) as temporary_path:
        figure.savefig(temporary_path, dpi=110)
