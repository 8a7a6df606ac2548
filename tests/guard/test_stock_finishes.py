"What stock fastai finishes, a plain guard finishes too."

import errno
import math
import os
import shutil
from pathlib import Path

import pytest
import simdevice
import torch
from fastai.callback.core import Callback, CancelStepException
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.learner import Learner
from fastai.losses import BaseLoss
from fastcore.basics import noop
from kit import codes, data, differing, fails_with, make, net, nonfinite, raise_once, weights, with_cell, with_label
from torch import nn

from fastai_guard import CheckpointCB

ON_SIM = dict(device="sim:0")


def assert_same_as_stock(build, epochs=1):
    results = []
    for guard in (False, True):
        (learn := build(guard)).fit(epochs)
        results.append(weights(learn))
    assert not codes(learn) and not differing(*results)
    return learn


# ---- Gradients that a callback cleans


def with_nan_gradients(steps, **options):
    "A learner whose first layer gets a NaN gradient at each of `steps`."
    learn = make(**options)
    learn.model[0].bias.register_hook(lambda grad: grad * math.nan if learn.train_iter in steps else grad)
    return learn


def clean(cb):
    for p in cb.model.parameters():
        p.grad.nan_to_num_(0.0)


def cancel_if_bad(cb):
    if not all(p.grad.isfinite().all() for p in cb.model.parameters()):
        raise CancelStepException


@pytest.mark.parametrize("steps", [[0, 3], range(16)], ids=["some", "all"])
@pytest.mark.parametrize("others", [list, lambda: [GradientClip()], lambda: [GradientAccumulation(64)]])
def test_a_callback_may_clean_the_gradients(others, steps):
    assert_same_as_stock(
        lambda guard: with_nan_gradients(steps, guard=guard, cbs=[Callback(before_step=clean), *others()]), 2
    )


def test_a_callback_may_cancel_the_step_itself():
    assert_same_as_stock(
        lambda guard: with_nan_gradients([0, 3], guard=guard, cbs=[Callback(before_step=cancel_if_bad)])
    )


def listener():
    return Callback(before_step=lambda cb: None)


def test_gradients_that_a_callback_leaves_bad_are_skipped_as_without_it():
    results = []
    for cbs in [], [listener()]:
        (learn := with_nan_gradients([3], cbs=[GradientClip(), *cbs])).fit(1)
        results.append(
            (weights(learn), learn.recorder.losses, [f.evidence["parameters"] for f in learn.guard.findings])
        )
    assert not differing(results[0][0], results[1][0]) and results[0][1:] == results[1][1:]
    assert results[1][2] == [["0.bias"]]


def test_a_run_of_gradients_that_stay_bad_still_ends_the_fit():
    learn = with_nan_gradients(range(99), guard=dict(max_bad_batches=3), cbs=[listener()])
    with fails_with("nonfinite-gradient", "3 batches in a row"):
        learn.fit(1)
    assert not nonfinite(learn)


@pytest.mark.parametrize("before_step, expected", [(clean, set()), (lambda cb: None, {"nonfinite-gradient"})])
def test_sweeps_and_diagnose_wait_for_the_callback_too(before_step, expected):
    learn = with_nan_gradients([0, 3], cbs=[Callback(before_step=before_step)])
    assert {finding.code for finding in learn.diagnose()} == expected
    learn.safe_lr_find(num_it=40, show_plot=False)
    assert codes(learn) == expected


def test_a_bad_row_is_skipped_whatever_the_callback_does():
    learn = make(xy=with_cell(math.nan), cbs=[Callback(before_step=clean)])
    learn.fit(1)
    assert codes(learn) == {"nonfinite-input"} and not nonfinite(learn)


# ---- Losses that renumber their labels


class Renumbers(nn.CrossEntropyLoss):
    def __init__(self, renumber):
        super().__init__()
        self.renumber = renumber

    def forward(self, pred, y):
        return super().forward(pred, self.renumber(y))


