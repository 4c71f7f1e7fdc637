"""The input loop of ``omniquant chat``, on a scripted engine."""

import io
import os
import pty
import re
import select
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import omniquant
from omniquant.cli.chat_session import ChatSession
from omniquant.runtime.chat import Conversation
from omniquant.runtime.loading import Model
from tests.runtime.scripted_engine import ScriptedEngine

TIMEOUT_SECONDS = 120
RUN_ON_CONTROLLING_TERMINAL = """
import fcntl, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
from omniquant.utils.toolchain import load_tvm_without_torch
load_tvm_without_torch()
from omniquant.cli import main
from omniquant.runtime.loading import Model
from tests.runtime.scripted_engine import ScriptedEngine
Model.load_engine = lambda *_: ScriptedEngine(step_seconds=0.05)
main()
"""


@pytest.fixture
def run_piped(checkpoint, monkeypatch):
    """Returns a function from the bytes of standard input to the exit status and the prompts."""
    monkeypatch.setattr(Model, "load_engine", lambda *_: ScriptedEngine())

    def run_session(content):
        monkeypatch.setattr(
            sys, "stdin", io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="\n")
        )
        conversation = Conversation(checkpoint, max_tokens=20)
        exit_status = ChatSession(conversation).run(None)
        messages = conversation.messages
        return exit_status, [entry["content"] for entry in messages if entry["role"] != "assistant"]

    return run_session


@pytest.mark.parametrize(
    ("line", "message"),
    [(b"word " * 3000, "longer than the context"), (b"caf\xe9", "not valid UTF-8")],
    ids=["too_long", "latin_1"],
)
def test_invalid_piped_line_does_not_drop_later_turns(run_piped, capsys, line, message):
    assert run_piped(b"One\n" + line + b"\nTwo\n") == (1, ["One", "Two"])
    (error_line,) = re.findall("error.*", capsys.readouterr().err)
    assert re.match(f"error: line 2: .*{message}", error_line)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_piped_turns_ignore_a_byte_order_mark_and_the_newline_style(run_piped, newline):
    content = newline.join(["Café", "", "/etc is what?"]).encode("utf-8-sig")
    assert run_piped(content) == (0, ["Café", "/etc is what?"])


def test_piped_utf16_is_rejected_on_every_line(run_piped):
    assert run_piped("One\r\nTwo\r\n".encode("utf-16")) == (1, [])


def test_piped_commands_set_the_system_prompt_and_clear_the_history(run_piped, capsys):
    content = b"One\n/system Be  brief.\n/reset\n/system\nTwo\n/stats\n/exit\nThree\n"
    assert run_piped(content) == (0, ["Be  brief.", "Two"])
    assert re.search(r"Be  brief.\n.*\ncontext: [1-9]\d+ of 2048 tokens", capsys.readouterr().err)


def test_reply_is_printed_to_an_ascii_stream(run_piped, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run_piped(b"One\n") == (0, ["One"])
    assert b"\\ufffd" in stream.buffer.getvalue()


def test_reply_cannot_send_control_sequences_to_a_terminal(run_piped, monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.StringIO())
    stream.isatty = lambda: True
    monkeypatch.setattr("omniquant.runtime.chat.Detokenizer.flush", lambda _: "\x1b[2J")
    run_piped(b"One\n")
    assert stream.getvalue().endswith("\\x1b[2J\n")


def test_second_interrupt_discards_the_turn_but_not_the_session(checkpoint, monkeypatch):
    def read_inputs():
        yield "One"
        with monkeypatch.context() as patch:
            patch.setattr(
                time, "sleep", lambda _: [signal.raise_signal(signal.SIGINT) for _ in range(2)]
            )
            yield "Two"
        yield "Three"

    monkeypatch.setattr(Model, "load_engine", lambda *_: ScriptedEngine())
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    monkeypatch.setattr("omniquant.cli.chat_session._read_terminal_inputs", read_inputs)
    conversation = Conversation(checkpoint, max_tokens=2)
    assert ChatSession(conversation).run(None) == 0
    assert [message["content"] for message in conversation.messages[::2]] == ["One", "Three"]


class Terminal:
    """The master side of a pseudoterminal."""

    def __init__(self, descriptor):
        self.descriptor, self.unread_output = descriptor, b""

    def wait_for_output(self, pattern):
        while not (match := re.search(pattern, self.unread_output)):
            assert select.select([self.descriptor], [], [], TIMEOUT_SECONDS)[0], self.unread_output
            self.unread_output += os.read(self.descriptor, 65536)
        self.unread_output = self.unread_output[match.end() :]
        return match

    def enter_keys(self, keys):
        self.wait_for_output(rb"\x1b\[\?2004h")  # Each prompt enables bracketed paste.
        os.write(self.descriptor, keys)


def test_terminal_has_editing_history_commands_and_interruptible_replies(checkpoint, tmp_path):
    master, slave = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-c", RUN_ON_CONTROLLING_TERMINAL, "chat", checkpoint],
        stdin=slave,
        stdout=slave,
        stderr=slave,
        start_new_session=True,
        cwd=Path(omniquant.__file__).parents[1],
        env=os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "HOME": str(tmp_path)},
    )
    os.close(slave)
    terminal = Terminal(master)
    try:
        terminal.enter_keys(b"help\x01/\r")  # Ctrl-A moves to the start of the line.
        terminal.wait_for_output(rb"/stats +Show")
        terminal.enter_keys(b"\x1b[A\r")  # The Up key.
        terminal.wait_for_output(rb"/stats +Show")
        terminal.enter_keys(b"/hlep\r")
        terminal.wait_for_output(rb"error: Unknown command /hlep")
        terminal.enter_keys(b"discarded\x03")
        terminal.enter_keys(b"/system One\x1b\rTwo\r")  # Alt-Enter.
        terminal.enter_keys(b"/system\r")
        terminal.wait_for_output(rb"\x1b\[\?2004l[^O]*One\r\nTwo\r\n")
        token_counts = []
        for _ in range(2):
            terminal.enter_keys(b"Hello\r")
            terminal.wait_for_output(rb"\x1b\[\?2004l[^\x1b]{8}")  # The reply has started.
            os.write(master, b"\x03")
            terminal.wait_for_output(rb"tokens, interrupted")
            terminal.enter_keys(b"/stats\r")
            token_counts.append(int(terminal.wait_for_output(rb"context: (\d+) of")[1]))
        assert token_counts[1] > token_counts[0] + 10
        terminal.enter_keys(b"\x04")
        assert process.wait(TIMEOUT_SECONDS) == 0
        assert not list(tmp_path.rglob("*history*"))
    finally:
        process.kill()
        process.wait()
        os.close(master)
