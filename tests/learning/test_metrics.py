"`metric-mismatch` and `monitor-mismatch`, and the validation batch that is tried early."

import math
import random

import numpy as np
import pytest
import torch
from apps import build, state
from datasets_kit import digits, mlp, on_rows, on_tensors, start
from fastai.callback.core import Callback
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import ShortEpochCallback
from fastai.losses import BCELossFlat, CrossEntropyLossFlat
from fastai.metrics import F1Score, RocAuc, RocAucBinary, accuracy, accuracy_multi, error_rate, mae, rmse
from fastai.torch_core import flatten_check
from kit import Apply, codes, differing, fails_with, weights
from sklearn.metrics import accuracy_score
from torch import nn

from fastai_guard import GuardError
from fastai_guard._core.guard.moments import metrics as watching

from .learners import binary, classifier, follow, learns, only_finding, regression

MEANINGLESS = {
    "accuracy of one column": (lambda: binary(metrics=accuracy), lambda value: value > 0.85),
    "among others": (lambda: binary(metrics=[mae, error_rate]), lambda value: value > 0.85),
    "accuracy of a regression": (lambda: regression(metrics=accuracy), lambda value: 0 < value < 0.7),
    "a second sigmoid": (
        lambda: binary(nn.Sigmoid(), loss=BCELossFlat(), metrics=accuracy_multi),
        lambda value: value > 0.85,
    ),
}


@pytest.mark.parametrize("slip", MEANINGLESS)
def test_the_metric_in_the_fix_shows_that_the_model_learns(slip):
    make, is_good = MEANINGLESS[slip]
    learn = make()
    assert [finding.code for finding in learn.diagnose()] == ["metric-mismatch"]
    follow(only_finding(learn, "metric-mismatch"), learn).fit(3)
    assert len(learn.guard.findings) == 1 and is_good(learn.recorder.values[-1][-1])


def own_metric(pred, y):
    return (pred == y).float().mean()


CRASHING = {
    "mae": mae,
    "rmse": rmse,
    "multi": accuracy_multi,
    "f1": F1Score(),
    "auc": RocAucBinary(),
    "own": own_metric,
}


@pytest.mark.parametrize("name", CRASHING)
def test_a_metric_that_is_sure_to_crash_does_so_early(name):
    steps = []
    learn = classifier(bs=8, n=1000, metrics=CRASHING[name], cbs=Callback(after_batch=steps.append))
    with fails_with("metric-mismatch", learn.metrics[0].name):
        learn.fit(1)
    assert len(learn.dls.train) == 100 and len(steps) < 10
    assert [finding.code for finding in learn.diagnose()] == ["metric-mismatch"]


@pytest.mark.parametrize("bs", [8, 32], ids=["early", "at the epoch's end"])
def test_a_crashing_metric_keeps_its_class_and_its_fix_learns(bs):
    learn = classifier(bs=bs, metrics=mae)
    with pytest.raises(AssertionError) as caught:
        learn.fit(1)
    assert learns(follow(caught.value.findings[0], learn), 5) and learn.recorder.values[-1][-1] > 0.85


@pytest.mark.parametrize(
    "metric, fix",
    [(F1Score, "[F1Score()]"), (accuracy_score, "skm_to_fastai(accuracy_score)"), (nn.L1Loss(), "function")],
)
def test_something_that_is_not_quite_a_metric(metric, fix):
    with fails_with("metric-mismatch", fix):
        classifier(metrics=metric).fit(1)


@pytest.mark.parametrize("bs", [8, 32], ids=["early", "at the epoch's end"])
def test_an_own_metric_that_broadcasts(bs):
    def error(pred, y):
        return (pred - y).abs().mean()

    learn = regression(metrics=[mae, error], bs=bs - 2)
    assert only_finding(learn, "metric-mismatch").evidence["metric"] == "error"
    learn.metrics = [mae, lambda pred, y: error(*flatten_check(pred, y))]
    assert learns(learn, 2) and learn.recorder.values[-1][-1] == learn.recorder.values[-1][-2]


def test_a_callback_that_prepares_for_validation_is_not_called_early():
    swaps = []
    learn = two_outputs().add_cb(Callback(before_validate=swaps.append))
    learn.fit(1)
    assert len(swaps) == 1 and not codes(learn)


def test_a_metric_that_is_given_a_nan_is_not_blamed():
    x, y = digits()
    x[-100] = math.nan
    learn = start(lambda: on_tensors(x, y % 2, mlp(64, 2), CrossEntropyLossFlat(), metrics=RocAucBinary()))
    with pytest.raises(ValueError, match="NaN"):
        learn.fit(1)
    assert "metric-mismatch" not in codes(learn)


def picky(pred, y):
    "Fails while the model is poor."
    return 1 / int(pred.max() > 0.85)


class Unpack(Callback):
    "Gives the metrics the first of the model's outputs, in validation only."

    def after_loss(self):
        if not self.training:
            self.learn.pred = self.pred[0]


