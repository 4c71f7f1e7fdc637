"""Formats metrics for the command line and the report. Imports neither torch nor TVM."""

MIN_INDEPENDENT_SAMPLES = 8
"""With fewer samples, a standard error is itself uncertain by more than a quarter."""

SIMULATION_NOTE = "simulated: fake-quantized in PyTorch, because no kernel implements this scheme"


def format_metric(
    value: float | None, stderr: float | None, format_spec: str, separator: str = "±"
) -> str:
    """Returns ``"value ± stderr"``, with both numbers formatted by ``format_spec``.

    The result is the value alone if ``stderr`` is None, and empty if ``value`` is None.
    """
    if value is None:
        return ""
    suffix = "" if stderr is None else f" {separator} {stderr:{format_spec.lstrip('+')}}"
    return f"{value:{format_spec}}{suffix}"


def format_stderr_note(sample_count: int, unit: str = "samples") -> str:
    """Returns why ``sample_count`` independent ``unit`` give no standard error, or ``""``."""
    if sample_count >= MIN_INDEPENDENT_SAMPLES:
        return ""
    return (
        f"Too few independent {unit} for error bars: {sample_count}, "
        f"where at least {MIN_INDEPENDENT_SAMPLES} are needed."
    )
