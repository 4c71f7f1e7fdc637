"""Implements ``omniquant.repack``."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint, QuantizedMatrix, is_checkpoint
from omniquant.checkpoint.auxiliary_files import check_auxiliary_files
from omniquant.checkpoint.layout import VOCAB_SHARD, get_block_shard_name, get_layer_formats
from omniquant.checkpoint.manifest import REPACKED, FileRecord, Provenance
from omniquant.checkpoint.staging import stage_output_directory
from omniquant.checkpoint.writer import CheckpointWriter
from omniquant.errors import OmniQuantError
from omniquant.families.validation import check_source_config
from omniquant.models.adapter import has_adapter
from omniquant.models.hub import ModelSource
from omniquant.models.meta_model import create_meta_model
from omniquant.models.provenance import describe_model_source
from omniquant.models.tokenizer_snapshot import write_tokenizer_snapshot
from omniquant.models.weights import is_droppable_tensor
from omniquant.repacking.column_order import plan_reordering
from omniquant.repacking.formats import SourceFormat, SourceMatrix, SourceTensors, make_repack_error
from omniquant.repacking.overflow import overflows_float16
from omniquant.repacking.source_config import parse_source_format, read_quantization_config
from omniquant.scheme import GROUP_SIZES, LayerFormat, MixedScheme, Scheme
from omniquant.utils.paths import expand_home
from omniquant.utils.progress import logger, track_progress

_MIN_SCALE = np.finfo(np.float16).smallest_normal


def repack(model: str | Path, output: str | Path) -> Checkpoint:
    """Converts a GPTQ, AWQ, AutoRound or compressed-tensors model to a checkpoint, and returns it.

    Every quantized weight keeps its exact value. The scheme is derived from the model. With
    reordered groups (``desc_act``), it is a mixed one, and each MLP's channels are reordered.

    Args:
        model: A local directory or a Hugging Face Hub name with an optional ``@revision``.
        output: The checkpoint directory to create. It must be absent or empty.

    Raises:
        OmniQuantError: The model cannot be converted without loss.
    """
    source = ModelSource.locate(model)
    if is_checkpoint(source.directory):
        raise OmniQuantError(f"{model} is already an OmniQuant checkpoint; use it directly.")
    if has_adapter(source.directory):
        raise make_repack_error(f"the adapter in {model}, which cannot be merged exactly")
    if not (quantization_config := read_quantization_config(source.directory)):
        raise OmniQuantError(f"{model} is not quantized; run `omniquant quantize` on it.")
    source_format, config = parse_source_format(quantization_config), source.read_config()
    architecture = Architecture.from_config(config)
    check_source_config(config)
    scheme = Scheme(source_format.bits, _select_group_size(source_format), fp_vocab_matrices=True)
    layer_formats = get_layer_formats(architecture, scheme)
    output_directory = expand_home(output).resolve()
    with stage_output_directory(output_directory) as staging:
        model_directory = source.resolve()
        check_auxiliary_files(model_directory)
        tensors = SourceTensors(model_directory, architecture.family.renamed_modules)
        converter = _Converter(source_format, tensors, architecture, layer_formats)
        provenance = Provenance(
            **describe_model_source(source, model_directory),
            recipe=REPACKED,
            settings={"format": source_format.name},
            seed=0,
            data=None,
        )

        def write_checkpoint(dtype: Literal["float16", "bfloat16"]) -> None:
            final_scheme = converter.add_permutations(replace(scheme, dtype=dtype))
            writer = CheckpointWriter(staging.result_directory, config, final_scheme)
            files = converter.write_shards(writer, dtype)
            writer.write_metadata(model_directory, files, provenance, [], peak_activation=None)

        is_bfloat16 = tensors[f"{architecture.family.embedding}.weight"].dtype.name == "bfloat16"
        write_checkpoint("bfloat16" if is_bfloat16 else "float16")
        if not is_bfloat16 and overflows_float16(staging.result_directory):
            logger.info("The activations overflow float16, so the checkpoint uses bfloat16.")
            write_checkpoint("bfloat16")
        write_tokenizer_snapshot(staging.result_directory)
    return Checkpoint.open(output_directory)


class _Converter:
    """Converts ``tensors`` to a checkpoint whose quantized layers have ``layer_formats``."""

    def __init__(
        self,
        source_format: SourceFormat,
        tensors: SourceTensors,
        architecture: Architecture,
        layer_formats: Mapping[str, LayerFormat],
    ) -> None:
        self._source_format, self._tensors = source_format, tensors
        self._architecture, self._layer_formats = architecture, layer_formats
        parameters = create_meta_model(tensors.directory).named_parameters()
        self._shapes = {name: tuple(parameter.shape) for name, parameter in parameters}
        # Before any shard is written, and before a missing g_idx is taken for contiguous groups.
        for module_name in layer_formats:
            if f"{module_name}.weight" in tensors:
                raise make_repack_error(f"{module_name}, which is not quantized")
        self._reordering = plan_reordering(
            source_format, tensors, architecture, layer_formats, self._shapes
        )

    def add_permutations(self, scheme: Scheme) -> Scheme:
        """Returns the uniform ``scheme``, or a mixed one if any layer gathers its input."""
        if not (gathering_modules := self._reordering.gathering_modules):
            return scheme
        formats = {
            name: replace(layer_format, is_permuted=name in gathering_modules)
            for name, layer_format in self._layer_formats.items()
        }
        return MixedScheme(formats, scheme.dtype, scheme.fp_vocab_matrices)

    def write_shards(self, writer: CheckpointWriter, dtype: str) -> dict[str, FileRecord]:
        """Writes every parameter, the unquantized ones in ``dtype``. Returns the files by name."""
        files: dict[str, FileRecord] = {}
        shards = _group_parameters_by_shard(self._shapes, self._architecture)
        for shard_name, names in track_progress(list(shards.items()), "Repacking"):
            matrices, fp_tensors = {}, {}
            for name in names:
                module_name, _, leaf = name.rpartition(".")
                if leaf == "weight" and module_name in self._layer_formats:
                    matrices[module_name] = self._read_matrix(module_name)
                else:
                    values = _read_fp_tensor(self._tensors, name, self._shapes[name]).astype(dtype)
                    fp_tensors[name] = self._reordering.reorder_rows(module_name, values)
            files |= writer.write_shard(shard_name, matrices, fp_tensors)
        _check_unread_tensors(self._tensors, self._architecture)
        return files

    def _read_matrix(self, module_name: str) -> QuantizedMatrix:
        source_format, reordering = self._source_format, self._reordering
        out_features, in_features = self._shapes[f"{module_name}.weight"]
        source = source_format.read_matrix(
            source_format, self._tensors, module_name, (out_features, in_features)
        )
        qparams_shape = (out_features, source.group_indices.max() + 1)
        if not source.scales.shape == source.zero_points.shape == qparams_shape:
            raise make_repack_error(f"{module_name}, whose groups do not match quantization_config")
        source = reordering.reorder_matrix(module_name, source)
        matrix = _convert_matrix(module_name, source, self._layer_formats[module_name])
        if module_name in reordering.gathering_modules:
            return replace(matrix, permutation=reordering.column_orders[module_name])
        return matrix


def _select_group_size(source_format: SourceFormat) -> int | None:
    """Returns the largest supported group size that divides the source's, or None if per channel.

    A source group that is larger, or that extends past the end of a row, is split into equal groups
    with the same scale and zero-point.
    """
    if source_format.group_size is None:
        return None
    divisors = [size for size in GROUP_SIZES if source_format.group_size % size == 0]
    if not divisors:
        raise make_repack_error(
            f"group_size {source_format.group_size}, which is not a multiple of {GROUP_SIZES[0]}"
        )
    return divisors[-1]


def _group_parameters_by_shard(
    parameter_names: Iterable[str], architecture: Architecture
) -> dict[str, list[str]]:
    shards: dict[str, list[str]] = {}
    block_prefix = f"{architecture.family.blocks}."
    for name in parameter_names:
        shard_name = VOCAB_SHARD
        if name.startswith(block_prefix):
            index = name.removeprefix(block_prefix).partition(".")[0]
            shard_name = get_block_shard_name(int(index))
        shards.setdefault(shard_name, []).append(name)
    return shards


def _convert_matrix(
    module_name: str, matrix: SourceMatrix, layer_format: LayerFormat
) -> QuantizedMatrix:
    """Splits the contiguous groups of ``matrix`` and makes its scales positive, both exactly."""
    source_groups = matrix.group_indices[:: layer_format.group_size]
    scales = matrix.scales[:, source_groups].astype(np.float32)
    zero_points = matrix.zero_points[:, source_groups]
    qweight = matrix.qweight.reshape(*scales.shape, -1)

    # Inverting the bits of both integers negates ``qweight - zero_point``, and so the scale's sign.
    xor_mask = (scales < 0).astype(np.uint8) * np.uint8(2**layer_format.bits - 1)
    qweight, zero_points = qweight ^ xor_mask[..., None], zero_points ^ xor_mask
    scales = np.abs(scales)

    # A group that dequantizes to all zeros can take any scale, so replace a subnormal one.
    is_subnormal = scales < _MIN_SCALE
    is_zero_group = is_subnormal.copy()
    is_zero_group[is_subnormal] = (scales[is_subnormal] == 0) | (
        qweight[is_subnormal] == zero_points[is_subnormal][:, None]
    ).all(-1)
    qweight[is_zero_group] = zero_points[is_zero_group][:, None]
    scales[is_zero_group] = _MIN_SCALE

    with np.errstate(over="ignore"):
        float16_scales = scales.astype(np.float16)
    if not np.array_equal(float16_scales, scales):
        raise make_repack_error(f"the scales of {module_name}, which are not all exact in float16")
    qweight = qweight.reshape(len(qweight), -1)
    return QuantizedMatrix(qweight, float16_scales, zero_points, layer_format.bits)


def _read_fp_tensor(tensors: SourceTensors, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name not in tensors:
        raise make_repack_error(f"{name}, which must be unquantized but is quantized or missing")
    if (values := tensors[name]).shape != shape:
        raise make_repack_error(f"{name} of shape {values.shape}, as config.json implies {shape}")
    return values


def _check_unread_tensors(tensors: SourceTensors, architecture: Architecture) -> None:
    """Raises ``OmniQuantError`` if dropping an unread tensor could change the model's output."""
    family = architecture.family
    for name in sorted(tensors.unread_names):
        if name == f"{family.lm_head}.weight":
            can_drop = np.array_equal(tensors[name], tensors[f"{family.embedding}.weight"])
        else:
            can_drop = is_droppable_tensor(tensors, name)
        if not can_drop:
            raise make_repack_error(f"{name}, which matches no parameter of the model")
