"""The decoder blocks of every deployable family in Relax, with Hugging Face's module names."""

from collections.abc import Callable, Sequence
from functools import partial

from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache

from omniquant.architecture import Architecture
from omniquant.compiler.rope import get_attention_shape, make_rope_function
from omniquant.compiler.weight_conversion import get_source_modules
from omniquant.compiler.weight_formats import (
    get_activation_dtype,
    get_linear_format,
    get_vocab_matrix_format,
)
from omniquant.scheme import Scheme
from tvm_schedules.layout import MatrixFormat
from tvm_schedules.ops.linear import Activation, ExpertRouting
from tvm_schedules.portable.full_qk_norm import FullQKNorm
from tvm_schedules.portable.moe_router import TopKRouter, combine_expert_outputs
from tvm_schedules.portable.qk_norm import QKNorm
from tvm_schedules.relax.layers import Embedding, Experts, Head, Linear, TiledMatrix

GATE_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
"""The kernels' name for each supported ``hidden_act`` of config.json."""
_ACTIVATION_FUNCTIONS = {"silu": nn.op.silu, "gelu_tanh": partial(nn.op.gelu, approximate="tanh")}
_Norm = Callable[[nn.Tensor], nn.Tensor]


class LayerFactory:
    """Creates the layers of ``architecture`` in the formats of ``scheme`` (None for float16).

    Under tensor parallelism, a subclass creates one shard of each layer.
    """

    shard_count = 1
    rope_frequencies: nn.Parameter | None = None
    """If set before the layers are created, they read RoPE's frequencies from this parameter."""

    def __init__(self, architecture: Architecture, scheme: Scheme | None) -> None:
        self.architecture, self.scheme = architecture, scheme
        self.dtype = get_activation_dtype(scheme)

    def make_embedding(self) -> Embedding:
        """Returns the token embedding [vocab_size, hidden_size], which can act as a tied head."""
        matrix_format = self._get_vocab_matrix_format(self.architecture.family.embedding)
        return Embedding(matrix_format, self.dtype, self.architecture.logit_limit)

    def make_lm_head(self) -> Head:
        """Returns an LM head [vocab_size, hidden_size]; if tied, in the embedding's format."""
        architecture, family = self.architecture, self.architecture.family
        module_name = family.embedding if architecture.tied else family.lm_head
        matrix_format = self._get_vocab_matrix_format(module_name)
        return Head(matrix_format, self.dtype, architecture.logit_limit)

    def _get_vocab_matrix_format(self, module_name: str) -> MatrixFormat:
        sizes = self.architecture.vocab_size, self.architecture.hidden_size
        return get_vocab_matrix_format(self.scheme, *sizes, module_name)

    def make_norm(self, size: int | None = None) -> nn.RMSNorm:
        """Returns an RMSNorm over ``size`` features, by default ``hidden_size``."""
        size = size or self.architecture.hidden_size
        return nn.RMSNorm(size, -1, self.architecture.norm_eps, bias=False, dtype=self.dtype)

    def make_column_parallel_linear(
        self, name: str, segments: Sequence[int], bias: bool, routing: ExpertRouting | None = None
    ) -> TiledMatrix:
        """Returns a column-parallel linear layer [sum(segments), hidden_size].

        Args:
            name: The module's full name, such as "model.layers.0.self_attn.qkv_proj".
            segments: The ``out_features`` of each projection that the layer concatenates.
            bias: Whether the layer has a bias.
            routing: For a mixture of experts, its routing. The layer then holds every expert.
        """
        matrix_format = self.get_unsharded_format(
            name, sum(segments), self.architecture.hidden_size, routing
        )
        return self.make_linear(matrix_format, bias, routing)

    def make_row_parallel_linear(
        self, name: str, in_features: int, bias: bool, routing: ExpertRouting | None = None
    ) -> TiledMatrix:
        """Like ``make_column_parallel_linear``, for a weight [hidden_size, in_features]."""
        matrix_format = self.get_unsharded_format(
            name, self.architecture.hidden_size, in_features, routing
        )
        return self.make_linear(matrix_format, bias, routing)

    def all_reduce_output(self, output: nn.Tensor) -> nn.Tensor:
        """Sums the ``output`` of a row-parallel layer over all shards, of which there is one."""
        return output

    def get_unsharded_format(
        self, name: str, out_features: int, in_features: int, routing: ExpertRouting | None
    ) -> MatrixFormat:
        """Returns the format of the layer ``name``, with any experts stacked along the rows."""
        row_count = out_features * (routing.expert_count if routing else 1)
        # The Hugging Face modules that one layer concatenates have one format.
        source_name = get_source_modules(self.architecture, name)[0]
        return get_linear_format(self.scheme, source_name, row_count, in_features)

    def make_linear(
        self, matrix_format: MatrixFormat, bias: bool, routing: ExpertRouting | None
    ) -> TiledMatrix:
        """Returns a linear layer in ``matrix_format``, or with ``routing`` a grouped one."""
        if routing:
            return Experts(matrix_format, self.dtype, routing)
        return Linear(matrix_format, self.dtype, bias)


