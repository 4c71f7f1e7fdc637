import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import omniquant
from omniquant import OmniQuantError
from omniquant.compiler.weight_conversion import FullPrecisionWeights
from omniquant.models.chat_template import PromptEncoder
from omniquant.runtime.devices import find_target
from omniquant.runtime.loading import Model


@pytest.fixture(scope="module")
def shared_compiled(checkpoint, tmp_path_factory):
    return omniquant.compile(checkpoint, tmp_path_factory.mktemp("compile") / "out", target="cpu")


@pytest.fixture
def compiled(shared_compiled, tmp_path):
    """A copy that the test may modify."""
    return shutil.copytree(shared_compiled, tmp_path / "compiled")


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_compiled_directory_generates_the_same_tokens_as_its_checkpoint(checkpoint, compiled):
    omniquant.compile(checkpoint, compiled, target="cpu")
    replies = [
        omniquant.chat(model, "Hello", max_tokens=6, device="cpu")
        for model in (checkpoint, compiled)
    ]
    assert replies[0].token_ids == replies[1].token_ids


def test_compile_rejects_an_output_directory_with_other_files(checkpoint, compiled):
    (compiled / "notes.txt").write_text("mine")
    for output in (compiled, checkpoint):
        expected_files = sorted(output.iterdir())
        with pytest.raises(OmniQuantError, match="already holds"):
            omniquant.compile(checkpoint, output)
        assert sorted(output.iterdir()) == expected_files


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layout_version": 0}, "layout 0.*omniquant compile"),
        ({"tvm_version": "0.1"}, "TVM 0.1.*omniquant compile"),
        ({"target": {"kind": "llvm", "mcpu": "bdver2"}}, "bdver2.*does not run here"),
        ({"target": {"kind": "cuda", "arch": "sm_80"}}, "sm_80.*does not run here"),
        ({"parameters": None}, "damaged"),
    ],
)
def test_chat_rejects_an_incompatible_library(compiled, changes, message):
    edit_json(compiled / "library.json", **changes)
    with pytest.raises(OmniQuantError, match=message):
        omniquant.chat(compiled, "Hello", device="cpu")


def test_chat_rejects_truncated_weights(compiled):
    (compiled / "weights.bin").write_bytes(b"short")
    with pytest.raises(OmniQuantError, match="truncated"):
        omniquant.chat(compiled, "Hello")


def zero_page(path):
    with path.open("r+b") as file:
        file.seek(16384)
        file.write(bytes(4096))


@pytest.mark.parametrize("name", ["weights.bin", "model.so"])
def test_chat_rejects_an_altered_file_of_a_compiled_model(compiled, name):
    zero_page(compiled / name)
    with pytest.raises(OmniQuantError, match=f"{name} is .*altered.*omniquant compile"):
        omniquant.chat(compiled, "Hello")


def test_compiled_model_without_checksums_or_a_snapshot_still_runs(shared_compiled, compiled):
    for name in ("checksums.json", "omniquant_tokenizer.json"):
        (compiled / name).unlink()
    actual, expected = (
        omniquant.chat(path, "Hi", max_tokens=4) for path in (compiled, shared_compiled)
    )
    assert actual.token_ids == expected.token_ids


def test_compile_copies_templates_and_licenses_but_no_local_path(checkpoint, compiled, tmp_path):
    source = shutil.copytree(checkpoint, tmp_path / "source")
    edit_json(source / "config.json", _name_or_path=str(source))
    edit_json(source / "tokenizer_config.json", name_or_path=str(source))
    (source / "NOTICE.md").write_text("Notice")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "rag.jinja").write_text("R")
    for _ in range(2):
        omniquant.compile(source, compiled, target="cpu")
        assert (compiled / "additional_chat_templates" / "rag.jinja").read_text() == "R"
    assert (compiled / "NOTICE.md").is_file()
    assert not any(str(tmp_path) in path.read_text() for path in compiled.glob("*.json"))
    assert PromptEncoder(compiled, resolve_snapshot=pytest.fail).has_chat_template


