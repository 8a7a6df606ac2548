"After a bad item the user's own loader goes on, so the fit equals one whose dataset leaves that item out by hand."

import gc
import math

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.callback.progress import ProgressCallback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader as FastaiLoader
from fastai.data.load import SkipItemException, fa_collate
from fastai.learner import Learner
from fastai.torch_core import set_seed
from fastcore.basics import noop
from kit import codes, data, fails_with, raise_once, weights
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

from fastai_guard import CheckpointCB, GuardCB
from fastai_guard._core.fit.context import Watcher

GAP = "gap"


class Noisy(Dataset):
    "64 augmented rows, whose first value is their position."

    def __init__(self, bad=(17,), skipped=(), by_hand=False):
        (self.x, self.y), self.bad, self.skipped, self.by_hand = data(), bad, skipped, by_hand

    def __len__(self):
        return 64

    def __getitem__(self, n):
        if n in self.skipped:
            raise SkipItemException
        if n in self.bad:
            if self.by_hand:
                return GAP
            raise OSError("truncated")
        x = self.x[n] + 0.05 * torch.randn(64)
        x[0] = n / 64
        return x, self.y[n]


def without_gaps(items):
    return [item for item in items if item is not GAP]


def collate(items):
    return default_collate(without_gaps(items))


def on(train, *cbs, valid=(), guard=True):
    model = nn.Sequential(nn.Linear(64, 16), nn.Dropout(0.1), nn.Linear(16, 10))
    cbs = [GuardCB(recover=True), *cbs] if guard else cbs
    learn = Learner(DataLoaders(train, valid or DataLoader([], 8)), model, loss_func=F.cross_entropy, cbs=cbs)
    learn.remove_cb(ProgressCallback)
    learn.logger = noop
    return learn


def noting(batches):
    return Callback(before_batch=lambda cb: batches.update({cb.iter: (cb.x[:, 0] * 64).round().int().tolist()}))


def reversed_batches():
    return [list(range(start, start + 8))[::-1] for start in range(56, -1, -8)]


