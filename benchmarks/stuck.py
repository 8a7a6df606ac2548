"""How many stuck learners learn after the fix of `diagnose(budget=600)`, after `tune_lr`, and after a random change.

Each learner is a task of tasks.py with one fault put in. Words on the command line choose those whose half, task or
cause has one of them. `--only-diagnose` leaves out the two other remedies, and `--reports` prints each report.
"""

import math
import random
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import fastai.tabular.all as fastai
import tasks
import torch
from fastai.callback.core import Callback, CancelFitException, CancelStepException
from fastai.learner import Learner
from tasks import DEVELOPMENT, HELD_OUT, Task
from timing import quiet
from torch import nn

import fastai_guard  # noqa: F401  (adds diagnose and tune_lr)
from fastai_guard._core.diagnosis.changes import plans

BUDGET = 600
STUCK, LEARNS = 0.25, 0.5  # shares of the skill that the learner has without its fault


def busiest_films(**options: object) -> Learner:
    "The 60 films and 100 users with the most ratings. The sparser set of tasks.py is hardly learnt in a short fit."
    df = tasks._table("dslabs", "movielens")[["userId", "movieId", "rating"]]
    for column, n in ("movieId", 60), ("userId", 100):
        df = df[df[column].isin(df[column].value_counts().index[:n])]
    return tasks._on_ratings(df, **options)


# Each task, and a rate at which it learns
SOUND = {
    "mlp": (Task("Vision: digits, MLP", tasks.digits_mlp, "Adam", 3, DEVELOPMENT), 1e-2),
    "convnet": (Task("Vision: digits, convolutions", tasks.digits_convnet, "SGD", 3, DEVELOPMENT), 0.3),
    "lstm": (Task("Text: LSTM", tasks.text_lstm, "Adam", 3, DEVELOPMENT), 3e-2),
    "diamonds": (Task("Tabular: diamonds", tasks.diamonds, "Adam", 3, DEVELOPMENT), 5e-2),
    "cancer": (Task("Tabular: breast cancer", tasks.cancer_raw_inputs, "Adam", 5, DEVELOPMENT), 1e-2),
    "films": (Task("Collab: films", busiest_films, "Adam", 3, DEVELOPMENT), 3e-2),
    "deep": (Task("Vision: digits, deep MLP", tasks.digits_deep_mlp, "Adam", 3, HELD_OUT), 5e-3),
    "photos": (Task("Vision: photos, convolutions", tasks.photo_convnet, "SGD", 5, HELD_OUT), 0.3),
    "attention": (Task("Text: attention", tasks.text_attention, "Adam", 3, HELD_OUT), 1e-2),
    "spam": (Task("Tabular: spam", tasks.spam, "SGD", 3, HELD_OUT), 0.3),
    "wages": (Task("Tabular: wages", tasks.wages, "Adam", 3, HELD_OUT), 5e-2),
    "lectures": (Task("Collab: lectures", tasks.lectures, "Adam", 3, HELD_OUT), 1e-2),
}


# Causes


def set_option(name: str, value: object, learn: Learner) -> None:
    setattr(learn, name, value)


def scale_rate(times: float, learn: Learner) -> None:
    learn.lr *= times


def scale_weights(times: float, learn: Learner) -> None:
    for p in learn.model.parameters():
        p.data *= times


def scale_inputs(times: float, learn: Learner) -> None:
    for loader in learn.dls.loaders:
        loader.dataset[:] = [(x * times, y) for x, y in loader.dataset]


def scale_targets(learn: Learner) -> None:
    for loader in learn.dls.loaders:
        loader.items[loader.y_names[0]] *= 10_000


def swap_layers(kind: type[nn.Module], make: Callable[[nn.Module], nn.Module], learn: Learner) -> None:
    for name in [name for name, module in learn.model.named_modules() if isinstance(module, kind)]:
        learn.model.set_submodule(name, make(learn.model.get_submodule(name)))


def kill_units(learn: Learner) -> None:
    nn.init.constant_(next(m for m in learn.model.modules() if isinstance(m, nn.Linear | nn.Conv2d)).bias, -30)


def end_in_sigmoid(learn: Learner) -> None:
    learn.model.layers.append(nn.Sigmoid())


def wreck(learn: Learner) -> None:
    learn.fit(1, 10)


class ClearsGradients(Callback):
    def before_step(self) -> None:
        self.opt.zero_grad()


class SkipsSteps(Callback):
    def before_step(self) -> None:
        raise CancelStepException


def add_callback(make: Callable[[], Callback], learn: Learner) -> None:
    learn.add_cb(make())


CAUSES: dict[str, Callable[[Learner], None]] = {
    "rate too low": partial(scale_rate, 1e-4),
    "rate too high": partial(scale_rate, 1e3),
    "weight decay of 100": partial(set_option, "wd", 100.0),
    "all weights zero": partial(scale_weights, 0),
    "huge weights": partial(scale_weights, 1000),
    "dead units": kill_units,
    "wrecked by an earlier fit": wreck,
    "huge inputs": partial(scale_inputs, 5000),
    "tiny inputs": partial(scale_inputs, 1e-5),
    "huge targets": scale_targets,
    "dropout of 0.99": partial(swap_layers, nn.ReLU, lambda relu: nn.Sequential(relu, nn.Dropout(0.99))),
    "softmax between layers": partial(swap_layers, nn.ReLU, lambda _: nn.Softmax(1)),
    "sigmoid at the end": end_in_sigmoid,
    "gradients clipped to nothing": partial(add_callback, partial(fastai.GradientClip, 1e-5)),
    "a callback clears the gradients": partial(add_callback, ClearsGradients),
    "a callback skips the steps": partial(add_callback, SkipsSteps),
    "Adam's eps is 100": partial(set_option, "opt_func", partial(fastai.Adam, eps=100.0)),
}

