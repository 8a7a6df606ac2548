"What users put into a subclass of `Learner`, a patch or an argument works as it does in stock fastai."

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from apps import build
from fastai.callback.training import GradientClip
from fastai.learner import Learner
from kit import codes, differing, make, weights, with_cell

from fastai_guard import GuardCB


def as_a(cls, learn):
    learn.__class__ = cls
    return learn.add_cb(GuardCB())


class Releases(Learner):
    def export(self, fname="export.pkl"):
        super().export(f"v2_{fname}")


def test_an_export_that_changes_the_name(monkeypatch):
    Path("export.pkl").write_text("another file")
    learn = as_a(Releases, build("tabular"))
    learn.export()
    whole = Path("v2_export.pkl").read_bytes()
    monkeypatch.setattr(torch, "save", lambda _, file, **options: (Path(file).write_text("cut"), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        learn.export()
    assert Path("export.pkl").read_text() == "another file" and Path("v2_export.pkl").read_bytes() == whole


def test_a_subclass_from_a_notebook_is_exported_without_the_package():
    class Local(Learner):
        def predict(self, item):
            return super().predict(item)

        def one_batch(self, n, batch):
            super().one_batch(n, batch)

    as_a(Local, build("tabular")).export()
    assert b"fastai_guard" not in Path("export.pkl").read_bytes()


def test_patches_that_take_any_arguments():
    script = """
from fastai.callback.all import *
from fastai.learner import Learner
from fastai.test_utils import synth_learner

def patch(name, stock):
    setattr(Learner, name, lambda self, *args, **kwargs: stock(self, *args, **kwargs))

for name in "fit fit_one_cycle get_preds lr_find save".split():
    patch(name, getattr(Learner, name))
from fastai_guard import GuardCB

learn = synth_learner(cbs=GuardCB())
learn.lr_find(1e-5, 1, show_plot=False), learn.fit_one_cycle(2, 0.1), learn.fit(1)
assert len(learn.get_preds(0)[0]) == 160 and learn.save("model").exists() and not learn.guard.findings
"""
    assert subprocess.run([sys.executable, "-W", "ignore", "-c", script]).returncode == 0


@pytest.mark.parametrize("method", ["fit", "fit_one_cycle"])
def test_callbacks_in_an_iterator(method):
    getattr(stock := make(guard=False), method)(1, cbs=[GradientClip(0.01)])
    getattr(learn := make(), method)(1, cbs=filter(None, [GradientClip(0.01)]))
    assert not differing(weights(stock), weights(learn))
    getattr(make(guard=False, xy=with_cell(math.nan)), method)(1, cbs={"guard": (guard := GuardCB())}.values())
    assert [finding.code for finding in guard.findings] == ["nonfinite-input"]


class SkipsBigBatches(Learner):
    def one_batch(self, n, batch):
        try:
            super().one_batch(n, batch)
        except torch.OutOfMemoryError:
            self.opt.zero_grad()


@pytest.mark.parametrize("device, at", [("cpu", 2), ("sim", 7)])
def test_an_error_that_a_subclass_catches_leaves_no_torch_mode_behind(device, at):
    def loss(pred, y):
        calls.append(None)
        if len(calls) == at:
            raise torch.OutOfMemoryError
        return F.cross_entropy(pred, y)

    calls = []
    as_a(SkipsBigBatches, make(guard=False, loss_func=loss, dl=dict(device=device))).fit(2)
    assert not torch.overrides.has_torch_function([torch.ones(1)])


def test_a_logger_that_takes_only_rows(capsys):
    learn = make(xy=with_cell(math.nan))
    learn.logger = lambda row: f"{row[1]:.3f}"
    learn.fit(1)
    assert codes(learn) and "GuardCB found nonfinite-input" in capsys.readouterr().out
