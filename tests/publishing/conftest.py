import shutil

import pytest

import omniquant
from omniquant.testing import save_tiny_model


@pytest.fixture(scope="session")
def licensed_checkpoint(tmp_path_factory):
    directory = tmp_path_factory.mktemp("publishing")
    model = save_tiny_model(directory / "fine-tuned", "llama")
    (model / "README.md").write_text("---\nlicense: other\nlicense_name: acme-1.0\n---\n")
    (model / "LICENSE").write_text("Terms.")
    return omniquant.quantize(model, "w3g64", directory / "w3", recipe="rtn").path


@pytest.fixture
def checkpoint(tmp_path, licensed_checkpoint):
    return shutil.copytree(licensed_checkpoint, tmp_path / "checkpoint")
