import errno
import fcntl
import os
import signal
import subprocess
import sys

import pytest

from omniquant.checkpoint.staging import stage_output_directory
from omniquant.errors import OmniQuantError


def write_output(output_directory, on_staged=lambda: None):
    with stage_output_directory(output_directory) as staging:
        (staging.result_directory / "result").write_text("new content")
        on_staged()


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_staging_creates_output_only_on_success(tmp_path):
    output_directory = tmp_path / "new" / "with space"
    with stage_output_directory(output_directory) as staging:
        (staging.result_directory / "result").write_text("new content")
        assert not output_directory.exists()
    assert (list_file_names(output_directory.parent), list_file_names(output_directory)) == (
        ["with space"],
        ["result"],
    )


def test_staging_fills_empty_directory_behind_symlink(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    write_output(tmp_path / "link")
    assert list_file_names(tmp_path / "real") == ["result"]


def test_staging_is_deleted_on_interrupt_without_resume_state(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        write_output(tmp_path / "out", on_staged=lambda: signal.raise_signal(signal.SIGINT))
    assert list_file_names(tmp_path) == []


def test_staging_of_killed_process_does_not_block_next_run(tmp_path):
    program = (
        "import os, pathlib, sys\n"
        "from omniquant.checkpoint.staging import stage_output_directory\n"
        "with stage_output_directory(pathlib.Path(sys.argv[1])) as staging:\n"
        "    (staging.result_directory / 'partial').write_text('x')\n"
        "    os._exit(9)\n"
    )
    output_directory = tmp_path / "out"
    assert (
        subprocess.run([sys.executable, "-c", program, output_directory], check=False).returncode
        == 9
    )
    assert not output_directory.exists()
    write_output(output_directory)
    assert (list_file_names(tmp_path), list_file_names(output_directory)) == (["out"], ["result"])


def test_staging_lock_rejects_second_run_and_preserves_first(tmp_path):
    def start_second_run():
        with pytest.raises(OmniQuantError, match="Another run"):
            write_output(tmp_path / "out")

    write_output(tmp_path / "out", on_staged=start_second_run)
    assert list_file_names(tmp_path / "out") == ["result"]


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_staging_excludes_second_run_if_flock_fails(tmp_path, monkeypatch, error_number):
    def fail_flock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", fail_flock)

    def start_second_run():
        with pytest.raises(OmniQuantError, match=r"Another run.*delete .*soft-lock"):
            write_output(tmp_path / "out")

    if (process_id := os.fork()) == 0:  # A killed run leaves its marker file.
        write_output(tmp_path / "out", on_staged=lambda: os._exit(9))
    os.waitpid(process_id, 0)
    write_output(tmp_path / "out", on_staged=start_second_run)
    assert (list_file_names(tmp_path), list_file_names(tmp_path / "out")) == (["out"], ["result"])


def test_staging_keeps_resume_state_after_failure(tmp_path):
    def save_state_and_fail():
        with stage_output_directory(tmp_path / "out") as staging:
            assert not staging.has_resume_state
            (staging.result_directory / "shard").touch()
            staging.write_state_file("state", b"old")
            staging.write_state_file("state", b"new")
            raise RuntimeError

    with pytest.raises(RuntimeError):
        save_state_and_fail()
    with stage_output_directory(tmp_path / "out") as staging:
        assert (staging.directory / "state").read_bytes() == b"new"
    assert (list_file_names(tmp_path), list_file_names(tmp_path / "out")) == (["out"], ["shard"])


def test_staging_never_replaces_existing_files(tmp_path):
    (tmp_path / "user_file").write_text("user content")
    for output_directory in (tmp_path, tmp_path / "user_file", tmp_path / "user_file" / "child"):
        with pytest.raises(OmniQuantError, match="choose another output directory"):
            write_output(output_directory)
    assert list_file_names(tmp_path) == ["user_file"]
    assert (tmp_path / "user_file").read_text() == "user content"


def test_staging_keeps_result_if_output_becomes_non_empty(tmp_path):
    (output_directory := tmp_path / "out").mkdir()
    with pytest.raises(OmniQuantError, match="the result is in"):
        write_output(output_directory, on_staged=(output_directory / "user_file").touch)
    assert list_file_names(output_directory) == ["user_file"]
    assert len(list(tmp_path.glob(".*/*/result"))) == 1


def test_staging_rejects_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OmniQuantError, match="working directory"):
        write_output(tmp_path)
