"""Two ranks on gloo, over the loopback interface."""

import signal
import socket
from functools import partial

import pytest
import torch

import omniquant
from omniquant.calibration.distributed import ProcessGroup
from omniquant.checkpoint import Checkpoint
from omniquant.models.loading import load_model
from tests.calibration.helpers import compute_kl_divergence, hash_files
from tests.calibration.subprocesses import QuantizeProcess, configure_failing_rank, configure_rank

# An odd number of samples, so that the shards differ in size.
OPTIONS = {"scheme": "w3g32", "recipe": "default", "samples": 33, "seq_len": 32, "device": "cpu"}


def start_two_ranks(arguments, configure_main_rank=configure_rank):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return [
        QuantizeProcess(arguments, partial(configure, rank, 2, port))
        for rank, configure in enumerate((configure_main_rank, configure_rank))
    ]


@pytest.fixture(scope="module")
def two_rank_checkpoint(narrow_llama, tmp_path_factory):
    output = tmp_path_factory.mktemp("two_ranks") / "out"
    processes = start_two_ranks(OPTIONS | {"model": narrow_llama, "output": output})
    main_metrics, worker_metrics = (process.wait_for_metrics() for process in processes)
    assert main_metrics["disk_events"]
    assert not worker_metrics["disk_events"]
    return Checkpoint.open(output)


@torch.no_grad()
def test_two_ranks_match_single_rank_quality(narrow_llama, two_rank_checkpoint, tmp_path):
    input_ids = torch.randint(300, (32, 32), generator=torch.Generator().manual_seed(0))
    expected_logits = load_model(narrow_llama, torch.float32, "cpu")(input_ids).logits

    def compute_kl(checkpoint):
        logits = load_model(checkpoint.path, torch.float32, "cpu")(input_ids).logits
        return compute_kl_divergence(expected_logits, logits)

    baselines = [
        omniquant.quantize(narrow_llama, output=tmp_path / str(seed), seed=seed, **OPTIONS)
        for seed in range(4)
    ]
    baseline_kls = torch.stack([compute_kl(checkpoint) for checkpoint in baselines])
    assert abs(compute_kl(two_rank_checkpoint) - baseline_kls.mean()) < 3 * baseline_kls.std()
    manifest = two_rank_checkpoint.manifest
    assert (manifest.data.samples, manifest.data.seq_len) == (33, 32)
    assert all(block.kept in ("compensation", "codes") for block in manifest.blocks)


def test_two_ranks_resume_after_one_is_killed(narrow_llama, two_rank_checkpoint, tmp_path):
    arguments = OPTIONS | {"model": narrow_llama, "output": tmp_path / "out"}
    main, worker = start_two_ranks(
        arguments, partial(configure_failing_rank, "model-block-002.safetensors")
    )
    assert main.wait_for_exit() == -signal.SIGKILL
    assert worker.wait_for_exit() == 1
    assert [process.wait_for_exit() for process in start_two_ranks(arguments)] == [0, 0]
    assert hash_files(arguments["output"]) == hash_files(two_rank_checkpoint.path)


def test_local_shards_partition_the_samples():
    samples = torch.arange(11)
    shards = [ProcessGroup(rank=rank, world_size=4).get_local_shard(samples) for rank in range(4)]
    assert torch.equal(torch.cat(shards), samples)