LEARNERS = {
    "mlp": ["rate too high", "dead units", "tiny inputs", "dropout of 0.99", "wrecked by an earlier fit"],
    "convnet": ["gradients clipped to nothing", "all weights zero", "rate too low"],
    "lstm": ["weight decay of 100", "rate too high", "a callback clears the gradients"],
    "diamonds": ["huge targets", "sigmoid at the end"],
    "cancer": ["all weights zero"],
    "films": ["rate too low", "huge weights", "weight decay of 100"],
    "deep": ["softmax between layers", "dropout of 0.99", "wrecked by an earlier fit", "Adam's eps is 100"],
    "photos": ["huge inputs", "tiny inputs", "dead units", "rate too high"],
    "attention": ["rate too low", "all weights zero", "a callback skips the steps"],
    "spam": ["gradients clipped to nothing", "weight decay of 100"],
    "wages": ["huge targets", "sigmoid at the end"],
    "lectures": ["rate too high", "a callback clears the gradients", "rate too low"],
}


def build(key: str, cause: str = "") -> Learner:
    task, rate = SOUND[key]
    learn = task.build()
    learn.lr = rate
    if cause:
        CAUSES[cause](learn)
    return learn


# Judging


def skill(key: str, learn: Learner, fix: str = "") -> float:
    "Paste `fix`, train with stock fastai, and return the share of a constant's errors that the model avoids."
    try:
        exec(fix, vars(fastai) | {"learn": learn})
        learn.fit_one_cycle(SOUND[key][0].epochs)
        preds, y = (torch.as_tensor(t).float() for t in learn.get_preds(act=fastai.noop))
    except Exception:  # a random change can break the learner
        return -math.inf
    if preds.numel() > y.numel():
        guesses = preds.argmax(-1).flatten()
    elif len(y.unique()) == 2:
        guesses = preds.flatten() > 0
    else:
        return float((1 - (preds.flatten() - y.flatten()).square().mean() / y.var()).nan_to_num(-math.inf))
    return float(1 - (guesses != y.flatten()).sum() / (y.numel() - y.unique(return_counts=True)[1].max()))


@cache
def sound_skill(key: str) -> float:
    return skill(key, build(key))


# Remedies: each gives a few words and the code to paste


def by_diagnose(learn: Learner) -> tuple[str, str]:
    report = learn.diagnose(budget=BUDGET)
    if "--reports" in sys.argv:
        print(*report, sep="\n", file=sys.__stdout__)
    for finding in report:
        if finding.evidence.get("tried"):
            return finding.evidence.get("change", finding.code), finding.fix
    return f"no tried fix ({', '.join(finding.code for finding in report) or 'no finding'})", ""


def by_tune_lr(learn: Learner) -> tuple[str, str]:
    with suppress(fastai_guard.GuardError):
        return "", f"learn.lr = {learn.tune_lr(show_plot=False)}"
    return "", ""


def by_chance(seed: str, learn: Learner) -> tuple[str, str]:
    "One of the changes that `diagnose` would consider for this learner, picked without a trial."
    found = []

    def propose(cb: Callback) -> None:
        learn.remove_cb(cb)
        found.extend(plans(learn, learn.lr))
        raise CancelFitException

    with learn.snapshot():
        learn.fit(1, cbs=Callback(after_loss=propose))
    return "", "\n".join(random.Random(seed).choice(found))


class Result(NamedTuple):
    half: str
    cured: list[bool]  # by each remedy


def measure(key: str, cause: str) -> Result | None:
    "Print a learner's row. `None` if the fault has not made it stuck."
    task, remedies = SOUND[key][0], [by_diagnose, by_tune_lr, partial(by_chance, key + cause)]
    with quiet():
        shares, words = [skill(key, build(key, cause)) / sound_skill(key)], []
        for remedy in remedies[: 1 if "--only-diagnose" in sys.argv else 3] if shares[0] < STUCK else ():
            said, fix = remedy(build(key, cause))
            words.append(said)
            shares.append(skill(key, build(key, cause), fix) / sound_skill(key))
    cells = [f"{max(share, 0):.2f}" for share in shares[1:]]
    print(f"| {task.subject} | {cause} | {words[0] if words else 'not stuck'} | {' | '.join(cells)} |", flush=True)
    return Result(task.half, [share >= LEARNS for share in shares[1:]]) if words else None


def main(words: list[str]) -> None:
    print("| Learner | Cause | The change that `diagnose` gave | After it | After `tune_lr` | After a random change |")
    print("| --- " * 6 + "|")
    chosen = [
        (key, cause)
        for key, causes in LEARNERS.items()
        for cause in causes
        if not words or any(word in f"{SOUND[key][0].half} {SOUND[key][0].subject} {cause}" for word in words)
    ]
    results = [result for pair in chosen if (result := measure(*pair))]
    for name, halves in (DEVELOPMENT, [DEVELOPMENT]), (HELD_OUT, [HELD_OUT]), ("all", [DEVELOPMENT, HELD_OUT]):
        columns = zip(*(result.cured for result in results if result.half in halves), strict=True)
        print(f"| **Learn, {name}** | | | {' | '.join(f'{sum(cured)} of {len(cured)}' for cured in columns)} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main([word for word in sys.argv[1:] if not word.startswith("--")])
