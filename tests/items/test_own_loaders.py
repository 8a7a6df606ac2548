"Samplers, collate functions and datasets of the user's own, and fixes that drop the right item."

import math

import numpy as np
import pandas as pd
import pytest
import torch
from datasets_kit import digits, mlp, on_folder, on_table, patient_table, write_folder
from fastai.data.block import DataBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import ItemGetter, RandomSplitter
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.vision.data import ImageBlock, MaskBlock
from PIL import Image
from torch.utils.data import (
    DataLoader,
    Dataset,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    default_collate,
    random_split,
)

import fastai_guard


def rows(nan_at=()):
    x, y = digits(80)
    x = x.clone()
    x[list(nan_at), 3] = math.nan
    return list(zip(x, y, strict=True))


def findings(*loaders):
    dls = loaders[0] if len(loaders) == 1 else DataLoaders(*loaders)
    return list(Learner(dls, mlp(64, 10), loss_func=CrossEntropyLossFlat()).check_data())


def sampled(items, positions):
    return DataLoader(items, 8, sampler=SubsetRandomSampler(positions))


def test_a_sampler_decides_which_items_are_in_a_split():
    items = Subset(rows(), range(80))
    assert not findings(sampled(items, range(60)), DataLoader(Subset(items, range(60, 80)), 8))
    assert not findings(sampled(items, range(60)), sampled(items, range(60, 80)))
    [leak] = findings(sampled(items, range(65)), sampled(items, range(60, 80)))
    assert leak.message.startswith("5 of 20") and leak.evidence["items"] == [*range(60, 65)]


def test_a_dataset_of_any_length_starts_a_fit_at_once():
    class Endless(Dataset):
        def __len__(self):
            return 10**12

        def __getitem__(self, n):
            return torch.rand(64), n % 10

    dls = DataLoaders(*(DataLoader(Endless(), 8, sampler=SequentialSampler(range(16))) for _ in range(2)))
    learn = Learner(dls, mlp(64, 10), loss_func=CrossEntropyLossFlat(), cbs=fastai_guard.GuardCB())
    learn.fit(1)
    assert not learn.guard.findings


def test_a_batch_sampler_may_keep_sizes_apart():
    items = [(torch.randn(3, 8 + 4 * (n % 2), 8), n // 2 % 2) for n in range(16)]
    train = DataLoader(items, batch_sampler=[list(range(start, 16, 2)) for start in (0, 1)])
    assert not findings(train, DataLoader([(torch.randn(3, 8, 8), 0)] * 2, 2))


def test_a_collate_function_may_fill_in_values():
    def fill(batch):
        x, y = default_collate(batch)
        return x.nan_to_num(), y

    items = rows(nan_at=[3, 70])
    assert not findings(
        DataLoader(items[:60], 8, shuffle=True, collate_fn=fill), DataLoader(items[60:], 8, collate_fn=fill)
    )


@pytest.mark.parametrize("splitter", ["PyTorch", "fastai"])
def test_the_fix_drops_the_bad_item_from_the_list_that_was_split(splitter):
    def loaders(items):
        if splitter == "PyTorch":
            return DataLoaders(*(DataLoader(part, 8, shuffle=True) for part in random_split(items, [0.8, 0.2])))
        block = DataBlock(getters=[ItemGetter(0), ItemGetter(1)], splitter=RandomSplitter(seed=0))
        return block.dataloaders(items, bs=8, num_workers=0)

    torch.manual_seed(0)
    names = {"items": rows(nan_at=[77])}
    names["learn"] = Learner(loaders(names["items"]), mlp(64, 10), loss_func=CrossEntropyLossFlat())
    [found] = names["learn"].check_data()
    exec(found.fix.split(": ", 1)[1], names)
    assert len(names["items"]) == 79 and not findings(loaders(names["items"]))


def test_a_dataset_that_reads_its_frame_by_label_names_no_other_row():
    class ByLabel(Dataset):
        def __init__(self, frame):
            self.frame = frame

        def __len__(self):
            return len(self.frame)

        def __getitem__(self, n):
            return torch.full([64], self.frame.a[n]), n % 10

    frame = pd.DataFrame({"a": np.where(np.arange(40) == 7, np.nan, np.arange(40.0) / 40)})
    [found] = findings(DataLoader(ByLabel(frame.sample(frac=1, random_state=0)), 8, shuffle=True), DataLoader([], 8))
    assert found.evidence["names"] == [7]


def test_a_test_rows_fix_leaves_the_training_frame_alone():
    learn, test_df = on_table(patient_table()), patient_table()[:20]
    test_df.loc[test_df.index[4], "bmi"] = math.inf
    [found] = learn.check_data(learn.dls.test_dl(test_df))
    names = {"test_df": test_df, "np": np}
    exec(found.fix.rpartition(": ")[2], names)
    assert len(names["test_df"]) == 19


def test_a_file_that_is_listed_twice():
    files = write_folder(200)[:40]
    [leak] = on_folder(files + files[:10], lambda _: (list(range(35)), list(range(35, 50)))).check_data()
    assert "dict.fromkeys(files)" in leak.fix
    [leak] = on_folder(files, lambda _: (list(range(35)), list(range(30, 40)))).check_data()
    assert "set(valid_idx) - set(train_idx)" in leak.fix


def test_a_column_in_other_units_whose_lowest_value_meets_the_highest_of_training():
    frame = patient_table().assign(price=np.random.default_rng(0).uniform(0, 10, 400))
    frame.loc[frame.index[320:], "price"] = np.random.default_rng(1).permutation(np.linspace(10, 1000, 80))
    [shift] = on_table(frame, splits=(list(range(320)), list(range(320, 400)))).check_data()
    assert shift.code == "split-shift" and "same units" in shift.fix


def test_a_broken_mask_is_named_beside_its_image():
    files = write_folder(80)
    masks = {file: file.with_suffix(".tif") for file in files}
    for file, mask in masks.items():
        Image.open(file).convert("1").convert("L").point(lambda value: value // 255).save(mask)
    masks[files[5]].write_bytes(masks[files[5]].read_bytes()[:200])
    block = DataBlock(
        (ImageBlock, MaskBlock(["a", "b"])), get_y=lambda file: masks[file], splitter=RandomSplitter(seed=0)
    )
    [found] = findings(block.dataloaders(files, bs=4, num_workers=0))
    assert masks[files[5]].name in found.message
