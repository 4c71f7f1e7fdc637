import base64
import json
import re
import shlex
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.numpy import load_file, save_file

import omniquant
from omniquant.checkpoint import Checkpoint
from omniquant.checkpoint.manifest import REPACKED
from omniquant.errors import OmniQuantError
from omniquant.evaluation.report import evaluator
from omniquant.evaluation.report import report as report_module
from omniquant.evaluation.report.rendering import render_card_section, render_page
from omniquant.evaluation.report.verdict import build_verdict, rate_metrics
from omniquant.evaluation.results import TokenMetrics
from omniquant.evaluation.task_scores import TaskScore
from omniquant.models import load_model, load_tokenizer
from omniquant.models.lazy_weights import LazyWeights
from omniquant.testing import save_tiny_model

# Contains HTML, Markdown, LaTeX and Jinja syntax, none of which may be interpreted.
MARKUP_TEXT = "<img src=x onerror=alert(1)> [a](b) ``` | $\\frac$ & {{ 7 }}"
VERSION_1 = Path(__file__).parents[2] / "checkpoint" / "version1"
SHORT_REPORT_OPTIONS = {"windows": 2, "seq_len": 8, "max_tokens": 1, "speed": False}


class ParsedPage(HTMLParser):
    """Collects the URLs and text nodes of an HTML document."""

    def __init__(self, html):
        super().__init__()
        self.links, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("report")


@pytest.fixture(scope="module")
def report_data(directory, model, checkpoint, data):
    calibrated = directory / MARKUP_TEXT
    omniquant.quantize(model, "w3g64", calibrated, data=data, recipe="fast", samples=8, seq_len=64)
    edited = shutil.copytree(checkpoint, directory / "rtn")
    (edited / "README.md").write_text("User content.")
    (directory / "questions.txt").write_text(MARKUP_TEXT)
    bench, measurements = evaluator.bench, []

    def bench_unless_baseline(source, device):
        if source == model:
            raise OmniQuantError("fp16 needs more memory.")
        if not measurements:  # Both checkpoints have the same scheme, so one benchmark suffices.
            measurements.extend(bench(source, device=device, repeats=1))
        return measurements

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluator, "bench", bench_unless_baseline)
        return omniquant.report(
            [calibrated, edited],
            directory / "report.html",
            baseline=model,
            data=data,
            windows=8,
            seq_len=16,
            questions=directory / "questions.txt",
            max_tokens=4,
        )


def test_report_metrics_match_eval_and_bench(report_data, directory, model, checkpoint, data):
    calibrated, rtn = report_data.checkpoints
    expected = omniquant.eval(
        checkpoint, data, windows=8, seq_len=16, baseline=model, backend="tvm"
    )
    assert calibrated.rtn_quality.evaluation == rtn.quality.evaluation == expected
    assert calibrated.quality.evaluation.kl < expected.kl
    assert calibrated.weight_bytes == calibrated.speed.weight_bytes
    assert report_data.float_model.speed is None
    texts = ParsedPage((directory / "report.html").read_text()).texts
    assert f"{expected.kl:.3f} ± {expected.kl_stderr:.3f}" in texts
    assert f"{calibrated.speed.decode_tok_s:,.1f}" in texts


def test_channel_absmax_reflects_let_scales(report_data, model):
    calibrated, name = report_data.checkpoints[0], "model.layers.0.input_layernorm.weight"
    scales = LazyWeights(model)[name].numpy() / calibrated.checkpoint.tensor(name)
    ratios = report_data.float_model.channel_absmax[0]["qkv"] / calibrated.channel_absmax[0]["qkv"]
    assert np.corrcoef(scales, ratios)[0, 1] > 0.8


