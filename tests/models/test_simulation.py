import json
import re

import pytest
import torch
import typer
from transformers import AttentionInterface, AutoModelForCausalLM
from typer.testing import CliRunner

import omniquant
from omniquant.calibration import pipeline
from omniquant.cli.eval import eval as eval_command
from omniquant.compiler.mlc_artifacts import parse_omniquant_scheme
from omniquant.errors import OmniQuantError
from omniquant.evaluation.backends.blockwise import BlockwiseBackend
from omniquant.families import FAMILIES
from omniquant.models.loading import load_model
from omniquant.models.simulation import fake_quantize_per_token, simulate_activation_quantization
from omniquant.scheme import ActivationFormat
from tests.tiny_models import save_modified_copy, save_named_model

CPU = torch.device("cpu")
INPUT_IDS = torch.randint(300, (2, 12), generator=torch.Generator().manual_seed(0))
CALIBRATION_OPTIONS = {"samples": 4, "seq_len": 16, "device": "cpu"}


def fake_quantize_reference(values, bits):
    """The paper's formula, differentiated by autograd."""
    minimum, maximum = values.amin(-1, True).clamp(max=0), values.amax(-1, True).clamp(min=0)
    scale = (maximum - minimum) / (2**bits - 1)
    zero_point = (-minimum / scale).round()
    quantized = ((values / scale).round() + zero_point).clamp(0, 2**bits - 1)
    return (values / scale + (quantized - zero_point - values / scale).detach()) * scale


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_fake_quantize_matches_reference_values_and_gradients(bits):
    torch.manual_seed(bits)
    values, gradient = torch.randn(2, 3, 5, 32)
    values[0] = values[0].abs() + 1
    values[1] = -values[1].abs()
    values.requires_grad_()
    actual, expected = fake_quantize_per_token(values, bits), fake_quantize_reference(values, bits)
    assert (actual - expected).abs().max() < 1e-5
    assert torch.equal(fake_quantize_per_token(values.detach(), bits), actual)
    actual_grad, expected_grad = (
        torch.autograd.grad(output, values, gradient)[0] for output in (actual, expected)
    )
    assert (actual_grad - expected_grad).abs().max() < 1e-4
    assert not fake_quantize_per_token(torch.zeros(1, 4), bits).any()


@pytest.mark.parametrize("name", ["llama-gqa-tied-192", "opt", "falcon-7b"])
@torch.no_grad()
def test_simulate_quantizes_linear_inputs_and_configured_attention(tmp_path, name):
    model, level_counts = (
        AutoModelForCausalLM.from_pretrained(save_named_model(tmp_path, name)),
        [],
    )

    def record_level_counts(*tensors):
        level_counts.extend(max(len(row.unique()) for row in t.flatten(0, -2)) for t in tensors)

    def spy(module, query, key, value, *arguments, **options):
        record_level_counts(query, key, value)
        return AttentionInterface()["sdpa"](module, query, key, value, *arguments, **options)

    AttentionInterface.register("spy", spy)
    model.config._attn_implementation = "spy"
    blocks = model.get_submodule(FAMILIES[model.config.model_type].blocks)
    linears = [module for module in blocks.modules() if isinstance(module, torch.nn.Linear)]
    for linear in linears:
        linear.register_forward_hook(lambda _, inputs, __: record_level_counts(inputs[0]))
    original_logits = model(INPUT_IDS).logits
    level_counts.clear()
    with simulate_activation_quantization(blocks, ActivationFormat(3)):
        model(INPUT_IDS)
    assert level_counts == [8] * (len(linears) + 3 * len(blocks))
    assert torch.equal(model(INPUT_IDS).logits, original_logits)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("sliding_window", [None, 5])
@torch.no_grad()
def test_simulate_softmax_option_quantizes_probabilities(
    tmp_path, monkeypatch, attention, sliding_window
):
    directory = save_named_model(tmp_path, "mistral-wide-heads-96", sliding_window=sliding_window)
    model = AutoModelForCausalLM.from_pretrained(directory, attn_implementation=attention)
    monkeypatch.setattr(
        "omniquant.models.simulation.fake_quantize_per_token", lambda values, _: values
    )
    with simulate_activation_quantization(model.model.layers, ActivationFormat(8, softmax_bits=3)):
        actual = model(INPUT_IDS).logits

    model.set_attn_implementation("eager")
    softmax = torch.nn.functional.softmax
    monkeypatch.setattr(
        torch.nn.functional, "softmax", lambda *a, **k: (7 * softmax(*a, **k)).round() / 7
    )
    assert (actual - model(INPUT_IDS).logits).abs().max() < 1e-4


