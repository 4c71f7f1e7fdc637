import hashlib
import json
import shutil

import pytest
from huggingface_hub import ModelCard
from typer.testing import CliRunner

import omniquant
from omniquant.checkpoint import Checkpoint
from omniquant.cli import app
from omniquant.errors import OmniQuantError
from omniquant.publishing.card import mark_evaluation_section
from omniquant.publishing.checksummed_files import write_with_checksum
from omniquant.publishing.push import push
from tests.publishing.mock_hub import Repository, serve_mock_hub

REPO_ID = "me/model"


@pytest.fixture
def hub():
    with serve_mock_hub() as server:
        yield server


@pytest.fixture
def deployed(tmp_path, checkpoint):
    """The files that ``deploy`` writes, with stubs for the weights and the library."""
    directory, weights = tmp_path / "deployed", b"weights"
    directory.mkdir()
    config = json.loads((checkpoint / "config.json").read_text())
    shard = {"dataPath": "params_shard_0.bin", "nbytes": len(weights), "records": []}
    metadata = {
        "quantization": "omniquant_w3g64",
        "omniquant_architecture": vars(Checkpoint.open(checkpoint).architecture),
    }
    contents = {
        "mlc-chat-config.json": {
            **metadata,
            "model_type": "llama",
            "model_config": metadata,
            "vocab_size": config["vocab_size"],
            "context_window_size": 2048,
            "tokenizer_files": ["tokenizer.json"],
        },
        "tensor-cache.json": {
            "metadata": metadata,
            "records": [shard | {"md5sum": hashlib.md5(weights).hexdigest()}],
        },
    }
    for name, content in contents.items():
        (directory / name).write_text(json.dumps(content))
    (directory / "params_shard_0.bin").write_bytes(weights)
    (directory / "model.so").write_bytes(b"library")
    shutil.copy(checkpoint / "tokenizer.json", directory)
    return directory


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def write_report_card(directory, section):
    section = mark_evaluation_section(Checkpoint.open(directory), section)
    write_with_checksum(directory / "README.md", f"Old usage.\n\n{section}")


def test_push_command_uploads_only_model_files_privately(hub, checkpoint):
    expected = read_files(checkpoint)
    for name in (".env", "chats.json", "report.html", "optimizer.safetensors"):
        (checkpoint / name).write_text("private")
    local_files = read_files(checkpoint)
    result = CliRunner().invoke(app, ["push", str(checkpoint), REPO_ID], catch_exceptions=False)
    assert result.stdout.endswith(f"{hub.url}/{REPO_ID} (private)\n")

    repository = hub.repositories[REPO_ID]
    assert (repository.private, repository.commit_count) == (True, 1)
    card = ModelCard(repository.files.pop("README.md").decode())
    del repository.files[".gitattributes"]
    assert repository.files == expected
    assert (card.data.license, card.data.license_name) == ("other", "acme-1.0")
    assert f"Download size: {sum(map(len, expected.values())) / 2**20:.1f} MiB" in card.text
    assert f"hf download {REPO_ID} --local-dir model\n" in card.text
    assert read_files(checkpoint) == local_files


def test_push_keeps_evaluation_only_of_same_weights(hub, checkpoint):
    write_report_card(checkpoint, "## Quality and size")
    card = push(checkpoint, REPO_ID, dry_run=True).card
    assert ("## Quality and size" in card, "Old usage" in card) == (True, False)
    write_with_checksum(
        checkpoint / "README.md", card.replace(Checkpoint.open(checkpoint).fingerprint, "other")
    )
    assert "Quality" not in push(checkpoint, REPO_ID, dry_run=True, license="mit").card
    assert hub.paths == []


def test_push_uploads_users_card_unchanged(hub, checkpoint):
    (checkpoint / "README.md").write_bytes(b"# Mine\r\n")
    push(checkpoint, REPO_ID)
    assert hub.repositories[REPO_ID].files["README.md"] == b"# Mine\r\n"


def test_push_makes_repository_public_only_when_asked_and_complete(hub, checkpoint):
    hub.failing_path = "/commit/"
    with pytest.raises(OmniQuantError, match="status 400: Storage limit reached"):
        push(checkpoint, REPO_ID, public=True)
    repository = hub.repositories[REPO_ID]
    assert repository.private
    hub.failing_path = None
    push(checkpoint, REPO_ID)
    assert repository.private
    push(checkpoint, REPO_ID, public=True)
    assert not repository.private
    with pytest.raises(OmniQuantError, match="is public; pass --public"):
        push(checkpoint, REPO_ID, overwrite=True)
    assert repository.commit_count == 2


