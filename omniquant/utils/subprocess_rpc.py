"""Runs Python code in a subprocess, so that its imports and crashes stay in that process."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from omniquant.errors import OmniQuantError

# Libraries print to standard output while they are imported, so a response has a prefix.
_RESPONSE_PREFIX = b"omniquant-response:"


class SubprocessError(OmniQuantError):
    """The subprocess crashed or raised. The message is one line, without a hint."""

    def __init__(self, message: str, log: str = "") -> None:
        super().__init__(message)
        self.log = log
        """Everything that the subprocess wrote to standard error."""


def _create_exit_error(exit_status: int, log: str) -> SubprocessError:
    if exit_status < 0:  # The last line is then the end of a native backtrace.
        return SubprocessError(f"it crashed: {signal.strsignal(-exit_status)}", log)
    last_line = log.strip().rpartition("\n")[2]
    return SubprocessError(last_line or f"exit status {exit_status}", log)


def _build_command(executable: str, *argv: object) -> list[str]:
    # -P keeps the working directory, which may hold a model's files, out of sys.path.
    return [executable, "-P", *map(str, argv)]


def run_python(*argv: object, executable: str = sys.executable) -> str:
    """Runs ``executable`` with ``argv`` and returns its standard output.

    Raises:
        SubprocessError: The exit status is not 0. The message is the last line of standard error.
    """
    process = subprocess.run(
        _build_command(executable, *argv),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode:
        raise _create_exit_error(process.returncode, process.stderr)
    return process.stdout


class SubprocessWorker:
    """A context manager for the subprocess ``python -m module``, which calls ``serve_requests``.

    The subprocess serves any number of calls, so its imports are paid once. It starts at the first
    call, and again at the first call after a ``SubprocessError``.
    """

    def __init__(self, module: str) -> None:
        self._command = _build_command(sys.executable, "-m", module)
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._log_file = tempfile.TemporaryFile()
        return self

    def __exit__(self, *_exception_info: object) -> None:
        self._wait_for_exit()
        self._log_file.close()

    def call(self, function: str, *arguments: object) -> Any:
        """Returns ``function(*map(str, arguments))``, which must be serializable as JSON.

        Raises:
            OmniQuantError: ``function`` raised it.
            SubprocessError: The subprocess ended without a response.
        """
        if self._process is None:
            self._log_file.seek(0)
            self._log_file.truncate()
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log_file
            )
        try:
            response = _send_request(self._process, [function, *map(str, arguments)])
        except BaseException:  # For example, KeyboardInterrupt during a long call.
            self._process.kill()
            raise
        if response is None:
            exit_status = self._wait_for_exit()
            self._log_file.seek(0)
            raise _create_exit_error(exit_status, self._log_file.read().decode(errors="replace"))
        if "error" in response:
            raise OmniQuantError(response["error"])
        return response["result"]

    def _wait_for_exit(self) -> int:
        process, self._process = self._process, None
        if process is None:
            return 0
        process.communicate()  # Closes standard input, which ends the subprocess.
        return process.returncode


def _send_request(process: subprocess.Popen[bytes], request: list[str]) -> dict[str, Any] | None:
    """Returns the response, or None if ``process`` ended without one."""
    assert process.stdin is not None
    assert process.stdout is not None
    with suppress(BrokenPipeError):
        process.stdin.write(json.dumps(request).encode() + b"\n")
        process.stdin.flush()
    for line in process.stdout:
        if _RESPONSE_PREFIX in line:
            return json.loads(line.partition(_RESPONSE_PREFIX)[2])
    return None


def call_in_subprocess(module: str, function: str, *arguments: object) -> Any:
    """Returns the result of one ``SubprocessWorker.call`` in a new subprocess of ``module``."""
    with SubprocessWorker(module) as worker:
        return worker.call(function, *arguments)


def serve_requests(*functions: Callable[..., object]) -> None:
    """Serves each request of a ``SubprocessWorker`` with the one of ``functions`` that it names."""
    functions_by_name = {function.__name__: function for function in functions}
    with (
        os.fdopen(os.dup(0), "rb") as requests,
        os.fdopen(os.dup(1), "wb") as responses,
        open(os.devnull, "rb") as empty_input,  # noqa: PTH123
    ):
        # A library must neither consume a request nor wait for an answer to a hidden prompt.
        os.dup2(empty_input.fileno(), 0)
        os.dup2(2, 1)
        for request in requests:
            name, *arguments = json.loads(request)
            try:
                response = {"result": functions_by_name[name](*arguments)}
            except OmniQuantError as error:
                response = {"error": str(error)}
            finally:
                sys.stdout.flush()  # Otherwise buffered text would follow an error in the log.
            responses.write(_RESPONSE_PREFIX + json.dumps(response).encode() + b"\n")
            responses.flush()
