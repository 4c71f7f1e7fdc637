"""``omniquant.quantize``: validates the arguments, prepares the samples and runs the pipeline."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from omniquant.calibration.config import CalibrationConfig, build_calibration_config
from omniquant.calibration.data import (
    check_source_exists,
    encode_probe_text,
    generate_samples,
    mix_samples,
    read_samples,
)
from omniquant.calibration.distributed import ProcessGroup, join_process_group
from omniquant.calibration.execution.fp_model import FullPrecisionModel
from omniquant.calibration.execution.overflow import ModelOverflowError
from omniquant.calibration.mixed.selection import describe_selection, select_scheme
from omniquant.calibration.pipeline import CalibrationLoop
from omniquant.calibration.planning.placement import AvailableMemory, PlacementPlan
from omniquant.calibration.resume.journal import (
    Journal,
    add_resume_hints,
    check_checkpoint_inputs,
    compute_token_checksum,
    describe_config_inputs,
    describe_content_inputs,
)
from omniquant.checkpoint import Checkpoint, is_checkpoint
from omniquant.checkpoint.auxiliary_files import check_auxiliary_files
from omniquant.checkpoint.manifest import DataRecord, Provenance
from omniquant.checkpoint.staging import StagingArea, stage_output_directory
from omniquant.checkpoint.writer import CheckpointWriter
from omniquant.errors import OmniQuantError
from omniquant.models.adapter import has_adapter
from omniquant.models.checksum import compute_model_checksum, matches_model_checksum
from omniquant.models.hub import ModelSource, is_multimodal_model
from omniquant.models.loading import load_tokenizer, resolve_torch_device
from omniquant.models.provenance import describe_model_source
from omniquant.models.rotation import RotatedWeights
from omniquant.models.tokenizer_snapshot import write_tokenizer_snapshot
from omniquant.scheme import Scheme
from omniquant.text import SELF_SOURCE, DataSources, get_public_source_name, normalize_sources
from omniquant.utils.paths import expand_home
from omniquant.utils.progress import logger


def quantize(
    model: str | Path,
    scheme: str | Scheme,
    output: str | Path,
    *,
    max_size: str | int | None = None,
    data: DataSources = SELF_SOURCE,
    samples: int | None = None,
    seq_len: int | None = None,
    recipe: str = "default",
    settings: Mapping[str, object] | None = None,
    seed: int = 0,
    device: str = "auto",
    max_memory: float | None = None,
) -> Checkpoint:
    """Quantizes a full-precision model and writes a checkpoint.

    Repeating the call resumes an interrupted run. If the run has finished, the call verifies the
    existing checkpoint and returns it.

    Args:
        model: A model or a PEFT adapter, which is merged: a directory, or a Hugging Face Hub name
            with an optional ``@revision``.
        scheme: The quantization scheme, such as ``"w3g128"``. With ``"mixed"``, the format of
            each matrix is selected from its measured sensitivity.
        output: The checkpoint directory to create.
        max_size: For ``"mixed"``, the bound on the ``weight_bytes`` that ``bench`` reports: a
            number of bytes, or text such as ``"3.2GiB"``.
        data: The calibration text: ``"self"`` for text that the model generates, or one or several
            built-in corpora, Hub datasets and paths, which contribute equal shares.
        samples: The number of calibration samples. Defaults to the recipe's.
        seq_len: The number of tokens per sample. Defaults to the recipe's.
        recipe: A key of ``RECIPES``.
        settings: Overrides for fields of ``Recipe``. Values may be strings, as for ``--set``.
            For ``"mixed"``, a pattern of layer names pins a format, as in ``{"lm_head": "w6g64"}``.
        seed: The seed for selecting, generating and shuffling samples.
        device: A PyTorch device name, or ``"auto"``.
        max_memory: The RAM budget in GiB. Defaults to the free RAM.

    Returns:
        The finished checkpoint.

    Raises:
        OmniQuantError: An argument is invalid, the run does not fit in memory or on disk, an
            activation overflows the scheme's dtype, or ``output`` was made from other inputs.
    """
    data_sources = normalize_sources(data)
    config = build_calibration_config(
        model, scheme, recipe, samples, seq_len, seed, settings, max_size
    )
    if max_memory is not None and not 0 < max_memory < math.inf:
        raise OmniQuantError(f"Cannot plan for {max_memory} GiB; pass a positive --max-memory.")
    output = expand_home(output).resolve()
    with join_process_group(resolve_torch_device(device)) as process_group:
        if 0 < config.recipe.samples < process_group.world_size:
            raise OmniQuantError(
                f"Cannot shard {config.recipe.samples} samples over {process_group.world_size} "
                "ranks; increase --samples."
            )
        if is_checkpoint(output):
            return _open_finished_checkpoint(output, model, data_sources, config)
        with _stage_output(output, process_group) as staging:
            _run_calibration(model, data_sources, config, process_group, staging, max_memory)
    return Checkpoint.open(output)


@dataclass(frozen=True)
class _Sources:
    """The model's files and the calibration text."""

    model: ModelSource
    model_directory: Path
    tokenizer: PreTrainedTokenizerBase
    input_ids: Tensor | None
    """[num_samples, seq_len], or None if the model generates all samples."""
    text_id: str | None
    """As in ``describe_content_inputs``."""


