import errno
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import omniquant
from omniquant import OmniQuantError
from omniquant.compiler.cache import (
    compute_package_digest,
    compute_source_digest,
    get_or_create_cache_entry,
)

ROOT = Path(omniquant.__file__).parents[1]
CONTENT = bytes(range(250)) * 40
WRITE_AND_WAIT = """
import sys
from omniquant.compiler.cache import get_or_create_cache_entry
get_or_create_cache_entry("weights", "killed", lambda _: (print(flush=True), sys.stdin.read()))
"""


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("OMNIQUANT_CACHE", str(directory))
    return directory


def write_content(directory):
    (directory / "nested").mkdir()
    (directory / "nested" / "empty").touch()
    (directory / "data").write_bytes(CONTENT)


def create_entry(key, kind="weights", idle_hours=0):
    entry = get_or_create_cache_entry(kind, key, write_content)
    os.utime(entry, (time.time() - 3600 * idle_hours,) * 2)
    return entry


def flip_bit(path):
    """Keeps the size and the modification time."""
    status, content = path.stat(), bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("name", ["data", "checksums.json"])
@pytest.mark.parametrize("damage", [flip_bit, Path.unlink, lambda path: path.write_bytes(b"")])
def test_cache_rebuilds_a_damaged_entry(name, damage):
    entry = create_entry("key")
    expected_checksums = (entry / "checksums.json").read_bytes()
    damage(entry / name)
    assert create_entry("key") == entry
    assert (entry / "data").read_bytes() == CONTENT
    assert (entry / "checksums.json").read_bytes() == expected_checksums


def test_cache_removes_a_partial_directory_once_its_writer_is_dead(cache_directory):
    create_entry("key", "libraries")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITE_AND_WAIT], cwd=ROOT, **pipes) as writer:
        writer.stdout.readline()
        create_entry("key", "libraries")
        partial_directories = list(cache_directory.glob("*/.*.partial"))
        writer.kill()
    assert len(partial_directories) == 1
    create_entry("key", "libraries")
    assert not partial_directories[0].exists()


def test_cache_writes_an_entry_once_for_concurrent_callers():
    directories = []

    def write_slowly(directory):
        directories.append(directory)
        time.sleep(0.2)

    arguments = ("weights", "key", write_slowly)
    threads = [threading.Thread(target=get_or_create_cache_entry, args=arguments) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(directories) == 1


def test_cache_evicts_the_least_recently_used_entries(monkeypatch):
    entries = [create_entry(str(index), idle_hours=9 - index) for index in range(4)]
    get_or_create_cache_entry("weights", "0", write_content)
    entry_bytes = sum(path.stat().st_size for path in entries[0].rglob("*"))
    monkeypatch.setenv("OMNIQUANT_CACHE_LIMIT", f"{3 * entry_bytes}B")
    entries.append(create_entry("new"))
    assert [entry.exists() for entry in entries] == [True, False, False, True, True]


def test_eviction_keeps_entries_in_use_and_all_other_files(cache_directory, monkeypatch):
    evicted = create_entry("old", idle_hours=2)
    kept = [create_entry("recent"), create_entry("only library", "libraries", idle_hours=5)]
    for name in ("cards.json", "weights/notes.txt", f"runs/{'a' * 32}/log", f"runs/{'b' * 32}/log"):
        kept.append(path := cache_directory / name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(CONTENT)
        os.utime(path.parent, (0, 0))
    monkeypatch.setenv("OMNIQUANT_CACHE_LIMIT", "0")
    kept.append(create_entry("new"))
    assert not evicted.exists()
    assert all(path.exists() for path in kept)


def test_cache_rejects_an_invalid_limit_before_writing(monkeypatch):
    monkeypatch.setenv("OMNIQUANT_CACHE_LIMIT", "large")
    with pytest.raises(OmniQuantError, match="OMNIQUANT_CACHE_LIMIT is 'large'"):
        get_or_create_cache_entry("weights", "key", pytest.fail)


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EFBIG, os.strerror(errno.EFBIG)),
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
        RuntimeError("Compilation error:\nld: final link failed: No space left on device\n"),
    ],
)
def test_write_error_is_one_line_that_names_the_cache(cache_directory, error):
    def fail_write(directory):
        raise error

    with pytest.raises(OmniQuantError, match=r"\ACannot write to .*OMNIQUANT_CACHE.*\Z") as info:
        get_or_create_cache_entry("weights", "key", fail_write)
    assert str(cache_directory) in str(info.value)
    assert not list(cache_directory.glob("weights/*"))


def test_cache_path_that_is_a_file_is_reported_but_a_read_error_is_not(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError):
        get_or_create_cache_entry("weights", "key", lambda _: (tmp_path / "absent").read_bytes())
    (tmp_path / "file").touch()
    monkeypatch.setenv("OMNIQUANT_CACHE", str(tmp_path / "file"))
    with pytest.raises(OmniQuantError, match=r"Not a directory.*OMNIQUANT_CACHE"):
        create_entry("key")


def test_cache_never_exposes_a_partial_entry():
    def write_and_interrupt(directory):
        (directory / "partial").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        get_or_create_cache_entry("test", "key", write_and_interrupt)
    entry = get_or_create_cache_entry(
        "test", "key", lambda directory: (directory / "complete").touch()
    )
    assert {file.name for file in entry.parent.glob("*/*")} == {"complete", "checksums.json"}
    assert get_or_create_cache_entry("test", "key", write_and_interrupt) == entry


@pytest.mark.parametrize("package", ["omniquant/compiler", "omniquant/runtime", "tvm_schedules"])
def test_source_digest_changes_with_each_source_file(package, monkeypatch):
    files = [*(ROOT / package).rglob("*.py"), *(ROOT / package).rglob("*.json")]
    assert len(files) > 5
    uncached_function = compute_package_digest.__wrapped__
    monkeypatch.setattr("omniquant.compiler.cache.compute_package_digest", uncached_function)
    original_digest, read_bytes = compute_source_digest(), Path.read_bytes
    # Simulates the edit, because other test processes read the same files.
    monkeypatch.setattr(Path, "read_bytes", lambda file: read_bytes(file) + suffixes.get(file, b""))
    suffixes = {}
    assert compute_source_digest() == original_digest
    for file in files:
        suffixes = {file: b"\n"}
        assert compute_source_digest() != original_digest, file


def test_source_digest_covers_extra_packages(tmp_path):
    (tmp_path / "module.py").write_text("value = 1")
    original_digest = compute_source_digest(tmp_path)
    (tmp_path / "module.py").write_text("value = 2")
    assert compute_source_digest(tmp_path) != original_digest
