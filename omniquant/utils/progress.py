"""Progress reports and the logger. They go to standard error, so that results can be piped.

A terminal gets a live display. A file or a pipe, as under ``nohup`` or Slurm, gets plain lines: one
whenever nothing has been logged for ``_HEARTBEAT_SECONDS``, and one at the end.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

Item = TypeVar("Item")

_HEARTBEAT_SECONDS = 30.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints through ``console``, so that a message appears above any live progress bar."""

    last_message_time = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        self.last_message_time = monotonic()
        console.print(self.format(record))


_handler = _ConsoleHandler()
logger = logging.getLogger("omniquant")
logger.setLevel(logging.INFO)
logger.addHandler(_handler)
logger.propagate = False  # MLC-LLM and lm-eval give the root logger handlers of their own.


class ProgressTimer:
    """Measures the time since its creation, and extrapolates it over ``total`` equal steps."""

    def __init__(self, total: int | None = None) -> None:
        self.total = total
        self.completed = 0
        self.seconds_per_step = 0.0
        """The mean over the completed steps."""
        self._start_time = monotonic()

    def advance(self, step_count: int = 1) -> None:
        """Records that ``step_count`` more steps have just ended."""
        self.completed += step_count
        self.seconds_per_step = (monotonic() - self._start_time) / self.completed

    def format_times(self) -> str:
        """Returns text such as ``"2 min elapsed, about 14 min left"``.

        The time left is omitted before the first step ends, after the last, or without a total.
        """
        text = f"{format_duration(monotonic() - self._start_time)} elapsed"
        if self.total is not None and 0 < self.completed < self.total:
            seconds_left = self.seconds_per_step * (self.total - self.completed)
            text += f", about {format_duration(seconds_left)} left"
        return text


def format_duration(seconds: float) -> str:
    """Returns ``seconds`` as text such as ``"45 s"``, ``"14 min"`` or ``"2.5 h"``."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def track_progress(
    items: Iterable[Item], description: str, total: int | None = None
) -> Iterator[Item]:
    """Yields ``items``, and reports their count and the time left under the label ``description``.

    ``total`` is the number of items, and defaults to ``len(items)`` where that is defined.
    """
    if _has_live_display():
        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
        with Progress(*columns, console=console, redirect_stdout=False) as progress:
            yield from progress.track(items, total=total, description=escape(description))
        return
    timer = ProgressTimer(len(items) if total is None and isinstance(items, Sized) else total)

    def format_status() -> str:
        count = timer.completed if timer.total is None else f"{timer.completed}/{timer.total}"
        return f"{description}: {count}, {timer.format_times()}"

    with _log_heartbeats(format_status):
        for item in items:
            yield item
            timer.advance()
    logger.info(format_status())


@contextmanager
def show_activity(description: str) -> Iterator[None]:
    """Reports the elapsed time of work that has no countable steps, such as a compilation.

    ``description`` is logged at the start. The time is logged at the end, unless the work raises.
    """
    timer = ProgressTimer()
    logger.info(f"{description}...")
    if _has_live_display():
        columns = SpinnerColumn(), TimeElapsedColumn()
        with Progress(*columns, console=console, redirect_stdout=False, transient=True) as progress:
            progress.add_task(description, total=None)
            yield
    else:
        with _log_heartbeats(lambda: f"{description}: {timer.format_times()}"):
            yield
    logger.info(f"{description}: done, {timer.format_times()}")


def _has_live_display() -> bool:
    return console.is_interactive or console.is_jupyter


@contextmanager
def _log_heartbeats(format_status: Callable[[], str]) -> Iterator[None]:
    """Logs ``format_status()`` from a thread, so that a single long step is not silent either."""
    stopped = threading.Event()

    def log_until_stopped() -> None:
        timeout = _HEARTBEAT_SECONDS
        while not stopped.wait(timeout):
            timeout = _handler.last_message_time + _HEARTBEAT_SECONDS - monotonic()
            if timeout <= 0:
                logger.info(format_status())
                timeout = _HEARTBEAT_SECONDS

    thread = threading.Thread(target=log_until_stopped, name="omniquant-progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()
