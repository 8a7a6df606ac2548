"One setting is edited between two runs. The rerun has that setting or is refused, and an unedited one is neither."

import random
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from apps import APPS, build, recipe, state, table
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.tracker import EarlyStoppingCallback
from fastai.callback.training import GradientClip
from fastai.data.core import TfmdDL, Transform
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy, error_rate
from fastai.optimizer import Adam
from kit import body_and_head, codes, fails_with, finding, make, net, raise_once, send_once, unseed
from torch import nn

from checkpoint.test_checkpoints import files, saving
from fastai_guard import CheckpointCB, GuardError


class Scale(nn.Module):
    def __init__(self, by, shift):
        super().__init__()
        self.factor, self.calls = by, 0
        self.register_buffer("shift", torch.tensor(shift))

    def forward(self, x):
        self.calls += 1
        return x * self.factor + self.shift


class Noise(Transform):
    def __init__(self, std):
        self.sigma = std

    def encodes(self, x):
        self.last = random.random()
        return x + self.last * self.sigma if x.is_floating_point() else x


class Counter(Callback):
    def __init__(self, every, weights):
        self.options, self.w = {"every": every, "seen": 0}, torch.tensor(weights)

    def before_fit(self):
        self.period = self.options["every"] * 2

    def after_step(self):
        self.options["seen"] += 1


FIXED, SHAPING, FREE = "fixed", "shaping", "free"
EDITS = {  # the group, the two values, and how to read the setting back
    "factor": (FIXED, 1.0, 2.0, lambda learn: learn.model[4].factor),
    "shift": (FIXED, 0.0, 0.5, lambda learn: learn.model[4].shift.item()),
    "weight": (FIXED, 1.0, 3.0, lambda learn: learn.loss_func.func.weight[0].item()),
    "label_smoothing": (FIXED, 0.0, 0.1, lambda learn: learn.loss_func.func.label_smoothing),
    "eps": (FIXED, 1e-5, 1e-3, lambda learn: learn.opt.hypers[0]["eps"]),
    "sigma": (SHAPING, 0.1, 0.2, lambda learn: learn.dls.train.after_batch[0].sigma),
    "distrib": (SHAPING, 0.5, 0.25, lambda learn: learn.mix_up.distrib.concentration1.item()),
    "max_norm": (SHAPING, 1.0, 2.0, lambda learn: learn.gradient_clip.max_norm),
    "patience": (SHAPING, 8, 9, lambda learn: learn.early_stopping.patience),
    "metric": (FREE, accuracy, error_rate, lambda learn: learn.metrics[0].func),
    "every": (FREE, 3, 4, lambda learn: learn.counter.options["every"]),
    "w": (FREE, 1.0, 2.0, lambda learn: learn.counter.w.item()),
}


def script(rng, edited=None, stop=()):
    "A learner with the first value of each setting, but for `edited`, and a function that trains it."
    value = {name: edit[2 if name == edited else 1] for name, edit in EDITS.items()}
    loss = CrossEntropyLossFlat(
        weight=torch.tensor([value["weight"]] + [1.0] * 9), label_smoothing=value["label_smoothing"]
    )
    cbs = [MixUp(value["distrib"]), GradientClip(value["max_norm"]), EarlyStoppingCallback(patience=value["patience"])]
    options = dict(opt_func=partial(Adam, eps=value["eps"]), metrics=value["metric"], splitter=body_and_head)
    options |= dict(model=lambda: net(Scale(value["factor"], value["shift"])), loss_func=loss, guard=rng.random() < 0.5)
    learn = saving(*cbs, Counter(value["every"], value["w"]), *stop, every_steps=rng.choice([None, 3]), **options)
    learn.dls.train = TfmdDL(
        learn.dls.train.dataset[:128], bs=32, shuffle=True, after_batch=Noise(value["sigma"]), num_workers=0
    )
    return learn, partial(getattr(learn, rng.choice(["fit", "fit_one_cycle", "fine_tune"])), 2, 1e-2)


