"""``omniquant report``: validates the options, evaluates the models and writes the files."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from omniquant.architecture import Architecture
from omniquant.checkpoint import Checkpoint
from omniquant.compiler.support import is_deployable
from omniquant.errors import OmniQuantError
from omniquant.evaluation.data import load_evaluation_data
from omniquant.evaluation.generation import AnswerGenerator
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.evaluation.questions import Question, load_questions
from omniquant.evaluation.report.evaluator import ReportEvaluator
from omniquant.evaluation.report.findings import CheckpointResult, Findings
from omniquant.evaluation.report.rendering import render_card_section, render_page
from omniquant.models.hub import read_config
from omniquant.models.license import MODEL_CARD_FILE
from omniquant.publishing.card import mark_evaluation_section, render_card
from omniquant.publishing.checksummed_files import is_replaceable, write_with_checksum
from omniquant.publishing.package import ModelPackage
from omniquant.text import SELF_SOURCE, DataSources, get_public_source_name, normalize_sources
from omniquant.utils.hub import HubModel
from omniquant.utils.paths import expand_home, get_public_name
from omniquant.utils.progress import logger

_DEFAULT_QUESTIONS = (
    Question(("Why is the sky blue?",)),
    Question(("Write a Python function that reverses a string.",)),
    Question(("Give me three tips for a job interview.",)),
)


def report(
    checkpoints: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    baseline: str | Path | None = None,
    verify_baseline: bool = True,
    data: DataSources = SELF_SOURCE,
    windows: int | None = None,
    seq_len: int | None = None,
    questions: str | Path | None = None,
    max_tokens: int = 96,
    tasks: Sequence[str | Path] = (),
    limit: int | None = None,
    chat_template: bool = False,
    speed: bool = True,
    backend: str | None = None,
    device: str = "auto",
) -> Findings:
    """Writes an HTML report, and a model card in each checkpoint. Returns the data in them.

    An existing report or card is overwritten only if this function wrote it and it is unedited.

    Args:
        checkpoints: One or more checkpoints of the same full-precision model.
        output: The path of the HTML file.
        baseline: The full-precision model. Defaults to the one named in the manifests.
        verify_baseline: Whether to reject a baseline that lacks the manifests' ``model_sha256``.
            Without the check, the page and the cards say that the baseline is unconfirmed.
        data, windows, seq_len, device: As for ``omniquant.eval``.
        questions: A file of questions for the sample answers. Defaults to three built-in ones.
        max_tokens: The maximum number of tokens in a sample answer.
        tasks: The ``names`` of ``omniquant.tasks``, on which every model is scored.
        limit, chat_template: As for ``omniquant.tasks``.
        speed: Whether to benchmark the models on the built-in runtime.
        backend: The backend for the checkpoints. Defaults to ``tvm`` if all of them are
            deployable, and otherwise to ``torch``.
    """
    paths = [checkpoints] if isinstance(checkpoints, (str, Path)) else checkpoints
    opened_checkpoints = [Checkpoint.open(path) for path in paths]
    output = expand_home(output)
    _check_output_path(output)
    sources = normalize_sources(data)
    if not tasks and (limit is not None or chat_template):
        raise OmniQuantError("--limit and --chat-template apply only to tasks; add a --task.")
    tasks = [tasks] if isinstance(tasks, (str, Path)) else tasks
    loaded_questions = _DEFAULT_QUESTIONS if questions is None else load_questions(questions)
    baseline_spec = ModelSpec.open_in_pytorch(
        _resolve_baseline(opened_checkpoints, baseline), device
    )
    all_deployable = all(
        is_deployable(checkpoint.architecture, checkpoint.scheme)
        for checkpoint in opened_checkpoints
    )
    backend = backend or ("tvm" if all_deployable else "torch")
    specs = [ModelSpec.open(path, backend, device) for path in paths]
    if verify_baseline:
        _check_baseline_is_source(baseline_spec, specs)
    answer_generator = AnswerGenerator(baseline_spec, loaded_questions, max_tokens)
    task_runner = None
    if tasks:
        from omniquant.evaluation.harness.tasks import TaskRunner  # The harness is optional.

        task_runner = TaskRunner([*specs, baseline_spec], tasks, chat_template, limit=limit)
    evaluation_data = load_evaluation_data([*specs, baseline_spec], sources, windows, seq_len)

    source_names = list(map(get_public_source_name, sources))
    report_command = _format_command(
        list(map(get_public_name, paths)),
        {
            "-o": output.name,
            "--baseline": get_public_name(baseline_spec.name),
            "--no-verify-baseline": not verify_baseline,
            "--data": source_names,
            "--windows": len(evaluation_data.samples),
            "--seq-len": seq_len,
            "--questions": questions and get_public_name(questions),
            "--max-tokens": max_tokens,
            "--task": list(map(get_public_name, tasks)),
            "--limit": limit,
            "--chat-template": chat_template,
            "--backend": specs[0].backend,
            "--no-speed": not speed,
        },
    )
    evaluator = ReportEvaluator(
        baseline_spec, evaluation_data, answer_generator, task_runner, device if speed else None
    )
    report_data = Findings(
        *evaluator.evaluate_models(specs),
        data=", ".join(source_names),
        local_data=[
            name
            for source, name in zip(sources, source_names, strict=True)
            if source != SELF_SOURCE and expand_home(source).is_file()
        ],
        backend=specs[0].backend,
        questions=[turn for question in loaded_questions for turn in question.turns],
        has_builtin_questions=questions is None,
        report_command=report_command,
    )
    del evaluator  # Frees the baseline's weights.
    _check_output_path(output)  # The file may have changed during the evaluation.
    write_with_checksum(output, render_page(report_data))
    for path, result in zip(paths, report_data.checkpoints, strict=True):
        if not HubModel.from_argument(path):  # The Hub's cache must mirror the repository.
            _write_model_card(report_data, result)
    return report_data


def _format_command(checkpoint_names: list[str], options: dict[str, object]) -> str:
    """Returns the shell command. A list repeats its flag, and a false value omits it."""
    argv = ["omniquant", "report", *checkpoint_names]
    for flag, value in options.items():
        for item in filter(None, value if isinstance(value, list) else [value]):
            argv += [flag] if item is True else [flag, str(item)]
    return shlex.join(argv)


def _check_output_path(output: Path) -> None:
    if not is_replaceable(output):
        raise OmniQuantError(
            f"{output} exists and is not an unedited report; choose another --output."
        )
    if not _is_writable_directory(output.parent):
        raise OmniQuantError(
            f"Cannot write to {output.parent}; choose an --output in a writable directory."
        )


def _resolve_baseline(checkpoints: Sequence[Checkpoint], baseline: str | Path | None) -> str | Path:
    """Returns ``baseline`` or the manifests' source model, after checking its architecture."""
    if not checkpoints:
        raise OmniQuantError("The list of checkpoints is empty; pass at least one.")
    if baseline is None:
        source_models = sorted({checkpoint.manifest.model_reference for checkpoint in checkpoints})
        baseline = source_models[0]
        # Without a checksum, nothing shows that a directory of the same name holds the same model.
        has_checksums = all(checkpoint.manifest.model_sha256 for checkpoint in checkpoints)
        is_resolvable = has_checksums if Path(baseline).is_dir() else HubModel.parse(baseline)
        if len(source_models) > 1 or not is_resolvable:
            raise OmniQuantError(
                f"Cannot resolve the checkpoints' source ({', '.join(source_models)}) to a single "
                "full-precision model; pass it as --baseline."
            )
    config = read_config(baseline)
    if "quantization_config" in config:
        raise OmniQuantError(
            f"{baseline} is quantized; pass the full-precision model as --baseline."
        )
    for checkpoint in checkpoints:
        if checkpoint.architecture != Architecture.from_config(config):
            raise OmniQuantError(
                f"{checkpoint.path} and {baseline} have different architectures; "
                "pass checkpoints of one model, and that model as --baseline."
            )
    return baseline


def _check_baseline_is_source(baseline: ModelSpec, specs: Sequence[ModelSpec]) -> None:
    for spec in specs:
        if baseline.is_source_of(spec) is False:
            raise OmniQuantError(
                f"{spec.name} was not quantized from {baseline.name}: the checksum of its weights, "
                "config and tokenizer differs; pass the source model as --baseline, or "
                "--no-verify-baseline if you changed only its other files since."
            )


def _write_model_card(report_data: Findings, result: CheckpointResult) -> None:
    card_path = result.checkpoint.path / MODEL_CARD_FILE
    if not is_replaceable(card_path):
        logger.warning(f"Not overwriting your {card_path}; delete it to get a new model card.")
    elif not _is_writable_directory(card_path.parent):
        logger.warning(f"{card_path.parent} is read-only; no model card was written.")
    else:
        section = render_card_section(report_data, result)
        card = render_card(
            ModelPackage.open(result.checkpoint.path),
            mark_evaluation_section(result.checkpoint, section),
        )
        write_with_checksum(card_path, card)


def _is_writable_directory(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK)
