"A bad row of a batch is traced to the item that the user knows, and never to another."

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.collab import CollabDataLoaders
from fastai.data.core import DataLoaders, Datasets, TfmdDL
from fastai.data.load import DataLoader, SkipItemException
from fastai.learner import Learner
from fastai.text.data import SortedDL, pad_input
from torch import nn
from torch.utils import data

from fastai_guard._core.items.names import drop_advice, named
from fastai_guard._core.items.positions import locate
from fastai_guard._core.items.sources import noting_order

MARKED = 37


def located(loader, is_marked=lambda xb, yb: xb[0] == MARKED):
    "The evidence for each batch of an epoch that has a marked row."
    learn, found = Learner(DataLoaders(loader, loader), nn.Identity(), loss_func=nn.MSELoss()), []
    learn.dl, learn.training = loader, True
    with noting_order(loader):
        for learn.iter, batch in enumerate(loader):
            learn.xb, learn.yb = batch[:1], batch[1:]
            if (mask := is_marked(learn.xb, learn.yb)).any():
                found.append(locate(learn, mask)[1])
    assert found
    return found


class Files(data.Dataset):
    def __init__(self):
        self.labels, self.paths = [n % 3 for n in range(64)], [f"scans/{n}.png" for n in range(64)]

    def __len__(self):
        return 64

    def __getitem__(self, n):
        return torch.tensor([float(n), torch.rand(()) - 1]), self.labels[n]


@pytest.mark.parametrize("options", [{}, dict(num_workers=2), dict(num_workers=1, persistent_workers=True)], ids=str)
def test_a_shuffled_pytorch_loader(options):
    loader = data.DataLoader(data.Subset(Files(), range(63, 9, -1)), 8, shuffle=True, **options)
    for _ in range(2):
        assert [(e["items"], e["names"]) for e in located(loader)] == [([26], ["scans/37.png"])]


def test_noting_the_order_changes_no_batch():
    def epoch(loader):
        torch.manual_seed(0)
        return [x.tolist() for x, _ in loader], torch.rand(1).item()

    loader = data.DataLoader(Files(), 8, shuffle=True)
    sampler, expected = loader.batch_sampler, epoch(loader)
    with noting_order(loader):
        assert epoch(loader) == expected and loader.batch_sampler is sampler


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_text_classifiers_loader(num_workers):
    frame = pd.DataFrame({"n": range(64)}, index=range(500, 564))
    texts = Datasets(frame, [lambda row: torch.full((2 + row.n % 7,), row.n), lambda row: row.n % 3])
    loader = SortedDL(texts, bs=8, shuffle=True, drop_last=True, before_batch=pad_input, num_workers=num_workers)
    assert [e["names"] for e in located(loader)] == [[537]]


def test_a_collab_loader():
    ratings = pd.DataFrame({"user": np.arange(60) % 7, "film": np.arange(60) % 9, "stars": np.arange(60.0)})
    dls = CollabDataLoaders.from_df(ratings.set_axis([f"r{n}" for n in range(60)]), valid_pct=0, bs=10, shuffle=False)
    assert [e["names"] for e in located(dls.train, lambda xb, yb: yb[0] == MARKED)] == [["r37"]]


def skip_some(n):
    if n % 10 == 1:
        raise SkipItemException
    return torch.tensor(float(n))


def backwards(items):
    return data.default_collate(items[::-1])


UNSURE = {
    "a dataset that skips": lambda: TfmdDL(Datasets(range(64), [skip_some, lambda n: n % 3]), bs=8, num_workers=0),
    "a collate_fn that reorders": lambda: data.DataLoader(Files(), 8, collate_fn=backwards),
    "one label, reordered": lambda: DataLoader([(float(n), 0) for n in range(64)], bs=8, create_batch=backwards),
    "a batch transform that flips": lambda: TfmdDL(Files(), bs=8, num_workers=0, after_batch=lambda t: t.flip(0)),
}


@pytest.mark.parametrize("case", UNSURE)
def test_where_the_order_is_unsure_no_item_is_named(case):
    [evidence] = located(UNSURE[case]())
    assert evidence["rows"] and not {"items", "names"} & evidence.keys()


def test_a_collate_fn_that_keeps_the_order_is_no_obstacle():
    loader = data.DataLoader(Files(), 8, shuffle=True, collate_fn=lambda items: data.default_collate(items))
    assert [e["names"] for e in located(loader)] == [["scans/37.png"]]


def test_files_in_several_datasets():
    joined = data.ConcatDataset([Datasets([Path("a.png")]), data.Subset(Files(), [5, 9])])
    assert named(joined, [0, 2], "training").names == ["a.png", "scans/9.png"]
    assert named(data.ConcatDataset([joined, [0]]), [0, 3], "training").names == [0, 3]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_subset_takes_its_indices_in_any_form(kind):
    rows, files = Datasets(pd.DataFrame({"n": range(4)}, index=[70, 80, 90, 99])), Datasets(Files().paths)
    names = [named(data.Subset(dataset, kind([3, 1])), [1], "training").names for dataset in (rows, files)]
    assert repr(names) == "[[80], ['scans/1.png']]"


def test_the_line_that_drops_files_drops_only_those():
    scope = {"files": [Path(f"it's {n}.png") for n in range(4)]}
    items = named(Datasets(scope["files"]), [1, 2], "training")
    exec(drop_advice(items, [], "").partition(": ")[2], scope)
    assert scope["files"] == [Path("it's 0.png"), Path("it's 3.png")]