class Attention(nn.Module):
    """The self-attention of block ``layer_index``, with a fused QKV projection."""

    def __init__(self, factory: LayerFactory, layer_index: int) -> None:
        architecture, self._layer_index = factory.architecture, layer_index
        head_dim = architecture.head_dim
        self._shape = shape = get_attention_shape(architecture, factory.dtype, factory.shard_count)
        is_local = layer_index in architecture.local_layers
        self._scale = shape.encode_score_scale(architecture.score_scale or head_dim**-0.5, is_local)
        self._apply_rope = None
        if not shape.cache_applies_rope and layer_index not in architecture.nope_layers:
            frequencies = factory.rope_frequencies
            self._apply_rope = make_rope_function(architecture, shape, is_local, frequencies)
        query_size = architecture.num_heads * head_dim
        kv_size = architecture.num_kv_heads * head_dim
        name = f"{architecture.get_block_name(layer_index)}.self_attn"
        self.qkv_proj = factory.make_column_parallel_linear(
            f"{name}.qkv_proj", (query_size, kv_size, kv_size), architecture.qkv_bias
        )
        self.o_proj = factory.make_row_parallel_linear(
            f"{name}.o_proj", query_size, architecture.output_bias
        )
        if architecture.qk_norm:
            is_per_head = architecture.qk_norm_per_head
            self._qk_norm_class = QKNorm if is_per_head else FullQKNorm
            self.q_norm = factory.make_norm(head_dim if is_per_head else query_size)
            self.k_norm = factory.make_norm(head_dim if is_per_head else kv_size)

    def forward(self, x: nn.Tensor, cache: PagedKVCache, positions: nn.Tensor | None) -> nn.Tensor:
        """Maps ``x`` [batch, length, hidden_size] to the same shape, and appends to ``cache``.

        ``positions`` [batch * length] is required unless the cache applies RoPE itself.
        """
        shape, batch_shape = self._shape, x.shape[:2]
        query_heads, qk_heads = shape.query_heads, shape.query_heads + shape.kv_heads
        qkv = self.qkv_proj(x).reshape(*batch_shape, qk_heads + shape.kv_heads, shape.head_dim)
        if hasattr(self, "q_norm"):
            is_one_token = all(isinstance(size, int) and size == 1 for size in batch_shape)
            sizes = query_heads, shape.kv_heads, shape.head_dim
            qk_norm = self._qk_norm_class(*sizes, self.q_norm.epsilon, shape.dtype, is_one_token)
            qkv = qk_norm(qkv, self.q_norm.weight, self.k_norm.weight)
        if self._apply_rope:
            qkv = self._apply_rope(qkv, positions)
        output = cache.attention_with_fused_qkv(self._layer_index, qkv, query_heads, self._scale)
        return self.o_proj(output.reshape(*batch_shape, query_heads * shape.head_dim))


class Mlp(nn.Module):
    """The gated MLP with the full module ``name``, or with ``routing`` the MLPs of all experts."""

    def __init__(
        self, factory: LayerFactory, name: str, routing: ExpertRouting | None = None
    ) -> None:
        architecture = factory.architecture
        size, bias = architecture.intermediate_size, architecture.mlp_bias
        self._activation = _ACTIVATION_FUNCTIONS[GATE_ACTIVATIONS[architecture.activation]]
        self.gate_up_proj = factory.make_column_parallel_linear(
            f"{name}.gate_up_proj", (size, size), bias, routing
        )
        # The input of down_proj has a row for each of a token's selected experts.
        routing = routing and ExpertRouting(
            routing.expert_count, routing.top_k, inputs_per_token=routing.top_k
        )
        self.down_proj = factory.make_row_parallel_linear(f"{name}.down_proj", size, bias, routing)

    def forward(self, x: nn.Tensor, norm: _Norm, *routing_metadata: nn.Tensor) -> nn.Tensor:
        """Applies ``norm`` and the MLP to ``x`` [batch, length, hidden_size].

        Experts also take the router's ``routing_metadata``, and map [tokens, 1, hidden_size] to
        [tokens, top_k, hidden_size].
        """
        gate, up = nn.op.split(self.gate_up_proj(norm(x), *routing_metadata), 2, axis=-1)
        return self.down_proj(self._activation(gate) * up, *routing_metadata)


