"""Generates calibration and evaluation text with the model itself.

Each sample is produced by a token policy: a generator that forces some tokens (the chat template,
or a prompt) and otherwise accepts the model's. Every sample of a batch advances by one token
per step, whether forced or sampled, so no padding is needed.
"""

import random
import tomllib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from importlib.resources import files
from itertools import count, cycle, islice

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from omniquant.errors import OmniQuantError
from omniquant.text.chat_format import ChatFormat, extract_chat_format
from omniquant.text.decoding import get_max_batch_size, start_decoding
from omniquant.text.sequences import check_sample_shape
from omniquant.text.tokens import get_bos_ids, get_special_token_ids
from omniquant.utils.progress import track_progress

# Some models are not trained to end a user turn.
_MAX_USER_TURN_TOKENS = 96

TokenPolicy = Generator[int, int, int]
"""Yields a sample's next token id, and is then sent the id that the model sampled to follow it."""


@dataclass(frozen=True)
class TextKind:
    """A kind of generated text, such as source code."""

    prompts: Sequence[str] = ("",)
    """The openings of a text. An empty one is a random word, or in a conversation no text."""
    is_conversation: bool = False
    """Whether the prompt opens the first user turn of a conversation."""
    share: int = 1
    """The number of samples, relative to the other kinds."""


UNPROMPTED_KINDS = (TextKind(is_conversation=True), TextKind())
"""The text for evaluation, which shares no prompt with the text for calibration."""


def load_calibration_kinds() -> list[TextKind]:
    """Returns the kinds of text in ``prompts.toml``."""
    tables = tomllib.loads(files(__package__).joinpath("prompts.toml").read_text("utf-8"))
    return [TextKind(**table) for table in tables.values()]


def sample_windows(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    samples: int,
    seq_len: int,
    seed: int,
    *,
    kinds: Sequence[TextKind] = UNPROMPTED_KINDS,
    sample_slice: slice = slice(None),
    samples_per_batch: int | None = None,
) -> torch.Tensor:
    """Generates samples from ``model``.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer. Without a usable chat template, all text is plain.
        samples: The total number of samples.
        seq_len: The number of tokens per sample.
        seed: The random seed.
        kinds: The kinds of text, which are interleaved according to their shares.
        sample_slice: The subset of the samples to generate and return.
        samples_per_batch: The batch size. By default, it is limited by the KV cache's size.

    Returns:
        Token ids on the CPU: int64 [number of selected samples, seq_len].
    """
    check_sample_shape(samples, seq_len)
    rng = random.Random(seed)
    policies = _TokenPolicyFactory(model, tokenizer, seq_len).create_policies(kinds, samples, rng)
    # Drawn in advance, so that a sample's random numbers do not depend on the batching.
    uniforms = torch.tensor([[rng.random() for _ in range(seq_len - 1)] for _ in range(samples)])
    policies, uniforms = policies[sample_slice], uniforms[sample_slice]

    batch_size = samples_per_batch or get_max_batch_size(model, seq_len)
    input_ids = torch.empty(len(policies), seq_len, dtype=torch.int64)
    batch_starts = range(0, len(policies), batch_size)
    batch_slices = [slice(start, start + batch_size) for start in batch_starts]
    steps = (
        step
        for indices in batch_slices
        for step in _generate_batch(
            input_ids[indices], model, policies[indices], uniforms[indices], len(tokenizer)
        )
    )
    description = f"Sampling text ({range(samples)[sample_slice].stop} of {samples} samples)"
    with closing(steps):  # Restores the model's attention immediately after an interrupt.
        for _ in track_progress(steps, description, total=len(batch_slices) * (seq_len - 1)):
            pass
    return input_ids


