import os

import pytest

from omniquant.errors import OmniQuantError
from omniquant.utils.subprocess_rpc import SubprocessError, SubprocessWorker, call_in_subprocess

SERVER_SOURCE = """
import atexit, os, sys
from omniquant.errors import OmniQuantError
from omniquant.utils.subprocess_rpc import serve_requests

def get_process_id(): return os.getpid()
def echo(*arguments): print("noise" * 50_000); return [*arguments, sys.stdin.read()]
def reject(): raise OmniQuantError("bad input")
def fail(): print("progress"); raise RuntimeError("the cause")
def crash(): os.kill(os.getpid(), 11)
def crash_at_exit(): atexit.register(crash); return "result"

print("noise without a line break", end="", flush=True)
serve_requests(get_process_id, echo, reject, fail, crash, crash_at_exit)
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "rpc_server.py").write_text(SERVER_SOURCE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    return "rpc_server"


def test_worker_serves_many_calls_in_one_process(module):
    with SubprocessWorker(module) as worker:
        process_id = worker.call("get_process_id")
        assert worker.call("echo", "a\nb", "é", 3) == ["a\nb", "é", "3", ""]
        with pytest.raises(OmniQuantError, match=r"^bad input$"):
            worker.call("reject")
        assert worker.call("get_process_id") == process_id
    with pytest.raises(ProcessLookupError):
        os.kill(process_id, 0)


def test_worker_reports_failure_and_restarts(module):
    with SubprocessWorker(module) as worker:
        with pytest.raises(SubprocessError, match=r"^RuntimeError: the cause$") as error_info:
            worker.call("fail")
        assert error_info.value.log.startswith("progress\nTraceback")
        with pytest.raises(SubprocessError, match="it crashed: Segm") as error_info:
            worker.call("crash")
        assert error_info.value.log == ""
        assert worker.call("echo") == [""]


def test_call_in_subprocess_ignores_crash_after_response(module):
    assert call_in_subprocess(module, "crash_at_exit") == "result"


def test_call_in_subprocess_reports_failed_import():
    with pytest.raises(SubprocessError, match="No module named absent_module"):
        call_in_subprocess("absent_module", "function")
