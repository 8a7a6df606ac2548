"How well `learn.review()` finds wrong labels, what it says of sound runs, and what it costs. Pass the parts to run."

import os
import sys
import tempfile
import warnings
from statistics import fmean

import numpy as np
import pandas as pd
import torch
from cleanlab.filter import find_label_issues
from fastai.callback.progress import ProgressCallback
from fastai.learner import Learner
from labelled_sets import DEVELOPMENT, EPOCHS, HELD_OUT, on_table, trained
from scorecard.recipes import RECIPES
from scorecard.run import Run
from timing import quiet, seconds

import fastai_guard  # noqa: F401  (adds `review` to Learner)

SHARES = 0.02, 0.05, 0.1
TOOLS = "`review`", "cleanlab", "top losses"


def named(learn: Learner, n_wrong: int) -> list[set[int]]:
    "The rows that each of the `TOOLS` names. The top losses are told how many labels are wrong."
    splits = {"training": learn.dls.train.items.index, "validation": learn.dls.valid.items.index}
    items = learn.review().bad_items
    ours = {splits[item.split][item.position] for item in items.itertuples()}
    rows = np.concatenate(list(splits.values()))
    chances, y, losses = map(torch.cat, zip(*(learn.get_preds(n, with_loss=True) for n in (0, 1)), strict=True))
    issues = find_label_issues(y.flatten().long().numpy(), chances.double().numpy(), n_jobs=1)
    return [ours, set(rows[issues]), set(rows[losses.topk(n_wrong).indices.numpy()])]


def measure(name: str, length: str) -> list[float]:
    "Each tool's F1 at each share, and then the share of the untouched set that the first two name."
    figures = []
    for share in SHARES:
        learn, wrong = trained(name, share, length)
        figures += [2 * len(found & wrong) / (len(found) + len(wrong)) for found in named(learn, len(wrong))]
    learn, _ = trained(name, 0, length)
    n_items = sum(len(loader.dataset) for loader in learn.dls.loaders)
    return figures + [len(found) / n_items for found in named(learn, 0)[:2]]


def row(title: str, figures: list[float]) -> None:
    scores = [" / ".join(f"{f1:.2f}" for f1 in figures[n : n + 3]) for n in (0, 3, 6)]
    print(f"| {title} | {' | '.join(scores)} | {figures[9]:.1%} / {figures[10]:.1%} |", flush=True)


def labels() -> None:
    print(f"\n| F1 of {' / '.join(TOOLS)} | 2% | 5% | 10% | Named with none made wrong |\n|---|---|---|---|---|")
    for half, sets in (("development", DEVELOPMENT), ("held out", HELD_OUT)):
        results = {(name, length): measure(name, length) for name in sets for length in EPOCHS}
        for name in sets:
            row(name, np.mean([results[name, length] for length in EPOCHS], 0))
        for length in EPOCHS:
            row(f"**Mean, {half}, {length} fits**", np.mean([results[name, length] for name in sets], 0))


def sound() -> None:
    "Prints every finding but `label-suspect`, to be read beside the scores that it rests on."
    print(f"\nFindings on {len(RECIPES)} sound recipes:")
    for recipe in RECIPES.values():
        with quiet():
            (run := Run(recipe)).fit()
        for finding in run.learn.review():
            if finding.code != "label-suspect":
                print(f"{recipe.name}: {finding}", flush=True)


def table_learner(n_items: int) -> Learner:
    "Five classes, twenty columns, and 2% wrong labels."
    rng = np.random.default_rng(0)
    label = rng.integers(5, size=n_items)
    frame = pd.DataFrame(rng.normal(size=(5, 20))[label] + rng.normal(size=(n_items, 20))).rename(columns=str)
    label[::50] = (label[::50] + 1) % 5
    learn = on_table(frame.assign(label=label)).remove_cb(ProgressCallback)
    with quiet():
        learn.fit_one_cycle(1)
    return learn


def peak_bytes(learn: Learner) -> int:
    "The most memory that tensors held at once during a review, beyond what they held before."
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        learn.review()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max()


def costs(sizes: tuple[int, ...] = (10_000, 100_000), rounds: int = 5) -> None:
    print("\n| Items | `get_preds` on both splits | `review`, over that | Its peak memory an item |\n|---|---|---|---|")
    for n_items in sizes:
        learn = table_learner(n_items)
        works = (lambda learn=learn: [learn.get_preds(n) for n in (0, 1)]), learn.review
        stock, ours = np.array([[seconds(work) for work in works] for _ in range(rounds)]).T
        ratio, memory = np.median(ours / stock), peak_bytes(learn) / n_items
        print(f"| {n_items:,} | {fmean(stock):.2f} s | {ratio:.2f} | {memory:,.0f} bytes |", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in sys.argv[1:] or ["labels", "sound", "costs"]:
            {"labels": labels, "sound": sound, "costs": costs}[part]()
