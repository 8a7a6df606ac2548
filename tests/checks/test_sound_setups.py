"Setups that a naive check flags or crashes on: no error, no finding, and the same weights as stock fastai."

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback, CancelBackwardException, FetchPredsCallback
from fastai.callback.fp16 import ModelToHalf, NonNativeMixedPrecision
from fastai.callback.hook import ActivationStats
from fastai.callback.mixup import MixUp
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import BnFreeze, GradientClip, ShortEpochCallback
from fastai.losses import CrossEntropyLossFlat, FocalLossFlat, LabelSmoothingCrossEntropyFlat
from fastai.optimizer import SGD, Adam, Lamb, OptimWrapper, QHAdam, RMSProp, ranger
from kit import Apply, body_and_head, codes, data, differing, make, net, weights, with_label
from torch import nn
from torch.ao.quantization import MinMaxObserver, PerChannelMinMaxObserver
from torch.utils.checkpoint import checkpoint

from checks.test_no_false_alarms import SETUPS


def torch_opt(cls, **options):
    return partial(OptimWrapper, opt=cls, **options)


def frozen_body():
    model = net()
    model[:-1].requires_grad_(False)
    return model


def zero_head():
    model = net()
    nn.init.zeros_(model[-1].weight)
    return model


class ScaledLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, pred, y):
        return F.cross_entropy(pred * self.scale, y)


def trainable_loss():
    loss = ScaledLoss()
    return dict(model=lambda: net().requires_grad_(False), loss_func=loss, splitter=lambda m: list(loss.parameters()))


def sparse(opt_func):
    def model():
        return nn.Sequential(Apply(lambda x: (x * 16).long()), nn.EmbeddingBag(17, 10, sparse=True))

    return dict(model=model, opt_func=opt_func)


def flat_buffer():
    "One tensor behind all the parameters, and one behind all their gradients."
    flat = []

    def splitter(model):
        if not flat:
            flat.append(nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach()))
            flat[0].grad = torch.zeros_like(flat[0])
            sizes = [p.numel() for p in model.parameters()]
            for p, values, grad in zip(
                model.parameters(), flat[0].data.split(sizes), flat[0].grad.split(sizes), strict=True
            ):
                p.data, p.grad = values.view_as(p), grad.view_as(p)
        return flat

    return dict(splitter=splitter)


class MasterCopies(NonNativeMixedPrecision):
    "fastai's callback, less its demand for CUDA."

    name = "non_native_mixed_precision"

    def before_fit(self):
        dls, self.learn.dls = self.dls, type("OnCuda", (), {"device": torch.device("cuda")})
        super().before_fit()
        self.learn.dls = dls


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Sequential(nn.Linear(64, 16), nn.BatchNorm1d(16)), nn.Linear(16, 10)
        self.first.to("sim")

    def forward(self, x):
        return self.second(self.first(x).cpu()).to("sim")


class Alternate(Callback):
    "Freezes one half and then the other, as a GAN does."

    def before_batch(self):
        self.model[0].requires_grad_(self.iter % 2 == 0)
        self.model[-1].requires_grad_(self.iter % 2 == 1)


class SecondOptimizer(Callback):
    def before_fit(self):
        self.other = torch.optim.SGD(self.model[:-1].parameters(), 0.1)

    def after_step(self):
        self.other.step()
        self.other.zero_grad()


class OwnBackward(Callback):
    def before_backward(self):
        self.loss_grad.backward()
        raise CancelBackwardException


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2)), reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


class Table(nn.Module):
    "Large and expanded buffers, one of which training changes."

    def __init__(self):
        super().__init__()
        self.register_buffer("constant", torch.ones(300, 300))
        self.register_buffer("queue", torch.zeros(4000, 16))
        self.register_buffer("positions", torch.arange(16.0).expand(8, 16))

    def forward(self, x):
        self.queue[:1] += x.detach().mean(0)
        return x + self.queue[0] / 100


def head_only(learn):
    learn.opt = Adam(list(learn.model[-1].parameters()), lr=1e-3)


def bfloat16():
    x, y = data()
    return dict(
        model=lambda: net().bfloat16(), xy=(x.bfloat16(), y), loss_func=lambda p, y: F.cross_entropy(p.float(), y)
    )


class BinaryDice(nn.Module):
    ignore_index = 255

    def forward(self, pred, y):
        p = pred.sigmoid().squeeze(1) * (y != self.ignore_index)
        return 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)


def binary_masks():
    x = data()[0].view(-1, 1, 8, 8)
    return dict(model=lambda: nn.Conv2d(1, 1, 1), xy=(x, (x[:, 0] > 0.5).long()), loss_func=BinaryDice(), opt_func=SGD)


class CountsFromOne(CrossEntropyLossFlat):
    def __call__(self, pred, y):
        return super().__call__(pred, y - 1)


class NothingAtFirst(Callback):
    "As a triplet loss does for a batch without a triplet."

    def before_backward(self):
        if self.train_iter == 0:
            self.learn.loss_grad = torch.tensor(0.0, requires_grad=True)


def body_removed(learn):
    learn.create_opt()
    learn.opt.param_lists, learn.opt.hypers = learn.opt.param_lists[1:], learn.opt.hypers[1:]


