"A fix changes only what is at fault, and a deliberate choice is no fault."

import fastai.vision.all
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from apps import body, build, images, mask, picture, table
from datasets_kit import patient_table
from fastai.callback.tracker import SaveModelCallback
from fastai.data.block import CategoryBlock
from fastai.losses import BCEWithLogitsLossFlat, DiceLoss
from fastai.metrics import Dice, F1Score, error_rate, rmse
from fastai.tabular.all import TabularDataLoaders, tabular_learner
from fastai.vision.data import MaskBlock
from fastai.vision.learner import unet_learner, vision_learner
from kit import codes, fails_with, finding
from sklearn.metrics import log_loss, roc_auc_score
from torch import nn

from fastai_guard import GuardCB
from learning.learners import binary, classifier, learns, only_finding, regression


def paste(fix, learn):
    exec(fix, vars(fastai.vision.all) | {"learn": learn, "log_loss": log_loss})


def fix_for(learn, code):
    with fails_with(code) as caught:
        learn.fit(1)
    return caught.value.findings[0].fix


def test_class_weights_carry_over_to_the_new_loss():
    learn = classifier(loss=nn.NLLLoss(weight=torch.arange(1.0, 11), ignore_index=255))
    paste(only_finding(learn, "output-mismatch").fix, learn)
    assert learn.loss_func.func.weight.tolist() == [*range(1, 11)] and learn.loss_func.func.ignore_index == 255
    assert learns(learn, 12)


def test_a_table_gets_a_loss_that_takes_its_targets():
    learn = build("tabular", guard=True, loss_func=nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2, 3])))
    paste(fix_for(learn, "shape-mismatch"), learn)
    learn.fit(1)
    assert learn.loss_func.func.weight.tolist() == [1, 2, 3]


def test_an_option_that_cannot_carry_over_is_named():
    learn = classifier(loss=BCEWithLogitsLossFlat(pos_weight=torch.ones(10)))
    assert "drops the old loss's pos_weight" in fix_for(learn, "shape-mismatch")


def test_a_loss_without_a_flat_version_is_kept():
    learn = regression(loss=nn.HuberLoss(delta=2), target=torch.flatten)
    paste(only_finding(learn, "loss-broadcast").fix, learn)
    assert learn.loss_func.delta == 2 and learns(learn)


@pytest.mark.parametrize("score", [roc_auc_score, log_loss])
def test_a_metric_of_probabilities_is_given_probabilities(score):
    learn = binary(loss=fastai.vision.all.CrossEntropyLossFlat(), target=lambda y: y.long().flatten(), metrics=score)
    learn.model.append(nn.Linear(1, 2))
    paste(fix_for(learn, "metric-mismatch"), learn)
    learn.fit(1)
    value, (probabilities, y) = learn.recorder.values[-1][-1], learn.get_preds()
    assert value == pytest.approx(score(y, probabilities[:, 1]), rel=1e-4)


def test_a_metric_keeps_the_name_that_a_tracker_watches():
    learn = build("unet", guard=True, metrics=error_rate, cbs=[SaveModelCallback("error_rate")])
    paste(fix_for(learn, "metric-mismatch"), learn)
    learn.fit(1)
    assert learn.save_model.best < 1


def test_a_metric_for_one_label_gets_its_version_for_several():
    learn = binary(target=lambda y: y.view(-1, 1).expand(-1, 2).float(), metrics=F1Score())
    learn.model.append(nn.Linear(1, 2))
    assert fix_for(learn, "metric-mismatch") == "learn.metrics = [F1ScoreMulti()]"


def on_masks(get_y, classes, **options):
    return unet_learner(images(MaskBlock(classes), get_y), body, pretrained=False, cbs=GuardCB(), **options)


def test_dice_on_three_classes():
    learn = on_masks(lambda n: picture(n)[..., 0] // 86, list("abc"), metrics=Dice())
    paste(only_finding(learn, "metric-mismatch").fix, learn)
    learn.guard.findings.clear()
    learn.fit(1)
    assert not codes(learn) and learn.recorder.values[-1][-1] <= 1


def test_dice_loss_on_masks_of_0_and_255():
    assert (
        "y > 127" in only_finding(on_masks(lambda n: mask(n) * 255, "ab", loss_func=DiceLoss()), "target-mismatch").fix
    )
    with_void = on_masks(lambda n: np.where(np.eye(8), 255, mask(n)).astype("uint8"), "ab", loss_func=DiceLoss())
    with_void.fit(1)
    assert not codes(with_void)


def test_a_direction_chosen_for_the_users_own_metric():
    def within_error(pred, y):
        return ((pred.flatten() - y.flatten()).abs() < 1).float().mean()

    learn = regression(metrics=within_error, cbs=SaveModelCallback("within_error", comp=np.greater))
    learn.fit(1)
    assert not codes(learn)


def test_the_nearest_name_is_the_metric_that_was_meant():
    assert "'_rmse'" in fix_for(regression(metrics=rmse, cbs=SaveModelCallback("valid_rmse")), "monitor-mismatch")


def test_numbered_people_with_two_photos_each_are_classes():
    dls = images(CategoryBlock(vocab=[str(1000 + 7 * n) for n in range(24)]), lambda n: str(1000 + 7 * (n // 2)))
    learn = vision_learner(dls, body, pretrained=False, cbs=GuardCB())
    learn.fit(1)
    assert not codes(learn)


def test_a_tables_predict_is_checked_too():
    learn = build("tabular", guard=True, loss_func=lambda pred, y: F.cross_entropy(pred, y.view(-1).long()))
    with pytest.raises(ValueError):
        learn.predict(table().iloc[0])
    assert "no decodes" in finding(learn, "output-mismatch").message


@pytest.mark.parametrize(
    "save, load, advice", [("save", "load_encoder", "save_encoder"), ("save_encoder", "load", "learn.load_encoder")]
)
def test_a_text_learners_two_kinds_of_file(save, load, advice):
    getattr(build("language_model"), save)("words")
    with fails_with("load-mismatch", advice):
        getattr(build("text_classifier", guard=True), load)("words")


def test_classes_that_differ_only_in_type_are_the_same():
    def learner(kind):
        return vision_learner(images(CategoryBlock, lambda n: kind(n % 2)), body, pretrained=False, cbs=GuardCB())

    learner(int).save("model")
    assert not codes(learner(float).load("model"))


def test_a_tables_quantity_read_as_classes_is_not_told_to_ignore_rows():
    frame = patient_table().assign(progression=lambda df: (df.progression * 30).round().astype(int) * 1000)
    dls = TabularDataLoaders.from_df(frame, y_names="progression", y_block=CategoryBlock(), valid_idx=range(80), bs=32)
    with fails_with("target-mismatch", "RegressionBlock"):
        tabular_learner(dls, cbs=GuardCB()).fit(1)
