"""``mlc_llm chat``, ``mlc_llm serve`` and ``MLCEngine``."""

import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.mlc_plugin.commands import (
    CPU,
    compile_for_cpu,
    convert_checkpoint,
    edit_json,
    needs_mlc,
    run_mlc_subprocess,
)
from tests.mlc_plugin.reference import compute_log_probabilities, make_input_ids

pytestmark = needs_mlc
CHAT_INPUT = (
    "/set temperature=0;max_tokens=12\nWhat is the capital of France?\nAnd then?\n/stats\n/exit\n"
)


def test_chat_jit_library_gives_same_output_as_compiled_library(
    converted, library, tmp_path, monkeypatch
):
    def run_chat(*options):
        arguments = ("chat", converted, "--device", CPU, *options)
        result = run_mlc_subprocess(*arguments, stdin=CHAT_INPUT, MLC_LLM_HOME=str(tmp_path))
        assert result.returncode == 0, result.stderr
        replies, stats, _ = result.stdout.partition("You can use the following")[2].partition(
            "prefill:"
        )
        assert stats
        return replies

    monkeypatch.chdir(library.parent)
    assert run_chat() == run_chat("--model-lib", library.name)
    assert len(list(tmp_path.glob("model_lib/*.so"))) == 1


def test_jit_key_depends_on_sources_and_architecture(converted_copy, get_jit_path, monkeypatch):
    paths = [get_jit_path(converted_copy, CPU), get_jit_path(converted_copy, CPU)]
    monkeypatch.setattr(
        "mlc_plugin.patches.jit.compute_source_digest", lambda *_packages: "upgraded"
    )
    paths.append(get_jit_path(converted_copy, CPU))
    edit_json(
        converted_copy / "mlc-chat-config.json",
        lambda config: config["model_config"]["omniquant_architecture"].update(mlp_bias=True),
    )
    paths.append(get_jit_path(converted_copy, CPU))
    assert paths[0] == paths[1]
    assert len(set(paths)) == 3


def test_engine_sets_tvm_thread_count(converted, library, monkeypatch):
    from mlc_llm import MLCEngine

    environment = {}
    monkeypatch.setattr("omniquant.utils.resources.os.environ", environment)
    MLCEngine(str(converted), device=CPU, model_lib=str(library), mode="interactive").terminate()
    assert int(environment["TVM_NUM_THREADS"]) >= 1


def test_concurrent_requests_with_shared_prefix_match_pytorch(checkpoint, converted, library):
    """With the engine's defaults, which fork cached sequences and mix prefill with decoding."""
    from mlc_llm.protocol.debug_protocol import DebugConfig
    from mlc_llm.protocol.generation_config import GenerationConfig
    from mlc_llm.serve import EngineConfig, TokenData
    from mlc_llm.serve.sync_engine import SyncMLCEngine

    def collect_outputs(outputs):
        for request, (delta,) in (output.unpack() for output in outputs):
            replies[int(request)] += delta.delta_token_ids

    input_ids, max_tokens = make_input_ids(checkpoint, 200).tolist(), 24
    prompts = [input_ids[:40] + input_ids[20 * index + 40 :][: index + 1] for index in range(8)]
    replies = [[] for _ in prompts]
    engine = SyncMLCEngine(
        str(converted),
        CPU,
        model_lib=str(library),
        engine_config=EngineConfig(max_num_sequence=8),
        request_stream_callback=collect_outputs,
    )
    greedy = GenerationConfig(
        temperature=0, max_tokens=max_tokens, debug_config=DebugConfig(ignore_eos=True)
    )
    for step in range(4 * max_tokens):
        if step < len(prompts):
            engine.add_request(engine.create_request(str(step), TokenData(prompts[step]), greedy))
        engine.step()

    for prompt, reply in zip(prompts, replies, strict=True):
        assert len(reply) >= max_tokens - 1
        # The engine masks the ids beyond the tokenizer's 300.
        expected = compute_log_probabilities(checkpoint, prompt + reply)[len(prompt) - 1 : -1, :300]
        log_probability_gap = expected.max(-1).values - expected[range(len(reply)), reply]
        assert log_probability_gap.max() < 0.3


@pytest.fixture
def served_model(checkpoint, tmp_path):
    """All prompts fit one prefill chunk, because splitting a prompt changes its rounding."""
    return convert_checkpoint(checkpoint, tmp_path / "model", "--prefill-chunk-size", 2048)


@pytest.fixture
def client(served_model, tmp_path):
    openai = pytest.importorskip("openai")
    library = compile_for_cpu(served_model)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = ["--device", CPU, "--model-lib", library, "--overrides", "max_num_sequence=8"]
    # The defaults of both split attention depending on other requests, which changes rounding.
    options += ["--prefix-cache-mode", "disable", "--prefill-mode", "chunked"]
    command = [
        "-m",
        "mlc_llm",
        "serve",
        served_model,
        *options,
        "--host",
        "127.0.0.1",
        "--port",
        port,
    ]
    log = tmp_path / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, *map(str, command)], stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 180
        while "Uvicorn running" not in log.read_text():
            assert server.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    finally:
        server.kill()
        server.wait()


def test_server_concurrent_streams_match_sequential_requests(client, served_model):
    def send_request(question, **options):
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(
            model=str(served_model), messages=messages, temperature=0, max_tokens=48, **options
        )

    def stream_reply(question):
        chunks = send_request(question, stream=True)
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)

    questions = [f"{index}: " + "The quick brown fox. " * index for index in range(8)]
    with ThreadPoolExecutor(8) as pool:
        concurrent_replies = list(pool.map(stream_reply, questions))
    sequential_replies = [
        send_request(question).choices[0].message.content for question in questions
    ]
    assert concurrent_replies == sequential_replies
    assert len(set(sequential_replies)) == 8
