"""How well the rate of each finder trains: its final validation loss over that of the best rate on a grid.

Words on the command line choose the tasks whose name or half has one of them. Each task's best rate and its loss are
written to build/best_rates.json.
"""

import json
import math
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import geometric_mean

import peers
import torch
from fastai.callback.schedule import minimum, slide, steep, valley
from fastcore.xtras import working_directory
from tasks import DEVELOPMENT, HELD_OUT, TASKS, Task
from timing import quiet

import fastai_guard  # noqa: F401  (adds tune_lr)

BEST_RATES = Path(__file__).resolve().parents[1] / "build" / "best_rates.json"
MOST_REGRET = 10  # a fit that diverges counts as this, so that one cannot decide a mean
CONSTANTS = (-12, -8, -6, -4, 0)  # places on the grid that every task runs


def grid_rate(place: int) -> float:
    "The grid has four rates a decade."
    return 10 ** (place / 4)


def best_place(loss_at: Callable[[int], float]) -> int:
    "Walk by decades until the best has a worse one on each side, and then halve the step twice."
    best = min(CONSTANTS, key=loss_at)
    while (better := min(best - 4, best, best + 4, key=loss_at)) != best:
        best = better
    for step in (2, 1):
        best = min(best, best - step, best + step, key=loss_at)
    return best


def suggestions(task: Task) -> Iterator[tuple[str, float]]:
    "Each finder runs with its defaults, on a fresh learner."
    yield "`tune_lr`", task.build().tune_lr(show_plot=False)
    yield "`tune_lr(budget=100)`", task.build().tune_lr(budget=100, show_plot=False)
    found = task.build().lr_find(show_plot=False, suggest_funcs=(valley, slide, steep, minimum))
    yield from ((f"fastai's `{name}`", float(rate)) for name, rate in found._asdict().items())
    learn, optimizer = task.build(), peers.OPTIMIZERS[task.optimizer]
    yield "Lightning's tuner", peers.lightning_tuner(learn, learn.dls.train, optimizer)
    learn = task.build()
    yield "torch-lr-finder", peers.torch_lr_finder_rate(peers.torch_lr_finder(learn, learn.dls.train, optimizer))


@dataclass
class Result:
    task: Task
    best_rate: float
    best_loss: float
    rates: dict[str, float]  # by finder
    losses: dict[float, float]  # by rate

    def regret(self, rate: float) -> float:
        return min(self.losses[rate] / self.best_loss, MOST_REGRET)


def measure(task: Task) -> Result:
    final_loss = cache(task.final_loss)
    with quiet():
        rates = dict(suggestions(task))
    best = grid_rate(best_place(lambda place: final_loss(grid_rate(place))))
    losses = {rate: final_loss(rate) for rate in (*rates.values(), *map(grid_rate, CONSTANTS))}
    return Result(task, best, final_loss(best), rates, losses)


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_head(*cells: str) -> None:
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_task(result: Result) -> None:
    rates = [result.rates[finder] for finder in ("`tune_lr`", "`tune_lr(budget=100)`", "fastai's `valley`")]
    picks = [f"{rate:.2g} ({result.regret(rate):.2f})" for rate in rates]
    print_row(result.task.name, result.task.half, f"{result.best_rate:.2g}", *picks)


def print_summary(results: list[Result]) -> None:
    "The constant rate is the one that does best on all the tasks together, chosen with hindsight."
    constant = min(map(grid_rate, CONSTANTS), key=lambda rate: math.prod(r.regret(rate) for r in results))
    regrets = {finder: [r.regret(r.rates[finder]) for r in results] for finder in results[0].rates}
    regrets[f"The best constant rate, {constant:.2g}"] = [r.regret(constant) for r in results]
    print_head("Regret: geometric mean (worst task)", "Development", "Held out", "All")
    for finder, values in regrets.items():
        halves = [
            [x for x, r in zip(values, results, strict=True) if r.task.half == h] for h in (DEVELOPMENT, HELD_OUT)
        ]
        print_row(finder, *(f"{geometric_mean(xs):.2f} ({max(xs):.1f})" if xs else "" for xs in (*halves, values)))


def main(words: list[str]) -> None:
    results = []
    print_head("Task", "Half", "Best rate", "`tune_lr` (regret)", "`budget=100`", "`valley`")
    for task in TASKS:
        if not words or any(word in f"{task.name} {task.half}" for word in words):
            results.append(measure(task))
            print_task(results[-1])
    print_summary(results)
    known = json.loads(BEST_RATES.read_text()) if BEST_RATES.exists() else {}
    known |= {r.task.name: {"rate": r.best_rate, "loss": r.best_loss} for r in results}
    BEST_RATES.parent.mkdir(exist_ok=True)
    BEST_RATES.write_text(json.dumps(known, indent=1))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, working_directory(scratch):
        main(sys.argv[1:])
