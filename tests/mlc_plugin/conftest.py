import functools
import shutil

import pytest

import omniquant
from omniquant.testing import save_tiny_model
from tests.mlc_plugin.commands import compile_for_cpu, convert_checkpoint
from tests.tiny_models import EDGE_CASE_MODELS, VARIANT_MODELS

_DEFAULT_MODEL = ("llama3-rope-odd-vocabulary", "w3g128")


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    """A function that quantizes a new tiny model. The original is in the sibling ``fp_model``."""

    def make(scheme, family="llama", **overrides):
        directory = tmp_path_factory.mktemp(family)
        model = save_tiny_model(directory / "fp_model", family, **overrides)
        return omniquant.quantize(model, scheme, directory / "checkpoint", recipe="rtn")

    return make


@pytest.fixture(scope="session")
def get_converted_model(make_checkpoint):
    """A cached function from a tiny model's name to its checkpoint and converted directory."""

    @functools.cache
    def get(name, scheme, **overrides):
        family, config = (EDGE_CASE_MODELS | VARIANT_MODELS)[name]
        checkpoint = make_checkpoint(scheme, family, **config | overrides)
        return checkpoint, convert_checkpoint(checkpoint, checkpoint.path.with_name("converted"))

    return get


@pytest.fixture(scope="session")
def checkpoint(get_converted_model):
    return get_converted_model(*_DEFAULT_MODEL)[0]


@pytest.fixture(scope="session")
def converted(get_converted_model):
    return get_converted_model(*_DEFAULT_MODEL)[1]


@pytest.fixture(scope="session")
def library(converted):
    return compile_for_cpu(converted)


@pytest.fixture
def converted_copy(converted, tmp_path):
    return shutil.copytree(converted, tmp_path / "copy")


@pytest.fixture
def get_jit_path(monkeypatch):
    """A function that returns the JIT cache's path for a library, without compiling it."""
    from mlc_llm.interface import jit

    is_file = jit.Path.is_file
    monkeypatch.setattr(jit.Path, "is_file", lambda path: path.suffix == ".so" or is_file(path))

    def get(directory, device, **overrides):
        return jit.jit(directory, overrides, device).model_lib_path

    return get
