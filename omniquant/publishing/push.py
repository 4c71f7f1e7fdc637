"""``omniquant push``: uploads a checkpoint or a deployed directory to the Hugging Face Hub."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    CommitOperationAdd,
    CommitOperationDelete,
    HfApi,
    ModelInfo,
    errors,
    get_token,
    repocard,
)
from huggingface_hub.utils import validate_repo_id

from omniquant.errors import OmniQuantError, summarize_error
from omniquant.models.hub import could_be_hub_name
from omniquant.models.license import MODEL_CARD_FILE
from omniquant.publishing.card import find_license_metadata, read_evaluation_section, render_card
from omniquant.publishing.checksummed_files import add_checksum, has_valid_checksum, is_replaceable
from omniquant.publishing.package import ModelPackage, is_model_file
from omniquant.utils.progress import logger

_MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class Upload:
    """The result of ``omniquant.push``."""

    url: str | None
    """The repository's page. None for a dry run."""
    private: bool
    files: list[str]
    """The uploaded files, including the model card."""
    skipped: list[str]
    """The entries of the directory that are not part of the model, and were not uploaded."""
    size_bytes: int
    card: str
    """The text of the repository's model card."""


def push(
    model: str | Path,
    repo_id: str,
    *,
    public: bool = False,
    overwrite: bool = False,
    license: str | None = None,
    checkpoint: str | Path | None = None,
    dry_run: bool = False,
) -> Upload:
    """Uploads the files of ``model`` and a model card in one commit. It changes no local file.

    The token is that of ``hf auth login`` or ``HF_TOKEN``.

    Args:
        model: A checkpoint, or the output directory of ``omniquant deploy``.
        repo_id: The repository, as ``owner/name``. It is created if necessary.
        public: Whether the repository is public afterwards. Without it, a new repository is
            private, and an existing public one is rejected.
        overwrite: Whether to replace another model, or an edited card, in the repository.
        license: The Hub's identifier of the license, such as ``apache-2.0``. Defaults to the base
            model's.
        checkpoint: The checkpoint from which a deployed ``model`` was converted, whose evaluation
            goes into the card. Defaults to the one that ``deploy`` kept in ``model``, if any.
        dry_run: Whether to return the files and the card without uploading them.

    Raises:
        OmniQuantError: The model is damaged, the repository is not suitable, or a request failed.
    """
    _check_repo_id(repo_id)
    package = ModelPackage.open(model, checkpoint)
    if not dry_run and get_token() is None:
        raise OmniQuantError("No Hub token was found; run `hf auth login`, or set HF_TOKEN.")
    package.verify()
    card = _build_card(package, repo_id, license)
    skipped = package.list_other_entries()
    if skipped:
        logger.info(f"Not part of the model, and not uploaded: {_format_names(skipped)}.")
    url = None
    if not dry_run:
        with _wrap_hub_errors(repo_id):
            url, card = _upload_package(package, card, repo_id, public, overwrite)
    files = sorted([*package.files, MODEL_CARD_FILE])
    return Upload(url, not public, files, skipped, package.size_bytes, card.decode())


def _check_repo_id(repo_id: str) -> None:
    try:
        validate_repo_id(repo_id)
        is_valid = could_be_hub_name(repo_id)
    except errors.HFValidationError:
        is_valid = False
    if not is_valid:
        raise OmniQuantError(f"{repo_id!r} is not a repository name; write it as OWNER/NAME.")


def _build_card(package: ModelPackage, repo_id: str, license_id: str | None) -> bytes:
    """Returns the user's own card unchanged if there is one, and otherwise a generated card."""
    path = package.directory / MODEL_CARD_FILE
    if path.is_file() and not is_replaceable(path):
        if license_id is not None:
            raise OmniQuantError(
                f"--license does not apply to your own {path}; set `license` in its metadata."
            )
        try:
            path.read_bytes().decode()
        except UnicodeDecodeError:
            raise OmniQuantError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
        logger.info(f"Using your {path} as the model card.")
        return path.read_bytes()
    license_metadata = {"license": license_id} if license_id else find_license_metadata(package)
    if not license_metadata:
        logger.warning("The base model's card names no license; set one with --license.")
    section = read_evaluation_section(package.checkpoint) if package.checkpoint else ""
    if not section:
        option = ", and pass --checkpoint" if package.checkpoint is None else ""
        logger.info(
            f"The card has no quality figures; to add them, run `omniquant report`{option}."
        )
    return add_checksum(render_card(package, section, repo_id, license_metadata))


