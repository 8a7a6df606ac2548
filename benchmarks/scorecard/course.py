"Making the slips of `slips.py`: the small files, tables and learners that they use, and the judging of one."

import importlib
import pickle
import re
import shutil
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.tabular.all import Categorify, FillMissing, Normalize, TabularDataLoaders, tabular_learner
from fastai.text import all as text
from fastai.vision import all as vis
from sklearn.datasets import load_wine
from torch import nn

from .data import WORDS, digit_table, image_file, pixel_ratings, scans
from .slips import Slip

IMPORTS = "\n".join(f"from fastai.{name} import *" for name in ("vision.all", "text.all", "tabular.all", "collab"))
# fastai 2.8.12 expects this name from fastcore, which has not had it since 2.3.34.
vars(sys.modules["fastai.text.core"]).setdefault("ProcessPoolExecutor", ProcessPoolExecutor)

TOK = dict(tok_tfm=text.BaseTokenizer(), bs=4)
SMALL = dict(emb_sz=8, n_hid=8, n_layers=1)

wine = load_wine(as_frame=True).frame
wine = wine[["ash", "hue"]].assign(colour=np.where(wine.color_intensity > 5, "dark", "light"), kind=WORDS[wine.target])
ratings = pixel_ratings().frame.rename(columns={"item": "title"})[:200]
reviews = pd.DataFrame(
    {"review": [f"a {word} film {WORDS[n // 6]}" for n in range(48) for word in ["good", "bad"][n % 2 :][:1]]}
)
reviews["label"] = ["pos", "neg"] * 24


@cache
def _template() -> TemporaryDirectory[str]:
    "42 digits in a folder for each class, the same in other layouts, and some texts."
    folder, pixels = TemporaryDirectory(), scans(200)
    root = Path(folder.name)
    chosen = [(n, digit) for n, digit in enumerate(digit_table().digit[:200]) if digit in WORDS[:3]][:42]
    for count, (n, digit) in enumerate(chosen):
        image_file(f"{root}/digits/{digit}/{digit}_{n}.png", pixels[n])
        image_file(f"{root}/split/{'training' if count % 5 else 'testing'}/{digit}/{n}.png", pixels[n])
        image_file(f"{root}/sizes/{digit}/{n}.png", pixels[n][: 16 - count % 7])
        image_file(f"{root}/masks/{digit}_{n}.png", pixels[n] > 100)
    for n, (review, label) in reviews.iterrows():
        (root / "reviews" / label).mkdir(parents=True, exist_ok=True)
        (root / "reviews" / label / f"{n}.txt").write_text(review)
    (root / "page.jpg").write_text("<html>Not found</html>")
    shutil.make_archive(f"{root}/digits", "zip", root / "digits")
    return folder


def write_files() -> list[Path]:
    "Copy those into the working folder. Returns the digits."
    shutil.copytree(_template().name, ".", copy_function=shutil.copyfile, dirs_exist_ok=True)
    return sorted(Path("digits").glob("*/*"))


def network() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(784, 3))


def simple_cnn(classes: int = 3) -> nn.Module:
    return nn.Sequential(vis.ConvLayer(3, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, classes))


def images(label: Any = vis.parent_label, **options: Any) -> vis.DataLoaders:
    return vis.ImageDataLoaders.from_path_func(".", vis.get_image_files("digits"), label, bs=8, **options)


def masks(**options: Any) -> vis.DataLoaders:
    files, mask = vis.get_image_files("digits"), lambda file: Path("masks", file.name)
    return vis.SegmentationDataLoaders.from_label_func(".", files, mask, bs=4, item_tfms=vis.Resize(32), **options)


def pytorch() -> vis.DataLoaders:
    x, y = load_wine(return_X_y=True)
    rows = torch.utils.data.TensorDataset(torch.tensor(x).float(), torch.tensor(y))
    return vis.DataLoaders(*(torch.utils.data.DataLoader(rows, 16) for _ in range(2)))


def words() -> vis.DataLoaders:
    return text.TextDataLoaders.from_df(reviews, is_lm=True, seq_len=8, seed=0, **TOK)


def texts(rows: slice = slice(None), **options: Any) -> vis.DataLoaders:
    return text.TextDataLoaders.from_df(reviews[rows], **TOK, **options)


def vision(**options: Any) -> vis.Learner:
    return vis.Learner(images(**options), network(), metrics=vis.accuracy)


def tabular(target: str = "kind") -> vis.Learner:
    procs = [Categorify, FillMissing, Normalize]
    return tabular_learner(TabularDataLoaders.from_df(wine, ".", procs, ["colour"], ["ash"], target, bs=16), [8])


def collab() -> vis.Learner:
    return collab_learner(CollabDataLoaders.from_df(ratings, bs=16), n_factors=2, y_range=(0, 5.5))


def language_model(loaders: Any = words) -> vis.Learner:
    return text.language_model_learner(loaders(), text.AWD_LSTM, text.awd_lstm_lm_config | SMALL, pretrained=False)


def classifier(dls: vis.DataLoaders) -> vis.Learner:
    return text.text_classifier_learner(dls, text.AWD_LSTM, config=text.awd_lstm_clas_config | SMALL, pretrained=False)


def exported() -> vis.Learner:
    vision().export()
    return vis.load_learner("export.pkl")


def export_with_module() -> None:
    "Export a learner whose label function is in a module, and then take that module away."
    Path("my_labels.py").write_text("def label(file): return file.parent.name")
    sys.path.append(str(Path.cwd()))
    vision(label=importlib.import_module("my_labels").label).export()
    Path("my_labels.py").rename("my_labels.txt")
    del sys.modules["my_labels"]


def export_with_function() -> None:
    "Export as fastai did before version 2.8, with only the name of a notebook's function in the file."
    notebook = vars(sys.modules["__main__"])
    exec("def is_one(file): return 'one' in file.name", notebook)
    vision(label=notebook["is_one"]).export(pickle_module=pickle)
    del notebook["is_one"]


class NoError(AssertionError):
    "The code of a slip has run without an error."


def judged(slip: Slip) -> tuple[bool, bool, str]:
    "Make `slip` in the working folder. Whether its cause is named, whether its fix works, and what was said."
    from fastai_guard import explain

    files = write_files()
    labels = pd.DataFrame(
        {"file": [str(f.relative_to("digits")) for f in files], "label": [f.parent.name for f in files]}
    )
    scope: dict[str, Any] = {}
    exec(IMPORTS, scope)
    scope |= globals() | {"files": vis.L(files), "labels": labels.assign(is_valid=labels.index % 5 == 0)}
    vis.set_seed(0)
    with warnings.catch_warnings(), redirect_stdout(StringIO()):
        warnings.simplefilter("ignore")
        try:
            exec(slip.wrong, scope)
        except Exception as error:
            finding, *others = explain(error)
        else:
            raise NoError(slip.wrong)
        said = str(finding)
        if (
            others
            or not re.search(slip.cause, f"{finding.code} {finding.message}", re.S)
            or finding.code == "unexplained"
        ):
            return False, False, said
        try:
            exec(slip.followed(finding.fix), scope)
        except Exception as error:
            return True, False, f"{said}\nafter the fix: {error!r}"
        finally:
            plt.close("all")
    return True, bool(re.search(slip.advice, finding.fix)), said
