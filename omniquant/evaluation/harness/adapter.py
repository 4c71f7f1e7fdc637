"""Adapts any ``Backend`` to the model interface of lm-evaluation-harness."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from omniquant.errors import OmniQuantError, summarize_error
from omniquant.evaluation.backends import CHUNK_TOKENS, Backend
from omniquant.evaluation.generation import check_finite_logit, generate_tokens
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.text.documents import Document
from omniquant.text.tokens import encode_document
from omniquant.utils.progress import logger, track_progress

_DEFAULT_ROLLING_SEQ_LEN = 2048  # As for `eval`.

TokenPair = tuple[list[int], list[int]]
"""The token ids of a context and of its continuation."""

Likelihood = tuple[float, bool]
"""The log-probability of a continuation, and whether greedy decoding would produce it."""


class HarnessModel(TemplateLM):
    """Runs the model ``spec`` for the harness. The public method names are ``TemplateLM``'s.

    The weights are loaded on the first request, with a KV cache for the longest input.

    Args:
        spec: The model.
        seq_len: The length to which inputs are truncated on the left. With None, nothing is
            truncated, and an input that exceeds the model's context length is an error.
        chat_template: Whether the harness renders the prompts with ``apply_chat_template``.
    """

    def __init__(self, spec: ModelSpec, seq_len: int | None, chat_template: bool = False) -> None:
        super().__init__()
        self.tokenizer = spec.tokenizer
        self._spec = spec
        self._truncates = seq_len is not None
        self._max_seq_len = seq_len or spec.context_length
        self._rolling_seq_len = seq_len or min(_DEFAULT_ROLLING_SEQ_LEN, spec.context_length)
        self._uses_chat_template = chat_template
        self._backend: Backend | None = None
        self._loaded_seq_len = 0

    @property
    def tokenizer_name(self) -> str:
        """A part of the key of the harness's request cache, which is disabled."""
        return ""

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Returns the prompt for ``chat_history``, or one that continues its last message."""
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    chat_history,
                    tokenize=False,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=not add_generation_prompt,
                )
            )
        except Exception as error:  # A template can raise any exception.
            raise OmniQuantError(
                f"The chat template of {self._spec.name} rejects a task's prompt "
                f"({summarize_error(error)}); omit --system or --chat-template."
            ) from None

    @property
    def eot_token_id(self) -> int:
        """The end-of-text token."""
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token that replaces an empty context: BOS if there is one, otherwise EOS."""
        bos_token_id = self.tokenizer.bos_token_id
        return self.eot_token_id if bos_token_id is None else bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        """Returns the token ids of ``string``, by default tokenized like an evaluation document."""
        if add_special_tokens is None and not self._uses_chat_template:
            token_ids = encode_document(Document(string, "A task's prompt"), self.tokenizer)
        else:  # A chat template writes its own BOS.
            token_ids = self.tokenizer.encode(
                string, add_special_tokens=bool(add_special_tokens), verbose=False
            )
        self._spec.check_token_id(max(token_ids, default=0))
        return token_ids

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Returns the total log-probability of each request's text, which may have any length."""
        documents = [self._split_document(request.args[0]) for request in requests]
        likelihoods = iter(self._score_pairs([pair for pairs in documents for pair in pairs]))
        return [sum(next(likelihoods)[0] for _ in pairs) for pairs in documents]

    def generate_until(self, requests: list[Any]) -> list[str]:
        """Returns the greedy continuation of each request's prompt, up to its stop strings."""
        prompts = [
            self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests
        ]
        settings = [self._parse_gen_kwargs(request.args[1]) for request in requests]
        cases = list(zip(prompts, settings, strict=True))
        lengths = [len(prompt_ids) + max_tokens for prompt_ids, (max_tokens, _) in cases]
        self._check_input_lengths(lengths)
        backend = self._load_backend(max(lengths))
        return [
            self._generate_text(backend, prompt_ids, max_tokens, stop_strings)
            for prompt_ids, (max_tokens, stop_strings) in track_progress(cases, "Generating")
        ]

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[Likelihood]:
        return self._score_pairs([(context, continuation) for _, context, continuation in requests])

    def _split_document(self, text: str) -> list[TokenPair]:
        """Returns pairs of limited length whose continuations partition ``text``."""
        token_ids = self.tok_encode(text)
        pairs = get_rolling_token_windows(token_ids, self.prefix_token_id, self._rolling_seq_len, 1)
        return list(map(make_disjoint_window, pairs))

    def _load_backend(self, seq_len: int) -> Backend:
        """Returns a backend for inputs of ``seq_len`` tokens, reusing the last one if possible."""
        seq_len = min(seq_len, self._max_seq_len)
        if self._backend is None or seq_len > self._loaded_seq_len:
            self._backend = None  # Frees the weights before they are loaded again.
            self._loaded_seq_len = max(seq_len, self._rolling_seq_len)
            self._backend = self._spec.load(self._loaded_seq_len)
        return self._backend

    def _check_input_lengths(self, lengths: Sequence[int]) -> None:
        """Raises ``OmniQuantError`` if an input is too long, unless truncation was requested."""
        long_count = sum(length > self._max_seq_len for length in lengths)
        if long_count and not self._truncates:
            raise OmniQuantError(
                f"{long_count:,} of {len(lengths):,} prompts need up to {max(lengths):,} tokens, "
                f"but the context length of {self._spec.name} is {self._max_seq_len:,}; lower "
                f"--shots, or pass --seq-len {self._max_seq_len} to truncate them on the left."
            )
        if long_count:
            logger.warning(
                f"{long_count:,} of {len(lengths):,} prompts are truncated on the left "
                f"to fit --seq-len {self._max_seq_len}."
            )

    def _parse_gen_kwargs(self, gen_kwargs: dict[str, Any]) -> tuple[int, list[str]]:
        """Returns the maximum number of tokens to generate, and the stop strings."""
        gen_kwargs = normalize_gen_kwargs(gen_kwargs)
        if gen_kwargs["do_sample"]:
            raise OmniQuantError(
                "The task sets do_sample, but only greedy decoding is supported; use `lm_eval`."
            )
        max_tokens = gen_kwargs["max_gen_toks"]
        if max_tokens >= self._max_seq_len:
            raise OmniQuantError(
                f"The task generates up to {max_tokens} tokens, but inputs are limited to "
                f"{self._max_seq_len}; use a longer --seq-len, or a model with a longer context."
            )
        return max_tokens, [stop for stop in gen_kwargs["until"] if stop]

    def _generate_text(
        self, backend: Backend, prompt_ids: list[int], max_tokens: int, stop_strings: list[str]
    ) -> str:
        """Like the harness's own models, it omits special tokens, which may be stop strings."""
        output_ids: list[int] = []
        prompt_ids = prompt_ids[max_tokens - self._max_seq_len :]
        for token_id in generate_tokens(backend, prompt_ids, max_tokens, self._spec.stop_ids):
            output_ids.append(token_id)
            text = str(self.tokenizer.decode(output_ids))
            if any(stop in text for stop in stop_strings):
                break
        text = str(self.tokenizer.decode(output_ids, skip_special_tokens=True))
        return text[: min((text.index(s) for s in stop_strings if s in text), default=None)]

    def _score_pairs(self, pairs: Sequence[TokenPair]) -> list[Likelihood]:
        indices_by_input = self._group_by_input(pairs)
        likelihoods = [(0.0, True)] * len(pairs)
        if not indices_by_input:
            return likelihoods
        backend = self._load_backend(max(map(len, indices_by_input)))
        logit_chunks = backend.iter_logits(list(map(torch.tensor, indices_by_input)))
        for input_ids, indices in track_progress(
            indices_by_input.items(), "Scoring", len(indices_by_input)
        ):
            # Only the logits from this position on predict a continuation token.
            first_position = len(input_ids) - max(len(pairs[index][1]) for index in indices)
            for start in range(0, len(input_ids), CHUNK_TOKENS):
                first_row = max(first_position - start, 0)
                log_probs = next(logit_chunks)[first_row:].log_softmax(-1, dtype=torch.float32)
                remaining_count = max(len(input_ids) - start - CHUNK_TOKENS, 0)
                for index in indices:
                    continuation = pairs[index][1]
                    target_ids = continuation[: max(len(continuation) - remaining_count, 0)]
                    likelihoods[index] = _add_likelihood(likelihoods[index], log_probs, target_ids)
        return likelihoods

    def _group_by_input(self, pairs: Sequence[TokenPair]) -> dict[tuple[int, ...], list[int]]:
        """Maps each distinct model input, truncated on the left, to indices into ``pairs``.

        Single-token choices, such as MMLU's, have the same input and so share a forward pass.
        """
        max_length = max(len(continuation) for _, continuation in pairs)
        if max_length > self._max_seq_len:
            raise OmniQuantError(
                f"The task has a continuation of {max_length} tokens; use at least that --seq-len."
            )
        indices_by_input: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._check_input_lengths([sum(map(len, pair)) - 1 for pair in pairs])
        for index, (context, continuation) in enumerate(pairs):
            input_ids = (*(context or [self.prefix_token_id]), *continuation)[:-1]
            if continuation:
                indices_by_input[input_ids[-self._max_seq_len :]].append(index)
        return indices_by_input


def _add_likelihood(
    likelihood: Likelihood, log_probs: torch.Tensor, target_ids: list[int]
) -> Likelihood:
    """Returns ``likelihood`` extended by the ``target_ids`` that ``log_probs`` predicts.

    ``log_probs`` is ``[row_count, vocab_size]``. Its last row predicts the last target, and
    whichever of the two is longer is truncated on the left.
    """
    token_count = min(len(log_probs), len(target_ids))
    if not token_count:
        return likelihood
    log_probs = log_probs[-token_count:]
    targets = torch.tensor(target_ids[-token_count:], device=log_probs.device)
    chunk_log_prob = log_probs.gather(1, targets[:, None]).sum()
    check_finite_logit(chunk_log_prob)
    log_prob, is_greedy = likelihood
    is_greedy = is_greedy and bool((log_probs.argmax(-1) == targets).all())
    return log_prob + chunk_log_prob.item(), is_greedy
