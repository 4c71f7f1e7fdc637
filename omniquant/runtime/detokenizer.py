"""Converts generated token ids to text incrementally, with the result of transformers' decode."""

import re

from tokenizers import Tokenizer

_BYTE_TOKEN_PATTERN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_REPLACEMENT_CHARACTER = "\ufffd"
# transformers' clean_up_tokenization removes the spaces from these strings, in this order.
_CLEANUP_STRINGS = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
# No cleanup string can span a position that follows three characters other than a space.
_CLEANUP_PREFIX_PATTERN = re.compile(r".*[^ ]{3}", re.DOTALL)


class Detokenizer:
    """Yields the text of one reply in fragments that no later token can change.

    The concatenation of the results of ``append_token`` and ``flush`` equals transformers'
    ``decode(token_ids, skip_special_tokens=True)``, wherever the reply ends.

    Args:
        tokenizer: The model's tokenizer.
        clean_up_spaces: Whether to remove the spaces before punctuation.
    """

    def __init__(self, tokenizer: Tokenizer, clean_up_spaces: bool) -> None:
        self._tokenizer, self._clean_up_spaces = tokenizer, clean_up_spaces
        # Decoders treat the first token differently, so the pending tokens are decoded after the
        # tokens of the previous fragment.
        self._context_ids: list[int] = []
        self._context_length = 0
        self._pending_ids: list[int] = []
        self._uncleaned_text = ""

    def append_token(self, token_id: int) -> str:
        """Returns the text that ``token_id`` makes final, which may be empty."""
        self._pending_ids.append(token_id)
        # With byte fallback, one invalid byte turns every byte of its run into U+FFFD, and a
        # skipped token does not end the run.
        token = self._tokenizer.id_to_token(token_id) or ""
        if _BYTE_TOKEN_PATTERN.fullmatch(token) or not self._tokenizer.decode([token_id]):
            return ""
        text = self._decode_pending_tokens()
        if text.endswith(_REPLACEMENT_CHARACTER):  # The next token may complete the character.
            return ""
        self._context_ids, self._pending_ids = self._pending_ids, []
        self._context_length = len(self._tokenizer.decode(self._context_ids))
        if not self._clean_up_spaces:
            return text
        text = self._uncleaned_text + text
        final_length = match.end() if (match := _CLEANUP_PREFIX_PATTERN.match(text)) else 0
        self._uncleaned_text = text[final_length:]
        return _remove_spaces_before_punctuation(text[:final_length])

    def flush(self) -> str:
        """Returns the remaining text, once the reply has ended."""
        text = self._uncleaned_text + self._decode_pending_tokens()
        return _remove_spaces_before_punctuation(text) if self._clean_up_spaces else text

    def _decode_pending_tokens(self) -> str:
        text: str = self._tokenizer.decode(self._context_ids + self._pending_ids)
        return text[self._context_length :]


def _remove_spaces_before_punctuation(text: str) -> str:
    for string in _CLEANUP_STRINGS:
        text = text.replace(string, string.strip())
    return text