class _TokenPolicyFactory:
    """In every method, ``sampled_id`` is the model's most recent token, which may be discarded."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, seq_len: int
    ) -> None:
        self._bos_ids = get_bos_ids(tokenizer)
        self._max_user_tokens = min(_MAX_USER_TURN_TOKENS, seq_len // 4)
        self._max_prompt_tokens = seq_len // 2
        self._vocab_size = min(len(tokenizer), model.config.vocab_size)
        self._tokenizer = tokenizer
        self._stop_ids = get_special_token_ids(tokenizer)
        chat = extract_chat_format(tokenizer)
        # A sample that consists mostly of template tokens is useless for calibration.
        if chat and len(chat.prefix_ids) + len(chat.assistant_turn_ids) > seq_len * 2 // 3:
            chat = None
        self._chat_format = chat

    def create_policies(
        self, kinds: Sequence[TextKind], sample_count: int, rng: random.Random
    ) -> list[TokenPolicy]:
        """Returns a policy for each sample. Without a chat format, conversations are omitted."""
        chat = self._chat_format
        # Each kind's turns are evenly spaced, so that any run of samples has about the right mix.
        turns = sorted(
            ((turn + 0.5) / kind.share, kind_index)
            for kind_index, kind in enumerate(kinds)
            if chat or not kind.is_conversation
            for turn in range(kind.share)
        )
        policies = []
        unused_prompts: list[list[str]] = [[] for _ in kinds]
        for _, kind_index in islice(cycle(turns), sample_count):
            kind, sample_rng = kinds[kind_index], random.Random(rng.random())
            if not (prompts := unused_prompts[kind_index]):
                prompts += kind.prompts
                rng.shuffle(prompts)
            if chat and kind.is_conversation:
                policies.append(self._generate_conversation(chat, prompts.pop()))
            else:
                policies.append(self._generate_plain_text(kind, prompts.pop(), sample_rng))
        return policies

    def _generate_conversation(self, chat: ChatFormat, prompt: str) -> TokenPolicy:
        """The model also generates the user turns, so they are in the languages that it knows."""
        prompt_ids = self._encode_prompt(prompt)
        sampled_id = yield from self._force_tokens([*chat.prefix_ids, *prompt_ids], 0)
        while True:
            sampled_id = yield from self._accept_tokens(sampled_id, self._max_user_tokens)
            sampled_id = yield from self._force_tokens(chat.assistant_turn_ids, sampled_id)
            sampled_id = yield from self._accept_tokens(sampled_id)
            sampled_id = yield from self._force_tokens(chat.user_turn_ids, sampled_id)

    def _generate_plain_text(self, kind: TextKind, prompt: str, rng: random.Random) -> TokenPolicy:
        """Continues ``prompt``, and after the end of each text a random prompt of ``kind``."""
        while True:
            # Unprompted models have little diversity, so a random word replaces an empty prompt.
            prompt_ids = self._encode_prompt(prompt) or [self._sample_word_id(rng)]
            sampled_id = yield from self._force_tokens([*self._bos_ids, *prompt_ids], 0)
            stop_id = yield from self._accept_tokens(sampled_id)
            if not self._bos_ids:
                yield stop_id
            if len(kind.prompts) > 1:
                prompt = rng.choice(kind.prompts)

    def _encode_prompt(self, prompt: str) -> list[int]:
        token_ids = self._tokenizer.encode(prompt, add_special_tokens=False)
        known_ids = [token_id for token_id in token_ids if token_id < self._vocab_size]
        return known_ids[: self._max_prompt_tokens]

    def _sample_word_id(self, rng: random.Random) -> int:
        for _ in range(100):
            token_id = rng.randrange(self._vocab_size)
            is_special = token_id in self._stop_ids
            if not is_special and str(self._tokenizer.decode([token_id])).strip().isalpha():
                break
        return token_id

    @staticmethod
    def _force_tokens(token_ids: list[int], sampled_id: int) -> TokenPolicy:
        for token_id in token_ids:
            sampled_id = yield token_id
        return sampled_id

    def _accept_tokens(self, sampled_id: int, max_tokens: int | None = None) -> TokenPolicy:
        """Yields the model's tokens until it samples a special token, which is returned."""
        for _ in count() if max_tokens is None else range(max_tokens):
            if sampled_id in self._stop_ids:
                break
            sampled_id = yield sampled_id
        return sampled_id


def _generate_batch(
    input_ids: torch.Tensor,
    model: PreTrainedModel,
    policies: list[TokenPolicy],
    uniforms: torch.Tensor,
    vocab_size: int,
) -> Iterator[None]:
    """Fills ``input_ids``, [batch, seq_len], in place, and yields after each decode step."""
    seq_len = input_ids.shape[1]
    input_ids[:, 0] = torch.tensor([next(policy) for policy in policies])
    with start_decoding(model, seq_len) as decode_step:
        for position in range(seq_len - 1):
            # The LM head may have padding rows beyond the tokenizer's vocabulary.
            logits = decode_step(input_ids[:, position])[:, :vocab_size]
            sampled_ids = _sample_tokens(logits, uniforms[:, position])
            input_ids[:, position + 1] = torch.tensor(
                [policy.send(token) for policy, token in zip(policies, sampled_ids, strict=True)]
            )
            yield


def _sample_tokens(logits: torch.Tensor, uniforms: torch.Tensor) -> list[int]:
    """Samples by inverse CDF. ``multinomial`` would draw one random number per vocabulary entry."""
    cdf = logits.softmax(-1, dtype=torch.float32).cumsum_(-1)
    totals = cdf[:, -1:]
    if not totals.isfinite().all():
        raise OmniQuantError(
            "The model's logits are not finite, so it cannot sample text; check its weights."
        )
    thresholds = uniforms.to(totals.device)[:, None] * totals
    return torch.searchsorted(cdf, thresholds).flatten().tolist()
