"Within a phase, the order of the watchers makes no difference."

import contextlib
import math
import random
import warnings

import pytest
import torch
from fastai.callback.tracker import EarlyStoppingCallback
from kit import data, differing, make, raise_once, regression, weights, with_cell, with_label
from recovery.test_recovery import RECOVER, fits_in_memory, plain

from fastai_guard import CheckpointCB, GuardError
from fastai_guard._core.fit import context


def fitted(epochs, rate, **options):
    learn = make(**options)
    with contextlib.suppress(GuardError):
        learn.fit_one_cycle(epochs, rate)
    return learn, None


def resumed(folder, epochs, rate, **options):
    crash = raise_once("after_batch", 20, OSError("the disk is gone"))
    with pytest.raises(OSError):
        make(cbs=[CheckpointCB(folder), crash], **options).fit_one_cycle(epochs, rate)
    learn, _ = fitted(epochs, rate, cbs=[CheckpointCB(folder)], **options)
    return learn, None


def bad_rows():
    x, y = with_label(99, row=3)
    x[[173, 300], 5] = math.nan
    return x, y


def wild_row():
    x, y = regression()["xy"]
    x[173] *= 1e6
    return x, y


def swept(method, **options):
    learn = make(**regression(xy=(with_cell(math.nan)[0], regression()["xy"][1])))
    return learn, getattr(learn, method)(show_plot=False, **options)


def diagnosed(**options):
    learn = make(**options)
    return learn, sorted(map(str, learn.diagnose()))


RUNS = {
    "sound": (lambda _: fitted(2, 0.01, cbs=[EarlyStoppingCallback()]), set()),
    "bad batches": (lambda _: fitted(2, 0.01, xy=with_cell(math.nan, [3, 99, 173, 300])), {"many-skipped"}),
    "bad label": (lambda _: fitted(1, 0.01, xy=with_label(99)), {"target-out-of-range"}),
    "one class": (lambda _: fitted(2, 0.01, xy=(data()[0], torch.zeros(320).long())), {"target-mismatch"}),
    "diverging": (lambda _: fitted(4, 1e3, **regression()), {"diverged"}),
    "blowing up": (lambda _: fitted(2, 5, **regression()), {"blow-up"}),
    "going back": (lambda _: fitted(4, 1e3, **regression(guard=RECOVER)), {"diverged"}),
    "wild row": (lambda _: fitted(3, 0.1, **regression(guard=RECOVER, xy=wild_row())), {"diverged"}),
    "rows and memory": (
        lambda _: fitted(2, 0.01, model=fits_in_memory(10), xy=bad_rows(), guard=RECOVER),
        {"nonfinite-input", "target-out-of-range", "out-of-memory"},
    ),
    "resumed": (lambda folder: resumed(folder, 4, 0.01, model=plain, xy=with_cell(math.nan)), {"nonfinite-input"}),
    "resumed with actions": (
        lambda folder: resumed(folder, 4, 0.01, xy=bad_rows(), guard=RECOVER),
        {"nonfinite-input"},
    ),
    "sweep": (lambda _: swept("safe_lr_find", num_it=30), {"nonfinite-input"}),
    "tuning": (lambda _: swept("tune_lr", budget=40), {"nonfinite-input"}),
    "diagnosis": (lambda _: diagnosed(), set()),
    "diagnosis of a fault": (lambda _: diagnosed(xy=with_cell(math.nan, slice(None))), set()),
}


def shuffled(seed):
    def reorder(watchers):
        return random.Random(seed).sample(watchers, len(watchers))

    return reorder


def outcome(run, folder):
    with warnings.catch_warnings(record=True):
        learn, result = run(folder)
    return weights(learn), sorted(map(str, learn.guard.findings)), result, {f.code for f in learn.guard.findings}


@pytest.mark.parametrize("name", RUNS)
def test_each_phase_can_be_shuffled(name, monkeypatch, tmp_path):
    run, codes = RUNS[name]
    expected_weights, *expected = outcome(run, tmp_path / "as listed")
    assert codes <= expected[-1]
    for n, reorder in enumerate([reversed, shuffled(0), shuffled(1)]):  # the first swaps every pair
        calls = []

        def in_phases(watchers, key, reorder=reorder, calls=calls):
            calls.append(watchers)
            return sorted(reorder(watchers), key=key)

        monkeypatch.setattr(context, "sorted", in_phases, raising=False)
        found_weights, *found = outcome(run, tmp_path / str(n))
        assert calls and found == expected and not differing(found_weights, expected_weights)


def test_each_watcher_with_actions_has_the_key_that_checkpoints_hold():
    def with_subclasses(kind):
        return [kind, *(below for subclass in kind.__subclasses__() for below in with_subclasses(subclass))]

    keys = [kind.key for kind in with_subclasses(context.Watcher) if "actions" in vars(kind)]
    assert sorted(keys) == "GoBackWatcher MemoryWatcher RateWatcher RowFilter RuinWatcher WildBatchWatcher".split()
