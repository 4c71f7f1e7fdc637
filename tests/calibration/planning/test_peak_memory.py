"""Measures the peak resident memory of subprocesses in which everything possible is offloaded."""

import pytest

from omniquant.testing import save_tiny_model
from tests.calibration.subprocesses import QuantizeProcess, force_offloading


def measure_peak_mib(model, output, **options):
    arguments = {"model": model, "scheme": "w3g128", "output": output, "device": "cpu"} | options
    return QuantizeProcess(arguments, force_offloading).wait_for_metrics()["peak_mib"]


@pytest.mark.parametrize(
    ("hidden_size", "settings", "max_growth_mib"),
    [
        # The 18 additional blocks hold 21 MiB.
        (128, {"code_epochs": 1, "distillation_epochs": 0}, 7),
        # Here they hold 50 MiB. Distillation keeps each block's scales and its autograd graph.
        (256, {"code_epochs": 0, "compensate": False}, 12),
    ],
    ids=["blocks", "distillation"],
)
def test_peak_memory_is_flat_from_2_to_20_blocks(tmp_path, hidden_size, settings, max_growth_mib):
    shape = {"hidden_size": hidden_size, "intermediate_size": hidden_size, "head_dim": 32}
    shape |= {"num_attention_heads": 16, "num_key_value_heads": 16}
    shallow_mib, deep_mib = (
        measure_peak_mib(
            save_tiny_model(tmp_path / f"fp{depth}", "llama", num_hidden_layers=depth, **shape),
            tmp_path / f"out{depth}",
            settings=settings,
            samples=2,
            seq_len=4,
        )
        for depth in (2, 20)
    )
    assert deep_mib - shallow_mib < max_growth_mib


def test_peak_memory_is_flat_from_8_to_80_samples(tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 1}
    model = save_tiny_model(tmp_path / "fp_model", "llama", **shape)
    (text_path := tmp_path / "text.txt").write_text(" the capital of France" * 11000)
    settings = {"self_share": 0, "code_epochs": 0.5, "distillation_epochs": 0.5}
    options = {"data": text_path, "seq_len": 512, "settings": settings}
    small_mib, large_mib = (
        measure_peak_mib(model, tmp_path / str(num_samples), samples=num_samples, **options)
        for num_samples in (8, 80)
    )
    # The hidden states of the 72 additional samples hold 144 MiB.
    assert large_mib - small_mib < 48
