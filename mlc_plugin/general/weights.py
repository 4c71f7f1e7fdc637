"""Converts a checkpoint's tensors by following MLC-LLM's weight mapping."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np
from tvm.relax.frontend import nn

from mlc_plugin.mapped_layers import WEIGHT_SUFFIX, MappedLayerFactory
from omniquant.checkpoint import Checkpoint, QuantizedMatrix
from omniquant.compiler.weight_conversion import check_packed_shapes, pack_matrices
from omniquant.errors import OmniQuantError
from tvm_schedules.layout import MatrixFormat, pack_floats, to_numpy_dtype
from tvm_schedules.relax.layers import find_packed_parameters

# A mapping may alternate between the queries, the keys and the values.
_CACHED_MATRIX_COUNT = 3


class MappedWeights:
    """The parameters of ``model``, which ``factory`` built, with the values of ``checkpoint``.

    Raises:
        OmniQuantError: The model and the checkpoint do not have the same tensors.
    """

    def __init__(
        self, checkpoint: Checkpoint, model: nn.Module, factory: MappedLayerFactory
    ) -> None:
        self._checkpoint, self._factory, self._mapping = checkpoint, factory, factory.mapping
        self._parameters = dict(model.named_parameters())
        packed_names = find_packed_parameters(model)
        self._check_tensor_names(
            {
                name.rpartition(".")[0] + WEIGHT_SUFFIX if name in packed_names else name
                for name in self._parameters
            }
        )

    def convert_fp_parameter(self, name: str, dtype: str) -> np.ndarray:
        """Returns the model's unquantized parameter ``name`` in ``dtype``."""
        values = self._map_floats(name, dtype)
        expected_shape = tuple(self._parameters[name].shape)
        if all(isinstance(size, int) for size in expected_shape) and values.shape != expected_shape:
            raise OmniQuantError(
                f"{name} has the shape {values.shape}, but MLC-LLM expects {expected_shape}; "
                "check that config.json belongs to these weights."
            )
        return values

    def convert_matrix(
        self, name: str, matrix_format: MatrixFormat, dtype: str
    ) -> dict[str, np.ndarray]:
        """Returns the packed arrays of the module ``name``. ``dtype`` is that of float weights."""
        if matrix_format.is_quantized:
            arrays = pack_matrices(name, self._iter_row_runs(name), matrix_format)
        else:
            weight = self._map_floats(name + WEIGHT_SUFFIX, dtype)
            arrays = pack_floats(weight.reshape(-1, weight.shape[-1]))
        check_packed_shapes(name, arrays, matrix_format)
        return arrays

    def _check_tensor_names(self, parameter_names: set[str]) -> None:
        mapping, stored_names = self._mapping, set(self._checkpoint.tensor_names)
        sources = {source for name in parameter_names for source in mapping.param_map[name]}
        for names, problem in (
            (sources - stored_names, "needs {}, which the checkpoint lacks"),
            (stored_names - sources - mapping.unused_params, "would ignore the tensor {}"),
        ):
            if names:
                raise OmniQuantError(
                    f"MLC-LLM's {self._factory.architecture.model_type} "
                    f"{problem.format(min(names))}; run this model with "
                    "`omniquant eval --backend torch`."
                )

    def _map_floats(self, name: str, dtype: str) -> np.ndarray:
        sources = map(self._read_floats, self._mapping.param_map[name])
        return np.asarray(self._mapping.map_func[name](*sources), to_numpy_dtype(dtype), order="C")

    def _read_floats(self, source: str) -> np.ndarray:
        module_name = source.removesuffix(WEIGHT_SUFFIX)
        source_format = self._factory.source_formats.get(module_name)
        if source_format and source_format.is_quantized:
            return self._checkpoint.matrix(module_name).dequantize()
        return self._checkpoint.tensor(source)

    def _iter_row_runs(self, name: str) -> Iterator[QuantizedMatrix]:
        """Yields the rows of the module ``name`` in order, in runs that have one source each."""
        factory = self._factory
        sources, rows = factory.get_source_modules(name), factory.trace_source_rows(name)
        starts = np.cumsum([0, *(factory.source_formats[source].rows for source in sources)])
        source_indices = np.searchsorted(starts, rows, side="right") - 1
        run_starts = np.flatnonzero(np.diff(source_indices, prepend=-1))
        read_matrix = lru_cache(_CACHED_MATRIX_COUNT)(self._checkpoint.matrix)
        for index, run in zip(
            source_indices[run_starts], np.split(rows, run_starts[1:]), strict=True
        ):
            matrix, selected = read_matrix(sources[index]), run - starts[index]
            yield replace(
                matrix,
                codes=matrix.codes[selected],
                scales=matrix.scales[selected],
                zeros=matrix.zeros[selected],
            )