class MixtureOfExperts(nn.Module):
    """A top-k router and its experts, with the full module ``name``."""

    def __init__(self, factory: LayerFactory, name: str) -> None:
        architecture = self._architecture = factory.architecture
        router_format = MatrixFormat.make_float_format(
            architecture.num_experts, architecture.hidden_size
        )
        self.gate = Head(router_format, factory.dtype)
        routing = ExpertRouting(architecture.num_experts, architecture.chosen_experts)
        self.experts = Mlp(factory, f"{name}.experts", routing)

    def forward(self, x: nn.Tensor, norm: _Norm) -> nn.Tensor:
        """Applies ``norm`` and the selected experts to ``x`` [batch, length, hidden_size]."""
        architecture, (batch, length, hidden_size) = self._architecture, x.shape
        token_count = batch * length
        # The router and the experts each call ``norm``, so that it fuses into both kernels.
        router_logits = self.gate(norm(x.reshape(token_count, hidden_size)))
        route = TopKRouter(
            architecture.num_experts,
            architecture.chosen_experts,
            architecture.renormalizes_experts,
            one_token=isinstance(token_count, int) and token_count == 1,
        )
        routing_weights, routing_metadata = route(router_logits)
        outputs = self.experts(x.reshape(token_count, 1, hidden_size), norm, routing_metadata)
        return combine_expert_outputs(outputs, routing_weights).reshape(batch, length, hidden_size)


class DecoderBlock(nn.Module):
    """Attention and an MLP, with a norm before each, after each (OLMo 2), or both (Gemma 2)."""

    def __init__(self, factory: LayerFactory, layer_index: int) -> None:
        architecture, self._all_reduce = factory.architecture, factory.all_reduce_output
        self._norms = architecture.norms
        if self._norms != "outputs":
            self.input_layernorm = factory.make_norm()
        self.self_attn = Attention(factory, layer_index)
        self.post_attention_layernorm = factory.make_norm()
        mlp_class = MixtureOfExperts if architecture.num_experts else Mlp
        self.mlp = mlp_class(factory, f"{architecture.get_block_name(layer_index)}.mlp")
        if self._norms == "around":
            self.pre_feedforward_layernorm = factory.make_norm()
        if self._norms != "before":
            self.post_feedforward_layernorm = factory.make_norm()

    def forward(self, x: nn.Tensor, cache: PagedKVCache, positions: nn.Tensor | None) -> nn.Tensor:
        """Maps the hidden states ``x`` [batch, length, hidden_size] to the same shape."""
        attention_input = x if self._norms == "outputs" else self.input_layernorm(x)
        output = self._all_reduce(self.self_attn(attention_input, cache, positions))
        if self._norms == "before":
            x = output + x
            return self._all_reduce(self.mlp(x, self.post_attention_layernorm)) + x
        x = self.post_attention_layernorm(output) + x
        mlp_norm = self.pre_feedforward_layernorm if self._norms == "around" else lambda x: x
        return self.post_feedforward_layernorm(self._all_reduce(self.mlp(x, mlp_norm))) + x


class DecoderStack(nn.Module):
    """The embedding, the decoder blocks and the final norm."""

    def __init__(self, factory: LayerFactory) -> None:
        architecture = self._architecture = factory.architecture
        self._needs_positions = not get_attention_shape(
            architecture, factory.dtype
        ).cache_applies_rope
        self.embed_tokens = factory.make_embedding()
        self.layers = nn.ModuleList(
            [DecoderBlock(factory, index) for index in range(architecture.num_layers)]
        )
        self.norm = factory.make_norm()

    def run_blocks(self, x: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        """Maps embeddings ``x`` [batch, length, hidden_size] to the last block's hidden states."""
        if (scale := self._architecture.embedding_scale) != 1:
            x = x * scale
        token_count = x.shape[0] * x.shape[1]
        positions = cache.get_query_positions(token_count) if self._needs_positions else None
        for block in self.layers:
            x = block(x, cache, positions)
        return x

    def forward(self, x: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        """Applies ``run_blocks`` and the final norm, as MLC-LLM's model classes expect."""
        return self.norm(self.run_blocks(x, cache))
