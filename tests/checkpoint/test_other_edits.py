"Edits of data, seeds and callbacks that a script with no `set_seed` makes. Each is a function of `edited`."

import importlib
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from datasets_kit import drawn, write, write_folder
from fastai.callback.core import Callback
from fastai.callback.hook import ActivationStats
from fastai.callback.tracker import SaveModelCallback
from fastai.data.core import DataLoaders
from fastai.vision.data import ImageDataLoaders, SegmentationDataLoaders
from kit import codes, data, fails_with, make
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset

from fastai_guard import CheckpointCB


def learner(dls=None, **options):
    learn = make(seed=None, **options).add_cb(CheckpointCB("run"))
    learn.dls = dls or learn.dls
    return learn


def on_table_of_files(labels, folder):
    files = sorted(Path(folder).rglob("*.png"))
    df = pd.DataFrame({"file": [str(file.relative_to(folder)) for file in files]})
    df["label"] = [str(labels.get(n, n % 3)) for n in df.index]
    dls = ImageDataLoaders.from_df(df, folder=folder, valid_pct=0.2, bs=4, num_workers=0, seed=1)
    return learner(dls, model=lambda: nn.Sequential(nn.Flatten(), nn.Linear(768, 3)))


def label_in_a_table(edited):
    write_folder(48)
    return on_table_of_files({7: 2} if edited else {}, "digits")


def image_named_in_a_table(edited):
    write(write_folder(48)[5], drawn(5) // (1 + edited))
    return on_table_of_files({}, "digits")


def mask(edited):
    files = write_folder(24)
    for n, file in enumerate(files):
        Image.fromarray(np.full((16, 16), (n + (edited and n == 3)) % 2, "uint8")).save(f"{file.stem}.png")
    dls = SegmentationDataLoaders.from_label_func(
        ".", files, lambda file: f"{file.stem}.png", codes=["a", "b"], bs=4, num_workers=0, seed=1
    )
    return learner(dls, model=lambda: nn.Conv2d(3, 2, 1), loss_func=dls.loss_func)


def file_that_a_dataset_opens(edited):
    class Files(Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, n):
            return np.load(f"{n}.npy"), n % 10

    for n, row in enumerate(data()[0][:64]):
        np.save(f"{n}.npy", row.numpy() + (edited and n == 41))
    return learner(DataLoaders(DataLoader(Files(), 32), DataLoader(Files(), 32)))


def pretrained_weights(edited):
    torch.save(make(seed=int(edited)).model.state_dict(), "weights.pt")
    (learn := learner()).model.load_state_dict(torch.load("weights.pt"))
    return learn


def initialisation(edited):
    nn.init.normal_((learn := learner()).model[0].weight, std=1 if edited else 0.1)
    return learn


def pythons_seed(edited):
    learn = learner()
    random.seed(1 + edited)
    return learn


def environment_variable(edited):
    os.environ["LOSS_SCALE"] = str(1 + edited)
    return learner(loss_func=lambda pred, y: F.cross_entropy(pred, y) * float(os.getenv("LOSS_SCALE")))


def module_that_the_loss_imports(edited):
    def loss(pred, y):
        from my_options import SCALE

        return F.cross_entropy(pred, y) * SCALE

    Path("my_options.py").write_text(f"SCALE = {10**edited}")
    sys.modules.pop("my_options", None), importlib.invalidate_caches()
    return learner(loss_func=loss)


def callback_that_sets_a_flag(edited):
    state = {"on": 0}
    cbs = [Callback(after_batch=lambda _: state.update(on=1))] * edited
    return learner(loss_func=lambda pred, y: F.cross_entropy(pred, y) * (1 + state["on"]), cbs=cbs)


@pytest.mark.parametrize(
    "script, named",
    [
        (label_in_a_table, "(in the labels): 7, 1 in all"),
        (image_named_in_a_table, "(in the inputs)"),
        (mask, "(in the labels): digits"),
        (file_that_a_dataset_opens, "41, 1 in all"),
        (pretrained_weights, "starting weights"),
        (initialisation, "starting weights: other values in model.0.weight"),
        (pythons_seed, "Python's seed: 1 in the checkpoint, 2 now"),
        (environment_variable, "LOSS_SCALE"),
        (module_that_the_loss_imports, "my_options"),
        (callback_that_sets_a_flag, "Callback: added"),
    ],
)
def test_an_edit_is_refused_and_named(script, named, monkeypatch):
    monkeypatch.syspath_prepend("."), monkeypatch.setenv("LOSS_SCALE", "1")
    script(False).fit(1)
    (again := script(False)).fit(1)
    assert "fit-already-done" in codes(again)
    with fails_with("checkpoint-mismatch", named):
        script(True).fit(1)


def data_moved(edited):
    write_folder(48)
    return on_table_of_files({}, shutil.copytree("digits", f"copy {edited}"))


class GradientLog(Callback):
    def before_fit(self):
        self.norms = {}

    def before_step(self):
        total = 0
        for p in self.model.parameters():
            total += p.grad.norm().item() ** 2
        self.norms[self.train_iter] = total


def loggers(edited):
    return learner(cbs=[GradientLog(), ActivationStats()] * edited)


def loss_renamed(edited):
    def first(pred, y):
        return F.cross_entropy(pred, y)

    return learner(loss_func=(lambda output, target: F.cross_entropy(output, target)) if edited else first)


def best_model_saved_again_by_a_later_fit(_):
    (learn := learner(cbs=[SaveModelCallback()])).fit(2)
    return learn.load("model")


@pytest.mark.parametrize("script", [data_moved, loggers, loss_renamed, best_model_saved_again_by_a_later_fit])
def test_a_harmless_edit_is_passed_over(script):
    script(False).fit(1)
    (again := script(True)).fit(1)
    assert again.guard.findings[-1].code == "fit-already-done"
