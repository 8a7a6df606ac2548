"`blow-up` and `not-learning` name the cause that was measured, and keep quiet on runs that only look bad."

import pandas as pd
import pytest
import simdevice
import torch
import torch.nn.functional as F
from datasets_kit import digits, mlp, on_rows, on_table, on_tensors, patient_table, patients, start
from fastai.callback.core import Callback, CancelFitException, CancelStepException
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import (
    BCEWithLogitsLossFlat,
    CrossEntropyLossFlat,
    FocalLossFlat,
    L1LossFlat,
    LabelSmoothingCrossEntropy,
    MSELossFlat,
)
from fastai.optimizer import SGD
from kit import codes, make
from torch import nn

from .learners import binary, classifier, learns, only_finding, regression


def killed(learn):
    nn.init.constant_(learn.model[0].bias, -100)
    return learn


def multi_label():
    x, y = digits()
    labels = torch.stack([y == 0, y > 4, y != 3], 1).float()
    return start(lambda: on_tensors(x, labels, mlp(64, 3), BCEWithLogitsLossFlat()))


KNOWN_LOSSES = {
    "flat": classifier,
    "weights": lambda: classifier(loss=nn.CrossEntropyLoss(torch.arange(1.0, 11))),
    "smoothing": lambda: classifier(loss=LabelSmoothingCrossEntropy()),
    "focal": lambda: classifier(loss=FocalLossFlat()),
    "mixup": lambda: classifier(cbs=MixUp()),
    "own cross-entropy": lambda: classifier(loss=lambda p, y: -p.log_softmax(1)[range(len(y)), y].mean()),
    "pos_weight": lambda: binary(
        loss=BCEWithLogitsLossFlat(pos_weight=torch.tensor([3.0])), target=lambda y: y[:, None]
    ),
    "multi-label": multi_label,
    "l1": lambda: regression(loss=L1LossFlat()),
    "own rmse": lambda: regression(loss=lambda p, y: (p[:, 0] - y).square().mean().sqrt()),
}


