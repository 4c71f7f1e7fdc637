import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.checkpoint.manifest import FileRecord
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from tests.deployment.model_configs import MODEL_CONFIGS

SHARD_FILE = "model-block-001.safetensors"


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def get_open_error(path):
    with pytest.raises(OmniQuantError) as exc_info:
        Checkpoint.open(path)
    assert "\n" not in str(exc_info.value)
    return str(exc_info.value)


def test_reader_imports_neither_torch_nor_transformers(checkpoint_directory):
    program = (
        "import sys; from omniquant.checkpoint import Checkpoint;"
        "Checkpoint.open(sys.argv[1]).matrix('lm_head');"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, checkpoint_directory], check=True)


def test_open_rejects_non_checkpoint_paths(checkpoint_directory, tmp_path):
    assert is_checkpoint(checkpoint_directory)
    assert "is not a directory" in get_open_error(tmp_path / "absent")
    assert "is not a directory" in get_open_error("~no-such-user/model")
    assert "is not a directory" in get_open_error(checkpoint_directory / SHARD_FILE)
    assert "contains no checkpoint" in get_open_error(tmp_path)

    (checkpoint_directory / "omniquant.json").unlink()
    assert not is_checkpoint(checkpoint_directory)
    assert "incomplete" in get_open_error(checkpoint_directory)
    (checkpoint_directory / "config.json").write_text('{"model_type": "llama"}')
    assert "float model" in get_open_error(checkpoint_directory)


@pytest.mark.parametrize(
    "name",
    [
        SHARD_FILE,
        "embedding_grid.safetensors",
        "model.safetensors.index.json",
        "config.json",
        "omniquant.json",
    ],
)
def test_open_names_truncated_or_missing_file(checkpoint_directory, name):
    file = checkpoint_directory / name
    file.write_bytes(file.read_bytes()[:-9])
    assert name in get_open_error(checkpoint_directory)
    file.unlink()
    assert name in get_open_error(checkpoint_directory)


def test_open_rejects_zero_filled_shard(checkpoint_directory):
    (checkpoint_directory / SHARD_FILE).write_bytes(
        bytes((checkpoint_directory / SHARD_FILE).stat().st_size)
    )
    assert f"{SHARD_FILE} is corrupt" in get_open_error(checkpoint_directory)


def test_verify_detects_single_bit_flip(checkpoint_directory):
    content = bytearray((checkpoint_directory / SHARD_FILE).read_bytes())
    content[-100] ^= 1
    (checkpoint_directory / SHARD_FILE).write_bytes(content)
    with pytest.raises(OmniQuantError, match=f"{SHARD_FILE} was altered"):
        Checkpoint.open(checkpoint_directory).verify()


def test_open_rejects_newer_format_version(checkpoint_directory):
    (checkpoint_directory / "omniquant.json").write_text('{"format_version": 3}')
    assert "format version 3" in get_open_error(checkpoint_directory)


def test_open_ignores_unknown_manifest_fields(checkpoint_directory):
    edit_json(checkpoint_directory / "omniquant.json", added_later=True)
    assert Checkpoint.open(checkpoint_directory).manifest.format_version == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"files": {"../other.safetensors": {"size": 1, "sha256": ""}}},
        {"format_version": "one"},
        {"table_bits": 0},
        {"peak_activation": float("nan")},
    ],
)
def test_open_rejects_invalid_manifest(checkpoint_directory, changes):
    edit_json(checkpoint_directory / "omniquant.json", **changes)
    assert re.search(
        r"omniquant\.json is (damaged|corrupt|invalid)", get_open_error(checkpoint_directory)
    )


def test_reader_names_missing_tensor(checkpoint_directory):
    checkpoint = Checkpoint.open(checkpoint_directory)
    with pytest.raises(OmniQuantError, match=r"no quantized matrix model\.norm"):
        checkpoint.matrix("model.norm")
    with pytest.raises(OmniQuantError, match=r"no tensor lm_head\.weight"):
        checkpoint.tensor("lm_head.weight")


def test_fingerprint_depends_on_weights_and_config_but_not_path(checkpoint_directory):
    original_fingerprint = Checkpoint.open(checkpoint_directory).fingerprint
    checkpoint_directory = checkpoint_directory.rename(checkpoint_directory.with_name("moved"))
    assert Checkpoint.open(checkpoint_directory).fingerprint == original_fingerprint

    edit_json(checkpoint_directory / "config.json", rms_norm_eps=0.5)
    edited_config_fingerprint = Checkpoint.open(checkpoint_directory).fingerprint
    files = json.loads((checkpoint_directory / "omniquant.json").read_text())["files"]
    files[SHARD_FILE]["sha256"] = "0" * 64
    edit_json(checkpoint_directory / "omniquant.json", files=files)
    assert (
        len(
            {
                original_fingerprint,
                edited_config_fingerprint,
                Checkpoint.open(checkpoint_directory).fingerprint,
            }
        )
        == 3
    )


def test_describe_size_states_file_size_and_served_size(checkpoint_directory):
    checkpoint = Checkpoint.open(checkpoint_directory)
    files = {"weights": FileRecord(size=100 * 2**20, sha256="")}
    architecture = Architecture.from_config(MODEL_CONFIGS["llama-8b"])
    manifest = checkpoint.manifest.model_copy(update={"files": files})
    checkpoint = replace(checkpoint, architecture=architecture, manifest=manifest)
    assert checkpoint.describe_size() == "100.0 MiB on disk, 3.28 GiB of weights when served"
    assert replace(checkpoint, scheme=Scheme.parse("w4a4")).describe_size() == "100.0 MiB on disk"
