from dataclasses import fields

from omniquant.calibration.recipes import RECIPE_DESCRIPTIONS, RECIPES, SETTING_DESCRIPTIONS, Recipe


def test_descriptions_cover_every_recipe_and_setting_in_one_line():
    assert list(RECIPE_DESCRIPTIONS) == list(RECIPES)
    setting_names = [field.name for field in fields(Recipe)]
    assert ["samples", "seq_len", *SETTING_DESCRIPTIONS] == setting_names
    for description in (RECIPE_DESCRIPTIONS | SETTING_DESCRIPTIONS).values():
        assert len(description) <= 75
        assert "\n" not in description
