"`target-mismatch`: each kind of wrong target, the learner that its fix leads to, and targets that only look wrong."

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from datasets_kit import DIGITS, convnet, digits, drawn, mlp, on_masks, on_table, on_tensors, start, write, write_folder
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.data.block import CategoryBlock, RegressionBlock
from fastai.data.transforms import Normalize, RandomSplitter, parent_label
from fastai.layers import SigmoidRange
from fastai.learner import Learner
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat
from fastai.tabular.all import TabularPandas, tabular_learner
from fastai.vision.data import ImageDataLoaders
from kit import Apply, codes, fails_with
from sklearn.datasets import load_breast_cancer
from torch import nn

from .learners import binary, follow, learns, only_finding, regression


def masks(value):
    return start(lambda: on_masks(lambda pixels: (pixels > 120) * value, 1, loss_func=BCEWithLogitsLossFlat()))


def test_masks_of_255_learn_once_they_are_0_and_1():
    assert "y > 127" in only_finding(masks(255), "target-mismatch").fix and learns(masks(1))


@pytest.mark.parametrize("low, high", [(1, 2), (-1, 1)])
def test_two_other_labels_learn_once_mapped(low, high):
    def labels(y):
        return low + y * (high - low)

    assert f"y == {high}" in only_finding(binary(target=labels), "target-mismatch").fix
    assert learns(binary(target=lambda y: (labels(y) == high).float()))


def test_class_numbers_under_bce_are_sent_to_cross_entropy():
    learn = start(lambda: on_tensors(*digits(), mlp(64, 1), BCEWithLogitsLossFlat()))
    assert "CrossEntropyLossFlat()" in only_finding(learn, "target-mismatch").fix
    assert [finding.code for finding in learn.diagnose()] == ["target-mismatch"]


def test_the_y_range_in_the_fix_learns():
    finding = only_finding(regression(SigmoidRange(-0.5, 0.5)), "target-mismatch")
    assert finding.evidence["range"] == (-0.5, 0.5)
    assert "SigmoidRange" in finding.fix and learns(follow(finding, regression(SigmoidRange(-0.5, 0.5))), 4)


@pytest.mark.parametrize("last", [nn.ReLU(), nn.Sigmoid(), Apply(lambda x: 3 * x.sigmoid())], ids=str)
def test_a_last_step_that_cannot_reach_the_targets(last):
    assert only_finding(regression(last), "target-mismatch").evidence["range"][0] == 0


def test_the_range_under_a_loss_that_is_written_out():
    only_finding(regression(nn.Sigmoid(), loss=lambda p, y: (p[:, 0] - y).abs().mean()), "target-mismatch")


