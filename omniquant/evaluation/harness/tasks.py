"""``omniquant tasks``: evaluates a model on lm-evaluation-harness tasks."""

import difflib
import sys
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

from omniquant.errors import OmniQuantError
from omniquant.evaluation.harness.adapter import HarnessModel
from omniquant.evaluation.harness.task_files import build_task_config
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.evaluation.task_scores import TaskResults, TaskScore, average_scores, parse_scores
from omniquant.text.files import JSON_SUFFIXES
from omniquant.utils.paths import expand_home

PRESETS = {"paper": ("piqa", "arc_easy", "arc_challenge", "boolq", "hellaswag", "winogrande")}

_YAML_SUFFIXES = (".yaml", ".yml")
_MAX_CAUSE_LENGTH = 300
_BOOTSTRAP_ITERATIONS = 1000
_FEWSHOT_SEED = 1234  # The harness's default.


def tasks(
    model: str | Path,
    names: Sequence[str | Path],
    *,
    baseline: str | Path | None = None,
    chat_template: bool = False,
    system: str | None = None,
    limit: int | None = None,
    shots: int | None = None,
    seq_len: int | None = None,
    backend: str | None = None,
    device: str = "auto",
    quantization: str | None = None,
    model_lib: str | Path | None = None,
    blockwise: bool = False,
) -> list[TaskScore]:
    """Returns each metric of each task, followed by the mean accuracies of each preset.

    Args:
        model: Any model that ``omniquant.eval`` accepts.
        names: Keys of ``PRESETS``, harness task or group names, and YAML or JSON Lines files.
        baseline: A checkpoint or full-precision model to score on the same prompts, in PyTorch.
        chat_template: Whether to send the prompts as user turns, with the model's chat template.
        system: A system prompt. It implies ``chat_template``.
        limit: Evaluate only the first ``limit`` examples of each task.
        shots: The number of few-shot examples. Defaults to each task's setting.
        seq_len: The length to which longer prompts are truncated on the left. By default nothing
            is truncated, and a prompt that exceeds the model's context length is an error.
        backend, device, quantization, model_lib, blockwise: As for ``omniquant.eval``.
    """
    specs = [ModelSpec.open(model, backend, device, quantization, model_lib, blockwise)]
    if baseline is not None:
        specs.append(ModelSpec.open_in_pytorch(baseline, device, blockwise))
    runner = TaskRunner(specs, names, chat_template, system, limit, shots, seq_len)
    scores = runner.compute_scores(*map(runner.evaluate_model, specs))
    simulated = any(spec.is_simulated for spec in specs)
    return [replace(score, simulated=simulated) for score in scores]


