import json
import threading
from http.server import HTTPServer
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import omniquant
from omniquant.cli import app
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.testing import save_tiny_model
from tests.evaluation.mock_judge import KEY, MockJudgeHandler


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A text file whose name would be parsed as rich markup if it were not escaped."""
    path = tmp_path_factory.mktemp("data") / "[bold]text.txt"
    path.write_text(" ".join(f"The fox number {n * n} jumps over the dog." for n in range(60)))
    return path


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    """Nine conversations of different lengths. The odd ones have two replies."""
    path = tmp_path_factory.mktemp("data") / "chats.jsonl"
    with path.open("w") as file:
        for n in range(9):
            texts = [f"Secret {n}?", "The fox jumps." * (1 + n % 3), "And then?", f"Paris {n}."]
            roles = ["user", "assistant"] * (1 + n % 2)
            messages = [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]
            print(json.dumps({"messages": messages}), file=file)
    return path


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=300)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory, model):
    output_directory = tmp_path_factory.mktemp("checkpoint") / "w3"
    omniquant.quantize(model, "w3g64", output_directory, recipe="rtn")
    return output_directory


@pytest.fixture
def judge(monkeypatch):
    """A mock judge. Its ``delays`` are the seconds that the client would have slept."""
    monkeypatch.setenv("OMNIQUANT_JUDGE_KEY", KEY)
    with HTTPServer(("127.0.0.1", 0), MockJudgeHandler) as server:
        server.received_requests, server.url = [], f"http://127.0.0.1:{server.server_port}/v1/"
        server.received_bodies, server.delays = [], []
        clock = SimpleNamespace(sleep=server.delays.append)
        monkeypatch.setattr("omniquant.evaluation.judge.time", clock)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def forbid_loading(monkeypatch):
    monkeypatch.setattr(ModelSpec, "load", lambda *_: pytest.fail("weights were loaded"))


@pytest.fixture
def run_command():
    """Runs the command line in this process, and returns its standard output."""

    def invoke_cli(*argv):
        return CliRunner().invoke(app, list(map(str, argv)), catch_exceptions=False).stdout

    return invoke_cli
