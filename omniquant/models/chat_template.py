"""Converts chat messages to token ids without transformers, which takes seconds to import."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from omniquant.errors import OmniQuantError, summarize_error
from omniquant.models.hub import read_json_object, wrap_load_errors
from omniquant.models.loading import load_tokenizer
from omniquant.models.tokenizer_snapshot import TokenizerSnapshot, compute_tokenizer_digest

Message = Mapping[str, Any]
"""``role``, ``content``, and any other field that the chat template reads."""

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class PromptError(OmniQuantError):
    """The messages cannot be used as a prompt, but other messages could."""


class _GenerationTag(Extension):
    """Renders the body of ``{% generation %}``, which marks assistant tokens for training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja does not declare it as a ClassVar)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        """Returns a call block, which scopes assignments in the body as transformers does."""
        line_number = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        block = jinja2.nodes.CallBlock(self.call_method("_render_body"), [], [], body)
        return block.set_lineno(line_number)

    def _render_body(self, caller: Callable[[], str]) -> str:
        return caller()


class PromptEncoder:
    """The tokenizer, chat template and stop token ids of the model in ``model_directory``.

    Args:
        model_directory: The directory with the tokenizer files.
        resolve_snapshot: Called with ``model_directory`` unless that holds a current snapshot.
    """

    def __init__(
        self,
        model_directory: Path,
        resolve_snapshot: Callable[[Path], TokenizerSnapshot] = TokenizerSnapshot.resolve,
    ) -> None:
        self._model_directory = model_directory
        self.snapshot = TokenizerSnapshot.read(
            model_directory, compute_tokenizer_digest(model_directory)
        ) or resolve_snapshot(model_directory)
        self.tokenizer = self.snapshot.create_tokenizer(model_directory)
        eos_id = self.tokenizer.token_to_id(self.snapshot.special_tokens.get("eos_token", ""))
        self.stop_ids = read_config_stop_ids(model_directory) | ({eos_id} - {None})

    @property
    def has_chat_template(self) -> bool:
        """False for a model that continues plain text."""
        return self.snapshot.chat_template is not None

    def render(self, messages: Sequence[Message]) -> str:
        """Returns the text of ``messages``, followed by the generation prompt.

        Without a chat template, the contents of the messages are concatenated.

        Raises:
            PromptError: The template rejects ``messages``, or is invalid.
        """
        if self.snapshot.chat_template is None:
            contents = [message.get("content") for message in messages]
            if not all(isinstance(content, str) for content in contents):
                raise PromptError("The model has no chat template; pass each content as a string.")
            return "".join(map(str, contents))
        try:
            return render_chat_template(
                self.snapshot.chat_template, messages, self.snapshot.special_tokens
            )
        except Exception as error:  # A template is a program, and can raise any exception.
            raise PromptError(
                f"The model's chat template failed: {summarize_error(error)}; change the messages, "
                f"or save a corrected template as {self._model_directory / 'chat_template.jinja'}."
            ) from None

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """Returns the token ids of ``render(messages)``. A chat template writes its own BOS."""
        text = self.render(messages)
        if self._requires_transformers(messages):
            tokenizer: Any = load_tokenizer(self._model_directory)
            with wrap_load_errors("the prompt with transformers"):
                if not self.has_chat_template:
                    return list(tokenizer.encode(text))
                options = {"add_generation_prompt": True, "return_dict": False}
                return list(tokenizer.apply_chat_template(list(messages), **options))
        return self.tokenizer.encode(text, add_special_tokens=not self.has_chat_template).ids

    def _requires_transformers(self, messages: Sequence[Message]) -> bool:
        if not self.snapshot.delegated_strings:
            return False
        serialized = serialize_messages(messages)
        return any(
            json.dumps(string, ensure_ascii=False)[1:-1] in serialized
            for string in self.snapshot.delegated_strings
        )


def render_chat_template(
    source: str, messages: Sequence[Message], special_tokens: Mapping[str, str]
) -> str:
    """Returns ``messages`` and the generation prompt as text, as transformers renders them.

    The Jinja template ``source`` can read ``special_tokens`` by name, and can raise any exception.
    """
    return _compile_template(source).render(
        messages=[_normalize_message(message) for message in messages],
        add_generation_prompt=True,
        tools=None,
        documents=None,
        **special_tokens,
    )


def serialize_messages(messages: Sequence[Message]) -> str:
    """Returns ``messages`` as JSON, with non-ASCII text unescaped, to examine all of their text."""
    return json.dumps([dict(message) for message in messages], ensure_ascii=False, default=str)


def read_config_stop_ids(model_directory: Path) -> frozenset[int]:
    """Returns the ids that ``eos_token_id`` names in either config file of ``model_directory``."""
    stop_ids: list[Any] = []
    for name in ("generation_config.json", "config.json"):
        eos_ids = _read_optional_json(model_directory / name).get("eos_token_id")
        stop_ids += eos_ids if isinstance(eos_ids, list) else [eos_ids]
    return frozenset(stop_ids) - {None}


def _read_optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _normalize_message(message: Message) -> dict[str, Any]:
    """Drops null fields and gives reasoning both of its names, as transformers does."""
    fields = {name: value for name, value in message.items() if value is not None}
    for name in _REASONING_FIELDS:
        if name in fields:
            return {"thinking": fields[name], **fields, "reasoning_content": fields[name]}
    return fields


@functools.cache
def _compile_template(source: str) -> jinja2.Template:
    """Provides the helpers that transformers does. Sandboxed, because templates are untrusted."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def format_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = format_json
    environment.globals |= {"raise_exception": raise_exception}
    environment.globals |= {"strftime_now": lambda format: datetime.now().strftime(format)}
    return environment.from_string(source)
