"A fit that goes back shows each epoch once, in every fit method, and gives up when that does not help."

import math

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from kit import body_and_head, codes, data, differing, fails_with, make, nonfinite, once, regression, weights
from torch import nn

from recovery.test_recovery import RECOVER, plain, repaired, valid_loss

METHODS = {
    "fit": lambda learn: learn.fit(14, 30),
    "fit_one_cycle": lambda learn: learn.fit_one_cycle(14, slice(10, 30)),
    "fit_flat_cos": lambda learn: learn.fit_flat_cos(14, 30),
    "fit_sgdr": lambda learn: learn.fit_sgdr(3, 2, 30),
    "fine_tune": lambda learn: learn.fine_tune(14, 300, lr_mult=1),
}


@pytest.mark.parametrize("method", METHODS)
def test_the_history_shows_each_epoch_once(method):
    company = [ProgressCallback(), CSVLogger(), SaveModelCallback(), EarlyStoppingCallback(patience=14), MixUp()]
    loss = CrossEntropyLossFlat()
    learn = make(plain, guard=RECOVER, opt_func=SGD, loss_func=loss, splitter=body_and_head)
    METHODS[method](learn.add_cbs(company))
    recorder = learn.recorder
    assert repaired(learn) and list(learn.csv_logger.read_log().epoch) == list(range(14))
    assert (len(recorder.values), len(recorder.losses), len(recorder.lrs), learn.train_iter) == (14, 112, 112, 112)
    assert learn.save_model.best == min(row[1] for row in recorder.values) < 1.5 and learn.loss_func is loss


def test_the_rate_that_it_gives_for_next_time_trains_unaided():
    learn = make(plain, guard=RECOVER)
    learn.fit_one_cycle(15, 3)
    rate = learn.guard.findings[-1].evidence["lr"]
    assert f"lr_max={rate}" in learn.guard.findings[-1].fix and max(learn.recorder.lrs[-80:]) <= 1.1 * rate
    again = make(plain)
    again.fit_one_cycle(15, rate)
    assert not codes(again) and valid_loss(again) < 1


def test_a_late_fault_goes_back_one_epoch_and_callbacks_count_each_once():
    class Epochs(Callback):
        begun = 0

        def before_epoch(self):
            self.begun += 1

    def wreck():
        learn.model[0].weight.data.fill_(math.nan)

    batches = []
    learn = make(
        plain, guard=RECOVER, cbs=[Epochs(), once("after_step", 75, wreck), Callback(after_step=batches.append)]
    )
    learn.fit(12, 1e-2)
    assert repaired(learn) == {"diverged"} and len(batches) <= 96 + 8 and learn.epochs.begun == 12


def test_one_wild_target_keeps_the_rate():
    x, y = data()
    y = F.one_hot(y).float()
    y[173] = 1e8
    learn = make(**regression(xy=(x, y)), guard=RECOVER)
    learn.fit(10, 0.3)
    assert set(learn.recorder.lrs) == {0.3} and valid_loss(learn) < 0.1 and len(repaired(learn)) == 1
    assert set(learn.guard.report.bad_items.position) == {173}


def test_early_stopping_does_not_end_a_ruined_fit_first():
    learn = make(plain, guard=RECOVER, opt_func=SGD, cbs=[EarlyStoppingCallback()])
    learn.fit(10, 30)
    assert repaired(learn) and max(learn.recorder.lrs) <= 3


def test_units_that_were_born_dead_are_not_the_rates_doing():
    def dead():
        model = plain()
        nn.init.constant_(model[0].bias, -10)
        return model

    stock, learn = [], []
    for results, guard in ((stock, False), (learn, RECOVER)):
        results.append(make(dead, guard=guard))
        results[0].fit(27, 1e-2)
    assert not repaired(learn[0]) and codes(learn[0]) == {"not-learning"}
    assert not differing(weights(stock[0]), weights(learn[0]))


def test_a_loss_that_raises_when_the_weights_blow_up():
    def loss(pred, y):
        return -torch.distributions.Normal(pred[:, 0], pred[:, 1].exp()).log_prob(y.float()).mean()

    learn = make(plain, guard=RECOVER, opt_func=SGD, loss_func=loss)
    learn.fit(10, 10)
    assert repaired(learn) and valid_loss(learn) < 10 and not nonfinite(learn)


def test_it_gives_up_after_eight_returns_with_the_model_kept():
    wreck = Callback(after_step=lambda cb: cb.epoch == 3 and cb.model[0].weight.data.fill_(math.nan))
    learn = make(plain, guard=RECOVER, cbs=[wreck])
    with fails_with("diverged"):
        learn.fit(5, 1e-2)
    assert [f.severity for f in learn.guard.findings] == ["repaired"] * 8 + ["error"]
    assert not nonfinite(learn) and learn.validate()[0] < 2
