"""Loads the parameters of a full-precision model or a checkpoint from disk on demand."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.errors import OmniQuantError
from omniquant.models.hub import read_config
from omniquant.models.meta_model import check_source_model, create_meta_model
from omniquant.models.weights import ModelWeights

Device = torch.device | str


class LazyWeights:
    """Reads the parameters in ``model_directory`` by their names in the transformers model."""

    def __init__(self, model_directory: Path) -> None:
        self.directory = model_directory
        config = read_config(model_directory)
        is_quantized = is_checkpoint(model_directory) or "quantization_config" in config
        self.checkpoint = Checkpoint.open(model_directory) if is_quantized else None
        """None for a full-precision model."""
        self._weights = ModelWeights(model_directory)
        self.architecture = self._weights.architecture

    def __getitem__(self, name: str) -> Tensor:
        """Reads the parameter ``name``. A packed matrix is dequantized to float32."""
        if self.checkpoint is not None and f"{name}_packed" in self._weights.files:
            matrix = self.checkpoint.matrix(name.removesuffix(".weight"))
            return torch.from_numpy(matrix.dequantize())
        return self._weights.read_tensor(name, "pt")

    def read_head_bias(self) -> Tensor | None:
        """Reads the bias of the LM head, [vocab_size], if the family has one."""
        family = self.architecture.family
        return self[f"{family.lm_head}.bias"] if family.has_head_bias else None

    def read_parameters(self, module: nn.Module, module_name: str) -> dict[str, Tensor]:
        """Reads the parameters of ``module`` in their stored dtype, by module-relative name.

        Raises:
            OmniQuantError: A parameter is missing, or has another shape than in ``module``.
        """
        state_dict = {}
        for key, parameter in module.named_parameters():
            state_dict[key] = self[f"{module_name}.{key}"]
            if state_dict[key].shape != parameter.shape:
                raise OmniQuantError(
                    f"{self.directory} lacks {module_name}.{key} in the shape that config.json "
                    f"implies, {tuple(parameter.shape)}; download or save the model again."
                )
        return state_dict

    def load_parameters(
        self, module: nn.Module, module_name: str, device: Device, dtype: torch.dtype
    ) -> None:
        """Loads the parameters of ``module`` onto ``device``. ``module.to("meta")`` frees them."""
        stored = self.read_parameters(module, module_name)
        state_dict = {key: tensor.to(device, dtype) for key, tensor in stored.items()}
        module.load_state_dict(state_dict, assign=True)

    @contextmanager
    def load_block(
        self, block: nn.Module, block_index: int, device: Device, dtype: torch.dtype
    ) -> Iterator[None]:
        """Loads block ``block_index`` into ``block``, and moves it to the meta device on exit."""
        self.load_parameters(block, self.architecture.get_block_name(block_index), device, dtype)
        try:
            yield
        finally:
            block.to("meta")

    def load_partial_model(self, device: Device, dtype: torch.dtype) -> PreTrainedModel:
        """Returns the model with its blocks, embedding and LM head still on the meta device.

        Raises:
            OmniQuantError: A full-precision model fails ``check_source_model``.
        """
        model = create_meta_model(self.directory).requires_grad_(False)
        if self.checkpoint is None:
            check_source_model(self.directory, model)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):  # Such as RoPE's inv_freq.
                setattr(module, name, buffer.to(device))
        for name in (*self.architecture.pre_block_modules, *self.architecture.post_block_modules):
            self.load_parameters(model.get_submodule(name), name, device, dtype)
        return model

    def load_full_model(
        self, device: Device, dtype: torch.dtype, resident_block_count: int | None = None
    ) -> PreTrainedModel:
        """Returns the complete model, ready for inference on ``device``.

        The first ``resident_block_count`` blocks (all, if None) stay in memory. The others are read
        from disk in every forward pass.
        """
        architecture, family = self.architecture, self.architecture.family
        model = self.load_partial_model(device, dtype)
        untied_modules = () if architecture.tied else (family.lm_head,)
        for name in (*architecture.embedding_shapes, *untied_modules):
            self.load_parameters(model.get_submodule(name), name, device, dtype)
        model.tie_weights()
        if (bias := self.read_head_bias()) is not None:
            model.get_submodule(family.lm_head).bias = nn.Parameter(bias.to(device, dtype), False)
        for index, block in enumerate(model.get_submodule(family.blocks).children()):
            if resident_block_count is None or index < resident_block_count:
                self.load_parameters(block, architecture.get_block_name(index), device, dtype)
            else:
                self._register_offload_hooks(block, index, device, dtype)
        return model

    def _register_offload_hooks(
        self, block: nn.Module, block_index: int, device: Device, dtype: torch.dtype
    ) -> None:
        """Makes each call of ``block`` run inside ``load_block``."""
        exit_stack = ExitStack()
        block.register_forward_pre_hook(
            lambda module, _: exit_stack.enter_context(
                self.load_block(module, block_index, device, dtype)
            )
        )
        block.register_forward_hook(lambda *_: exit_stack.close(), always_call=True)
