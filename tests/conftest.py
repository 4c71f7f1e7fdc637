import os
import signal

import pytest


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    """Keeps tests from reading or writing the user's cache of compiled libraries."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "OMNIQUANT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def default_sigint_handler():
    """Restores SIGINT, which some tests send and a shell ignores in its background jobs."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)
