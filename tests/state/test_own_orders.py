"A dataset that shuffles itself gives the same batches after a sweep, and after a resume."

import random
from functools import partial

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from kit import after_a_sweep_between_fits, codes, data, differing, make, raise_once, weights
from torch.utils.data import DataLoader, Dataset, IterableDataset

from fastai_guard import CheckpointCB


class Stream(IterableDataset):
    def __init__(self, rows, kind):
        self.rows, self.order = rows, kind(range(len(rows)))

    def __len__(self):
        return len(self.rows)

    def __iter__(self):
        np.random.shuffle(self.order)
        return (self.rows[n] for n in self.order)


class StreamOfItems(Stream):
    def __iter__(self):
        random.shuffle(self.rows)
        return iter(self.rows)


class StreamOfCopies(Stream):
    def __iter__(self):
        rows = list(self.rows)
        random.shuffle(rows)
        return iter(rows)


class Reordered(Dataset):
    def __init__(self, rows):
        self.rows, self.order = rows, torch.arange(len(rows))

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, n):
        return self.rows[self.order[n]]


class Reorder(Callback):
    def before_epoch(self):
        if isinstance(dataset := self.dls.train.dataset, Reordered):
            dataset.order = dataset.order[torch.randperm(len(dataset))]


DATASETS = {
    "a list of positions": lambda rows: Stream(rows, list),
    "an array of positions": lambda rows: Stream(rows, np.array),
    "a copy of the items": lambda rows: StreamOfCopies(rows, list),
    "a tensor that a callback replaces": Reordered,
}


def build(dataset, cbs=(), workers=0, **options):
    learn, rows = make(cbs=[Reorder(), *cbs], **options), list(zip(*data(), strict=True))
    learn.dls = DataLoaders(DataLoader(dataset(rows[:128]), 32, num_workers=workers), DataLoader(rows[256:], 32))
    return learn


@pytest.mark.parametrize("dataset", DATASETS.values(), ids=DATASETS)
def test_a_sweep_leaves_the_order_as_it_was(dataset):
    assert "cannot-restore" not in codes(after_a_sweep_between_fits(partial(build, dataset)))


@pytest.mark.parametrize("step", [4, 6, 9])
@pytest.mark.parametrize("dataset", DATASETS.values(), ids=DATASETS)
def test_a_resume_is_exact(dataset, step):
    expected = build(dataset)
    expected.fit(3)
    with pytest.raises(SystemExit):
        build(dataset, [CheckpointCB("run"), raise_once("after_loss", step, SystemExit())]).fit(3)
    learn = build(dataset, [CheckpointCB("run"), raise_once("after_loss", -1, SystemExit())])
    learn.fit(3)
    assert not differing(weights(expected), weights(learn)) and codes(learn) == codes(expected)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_that_shuffles_its_very_items_is_warned_of_unless_a_worker_does_it_on_a_copy(workers):
    for action in (lambda learn: learn.snapshot(), lambda learn: learn.fit(1, cbs=CheckpointCB("run"))):
        learn = build(lambda rows: StreamOfItems(rows, list), workers=workers)
        action(learn)
        assert ("cannot-restore" in codes(learn)) == (not workers)
