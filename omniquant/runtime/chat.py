"""``omniquant chat``: text generation on the built-in runtime."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from omniquant.models.chat_template import Message, PromptError, serialize_messages
from omniquant.runtime.detokenizer import Detokenizer
from omniquant.runtime.engine import Engine
from omniquant.runtime.generation_config import resolve_generation_options
from omniquant.runtime.loading import Model, check_context_length
from omniquant.runtime.sampling import Sampler

DEFAULT_CONTEXT = 4096
# No tokenizer has longer tokens, so an oversized prompt is rejected without encoding it.
_MAX_CHARACTERS_PER_TOKEN = 256


@dataclass(frozen=True)
class Reply:
    """A generated reply, and the speed of its generation in tokens per second."""

    text: str
    token_ids: list[int]
    finished: bool
    """True if a stop token ended the reply, False if a length limit or ``should_stop`` did."""
    prefill_tok_s: float
    decode_tok_s: float | None
    """None if the reply ended on its first token."""
    prompt_token_count: int
    """The length of the conversation before the reply, including the template's tokens."""


class Conversation:
    """A multi-turn chat that reuses the KV cache between turns.

    Args:
        model: A checkpoint, a full-precision model, or the output of ``omniquant compile``.
        system: The system prompt. The default is that of the chat template, if it has one.
        max_tokens: The maximum length of each reply. The default is 512.
        temperature: The sampling temperature; 0 selects greedy decoding. The default is 0, or 1 if
            ``top_k``, ``top_p`` or ``min_p`` is given.
        top_k: Sample from this many of the most probable tokens; 0 is no limit.
        top_p: Sample from the most probable tokens whose probabilities sum to this value.
        min_p: Sample from the tokens with at least this fraction of the largest probability.
        repetition_penalty: Above 1, penalizes every token that occurs in the conversation.
        generation_config: Whether the model's ``generation_config.json`` supplies the defaults of
            the six preceding parameters.
        seed: The sampler's seed, or None for a random one.
        context: The maximum token count of the conversation. The default is 4096, or the model's
            limit if that is lower.
        device: "auto", "cpu", "cuda" or "cuda:N".
    """

    def __init__(
        self,
        model: str | Path,
        *,
        system: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        generation_config: bool = False,
        seed: int | None = None,
        context: int | None = None,
        device: str = "auto",
    ) -> None:
        self._model, self._device_name = Model.open(model), device
        self.sampling_options, self.max_tokens = resolve_generation_options(
            self._model.directory if generation_config else None,
            max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
        )
        self._sampler = Sampler(self.sampling_options, seed)
        if context is None:
            context = min(DEFAULT_CONTEXT, self._model.architecture.max_context_length)
        check_context_length(self._model.architecture, context)
        self.context_length, self._encoder = context, self._model.load_prompt_encoder()
        self._cached_ids: list[int] = []
        self.messages: list[Message] = []
        """The history, which starts with the system message if there is one."""
        self.system = system

    @cached_property
    def engine(self) -> Engine:
        """Loaded on first use, so that an invalid prompt is rejected before any compilation."""
        return self._model.load_engine(self._device_name, self.context_length)

    @property
    def system(self) -> str | None:
        """The system prompt. Assigning it keeps the other messages, and None removes it."""
        has_system_message = self.messages and self.messages[0]["role"] == "system"
        return self.messages[0]["content"] if has_system_message else None

    @system.setter
    def system(self, text: str | None) -> None:
        messages = self.messages if self.system is None else self.messages[1:]
        if text is not None:
            system_message = {"role": "system", "content": text}
            self._encode_messages([system_message, {"role": "user", "content": "Hi"}])
            messages = [system_message, *messages]
        self.messages = messages

    def clear_history(self) -> None:
        """Removes every message except the system prompt."""
        self.messages = [] if self.system is None else self.messages[:1]

    def say(
        self,
        prompt: str | Sequence[Message],
        on_text: Callable[[str], None] | None = None,
        should_stop: Callable[[], bool] | None = None,
    ) -> Reply:
        """Generates the reply to ``prompt``, and appends both to ``messages``.

        After any exception, ``messages`` is unchanged and the conversation can continue.

        Args:
            prompt: The text of a user message, or messages with the keys ``role`` and ``content``.
            on_text: Receives each fragment of the reply as soon as it is final.
            should_stop: Called after each token; the reply ends when it returns True.

        Raises:
            PromptError: ``prompt`` is empty or invalid, or the conversation exceeds the context.
        """
        messages = [*self.messages, *_to_messages(prompt)]
        input_ids, engine = self._encode_messages(messages), self.engine
        prefix_length = self._get_cached_prefix_length(input_ids)
        # An exception may interrupt a forward pass, after which the KV cache must be reset.
        self._cached_ids = []
        engine.truncate(prefix_length)
        self._sampler.start_sequence(input_ids)
        detokenizer = Detokenizer(self._encoder.tokenizer, self._encoder.snapshot.clean_up_spaces)
        fragments: list[str] = []

        def emit_fragment(fragment: str) -> None:
            fragments.append(fragment)
            if fragment and on_text:
                on_text(fragment)

        start_time = time.perf_counter()
        token_id = self._generate_next_token(input_ids[prefix_length:])
        prefill_end_time = time.perf_counter()
        reply_ids: list[int] = []
        while not (finished := token_id in self._encoder.stop_ids):
            reply_ids.append(token_id)
            emit_fragment(detokenizer.append_token(token_id))
            is_at_limit = len(reply_ids) >= self.max_tokens or engine.length == self.context_length
            if is_at_limit or (should_stop and should_stop()):
                break
            token_id = self._generate_next_token([token_id])
        end_time = time.perf_counter()
        emit_fragment(detokenizer.flush())

        text, step_count = "".join(fragments), engine.length - len(input_ids)
        self._cached_ids = input_ids + reply_ids[:step_count]
        self.messages = [*messages, {"role": "assistant", "content": text}]
        return Reply(
            text,
            reply_ids,
            finished,
            prefill_tok_s=(len(input_ids) - prefix_length) / (prefill_end_time - start_time),
            decode_tok_s=step_count / (end_time - prefill_end_time) if step_count else None,
            prompt_token_count=len(input_ids),
        )

    def _generate_next_token(self, new_ids: list[int]) -> int:
        if self.sampling_options.is_plain_greedy:  # The logits then stay on the device.
            return self.engine.compute_greedy_token(new_ids)
        return self._sampler.sample_token(self.engine.compute_next_logits(new_ids))

    def _get_cached_prefix_length(self, input_ids: list[int]) -> int:
        """The prefix excludes the last token, which must run again to produce logits."""
        pairs = list(zip(self._cached_ids, input_ids[:-1], strict=False))
        return next((i for i, (cached, new) in enumerate(pairs) if cached != new), len(pairs))

    def _encode_messages(self, messages: list[Message]) -> list[int]:
        serialized = serialize_messages(messages)
        if len(serialized) > self.context_length * _MAX_CHARACTERS_PER_TOKEN:
            raise self._create_length_error(messages, None)
        if serialized.encode(errors="replace").decode() != serialized:
            raise PromptError("The prompt is not valid UTF-8; convert the input to UTF-8.")
        input_ids = self._encoder.encode(messages)
        if not input_ids:
            raise PromptError("The prompt has no tokens; pass other text, or check the template.")
        if len(input_ids) > self.context_length:
            raise self._create_length_error(messages, len(input_ids))
        if (token_id := max(input_ids)) >= self._model.architecture.vocab_size:
            raise PromptError(
                f"The model has no embedding for {self._encoder.tokenizer.id_to_token(token_id)!r} "
                f"(token {token_id}); remove it, or check that the tokenizer belongs to the model."
            )
        if messages[0]["role"] == "system":
            changed_messages = [{**messages[0], "content": "\0"}, *messages[1:]]
            if self._encoder.render(changed_messages) == self._encoder.render(messages):
                raise PromptError(
                    "The model's chat template ignores system messages; "
                    "put the instructions into the first user message."
                )
        return input_ids

    def _create_length_error(self, messages: list[Message], token_count: int | None) -> PromptError:
        remedies = ["shorten the prompt"]
        if any(message["role"] == "assistant" for message in messages):
            remedies.append("clear the history (/reset)")
        max_length = self._model.architecture.max_context_length
        if token_count is not None and token_count <= max_length:
            remedies.append(f"set --context between {token_count} and {max_length}")
        length = "" if token_count is None else f" of {token_count} tokens"
        return PromptError(
            f"The conversation{length} is longer than the context of {self.context_length} tokens; "
            f"{', or '.join(remedies)}."
        )