def test_rendering_is_self_contained_and_escapes_user_text(report_data):
    result = report_data.checkpoints[0]
    (comparison,) = result.ranked_questions
    answer = replace(comparison.exchanges[0].answer, text=f"```\n{MARKUP_TEXT}")
    comparison = replace(
        comparison,
        context=[{"role": MARKUP_TEXT, "content": MARKUP_TEXT}],
        exchanges=[replace(comparison.exchanges[0], answer=answer)],
    )
    quality = replace(result.quality, answers=[answer.text])
    result = replace(result, quality=quality, ranked_questions=[comparison])
    report_data = replace(
        report_data,
        data=MARKUP_TEXT,
        has_builtin_questions=True,
        checkpoints=[result, report_data.checkpoints[1]],
    )
    page = ParsedPage(render_page(report_data))
    assert {MARKUP_TEXT, f"```\n{MARKUP_TEXT}", f"Calibration of {MARKUP_TEXT}"} <= set(page.texts)
    assert any(f"tokens of\n{MARKUP_TEXT}." in text for text in page.texts)
    assert len(page.links) == 1 + 8  # The rtn checkpoint has no charts of its own.
    for link in page.links:
        image = base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"), validate=True)
        assert ElementTree.fromstring(image).tag.endswith("svg")

    card = ParsedPage(MarkdownIt().enable("table").render(render_card_section(report_data, result)))
    assert card.links == []
    assert f"{MARKUP_TEXT} (w3g64, recipe fast)" in card.texts
    card_text = (result.checkpoint.path / "README.md").read_text()
    card = ParsedPage(MarkdownIt().enable("table").render(card_text))
    assert card.links == []
    assert MARKUP_TEXT in card.texts


def test_report_omits_local_paths_and_preserves_user_card(report_data, directory):
    for file in (directory / "report.html", directory / MARKUP_TEXT / "README.md"):
        assert str(directory.parent) not in file.read_text()
    assert (directory / "rtn" / "README.md").read_text() == "User content."
    Checkpoint.open(directory / MARKUP_TEXT).verify()


def test_report_commands_reproduce_results(
    report_data, directory, tmp_path, model, data, monkeypatch, run_command
):
    monkeypatch.chdir(tmp_path)
    for source in (model, data, directory / "questions.txt"):
        (tmp_path / source.name).symlink_to(source)
    for result in report_data.checkpoints:
        run_command(*shlex.split(result.quantize_command)[1:])
    shutil.copy(directory / "report.html", tmp_path)
    rendered_data = []
    monkeypatch.setattr(
        report_module, "render_page", lambda rendered: rendered_data.append(rendered) or "new"
    )
    run_command(*shlex.split(report_data.report_command)[1:], "--no-speed")
    assert rendered_data[0].checkpoints[0].quality == report_data.checkpoints[0].quality
    assert (tmp_path / "report.html").read_text().startswith("new")


@pytest.mark.parametrize(
    ("manifest_fields", "chart_count"),
    [({}, 7), ({"recipe": REPACKED, "blocks": [], "data": None}, 1)],
    ids=["version1", "repacked"],
)
def test_report_without_summaries_shows_only_recorded_internals(
    tmp_path, data, manifest_fields, chart_count
):
    checkpoint = shutil.copytree(VERSION_1, tmp_path / "checkpoint")
    manifest_path = checkpoint / "omniquant.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | manifest_fields))
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "vocab_size": 301}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    baseline = save_tiny_model(tmp_path / "fp_model", "qwen2", **sizes, **heads)
    output = tmp_path / "report.html"
    report_data = omniquant.report(
        checkpoint, output, baseline=baseline, data=data, backend="torch", **SHORT_REPORT_OPTIONS
    )
    assert report_data.checkpoints[0].clipping is None
    page = ParsedPage(output.read_text())
    assert len(page.links) == chart_count
    assert not any("clip" in text.lower() for text in page.texts)
    assert any(text.startswith("No checksum confirms") for text in page.texts)
    assert {"Round-to-nearest", "Worst answers", "Reproduce"} <= set(page.texts)
    assert (checkpoint / "README.md").is_file()