LOADERS = {
    "fastai": lambda rows: FastaiLoader(rows, 8, shuffle=True, before_batch=without_gaps),
    "fastai, workers": lambda rows: FastaiLoader(rows, 7, 2, shuffle=True, drop_last=True, before_batch=without_gaps),
    "torch": lambda rows: DataLoader(rows, 8, True, collate_fn=collate),
    "torch, workers": lambda rows: DataLoader(rows, 8, True, collate_fn=collate, num_workers=2),
    "batch sampler": lambda rows: DataLoader(rows, batch_sampler=reversed_batches(), collate_fn=collate),
    "persistent": lambda rows: DataLoader(rows, 8, True, collate_fn=collate, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("kind", [*LOADERS, "persistent and started"])
def test_the_fit_is_that_of_a_loader_that_leaves_the_items_out_by_hand(kind):
    def trained(by_hand):
        set_seed(0)
        skipped = range(5) if "fastai" in kind else ()
        rows = Noisy((17, 18, 40), skipped, by_hand)
        loader = LOADERS[kind.removesuffix(" and started")](rows)
        if "started" in kind:
            vars(loader)["batch_sampler"] = [[0, 1]]
            list(loader)
            loader.batch_sampler[:] = reversed_batches()
        learn = on(loader, guard=not by_hand)
        learn.fit(2, 1e-2)
        return learn

    learn = trained(False)
    torch.testing.assert_close(weights(learn), weights(trained(True)), rtol=0, atol=0)
    assert sorted(learn.guard.report.bad_items.position) == [17, 18, 40]
    if kind in ("fastai", "persistent"):
        with pytest.raises(OSError, match="truncated"):
            list(learn.dls.train)


@pytest.mark.parametrize("kind", ["fastai, workers", "torch, workers"])
def test_a_resume_after_a_bad_item_is_exact(kind):
    def trained(*cbs):
        set_seed(0)
        learn = on(LOADERS[kind](Noisy(range(3, 64, 9))), *cbs)
        learn.fit(1, 1e-2)
        return weights(learn)

    with pytest.raises(KeyboardInterrupt):
        trained(CheckpointCB("run"), raise_once("after_batch", 5, KeyboardInterrupt))
    torch.testing.assert_close(trained(CheckpointCB("run")), trained(), rtol=0, atol=0)


@pytest.mark.parametrize("loader", [FastaiLoader, DataLoader])
def test_later_batches_keep_their_numbers_and_names_when_a_whole_batch_is_bad(loader):
    rows, batches = Noisy((4, 5)), {}
    rows.x[30, 3] = math.nan
    learn = on(loader(rows, 2), noting(batches))
    learn.fit(1)
    assert 2 not in batches and batches[3] == [6, 7] and batches[31] == [62, 63]
    assert sorted(learn.guard.report.bad_items.position) == [4, 5, 30]


def test_items_of_an_unusual_size_that_share_a_batch_are_kept():
    class Mixed(Noisy):
        def __getitem__(self, n):
            x, y = super().__getitem__(n)
            return x.repeat(2 if 16 <= n < 24 else 1), y

    batches, trim = {}, Callback(before_batch=lambda cb: setattr(cb.learn, "xb", (cb.x[:, :64],)))
    on(DataLoader(Mixed(), 8), trim, noting(batches)).fit(1)
    assert batches[2] == [16, *range(18, 24)]


def test_a_callback_that_predicts_gets_the_error_and_no_shorter_result():
    errors = []

    def predict(cb):
        try:
            list(DataLoader(rows, 8))
        except OSError as error:
            errors.append(error)

    learn = on(DataLoader(rows := Noisy(), 32), Callback(after_batch=predict))
    learn.fit(1)
    assert len(errors) == 2 and codes(learn) == {"bad-item"}


@pytest.mark.parametrize("fault", ["every item", "once"])
def test_no_item_is_blamed_for_what_is_not_its_fault(fault):
    class Flaky(Noisy):
        def __getitem__(self, n):
            try:
                return super().__getitem__(n)
            except OSError:
                self.bad = () if fault == "once" else self.bad
                raise

    learn = on(FastaiLoader(Flaky(range(64) if fault == "every item" else [17]), 8))
    with pytest.raises(OSError):
        learn.fit(1)
    assert not codes(learn)


def test_a_loader_that_forms_its_own_batches_stops_as_usual():
    class InPairs(FastaiLoader):
        def create_batches(self, samples):
            return (fa_collate([self.dataset[n]] * 2) for n in samples)

    with fails_with("bad-item"):
        on(InPairs(Noisy(), 2)).fit(1)


@pytest.mark.parametrize("loader", [FastaiLoader, DataLoader])
def test_too_many_bad_items_in_a_worker_raise_their_own_kind_of_error(loader):
    with fails_with("bad-item", "too many") as caught:
        on(loader(Noisy(range(1, 64, 3)), 8, num_workers=1)).fit(1)
    assert isinstance(caught.value, OSError)


class Standardised(Noisy):
    def __getitems__(self, positions):
        x, y = default_collate([self[n] for n in positions])
        return list(zip((x - x.mean(0)) / x.std(0), y, strict=True))


def test_check_data_asks_for_whole_batches_as_the_loader_does():
    rows = Standardised(())
    learn = on(DataLoader(rows, 8, True))
    asked = []
    rows.__getitems__ = lambda positions: asked.append(positions) or Standardised.__getitems__(rows, positions)
    assert not list(learn.check_data()) and [len(positions) for positions in asked] == [8] * 8


@pytest.mark.parametrize("batch_size", [8, 9])
def test_check_data_blames_only_the_bad_items_of_a_dataset_that_scales_by_batch(batch_size):
    rows = Standardised((3,))
    rows.x[[30, 31], 5] = math.nan
    table = on(DataLoader(rows, batch_size, True, drop_last=True)).check_data().bad_items
    assert sorted(zip(table.position, table.code, strict=True)) == [
        (3, "bad-item"),
        (30, "nonfinite-input"),
        (31, "nonfinite-input"),
    ]


def test_a_dataset_that_collates_its_own_batches():
    class Whole(Noisy):
        def __getitems__(self, positions):
            return tuple(default_collate([self[n] for n in positions]))

    batches = {}
    learn = on(DataLoader(Whole(), 8, collate_fn=noop), noting(batches))
    assert [finding.evidence["items"] for finding in learn.check_data()] == [[17]]
    learn.fit(1)
    assert sum(batches.values(), []) == [n for n in range(64) if n != 17]


@pytest.mark.slow
def test_spawned_workers_catch_too():
    learn = on(DataLoader(Noisy(), 8, num_workers=1, multiprocessing_context="spawn"), noting(batches := {}))
    learn.fit(1)
    assert sum(batches.values(), []) == [n for n in range(64) if n != 17]


@pytest.mark.parametrize("loader", [FastaiLoader, DataLoader])
def test_a_bad_item_keeps_nothing_of_the_fit_alive(loader):
    def watchers():
        return sum(issubclass(type(thing), Watcher) for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = watchers()
        on(loader(Noisy((17, 18)), 8)).fit(1)
        assert watchers() == before
    finally:
        gc.enable()
