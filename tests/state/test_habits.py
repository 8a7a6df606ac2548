"What people do with snapshots in notebooks: keep them on the learner, copy them, reload modules."

import copy
import gc
import importlib
import os
import pickle
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.hook import ActivationStats
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger, ProgressCallback
from fastai.losses import CrossEntropyLossFlat
from kit import differing, every_optimizer, make, weights

KEEPERS = {
    "attribute": lambda cb, new: new,
    "tuple": lambda cb, new: (0.5, new),
    "object": lambda cb, new: SimpleNamespace(snapshot=new),
    "deque": lambda cb, new: deque([*vars(cb).get("best", ()), new], maxlen=2),
}


def tensor_bytes():
    gc.collect()
    return sum(thing.nbytes for thing in gc.get_objects() if type(thing) is torch.Tensor and thing.numel())


@pytest.mark.parametrize("keeper", KEEPERS)
def test_a_callback_that_keeps_its_latest_snapshot_needs_constant_memory(keeper):
    def held(epochs):
        keep = Callback(after_epoch=lambda cb: setattr(cb, "best", KEEPERS[keeper](cb, cb.learn.snapshot())))
        before, learn = tensor_bytes(), make(cbs=[keep])
        learn.fit(epochs)
        return tensor_bytes() - before

    assert held(8) < 1.2 * held(2)


def test_a_restore_takes_no_snapshot_away():
    learn = make()
    learn.kept = []
    learn.first = learn.snapshot()
    learn.fit(1)
    trained = weights(learn)
    learn.kept.append(learn.snapshot())
    learn.first.restore()
    learn.first.restore()
    learn.kept[0].restore()
    assert not differing(trained, weights(learn))


class KeepFirstEpoch(Callback):
    def after_epoch(self):
        if self.epoch == 0:
            self.values = weights(self.learn)
            self.best = self.learn.snapshot()


def pickled(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("duplicate", [lambda learn: learn, copy.deepcopy], ids=["itself", "deepcopy"])
def test_a_snapshot_from_a_fit_does_not_bring_that_fit_back(duplicate):
    learn = make(cbs=[KeepFirstEpoch(), MixUp()], loss_func=CrossEntropyLossFlat()).add_cb(ProgressCallback())
    learn.fit_one_cycle(2, cbs=[ActivationStats(), CSVLogger()] if duplicate is not copy.deepcopy else [])
    learn = duplicate(learn)
    before = list(learn.cbs), learn.loss_func, learn.logger
    learn.keep_first_epoch.best.restore()
    assert (list(learn.cbs), learn.loss_func, learn.logger) == before and not learn.model[0]._forward_hooks
    assert not differing(learn.keep_first_epoch.values, weights(learn))
    learn.fit(1)


@every_optimizer
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copied_snapshot_restores_the_copied_learner(duplicate, opt_func):
    learn = make(opt_func=opt_func)
    learn.fit(1)
    learn.best = learn.snapshot()
    learn.fit(1)
    expected, twin = weights(learn), duplicate(learn)
    twin.fit(1)
    twin.best.restore()
    twin.fit(1)
    assert not differing(expected, weights(twin)) and not differing(expected, weights(learn))


def test_a_snapshot_on_an_accelerator_can_be_copied():
    learn = make(dl=dict(device="sim"))
    learn.fit(1)
    learn.best, before = learn.snapshot(), weights(learn)
    learn.fit(1)
    twin = copy.deepcopy(learn)
    twin.best.restore()
    assert not differing(before, weights(twin))


def test_restore_after_autoreload_keeps_the_new_class(monkeypatch):
    from IPython.extensions.autoreload import superreload

    Path("my_model.py").write_text("import torch\nclass M(torch.nn.Linear): pass\n")
    monkeypatch.syspath_prepend(os.getcwd())
    module = importlib.import_module("my_model")
    learn = make(lambda: module.M(64, 10))
    snapshot = learn.snapshot()
    superreload(module, importlib.reload, {})
    pickle.dumps(learn.model)
    snapshot.restore()
    pickle.dumps(learn.model)  # as learn.export() does


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_snapshot_that_is_copied_twice_is_still_whole(duplicate):
    learn = make()
    learn.model[0].calls = 0
    learn.best = learn.snapshot()
    learn.model[0].calls = 1
    twin = duplicate(duplicate(learn))
    twin.best.restore()
    assert (twin.model[0].calls, learn.model[0].calls) == (0, 1)


def test_only_the_attribute_that_leads_to_a_snapshot_is_left_alone():
    learn = make()
    learn.model[0].best, learn.watched = [learn.snapshot()], learn.model[0]
    with learn.snapshot():
        learn.watched = None
    assert learn.watched is learn.model[0]


@pytest.mark.parametrize("duplicate", [lambda learn: learn, pickled], ids=["itself", "pickled"])
def test_a_restore_brings_back_the_hooks_that_there_were(duplicate):
    learn = make()
    handle = learn.model[0].register_forward_hook(print)
    learn.start = learn.snapshot()
    handle.remove()
    learn.model[0].register_forward_pre_hook(print)
    learn = duplicate(learn)
    learn.start.restore()
    assert (len(learn.model[0]._forward_hooks), len(learn.model[0]._forward_pre_hooks)) == (1, 0)
