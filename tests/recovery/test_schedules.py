"A lowered rate is the user's schedule, scaled."

import math
import re
from unittest.mock import patch

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.schedule import ParamScheduler, SchedNo, combine_scheds
from fastai.callback.tracker import ReduceLROnPlateau
from fastai.callback.training import ShortEpochCallback
from fastai.learner import Learner
from fastai.optimizer import SGD
from kit import AdamW, body_and_head, differing, make, weights

from fastai_guard import CheckpointCB
from recovery.test_recovery import RECOVER, plain


class TorchScheduler(Callback):
    run_valid = False

    def __init__(self, kind, *args):
        self.kind, self.args = kind, args

    def before_fit(self):
        self.scheduler = self.kind(self.opt.opt, *self.args)

    def after_batch(self):
        self.scheduler.step()


def sets(event):
    return Callback(**{event: lambda cb: cb.opt.set_hyper("lr", np.array([1, 2]) * (0.05, 0.005)[cb.epoch // 2])})


SCHEDULERS = torch.optim.lr_scheduler
SCHEDULES = {
    "steps": lambda: [ParamScheduler({"lr": combine_scheds([0.5, 0.5], [SchedNo(0.1, 0.1), SchedNo(0.01, 0.01)])})],
    "plateau": lambda: [ReduceLROnPlateau(min_delta=10, min_lr=2e-3)],
    "plateau, short epochs": lambda: [ReduceLROnPlateau("train_loss", min_delta=10), ShortEpochCallback(0.5, False)],
    "set before each epoch": lambda: [sets("before_epoch")],
    "set before each step": lambda: [sets("before_step")],
    "set after each batch": lambda: [sets("after_batch")],
    "StepLR": lambda: [TorchScheduler(SCHEDULERS.StepLR, 6, 0.1)],
    "LambdaLR": lambda: [TorchScheduler(SCHEDULERS.LambdaLR, lambda step: 0.1 ** (step // 6))],
    "ExponentialLR": lambda: [TorchScheduler(SCHEDULERS.ExponentialLR, 0.9)],
}


def wrecks(*steps):
    "A callback that spoils the weights after each of `steps`, counted over all that the learner runs."
    taken = []

    def after_step(cb):
        taken.append(None)
        if len(taken) in steps:
            cb.model[-1].weight.data.fill_(math.nan)

    return Callback(after_step=after_step)


def learner(*cbs, guard=RECOVER, opt_func=SGD):
    return make(plain, guard=guard, cbs=cbs, opt_func=opt_func, splitter=body_and_head, dl=dict(n_train=128))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_group_follows_its_schedule(schedule):
    def rates(guard, *steps):
        def note(cb):
            seen[cb.epoch, cb.iter] = [group["lr"] for group in cb.opt.hypers]

        seen, opt_func = {}, AdamW if schedule.endswith("LR") else SGD
        learn = learner(wrecks(*steps), Callback(after_step=note), guard=guard, opt_func=opt_func)
        learn.fit(4, [0.05, 0.1], cbs=SCHEDULES[schedule]())
        return learn, np.array(list(seen.values()))

    (learn, used), (_, own) = rates(RECOVER, 2), rates(False)
    (scale,) = [f.evidence["scale"] for f in learn.guard.findings if "scale" in f.evidence]
    np.testing.assert_allclose(used, own * scale)


@pytest.mark.parametrize("steps", [[2], [7], [2, 9]], ids=["frozen", "unfrozen", "both"])
def test_fine_tune_ends_with_one_rate(steps):
    learn, lines, stock = learner(wrecks(*steps)), [], learner(guard=False)
    learn.logger = lines.append
    for each in learn, stock:
        each.fine_tune(2, 0.1)
    (rate,) = re.findall(r"base_lr=([\d.e-]+)", str(lines))
    assert [f.evidence["lr"] for f in learn.guard.findings if "lr" in f.evidence] == [float(rate)]
    np.testing.assert_allclose(learn.recorder.lrs, np.array(stock.recorder.lrs) * float(rate) / 0.1, rtol=0.05)
    learn.fit(1, 0.1)
    assert set(learn.recorder.lrs) == {0.1}


def test_a_rerun_that_passes_over_the_frozen_fit_keeps_its_lowered_rate():
    def wreck(cb):
        if cb.opt.hypers[-1]["lr"] > 0.06:  # which only the frozen fit reaches
            cb.model[-1].weight.data.fill_(math.nan)

    def script(name):
        learn = learner(CheckpointCB(name), Callback(after_step=wreck))
        learn.fine_tune(2, 0.1)
        assert max(learn.recorder.lrs) < 0.01
        return learn

    with patch.object(Learner, "unfreeze", side_effect=SystemExit), pytest.raises(SystemExit):
        script("broken")
    assert not differing(weights(script("broken")), weights(script("whole")))
