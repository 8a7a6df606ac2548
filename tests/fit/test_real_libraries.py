"tsai and fastxtend change fastai's classes when they are imported, so each scenario has a process of its own."

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

START = f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n"
FASTXTEND = "import fastxtend.callback.lr_finder, fastxtend.callback.profiler\n"
GUARD = "import fastai_guard\n"
SKIPS_AND_RESUMES = """
import math, pathlib, pytest
from kit import *
from fastai_guard import CheckpointCB

learn = make(xy=with_cell(math.nan))
learn.fit(2)
assert "nonfinite-input" in codes(learn) and "guard-bypassed" not in codes(learn) and not nonfinite(learn)
before = weights(learn)
learn.lr_find(show_plot=False)
assert not differing(before, weights(learn))

expected = make(guard=False)
expected.fit(3)
with pytest.raises(SystemExit):
    make(cbs=[CheckpointCB("run", every_steps=3), raise_once("after_pred", 13, SystemExit())]).fit(3)
learn = make(cbs=[CheckpointCB("run", every_steps=3)])
learn.fit(3)
assert not differing(weights(expected), weights(learn))

from apps import build
build("tabular", True).export()
assert b"fastai_guard" not in pathlib.Path("export.pkl").read_bytes()
"""
TSAI = """
import numpy as np, pytest, torch, tsai.utils
from fastai.torch_core import set_seed
from sklearn.datasets import load_digits
from tsai.callback.MVP import MVP
from tsai.data.core import TSClassification, get_ts_dls
from tsai.learner import ts_learner
from tsai.models.InceptionTimePlus import InceptionTimePlus
from kit import codes, differing, fails_with, raise_once, weights
from fastai_guard import CheckpointCB, GuardCB

digits = load_digits()

def learner(*cbs, shuffle=False):
    set_seed(0)
    x, y = (digits.images[:160] / 16).astype("float32"), digits.target[:160]
    splits = list(range(128)), list(range(128, 160))
    dls = get_ts_dls(x, y, splits=splits, tfms=[None, TSClassification()], bs=32, shuffle_train=shuffle)
    return ts_learner(dls, InceptionTimePlus, nf=4, depth=1, cbs=list(cbs))

stock = learner()
stock.fit_one_cycle(2)
learn = learner(GuardCB(), CheckpointCB("run", every_steps=3))
learn.fit_one_cycle(2)
assert not codes(learn) and not differing(weights(stock), weights(learn)), learn.guard.report

learn = learner(GuardCB(), MVP(target_dir="mvp", verbose=False))  # puts in a new head at before_fit
learn.fit(1)
assert codes(learn) <= {"optimizer-stale"}, learn.guard.report
assert set(learn.model.head.parameters()) <= {p for group in learn.opt.param_lists for p in group}

def shuffled(name, step=-1):
    tsai.utils.rng.bit_generator.state = first_state
    learn = learner(GuardCB(), CheckpointCB(name), raise_once("after_loss", step, SystemExit()), shuffle=True)
    learn.fit(3)
    return learn

first_state = tsai.utils.rng.bit_generator.state
expected = shuffled("unbroken")
with pytest.raises(SystemExit):
    shuffled("broken", 6)
assert not differing(weights(expected), weights(shuffled("broken")))
assert codes(shuffled("broken")) == {"fit-already-done"}
digits.images[100, 3, 3] += 1
with fails_with("checkpoint-mismatch"):
    shuffled("broken")
"""


def run(script):
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", START + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("imports", [FASTXTEND + GUARD, GUARD + FASTXTEND], ids=["imported first", "imported last"])
def test_fastxtend(imports):
    run(imports + SKIPS_AND_RESUMES)


def test_tsai():
    run(TSAI)
