"""Conversations on the emulated device, for both runtimes, and the checks of their results."""

from dataclasses import dataclass, field

import numpy as np
import tvm_ffi

MAX_MEAN_KL = 0.005
MAX_OTHER_LAUNCHES = 4


@dataclass
class Phase:
    """The logits of a sequence's last tokens, and the launches of each decode step among them."""

    name: str
    token_ids: list[int]
    logits: np.ndarray
    launches: list["StepLaunches"] = field(default_factory=list)


@dataclass(frozen=True)
class StepLaunches:
    graph_count: int
    replayed_kernels: list[str]
    other_count: int


def get_builtin(name):
    return tvm_ffi.get_global_func(f"vm.builtin.{name}")


def count_launches(device, function, *arguments):
    """Returns the result of ``function`` and its ``StepLaunches`` on the emulated ``device``."""
    device.take_activity()
    result, activity = function(*arguments), device.take_activity()
    replayed = [launch.kernel for graph in activity.graph_launches for launch in graph]
    graph_count, other_count = len(activity.graph_launches), len(activity.direct_launches)
    return result, StepLaunches(graph_count, replayed, other_count)


def run_conversations(device, engine, cache, vocab_size, step_count):
    """Returns the phases of ``step_count`` decode steps in all, after prompts of several sizes.

    ``engine`` has the methods of ``Engine`` for the sequence 0 of ``cache``.
    """
    rng, token_ids, phases = np.random.default_rng(0), [], []

    def sample_tokens(count):
        token_ids.extend(rng.integers(vocab_size, size=count).tolist())
        return token_ids[-count:]

    def prefill(count):
        logits = engine.compute_logits(sample_tokens(count))
        phases.append(Phase(f"prompt of {count}", token_ids.copy(), logits))

    def decode(name, share):
        steps = [
            count_launches(device, engine.compute_next_logits, [token_id])
            for token_id in sample_tokens(round(share * step_count))
        ]
        logits, launches = zip(*steps, strict=True)
        phases.append(Phase(name, token_ids.copy(), np.stack(logits), list(launches)))

    def truncate(length):
        engine.truncate(length)
        del token_ids[length:]

    # Past 128 tokens, attention has a second split.
    for count in (70, 9, 3) if step_count >= 100 else (70, 9, 45):
        prefill(count)
    decode("first conversation", 0.4)
    # A prefix cache keeps the old sequence, and forks it inside a page.
    get_builtin("kv_state_fork_sequence")(cache, 0, 1, -1)
    truncate(61)
    prefill(2)
    decode("after a fork", 0.3)
    truncate(len(token_ids) - 3)
    decode("after a pop", 0.1)
    truncate(32)
    decode("after a pop into the shared prefix", 0.1)
    truncate(0)
    decode("second conversation", 0.1)
    del phases[3].launches[0]  # This step captured the graph.
    return phases


def assert_phases_match_pytorch(phases, checkpoint):
    """Checks each phase alone, so that a long one cannot hide an error in a short one."""
    # The process with the emulated device needs neither import.
    import torch

    from omniquant.models.loading import load_model

    model = load_model(checkpoint.path, torch.float32, "cpu")
    for phase in phases:
        with torch.no_grad():
            expected = model(torch.tensor([phase.token_ids])).logits[0, -len(phase.logits) :]
        expected, actual = expected.log_softmax(-1), torch.tensor(phase.logits).log_softmax(-1)
        kl = (expected.exp() * (expected - actual)).sum(-1)
        print(f"{phase.name}: {len(kl)} tokens, mean KL {kl.mean():.2g}, maximum {kl.max():.2g}")
        assert kl.mean() < MAX_MEAN_KL, phase.name
        assert kl.max() < 10 * MAX_MEAN_KL, phase.name


def assert_steps_are_one_graph(phases, architecture):
    """Also checks for five kernels a layer, unless the block has experts or extra norms."""
    steps = [step for phase in phases for step in phase.launches]
    assert {step.graph_count for step in steps} == {1}
    assert max(step.other_count for step in steps) <= MAX_OTHER_LAUNCHES
    if not architecture.num_experts and architecture.norms == "before":
        for step in steps:
            once_per_step = ("omniquant_prepare", "omniquant_embedding")
            kernels = [name for name in step.replayed_kernels if not name.startswith(once_per_step)]
            assert len(kernels) == 5 * architecture.num_layers, kernels
            assert len(step.replayed_kernels) - len(kernels) <= len(once_per_step)
