"A fix is tried before it is printed. One paste mends all that is wrong, and the trials leave no trace."

import contextlib
import itertools
import math

import fastai.tabular.all as fastai
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from apps import body, build, images, state
from datasets_kit import digits, mlp, on_tensors, start
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.vision.learner import vision_learner
from fixes import outcome
from fixes_kit import follow
from kit import Apply, CpuMixedPrecision, codes, differing, weights
from torch import nn

from fastai_guard import GuardCB, GuardError
from fastai_guard._core.checks import fixing

X, Y = digits(160)


def classifier(loss, *last, x=X, y=Y, outputs=10, guard=True, **options):
    return start(lambda: on_tensors(x, y, mlp(64, outputs, *last), loss, **options), guard=guard)


def first_finding(learn):
    with contextlib.suppress(GuardError):
        learn.fit(1)
    return learn.guard.findings[0]


@pytest.mark.parametrize(
    "cell",
    [
        ("class", "nn.Softmax(1)", "MSELossFlat()"),
        ("class as a float", "nn.Sigmoid()", "nn.BCELoss()"),
        ("class in a column", "nn.Softmax(1)", "nn.MSELoss()"),
        ("several labels", "nn.Softmax(1)", "nn.CrossEntropyLoss()"),
        ("several labels", "nn.Softmax(1)", "nn.BCELoss()"),
        ("several labels as integers", "nn.LogSoftmax(1)", "nn.BCELoss()"),
        ("yes or no as integers", "nn.Softmax(1)", "nn.CrossEntropyLoss()"),
        ("quantity", "nn.Sigmoid()", "nn.MSELoss()"),
    ],
    ids=", ".join,
)
def test_the_first_fix_is_the_whole_fix(cell):
    result, fix = outcome(*cell)
    assert result == "cured", fix


def ending_in_softmax(**options):
    learn = build("vision", True, **options)
    learn.model.append(nn.Softmax(1))
    return learn


APPLICATIONS = {
    "vision": lambda: ending_in_softmax(loss_func=fastai.MSELossFlat(), metrics=[fastai.F1Score(), fastai.rmse]),
    "unet": lambda: build("unet", True, loss_func=nn.BCEWithLogitsLoss(), metrics=fastai.accuracy),
    "tabular": lambda: build("tabular", True, loss_func=nn.NLLLoss(), metrics=fastai.accuracy_multi),
    "collab": lambda: build("collab", True, loss_func=fastai.CrossEntropyLossFlat(), metrics=fastai.accuracy),
    "text": lambda: build("text_classifier", True, loss_func=nn.NLLLoss(), metrics=fastai.Precision()),
}


@pytest.mark.parametrize("app", APPLICATIONS)
def test_one_paste_mends_the_model_the_loss_and_the_metrics(app):
    learn = APPLICATIONS[app]()
    finding = first_finding(learn)
    assert finding.evidence["tried"] and "was tried" in finding.message and type(finding.fix) is str
    follow(finding.fix, learn)
    learn.guard.findings.clear()
    learn.fit(1)
    assert not codes(learn)


def test_diagnose_tries_the_fix_for_a_crash_that_would_come_after_the_step():
    learn = classifier(F.mse_loss, y=X[:, 20:21].double(), outputs=1)
    [finding] = learn.diagnose()
    follow(finding.fix, learn)
    assert finding.evidence["tried"] and not learn.diagnose()


@pytest.mark.parametrize("drop_last", [False, True])
def test_diagnose_foresees_a_last_batch_of_one_row_in_a_recurrent_model(drop_last):
    learn = build("text_classifier")
    learn.dls.train.bs, learn.dls.train.drop_last = learn.dls.train.n - 1, drop_last
    assert [finding.code for finding in learn.diagnose()] == ([] if drop_last else ["batch-of-one"])


def test_class_weights_outlast_a_fix_of_two_steps():
    learn = classifier(nn.CrossEntropyLoss(torch.arange(1.0, 11), label_smoothing=0.1), nn.Softmax(1), y=Y[:, None])
    follow(first_finding(learn).fix, learn)
    assert learn.loss_func.func.weight[-1] == 10 and learn.loss_func.func.label_smoothing == 0.1
    assert not list(learn.diagnose())


@pytest.mark.parametrize("app", ["vision", "text_classifier", "language_model"])
def test_trials_in_the_middle_of_a_batch_do_not_change_the_fit(app):
    def fitted(guard):
        learn = build(
            app, guard, [fastai.EarlyStoppingCallback(), fastai.GradientAccumulation(16)], metrics=fastai.accuracy
        )
        learn.loss_func = fastai.BaseLoss(nn.NLLLoss)
        learn.fit(2)
        assert not guard or learn.guard.findings[0].evidence["tried"]
        return state(learn)

    assert fitted(True) == fitted(False)


