"""The input loop of ``omniquant chat``, for a terminal and for piped turns."""

from __future__ import annotations

import io
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING

from omniquant.errors import OmniQuantError
from omniquant.models.chat_template import PromptError

if TYPE_CHECKING:
    from omniquant.runtime.chat import Conversation, Reply

_HELP_TEXT = """\
/system TEXT  Set the system prompt; without TEXT, show it
/reset        Clear the history, and keep the system prompt
/stats        Show the context usage, the last reply's speed and the sampling options
/help         Show this list
/exit         Exit (also Ctrl-D)
Ctrl-C ends a reply. Alt-Enter starts a new line, and the Up key recalls earlier prompts."""
# Control characters in a reply could otherwise send commands to the terminal.
_CONTROL_CHARACTER_ESCAPES = {
    code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\t\n\r"
}


class ChatSession:
    """Prints the replies of ``conversation`` to standard output, and all else to standard error."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._last_reply: Reply | None = None

    def run(self, prompt: str | None) -> int:
        """Replies to ``prompt``, or else to each input line, and returns the exit status."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if prompt is not None:
            self._print_reply(prompt)
            return 0
        return self._run_in_terminal() if sys.stdin.isatty() else self._run_piped_turns()

    def _run_piped_turns(self) -> int:
        """An invalid line is reported and skipped, and makes the exit status 1."""
        if isinstance(sys.stdin, io.TextIOWrapper):
            sys.stdin.reconfigure(errors="surrogateescape", newline=None)
        exit_status = 0
        for line_number, line in enumerate(sys.stdin, start=1):
            text = line.removeprefix("\ufeff").strip()
            if text == "/exit":
                break
            try:
                if "\0" in text:
                    raise PromptError("The line has NUL bytes, as in UTF-16; convert it to UTF-8.")
                if text and not self._run_command(text):
                    self._print_reply(text)
            except PromptError as error:
                _print_message(f"error: line {line_number}: {error}")
                exit_status = 1
        return exit_status

    def _run_in_terminal(self) -> int:
        _ = self._conversation.engine  # Compile and load before the first input prompt.
        _print_message("/help lists the commands; /exit or Ctrl-D exits.")
        for text in _read_terminal_inputs():
            if text == "/exit":
                break
            try:
                if not text or self._run_command(text):
                    continue
                if re.fullmatch(r"/[a-z?]+", text):
                    raise PromptError(f"Unknown command {text}; /help lists the commands.")
                with _capture_interrupt() as interrupted:
                    self._print_reply(text, interrupted.is_set)
            except OmniQuantError as error:
                _print_message(f"error: {error}")
            except KeyboardInterrupt:
                _print_message("\nThe turn was discarded.")
        return 0

    def _run_command(self, text: str) -> bool:
        """Executes ``text`` if it is a command, and returns whether it is one."""
        match text.split(maxsplit=1):
            case ["/help"]:
                _print_message(_HELP_TEXT)
            case ["/reset"]:
                self._conversation.clear_history()
                self._last_reply = None
            case ["/stats"]:
                self._print_statistics()
            case ["/system"]:
                _print_message(self._conversation.system or "No system prompt is set.")
            case ["/system", system_prompt]:
                self._conversation.system = system_prompt
            case _:
                return False
        return True

    def _print_reply(self, prompt: str, is_interrupted: Callable[[], bool] | None = None) -> None:
        """Streams the reply to standard output, then prints its speed to standard error."""
        escapes = _CONTROL_CHARACTER_ESCAPES if sys.stdout.isatty() else {}
        self._last_reply = reply = self._conversation.say(
            prompt, lambda text: print(text.translate(escapes), end="", flush=True), is_interrupted
        )
        print(flush=True)
        if reply.finished:
            outcome = ""
        elif is_interrupted and is_interrupted():
            outcome = ", interrupted"
        elif len(reply.token_ids) == self._conversation.max_tokens:
            outcome = ", truncated by --max-tokens"
        else:
            outcome = ", truncated by --context"
        _print_message(f"[{len(reply.token_ids)} tokens{outcome}; {_format_speed(reply)}]")

    def _print_statistics(self) -> None:
        conversation, reply = self._conversation, self._last_reply
        token_count = reply.prompt_token_count + len(reply.token_ids) if reply else 0
        context_length = conversation.context_length
        _print_message(f"context: {min(token_count, context_length)} of {context_length} tokens")
        if reply:
            _print_message(f"last reply: {len(reply.token_ids)} tokens; {_format_speed(reply)}")
        options = asdict(conversation.sampling_options) | {"max_tokens": conversation.max_tokens}
        flags = (f"--{name.replace('_', '-')} {value}" for name, value in options.items())
        _print_message(f"options: {' '.join(flags)}")


def _read_terminal_inputs() -> Iterator[str]:
    """Yields each input until Ctrl-D. The history stays in memory, as prompts may be private."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.application import create_app_session
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    key_bindings = KeyBindings()
    key_bindings.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    with create_app_session(output=create_output(always_prefer_tty=True)):
        session: PromptSession[str] = PromptSession(">>> ", key_bindings=key_bindings)
        while True:
            try:
                text = session.prompt()
            except KeyboardInterrupt:
                _print_message("/exit or Ctrl-D exits.")
            except EOFError:
                return
            else:
                yield text.strip()


@contextmanager
def _capture_interrupt() -> Iterator[threading.Event]:
    """Yields an event that Ctrl-C sets, so that the reply ends between two forward passes.

    A second Ctrl-C raises ``KeyboardInterrupt``, which also ends a long prefill.
    """
    event = threading.Event()

    def handle_interrupt(*_: object) -> None:
        if event.is_set():
            raise KeyboardInterrupt
        event.set()

    previous_handler = signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield event
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _format_speed(reply: Reply) -> str:
    text = f"prefill {reply.prefill_tok_s:.1f} tok/s"
    return text if reply.decode_tok_s is None else f"{text}; decode {reply.decode_tok_s:.1f} tok/s"


def _print_message(text: str) -> None:
    print(text, file=sys.stderr)
