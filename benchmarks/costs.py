"""Print what `GuardCB` costs a fit in time and in memory, as a markdown table.

Each time is a ratio to the same fit without the guard, from the same run. `--quick` runs every row at a tiny size, to
see that the script works. Nothing here calls the garbage collector, since a user would not.
"""

import compileall
import resource
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median, quantiles
from typing import Any, NamedTuple

import torch
from fastai.learner import Learner
from fastai.torch_core import params
from models import Build, resnet, small
from timing import seconds

import fastai_guard
from fastai_guard import GuardCB

QUICK = "--quick" in sys.argv


def frozen_resnet(batches: int, **options: Any) -> Learner:
    "ResNet-18 with its body frozen, as `fine_tune` starts."

    def body_and_head(model: Any) -> list[list[torch.Tensor]]:
        return [params(model)[:-2], params(model.fc)]

    learn = resnet(batches, splitter=body_and_head, **options)
    learn.freeze()
    return learn


def with_table(batches: int, **options: Any) -> Learner:
    "The small network, with a constant table of 100,000 small lists on the model."
    learn = small(batches, **options)
    learn.model.pieces = {f"word {n}": [n, n + 1] for n in range(100_000)}
    return learn


def one_batch(_: int, **options: Any) -> Learner:
    "The small network, with one training batch and one validation batch an epoch."
    learn = small(5, **options)
    learn.dls.train = learn.dls.train.new(learn.dls.train_ds[:32])
    return learn


class Row(NamedTuple):
    "One figure: `rounds` fits of `epochs` epochs, each of `batches` training batches."

    name: str
    build: Build
    epochs: int
    batches: int
    rounds: int
    target: float


ROWS = [
    Row("Small network, 2 epochs of 100 batches", small, 2, 100, 60, 0.95),
    Row("ResNet-18, one-epoch fits of 12 batches", resnet, 1, 12, 24, 1.03),
    Row("The same with a frozen body", frozen_resnet, 1, 12, 30, 1.03),
    Row("Small network with a table of 100,000 lists, 10 epochs of 100 batches", with_table, 10, 100, 6, 1.25),
    Row("Small network, 1,000 epochs of one batch", one_batch, 1000, 1, 6, 1.3),
]


def time_row(row: Row) -> str:
    "Fit a stock learner and a guarded one in turn, again and again, as a notebook would."
    learners = [row.build(row.batches), row.build(row.batches, cbs=GuardCB())]
    for learn in learners:
        seconds(partial(learn.fit, 1))  # warm-up
    pairs = []
    for n in range(row.rounds):
        order = (1, 0) if n % 2 else (0, 1)
        times = {side: seconds(partial(learners[side].fit, row.epochs)) for side in order}
        pairs.append((times[0], times[1]))
    low, middle, high = quantiles([guarded / stock for stock, guarded in pairs], method="inclusive")
    stock = median(stock for stock, _ in pairs)
    return f"| {row.name} | {stock:.2f} s | {middle:.2f} | {low:.2f} to {high:.2f} | {row.target:.2f} |"


def peak_megabytes(guarded: bool, fits: int) -> list[float]:
    "The most memory that this process has held, after each one-epoch fit of ResNet-18."
    torch.set_num_threads(1)
    learn, peaks = resnet(1 if QUICK else 2, cbs=[GuardCB()] if guarded else []), []
    for _ in range(fits):
        seconds(partial(learn.fit, 1))
        peaks.append(
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
        )
    return peaks


def memory_rows(fits: int) -> None:
    "Each side gets a new process, since a peak never falls."
    print(f"| Peak memory, ResNet-18 | After 2 fits | After {fits} fits | Ratio |\n|---|---|---|---|")
    for name, guarded in (("Stock", False), ("Guarded", True)):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            _, second, *_, last = pool.submit(peak_megabytes, guarded, fits).result()
        print(f"| {name} | {second:,.0f} MB | {last:,.0f} MB | {last / second:.2f} |", flush=True)


TIMED_IMPORT = """
from time import perf_counter as now
start = now()
import fastai.tabular.all
between = now()
import fastai_guard
print(between - start, now() - between)
"""


def import_times(rounds: int) -> None:
    "Each round is a new process. The package is compiled first, as pip does when it installs it."
    compileall.compile_dir(Path(fastai_guard.__file__).parent, quiet=1)
    runs = [subprocess.check_output([sys.executable, "-Wignore", "-c", TIMED_IMPORT]).split() for _ in range(rounds)]
    stock, added = (median(map(float, times)) for times in zip(*runs, strict=True))
    print(f"\nImporting the package adds {added:.2f} s to the {stock:.1f} s of `fastai.tabular.all`.")


if __name__ == "__main__":
    import_times(1 if QUICK else 5)
    torch.set_num_threads(1)
    memory_rows(3 if QUICK else 20)  # first: on Linux a new process starts from its parent's peak
    print("\n| Fit | Stock | Guarded / stock | Quartiles | Target |\n|---|---|---|---|---|")
    for row in ROWS:
        tiny = row._replace(epochs=min(row.epochs, 2), batches=1, rounds=2)
        print(time_row(tiny if QUICK else row), flush=True)
