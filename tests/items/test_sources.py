"Items are read again with the loader's own machinery, and a wide table costs no more calls than a narrow one."

import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from datasets_kit import digits, mlp, on_table, start
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader as FastaiLoader
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from torch.utils.data import DataLoader, Dataset, TensorDataset, get_worker_info

from fastai_guard import GuardCB
from fastai_guard._core.checks.data import target_leak
from fastai_guard._core.items import tables

MARK = 100


class Rows(Dataset):
    "Digits of which one cannot be read. Once started, it adds `MARK` to each."

    def __init__(self):
        (self.x, self.y), self.mark = digits(64), 0

    def __len__(self):
        return 64

    def __getitem__(self, n):
        if n == 20:
            raise OSError("truncated")
        return self.x[n] + self.mark, self.y[n]

    def start(self):
        self.mark = MARK


class MarkedInBatches(Rows):
    def __getitems__(self, positions):
        return [(x + MARK, y) for x, y in map(self.__getitem__, positions)]


def start_dataset(worker_id):
    get_worker_info().dataset.start()


def with_wif():
    rows = Rows()
    return FastaiLoader(rows, bs=8, num_workers=1, wif=lambda: rows.start())


def on_loader(loader, **options):
    return Learner(DataLoaders(loader, DataLoader([], 8)), mlp(64, 10), loss_func=CrossEntropyLossFlat(), **options)


MARKING = {
    "__getitems__": lambda: DataLoader(MarkedInBatches(), 8),
    "worker_init_fn": lambda: DataLoader(Rows(), 8, num_workers=1, worker_init_fn=start_dataset),
    "wif": with_wif,
}


@pytest.mark.parametrize("case", MARKING)
def test_recovery_prepares_the_rest_of_the_epoch_as_the_loader_does(case):
    lowest = []
    note = Callback(before_batch=lambda cb: lowest.extend(cb.learn.x.amin(1).tolist()))
    on_loader(MARKING[case](), cbs=[GuardCB(recover=True), note]).fit(1)
    assert len(lowest) == 63 and min(lowest) > MARK / 2


def test_check_data_reads_a_dataset_that_gives_only_batches():
    x, y = digits(64)
    x[5, 0] = math.nan

    class OnlyBatches(Dataset):
        def __len__(self):
            return 64

        def __getitems__(self, positions):
            return [(x[n], y[n]) for n in positions]

    [finding] = on_loader(DataLoader(OnlyBatches(), 8, shuffle=True)).check_data()
    assert (finding.code, finding.evidence["items"]) == ("nonfinite-input", [5])


def test_a_spawned_worker_is_not_sent_the_loader():
    loader = DataLoader(TensorDataset(*digits(64)), 8, True, num_workers=1, multiprocessing_context="spawn")
    loader.cannot_be_pickled = lambda: None
    assert list(on_loader(loader).check_data()) == []


def wide_table(n_columns, kind):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, n_columns)) if kind == "cont" else rng.integers(5, size=(200, n_columns))
    return pd.DataFrame(values).add_prefix("c").assign(progression=rng.normal(size=200))


@pytest.mark.parametrize("kind", ["cont", "cat"])
def test_a_tables_columns_are_checked_together(kind, monkeypatch):
    calls = Counter()
    for module, name in (tables, "statistics"), (target_leak, "is_copy"):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real: calls.update([real.__name__]) or real(*args))

    def calls_for(n_columns):
        df = wide_table(n_columns, kind)
        learn = start(lambda: on_table(df, **{"cat": [], "cont": [], kind: list(df.columns[:-1])}))
        calls.clear()
        learn.fit(1)
        assert not [*learn.guard.findings, *learn.diagnose(), *learn.check_data()]
        return dict(calls)

    assert calls_for(40) == calls_for(4)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("copy", ["units", "classes"])
def test_a_copy_of_the_target_is_found_among_many_columns(copy, gaps):
    df = wide_table(50, "cont")
    if copy == "classes":
        df["progression"] = df.progression.round()
    df["c17"] = 3 - 100 * df.progression if copy == "units" else np.cos(np.exp(df.progression))
    if gaps:
        df.loc[::3, "c17"] = math.nan
    leaks = [finding for finding in start(on_table, df).check_data() if finding.code == "target-leak"]
    assert [finding.evidence["columns"] for finding in leaks] == [["c17"]]