class TaskRunner:
    """Loads tasks once, and evaluates several models on the same examples and prompts.

    ``specs`` are the models against which the options are validated. The other arguments are as
    for ``tasks``.
    """

    def __init__(
        self,
        specs: Sequence[ModelSpec],
        names: Sequence[str | Path],
        chat_template: bool = False,
        system: str | None = None,
        limit: int | None = None,
        shots: int | None = None,
        seq_len: int | None = None,
    ) -> None:
        if limit is not None and limit < 1:
            raise OmniQuantError(f"--limit is {limit}; use at least 1.")
        if shots is not None and shots < 0:
            raise OmniQuantError(f"--shots is {shots}; use at least 0.")
        self._chat_template = chat_template or system is not None
        self._system, self._limit, self._seq_len = system, limit, seq_len
        for spec in specs:
            self._check_model(spec)
        self._names = [str(names)] if isinstance(names, (str, Path)) else list(map(str, names))
        self._task_dict = _load_tasks(self._names, self._chat_template)
        for task in self._task_dict["tasks"].values():
            num_fewshot = task.get_config("num_fewshot") if shots is None else shots
            task.set_config("num_fewshot", num_fewshot or 0)

    def evaluate_model(self, spec: ModelSpec) -> TaskResults:
        """Loads the model ``spec``, and returns the harness's results with each example's."""
        for task in self._task_dict["tasks"].values():
            task.set_fewshot_seed(_FEWSHOT_SEED)
        with _wrap_harness_call("A task failed", "check its definition"):
            return lm_eval.evaluate(
                HarnessModel(spec, self._seq_len, self._chat_template),
                self._task_dict,
                limit=self._limit,
                bootstrap_iters=_BOOTSTRAP_ITERATIONS,
                system_instruction=self._system,
                apply_chat_template=self._chat_template,
                fewshot_as_multiturn=self._chat_template,
            )

    def compute_scores(
        self, results: TaskResults, baseline_results: TaskResults | None = None
    ) -> list[TaskScore]:
        """Returns the scores in results of ``evaluate_model``, then the means of each preset."""
        scores = parse_scores(results, baseline_results)
        presets = [name for name in self._names if name in PRESETS]
        return scores + [
            mean for name in presets for mean in average_scores(name, PRESETS[name], scores)
        ]

    def _check_model(self, spec: ModelSpec) -> None:
        if self._seq_len is not None and not 1 < self._seq_len <= spec.context_length:
            raise OmniQuantError(
                f"--seq-len {self._seq_len} is out of range for {spec.name}; "
                f"use 2 to {spec.context_length}."
            )
        if self._chat_template and spec.tokenizer.chat_template is None:
            spec.check_chat_template()
            raise OmniQuantError(
                f"{spec.name} has no chat template; omit --chat-template and --system."
            )


def _load_tasks(names: list[str], chat_template: bool) -> dict[str, Any]:
    """Expands the presets in ``names``, and returns the result of ``TaskManager.load``."""
    if not names:
        raise OmniQuantError(
            f"No tasks were given; pass a task name, a file or a preset ({', '.join(PRESETS)})."
        )
    names = list(dict.fromkeys(task for name in names for task in PRESETS.get(name, (name,))))
    file_specs = {name: _resolve_task_file(name, chat_template) for name in names}
    # Indexing the built-in tasks takes seconds. Task names need it, and so may a YAML file.
    needs_index = not all(isinstance(file_spec, dict) for file_spec in file_specs.values())
    manager = TaskManager(include_defaults=needs_index)
    for name in names:
        if file_specs[name] is None and name not in manager.all_tasks:
            matches = difflib.get_close_matches(name, [*PRESETS, *manager.all_tasks], n=1)
            suggestion = f"try {matches[0]}, or " if matches else ""
            raise OmniQuantError(f"Unknown task {name!r}; {suggestion}see `lm_eval ls tasks`.")
    with _wrap_harness_call("Cannot load the tasks", "check their files and the hub connection"):
        return manager.load([file_specs[name] or name for name in names])


def _resolve_task_file(name: str, chat_template: bool) -> str | dict[str, Any] | None:
    """Returns the path of a YAML file, the config for a JSON file, or None for a task name."""
    path = expand_home(name)
    if path.suffix.lower() not in (*_YAML_SUFFIXES, *JSON_SUFFIXES):
        return None
    if not path.is_file():
        raise OmniQuantError(f"Task file {path} does not exist; pass a YAML or JSON Lines file.")
    is_yaml = path.suffix.lower() in _YAML_SUFFIXES
    return str(path) if is_yaml else build_task_config(path, chat_template)


@contextmanager
def _wrap_harness_call(message: str, hint: str) -> Iterator[None]:
    """Redirects standard output to standard error, and turns exceptions into ``OmniQuantError``."""
    try:
        with redirect_stdout(sys.stderr):  # The harness prints some progress to standard output.
            yield
    except OmniQuantError:
        raise
    except Exception as error:  # Tasks run arbitrary code, which may raise any exception.
        # Not only the first line: a YAML error gives the file and line number on the second.
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", _MAX_CAUSE_LENGTH)
        raise OmniQuantError(f"{message} ({cause}); {hint}.") from error
