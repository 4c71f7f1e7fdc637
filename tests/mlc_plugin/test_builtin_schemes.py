"""The plugin changes nothing for MLC-LLM's built-in schemes."""

import os
import subprocess
import sys

from omniquant.testing import save_tiny_model
from tests.mlc_plugin.commands import REPOSITORY_ROOT, needs_mlc

pytestmark = needs_mlc

# The lowered module is compared instead of the library, whose shape functions have no fixed order.
_BUILD_SCRIPT = """
import os, sys
from pathlib import Path
import mlc_plugin.hook
from tests.mlc_plugin.commands import *

model, output = map(Path, sys.argv[1:])
if output.name == "without":
    mlc_plugin.hook.EXTENSIONS.clear()
initial_environment = dict(os.environ)
run_mlc("convert_weight", model, "--quantization", "q4f16_1", "--device", CPU, "-o", output)
run_mlc("gen_config", *make_config_arguments(model, "q4f16_1", output))
for name, function in compile_with_builder(output, CPU, lower_module).functions_items():
    if not name.name_hint.startswith("shape_func"):
        (output / name.name_hint).write_text(function.script())

from mlc_llm.serve import EngineConfig, engine_base
from mlc_llm.support.auto_device import detect_device

is_file = Path.is_file
Path.is_file = lambda path: path.suffix == ".so" or is_file(path)  # Always a JIT cache hit.
models = [engine_base.ModelInfo(str(output))]
((_, library),) = engine_base._process_model_args(models, detect_device(CPU), EngineConfig())[0]
(output / "jit_path").write_text(library)
changes = set(os.environ.items()) ^ set(initial_environment.items())
(output / "environment").write_text(str(sorted(changes)))

assert not mlc_plugin.hook.failures
assert ("mlc_plugin.pipeline" in sys.modules) == (output.name == "with")
# The built-in runtime sets up a CUDA toolchain if there is a driver, which there may not be here.
assert "omniquant.runtime" not in sys.modules
"""


def test_builtin_scheme_gives_same_files_and_environment_without_plugin(tmp_path):
    model = save_tiny_model(tmp_path / "model", "llama", num_hidden_layers=1)
    # The plugin would not overwrite these variables, so they must be unset to detect a change.
    unset = ("OMP_NUM_THREADS", "TVM_NUM_THREADS", "TVM_BIND_THREADS", "TVM_CUDA_COMPILE_MODE")
    environment = {name: value for name, value in os.environ.items() if name not in unset}

    def build_files(output_directory):
        command = [sys.executable, "-c", _BUILD_SCRIPT, model, output_directory]
        result = subprocess.run(
            command, cwd=REPOSITORY_ROOT, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return {path.name: path.read_bytes() for path in output_directory.iterdir()}

    actual, expected = build_files(tmp_path / "with"), build_files(tmp_path / "without")
    assert {"decode", "_metadata", "params_shard_0.bin", "mlc-chat-config.json"} <= actual.keys()
    assert actual == expected
