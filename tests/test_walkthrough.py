"""Runs the commands of docs/walkthrough.md, up to the step that needs MLC-LLM."""

import json
import re
import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

from typer.testing import CliRunner

from omniquant.calibration.recipes import RECIPES
from omniquant.checkpoint import Checkpoint
from omniquant.cli import app
from omniquant.testing import save_tiny_model
from tests.publishing.mock_hub import serve_mock_hub

PAGE = (Path(__file__).parents[1] / "docs" / "walkthrough.md").read_text(encoding="utf-8")
# With these, only chat compiles a model. The tests of report cover its default backend.
EXTRA_OPTIONS = {"report": ["--backend", "torch", "--no-speed", "--max-tokens", "2"]}


def extract_code_lines(markdown, language):
    blocks = re.findall(rf"^```{language}\n(.*?)^```", markdown, re.DOTALL | re.MULTILINE)
    return "".join(blocks).splitlines()


def write_conversations(path, count):
    """Writes variations of the page's example."""
    (example,) = extract_code_lines(PAGE, "json")
    path.write_text("".join(f"{example.replace('river', f'river {i}')}\n" for i in range(count)))


def run_commands(lines, model):
    """Runs each line, and returns the standard output of each subcommand's last run."""
    outputs = {}
    for line in lines:
        program, *arguments = shlex.split(line.replace("$MODEL", shlex.quote(str(model))))
        if program == "omniquant":
            arguments += EXTRA_OPTIONS.get(arguments[0], [])
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert result.exit_code == 0, result.output
            outputs[arguments[0]] = result.stdout
        else:
            assert program in ("head", "tail") or program.startswith("MODEL=")
            subprocess.run(line, shell=True, check=True)
    return outputs


def test_walkthrough_publishes_evaluated_checkpoint(tmp_path, monkeypatch):
    recipe = RECIPES["fast"]
    assert f"draws {recipe.samples * recipe.seq_len:,} tokens" in PAGE
    monkeypatch.setitem(RECIPES, "fast", replace(recipe, samples=8, seq_len=128))
    monkeypatch.chdir(tmp_path)
    model = save_tiny_model(tmp_path / "fine-tuned", "llama")
    write_conversations(tmp_path / "chats.jsonl", 64)

    with serve_mock_hub() as hub:
        outputs = run_commands(extract_code_lines(PAGE.partition("## 7.")[0], "bash"), model)

    assert list(outputs) == ["plan", "quantize", "chat", "eval", "report", "push"]
    checkpoint = Checkpoint.open(tmp_path / "my-model")
    assert f"-q {checkpoint.scheme} " in outputs["plan"].splitlines()[-1]
    assert checkpoint.manifest.data.source == "calibration.jsonl"
    assert outputs["chat"].strip()
    assert "assistant's tokens" in outputs["eval"]
    assert "held-out.jsonl" in (tmp_path / "report.html").read_text(encoding="utf-8")
    repository = hub.repositories["OWNER/my-model"]
    assert repository.private
    for name in checkpoint.manifest.files:
        assert repository.files[name] == (checkpoint.path / name).read_bytes()
    assert json.loads(repository.files["omniquant.json"])["model"] == "fine-tuned"
    assert b"held-out.jsonl" in repository.files["README.md"]
    assert not any(str(tmp_path).encode() in content for content in repository.files.values())
