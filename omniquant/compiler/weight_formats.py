"""The kernels' format for each matrix under a scheme. A scheme of None means unquantized."""

from collections.abc import Mapping

from omniquant.scheme import Scheme
from tvm_schedules.layout import MatrixFormat

UNQUANTIZED_SCHEME_NAME = "fp16"


def parse_scheme(name: str, layer_formats: Mapping[str, str] | None = None) -> Scheme | None:
    """Returns ``Scheme.parse(name, layer_formats)``, or None for "fp16".

    Raises:
        OmniQuantError: The name is invalid, or the scheme cannot be deployed.
    """
    if name.lower() == UNQUANTIZED_SCHEME_NAME:
        return None
    scheme = Scheme.parse(name, layer_formats)
    scheme.check_deployable()
    return scheme


def get_scheme_name(scheme: Scheme | None) -> str:
    """Returns the name that ``parse_scheme`` maps to ``scheme``."""
    return UNQUANTIZED_SCHEME_NAME if scheme is None else scheme.name


def get_activation_dtype(scheme: Scheme | None) -> str:
    """Returns the dtype of the hidden states under ``scheme``."""
    return "float16" if scheme is None else scheme.dtype


def get_linear_format(
    scheme: Scheme | None, module_name: str, out_features: int, in_features: int
) -> MatrixFormat:
    """Returns the format of a block's linear layer [out_features, in_features].

    ``module_name`` is a full Hugging Face name; for a fused layer, that of any of its sources.
    """
    if scheme is None:
        return MatrixFormat.make_float_format(out_features, in_features)
    layer_format = scheme.get_layer_format(module_name, in_features)
    bits, group_size = layer_format.bits, layer_format.group_size
    return MatrixFormat(out_features, in_features, bits, group_size, int(layer_format.is_permuted))


def get_vocab_matrix_format(
    scheme: Scheme | None, vocab_size: int, hidden_size: int, module_name: str
) -> MatrixFormat:
    """Returns the format of the embedding or untied head ``module_name``, [vocab, hidden_size]."""
    layer_format = scheme.get_vocab_matrix_format(hidden_size, module_name) if scheme else None
    if layer_format is None:
        return MatrixFormat.make_float_format(vocab_size, hidden_size)
    return MatrixFormat(vocab_size, hidden_size, layer_format.bits, layer_format.group_size)