def two_outputs():
    loss = CrossEntropyLossFlat()
    return classifier(Apply(lambda x: (x, x)), loss=lambda p, y: loss(p[0], y), bs=8, metrics=accuracy, cbs=Unpack())


LEFT_TO_RUN = {
    "a batch lacks a class": lambda: classifier(bs=8, metrics=RocAuc()),
    "the model is still poor": lambda: classifier(bs=8, metrics=picky),
    "a callback prepares the output": two_outputs,
}


@pytest.mark.parametrize("run", LEFT_TO_RUN)
def test_a_metric_that_fails_only_on_the_early_batch_is_left_to_run(run):
    learn = LEFT_TO_RUN[run]()
    assert not list(learn.diagnose())
    learn.fit(1)
    assert not codes(learn)


def test_the_early_batch_leaves_no_trace_in_a_metric():
    def fitted(guard):
        seen, calls = [], 0

        def noisy(pred, y):
            nonlocal calls
            calls += 1
            seen.append(random.random() + torch.rand(1).item())
            return torch.zeros(())

        learn = classifier(nn.Dropout(0.1), bs=8, metrics=noisy, guard=guard)
        learn.fit(1)
        return weights(learn), seen, calls

    stock, guarded = fitted(False), fitted(True)
    assert not differing(stock[0], guarded[0]) and stock[1:] == guarded[1:]


@pytest.mark.parametrize("app", ["vision", "unet", "tabular", "collab", "language_model", "text_classifier", "pytorch"])
def test_the_early_batch_leaves_no_trace_in_an_application(app, monkeypatch):
    def fitted(guard, metric):
        learn = build(app, guard, metrics=metric)
        learn.fit(2)
        return state(learn)

    def size(pred, y):
        return pred.abs().mean()

    monkeypatch.setattr(watching, "SHORT_EPOCH", 0)
    assert fitted(True, size) == fitted(False, size)
    with fails_with("metric-mismatch", "tried early"):
        fitted(True, lambda pred, y: pred.no_such_method())


@pytest.mark.parametrize("tracker", [SaveModelCallback, EarlyStoppingCallback, ReduceLROnPlateau])
def test_a_tracker_that_takes_the_largest_error_for_the_best(tracker):
    learn = regression(metrics=rmse, cbs=tracker("_rmse"))
    assert [finding.code for finding in learn.diagnose()] == ["monitor-mismatch"]
    assert "monitor='_rmse', comp=np.less" in only_finding(learn, "monitor-mismatch").fix
    learn = regression(metrics=rmse, cbs=(fixed := tracker("_rmse", comp=np.less)))
    learn.fit(4)
    assert not codes(learn) and fixed.best == min(row[-1] for row in learn.recorder.values) < 0.75


@pytest.mark.parametrize("name, meant", [("rmse", "'_rmse', comp=np.less"), ("val_loss", "'valid_loss'.")])
def test_a_name_that_is_not_recorded(name, meant):
    with fails_with("monitor-mismatch", f"monitor={meant}"):
        regression(metrics=rmse).fit(1, cbs=SaveModelCallback(name))


@pytest.mark.parametrize("bs", [4, 32], ids=["early", "at the epoch's end"])
def test_a_tracker_without_a_validation_set(bs):
    rows = list(zip(*digits(320), strict=True))
    learn = start(lambda: on_rows(rows, [], mlp(64, 10), CrossEntropyLossFlat(), bs=bs, cbs=SaveModelCallback()))
    assert [finding.code for finding in learn.diagnose()] == ["monitor-mismatch"]
    with pytest.raises(TypeError, match="train_loss") as caught:
        learn.fit(1)
    assert isinstance(caught.value, GuardError)


def nothing(pred, y):
    return torch.tensor(math.nan)


def test_a_value_that_is_always_nan():
    assert (
        "NaN"
        in only_finding(
            classifier(metrics=nothing, cbs=EarlyStoppingCallback("nothing")), "monitor-mismatch", 3
        ).message
    )
    with pytest.raises(FileNotFoundError, match="monitor-mismatch"):
        classifier(metrics=nothing, cbs=SaveModelCallback("nothing")).fit(2)


def test_a_short_epoch_moves_the_columns():
    learn = classifier(metrics=accuracy, cbs=[ShortEpochCallback(0.5, short_valid=False), SaveModelCallback()])
    assert "reads 'accuracy'" in only_finding(learn, "monitor-mismatch", 3).message
    with pytest.raises(IndexError, match="without ShortEpochCallback"):
        classifier(cbs=[ShortEpochCallback(0.5), SaveModelCallback()]).fit(1)


def test_a_saver_of_every_epoch_compares_nothing():
    saver = SaveModelCallback("valid_loss", comp=np.greater, every_epoch=True)
    assert learns(classifier(cbs=saver))
