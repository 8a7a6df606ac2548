"Blame falls on the item that is at fault, whatever stands between the loader and the loss."

import math

import pytest
import simdevice
import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import CutMix, MixUp
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from kit import CpuMixedPrecision, data, make
from torch import nn

from recovery.test_recovery import RECOVER, plain


def named(learn):
    return {item for finding in learn.guard.findings for item in finding.evidence.get("items", ())}


def on_images(times, *cbs, **options):
    x, y = data()
    x[7] *= times
    model = lambda: nn.Sequential(nn.Flatten(), plain())  # noqa: E731
    return make(model, (x.view(-1, 1, 8, 8), y), loss_func=CrossEntropyLossFlat(), cbs=cbs, opt_func=SGD, **options)


@pytest.mark.parametrize("mixing", [CutMix, MixUp])
@pytest.mark.parametrize(
    "times, guard, company",
    [(math.nan, RECOVER, []), (math.nan, True, []), (1e6, RECOVER, []), (1e6, True, [CpuMixedPrecision])],
    ids=["NaN, recovering", "NaN", "wild", "float16"],
)
def test_only_the_bad_image_is_named(mixing, times, guard, company):
    learn = on_images(times, mixing(), *company, guard=guard)
    learn.fit(4, 0.3)
    assert named(learn) == {7} and set(learn.recorder.lrs) == {0.3}


def test_a_wild_row_on_a_device_without_float64(monkeypatch):
    def refuse(host, to_sim=simdevice._to_sim):
        if host.dtype == torch.float64:
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        return to_sim(host)

    monkeypatch.setattr(simdevice, "_to_sim", refuse)
    results = []
    for device in "cpu", "sim:0":
        learn = on_images(1e6, guard=RECOVER, dl=dict(device=device))
        learn.fit(4, 0.3)
        assert named(learn) == {7} and set(learn.recorder.lrs) == {0.3}
        results.append(list(learn.recorder.values[-1]))
    assert results[0] == pytest.approx(results[1], rel=1e-3)


def test_looking_for_wild_batches_shares_the_one_wait_for_the_device():
    counts = []
    count = lambda cb: counts.append(simdevice.counts["syncs"]) if cb.training else None  # noqa: E731
    learn = on_images(1e6, Callback(before_batch=count, after_step=count), guard=RECOVER, dl=dict(device="sim:0"))
    learn.fit(4, 0.3)
    assert named(learn) == {7} and counts[-1] - counts[-2] == 1
