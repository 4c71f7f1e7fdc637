"""Records when each kernel of a decode step runs, with the CUPTI tracing of torch's profiler."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from omniquant.errors import OmniQuantError

TraceEvent = dict[str, Any]
"""An event in Chrome's trace format, with its start "ts" and its duration "dur" in µs."""


def record_trace(run_model: Callable[[], object]) -> list[TraceEvent]:
    """Returns the events of ``run_model()``. CUPTI also sees the kernels that TVM launches."""
    from torch.profiler import ProfilerActivity, profile  # The other functions need no torch.

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        run_model()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trace.json")
        profiler.export_chrome_trace(str(path))
        return list(json.loads(path.read_bytes())["traceEvents"])


def select_last_step(events: Iterable[TraceEvent]) -> list[TraceEvent]:
    """Returns the kernels and copies of the last decode step, in order of completion.

    A step ends with a copy to the host. Times are relative to the end of the previous step.

    Raises:
        OmniQuantError: ``events`` has fewer than two steps.
    """
    device_events = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy")]
    device_events.sort(key=_get_end_time)
    end_indices = [index for index, event in enumerate(device_events) if "DtoH" in event["name"]]
    # A step launches many kernels. Two copies with fewer between them belong to the same step.
    for start, end in reversed(list(pairwise(end_indices))):
        if end - start > 2:
            start_time = _get_end_time(device_events[start])
            step = device_events[start + 1 : end + 1]
            return [event | {"ts": event["ts"] - start_time} for event in step]
    raise OmniQuantError("The trace has no complete decode step; check that CUPTI works here.")


def summarize_step(step: Sequence[TraceEvent]) -> list[dict[str, Any]]:
    """Returns a row for each name in the result of ``select_last_step``.

    Kernels overlap under programmatic dependent launch, so their durations do not add up. A row's
    "total_us" is instead the time from the end of each predecessor to the event's own end, and adds
    up to the step. "gap_us" is the median time from that predecessor's end to the event's start,
    which is negative if they overlap. "duration_us" is the median duration.
    """
    pairs_by_name = defaultdict(list)
    for previous_end_time, event in zip([0, *map(_get_end_time, step)], step, strict=False):
        pairs_by_name[event["name"]].append((event["ts"] - previous_end_time, event["dur"]))
    return [
        {
            "name": name,
            "count": len(pairs),
            "total_us": sum(map(sum, pairs)),
            "gap_us": statistics.median(gap for gap, _ in pairs),
            "duration_us": statistics.median(duration for _, duration in pairs),
        }
        for name, pairs in pairs_by_name.items()
    ]


def _get_end_time(event: TraceEvent) -> float:
    return float(event["ts"] + event["dur"])
