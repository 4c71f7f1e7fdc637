"""Rewrites a decode function so that one CUDA graph captures all its layers, attention included.

TVM ends a graph at each call of its KV cache, because those calls upload the page tables and pass
addresses that change. Here the changing values go through the state of ``cuda/decode_step.py``::

    before                                after
    for each layer:                       state = export(cache, input)        outside the graph
        qkv = matmul(x)                   input = prepare(state, ...)
        qkv = rope(qk_norm(qkv))          for each layer:
        x = cache.attention(layer, qkv)       qkv = matmul(x)
        ...                                   x = attend(cache, layer, qkv, state)

The rewrite runs before the Relax pipeline, and emits ``export`` and ``attend`` as
calls of external functions, which TVM does capture. The lowering pass runs after it, and turns
both into the cache's cross attention. That is the one call that hands a layer's pages to the decode
function and launches nothing else; ``cuda/attention.py`` describes its arguments.

The calls that read and write a recurrent state launch kernels on fixed addresses, and the indices
of the sequences are uploaded before the step. They only get other names until the lowering pass.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm import relax

from tvm_schedules.cuda import linear as cuda_linear
from tvm_schedules.cuda.attention import EXPORT_COMMAND, encode_attention_command
from tvm_schedules.cuda.config_store import find_gpu
from tvm_schedules.cuda.decode_step import DecodeStep, build_prepare_kernel
from tvm_schedules.cuda.fused_attention import is_shape_supported
from tvm_schedules.cuda.gpu import get_sm_version
from tvm_schedules.ops.attention import AttentionShape, QueryScale
from tvm_schedules.ops.placeholder import parse_placeholder
from tvm_schedules.portable.qk_norm import QKNorm
from tvm_schedules.portable.rope import FusedQKVRope
from tvm_schedules.relax.patterns import get_operator_name
from tvm_schedules.versions import (
    IRModule,
    Target,
    call_dps_packed,
    call_tir,
    create_tensor_view,
    get_constant_array,
    tvm_core,
)

DECODE_FUNCTION = "decode"
"""The function that both runtimes call for one token of one sequence."""

_STOCK_ATTENTION = "vm.builtin.attention_kv_cache_attention_with_fused_qkv"
_CROSS_ATTENTION = "vm.builtin.attention_kv_cache_cross_attention"
_EXPORT, _ATTEND = "omniquant.export_decode_state", "omniquant.attend"
_CAPTURED_SYMBOLS = {
    f"vm.builtin.rnn_state_{name}": f"omniquant.rnn_state_{name}" for name in ("get", "set")
}
# A page id takes 4 bytes, so this costs 256 KiB, and users may exceed a model's trained length.
_MIN_CONTEXT_CAPACITY = 2**20


@dataclass(frozen=True)
class _AttentionCall:
    """One layer's attention, with the operators before it that the fused kernel also computes."""

    result: Any
    layer: int
    signed_scale: float
    qkv: Any
    frequencies: np.ndarray
    """Zeros in a layer without RoPE. With a ``frequency_weight``, only the size applies."""
    frequency_weight: Any = None
    """The parameter that holds the frequencies, if they are not constant."""
    rope_magnitude: float = 1.0
    query_scale: QueryScale | None = None
    norm_weights: tuple[Any, ...] = ()
    norm_eps: float | None = None


def rewrite_decode_function(
    module: IRModule, shape: AttentionShape, target: Target, context_length: int
) -> tuple[IRModule, DecodeStep | None]:
    """Returns the rewritten module and its step, or ``module`` and None if unsupported.

    The KV cache must be TVM's own, hold all layers, and neither evict nor transfer tokens. The
    result then needs ``replace_attention`` with the step, and ``make_lowering_pass``.

    Args:
        module: A freshly exported module. Its decode function takes the input, the cache and the
            packed weights.
        shape: The attention heads of one shard.
        target: The target, which must be CUDA sm_80 or later.
        context_length: The model's maximum context length.
    """
    names = {variable.name_hint for variable in module.get_global_vars()}
    if DECODE_FUNCTION in names and (
        step := plan_decode_step(module[DECODE_FUNCTION], shape, target, context_length)
    ):
        return rewrite_function(module, DECODE_FUNCTION, step, max_batch_size=1), step
    return module, None


