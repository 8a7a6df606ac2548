"""How well the rate of each finder trains: its final validation loss over that of the best rate on a grid.

Words on the command line choose the tasks whose name, half or suite has one of them. Each task's best rate and its
loss are written to build/best_rates.json.
"""

import json
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean, geometric_mean

import peers
import torch
from fastai.callback.core import Callback
from fastai.callback.schedule import minimum, slide, steep, valley
from fastcore.xtras import working_directory
from tasks import DEVELOPMENT, FINE_TUNES, HELD_OUT, LONG_FITS, TASKS, Task
from timing import quiet

import fastai_guard  # noqa: F401  (adds tune_lr)

BEST_RATES = Path(__file__).resolve().parents[1] / "build" / "best_rates.json"
MOST_REGRET = 10  # a fit that diverges counts as this, so that one cannot decide a mean
TUNED, VALLEY = "`tune_lr(epochs=n)`", "fastai's `valley`"
Pick = tuple[str, float, int | None]  # a finder, its rate, and the batches that it trained on if they were counted


def grid_rate(place: int) -> float:
    "The grid has four rates a decade."
    return 10 ** (place / 4)


def best_place(loss_at: Callable[[int], float], starts: tuple[int, ...]) -> int:
    "From the best of `starts`, walk by half decades until each neighbour is worse, and then by quarters."
    best = min(starts, key=loss_at)
    for step in (2, 1):
        while (better := min(best, best - step, best + step, key=loss_at)) != best:
            best = better
    return best


def tuned(task: Task, seed: int, epochs: int | None) -> tuple[float, int]:
    batches = list[None]()
    count = Callback(after_backward=lambda _: batches.append(None))
    return task.build(seed).tune_lr(show_plot=False, cbs=count, epochs=epochs, fine_tune=task.fine_tune), len(batches)


def usual_finders(task: Task, seed: int) -> Iterator[Pick]:
    "Each finder runs with its defaults, on a fresh learner."
    yield TUNED, *tuned(task, seed, task.epochs)
    yield VALLEY, float(task.build(seed).lr_find(show_plot=False).valley), None
    yield "A constant 0.002", 2e-3, None


def all_finders(task: Task, seed: int) -> Iterator[Pick]:
    yield TUNED, *tuned(task, seed, task.epochs)
    yield "`tune_lr()`", *tuned(task, seed, None)
    found = task.build(seed).lr_find(show_plot=False, suggest_funcs=(valley, slide, steep, minimum))
    yield from ((f"fastai's `{name}`", float(rate), None) for name, rate in found._asdict().items())
    learn, optimizer = task.build(seed), peers.OPTIMIZERS[task.optimizer]
    yield "Lightning's tuner", peers.lightning_tuner(learn, learn.dls.train, optimizer), None
    learn = task.build(seed)
    yield "torch-lr-finder", peers.torch_lr_finder_rate(peers.torch_lr_finder(learn, learn.dls.train, optimizer)), None


@dataclass
class Suite:
    name: str
    tasks: list[Task]
    finders: Callable[[Task, int], Iterator[Pick]]
    starts: tuple[int, ...]  # places on the grid that every task runs
    seeds: int = 1


SUITES = [
    Suite("Fine-tunes", FINE_TUNES, usual_finders, (-8, -6), seeds=3),
    Suite("Long fits", LONG_FITS, usual_finders, (-12, -8, -6)),
    Suite("Short fits", TASKS, all_finders, (-12, -8, -6, -4, 0)),
]


@dataclass
class Result:
    "Each figure is a mean over the seeds."

    task: Task
    best_rate: float
    best_loss: float
    rates: dict[str, float]  # by finder
    regrets: dict[str, float]
    batches: dict[str, float]


def measure(task: Task, suite: Suite) -> Result:
    final_loss, seeds = cache(task.final_loss), range(suite.seeds)

    def mean_loss(place: int) -> float:
        return geometric_mean(final_loss(grid_rate(place), seed) for seed in seeds)

    best = best_place(mean_loss, suite.starts)
    result = Result(task, grid_rate(best), mean_loss(best), {}, {}, {})
    with quiet():
        picks = [list(suite.finders(task, seed)) for seed in seeds]
    for of_finder in zip(*picks, strict=True):
        (finder, *_), rates, batches = zip(*of_finder, strict=True)
        loss = geometric_mean(map(final_loss, rates, seeds))
        result.rates[finder], result.regrets[finder] = geometric_mean(rates), min(loss / result.best_loss, MOST_REGRET)
        if None not in batches:
            result.batches[finder] = fmean(batches)
    for place in suite.starts:
        result.regrets[f"A constant {grid_rate(place):.2g}"] = min(mean_loss(place) / result.best_loss, MOST_REGRET)
    return result


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_task(result: Result) -> None:
    picks = [f"{result.rates[finder]:.2g} ({result.regrets[finder]:.2f})" for finder in (TUNED, VALLEY)]
    print_row(result.task.name, result.task.half, f"{result.best_rate:.2g}", *picks, f"{result.batches[TUNED]:.0f}")


def print_summary(suite: Suite, results: list[Result]) -> None:
    "Of the rates that every task has run, only the best is shown. It is chosen with hindsight."
    finders = list(results[0].rates)
    constants = [name for name in results[0].regrets if name not in finders]
    constant = min(constants, key=lambda name: geometric_mean(r.regrets[name] for r in results))
    print_head(f"{suite.name}: mean regret (worst task)", "Development", "Held out", "All", "Batches")
    for finder in (*finders, constant):
        halves = [[r.regrets[finder] for r in results if r.task.half == half] for half in (DEVELOPMENT, HELD_OUT)]
        means = [f"{geometric_mean(xs):.2f} ({max(xs):.1f})" if xs else "" for xs in (*halves, sum(halves, []))]
        batches = f"{fmean(r.batches[finder] for r in results):.0f}" if finder in results[0].batches else ""
        print_row(f"{finder}, with hindsight" if finder == constant else finder, *means, batches)


def run(suite: Suite, tasks: list[Task]) -> list[Result]:
    results = []
    print_head(suite.name, "Half", "Best rate", "`tune_lr` (regret)", "`valley` (regret)", "Batches of `tune_lr`")
    for task in tasks:
        results.append(measure(task, suite))
        print_task(results[-1])
    print_summary(suite, results)
    return results


def main(words: list[str]) -> None:
    known = json.loads(BEST_RATES.read_text()) if BEST_RATES.exists() else {}
    for suite in SUITES:
        if tasks := [t for t in suite.tasks if any(w in f"{t.name} {t.half} {suite.name}" for w in words or [""])]:
            known |= {r.task.name: {"rate": r.best_rate, "loss": r.best_loss} for r in run(suite, tasks)}
    BEST_RATES.parent.mkdir(exist_ok=True)
    BEST_RATES.write_text(json.dumps(known, indent=1))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, working_directory(scratch):
        main(sys.argv[1:])
