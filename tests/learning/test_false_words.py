"Sound work that looks like a fault, and faults that look like drift."

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from datasets_kit import digits, mlp, on_table, on_tensors, patient_table, start
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.torch_core import params
from kit import codes
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastai_guard import GuardCB

from .learners import classifier


@pytest.mark.parametrize("recover", [False, True])
@pytest.mark.parametrize("where, size", [("callback", 20), ("loss", 20), ("loss", 3)])
def test_a_term_that_starts_late(where, size, recover):
    def term(pred):
        return size + pred.square().mean() / 100

    def add_term(cb):
        if cb.training and cb.train_iter > 40 and where == "callback":
            cb.learn.loss_grad = cb.loss_grad + term(cb.pred)
            cb.learn.loss = cb.loss_grad.clone()

    def loss(pred, y):
        return (
            F.cross_entropy(pred, y) + term(pred) if learn.epoch > 1 and where == "loss" else F.cross_entropy(pred, y)
        )

    learn = start(lambda: on_tensors(*digits(), mlp(64, 10), loss, cbs=Callback(after_loss=add_term)), guard=False)
    learn.add_cb(GuardCB(recover=recover)).fit(13 if size == 3 else 5)
    assert not codes(learn), learn.guard.report


def test_a_late_rise_of_the_same_loss_is_still_a_blow_up():
    learn = classifier(cbs=Callback(before_epoch=lambda cb: cb.opt.set_hyper("lr", 10 if cb.epoch > 1 else 0.01)))
    learn.fit(3)
    assert codes(learn) == {"blow-up"}


class Pair(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.teacher, self.student, self.consult = mlp(64, 10), mlp(64, 10), run
        self.teacher(digits()[0]).sum().backward()  # as its own training would leave it

    def forward(self, x):
        return self.student(x) + self.consult(self.teacher, x)


@pytest.mark.parametrize(
    "run, expected",
    [
        (torch.no_grad()(lambda teacher, x: teacher(x)), set()),
        (lambda teacher, x: teacher(x).detach(), set()),
        (lambda teacher, x: teacher(x), {"optimizer-incomplete"}),
        (
            lambda teacher, x: checkpoint(teacher, x.clone().requires_grad_(), use_reentrant=True),
            {"optimizer-incomplete"},
        ),
    ],
    ids=["no_grad", "detached", "trained", "checkpointed"],
)
def test_a_teacher_outside_the_optimizer(run, expected):
    learn = start(lambda: on_tensors(*digits(160), Pair(run), F.cross_entropy, splitter=lambda m: params(m.student)))
    learn.fit(1)
    assert codes(learn) == expected


@pytest.mark.parametrize("signal, expected", [(0.25, set()), (0, {"not-learning"})])
def test_a_weak_signal_has_been_learnt_and_none_has_not(signal, expected):
    def build():
        x = torch.randn(50_000, 8)
        clicks = (torch.rand(50_000) < (signal * x[:, 0] - 3).sigmoid()).long()
        batches = list(zip(x.split(500), clicks.split(500), strict=True))
        dls = DataLoaders(DataLoader(batches[:90], bs=None, shuffle=True), DataLoader(batches[90:], bs=None))
        return Learner(dls, nn.Linear(8, 2), F.cross_entropy)

    learn = start(build)
    learn.fit_one_cycle(5, 0.1)
    assert codes(learn) == expected


t = np.arange(400)


def shift_of(values):
    learn = start(lambda: on_table(patient_table().assign(extra=values), splits=(list(t[:320]), list(t[320:]))))
    return [finding for finding in learn.diagnose() if finding.code == "split-shift"]


def test_a_series_that_falls_is_not_said_to_be_in_other_units():
    values = np.where(t < 320, 5 + 1.5 * np.sin(t / 20), 0.14 + 0.05 * np.sin(t / 7))
    assert "really moved" in shift_of(values)[0].fix
    values[:320] = np.random.default_rng(0).permutation(values[:320])
    assert shift_of(values)[0].fix.startswith("Convert")


@pytest.mark.parametrize("before, after", [(2023.0, 2024.0), (0.0, 1.0), (0.1, 0.2), (2023.0, 2023.0)])
def test_a_column_that_is_constant_in_training(before, after):
    found = shift_of(np.where(t < 320, before, after))
    assert [finding.evidence["columns"] for finding in found] == [["extra"]] * (before != after)
