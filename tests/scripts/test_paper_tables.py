import json
from dataclasses import fields
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

import omniquant
from omniquant.evaluation.task_scores import TaskScore, average_scores
from scripts.paper_results import FULL_PRECISION
from scripts.paper_tables import Experiment, main
from tests.tiny_models import save_named_model


def test_paper_tables_prints_measured_and_published_results(tmp_path):
    pytest.importorskip("lm_eval")
    model = save_named_model(tmp_path / "Llama-7B-hf", "opt")
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over rivers. " * 30)
    example = {"query": "The capital of France is", "choices": [" Paris", " a fox"], "gold": 0}
    (task := tmp_path / "capitals.jsonl").write_text(json.dumps(example))
    app = typer.Typer()
    app.command()(main)
    argv = [model, "-o", tmp_path / "out", "-q", "W3A16g128", "-q", "w4a4", "--task", task]
    argv += ["--data", text, "--calibration-data", text, "--samples", 2, "--seq-len", 16]
    result = CliRunner().invoke(app, [*map(str, argv), "--windows=2", "--set=clipping_epochs=1"])
    assert result.exit_code == 0, result.output

    lines = [line for line in result.stdout.splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    cells = {(row[0], row[1]): row[2:] for row in rows}
    evaluation = omniquant.eval(tmp_path / "out" / "w4a4-paper", text, windows=2, seq_len=16)
    assert cells["Scheme", "Recipe"] == ["Perplexity", "capitals"]
    assert cells["w4a4", "paper"][0] == f"{evaluation.perplexity:,.2f} (11.26)"
    assert cells["w4a4", "smoothquant"][1] in ("0.00", "100.00")
    assert cells["w3g128", "gptq"][0].endswith("(6.55)")
    assert "(" not in cells["w3g128", "rtn"][0]


def test_paper_tables_compares_acc_norm_with_published_accuracy(monkeypatch):
    values = {("hellaswag", "acc"): 0.56, ("hellaswag", "acc_norm"): 0.73, ("boolq", "acc"): 0.7}
    scores = [TaskScore(*key, value, None, 10) for key, value in values.items()]
    scores += average_scores("paper", ["hellaswag", "boolq"], scores)
    fake_package = SimpleNamespace(
        eval=lambda *_, **__: SimpleNamespace(perplexity=5.0), tasks=lambda *_, **__: scores
    )
    monkeypatch.setattr("scripts.paper_tables.omniquant", fake_package)
    options = dict.fromkeys(field.name for field in fields(Experiment)) | {"published": "llama-7b"}
    cells = Experiment(**options)._measure_row(FULL_PRECISION, ["paper"])
    assert [cells[column] for column in ("hellaswag", "boolq", "Mean")] == [
        "73.00 (73.00)",
        "70.00 (73.08)",
        "71.50 (64.09)",
    ]
