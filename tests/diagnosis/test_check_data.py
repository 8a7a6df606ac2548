"`check_data` and its report, on every kind of loader."

import gc
import math
import pickle
import random
import weakref
from collections import Counter
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from datasets_kit import (
    digits,
    drawn,
    mlp,
    on_folder,
    on_masks,
    on_rows,
    on_table,
    patient_table,
    start,
    write,
    write_folder,
)
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.data.transforms import IndexSplitter, ItemGetter
from fastai.learner import Learner, load_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.text.all import BaseTokenizer, TextBlock, Tokenizer
from sklearn.datasets import load_iris
from torch.utils import data

from fastai_guard import GuardCB


def on_loaders(*loaders):
    return start(lambda: Learner(DataLoaders(*loaders), mlp(64, 10), loss_func=CrossEntropyLossFlat()), guard=False)


def listed(report):
    return report.bad_items[["split", "item", "code"]].values.tolist()


class Rows(data.Dataset):
    "Digits with noise, which note that they were read."

    def __init__(self, start, stop, on_read=lambda n: None):
        self.x, self.y = (t[start:stop].clone() for t in digits(stop))
        self.on_read = on_read

    def __len__(self):
        return len(self.y)

    def __getitem__(self, n):
        self.on_read(n)
        return self.x[n] + random.random() / 99, self.y[n]


def test_every_item_is_read_once_whatever_the_sampler_would_draw():
    reads = []
    sampler = data.WeightedRandomSampler([1.0] * 10 + [0.0] * 91, 20)
    train = data.DataLoader(Rows(0, 101, reads.append), 8, sampler=sampler, drop_last=True)
    train.dataset.y[100] = 10
    report = on_loaders(train, data.DataLoader(Rows(101, 140), 8)).check_data()
    assert Counter(reads) == Counter(range(101)) and listed(report) == [["training", 100, "target-out-of-range"]]
    assert "101 training items, 39 validation items" in str(report)


def test_the_loaders_workers_do_the_reading_and_start_as_usual():
    def open_files(worker_id):
        data.get_worker_info().dataset.on_read = lambda n: 1 / (n - 13)

    loader = data.DataLoader(Rows(0, 40, on_read=None), 8, num_workers=2, worker_init_fn=open_files)
    assert listed(on_loaders(loader).check_data()) == [["training", 13, "bad-item"]]


def test_an_interrupt_gets_through_and_changes_nothing():
    def interrupt(n):
        if n == 20:
            raise KeyboardInterrupt

    learn = on_loaders(DataLoader(Rows(0, 40, interrupt), bs=8, shuffle=True))
    before = random.getstate(), learn.dls.train.rng.getstate(), torch.get_rng_state().tolist()
    with pytest.raises(KeyboardInterrupt):
        learn.check_data()
    assert (random.getstate(), learn.dls.train.rng.getstate(), torch.get_rng_state().tolist()) == before


class Stream(data.IterableDataset):
    def __len__(self):
        return 30

    def __iter__(self):
        x, y = digits(30)
        x[11, 0] = math.nan
        return zip(x, y, strict=True)


def test_a_stream_is_read_and_a_one_shot_iterator_is_left_alone():
    once = iter(Stream())
    report = on_loaders(data.DataLoader(Stream(), 8), DataLoader(once, bs=8)).check_data()
    assert listed(report) == [["training", 11, "nonfinite-input"]]
    assert "Not checked: the validation loader" in str(report) and len(list(once)) == 30


def test_when_no_item_can_be_read_none_is_named():
    [finding] = report = on_loaders(DataLoader(Rows(0, 40, lambda n: open("no/such/folder")), bs=8)).check_data()
    assert "FileNotFoundError" in finding.message and report.bad_items.empty


def test_a_batch_transform_that_always_fails_is_not_passed_off_as_clean():
    report = on_loaders(DataLoader(Rows(0, 40), bs=8, after_batch=lambda batch: 1 / 0)).check_data()
    assert [finding.code for finding in report] == ["unexplained"] and "Not checked: the other 40" in str(report)


def test_a_reordering_loader_gets_the_right_item_named():
    rows = Rows(0, 40)
    rows.y[2] = 77
    loader = data.DataLoader(rows, 8, collate_fn=lambda items: data.default_collate(items[::-1]))
    assert listed(on_loaders(loader).check_data()) == [["training", 2, "target-out-of-range"]]


