"The time and memory of `check_data`, and what the checks on the data add to a fit. Pass a fraction to shrink the data."

import os
import sys
import tempfile
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch
from fastai.callback.training import ShortEpochCallback
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import EndSplitter, Normalize, RandomSplitter, parent_label
from fastai.learner import Learner
from fastai.tabular.all import Categorify, TabularPandas, tabular_learner
from fastai.vision.all import ImageBlock, Resize, verify_images
from PIL import Image
from sklearn.datasets import load_sample_images
from timing import seconds

from fastai_guard import GuardCB

FILES, ROWS = 10_000, 1_000_000
WORKERS, TABLE_BATCH = 2, 1024
DATA_CODES = ["split-leak", "target-leak", "split-shift", "unshuffled"]
Work = Callable[[], object]


def medians(rounds: int, *works: Work) -> list[float]:
    "The median time of each of `works`, which take turns."
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [median(column) for column in zip(*times, strict=True)]


def peak_bytes(work: Work) -> int:
    "The most memory that Python and NumPy held at once in this process, beyond what they held before."
    tracemalloc.start()
    seconds(work)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def row(figure: str, measured: str, target: str = "") -> None:
    print(f"| {figure} | {measured} | {target} |", flush=True)


def write_photos(folder: Path, n_files: int) -> list[Path]:
    "Four random crops of scikit-learn's photo of a temple, as JPEG files of 160 by 120 pixels."
    photo, files = load_sample_images().images[0], []
    for n, corners in enumerate(np.random.default_rng(0).integers([150, 0], [390, 480], size=(n_files, 4, 2))):
        strips = [photo[top : top + 30, left : left + 160] for top, left in corners]
        files.append(folder / str(n % 2) / f"{n}.jpg")
        files[-1].parent.mkdir(exist_ok=True)
        Image.fromarray(np.vstack(strips)).save(files[-1])
    return files


def image_learner(files: list[Path]) -> Learner:
    block = DataBlock((ImageBlock, CategoryBlock), get_y=parent_label, splitter=EndSplitter(), item_tfms=Resize(96))
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 96 * 96, 2))
    return Learner(block.dataloaders(files, bs=64, num_workers=WORKERS), model)


def one_pass(learn: Learner) -> None:
    for loader in learn.dls.loaders:
        for _ in loader:
            pass


def check(learn: Learner) -> None:
    report = learn.check_data()
    assert not report, report


def growth(what: str, small: Learner, large: Learner, large_time: float) -> None:
    "`large` has ten times the items of `small`."
    [small_time] = medians(3, lambda: check(small))
    row(f"Its time at ten times the {what}", f"{large_time / small_time:.1f} times", "linear")
    added = sum(len(a.dataset) - len(b.dataset) for a, b in zip(large.dls.loaders, small.dls.loaders, strict=True))
    low, high = (peak_bytes(lambda learn=learn: check(learn)) for learn in (small, large))
    row(
        f"Its peak memory for each of the added {what}",
        f"{(high - low) / added:.0f} bytes",
        "a hash and a thumbnail, never the item",
    )


def images(n_files: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = write_photos(Path(folder), n_files)
        learn = image_learner(files)
        works = lambda: one_pass(learn), lambda: check(learn), lambda: verify_images(files)
        loading, checking, verifying = medians(3, *works)
        row(f"One pass over the loaders of {n_files:,} image files, {WORKERS} workers", f"{loading:.1f} s")
        row("`check_data`, over that", f"{checking / loading:.2f}", "1.3")
        row("fastai's `verify_images`, over that", f"{verifying / loading:.2f}")
        growth("files", image_learner(files[: n_files // 10]), learn, checking)


def table_learner(n_rows: int) -> Learner:
    "Ten continuous columns and two categorical ones."
    rng = np.random.default_rng(0)
    df = pd.DataFrame(rng.normal(size=(n_rows, 10)).astype("float32"), columns=list("abcdefghij"))
    df = df.assign(shop=rng.integers(50, size=n_rows), day=rng.integers(7, size=n_rows))
    df["sold"] = np.where(df.a + rng.normal(size=n_rows) > 0, "yes", "no")
    splits = [list(split) for split in RandomSplitter(seed=0)(df)]
    table = TabularPandas(df, [Categorify, Normalize], ["shop", "day"], list("abcdefghij"), "sold", splits=splits)
    return tabular_learner(table.dataloaders(bs=TABLE_BATCH))


def short_fit(learn: Learner, ignore: list[str]) -> Work:
    "A few batches of training and of validation, which is all that the checks on the data look at."
    return lambda: learn.fit(1, cbs=[GuardCB(ignore=ignore), ShortEpochCallback(0.005, short_valid=True)])


def table(n_rows: int) -> None:
    learn = table_learner(n_rows)
    [epoch], [checking] = medians(1, lambda: learn.fit(1)), medians(3, lambda: check(learn))
    row(f"One stock epoch on a table of {n_rows:,} rows, in batches of {TABLE_BATCH}", f"{epoch:.1f} s")
    row("`check_data`, over that", f"{checking / epoch:.2f}", "1.0")
    growth("rows", table_learner(n_rows // 10), learn, checking)
    without, with_checks = medians(7, short_fit(learn, DATA_CODES), short_fit(learn, []))
    row("What the checks on the data add to a fit, over one epoch", f"{(with_checks - without) / epoch:.1%}", "5%")


def wide_table(n_columns: int) -> list[float]:
    "The time that a guard adds to a short fit, and those of `diagnose` and `check_data`."
    df = pd.DataFrame(np.random.default_rng(0).normal(size=(320, n_columns + 1)).astype("float32")).rename(columns=str)
    table = TabularPandas(df, [Normalize], [], list(df.columns[1:]), "0", splits=EndSplitter()(df))
    learn = tabular_learner(table.dataloaders(bs=32), layers=[16])
    works = lambda: learn.fit(1), lambda: learn.fit(1, cbs=GuardCB()), learn.diagnose, learn.check_data
    stock, guarded, *others = medians(3, *works)
    return [guarded - stock, *others]


def wide_tables(n_columns: int) -> None:
    names = "What a guard adds to a fit", "`diagnose`", "`check_data`"
    for name, few, many in zip(names, wide_table(n_columns // 4), wide_table(n_columns), strict=True):
        row(f"{name}, on {n_columns:,} columns; on a quarter of them", f"{many:.2f} s; {few:.2f} s", "1 s; linear")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    os.register_at_fork(after_in_child=tracemalloc.stop)  # it would only slow the workers down
    fraction = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0
    print("| Figure | Measured | Target |\n| --- | --- | --- |")
    images(int(FILES * fraction))
    table(int(ROWS * fraction))
    wide_tables(max(8, int(2000 * fraction)))
