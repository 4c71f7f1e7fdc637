import io
import logging
import threading

import pytest
from rich.console import Console

from omniquant.utils import progress
from omniquant.utils.progress import ProgressTimer, format_duration, show_activity, track_progress


@pytest.fixture
def advance_clock(monkeypatch):
    """A function that adds seconds to the module's clock, which otherwise stands still."""
    now = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    return lambda seconds: now.__setitem__(0, now[0] + seconds)


@pytest.fixture
def wait_for_message(monkeypatch):
    """A function that blocks until a message that starts with its argument has been logged."""
    monkeypatch.setattr(progress, "_HEARTBEAT_SECONDS", 0.005)
    messages, changed = [], threading.Condition()

    class RecordingHandler(logging.Handler):
        def emit(self, record):
            with changed:
                messages.append(record.getMessage())
                changed.notify_all()

    def wait_for_prefix(prefix):
        with changed:
            assert changed.wait_for(lambda: any(m.startswith(prefix) for m in messages), 30)

    monkeypatch.setattr(
        progress.logger, "handlers", [*progress.logger.handlers, RecordingHandler()]
    )
    return wait_for_prefix


@pytest.mark.parametrize(
    ("seconds", "expected"), [(0.2, "0 s"), (119, "119 s"), (840, "14 min"), (9000, "2.5 h")]
)
def test_format_duration_selects_the_unit(seconds, expected):
    assert format_duration(seconds) == expected


def test_progress_timer_revises_the_time_left(advance_clock):
    timer = ProgressTimer(4)
    assert timer.format_times() == "0 s elapsed"
    advance_clock(10)
    timer.advance()
    assert timer.format_times() == "10 s elapsed, about 30 s left"
    advance_clock(170)
    timer.advance()
    assert timer.format_times() == "3 min elapsed, about 3 min left"
    timer.advance(2)
    assert timer.format_times() == "3 min elapsed"


def test_track_progress_logs_during_a_long_step_without_a_terminal(wait_for_message, capsys):
    thread_count = threading.active_count()
    for index in track_progress(range(3), "Scoring"):
        wait_for_message(f"Scoring: {index}/3, ")
    lines = capsys.readouterr().err.splitlines()
    assert any(line.startswith("Scoring: 1/3") and line.endswith(" left") for line in lines)
    assert lines[-1].startswith("Scoring: 3/3, ")
    assert threading.active_count() == thread_count


def test_track_progress_logs_one_line_for_fast_steps(advance_clock, capsys):
    assert list(track_progress(iter(range(1000)), "Scoring")) == list(range(1000))
    assert capsys.readouterr().err == "Scoring: 1000, 0 s elapsed\n"


def test_show_activity_logs_while_it_runs_without_a_terminal(wait_for_message, capsys):
    with show_activity("Compiling"):
        wait_for_message("Compiling: ")
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "Compiling..."
    assert lines[-1].startswith("Compiling: done, ")


def test_show_activity_stops_its_thread_after_an_exception(capsys):
    thread_count = threading.active_count()
    with pytest.raises(KeyError), show_activity("Compiling"):
        raise KeyError
    assert capsys.readouterr().err == "Compiling...\n"
    assert threading.active_count() == thread_count


def test_progress_nests_live_displays_and_keeps_brackets_on_a_terminal(monkeypatch):
    output = io.StringIO()
    terminal = Console(file=output, force_terminal=True, _environ={"TERM": "xterm"}, markup=False)
    monkeypatch.setattr(progress, "console", terminal)
    assert list(track_progress(range(2), "Reading [/data]")) == [0, 1]
    with show_activity("Compiling"):
        assert list(track_progress(range(2), "Converting")) == [0, 1]
    assert "Reading [/data]" in output.getvalue()
    assert "━" in output.getvalue()
