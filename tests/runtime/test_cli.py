"""The commands of the built-in runtime, through the command line."""

import json
import subprocess
import sys

import pytest

import omniquant
from omniquant import Scheme
from omniquant.benchmark.model_presets import MODEL_PRESETS
from omniquant.cli import main
from omniquant.runtime.decoder import Decoder

REPORT_SLOW_IMPORTS = """
import atexit, sys
modules = {"torch", "transformers", "prompt_toolkit"}
atexit.register(lambda: print("loaded:", sorted(modules & set(sys.modules)), file=sys.stderr))
"""


def run_cli(*arguments, prelude="", stdin=""):
    code = f"{prelude}\nfrom omniquant.cli import main\nmain()"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True)


def block_imports(*modules):
    return f"import sys; sys.modules.update(dict.fromkeys({modules}))"


def test_help_loads_neither_torch_nor_tvm():
    result = run_cli("--help", prelude=block_imports("torch", "tvm", "transformers"))
    assert all(name in result.stdout for name in ("quantize", "chat", "eval", "bench", "compile"))


def test_chat_prints_only_answers_to_standard_output(checkpoint):
    omniquant.chat(checkpoint, "Hello", max_tokens=1)  # Fills the cache.
    options = ("chat", checkpoint, "--max-tokens", 5, "--system", "Be brief.")
    single_turn = run_cli(*options, "--prompt", "Hello", prelude=REPORT_SLOW_IMPORTS)
    assert "tok/s" in single_turn.stderr
    assert "loaded: []" in single_turn.stderr
    assert "tok/s" not in single_turn.stdout
    assert (
        run_cli(*options, stdin="Hello\n\n/reset\nHello\n/exit\nHello\n").stdout
        == 2 * single_turn.stdout
    )


def test_bench_times_a_checkpoint_and_random_weights(checkpoint):
    result = run_cli("bench", checkpoint, "-q", "W3G128", "-q", "fp16", "--tokens", 4, "--json")
    quantized, unquantized = json.loads(result.stdout)
    assert (quantized["scheme"], unquantized["scheme"]) == ("w3g128", "fp16")
    assert 4.3 < unquantized["weight_bytes"] / quantized["weight_bytes"] < 16 / 3
    for measurement in (quantized, unquantized):
        assert measurement["running_bytes"] > measurement["weight_bytes"]
        assert min(measurement["decode_tok_s"], measurement["prefill_tok_s"]) > 0


def test_llama_3_at_three_bits_is_smaller_than_upstream_q3f16():
    assert Decoder(MODEL_PRESETS["llama-3-8b"], Scheme.parse("w3g128")).weight_bytes < 3.37 * 2**30


def test_chat_without_tvm_prints_an_installation_hint():
    result = run_cli("chat", ".", "--prompt", "Hi", prelude=block_imports("tvm"))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "pip install" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chat", "no such path", "--prompt", "Hi"], "There is no directory"),
        (["bench"], "either a model or a --shape"),
        (["bench", "--shape", "gpt-9"], "Unknown shape"),
        (["bench", "--shape", "llama-7b", "--repeats", "0"], "--repeats must be at least 1"),
        (["bench", "--shape", "llama-7b", "-q", "w5g128"], "w5g128 is simulated only"),
        (["bench", "--shape", "llama-65b", "--tokens", "100000000"], "GiB and the device has"),
    ],
)
def test_invalid_arguments_print_one_error_line(arguments, message, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["omniquant", *arguments])
    with pytest.raises(SystemExit) as exit_info:
        main()
    # For a string, Python prints it to standard error and exits with status 1.
    (error_line,) = exit_info.value.code.splitlines()
    assert message in error_line
    assert capfd.readouterr() == ("", "")
