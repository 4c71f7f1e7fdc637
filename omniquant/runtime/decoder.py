"""The built-in runtime's model in Relax."""

from typing import Any

from tvm import te
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache

from omniquant.architecture import Architecture
from omniquant.compiler.layers import DecoderStack, LayerFactory
from omniquant.compiler.rope import get_attention_shape
from omniquant.compiler.support import check_deployable
from omniquant.scheme import Scheme
from tvm_schedules.cuda.argmax import Argmax
from tvm_schedules.layout import count_array_bytes
from tvm_schedules.relax.layers import create_paged_kv_cache
from tvm_schedules.versions import tirx


class Decoder(nn.Module):
    """A causal language model for one sequence.

    The methods that ``get_export_spec`` lists are exported under their own names, so renaming one
    breaks existing outputs of ``omniquant compile``.
    """

    def __init__(self, architecture: Architecture, scheme: Scheme | None) -> None:
        check_deployable(architecture, scheme)
        factory = LayerFactory(architecture, scheme)
        if architecture.short_rope_length:
            factory.rope_frequencies = nn.Parameter((architecture.rotary_pair_count,), "float32")
        self.architecture, self.dtype = architecture, factory.dtype
        self.attention = get_attention_shape(architecture, self.dtype)
        self.model = DecoderStack(factory)
        if not architecture.tied:
            self.lm_head = factory.make_lm_head()
        self.weight_bytes = sum(
            count_array_bytes(array.shape, str(array.dtype)) for array in self.parameters()
        )
        """The total size of the model's weights in the kernels' layout."""
        # The last parameter, if any. ``Engine`` computes it, so it is in no weight file.
        self.rope_frequencies = factory.rope_frequencies

    def extend(self, ids: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        """Appends ``ids`` [1, tokens] to ``cache``; returns [1, tokens, hidden_size] unnormed."""
        return self.model.run_blocks(self.model.embed_tokens(ids), cache)

    def logits(self, hidden: nn.Tensor) -> nn.Tensor:
        """Maps the result of ``extend`` to float32 logits [1, tokens, vocab_size]."""
        head = self.model.embed_tokens if self.architecture.tied else self.lm_head
        return head.lm_head_forward(self.model.norm(hidden))

    def last_logits(self, hidden: nn.Tensor) -> nn.Tensor:
        """Maps the result of ``extend`` to its last token's logits [1, 1, vocab_size]."""

        def select_last_token(x: te.Tensor) -> te.Tensor:
            return te.compute((1, 1, x.shape[2]), lambda b, _, i: x[b, x.shape[1] - 1, i])

        return self.logits(nn.op.tensor_expr_op(select_last_token, "last_token", [hidden]))

    def decode(self, ids: nn.Tensor, cache: PagedKVCache) -> nn.Tensor:
        """Appends ``ids`` [1, 1] to ``cache`` and returns the logits [1, 1, vocab_size]."""
        return self.logits(self.extend(ids, cache))

    def select_token(self, logits: nn.Tensor) -> nn.Tensor:
        """Maps ``logits`` [1, 1, vocab_size] to their argmax [1], or to -1 if it is not finite."""
        return Argmax(self.architecture.vocab_size)(logits)

    def create_cache(self, context: tirx.Var, chunk: tirx.Var) -> PagedKVCache:
        """Returns a KV cache for ``context`` tokens that accepts up to ``chunk`` per call."""
        one, zero = tirx.const(1, "int64"), tirx.const(0, "int64")
        layer_count = self.architecture.num_layers
        return create_paged_kv_cache(
            self.attention,
            layer_count,
            context,
            chunk,
            max_batch_size=one,
            support_sliding_window=zero,
        )

    def get_export_spec(self, for_gpu: bool = False) -> Any:
        """Returns the signatures of the exported functions, for ``export_tvm``.

        ``for_gpu`` adds ``select_token``; on the CPU, NumPy is as fast.
        """
        cache = nn.spec.Object(object_type=PagedKVCache)
        hidden = nn.spec.Tensor([1, "tokens", self.architecture.hidden_size], self.dtype)
        with_weights = {"$": {"param_mode": "packed", "effect_mode": "none"}}
        without_weights = {"$": {"param_mode": "none", "effect_mode": "none"}}
        spec = {
            "extend": {"ids": nn.spec.Tensor([1, "tokens"], "int32"), "cache": cache}
            | with_weights,
            "decode": {"ids": nn.spec.Tensor([1, 1], "int32"), "cache": cache} | with_weights,
            "logits": {"hidden": hidden} | with_weights,
            "last_logits": {"hidden": hidden} | with_weights,
            "create_cache": {"context": int, "chunk": int} | without_weights,
        }
        if for_gpu:
            logits = nn.spec.Tensor([1, 1, self.architecture.vocab_size], "float32")
            spec["select_token"] = {"logits": logits} | without_weights
        return spec