@pytest.mark.parametrize(
    ("overrides", "backend", "expected_command"),
    [
        ({"hidden_act": "relu"}, None, "this checkpoint is not deployable"),
        # The built-in runtime supports this activation, but MLC-LLM's Llama does not.
        ({"hidden_act": "gelu_pytorch_tanh"}, "torch", "omniquant chat .\n```"),
    ],
    ids=["pytorch-only", "runtime-only"],
)
def test_report_offers_only_commands_that_support_the_model(
    tmp_path, data, overrides, backend, expected_command
):
    baseline = save_tiny_model(tmp_path / "fp_model", "llama", **overrides)
    checkpoint = omniquant.quantize(baseline, "w4g32", tmp_path / "out", recipe="rtn").path
    options = {"baseline": baseline, "data": data, "backend": backend, **SHORT_REPORT_OPTIONS}
    assert omniquant.report(checkpoint, tmp_path / "report.html", **options).backend == "torch"
    card = (checkpoint / "README.md").read_text()
    assert expected_command in card
    assert ("is that of its files" in card) == ("not deployable" in expected_command)
    assert "mlc_llm" not in card
    assert "mlc-llm" not in card


@pytest.fixture(scope="module")
def chat_report(tmp_path_factory, model, checkpoint, chats):
    """The data, the page and the card of an rtn checkpoint on conversations."""
    directory = tmp_path_factory.mktemp("chat_report")
    copy = shutil.copytree(checkpoint, directory / "rtn")
    questions = [{"turns": [f"Private {n}?", "Why?"][: 1 + n % 2]} for n in range(4)]
    (directory / "questions.jsonl").write_text("\n".join(map(json.dumps, questions)))
    report_data = omniquant.report(
        copy,
        directory / "report.html",
        baseline=model,
        data=chats,
        questions=directory / "questions.jsonl",
        max_tokens=3,
        speed=False,
        backend="torch",
    )
    return report_data, (directory / "report.html").read_text(), (copy / "README.md").read_text()


def test_report_opens_with_verdict_and_omits_what_did_not_happen(chat_report):
    report_data, page, card = chat_report
    headline = build_verdict(report_data, report_data.checkpoints[0]).headline
    headings = re.findall("<h2>(.*?)</h2>", page)
    assert headings == [headline, "Size and quality", "Worst answers", "Reproduce"]
    assert "tok/s" not in page + card
    assert "with OmniQuant" not in card
    assert [str(reference.scheme) for reference in report_data.checkpoints[0].references] == [
        "w4g32"
    ]


