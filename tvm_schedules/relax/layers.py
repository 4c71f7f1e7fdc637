"""Relax layers with packed weights. They need no target: ``fusion.py`` creates their kernels."""

from functools import partial

from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import RopeMode, TIRPagedKVCache

from tvm_schedules.layout import LAYOUT_VERSION, MatrixFormat
from tvm_schedules.ops.attention import PAGE_TOKENS, AttentionShape
from tvm_schedules.ops.linear import ExpertRouting, LinearOp
from tvm_schedules.ops.placeholder import MatmulPlaceholder
from tvm_schedules.portable.embedding import lookup_embedding
from tvm_schedules.tir.builder import Expr, make_constant
from tvm_schedules.versions import Target


def get_parameter_name(array_name: str) -> str:
    """Returns the parameter name of a packed array, such as ``words_v1``.

    It includes ``LAYOUT_VERSION``, so that weights in another layout fail to load.
    """
    return f"{array_name}_v{LAYOUT_VERSION}"


class TiledMatrix(nn.Module):
    """A layer with one packed matrix of format ``matrix``, for activations of a fixed ``dtype``."""

    def __init__(self, matrix: MatrixFormat, dtype: str) -> None:
        super().__init__()
        self.matrix, self.dtype = matrix, dtype
        for array_name, (shape, array_dtype) in matrix.arrays.items():
            setattr(self, get_parameter_name(array_name), nn.Parameter(shape, array_dtype))

    @property
    def packed_parameters(self) -> dict[str, nn.Parameter]:
        """The parameters of the packed matrix, by array name."""
        return {name: getattr(self, get_parameter_name(name)) for name in self.matrix.arrays}

    def to(self, dtype: str | None = None) -> None:
        """Converts nothing, and raises ValueError unless ``dtype`` is None or the layer's own."""
        if dtype not in (None, self.dtype):
            raise ValueError(
                f"Cannot convert a packed {self.dtype} layer to {dtype}; create it with that dtype."
            )

    def matmul(self, x: nn.Tensor) -> nn.Tensor:
        """Returns ``x @ weight.T``: [..., in_features] to [..., out_features]."""
        op = LinearOp(self.matrix, x.dtype, x.dtype)
        output = op.get_output_shape(x.shape[:-1]), x.dtype
        return MatmulPlaceholder(op).emit_call([x, *self.packed_parameters.values()], output)


class Linear(TiledMatrix):
    """A linear layer with packed weights and, if ``bias``, a bias of ``dtype``.

    The output has ``output_dtype``, by default ``dtype``.
    """

    def __init__(
        self, matrix: MatrixFormat, dtype: str, bias: bool = False, output_dtype: str | None = None
    ) -> None:
        super().__init__(matrix, dtype)
        self.bias = nn.Parameter((matrix.rows,), dtype) if bias else None
        self._output_dtype = output_dtype or dtype

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        """Maps [..., in_features] to [..., out_features]."""
        output = self.matmul(x) if self.bias is None else self.matmul(x) + self.bias
        return output if self._output_dtype == self.dtype else output.astype(self._output_dtype)


class Experts(TiledMatrix):
    """One linear layer of every expert, as a grouped GEMM. ``matrix`` concatenates their rows."""

    def __init__(self, matrix: MatrixFormat, dtype: str, routing: ExpertRouting) -> None:
        self._expert_matrix = matrix.split_experts(routing.expert_count)
        super().__init__(self._expert_matrix.stack_experts(routing.expert_count), dtype)
        self._routing = routing

    def forward(self, x: nn.Tensor, routing_metadata: nn.Tensor) -> nn.Tensor:
        """Maps [tokens, 1 or top_k, in_features] to [tokens, top_k, out_features]."""
        op = LinearOp(self._expert_matrix, x.dtype, x.dtype, routing=self._routing)
        output = op.get_output_shape(x.shape[:1]), x.dtype
        return MatmulPlaceholder(op).emit_call(
            [x, *self.packed_parameters.values(), routing_metadata], output
        )