RENUMBERING = {
    "from 1": (lambda: (data()[0], data()[1] + 1), lambda: Renumbers(lambda y: y - 1)),
    "rare void": (lambda: with_label(255), lambda: Renumbers(lambda y: y.masked_fill(y == 255, -100))),
    "in place": (lambda: with_label(255), lambda: Renumbers(lambda y: y.masked_fill_(y == 255, -100))),
    "flattened": (lambda: (data()[0], data()[1] + 1), lambda: BaseLoss(Renumbers, lambda y: y - 1)),
}


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
@pytest.mark.parametrize("how", RENUMBERING)
def test_a_subclass_may_renumber_its_labels(how, device):
    xy, loss = RENUMBERING[how]
    learn = assert_same_as_stock(lambda guard: make(xy=xy(), loss_func=loss(), dl=dict(device=device), guard=guard), 2)
    assert "target-out-of-range" not in {finding.code for finding in [*learn.diagnose(), *learn.check_data()]}


def test_a_label_that_is_still_out_of_range_is_refused():
    with fails_with("target-out-of-range"):
        make(xy=with_label(12), loss_func=Renumbers(lambda y: y + 0), dl=ON_SIM).fit(1)


def test_neither_of_them_makes_the_guard_wait_more_than_once_a_batch():
    def waits(guard):
        counts = []
        count = Callback(before_batch=lambda cb: counts.append(simdevice.counts["syncs"]))
        make(net, loss_func=Renumbers(lambda y: y + 0), dl=ON_SIM, guard=guard, cbs=[count, listener()]).fit(2)
        return counts[16] - counts[15]

    assert waits(True) <= waits(False) + 1


# ---- Drives


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.EACCES, errno.EBUSY], ids=["bucket", "scanner", "mounted"])
def test_files_are_written_where_they_cannot_be_renamed(number, monkeypatch):
    def refuse(*args):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr("time.sleep", noop)
    learn = make(cbs=[SaveModelCallback(), CheckpointCB("run")])
    learn.fit(2)
    assert not codes(learn) and sorted(os.listdir("models")) == ["model.pth", "run"]
    assert [file.name for file in Path("models/run").glob("[!.]*")] == ["000000016.pth"]
    assert torch.load("models/model.pth").keys() == learn.model.state_dict().keys()


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr)
def test_a_copy_that_is_cut_short_keeps_the_earlier_file(error, monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    def cut_short(source, target, copy=shutil.copyfile):
        if ".draft" not in str(source):
            return copy(source, target)
        Path(target).write_bytes(b"half")
        raise error

    learn = make()
    earlier = learn.save("model").read_bytes()
    learn.fit(1)
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(shutil, "copyfile", cut_short)
    with pytest.raises(type(error)):
        learn.save("model")
    assert Path("models/model.pth").read_bytes() == earlier and os.listdir("models") == ["model.pth"]


# ---- Loops that send their events in a way of their own


def replace_loop(monkeypatch, send):
    def with_events(self, work, name, cancel, final=noop):
        try:
            send(self, f"before_{name}")
            work()
        except cancel:
            send(self, f"after_cancel_{name}")
        send(self, f"after_{name}")
        final()

    monkeypatch.setattr(Learner, "_with_events", with_events)


def call_each(learn, event):
    for cb in learn.cbs.sorted("order"):
        cb(event)


def test_events_that_go_through_call_one_are_supervised(monkeypatch):
    (expected := make(xy=with_cell(math.nan))).fit(2)
    replace_loop(monkeypatch, lambda learn, event: learn._call_one(event))
    stop = raise_once("after_batch", 11, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        make(xy=with_cell(math.nan), cbs=[CheckpointCB("run"), stop]).fit(2)
    learn = make(xy=with_cell(math.nan), cbs=[CheckpointCB("run"), type(stop)()])
    learn.fit(2)
    assert codes(learn) <= {"nonfinite-input"} and not differing(weights(expected), weights(learn))
    assert learn.lr_find(num_it=30, show_plot=False).valley > 0


@pytest.mark.parametrize("which", ["", "batch"], ids=["all events", "those of a batch"])
def test_a_loop_that_calls_the_callbacks_itself_runs_as_in_stock_fastai(which, monkeypatch):
    replace_loop(monkeypatch, lambda learn, event: call_each(learn, event) if which in event else learn(event))
    (stock := make(guard=False)).fit(2)
    (learn := make()).fit(2)
    assert codes(learn) == {"guard-bypassed"} and not differing(weights(stock), weights(learn))


def test_such_a_loop_does_not_resume_a_run_wrongly(monkeypatch):
    stop = raise_once("after_batch", 11, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        make(cbs=[CheckpointCB("run"), stop]).fit(2)
    replace_loop(monkeypatch, call_each)
    with fails_with("guard-bypassed"):
        make(cbs=[CheckpointCB("run"), type(stop)()]).fit(2)
