"""Runs unmodified transformers blocks one at a time, through ``torch.func.functional_call``."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from omniquant.architecture import Architecture
from omniquant.calibration.distributed import CPU
from omniquant.calibration.execution.activation_cache import ActivationCache, iter_batches
from omniquant.calibration.precision import get_compute_dtype
from omniquant.families import BLOCK_OUTPUT, SmoothingSite
from omniquant.models.block_inputs import call_block, capture_block_kwargs, get_primary_output
from omniquant.models.simulation import simulate_activation_quantization
from omniquant.scheme import ActivationFormat


class _StopForward(Exception):
    """Aborts a forward pass once all requested inputs are captured."""


class BlockGradients(NamedTuple):
    """The result of one backward pass through a block."""

    input_gradient: Tensor
    """The gradient with respect to the block's input."""
    by_layer: dict[str, Tensor]
    """The gradient with respect to the output of each requested layer that the batch reached."""
    module_inputs: dict[str, Tensor]
    """The input of each submodule that the batch reached."""


@dataclass(frozen=True)
class BlockRunner:
    """Calls one transformer block with parameters that the caller supplies."""

    module: nn.Module
    """Its own parameters are never used, and may be on the meta device."""
    forward_kwargs: Mapping[str, Any]
    """What the model passes besides the hidden states: the attention mask and the RoPE tables."""
    device: torch.device
    architecture: Architecture
    block_index: int
    activation_format: ActivationFormat | None = None

    def with_activation_format(self, activation_format: ActivationFormat | None) -> Self:
        """Returns a runner that fake-quantizes activations to the format; None disables that."""
        return replace(self, activation_format=activation_format)

    def __call__(self, parameters: Mapping[str, Tensor], hidden_states: Tensor) -> Tensor:
        """Returns the block's output for ``hidden_states``, [batch_size, seq_len, state_size]."""

        def forward(inputs: Tensor, **kwargs: Any) -> Any:
            return torch.func.functional_call(self.module, dict(parameters), (inputs,), kwargs)

        dtype, states = get_compute_dtype(self.device), hidden_states.to(self.device)
        with (
            torch.autocast(self.device.type, dtype) if dtype == torch.bfloat16 else nullcontext(),
            simulate_activation_quantization(self.module, self.activation_format),
        ):
            return call_block(
                forward, self.architecture, self.block_index, states, self.forward_kwargs
            )

    def capture_inputs(
        self,
        modules: Collection[str],
        parameters: Mapping[str, Tensor],
        inputs: ActivationCache,
        sample_indices: slice = slice(None),
    ) -> Iterator[tuple[slice, dict[str, Tensor]]]:
        """Runs the block without gradients, only as far as is needed to reach all ``modules``.

        Args:
            modules: Names of submodules. ``BLOCK_OUTPUT`` stands for the output of the block.
            parameters: The block's parameters, by name.
            inputs: The block's inputs.
            sample_indices: The samples of ``inputs`` to run.

        Yields:
            Each batch's indices, and the input of each of ``modules`` that the batch reached.
        """
        dtype = get_compute_dtype(self.device)
        # Cast once here, so that autocast does not cast in every batch.
        cast_parameters = {
            name: parameter.to(dtype) if parameter.ndim == 2 else parameter
            for name, parameter in parameters.items()
        }
        del parameters

        def record_input(
            captured: dict[str, Tensor], name: str, _: nn.Module, arguments: tuple[Tensor]
        ) -> None:
            captured[name] = arguments[0]
            if len(captured) == len(modules):
                raise _StopForward

        for batch in iter_batches(inputs, sample_indices):
            captured: dict[str, Tensor] = {}
            with torch.no_grad(), suppress(_StopForward), ExitStack() as hooks:
                for name in set(modules) - {BLOCK_OUTPUT}:
                    module = self.module.get_submodule(name)
                    hook = partial(record_input, captured, name)
                    hooks.enter_context(module.register_forward_pre_hook(hook))
                output = self(cast_parameters, inputs[batch])
                if BLOCK_OUTPUT in modules:
                    captured[BLOCK_OUTPUT] = output
            yield batch, captured

    def iter_outputs(
        self,
        parameters: Mapping[str, Tensor],
        inputs: ActivationCache,
        sample_indices: slice = slice(None),
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yields each batch of ``sample_indices``, and the block's output for those ``inputs``."""
        batches = self.capture_inputs([BLOCK_OUTPUT], parameters, inputs, sample_indices)
        return ((batch, captured[BLOCK_OUTPUT]) for batch, captured in batches)

    def forward_all(
        self,
        parameters: Mapping[str, Tensor],
        inputs: ActivationCache,
        outputs: ActivationCache,
        sample_indices: slice = slice(None),
    ) -> None:
        """Writes the block's output for ``sample_indices`` of ``inputs`` to ``outputs``.

        ``outputs`` may be ``inputs``.
        """
        for batch, output in self.iter_outputs(parameters, inputs, sample_indices):
            outputs[batch] = output

    def backpropagate(
        self,
        parameters: Mapping[str, Tensor],
        hidden_states: Tensor,
        output_gradient: Tensor,
        layers: Collection[str],
    ) -> BlockGradients:
        """Runs the block on ``hidden_states``, and backpropagates ``output_gradient``.

        ``layers`` names the submodules for whose outputs the gradient is returned.
        """
        hidden_states = hidden_states.detach().requires_grad_()
        module_inputs: dict[str, Tensor] = {}
        gradients: dict[str, Tensor] = {}

        def record_call(name: str, inputs: Tensor, outputs: Tensor) -> None:
            module_inputs[name] = inputs
            if name in layers:
                outputs.register_hook(partial(gradients.__setitem__, name))

        with torch.enable_grad(), self.observe_modules(record_call):
            outputs = self(parameters, hidden_states)
        (input_gradient,) = torch.autograd.grad(outputs, hidden_states, output_gradient.to(outputs))
        return BlockGradients(input_gradient, gradients, module_inputs)

    @contextmanager
    def observe_modules(self, observer: Callable[[str, Tensor, Tensor], None]) -> Iterator[None]:
        """Calls ``observer(name, input, output)`` after the block or any submodule has run."""

        def call_observer(name: str, _: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
            output = get_primary_output(output)
            if arguments and isinstance(output, Tensor) and len(output):
                observer(name, arguments[0], output)

        with ExitStack() as hooks:
            for name, module in self.module.named_modules():
                hooks.enter_context(module.register_forward_hook(partial(call_observer, name)))
            yield

    @contextmanager
    def observe_absmax(
        self, ignored_sites: Collection[SmoothingSite] = ()
    ) -> Iterator[Callable[[], float]]:
        """Yields a function that returns the absmax of all module inputs and outputs so far.

        The absmax is NaN if any value was. Activations that LET can rescale at ``ignored_sites``
        are excluded.
        """
        absmax = torch.zeros((), device=self.device)
        smooth_layers = {site.smooth_layer for site in ignored_sites}
        linear_layers = [name for site in ignored_sites for name in site.input_consumers]
        # Most tensors are the output of one module and the input of others. Reduce each only once.
        visited: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

        def update_absmax(name: str, inputs: Tensor, outputs: Tensor) -> None:
            # The parents of those linear layers are skipped too: a parent's input is either the
            # linear layer's input, or is observed again at another child.
            tensors = [] if any(layer.startswith(name) for layer in linear_layers) else [inputs]
            for tensor in tensors if name in smooth_layers else [*tensors, outputs]:
                if id(tensor) not in visited:
                    visited[id(tensor)] = tensor
                    minimum, maximum = tensor.aminmax()
                    torch.maximum(absmax, torch.maximum(maximum, -minimum).float(), out=absmax)

        with self.observe_modules(update_absmax):
            yield absmax.item


@torch.no_grad()
def create_block_runners(
    model: PreTrainedModel, architecture: Architecture, seq_len: int, device: torch.device
) -> list[BlockRunner]:
    """Returns a runner on ``device`` for each block of ``model``, for ``seq_len`` tokens.

    The model itself prepares each block's keyword arguments, which can differ between blocks. No
    block is executed.
    """
    device_copies: dict[Tensor, Tensor] = {}  # Blocks share their masks, which are large.

    def move_to_device(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(move_to_device, value))
        if not isinstance(value, Tensor):
            return value
        if value not in device_copies:
            device_copies[value] = value.to(device)
        return device_copies[value]

    family, dtype = architecture.family, get_compute_dtype(device)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        block_kwargs = capture_block_kwargs(model, architecture, seq_len, CPU, dtype)
    blocks = model.get_submodule(family.blocks).children()
    return [
        BlockRunner(
            block,
            {name: move_to_device(value) for name, value in kwargs.items()},
            device,
            architecture,
            index,
        )
        for index, (block, kwargs) in enumerate(zip(blocks, block_kwargs, strict=True))
    ]
