"Runs that are taken up again in roundabout ways, and runs that only look like the one in the folder."

import signal
from enum import Enum

import pytest
import torch
import torch.nn.functional as F
from apps import state
from fastai.callback.core import Callback
from fastai.callback.tracker import ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders
from fastai.optimizer import SGD
from kit import body_and_head, codes, data, fails_with, make, net, once, send_once
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

from checkpoint.test_checkpoints import die, saving
from fastai_guard import CheckpointCB, GuardError


def test_a_validation_before_going_on():
    expected = make()
    expected.fit_one_cycle(3)
    learn = saving(send_once("after_pred", 11, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        learn.fit_one_cycle(3)
    learn.validate()
    learn.fit_one_cycle(3)
    assert state(learn) == state(expected)


def test_ctrl_c_then_the_same_call_then_a_new_process():
    def plateau():
        return ReduceLROnPlateau(min_delta=9, patience=2)

    expected = make(cbs=[plateau()])
    expected.fit(6)
    learn = saving(plateau(), send_once("after_pred", 18, signal.SIGINT), die(22), every_steps=3)
    for error in (KeyboardInterrupt, SystemExit):
        with pytest.raises(error):
            learn.fit(6)
    learn = saving(plateau())
    learn.fit(6)
    assert state(learn) == state(expected)


class Noise(Callback):
    def before_epoch(self):
        if self.epoch == 0:
            self.source = torch.Generator().manual_seed(1)

    def before_batch(self):
        self.learn.xb = (self.x + torch.randn(self.x.shape, generator=self.source),)


class HardExamples(Callback):
    def after_epoch(self):
        self.dls.train.sampler.weights[:100] *= 50


def with_sampler(*cbs):
    (x, y), learn = data(), make(cbs=[HardExamples(), *cbs])
    rows = TensorDataset(x.repeat(20, 1), y.repeat(20))
    learn.dls.train = DataLoader(rows, 32, sampler=WeightedRandomSampler(torch.ones(len(rows)), 256))
    return learn


class Phases(Callback):
    Phase = Enum("Phase", "PLAIN DOUBLED")

    def __init__(self):
        self.phase = self.Phase.PLAIN

    def after_epoch(self):
        self.phase = self.Phase.DOUBLED

    def before_batch(self):
        self.learn.xb = (self.x * self.phase.value,)


BUILDS = {
    "a member of an enumeration": lambda *cbs: make(cbs=[Phases(), *cbs]),
    "spectral norm": lambda *cbs: make(lambda: net(nn.utils.spectral_norm(nn.Linear(16, 16))), cbs=cbs),
    "a generator that training makes": lambda *cbs: make(cbs=[Noise(), *cbs]),
    "a sampler's weights": with_sampler,
}


@pytest.mark.parametrize("case", BUILDS)
def test_resumed_and_passed_over_exactly(case):
    expected = BUILDS[case]()
    expected.fit(3)
    with pytest.raises(SystemExit):
        BUILDS[case](CheckpointCB("run", every_steps=3), die(13)).fit(3)
    for _ in range(2):
        learn = BUILDS[case](CheckpointCB("run"))
        learn.fit(3)
        assert state(learn) == state(expected) and "cannot-restore" not in codes(learn)


def test_a_fit_that_raised_raises_again():
    def script():
        learn = saving(every_steps=2, opt_func=SGD, loss_func=lambda p, y: F.mse_loss(p[:, 0], y.float()))
        with pytest.raises(GuardError, match="diverged"):
            learn.fit(3, 30.0)
        learn.fit(3, 1e-3)
        return learn

    first, second = script(), script()
    assert state(first) == state(second) and codes(second) == {"diverged", "fit-already-done"}


@pytest.mark.parametrize(
    "part, change",
    [
        ("learn.cbs", lambda learn: learn.add_cb(GradientClip())),
        ("learn.loss_func", lambda learn: setattr(learn, "loss_func", lambda p, y: F.cross_entropy(p, y) * 2)),
        ("learn.opt", lambda learn: setattr(learn, "opt", SGD(learn.model.parameters(), 0.1))),
        ("the layers of learn.model", lambda learn: learn.model.__setitem__(2, nn.Tanh())),
    ],
)
def test_a_part_that_training_swaps_gets_a_warning(part, change):
    learn = saving(once("before_epoch", 8, lambda: change(learn)))
    learn.fit(2)
    assert [f.evidence["state"] for f in learn.guard.findings] == [[part]]


@pytest.mark.parametrize(
    "mention, build",
    [
        ("4.p", lambda n: saving(model=lambda: net(nn.Dropout(0.1 * n)))),
        ("num_heads", lambda n: saving(model=lambda: net(nn.TransformerEncoderLayer(16, 2 * n, 16)))),
        ("accumulated", lambda n: saving(GradientAccumulation(64 * n))),
    ],
)
def test_an_option_that_shows_in_no_parameter(mention, build):
    build(1).fit(1)
    with fails_with("checkpoint-mismatch", mention):
        build(2).fit(1)


@pytest.mark.parametrize(
    "options",
    [
        lambda rows: dict(batch_size=32, sampler=rows),
        lambda rows: dict(batch_sampler=BatchSampler(SubsetRandomSampler(rows), 32, False)),
    ],
)
def test_the_next_fold_of_a_sampler(options):
    def fold(n):
        valid, learn = list(range(64 * n, 64 * n + 64)), saving()
        splits = [row for row in range(320) if row not in valid], valid
        learn.dls = DataLoaders(*(DataLoader(TensorDataset(*data()), **options(rows)) for rows in splits))
        return learn

    fold(0).fit(1)
    with fails_with("checkpoint-mismatch", "training split"):
        fold(1).fit(1)


def test_one_callback_starts_afresh_for_each_learner(capsys):
    afresh = CheckpointCB("run", resume=False)
    for learn in (make(), make(seed=1)):
        learn.fit(1, cbs=afresh)
    assert not codes(learn) and "Starting afresh" in capsys.readouterr().out


def test_start_epoch_past_the_frozen_fit_of_fine_tune():
    learn = make(splitter=body_and_head, cbs=[SaveModelCallback()])
    learn.fine_tune(4, start_epoch=2)
    assert len(learn.recorder.values) == 2
