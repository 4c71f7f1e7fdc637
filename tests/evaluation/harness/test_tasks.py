import inspect
import json
import math
import statistics
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("lm_eval", reason="lm-evaluation-harness is not installed")

import lm_eval
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import omniquant
from omniquant.errors import OmniQuantError
from omniquant.evaluation.harness import tasks
from omniquant.evaluation.harness.adapter import HarnessModel
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.evaluation.task_scores import average_scores

QUESTIONS = [
    {"query": f"What is {n} {{{{ x }}}}?", "choices": ["Paris", "a", "the lazy dog"], "gold": n % 3}
    for n in range(7)
]
COMPLETIONS = [{"context": f"The fox {n} jumps over the", "continuation": "dog"} for n in range(4)]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def make_requests(*request_args):
    return [Instance("loglikelihood", {}, args, 0) for args in request_args]


@pytest.fixture(scope="module")
def harness_model(model):
    return HarnessModel(ModelSpec.open(model, device="cpu"), 300)


@pytest.fixture(scope="module")
def reference(model):
    # HFLM's logits cache gives wrong results if continuations that share an input differ in length.
    return HFLM(str(model), device="cpu", dtype="float32", max_length=300, logits_cache=False)


@pytest.fixture(scope="module")
def manager():
    """Indexes only the harness's tasks that these tests name; indexing them all is slow."""
    tasks_directory = Path(inspect.getfile(TaskManager)).parent
    names = ("arc", "hellaswag", "mmlu/default", "piqa", "super_glue/boolq", "winogrande")
    include_paths = [str(tasks_directory / name) for name in names]
    return TaskManager(include_path=include_paths, include_defaults=False)


@pytest.fixture
def reuse_task_index(monkeypatch, manager):
    monkeypatch.setattr(tasks, "TaskManager", lambda **_: manager)


def test_loglikelihood_matches_hflm(harness_model, reference):
    pairs = make_requests(
        ("The capital is ", "Paris"),
        ("", "The fox"),
        *(("Answer:", letter) for letter in "ABC"),
        ("Answer", ":A"),
        *(("7" * length, " 123456789") for length in (245, 246, 247, 252, 256, 257, 400)),
        ("7", "8" * 280),
    )
    actual, expected = harness_model.loglikelihood(pairs), reference.loglikelihood(pairs)
    assert [score for score, _ in actual] == pytest.approx(
        [score for score, _ in expected], rel=1e-4
    )
    assert [is_greedy for _, is_greedy in actual] == [is_greedy for _, is_greedy in expected]


def test_loglikelihood_flags_only_greedy_continuation(harness_model, reference):
    context = list(range(40, 294))  # The continuation spans two chunks of logits.
    greedy = reference.model.generate(torch.tensor([context]), max_new_tokens=6)[0, 254:].tolist()
    continuations = (greedy, [greedy[0] + 1, *greedy[1:]], [*greedy[:-1], greedy[-1] + 1])
    actual = harness_model._loglikelihood_tokens(
        [(None, context, continuation) for continuation in continuations]
    )
    assert [is_greedy for _, is_greedy in actual] == [True, False, False]


def test_loglikelihood_rolling_matches_hflm(harness_model, reference):
    texts = make_requests(("The fox 7. " * 90,), ("Paris",))
    assert harness_model.loglikelihood_rolling(texts) == pytest.approx(
        reference.loglikelihood_rolling(texts), rel=1e-4
    )


def test_generate_until_matches_hflm(harness_model, reference):
    (full_text,) = harness_model.generate_until(
        make_requests(("The fox", {"until": [], "max_gen_toks": 12}))
    )
    stop = next(character for character in full_text[3:] if character.isalnum())
    prompts = make_requests(
        *(("The fox", {"until": [until], "max_gen_toks": 12}) for until in ("zzz", stop))
    )
    expected = [full_text, full_text.partition(stop)[0]]
    assert harness_model.generate_until(prompts) == reference.generate_until(prompts) == expected