@pytest.mark.parametrize(
    ("name", "scheme"),
    [("opt", "w4a4"), ("qwen3-moe", "w6a6g32_sym_softmax8"), ("falcon-rw", "w8a4_h16")],
)
def test_calibration_and_backends_simulate_identically(tmp_path, monkeypatch, name, scheme):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    run, pipelines = pipeline.CalibrationLoop.run, []
    monkeypatch.setattr(
        pipeline.CalibrationLoop, "run", lambda self: pipelines.append(self) or run(self)
    )
    source, settings = save_named_model(tmp_path / "float", name), {"clipping_epochs": 2}
    checkpoint = omniquant.quantize(
        source, scheme, tmp_path / "out", recipe="paper", settings=settings, **CALIBRATION_OPTIONS
    )
    (calibration,) = pipelines
    fp_model, input_ids = calibration._fp_model, calibration._input_ids

    def compute_error(hidden_states, directory):
        expected = load_model(directory, torch.float32, CPU).base_model(input_ids).last_hidden_state
        return (
            torch.cat(list(fp_model.iter_head_inputs(hidden_states, CPU))) - expected.flatten(0, 1)
        ).abs()

    with torch.no_grad():
        assert compute_error(calibration._fp_hidden_states, source).max() < 1e-4
        assert compute_error(calibration._quantized_hidden_states, checkpoint.path).max() < 1e-3
        full_model_logits = load_model(checkpoint.path, torch.float32, CPU)(input_ids[:1]).logits[0]
        blockwise_logits = next(BlockwiseBackend(checkpoint.path, CPU).iter_logits([input_ids[0]]))
        assert (blockwise_logits - full_model_logits).abs().max() < 1e-4
        monkeypatch.setattr(
            "omniquant.models.simulation.fake_quantize_per_token", lambda values, _: values
        )
        assert compute_error(calibration._quantized_hidden_states, checkpoint.path).max() > 0.05


@pytest.mark.parametrize("name", ["mixtral", "falcon-7b"])
def test_eval_and_report_label_simulated_results(tmp_path, name):
    source, settings = save_named_model(tmp_path / "float", name), {"clipping_epochs": 0}
    directory = omniquant.quantize(
        source, "w6a6", tmp_path / "out", recipe="paper", settings=settings, **CALIBRATION_OPTIONS
    ).path
    app = typer.Typer()
    app.command()(eval_command)

    def run_eval(model, *flags):
        argv = [str(model), "--data=self", "--windows=2", "--seq-len=8", *flags]
        return CliRunner().invoke(app, argv, catch_exceptions=False).stdout

    assert "simulated" in run_eval(directory)
    assert [json.loads(run_eval(m, "--json"))["simulated"] for m in (directory, source)] == [
        True,
        False,
    ]

    page = tmp_path / "report.html"
    omniquant.report(directory, page, baseline=source, windows=2, seq_len=8, max_tokens=1)
    assert "w6a6, simulated, recipe paper" in page.read_text()
    model_card = (directory / "README.md").read_text()
    assert "--set clipping_epochs=0" in model_card
    assert "mlc_llm" not in model_card


def test_let_scales_and_shifts_each_reduce_outlier_error(tmp_path):
    def add_outliers(tensors):
        for norm, linear_pattern in (
            ("self_attn_layer_norm", "[qkv]_proj"),
            ("0.final_layer_norm", "fc1"),
        ):
            for name, tensor in tensors.items():
                if name.endswith(f"{norm}.weight"):
                    tensor[::16] *= 10
                elif name.endswith(f"{norm}.bias"):
                    tensor[::16] += 100
                elif re.search(f"{linear_pattern}.weight", name):
                    tensor[:, ::16] /= 100

    without_outliers = save_named_model(tmp_path / "original", "opt", num_hidden_layers=1)
    source = save_modified_copy(without_outliers, tmp_path / "float", add_outliers)

    def calibrate(name, **settings):
        settings |= {"clipping_epochs": 8, "transform_rate": 0.05}
        options = {"recipe": "paper", "settings": settings, "samples": 8, "seq_len": 32}
        return (
            omniquant.quantize(source, "w8a4", tmp_path / name, **options).manifest.blocks[0].errors
        )

    scale_errors = calibrate("scales", shifts=False, transform_start="ones")
    assert scale_errors["clipping"] < 0.5 * calibrate("none", transform_sites="none")["clipping"]
    assert calibrate("shifts", transform_start="ones")["start"] < 0.5 * scale_errors["start"]


def test_plugin_rejects_simulated_scheme():
    with pytest.raises(OmniQuantError, match="w4a8 is simulated only"):
        parse_omniquant_scheme("omniquant_w4a8")
