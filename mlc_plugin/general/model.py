"""Builds MLC-LLM's own model of a general family, with packed layers in place of its own."""

from typing import Any

from tvm.relax.frontend import nn

from mlc_plugin.corrections import make_correction
from mlc_plugin.corrections.base import Correction
from mlc_plugin.general.attention import adapt_attention
from mlc_plugin.mapped_layers import WEIGHT_SUFFIX, MappedLayerFactory
from omniquant.architecture import Architecture
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from tvm_schedules.layout import K_BLOCK_SIZE
from tvm_schedules.relax.layers import Embedding, Head, Linear, find_packed_parameters

_PIPELINE_STAGES = "pipeline_stages"


def build_general_model(
    architecture: Architecture, config: Any, scheme: Scheme
) -> tuple[nn.Module, MappedLayerFactory]:
    """Returns the model, and the factory that knows the sources of its parameters.

    Args:
        architecture: The model's sizes. Its family has an ``mlc_model_type``.
        config: An instance of MLC-LLM's config class for that type.
        scheme: The quantization scheme.

    Raises:
        OmniQuantError: A quantized matrix of the checkpoint has no exact counterpart in the model.
    """
    correction = make_correction(architecture)
    model = correction.get_model_entry().model(config)
    correction.correct_model(model, config)
    parameters = dict(model.named_parameters())
    mapping = correction.load_mapping(config, parameters)
    factory = MappedLayerFactory(architecture, scheme, mapping, parameters)
    model.to(factory.dtype)
    _LayerReplacer(correction, factory).visit("", model)
    _check_all_matrices_packed(model, factory)
    if shape := correction.get_attention_shape(factory.dtype):
        adapt_attention(model, correction, shape)
    return model, factory


class _LayerReplacer(nn.Mutator):
    """Replaces the linear layers and the token embeddings, unless they have their own forward."""

    def __init__(self, correction: Correction, factory: MappedLayerFactory) -> None:
        self._correction, self._factory = correction, factory
        self._architecture = factory.architecture
        self._embeddings: dict[str, Embedding] = {}

    def visit_module(self, name: str, node: nn.Module) -> Any:
        layer = self._correction.replace_module(name, node, self._factory)
        if layer is None:
            forward = getattr(type(node), "forward", None)
            if forward is nn.Embedding.forward:
                layer = self._replace_embedding(name)
            elif forward is nn.Linear.forward and node.weight.shape[1] % K_BLOCK_SIZE == 0:
                layer = self._replace_linear(name, node)
        if layer is None:
            return self.visit(name, node)
        stages = getattr(getattr(node, "weight", None), "attrs", {}).get(_PIPELINE_STAGES)
        if stages is not None and isinstance(layer, nn.Module):
            for parameter in layer.parameters():
                parameter.attrs[_PIPELINE_STAGES] = stages
        return layer

    def _replace_embedding(self, name: str) -> nn.Module | None:
        architecture, factory = self._architecture, self._factory
        source = factory.get_source_modules(name)[0]
        if source not in architecture.embedding_shapes:
            return None
        self._embeddings[source] = Embedding(
            factory.get_matrix_format(name),
            factory.dtype,
            architecture.logit_limit,
            architecture.logit_scale,
        )
        return self._embeddings[source]

    def _replace_linear(self, name: str, node: nn.Linear) -> Any:
        architecture, family, factory = self._architecture, self._architecture.family, self._factory
        has_bias = node.bias is not None
        if factory.get_source_modules(name) not in ([family.embedding], [family.lm_head]):
            return Linear(factory.get_matrix_format(name), factory.dtype, has_bias, node.out_dtype)
        # Several of MLC-LLM's loaders assume that the head is tied, or that it is not.
        source = family.embedding if architecture.tied else family.lm_head
        if source in self._embeddings and not has_bias:
            return self._embeddings[source].lm_head_forward
        factory.mapping.param_map[name + WEIGHT_SUFFIX] = [source + WEIGHT_SUFFIX]
        return Head(
            factory.get_matrix_format(name),
            factory.dtype,
            architecture.logit_limit,
            architecture.logit_scale,
            has_bias,
        )


def _check_all_matrices_packed(model: nn.Module, factory: MappedLayerFactory) -> None:
    module_names = {name.rpartition(".")[0] for name in find_packed_parameters(model)}
    sources = {source for name in module_names for source in factory.get_source_modules(name)}
    for name in factory.source_formats:
        if name not in sources and name + WEIGHT_SUFFIX not in factory.mapping.unused_params:
            raise OmniQuantError(
                f"MLC-LLM's {factory.architecture.model_type} has no linear layer for {name}; run "
                "this model with `omniquant eval --backend torch`."
            )
