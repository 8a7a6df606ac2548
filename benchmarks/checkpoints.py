"""What CheckpointCB costs, as CPU time beside the same work without it.

Run `python benchmarks/checkpoints.py`, or name sections: `python benchmarks/checkpoints.py table writing`.
With `--quick` every section runs at a tiny size, which only shows that it works.
"""

import os
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch
from data import image_learner, peak_bytes, table_learner, write_photos
from fastai.callback.core import Callback
from fastai.callback.training import ShortEpochCallback
from fastai.data.transforms import RandomSplitter
from fastai.learner import Learner
from fastai.tabular.core import TabularPandas
from fastai.tabular.learner import tabular_learner
from fastcore.xtras import working_directory
from models import Build, resnet, small
from timing import quiet, seconds

from fastai_guard import CheckpointCB

QUICK = "--quick" in sys.argv
Row = tuple[str, str, str]  # the work, the result and the target


@contextmanager
def fresh_folder() -> Iterator[None]:
    "A quiet block in an empty folder on the present disk."
    with tempfile.TemporaryDirectory(dir=".") as folder, working_directory(folder), quiet():
        yield


def cpu_seconds(work: Callable[..., object], *args: object, **kwargs: object) -> float:
    start = time.process_time()
    work(*args, **kwargs)
    return time.process_time() - start


def peak_megabytes(work: Callable[..., object], *args: object, **kwargs: object) -> float:
    "Of Python's and NumPy's memory."
    tracemalloc.start()
    work(*args, **kwargs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def megabytes(pattern: str) -> list[float]:
    return [file.stat().st_size / 1e6 for file in sorted(Path("models/run").glob(pattern))]


def table() -> Iterator[Row]:
    rows, rng = 20_000 if QUICK else 1_000_000, np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((rows, 9), "float32"), columns=list("abcdefghy"))
    data = TabularPandas(frame, cont_names=list("abcdefgh"), y_names="y", splits=RandomSplitter(0.2, seed=0)(frame))
    dls, disk = data.dataloaders(bs=4096), [0.0]

    def measured(measure: Callable[..., float], *cbs: Callback) -> float:
        with fresh_folder():
            result = measure(tabular_learner(dls, layers=[32], cbs=cbs).fit, 1)
            disk[0] = sum(megabytes("*"))
        return result

    measured(cpu_seconds)
    ratios = [measured(cpu_seconds, CheckpointCB("run")) / measured(cpu_seconds) for _ in range(1 if QUICK else 3)]
    memory = -measured(peak_megabytes) + measured(peak_megabytes, CheckpointCB("run"))
    result = f"{median(ratios):.2f} times the time; {memory:.0f} MB more memory; {disk[0]:.1f} MB on disk"
    yield f"One epoch of a table of {rows:,} rows", result, "1.2 times; 100 MB; 10 MB"


def comparing(what: str, small: Learner, large: Learner) -> Iterator[Row]:
    "What it costs to compare the items of `large`, which has ten times those of `small`. In wall time."

    def fit(learn: Learner, *cbs: Callback) -> Callable[[], object]:
        "Two batches of a new learner, so that the time of the others hides nothing."
        short = ShortEpochCallback(1.5 / len(learn.dls.train), short_valid=True)
        return partial(Learner(learn.dls, deepcopy(learn.model), learn.loss_func).fit, 1, cbs=[short, *cbs])

    def measured(measure: Callable[[Callable[[], object]], float], learn: Learner) -> list[float]:
        "What a first run adds, and the whole of its rerun."
        with fresh_folder():
            stock, first, rerun = (
                measure(fit(learn, *cbs)) for cbs in ([], [CheckpointCB("run")], [CheckpointCB("run")])
            )
        return [first - stock, rerun]

    epoch, items = (
        seconds(partial(large.fit, 1)),
        [sum(len(dl.dataset) for dl in each.dls.loaders) for each in (small, large)],
    )
    (_, few), (added, many) = (
        np.median([measured(seconds, each) for _ in range(1 if QUICK else 5)], 0) for each in (small, large)
    )
    low, high = (measured(peak_bytes, each)[1] for each in (small, large))
    what = f"{items[1]:,} {what}"
    yield f"Time added to a first epoch, {what}", f"{added / epoch:.1%} of {epoch:.1f} s", "5%"
    result = f"{many / epoch:.2f} of an epoch; {many / few:.1f} times that for a tenth of them"
    yield f"The check on a rerun, {what}", result, "0.25; linear"
    yield "Its peak memory for each added item", f"{(high - low) / (items[1] - items[0]):.0f} bytes", "100 bytes"


