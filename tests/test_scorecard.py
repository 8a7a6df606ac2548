"The quick part of the scorecard: a recipe of each kind, and each fault in one recipe. `make scorecard` runs it all."

from dataclasses import replace

import pytest
from scorecard.recipes import RECIPES
from scorecard.scoring import run_guarded, run_stock

QUICK = [
    *("attention", "soft_labels", "time_series", "imbalanced", "simsiam", "tabular", "two_targets", "split_by_time"),
    *("collab_at_the_ends", "cutmix", "image_regression", "tagged_images", "unet", "language_model", "gan"),
]


def test_the_quick_part_has_every_kind_of_recipe():
    assert {RECIPES[name].kind for name in QUICK} == {recipe.kind for recipe in RECIPES.values()}


@pytest.mark.parametrize("recipe", QUICK)
def test_no_false_alarm(recipe):
    assert run_guarded(run_stock(recipe, 0)).problems == []


def test_the_scorecard_notices_other_weights():
    assert run_guarded(replace(run_stock("very_short", 0), seed=1)).problems == [
        "The weights differ from stock fastai's."
    ]
