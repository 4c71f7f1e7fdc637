"""A validated description of a model to evaluate, which loads the model into a backend."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.compiler.mlc_artifacts import (
    CHAT_CONFIG_FILE,
    is_mlc_directory,
    read_json_or_empty,
    read_mlc_config,
)
from omniquant.compiler.support import check_deployable
from omniquant.errors import OmniQuantError
from omniquant.evaluation.backends import Backend
from omniquant.evaluation.backends.blockwise import BlockwiseBackend, fits_in_memory
from omniquant.evaluation.backends.pytorch import TorchBackend
from omniquant.models.chat_template import read_config_stop_ids
from omniquant.models.checksum import matches_model_checksum
from omniquant.models.hub import read_config, resolve_model
from omniquant.models.loading import load_tokenizer, resolve_torch_device
from omniquant.scheme import MLC_PREFIX
from omniquant.text.chat_format import extract_chat_format
from omniquant.text.tokens import get_special_token_ids
from omniquant.utils.paths import expand_home
from omniquant.utils.progress import logger

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ModelFormat = Literal["transformers", "compiled", "converted"]
"""``transformers`` is a full-precision model or a checkpoint. ``compiled`` is the output of
``omniquant compile``, and ``converted`` that of ``mlc_llm convert_weight``."""

# The backends that support each format. The first is the default.
_SUPPORTED_BACKENDS: dict[ModelFormat, tuple[str, ...]] = {
    "transformers": ("torch", "tvm", "mlc"),
    "compiled": ("tvm",),
    "converted": ("mlc",),
}
_PLAIN_TEXT_TEMPLATE = "LM"  # MLC-LLM's conversation template for a model that is not a chat model.


@dataclass(frozen=True)
class ModelSpec:
    """A model, and the backend and device that will run it. Construct it with ``open``."""

    name: str | Path
    """A directory or a hub name."""
    model_format: ModelFormat
    vocab_size: int
    context_length: int
    backend: str
    device: str
    quantization: str | None = None
    """An upstream MLC-LLM scheme to convert a full-precision model to."""
    model_lib: Path | None = None
    """The output of ``mlc_llm compile``, or None to compile on demand."""
    blockwise: bool = False
    """Whether to run block by block even if the model fits in device memory."""

    @classmethod
    def open(
        cls,
        name: str | Path,
        backend: str | None = None,
        device: str = "auto",
        quantization: str | None = None,
        model_lib: str | Path | None = None,
        blockwise: bool = False,
    ) -> Self:
        """Reads the model's configuration and validates the options. No weights are downloaded.

        The arguments are the fields of the same names. ``backend`` defaults to ``mlc`` with
        ``quantization`` or ``model_lib``, and otherwise to the default of the model's format.

        Raises:
            OmniQuantError: The options conflict, or the backend cannot run the model.
        """
        model_format, vocab_size, context_length = _inspect_model(name)
        if backend is None:
            backend = "mlc" if quantization or model_lib else _SUPPORTED_BACKENDS[model_format][0]
        spec = cls(
            name=name,
            model_format=model_format,
            vocab_size=vocab_size,
            context_length=context_length,
            backend=backend.lower(),
            device=device,
            quantization=quantization,
            model_lib=None if model_lib is None else expand_home(model_lib),
            blockwise=blockwise,
        )
        spec._validate_backend()
        return spec

    @classmethod
    def open_in_pytorch(cls, name: str | Path, device: str, blockwise: bool = False) -> Self:
        """Like ``open`` with the ``torch`` backend, which baselines always use.

        Falls back to the CPU if PyTorch lacks ``device``, which may be available only to TVM.
        """
        try:
            resolve_torch_device(device)
        except OmniQuantError:
            device = "cpu"
        if _inspect_model(name)[0] != "transformers":
            raise OmniQuantError(
                f"{name} does not run in PyTorch; "
                "pass a full-precision model or a checkpoint as --baseline."
            )
        return cls.open(name, "torch", device, blockwise=blockwise)

    @cached_property
    def directory(self) -> Path:
        """The local directory. The first access downloads a hub model and verifies a checkpoint."""
        if self.model_format != "transformers":
            return expand_home(self.name)
        directory = resolve_model(self.name)
        if is_checkpoint(directory):
            Checkpoint.open(directory).verify()
        return directory

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The tokenizer in ``directory``."""
        return load_tokenizer(self.directory)

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The token ids that end a reply: every EOS token, and the template's end of turn.

        Other special tokens, such as those that open a tool call, are part of the reply.
        """
        stop_ids = {*read_config_stop_ids(self.directory), self.tokenizer.eos_token_id}
        if chat_format := extract_chat_format(self.tokenizer):
            special_ids = get_special_token_ids(self.tokenizer)
            stop_ids.update([i for i in chat_format.user_turn_ids if i in special_ids][:1])
        return frozenset(token_id for token_id in stop_ids if token_id is not None)

    @property
    def is_simulated(self) -> bool:
        """Whether the model is a checkpoint in a scheme that no kernel implements."""
        return is_checkpoint(self.directory) and Checkpoint.open(self.directory).scheme.simulated

    @property
    def runs_blockwise(self) -> bool:
        """Whether ``load`` returns a ``BlockwiseBackend``, given the memory that is free now."""
        return self.backend == "torch" and (
            self.blockwise or not fits_in_memory(self.directory, resolve_torch_device(self.device))
        )

    def load(self, max_seq_len: int) -> Backend:
        """Loads the weights, and returns a backend for sequences of up to ``max_seq_len``."""
        if self.runs_blockwise:
            logger.info(f"Running {self.name} block by block.")
            return BlockwiseBackend(self.directory, resolve_torch_device(self.device))
        if self.backend == "torch":
            return TorchBackend(self.directory, resolve_torch_device(self.device))
        # The other backends are imported on demand, because TVM is optional.
        if self.backend == "tvm":
            from omniquant.evaluation.backends.tvm_runtime import TvmBackend

            return TvmBackend(self.directory, self.device, max_seq_len)
        from omniquant.evaluation.backends.mlc import MlcBackend

        return MlcBackend(self.get_mlc_directory(), self.model_lib, self.device, max_seq_len)

    def get_mlc_directory(self) -> Path:
        """Returns the directory of the weights in MLC-LLM's format, converting if necessary."""
        from omniquant.evaluation.backends.mlc_build import convert_mlc_weights

        if self.model_format == "converted":
            return self.directory
        return convert_mlc_weights(self.directory, self.quantization)

    def is_source_of(self, other: ModelSpec) -> bool | None:
        """Returns whether this model has the checksum of the one that ``other`` was quantized from.

        The result is None unless ``other`` records a checksum, and this model is full-precision.
        """
        if not is_checkpoint(other.directory) or is_checkpoint(self.directory):
            return None
        checksum = Checkpoint.open(other.directory).manifest.model_sha256
        if checksum is None:
            return None
        if checksum not in self._checksum_matches:
            self._checksum_matches[checksum] = matches_model_checksum(self.directory, checksum)
        return self._checksum_matches[checksum]

    @cached_property
    def _checksum_matches(self) -> dict[str, bool]:
        """A cache, because each comparison reads all weights."""
        return {}

    def check_chat_template(self) -> None:
        """Raises ``OmniQuantError`` if conversion dropped the template that the model needs."""
        if self.model_format != "converted" or self.tokenizer.chat_template is not None:
            return
        conv_template = read_json_or_empty(self.directory / CHAT_CONFIG_FILE).get("conv_template")
        if isinstance(conv_template, dict) and conv_template.get("name") != _PLAIN_TEXT_TEMPLATE:
            raise OmniQuantError(
                f"{self.name} is a chat model without its Jinja chat template; "
                "copy chat_template.jinja into it from the model that it was converted from."
            )

    def check_token_id(self, token_id: int) -> None:
        """Raises ``OmniQuantError`` if ``token_id`` is not less than ``vocab_size``."""
        if token_id >= self.vocab_size:
            raise OmniQuantError(
                f"The tokenizer of {self.name} produced token id {token_id}, outside the model's "
                f"vocabulary of size {self.vocab_size}; restore the model's original tokenizer."
            )

    def _validate_backend(self) -> None:
        if self.backend not in _SUPPORTED_BACKENDS["transformers"]:
            raise OmniQuantError(f"Unknown backend {self.backend!r}; use torch, tvm or mlc.")
        if self.backend not in (supported := _SUPPORTED_BACKENDS[self.model_format]):
            raise OmniQuantError(
                f"{self.name} is {self.model_format}; use --backend {supported[0]}."
            )
        if self.backend != "mlc" and (self.quantization or self.model_lib):
            raise OmniQuantError(
                f"The {self.backend} backend supports neither --quantization nor --model-lib; "
                "use --backend mlc."
            )
        if self.backend == "torch":
            resolve_torch_device(self.device)
            return
        if self.blockwise:
            raise OmniQuantError(
                f"The {self.backend} backend does not support --blockwise; use --backend torch."
            )
        # MLC-LLM's own schemes do not use this package's kernels, so their limits do not apply.
        is_builtin_scheme = self.quantization and not self.quantization.startswith(MLC_PREFIX)
        if self.model_format == "transformers" and not is_builtin_scheme:
            check_deployable(self.name, for_mlc_llm=self.backend == "mlc")
        if self.backend == "mlc":
            self._validate_mlc_options()
        from omniquant.runtime.devices import find_device

        find_device(self.device)

    def _validate_mlc_options(self) -> None:
        is_converted = self.model_format == "converted"
        is_quantized = is_converted or "quantization_config" in read_config(self.name)
        if not is_quantized and not self.quantization:
            raise OmniQuantError(
                f"{self.name} is a full-precision model; pass an MLC-LLM scheme, "
                "such as -q q4f16_1 or -q q0f16."
            )
        if is_quantized and self.quantization:
            raise OmniQuantError(f"{self.name} already has a scheme; omit --quantization.")
        if self.model_lib and not self.model_lib.is_file():
            raise OmniQuantError(
                f"--model-lib {self.model_lib} is not a file; pass the output of `mlc_llm compile`."
            )
        if not (is_converted and self.model_lib) and importlib.util.find_spec("mlc_llm") is None:
            raise OmniQuantError(
                "MLC-LLM is not installed in this environment; install it from mlc.ai/wheels, "
                "or evaluate a checkpoint on the same kernels with --backend tvm."
            )


def _inspect_model(name: str | Path) -> tuple[ModelFormat, int, int]:
    """Returns the format, vocabulary size and context length of the model ``name``."""
    if is_mlc_directory(name):
        config = read_mlc_config(expand_home(name))
        return "converted", config.vocab_size, config.max_context_length
    architecture = Architecture.from_config(read_config(name))
    # Detected by file name, because `omniquant.runtime` cannot be imported without TVM.
    is_compiled = (expand_home(name) / "library.json").is_file()
    model_format: ModelFormat = "compiled" if is_compiled else "transformers"
    return model_format, architecture.vocab_size, architecture.max_positions
