"""Checks whether the plugin works with the installed MLC-LLM and TVM."""

import hashlib
import importlib
import importlib.metadata
from collections.abc import Iterable
from pathlib import Path

import mlc_llm
import tvm

from mlc_plugin import hook
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from tvm_schedules.versions import Target, tvm_core

# Keyed by the result of `compute_source_digests`. Version strings cannot identify a pair:
# `mlc_llm.__version__` is 0.1.dev0 at every commit, and a source build has no wheel metadata.
TESTED_VERSIONS = {
    ("ab5b7949fa1e", "f3b0cdac0172"): "MLC-LLM 9fa644f5 (0.26.dev6) on apache-tvm 0.26.0",
    ("24f964c2cfc3", "b638b2359517"): (
        "MLC-LLM f84d991c (0.26.dev38) on mlc-ai/relax 45221f2673 with tvm-tirx fdd60d0e4"
    ),
}
_MLC_LLM_SUBPACKAGES = ("cli", "compiler_pass", "interface", "model", "nn", "serve", "support")
_WHEEL_HINT = (
    "upgrade both wheels together, as in `pip install --pre -U -f https://mlc.ai/wheels "
    "mlc-llm-nightly-cpu mlc-ai-nightly-cpu`, and upgrade omniquant-mlc"
)
_QUANTIZATION = Scheme(3, 128).mlc_name
_TINY_MODEL_CONFIG = {
    "model_type": "llama",
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 64,
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-5,
}


def check_registration() -> str:
    """Checks that the import hook extends every module, and describes the installed MLC-LLM."""
    for module_name in hook.EXTENSIONS:
        importlib.import_module(module_name)
    for module_name, reason in hook.failures.items():
        raise OmniQuantError(f"The plugin cannot extend {module_name} ({reason}); {_WHEEL_HINT}.")
    if _QUANTIZATION not in mlc_llm.quantization.QUANTIZATION:
        raise OmniQuantError(
            "Python has not run omniquant_mlc.pth; install omniquant-mlc with pip into the "
            "environment of MLC-LLM."
        )
    return f"{_describe_installation()}, with the omniquant_* schemes"


def _describe_installation() -> str:
    for distribution in importlib.metadata.distributions():
        name = (distribution.name or "").replace("_", "-")
        if name.startswith("mlc-llm"):  # For example mlc-llm-nightly-cu128.
            return f"{name} {distribution.version}"
    return f"a source build in {Path(mlc_llm.__file__).parent}"


def _hash_sources(directories: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for directory in directories:
        for path in sorted(directory.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def compute_source_digests() -> tuple[str, str]:
    """Returns digests of the Python sources of the installed MLC-LLM and of TVM's compiler."""
    mlc_llm_directory = Path(mlc_llm.__file__).parent
    relax_directory = Path(tvm.__file__).parent / "relax"
    tirx_directory = Path(tvm_core.__file__).parent / "tirx"
    return (
        _hash_sources(mlc_llm_directory / name for name in _MLC_LLM_SUBPACKAGES),
        _hash_sources([relax_directory, tirx_directory]),
    )


def check_versions_tested() -> str:
    """Returns the entry of ``TESTED_VERSIONS`` that is installed, or raises OmniQuantError."""
    digests = compute_source_digests()
    if digests not in TESTED_VERSIONS:
        raise OmniQuantError(
            f"This MLC-LLM (sources {digests[0]}) and TVM (sources {digests[1]}) have not been "
            f"tested together; if a command fails, use {' or '.join(TESTED_VERSIONS.values())}."
        )
    return TESTED_VERSIONS[digests]


def check_compatibility() -> str:
    """Runs MLC-LLM's passes, which fail on a TVM of another date, without generating code."""
    from mlc_llm.interface import compile as compiler

    try:
        for device in ("llvm", "nvidia/nvidia-a100"):
            compiler.compile(
                config=dict(_TINY_MODEL_CONFIG),
                quantization=mlc_llm.quantization.QUANTIZATION[_QUANTIZATION],
                model_type=mlc_llm.model.MODELS["llama"],
                target=Target(device, host="llvm"),
                opt=compiler.OptimizationFlags.from_str("O0"),
                build_func=lambda module, _arguments, pipeline: pipeline(module),
                system_lib_prefix="",
                output=Path(),
                overrides=compiler.ModelConfigOverride(),
            )
    except OmniQuantError:  # It has a hint of its own.
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        raise OmniQuantError(
            f"MLC-LLM's passes fail on this TVM ({reason}); {_WHEEL_HINT}."
        ) from None
    return "MLC-LLM's passes run on this TVM"
