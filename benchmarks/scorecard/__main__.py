"Print the scorecard. The exit status is 1 if the guard raised a false alarm or changed a result."

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import report
from .course import judged
from .faults import FAULTS
from .recipes import RECIPES
from .scoring import Outcome, Stock, Verdict, run_fault, run_guarded, run_inspections, run_stock
from .slips import STEPS
from .traits import traits_of


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scorecard", description=__doc__)
    parser.add_argument("--recipes", default="", help="a regular expression for the recipes' names or kinds")
    parser.add_argument("--faults", default="", help="a regular expression for the faults' names or codes")
    parser.add_argument("--only", choices=["recipes", "faults", "slips"], help="run one part of the scorecard")
    parser.add_argument("--seeds", type=int, default=3, help="for each recipe; a fault runs at the first")
    parser.add_argument("--follow", type=int, default=4, help="paste each fault's fix in so many of its recipes")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--recover", action="store_true", help="run the recipes with GuardCB(recover=True) as well")
    parser.add_argument("--verbose", action="store_true", help="print what the guard said in each run")
    return parser.parse_args()


def start_process(parent: str) -> None:
    torch.set_num_threads(1)
    os.chdir(tempfile.mkdtemp(dir=parent))


def run_all(function: Callable, jobs: list[tuple], processes: int) -> list[Any]:
    "Run the jobs in new processes, each in a folder of its own. This process never imports the guard."
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), start_process, (folder,)) as pool:
            return list(pool.map(function, *zip(*jobs, strict=True)))


def score_recipes(stocks: list[Stock], args: argparse.Namespace) -> dict[str, list[Outcome]]:
    methods = {"`GuardCB()`": run_guarded, "`diagnose` and `check_data`": run_inspections}
    if args.recover:
        methods["`GuardCB(recover=True)`"] = partial(run_guarded, recover=True)
    return {name: run_all(method, [(stock,) for stock in stocks], args.processes) for name, method in methods.items()}


def score_faults(recipes: list[str], args: argparse.Namespace) -> list[Verdict]:
    chosen = [key for key, fault in FAULTS.items() if re.search(args.faults, f"{key} {fault.codes[0]}")]
    traits = dict(zip(recipes, run_all(traits_of, [(recipe,) for recipe in recipes], args.processes), strict=True))
    jobs = []
    for key in chosen:
        fitting = [recipe for recipe in recipes if FAULTS[key].applies(traits[recipe])]
        followed = {len(fitting) * n // args.follow for n in range(args.follow)}  # evenly spread over the kinds
        jobs += [(key, recipe, n in followed) for n, recipe in enumerate(fitting)]
    return run_all(run_fault, jobs, args.processes)


def run_slip(step: str, name: str) -> tuple[bool, bool, str]:
    os.chdir(tempfile.mkdtemp(dir=Path.cwd().parent))
    return judged(STEPS[step][name])


def main() -> int:
    args, sections, details, passed = arguments(), [], [], True
    recipes = [key for key, recipe in RECIPES.items() if re.search(args.recipes, f"{key} {recipe.kind}")]
    if not recipes or args.seeds < 1:
        sys.exit(f"Nothing to run. Give at least one seed, and a pattern that matches one of: {', '.join(RECIPES)}")
    if args.only in (None, "recipes"):
        stocks = run_all(run_stock, [(key, seed) for key in recipes for seed in range(args.seeds)], args.processes)
        outcomes = score_recipes(stocks, args)
        runs = [run for method in outcomes.values() for run in method]
        passed = not any(run.problems for run in runs)
        details += [(f"{run.stock.recipe}, seed {run.stock.seed}", run.problems) for run in runs if run.problems]
        sections += [report.sound_runs(outcomes), report.false_alarms(outcomes), report.recipes(stocks)]
    if args.only in (None, "faults"):
        verdicts = score_faults(recipes, args)
        details += [
            (f"{v.fault} in {v.recipe}: {'named' if v.named else 'MISSED'}", v.said)
            for v in verdicts
            if v.named is not None
        ]
        sections[2:2] = [report.faults(verdicts), report.misses(verdicts)]
    if args.only in (None, "slips"):
        names = [(step, name) for step, slips in STEPS.items() for name in slips]
        results = dict(zip(names, run_all(run_slip, names, args.processes), strict=True))
        details += [(name, [said]) for (_, name), (*_, said) in results.items()]
        sections.append(report.slips(results))
    if args.verbose:
        sections += ["\n".join([f"--- {title}", *said]) for title, said in details]
    print("\n".join(sections))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