def _load_sources(model: str | Path, data: tuple[str, ...], config: CalibrationConfig) -> _Sources:
    is_self = data == (SELF_SOURCE,)
    reads_dataset = bool(config.recipe.samples) and not is_self
    if reads_dataset:
        check_source_exists(data)
    model_source = ModelSource.locate(model)
    model_directory = model_source.resolve()
    check_auxiliary_files(model_directory)
    tokenizer = load_tokenizer(model_directory)
    text_id: str | None
    if reads_dataset:
        input_ids = read_samples(data, tokenizer, config)
        text_id = compute_token_checksum(input_ids)
    elif config.recipe.samples:
        input_ids, text_id = None, SELF_SOURCE
    else:
        if not is_self:
            logger.warning(
                f"The recipe {config.recipe_name} needs no text, so {', '.join(data)} is ignored."
            )
        # The overflow check needs an input even if the recipe does not.
        input_ids, text_id = encode_probe_text(tokenizer, config), None
    return _Sources(model_source, model_directory, tokenizer, input_ids, text_id)


def _open_finished_checkpoint(
    output: Path, model: str | Path, data: tuple[str, ...], config: CalibrationConfig
) -> Checkpoint:
    """Returns the checkpoint at ``output`` if it is intact and was made from the same inputs."""
    checkpoint = Checkpoint.open(output)
    check_checkpoint_inputs(checkpoint, describe_config_inputs(config))
    sources, model_sha256 = _load_sources(model, data, config), checkpoint.manifest.model_sha256
    if not matches_model_checksum(sources.model_directory, model_sha256):
        model_sha256 = compute_model_checksum(sources.model_directory)
    check_checkpoint_inputs(checkpoint, describe_content_inputs(model_sha256, sources.text_id))
    checkpoint.verify()
    staging = StagingArea.from_output_directory(output)
    if not staging.result_directory.exists():
        staging.discard()  # The run was killed between the final rename and the cleanup.
    logger.info(f"{output} is already finished, from the same model, text and settings.")
    return checkpoint


@contextmanager
def _stage_output(output: Path, process_group: ProcessGroup) -> Iterator[StagingArea]:
    """Yields the staging directory of ``output``, which rank 0 creates, locks and renames."""
    staging = StagingArea.from_output_directory(output)
    with add_resume_hints(staging):
        if process_group.is_main_process:
            with stage_output_directory(output):
                process_group.barrier()
                try:
                    yield staging
                except ModelOverflowError:
                    Journal(staging, has_distillation=False).discard_scheme_results()
                    raise
        else:
            process_group.barrier()
            if not staging.result_directory.is_dir():
                raise OmniQuantError(
                    f"Rank {process_group.rank} cannot access {staging.directory}; "
                    "choose an output directory that all nodes share."
                )
            yield staging
    process_group.barrier()


