"Sweeps: their results, their stop rule, and the company that they keep."

import itertools
import math
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.hook import ActivationStats
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger, ProgressCallback, ShowGraphCallback
from fastai.callback.schedule import minimum, slide, steep, valley
from fastai.callback.tracker import EarlyStoppingCallback, SaveModelCallback
from fastai.callback.training import GradientAccumulation
from fastai.losses import CrossEntropyLossFlat
from kit import (
    Apply,
    CpuMixedPrecision,
    body_and_head,
    codes,
    fails_with,
    make,
    net,
    raise_once,
    regression,
    with_cell,
)
from torch import nn

ALL_FOUR = dict(suggest_funcs=(minimum, steep, valley, slide), show_plot=False)


@pytest.mark.parametrize(
    "setup, options",
    [
        (lambda: dict(seed=1), {}),
        (lambda: dict(seed=2, loss_func=CrossEntropyLossFlat(), cbs=[MixUp(), GradientAccumulation(64)]), {}),
        (lambda: dict(cbs=[CpuMixedPrecision()]), dict(end_lr=1)),
        (regression, dict(end_lr=1e4)),
        (lambda: dict(splitter=body_and_head), dict(start_lr=np.array([1e-8, 1e-7]), end_lr=np.array([1, 10]))),
        (dict, dict(start_lr=0.1, end_lr=1e-5)),
    ],
)
def test_guarded_lr_find_equals_stock(setup, options):
    stock = make(guard=False, **setup())
    expected = stock.lr_find(**ALL_FOUR, **options)
    learn = make(**setup())
    assert learn.lr_find(**ALL_FOUR, **options) == expected and not codes(learn)
    assert (learn.recorder.lrs, learn.recorder.losses) == (stock.recorder.lrs, stock.recorder.losses) and learn.opt


def test_a_list_with_a_rate_for_each_group():
    found = make(splitter=body_and_head).safe_lr_find([1e-8, 1e-6], [1, 10], show_plot=False)
    assert found.lrs[0] == 1e-6


def test_without_suggest_funcs():
    found = make().safe_lr_find(suggest_funcs=None)
    assert found == () and len(found.lrs) == len(found.losses) > 50
    assert make().lr_find(suggest_funcs=None) is None


def test_the_latest_sweep_is_drawn_and_the_history_kept():
    learn = make()
    learn.fit(1)
    found = learn.safe_lr_find(num_it=30, show_plot=False)
    for draw in (found.plot, learn.recorder.plot_lr_find):
        draw()
        assert list(plt.gca().lines[0].get_xdata()) == found.lrs[:-5] and len(learn.recorder.losses) == 8
        plt.close("all")


@pytest.mark.parametrize(
    "options",
    [dict(num_it=7), dict(num_it=20, suggest_funcs=slide), dict(num_it=50.5), dict(start_lr=0), dict(end_lr="high")],
)
def test_arguments_are_refused_before_any_work(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        make(lambda: net(Apply(pytest.fail))).safe_lr_find(**options)


def test_a_bad_batch_is_passed_over_and_named():
    learn = make(xy=with_cell(math.nan))
    found = learn.safe_lr_find(show_plot=False)
    assert all(map(math.isfinite, found.losses)) and 1e-4 < found.valley < 1
    assert {(f.code, *f.evidence["items"]) for f in learn.guard.findings} == {("nonfinite-input", 173)}


@pytest.mark.parametrize("factor", [0.01, 20, math.nan])
def test_one_odd_loss_at_the_start_does_not_end_the_sweep(factor):
    factors = itertools.chain([factor] if factor < 1 else [1, factor], itertools.repeat(1))
    found = make(loss_func=lambda p, y: F.cross_entropy(p, y) * next(factors)).safe_lr_find(show_plot=False)
    assert found.lrs[-1] > 0.1


def test_a_blow_up_is_no_finding():
    learn = make(**regression())
    found = learn.safe_lr_find(end_lr=1e12, stop_div=False, show_plot=False)
    assert len(found.lrs) < 90 and not codes(learn)


def test_a_blow_up_that_raises_is_no_finding():
    def loss(pred, y):
        return -torch.distributions.Normal(pred, 1.0).log_prob(y).mean() + F.binary_cross_entropy(pred.sigmoid(), y)

    learn = make(
        **regression(loss_func=loss, model=lambda: nn.Sequential(nn.Linear(64, 10), Apply(lambda x: x + 0 * x.exp())))
    )
    found = learn.safe_lr_find(end_lr=1e6, stop_div=False, show_plot=False)
    assert 50 < len(found.lrs) < 100 and not codes(learn)


def test_a_flat_curve():
    learn = make(loss_func=lambda p, y: p.sum() * 0 + 1)
    learn.safe_lr_find(show_plot=False)
    assert codes(learn) == {"flat-curve"}


def test_a_sweep_that_blows_up_at_once_says_so():
    with fails_with("no-suggestion", "blew up"):
        make(**regression()).safe_lr_find(start_lr=5, end_lr=50)


def test_nothing_is_written_and_no_folder_is_needed():
    class Saver(Callback):
        def after_epoch(self):
            self.learn.save("mine")
            self.learn.export()
            self.learn.load("mine")

    Path("file").touch()
    company = [
        Saver(),
        CSVLogger(),
        SaveModelCallback(),
        EarlyStoppingCallback(),
        ShowGraphCallback(),
    ]
    learn = make(cbs=company, path="file/cannot be a folder").add_cb(ProgressCallback())
    learn.safe_lr_find(num_it=30, show_plot=False)
    assert [p.name for p in Path().iterdir()] == ["file"]


@pytest.mark.parametrize("event", ["before_batch", "after_pred", "after_backward", "after_step"])
def test_nothing_stays_behind(event):
    loss_func = CrossEntropyLossFlat()
    learn = make(loss_func=loss_func, cbs=[MixUp(), ActivationStats(), CpuMixedPrecision()], guard=False)
    names, cbs = set(vars(learn)), list(learn.cbs)
    with pytest.raises(OSError):
        learn.safe_lr_find(cbs=raise_once(event, 9, OSError("stop")))
    assert not torch.is_autocast_enabled("cpu") and learn.loss_func is loss_func
    assert not any(m._forward_hooks for m in learn.model.modules()) and (set(vars(learn)), list(learn.cbs)) == (
        names,
        cbs,
    )


@pytest.mark.parametrize("method", ["safe_lr_find", "lr_find"])
def test_a_sweep_shows_its_bar_but_no_table_of_epochs(method, capsys):
    getattr(make().add_cb(ProgressCallback()), method)(num_it=30, show_plot=False)
    printed = capsys.readouterr().out
    assert "train_loss" not in printed and "%" in printed


def test_a_sweep_that_a_callback_ends_is_not_told_to_start_lower():
    with fails_with("no-suggestion", "Take away the callback"):
        make().safe_lr_find(cbs=raise_once("after_step", 3, CancelFitException()))
