"The quick part of the scorecard: a recipe of each kind, and a pasted fix for each code. `make scorecard` runs it all."

from dataclasses import replace
from importlib import import_module

import pytest
from checks.test_crash_fixes import SLIPS
from checks.test_fixes_learn import FOLLOWED, PASTED
from scorecard.faults import FAULTS
from scorecard.recipes import RECIPES
from scorecard.run import Run
from scorecard.scoring import guard, learns_after, run_fault, run_guarded, run_stock

from fastai_guard._core.base.codes import CODES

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


FOLLOWED_IN = {  # a fault, and the recipe in which its fix is pasted
    "broadcast_in_own_loss": "collab_at_the_ends",
    "rmse_on_classes": "attention",
    "saved_with_another_head": "attention",
    "sorted_by_class": "tabular",
}


@pytest.mark.parametrize("fault", FOLLOWED_IN)
def test_the_model_learns_after_the_fix(fault):
    verdict = run_fault(fault, FOLLOWED_IN[fault], follow=True)
    assert verdict.learns, verdict.said


@pytest.mark.parametrize("fix, learns", [("learn.model.requires_grad_(False)", False), ("Build it again.", None)])
def test_the_scorecard_notices_a_fix_that_does_not_cure(fix, learns):
    run = Run(RECIPES["attention"], 0, guard)
    run.build()
    assert learns_after(fix, run)[0] is learns


OTHER_TESTS = {  # that follow a code's fix, and then train
    "nothing-frozen": "checks.test_fixes_learn.test_nothing_frozen",
    "diverged": "checks.test_fixes_learn.test_diverged",
    "loss-scale-collapse": "checks.test_fixes_learn.test_loss_scale_collapse",
    "out-of-memory": "checks.test_resources.test_the_fix_keeps_the_size_of_a_step_and_learns",
    "not-learning": "diagnosis.test_experiments.test_the_fix_makes_it_learn",
    "overfit": "diagnosis.test_review.test_overfitting_names_the_epoch_even_after_get_preds_and_its_fix_works",
    "class-ignored": "diagnosis.test_review.test_an_ignored_class_is_predicted_once_its_fix_is_followed",
}
NO_CODE_TO_PASTE = {
    "The data must be corrected, and the loaders built again.": (
        "nonfinite-input many-skipped bad-item split-leak target-leak split-shift input-shift"
    ),
    "The fix is another call, which its fault page runs.": "preprocessing-mismatch no-labels",
    "The loaders or a callback must be built with another argument.": "worker-died monitor-mismatch",
    "The weights are spoilt, so the model must be built or loaded again.": "blow-up",
    "The user's own source must be edited.": "guard-bypassed export-failed export-needs-code cannot-restore",
    "The fix leads to a further diagnosis, and changes nothing.": "unexplained no-suggestion flat-curve",
    "The user must choose the old run or a new one.": "fit-already-done checkpoint-mismatch checkpoint-changed",
    "The user must look at each item, and decide on its label.": "label-suspect",
    "The fault is in the disk or its files.": "checkpoint-damaged checkpoint-failed",
}


def test_every_code_has_a_fix_that_is_followed_or_a_reason_why_not():
    for path in OTHER_TESTS.values():
        module, _, name = path.rpartition(".")
        assert hasattr(import_module(module), name)
    followed = {case.partition(",")[0] for case in [*PASTED, *FOLLOWED, *SLIPS, *OTHER_TESTS]}
    followed |= {FAULTS[fault].codes[0] for fault in FOLLOWED_IN}
    assert sorted([*followed, *" ".join(NO_CODE_TO_PASTE.values()).split()]) == sorted(CODES)
