"""The location of the cache directory."""

import sys

import pytest

from tvm_schedules.cache_directory import get_cache_directory


@pytest.mark.skipif(sys.platform != "linux", reason="tests the paths on Linux")
def test_cache_directory_prefers_override_then_xdg_then_home(monkeypatch, tmp_path):
    monkeypatch.setenv("OMNIQUANT_CACHE", str(tmp_path / "override"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("HOME", str(tmp_path))
    assert get_cache_directory() == tmp_path / "override"
    monkeypatch.delenv("OMNIQUANT_CACHE")
    assert get_cache_directory() == tmp_path / "xdg" / "omniquant"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert get_cache_directory() == tmp_path / ".cache" / "omniquant"
