import math

import pytest

import omniquant
from omniquant.calibration.recipes import RECIPES
from omniquant.errors import OmniQuantError
from omniquant.testing import save_tiny_model
from scripts.quality.__main__ import main


def test_quality_prints_loss_and_time_relative_to_the_baseline(tmp_path, capfd, monkeypatch):
    model = save_tiny_model(tmp_path / "fp", "llama", max_position_embeddings=32)
    (text := tmp_path / "text.txt").write_text("The quick brown fox jumps over rivers. " * 9)
    # Stands in for an earlier run of AutoRound.
    baseline_model = omniquant.quantize(model, "w2", tmp_path / "autoround-w4", recipe="rtn").path
    (tmp_path / "autoround-w4.seconds").write_text("10")
    arguments = (tmp_path, str(text), [f"{text}:2"], str(model), ["w4"], ["rtn"])
    main(*arguments)

    peer, actual = (
        omniquant.eval(directory, text, windows=2, baseline=model)
        for directory in (baseline_model, tmp_path / "rtn-w4")
    )
    full_precision = omniquant.eval(model, text, windows=2).perplexity
    seconds = float((tmp_path / "rtn-w4.seconds").read_text())
    loss, peer_loss = (math.log(row.perplexity / full_precision) for row in (actual, peer))
    expected_row = (
        f"| `w4` | `rtn` | {actual.perplexity:.2f} ({loss / peer_loss:.2f}) "
        f"| {actual.kl:.4f} ({actual.kl / peer.kl:.2f}) | {seconds:.0f} ({seconds / 10:.2f}) |"
    )
    assert seconds > 0.5
    assert expected_row in " ".join(capfd.readouterr().out.split())
    with pytest.raises(OmniQuantError, match="holds results for --device cpu"):
        main(*arguments, "cuda")
    with pytest.raises(OmniQuantError, match="holds results for --seq-len 512"):
        main(*arguments, seq_len=16)
    monkeypatch.setitem(RECIPES, "rtn", RECIPES["gptq"])
    with pytest.raises(OmniQuantError, match="holds results for --recipe rtn"):
        main(*arguments)


def test_quality_rejects_an_unknown_recipe_before_the_baseline_runs(tmp_path):
    with pytest.raises(OmniQuantError, match=r"Unknown recipe 'bets';.* default"):
        main(tmp_path, "text.txt", ["text.txt:2"], recipes=["fast", "bets"])
