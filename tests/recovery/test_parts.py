"A batch that runs in parts gives the true gradient, or the fit stops."

import random
import types

import numpy as np
import pytest
import simdevice
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.optimizer import SGD
from kit import Apply, codes, make, weights
from torch import nn

from recovery.test_recovery import RECOVER, plain, repaired

SMALL = dict(n_train=64)


class Limit(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.rows = rows

    @torch.compiler.disable
    def forward(self, x):
        if len(x) > self.rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return x


class Halves(nn.Sequential):
    "Runs a batch in two parts, and keeps the activations of both."

    def forward(self, x):
        return torch.cat([nn.Sequential.forward(self, part.clone()) for part in x.tensor_split(2)])


def assert_like_parts_by_hand(layers, **options):
    def trained(model, guard):
        learn = make(model, guard=guard, opt_func=SGD, **{"dl": SMALL} | options)
        learn.fit(2, 0.1)
        return learn

    learn = trained(lambda: nn.Sequential(*layers(), Limit(16)), RECOVER)
    expected = trained(lambda: Halves(*layers()), False)
    assert repaired(learn) == {"out-of-memory"}
    torch.testing.assert_close(weights(learn), weights(expected))


def around(*middle):
    return [nn.Linear(64, 32), nn.ReLU(), *middle, nn.Linear(32, 10)]


def with_own(generator, draw):
    layer = Apply(None)
    layer.generator, layer.f = generator, lambda x: x * torch.as_tensor(draw(generator, x.shape) > 0.5)
    return layer


def with_closure():
    generator = np.random.default_rng(1)

    class Mask(nn.Module):
        def forward(self, x):
            return x * torch.from_numpy(generator.random(x.shape) > 0.5) if self.training and len(x) <= 16 else x

    return Mask()


class WritesWhatItUses(nn.Module):
    "Its gradient reads a buffer that it has changed in place."

    def __init__(self, clones):
        super().__init__()
        self.register_buffer("scale", torch.ones(32))
        self.clones = clones

    def forward(self, x):
        if self.training:
            self.scale.lerp_(x.detach().mean(0), 0.5)
        return x * (self.scale.clone() if self.clones() else self.scale)


class LargeQueue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("queue", torch.zeros(2000, 32))

    def forward(self, x):
        result = (x + self.queue[:5].mean(0)).square()
        if self.training:
            self.queue.copy_(torch.cat([x.detach(), self.queue])[:2000])
        return result


LAYERS = {
    "large buffer": lambda: around(LargeQueue()),
    "Python's generator": lambda: around(Apply(lambda x: x * random.random())),
    "NumPy's generator": lambda: around(Apply(lambda x: x * torch.from_numpy(np.random.rand(*x.shape) > 0.5))),
    "own torch generator": lambda: around(with_own(torch.Generator(), lambda g, size: torch.rand(size, generator=g))),
    "own NumPy generator": lambda: around(with_own(np.random.default_rng(1), lambda g, size: g.random(size))),
    "generator in a closure": lambda: around(with_closure()),
    "dropout and BatchNorm": lambda: around(nn.Dropout(), nn.BatchNorm1d(32)),
    "spectral norm": lambda: around(nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))),
    "input changed in place": lambda: [Apply(lambda x: x.mul_(0.5)), *around()],
}


@pytest.mark.parametrize("layers", LAYERS)
def test_the_second_pass_repeats_the_first(layers):
    assert_like_parts_by_hand(LAYERS[layers])


def test_a_buffer_that_the_gradient_reads():
    built = []

    def layers():
        built.append(None)
        return around(WritesWhatItUses(clones=lambda: len(built) > 1))  # by hand, the second part would overwrite it

    assert_like_parts_by_hand(layers)


def test_a_lazy_layer_that_the_whole_batch_never_reached():
    learn = make(lambda: nn.Sequential(Limit(16), *around(nn.LazyLinear(32), nn.Dropout())), guard=RECOVER, dl=SMALL)
    learn.fit(1)
    assert repaired(learn) == {"out-of-memory"}


def test_a_loss_that_couples_rows():
    def loss(pred, y):
        return F.cross_entropy(pred @ pred.T / 10, (y[:, None] == y).float().softmax(1))

    assert_like_parts_by_hand(around, loss_func=loss)


@pytest.mark.skipif(not simdevice.AVAILABLE, reason="this PyTorch cannot simulate a device")
def test_the_generator_of_a_device(monkeypatch):
    "Like `torch.mps`, this device's module has no `_initialized`, so PyTorch's `checkpoint` would not replay it."
    generator = torch.Generator()
    monkeypatch.setattr(torch.sim, "get_rng_state", lambda device=None: generator.get_state(), raising=False)
    monkeypatch.setattr(torch.sim, "set_rng_state", lambda s, device=None: generator.set_state(s), raising=False)

    def layers():
        generator.manual_seed(1)
        return around(Apply(lambda x: x * (torch.rand(x.shape, generator=generator) > 0.5).to(x.device)))

    assert_like_parts_by_hand(layers, dl=SMALL | dict(device="sim:0"))


def test_a_callback_that_runs_a_backward_pass_of_its_own():
    def look(cb):
        if cb.training:
            torch.autograd.grad(cb.loss_grad, cb.model[0].weight, retain_graph=True)

    assert_like_parts_by_hand(LAYERS["dropout and BatchNorm"], cbs=[Callback(after_loss=look)])


@pytest.mark.parametrize("device", ["cpu", "sim:0"])
def test_a_generator_out_of_sight_stops_the_fit(device):
    elsewhere = types.ModuleType("elsewhere")
    elsewhere.generator = np.random.default_rng(1)
    mask = Apply(lambda x: x * torch.from_numpy(elsewhere.generator.random(x.shape) > 0.5).to(x.device))
    learn = make(lambda: nn.Sequential(Limit(16), *around(mask)), guard=RECOVER, dl=dict(device=device))
    start = weights(learn)
    with pytest.raises(torch.OutOfMemoryError):
        learn.fit(1)
    assert not repaired(learn)
    torch.testing.assert_close(weights(learn), start)


@pytest.mark.parametrize("how", ["in place", "wrapped"])
def test_a_compiled_model(how):
    learn, expected = (make(lambda n=n: nn.Sequential(plain(), Limit(n)), dl=SMALL, guard=RECOVER) for n in (11, 32))
    if how == "wrapped":
        learn.model = torch.compile(learn.model, backend="eager")
    else:
        learn.model.compile(backend="eager")
    for each in learn, expected:
        each.dls.train.rng.seed(0)
        each.fit(1, 1e-2)
    assert codes(learn) == {"out-of-memory"}
    assert list(learn.recorder.values[-1]) == pytest.approx(list(expected.recorder.values[-1]), rel=1e-4)