CHANGES = {
    "a hook": lambda: classifier(F.cross_entropy, x=X.double().view(-1, 8, 8)),
    "a callback": lambda: classifier(F.cross_entropy, y=Y.float()),
    "the head": lambda: classifier(fastai.MSELossFlat(), y=X[:, 20] - 0.5),
    "a metric's option": lambda: classifier(F.cross_entropy, nn.Softmax(1), metrics=fastai.F1Score()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_what_a_trial_has_changed_is_put_back(change):
    def parts():
        options = [dict(getattr(metric, "kwargs", {})) for metric in learn.metrics]
        return [*learn.model.modules(), *learn.cbs, learn.loss_func, options, dict(learn.model[0]._forward_pre_hooks)]

    learn = CHANGES[change]()
    before = parts()
    assert first_finding(learn).evidence["tried"] and parts() == before


def test_a_trial_under_mixed_precision_leaves_autocast_off():
    assert first_finding(classifier(F.cross_entropy, nn.Softmax(1), cbs=CpuMixedPrecision())).evidence["tried"]
    assert not torch.is_autocast_enabled("cpu")


def test_a_fault_costs_at_most_12_batches_and_a_sound_fit_none():
    def passes(learn):
        counter = itertools.count()  # no snapshot can rewind it

        def count(module, inputs):
            next(counter)

        learn.model.register_forward_pre_hook(count)
        with contextlib.suppress(GuardError):
            learn.fit(1)
        return next(counter)

    assert passes(classifier(F.cross_entropy)) == 5
    learn = classifier(nn.BCELoss(), nn.Softmax(1), y=Y.float(), metrics=[fastai.mae, fastai.rmse, fastai.F1Score()])
    assert 1 < passes(learn) <= 1 + 12 and learn.guard.findings[0].evidence["tried"]


def test_an_edit_of_the_users_source_is_given_as_untried():
    finding = first_finding(classifier(F.cross_entropy, Apply(lambda x: x.softmax(1))))
    assert finding.evidence["tried"] is False and "not tried" in finding.message and "forward" in finding.fix


def test_a_fault_that_is_left_after_the_fix_is_named():
    finding = first_finding(classifier(fastai.MSELossFlat(), Apply(lambda x: x.softmax(1))))
    assert finding.fix == "learn.loss_func = CrossEntropyLossFlat()"
    assert not finding.evidence["tried"] and "Remove the softmax" in finding.message


def test_a_tracker_that_would_lose_its_metric_is_named():
    saver = fastai.EarlyStoppingCallback("mae", comp=np.less)
    finding = first_finding(classifier(F.cross_entropy, metrics=fastai.mae, cbs=saver))
    assert not finding.evidence["tried"] and "EarlyStoppingCallback watches 'mae'" in finding.message


@pytest.mark.parametrize("y", [Y + 1, Y.where(Y != 3, -100)], ids=["from 1", "some left out"])
def test_class_numbers_are_not_made_a_regression_because_that_would_run(y):
    assert first_finding(classifier(fastai.MSELossFlat(), y=y)).fix == "learn.loss_func = CrossEntropyLossFlat()"


def test_an_activation_that_also_runs_between_the_layers_stays():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head, self.act = nn.Linear(64, 8), nn.Linear(8, 10), nn.Sigmoid()

        def forward(self, x):
            return self.act(self.head(self.act(self.body(x))))

    assert "forward" in first_finding(start(lambda: on_tensors(X, Y, Shared(), F.cross_entropy))).fix


def test_without_room_for_a_snapshot_the_fit_goes_on_and_the_fix_is_untried(monkeypatch):
    def no_room(learn):
        raise MemoryError

    monkeypatch.setattr(fixing, "Pinned", no_room)
    finding = first_finding(learn := classifier(F.cross_entropy, nn.Softmax(1)))
    (stock := classifier(F.cross_entropy, nn.Softmax(1), guard=False)).fit(1)
    assert not finding.evidence["tried"] and "MemoryError" in finding.message and finding.fix
    assert not differing(weights(learn), weights(stock))


def test_a_single_class_gets_no_metric_that_would_read_100_percent():
    dls = images(fastai.CategoryBlock, lambda n: "scans")
    learn = vision_learner(dls, body, pretrained=False, metrics=fastai.accuracy, cbs=GuardCB())
    assert [finding.code for finding in learn.diagnose()] == ["target-mismatch"]


def test_timestamps_that_were_taken_for_ratings_get_no_wider_range():
    frame = pd.DataFrame(dict(user=np.arange(200) % 9, film=np.arange(200) % 7, timestamp=10**9 + np.arange(200) * 1e6))
    [finding] = collab_learner(CollabDataLoaders.from_df(frame, bs=50), 2, y_range=(0, 5.5)).diagnose()
    assert "'timestamp'" in finding.fix and "y_range=" not in finding.fix


@pytest.mark.parametrize("masks", [True, False])
def test_missing_labels_are_bad_items_unless_the_loss_masks_them(masks):
    def loss(pred, y):
        return F.mse_loss(pred[~y.isnan(), 0], y[~y.isnan()]) if masks else F.mse_loss(pred[:, 0], y)

    y = X[:, 20].where(torch.arange(len(X)) % 3 > 0, math.nan)
    assert bool(list(classifier(loss, y=y, outputs=1).check_data())) != masks


def test_the_one_item_given_to_predict_is_not_to_be_dropped():
    with pytest.raises(GuardError) as caught:
        build("vision", True).predict(np.zeros((8, 8, 3)))
    assert "drop" not in str(caught.value).lower()


def test_the_loss_that_fastai_shares_between_learners_is_not_edited():
    learn = build("unet", True)
    shared, learn.model = learn.loss_func, nn.Sequential(nn.Conv2d(3, 2, 1), Apply(lambda x: x.movedim(1, -1)))
    [finding] = learn.diagnose()
    follow(finding.fix, learn)
    assert finding.evidence["tried"] and (learn.loss_func.axis, shared.axis) == (-1, 1)