def test_a_mask_with_a_stray_value():
    learn = start(lambda: on_masks(lambda pixels: pixels > 100, 2))
    write("masks/7.png", np.where(drawn(7) > 100, 1, 0) + 8 * np.eye(16))
    assert learn.check_data().bad_items["item"].tolist() == [str(Path("images/7.png"))]


def test_masks_of_0_and_255_are_renumbered_and_neither_dropped_nor_ignored():
    report = start(lambda: on_masks(lambda pixels: (pixels > 100) * 255, 2)).check_data()
    assert len(report.bad_items) == 40 and all("y > 127" in finding.fix for finding in report)


def test_a_rare_class_beyond_the_models_outputs_is_not_dropped():
    rows = Rows(0, 100)
    rows.y[[4, 9]] = 10
    [finding] = on_loaders(data.DataLoader(rows, 32)).check_data()
    assert "output" in finding.fix and "Drop" not in finding.fix


def test_an_empty_training_set_is_not_passed_off_as_clean():
    assert [finding.code for finding in on_loaders(DataLoader([], bs=8)).check_data()] == ["empty-loader"]


def test_the_guards_ignore_is_honoured_and_its_findings_stay_empty():
    learn = on_loaders(data.DataLoader(Stream(), 8)).add_cb(GuardCB(ignore="nonfinite-input"))
    assert list(report := learn.check_data()) == learn.guard.findings == [] and "Switched off" in str(report)


@pytest.mark.parametrize("label", ["aardvark", "zebra"])
def test_a_tables_label_that_only_validation_has(label):
    df = patient_table()
    df["progression"] = np.where(df.progression > 0, "high", "low")
    df.loc[df.index[333], "progression"], df.loc[df.index[4], "progression"] = label, None
    report = start(lambda: on_table(df, splits=(list(range(320)), list(range(320, 400))))).check_data()
    assert sorted(report.bad_items["item"]) == sorted(df.index[[4, 333]])


def test_rows_that_were_repeated_before_the_split_and_a_pasted_long_fix():
    df = patient_table()
    df = pd.concat([df, df.iloc[:150]], ignore_index=True)
    learn = start(on_table, df)
    [finding] = learn.check_data()
    train = set(learn.dls.train.items.index)
    expected = {n for n in learn.dls.valid.items.index if {n - 400, n + 400} & train}
    assert set(finding.evidence["names"]) == expected and len(str(finding)) < 600
    exec(finding.fix.rpartition(": ")[2], scope := {"df": df, "learn": learn})
    assert set(df.index) - set(scope["df"].index) == expected


def test_a_row_in_both_splits_and_a_copied_row_are_both_listed():
    df = patient_table()
    df.iloc[350] = df.iloc[7]
    report = start(lambda: on_table(df, splits=(list(range(321)), list(range(320, 400))))).check_data()
    assert report.bad_items["item"].tolist() == df.index[[320, 350]].tolist()


def test_the_one_pair_of_equal_flowers_in_iris_is_no_leak():
    df = load_iris(as_frame=True).frame.astype({"target": str})
    splits = [n for n in range(150) if n % 5 != 2], list(range(2, 150, 5))  # rows 101 and 142 are equal
    assert list(start(lambda: on_table(df, "target", splits=splits)).check_data()) == []


def test_rows_that_agree_because_their_columns_move_together_are_no_leak():
    "Each week has its eight prices, and a tenth of the customers are new, with a loyalty of 0.5."
    rng = np.random.default_rng(0)
    df = pd.DataFrame(rng.random((150, 8))[rng.integers(150, size=1500)], columns=list("abcdefgh"))
    df["loyalty"] = np.where(rng.random(1500) < 0.1, 0.5, rng.random(1500))
    df["bought"] = rng.choice(["this", "that"], 1500)
    assert df.duplicated().sum() > 10 and list(start(lambda: on_table(df, "bought")).check_data()) == []


def test_coarse_tensors_are_no_leak():
    x = torch.randint(2, (400, 8), generator=torch.Generator().manual_seed(0)).float()
    rows = list(zip((x - x.mean(0)) / x.std(0), x.sum(1).long(), strict=True))
    assert list(start(lambda: on_rows(rows[:320], rows[320:], mlp(8, 9), CrossEntropyLossFlat())).check_data()) == []


