"""The on-disk cache of compiled libraries, converted weights and resolved tokenizers.

An entry is the directory ``KIND/HASH``. It is written under a temporary name while a lock is held,
and is verified against its checksums on every use. Its modification time is that of its last use.
"""

import errno
import functools
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError

import omniquant
import tvm_schedules
from omniquant.compiler.checksums import find_damaged_file, write_checksums
from omniquant.errors import OmniQuantError
from omniquant.utils.atomic import write_directory_atomically
from omniquant.utils.progress import logger
from tvm_schedules.cache_directory import get_cache_directory
from tvm_schedules.cuda import config_store

DEFAULT_LIMIT_BYTES = 20 * 2**30
_LIMIT_VARIABLE = "OMNIQUANT_CACHE_LIMIT"
# Another process may be about to open an entry that it has just looked up.
_MIN_IDLE_SECONDS = 600
# Only these subdirectories are scanned, because OMNIQUANT_CACHE may hold the user's files too.
_KINDS = ("libraries", "weights", "tokenizers", "model-checks", "mlc-libraries", "mlc-weights")
_HASH_LENGTH = 32
_HASH_GLOB = "[0-9a-f]" * _HASH_LENGTH
_WRITE_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


class WriteError(OmniQuantError):
    """A directory is full or not writable."""


def get_or_create_cache_entry(kind: str, key: str, write_entry: Callable[[Path], None]) -> Path:
    """Returns the directory of an intact cache entry, which is written if it is absent or damaged.

    Args:
        kind: The subdirectory of the cache, such as "libraries".
        key: A string that identifies every input of the entry.
        write_entry: Writes the entry's files into the empty directory that it receives.

    Raises:
        WriteError: The cache is full or not writable.
    """
    root, kinds = get_cache_directory(), {*_KINDS, kind}
    directory = root / kind / hashlib.sha256(key.encode()).hexdigest()[:_HASH_LENGTH]
    _remove_partial_directories(root, kinds)
    with suppress(OSError):  # The entry may be absent, or the cache read-only.
        os.utime(directory)
    if find_damaged_file(directory) is None:
        return directory

    limit_bytes = _read_limit_bytes()
    hint = "free some space there, or set OMNIQUANT_CACHE to a writable directory"
    with wrap_write_errors(root, hint), _lock_entry(directory, blocking=True):
        if (damaged_file := find_damaged_file(directory)) is None:
            return directory  # Another process wrote it while this one waited for the lock.
        if directory.exists():
            logger.warning(f"{damaged_file} is missing or damaged; rebuilding its cache entry.")
            shutil.rmtree(directory)
        _evict_entries(root, kinds, limit_bytes)
        with write_directory_atomically(directory, replace=False) as temporary_directory:
            write_entry(temporary_directory)
            write_checksums(temporary_directory)
        _evict_entries(root, kinds, limit_bytes)
    return directory


@contextmanager
def wrap_write_errors(directory: Path, hint: str) -> Iterator[None]:
    """Raises a failure to write in ``directory`` as a ``WriteError`` that ends in ``hint``."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        if (cause := _get_write_failure_cause(error, directory)) is None:
            raise
        raise WriteError(f"Cannot write to {directory}: {cause}; {hint}.") from error


def _get_write_failure_cause(error: Exception, directory: Path) -> str | None:
    # TVM raises the linker's output as a RuntimeError.
    for cause in map(os.strerror, _WRITE_ERROR_CODES):
        if cause in str(error):
            return cause
    if isinstance(error, OSError) and isinstance(error.filename, (str, Path)):
        path, directory = Path(error.filename).resolve(), directory.resolve()
        if path.is_relative_to(directory) or directory.is_relative_to(path):
            return error.strerror
    return None


@contextmanager
def _lock_entry(directory: Path, blocking: bool) -> Iterator[bool]:
    """Yields whether the lock was acquired. The kernel releases it if the process is killed."""
    import filelock  # Only a cache miss needs it, and it is slow to import.

    # Entries share 256 lock files per kind, so that no lock file ever needs to be deleted.
    path = directory.parents[1] / "locks" / f"{directory.parent.name}-{directory.name[:2]}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path, fallback_to_soft=False)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            if blocking:
                logger.info(f"Waiting for another process that writes to {directory.parent}.")
                stack.enter_context(lock)
        except OSError as error:
            # Without flock, concurrent writers duplicate their work, but each rename is atomic.
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        yield lock.is_locked


def _remove_partial_directories(root: Path, kinds: set[str]) -> None:
    """Deletes the temporary directories whose writer is dead, and thus holds no lock."""
    for kind in kinds:
        with suppress(OSError):
            for path in list((root / kind).glob(f".{_HASH_GLOB}.*.partial")):
                entry = path.with_name(path.name[1 : 1 + _HASH_LENGTH])
                with _lock_entry(entry, blocking=False) as is_locked:
                    if is_locked:
                        shutil.rmtree(path)


def _read_limit_bytes() -> int:
    value = os.environ.get(_LIMIT_VARIABLE) or DEFAULT_LIMIT_BYTES
    try:
        return TypeAdapter(ByteSize).validate_python(value)
    except ValidationError:
        raise OmniQuantError(
            f"{_LIMIT_VARIABLE} is {value!r}; set it to a size such as 20GiB or 500MB."
        ) from None


def _evict_entries(root: Path, kinds: set[str], limit_bytes: int) -> None:
    """Deletes the least recently used entries until the cache fits ``limit_bytes``.

    The most recent entry of each kind is kept, so a model larger than the limit is not rebuilt on
    every run.
    """
    total_bytes, candidates = 0, []
    for kind in kinds:
        entries = []
        for directory in (root / kind).glob(_HASH_GLOB):
            with suppress(OSError):  # Another process may be deleting it.
                size_bytes = sum(path.stat().st_size for path in directory.rglob("*"))
                entries.append((directory.stat().st_mtime, size_bytes, directory))
                total_bytes += size_bytes
        candidates += sorted(entries)[:-1]
    for last_use_time, size_bytes, directory in sorted(candidates):
        if total_bytes <= limit_bytes or time.time() - last_use_time < _MIN_IDLE_SECONDS:
            break
        shutil.rmtree(directory, ignore_errors=True)
        total_bytes -= size_bytes


@functools.cache
def compute_package_digest() -> str:
    """Returns a hash of the Python and JSON files of ``omniquant`` and ``tvm_schedules``."""
    return _hash_sources(Path(tvm_schedules.__file__).parent, Path(omniquant.__file__).parent)


def compute_source_digest(*extra_packages: Path) -> str:
    """Returns a hash of everything that determines the generated code, for use in cache keys.

    It covers ``compute_package_digest``, the Python and JSON files in the directories
    ``extra_packages``, and the user's tuning database.
    """
    digest = hashlib.sha256((compute_package_digest() + _hash_sources(*extra_packages)).encode())
    digest.update(config_store.read_user_database_bytes())
    return digest.hexdigest()[:16]


def _hash_sources(*packages: Path) -> str:
    digest = hashlib.sha256()
    for package in packages:
        for file in sorted([*package.rglob("*.py"), *package.rglob("*.json")]):
            digest.update(file.read_bytes())
    return digest.hexdigest()