def test_tasks_command_evaluates_preset_of_jsonl_files(
    tmp_path, model, reference, monkeypatch, run_command
):
    files = [
        write_jsonl(tmp_path / "quiz.jsonl", QUESTIONS),
        write_jsonl(tmp_path / "last_word.jsonl", COMPLETIONS),
    ]
    monkeypatch.setitem(tasks.PRESETS, "both", tuple(map(str, files)))
    output = json.loads(run_command("tasks", model, "both", "--limit=6", "--json"))
    scores = {(row["task"], row["metric"]): SimpleNamespace(**row) for row in output}

    def compute_log_probs(context, continuations):
        pairs = make_requests(*((context, f" {continuation}") for continuation in continuations))
        return [score for score, _ in reference.loglikelihood(pairs)]

    correct_count = 0
    for question in QUESTIONS[:6]:
        log_probs = compute_log_probs(question["query"], question["choices"])
        correct_count += log_probs[question["gold"]] == max(log_probs)
    assert (scores["quiz", "acc"].value, scores["quiz", "acc"].examples) == (correct_count / 6, 6)
    loss = -sum(compute_log_probs(example["context"], ["dog"])[0] for example in COMPLETIONS) / 4
    assert scores["last_word", "perplexity"].value == pytest.approx(math.exp(loss), rel=1e-3)


@pytest.mark.usefixtures("forbid_loading")
def test_long_prompts_are_rejected_unless_truncation_is_requested(model):
    harness_model = HarnessModel(ModelSpec.open(model), None)
    with pytest.raises(OmniQuantError, match=r"1 of 1 prompts need up to 310 .* --seq-len 300"):
        harness_model.generate_until(make_requests(("7" * 290, {"until": [], "max_gen_toks": 20})))
    with pytest.raises(OmniQuantError, match="1 of 2 prompts need up to 301 tokens"):
        harness_model.loglikelihood(make_requests(("7" * 300, "8"), ("7" * 301, "8")))


def test_prompts_within_context_length_are_not_truncated(model, reference, monkeypatch):
    monkeypatch.setattr("omniquant.evaluation.harness.adapter._DEFAULT_ROLLING_SEQ_LEN", 16)
    harness_model = HarnessModel(ModelSpec.open(model, device="cpu"), None)
    prompts = make_requests(("The fox 7. " * 20, {"until": ["zzz"], "max_gen_toks": 6}))
    assert harness_model.generate_until(prompts) == reference.generate_until(prompts)
    pairs = make_requests(("7" * 290, "8"))
    expected = reference.loglikelihood(pairs)[0][0]
    assert harness_model.loglikelihood(pairs)[0][0] == pytest.approx(expected, rel=1e-4)


def test_tasks_baseline_and_chat_template_match_hflm(
    tmp_path, model, checkpoint, reference, run_command
):
    choices = [[*["aa", "bb", "Paris"][n % 3 :], f"c{n}"] for n in range(12)]
    examples = [{"query": f"Q{n}?", "choices": c, "gold": n % 2} for n, c in enumerate(choices)]
    files = [
        write_jsonl(tmp_path / "quiz.jsonl", examples),
        write_jsonl(tmp_path / "last_word.jsonl", COMPLETIONS),
    ]
    argv = ("tasks", checkpoint, *files, "--baseline", model, "--system=Be brief.", "--shots=1")
    scores = {(r["task"], r["metric"]): r for r in json.loads(run_command(*argv, "--json"))}

    def evaluate_reference(harness_model):
        task_dict = tasks.TaskRunner([], files, chat_template=True, shots=1)._task_dict
        for task in task_dict["tasks"].values():
            task.set_fewshot_seed(1234)
        options = {"apply_chat_template": True, "fewshot_as_multiturn": True, "bootstrap_iters": 0}
        return lm_eval.evaluate(harness_model, task_dict, system_instruction="Be brief.", **options)

    quantized = HFLM(str(checkpoint), device="cpu", dtype="float32", logits_cache=False)
    expected, expected_baseline = evaluate_reference(quantized), evaluate_reference(reference)
    prompt, continuation = expected["samples"]["last_word"][0]["arguments"][0]
    assert (prompt.endswith("<|im_start|>assistant\n"), continuation) == (True, "dog")
    for (task, metric), score in scores.items():
        values = [r["results"][task][f"{metric},none"] for r in (expected, expected_baseline)]
        assert [score["value"], score["baseline_value"]] == pytest.approx(values, rel=1e-3)
        assert score["difference"] == score["value"] - score["baseline_value"]
    pairs = zip(expected["samples"]["quiz"], expected_baseline["samples"]["quiz"], strict=True)
    stderr = statistics.stdev(a["acc"] - b["acc"] for a, b in pairs) / math.sqrt(12)
    assert scores["quiz", "acc"]["difference_stderr"] == pytest.approx(stderr)
    assert scores["last_word", "acc"]["stderr"] is None
    output = run_command(*argv, "--limit=2")
    assert output.split()[:6] == ["task", "metric", "value", "baseline", "difference", "examples"]
    assert "Too few independent examples" in output


