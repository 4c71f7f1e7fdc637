import json

import pytest
import typer
from typer.testing import CliRunner

import omniquant
from omniquant.calibration.recipes import resolve_recipe
from omniquant.checkpoint import Checkpoint
from omniquant.cli.quantize import quantize as quantize_command
from omniquant.errors import OmniQuantError
from omniquant.families import FAMILIES
from omniquant.scheme import Scheme


@pytest.mark.parametrize(
    ("family", "scheme", "has_let", "shifts", "epochs"),
    [
        ("llama", "w3g128", False, False, 20),
        ("falcon", "w2g64", False, False, 40),
        ("opt", "w3", True, False, 20),
        ("llama", "w4a4", True, True, 20),
    ],
)
def test_paper_recipe_has_the_published_settings(family, scheme, has_let, shifts, epochs):
    recipe = resolve_recipe("paper", Scheme.parse(scheme), FAMILIES[family])
    assert set(recipe.transform_sites) == ({"qkv", "out", "mlp", "qk"} if has_let else set())
    assert (recipe.shifts, recipe.clipping_epochs) == (shifts, epochs)
    assert recipe.second_target == (epochs == 40)


def test_set_flag_overrides_the_recipe_and_is_recorded(narrow_llama, tmp_path):
    app, output = typer.Typer(), tmp_path / "out"
    app.command()(quantize_command)
    argv = [str(narrow_llama), "-q", "w3", "-o", str(output), "--recipe", "paper"]
    argv += ["--samples=2", "--seq-len=8", "--set", "Clipping-Epochs=0"]
    argv += ["--set", "transform_sites=qkv, QK", "--set", "clipping_logit=2"]
    assert CliRunner().invoke(app, argv).exit_code == 0
    manifest = Checkpoint.open(output).manifest
    expected = {"clipping_epochs": 0, "transform_sites": ["qkv", "qk"], "clipping_logit": 2}
    assert manifest.overrides == expected == {name: manifest.settings[name] for name in expected}
    assert list(manifest.blocks[0].errors) == ["rounding", "start"]

    assert CliRunner().invoke(app, argv).exit_code == 0
    assert "clipping_logit is 2.0, not 4.0" in str(CliRunner().invoke(app, argv[:-2]).exception)
    assert "has no value" in str(CliRunner().invoke(app, [*argv, "--set", "shifts"]).exception)


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("paper", {"cliping_epochs": 1}, "try clipping_epochs"),
        ("paper", {"zzz": 1}, "choose from .*transform_sites"),
        ("paper", {"clipping_epochs": "many"}, "clipping_epochs to 'many'.*number"),
        ("paper", {"clipping_rate": -1}, "not negative"),
        ("paper", {"clipping_rate": "inf"}, "finite"),
        ("paper", {"transform_alpha": 2}, "from 0 to 1"),
        ("paper", {"transform_sites": "qkv,up"}, "'down' or 'qk'"),
        ("paper", {"samples": 3}, "use --samples"),
        ("paper", {"clipping_start": "none"}, "neither clipping nor a transformation"),
        ("rtn", {"compensate": True}, "takes no --set"),
    ],
)
def test_invalid_settings_are_rejected(narrow_llama, tmp_path, recipe, settings, message):
    with pytest.raises(OmniQuantError, match=message):
        omniquant.quantize(narrow_llama, "w3", tmp_path / "out", recipe=recipe, settings=settings)


def test_checkpoint_without_a_newer_setting_counts_as_finished(narrow_llama, tmp_path):
    output = omniquant.quantize(narrow_llama, "w3", tmp_path / "out", recipe="rtn").path
    manifest = json.loads((output / "omniquant.json").read_text())
    del manifest["settings"]["rotations"]
    (output / "omniquant.json").write_text(json.dumps(manifest))
    checkpoint = omniquant.quantize(narrow_llama, "w3", output, recipe="rtn")
    assert "rotations" not in checkpoint.manifest.settings
