"""What `GuardCB(recover=True)` makes of a rate 100 times too high and of NaN rows, on the tasks of regret.py.

Run regret.py first, which finds each task's best rate. Words on the command line choose tasks, as they do there.
"""

import json
import math
import sys
import warnings
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastai.tabular.core import Tabular
from tasks import TASKS, Task

from fastai_guard import GuardCB, GuardError

BEST_RATES = Path(__file__).resolve().parents[1] / "build" / "best_rates.json"
MOST_REGRET = 10  # a fit that diverges or stops counts as this, so that one cannot decide a mean


class Outcome(NamedTuple):
    loss: float
    batches: float  # over those of one fit
    actions: int


def recovered(task: Task, learn: Learner, rate: float) -> Outcome:
    guard, batches = GuardCB(recover=True), []
    count = Callback(before_backward=lambda _: batches.append(None))
    try:
        learn.fit_one_cycle(task.epochs, rate, cbs=[guard, count])
        loss = learn.recorder.values[-1][1]
    except GuardError:
        loss = math.inf
    actions = sum(finding.severity == "repaired" for finding in guard.findings)
    return Outcome(loss, len(batches) / (task.epochs * len(learn.dls.train)), actions)


def with_nan_rows(learn: Learner) -> Learner | None:
    "Put a NaN into every hundredth training row. `None` for text, whose rows hold whole numbers."
    rows = learn.dls.train.dataset
    if isinstance(rows, Tabular):
        rows.items.loc[rows.items.index[::100], (rows.cont_names or rows.y_names)[0]] = math.nan
    elif rows[0][0].is_floating_point():
        rows[::100] = [(torch.full_like(x, math.nan), y) for x, y in rows[::100]]
    else:
        return None
    return learn


def measure(task: Task, rate: float, best: float) -> list[float]:
    def regret(loss: float) -> float:
        return min(loss / best, MOST_REGRET) if math.isfinite(loss) else MOST_REGRET

    high, spoilt = recovered(task, task.build(), 100 * rate), with_nan_rows(task.build())
    with_nans = regret(recovered(task, spoilt, rate).loss) if spoilt else math.nan
    at_best = recovered(task, task.build(), rate).actions
    return [regret(task.final_loss(100 * rate)), regret(high.loss), high.batches, with_nans, at_best]


def show(name: str, row: list[float]) -> None:
    cells = ["" if math.isnan(value) else f"{value:.2f}" for value in row[:-1]]
    print(f"| {name} | {' | '.join(cells)} | {row[-1]} |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    best, rows = json.loads(BEST_RATES.read_text()), dict[Task, list[float]]()
    print(
        "| Task | Stock, 100 times the rate | Recovered | Its batches | Recovered, 1% NaN | Actions at the best rate |"
    )
    print("|---" * 6 + "|")
    for task in TASKS:
        if any(word in f"{task.name} {task.half}" for word in sys.argv[1:] or [""]):
            rows[task] = measure(task, best[task.name]["rate"], best[task.name]["loss"])
            show(task.name, rows[task])
    for half in [*dict.fromkeys(task.half for task in rows), "all"]:
        *ratios, actions = zip(*(row for task, row in rows.items() if half in (task.half, "all")), strict=True)
        means = [geometric_mean([value for value in column if value > 0] or [math.nan]) for column in ratios]
        show(f"**Geometric mean, {half}**", [*means, sum(actions)])