MORE = {
    "frozen body": lambda: dict(model=frozen_body, cbs=[BnFreeze()]),
    "switching requires_grad": lambda: dict(cbs=[Alternate()]),
    "trainable loss": trainable_loss,
    "zero head": lambda: dict(model=zero_head),
    "observers": lambda: dict(model=lambda: net(MinMaxObserver(), PerChannelMinMaxObserver(ch_axis=1))),
    "sparse, SparseAdam": lambda: sparse(torch_opt(torch.optim.SparseAdam)),
    "sparse, SGD": lambda: sparse(SGD),
    "lazy BatchNorm": lambda: dict(model=lambda: net(nn.LazyBatchNorm1d()), opt_func=SGD),
    "dict outputs": lambda: dict(
        model=lambda: nn.Sequential(net(), Apply(lambda x: {"logits": x})),
        loss_func=lambda out, y: F.cross_entropy(out["logits"], y),
    ),
    "head alone": lambda: dict(then=head_only),
    "head alone, by opt_func": lambda: dict(splitter=body_and_head, opt_func=lambda groups, lr: Adam(groups[-1], lr)),
    "head alone, by hand": lambda: dict(splitter=body_and_head, then=body_removed),
    "binary masks": binary_masks,
    "a loss that maps its labels": lambda: dict(xy=(data()[0], data()[1] + 1), loss_func=CountsFromOne()),
    "a first batch with nothing to learn": lambda: dict(cbs=[NothingAtFirst()]),
    "master copies": lambda: dict(cbs=[ModelToHalf(), MasterCopies(max_loss_scale=2.0**19)]),
    "flat buffer": flat_buffer,
    "split over devices": lambda: dict(model=Split),
    "second optimizer": lambda: dict(splitter=lambda m: list(m[-1].parameters()), cbs=[SecondOptimizer()]),
    "own backward": lambda: dict(cbs=[OwnBackward()]),
    "ignored labels": lambda: dict(xy=with_label(255), loss_func=CrossEntropyLossFlat(ignore_index=255)),
    "ignored labels, partial": lambda: dict(xy=with_label(-1), loss_func=partial(F.cross_entropy, ignore_index=-1)),
    "MixUp and smoothing": lambda: dict(loss_func=LabelSmoothingCrossEntropyFlat(), cbs=[MixUp(), GradientClip()]),
    "focal loss": lambda: dict(loss_func=FocalLossFlat()),
    "negative loss": lambda: dict(loss_func=lambda p, y: F.cross_entropy(p, y) - 100),
    "-inf logits": lambda: dict(model=lambda: nn.Sequential(net(), Apply(lambda x: F.pad(x, (0, 1), value=-math.inf)))),
    "short epochs": lambda: dict(cbs=[ShortEpochCallback(0.3)]),
    "inference inside a fit": lambda: dict(cbs=[FetchPredsCallback(), ActivationStats()]),
    "best model reloaded": lambda: dict(cbs=[SaveModelCallback(with_opt=True)], opt_func=ranger),
    "spectral norm": lambda: dict(model=lambda: net(nn.utils.spectral_norm(nn.Linear(16, 16)))),
    "TorchScript": lambda: dict(model=lambda: torch.jit.script(net())),
    "large buffers": lambda: dict(model=lambda: net(Table())),
    "activation checkpointing": lambda: dict(model=lambda: net(Checkpointed(False), Checkpointed(True))),
    "bf16 parameters": bfloat16,
    "two groups": lambda: dict(splitter=body_and_head),
    **{f.__name__: partial(dict, opt_func=f) for f in (SGD, RMSProp, QHAdam, Lamb)},
    **{
        f"{name} on an accelerator": partial(
            dict, opt_func=torch_opt(getattr(torch.optim, name)), model=lambda: net().to("sim")
        )
        for name in ("NAdam", "RAdam", "Adamax", "Adadelta", "Adagrad", "RMSprop", "Rprop", "SGD")
    },
}
ALL = SETUPS | MORE


def learner(setup, guard):
    options = ALL[setup]()
    then = options.pop("then", lambda learn: None)
    learn = make(guard=guard, **options)
    then(learn)
    return learn


@pytest.mark.parametrize("setup", MORE)
def test_same_weights_and_no_finding(setup):
    results = []
    for guard in (False, True):
        learn = learner(setup, guard)
        learn.fit(2, 1e-2)
        learn.fit(1, 1e-2)
        results.append(weights(learn))
    assert not differing(*results) and not codes(learn)


@pytest.mark.parametrize("setup", ALL)
def test_a_diagnosis_finds_nothing_and_a_sweep_leaves_no_trace(setup):
    expected = learner(setup, guard=False)
    for _ in range(2):
        expected.fit(1, 1e-2)
    learn = learner(setup, guard=True)
    if setup != "flat buffer":  # its splitter rewires the model when it is first called
        assert list(learn.diagnose()) == []
    learn.fit(1, 1e-2)
    assert list(learn.diagnose()) == []
    learn.safe_lr_find(num_it=12, end_lr=0.1, suggest_funcs=None, show_plot=False)
    learn.fit(1, 1e-2)
    assert not differing(weights(expected), weights(learn)) and codes(learn) <= {"flat-curve"}
