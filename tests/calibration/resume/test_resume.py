import json
import random
import resource
import shutil
import signal
from contextlib import contextmanager
from functools import partial

import pytest

import omniquant
from omniquant.calibration import data, pipeline
from omniquant.calibration.algorithms.distillation import DistillationLoss
from omniquant.calibration.training import trainer
from omniquant.checkpoint import Checkpoint
from omniquant.checkpoint.staging import StagingArea
from omniquant.checkpoint.writer import CheckpointWriter
from omniquant.errors import OmniQuantError
from omniquant.text import decoding
from tests.calibration.helpers import hash_files
from tests.calibration.subprocesses import QuantizeProcess, kill_after, kill_at_disk_event
from tests.tiny_models import save_modified_copy

OPTIONS = {"scheme": "w3g32", "recipe": "default", "samples": 4, "seq_len": 8, "device": "cpu"}


@pytest.fixture(scope="module")
def reference_directory(narrow_llama, tmp_path_factory):
    """The output of an uninterrupted run with ``OPTIONS``."""
    output = tmp_path_factory.mktemp("reference") / "out"
    return omniquant.quantize(narrow_llama, output=output, **OPTIONS).path


@pytest.fixture
def arguments(narrow_llama, tmp_path):
    return OPTIONS | {"model": narrow_llama, "output": tmp_path / "runs" / "out"}


@contextmanager
def record_calls(owner, name, interrupt_index=None):
    """Yields the arguments of each call of a function. Raises SIGINT before ``interrupt_index``."""
    original, calls = getattr(owner, name), []

    def record_call(*args, **kwargs):
        if len(calls) == interrupt_index:
            signal.raise_signal(signal.SIGINT)
        calls.append(args)
        return original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, record_call)
        yield calls


def run_until_interrupted(arguments, owner=pipeline, name="run_stages", call_index=2):
    with record_calls(owner, name, call_index), pytest.raises(KeyboardInterrupt):
        omniquant.quantize(**arguments)


def run_to_completion(arguments):
    """Returns the indices of the blocks that the run calibrated."""
    with record_calls(pipeline, "run_stages") as calls:
        omniquant.quantize(**arguments)
    assert list(arguments["output"].parent.iterdir()) == [arguments["output"]]
    return [block_index for block_index, *_ in calls]


def test_resume_after_twenty_random_kills_gives_identical_files(arguments):
    output, rng = arguments["output"], random.Random(0)
    metrics = QuantizeProcess(arguments).wait_for_metrics()
    expected = hash_files(output)
    event_indices = rng.sample(range(len(metrics["disk_events"])), 12)
    kills = [partial(kill_at_disk_event, index, output.parent) for index in event_indices]
    kills += [
        partial(kill_after, rng.uniform(0.05, 0.7) * metrics["cpu_seconds"]) for _ in range(8)
    ]

    signals = []
    for kill in kills:
        shutil.rmtree(output.parent)
        exit_code = QuantizeProcess(arguments, kill).wait_for_exit()
        # A run can be faster than the measured one and finish before its timer. Halve the delay.
        while exit_code == 0 and kill.func is kill_after:
            shutil.rmtree(output.parent)
            kill = partial(kill_after, kill.args[0] / 2)
            exit_code = QuantizeProcess(arguments, kill).wait_for_exit()
        signals.append(-exit_code)
        assert not output.exists() or hash_files(output) == expected
        QuantizeProcess(arguments).wait_for_metrics()
        assert hash_files(output) == expected, kill
        assert list(output.parent.iterdir()) == [output]
    assert set(signals) == {signal.SIGKILL, signal.SIGXFSZ, signal.SIGPROF}


def test_resume_after_ctrl_c_skips_finished_blocks(arguments, reference_directory, capsys):
    run_until_interrupted(arguments)
    assert "Interrupted; run the same command to resume" in capsys.readouterr().err
    with pytest.raises(OmniQuantError, match=r"no checkpoint"):
        Checkpoint.open(StagingArea.from_output_directory(arguments["output"]).result_directory)

    assert run_to_completion(arguments) == [2]
    messages = capsys.readouterr().err
    assert "Resuming after 2 of 3 blocks" in messages
    assert "Sampling" not in messages
    assert all(block.summary for block in Checkpoint.open(arguments["output"]).manifest.blocks)
    assert hash_files(arguments["output"]) == hash_files(reference_directory)