@pytest.mark.parametrize("loss", KNOWN_LOSSES)
def test_a_dead_model_scores_as_a_constant_does(loss):
    learn = killed(KNOWN_LOSSES[loss]())
    evidence = only_finding(learn, "not-learning", 210 // len(learn.dls.train) + 1, 3e-2).evidence
    assert (evidence["module"], evidence["dead"]) == ("1", 1)
    assert evidence["loss"] == pytest.approx(evidence["constant"], rel=0.03)


def test_a_loss_whose_constant_is_not_known_is_not_judged():
    learn = killed(classifier(loss=lambda p, y: F.cross_entropy(p, y) + 1))
    learn.fit(14)
    assert not codes(learn)


def test_units_that_were_born_dead_learn_with_the_default_initialisation():
    learn = killed(classifier())
    assert "initialisation" in only_finding(learn, "not-learning", 14).fix
    assert learns(classifier())


def test_dead_units_are_reported_before_a_long_fit_ends():
    seen = []
    learn = killed(classifier(cbs=Callback(before_epoch=lambda cb: seen.append(len(cb.guard.findings)))))
    only_finding(learn, "not-learning", 16)
    assert seen[12:14] == [0, 1]


def test_units_that_the_rate_killed_learn_at_a_lower_one():
    assert "far below 3" in only_finding(classifier(), "not-learning", 14, 3).fix
    assert learns(classifier(), lr=0.03)


def test_weights_that_hardly_moved_learn_at_a_higher_rate():
    learn = classifier()
    finding = only_finding(learn, "not-learning", 14, 1e-7)
    assert "hardly moved" in finding.message and "tune_lr" in finding.fix
    assert learns(learn, lr=1e-2)


def test_huge_targets_are_learnt_once_scaled():
    finding = only_finding(regression(target=lambda y: 3e5 + 1e5 * y), "not-learning", 20)
    assert "Scale the targets" in finding.fix and learns(regression(), 4)


def test_huge_inputs_are_named_and_the_rate_is_not():
    x, y = patients()
    learn = start(lambda: on_tensors(x * 1e4 + 1e5, y, mlp(10, 1), MSELossFlat()))
    assert "Scale the inputs" in only_finding(learn, "not-learning", 20).fix


def test_accumulation_that_never_steps_learns_with_the_size_in_the_fix():
    learn = classifier()
    learn.fit(1, cbs=GradientAccumulation(5000))
    [finding] = learn.guard.findings
    assert finding.code == "not-learning" and "n_acc=64" in finding.fix
    learn.zero_grad()
    assert learns(learn.add_cb(GradientAccumulation(64)))


def test_batches_without_targets_never_step():
    rows = [(x,) for x in digits(96)[0]]
    learn = start(lambda: on_rows(rows[:64], rows[64:], mlp(64, 10), F.cross_entropy))
    assert "no targets" in only_finding(learn, "not-learning").message


def test_a_fit_that_is_cancelled_in_its_first_batch_is_not_judged():
    def cancel(cb):
        raise CancelFitException

    learn = classifier(cbs=Callback(before_step=cancel))
    learn.fit(1)
    assert not codes(learn)


def test_a_callback_that_makes_the_step_itself_has_stepped():
    def step(cb):
        cb.opt.step()
        raise CancelStepException

    assert learns(classifier(cbs=Callback(before_step=step)))


@pytest.mark.parametrize("loss", [MSELossFlat(), lambda p, y: (p[:, 0] - y).pow(4).mean()], ids=["known", "unknown"])
def test_a_blow_up_learns_at_a_lower_rate(loss):
    assert "far below 100" in only_finding(regression(loss=loss), "blow-up", 3, 100).fix
    assert learns(regression(loss=loss), 4)


def test_a_blow_up_that_one_batch_set_off_does_not_blame_the_rate():
    def spoil(cb):
        if cb.train_iter == 20 and cb.training:
            cb.learn.yb = (cb.y * 1e4,)

    learn = start(lambda: on_tensors(*patients(), nn.Linear(10, 1), MSELossFlat(), opt_func=SGD))
    finding = only_finding(learn.add_cb(Callback(before_batch=spoil)), "blow-up", 3)
    assert finding.evidence["step"] == 20 and "check_data" in finding.fix


def test_a_table_that_blows_up_is_not_told_to_scale_inputs_that_are_scaled():
    learn = start(lambda: on_table(patient_table()))
    assert "learning rate" in only_finding(learn, "blow-up", 2, 100).fix


def test_targets_of_several_lengths():
    x, y = digits(440)
    rows = [
        (x[n : n + 8, None].expand(8, 1 + n % 3, 64), y[n : n + 8, None].repeat(1, 1 + n % 3)) for n in range(0, 440, 8)
    ]
    dls = DataLoaders(DataLoader(rows[2:], bs=None), DataLoader(rows[:2], bs=None))
    only_finding(killed(start(lambda: Learner(dls, mlp(64, 10), CrossEntropyLossFlat()))), "not-learning", 4)


def with_a_term_that_grows():
    def loss(pred, y):
        return F.cross_entropy(pred, y) + learn.epoch * (1 + 0 * pred.sum())

    return (learn := classifier(loss=loss))


QUIET = {
    "a loss that is scaled in place": (
        lambda: regression(loss=lambda p, y: F.mse_loss(p[:, 0], y).mul_(9)),
        lambda learn: learn.fit(20),
    ),
    "a term whose weight grows from zero": (with_a_term_that_grows, lambda learn: learn.fit(14)),
    "restarts": (classifier, lambda learn: learn.fit_sgdr(3, 2, 0.1)),
    "slow and still falling": (lambda: regression(target=lambda y: y + 8), lambda learn: learn.fit(20, 5e-4)),
    "a bump after convergence": (classifier, lambda learn: (learn.fit(15), learn.fit(1, 0.1))),
    "a loss that crosses zero": (
        lambda: classifier(loss=lambda p, y: F.cross_entropy(p, y) - 2.3),
        lambda learn: learn.fit(5),
    ),
}


@pytest.mark.parametrize("run", QUIET)
def test_a_run_that_only_looks_bad(run):
    build, train = QUIET[run]
    train(learn := build())
    assert not codes(learn), learn.guard.report


def test_nothing_is_read_from_the_device_after_the_first_batches():
    def syncs(epochs, guard):
        simdevice.counts.clear()
        make(dl=dict(device="sim", bs=8), guard=guard).fit(epochs, 1e-2)
        return simdevice.counts["syncs"]

    off = dict(ignore=["not-learning", "blow-up"])
    assert syncs(9, True) == syncs(9, off)
    assert syncs(2, True) == syncs(2, off) + 1  # still close to a constant, so its end is compared with one


def recommender(**options):
    ratings = digits(30)[0][:, 16:48] * 3 + 2
    df = pd.DataFrame(ratings.numpy()).reset_index().melt("index").astype({"variable": int})
    return start(lambda: collab_learner(CollabDataLoaders.from_df(df, bs=32, seed=0), n_factors=8, **options))


def test_a_short_fit_far_behind_the_mean_learns_with_the_range_in_its_fix():
    learn = recommender()
    learn.fit_one_cycle(3, 5e-3)
    [finding] = learn.guard.findings
    assert finding.code == "not-learning" and finding.evidence["steps"] < 200 and "y_range" in finding.fix
    learn = recommender(y_range=(1.5, 5.5))
    learn.fit_one_cycle(3, 3e-2)
    assert not codes(learn) and not learn.review()


def test_one_epoch_on_huge_targets_is_enough():
    assert "Scale the targets" in only_finding(regression(target=lambda y: 5000 + 10 * y), "not-learning", 1).fix


SHORT = {
    "closing the gap": (lambda: regression(target=lambda y: y + 8), lambda learn: learn.fit(3, 5e-3)),
    "most of the way, and swinging": (
        lambda: regression(target=lambda y: y + 30),
        lambda learn: learn.fit(
            4, 0.04, cbs=Callback(before_step=lambda cb: cb.epoch > 1 and cb.opt.set_hyper("lr", 0))
        ),
    ),
    "even odds on a rare class": (
        lambda: binary(target=lambda y: (torch.arange(len(y)) % 50 == 0).float()),
        lambda learn: learn.fit(5, 1e-5),
    ),
    "the frozen part of fine_tune": (
        lambda: regression(target=lambda y: y + 8),
        lambda learn: learn.fine_tune(10, 0.05, freeze_epochs=1, cbs=Callback(before_step=slow_at_first)),
    ),
}


def slow_at_first(cb):
    if cb.n_epoch == 1:
        cb.opt.set_hyper("lr", 1e-6)


@pytest.mark.parametrize("run", SHORT)
def test_a_short_fit_that_is_only_unfinished(run):
    build, train = SHORT[run]
    train(learn := build())
    assert not codes(learn), learn.guard.report