def test_full_precision_model_is_checked_again_only_after_a_change(fp_model, tmp_path, monkeypatch):
    directory = shutil.copytree(fp_model, tmp_path / "model")
    monkeypatch.setattr("omniquant.runtime.loading.get_or_build_library", lambda *_: None)
    Model.open(directory).get_library(None)
    with monkeypatch.context() as patch:
        patch.setattr("omniquant.runtime.loading.check_source_model", pytest.fail)
        Model.open(directory).get_library(None)
    tensors = load_file(fp_model / "model.safetensors")
    tensors["lm_head.weight_scale"] = np.ones(1, np.float32)
    save_file(tensors, directory / "model.safetensors")
    with pytest.raises(OmniQuantError, match=r"stores lm_head\.weight_scale"):
        omniquant.chat(directory, "Hello")


def test_full_precision_weights_include_an_adapter(fp_model, tmp_path):
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "target_modules": ["o_proj"]}
    config["base_model_name_or_path"] = str(fp_model)
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    down, up = np.random.default_rng(0).standard_normal((2, 2, 128), np.float32)
    name = "model.layers.0.self_attn.o_proj"
    tensors = {"lora_A": down, "lora_B": up.T.copy()}
    save_file(
        {f"base_model.model.{name}.{role}.weight": value for role, value in tensors.items()},
        tmp_path / "adapter_model.safetensors",
    )
    expected = load_file(fp_model / "model.safetensors")[f"{name}.weight"] + 2 * up.T @ down
    actual = FullPrecisionWeights(Model.open(tmp_path).directory).tensor(f"{name}.weight")
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_cached_weights_are_rebuilt_after_damage_or_a_source_change(checkpoint, monkeypatch):
    model = Model.open(checkpoint)
    library = model.get_library(find_target("cpu"))
    path = model.get_weights_directory(library) / "weights.bin"
    expected = path.read_bytes()
    zero_page(path)
    assert path.read_bytes() != expected
    assert (model.get_weights_directory(library) / "weights.bin").read_bytes() == expected
    monkeypatch.setattr("omniquant.runtime.loading.compute_package_digest", lambda: "upgraded")
    assert model.get_weights_directory(library) != path.parent


def test_link_failure_on_a_full_disk_is_a_one_line_error(checkpoint, tmp_path, monkeypatch):
    def fail_link(*_):
        raise RuntimeError("Compilation error:\nld: final link failed: No space left on device\n")

    monkeypatch.setenv("OMNIQUANT_CACHE", str(tmp_path))
    monkeypatch.setattr("omniquant.runtime.build.build_library", fail_link)
    with pytest.raises(OmniQuantError, match=r"\ACannot write .*No space.*TMPDIR.*\Z"):
        omniquant.chat(checkpoint, "Hello")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "Unknown architecture 'bert'"),
        ({"hidden_act": "relu"}, "'relu' cannot be deployed"),
        ({"rope_parameters": {"rope_type": "proportional"}}, "'proportional' cannot be deployed"),
        ({"intermediate_size": 200}, "has 200"),
        ({"model_type": "mistral", "sliding_window": -1}, "sliding_window as -1"),
        ({"max_position_embeddings": 16}, "supports 1 to 16 tokens"),
    ],
)
def test_runtime_rejects_an_unsupported_config(fp_model, tmp_path, changes, message):
    model_directory = shutil.copytree(fp_model, tmp_path / "model")
    edit_json(model_directory / "config.json", **changes)
    with pytest.raises(OmniQuantError, match=message):
        Model.open(model_directory).load_engine("cpu", 64)


@pytest.mark.parametrize("command", ["chat", "compile", "bench"])
def test_runtime_names_deploy_for_a_general_family_without_parsing_its_config(
    command, checkpoint, tmp_path, monkeypatch
):
    directory = shutil.copytree(checkpoint, tmp_path / "model")
    edit_json(directory / "config.json", model_type="gpt2")
    monkeypatch.delattr("omniquant.architecture.complete_config")  # It imports transformers.
    arguments = {"chat": ["Hello"], "compile": [tmp_path / "out"], "bench": []}[command]
    with pytest.raises(OmniQuantError, match=r"no decoder for gpt2 .*`omniquant deploy`"):
        getattr(omniquant, command)(directory, *arguments)


def test_compile_rejects_an_unknown_target(checkpoint, tmp_path):
    with pytest.raises(OmniQuantError, match="Unknown target 'a100'"):
        omniquant.compile(checkpoint, tmp_path / "out", target="a100")
    assert not list(tmp_path.iterdir())
