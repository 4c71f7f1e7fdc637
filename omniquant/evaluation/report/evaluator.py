"""Measures the baseline, the checkpoints, and round-to-nearest (RTN) models as references."""

from __future__ import annotations

import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from omniquant.architecture import Architecture
from omniquant.benchmark.bench import bench, estimate_memory_bytes
from omniquant.benchmark.worker import Measurement
from omniquant.calibration.config import format_set_assignment
from omniquant.calibration.quantize import quantize
from omniquant.checkpoint import Checkpoint
from omniquant.checkpoint.manifest import REPACKED
from omniquant.checkpoint.served_size import count_weight_bytes
from omniquant.compiler.support import is_deployable
from omniquant.errors import OmniQuantError
from omniquant.evaluation.data import EvaluationData
from omniquant.evaluation.generation import AnswerGenerator
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.evaluation.report.activations import has_transformation, measure_channel_absmax
from omniquant.evaluation.report.answers import AnswerComparer
from omniquant.evaluation.report.clipping import collect_clip_ratios
from omniquant.evaluation.report.findings import (
    BaselineResult,
    BlockArrays,
    CheckpointResult,
    Quality,
    RtnReference,
)
from omniquant.evaluation.scoring import SampleScores, score_samples
from omniquant.evaluation.task_scores import TaskScore
from omniquant.models.hub import read_config
from omniquant.models.meta_model import create_meta_model
from omniquant.scheme import Scheme
from omniquant.utils.hub import HubModel
from omniquant.utils.paths import get_public_name
from omniquant.utils.progress import logger

if TYPE_CHECKING:
    from omniquant.evaluation.harness.tasks import TaskRunner

_RTN_RECIPE = "rtn"


@dataclass(frozen=True)
class _ScoredModel:
    weight_bytes: int
    quality: Quality
    scores: SampleScores