def plan_decode_step(
    function: relax.Function, shape: AttentionShape, target: Target, context_length: int
) -> DecodeStep | None:
    """Returns the step of a freshly exported decode ``function``, or None if it is unsupported.

    The other arguments are those of ``rewrite_decode_function``.
    """
    if not cuda_linear.is_target_supported(target):
        return None
    calls = _find_attention_calls(function, shape)
    if not _is_rewritable(function, calls):
        return None
    first, input_type = calls[0], function.params[0].ty
    if not is_shape_supported(shape, len(first.frequencies)):
        return None
    scaled_layers = tuple(call.layer for call in calls if call.query_scale)
    return DecodeStep(
        shape,
        layer_count=len(calls),
        score_scale=abs(first.signed_scale),
        pair_count=len(first.frequencies),
        rope_magnitude=next(iter(_get_rope_magnitudes(calls)), 1.0),
        norm_eps=first.norm_eps,
        input_shape=tuple(map(int, list(input_type.shape)[1:])),
        input_dtype=str(input_type.dtype),
        max_context_length=max(context_length, _MIN_CONTEXT_CAPACITY),
        sm_count=find_gpu(get_sm_version(target)).sm_count,
        query_scale=next(iter(_get_query_scales(calls)), None),
        scaled_layers=scaled_layers if 0 < len(scaled_layers) < len(calls) else None,
        shares_frequencies=first.frequency_weight is not None,
    )


def _find_attention_calls(function: relax.Function, shape: AttentionShape) -> list[_AttentionCall]:
    """Returns the calls in program order. The q and k norms are matched only if all have them."""
    (block,) = function.body.blocks
    values = {binding.var: binding.value for binding in block.bindings}
    results = [
        result
        for result, value in values.items()
        if get_operator_name(value) == "relax.call_dps_packed"
        and value.args[0].global_symbol == _STOCK_ATTENTION
    ]
    calls = [_match_attention(result, values, shape) for result in results]
    normalized_calls = [_match_norms(call, values, shape) for call in calls]
    return normalized_calls if all(call.norm_weights for call in normalized_calls) else calls


def _is_rewritable(function: relax.Function, calls: list[_AttentionCall]) -> bool:
    """Returns whether each layer attends once, and differs only in weights, RoPE and window."""
    constants = {
        (abs(call.signed_scale), call.norm_eps, call.frequencies.shape, call.frequency_weight)
        for call in calls
    }
    if len(_get_rope_magnitudes(calls)) > 1 or len(_get_query_scales(calls)) > 1:
        return False
    layers = [call.layer for call in calls]
    # Only the first parameter is exported. The others must be state objects or the packed weights.
    has_one_input = not any(isinstance(p.ty, relax.TensorType) for p in list(function.params)[1:])
    return has_one_input and len(constants) == 1 and layers == list(range(len(calls)))


def _get_rope_magnitudes(calls: list[_AttentionCall]) -> set[float]:
    return {call.rope_magnitude for call in calls if call.frequencies.any()}


def _get_query_scales(calls: list[_AttentionCall]) -> set[QueryScale]:
    return {call.query_scale for call in calls if call.query_scale}


def _match_attention(result: Any, values: dict[Any, Any], shape: AttentionShape) -> _AttentionCall:
    """Follows the attention's input back through reshapes and RoPE."""
    _, layer, scale, qkv = values[result].args[1].fields
    frequencies = shape.compute_cache_frequencies()
    call = _AttentionCall(result, int(layer.value), float(scale.value), qkv, frequencies)
    while True:
        value: Any = values.get(call.qkv)
        placeholder, inputs = parse_placeholder(value) or (None, [])
        if get_operator_name(value) == "relax.reshape":
            call = replace(call, qkv=value.args[0])
        elif isinstance(placeholder, FusedQKVRope):
            constant = get_constant_array(inputs[2])
            call = replace(
                call,
                qkv=inputs[0],
                frequencies=np.ones(placeholder.pair_count) if constant is None else constant,
                frequency_weight=inputs[2] if constant is None else None,
                rope_magnitude=placeholder.magnitude,
                query_scale=placeholder.query_scale,
            )
        else:
            return call


