"Runs the recipes, with and without each fault, and judges what the guard said."

import importlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from fastai.callback.core import Callback

from .faults import FAULTS, NoEffect
from .recipes import RECIPES
from .run import Run


def guard(**options: Any) -> Callback:
    from fastai_guard import GuardCB  # late, because importing it patches fastai, and the stock runs come first

    return GuardCB(**options)


@contextmanager
def quiet() -> Iterator[None]:
    with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


@dataclass(frozen=True)
class Stock:
    "What fastai alone makes of a recipe."

    recipe: str
    seed: int
    weights: str
    steps: int  # of its last fit


@quiet()
def run_stock(recipe: str, seed: int) -> Stock:
    run = Run(RECIPES[recipe], seed)
    run.fit()
    return Stock(recipe, seed, run.weights(), run.learn.train_iter)


@dataclass
class Outcome:
    "What the guard made of a recipe with nothing wrong in it."

    stock: Stock
    alarms: list[str] = field(default_factory=list)  # findings, and exceptions
    same_weights: bool | None = None  # None where nothing was trained

    @property
    def problems(self) -> list[str]:
        return [*self.alarms, "The weights differ from stock fastai's."] if self.same_weights is False else self.alarms


@quiet()
def run_guarded(stock: Stock, **options: Any) -> Outcome:
    run, outcome = Run(RECIPES[stock.recipe], stock.seed, partial(guard, **options)), Outcome(stock)
    try:
        run.fit()
    except Exception as error:
        outcome.alarms.append(repr(error))
    outcome.alarms += map(str, run.findings())
    outcome.same_weights = run.weights() == stock.weights
    return outcome


@quiet()
def run_inspections(stock: Stock) -> Outcome:
    "`diagnose` and `check_data`, before any training."
    learn, outcome = Run(RECIPES[stock.recipe], stock.seed, guard).build(), Outcome(stock)
    for method in ("diagnose", "check_data"):
        try:
            outcome.alarms += [f"{method}: {finding}" for finding in getattr(learn, method)()]
        except Exception as error:
            outcome.alarms.append(f"{method}: {error!r}")
    return outcome


@dataclass(frozen=True)
class Verdict:
    "What the guard made of a recipe with a fault in it."

    fault: str
    recipe: str
    named: bool | None  # None where the change had no effect
    summary: str = ""
    said: tuple[str, ...] = ()
    learns: bool | None = None  # once the fix has been pasted; None where it was not


def wrongly_named(run: Run, findings: list[Any]) -> list[str]:
    "The items that the findings name, and that the fault did not spoil."
    if run.culprits is None or not findings:
        return []
    frame = run.data.frame.iloc[run.culprits]
    right = [*frame.index, *frame.get("file", [])]
    if not hasattr(run.learn.dls.train, "items"):  # tensors are known by their positions
        right = [i for part in (run.data.train, run.data.valid) for i, row in enumerate(part) if row in run.culprits]
    names = {str(name) for finding in findings for name in finding.evidence.get("names", [])}
    return sorted(names - set(map(str, right)))


def learns_after(fix: str, run: Run) -> tuple[bool | None, tuple[str, ...]]:
    "Paste `fix` as a user would. Returns whether the model then learns, or None if it is no code, and what was said."
    try:
        code = compile(fix or "?", "<fix>", "exec")
    except SyntaxError:
        return None, ()
    try:
        exec(code, vars(importlib.import_module("fastai.vision.all")) | {"learn": run.learn})
        learns = run.learns()
    except Exception as error:
        return False, (f"after the fix: {error!r}",)
    if said := tuple(f"after the fix: {finding}" for finding in run.learn.guard.findings):
        return False, said
    if learns:
        return True, ()
    sound = Run(run.recipe, 0, guard)
    sound.build()
    return False if sound.learns() else None, ()  # so short a fit says nothing if the sound recipe fails it too


@quiet()
def run_fault(fault: str, recipe: str, follow: bool = False) -> Verdict:
    run, raised, crash = Run(RECIPES[recipe], 0, guard), [], []
    try:
        FAULTS[fault].inject(run)
    except NoEffect:
        return Verdict(fault, recipe, None)
    except Exception as error:
        raised, crash = getattr(error, "findings", []), [error]
    findings = [*run.findings(), *raised]
    said = tuple(dict.fromkeys(map(str, findings))) + tuple(repr(error) for error in crash if not raised)
    right = [finding for finding in findings if finding.code in FAULTS[fault].codes]
    if wrongly_named(run, right):
        return Verdict(fault, recipe, False, "it names an item that is not at fault", said)
    codes = [*dict.fromkeys(finding.code for finding in findings), *(type(e).__name__ for e in crash if not raised)]
    summary = ", ".join(f"`{code}`" for code in codes) or "no finding"
    can_follow = follow and right and run.data.valid and FAULTS[fault].curable
    learns, later = learns_after(findings[0].fix, run) if can_follow else (None, ())
    return Verdict(fault, recipe, bool(right), summary, said + later, learns)