class ReportEvaluator:
    """Evaluates every model of a report on the same samples, questions and tasks.

    Args:
        baseline: The full-precision model, with the ``torch`` backend.
        data: The evaluation samples.
        answer_generator: The questions to answer.
        task_runner: The tasks, if any.
        benchmark_device: The device on which to measure speed, or None to skip the benchmark.
    """

    def __init__(
        self,
        baseline: ModelSpec,
        data: EvaluationData,
        answer_generator: AnswerGenerator,
        task_runner: TaskRunner | None,
        benchmark_device: str | None,
    ) -> None:
        self._baseline = baseline
        self._samples = data.samples
        self._answer_generator = answer_generator
        self._task_runner = task_runner
        self._benchmark_device = benchmark_device
        # A conversation's last reply is generated again, and can be longer than the recorded one.
        has_conversations = any(sample.messages is not None for sample in data.samples)
        sample_len = data.seq_len + (answer_generator.max_tokens if has_conversations else 0)
        self._max_seq_len = min(
            max(sample_len, answer_generator.max_seq_len), baseline.context_length
        )
        self._rtn_models: dict[Scheme, _ScoredModel | None] = {}

    def evaluate_models(
        self, specs: Sequence[ModelSpec]
    ) -> tuple[BaselineResult, list[CheckpointResult]]:
        """Returns the results of the baseline and of each checkpoint in ``specs``."""
        # Benchmarks and tasks run first, while this process holds no device memory.
        baseline_speed, *speeds = map(self._measure_speed, (self._baseline, *specs))
        task_scores = self._score_tasks(specs)
        self._baseline_backend = self._baseline.load(self._max_seq_len)
        self._comparer = AnswerComparer(
            self._answer_generator, self._baseline, self._baseline_backend, self._max_seq_len
        )
        results = list(map(self._evaluate_checkpoint, specs, speeds, task_scores))
        needs_absmax = any(result.channel_absmax for result in results)
        hub_model = HubModel.from_argument(self._baseline.name)
        baseline_result = BaselineResult(
            name=hub_model.name if hub_model else get_public_name(self._baseline.name),
            weight_bytes=_count_baseline_bytes(self._baseline.directory),
            speed=baseline_speed,
            answers=self._comparer.baseline_texts,
            channel_absmax=self._measure_absmax(self._baseline) if needs_absmax else None,
        )
        return baseline_result, results

    def _score_tasks(self, specs: Sequence[ModelSpec]) -> list[list[TaskScore]]:
        if (runner := self._task_runner) is None:
            return [[] for _ in specs]
        baseline_results = runner.evaluate_model(self._baseline)
        return [
            runner.compute_scores(runner.evaluate_model(spec), baseline_results) for spec in specs
        ]

    def _evaluate_checkpoint(
        self, spec: ModelSpec, speed: Measurement | None, task_scores: list[TaskScore]
    ) -> CheckpointResult:
        checkpoint, name = Checkpoint.open(spec.directory), get_public_name(spec.name)
        logger.info(f"Evaluating {name}.")
        backend = spec.load(self._max_seq_len)
        scores = score_samples(self._samples, backend, self._baseline_backend)
        scored_model = self._summarize_scores(spec, scores)
        answers, ranked_questions = self._comparer.compare_questions(backend)
        worst_conversations = self._comparer.compare_conversations(backend, scores)
        del backend  # Frees the weights before the references are loaded.

        scheme, is_rtn = checkpoint.scheme, checkpoint.manifest.recipe == _RTN_RECIPE
        if is_rtn:
            self._rtn_models[scheme] = scored_model
        references = self._compare_with_rtn(spec, scheme, scores)
        rtn_model = self._rtn_models[scheme]
        is_transformed = has_transformation(checkpoint.manifest)
        return CheckpointResult(
            name=name,
            checkpoint=checkpoint,
            weight_bytes=scored_model.weight_bytes,
            speed=speed,
            quality=replace(scored_model.quality, answers=answers),
            rtn_quality=rtn_model.quality if rtn_model else None,
            references=references,
            task_scores=task_scores,
            worst_conversations=worst_conversations,
            ranked_questions=ranked_questions,
            clipping=collect_clip_ratios(checkpoint.manifest),
            channel_absmax=self._measure_absmax(spec) if is_transformed else None,
            quantize_command=_format_quantize_command(checkpoint, Path(name).name),
        )

    def _compare_with_rtn(
        self, spec: ModelSpec, scheme: Scheme, scores: SampleScores
    ) -> list[RtnReference]:
        """Returns RTN with ``scheme`` on the backend of ``spec``, and 4-bit RTN in PyTorch.

        4-bit RTN in groups of 32 is the kind of model that MLC-LLM and llama.cpp commonly serve.
        It runs in PyTorch, which saves a compilation.
        """
        four_bit_scheme = Scheme(4, 32, scheme.fp_vocab_matrices, scheme.dtype)
        templates = {scheme: spec}
        templates.setdefault(four_bit_scheme, self._baseline)
        references = []
        for rtn_scheme, template in templates.items():
            if rtn_scheme not in self._rtn_models:
                self._rtn_models[rtn_scheme] = self._score_rtn_model(template, rtn_scheme)
            model = self._rtn_models[rtn_scheme]
            if model and model.scores is not scores:
                difference = scores.compute_kl_difference(model.scores)
                references.append(
                    RtnReference(rtn_scheme, model.weight_bytes, model.quality, *difference)
                )
        return references

    def _score_rtn_model(self, template: ModelSpec, scheme: Scheme) -> _ScoredModel | None:
        """Quantizes the baseline to ``scheme`` with RTN, and runs it as ``template`` would run."""
        logger.info(f"Evaluating round-to-nearest quantization to {scheme}, as a reference.")
        with tempfile.TemporaryDirectory() as temporary_directory:
            output, device = Path(temporary_directory) / scheme.name, self._baseline.device
            spec = replace(template, name=output)
            try:
                quantize(
                    self._baseline.directory, scheme, output, recipe=_RTN_RECIPE, device=device
                )
                backend = spec.load(self._max_seq_len)
                scores = score_samples(self._samples, backend, self._baseline_backend)
                return self._summarize_scores(spec, scores)
            except OmniQuantError as error:  # RTN can overflow where calibration does not.
                logger.warning(f"Omitting round-to-nearest at {scheme}: {error}")
                return None

    def _summarize_scores(self, spec: ModelSpec, scores: SampleScores) -> _ScoredModel:
        evaluation = replace(
            scores.summarize(self._baseline.tokenizer),
            simulated=spec.is_simulated,
            baseline_is_source=self._baseline.is_source_of(spec),
        )
        weight_bytes = _count_checkpoint_bytes(Checkpoint.open(spec.directory))
        return _ScoredModel(weight_bytes, Quality(evaluation), scores)

    def _measure_absmax(self, spec: ModelSpec) -> BlockArrays:
        return measure_channel_absmax(spec, self._samples[0].input_ids)

    def _measure_speed(self, spec: ModelSpec) -> Measurement | None:
        if self._benchmark_device is None:
            return None
        try:
            return bench(spec.directory, device=self._benchmark_device)[0]
        except OmniQuantError as error:  # Typically, the baseline exceeds device memory.
            logger.warning(f"Cannot benchmark {spec.name}: {error}")
            return None


def _count_baseline_bytes(model_directory: Path) -> int:
    architecture = Architecture.from_config(read_config(model_directory))
    if is_deployable(architecture):
        return estimate_memory_bytes(architecture, None, context_length=0)
    return 2 * create_meta_model(model_directory).num_parameters()


def _count_checkpoint_bytes(checkpoint: Checkpoint) -> int:
    if is_deployable(checkpoint.architecture, checkpoint.scheme):
        return estimate_memory_bytes(checkpoint.architecture, checkpoint.scheme, context_length=0)
    if is_deployable(checkpoint.architecture, checkpoint.scheme, for_mlc_llm=True):
        return count_weight_bytes(checkpoint.architecture, checkpoint.scheme)
    return sum(file.size for file in checkpoint.manifest.files.values())


def _format_quantize_command(checkpoint: Checkpoint, output_name: str) -> str:
    """Returns the shell command that reproduces ``checkpoint`` in the directory ``output_name``."""
    manifest = checkpoint.manifest
    if manifest.recipe == REPACKED:
        return shlex.join(["omniquant", "repack", manifest.model_reference, "-o", output_name])
    argv = [
        "omniquant",
        "quantize",
        manifest.model_reference,
        "-q",
        manifest.scheme,
        "-o",
        output_name,
    ]
    if manifest.max_size is not None:
        argv += ["--max-size", f"{manifest.max_size}B"]
    argv += ["--recipe", manifest.recipe]
    for setting in manifest.overrides.items():
        argv += ["--set", format_set_assignment(*setting)]
    if data := manifest.data:
        for source in data.source.split(", "):
            argv += ["--data", source]
        argv += ["--samples", str(data.samples)]
        argv += ["--seq-len", str(data.seq_len), "--seed", str(manifest.seed)]
    return shlex.join(argv)
