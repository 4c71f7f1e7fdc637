"""``--opt`` and ``MLC_MULTI_ARCH``, in ``mlc_llm compile`` and in the JIT."""

import logging

import pytest

from mlc_plugin.compile_options import OPT_ARGUMENT
from omniquant.errors import OmniQuantError
from omniquant.testing import save_tiny_model
from tests.mlc_plugin.commands import (
    A100,
    CPU,
    compile_with_builder,
    get_mlc_error,
    lower_module,
    make_config_arguments,
    needs_mlc,
    run_mlc,
)

pytestmark = needs_mlc
O2_WITHOUT_FLASHINFER = "flashinfer=0;cublas_gemm=1;cudagraph=1;cutlass=1"


@pytest.fixture
def make_config(tmp_path):
    """A function that returns a directory with a chat config. Compiling needs no weights."""

    def make(family="llama", **overrides):
        model = save_tiny_model(tmp_path / "model", family, **{"num_hidden_layers": 1} | overrides)
        run_mlc("gen_config", *make_config_arguments(model, "omniquant_w3g128", tmp_path / "out"))
        return tmp_path / "out"

    return make


class _StopCompilationError(Exception):
    """Ends a compilation before its slow passes, and carries MLC-LLM's ``CompileArgs``."""


def compile_with_opt_argument(directory, device, build, opt):
    """Passes the text of ``opt`` on to the plugin, as the command line does."""
    token = OPT_ARGUMENT.set(opt)
    try:
        return compile_with_builder(directory, device, build, opt)
    finally:
        OPT_ARGUMENT.reset(token)


def get_compile_arguments(directory, opt="O2", device=A100):
    """Returns the ``CompileArgs`` that MLC-LLM compiles with."""

    def stop_compilation(_module, arguments, _pipeline):
        raise _StopCompilationError(arguments)

    with pytest.raises(_StopCompilationError) as error_info:
        compile_with_opt_argument(directory, device, stop_compilation, opt)
    return error_info.value.args[0]


def get_flags(directory, opt="O2", device=A100):
    return get_compile_arguments(directory, opt, device).opt


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_flashinfer_is_used_only_if_named(head_dim, make_config):
    directory = make_config(head_dim=head_dim)
    for opt, expected in {
        "O2": False,
        "cudagraph=1": False,
        "cudagraph=1;flashinfer=1": True,
    }.items():
        flags = get_flags(directory, opt)
        assert (flags.flashinfer, flags.cudagraph) == (expected, True)


@pytest.mark.parametrize(
    ("family", "overrides", "reason"),
    [
        ("llama", {"head_dim": 32}, "head_dim 32"),
        ("phi3", {"hidden_size": 384}, "head_dim 96"),
        (
            "gemma3_text",
            {"head_dim": 64, "sliding_window": 19, "num_hidden_layers": 6},
            "sliding window of 19",
        ),
        ("gemma2", {"head_dim": 64}, "soft-capped"),
    ],
)
def test_flashinfer_is_disabled_by_default_and_rejected_if_explicit(
    family, overrides, reason, make_config, get_jit_path
):
    directory = make_config(family, **overrides)
    flags = get_flags(directory)
    assert (flags.flashinfer, flags.cudagraph) == (False, True)
    options = ("--device", A100, "--opt", "cudagraph=1;flashinfer=1", "-o", directory / "a100.so")
    assert reason in get_mlc_error("compile", directory, *options)

    default_path = get_jit_path(directory, "cuda:0")
    assert default_path == get_jit_path(directory, "cuda:0", opt=O2_WITHOUT_FLASHINFER)
    with pytest.raises(OmniQuantError, match=reason):
        get_jit_path(directory, "cuda:0", opt="flashinfer=1")
    get_jit_path(directory, CPU, opt="flashinfer=1")  # MLC-LLM ignores the flag on a CPU.


def test_flashinfer_limits_context_to_uniform_window(make_config):
    directory = make_config("mistral", head_dim=64, sliding_window=48)
    arguments = get_compile_arguments(directory, "flashinfer=1")
    assert (arguments.opt.flashinfer, arguments.overrides.context_window_size) == (True, 48)


def test_explicit_options_are_honoured(make_config, get_jit_path):
    directory, expected = (
        make_config(head_dim=64),
        {
            "O0": (False, False),
            "flashinfer=1;cudagraph=1": (True, True),
            "flashinfer=1;cudagraph=0": (True, False),
        },
    )
    actual = {opt: get_flags(directory, opt) for opt in expected}
    assert {opt: (flags.flashinfer, flags.cudagraph) for opt, flags in actual.items()} == expected
    assert len({get_jit_path(directory, "cuda:0", opt=opt) for opt in [*expected, "O2"]}) == 4


def test_compiling_for_cpu_does_not_modify_presets(converted):
    assert not get_flags(converted, device=CPU).cudagraph
    assert get_flags(converted).cudagraph


def test_pipeline_requests_flashinfer_cache_and_keeps_stock_decode(make_config, caplog):
    with caplog.at_level(logging.INFO):
        module = compile_with_opt_argument(
            make_config(head_dim=64), A100, lower_module, "flashinfer=1"
        )
    names = {name.name_hint for name in module.functions}
    assert "create_tir_paged_kv_cache" in names
    assert "create_flashinfer_paged_kv_cache" in names or "FlashInfer PagedKVCache" in caplog.text
    assert "omniquant_prepare_decode" not in names


def test_multi_arch_below_sm_80_is_rejected(converted, tmp_path, monkeypatch):
    monkeypatch.setattr("mlc_llm.support.auto_target.MLC_MULTI_ARCH", "80,90a")
    assert get_flags(converted).cudagraph
    monkeypatch.setattr("mlc_llm.support.auto_target.MLC_MULTI_ARCH", "75,80,90a")
    message = get_mlc_error("compile", converted, "--device", A100, "-o", tmp_path / "a100.so")
    assert "MLC_MULTI_ARCH includes sm_75" in message