@pytest.mark.parametrize("seed", range(2 * len(EDITS)))
def test_a_rerun_has_the_edited_setting_or_is_refused(seed):
    rng, name, finished = random.Random(seed), list(EDITS)[seed // 2], seed % 2
    group, _, new, read = EDITS[name]
    if finished:
        script(random.Random(seed))[1]()
    else:
        event, step = rng.choice(["before_batch", "after_loss", "after_step"]), rng.randint(4, 6)
        stop = rng.choice([send_once(event, step, signal.SIGINT), raise_once(event, step, KeyError("a bug"))])
        with pytest.raises((KeyboardInterrupt, KeyError)):
            script(random.Random(seed), stop=[stop])[1]()
    for _ in range(2):  # what was allowed once is allowed again
        learn, train = script(random.Random(seed), name)
        if group == FIXED or (group == SHAPING and finished):
            with fails_with("checkpoint-mismatch", name):
                train()
        else:
            train()
            assert learn.counter.options["seen"] in (8, 12)
            assert finished or name == "every" or learn.counter.period == 6
        assert read(learn) == new


@pytest.mark.parametrize("app", APPS)
def test_an_unedited_script_without_a_seed_is_not_taken_for_an_edited_one(app, monkeypatch):
    expected = build(app)
    recipe(app, expected)
    with pytest.raises(KeyError):
        recipe(app, build(app, True, [CheckpointCB("run"), raise_once("after_pred", 7, KeyError("a bug"))]))
    monkeypatch.setattr("apps.set_seed", lambda _: unseed())
    for _ in range(2):
        learn = build(app, True, [CheckpointCB("run")])
        learn.dls.valid.one_batch() if app == "vision" else None  # as show_batch would
        recipe(app, learn)
        assert not {code for code in codes(learn) if "checkpoint" in code or code == "cannot-restore"}
        assert state(learn) == state(expected)


def test_a_transform_added_after_a_crash_is_named():
    with pytest.raises(KeyError):
        build("vision", True, [CheckpointCB("run"), raise_once("after_pred", 7, KeyError("a bug"))]).fine_tune(2)
    learn = build("vision", True, [CheckpointCB("run")])
    learn.dls.train.after_batch.add(Noise(0.1))
    learn.fine_tune(2)
    assert "Noise" in finding(learn, "checkpoint-changed").message


def test_a_partial_is_known_by_its_arguments_and_a_closure_by_its_variables():
    def closure(gamma):
        return lambda pred, y: F.cross_entropy(pred, y) * gamma

    saving(loss_func=partial(F.cross_entropy, label_smoothing=0.1)).fit(1)
    with fails_with("checkpoint-mismatch", "label_smoothing=0.2"):
        saving(loss_func=partial(F.cross_entropy, label_smoothing=0.2)).fit(1)
    make(loss_func=closure(1), cbs=[CheckpointCB("other")]).fit(1)
    with fails_with("checkpoint-mismatch", "loss.gamma: 1 in the checkpoint, 2 now"):
        make(loss_func=closure(2), cbs=[CheckpointCB("other")]).fit(1)


@pytest.mark.parametrize(
    "change, said, unsaid",
    [
        (lambda df: df.iloc[np.r_[8:48, 0:8]], "seed", "same order"),
        (lambda df: df.iloc[np.r_[39:-1:-1, 40:48]], "same order", "seed"),
        (lambda df: df.assign(b=df.b[::-1].to_numpy() ** 2), "column 'b'", "seed"),
    ],
    ids=["split", "order", "values"],
)
def test_the_advice_about_a_table_fits_the_cause(change, said, unsaid):
    build("tabular", cbs=[CheckpointCB("run")]).fit(1)
    with pytest.raises(GuardError) as caught:
        build("tabular", cbs=[CheckpointCB("run")], frame=change(table())).fit(1)
    assert said in str(caught.value) and unsaid not in str(caught.value)


def test_a_restart_keeps_the_fits_that_still_match():
    def script(lr):
        learn = make(cbs=[CheckpointCB("run", on_change="restart")])
        learn.fit(1)
        learn.fit(1 if lr else 2, lr)
        return learn

    script(None)
    expected = make()
    expected.fit(1)
    expected.fit(1, 1e-2)
    assert state(script(1e-2)) == state(expected) and files() == [8, 16]
    assert sorted(file.stem[-2:] for file in Path("models/run.old").iterdir()) == ["08", "24"]
