"""Finds the linear layers of a general family's blocks, and groups them by shared input.

transformers' model runs once on two tokens. Its tensors are zeros with a stride of 0, and its
linear layers, embeddings and experts return zeros, so that the cost does not depend on their size.
The meta device alone would not do, because masks and routers read values.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from omniquant.errors import OmniQuantError
from omniquant.families.family import ExpertNames, GeneralFamily
from omniquant.families.general import create_transformers_config, wrap_config_errors
from omniquant.families.sites import SiteDeclaration, SmoothingSite

# The smallest group size of any scheme. A layer with fewer rows has too few weights to matter, and
# is typically a gate whose errors would affect whole heads or experts.
_IN_FEATURES_MULTIPLE, _MIN_OUT_FEATURES = 32, 32
_UNDECLARED_KIND = "other"
_TOKEN_COUNT = 2


@dataclass(frozen=True)
class _InputGroup:
    """The modules of a block that read the same tensor, in execution order."""

    in_features: int
    out_features: tuple[tuple[str, int], ...]
    """By module name. It is 0 for a module that is not a plain linear layer."""


@dataclass(frozen=True)
class _BlockTrace:
    groups: tuple[_InputGroup, ...]
    parameter_names: frozenset[str]


def discover_sites(
    config: Mapping[str, Any],
    family: GeneralFamily,
    declarations: Sequence[SiteDeclaration],
    num_experts: int,
    expert_size: int,
) -> list[tuple[SmoothingSite, ...]]:
    """Returns the smoothing sites of each block, in execution order.

    Args:
        config: The text model's ``config.json``.
        family: Its row of ``FAMILIES``.
        declarations: Each applies to the site that has its layer, in the blocks that have it.
        num_experts: The number of routed experts of an MoE layer.
        expert_size: The intermediate size of one expert.

    Raises:
        OmniQuantError: transformers cannot run the model, or a block has no layer to quantize.
    """
    traces = _trace_blocks(json.dumps(config), family.blocks, family.experts)
    sites_by_trace = {
        trace: _build_block_sites(trace, family, declarations, num_experts, expert_size)
        for trace in set(traces)
    }
    if not all(sites_by_trace.values()):
        raise OmniQuantError(
            f"A block of this {config['model_type']} model has no linear layer whose in_features "
            f"is a multiple of {_IN_FEATURES_MULTIPLE}, as every scheme requires; use another one."
        )
    return [sites_by_trace[trace] for trace in traces]


def _build_block_sites(
    trace: _BlockTrace,
    family: GeneralFamily,
    declarations: Sequence[SiteDeclaration],
    num_experts: int,
    expert_size: int,
) -> tuple[SmoothingSite, ...]:
    names, sites = family.experts, list[SmoothingSite]()
    for group in trace.groups:
        sizes = dict(group.out_features)
        declaration = next((item for item in declarations if item.layer in sizes), None)
        declaration = declaration or SiteDeclaration(_UNDECLARED_KIND, next(iter(sizes)))
        router, experts_module, expert_prefixes = None, None, []
        if names and names.input_module in sizes:
            del sizes[names.input_module]
            if names.shares_router_input:
                router = names.input_module
            else:
                experts_module = names.input_module
            expert_prefixes = [names.get_path(f"experts.{i}.") for i in range(num_experts)]
            for prefix in expert_prefixes:
                sizes |= dict.fromkeys((prefix + names.gate, prefix + names.up), expert_size)
        quantized = {
            layer: size
            for layer, size in sizes.items()
            if _is_quantizable(size, group.in_features) and layer not in family.float_layers
        }
        if quantized:
            has_biases = all(
                f"{module}.bias" in trace.parameter_names
                for module in (declaration.smooth_layer, *sizes)
            )
            is_repeated_kind = any(site.kind == declaration.kind for site in sites)
            site = SmoothingSite(
                declaration.kind,
                declaration.smooth_layer,
                tuple(quantized),
                group.in_features,
                tuple(quantized.values()),
                through_attention=declaration.through_attention,
                can_shift=declaration.can_shift and has_biases and sizes == quantized,
                router=router,
                post_residual_module=declaration.post_residual_module,
                float_layers=tuple(layer for layer in sizes if layer not in quantized),
                label=next(iter(quantized)) if is_repeated_kind else None,
                channel_count=declaration.channel_count,
                norm_offset=declaration.norm_offset,
                experts_module=experts_module,
            )
            sites.append(site)
        if names and _is_quantizable(group.in_features, expert_size):
            sites += (
                SmoothingSite(
                    "down",
                    prefix + names.up,
                    (prefix + names.down,),
                    expert_size,
                    (group.in_features,),
                    expert_index=index,
                )
                for index, prefix in enumerate(expert_prefixes)
            )
    return tuple(sites)


def _is_quantizable(out_features: int, in_features: int) -> bool:
    return in_features % _IN_FEATURES_MULTIPLE == 0 and out_features >= _MIN_OUT_FEATURES


@lru_cache(maxsize=64)
def _trace_blocks(
    config_json: str, blocks_name: str, expert_names: ExpertNames | None
) -> tuple[_BlockTrace, ...]:
    config = create_transformers_config(json.loads(config_json))
    with wrap_config_errors(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False).eval()
        blocks = list(model.get_submodule(blocks_name).children())
        _replace_with_zeros(model)
        calls = [_record_calls(block, expert_names) for block in blocks]
        model.base_model(torch.zeros(1, _TOKEN_COUNT, dtype=torch.int64), use_cache=False)
    return tuple(
        _BlockTrace(_group_calls(block_calls), frozenset(dict(block.named_parameters())))
        for block, block_calls in zip(blocks, calls, strict=True)
    )


def _get_out_features(module: nn.Module) -> int:
    """Returns 0 unless ``module`` is a plain linear layer."""
    if isinstance(module, Conv1D):
        return int(module.nf)
    if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward:
        return module.out_features
    return 0


def _replace_with_zeros(model: nn.Module) -> None:
    def compute_linear(out_features: int, inputs: Tensor) -> Tensor:
        return inputs.new_zeros(*inputs.shape[:-1], out_features)

    def compute_embedding(embedding_dim: int, token_ids: Tensor) -> Tensor:
        return torch.zeros(*token_ids.shape, embedding_dim)

    for module in model.modules():
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in tensors:
            zeros = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(module, name, nn.Parameter(zeros, False) if is_parameter else zeros)
        if out_features := _get_out_features(module):
            module.forward = partial(compute_linear, out_features)
        elif isinstance(module, nn.Embedding):
            vars(module)["forward"] = partial(compute_embedding, module.embedding_dim)


_Call = tuple[str, int, Tensor]
"""A module's name, its ``out_features`` and its input."""


def _record_calls(block: nn.Module, expert_names: ExpertNames | None) -> list[_Call]:
    """Returns a list to which calls of the linear layers and experts of ``block`` are added."""
    calls: list[_Call] = []

    def record_call(name: str, module: nn.Module, arguments: tuple[Tensor]) -> None:
        calls.append((name, _get_out_features(module), arguments[0]))

    for name, module in block.named_modules():
        if expert_names and name == expert_names.get_path("experts"):
            vars(module)["forward"] = lambda inputs, *_, **__: torch.zeros_like(inputs)
        if _get_out_features(module) or (expert_names and name == expert_names.input_module):
            module.register_forward_pre_hook(partial(record_call, name))
    return calls


def _group_calls(calls: Sequence[_Call]) -> tuple[_InputGroup, ...]:
    # A reshaped view is the same input. ``calls`` keeps all inputs alive, so no address is reused.
    groups: dict[tuple[int, int], list[tuple[str, int]]] = {}
    for name, out_features, inputs in calls:
        groups.setdefault((inputs.data_ptr(), inputs.shape[-1]), []).append((name, out_features))
    return tuple(
        _InputGroup(in_features, tuple(layers)) for (_, in_features), layers in groups.items()
    )
