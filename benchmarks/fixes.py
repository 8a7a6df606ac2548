"""How often the first fix that `diagnose` prints cures a learner in one paste.

The learners are a grid of targets, last layers and losses, on scikit-learn's digits. It counts, and does not time.
"""

import sys
import warnings
from collections import Counter
from itertools import product

import fastai.tabular.all as fastai
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

from fastai_guard import GuardCB

PIXELS, DIGITS = (torch.tensor(values[:640]) for values in load_digits(return_X_y=True))
X = (PIXELS / 16).float()
INKED, IS_ODD, INK = X[:, 18:22] > 0.5, DIGITS % 2, X[:, 20:44:8].sum(1) * 2 - 3
TARGETS = {  # the values, the number of outputs, and the task
    "class": (DIGITS, 10, "classes"),
    "class in a column": (DIGITS[:, None], 10, "classes"),
    "class as a float": (DIGITS.float(), 10, "classes"),
    "several labels": (INKED.float(), 4, "labels"),
    "several labels as integers": (INKED.long(), 4, "labels"),
    "yes or no": (IS_ODD.float(), 1, "labels"),
    "yes or no as integers": (IS_ODD, 1, "labels"),
    "quantity": (INK, 1, "numbers"),
    "quantity in a column": (INK[:, None], 1, "numbers"),
}
LAST_LAYERS = ["nn.Identity()", "nn.Softmax(1)", "nn.LogSoftmax(1)", "nn.Sigmoid()"]
LOSSES = [
    *("CrossEntropyLossFlat()", "nn.CrossEntropyLoss()", "nn.NLLLoss()"),
    *("BCEWithLogitsLossFlat()", "nn.BCEWithLogitsLoss()", "nn.BCELoss()", "MSELossFlat()", "nn.MSELoss()"),
]
LEARNT = 0.7  # of the error of the best constant


def learner(y: Tensor, outputs: int, last: str, loss: str) -> fastai.Learner:
    fastai.set_seed(0)
    batches = list(zip(X.split(64), y.split(64), strict=True))
    dls = fastai.DataLoaders(fastai.DataLoader(batches[:8], bs=None), fastai.DataLoader(batches[8:], bs=None))
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, outputs), eval(last))
    learn = fastai.Learner(dls, model, eval(loss, vars(fastai)), cbs=GuardCB())
    learn.logger = fastai.noop
    return learn.remove_cb(fastai.ProgressCallback)


def error_over_a_constants(learn: fastai.Learner, task: str) -> float:
    "The validation error over that of the best constant. It does not depend on the learner's loss."
    pred, y = (t.as_subclass(Tensor).float() for t in learn.get_preds(reorder=False))
    if task == "classes":
        y = y.flatten().long()
        return float((pred.argmax(1) != y).float().mean() / (1 - y.bincount().max() / len(y)))
    pred = pred.reshape(y.shape)
    if task == "labels" and isinstance(learn.loss_func, nn.BCEWithLogitsLoss):  # it gives `get_preds` no activation
        pred = pred.sigmoid()
    return float((pred - y).square().mean() / y.var(0).mean())


def outcome(target: str, last: str, loss: str) -> tuple[str, str]:
    "What came of following the first fix, and that fix."
    y, outputs, task = TARGETS[target]
    learn = learner(y, outputs, last, loss)
    if not (findings := list(learn.diagnose())):
        return "no finding", ""
    fix = findings[0].fix
    try:
        exec(compile(fix or "?", "<fix>", "exec"), vars(fastai) | {"learn": learn})
    except SyntaxError:
        return "no code to paste", fix
    if list(learn.diagnose()):
        return "a fault is left", fix
    learn.fit_one_cycle(5, 5e-2)
    return "cured" if error_over_a_constants(learn, task) < LEARNT and not learn.guard.findings else "not learnt", fix


def main() -> None:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts = Counter[str]()
    for cell in product(TARGETS, LAST_LAYERS, LOSSES):
        result, fix = outcome(*cell)
        counts[result] += 1
        if "--verbose" in sys.argv and result != "cured":
            print(result, *cell, fix, sep=" | ")
    faulty = counts.total() - counts.pop("no finding", 0)
    print(f"{faulty} of {len(TARGETS) * len(LAST_LAYERS) * len(LOSSES)} learners have a finding.\n")
    print("| After the first fix | Learners | Share |\n|---|---|---|")
    for result, count in counts.most_common():
        print(f"| {result} | {count} | {count / faulty:.0%} |")


if __name__ == "__main__":
    main()
