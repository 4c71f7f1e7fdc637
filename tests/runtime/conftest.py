import pytest

import omniquant
from omniquant.testing import save_tiny_model


# Both paths contain a space, to test that paths reach subprocesses and the linker intact.
@pytest.fixture(scope="package")
def fp_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("fp model"), "llama")


@pytest.fixture(scope="package")
def checkpoint(fp_model, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("checkpoint") / "w3 g128"
    return omniquant.quantize(fp_model, "w3g128", output_directory, recipe="rtn").path
