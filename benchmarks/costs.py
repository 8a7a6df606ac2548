"""Print what `GuardCB` costs a fit and a prediction, as markdown tables.

Each time is a ratio to the same work without the guard, from the same run. `--quick` runs every row at a tiny size, to
see that the script works. Nothing here calls the garbage collector, since a user would not.
"""

import compileall
import resource
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median, quantiles
from typing import Any, NamedTuple

import torch
from fastai.learner import Learner
from fastai.torch_core import params
from models import Build, on_images, on_table, random_images, random_table, resnet, small
from timing import seconds

import fastai_guard
from fastai_guard import GuardCB

QUICK = "--quick" in sys.argv
Work = Callable[[], object]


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


def timed(name: str, stock: Work, guarded: Work, rounds: int, target: float) -> str:
    "Run the two in turn, again and again, as a notebook would."
    pairs = []
    for n in range(rounds):
        times = {work: seconds(work) for work in ((guarded, stock) if n % 2 else (stock, guarded))}
        pairs.append((times[stock], times[guarded]))
    low, middle, high = quantiles([mine / base for base, mine in pairs], method="inclusive")
    usual = median(base for base, _ in pairs)
    return f"| {name} | {usual:.3g} s | {middle:.2f} | {low:.2f} to {high:.2f} | {target:.2f} |"


def time_row(row: Row) -> str:
    learners = [row.build(row.batches), row.build(row.batches, cbs=GuardCB())]
    for learn in learners:
        seconds(partial(learn.fit, 1))  # warm-up
    stock, guarded = (partial(learn.fit, row.epochs) for learn in learners)
    return timed(row.name, stock, guarded, row.rounds, row.target)


def predictions(**options: Any) -> dict[str, Work]:
    "Each kind of prediction, on learners with fastai's usual transforms."
    rows, images = random_table(200 if QUICK else 5000), random_images(8 if QUICK else 128)
    table, vision = on_table(rows, **options), on_images(images, **options)
    new = rows.drop(columns="label")
    return {
        "`get_preds`, a table of 5,000 rows": partial(table.get_preds, dl=table.dls.test_dl(new)),
        "`get_preds`, ResNet-18 on 128 images": partial(vision.get_preds, dl=vision.dls.test_dl(images)),
        "`predict`, one row": partial(table.predict, new.iloc[0]),
        "`predict`, one image": partial(vision.predict, images[0]),
    }


def prediction_rows() -> None:
    print("\n| Prediction | Stock | Guarded / stock | Quartiles | Target |\n|---|---|---|---|---|")
    for (name, stock), guarded in zip(predictions().items(), predictions(cbs=GuardCB).values(), strict=True):
        rounds, target = (40, 1.03) if "get_preds" in name else (400, 1.10)
        seconds(stock), seconds(guarded)  # warm-up
        print(timed(name, stock, guarded, 2 if QUICK else rounds, target), flush=True)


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
    prediction_rows()