def test_push_replaces_other_model_only_with_overwrite(hub, checkpoint):
    files = {"model.safetensors": b"fp16", "adapter_config.json": b"{}", "notes.md": b"Notes."}
    repository = hub.repositories[REPO_ID] = Repository(True, dict(files))
    with pytest.raises(OmniQuantError, match="holds another model"):
        push(checkpoint, REPO_ID)
    assert (repository.files, hub.blobs) == (files, {})
    upload = push(checkpoint, REPO_ID, overwrite=True)
    assert set(repository.files) == {*upload.files, "notes.md"}


def test_push_keeps_card_that_was_edited_on_hub(hub, checkpoint):
    repository = Repository(True, {"README.md": b"---\nlicense: mit\n---\n"})
    hub.repositories[REPO_ID] = repository
    generated_card = push(checkpoint, REPO_ID).card.encode()
    assert repository.files["README.md"] == generated_card
    repository.files["README.md"] = edited_card = generated_card + b"Thanks."
    push(checkpoint, REPO_ID)
    assert repository.files["README.md"] == edited_card
    push(checkpoint, REPO_ID, overwrite=True)
    assert repository.files["README.md"] == generated_card


def test_push_removes_local_paths_of_earlier_releases(hub, tmp_path, checkpoint):
    manifest = json.loads((checkpoint / "omniquant.json").read_text())
    source = f"{tmp_path}/client/dataset::validation"
    manifest["data"] = {"source": source, "samples": 1, "seq_len": 2, "sha256": ""}
    (checkpoint / "omniquant.json").write_text(json.dumps(manifest))
    config = json.loads((checkpoint / "tokenizer_config.json").read_text())
    config["name_or_path"] = f"{tmp_path}/client/model"
    (checkpoint / "tokenizer_config.json").write_text(json.dumps(config))
    push(checkpoint, REPO_ID)
    push(checkpoint, REPO_ID)  # The cleaned manifest still identifies the model.
    (download := tmp_path / "download").mkdir()
    for name, content in hub.repositories[REPO_ID].files.items():
        assert b"/client/" not in content, name
        (download / name).write_bytes(content)
    Checkpoint.open(download).verify()


def test_push_uploads_deployed_directory_without_library_or_checkpoint(hub, deployed, checkpoint):
    write_report_card(checkpoint, "## Quality and size")
    shutil.copytree(checkpoint, deployed / "checkpoint")
    upload = omniquant.push(deployed, REPO_ID)
    assert upload.skipped == ["checkpoint", "model.so"]
    files = hub.repositories[REPO_ID].files
    assert {"LICENSE", "params_shard_0.bin", "mlc-chat-config.json"} <= set(files)
    assert not any(name.endswith(".safetensors") for name in files)
    card = ModelCard(files["README.md"].decode())
    assert (card.data.library_name, card.data.license_name) == ("mlc-llm", "acme-1.0")
    assert "mlc_llm serve model " in card.text
    assert "## Quality and size" in card.text


def test_push_rejects_deployed_directory_of_unknown_or_other_source(hub, deployed, checkpoint):
    with pytest.raises(OmniQuantError, match="pass it as --checkpoint"):
        push(deployed, REPO_ID)
    manifest = json.loads((checkpoint / "omniquant.json").read_text())
    (deployed / "omniquant-source.json").write_text(json.dumps(manifest | {"files": {}}))
    assert "acme-1.0" in push(deployed, REPO_ID, dry_run=True).card
    with pytest.raises(OmniQuantError, match="was not converted from"):
        push(deployed, REPO_ID, checkpoint=checkpoint)
    (deployed / "params_shard_0.bin").write_bytes(b"Weights")
    with pytest.raises(OmniQuantError, match="was altered"):
        push(deployed, REPO_ID)
    assert hub.paths == []


def test_push_rejects_invalid_input_before_any_request(hub, tmp_path, checkpoint, monkeypatch):
    for repo_id in ("model", "me/a b", "me/a/b", "me/a--b"):
        with pytest.raises(OmniQuantError, match="OWNER/NAME"):
            push(checkpoint, repo_id)
    with pytest.raises(OmniQuantError, match="contains no checkpoint"):
        push(tmp_path, REPO_ID)
    shard = checkpoint / "model-block-000.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + bytes([shard.read_bytes()[-1] ^ 1]))
    with pytest.raises(OmniQuantError, match="was altered"):
        push(checkpoint, REPO_ID)
    monkeypatch.setattr("omniquant.publishing.push.get_token", lambda: None)
    with pytest.raises(OmniQuantError, match="hf auth login"):
        push(checkpoint, REPO_ID)
    assert hub.paths == []


def test_push_explains_rejected_token(hub, checkpoint, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_other")
    with pytest.raises(OmniQuantError, match=r"status 401.*can write to me\.") as error:
        push(checkpoint, REPO_ID)
    assert "hf_other" not in str(error.value)
