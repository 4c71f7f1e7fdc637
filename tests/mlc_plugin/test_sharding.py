"""The shard functions that MLC-LLM compiles give each worker its slice of the checkpoint."""

from itertools import product
from operator import attrgetter

import numpy as np
import pytest
import tvm
from tvm.contrib import tvmjs

from omniquant.compiler.weight_conversion import get_source_modules
from omniquant.testing import save_tiny_model
from tests.mixed_schemes import quantize_mixed
from tests.mlc_plugin.commands import (
    convert_checkpoint,
    get_mlc_error,
    make_config_arguments,
    needs_mlc,
)
from tvm_schedules.portable.embedding import lookup_embedding
from tvm_schedules.relax.layers import get_parameter_name
from tvm_schedules.versions import create_prim_func, tirx, tvm_core

pytestmark = needs_mlc
# Split 8 ways, the shards of both o_proj and down_proj begin inside groups of 128.
MODEL_CONFIG = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_hidden_layers": 1,
}


_EXPERTS = {"num_local_experts": 3}


@pytest.fixture(
    scope="module",
    params=[
        ("w3g128", "qwen2", {}),
        ("w4", "qwen2", {}),
        ("w3g128", "mixtral", _EXPERTS),
        ("mixed", "qwen2", {"num_hidden_layers": 2}),
    ],
    ids=lambda case: f"{case[1]}-{case[0]}",
)
def converted_weights(request, make_checkpoint, tmp_path_factory):
    directory, (scheme, family, overrides) = tmp_path_factory.mktemp("sharding"), request.param
    if scheme == "mixed":
        model = save_tiny_model(directory / "fp", family, **MODEL_CONFIG | overrides)
        checkpoint = quantize_mixed(model, directory / "checkpoint")
    else:
        checkpoint = make_checkpoint(scheme, family, **MODEL_CONFIG | overrides)
    arrays, _ = tvmjs.load_tensor_cache(
        str(convert_checkpoint(checkpoint, directory / "out")), tvm_core.cpu()
    )
    return checkpoint, arrays


def build_sharded_model(checkpoint, arrays, shard_count):
    """Returns the model of one worker, and each sharded array as [shard_count, ...]."""
    from mlc_llm.interface.compile import _apply_preproc_to_params_and_check_pipeline

    from mlc_plugin.model import build_model, make_model_entry

    config = make_model_entry(checkpoint.architecture).config.from_dict(checkpoint.config)
    config.tensor_parallel_shards = shard_count
    model = build_model(config, checkpoint.scheme)
    parameters = list(model.named_parameters())
    functions = _apply_preproc_to_params_and_check_pipeline(parameters, config)
    exported = {
        name: function.with_attr("global_symbol", name) for name, function in functions.items()
    }
    library = tirx.build(tvm_core.IRModule(exported), "llvm")
    sharded_arrays = {}
    for name, parameter in parameters:
        for preproc in parameter.attrs["preprocs"]:
            assert list(arrays[name].shape) == preproc["in_shape"]
            sharded_arrays[name] = tvm_core.runtime.empty(
                preproc["out_shape"], preproc["out_dtype"]
            )
            library[preproc["func_name"]](arrays[name], sharded_arrays[name])
    return model, {name: array.numpy() for name, array in sharded_arrays.items()}


def dequantize_shards(layer, name, sharded_arrays):
    """Yields each shard's matrix, dequantized by the embedding kernel."""
    matrix = layer.matrix
    ids = tvm.te.placeholder((matrix.rows,), "int32")
    stored = [tvm.te.placeholder(*array) for array in matrix.arrays.values()]
    rows = lookup_embedding(matrix, "float32", ids, *stored)
    lookup = tirx.build(create_prim_func([ids, *stored, rows]), "llvm")
    row_indices = np.arange(matrix.rows, dtype=np.int32)
    layer_arrays = (
        sharded_arrays[f"{name}.{get_parameter_name(array)}"] for array in matrix.arrays
    )
    for shard in zip(*layer_arrays, strict=True):
        weight = tvm_core.runtime.empty((matrix.rows, matrix.columns), "float32")
        lookup(*map(tvm_core.runtime.tensor, (row_indices, *shard)), weight)
        yield weight.numpy()


@pytest.mark.parametrize("shard_count", [2, 4, 8])
def test_shard_functions_split_checkpoint_weights(converted_weights, shard_count):
    checkpoint, arrays = converted_weights
    model, sharded_arrays = build_sharded_model(checkpoint, arrays, shard_count)
    attention, mlp = (
        ("qkv_proj", "mlp.experts") if checkpoint.architecture.num_experts else ("c_attn", "mlp")
    )
    layers = (
        (f"self_attn.{attention}", 0),
        ("self_attn.o_proj", 1),
        (f"{mlp}.gate_up_proj", 0),
        (f"{mlp}.down_proj", 1),
    )
    for (index, block), (layer_path, axis) in product(enumerate(model.model.layers), layers):
        name, layer = f"model.layers.{index}.{layer_path}", attrgetter(layer_path)(block)
        modules = get_source_modules(checkpoint.architecture, name)
        slices = [
            np.split(checkpoint.matrix(module).dequantize(), shard_count, axis)
            for module in modules
        ]
        expected = [np.concatenate(shard) for shard in zip(*slices, strict=True)]
        np.testing.assert_array_equal(
            list(dequantize_shards(layer, name, sharded_arrays)), expected
        )
        if getattr(layer, "bias", None) is not None:
            biases = [
                checkpoint.tensor(f"{module}.bias").reshape(shard_count, -1) for module in modules
            ]
            np.testing.assert_array_equal(sharded_arrays[f"{name}.bias"], np.hstack(biases))


@pytest.mark.parametrize(
    ("overrides", "shard_count", "expected"),
    [
        ({}, 4, "2 key-value heads; pass --tensor-parallel-shards 1 or 2."),
        ({"intermediate_size": 160}, 2, "down_proj has 160 features"),
        ({"attention_bias": True}, 2, "bias of o_proj"),
    ],
)
def test_gen_config_rejects_invalid_shard_count(overrides, shard_count, expected, tmp_path):
    model = save_tiny_model(tmp_path / "model", "llama", **overrides)
    arguments = make_config_arguments(model, "omniquant_w3g128", tmp_path / "out")
    assert expected in get_mlc_error(
        "gen_config", *arguments, "--tensor-parallel-shards", shard_count
    )
