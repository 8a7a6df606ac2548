"""Runs whose checkpoints are kept in tests/data, as each version of the format wrote them. Never write those again.

`python released_runs.py FOLDER NAME...` breaks those runs off under FOLDER. The data are exact in binary, so that
their hashes are the same on every machine.
"""

import contextlib
import math
import sys
from pathlib import Path

import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.callback.training import GradientAccumulation
from fastai.metrics import mae
from fastai.optimizer import SGD, ranger
from fastai.tabular.core import Categorify
from fastai.tabular.data import TabularDataLoaders
from fastai.tabular.learner import tabular_learner
from fastai.torch_core import set_seed
from fastcore.basics import noop
from kit import Apply, CpuMixedPrecision, body_and_head, make, raise_once
from torch import nn

from fastai_guard import CheckpointCB, GuardCB


def small(cbs, **options):
    def model():
        noise = Apply(lambda h: h * torch.rand_like(h))  # dropout's masks differ between builds of PyTorch
        return nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2), noise, nn.Linear(2, 1))

    x = torch.arange(64.0).view(32, 2) / 64
    return make(model, (x, x[:, :1] * 2), dict(bs=4, n_train=24), loss_func=nn.MSELoss(), cbs=cbs, **options)


def fine_tune(*cbs, **options):
    company = [EarlyStoppingCallback(patience=9), CSVLogger(), *cbs]
    learn = small(company, opt_func=ranger, splitter=body_and_head, **{"metrics": mae} | options)
    learn.fine_tune(3, 0.05)
    return learn


def mixed_precision(*cbs):
    learn = small([CpuMixedPrecision(init_scale=4.0, growth_interval=2), GradientAccumulation(8), *cbs])
    learn.fit_one_cycle(3, 0.05)
    return learn


def tabular(*cbs):
    set_seed(0)
    frame = pd.DataFrame({"a": [n / 32 for n in range(32)], "kind": list("abcd") * 8, "y": list("no") * 16})
    names = dict(cat_names=["kind"], cont_names=["a"], y_names="y", valid_idx=range(24, 32))
    learn = tabular_learner(TabularDataLoaders.from_df(frame, procs=[Categorify], bs=4, **names), layers=[4], path=".")
    learn.add_cbs([GuardCB(), *cbs]).remove_cb(ProgressCallback)
    learn.logger = noop
    learn.fit(1, 0.05)
    learn.fit_one_cycle(3, 0.05)
    return learn


class RaisesAWeight(Callback):
    def after_epoch(self):
        self.loss_func.pos_weight *= 4


def class_weights(*cbs):
    learn = small([RaisesAWeight(), *cbs], metrics=mae)
    learn.loss_func, learn.recorder.train_metrics = nn.BCEWithLogitsLoss(pos_weight=torch.ones(1)), True
    learn.fit(3, 0.05)
    return learn


RUNS = {run.__name__: run for run in (fine_tune, mixed_precision, tabular, class_weights)}


def recovering(cbs, x, lr, model=lambda: nn.Linear(2, 1)):
    xy, options = (x, torch.arange(32.0).view(32, 1) / 32), dict(loss_func=nn.MSELoss(), opt_func=SGD)
    learn = make(model, xy, dict(bs=4, n_train=24), guard=dict(recover=True), cbs=cbs, **options)
    learn.fit(12, lr)
    return learn


def lowered_rate(*cbs):
    return recovering(cbs, torch.arange(64.0).view(32, 2) / 64, 8.0)


def wild_batch(*cbs):
    x = torch.arange(64.0).view(32, 2) / 64
    x[5] = 2.0**20
    return recovering(cbs, x, 0.125)


def at_most_two_rows(x):
    if len(x) > 2:
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return x


def bad_row_in_parts(*cbs):
    x = torch.arange(64.0).view(32, 2) / 64
    x[5, 0] = math.nan
    return recovering(cbs, x, 0.125, lambda: nn.Sequential(nn.Linear(2, 1), Apply(at_most_two_rows)))


RECOVERED_RUNS = {run.__name__: run for run in (lowered_rate, wild_batch, bad_row_in_parts)}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        stop = raise_once("after_loss", 9 if name in RUNS else 57, SystemExit())
        with contextlib.suppress(SystemExit):
            (RUNS | RECOVERED_RUNS)[name](CheckpointCB(Path(sys.argv[1], name), every_steps=3, keep=1), stop)
