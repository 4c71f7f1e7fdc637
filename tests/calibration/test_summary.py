import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import omniquant
from omniquant.calibration.algorithms.lwc import round_block_to_nearest
from omniquant.calibration.summary import BlockSummarizer
from omniquant.checkpoint import Checkpoint
from omniquant.checkpoint.manifest import ScaleSummary
from omniquant.scheme import LayerFormat

OPTIONS = {"samples": 8, "seq_len": 32, "device": "cpu"}


@pytest.fixture(scope="module")
def fast_checkpoint(llama, text_file, tmp_path_factory):
    output = tmp_path_factory.mktemp("fast") / "out"
    options = {"recipe": "fast", "data": text_file, "settings": {"self_share": 0}}
    return omniquant.quantize(llama, "w3g32", output, **options, **OPTIONS)


@pytest.mark.parametrize("symmetric", [False, True])
def test_summary_recovers_known_ratios_and_merges_experts(symmetric):
    torch.manual_seed(0)
    clip_ratios = {"mlp.experts.0.w1": 0.6, "mlp.experts.11.w1": 0.8, "o_proj": 0.05, "zeros": 0.5}
    formats = dict.fromkeys(clip_ratios, LayerFormat(3, 32, symmetric=symmetric))
    parameters = {f"{name}.weight": torch.randn(4, 64) for name in formats}
    parameters["zeros.weight"].zero_()
    let_scales = {"down.0": torch.tensor([0.5, 2.0]), "down.11": torch.tensor([4.0])}
    block = round_block_to_nearest(parameters, formats, clip_ratios, torch.float16)

    summary = BlockSummarizer(parameters, formats, let_scales).attach_summary(block).summary
    assert summary.clip_ratio_histogram == {20: 8, 60: 8, 80: 8, 100: 8}
    expected_means = {"mlp.experts.w1": 0.7, "o_proj": 0.2, "zeros": 1.0}
    assert summary.mean_clip_ratios == pytest.approx(expected_means, abs=2e-3)
    assert summary.let_scales == {"down": ScaleSummary(minimum=0.5, median=2.0, maximum=4.0)}


def test_manifest_summary_matches_the_stored_tensors(llama, fast_checkpoint):
    fp_tensors = load_file(llama / "model.safetensors")
    for index, block in enumerate(fast_checkpoint.manifest.blocks):
        assert block.kept == "compensation"
        assert set(block.summary.let_scales) == {"qkv", "out", "mlp", "down"}
        # The scales of this site can be read from the norm into which they are folded.
        norm, layer = f"model.layers.{index}.input_layernorm", f"model.layers.{index}.self_attn"
        scales = fp_tensors[f"{norm}.weight"] / fast_checkpoint.tensor(f"{norm}.weight")
        recorded = block.summary.let_scales["qkv"]
        expected = (scales.min(), scales.max())
        assert (recorded.minimum, recorded.maximum) == pytest.approx(expected, rel=2e-3)

        matrix = fast_checkpoint.matrix(f"{layer}.q_proj")
        groups = (fp_tensors[f"{layer}.q_proj.weight"] * scales).reshape(*matrix.scales.shape, -1)
        expected_mean = (7 * matrix.scales.astype(float) / np.ptp(groups, axis=-1)).mean()
        assert expected_mean < 0.95
        actual_mean = block.summary.mean_clip_ratios["self_attn.q_proj"]
        assert actual_mean == pytest.approx(expected_mean, abs=2e-3)
        group_count = fast_checkpoint.architecture.block_weight_count // 32
        assert sum(block.summary.clip_ratio_histogram.values()) == group_count


def test_rtn_summary_has_no_clipping_and_no_let(narrow_llama, tmp_path):
    checkpoint = omniquant.quantize(narrow_llama, "w4", tmp_path / "out", recipe="rtn")
    for block in checkpoint.manifest.blocks:
        assert list(block.summary.clip_ratio_histogram) == [100]
        assert block.summary.let_scales == {}


def test_manifest_without_summaries_opens(fast_checkpoint, tmp_path):
    path = shutil.copytree(fast_checkpoint.path, tmp_path / "copy") / "omniquant.json"
    fields = json.loads(path.read_text())
    assert fields["format_version"] == 1
    for block in fields["blocks"]:
        del block["summary"]
    path.write_text(json.dumps(fields))
    assert all(block.summary is None for block in Checkpoint.open(path.parent).manifest.blocks)
