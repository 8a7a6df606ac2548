"Small learners on real data, and ways to follow a fix and to see that the model then learns."

import fixes_kit
import torch
from datasets_kit import digits, mlp, on_tensors, patients, start, tumours
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, MSELossFlat
from fastcore.basics import noop


def mixed_digits(n=640):
    "In the dataset's own order the last fifth has other writers, which even a good model reads poorly."
    order = torch.randperm(n, generator=torch.Generator().manual_seed(0))
    return [column[order] for column in digits(n)]


def classifier(*last, loss=None, n=640, guard=True, **kwargs):
    "Ten digits. With the default batch size an epoch has 16 batches."
    return start(
        lambda: on_tensors(*mixed_digits(n), mlp(64, 10, *last), loss or CrossEntropyLossFlat(), **kwargs), guard=guard
    )


def binary(*last, loss=None, target=noop, **kwargs):
    x, y = tumours()
    return start(lambda: on_tensors(x, target(y), mlp(30, 1, *last), loss or BCEWithLogitsLossFlat(), **kwargs))


def regression(*last, loss=None, target=noop, **kwargs):
    "The targets have mean 0 and variance 1 before `target` changes them."
    x, y = patients()
    return start(lambda: on_tensors(x, target(y), mlp(10, 1, *last), loss or MSELossFlat(), **kwargs))


def only_finding(learn, code, epochs=1, lr=None):
    "Fit, and return the one finding, which has `code`."
    learn.fit(epochs, lr)
    assert [finding.code for finding in learn.guard.findings] == [code], learn.guard.report
    return learn.guard.findings[0]


def follow(finding, learn):
    "Paste the fix."
    fixes_kit.follow(finding.fix, learn)
    return learn


def learns(learn, epochs=8, lr=None):
    "Whether a fit has no finding, and then gets 85% of the validation labels or 30% of the variance right."
    learn.guard.findings.clear()
    learn.fit(epochs, lr)
    assert not learn.guard.findings, learn.guard.report
    pred, y = (t.as_subclass(torch.Tensor) for t in learn.get_preds(act=noop))
    if pred.numel() > y.numel():
        return (pred.argmax(1) == y.squeeze()).float().mean() > 0.85
    pred, y = pred.flatten(), y.flatten().float()
    if len(y.unique()) == 2:
        return ((pred > 0) == y.bool()).float().mean() > 0.85
    return (pred - y).square().mean() < 0.7 * y.var()
