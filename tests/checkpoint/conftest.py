import shutil
from pathlib import Path

import pytest


@pytest.fixture
def checkpoint_directory(tmp_path):
    """A copy of the format 1 checkpoint that a test may modify."""
    return shutil.copytree(Path(__file__).parent / "version1", tmp_path / "checkpoint")
