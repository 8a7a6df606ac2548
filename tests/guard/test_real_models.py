"Pretrained and compiled models, each through a sweep, a fit, a bad batch and a resume."

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from apps import digit, images
from checks.test_sound_setups import Checkpointed, bfloat16
from fastai.callback.channelslast import ChannelsLast
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.data.block import CategoryBlock
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.torch_core import params, set_seed
from fastai.vision.augment import Resize
from fastai.vision.learner import vision_learner
from fastcore.basics import noop
from kit import codes, differing, fails_with, make, net, nonfinite, weights
from torch import nn

from fastai_guard import CheckpointCB, GuardCB


def resnet():
    return vision_learner(images(CategoryBlock, digit, item_tfms=Resize(32)), "resnet18.a1_in1k")


def distilbert(checkpointing=False):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    class TakesDict(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, batch):
            return self.inner(**batch)

    name = "distilbert/distilbert-base-uncased"
    texts = [f"{n} stars, {'loved' if n % 2 else 'hated'} it" for n in range(20)]
    tokens = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    rows = [({key: tokens[key][n] for key in ("input_ids", "attention_mask")}, n % 2) for n in range(20)]
    dls = DataLoaders(DataLoader(rows[:16], bs=4, shuffle=True), DataLoader(rows[16:], bs=4))
    model = AutoModelForSequenceClassification.from_pretrained(name)
    if checkpointing:
        model.gradient_checkpointing_enable()

    def split(m):
        return [params(m.inner.distilbert), params(m.inner.pre_classifier) + params(m.inner.classifier)]

    return Learner(dls, TakesDict(model), loss_func=lambda out, y: F.cross_entropy(out["logits"], y), splitter=split)


def channels_last():
    def model():
        layers = [nn.Unflatten(1, (4, 4, 4)), nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 10)]
        return nn.Sequential(*layers)

    return make(model, guard=False, cbs=[ChannelsLast()])


slow = partial(pytest.param, marks=pytest.mark.slow)
MODELS = [
    slow(resnet),
    slow(distilbert),
    slow(partial(distilbert, checkpointing=True), id="distilbert, checkpointed"),
    slow(lambda: make(lambda: torch.compile(net()), guard=False), id="compiled"),
    pytest.param(channels_last),
    pytest.param(lambda: make(lambda: net(Checkpointed(False), Checkpointed(True)), guard=False), id="checkpointed"),
    pytest.param(lambda: make(guard=False, **bfloat16()), id="bfloat16"),
]


def quiet(build, *cbs):
    set_seed(0)
    learn = build().remove_cb(ProgressCallback).add_cbs(cbs)
    learn.logger = noop
    return learn


def outcome(learn):
    return weights(learn), list(map(list, learn.recorder.values))


def same(a, b):
    return not differing(a[0], b[0]) and a[1] == b[1]


@pytest.mark.parametrize("build", MODELS)
def test_sweep_fit_bad_batch_and_resume(build):
    def spoil(cb):
        if cb.training and cb.train_iter == 1:
            cb.learn.loss_grad = cb.loss_grad * math.nan

    stock = quiet(build)
    stock.fine_tune(1, 1e-4)
    expected, stock = outcome(stock), None

    learn = quiet(build, GuardCB(), CheckpointCB("run", every_steps=3, keep=1))
    assert list(learn.diagnose()) == [] and learn.safe_lr_find(end_lr=1e-3, num_it=10, show_plot=False).valley > 0
    learn.fine_tune(1, 1e-4)
    assert same(outcome(learn), expected) and codes(learn) <= {"flat-curve"}

    learn.remove_cb(CheckpointCB).fit(1, 1e-5, cbs=Callback(after_loss=spoil))
    assert learn.guard.findings[-1].code == "nonfinite-gradient" and not nonfinite(learn)

    def die_in_the_second_fit(cb):
        if cb.training and cb.train_iter == 3 and next(fits):
            raise SystemExit

    fits = iter(range(2))
    with pytest.raises(SystemExit):
        quiet(
            build, CheckpointCB("other", every_steps=3, keep=1), Callback(after_loss=die_in_the_second_fit)
        ).fine_tune(1, 1e-4)
    learn = quiet(build, GuardCB(), CheckpointCB("other"))
    learn.fine_tune(1, 1e-4)
    assert same(outcome(learn), expected) and codes(learn) == {"fit-already-done"}


@pytest.mark.slow
def test_faults_inside_a_compiled_model_are_named():
    class Log(nn.Module):
        def forward(self, x):
            return (x - 1).log()

    with fails_with("nonfinite-activation", "'4' (Log)"):
        make(lambda: torch.compile(net(Log())), guard=dict(on_nonfinite="raise")).fit(1)
    with fails_with("shape-mismatch", "'4' (Linear)"):
        make(lambda: torch.compile(net(nn.Linear(8, 16)))).fit(1)