class Head(Linear):
    """A linear layer that returns float32 logits, times ``scale``, with an optional ``softcap``."""

    def __init__(
        self,
        matrix: MatrixFormat,
        dtype: str,
        softcap: float | None = None,
        scale: float = 1.0,
        bias: bool = False,
    ) -> None:
        super().__init__(matrix, dtype, bias, "float32")
        self._softcap, self._scale = softcap, scale

    def lm_head_forward(self, x: nn.Tensor) -> nn.Tensor:
        """Maps [..., in_features] to logits. MLC-LLM's models call a tied head by this name."""
        logits = super().forward(x)
        if self._scale != 1:
            logits = logits * self._scale
        if self._softcap is None:
            return logits
        return nn.op.tanh(logits / self._softcap) * self._softcap

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        """Maps [..., in_features] to float32 logits [..., out_features]."""
        return self.lm_head_forward(x)


class Embedding(Head):
    """A packed embedding, which can also be a tied LM head."""

    def forward(self, token_ids: nn.Tensor) -> nn.Tensor:
        """Maps int32 ``token_ids`` [...] to embeddings [..., embedding_dim]."""
        lookup = partial(lookup_embedding, self.matrix, self.dtype)
        inputs = [token_ids, *self.packed_parameters.values()]
        return nn.op.tensor_expr_op(lookup, "omniquant_embedding", inputs)


def get_rope_mode(shape: AttentionShape) -> RopeMode:
    """Returns the KV cache's RoPE mode: applied before keys are stored, or not at all."""
    return RopeMode.NORMAL if shape.cache_applies_rope else RopeMode.NONE


def create_paged_kv_cache(
    shape: AttentionShape,
    layer_count: int,
    context_length: Expr,
    prefill_chunk_size: Expr,
    max_batch_size: Expr,
    support_sliding_window: Expr,
) -> TIRPagedKVCache:
    """Creates TVM's paged KV cache for the current target.

    Args:
        shape: The attention heads and RoPE settings.
        layer_count: The number of attention layers.
        context_length: The capacity in tokens, for all sequences together.
        prefill_chunk_size: The maximum number of tokens in one call.
        max_batch_size: The maximum number of sequences.
        support_sliding_window: Nonzero if sequences may enable a sliding window that evicts tokens.
    """
    return TIRPagedKVCache(
        attn_kind="mha",
        max_batch_size=max_batch_size,
        max_total_seq_len=context_length,
        prefill_chunk_size=prefill_chunk_size,
        page_size=make_constant(PAGE_TOKENS, "int64"),
        support_sliding_window=support_sliding_window,
        layer_partition=relax.ShapeExpr([0, layer_count]),
        num_hidden_layers=layer_count,
        num_attention_heads=shape.query_heads,
        num_key_value_heads=shape.kv_heads,
        qk_head_dim=shape.head_dim,
        v_head_dim=shape.head_dim,
        mla_original_qk_head_dim=0,
        mla_original_v_head_dim=0,
        rope_mode=get_rope_mode(shape),
        rope_scale=shape.rope_scale,
        rope_theta=shape.rope_theta,
        rope_scaling=dict(shape.rope_scaling),
        rope_ext_factors=relax.prim_value(0),
        rotary_dim=shape.head_dim,
        enable_disaggregation=False,
        dtype=shape.dtype,
        target=Target.current(),
    )


def find_packed_parameters(model: nn.Module) -> dict[str, tuple[MatrixFormat, str]]:
    """Maps the full name of each packed parameter of ``model`` to its format and array name."""
    packed_parameters = {}

    class Collector(nn.Mutator):
        def visit_module(self, name: str, node: nn.Module) -> nn.Module:
            if not isinstance(node, TiledMatrix):
                return self.visit(name, node)
            for array_name in node.packed_parameters:
                full_name = f"{name}.{get_parameter_name(array_name)}"
                packed_parameters[full_name] = (node.matrix, array_name)
            return node

    Collector().visit("", model)
    return packed_parameters
