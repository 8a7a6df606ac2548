"`learn.review()` finds what makes a score mislead, says only what it can support, and changes nothing."

import math
import pickle
import re
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from datasets_kit import (
    WORDS,
    digits,
    mlp,
    on_folder,
    on_masks,
    on_rows,
    on_table,
    on_tensors,
    patient_table,
    patients,
    start,
    tumours,
    write_folder,
)
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from fastai.data.core import DataLoaders
from fastai.learner import Learner, ValueMetric
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, DiceLoss, MSELossFlat
from fastai.metrics import DiceMulti, F1Score, Recall, accuracy, accuracy_multi, error_rate, rmse
from fasttransform import Transform
from kit import CpuMixedPrecision, differing, make, weights
from torch import nn

from fastai_guard import GuardCB

X, Y = (t[torch.randperm(1000, generator=torch.Generator().manual_seed(0))] for t in digits(1000))
WRONG = set(range(7, 1000, 20))
NOISY = torch.tensor([(t + 1 + n % 9) % 10 if n in WRONG else t for n, t in enumerate(Y.tolist())])


def trained(build, epochs, **options):
    learn = start(build, **options)
    learn.fit_one_cycle(epochs)
    return learn


def classifier(y=Y, x=X, **options):
    return on_tensors(x, y, mlp(x.shape[1], int(y.max()) + 1), CrossEntropyLossFlat(), metrics=accuracy, **options)


def found(report):
    return {finding.code: finding for finding in report}


def named(report, cut=800):
    return {row.position + cut * (row.split == "validation") for row in report.bad_items.itertuples()}


def is_close(suspects, wrong, share=0.8):
    return len(suspects & wrong) >= share * max(len(suspects), len(wrong))


def figures(report, name):
    pattern = rf"{name} is (\S+) ± (\S+), and a constant answer gets (\S+)\."
    return [float(number) for number in re.search(pattern, str(report)).groups()]


def test_a_score_has_its_sampling_error_and_a_constants_beside_it():
    learn = trained(classifier, 3)
    value, error, constant = figures(learn.review(), "accuracy")
    assert value == pytest.approx(learn.recorder.final_record[-1], abs=1e-4)
    assert error == pytest.approx(math.sqrt(value * (1 - value) / 200), rel=0.35)
    assert constant == pytest.approx((Y[800:] == Y[:800].bincount().argmax()).float().mean().item(), abs=1e-4)


def test_a_review_between_two_fits_changes_nothing_and_writes_nothing():
    results = []
    for reviews in (False, True):
        learn = trained(lambda: classifier(cbs=[CSVLogger(), SaveModelCallback("accuracy")]), 2)
        history, files = list(learn.recorder.values), Path("history.csv").read_text()
        if reviews:
            assert "best was epoch 1" in str(learn.review())
        assert (learn.recorder.values, Path("history.csv").read_text()) == (history, files)
        learn.fit(1)
        results.append(weights(learn))
    assert not differing(*results)


def test_an_interrupted_review_leaves_no_hook_and_no_autocast():
    def interrupt(cb):
        raise KeyboardInterrupt

    learn = start(lambda: classifier(cbs=[CpuMixedPrecision("bf16"), Callback(after_pred=interrupt)]))
    cbs = list(learn.cbs)
    with pytest.raises(KeyboardInterrupt):
        learn.review()
    assert not torch.is_autocast_enabled("cpu") and not learn.model[2]._forward_pre_hooks and list(learn.cbs) == cbs


def test_a_review_on_an_accelerator_leaves_the_model_there():
    learn = make(dl=dict(device="sim"), metrics=accuracy)
    learn.fit(3, 2e-2)
    assert figures(learn.review(), "accuracy")[0] == pytest.approx(learn.recorder.final_record[-1], abs=1e-4)
    assert {p.device.type for p in learn.model.parameters()} == {"sim"}


def from_pytorch(collate=None):
    rows = list(zip(X, NOISY, strict=True))
    loaders = (
        torch.utils.data.DataLoader(part, 32, shuffle=len(part) > 200, collate_fn=collate)
        for part in (rows[:800], rows[800:])
    )
    return Learner(DataLoaders(*loaders), mlp(64, 10), nn.CrossEntropyLoss(), lr=1e-2)


@pytest.mark.parametrize("build", [lambda: classifier(NOISY), from_pytorch], ids=["fastai", "pytorch"])
def test_wrong_labels_are_named_in_both_splits(build):
    report = trained(build, 10).review()
    assert is_close(named(report), WRONG) and set(report.bad_items.split) == {"training", "validation"}


