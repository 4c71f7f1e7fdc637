"""A mixed scheme in the built-in runtime, ``bench`` and ``tune``."""

import pytest

import omniquant
from omniquant.architecture import Architecture
from omniquant.benchmark.kernels import list_decoder_ops
from omniquant.checkpoint.served_size import count_weight_bytes
from omniquant.errors import OmniQuantError
from omniquant.models.hub import read_config
from omniquant.runtime import loading
from omniquant.runtime.decoder import Decoder
from tests.mixed_schemes import make_mixed_scheme, quantize_mixed
from tests.runtime.test_agreement import assert_agrees_with_torch
from tests.tiny_models import save_named_model
from tvm_schedules.relax.patterns import find_linear_ops


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mixed")
    model = save_named_model(directory / "fp", "llama3-rope-odd-vocabulary")
    return quantize_mixed(model, directory / "checkpoint")


def test_mixed_checkpoint_agrees_with_torch(checkpoint):
    assert_agrees_with_torch(checkpoint.path)


def test_bench_reports_counted_bytes_of_compiled_mixed_model(checkpoint, tmp_path):
    directory = omniquant.compile(checkpoint.path, tmp_path / "compiled", target="cpu")
    assert loading.Model.open(directory).scheme == checkpoint.scheme
    (result,) = omniquant.bench(directory, tokens=2, prompt_tokens=2, repeats=1)
    expected_bytes = count_weight_bytes(checkpoint.architecture, checkpoint.scheme)
    assert (result.scheme, result.weight_bytes) == ("mixed", expected_bytes)


def test_library_cache_key_depends_on_formats(checkpoint, monkeypatch):
    monkeypatch.setattr(loading, "get_or_create_cache_entry", lambda _kind, key, _write: key)
    monkeypatch.setattr(loading.Library, "open", str)
    architecture = checkpoint.architecture
    schemes = (checkpoint.scheme, *(make_mixed_scheme(architecture, i) for i in range(2)))
    keys = [loading.get_or_build_library(architecture, scheme, "llvm") for scheme in schemes]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("command", ["bench", "tune"])
def test_commands_reject_mixed_scheme_without_checkpoint(command):
    with pytest.raises(OmniQuantError, match="formats of mixed belong to a checkpoint"):
        getattr(omniquant, command)(shape="llama-7b", schemes=["mixed"])


@pytest.mark.parametrize("name", ["llama-gqa-tied-192", "phi3"])
def test_list_decoder_ops_equals_matmuls_of_whole_mixed_model(name, tmp_path):
    architecture = Architecture.from_config(read_config(save_named_model(tmp_path, name)))
    scheme = make_mixed_scheme(architecture)
    decoder = Decoder(architecture, scheme)
    module, _ = decoder.export_tvm({"decode": decoder.get_export_spec()["decode"]})
    assert list_decoder_ops(architecture, scheme) == list(find_linear_ops(module["decode"]))
