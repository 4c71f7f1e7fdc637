import numpy as np
import torch

import omniquant
from omniquant.calibration.algorithms.lwc import LearnableWeightClipping
from omniquant.checkpoint import Checkpoint
from omniquant.evaluation.report import charts
from omniquant.evaluation.report.clipping import collect_clip_ratios


def test_clipping_charts_show_known_ratios_after_let(tmp_path, model, data, monkeypatch):
    generator, expected_ratios = torch.Generator().manual_seed(0), []

    class RandomClipping(LearnableWeightClipping):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            for transform in self._transforms.values():
                transform.log_scales.normal_(0, 0.2, generator=generator)
            for logits in self._clip_logits.values():
                logits[:] = torch.empty(logits.shape[1:]).uniform_(0.5, 3, generator=generator)
            expected_ratios.append(
                {name: logits[0, ..., 0].sigmoid() for name, logits in self._clip_logits.items()}
            )

    def select_second_stage(stages, _):
        name, block = [next(stages), next(stages)][1]
        return name, block, {}

    monkeypatch.setattr("omniquant.calibration.stages.LearnableWeightClipping", RandomClipping)
    monkeypatch.setattr("omniquant.calibration.pipeline.select_best_stage", select_second_stage)
    options = {"data": data, "recipe": "fast", "samples": 4, "seq_len": 32}
    options["settings"] = {"clipping_start": "search"}
    checkpoint = omniquant.quantize(model, "w3g64", tmp_path / "out", **options)
    monkeypatch.setattr(charts, "_render_chart", lambda axes, _: axes)
    statistics = collect_clip_ratios(Checkpoint.open(checkpoint.path).manifest)
    histogram, heatmap = charts.plot_clipping(statistics)

    percentages, edges, _ = histogram.patches[0].get_data()
    all_ratios = np.concatenate([r.flatten() for block in expected_ratios for r in block.values()])
    # Scales are rounded to float16, which can move a group into the adjacent bin.
    rtol = 2**-10
    lower_bounds, upper_bounds = (
        100 * (all_ratios[:, None] * factor < edges[1:]).mean(0) for factor in (1 + rtol, 1 - rtol)
    )
    cumulative_percentages = percentages.cumsum()
    np.testing.assert_array_less(lower_bounds - 1e-9, cumulative_percentages)
    np.testing.assert_array_less(cumulative_percentages, upper_bounds + 1e-9)

    labels = [label.get_text() for label in heatmap.get_yticklabels()]
    actual_means = dict(zip(labels, heatmap.collections[0].get_array(), strict=True))
    assert len(actual_means) == len(expected_ratios[0]) == 7
    for layer in expected_ratios[0]:
        expected_means = [block[layer].mean().item() for block in expected_ratios]
        label = layer.rpartition(".")[2].removesuffix("_proj")
        np.testing.assert_allclose(actual_means[label], expected_means, rtol=rtol, err_msg=layer)


def test_collect_clip_ratios_requires_selected_ranges_and_all_summaries(checkpoint):
    manifest = Checkpoint.open(checkpoint).manifest
    assert collect_clip_ratios(manifest) is None  # The recipe is rtn.
    blocks = [block.model_copy(update={"kept": "compensation"}) for block in manifest.blocks]
    assert collect_clip_ratios(manifest.model_copy(update={"blocks": blocks})) is None
    manifest = manifest.model_copy(update={"blocks": blocks, "settings": {"compensate": True}})
    assert collect_clip_ratios(manifest) is not None
    blocks = [manifest.blocks[0], manifest.blocks[1].model_copy(update={"summary": None})]
    assert collect_clip_ratios(manifest.model_copy(update={"blocks": blocks})) is None
