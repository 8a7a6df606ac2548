"`learn.review()` finds what makes a score mislead, says only what it can support, and changes nothing."

import math
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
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
from fastai.losses import BCEWithLogitsLossFlat, CrossEntropyLossFlat, MSELossFlat
from fastai.metrics import DiceMulti, accuracy, accuracy_multi, rmse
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
    learn = start(build)
    exec(finding.fix.partition(": ")[2], {"learn": learn, "np": np, "SaveModelCallback": SaveModelCallback})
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
