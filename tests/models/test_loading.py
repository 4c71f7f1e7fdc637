import json
import subprocess
import sys

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import omniquant
from omniquant.errors import OmniQuantError
from omniquant.models.hub import read_config, resolve_model
from omniquant.models.loading import load_model, load_tokenizer, resolve_torch_device
from omniquant.testing import save_tiny_model


@pytest.fixture
def model_directory(tmp_path):
    return save_tiny_model(tmp_path / "my model", "llama")


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def test_models_import_loads_neither_torch_nor_transformers():
    code = (
        "import sys, omniquant.models, omniquant.cli.eval;"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_resolve_model_uses_hub_cache_offline_and_silently(hub_cache, capfd):
    repository, commit = hub_cache / "models--someone--tiny", "a" * 40
    snapshot = save_tiny_model(repository / "snapshots" / commit, "qwen2")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    capfd.readouterr()
    assert read_config("someone/tiny")["model_type"] == "qwen2"
    assert resolve_model("someone/tiny") == snapshot
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./missing", "There is no directory"),
        ("missing", "There is no directory"),
        ("a/b/c", "There is no directory"),
        ("someone/missing", "not a directory, and downloading it from the Hub failed"),
        (__file__, "is a file"),
        ("", "config.json"),
    ],
    ids=["relative", "bare", "deep", "hub", "file", "empty"],
)
def test_resolve_model_rejects_invalid_name_in_one_line(hub_cache, name, message):
    with pytest.raises(OmniQuantError, match=message) as exc_info:
        resolve_model(name)
    assert "\n" not in str(exc_info.value)


@pytest.mark.parametrize("content", ["{", "[]"])
def test_read_config_names_invalid_file(tmp_path, content):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(OmniQuantError, match=r"config\.json is not"):
        read_config(tmp_path)


def test_pickled_weights_are_rejected(model_directory):
    torch.save(
        load_file(model_directory / "model.safetensors"), model_directory / "pytorch_model.bin"
    )
    (model_directory / "model.safetensors").unlink()
    with pytest.raises(OmniQuantError, match="pickled"):
        resolve_model(model_directory)
    with pytest.raises(OmniQuantError, match="pickled"):
        load_model(model_directory, torch.float32, "cpu")


def test_resolve_model_names_missing_shard(model_directory, tmp_path):
    sharded = tmp_path / "sharded"
    AutoModelForCausalLM.from_pretrained(model_directory).save_pretrained(
        sharded, max_shard_size="500KB"
    )
    assert resolve_model(sharded) == sharded
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(OmniQuantError, match=shard.name):
        resolve_model(sharded)


@pytest.mark.parametrize("replacement", [None, torch.ones(3, 3)], ids=["absent", "wrong-shape"])
@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_load_model_rejects_missing_or_mismatched_weight(model_directory, name, replacement):
    weights = load_file(model_directory / "model.safetensors") | {name: replacement}
    save_file(
        {k: v for k, v in weights.items() if v is not None}, model_directory / "model.safetensors"
    )
    with pytest.raises(OmniQuantError, match=name):
        load_model(model_directory, torch.float32, "cpu")


def test_load_model_does_not_run_custom_code(model_directory):
    marker = model_directory / "ran"
    (model_directory / "custom.py").write_text(f"open({str(marker)!r}, 'w')")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    config = read_config(model_directory) | {"model_type": "custom", "auto_map": classes}
    (model_directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(OmniQuantError, match="custom code"):
        load_model(model_directory, torch.float32, "cpu")
    assert not marker.exists()


def test_load_tokenizer_rejects_missing_files(model_directory):
    assert load_tokenizer(model_directory).eos_token == "<|im_end|>"
    (model_directory / "tokenizer.json").unlink()
    with pytest.raises(OmniQuantError, match="has no tokenizer"):
        load_tokenizer(model_directory)


@pytest.mark.parametrize(("scheme", "tied"), [("w3g128", False), ("w2g64", True), ("w4", False)])
def test_load_model_dequantizes_checkpoint_silently(tmp_path, capfd, scheme, tied):
    source = save_tiny_model(
        tmp_path / "float", "llama", intermediate_size=160, tie_word_embeddings=tied
    )
    checkpoint = omniquant.quantize(source, scheme, tmp_path / "out", recipe="rtn")
    capfd.readouterr()
    for dtype in (torch.float32, torch.bfloat16):
        assert_dequantized(load_model(checkpoint.path, dtype, "cpu"), checkpoint, dtype)
    assert capfd.readouterr() == ("", "")


def assert_dequantized(model, checkpoint, dtype):
    tied = checkpoint.architecture.tied
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            stored_name = "model.embed_tokens" if tied and name == "lm_head" else name
            weight = torch.from_numpy(checkpoint.matrix(stored_name).dequantize())
            with torch.no_grad():
                actual = module(torch.eye(module.in_features, dtype=dtype)).T
            tolerance = 0 if dtype == torch.float32 else 2**-6 * weight.abs().max()
            assert (actual - weight).abs().max() <= tolerance, name
    assert model(torch.tensor([[1, 2]])).logits.dtype == dtype


def test_load_model_rejects_checkpoint_with_missing_scale(model_directory, tmp_path):
    omniquant.quantize(model_directory, "w3g128", tmp_path / "out", recipe="rtn")
    name = "model.layers.1.mlp.up_proj.weight_scale"
    for file in (tmp_path / "out").glob("model*.safetensors"):
        save_file({k: v.clone() for k, v in load_file(file).items() if k != name}, file)
    with pytest.raises(OmniQuantError, match="truncated or altered"):
        load_model(tmp_path / "out", torch.float32, "cpu")
    # Without the manifest's file sizes, only transformers' list of missing keys shows the damage.
    (tmp_path / "out" / "omniquant.json").unlink()
    with pytest.raises(OmniQuantError, match=name):
        load_model(tmp_path / "out", torch.float32, "cpu")


def test_torch_device_resolves_or_rejects_name():
    assert resolve_torch_device("CPU") == torch.device("cpu")
    assert (resolve_torch_device("auto").type != "cpu") == torch.accelerator.is_available()
    for name in ("cuda:99", "gpu"):
        with pytest.raises(OmniQuantError, match=f"no device '{name}'.*use auto, cpu"):
            resolve_torch_device(name)