def _match_norms(
    call: _AttentionCall, values: dict[Any, Any], shape: AttentionShape
) -> _AttentionCall:
    """Follows the input of ``call`` further back through the q and k norms, if it has them."""
    placeholder, inputs = parse_placeholder(values.get(call.qkv)) or (None, [])
    if isinstance(placeholder, QKNorm):
        weights = tuple(inputs[1:])
        return replace(call, qkv=inputs[0], norm_weights=weights, norm_eps=placeholder.eps)
    return _match_split_norms(call, values, shape) or call


def _match_split_norms(
    call: _AttentionCall, values: dict[Any, Any], shape: AttentionShape
) -> _AttentionCall | None:
    """Matches MLC-LLM's ``concat(rms_norm(q), rms_norm(k), v)``, where q, k, v = split(qkv)."""
    concat: Any = values.get(call.qkv)
    if get_operator_name(concat) != "relax.concat":
        return None
    fields: list[Any] = [values.get(field) for field in concat.args[0].fields]
    *norms, value_part = fields
    if list(map(get_operator_name, norms)) != ["relax.nn.rms_norm"] * 2:
        return None
    parts: list[Any] = [*(values.get(norm.args[0]) for norm in norms), value_part]
    split_result: Any = getattr(value_part, "tuple_value", None)
    split: Any = values.get(split_result)
    if get_operator_name(split) != "relax.split" or not all(
        split_result.same_as(getattr(part, "tuple_value", None)) and part.index == index
        for index, part in enumerate(parts)
    ):
        return None
    weights = tuple(norm.args[1] for norm in norms)
    eps, key_eps = (float(norm.attrs.epsilon) for norm in norms)
    # The kernel normalizes each head, with weights that it reads before the first layer.
    if eps != key_eps or not all(
        list(map(int, weight.ty.shape)) == [shape.head_dim] and hasattr(values.get(weight), "index")
        for weight in weights
    ):
        return None
    return replace(call, qkv=split.args[0], norm_weights=weights, norm_eps=eps)


def rewrite_function(
    module: IRModule, name: str, step: DecodeStep, max_batch_size: int
) -> IRModule:
    """Returns ``module`` with the function ``name`` rewritten for ``step``.

    ``name`` starts with ``DECODE_FUNCTION``. The function appends one token to each of up to
    ``max_batch_size`` sequences, which are the first dimension of its input.
    """
    function, builder = module[name], relax.BlockBuilder(module)
    kernel = build_prepare_kernel(step, max_batch_size, is_batched=name != DECODE_FUNCTION)
    prepare = builder.add_func(kernel, f"omniquant_prepare_{name}")
    rewritten = _build_function(function, step, prepare, max_batch_size)
    builder.update_func(module.get_global_var(name), rewritten)
    module = relax.transform.Normalize()(builder.get())
    # The norms, RoPE and the call for the positions have lost their users.
    module[name] = relax.analysis.remove_all_unused(module[name])
    return module


