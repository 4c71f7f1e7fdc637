import json
import sys

import pytest

import omniquant
from omniquant.benchmark.model_presets import MODEL_PRESETS
from omniquant.benchmark.worker import Measurement
from omniquant.compiler.weight_formats import parse_scheme
from omniquant.runtime.decoder import Decoder
from omniquant.utils.subprocess_rpc import SubprocessError
from scripts.table3 import __main__ as table3
from scripts.table3 import cases, paper


@pytest.mark.parametrize(("shape", "scheme"), paper.RESULTS)
def test_weights_are_no_larger_than_in_the_paper(shape, scheme):
    actual_gib = Decoder(MODEL_PRESETS[shape], parse_scheme(scheme)).weight_bytes / paper.GIB
    assert actual_gib <= paper.RESULTS[shape, scheme].weight_gib


def run_table3(monkeypatch, output_directory, device_name, *flags):
    def fake_bench(shape, schemes, **_):
        sizes = {"weight_bytes": 3 * paper.GIB, "running_bytes": 4 * paper.GIB}
        speeds = {"decode_tok_s": 123, "prefill_tok_s": 1, "first_token_s": 0.5}
        return [Measurement(scheme=schemes[0], device=device_name, **sizes, **speeds)]

    monkeypatch.setattr(omniquant, "bench", fake_bench)
    monkeypatch.setattr(cases, "get_free_bytes", lambda device: 80 * paper.GIB)
    monkeypatch.setattr(
        sys, "argv", ["table3", "-o", str(output_directory), "--device", "cpu", *flags]
    )
    try:
        table3.main()
    except SystemExit as exit_request:
        if exit_request.code:
            raise
    return " ".join((output_directory / "table3.md").read_text().split())


def test_table3_reports_published_results_and_cases_that_do_not_fit(monkeypatch, tmp_path):
    text = run_table3(
        monkeypatch, tmp_path, "H100", "--shape", "llama-65b", "-q", "fp16", "-q", "w3g128"
    )
    assert "(another GPU)" in text
    assert "| fp16 | embedded | does not fit" in text
    assert "| 3.00 | 4.00 | 123.0 | 500.0 | 27.0 / 35.1 / 15.2 |" in text
    rows = json.loads((tmp_path / "table3.json").read_text())["cells"]
    assert [row["paper"] and row["paper"]["decode_tok_s"] for row in rows] == [None, 15.2]
    assert (tmp_path / "table3.png").read_bytes().startswith(b"\x89PNG")


def test_table3_recognizes_the_papers_gpu(monkeypatch, tmp_path):
    flags = ["--shape", "llama-7b", "-q", "w2g128"]
    assert "another GPU" not in run_table3(monkeypatch, tmp_path, "NVIDIA A100-SXM4-80GB", *flags)


@pytest.mark.parametrize(
    "flags",
    [["--shape", "llama-7b", "--shape", "gpt"], ["-q", "w9"], ["--mlc", "llama-7b", "none"]],
)
def test_table3_rejects_invalid_names_before_measuring(monkeypatch, tmp_path, flags):
    with pytest.raises(SystemExit, match="error: "):
        run_table3(monkeypatch, tmp_path, "H100", *flags)
    assert not list(tmp_path.iterdir())


def test_mlc_option_takes_two_or_three_values(monkeypatch, tmp_path):
    (model := tmp_path / "mlc model").mkdir()
    (model / "mlc-chat-config.json").write_text('{"quantization": "q4f16_1"}')
    jobs = []

    def fail_with_out_of_memory(script, job_json, executable):
        jobs.append(json.loads(job_json))
        raise SubprocessError("CUDA: out of memory")

    monkeypatch.setattr(cases, "run_python", fail_with_out_of_memory)
    flags = ["--mlc", "llama-7b", str(model), "--mlc", "llama-7b", str(model), "model.so"]
    text = run_table3(monkeypatch, tmp_path, "H100", *flags, "--shape", "llama-7b", "-q", "fp16")
    assert [job["model_directory"] for job in jobs] == [str(model)] * 2
    assert [job["library"] for job in jobs] == [None, "model.so"]
    assert text.count("| q4f16_1 | MLC-LLM | does not fit") == 2
