import pytest

import omniquant
from omniquant.calibration import data
from omniquant.calibration.execution.overflow import ModelOverflowError
from omniquant.calibration.pipeline import CalibrationLoop

OPTIONS = {"recipe": "gptq", "samples": 2, "seq_len": 8, "device": "cpu"}


@pytest.mark.parametrize(("seed", "expected_generation_count"), [(0, 1), (1, 2)])
def test_overflow_keeps_generated_samples_only_for_equal_inputs(
    narrow_llama, tmp_path, monkeypatch, seed, expected_generation_count
):
    calls, sample_windows, run = [], data.sample_windows, CalibrationLoop.run

    def record_generation(*arguments, **options):
        calls.append(arguments)
        return sample_windows(*arguments, **options)

    def run_and_overflow(loop):
        run(loop)
        raise ModelOverflowError("overflow")

    monkeypatch.setattr(data, "sample_windows", record_generation)
    with monkeypatch.context() as patch:
        patch.setattr(CalibrationLoop, "run", run_and_overflow)
        with pytest.raises(ModelOverflowError):
            omniquant.quantize(narrow_llama, "w4", tmp_path / "out", **OPTIONS)
    actual = omniquant.quantize(narrow_llama, "w4_bf16", tmp_path / "out", seed=seed, **OPTIONS)
    assert len(calls) == expected_generation_count
    expected = omniquant.quantize(narrow_llama, "w4_bf16", tmp_path / "new", seed=seed, **OPTIONS)
    assert actual.manifest == expected.manifest
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "out"]
