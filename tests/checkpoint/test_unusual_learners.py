"Edits that are easy to miss, and learners that the comparison must neither refuse, break nor slow down."

import importlib
import sys
import tracemalloc
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, Datasets, TfmdLists
from fastai.data.transforms import Normalize
from fastai.torch_core import TensorImage
from kit import codes, data, fails_with, make
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

from fastai_guard import CheckpointCB
from fastai_guard._core.items.fingerprint import fingerprint
from fastai_guard._core.items.sources import source_of


def learner(**options):
    return make(seed=None, **options).add_cb(CheckpointCB("run"))


def callback_that_calls_the_losses_method(edited):
    class Annealed:
        scale = 1.0

        def anneal(self, rate):
            self.scale *= rate

        def __call__(self, pred, y):
            return F.cross_entropy(pred, y) * self.scale

    class Anneal(Callback):
        def after_batch(self):
            self.loss_func.anneal(0.5 if edited else 0.9)

    return learner(loss_func=Annealed(), cbs=[Anneal()])


def callback_that_counts_steps_and_takes_one(edited):
    class SecondStep(Callback):
        step = 0

        def before_step(self):
            self.step += 1
            self.opt.step()

    return learner(cbs=[SecondStep()] * edited)


def cached_property_of_the_loss(edited):
    class Scaled:
        @cached_property
        def scale(self):
            return 1 + edited

        def __call__(self, pred, y):
            return F.cross_entropy(pred, y) * self.scale

    return learner(loss_func=Scaled())


def operator_of_a_class(edited):
    class Scale:
        def __mul__(self, loss):
            return loss * (1 + edited)

    return learner(loss_func=lambda pred, y: Scale() * F.cross_entropy(pred, y))


def own_generator_seeded_with_zero(edited):
    generator = np.random.RandomState(int(edited))
    return learner(loss_func=lambda pred, y: F.cross_entropy(pred, y) * generator.rand())


def module_in_a_package_that_the_loss_imports(edited):
    def loss(pred, y):
        from my_package.options import SCALE

        return F.cross_entropy(pred, y) * SCALE

    Path("my_package").mkdir(exist_ok=True)
    Path("my_package/options.py").write_text(f"SCALE = {10**edited}")
    sys.modules.pop("my_package.options", None), importlib.invalidate_caches()
    return learner(loss_func=loss)


def lists_that_share_all_the_items(edited):
    "As in tsai, each split keeps the whole array, and picks its own rows from it."

    class Picked(TfmdLists):
        def __len__(self):
            return len(self.picked)

        def __getitem__(self, n):
            return self.items[self.picked[n]]

    def split(picked):
        lists = [Picked(column, None, do_setup=False) for column in (x, y)]
        for each in lists:
            each.picked = picked
        return DataLoader(Datasets(tls=lists), 32)

    (x, y), learn = data(), learner()
    x[100, 5] += edited
    learn.dls = DataLoaders(split(range(256)), split(range(256, 320)))
    return learn


def sparse_inputs(edited):
    (x, y), learn = data(), learner()
    x[100, 5] += edited

    def collate(items):
        return torch.stack([x.to_dense() for x, _ in items]), torch.stack([y for _, y in items])

    sets = (TensorDataset(x[part].to_sparse(), y[part]) for part in (slice(256), slice(256, 320)))
    learn.dls = DataLoaders(*(DataLoader(rows, 32, collate_fn=collate) for rows in sets))
    return learn


@pytest.mark.parametrize(
    "script",
    [
        sparse_inputs,
        lists_that_share_all_the_items,
        callback_that_calls_the_losses_method,
        callback_that_counts_steps_and_takes_one,
        cached_property_of_the_loss,
        operator_of_a_class,
        own_generator_seeded_with_zero,
        module_in_a_package_that_the_loss_imports,
    ],
)
def test_an_edit_is_refused(script, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    script(False).fit(1)
    (again := script(False)).fit(1)
    assert "fit-already-done" in codes(again)
    with fails_with("checkpoint-mismatch"):
        script(True).fit(1)


def with_masks(_):
    (learn := learner()).model.register_buffer("allowed", torch.ones(9, 9, dtype=torch.bool).tril())
    learn.model.register_buffer("causal", nn.Transformer.generate_square_subsequent_mask(9))
    return learn


def with_a_large_graph(_):
    (learn := learner()).model.edges = torch.sparse_coo_tensor([[0], [1]], [1.0], (10**7, 10**7), check_invariants=True)
    return learn


def tried_on_a_batch(rerun):
    learn = learner(model=lambda: nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 10)))
    learn.model(torch.randn(512, 64) * (1 + rerun))
    return learn


def normalised_anew_for_a_later_fit(_):
    (learn := learner()).fit(1)
    learn.dls.train.statistics = Normalize(*TensorImage(torch.rand(2, 3)))
    return learn


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("script", [with_masks, with_a_large_graph, tried_on_a_batch, normalised_anew_for_a_later_fit])
def test_a_script_without_a_seed_is_passed_over(script):
    script(False).fit(1)
    (again := script(True)).fit(1)
    assert again.guard.findings[-1].code == "fit-already-done"


def marks(dataset):
    return fingerprint(source_of(DataLoader(dataset)))["marks"]


def test_rows_may_refer_to_their_collection():
    @dataclass
    class Record:
        label: int
        study: object

    @dataclass
    class Study:
        records: list

    study = Study([])
    study.records += [Record(n, study) for n in range(300)]
    before = marks(study.records)
    study.records[7].label = 0
    assert marks(study.records) != before


def test_a_name_need_not_be_valid_unicode():
    assert marks(["a", "caf\udce9"]) != marks(["a", "cafe"])


@pytest.mark.parametrize("parts", [1, 100])
def test_a_fingerprint_takes_little_memory(parts):
    dataset = ConcatDataset([TensorDataset(x) for x in torch.rand(50_000, 2).chunk(parts)])
    source = source_of(DataLoader(dataset))
    tracemalloc.start()
    fingerprint(source)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 80 * len(dataset)
