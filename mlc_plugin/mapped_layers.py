"""Creates the packed layers of one of MLC-LLM's models, and follows its weight mapping."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
from mlc_llm.loader import ExternMapping
from tvm.relax.frontend import nn

from omniquant.architecture import Architecture
from omniquant.checkpoint.layout import get_vocab_matrix_shapes
from omniquant.compiler.weight_formats import get_linear_format, get_vocab_matrix_format
from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme
from tvm_schedules.layout import MatrixFormat

WEIGHT_SUFFIX = ".weight"
# A prime, so that a mapping that regroups columns fails on the probe.
_PROBE_COLUMNS = 7


class MappedLayerFactory:
    """Derives the format and the source rows of each matrix of a model from ``mapping``.

    Args:
        architecture: The model's sizes and family.
        scheme: The quantization scheme.
        mapping: From the checkpoint's tensors to ``parameters``.
        parameters: Those of MLC-LLM's model before its layers are replaced, by name.
    """

    def __init__(
        self,
        architecture: Architecture,
        scheme: Scheme,
        mapping: ExternMapping,
        parameters: Mapping[str, nn.Parameter],
    ) -> None:
        self.architecture, self.scheme, self.mapping = architecture, scheme, mapping
        self.dtype: str = scheme.dtype
        self._parameters = parameters

    @cached_property
    def source_formats(self) -> dict[str, MatrixFormat]:
        """The format of each matrix of the checkpoint that the scheme covers, by module name."""
        architecture = self.architecture
        formats = {
            name: get_vocab_matrix_format(self.scheme, *shape, name)
            for name, shape in get_vocab_matrix_shapes(architecture).items()
        }
        for index in range(architecture.num_layers):
            for layer, shape in architecture.get_layer_shapes(index).items():
                name = f"{architecture.get_block_name(index)}.{layer}"
                formats[name] = get_linear_format(self.scheme, name, *shape)
        return formats

    def get_source_modules(self, name: str) -> list[str]:
        """Returns the checkpoint's modules from which the model's module ``name`` is mapped."""
        sources = self.mapping.param_map[name + WEIGHT_SUFFIX]
        return [source.removesuffix(WEIGHT_SUFFIX) for source in sources]

    def get_matrix_format(self, name: str) -> MatrixFormat:
        """Returns the format of the module ``name``. Leading axes, as of experts, become rows.

        Raises:
            OmniQuantError: The sources differ in format, or the mapping is not exact on integers.
        """
        *leading_sizes, columns = self._get_shape(name)
        rows, sources = math.prod(leading_sizes), self.get_source_modules(name)
        float_format = MatrixFormat.make_float_format(rows, columns)
        formats = [self.source_formats.get(source, float_format) for source in sources]
        if not any(source.is_quantized for source in formats):
            return float_format
        if len({(source.bits, source.group_size, source.is_permuted) for source in formats}) > 1:
            raise OmniQuantError(
                f"MLC-LLM's {name} concatenates {', '.join(sources[:3])}, which differ in format; "
                "quantize them to one bit width and group size."
            )
        self.trace_source_rows(name)
        return replace(formats[0], rows=rows, columns=columns)

    def trace_source_rows(self, name: str) -> np.ndarray:
        """Returns the index of each row of the module ``name`` in the concatenation of its sources.

        The mapping runs on row indices, and on random values, which it must move in the same way.

        Raises:
            OmniQuantError: The mapping does anything but select whole rows. It would then separate
                the quantized weights from their scales.
        """
        *leading_sizes, columns = self._get_shape(name)
        formats = [self.source_formats[source] for source in self.get_source_modules(name)]
        ends = np.cumsum([source.rows for source in formats])
        map_sources = self.mapping.map_func[name + WEIGHT_SUFFIX]
        error = OmniQuantError(
            f"MLC-LLM's weight mapping of {name} is not exact on integers, because it does not "
            "copy whole rows; run this model with `omniquant eval --backend torch`."
        )
        values = np.random.default_rng(0).random((ends[-1], _PROBE_COLUMNS), np.float32)
        probes = np.indices(values.shape, np.float32)[0], values
        try:
            row_indices, mapped_values = (
                map_sources(*np.split(probe.copy(), ends[:-1])) for probe in probes
            )
        except (ValueError, IndexError):
            raise error from None
        if any(source.columns != columns for source in formats) or row_indices.shape != (
            *leading_sizes,
            _PROBE_COLUMNS,
        ):
            raise error
        rows = row_indices[..., 0].ravel().astype(np.int64).clip(0, ends[-1] - 1)
        if not np.array_equal(mapped_values.reshape(-1, _PROBE_COLUMNS), values[rows]):
            raise error
        return rows

    def _get_shape(self, name: str) -> list[int]:
        """The only symbolic size of a weight is that of the vocabulary."""
        shape = self._parameters[name + WEIGHT_SUFFIX].shape
        return [size if isinstance(size, int) else self.architecture.vocab_size for size in shape]
