"""The files that accompany a model's weights: tokenizer, chat templates and licenses.

Code and pickles are never among them.
"""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from omniquant.utils.config_files import read_config_text, read_json_object
from omniquant.utils.hub import HubModel, IncompleteCacheError
from omniquant.utils.progress import logger
from omniquant.utils.shareable import write_shareable_file

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "tekken.json",
    "spiece.model",
    "sentencepiece.bpe.model",
)
"""A tokenizer has at least one of these."""
TOKENIZER_PATTERNS = (
    *VOCABULARY_FILES,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
)
_GENERATION_CONFIG_FILE = "generation_config.json"
_FILES_WITH_METADATA = ("tokenizer_config.json", _GENERATION_CONFIG_FILE)
# Fields in which transformers records the paths from which it loaded a tokenizer.
_PATH_FIELD = re.compile(r"_?name_or_path|\w+_file")

# In any letter case, such as LICENSE-MODEL or Notice.txt.
_LICENSE_PATTERNS = tuple(
    "".join(f"[{letter}{letter.lower()}]" for letter in stem) + "*"
    for stem in ("LICENSE", "LICENCE", "NOTICE", "COPYING", "USE_POLICY")
)
_LICENSE_SUFFIX = re.compile(r"|\.(?:txt|md|rst|pdf|html|docx|\d+)|\.[A-Z][\w-]+")


def list_auxiliary_files(directory: Path) -> list[str]:
    """Returns the sorted relative paths of the auxiliary files in ``directory``."""
    licenses = (
        name
        for name in match_files(directory, _LICENSE_PATTERNS)
        if _LICENSE_SUFFIX.fullmatch(Path(name).suffix)
    )
    return sorted(
        [*match_files(directory, (*TOKENIZER_PATTERNS, _GENERATION_CONFIG_FILE)), *licenses]
    )


def match_files(directory: Path, patterns: Iterable[str]) -> list[str]:
    """Returns the relative paths of the files in ``directory`` that match glob ``patterns``."""
    paths = (path for pattern in patterns for path in directory.glob(pattern))
    return [path.relative_to(directory).as_posix() for path in paths if path.is_file()]


def is_model_text_file(name: str) -> bool:
    """Returns whether transformers decodes the file ``name`` as UTF-8."""
    return name.endswith((".json", ".jinja")) or name in ("merges.txt", "vocab.txt")


def check_auxiliary_files(directory: Path) -> None:
    """Raises the ``OmniQuantError`` that ``copy_auxiliary_files`` would raise, if any."""
    for name in filter(is_model_text_file, list_auxiliary_files(directory)):
        (read_json_object if name in _FILES_WITH_METADATA else read_config_text)(directory / name)


def copy_auxiliary_files(source_directory: Path, output_directory: Path) -> None:
    """Copies the auxiliary files, as UTF-8 and without the local paths in their metadata."""
    for name in list_auxiliary_files(source_directory):
        source, destination = source_directory / name, output_directory / name
        destination.parent.mkdir(exist_ok=True)
        if name in _FILES_WITH_METADATA:
            fields = read_json_object(source).items()
            kept = {key: value for key, value in fields if not _PATH_FIELD.fullmatch(key)}
            write_shareable_file(destination, kept)
        elif is_model_text_file(name):
            destination.write_bytes(read_config_text(source).encode())
        else:
            shutil.copyfile(source, destination)


def download_auxiliary_files(hub_model: HubModel) -> None:
    """Downloads the auxiliary files and the model card of ``hub_model``."""
    hub_model.download((*TOKENIZER_PATTERNS, _GENERATION_CONFIG_FILE, "omniquant_*.json"))
    try:
        hub_model.download((*_LICENSE_PATTERNS, "README.md"))
    except IncompleteCacheError:  # transformers caches a model without these files.
        logger.warning(
            f"The Hub is unreachable, and the cache lacks the model card or a license file of "
            f"{hub_model.name}."
        )
