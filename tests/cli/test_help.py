import pytest
from typer.testing import CliRunner

from omniquant.calibration.recipes import RECIPE_DESCRIPTIONS, SETTING_DESCRIPTIONS
from omniquant.cli import app
from omniquant.scheme import Scheme
from tests.deployment.model_configs import save_config


def get_help(*command):
    return " ".join(CliRunner().invoke(app, [*command, "--help"]).stdout.split())


def test_help_shows_whole_summary_of_each_command():
    text = get_help()
    for command in app.registered_commands:
        summary = " ".join(command.callback.__doc__.partition("\n\n")[0].split())
        assert f"{command.callback.__name__} {summary}" in text


@pytest.mark.parametrize("command", ["quantize", "deploy"])
def test_help_describes_recipes_settings_and_simulated_schemes(command):
    text = get_help(command)
    for name, description in (RECIPE_DESCRIPTIONS | SETTING_DESCRIPTIONS).items():
        assert f"{name} {description}" in text
    assert "w5, w7, w4a4, w6a6 Simulated only" in text
    assert all(Scheme.parse(name).simulated for name in ("w5", "w7", "w4a4", "w6a6"))


def test_quantize_command_warns_of_undeployable_model_before_reading_weights(tmp_path):
    model = save_config(tmp_path / "model", "llama-8b", hidden_act="gelu")
    result = CliRunner().invoke(app, ["quantize", str(model), "-q", "w4", "-o", tmp_path / "out"])
    assert "will run only in PyTorch. The activation 'gelu'" in result.stderr
