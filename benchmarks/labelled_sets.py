"Real data sets for classification, with a known share of their labels made wrong, and a learner trained on each."

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from fastai.callback.progress import ProgressCallback
from fastai.data.block import CategoryBlock
from fastai.data.transforms import Normalize, RandomSplitter
from fastai.learner import Learner
from fastai.metrics import accuracy
from fastai.tabular.all import Categorify, FillMissing, TabularPandas, cont_cat_split, tabular_learner
from fastai.torch_core import set_seed
from fastai.vision.all import ImageDataLoaders, vision_learner
from fastcore.basics import noop
from scorecard.data import classes_of, digit_table, image_file, photos, r_table
from scorecard.models import small_cnn
from sklearn.datasets import load_diabetes

MOST_ROWS = 2500
EPOCHS = {"short": 5, "long": 25}  # a long fit learns many of the wrong labels by heart


def from_r(package: str, name: str, label: str, *dropped: str) -> pd.DataFrame:
    frame = r_table(package, name).drop(columns=list(dropped)).rename(columns={label: "label"})
    return frame.sample(min(len(frame), MOST_ROWS), random_state=0)


def digits() -> pd.DataFrame:
    return digit_table().rename(columns={"digit": "label"})


def patients() -> pd.DataFrame:
    "Whether diabetes has progressed more than the median, which ten measures predict three times in four."
    frame = load_diabetes(as_frame=True).frame
    return frame.assign(label=frame.target > frame.target.median()).drop(columns="target").astype({"label": str})


def digit_scans() -> pd.DataFrame:
    pixels = digit_table().iloc[:1000, :64].to_numpy().reshape(-1, 8, 8)
    files = [image_file(f"scans/{n}.png", np.kron(scan, np.ones((2, 2))) * 255) for n, scan in enumerate(pixels)]
    return pd.DataFrame({"file": files, "label": digit_table().digit[:1000]})


def photo_tiles() -> pd.DataFrame:
    "Tiles of 32 pixels from two photographs, labelled by their photograph."
    corners = [(n, top, left) for n in (0, 1) for top in range(0, 416, 32) for left in range(0, 640, 32)]
    files = [image_file(f"tiles/{n}_{t}_{x}.png", photos()[n][t : t + 32, x : x + 32]) for n, t, x in corners]
    return pd.DataFrame({"file": files, "label": [("china", "flower")[n] for n, _, _ in corners]})


def on_table(frame: pd.DataFrame) -> Learner:
    numbers, categories = cont_cat_split(frame, 1, "label")
    steps, splits = [Categorify, FillMissing, Normalize], RandomSplitter(seed=0)(frame)
    table = TabularPandas(frame, steps, categories, numbers, "label", CategoryBlock(), splits)
    return tabular_learner(table.dataloaders(bs=64), metrics=accuracy, lr=1e-2)


def on_images(frame: pd.DataFrame, pretrained: bool = False) -> Learner:
    dls = ImageDataLoaders.from_df(frame, Path(), seed=0, bs=32, num_workers=0)
    body = "test_resnet.r160_in1k" if pretrained else small_cnn
    learn = vision_learner(dls, body, pretrained=pretrained, metrics=accuracy, lr=5e-3)
    learn.unfreeze()
    return learn


Set = tuple[Callable[[], pd.DataFrame], Callable[[pd.DataFrame], Learner]]
DEVELOPMENT: dict[str, Set] = {
    "Digits, as a table": (digits, on_table),
    "Digits, as images": (digit_scans, on_images),
    "Tumours": (partial(classes_of, "breast_cancer"), on_table),
    "Cell outlines": (partial(from_r, "modeldata", "cells", "class", "case"), on_table),
    "Diabetes": (patients, on_table),
    "Computing jobs": (partial(from_r, "modeldata", "hpc_data", "class"), on_table),
}
HELD_OUT: dict[str, Set] = {
    "Photo tiles": (photo_tiles, partial(on_images, pretrained=True)),
    "Leaves": (partial(from_r, "modeldata", "leaf_id_flavia", "species"), on_table),
    "Olive oils": (partial(from_r, "dslabs", "olive", "area", "region"), on_table),
    "Titanic": (partial(from_r, "carData", "TitanicSurvival", "survived"), on_table),
    "Spam": (partial(from_r, "DAAG", "spam7", "yesno"), on_table),
    "Customer churn": (partial(from_r, "modeldata", "mlc_churn", "churn"), on_table),
}


def trained(name: str, share: float, length: str) -> tuple[Learner, set[int]]:
    "A learner on a set in which `share` of the labels were swapped for another at random, and the rows of those."
    load, build = (DEVELOPMENT | HELD_OUT)[name]
    frame, rng = load().reset_index(drop=True), np.random.default_rng(0)
    codes, classes = pd.factorize(frame.label)
    wrong = rng.choice(len(frame), round(share * len(frame)), replace=False)
    codes[wrong] = (codes[wrong] + rng.integers(1, len(classes), len(wrong))) % len(classes)
    set_seed(0)
    learn = build(frame.assign(label=classes[codes])).remove_cb(ProgressCallback)
    learn.logger = noop
    learn.fit_one_cycle(EPOCHS[length] if build is on_table else EPOCHS[length] // 2 + 1)
    return learn, set(wrong.tolist())