def test_a_long_fix_for_broken_files_keeps_those_of_another_size():
    files = write_folder()
    learn = start(on_folder)
    for file in files[1:13]:
        file.write_bytes(b"?")
    write(files[20], drawn(int(files[20].stem), zoom=3))
    broken, sizes = learn.check_data()
    exec(broken.fix.rpartition(": ")[2], scope := {"files": files, "learn": learn})
    assert scope["files"] == files[:1] + files[13:] and "Resize(16)" in sizes.fix


@pytest.mark.parametrize("is_lm", [False, True])
def test_texts_of_any_length_are_fine_and_a_long_copy_is_a_leak(is_lm):
    rng = np.random.default_rng(0)
    texts = [" ".join(f"w{n}" for n in rng.integers(90, size=rng.integers(40, 70))) for _ in range(40)]
    texts[35] = texts[3]
    words = TextBlock(Tokenizer(BaseTokenizer(), rules=[]), is_lm=is_lm, seq_len=8, min_freq=1)
    blocks, getters = ([words], [ItemGetter(0)]) if is_lm else ([words, CategoryBlock], [ItemGetter(0), ItemGetter(1)])
    block = DataBlock(blocks, getters=getters, splitter=IndexSplitter(list(range(30, 40))))
    dls = block.dataloaders([(text, n % 2) for n, text in enumerate(texts)], bs=4, num_workers=0)
    report = on_loaders(*dls.loaders).check_data()
    assert listed(report) == [["validation", 5, "split-leak"]]
    report.show_items()


def with_bad_files():
    files = write_folder()
    files.append(write("digits/train/one/<b>$x^$.png", drawn(1, zoom=3)))
    files[3].write_bytes(b"?")
    return start(on_folder, guard=False)


def test_show_items_draws_what_can_be_read_and_a_name_stays_text():
    report = with_bad_files().check_data()
    plt.close("all")
    report.show_items()
    plt.gcf().canvas.draw()
    [ax] = plt.gcf().axes
    assert ax.images[0].get_array().shape[:2] == (24, 24) and "<b>$x^$.png" in ax.get_title()
    assert "&lt;b&gt;$x^$" in report._repr_html_() and "<b>$" not in report._repr_html_()


def test_a_report_pickles_and_keeps_only_the_loaders_that_it_can_draw_from():
    learn = with_bad_files()
    report, loaders = learn.check_data(), [weakref.ref(loader) for loader in learn.dls.loaders]
    del learn
    gc.collect()
    assert [loader() is not None for loader in loaders] == [True, False]
    copy = pickle.loads(pickle.dumps(report))
    assert copy.bad_items.equals(report.bad_items) and b"TfmdDL" not in pickle.dumps(report)
    copy.show_items()


def test_the_guards_report_draws_too_and_shows_a_table_in_its_own_units(monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", lambda html: shown.append(html.data))
    df = patient_table().assign(note="<i>", age=lambda df: df.age + 1234.5)
    df.loc[df.index[-1], ["age", "progression"]] = 1234.5, math.nan
    learn = start(lambda: on_table(df, cat=["note"], splits=(list(range(320)), list(range(320, 400)))))
    learn.fit(1)
    learn.guard.report.show_items()
    assert len(shown) == 2 and "1234.5" in shown[1] and "&lt;i&gt;" in shown[1]


def test_a_column_that_is_constant_in_training_is_found_as_a_fit_finds_it():
    df = patient_table().assign(ward=np.arange(400) // 399 * 1.0)
    [finding] = start(lambda: on_table(df, splits=(list(range(320)), list(range(320, 400))))).check_data()
    assert (finding.code, finding.evidence["columns"]) == ("split-shift", ["ward"])


def test_whole_numbers_in_a_regression_are_not_labels_that_went_unchecked():
    df = patient_table().assign(progression=lambda df: (df.progression * 9).astype(int))
    assert str(start(on_table, df).check_data()).startswith("No faults found")


@pytest.mark.filterwarnings("ignore:load_learner")
def test_validation_rows_are_not_blamed_for_an_empty_training_set():
    df = patient_table().assign(progression=lambda df: np.where(df.progression > 0, "high", "low"))
    start(on_table, df).export("model.pkl")
    learn = load_learner("model.pkl")
    learn.dls.valid = learn.dls.test_dl(df)
    assert [finding.code for finding in learn.check_data()] == ["empty-loader"]
