"""A model's tokenizer as transformers resolves it, in a form that loads without transformers.

``tokenizer.json`` alone is not enough. transformers adds the tokens that other files list, and its
tokenizer classes replace the normalizer, the pre-tokenizer and the decoder of that file.
"""

from pathlib import Path
from typing import Any, Self

import xxhash
from pydantic import BaseModel, ValidationError
from tokenizers import Tokenizer

from omniquant.checkpoint.auxiliary_files import TOKENIZER_PATTERNS, match_files
from omniquant.checkpoint.layout import CONFIG_FILE
from omniquant.errors import OmniQuantError
from omniquant.models.hub import wrap_load_errors
from omniquant.models.loading import load_tokenizer

SNAPSHOT_FILE = "omniquant_tokenizer.json"
_FORMAT_VERSION = 1
_TOKENIZER_FILE = "tokenizer.json"
# The model_type in config.json selects the tokenizer class.
_SOURCE_PATTERNS = (*TOKENIZER_PATTERNS, CONFIG_FILE)
_CLEANUP_PROBE = "a . b ? c ! d , e ' f do n't i 'm it 's we 've you 're"
# The private-use characters with which transformers marks control tokens in messages.
_CONTROL_TOKEN_MARKERS = ("\U000f0000", "\U000f0001")


class TokenizerSnapshot(BaseModel):
    """The state of a transformers tokenizer on which chat prompts and decoded text depend."""

    source_digest: str
    """The result of ``compute_tokenizer_digest`` for the files that were resolved."""
    chat_template: str | None
    special_tokens: dict[str, str]
    """The template variables, such as ``bos_token``."""
    split_special_tokens: bool
    """Whether the text of a special token is encoded as ordinary text."""
    clean_up_spaces: bool
    """Whether decoding removes the spaces before punctuation."""
    delegated_strings: list[str]
    """Only transformers itself can encode a message that contains one of these strings."""
    serialized_tokenizer: str | None
    """The JSON of the ``tokenizers.Tokenizer``, or None if it equals ``tokenizer.json``."""

    @classmethod
    def resolve(cls, model_directory: Path) -> Self:
        """Loads the tokenizer in ``model_directory`` with transformers, which takes seconds.

        Raises:
            OmniQuantError: The tokenizer is missing or invalid.
        """
        tokenizer: Any = load_tokenizer(model_directory)
        with wrap_load_errors(f"the tokenizer in {model_directory}"):
            if not hasattr(tokenizer, "backend_tokenizer"):  # mistral-common, if it is installed.
                from transformers import PreTrainedTokenizerFast

                tokenizer = PreTrainedTokenizerFast.from_pretrained(model_directory)
            backend, template = tokenizer.backend_tokenizer, tokenizer.chat_template
            probe_ids = backend.encode(_CLEANUP_PROBE, add_special_tokens=False).ids
            clean_up_spaces = tokenizer.decode(probe_ids) != backend.decode(probe_ids, False)
            serialized, path = _serialize_tokenizer(backend), model_directory / _TOKENIZER_FILE
            is_unchanged = path.is_file() and serialized == _serialize_tokenizer(
                Tokenizer.from_file(str(path))
            )
        if isinstance(template, dict):
            if "default" not in template:
                raise OmniQuantError(
                    f"{model_directory} has the chat templates {', '.join(sorted(template))} but "
                    "no default; save one of them there as chat_template.jinja."
                )
            template = template["default"]
        return cls(
            source_digest=compute_tokenizer_digest(model_directory),
            chat_template=template,
            special_tokens=tokenizer.special_tokens_map,
            split_special_tokens=tokenizer.split_special_tokens,
            clean_up_spaces=clean_up_spaces,
            delegated_strings=_list_delegated_strings(tokenizer),
            serialized_tokenizer=None if is_unchanged else serialized,
        )

    @classmethod
    def read(cls, directory: Path, source_digest: str) -> Self | None:
        """Returns the snapshot in ``directory``, or None unless it has ``source_digest``."""
        try:
            snapshot = cls.model_validate_json((directory / SNAPSHOT_FILE).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        return snapshot if snapshot.source_digest == source_digest else None

    def write(self, directory: Path) -> None:
        """Writes ``SNAPSHOT_FILE`` into ``directory``."""
        (directory / SNAPSHOT_FILE).write_text(self.model_dump_json(), encoding="utf-8")

    def create_tokenizer(self, model_directory: Path) -> Tokenizer:
        """Returns the resolved tokenizer. ``model_directory`` holds the snapshot's source files."""
        with wrap_load_errors(f"the tokenizer in {model_directory}"):
            if self.serialized_tokenizer is None:
                tokenizer = Tokenizer.from_file(str(model_directory / _TOKENIZER_FILE))
            else:
                tokenizer = Tokenizer.from_str(self.serialized_tokenizer)
        _disable_length_limits(tokenizer)
        tokenizer.encode_special_tokens = self.split_special_tokens
        return tokenizer


def compute_tokenizer_digest(model_directory: Path) -> str:
    """Returns a hash of every file in ``model_directory`` that determines its tokenizer."""
    digest = xxhash.xxh3_128(seed=_FORMAT_VERSION)
    for name in sorted(match_files(model_directory, _SOURCE_PATTERNS)):
        content = (model_directory / name).read_bytes()
        digest.update(f"{name} {len(content)} ".encode())
        digest.update(content)
    return digest.hexdigest()


def write_tokenizer_snapshot(directory: Path) -> None:
    """Resolves the tokenizer files in ``directory``, and writes the snapshot beside them.

    An unusable tokenizer must not discard finished weights, so it leaves ``directory`` without a
    snapshot. ``chat`` then reports the error.
    """
    try:
        snapshot = TokenizerSnapshot.resolve(directory)
    except OmniQuantError:
        return
    snapshot.write(directory)


def _disable_length_limits(tokenizer: Tokenizer) -> None:
    tokenizer.no_truncation()
    tokenizer.no_padding()


def _serialize_tokenizer(tokenizer: Tokenizer) -> str:
    _disable_length_limits(tokenizer)
    return str(tokenizer.to_str())


def _list_delegated_strings(tokenizer: Any) -> list[str]:
    strings = []
    if fill_token := getattr(tokenizer, "fill_token", None):  # Code Llama's infilling.
        strings.append(str(fill_token))
    if getattr(tokenizer, "sanitize_control_tokens", False):
        strings += [*sorted(tokenizer.get_added_vocab()), *_CONTROL_TOKEN_MARKERS]
    return strings
