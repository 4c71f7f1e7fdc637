"""``quantize -q mixed`` from end to end."""

import pytest
import torch
import typer
from typer.testing import CliRunner

import omniquant
from omniquant.calibration import pipeline
from omniquant.calibration.config import build_calibration_config
from omniquant.calibration.distributed import CPU
from omniquant.calibration.mixed import selection
from omniquant.calibration.planning.placement import AvailableMemory, PlacementPlan
from omniquant.checkpoint import Checkpoint
from omniquant.checkpoint.served_size import count_weight_bytes
from omniquant.cli.quantize import quantize as quantize_command
from omniquant.errors import OmniQuantError
from omniquant.models.loading import load_model
from tests.calibration.helpers import compute_kl_divergence, hash_files
from tests.calibration.test_distributed import start_two_ranks
from tests.tiny_models import save_modified_copy

OPTIONS = {"scheme": "mixed", "max_size": 21000, "recipe": "fast", "device": "cpu"}
OPTIONS |= {"samples": 12, "seq_len": 16}
SENSITIVE_LAYER = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def uneven_llama(narrow_llama, tmp_path_factory):
    """A model in which one MLP adds much more to the residual stream than all other layers."""

    def scale_outputs(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensor *= 2 if name.startswith(SENSITIVE_LAYER) else 1 / 16

    directory = tmp_path_factory.mktemp("uneven") / "model"
    return save_modified_copy(narrow_llama, directory, scale_outputs)


@pytest.fixture(scope="module")
def checkpoint(uneven_llama, tmp_path_factory):
    return omniquant.quantize(uneven_llama, output=tmp_path_factory.mktemp("mixed"), **OPTIONS)


@torch.no_grad()
def test_mixed_beats_one_width_at_the_same_size(uneven_llama, tmp_path):
    options = OPTIONS | {"scheme": "w3g32_h16", "max_size": None}
    uniform = omniquant.quantize(uneven_llama, output=tmp_path / "uniform", **options)
    max_size = count_weight_bytes(uniform.architecture, uniform.scheme)
    options |= {"scheme": "mixed_h16", "max_size": max_size}
    mixed = omniquant.quantize(uneven_llama, output=tmp_path / "mixed", **options)
    assert count_weight_bytes(mixed.architecture, mixed.scheme) <= max_size
    assert mixed.matrix(SENSITIVE_LAYER).bits >= 6
    input_ids = torch.randint(300, (16, 16), generator=torch.Generator().manual_seed(0))
    expected_logits, uniform_logits, mixed_logits = (
        load_model(directory, torch.float32, "cpu")(input_ids).logits
        for directory in (uneven_llama, uniform.path, mixed.path)
    )
    uniform_kl = compute_kl_divergence(expected_logits, uniform_logits)
    assert compute_kl_divergence(expected_logits, mixed_logits) < 0.5 * uniform_kl


def test_resumed_run_does_not_select_again(uneven_llama, checkpoint, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    arguments = OPTIONS | {"model": uneven_llama, "output": tmp_path / "out"}
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "run_stages", interrupt)
        with pytest.raises(KeyboardInterrupt):
            omniquant.quantize(**arguments)
    monkeypatch.setattr(selection, "BackwardPass", None)
    for _ in ("unfinished", "finished"):
        with pytest.raises(OmniQuantError, match=r"--max-size \(21000, not 22000\)"):
            omniquant.quantize(**arguments | {"max_size": "22KB"})
        with pytest.raises(OmniQuantError, match=r"pinned layers .*o_proj=2"):
            omniquant.quantize(**arguments, settings={"o_proj": 2})
        assert hash_files(omniquant.quantize(**arguments).path) == hash_files(checkpoint.path)


def test_selected_scheme_is_reusable_without_text(uneven_llama, checkpoint, tmp_path):
    rounded = omniquant.quantize(uneven_llama, checkpoint.scheme, tmp_path / "out", recipe="rtn")
    assert rounded.scheme == checkpoint.scheme
    formats = dict.fromkeys(checkpoint.manifest.layer_formats, "w4g32")
    other_scheme = omniquant.Scheme.parse("mixed", formats)
    with pytest.raises(OmniQuantError, match="differs in its layer formats"):
        omniquant.quantize(uneven_llama, other_scheme, tmp_path / "out", recipe="rtn")


@pytest.mark.parametrize("recipe_options", [["default"], ["paper", "--set=clipping_epochs=1"]])
def test_command_applies_pins_and_prints_the_selection(narrow_llama, tmp_path, recipe_options):
    app, output = typer.Typer(), tmp_path / "out"
    app.command()(quantize_command)
    argv = [str(narrow_llama), "-q", "mixed", "--max-size", "30KB", "-o", str(output)]
    argv += ["--samples=2", "--seq-len=8", "--set", "layers.2.*=W8", "--set", "lm_head=2"]
    result = CliRunner().invoke(app, [*argv, "--recipe", *recipe_options])
    assert result.stdout.startswith(f"Wrote {output}: mixed, ")
    assert "1 x w2g32" in next(line for line in result.stderr.splitlines() if "lm_head" in line)
    checkpoint = Checkpoint.open(output)
    assert checkpoint.matrix("lm_head").bits == 2
    assert checkpoint.matrix("model.layers.2.self_attn.k_proj").bits == 8
    assert count_weight_bytes(checkpoint.architecture, checkpoint.scheme) <= 30000
    assert checkpoint.manifest.max_size == 30000


def test_two_ranks_select_one_scheme(uneven_llama, tmp_path):
    processes = start_two_ranks(OPTIONS | {"model": uneven_llama, "output": tmp_path / "out"})
    # Each rank also checks that its blocks equal the other's.
    assert [process.wait_for_exit() for process in processes] == [0, 0]
    checkpoint = Checkpoint.open(tmp_path / "out")
    assert checkpoint.matrix(SENSITIVE_LAYER).bits >= 4
    assert count_weight_bytes(checkpoint.architecture, checkpoint.scheme) <= OPTIONS["max_size"]


def test_plan_counts_the_stored_block_inputs(narrow_llama):
    config = build_calibration_config(narrow_llama, "mixed", "gptq", 600, 512, 0, max_size="1MB")
    # The float32 hidden states of 16,384 tokens, before and after each of three blocks.
    size_bytes = 4 * 32 * 16384 * 4
    PlacementPlan(config, False, CPU, 1, AvailableMemory(2**34, 2**34, size_bytes)).check_capacity()
    plan = PlacementPlan(config, False, CPU, 1, AvailableMemory(2**34, 2**34, size_bytes - 1))
    with pytest.raises(OmniQuantError, match="8 MiB of disk"):
        plan.check_capacity()