def test_no_item_is_named_where_the_loader_reorders_its_batches():
    report = trained(lambda: from_pytorch(lambda rows: torch.utils.data.default_collate(rows[::-1])), 3).review()
    assert report.bad_items.empty and "Not checked: wrong labels" in str(report)


def test_a_row_is_named_by_its_index_with_both_labels():
    df = pd.DataFrame(X.numpy(), 5000 + 3 * np.arange(1000)).rename(columns=str).assign(digit=np.array(WORDS)[NOISY])
    items = trained(lambda: on_table(df, "digit"), 6).review().bad_items
    row = (items["item"][0] - 5000) // 3
    assert is_close(set((items["item"] - 5000) // 3), WRONG, 0.7)
    assert items.problem[0] == f"labelled {WORDS[NOISY[row]]!r}, but looks like {WORDS[Y[row]]!r}"


def test_a_file_in_the_wrong_folder_is_found_without_augmentation():
    class Spoil(Transform):
        split_idx, is_on = 0, False

        def encodes(self, x):
            assert not Spoil.is_on
            return x

    write_folder(400)
    moved = sorted(Path("digits/train/zero").iterdir())[3].rename("digits/train/one/moved.png")
    learn = trained(lambda: on_folder(batch_tfms=Spoil()), 4)
    Spoil.is_on = True
    report = learn.review()
    assert Path(report.bad_items["item"][0]) == moved and learn.dls.train_ds.split_idx == 0
    assert pickle.loads(pickle.dumps(report)).bad_items.equals(report.bad_items)


def test_a_wrong_tag_among_several():
    tags = torch.stack([Y == 0, Y == 6, Y == 4], 1).float()
    wrong = {*(Y == 0).nonzero()[::20, 0].tolist(), *(Y == 3).nonzero()[::20, 0].tolist()}
    tags[list(wrong), 0] = 1 - tags[list(wrong), 0]
    report = trained(
        lambda: on_tensors(X, tags, mlp(64, 3), BCEWithLogitsLossFlat(), metrics=accuracy_multi), 10
    ).review()
    assert is_close(named(report), wrong, 0.7)
    assert "labelled '0', but looks like not '0'" in set(report.bad_items.problem)


def test_a_quantity_in_the_wrong_unit():
    y = X.sum(1) / 10
    y[[30, 900]] *= 10
    report = trained(lambda: on_tensors(X, y, mlp(64, 1), absolute_error), 10).review()
    assert named(report) == {30, 900}


def absolute_error(pred, y):
    return (pred[:, 0] - y).abs().mean()


@pytest.mark.parametrize("columns", [slice(None), slice(0, 2)], ids=["hard", "very hard"])
def test_a_hard_task_is_not_full_of_wrong_labels(columns):
    x, y = patients()
    report = trained(lambda: classifier((y > 0).long(), x[:, columns]), 10).review()
    assert len(report.bad_items) <= 0.01 * len(y)


def test_overfitting_names_the_epoch_even_after_get_preds_and_its_fix_works():
    def build():
        model = nn.Sequential(mlp(10, 128, width=128), nn.ReLU(), mlp(128, 1))
        return on_tensors(*patients(), model, MSELossFlat(), metrics=rmse)

    learn = trained(build, 80)
    best = int(np.argmin([row[-1] for row in learn.recorder.values]))
    learn.get_preds()
    finding = found(report := learn.review())["overfit"]
    assert finding.evidence["epoch"] == best and "<img" in report._repr_html_()
    exec(finding.fix.partition(": ")[2], scope := {"np": np, "SaveModelCallback": SaveModelCallback})
    learn = start(build)
    learn.fit_one_cycle(80, cbs=scope["cbs"])  # the user's own call, with their schedule and their rate
    assert not learn.review()


def test_the_history_of_other_weights_is_not_used():
    learn = start(classifier)
    learn.save("untrained", with_opt=False)
    learn.fit(3)
    report = learn.load("untrained", with_opt=False).review()
    assert set(found(report)) == {"not-learning"} and "Not checked: whether an earlier epoch" in str(report)


def test_labels_that_do_not_belong_to_the_inputs_are_only_memorised():
    build = lambda: on_tensors(X[:300], Y[300:600], mlp(64, 10, width=256), CrossEntropyLossFlat())  # noqa: E731
    assert set(found(trained(build, 30).review())) == {"overfit"}


def test_an_ignored_class_is_predicted_once_its_fix_is_followed():
    x, y = patients()
    learn = trained(lambda: classifier((y > 0).long() + (y > 1.3).long(), x[:, :3], lr=3e-3), 4)
    finding = found(learn.review())["class-ignored"]
    assert finding.evidence["classes"] == [2]
    shared = learn.loss_func
    exec("from fastai.basics import *; " + finding.fix.partition(": ")[2], {"learn": learn})
    assert "class-ignored" not in found(learn.review()) and shared.func.weight is None


@pytest.mark.parametrize("ignore_index", [-100, 2])
def test_a_class_that_masks_ignore(ignore_index):
    def mask_of(pixels):
        return np.where(np.arange(256).reshape(16, 16) == 37, 2, pixels > 120)

    loss = CrossEntropyLossFlat(axis=1, ignore_index=ignore_index)
    learn = trained(lambda: on_masks(mask_of, 3, ("paper", "ink", "edge"), loss_func=loss, metrics=DiceMulti()), 3)
    report = learn.review()
    assert ["'edge'" in f.message for f in report] == ([] if ignore_index == 2 else [True])
    assert figures(report, "dice_multi")[2] < 0.5 and "Not checked: wrong labels" in str(report)


def test_a_dead_model_under_class_weights_is_no_better_than_a_constant():
    x, y = tumours()
    learn = start(lambda: on_tensors(0 * x, y.long(), mlp(30, 2), nn.CrossEntropyLoss(torch.tensor([9.0, 1]))))
    learn.fit_one_cycle(3, 0.1)
    assert set(found(learn.review())) == {"not-learning"}
    assert not learn.remove_cb(GuardCB).add_cb(GuardCB(ignore=["not-learning", "class-ignored"])).review()


def test_what_cannot_be_judged_is_said():
    rows = list(zip(X, Y, strict=True))
    alone = trained(lambda: on_rows(rows, [], mlp(64, 10), CrossEntropyLossFlat()), 2)
    assert "no validation set" in str(alone.review())
    tiny = start(lambda: on_rows(rows[3:], rows[:3], mlp(64, 10), CrossEntropyLossFlat())).review()
    assert not tiny and "so few items" in str(tiny)
    quantiles = start(lambda: on_tensors(*patients(), mlp(10, 3), lambda p, y: (p - y[:, None]).abs().mean())).review()
    assert not quantiles and "Not checked: anything" in str(quantiles)
    learn = start(lambda: on_tensors(X, Y, mlp(64, 10), CrossEntropyLossFlat(), metrics=ValueMetric(lambda: 7, "mine")))
    assert "mine is 7. Its sampling error" in str(learn.review())


def test_predictions_that_are_not_finite_are_not_passed_as_sound():
    df = patient_table()
    learn = start(lambda: on_table(df))
    learn.model.layers[-1][0].bias.data.fill_(torch.nan)
    assert set(found(learn.review())) == {"nonfinite-activation"}


def test_a_loss_that_leaves_out_missing_targets_is_no_fault_and_another_is():
    tags = torch.stack([Y == 0, Y == 6], 1).float()
    tags[::7, 0] = torch.nan

    def masked(pred, y):
        return F.binary_cross_entropy_with_logits(pred[~y.isnan()], y[~y.isnan()])

    report = start(lambda: on_tensors(X, tags, mlp(64, 2), masked)).review()
    assert not report and "Not checked: anything" in str(report)
    assert set(found(start(lambda: on_tensors(X, tags, mlp(64, 2), MSELossFlat())).review())) == {"nonfinite-input"}


@pytest.mark.parametrize(
    "build",
    [
        lambda: on_tensors(X, Y, mlp(64, 10), CrossEntropyLossFlat(reduction="sum")),
        lambda: on_masks(lambda pixels: pixels > 120, 2, loss_func=DiceLoss()),
    ],
    ids=["sum", "dice"],
)
def test_a_loss_that_adds_up_a_batch_scores_the_constant_in_batches_too(build):
    value, error, constant = figures(start(build).review(), "loss")
    assert value / 1.3 < constant < value * 1.3 and error < value / 10  # the model is untrained


def test_a_loss_that_reads_the_model_cannot_score_a_constant():
    model, hidden = mlp(64, 64), [None]
    model[0].register_forward_hook(lambda module, args, output: hidden.__setitem__(0, output))

    def penalised(pred, y):
        return ((pred - y).square().mean(1) + hidden[0].square().mean(1) / 99).mean()

    text = str(trained(lambda: on_tensors(X, X, model, penalised, metrics=rmse), 2).review())
    assert re.search(r"loss is \S+ Its sampling error", text) and figures(text, "rmse") and "best was epoch 1" in text


def test_a_metric_of_which_a_constant_gets_zero_does_not_excuse_an_untrained_model():
    learn = start(lambda: on_tensors(X, (Y == 3).long(), mlp(64, 2), CrossEntropyLossFlat()))
    learn.metrics = [F1Score(), Recall()]
    assert set(found(learn.review())) == {"not-learning"}


def test_a_metric_with_a_value_for_each_class_is_not_called_nan():
    learn = start(lambda: on_tensors(X, Y, mlp(64, 10), CrossEntropyLossFlat(), metrics=F1Score(average=None)))
    assert "Not checked: f1_score" in str(learn.review())


def test_a_lead_that_may_be_chance_does_not_pass_for_a_good_model():
    x, y = patients()
    x[-1] *= 1e4  # one validation row, whose loss swamps the others'
    report = trained(lambda: on_tensors(x, y, mlp(10, 1), MSELossFlat()), 5).review()
    assert "Not shown: that the model is better than a constant" in str(report) and report.bad_items.empty


def test_the_constant_does_not_get_to_see_the_validation_set():
    rows = list(zip(X[:600], Y[:600], strict=True))
    threes = [(x + shift, y) for x, y in zip(X[600:], Y[600:], strict=True) if y == 3 for shift in (0, 0.01)]
    report = trained(lambda: on_rows(rows, threes, mlp(64, 10), CrossEntropyLossFlat()), 5).review()
    assert set(found(report)) <= {"label-suspect"} and figures(report, "loss")[2] > 2


@pytest.mark.parametrize("metrics", [[error_rate], [accuracy, error_rate]], ids=["replaced", "added"])
def test_metrics_that_were_changed_after_the_fit_are_not_taken_for_those_of_its_history(metrics):
    learn = trained(classifier, 4)
    learn.metrics = metrics
    assert "best was epoch 3" in str(learn.review())


def test_a_validation_set_alone_is_not_said_to_be_missing():
    learn = start(lambda: on_rows([], list(zip(X, Y, strict=True)), mlp(64, 10), CrossEntropyLossFlat()))
    assert "no validation set" not in str(learn.review())


def test_the_item_with_a_wild_point_is_the_one_that_is_named():
    points = torch.stack([X[:, :32].sum(1), X[:, 32:].sum(1)], 1)[:, None] / 10
    points[[30, 900], 0, 1] *= 10
    learn = trained(lambda: on_tensors(X, points, mlp(64, 2), lambda pred, y: (pred - y[:, 0]).abs().mean()), 10)
    assert named(learn.review()) == {30, 900}


def test_the_largest_of_skewed_targets_are_not_wrong():
    noise = torch.randn(1000, 4, generator=torch.Generator().manual_seed(0))
    prices = (noise[:, :3].sum(1) * 0.7 + noise[:, 3] / 10).exp()
    assert trained(lambda: on_tensors(noise[:, :3], prices, mlp(3, 1), MSELossFlat()), 10).review().bad_items.empty


def test_a_class_that_a_partial_loss_ignores_need_not_be_predicted():
    learn = trained(lambda: on_tensors(X, Y, mlp(64, 10), partial(F.cross_entropy, ignore_index=3)), 4)
    assert "class-ignored" not in found(learn.review())


def test_a_dataset_whose_vocab_is_a_dict_of_words():
    class Texts(list):
        vocab = {"the": 0, "a": 1}

    rows = list(zip(X, NOISY, strict=True))
    learn = trained(lambda: on_rows(Texts(rows[:800]), Texts(rows[800:]), mlp(64, 10), CrossEntropyLossFlat()), 3)
    assert set(found(learn.review())) == {"label-suspect"} and not learn.check_data()


def test_an_item_that_a_sampler_draws_twice_has_its_problem_once():
    rows = list(zip(X, NOISY, strict=True))
    dls = DataLoaders(
        *(torch.utils.data.DataLoader(rows, 32, sampler=s) for s in ([*range(800)] * 2, range(800, 1000)))
    )
    report = trained(lambda: Learner(dls, mlp(64, 10), nn.CrossEntropyLoss(), lr=1e-2), 2).review()
    assert len(report.bad_items) and not report.bad_items.problem.str.contains(";").any()
