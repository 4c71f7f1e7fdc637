"""Runs a hybrid model's library on the emulated device: ``DIRECTORY LIBRARY RESULTS.pickle``."""

import pickle
import sys
from pathlib import Path

import numpy as np

from tests.emulation.device import install_device
from tests.mlc_plugin.logits import CompiledModel
from tests.tvm_schedules.decode_scenario import Phase, count_launches
from tvm_schedules.versions import tvm_core


def main(directory, library, results_path):
    device, rng = install_device(), np.random.default_rng(0)
    model = CompiledModel(directory, library, tvm_core.cuda())
    token_ids, phases = {0: [], 1: []}, []

    def run_steps(function, sequence_ids, length, step_count=1):
        steps = []
        for _ in range(step_count):
            chunks = rng.integers(300, size=(len(sequence_ids), length))
            arguments = function, chunks.ravel(), sequence_ids
            steps.append(count_launches(device, model.forward, *arguments))
            for sequence_id, chunk in zip(sequence_ids, chunks, strict=True):
                token_ids[sequence_id] = token_ids[sequence_id] + chunk.tolist()
        logits, launches = zip(*steps, strict=True)
        for row, sequence_id in enumerate(sequence_ids):
            name = f"{function} of sequence {sequence_id} in {sequence_ids}"
            # The first step of a batch size captures its graph.
            phase = Phase(name, token_ids[sequence_id], np.stack(logits)[:, row], launches[1:])
            phases.append(phase)

    model.call_states("add_sequence", 1)
    run_steps("batch_prefill", [0, 1], 14)
    # Each graph is replayed for other state slots than it was captured with.
    for sequence_ids, step_count in (([0], 40), ([1], 3), ([0, 1], 3), ([1, 0], 3)):
        run_steps("batch_decode", sequence_ids, 1, step_count)
    Path(results_path).write_bytes(pickle.dumps(phases))


if __name__ == "__main__":
    main(*sys.argv[1:])
