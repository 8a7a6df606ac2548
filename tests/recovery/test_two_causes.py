"Recovery blames the right cause, its actions work together, and its fixes do no harm."

import contextlib
import math
import sys

import pytest
import torch
from datasets_kit import on_table, patient_table, start
from fastai.callback.core import Callback
from fastai.callback.hook import hook_output
from fastai.optimizer import SGD
from kit import codes, data, differing, fails_with, make, weights
from torch import nn

from fastai_guard import CheckpointCB, GuardCB
from recovery.test_recovery import RECOVER, fits_in_memory, plain, repaired, valid_loss


def test_data_that_gets_harder_is_no_blow_up():
    def add_noise(cb):
        if cb.training and cb.epoch >= 2:
            cb.learn.xb = (cb.x + torch.randn_like(cb.x),)

    def run(guard):
        learn = make(plain, guard=guard)
        learn.fit_one_cycle(20, 2e-2)
        learn.fit(8, 1e-4, cbs=Callback(before_batch=add_noise))
        return learn

    learn = run(RECOVER)
    assert not repaired(learn) and not differing(weights(learn), weights(run(False)))


def test_a_rate_too_high_on_batches_too_big_for_memory():
    learn = make(lambda: nn.Sequential(fits_in_memory(16)()[1], plain()), guard=RECOVER)
    learn.fit_one_cycle(15, 3)
    assert repaired(learn) == {"out-of-memory", "not-learning"} and valid_loss(learn) < 1.5


class KeepsAPenalty(nn.Module):
    def forward(self, x):
        self.penalty = x.square().sum()
        return x


@pytest.mark.parametrize("where", ["on the model", "in a hook"])
def test_a_batch_is_not_cut_if_the_loss_may_read_what_one_part_left(where):
    last = KeepsAPenalty() if where == "on the model" else nn.Identity()
    learn = make(lambda: nn.Sequential(fits_in_memory(10)(), last), guard=RECOVER)
    with hook_output(last, detach=False) if where == "in a hook" else contextlib.nullcontext():
        with pytest.raises(torch.OutOfMemoryError):
            learn.fit(1)


def test_noise_after_a_resume_is_no_relapse():
    def run(name, *cbs):
        learn = make(plain, guard=RECOVER, opt_func=SGD, dl=dict(bs=4), cbs=[CheckpointCB(name), *cbs])
        learn.fit_one_cycle(8, 30)
        return learn

    with pytest.raises(SystemExit):
        run("broken", Callback(before_batch=lambda cb: cb.train_iter == 400 and sys.exit()))
    learn = run("broken")
    assert not differing(weights(learn), weights(run("whole")))
    assert "before the checkpoint" in learn.guard.findings[0].message


def test_going_back_to_the_start_leaves_no_checkpoint_of_the_ruined_run():
    def stop_on_the_second_start(cb):
        starts.append(cb.train_iter)
        if starts.count(0) == 2:
            raise SystemExit

    starts, company = [], [CheckpointCB("run", every_steps=1), Callback(before_batch=stop_on_the_second_start)]
    learn = make(plain, guard=RECOVER, opt_func=SGD, cbs=company)
    with pytest.raises(SystemExit):
        learn.fit(14, 30)
    assert not list((learn.path / "models/run").glob("*.pth"))


def test_the_fix_for_misnumbered_labels_does_not_drop_a_class():
    x, y = data()
    learn = make(xy=(x, y + 1), guard=RECOVER)
    learn.fit(1)
    assert "subtract 1" in learn.guard.findings[0].fix


def test_rows_that_normalize_has_spoilt_are_not_named():
    frame = patient_table()
    frame.loc[frame.index[3:40:7], "bmi"] = math.inf
    learn = start(lambda: on_table(frame), guard=False).add_cb(GuardCB(recover=True))
    with fails_with("nonfinite-input", "Normalize"):
        learn.fit(1)
    assert learn.guard.report.bad_items.empty


def test_one_line_drops_all_that_was_left_out():
    x, y = data()
    x[3, 0], y[100] = math.nan, 99
    learn = make(xy=(x, y), guard=RECOVER)
    learn.fit(1)
    assert codes(learn) == {"nonfinite-input", "target-out-of-range"}
    assert any("bad = [3, 100];" in finding.fix for finding in learn.guard.findings)
