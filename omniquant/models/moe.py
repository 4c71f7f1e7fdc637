"""Replaces fused MoE experts with separate linear layers that are named as in the weight files.

transformers stacks all experts in two 3-D parameters. Forward hooks cannot observe one expert in
them, and its loader cannot load asymmetrically quantized weights into them.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from omniquant.architecture import Architecture
from omniquant.families import ExpertNames


class _Expert(nn.ModuleDict):
    def __init__(self, names: ExpertNames, hidden_size: int, intermediate_size: int) -> None:
        up_shape, down_shape = (hidden_size, intermediate_size), (intermediate_size, hidden_size)
        shapes = {names.gate: up_shape, names.up: up_shape, names.down: down_shape}
        super().__init__(
            {name: nn.Linear(*shape, bias=False, device="meta") for name, shape in shapes.items()}
        )

    def forward(self, hidden_states: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        gate, up, down = self.values()
        return down(activation(gate(hidden_states)) * up(hidden_states))


class _Experts(nn.ModuleList):
    activation: Callable[[Tensor], Tensor]
    scales_inputs: bool

    def forward(self, hidden_states: Tensor, topk_ids: Tensor, routing_weights: Tensor) -> Tensor:
        """Returns the weighted sum of each token's expert outputs, [num_tokens, hidden_size].

        ``topk_ids`` and ``routing_weights`` come from the router and are [num_tokens, top_k].
        """
        output = torch.zeros_like(hidden_states)
        expert_ids, order = topk_ids.flatten().sort(stable=True)
        # One read of all experts' offsets, because each read makes the host wait for a GPU.
        offsets = torch.searchsorted(expert_ids, torch.arange(1, len(self), device=order.device))
        for expert, slots in zip(self, order.tensor_split(offsets.tolist()), strict=True):
            # In training, unrouted experts run on zero tokens, so that every rank has a gradient
            # for the same parameters.
            if len(slots) or torch.is_grad_enabled():
                token_indices = slots // topk_ids.shape[1]
                inputs, weights = (
                    hidden_states[token_indices],
                    routing_weights.flatten()[slots, None],
                )
                if self.scales_inputs:
                    expert_output = expert(inputs * weights, self.activation)
                else:
                    expert_output = expert(inputs, self.activation) * weights
                output.index_add_(0, token_indices, expert_output.to(output.dtype))
        return output


def _run_llama4_moe(moe_layer: nn.Module, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Runs only the selected experts. transformers passes every token to every expert."""
    router, experts, shared_expert = map(
        moe_layer.get_submodule, ("router", "experts", "shared_expert")
    )
    tokens = hidden_states.flatten(0, -2)
    scores, logits = router(tokens)
    topk_ids = logits.topk(router.top_k).indices
    return experts(tokens, topk_ids, scores.gather(1, topk_ids)) + shared_expert(tokens), logits


def unfuse_experts(model: nn.Module, architecture: Architecture) -> None:
    """Replaces the experts of ``model``, which is on the meta device, in place.

    Routers, shared experts and dense blocks are unchanged.
    """
    names = architecture.family.experts
    if names is None:
        return
    for block in model.get_submodule(architecture.family.blocks).children():
        moe_layer = block.get_submodule(names.block_attribute)
        if not hasattr(moe_layer, "experts"):
            continue
        experts = _Experts(
            _Expert(names, architecture.hidden_size, architecture.intermediate_size)
            for _ in range(architecture.num_experts)
        )
        experts.activation = moe_layer.get_submodule("experts.act_fn").forward
        experts.scales_inputs = names.scales_inputs
        moe_layer.experts = experts
        if names.scales_inputs:
            moe_layer.forward = partial(_run_llama4_moe, moe_layer)
        if moe_layer is not block:
            delattr(block, names.block_attribute)
            block.add_module(names.moe_layer, moe_layer)
            # The block's ``forward`` reads this alias, which is not registered as a submodule.
            vars(block)[names.block_attribute] = moe_layer