def _build_function(
    function: relax.Function, step: DecodeStep, prepare: Any, max_batch_size: int
) -> relax.Function:
    (block,), calls = function.body.blocks, _find_attention_calls(function, step.shape)
    old_input, cache, *recurrent_states, packed_weights = function.params
    new_input = relax.Var("input", old_input.ty)
    batch_size, shape = next(iter(old_input.ty.shape)), step.shape
    query_shape = relax.ShapeExpr([batch_size, shape.query_heads, shape.head_dim])

    state_type = relax.TensorType((max_batch_size, step.record_words), "int32")
    state = relax.DataflowVar("state", state_type)
    export = call_dps_packed(_EXPORT, [cache, query_shape, new_input], state_type)
    frequencies = calls[0].frequency_weight
    if frequencies is None:
        frequencies = relax.const(np.stack([call.frequencies for call in calls]).astype(np.float32))
    norm_weights = [weight for call in calls for weight in call.norm_weights]
    exported_input = call_tir(prepare, [state, frequencies, *norm_weights], [old_input.ty])

    # The weights are unpacked first, because the prepare kernel reads those of every layer.
    weight_bindings, bindings = [], {}
    for binding in block.bindings:
        if packed_weights.same_as(getattr(binding.value, "tuple_value", None)):
            weight_bindings.append(binding)
        else:
            bindings[binding.var] = _rename_state_call(binding)
    for call in calls:
        command = encode_attention_command(call.layer, is_local=call.signed_scale < 0)
        scalars = map(relax.prim_value, (call.layer, command))
        attend = call_dps_packed(
            _ATTEND, [cache, query_shape, *scalars, call.qkv, state], call.result.ty
        )
        bindings[call.result] = relax.VarBinding(call.result, attend)
    # The old parameter becomes a local variable, so that its uses need no change.
    prologue = [relax.VarBinding(state, export), relax.VarBinding(old_input, exported_input)]
    block = relax.DataflowBlock([*weight_bindings, *prologue, *bindings.values()])
    rewritten = relax.Function(
        [new_input, cache, *recurrent_states, packed_weights],
        relax.SeqExpr([block], function.body.body),
        function.ret_ty,
        function.is_pure,
        function.attrs,
    )
    # TVM captures calls that depend only on the parameters after the first `num_input`.
    return rewritten.with_attr("num_input", 1)


def _rename_state_call(binding: Any) -> Any:
    call = binding.value
    is_packed = get_operator_name(call) in ("relax.call_dps_packed", "relax.call_pure_packed")
    if not (is_packed and (symbol := _CAPTURED_SYMBOLS.get(call.args[0].global_symbol))):
        return binding
    arguments = [relax.ExternFunc(symbol), *list(call.args)[1:]]
    return relax.VarBinding(binding.var, relax.Call(call.op, arguments, ty_args=call.ty_args))


def make_lowering_pass(step: DecodeStep | None) -> Any:
    """Returns the pass that must follow the Relax pipeline. Without a ``step``, it does nothing."""

    @tvm_core.transform.module_pass(opt_level=0, name="LowerDecodeCommands")
    def lower(module: IRModule, _context: Any) -> IRModule:
        return _lower_commands(module, step.shape) if step else module

    return lower


def _lower_commands(module: IRModule, shape: AttentionShape) -> IRModule:
    rowless_shape = relax.ShapeExpr([0, shape.query_heads])
    builtin_symbols = {captured: builtin for builtin, captured in _CAPTURED_SYMBOLS.items()}

    @relax.expr_functor.mutator
    class Lowering(relax.PyExprMutator):
        def visit_call_(self, call: Any) -> Any:
            call = self.visit_expr_post_order(call)
            symbol = getattr(call.op, "global_symbol", None)
            if symbol in builtin_symbols:
                builtin = relax.ExternFunc(builtin_symbols[symbol])
                return relax.Call(builtin, call.args, ty_args=call.ty_args)
            if symbol == _EXPORT:
                cache, query_shape, lse_source, query_source = call.args
                scalars, output = map(relax.prim_value, (0, EXPORT_COMMAND)), None
            elif symbol == _ATTEND:
                cache, query_shape, *scalars, query_source, lse_source, output = call.args
            else:
                return call
            query = self.builder_.emit(create_tensor_view(query_source, query_shape, shape.dtype))
            lse = self.builder_.emit(create_tensor_view(lse_source, rowless_shape, "float32"))
            arguments = [cache, *scalars, query, query if output is None else output, lse]
            return relax.Call(relax.ExternFunc(_CROSS_ATTENTION), arguments, ty_args=call.ty_args)

    lowering = Lowering(module)
    for name, function in module.functions_items():
        # TVM has moved the captured calls into functions with the same prefix.
        if isinstance(function, relax.Function) and name.name_hint.startswith(DECODE_FUNCTION):
            module[name] = lowering.visit_expr(function)
    return module