@pytest.mark.parametrize("y_range, found", [((0, 1), {"target-mismatch"}), ((0, 5), set())])
def test_the_y_range_of_a_collab_learner(y_range, found):
    ratings = pd.DataFrame(dict(user=np.arange(400) % 20, item=np.arange(400) % 7, rating=DIGITS.target[:400] // 2 + 1))
    learn = start(lambda: collab_learner(CollabDataLoaders.from_df(ratings, bs=32, seed=0), 4, y_range=y_range))
    learn.fit(1)
    assert codes(learn) == found


def scans(labels, **kwargs):
    df = pd.DataFrame(dict(file=[write(f"scans/{i}.png", drawn(i)).name for i in range(160)], label=labels))
    dls = ImageDataLoaders.from_df(df, folder="scans", seed=0, bs=16, num_workers=0, **kwargs)
    return Learner(dls, convnet(dls.c), lr=1e-2)


def test_measurements_read_as_classes_learn_as_a_regression():
    ink = DIGITS.data[:160].sum(1).astype(int)
    with fails_with("target-mismatch", "RegressionBlock"):
        start(scans, ink).fit(1)
    assert learns(start(lambda: scans((ink - ink.mean()) / ink.std(), y_block=RegressionBlock())), 12)


def tumour_table(**kwargs):
    df = load_breast_cancer(as_frame=True).frame
    table = TabularPandas(df, [Normalize], [], list(df)[:-1], "target", splits=RandomSplitter(seed=0)(df), **kwargs)
    return tabular_learner(table.dataloaders(bs=32), layers=[16], lr=1e-2)


def test_a_column_of_0_and_1_learns_as_classes():
    assert "CategoryBlock" in only_finding(start(tumour_table), "target-mismatch").fix
    assert learns(start(lambda: tumour_table(y_block=CategoryBlock())), 3)


def test_masks_with_nothing_in_them():
    learn = start(lambda: on_masks(lambda pixels: pixels // 255, 2))
    assert only_finding(learn, "target-mismatch", 2).evidence["value"] == 0


def first_is_right():
    "The model scores ten candidates, and the label is always 0."
    x, y = digits()
    model = nn.Sequential(nn.Unflatten(1, (8, 8)), nn.Linear(8, 1), nn.Flatten())
    return start(lambda: on_tensors(x, y * 0, model, CrossEntropyLossFlat()))


def masked_bce(pred, y):
    return (F.binary_cross_entropy_with_logits(pred[:, 0], y, reduction="none") * (y >= 0)).mean()


def ratings():
    df = load_breast_cancer(as_frame=True).frame.iloc[:, :4]
    return start(lambda: on_table(df.assign(stars=pd.qcut(df["mean area"], 5, labels=False) + 1), "stars"))


def self_supervised():
    "Every file has the same dummy label, and the loss makes labels of its own."
    learn = start(scans, ["all"] * 160)
    learn.model = convnet(8)
    learn.loss_func = lambda pred, _: F.cross_entropy(pred @ pred.T, torch.arange(len(pred)))
    return learn


def taking_turns():
    "As in a GAN, one batch has a binary loss and the next has another."
    turns = itertools.cycle([True, False])

    def loss(pred, y):
        return (
            F.binary_cross_entropy_with_logits(pred, torch.ones_like(pred)) if next(turns) else F.l1_loss(pred[:, 0], y)
        )

    return regression(loss=loss)


ONLY_LOOK_WRONG = {
    "losses that take turns": taking_turns,
    "a dummy label": self_supervised,
    "the loss divides by 255": lambda: binary(
        loss=lambda p, y: F.binary_cross_entropy_with_logits(p[:, 0], y / 255), target=lambda y: y * 255
    ),
    "missing labels are masked": lambda: binary(
        loss=masked_bce, target=lambda y: y.where(torch.arange(len(y)) % 5 > 0, -1)
    ),
    "outliers beyond y_range": lambda: regression(SigmoidRange(-2, 2)),
    "the loss scales the prediction": lambda: regression(
        nn.Sigmoid(), loss=lambda p, y: F.mse_loss(p[:, 0] * 6 - 3, y)
    ),
    "one late positive": lambda: binary(target=lambda y: (torch.arange(len(y)) == 400).float(), bs=35),
    "the first candidate is right": first_is_right,
    "numbered classes": lambda: start(scans, np.arange(160) % 20 * 7),
    "ratings": ratings,
}


@pytest.mark.parametrize("run", ONLY_LOOK_WRONG)
def test_targets_that_only_look_wrong(run):
    learn = ONLY_LOOK_WRONG[run]()
    learn.fit(1)
    assert not codes(learn), learn.guard.report


def test_more_outputs_than_classes():
    write_folder()
    learn = start(lambda: Learner(ImageDataLoaders.from_folder("digits", bs=8, num_workers=0), convnet(10)))
    finding = only_finding(learn, "target-mismatch")
    assert "10 outputs" in finding.message and finding.evidence["tried"]
    exec(finding.fix, {"learn": learn, "nn": nn})
    learn.guard.findings.clear()
    learn.fit(1)
    assert learn.get_preds()[0].shape[1] == 3 and not codes(learn)


@pytest.mark.parametrize("build, is_named", [("from_name_func", True), ("from_path_func", False)])
def test_a_label_function_that_gets_only_the_name(build, is_named):
    dls = getattr(ImageDataLoaders, build)(".", write_folder(), parent_label, bs=8, num_workers=0)
    learn = start(lambda: Learner(dls, convnet(dls.c)))
    learn.fit(1)
    assert ["from_path_func" in finding.fix for finding in learn.guard.findings] == [True] * is_named