def test_resume_keeps_finished_batches_of_generated_samples(arguments, monkeypatch, tmp_path):
    monkeypatch.setattr(decoding, "_MAX_BATCH", 1)
    reference = omniquant.quantize(**arguments | {"output": tmp_path / "reference"})
    run_until_interrupted(arguments, data, "sample_windows", 3)
    with record_calls(data, "sample_windows") as calls:
        assert omniquant.quantize(**arguments).manifest == reference.manifest
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("snapshot", "min_interval", "remaining_steps"),
    [("intact", 4, 2), ("intact", 1, 3), ("truncated", 4, 6)],
)
def test_distillation_resumes_from_its_last_snapshot(
    arguments, text_file, monkeypatch, tmp_path, snapshot, min_interval, remaining_steps
):
    """The epoch has six steps, and is validated at most twice."""
    monkeypatch.setattr(trainer, "_MIN_VALIDATION_INTERVAL", min_interval)
    settings = {"step_tokens": 160, "distillation_epochs": 1, "distillation_rate": 0.01}
    arguments |= {"recipe": "gptq", "samples": 32, "seq_len": 32, "settings": settings}
    arguments["data"] = text_file
    reference = omniquant.quantize(**arguments | {"output": tmp_path / "reference"})
    assert reference.manifest.distillation.after < reference.manifest.distillation.before
    run_until_interrupted(arguments, DistillationLoss, "compute_loss", 5)
    if snapshot == "truncated":
        path = (
            StagingArea.from_output_directory(arguments["output"]).directory
            / "training.safetensors"
        )
        path.write_bytes(path.read_bytes()[:-9])
    with record_calls(DistillationLoss, "compute_loss") as steps:
        assert run_to_completion(arguments) == []
    assert len(steps) == remaining_steps
    assert hash_files(arguments["output"]) == hash_files(reference.path)


def test_resume_after_full_disk_repeats_only_the_current_block(arguments, reference_directory):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    original = CheckpointWriter.write_shard

    def write_with_size_limit(writer, name, *tensors):
        if name == "block-001":
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            return original(writer, name, *tensors)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckpointWriter, "write_shard", write_with_size_limit)
        with pytest.raises(OmniQuantError, match="disk space and run the same command to resume"):
            omniquant.quantize(**arguments)
    assert run_to_completion(arguments) == [1, 2]
    assert hash_files(arguments["output"]) == hash_files(reference_directory)


def test_resume_recalibrates_a_zeroed_block_file(arguments, reference_directory):
    run_until_interrupted(arguments)
    shard = (
        StagingArea.from_output_directory(arguments["output"]).directory
        / "undistilled/model-block-001.safetensors"
    )
    shard.write_bytes(bytes(shard.stat().st_size))
    assert run_to_completion(arguments) == [1, 2]
    assert hash_files(arguments["output"]) == hash_files(reference_directory)


def test_resume_rejects_a_damaged_journal(arguments):
    run_until_interrupted(arguments, call_index=0)
    (StagingArea.from_output_directory(arguments["output"]).directory / "journal.json").write_text(
        "{"
    )
    with pytest.raises(OmniQuantError, match=r"journal\.json is damaged; delete"):
        omniquant.quantize(**arguments)


@pytest.mark.parametrize("is_finished", [False, True])
def test_resume_rejects_changed_inputs_and_keeps_finished_work(
    arguments, text_file, tmp_path, is_finished
):
    model = arguments["model"]
    arguments["data"] = text_file
    if is_finished:
        omniquant.quantize(**arguments)
    else:
        run_until_interrupted(arguments)

    finetuned_model = save_modified_copy(
        model, tmp_path / "finetuned", lambda tensors: tensors["lm_head.weight"][7, 3].add_(1)
    )
    config_path = shutil.copytree(model, tmp_path / "reconfigured") / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"rms_norm_eps": 0.1}))
    edited_text = tmp_path / text_file.name
    edited_text.write_text(text_file.read_text().replace("e", "a"))
    for change, mismatch in [
        ({"scheme": "w4g32"}, r"scheme \(w3g32, not w4g32\)"),
        ({"recipe": "gptq"}, "--recipe"),
        ({"samples": 5}, "--samples"),
        ({"seq_len": 9}, "--seq-len"),
        ({"seed": 1}, "--seed"),
        ({"data": "self"}, "text"),
        ({"data": edited_text}, "text"),
        ({"model": finetuned_model}, "model"),
        ({"model": config_path.parent}, "model"),
    ]:
        with pytest.raises(OmniQuantError, match=f"differs in its {mismatch}"):
            omniquant.quantize(**arguments | change)
    with pytest.raises(OmniQuantError, match="There is no file"):
        omniquant.quantize(**arguments | {"data": "absent.txt"})

    moved_model = shutil.copytree(model, tmp_path / "moved")
    assert run_to_completion(arguments | {"model": moved_model}) == ([] if is_finished else [2])


def test_finished_run_is_verified_and_not_rewritten(arguments, reference_directory, capsys):
    output = shutil.copytree(reference_directory, arguments["output"])
    mtimes = {file: file.stat().st_mtime_ns for file in output.iterdir()}
    assert run_to_completion(arguments) == []
    assert "is already finished" in capsys.readouterr().err
    assert {file: file.stat().st_mtime_ns for file in output.iterdir()} == mtimes

    shard = output / "model-block-000.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    with pytest.raises(OmniQuantError, match="was altered"):
        omniquant.quantize(**arguments)
