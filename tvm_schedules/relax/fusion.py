"""The pass that replaces each placeholder call by a kernel for the target.

A matmul is fused with the norm before it and the bias, activation, residual, cast and softcap after
it. The pass reads the graph, not the model's classes, so it applies to any architecture that is
written with the standard Relax operators.
"""

from typing import Any

from tvm import relax

from tvm_schedules.relax.patterns import (
    Match,
    find_double_reshapes,
    find_matches,
    get_operator_name,
)
from tvm_schedules.versions import IRModule, Target, call_tir


def fuse_quantized_matmuls(module: IRModule, target: Target) -> IRModule:
    """Returns ``module`` with a kernel for ``target`` in place of each placeholder call.

    ``module`` must be freshly exported: its operators must not be legalized yet.
    """
    builder = relax.BlockBuilder(module)
    global_vars: dict[Any, Any] = {}

    def make_kernel_call(match: Match) -> Any:
        kernel = match.kernel
        if kernel not in global_vars:
            global_vars[kernel] = builder.add_func(kernel.build_function(), kernel.name)
        return call_tir(global_vars[kernel], match.arguments, match.output_types)

    def rewrite_block(block: Any) -> Any:
        if not isinstance(block, relax.DataflowBlock):
            return block
        bindings = {binding.var: binding for binding in block.bindings}
        for match in find_matches(block, target):
            bindings[match.result] = relax.VarBinding(match.result, make_kernel_call(match))
            for variable in match.intermediates:
                bindings.pop(variable, None)
        # TVM lowers one reshape to a view, but two consecutive ones to a copy.
        for first, second in find_double_reshapes(block):
            source, shape = bindings.pop(first).value.args[0], bindings[second].value.args[1]
            bindings[second] = relax.VarBinding(second, relax.op.reshape(source, shape))
        return relax.DataflowBlock(list(map(_widen_layer_norm, bindings.values())))

    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            blocks = [rewrite_block(block) for block in function.body.blocks]
            body = relax.SeqExpr(blocks, function.body.body)
            rewritten = relax.Function(
                function.params, body, function.ret_ty, function.is_pure, function.attrs
            )
            builder.update_func(name, rewritten)
    return relax.transform.Normalize()(builder.get())


def _widen_layer_norm(binding: Any) -> Any:
    """Computes an unfused bfloat16 LayerNorm in float32, because TVM cannot lower it otherwise."""
    call = binding.value
    if get_operator_name(call) != "relax.nn.layer_norm" or str(call.ty.dtype) != "bfloat16":
        return binding
    arguments = [relax.op.astype(argument, "float32") for argument in call.args]
    normalized = relax.Call(call.op, arguments, call.attrs)
    return relax.VarBinding(binding.var, relax.op.astype(normalized, "bfloat16"))
