"""Each general family goes through ``quantize`` and MLC-LLM's own model class.

To add a family, add a case to a module of ``general_cases``.
"""

import functools
import pickle

import pytest

import omniquant
from omniquant.compiler.support import get_mlc_model_type
from tests.emulation.device import run_python
from tests.mlc_plugin import general_library
from tests.mlc_plugin.commands import A100, CPU, convert_checkpoint, needs_mlc, trace_model
from tests.mlc_plugin.general_cases import load_cases
from tests.mlc_plugin.test_gpu_targets import assert_nvcc_accepts, get_device_sources, needs_nvcc
from tests.tiny_models import save_named_model
from tests.tvm_schedules.decode_scenario import assert_phases_match_pytorch
from tvm_schedules.relax.patterns import find_linear_ops
from tvm_schedules.versions import tvm_core

CASES = load_cases()
pytestmark = [needs_mlc, pytest.mark.parametrize("name", CASES, scope="module")]


@pytest.fixture(scope="module")
def general_checkpoint(name, tmp_path_factory):
    from mlc_llm.model import MODELS

    case, directory = CASES[name], tmp_path_factory.mktemp(name)
    model = save_named_model(directory / "fp_model", name, **case.config_overrides)
    checkpoint = omniquant.quantize(model, case.scheme, directory / "checkpoint", recipe="rtn")
    if (model_type := get_mlc_model_type(checkpoint.architecture)) and model_type not in MODELS:
        pytest.skip(f"this MLC-LLM has no {model_type}")
    return checkpoint


@pytest.fixture(scope="module")
def directory(general_checkpoint):
    return convert_checkpoint(general_checkpoint, general_checkpoint.path.with_name("converted"))


@pytest.fixture(scope="module")
def get_executable(directory):
    return functools.cache(functools.partial(general_library.build_reduced_executable, directory))


def test_general_route_traces_every_quantized_weight(name, general_checkpoint, directory):
    """The matmuls of a step have as many quantized weights as the checkpoint's blocks, or more."""
    module = trace_model(directory, A100 if CASES[name].is_gpu_only else CPU)
    (function,) = (
        function
        for variable, function in module.functions_items()
        if variable.name_hint in ("batch_verify", "batch_verify_tokens")
    )
    formats = [op.packed_format for op in find_linear_ops(function)]
    *block_formats, head_format = formats
    weight_count = sum(
        matrix.rows * matrix.columns for matrix in block_formats if matrix.is_quantized
    )
    assert weight_count >= general_checkpoint.architecture.total_block_weight_count
    assert head_format.rows == general_checkpoint.architecture.vocab_size


def test_general_route_matches_pytorch_logits(
    name, general_checkpoint, directory, get_executable, tmp_path
):
    library, is_gpu_only = tmp_path / "model.so", CASES[name].is_gpu_only
    if is_gpu_only and tvm_core.cuda().exist:
        pytest.skip("with a GPU present, libraries contain no source to emulate")
    get_executable(A100 if is_gpu_only else CPU).export_library(str(library))
    if is_gpu_only:
        run_python("-m", general_library.__name__, directory, library, tmp_path / "results")
        phases = pickle.loads((tmp_path / "results").read_bytes())
    else:
        phases = general_library.run_phases(directory, library, tvm_core.cpu())
    assert_phases_match_pytorch(phases, general_checkpoint)


@needs_nvcc
def test_general_route_builds_with_nvcc(name, get_executable, tmp_path):
    sources = get_device_sources(get_executable(A100))
    assert "mma.sync" in "".join(sources)
    assert_nvcc_accepts(sources, tmp_path)
