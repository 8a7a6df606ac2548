"What the tutorials and the fault pages share: a small learner on scikit-learn's digits, and ways to show what happens."

import os
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path

import fastai.callback.all  # noqa: F401
import torch
from fastai.callback.progress import ProgressCallback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.torch_core import params, set_seed
from fastcore.basics import noop
from sklearn.datasets import load_digits
from torch import nn

from fastai_guard import GuardCB, GuardError, GuardWarning

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
_scratch = tempfile.TemporaryDirectory()


def start():
    "Work in an empty folder, and print warnings in line with the other output."
    os.chdir(tempfile.mkdtemp(dir=_scratch.name))
    warnings.showwarning = lambda message, category, *_: print(f"{category.__name__}: {message}")


def digits():
    "1,797 pictures of 8 by 8 pixels, as rows of 64 values, and their labels."
    bunch = load_digits()
    return torch.tensor(bunch.data / 16).float(), torch.tensor(bunch.target)


def network(*middle):
    return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), *middle, nn.Linear(32, 10))


def body_and_head(model):
    return [params(model[:-1]), params(model[-1])]


def learner(model=network, data=None, n_train=1280, bs=64, drop_last=True, guard=True, cbs=(), **options):
    "A seeded learner that prints no progress. It has 20 training batches an epoch, and a `GuardCB` unless told not to."
    set_seed(0)
    rows = list(zip(*(data or digits()), strict=True))
    train = DataLoader(rows[:n_train], bs=bs, shuffle=True, drop_last=drop_last)
    dls = DataLoaders(train, DataLoader(rows[n_train:], bs=bs))
    options.setdefault("loss_func", CrossEntropyLossFlat())
    learn = Learner(dls, model(), cbs=[*[GuardCB()] * guard, *cbs], **options).remove_cb(ProgressCallback)
    learn.logger = noop
    return learn


def accuracy_of(learn):
    scores, labels = learn.get_preds()
    return (scores.argmax(1) == labels).float().mean().item()


def trains(learn):
    "Whether one epoch passes with no warning from the guard, and ends above 70% accuracy."
    with warnings.catch_warnings():
        warnings.simplefilter("error", GuardWarning)
        learn.fit(1, 3e-2)
    return accuracy_of(learn) > 0.7


@contextmanager
def fails(expected):
    "A block that must raise. `expected` is the `GuardError`'s code, or text from any other exception."
    try:
        yield
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        text = f"{type(error).__name__}: {error}".rstrip(": ")
        assert error.code == expected if isinstance(error, GuardError) else expected in text, text
        print(text)
    else:
        raise AssertionError(f"nothing was raised; expected {expected}")


@contextmanager
def warns(code):
    "A block that must give a `GuardWarning` with `code`."
    with warnings.catch_warnings(record=True) as shown:
        yield
    ours = [w.message for w in shown if w.category is GuardWarning]
    assert code in [warning.code for warning in ours], ours
    print(*(f"GuardWarning: {warning}" for warning in ours), sep="\n")


def simulated_gpu():
    "A second device that behaves like a GPU, so that the examples run anywhere."
    import simdevice

    torch.autograd.set_multithreading_enabled(False)  # autograd has no thread for a device that is added late
    return simdevice.install()