def _upload_package(
    package: ModelPackage, card: bytes, repo_id: str, public: bool, overwrite: bool
) -> tuple[str, bytes]:
    """Returns the repository's URL, and the card that it has afterwards."""
    api = HfApi()
    # Private even with `public`, so that a failed upload publishes nothing.
    url = api.create_repo(repo_id, private=True, exist_ok=True)
    info = api.model_info(repo_id, files_metadata=True)
    if not info.private and not public:
        raise OmniQuantError(
            f"{repo_id} is public; pass --public to upload to it, or choose a new name."
        )
    remote_blob_ids = {sibling.rfilename: sibling.blob_id for sibling in info.siblings or ()}
    if not overwrite:
        _check_holds_no_other_model(package, repo_id, remote_blob_ids)
        if MODEL_CARD_FILE in remote_blob_ids:
            card = _select_card(api, info, card)
    stale_names = [
        name for name in remote_blob_ids if is_model_file(name) and name not in package.files
    ]
    contents: dict[str, Path | bytes] = {**package.files, MODEL_CARD_FILE: card}
    api.create_commit(
        repo_id,
        [
            *(CommitOperationAdd(name, content) for name, content in contents.items()),
            *(CommitOperationDelete(name) for name in stale_names),
        ],
        commit_message=f"Upload {package.scheme} weights",
        parent_commit=info.sha,
    )
    if public and info.private:
        api.update_repo_settings(repo_id, private=False)
    return str(url), card


def _check_holds_no_other_model(
    package: ModelPackage, repo_id: str, remote_blob_ids: dict[str, str | None]
) -> None:
    content = package.read_file(package.index_file)
    blob_id = hashlib.sha1(b"blob %d\0%b" % (len(content), content), usedforsecurity=False)
    is_same_model = remote_blob_ids.get(package.index_file) == blob_id.hexdigest()
    model_files = sorted(filter(is_model_file, remote_blob_ids))
    if model_files and not is_same_model:
        raise OmniQuantError(
            f"{repo_id} holds another model ({_format_names(model_files)}); "
            "choose a new name, or pass --overwrite to replace it."
        )


def _select_card(api: HfApi, info: ModelInfo, card: bytes) -> bytes:
    """Returns the repository's card if a person wrote its text, and otherwise ``card``."""
    with tempfile.TemporaryDirectory() as directory:
        path = api.hf_hub_download(info.id, MODEL_CARD_FILE, revision=info.sha, local_dir=directory)
        remote_card = Path(path).read_bytes()
    # A repository that was created on the website has a card with only metadata.
    text = repocard.REGEX_YAML_BLOCK.sub("", remote_card.decode(errors="replace"), count=1)
    if remote_card == card or has_valid_checksum(remote_card) or not text.strip():
        return card
    logger.warning(f"Keeping the edited model card of {info.id}; --overwrite replaces it.")
    return remote_card


@contextmanager
def _wrap_hub_errors(repo_id: str) -> Iterator[None]:
    try:
        yield
    except OmniQuantError:
        raise
    except Exception as error:  # huggingface_hub also raises the errors of its HTTP library.
        cause, hint = summarize_error(error), "check the connection, and run the command again"
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            cause = " ".join(f"status {status}: {error.server_message or cause}".split())
            if status in (401, 403):
                owner = repo_id.partition("/")[0]
                hint = f"run `hf auth login` with a token that can write to {owner}"
        elif isinstance(error, ValueError) and MODEL_CARD_FILE in str(error):
            cause = " ".join(str(error).split())
            hint = "correct --license, or the metadata of your model card"
        raise OmniQuantError(f"Uploading to {repo_id} failed ({cause}); {hint}.") from error


def _format_names(names: list[str]) -> str:
    remaining_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {remaining_count} more" if remaining_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
