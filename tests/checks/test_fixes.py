"Fixes that depend on the learner, and diagnoses of several faults at once."

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.losses import CrossEntropyLossFlat, FocalLossFlat
from fastai.torch_core import params
from kit import Apply, codes, data, differing, fails_with, finding, make, net, paste, weights, with_label
from torch import nn

from fastai_guard import GuardWarning


def first_layer_left_behind():
    model = net().to("sim")
    model[0] = nn.Linear(64, 16)
    return model


CRASHES = {
    "focal weights": ("device-mismatch", dict(loss_func=FocalLossFlat(weight=torch.ones(10)), dl=dict(device="sim"))),
    "partial": (
        "device-mismatch",
        dict(loss_func=partial(F.cross_entropy, weight=torch.ones(10)), dl=dict(device="sim")),
    ),
    "first layer": ("device-mismatch", dict(model=first_layer_left_behind)),
    "float64 weights": ("dtype-mismatch", dict(loss_func=CrossEntropyLossFlat(weight=torch.ones(10).double()))),
}


@pytest.mark.parametrize("case", CRASHES)
def test_the_fix_of_a_crash_works(case):
    code, options = CRASHES[case]
    learn = make(**options)
    with fails_with(code) as caught:
        learn.fit(1)
    paste(caught.value.findings[0].fix, learn)
    learn.fit(1)
    assert {p.device.type for p in learn.model.parameters()} == {"sim" if code == "device-mismatch" else "cpu"}


def without_channels():
    return nn.Sequential(nn.Unflatten(1, (8, 8)), nn.Conv2d(1, 10, 8), nn.Flatten())


@pytest.mark.parametrize(
    "code, advice, options",
    [
        ("shape-mismatch", "one class weight", dict(loss_func=CrossEntropyLossFlat(weight=torch.ones(9)))),
        ("shape-mismatch", "unsqueeze", dict(model=without_channels)),
        ("dtype-mismatch", "x[0].float()", dict(model=lambda: net(Apply(torch.Tensor.double)))),
    ],
)
def test_the_advice_points_at_the_cause(code, advice, options):
    with fails_with(code, advice):
        make(**options).fit(1)


class HeadFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(10, 10), net()

    def forward(self, x):
        return self.head(self.body(x))


@pytest.mark.parametrize("model, head", [(HeadFirst, "head"), (lambda: nn.Sequential(net(), nn.Softmax(1)), "0.4")])
def test_the_fix_of_nothing_frozen_finds_the_head(model, head):
    learn = make(model, train_bn=False)
    learn.freeze()
    paste(finding(learn, "nothing-frozen").fix, learn)
    assert [n for n, p in learn.model.named_parameters() if p.requires_grad] == [f"{head}.weight", f"{head}.bias"]


def without_the_norm(model):
    return [params(model[0]), params(model[-1])]


def test_the_fix_of_an_incomplete_optimizer_keeps_the_groups():
    learn = make(splitter=without_the_norm)
    learn.fit(1, [1e-3, 1e-2])
    paste(finding(learn, "optimizer-incomplete").fix, learn)
    before = weights(learn)
    learn.fit(1, [1e-3, 1e-2])
    assert "1.weight" in differing(before, weights(learn)) and len(learn.guard.findings) == 1


def test_a_parameter_of_a_new_shape_loses_its_old_gradient():
    learn = make()
    learn.fit(1)
    learn.model[-1].weight.data, learn.model[-1].bias.data = torch.zeros(12, 16), torch.zeros(12)
    learn.fit(1)
    assert codes(learn) == {"optimizer-state-mismatch"} and learn.model[-1].weight.any()


def copies(model):
    return [nn.Parameter(p.detach().clone()) for p in model.parameters()]


@pytest.mark.parametrize(
    "options, expected",
    [
        (dict(splitter=without_the_norm, xy=(data()[0].double(), data()[1])), "dtype-mismatch optimizer-incomplete"),
        (dict(splitter=copies, dl=dict(n_train=9)), "empty-loader optimizer-disconnected"),
        (
            dict(model=lambda: net().requires_grad_(False), xy=with_label(10), dl=dict(bs=256)),
            "all-frozen target-out-of-range",
        ),
        (dict(splitter=lambda m: m.body), "unexplained"),
    ],
)
def test_one_fault_does_not_hide_another_in_a_diagnosis(options, expected):
    learn = make(**options)
    trainable = [p.requires_grad for p in learn.model.parameters()]
    assert {f.code for f in learn.diagnose()} == set(expected.split())
    assert [p.requires_grad for p in learn.model.parameters()] == trainable and learn.opt is None


def test_a_callbacks_iterator_is_owned_up_to():
    class Extra(Callback):
        def __init__(self):
            self.it = itertools.cycle(range(3))

    with pytest.warns(GuardWarning, match="one-shot iterator in a Extra"):
        make(cbs=[Extra()]).snapshot()