def test_preset_mean_is_unweighted():
    scores = [
        tasks.TaskScore("piqa", "acc", 0.8, 0.03, 10),
        tasks.TaskScore("piqa", "acc_norm", 0.1, 0.5, 10),
        tasks.TaskScore("boolq", "acc", 0.4, 0.04, 90),
        tasks.TaskScore("mmlu", "acc", 0.1, 0.5, 5),
    ]
    mean, normalized_mean = average_scores("paper", tasks.PRESETS["paper"], scores)
    assert (normalized_mean.metric, normalized_mean.value) == ("acc_norm", pytest.approx(0.25))
    assert (mean.value, mean.stderr, mean.examples) == pytest.approx((0.6, 0.025, 100))


def test_preset_tasks_exist_in_harness(manager):
    assert {"mmlu", *tasks.PRESETS["paper"]} <= set(manager.all_tasks)


@pytest.mark.usefixtures("reuse_task_index")
def test_yaml_task_supports_backends_and_fewshot(tmp_path, checkpoint, run_command):
    examples = write_jsonl(tmp_path / "examples.jsonl", COMPLETIONS)
    # Avoids `load_dataset`, which sends a usage count to a server on each call.
    (tmp_path / "examples.py").write_text(
        "import datasets\n"
        f"def load(**_): return {{'test': datasets.Dataset.from_list({COMPLETIONS})}}\n"
    )
    task = tmp_path / "task.yaml"
    task.write_text(
        "task: mine\ncustom_dataset: !function examples.load\ntest_split: test\n"
        "output_type: loglikelihood\ndoc_to_text: context\ndoc_to_target: ' {{continuation}}'\n"
    )

    def compute_loss(name, **options):
        scores = omniquant.tasks(checkpoint, [name], **options)
        return next(math.log(score.value) for score in scores if score.metric == "perplexity")

    expected = compute_loss(task)
    assert expected == compute_loss(examples)
    assert compute_loss(task, backend="tvm") == pytest.approx(expected, rel=0.01)
    assert compute_loss(task, blockwise=True) == pytest.approx(expected, rel=1e-4)
    assert compute_loss(task, shots=2) != pytest.approx(expected, rel=0.01)
    assert run_command("tasks", checkpoint, task).splitlines()[1].startswith("mine  perplexity")


@pytest.mark.usefixtures("forbid_loading", "reuse_task_index")
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("helaswag", None, "try hellaswag"),
        ("missing.yaml", None, "missing.yaml does not exist"),
        ("bad.yaml", "task: [", "Cannot load the tasks.*bad.yaml.*line"),
        ("empty.jsonl", "", "contains no examples"),
        ("bad.jsonl", '\n{"query": "q", "choices": ["a", "b"], "gold": 2}', "line 2 .*gold is 2"),
        ("bad.jsonl", '{"context": "c", "continuation": " "}', "line 1 .*continuation: String"),
        ("bad.jsonl", '"text"', "line 1 is not a valid example"),
    ],
)
def test_tasks_rejects_invalid_tasks_before_loading(
    tmp_path, monkeypatch, model, name, content, message
):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(OmniQuantError, match=message):
        omniquant.tasks(model, [name])