def reruns() -> Iterator[Row]:
    n_files, n_rows = (1000, 20_000) if QUICK else (10_000, 1_000_000)
    with tempfile.TemporaryDirectory() as folder:
        files = write_photos(Path(folder), n_files)
        yield from comparing("image files", image_learner(files[: n_files // 10]), image_learner(files))
    yield from comparing("rows of a table", table_learner(n_rows // 10), table_learner(n_rows))


def long_runs() -> Iterator[Row]:
    def timed(fits: int, epochs: int, *cbs: Callback) -> float:
        with fresh_folder():
            learn = small(5, cbs=cbs)
            with learn.no_bar(), learn.no_logging():
                return sum(cpu_seconds(learn.fit, epochs) for _ in range(fits))

    timed(1, 1, CheckpointCB("run"))
    epochs, fits = (2, 1) if QUICK else (100, 10)
    sizes = {
        f"{10 * epochs:,} epochs against {epochs}": [(1, epochs), (1, 10 * epochs)],
        f"{10 * fits} fits against {fits}": [(fits, 1), (10 * fits, 1)],
    }
    for work, (few, many) in sizes.items():
        short, long, stock = timed(*few, CheckpointCB("run")), timed(*many, CheckpointCB("run")), timed(*many)
        result = f"{long / short:.1f} times as long, and {long / stock:.2f} times that without checkpoints"
        yield work, result, "11 times as long"


class Link:
    def __init__(self, after: "Link | None") -> None:
        self.after = after


def chain() -> Iterator[Row]:
    def timed(*cbs: Callback) -> float:
        learn, link = small(5 if QUICK else 100, cbs=cbs), None
        for _ in range(1000):
            learn.model.chain = link = Link(link)
        return cpu_seconds(learn.fit, 2)

    with fresh_folder():
        ratio, written = timed(CheckpointCB("run")) / timed(), len(megabytes("*.pth"))
    result = f"{ratio:.2f} times the time" if written else "no checkpoint"
    yield "A model that holds a chain of 1,000 objects", result, "works"


def frozen() -> Iterator[Row]:
    with fresh_folder():
        learn = resnet(2 if QUICK else 5, cbs=CheckpointCB("run", every_steps=1, keep=99))
        learn.model.requires_grad_(False).fc.requires_grad_(True)
        learn.fit(1)
        *others, last = megabytes("*.pth")
        once = sum(megabytes("*.constants"))
        result = f"{once:.0f} MB once, {max(others):.1f} MB in each checkpoint, {last:.0f} MB in the last"
    yield "ResNet-18 with a frozen body", result, "once a fit, and in its last file"


def synced_save(learn: Learner) -> None:
    with open(learn.save("plain"), "rb+") as file:
        os.fsync(file.fileno())


def between_batches(build: Build, checkpointed: bool) -> float:
    "The time from the last callback of one batch to the first of the next, which is where a checkpoint is written."
    marks, gaps = list[float](), list[float]()

    def end(cb: Callback) -> None:
        marks.append(time.process_time())
        if cb.training and not checkpointed:
            synced_save(cb.learn)

    def begin(cb: Callback) -> None:
        if cb.training and cb.iter > 1:
            gaps.append(time.process_time() - marks[-1])

    clock = type("Clock", (Callback,), {"order": 99, "after_batch": end, "before_batch": begin})()
    with fresh_folder():
        learn = build(3 if QUICK else 6, cbs=[clock, CheckpointCB("run", every_steps=1)] if checkpointed else [clock])
        learn.dls.train = list(learn.dls.train)  # so that the gap holds no loading
        learn.fit(1)
    return median(gaps)


def writing() -> Iterator[Row]:
    for name, build, rounds, target in [("small network", small, 15, "1.5 times"), ("ResNet-18", resnet, 3, "")]:
        ratios = [between_batches(build, True) / between_batches(build, False) for _ in range(1 if QUICK else rounds)]
        yield f"A checkpoint against a synced `learn.save`, {name}", f"{median(ratios):.2f} times the time", target


def until_late_in_the_epoch(build: Build) -> float:
    learn = build(3) if QUICK else build()
    late = len(learn.dls.train) * 9 // 10

    def fit() -> None:
        with suppress(SystemExit):
            learn.fit(
                1, cbs=[CheckpointCB("run"), Callback(before_batch=lambda cb: cb.train_iter == late and sys.exit())]
            )

    return cpu_seconds(fit)


def resuming() -> Iterator[Row]:
    for name, build in [("small network", small), ("ResNet-18", resnet)]:
        with fresh_folder():
            trained = until_late_in_the_epoch(build)
            resumed = median(until_late_in_the_epoch(build) for _ in range(1 if QUICK else 3))
        yield f"Resuming after 90% of an epoch, {name}", f"{resumed / trained:.2f} of the time to train that far", ""


if __name__ == "__main__":
    sections = {f.__name__: f for f in (table, reruns, long_runs, chain, frozen, writing, resuming)}
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print("| Work | Result | Target |\n|---|---|---|")
    for name in [word for word in sys.argv[1:] if word != "--quick"] or sections:
        for row in list(sections[name]()):
            print(f"| {' | '.join(row)} |", flush=True)
