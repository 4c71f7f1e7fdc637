"""Opens a model of any supported kind, and loads it into an ``Engine``."""

import shutil
import tempfile
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import tvm

from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.compiler.cache import (
    WriteError,
    compute_package_digest,
    compute_source_digest,
    get_or_create_cache_entry,
    wrap_write_errors,
)
from omniquant.compiler.checksums import CHECKSUMS_FILE, find_damaged_file
from omniquant.compiler.support import check_deployable, check_family
from omniquant.compiler.weight_conversion import FullPrecisionWeights
from omniquant.compiler.weight_formats import get_scheme_name, parse_scheme
from omniquant.errors import OmniQuantError
from omniquant.families import FAMILIES
from omniquant.models.adapter import ADAPTER_FILES
from omniquant.models.chat_template import PromptEncoder
from omniquant.models.hub import list_weight_files, read_config, resolve_model
from omniquant.models.meta_model import check_source_model
from omniquant.models.overlay import normalize_encodings
from omniquant.models.tokenizer_snapshot import TokenizerSnapshot, compute_tokenizer_digest
from omniquant.runtime.devices import find_device, get_device_target, is_cpu
from omniquant.runtime.engine import Engine
from omniquant.runtime.library import Library, is_compiled
from omniquant.runtime.weights import load_weights, write_converted_weights
from omniquant.scheme import Scheme
from omniquant.utils.paths import expand_home
from omniquant.utils.progress import show_activity
from tvm_schedules.versions import codegen, tvm_core


@dataclass(frozen=True)
class Model:
    """A checkpoint, a full-precision model, or the output of ``omniquant compile``."""

    directory: Path
    architecture: Architecture
    checkpoint: Checkpoint | None = None
    compiled: Library | None = None

    @classmethod
    def open(cls, path_or_name: str | Path) -> Self:
        """Reads the metadata of a directory or a Hub model, without loading any weights.

        Raises:
            OmniQuantError: The model does not exist or cannot be deployed.
        """
        if is_compiled(path_or_name):
            library = Library.open(expand_home(path_or_name))
            return cls(library.directory, library.architecture, compiled=library)
        config = read_config(path_or_name)
        # First, because parsing the config of a general family imports transformers.
        if (model_type := str(config.get("model_type"))) in FAMILIES:
            check_family(model_type, for_mlc_llm=False)
        if not is_checkpoint(path_or_name):
            architecture = Architecture.from_config(config)
            check_deployable(architecture)  # Before the weights are downloaded.
            if not config.get("quantization_config"):
                return cls(resolve_model(path_or_name), architecture)
            path_or_name = resolve_model(path_or_name)
        checkpoint = Checkpoint.open(path_or_name)
        check_deployable(checkpoint.architecture, checkpoint.scheme)
        return cls(checkpoint.path, checkpoint.architecture, checkpoint)

    @property
    def scheme(self) -> Scheme | None:
        """The model's scheme, or None if it is unquantized."""
        if self.compiled is not None:
            return parse_scheme(self.compiled.scheme, self.compiled.layer_formats)
        return None if self.checkpoint is None else self.checkpoint.scheme

    @property
    def scheme_name(self) -> str:
        """The name of the model's scheme, or "fp16"."""
        return get_scheme_name(self.scheme)

    def load_prompt_encoder(self) -> PromptEncoder:
        """Returns the tokenizer and the chat template. Only a cache miss imports transformers."""
        return PromptEncoder(normalize_encodings(self.directory), _get_or_resolve_snapshot)

    def get_library(self, target: Any) -> Library:
        """Returns the model's own library if it is compiled, or else one for the TVM ``target``.

        Raises:
            OmniQuantError: The library would ignore or misread part of a full-precision model.
        """
        if self.compiled is not None:
            return self.compiled
        if self.checkpoint is None:
            _check_full_precision_model(self.directory)
        return get_or_build_library(self.architecture, self.scheme, target)

    def write_weights(self, output_directory: Path, library: Library) -> None:
        """Verifies any checksums, and writes the weights in the layout of ``library``."""
        if self.checkpoint is not None:
            self.checkpoint.verify()
        source = self.checkpoint or FullPrecisionWeights(self.directory)
        write_converted_weights(output_directory, library, source)

    def select_device(self, device_name: str) -> Any:
        """Returns the TVM device to run on. For a compiled model, "auto" follows its target.

        Raises:
            OmniQuantError: There is no such device, or the compiled library cannot run on it.
        """
        if self.compiled is None:
            return find_device(device_name)
        device_type = "cpu" if self.compiled.target["kind"] == "llvm" else "cuda"
        device = find_device(device_type if device_name.lower() == "auto" else device_name)
        _check_library_compatibility(self.compiled, device)
        return device

    def get_weights_directory(self, library: Library) -> Path:
        """Returns the directory to pass to ``load_weights``.

        A checkpoint is converted once, into the cache. A full-precision model has no checksum to
        serve as a cache key, so it is converted on every load.

        Raises:
            OmniQuantError: A file of a compiled model is damaged.
        """
        has_checksums = self.compiled is not None and (self.directory / CHECKSUMS_FILE).exists()
        if has_checksums and (path := find_damaged_file(self.directory)):
            raise OmniQuantError(
                f"{path} is missing, truncated or altered; copy it again, or rebuild it with "
                f"`omniquant compile CHECKPOINT -o {self.directory}`."
            )
        if self.checkpoint is None:
            return self.directory
        parameters = library.model_dump_json(include={"dtype", "parameters"})
        key = f"{self.checkpoint.fingerprint} {compute_package_digest()} {parameters}"
        return get_or_create_cache_entry(
            "weights", key, partial(self.write_weights, library=library)
        )

    def load_engine(self, device_name: str, context_length: int) -> Engine:
        """Compiles the model if necessary, and loads it with a KV cache of ``context_length``."""
        check_context_length(self.architecture, context_length)
        device = self.select_device(device_name)
        library = self.get_library(get_device_target(device))
        weights = load_weights(library, self.get_weights_directory(library))
        return Engine(library, weights, device, context_length)


