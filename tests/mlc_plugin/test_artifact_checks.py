"""Errors for files that are missing or do not belong together."""

import shutil

import pytest

from omniquant.errors import OmniQuantError
from tests.mlc_plugin.commands import (
    CPU,
    convert_checkpoint,
    edit_json,
    get_mlc_error,
    make_config_arguments,
    needs_mlc,
    run_mlc,
    run_mlc_subprocess,
)
from tvm_schedules.layout import LAYOUT_VERSION

pytestmark = needs_mlc
QUANTIZATION = "omniquant_w3g128"
for_each_engine_command = pytest.mark.parametrize("command", ["chat", "serve"])


def test_cli_error_is_one_line_with_exit_status_1(checkpoint, tmp_path):
    options = ("--quantization", "omniquant_w4g128", "-o", tmp_path / "out")
    result = run_mlc_subprocess("convert_weight", checkpoint.path, *options)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    assert "w3g128 checkpoint, not omniquant_w4g128" in line


@pytest.mark.parametrize("name", ["omniquant_w3g64", "q4f16_1"])
def test_commands_reject_checkpoint_of_other_scheme(name, checkpoint, tmp_path):
    hint = f"--quantization {QUANTIZATION}"
    assert hint in get_mlc_error(
        "convert_weight", checkpoint.path, "--quantization", name, "-o", tmp_path
    )
    assert hint in get_mlc_error(
        "gen_config", *make_config_arguments(checkpoint.path, name, tmp_path)
    )


@pytest.mark.parametrize(
    "file_name", ["config.json", "model-block-001.safetensors", "omniquant.json"]
)
def test_convert_weight_rejects_checkpoint_with_missing_file(file_name, checkpoint, tmp_path):
    damaged = shutil.copytree(checkpoint.path, tmp_path / "damaged")
    (damaged / file_name).unlink()
    assert file_name in get_mlc_error(
        "convert_weight", f"--quantization={QUANTIZATION}", "-o", tmp_path / "o", damaged
    )


def test_gen_config_rejects_missing_directory(tmp_path):
    assert "nowhere" in get_mlc_error(
        "gen_config", *make_config_arguments(tmp_path / "nowhere", QUANTIZATION, tmp_path)
    )


def test_gen_config_rejects_wrong_model_type(checkpoint, tmp_path):
    arguments = make_config_arguments(checkpoint.path, QUANTIZATION, tmp_path)
    assert "not mistral" in get_mlc_error("gen_config", *arguments, "--model-type", "mistral")


@pytest.mark.parametrize("command", ["chat", "serve", "compile"])
def test_commands_reject_unconverted_checkpoint(command, checkpoint):
    assert "convert_weight" in get_mlc_error(command, checkpoint.path)


@pytest.mark.parametrize(
    ("file_name", "hint"),
    [
        ("mlc-chat-config.json", "gen_config"),
        ("tensor-cache.json", "convert_weight"),
        ("params_shard_0.bin", "convert_weight"),
        ("tokenizer.json", "gen_config"),
    ],
)
@for_each_engine_command
def test_engine_rejects_directory_with_missing_file(command, file_name, hint, converted_copy):
    (converted_copy / file_name).unlink()
    message = get_mlc_error(command, converted_copy)
    assert file_name in message
    assert f"mlc_llm {hint}" in message


@for_each_engine_command
def test_engine_rejects_weights_with_old_layout(command, converted_copy):
    index = converted_copy / "tensor-cache.json"
    edit_json(index, lambda content: content["metadata"].update(omniquant_layout=0))
    assert f"convert_weight CHECKPOINT --quantization {QUANTIZATION}" in get_mlc_error(
        command, converted_copy
    )


@for_each_engine_command
def test_engine_rejects_library_with_old_layout(command, converted, library, tmp_path):
    layout_field, old_library = (
        f'"omniquant_layout": {LAYOUT_VERSION}'.encode(),
        tmp_path / "old.so",
    )
    old_library.write_bytes(library.read_bytes().replace(layout_field, layout_field[:-1] + b"0"))
    assert f"mlc_llm compile {converted}" in get_mlc_error(
        command, converted, "--model-lib", old_library
    )


@pytest.mark.parametrize(
    ("scheme", "expected"), [("w4g128", f"for {QUANTIZATION}"), ("w3g128", "another shape")]
)
def test_engine_rejects_library_of_other_scheme_or_shape(
    scheme, expected, library, make_checkpoint, tmp_path
):
    other = convert_checkpoint(make_checkpoint(scheme), tmp_path / "other")
    assert expected in get_mlc_error("chat", other, "--model-lib", library)


def test_engine_rejects_file_that_is_not_library(converted):
    assert "not a model library" in get_mlc_error(
        "chat", converted, "--model-lib", converted / "tokenizer.json"
    )


@pytest.mark.parametrize("name", ["omniquant_w4g128", "q4f16_1"])
def test_commands_reject_config_of_other_scheme(name, checkpoint, converted_copy, tmp_path):
    fp_model = checkpoint.path.with_name("fp_model")
    assert f"contains {QUANTIZATION}" in get_mlc_error(
        "gen_config", *make_config_arguments(fp_model, name, converted_copy)
    )
    options = ("--device", CPU, "-o", tmp_path / "model.so")
    assert "gen_config" in get_mlc_error(
        "compile", converted_copy, "--quantization", name, *options
    )

    run_mlc("gen_config", *make_config_arguments(fp_model, name, tmp_path / "other"))
    shutil.copy(tmp_path / "other" / "mlc-chat-config.json", converted_copy)
    for arguments in (("chat", converted_copy), ("compile", converted_copy, *options)):
        assert f"{QUANTIZATION} weights and a {name} config" in get_mlc_error(*arguments)


def test_python_engine_rejects_truncated_weights(converted_copy):
    from mlc_llm import MLCEngine

    (converted_copy / "params_shard_0.bin").write_bytes(b"short")
    with pytest.raises(OmniQuantError, match="truncated"):
        MLCEngine(str(converted_copy), device=CPU)
