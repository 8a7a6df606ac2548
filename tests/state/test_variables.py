"A generator in a global variable or a closure is put back like any other, and so is a global counter."

import random
import sys
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import DataLoader
from fasttransform import Transform
from kit import Apply, after_a_sweep_between_fits, codes, data, differing, make, net, raise_once, weights

from fastai_guard import CheckpointCB
from fastai_guard._core.state.variables import generators_in_code

rng, steps = np.random.default_rng(0), 0


def noisy(x):
    return x + rng.random() / 4 if x.is_floating_point() else x


def warm_up():
    global steps
    steps += 1
    return min(1, steps / 500)


def fading(x):
    return x * warm_up() if x.is_floating_point() else x


class Rows:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, n):
        return self.x[n], self.y[n]


class NoisyRows(Rows):
    def __getitem__(self, n):
        return noisy(self.x[n]), self.y[n]


class Shuffling(DataLoader):
    def get_idxs(self):
        return rng.permutation(self.n).tolist()


class Noise(Transform):
    def encodes(self, x: torch.Tensor):
        return noisy(x)


def on_loaders(loader=DataLoader, rows=Rows, **options):
    learn, (x, y) = make(**options), data()
    learn.dls = DataLoaders(*(loader(rows(x[part], y[part]), bs=32) for part in (slice(128), slice(256, 320))))
    return learn


def loss_with_a_closure(**options):
    own = torch.Generator().manual_seed(0)
    return on_loaders(loss_func=lambda pred, y: F.cross_entropy(pred, y) * torch.rand((), generator=own), **options)


def callback(cbs=(), **options):
    def add_noise(cb):
        cb.learn.xb = (noisy(cb.x),)

    return on_loaders(cbs=[Callback(before_batch=add_noise), *cbs], **options)


def shared_with_a_callback(**options):
    learn = on_loaders(Shuffling, **options)
    learn.recorder.rng = rng
    return learn


USERS = {
    "dataset": partial(on_loaders, rows=NoisyRows),
    "order": partial(on_loaders, Shuffling),
    "function as a transform": partial(on_loaders, partial(TfmdDL, after_batch=[noisy])),
    "transform": partial(on_loaders, partial(TfmdDL, after_batch=[Noise])),
    "layer": partial(on_loaders, model=lambda: net(Apply(noisy))),
    "loss": loss_with_a_closure,
    "callback": callback,
    "counter in the loss": partial(on_loaders, loss_func=lambda pred, y: F.cross_entropy(pred, y) * warm_up()),
    "counter in a layer": partial(on_loaders, model=lambda: net(Apply(fading))),
    "counter in a transform": partial(on_loaders, partial(TfmdDL, after_batch=[fading])),
    "order, and an attribute too": shared_with_a_callback,
}


def build(user, **options):
    global rng, steps
    rng, steps = np.random.default_rng(0), 0
    return USERS[user](**options)


@pytest.mark.parametrize("user", USERS)
def test_neither_the_guard_nor_a_sweep_changes_what_is_drawn(user):
    after_a_sweep_between_fits(partial(build, user))


@pytest.mark.parametrize("user", USERS)
def test_a_resume_is_exact_and_so_is_a_fit_after_one_that_is_passed_over(user):
    def script(*cbs):
        learn = build(user, cbs=cbs)
        learn.fit(1)
        learn.fit(2)
        return learn

    expected = script()
    with pytest.raises(SystemExit):
        script(CheckpointCB("run"), raise_once("after_loss", 6, SystemExit()))
    learn = script(CheckpointCB("run"), raise_once("after_loss", -1, SystemExit()))
    assert not differing(weights(expected), weights(learn)) and codes(learn) - codes(expected) == {"fit-already-done"}


def test_a_generator_is_found_wherever_code_keeps_it(monkeypatch):
    found = [random.Random(n) for n in range(6)]
    helpers, imported, options = ModuleType("helpers"), ModuleType("my_draws"), SimpleNamespace(rngs={"a": found[2]})
    helpers.rng, imported.source = found[0], found[1]
    monkeypatch.setitem(sys.modules, "my_draws", imported)
    monkeypatch.setitem(globals(), "helpers_module", helpers)

    class Drawing:
        shared = found[3]

        @staticmethod
        def draw(default=found[4], *, keyword=found[5]):
            from my_draws import source

            return [helpers_module.rng.random() for _ in options.rngs], source  # noqa: F821

    assert set(generators_in_code([Drawing()])) == set(found)