def _to_messages(prompt: str | Sequence[Message]) -> list[Message]:
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}] if prompt.strip() else []
    elif not isinstance(prompt, Sequence):
        raise PromptError(f"The prompt is a {type(prompt).__name__}; pass a string or a list.")
    if not prompt:
        raise PromptError("The prompt is empty; pass some text.")
    for index, message in enumerate(prompt):
        if not (
            isinstance(message, Mapping)
            and isinstance(message.get("role"), str)
            and (message.get("content") is not None or message.get("tool_calls"))
        ):
            raise PromptError(
                f"Message {index} lacks a role or a content; "
                "pass messages such as {'role': 'user', 'content': 'Hello'}."
            )
    return [dict(message) for message in prompt if isinstance(message, Mapping)]


def chat(
    model: str | Path,
    prompt: str | Sequence[Message],
    *,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    generation_config: bool = False,
    seed: int | None = None,
    context: int | None = None,
    device: str = "auto",
) -> Reply:
    """Returns the reply of ``model`` to ``prompt``, which is a string or a list of messages.

    ``Conversation`` documents the other parameters, and supports streaming and further turns.
    """
    return Conversation(
        model,
        system=system,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        generation_config=generation_config,
        seed=seed,
        context=context,
        device=device,
    ).say(prompt)