def _run_calibration(
    model: str | Path,
    data: tuple[str, ...],
    config: CalibrationConfig,
    process_group: ProcessGroup,
    staging: StagingArea,
    max_memory: float | None,
) -> None:
    recipe, architecture = config.recipe, config.architecture
    journal = Journal(staging, has_distillation=bool(recipe.distillation_epochs))
    journal.register_inputs(describe_config_inputs(config))
    journal.drop_damaged_shards()
    available = AvailableMemory.measure(process_group, staging.result_directory, max_memory)
    placement = PlacementPlan(
        config, data == (SELF_SOURCE,), process_group.device, process_group.world_size, available
    )
    placement.check_capacity()
    placement.log_estimates()

    sources = _load_sources(model, data, config)
    model_sha256 = compute_model_checksum(sources.model_directory)
    journal.register_inputs(describe_content_inputs(model_sha256, sources.text_id))
    process_group.barrier()  # Every rank must read the journal before rank 0 adds to it.
    fp_model = FullPrecisionModel(RotatedWeights(sources.model_directory, recipe.rotations))
    if has_adapter(sources.model_directory):
        logger.info(f"Merging the PEFT adapter in {model} into the base model's weights.")
    if is_multimodal_model(sources.model_directory):
        logger.info(f"Quantizing only the text model of {model}, without its vision encoder.")
    if journal.has_progress:
        logger.info(f"Resuming after {len(journal.blocks)} of {architecture.num_layers} blocks.")
    else:
        fp_model.check_weights()
    generated_ids = generate_samples(fp_model, sources.tokenizer, placement, process_group, journal)
    # The manifest describes the samples of ``data``, without the generated ones mixed into them.
    data_ids = input_ids = generated_ids if sources.input_ids is None else sources.input_ids
    if sources.input_ids is not None and len(generated_ids):
        input_ids = mix_samples(sources.input_ids, generated_ids, config.seed)

    if config.search_space is not None:
        scheme = _resolve_mixed_scheme(fp_model, config, input_ids, process_group, staging, journal)
        logger.info(describe_selection(config.search_space, scheme))
        config = replace(config, scheme=scheme)
        placement = replace(placement, config=config)

    local_ids = process_group.get_local_shard(input_ids) if recipe.samples else input_ids
    result = CalibrationLoop(fp_model, placement, local_ids, process_group, staging, journal).run()
    if process_group.is_main_process:
        provenance = Provenance(
            **describe_model_source(sources.model, sources.model_directory),
            model_sha256=model_sha256,
            recipe=config.recipe_name,
            settings=asdict(recipe),
            overrides=config.overrides,
            max_size=config.search_space.max_size if config.search_space else None,
            seed=config.seed,
            data=_create_data_record(data, data_ids) if recipe.samples else None,
        )
        CheckpointWriter(
            staging.result_directory, config.model_config, config.scheme
        ).write_metadata(
            sources.model_directory,
            result.files,
            provenance,
            journal.blocks,
            result.activation_absmax,
            result.distillation,
        )
        write_tokenizer_snapshot(staging.result_directory)


def _resolve_mixed_scheme(
    fp_model: FullPrecisionModel,
    config: CalibrationConfig,
    input_ids: Tensor,
    process_group: ProcessGroup,
    staging: StagingArea,
    journal: Journal,
) -> Scheme:
    """Returns the scheme that an interrupted run has selected, or selects and journals one."""
    if journal.layer_formats is not None:
        return Scheme.parse(config.scheme.name, journal.layer_formats)
    scheme = select_scheme(fp_model, config, input_ids, process_group, staging.result_directory)
    if process_group.is_main_process:
        journal.save_layer_formats(scheme)
    return scheme


def _create_data_record(data: tuple[str, ...], input_ids: Tensor) -> DataRecord:
    num_samples, seq_len = input_ids.shape
    return DataRecord(
        source=", ".join(map(get_public_source_name, data)),
        samples=num_samples,
        seq_len=seq_len,
        sha256=compute_token_checksum(input_ids),
    )