def check_context_length(architecture: Architecture, context_length: int) -> None:
    """Raises OmniQuantError unless the runtime supports ``context_length`` for this model."""
    max_length = architecture.max_context_length
    if not 0 < context_length <= max_length:
        raise OmniQuantError(
            f"The built-in runtime supports 1 to {max_length} tokens of this model (its "
            f"{architecture.context_limit_name}), not {context_length}; use a length in that range."
        )


def _check_full_precision_model(directory: Path) -> None:
    """Runs ``check_source_model``, which imports torch, once for each state of the files."""
    key: list[object] = [compute_package_digest(), read_config(directory)]
    for name in (*list_weight_files(directory), *ADAPTER_FILES):
        if (path := directory / name).is_file():
            status = path.stat()  # Follows the links of an adapter's temporary directory.
            key.append((name, status.st_ino, status.st_size, status.st_ctime_ns))
    get_or_create_cache_entry("model-checks", repr(key), lambda _: check_source_model(directory))


def _get_or_resolve_snapshot(model_directory: Path) -> TokenizerSnapshot:
    digest = compute_tokenizer_digest(model_directory)
    resolve_snapshot = cache(partial(TokenizerSnapshot.resolve, model_directory))
    key = f"{digest} {version('transformers')} {version('tokenizers')}"
    try:
        entry = get_or_create_cache_entry(
            "tokenizers", key, lambda directory: resolve_snapshot().write(directory)
        )
    except WriteError:  # A compiled model needs no writable cache.
        return resolve_snapshot()
    return TokenizerSnapshot.read(entry, digest) or resolve_snapshot()


def _check_library_compatibility(library: Library, device: Any) -> None:
    library_target, local_target = library.target, get_device_target(device)
    if library_target["kind"] != local_target.kind.name:
        is_compatible = False
    elif is_cpu(device):
        get_features = codegen.llvm_get_cpu_features
        mcpu = library_target.get("mcpu", "generic")
        required_features = get_features(tvm_core.target.Target({"kind": "llvm", "mcpu": mcpu}))
        is_compatible = set(required_features) <= set(get_features(local_target))
    else:
        is_compatible = library_target["arch"] == str(local_target.attrs["arch"])
    if not is_compatible or library.tvm_version != tvm.__version__:
        processor = library_target.get("arch") or library_target.get("mcpu")
        raise OmniQuantError(
            f"{library.directory} was compiled for {processor} with TVM {library.tvm_version}, "
            "which does not run here; run `omniquant compile` on this host."
        )


def get_or_build_library(architecture: Architecture, scheme: Scheme | None, target: Any) -> Library:
    """Returns the cached library for the TVM ``target``, and compiles it on a cache miss."""

    def write_entry(directory: Path) -> None:
        from omniquant.runtime.build import build_library  # Only a cache miss needs Relax.

        # The linker's errors name no directory, so it writes only where TVM's object files are.
        hint = "free some space there, or set TMPDIR to another directory"
        with tempfile.TemporaryDirectory() as build_directory:
            with (
                show_activity(f"Compiling {get_scheme_name(scheme)} for {target.kind.name}"),
                wrap_write_errors(Path(tempfile.gettempdir()), hint),
            ):
                build_library(architecture, scheme, target, Path(build_directory))
            for path in Path(build_directory).iterdir():
                shutil.copyfile(path, directory / path.name)

    scheme_key = scheme.unique_name if scheme else None
    key = f"{architecture} {scheme_key} {target} {tvm.__version__} {compute_source_digest()}"
    return Library.open(get_or_create_cache_entry("libraries", key, write_entry))
