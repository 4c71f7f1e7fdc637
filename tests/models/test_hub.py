"""Models, adapters and checkpoints by Hub name, against a stand-in server."""

import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

import omniquant
from omniquant.checkpoint import Checkpoint
from omniquant.errors import OmniQuantError
from omniquant.models.hub import read_config, resolve_model
from omniquant.models.weights import ModelWeights
from tests.models.hub_server import run_hub_server
from tests.tiny_models import update_json_file


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with run_hub_server() as server:
        for name, value in {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield server


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory): path.read_bytes() for path in paths}


def test_checkpoint_opens_whole_by_hub_name_and_then_offline(
    hub, small_llama, tmp_path, monkeypatch
):
    (small_llama / "NOTICE").write_text("notice")
    (small_llama / "additional_chat_templates").mkdir()
    (small_llama / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    local = omniquant.quantize(small_llama, "w3g32", tmp_path / "out", recipe="rtn")
    hub.add_revision("owner/checkpoint", local.path)
    with pytest.raises(OmniQuantError, match=r"already quantized \(w3g32\)"):
        omniquant.quantize("owner/checkpoint", "w4", tmp_path / "other")
    assert read_files(resolve_model("owner/checkpoint")) == read_files(local.path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    downloaded = Checkpoint.open("owner/checkpoint")
    downloaded.verify()
    assert downloaded.fingerprint == local.fingerprint


def test_quantize_downloads_named_revision_and_records_commit(hub, small_llama, tmp_path):
    pickled = shutil.copytree(small_llama, tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    update_json_file(pickled / "config.json", vocab_size=999)
    hub.add_revision("owner/model", pickled)
    weights = (small_llama / "model.safetensors").rename(small_llama / "weights-1.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(weights), weights.name)}
    (small_llama / "model.safetensors.index.json").write_text(json.dumps(index))
    (small_llama / "README.md").write_text("---\nlicense: mit\n---\n")
    for name in ("consolidated.safetensors", "modeling.py"):
        (small_llama / name).write_text("unused")
    commit = hub.add_revision("owner/model", small_llama, "refs/pr/3")

    assert read_config("owner/model")["vocab_size"] == 999
    assert hub.downloaded_names == ["config.json"]
    with pytest.raises(OmniQuantError, match=r"owner/model@refs/pr/N.*pickled"):
        resolve_model("owner/model")
    manifest = omniquant.quantize(
        "owner/model@refs/pr/3", "w4g32", tmp_path / "out", recipe="rtn"
    ).manifest
    assert (manifest.model, manifest.model_reference) == ("owner/model", f"owner/model@{commit}")
    assert manifest.license == {"license": "mit"}
    assert resolve_model(manifest.model_reference).name == commit
    unused_names = {"consolidated.safetensors", "modeling.py", "pytorch_model.bin"}
    assert not unused_names & set(hub.downloaded_names)


def test_resolve_model_fetches_base_of_hub_adapter(hub, small_llama, tmp_path):
    hub.add_revision("owner/base", small_llama, "v1")
    (adapter := tmp_path / "adapter").mkdir()
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2}
    config |= {"base_model_name_or_path": "owner/base", "revision": "v1"}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    name = "model.layers.0.self_attn.q_proj"
    factors = {"lora_A": torch.ones(1, 64), "lora_B": torch.ones(64, 1)}
    tensors = {f"base_model.model.{name}.{key}.weight": value for key, value in factors.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    hub.add_revision("owner/adapter", adapter)
    actual = ModelWeights(resolve_model("owner/adapter")).read_tensor(f"{name}.weight", "pt")
    assert torch.equal(actual, load_file(small_llama / "model.safetensors")[f"{name}.weight"] + 2)


def test_hub_errors_name_the_cause(hub, small_llama):
    hub.add_revision("owner/model", small_llama)
    with pytest.raises(OmniQuantError, match="has no revision v9"):
        resolve_model("owner/model@v9")
    with pytest.raises(OmniQuantError, match="neither a directory nor a model on the Hub"):
        resolve_model("owner/missing")
    with pytest.raises(OmniQuantError, match="`omniquant quantize owner/model "):
        Checkpoint.open("owner/model")
    assert "model.safetensors" not in hub.downloaded_names
