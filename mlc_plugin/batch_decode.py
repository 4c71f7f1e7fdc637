"""Gives MLC-LLM's ``batch_decode`` the single CUDA graph of ``decode``, where that is valid.

The KV cache leaves its decode kernel in two cases, which then need the stock function. From 32
sequences on, it may attend to a shared prefix with its prefill kernel. And a draft model receives
token trees through the same function. A library cannot tell a tree from a batch, so the engine
announces trees in an environment variable. An unannounced tree fails with an error.
"""

from collections.abc import Sequence
from typing import Any

from tvm import relax

from mlc_plugin.compile_options import TREE_DRAFTS_VARIABLE
from tvm_schedules.cuda.decode_step import DecodeStep
from tvm_schedules.relax.decode_graph import DECODE_FUNCTION, rewrite_function
from tvm_schedules.versions import IRModule, make_if, tirx

BATCH_DECODE_FUNCTION = "batch_decode"
"""The function that the engine calls for one token of each sequence."""

_MAX_GRAPH_BATCH_SIZE = 31
_GRAPH_FUNCTION = f"{DECODE_FUNCTION}_batch"
_STOCK_FUNCTION = f"{BATCH_DECODE_FUNCTION}_stock"


def add_batch_graph_function(module: IRModule, step: DecodeStep, max_batch_size: int) -> IRModule:
    """Returns the freshly exported ``module`` with a rewritten copy of ``batch_decode``.

    ``max_batch_size`` is the limit that the library is compiled for.
    """
    function = relax.utils.copy_with_new_vars(module[BATCH_DECODE_FUNCTION])
    # TVM then captures one graph for each batch size.
    attributes = {"relax.rewrite_cuda_graph.capture_symbolic_vars": ["batch_size"]}
    builder = relax.BlockBuilder(module)
    builder.add_func(
        function.with_attr(attributes | {"global_symbol": _GRAPH_FUNCTION}), _GRAPH_FUNCTION
    )
    batch_limit = min(max_batch_size, _MAX_GRAPH_BATCH_SIZE)
    return rewrite_function(builder.get(), _GRAPH_FUNCTION, step, batch_limit)


def add_batch_dispatch(module: IRModule, max_batch_size: int) -> IRModule:
    """Returns the lowered ``module`` with a ``batch_decode`` that calls one of the two versions."""
    stock_function = module[BATCH_DECODE_FUNCTION].with_attr("global_symbol", _STOCK_FUNCTION)
    builder = relax.BlockBuilder(module)
    stock_callee = builder.add_func(stock_function, _STOCK_FUNCTION)
    callees, module = (module.get_global_var(_GRAPH_FUNCTION), stock_callee), builder.get()

    dispatcher = _build_dispatcher(
        stock_function, callees, min(max_batch_size, _MAX_GRAPH_BATCH_SIZE)
    )
    for name, function in dispatcher.functions_items():
        module[BATCH_DECODE_FUNCTION if name.name_hint == BATCH_DECODE_FUNCTION else name] = (
            function
        )
    return module


def _build_dispatcher(
    template: relax.Function, callees: Sequence[Any], batch_limit: int
) -> IRModule:
    """Returns a lowered module with the dispatcher, and the host function of its condition."""
    parameters = [relax.Var(parameter.name, parameter.ty) for parameter in template.params]
    batch_size = next(iter(parameters[0].ty.shape))
    expects_no_trees = tirx.call_extern("int64", "getenv", TREE_DRAFTS_VARIABLE) == 0
    builder = relax.BlockBuilder()
    attributes = {"num_input": len(parameters) - 1}
    with builder.function(BATCH_DECODE_FUNCTION, parameters, attributes, pure=False):
        uses_graph = builder.emit(tirx.all(batch_size <= batch_limit, expects_no_trees))
        calls = (relax.Call(callee, parameters) for callee in callees)
        builder.emit_func_output(make_if(uses_graph, *calls))
    module = relax.transform.VMShapeLower()(relax.transform.ComputePrimValue()(builder.get()))
    # Without a prefix, the host function has the name of one from MLC-LLM's pipeline.
    return relax.transform.AttachGlobalSymbol()(module.with_attr("system_lib_prefix", "omniquant_"))
