"""A mixed scheme through MLC-LLM's commands."""

import shutil

import pytest

from tests.mixed_schemes import quantize_mixed
from tests.mlc_plugin.commands import (
    CPU,
    compile_for_cpu,
    convert_checkpoint,
    edit_json,
    get_mlc_error,
    make_config_arguments,
    needs_mlc,
    read_chat_config,
    run_mlc,
)
from tests.mlc_plugin.reference import assert_logits_match_pytorch
from tests.tiny_models import save_named_model

pytestmark = needs_mlc
QUANTIZATION = "omniquant_mixed"


@pytest.fixture(scope="module")
def fp_model(tmp_path_factory):
    return save_named_model(tmp_path_factory.mktemp("mixed") / "fp", "llama3-rope-odd-vocabulary")


def convert_mixed(fp_model, offset):
    checkpoint = quantize_mixed(fp_model, fp_model.with_name(f"checkpoint-{offset}"), offset)
    return checkpoint, convert_checkpoint(checkpoint, fp_model.with_name(f"converted-{offset}"))


@pytest.fixture(scope="module")
def model(fp_model):
    return convert_mixed(fp_model, 0)


@pytest.fixture(scope="module")
def other_model(fp_model):
    return convert_mixed(fp_model, 1)


@pytest.fixture(scope="module")
def library(model):
    return compile_for_cpu(model[1])


def test_mixed_logits_match_pytorch(model, library):
    assert_logits_match_pytorch(*model, library)


def test_mixed_chat_rejects_library_of_other_formats(other_model, library):
    error = get_mlc_error("chat", other_model[1], "--model-lib", library)
    assert "another shape or format" in error


def test_mixed_jit_cache_key_depends_on_formats(model, other_model, get_jit_path, tmp_path):
    copy = shutil.copytree(model[1], tmp_path / "copy")
    path, copy_path, other_path = (get_jit_path(d, CPU) for d in (model[1], copy, other_model[1]))
    assert path == copy_path != other_path


@pytest.mark.parametrize("command", ["chat", "compile"])
def test_mixed_commands_reject_config_of_other_formats(command, model, other_model, tmp_path):
    copy = shutil.copytree(model[1], tmp_path / "copy")
    run_mlc("gen_config", *make_config_arguments(other_model[0].path, QUANTIZATION, copy))
    assert "of different models" in get_mlc_error(command, copy)


def test_mixed_compile_rejects_config_without_formats(model, tmp_path):
    path = shutil.copy(model[1] / "mlc-chat-config.json", tmp_path)
    edit_json(
        tmp_path / "mlc-chat-config.json",
        lambda config: config["model_config"].pop("omniquant_layer_formats"),
    )
    error = get_mlc_error("compile", path, "--device", CPU, "-o", tmp_path / "model.so")
    assert "lacks the formats" in error


def test_mixed_commands_reject_full_precision_model(fp_model, tmp_path):
    output = tmp_path / "out"
    for arguments in (
        ("convert_weight", fp_model, "--quantization", QUANTIZATION, "-o", output),
        ("gen_config", *make_config_arguments(fp_model, QUANTIZATION, output)),
    ):
        assert "-q mixed --max-size" in get_mlc_error(*arguments)
    assert not list(output.glob("*"))


def test_mixed_chat_config_stores_formats_of_checkpoint(model):
    checkpoint, directory = model
    formats = read_chat_config(directory)["model_config"]["omniquant_layer_formats"]
    assert formats == checkpoint.manifest.layer_formats