def test_report_shows_worst_answers_beside_baseline(chat_report, model, checkpoint, chats):
    report_data, page, _ = chat_report
    (result,) = report_data.checkpoints
    expected = omniquant.eval(checkpoint, chats, baseline=model)
    assert result.quality.metrics == expected.assistant
    assert {(c.location, c.exchanges[0].prompt) for c in result.worst_conversations} == {
        (case.location, case.prompt) for case in expected.worst[:3]
    }
    reference, tokenizer = load_model(model, torch.float32, "cpu"), load_tokenizer(model)
    for comparison in (result.worst_conversations[0], result.ranked_questions[0]):
        exchange = comparison.exchanges[0]
        messages = [*comparison.context, {"role": "user", "content": exchange.prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        output_ids = reference.generate(torch.tensor([ids]), max_new_tokens=3)[0, len(ids) :]
        assert exchange.baseline_answer.token_ids == output_ids.tolist()
        assert exchange.answer.prompt_ids == ids
        assert exchange.prompt in page
    kls = [comparison.kl for comparison in result.ranked_questions]
    assert kls == sorted(kls, reverse=True)
    assert sorted(len(c.exchanges) for c in result.ranked_questions) == [1, 1, 2, 2]


def test_model_card_omits_users_conversations_and_questions(chat_report):
    _, _, card = chat_report
    assert "9 conversations" in card
    assert not re.search("Secret|Private|And then|Sample answers", card)


@pytest.mark.parametrize(
    ("kl", "stderr", "expected"),
    [
        (0.001, 0.0001, "Practically the same"),
        (0.05, 0.005, "Close to"),
        (0.07, 0.005, "Measurably changed"),
        (0.5, 0.01, "Substantially changed"),
        (1.5, 0.2, "Substantially changed"),
        (2.0, 0.1, "Badly degraded"),
        (0.001, None, "Too little data"),
    ],
)
def test_verdict_uses_upper_bound_of_kl(kl, stderr, expected):
    metrics = TokenMetrics(9.0, None, 100, 8, kl=kl, kl_stderr=stderr)
    assert rate_metrics(metrics)[1].startswith(expected)


@pytest.mark.parametrize(
    ("difference", "higher_is_better", "is_loss"),
    [(-0.1, True, True), (-0.03, True, False), (0.1, True, False), (0.1, False, True)],
)
def test_verdict_is_not_good_after_significant_task_loss(
    chat_report, difference, higher_is_better, is_loss
):
    report_data, (result,) = chat_report[0], chat_report[0].checkpoints
    score = TaskScore(
        "quiz", "m", 0.5, 0.1, 50, False, 0.6, 0.1, difference, 0.02, higher_is_better
    )
    metrics = replace(result.quality.metrics, kl=0.01, kl_stderr=0.001)
    quality = replace(
        result.quality, evaluation=replace(result.quality.evaluation, assistant=metrics)
    )
    verdict = build_verdict(report_data, replace(result, quality=quality, task_scores=[score]))
    assert verdict.level == ("caution" if is_loss else "good")


def test_verdict_flags_evaluation_on_calibration_file(report_data):
    calibrated, rtn = (build_verdict(report_data, result) for result in report_data.checkpoints)
    assert any("held-out" in caveat for caveat in calibrated.caveats)
    assert not any("held-out" in caveat for caveat in rtn.caveats)


def test_report_task_scores_match_tasks(tmp_path, model, checkpoint, data):
    pytest.importorskip("lm_eval")
    task = tmp_path / "last_word.jsonl"
    task.write_text(json.dumps({"context": "The fox", "continuation": "jumps"}))
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    options = {"baseline": model, "chat_template": True, "backend": "torch"}
    output = tmp_path / "report.html"
    report_data = omniquant.report(
        copy, output, data=data, tasks=[task], **options, **SHORT_REPORT_OPTIONS
    )
    expected = omniquant.tasks(copy, [task], **options)
    assert report_data.checkpoints[0].task_scores == expected
    assert "--task last_word.jsonl --chat-template" in report_data.report_command
    for file in (output, copy / "README.md"):
        assert f"{expected[0].difference:+,.3f}" in file.read_text()


def test_report_rejects_other_model_with_source_name(
    tmp_path, model, checkpoint, data, monkeypatch
):
    other = shutil.copytree(model, tmp_path / model.name)
    tensors = load_file(other / "model.safetensors")
    tensors["model.norm.weight"] = 2 * tensors["model.norm.weight"]
    save_file(tensors, other / "model.safetensors", {"format": "pt"})
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    options = {"data": data, "backend": "torch", **SHORT_REPORT_OPTIONS}
    for baseline in (None, other):
        with pytest.raises(OmniQuantError, match="was not quantized from"):
            omniquant.report(copy, "report.html", baseline=baseline, **options)
    assert not (copy / "README.md").exists()

    omniquant.report(copy, "report.html", verify_baseline=False, **options)
    assert "No checksum confirms" in (copy / "README.md").read_text()

    manifest = json.loads((copy / "omniquant.json").read_text())
    (copy / "omniquant.json").write_text(json.dumps(manifest | {"model_sha256": None}))
    with pytest.raises(OmniQuantError, match="pass it as --baseline"):
        omniquant.report(copy, "report.html", **options)


@pytest.mark.usefixtures("report_data", "forbid_loading")
def test_report_rejects_invalid_options_before_loading(tmp_path, directory, model, checkpoint):
    edited = tmp_path / "edited.html"
    edited.write_text((directory / "report.html").read_text().replace("<h1>", "<h1>My "))
    other = save_tiny_model(tmp_path / "other", "qwen2")
    for options, message in [
        ({"output": edited}, "not an unedited report"),
        ({"output": tmp_path / "missing" / "page.html"}, "Cannot write to"),
        ({"checkpoints": model}, "holds a float model"),
        ({"limit": 5}, "add a --task"),
        ({"baseline": None}, "pass it as --baseline"),
        ({"baseline": checkpoint}, "is quantized"),
        ({"baseline": other}, "have different architectures"),
    ]:
        defaults = {"checkpoints": checkpoint, "output": tmp_path / "page.html", "baseline": model}
        with pytest.raises(OmniQuantError, match=message):
            omniquant.report(**defaults | options)
