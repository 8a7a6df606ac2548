"A fit that fails leaves its last finished step, and the guard's advice is never refused."

import math
import os
import signal
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
from apps import state
from checkpoint.test_checkpoints import at, files, saving
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.callback.training import GradientAccumulation
from fastai.data.load import DataLoader
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from fit.test_properties import EVENTS
from kit import CpuMixedPrecision, codes, differing, fails_with, make, net, once, raise_once, regression, weights
from torch import nn

from fastai_guard import CheckpointCB, GuardError


def crash():
    raise ValueError("a bug")


def logged():
    return [row.rpartition(",")[0] for row in Path("history.csv").read_text().split()]


@pytest.mark.parametrize("event", EVENTS[1:])
def test_a_crash_at_any_event(event):
    def build(*more):
        cbs = [MixUp(), GradientAccumulation(64), CSVLogger(), EarlyStoppingCallback(patience=9), *more]
        return make(cbs=cbs, loss_func=CrossEntropyLossFlat(), guard=EVENTS.index(event) % 2 == 0)

    expected = build()
    expected.fit_one_cycle(3)
    log = logged()
    with pytest.raises(ValueError, match="a bug"):
        build(CheckpointCB("run"), once(event, at(event), crash)).fit_one_cycle(3)
    assert len(files()) == 1 and abs(files()[0] - at(event)) <= 1
    learn = build(CheckpointCB("run"))
    learn.fit_one_cycle(3)
    assert state(learn) == state(expected) and logged() == log


def test_weights_that_a_callback_has_swapped_are_not_saved():
    class Swap(Callback):
        def before_validate(self):
            self.model[0].weight.data.neg_()

    learn = saving(Swap(), once("after_validate", 8, crash))
    with pytest.raises(ValueError):
        learn.fit(2)
    assert files() == [] and "checkpoint-failed" in codes(learn)


def test_a_flag_that_flips_at_each_epoch():
    class Alternate(Callback):
        def __init__(self):
            self.doubled = False

        def before_epoch(self):
            self.doubled = not self.doubled

        def before_batch(self):
            self.learn.xb = (self.x * 2,) if self.doubled else self.xb

    expected = make(cbs=[Alternate()])
    expected.fit(3)
    with pytest.raises(ValueError):
        saving(Alternate(), raise_once("after_pred", 11, ValueError("a bug"))).fit(3)
    learn = saving(Alternate())
    learn.fit(3)
    assert state(learn) == state(expected)


@pytest.mark.parametrize("step, left", [(3, []), (19, [16])])
def test_after_a_rollback_the_checkpoint_is_of_the_point_it_went_back_to(step, left):
    expected = make()
    expected.fit_one_cycle(3)
    learn = saving(once("after_batch", step, lambda: learn.model[-1].bias.data.fill_(math.inf)), every_steps=1)
    learn.checkpoint.keep = 1
    with fails_with("diverged"):
        learn.fit_one_cycle(3)
    assert files() == left
    again = saving()
    again.fit_one_cycle(3)
    assert state(again) == state(expected)


def test_a_fit_that_diverged_at_once_does_not_take_the_next_ones_place():
    def script():
        learn = saving(**regression())
        with fails_with("diverged"):
            learn.fit(3, 1e9)
        learn.fit(1, 1e-3)
        return learn

    assert state(script()) == state(script())


@pytest.mark.parametrize("every_steps", [None, 2])
def test_a_smaller_batch_after_running_out_of_memory_starts_afresh(every_steps):
    full = raise_once("after_pred", 5, torch.OutOfMemoryError("CUDA out of memory."))
    with pytest.raises(torch.OutOfMemoryError):
        saving(full, every_steps=every_steps).fit(2)
    if every_steps:
        with fails_with("checkpoint-mismatch", "optimizer"):
            saving(opt_func=SGD).fit(2)
    learn = saving(GradientAccumulation(32), dl=dict(bs=16))
    learn.fit(2)
    assert codes(learn) == {"checkpoint-changed"} and files() == [32] and Path("models/run.old/000000005.pth").exists()
    with pytest.raises(GuardError):
        saving().fit(2)


def test_waiting_gradients_lose_their_scale_when_the_precision_changes():
    def run(*cbs):
        learn = make(lambda: nn.Linear(64, 10), cbs=[GradientAccumulation(64), *cbs], opt_func=SGD)
        learn.fit(1, 0.1)
        return learn

    with pytest.raises(ValueError):
        run(CheckpointCB("run"), CpuMixedPrecision(init_scale=256.0), raise_once("before_batch", 3, ValueError("a")))
    learn = run(CheckpointCB("run"))
    torch.testing.assert_close(weights(learn), weights(run()), atol=1e-3, rtol=1e-2)
    assert codes(learn) == {"checkpoint-changed"}


def test_frozen_weights_are_in_one_file_until_the_last():
    class Body(nn.Module):
        def __init__(self):
            super().__init__()
            self.fixed, self.average = (nn.Embedding(2**15, 16).requires_grad_(False) for _ in range(2))

        def forward(self, x):
            if self.training:
                self.average.weight.data[: len(x)] += x.detach() / 100
            return x + self.fixed.weight[: len(x)] + self.average.weight[: len(x)]

    expected = make(lambda: net(Body()))
    expected.fit(2)
    with pytest.raises(ValueError):
        saving(raise_once("before_batch", 10, ValueError("a")), every_steps=3, model=lambda: net(Body())).fit(2)
    [constants] = Path("models/run").glob("*.constants")
    assert "4.fixed.weight" not in torch.load("models/run/000000010.pth")["model"]
    constants.rename("away")
    with fails_with("checkpoint-failed", constants.name):
        saving(model=lambda: net(Body())).fit(2)
    Path("away").rename(constants)
    learn = make(lambda: net(Body()), cbs=[CheckpointCB("run", keep=1)], seed=None)
    learn.fit(2)
    assert state(learn) == state(expected) and not constants.exists()
    net(Body()).load_state_dict(torch.load("models/run/000000016.pth")["model"])


def in_bare_except():
    try:
        signal.raise_signal(signal.SIGTERM)
    except:  # noqa: E722
        pass


def in_weakref_callback():
    weakref.finalize(set(), signal.raise_signal, signal.SIGTERM)  # Python drops what such a callback raises


def to_the_whole_group():
    os.killpg(os.getpid(), signal.SIGTERM)  # the job leads a group of its own
    time.sleep(1)  # for the workers to die


def job(*cbs, workers=0):
    learn = make(cbs=cbs)
    learn.dls.train = DataLoader(learn.dls.train.dataset, bs=32, shuffle=True, num_workers=workers)
    learn.fit_one_cycle(3, 1e-2)
    return weights(learn)


@pytest.mark.parametrize(
    "action, event, step, workers",
    [
        ("in_bare_except", "after_pred", 8, 0),
        ("in_weakref_callback", "after_pred", 8, 0),
        ("to_the_whole_group", "after_step", 11, 2),
    ],
)
def test_sigterm_ends_the_process_and_leaves_a_checkpoint(action, event, step, workers):
    code = f"from {__name__} import *; job(CheckpointCB('run'), once({event!r}, {step}, {action}), workers={workers})"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    child = subprocess.run(
        [sys.executable, "-c", code], env=env, start_new_session=True, capture_output=True, text=True
    )
    assert child.returncode == -signal.SIGTERM, child.stderr[-500:]
    assert files() == [12 if workers else 8]
    assert not differing(job(workers=workers), job(CheckpointCB("run"), workers=workers))
