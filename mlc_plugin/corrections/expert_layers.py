"""A mixture of experts with our router and grouped GEMM, to replace those of MLC-LLM's models.

MLC-LLM's own run on GPUs only, and copy each token once for each of its experts. These modules
hold floats until the general route replaces their layers.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from mlc_llm.loader import ExternMapping
from tvm.relax.frontend import nn

from mlc_plugin.mapped_layers import WEIGHT_SUFFIX, MappedLayerFactory
from omniquant.architecture import Architecture
from tvm_schedules.ops.linear import ExpertRouting
from tvm_schedules.portable.moe_router import TopKRouter, combine_expert_outputs
from tvm_schedules.relax.layers import Experts

_Sources = Iterator[tuple[str, list[str]]]
"""Yields a parameter's name, and the checkpoint's tensors that it concatenates."""


class StackedExperts(nn.Module):
    """The shape [experts, out_features, in_features] of a layer that becomes ``Experts``."""

    def __init__(self, in_features: int, out_features: int, routing: ExpertRouting) -> None:
        self.weight = nn.Parameter((routing.expert_count, out_features, in_features))
        self._routing = routing

    def pack(self, name: str, factory: MappedLayerFactory) -> Experts:
        """Returns the packed layer for this module, whose full name is ``name``."""
        return Experts(factory.get_matrix_format(name), factory.dtype, self._routing)


class GatedMlp(nn.Module):
    """A SwiGLU MLP of ``size`` channels, or with ``routing`` one for each expert."""

    def __init__(
        self,
        architecture: Architecture,
        size: int,
        routing: ExpertRouting | None = None,
    ) -> None:
        self._architecture, self._routing = architecture, routing
        hidden_size = architecture.hidden_size
        if routing:
            self.gate_up_proj = StackedExperts(hidden_size, 2 * size, routing)
            down_routing = replace(routing, inputs_per_token=routing.top_k)
            self.down_proj = StackedExperts(size, hidden_size, down_routing)
        else:
            self.gate_up_proj = nn.Linear(hidden_size, 2 * size, architecture.mlp_bias)
            self.down_proj = nn.Linear(size, hidden_size, architecture.mlp_bias)

    def forward(self, x: nn.Tensor, *routing_metadata: nn.Tensor) -> nn.Tensor:
        """Maps [..., hidden_size] to that shape, or with routing to [tokens, top_k, hidden]."""
        gate, up = nn.op.split(self.gate_up_proj(x, *routing_metadata), 2, axis=-1)
        return self.down_proj(nn.op.silu(gate) * up, *routing_metadata)

    def iter_sources(self, name: str, source: str) -> _Sources:
        """Lists the parameters of this module ``name``, which is ``source`` in the checkpoint."""
        names = self._architecture.family.experts
        assert names is not None
        mlps = [source]
        if self._routing:
            mlps = [f"{source}.{index}" for index in range(self._routing.expert_count)]
        layers = {"gate_up_proj": (names.gate, names.up), "down_proj": (names.down,)}
        for key, _ in self.named_parameters():
            layer, kind = key.split(".")
            yield (
                f"{name}.{key}",
                [f"{mlp}.{part}.{kind}" for mlp in mlps for part in layers[layer]],
            )


class SparseMlp(nn.Module):
    """A norm, then a router with its experts, and a shared expert.

    Args:
        architecture: Supplies the sizes and the family's ``ExpertNames``.
        router: The routing. Its ``one_token``, ``bias_dtype`` and ``has_shared_gate`` are replaced.
        norm: The RMSNorm of the input.
        shared_size: The intermediate size of the shared expert; 0 without one.
    """

    def __init__(
        self, architecture: Architecture, router: TopKRouter, norm: nn.Module, shared_size: int
    ) -> None:
        names = architecture.family.experts
        assert names is not None
        self._names = names
        # The shared expert's gate is one more row of the router's matrix, which saves a kernel.
        self._router = router = replace(router, has_shared_gate=bool(names.shared_expert_gate))
        self.norm = norm
        self.gate = nn.Linear(architecture.hidden_size, router.logit_count, False, None, "float32")
        self.selection_bias = nn.Parameter((router.expert_count,)) if names.selection_bias else None
        input_count = router.top_k if names.scales_inputs else 1
        routing = ExpertRouting(router.expert_count, router.top_k, input_count)
        self.experts = GatedMlp(architecture, architecture.intermediate_size, routing)
        self.shared_expert = GatedMlp(architecture, shared_size) if shared_size else None

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        """Maps ``x`` [batch, length, hidden_size], before the norm, to the same shape."""
        batch, length, hidden_size = x.shape
        token_count, bias = batch * length, self.selection_bias

        def normalize(*inner_dims: int) -> nn.Tensor:
            """Each matmul gets its own call, so that the norm fuses into its kernel."""
            return self.norm(x.reshape(token_count, *inner_dims, hidden_size))

        route = replace(
            self._router,
            one_token=isinstance(token_count, int) and token_count == 1,
            bias_dtype=None if bias is None else bias.dtype,
        )
        logits = self.gate(normalize())
        weights, metadata = route(logits) if bias is None else route(logits, bias)
        inputs = normalize(1)
        if self._names.scales_inputs:
            inputs = inputs * weights.reshape(token_count, route.top_k, 1).astype(x.dtype)
        output = combine_expert_outputs(
            self.experts(inputs, metadata),
            None if self._names.scales_inputs else weights,
            self.shared_expert(normalize()) if self.shared_expert else None,
            logits if route.has_shared_gate else None,
        )
        return output.reshape(batch, length, hidden_size)

    def iter_sources(self, name: str, source: str) -> _Sources:
        """Like ``GatedMlp.iter_sources``, but without the weight of ``norm``."""
        names = self._names
        gates = filter(None, (names.router, names.shared_expert_gate))
        yield f"{name}.gate.weight", [f"{source}.{gate}{WEIGHT_SUFFIX}" for gate in gates]
        if names.selection_bias:
            yield f"{name}.selection_bias", [f"{source}.{names.selection_bias}"]
        yield from self.experts.iter_sources(f"{name}.experts", f"{source}.experts")
        if self.shared_expert:
            shared_source = f"{source}.{names.shared_expert}"
            yield from self.shared_expert.iter_sources(f"{name}.shared_expert", shared_source)


def map_concatenation(
    mapping: ExternMapping, name: str, sources: list[str], parameter: nn.Parameter
) -> None:
    """Maps the ``parameter`` called ``name`` from the rows of ``sources``, in that order."""
    mapping.add_mapping(name, sources, partial(_concatenate_rows, parameter.shape[:-1]))


def _concatenate_rows(leading_sizes: list[int], *sources: np.ndarray) -> np.ndarray:
    return np.concatenate(sources).reshape(*leading_sizes, -1)
