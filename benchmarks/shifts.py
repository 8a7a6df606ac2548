"""Print how often `input-shift` is reported on real held-out rows, and how many real shifts are found.

Each learner is exported and loaded again, so it has no training data. Name one half to run it alone. `-v` lists each
warning on rows that were not changed.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from fastai.callback.progress import ProgressCallback
from fastai.learner import Learner, load_learner
from fastai.tabular.all import Categorify, FillMissing, Normalize, TabularPandas, df_shrink, tabular_learner
from held_out import HALVES, Split, splits, subsets

from fastai_guard import GuardCB

COLUMNS_CHANGED = 3
NUMBER_CHANGES: dict[str, Callable[[pd.Series], pd.Series]] = {
    "A number 1,000 times as large": lambda column: column * 1000.0,
    "100 times as large": lambda column: column * 100.0,
    "10 times as large": lambda column: column * 10.0,
    "100 times as small": lambda column: column / 100,
    "1,000 times as small": lambda column: column / 1000,
}


def on_server(split: Split) -> Learner:
    "The checks read no weights, so the model is not trained."
    rows = split.train.assign(_target=0.0)
    table = TabularPandas(rows, [Categorify, FillMissing, Normalize], [*split.cats], split.conts, "_target")
    with TemporaryDirectory() as folder:
        learn = tabular_learner(table.dataloaders(bs=32), [], path=folder, cbs=GuardCB())
        learn.remove_cb(ProgressCallback).export()
        return load_learner(f"{folder}/export.pkl").add_cb(GuardCB())


def shifted(learn: Learner, rows: pd.DataFrame) -> list[str]:
    "The columns that `get_preds`, or `predict` for one row, names in an `input-shift`."
    learn.guard.findings.clear()
    if len(rows) == 1:
        learn.predict(rows.iloc[0])
    else:
        learn.get_preds(dl=learn.dls.test_dl(rows, bs=len(rows)))
    assert {f.code for f in learn.guard.findings} <= {"input-shift"}, learn.guard.report
    return [name for finding in learn.guard.findings for name in finding.evidence["columns"]]


def is_really_new(split: Split, rows: pd.DataFrame, name: str) -> bool:
    "Whether the raw rows are mostly missing in that column, or have values that no training row can have taught."
    seen = (df_shrink(split.train) if name in split.cats else split.train)[name].dropna()  # as fastai holds them
    is_new = rows[name].isna() if name in split.conts and seen.nunique() > 1 else ~rows[name].isin(seen)
    return bool(is_new.mean() > 0.5)


def changes(split: Split) -> Iterator[tuple[str, str, pd.Series]]:
    "The kind of change, a column, and its changed values."
    for name in [name for name in split.conts if split.test[name].any()][:COLUMNS_CHANGED]:
        yield from ((kind, name, change(split.test[name])) for kind, change in NUMBER_CHANGES.items())
    for name in [name for name in split.cats if split.test[name].isin(split.train[name].dropna()).mean() > 0.8][
        :COLUMNS_CHANGED
    ]:
        yield (
            "A category in another case or type",
            name,
            split.test[name].map(lambda v: str(v).swapcase() if v == v else v),
        )
        yield "A category that is all missing", name, pd.Series(np.nan, split.test.index)


def run(half: str) -> None:
    sets, false, new, made, found = (Counter() for _ in range(5))
    for table, split in ((name, split) for name in HALVES[half] for split in splits(name)):
        learn = on_server(split)
        for kind, rows in subsets(split):
            names = shifted(learn, rows)
            wrong = [name for name in names if not is_really_new(split, rows, name)]
            sets[kind] += 1
            false[kind] += bool(wrong)
            new[kind] += bool(names) and not wrong
            if names and "-v" in sys.argv:
                print("false" if wrong else "new", table, kind, len(rows), names, learn.guard.findings[0].message)
        for kind, name, values in () if split.time else changes(split):
            rows = split.test.assign(**{name: values})
            if not rows[name].astype(object).equals(split.test[name].astype(object)):
                made[kind] += 1
                found[kind, "all"] += name in shifted(learn, rows)
                found[kind, "one"] += name in shifted(learn, rows[:1])
    print(f"\n| {half.capitalize()}: {len(HALVES[half])} tables | Sets | False | Really new |\n|---|---|---|---|")
    for kind in sets:
        print(f"| {kind} | {sets[kind]} | {false[kind]} | {new[kind]} |")
    print("\n| Change | Columns | Found in a fifth of the rows | Found in one row |\n|---|---|---|---|")
    for kind, n in made.items():
        print(f"| {kind} | {n} | {found[kind, 'all'] / n:.0%} | {found[kind, 'one'] / n:.0%} |", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for half in [half for half in HALVES if half in sys.argv] or HALVES:
        run(half)
