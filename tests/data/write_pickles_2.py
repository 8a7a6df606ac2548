"Write pickles-2.pkl and snapshots-2.pkl. It was run on commit 3523d9b, and the files are never written again."

import contextlib
import math
import pickle
import random
from pathlib import Path

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.optimizer import SGD, ranger
from fastai.test_utils import synth_learner
from kit import make, weights
from torch import nn

from fastai_guard import CheckpointCB, GuardCB, GuardError, GuardWarning


def small(**options):
    def model():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))

    x = torch.arange(32.0).view(16, 2) / 32
    xy = [row.clone() for row in x], [row[:1] * 2 for row in x]
    return make(model, xy, dict(bs=2, n_train=12), loss_func=nn.MSELoss(), **options)


def snapshot():
    "A learner that has moved on since its snapshot, with state of every kind that a snapshot has a record for."
    notes = Callback()
    vars(notes).update(array=np.arange(4), rng=random.Random(1), table=[[n] for n in range(1100)], names={"a": {1}})
    learn = small(opt_func=ranger, cbs=[notes, EarlyStoppingCallback(patience=99)])
    learn.fit(12, 0.01)
    taken, then = learn.snapshot(), weights(learn)
    learn.fit(1, 0.05)
    next_fit = weights(learn)
    notes.array[0], notes.table[7][0], notes.names = 9, -1, {}
    notes.rng.random()
    return {"learn": learn, "snapshot": taken, "then": then, "next fit": next_fit}


def discarded():
    learn = small(opt_func=SGD)
    with contextlib.suppress(GuardError):
        learn.fit(3, 1e20)
    rolled_back, replaced = weights(learn), learn.guard.discarded
    replaced.restore()
    wrecked = weights(learn)
    learn.model.load_state_dict(rolled_back)
    return {"learn": learn, "snapshot": replaced, "then": wrecked}


guard = GuardCB(recover=True, max_bad_batches=3, ignore="all-frozen")
learn = synth_learner()
learn.dls.train_ds.tensors[0][7] = math.nan
learn.fit(1, cbs=guard)
try:
    synth_learner(model=nn.Linear(2, 1), cbs=GuardCB()).fit(torch.ones(2))
except GuardError as error:
    crash = error
things = {
    "finding": guard.findings[0],
    "error": GuardError(guard.findings),
    "warning": GuardWarning(guard.findings[0]),
    "report": synth_learner(n_trn=0).diagnose(),
    "guard": guard,
    "checkpoint": CheckpointCB("run", every_steps=3, keep=1, on_change="restart"),
    "crash": crash,
    "data report": learn.check_data(),
}
Path(__file__).with_name("pickles-2.pkl").write_bytes(pickle.dumps(things))
Path(__file__).with_name("snapshots-2.pkl").write_bytes(pickle.dumps({"taken": snapshot(), "discarded": discarded()}))
